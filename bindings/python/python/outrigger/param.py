"""Runs PARAM's comms benchmark on Outrigger.

    python -m outrigger.param CHECKOUT [the arguments of comms.py]

CHECKOUT is a copy of https://github.com/facebookresearch/param. It may be left out if PARAM can
be imported as `param_bench`.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import runpy
import sys
from pathlib import Path

_COMMS = "param_bench.train.comms.pt"


def _import_checkout(checkout: Path) -> None:
    """PARAM imports itself as `param_bench`, whatever its directory is called."""
    if not (checkout / "train/comms/pt/comms.py").is_file():
        sys.exit(f"outrigger.param: {str(checkout)!r} has no train/comms/pt/comms.py")
    spec = importlib.machinery.ModuleSpec("param_bench", None, is_package=True)
    spec.submodule_search_locations = [str(checkout.resolve())]
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)


def main(arguments: list[str]) -> None:
    """Runs `comms.py` with `arguments`, less the checkout at their head."""
    if arguments and not arguments[0].startswith("-"):
        _import_checkout(Path(arguments[0]))
        arguments = arguments[1:]
    elif importlib.util.find_spec("param_bench") is None:
        wants_help = bool({"-h", "--help"} & set(arguments))
        print(__doc__, file=sys.stdout if wants_help else sys.stderr)
        sys.exit(0 if wants_help else 2)

    importlib.import_module("outrigger.torch")
    # PARAM knows this number by another name than torchrun does.
    if "LOCAL_WORLD_SIZE" in os.environ:
        os.environ.setdefault("LOCAL_SIZE", os.environ["LOCAL_WORLD_SIZE"])
    backends = importlib.import_module(f"{_COMMS}.pytorch_backend_utils")
    distributed = importlib.import_module(f"{_COMMS}.pytorch_dist_backend")
    backends.register_customized_backend("outrigger", distributed.PyTorchDistBackend)

    # The user's own flags come later, and so win.
    sys.argv[1:] = ["--backend", "outrigger", "--device", "cpu", *arguments]
    runpy.run_module(f"{_COMMS}.comms", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main(sys.argv[1:])
