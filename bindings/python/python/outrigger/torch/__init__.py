"""The `outrigger` backend of `torch.distributed`. Importing this module registers it.

import outrigger.torch
torch.distributed.init_process_group("outrigger")
"""

import atexit
import inspect
import sys
from typing import Any

import torch.distributed

from outrigger.torch import _build

_build.check_version()

from outrigger.torch import _attributes, _backend, _joining  # noqa: E402
from outrigger.torch._error import Error  # noqa: E402
from outrigger.torch._pool import empty, is_pooled  # noqa: E402
from outrigger.torch._regrouping import Port, Survivors, grow, join, sequence, shrink  # noqa: E402

__all__ = ["Error", "Port", "Survivors", "empty", "grow", "is_pooled", "join", "sequence", "shrink"]


def _register() -> None:
    """Also the target of the `torch.distributed.backends` entry point."""
    register = torch.distributed.Backend.register_backend
    options: dict[str, Any] = {"extended_api": True, "devices": ["cpu"]}
    # A group holds one backend of each type, and all plug-ins have the same one. MPI's is free,
    # since that backend cannot be mixed with another.
    if "_backend_type" in inspect.signature(register).parameters:
        options["_backend_type"] = torch.distributed.ProcessGroup.BackendType.MPI
    register("outrigger", _joining.create_backend, **options)


_register()
_attributes.add()
_joining.export_launch()
# Python sets `last_value` when an exception ends the script.
atexit.register(lambda: _backend.before_finalizing(hasattr(sys, "last_value")))
