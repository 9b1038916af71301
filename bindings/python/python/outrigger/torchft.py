"""The process group to give torchft's `Manager` for training on Outrigger.

manager = torchft.Manager(pg=outrigger.torchft.ProcessGroupOutrigger(), ...)
"""

import threading
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import BarrierOptions, Store, Work
from torchft.process_group import ProcessGroupWrapper

from outrigger.torch import Error, _backend, _joining

__all__ = ["ProcessGroupOutrigger"]


class ProcessGroupOutrigger(ProcessGroupWrapper):
    """A group for CPU tensors that forms anew for each quorum.

    `timeout` limits stalled calls, with 0 for no limit. `join_timeout` limits the wait for a
    quorum's members, one of which may have died since it was counted. It defaults to `timeout`.
    """

    def __init__(
        self, timeout: timedelta = timedelta(seconds=60), join_timeout: timedelta | None = None
    ) -> None:
        super().__init__(_limit(timeout))
        self._call_timeout = self._timeout
        self._join_timeout = None if join_timeout is None else _limit(join_timeout)
        # The manager configures on one thread and calls on another, and any may abort. Whatever
        # can run a call's callbacks, which may make calls, is done without this lock.
        self._lock = threading.Lock()
        self._aborted = threading.Event()
        self._backend: _backend.Backend | None = None
        self._error: Exception | None = None
        #: The calls whose outcome `errored` has yet to learn, oldest first.
        self._works: dict[Work, None] = {}

    def getBackendName(self) -> str:
        return "torchft-outrigger"

    def configure(
        self,
        store_addr: str,
        replica_id: str,
        rank: int,
        world_size: int,
        quorum_id: int | None = None,
        group_rank: int | None = None,
        group_world_size: int | None = None,
        global_ranks: list[int] | None = None,
    ) -> None:
        """Aborts the last quorum's group, and returns when the new one's members have joined."""
        if not 0 <= rank < world_size:
            raise ValueError(f"there is no rank {rank} in a group of {world_size}")
        self.abort(errored=False)
        with self._lock:
            self._aborted.clear()
            self._error = None
        # torchft gives this one to the store's client.
        self._timeout = self._join_timeout or self._call_timeout
        place = quorum_id, group_rank, group_world_size, global_ranks
        try:
            super().configure(store_addr, replica_id, rank, world_size, *place)
            with self._lock:
                if self._aborted.is_set() or self._backend is None:
                    raise Error("the process group was aborted while its ranks were joining")
                self._backend.set_timeout(self._call_timeout)
        except Exception as error:
            self.abort(errored=False)
            self._error = error
            raise

    def abort(self, errored: bool = True) -> None:
        """Fails the calls in flight, on the other ranks too, and a `configure` that is waiting."""
        first = self.errored() if errored else None
        with self._lock:
            if errored:
                self._aborted.set()
                self._error = first or Error("the process group was aborted")
            group, self._pg, self._backend = self._pg, None, None
            works, self._works = self._works, {}
            # With no group left, this only logs.
            super().abort(errored)
        if group is not None:
            group.abort()
        works.clear()

    def shutdown(self) -> None:
        """Waits for the calls in flight, so that the other ranks can finish theirs."""
        with self._lock:
            self._aborted.set()
            group = self._pg
        if group is not None:
            group.shutdown()
        self.abort(errored=False)

    def errored(self) -> Exception | None:
        """The first failure since `configure` began, even of a call that nobody has waited for."""
        for work in self._works.copy():
            self._note_end(work)
        return self._error

    def set_timeout(self, timeout: timedelta) -> None:
        """Applies to the present group and to later ones."""
        with self._lock:
            self._call_timeout = _limit(timeout)
            if self._backend is not None:
                self._backend.set_timeout(self._call_timeout)

    def barrier(self, opts: BarrierOptions | None = None) -> Work:  # type: ignore[override]
        return super().barrier(opts or BarrierOptions())

    @property
    def parent(self) -> dist.ProcessGroup:
        if (group := self._pg) is None:
            cause = f": {self._error}" if self._error else ""
            raise Error(f"the process group needs `configure`{cause}")
        return group

    def _create_pg(self, store: Store, rank: int, world_size: int) -> dist.ProcessGroup:
        ranks = self._global_ranks or []
        # torchft takes them from the digits that end the replicas' ids, which need not have any.
        if not len(ranks) == len(set(ranks)) == world_size:
            ranks = list(range(world_size))
        name = "" if self._quorum_id is None else f"of quorum {self._quorum_id}"
        self._backend = backend = _joining.join(
            store, rank, ranks, self._timeout, name, self._aborted
        )
        return _backend.group_of(store, backend)

    def _wrap_work(self, work: Work, opts: object) -> Work:
        with self._lock:
            self._works[work] = None
        while (oldest := self._oldest_work()) is not None and self._note_end(oldest):
            pass
        return work

    def _oldest_work(self) -> Work | None:
        with self._lock:
            return next(iter(self._works), None)

    def _note_end(self, work: Work) -> bool:
        """Returns whether the call has ended, and keeps its error if that is the first."""
        if not work.is_completed():
            return False
        error = work.exception()
        with self._lock:
            # Otherwise another thread has noted it, or it was an earlier quorum's.
            if work in self._works:
                del self._works[work]
                self._error = self._error or error
        return True


def _limit(timeout: timedelta) -> timedelta:
    return timedelta(seconds=_joining.seconds_of(timeout))
