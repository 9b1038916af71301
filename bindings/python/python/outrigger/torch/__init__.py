"""The `outrigger` backend of `torch.distributed`. Importing this module registers it.

import outrigger.torch
torch.distributed.init_process_group("outrigger")
"""

import torch.distributed

from outrigger.torch import _joining
from outrigger.torch._error import Error
from outrigger.torch._group import ProcessGroup
from outrigger.torch._pool import empty, is_pooled

__all__ = ["Error", "ProcessGroup", "empty", "is_pooled"]


def _register() -> None:
    """Also the target of the `torch.distributed.backends` entry point."""
    torch.distributed.Backend.register_backend("outrigger", ProcessGroup, devices=["cpu"])


_register()
_joining.export_launch()
