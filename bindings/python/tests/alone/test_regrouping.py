"""The default group shrinks to its survivors, and grows by newcomers."""

import os
import signal
import socket
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import outrigger.torch as ot

PATIENCE = timedelta(seconds=60)


@pytest.fixture
def address(job, monkeypatch):
    """A socket that is bound and not listening keeps its port for the job."""
    monkeypatch.setenv("OUTRIGGER_JOB_ID", "regrouping")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


def total(value, group=None):
    tensor = torch.tensor([value])
    dist.all_reduce(tensor, group=group)
    return tensor.item()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_rank_is_replaced_and_training_goes_on(job, address):
    def train():
        rank = dist.get_rank()
        torch.manual_seed(rank)
        model = DistributedDataParallel(torch.nn.Linear(4, 1))
        model(torch.randn(2, 4)).sum().backward()
        pair = dist.new_group([0, 2])
        assert rank == 1 or total(rank + 1, pair) == 4
        with pytest.raises(RuntimeError, match="has no store"):
            dist.new_group(backend="gloo")
        if hasattr(dist, "shrink_group"):
            assert total(1, dist.group.WORLD.split_group([0, 1, 2])) == 3
            with pytest.raises(ValueError, match=r"needs outrigger\.torch\.shrink"):
                dist.shrink_group([(rank + 1) % 3])
        return rank, dist.get_world_size(), model.module.weight.grad.tolist()

    def member(rank):
        job.join(rank, 3)
        port = ot.Port(address) if rank == 2 else None
        assert ot.grow(port) is None
        job.store().set(f"ready {rank}", "1")
        if rank == 0:
            job.store().wait(["ready 1", "ready 2"])
            die()
        with pytest.raises(ot.Error, match="rank 0"):
            total(1)
        assert ot.shrink().old_ranks == [1, 2]
        assert total(1) == 2
        job.store().set("shrunk", "1")
        assert port is None or port.wait(1, PATIENCE) == 1
        assert ot.grow(port).old_ranks == [0, 1]
        return train()

    def newcomer():
        job.store().wait(["shrunk"])
        ot.join(address)
        return train()

    ranks = lambda: member(1), lambda: member(2), newcomer, lambda: member(0)
    results = job.run(*ranks, joined=False, awaited=3)
    assert results == [(rank, 3, results[0][2]) for rank in range(3)]


def test_survivors_learn_the_last_collective_that_all_completed(job):
    def rank():
        own, pair = dist.get_rank(), dist.new_group([0, 1])
        total(1)
        agreed = ot.sequence()
        if own == 0:
            # A broadcast can end on its root before the last rank has made the call.
            dist.broadcast(torch.ones(1), 0)
        if own == 2:
            dist.broadcast(torch.ones(1), 0)
            job.store().wait(["done 0", "done 1"])
            die()
        job.store().set(f"done {own}", "1")
        with pytest.raises(ot.Error):
            # Rank 1 waits for a healthy rank, and must not be left out for that.
            total(1, pair) if own == 1 else dist.recv(torch.ones(1), 2)
        survivors = ot.shrink()
        ahead = [completed - agreed for completed in survivors.completed]
        return ahead, survivors.last_completed == agreed, total(1)

    assert job.run(rank, rank, rank, awaited=2) == [([1, 0], True, 2)] * 2


def test_mistakes_are_named(job, address, monkeypatch):
    monkeypatch.setenv("OUTRIGGER_CONNECT_TIMEOUT", "1")

    def rank():
        with pytest.raises(ot.Error, match="cannot join the job at"):
            ot.join(address)
        with pytest.raises(ValueError, match="has no port"):
            ot.Port("127.0.0.1")
        port = ot.Port(address)
        port.close()
        assert port.wait(1, PATIENCE) == 0
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        with pytest.raises(ValueError, match="has a default group already"):
            ot.join(address)
        with pytest.raises(ValueError, match="only backend must be outrigger"):
            ot.grow()

    assert job.run(rank, joined=False) == [None]
