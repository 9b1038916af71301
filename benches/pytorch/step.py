"""Times a DDP step of a 25M-parameter MLP on Outrigger, on Gloo, and with no communication."""

import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel

import pair

WIDTH, LAYERS, BATCH = 2048, 6, 32
WARM_UP, ROUNDS, STEPS = 4, 7, 4
SILENT = "No-op hook"


class Trainer:
    def __init__(self, group: dist.ProcessGroup) -> None:
        torch.manual_seed(0)
        layers = [part for _ in range(LAYERS) for part in (nn.Linear(WIDTH, WIDTH), nn.ReLU())]
        self.model = DistributedDataParallel(nn.Sequential(*layers), process_group=group)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.data = torch.Generator().manual_seed(dist.get_rank())

    def milliseconds(self, steps: int) -> float:
        """The mean step."""
        batches = torch.randn(steps, 2, BATCH, WIDTH, generator=self.data)
        dist.barrier()
        started = time.perf_counter()
        for inputs, targets in batches:
            self.optimizer.zero_grad()
            torch.autograd.backward(nn.functional.mse_loss(self.model(inputs), targets))
            self.optimizer.step()
        return 1e3 * pair.slowest([time.perf_counter() - started])[0] / steps


def measure(groups: pair.Groups) -> None:
    trainers = {name: Trainer(group) for name, group in (groups | {SILENT: groups["Gloo"]}).items()}
    trainers[SILENT].model.register_comm_hook(None, noop_hook)
    for trainer in trainers.values():
        trainer.milliseconds(WARM_UP)
    rounds = [{n: t.milliseconds(STEPS) for n, t in trainers.items()} for _ in range(ROUNDS)]
    torch.testing.assert_close(*(trainers[name].model.state_dict() for name in groups))

    step = {name: statistics.median(times[name] for times in rounds) for name in trainers}
    added = {name: step[name] - step[SILENT] for name in trainers}
    pair.report(
        pair.row("ms", *trainers),
        pair.row("---", *["---:"] * len(trainers)),
        pair.row("Step", *(f"{ms:.0f}" for ms in step.values())),
        pair.row("Added by communication", *(f"{ms:.0f}" for ms in added.values())),
        f"\nOutrigger removes {1 - added['Outrigger'] / added['Gloo']:.0%} of what Gloo adds",
    )


if __name__ == "__main__":
    pair.run(measure)
