"""Compiles the backend for the PyTorch that is installed, whose C++ interface differs by version.

As a program, `python _build.py NATIVE DIRECTORY` builds it in DIRECTORY against the library NATIVE.
It therefore imports nothing of this package.
"""

import fcntl
import hashlib
import os
import platform
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

OLDEST = (2, 8)

_SOURCES = Path(__file__).parent / "backend"
_SHOWN_LINES = 20


def check_version() -> None:
    if tuple(map(int, torch.__version__.split(".")[:2])) < OLDEST:
        oldest = ".".join(map(str, OLDEST))
        raise ImportError(f"outrigger needs PyTorch {oldest} or later, not {torch.__version__}")
    if not torch.distributed.is_available():
        raise ImportError("outrigger needs a build of PyTorch that has torch.distributed")


def file_name() -> str:
    """It changes with anything that makes a build unfit."""
    digest = hashlib.sha256(Path(__file__).read_bytes())
    for source in sorted([*_SOURCES.rglob("*.h"), *_SOURCES.glob("*.cpp")]):
        digest.update(source.read_bytes())
    # One version may have been built by several compilers. Nothing here depends on the CPU.
    lines = torch.__config__.show().splitlines()
    build = [line for line in lines if "Build settings" in line or "GCC" in line]
    digest.update(repr((torch.version.git_version, build, platform.libc_ver())).encode())
    suffix = sysconfig.get_config_var("EXT_SUFFIX")
    return f"backend-{torch.__version__}-{digest.hexdigest()[:16]}{suffix}"


def find_or_build(native: Path, directory: Path) -> Path:
    """The backend in `directory`. Of ranks that start together, one builds and the rest wait."""
    module = directory / file_name()
    if not module.exists():
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(directory / "lock", "w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            if not module.exists():
                _compile(native, module)
    return module


def _compile(native: Path, module: Path) -> None:
    # It takes a while to import.
    from torch.utils import cpp_extension

    print(f"outrigger: compiling the backend for PyTorch {torch.__version__}", file=sys.stderr)
    partial = module.with_suffix(f".{platform.node()}.{os.getpid()}")
    command = [*shlex.split(os.environ.get("CXX") or "c++"), "-std=c++20", "-O2", "-DNDEBUG"]
    command += ["-shared", "-fPIC", "-fvisibility=hidden", f"-I{_SOURCES}"]
    command += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    for part in ("COMPILER_TYPE", "STDLIB", "BUILD_ABI"):
        if value := getattr(torch._C, f"_PYBIND11_{part}", None):
            command += [f'-DPYBIND11_{part}="{value}"']
    for include in (*cpp_extension.include_paths(), sysconfig.get_path("include")):
        command += ["-isystem", include]
    command += shlex.split(os.environ.get("CXXFLAGS", ""))
    # All the sources are one unit, so that PyTorch's headers are read only once.
    unit = "".join(f'#include "{source.name}"\n' for source in sorted(_SOURCES.glob("*.cpp")))
    command += ["-x", "c++", "-", "-x", "none", str(native), "-o", str(partial)]
    command += [f"-L{path}" for path in cpp_extension.library_paths()]
    command += ["-lc10", "-ltorch_cpu", "-ltorch_python"]
    needs = "outrigger compiles its backend once, with a C++20 compiler and Python's headers"
    try:
        subprocess.run(command, input=unit, text=True, check=True, stderr=subprocess.PIPE)
        partial.replace(module)
    except FileNotFoundError:
        raise ImportError(
            f"{needs}, but there is no {command[0]}; install g++ or set CXX"
        ) from None
    except subprocess.CalledProcessError as failure:
        shown = "\n".join(failure.stderr.splitlines()[:_SHOWN_LINES])
        raise ImportError(f"{needs} (Debian: g++ python3-dev), and that failed:\n{shown}") from None
    finally:
        partial.unlink(missing_ok=True)


if __name__ == "__main__":
    check_version()
    print(find_or_build(Path(sys.argv[1]), Path(sys.argv[2])))
