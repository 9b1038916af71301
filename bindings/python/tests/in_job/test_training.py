"""Training on several ranks gives the weights of one process that has all the data."""

import os
import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import outrigger.torch

STEPS, BATCH = 5, 4


class Model(nn.Module):
    def __init__(self, sparse=False):
        torch.manual_seed(0)
        super().__init__()
        self.embedding = nn.Embedding(11, 160, sparse=sparse)
        self.layers = nn.Sequential(nn.Linear(160, 160), nn.Tanh(), nn.Linear(160, 161))
        self.unused = nn.Linear(2, 2).requires_grad_(False)

    def forward(self, words):
        return self.layers(self.embedding(words))


def train(model, size, rank=None):
    data, optimizer = torch.Generator().manual_seed(1), torch.optim.SGD(model.parameters(), lr=1)
    for _ in range(STEPS):
        words = torch.randint(11, (size, BATCH), generator=data)
        targets = torch.randn(size, BATCH, 161, generator=data)
        share = slice(None) if rank is None else rank
        optimizer.zero_grad()
        nn.functional.mse_loss(model(words[share]), targets[share]).backward()
        optimizer.step()
    return model


def check(weights, size):
    expected = train(Model(), size).state_dict()
    assert (expected["layers.0.weight"] - Model().layers[0].weight).abs().max() > 1e-3
    torch.testing.assert_close(weights, expected)


@pytest.mark.parametrize("variant", ["plain", "views", "hook", "unused", "sparse"])
def test_ddp(variant, rank, size):
    model = Model(sparse=variant == "sparse")
    model.unused.requires_grad_(variant == "unused")
    if rank != 0:
        nn.init.zeros_(model.layers[0].weight)
    parallel = DistributedDataParallel(
        model,
        bucket_cap_mb=0.09,
        gradient_as_bucket_view=variant == "views",
        find_unused_parameters=variant == "unused",
    )
    if variant == "hook":
        parallel.register_comm_hook(None, allreduce_hook)
    train(parallel, size, rank)
    check(model.state_dict(), size)
    if variant == "views":
        assert outrigger.torch.is_pooled(model.layers[0].weight.grad)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_its_own_gradients(rank, size):
    model = Model()
    parallel = train(DistributedDataParallel(model, gradient_as_bucket_view=True), size, rank)
    gradient = model.layers[0].weight.grad
    assert outrigger.torch.is_pooled(gradient) and gradient.any()
    at_fork, (reader, writer) = gradient.clone(), os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.close(writer)
            os.read(reader, 1)
            is_as_it_was = torch.equal(gradient, at_fork)
            gradient.zero_()
            os._exit(0 if is_as_it_was else 1)
        finally:
            os._exit(2)
    train(parallel, size, rank)
    later = gradient.clone()
    os.write(writer, b"x")
    assert os.waitpid(child, 0)[1] == 0
    assert torch.equal(gradient, later) and not torch.equal(later, at_fork)


def test_compiled_ddp(rank, size):
    model = Model()
    train(torch.compile(DistributedDataParallel(model)), size, rank)
    check(model.state_dict(), size)


def test_compiled_functional_collectives(rank, size):
    def gathered_sum(tensor):
        total = functional.all_reduce(tensor + 1, "sum", dist.group.WORLD)
        return functional.all_gather_single(total * 2, 0, dist.group.WORLD) - 1

    result = torch.compile(gathered_sum, fullgraph=True, backend="aot_eager")(torch.ones(3) * rank)
    assert result.tolist() == [size * (size + 1) - 1] * 3 * size


@pytest.mark.parametrize("compiles", [False, True])
def test_fsdp2(compiles, rank, size):
    model, mesh = Model(), init_device_mesh("cpu", (size,))
    for module in (model.layers[0], model.layers[2], model):
        fully_shard(module, mesh=mesh)
    train(torch.compile(model, backend="aot_eager") if compiles else model, size, rank)
    check({name: weight.full_tensor() for name, weight in model.state_dict().items()}, size)


def test_the_example_learns():
    example = runpy.run_path(str(Path(__file__).parents[4] / "examples/train_ddp.py"))
    losses = example["train"](steps=30)
    assert losses[-1] < losses[0] / 4
