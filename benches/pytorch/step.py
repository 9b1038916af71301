"""Times a training step of a 25M-parameter MLP with DDP and with FSDP2, on each backend.

outrigger run -n 2 --dpu -- python benches/pytorch/step.py
"""

import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import pair

WIDTH, LAYERS, BATCH = 2048, 6, 32
WARM_UP, ROUNDS, STEPS = 3, 7, 3


def with_ddp(model: nn.Sequential, group: dist.ProcessGroup) -> nn.Module:
    return DistributedDataParallel(model, process_group=group)


def with_fsdp2(model: nn.Sequential, group: dist.ProcessGroup) -> nn.Module:
    mesh = DeviceMesh.from_group(group, "cpu")
    for part in (*model[::2], model):
        fully_shard(part, mesh=mesh)
    return model


def make_model() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(*(p for _ in range(LAYERS) for p in (nn.Linear(WIDTH, WIDTH), nn.ReLU())))


class Trainer:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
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

    def weights(self) -> list[torch.Tensor]:
        return [w.to_local() if isinstance(w, DTensor) else w for w in self.model.parameters()]


def measure(groups: pair.Groups) -> None:
    pair.report(pair.row("ms", *groups), pair.row("---", *["---:"] * len(groups)))
    for title, wrap in ("DDP", with_ddp), ("FSDP2", with_fsdp2):
        trainers = {name: Trainer(wrap(make_model(), group)) for name, group in groups.items()}
        for trainer in trainers.values():
            trainer.milliseconds(WARM_UP)
        rounds = [{n: t.milliseconds(STEPS) for n, t in trainers.items()} for _ in range(ROUNDS)]
        for trainer in trainers.values():
            torch.testing.assert_close(trainer.weights(), trainers["Gloo"].weights())
        step = {name: statistics.median(times[name] for times in rounds) for name in trainers}
        cells = (f"{ms:.0f} ({step['Gloo'] / ms:.2f})" for ms in step.values())
        pair.report(pair.row(title, *cells))
    pair.report("\nIn brackets is Gloo's time over each.")


if __name__ == "__main__":
    pair.run(measure)
