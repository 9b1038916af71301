"""Two ranks on this machine, each in an Outrigger group and a Gloo group."""

import os
import tempfile
from collections.abc import Callable
from typing import cast

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn

import outrigger.torch  # noqa: F401

RANKS = 2

Groups = dict[str, dist.ProcessGroup]


def run(measure: Callable[[Groups], None]) -> None:
    """Calls `measure` in each rank."""
    # One thread a rank is what torchrun sets.
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", OUTRIGGER_ADDR="127.0.0.1")
    with tempfile.TemporaryDirectory() as directory:
        spawn(_rank, (f"file://{directory}/store", measure), RANKS)


def slowest(values: list[float]) -> list[float]:
    """Each value's greatest over the ranks."""
    tensor = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def report(*lines: str) -> None:
    if dist.get_rank() == 0:
        print(*lines, sep="\n", flush=True)


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _rank(rank: int, store: str, measure: Callable[[Groups], None]) -> None:
    dist.init_process_group("outrigger", init_method=store, rank=rank, world_size=RANKS)
    groups = {name: dist.new_group(backend=name.lower()) for name in ("Outrigger", "Gloo")}
    measure(cast(Groups, groups))
    dist.destroy_process_group()
