"""Adds the compiled backend to a wheel, so that the first import need not compile it."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path


def add_backend(wheel: Path) -> None:
    """It is for the PyTorch of the interpreter that builds. Without one, it does nothing."""
    # pip hides that interpreter's packages from a build by these.
    hidden = ("PYTHONPATH", "PYTHONNOUSERSITE")
    outside = {name: value for name, value in os.environ.items() if name not in hidden}
    with tempfile.TemporaryDirectory() as directory:
        tool = [sys.executable, "-m", "wheel"]
        subprocess.run([*tool, "unpack", "--dest", directory, wheel], check=True)
        [package] = Path(directory).glob("*/outrigger")
        [native], built = package.glob("_native.*so"), package / "torch/built"
        command = [sys.executable, "-B", *map(str, (package / "torch/_build.py", native, built))]
        ended = subprocess.run(command, env=outside, capture_output=True, text=True)
        if ended.returncode != 0:
            cause = ended.stderr.strip().rpartition("\n")[2]
            print(f"outrigger: the backend is left to the first import: {cause}", file=sys.stderr)
            return
        (built / "lock").unlink()
        subprocess.run([*tool, "pack", "--dest-dir", wheel.parent, package.parent], check=True)
