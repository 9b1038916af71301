"""maturin's build backend, which also builds with RDMA if it can, and for the installed PyTorch."""

import contextlib
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import maturin
from maturin import (
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

from prebuild import add_backend

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

Settings = Mapping[str, Any] | None
Build = Callable[[str, Settings, str | None], str]

LEFT_OUT = (
    "outrigger: built without RDMA, so it will use shared memory and TCP. "
    "RDMA needs cmake and libclang to build (Debian: cmake libclang-dev)."
)


def _with_rdma_if_possible(build: Build) -> Build:
    def hook(
        wheel_directory: str,
        config_settings: Settings = None,
        metadata_directory: str | None = None,
    ) -> str:
        setting = os.environ.get("OUTRIGGER_BUILD_VERBS", "")
        if setting not in ("", "0", "1"):
            sys.exit(f"outrigger: OUTRIGGER_BUILD_VERBS is {setting!r}; it must be 0 or 1")
        if setting != "0":
            arguments = [*maturin.get_maturin_pep517_args(config_settings), "-F", "verbs-dlopen"]
            try:
                return build(wheel_directory, {"maturin.build-args": arguments}, metadata_directory)
            except SystemExit:
                if setting == "1":
                    raise
        wheel = build(wheel_directory, config_settings, metadata_directory)
        _announce(LEFT_OUT)
        return wheel

    return hook


def _announce(message: str) -> None:
    print(message, file=sys.stderr)
    # pip hides the output of a build that succeeds, unless it is given -v.
    if not sys.stderr.isatty():
        with contextlib.suppress(OSError), open("/dev/tty", "w") as terminal:
            print(f"\n{message}", file=terminal)


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    build = _with_rdma_if_possible(maturin.build_wheel)
    wheel = build(wheel_directory, config_settings, metadata_directory)
    add_backend(Path(wheel_directory, wheel))
    return wheel


build_editable = _with_rdma_if_possible(maturin.build_editable)
