"""Two ranks on this machine, each in an Outrigger group and a Gloo group.

Under `outrigger run -n 2 --dpu` they are also in a group that is offloaded.
"""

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
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OUTRIGGER_ADDR="127.0.0.1")
    if "RANK" in os.environ:
        return _rank(int(os.environ["RANK"]), "env://", measure)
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
    # The ranks compute on every core between them.
    torch.set_num_threads(max((os.cpu_count() or 1) // RANKS, 1))
    has_daemons = os.environ.pop("XCCL_TEAM_DPU_ENABLE", "0") == "1"
    dist.init_process_group("outrigger", init_method=store, rank=rank, world_size=RANKS)
    groups = {name: dist.new_group(backend=name.lower()) for name in ("Outrigger", "Gloo")}
    if has_daemons:
        os.environ["XCCL_TEAM_DPU_ENABLE"] = "1"
        groups["Offloaded"] = dist.new_group()
    measure(cast(Groups, groups))
    dist.destroy_process_group()
