"""Fits a small network with DistributedDataParallel on Outrigger.

outrigger run -n 4 --dpu -- python examples/train_ddp.py
torchrun --standalone --nproc-per-node 4 examples/train_ddp.py
mpirun -np 4 python examples/train_ddp.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import outrigger.torch  # noqa: F401  (registers the backend)


def train(steps: int = 60) -> list[float]:
    """Returns each step's loss, averaged over the ranks."""
    torch.manual_seed(dist.get_rank())
    layers = [nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1)]
    model = DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    losses = torch.empty(steps)
    for step in range(steps):
        inputs = torch.randn(64, 16)
        loss = nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        losses[step] = loss.detach()
    dist.all_reduce(losses, dist.ReduceOp.AVG)
    return losses.tolist()


if __name__ == "__main__":
    dist.init_process_group("outrigger")
    losses = train()
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks: loss {losses[0]:.3f} -> {losses[-1]:.3f}")
    dist.destroy_process_group()
