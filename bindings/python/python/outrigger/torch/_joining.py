"""How ranks find their own ranks and each other."""

import functools
import itertools
import multiprocessing.util
import os
import secrets
import sys
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import (
    DebugLevel,
    PrefixStore,
    Store,
    TCPStore,
    _DistributedBackendOptions,
    get_debug_level,
)
from torch.distributed.constants import default_pg_timeout

from outrigger import _native
from outrigger.torch import _backend, _storeless
from outrigger.torch._error import Error

_LONGEST_PAUSE = 0.1
_MOST_RANKS_NAMED = 32
#: The limits of the library's timeout, in seconds.
_SHORTEST, _LONGEST = 1e-3, 1e9

#: What `export_launch` set, in this process or in the one from which it was forked.
_exported: dict[str, str] = {}


def export_launch() -> None:
    """Under mpirun or srun, sets those of torchrun's variables that `env://` would miss."""
    if (launch := _native.launch()) is None:
        # There is no launcher, or no place to meet. The script may have its own `init_method`.
        return
    rank, size, local_rank, host, port = map(str, launch)
    place = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": local_rank}
    if "RANK" in os.environ:
        given = [os.environ.get(name, "").strip() for name in ("RANK", "WORLD_SIZE")]
        if not all(map(str.isdecimal, given)) or list(map(int, given)) == [int(rank), int(size)]:
            return
        # These were there before the launcher ran, and are the place of some other process.
        _exported.update(place)
    wanted = {**place, "MASTER_ADDR": host, "MASTER_PORT": port}
    _exported.update({name: value for name, value in wanted.items() if name not in os.environ})
    os.environ.update(_exported)


def create_backend(
    options: _DistributedBackendOptions, made: object
) -> _backend.Backend | dist.ProcessGroup:
    """What PyTorch calls for each new group. It lists no ranks for the default one.

    `made` is the group's `pg_options`, in which a shrink or a grow passes the new backend.
    """
    # This has DDP ask the backend for its buckets. It would also change what NCCL does with GPUs.
    if torch.accelerator.device_count() == 0:
        os.environ.setdefault("DDP_DISABLE_COMM_MEM", "0")
    if isinstance(made, _backend.Backend):
        _leave_with_worker(os.getpid())
        return _backend.group_of(options.store, made)
    ranks = options.global_ranks_in_group or list(range(options.group_size))
    backend = join(options.store, options.group_rank, ranks, options.timeout, options.group_id)
    # A whole group gives its backend's name, but PyTorch can then add no other backend to it, nor
    # wrap it for debugging. Only the caller's variable says whether there is another.
    config = sys._getframe(1).f_locals.get("backend_config")
    is_alone = str(config) == "cpu:outrigger" and get_debug_level() != DebugLevel.DETAIL
    return _backend.group_of(options.store, backend) if is_alone else backend


def seconds_of(timeout: timedelta) -> float:
    """A group's timeout as the library takes it."""
    if timeout < timedelta(0):
        raise ValueError(f"a timeout cannot be negative, as {timeout.total_seconds():g} s is")
    # As in Gloo, 0 is no limit.
    return min(max(timeout.total_seconds(), _SHORTEST), _LONGEST) if timeout else _LONGEST


def join(
    store: Store,
    rank: int,
    ranks: list[int],
    timeout: timedelta,
    name: str = "",
    aborted: threading.Event | None = None,
) -> _backend.Backend:
    """The backend of a group whose members all have `store`. `ranks` are their global ranks.

    Setting `aborted` ends the wait for the others.
    """
    seconds = seconds_of(timeout)
    settings = [] if _timeout_variable(timeout) else [f"OUTRIGGER_TIMEOUT={seconds}"]
    host, local_rank = place(store, rank, len(ranks))
    if host:
        settings.append(f"OUTRIGGER_ROOT={host}")
    allgather: Callable[[bytes], bytes]
    if isinstance(_innermost(store), _storeless.NoStore):
        allgather = functools.partial(_storeless.allgather, rank, ranks)
    else:
        allgather = _Exchange(store, rank, ranks, seconds, aborted or threading.Event()).allgather
    backend = _backend.connect(store, rank, ranks, name, local_rank, settings, allgather)
    set_timeout(backend, timeout)
    _leave_with_worker(os.getpid())
    return backend


def set_timeout(backend: _backend.Backend, timeout: timedelta) -> None:
    """For a backend that has just connected, so that the library has checked the variable."""
    backend.set_timeout(timedelta(seconds=float(_timeout_variable(timeout) or seconds_of(timeout))))


