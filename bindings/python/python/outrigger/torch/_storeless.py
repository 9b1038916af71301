"""How groups form once the default group has shrunk or grown.

PyTorch's store may have died with a rank, and a newcomer never had it. So the members of a new
group exchange their addresses by sends and receives on the default group.
"""

from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from outrigger.torch._error import Error

#: PyTorch's callers count their tags from 0.
_TAG = -(2**31)


class NoStore(Store):
    """Stands in for the store, and keeps what the process knew of its place when it had one."""

    def __init__(self, host: str | None, local_rank: int) -> None:
        super().__init__()
        self.host, self.local_rank = host, local_rank

    def clone(self) -> "NoStore":
        return self

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Error(
            "a job that has shrunk or grown has no store, so only outrigger can make groups"
        )

    set = get = add = check = wait = compare_set = delete_key = num_keys = _refuse


def allgather(rank: int, ranks: list[int], address: bytes) -> bytes:
    """Gathers at the first of `ranks`, which are global. Every address has the same length."""
    world = dist.distributed_c10d._get_default_group()
    gathered = bytearray(address * len(ranks))
    table = torch.frombuffer(gathered, dtype=torch.uint8)
    rows = table.view(len(ranks), -1)
    if rank == 0:
        for row, peer in zip(rows[1:], ranks[1:], strict=True):
            world.recv([row], peer, _TAG).wait()
        for sent in [world.send([table], peer, _TAG) for peer in ranks[1:]]:
            sent.wait()
    else:
        world.send([rows[rank]], ranks[0], _TAG).wait()
        world.recv([table], ranks[0], _TAG).wait()
    return bytes(gathered)
