"""Replaces the default group with one of its survivors, or of its ranks and some newcomers."""

import dataclasses
import functools
import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.constants import default_pg_timeout

from outrigger import _native
from outrigger.torch import _backend, _joining
from outrigger.torch._storeless import NoStore

#: The longest that a wait at a port keeps Ctrl-C unheard.
_INTERRUPT_POLL_SECONDS = 0.25

#: PyTorch keeps only the C++ half of a store, so this keeps the other.
_no_store = functools.cache(NoStore)


@dataclasses.dataclass(frozen=True)
class Survivors:
    """What became of the old default group's ranks. It is the same on every rank."""

    #: Each survivor's old rank, by its new one. Newcomers have the ranks after these.
    old_ranks: list[int]
    #: For each survivor, the `sequence()` up to which all its collectives succeeded.
    completed: list[int]

    @property
    def last_completed(self) -> int:
        """The `sequence()` of the last collective that every survivor completed, or 0."""
        return min(self.completed)


class Port:
    """Where processes wait to `join`, at a `host:port` on this machine. It outlives groups."""

    def __init__(self, address: str) -> None:
        self._port: _backend.Port | None = _backend.Port(address)

    def wait(self, count: int, timeout: timedelta) -> int:
        """Waits until `count` processes are waiting, or for `timeout`. Returns how many are."""
        deadline = time.monotonic() + timeout.total_seconds()
        while self._port is not None:
            left = max(deadline - time.monotonic(), 0)
            milliseconds = round(1000 * min(left, _INTERRUPT_POLL_SECONDS))
            waiting = self._port.wait(max(count, 0), milliseconds)
            if waiting >= count or not milliseconds:
                return waiting
        return 0

    def close(self) -> None:
        """Turns away the processes that are waiting, and takes no more."""
        self._port = None


def sequence() -> int:
    """The number of the default group's latest collective. One PyTorch call may make several."""
    return _backend.sequence(_default_backend())


def shrink() -> Survivors:
    """After a failure, makes its callers the default group, and destroys all other groups."""
    old = _default_backend()
    # A survivor that waits for this rank in another group would otherwise be left out.
    for group in list(c10d._world.pg_map):
        if group is not dist.group.WORLD:
            group.abort()
    return _replace(*_backend.shrink(old))


def grow(port: Port | None = None) -> Survivors | None:
    """A collective that takes in the processes waiting at any rank's `port`, if there are any.

    They and the ranks then become the default group, and all other groups are destroyed.
    """
    old = _default_backend()
    # The library's own check would not wait for callbacks' collectives, nor hear Ctrl-C.
    waiting = torch.tensor([port.wait(0, timedelta(0)) if port else 0], device="cpu")
    dist.all_reduce(waiting, dist.ReduceOp.MAX)
    if not waiting.item():
        return None
    new, old_ranks, completed = _backend.grow(old, port._port if port else None)
    return None if new is None else _replace(new, old_ranks, completed)


def join(address: str, timeout: timedelta = default_pg_timeout) -> None:
    """In place of `init_process_group`, waits at a running job's port until its ranks `grow`."""
    if dist.is_initialized():
        raise ValueError("this process has a default group already; destroy it first")
    _joining.seconds_of(timeout)
    launch, given = _native.launch(), os.environ.get("LOCAL_RANK", "").strip()
    local_rank = int(given) if given.isdecimal() else launch[2] if launch else 0
    backend = _backend.join_job(address, local_rank)
    _joining.set_timeout(backend, timeout)
    _make_default(backend, _no_store(address, local_rank))


def _default_backend() -> _backend.Backend:
    group, cpu = c10d._get_default_group(), torch.device("cpu")
    backend = group._get_backend(cpu) if group._device_types == [cpu] else None
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
    backend = getattr(backend, "wrapped_pg", backend)
    if not isinstance(backend, _backend.Backend):
        raise ValueError("the default group's only backend must be outrigger")
    return backend


def _replace(backend: _backend.Backend, old_ranks: list[int], completed: list[int]) -> Survivors:
    place = _joining.place(c10d._get_default_store(), dist.get_rank(), dist.get_world_size())
    dist.destroy_process_group()
    _make_default(backend, _no_store(*place))
    return Survivors(old_ranks, completed)


def _make_default(backend: _backend.Backend, store: NoStore) -> None:
    rank, size = backend.rank(), backend.size()
    dist.init_process_group(
        "outrigger", store=store, rank=rank, world_size=size, pg_options=backend
    )