def _timeout_variable(timeout: timedelta) -> str:
    """The environment's timeout stands in for PyTorch's default, never for the script's choice."""
    return os.environ.get("OUTRIGGER_TIMEOUT", "").strip() if timeout == default_pg_timeout else ""


@functools.cache
def _leave_with_worker(_pid: int) -> None:
    """A forked worker ends with `os._exit`, which peers in its last call would take for a crash."""
    if multiprocessing.parent_process() and multiprocessing.get_start_method() != "spawn":
        close = _backend.close_before_worker_exit
        multiprocessing.util.Finalize(None, close, exitpriority=-sys.maxsize)


def _local_rank(rank: int, size: int) -> int:
    """Every group of a process uses the same one of its host's DPUs."""
    if dist.is_initialized():
        rank, size = dist.get_rank(), dist.get_world_size()
    is_exported = _exported.get("LOCAL_RANK") == os.environ.get("LOCAL_RANK", "")
    exported_place = _exported.get("RANK"), _exported.get("WORLD_SIZE", str(size))
    if is_exported and exported_place != (str(rank), str(size)):
        # The launcher's process forked this one, which has since taken a rank of its own.
        return rank
    return _native.local_rank(rank, size)


def place(store: Store, rank: int, size: int) -> tuple[str | None, int]:
    """The host at which the ranks meet, if there is one, and this process's index on its own."""
    store = _innermost(store)
    if isinstance(store, _storeless.NoStore):
        return store.host, store.local_rank
    return store.host if isinstance(store, TCPStore) else None, _local_rank(rank, size)


def _innermost(store: Store) -> Store:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store


class _Exchange:
    """An allgather of the ranks' addresses through a store.

    The store may still hold the keys of an earlier group of the same name, from before a restart
    or a `destroy_process_group`. So rank 0 opens a round with a new name, and closes it when all
    have entered. The others follow whichever round is the latest. Nobody blocks in the store, where
    Ctrl-C would not be heard.
    """

    def __init__(
        self, store: Store, rank: int, ranks: list[int], seconds: float, aborted: threading.Event
    ) -> None:
        self._stores = (PrefixStore(f"outrigger/{step}", store) for step in itertools.count())
        self._rank, self._ranks, self._seconds, self._aborted = rank, ranks, seconds, aborted

    def allgather(self, address: bytes) -> bytes:
        self._store = next(self._stores)
        name = self._lead(address) if self._rank == 0 else self._follow(address)
        return b"".join(self._store.multi_get(self._keys(name)))

    def _lead(self, address: bytes) -> str:
        name = secrets.token_hex(8)
        keys = self._keys(name)
        self._store.set(keys[0], address)  # type: ignore[arg-type]
        self._store.set("round", name)
        for _ in self._tries():
            if self._store.check(keys):
                self._store.set(f"{name}/closed", "1")
                return name
        raise self._missing_ranks(name)

    def _follow(self, address: bytes) -> str:
        name = None
        for _ in self._tries():
            if not self._store.check(["round"]):
                continue
            latest = self._store.get("round").decode()
            if latest != name:
                key = f"{latest}/{self._rank}"
                # A round that has this rank's address already is an old one.
                name = None if self._store.check([key]) else latest
                if name is not None:
                    self._store.set(key, address)  # type: ignore[arg-type]
            if name is not None and self._store.check([f"{name}/closed"]):
                return name
        raise self._missing_ranks(name)

    def _keys(self, name: str) -> list[str]:
        return [f"{name}/{rank}" for rank in range(len(self._ranks))]

    def _tries(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        while (waited := time.monotonic() - started) < self._seconds:
            if self._aborted.wait(min(0.001 + waited / 8, _LONGEST_PAUSE)):
                raise Error("the process group was aborted while its ranks were joining")
            yield

    def _missing_ranks(self, name: str | None) -> Error:
        keys = self._keys(name) if name else []
        missing = [rank for rank, key in enumerate(keys) if not self._store.check([key])] or [0]
        ranks = [self._ranks[rank] for rank in missing]
        named = ", ".join(map(str, ranks[:_MOST_RANKS_NAMED]))
        more = ", ..." if len(ranks) > _MOST_RANKS_NAMED else ""
        cause = f"joining a process group of {len(self._ranks)} timed out after {self._seconds:g} s"
        return Error(f"missing ranks {named}{more}: {cause}", ranks)
