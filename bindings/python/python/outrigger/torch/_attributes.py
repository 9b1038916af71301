"""`group.dump()` and `group.is_offloaded`.

PyTorch makes a group itself, of a class whose instances take no attributes. So the two names are
added to that class. They replace nothing, and another backend's groups still do not have them.
"""

from typing import Any

import torch
import torch.distributed as dist

from outrigger.torch._backend import Backend


def _forwarded(name: str) -> property:
    def get(group: dist.ProcessGroup) -> Any:
        cpu = torch.device("cpu")
        backend = group._get_backend(cpu) if cpu in group._device_types else None
        # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
        backend = getattr(backend, "wrapped_pg", backend)
        if not isinstance(backend, Backend):
            raise AttributeError(f"only a group whose backend is outrigger has {name!r}")
        return getattr(backend, name)

    return property(get)


def add() -> None:
    for name in ("dump", "is_offloaded"):
        if not hasattr(dist.ProcessGroup, name):
            setattr(dist.ProcessGroup, name, _forwarded(name))
