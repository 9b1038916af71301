"""Loads the compiled backend, which takes this module's place. `_backend.pyi` describes it."""

import importlib.util
import os
import sys
from pathlib import Path

from outrigger import _native
from outrigger.torch import _build


def _find() -> Path:
    # pip builds it for the PyTorch that was installed at the time.
    installed = Path(__file__).parent / "built" / _build.file_name()
    if installed.exists():
        return installed
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "outrigger/torch"
    try:
        return _build.find_or_build(Path(_native.__file__), cache)
    except OSError as error:
        advice = "set XDG_CACHE_HOME to a directory that can be written"
        raise ImportError(f"outrigger cannot keep its backend: {error}; {advice}") from None


_spec = importlib.util.spec_from_file_location(__name__, _find())
assert _spec and _spec.loader
sys.modules[__name__] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[__name__])
