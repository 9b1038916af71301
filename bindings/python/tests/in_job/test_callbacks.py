"""The collectives that callbacks start have one order, whenever each rank's callbacks run."""

import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power_sgd
from torch.nn.parallel import DistributedDataParallel

from support import same


def start(value):
    return dist.all_reduce(torch.tensor([value]), async_op=True).get_future()


def dawdle(condition):
    time.sleep(0.15 if condition else 0)


@pytest.mark.parametrize("attach", ["then", "add_done_callback", "collect_all"])
def test_a_callbacks_collective_comes_before_the_threads_next(attach, rank, size):
    sums = []

    def callback(_):
        dawdle(rank == 0)
        sums.append(start(1).wait()[0].item())

    # The other ranks attach to a future that has completed, and rank 0 to one that has not.
    dawdle(rank != 0)
    future = start(0)
    if rank != 0:
        future.wait()
    if attach == "collect_all":
        torch.futures.collect_all([future]).then(callback)
    else:
        getattr(future, attach)(callback)
    assert start(100).wait()[0].item() == 100 * size
    assert sums == [size]


def test_callbacks_take_the_order_in_which_they_were_attached(rank, size):
    def adding(value):
        return lambda _: start(value).wait()[0].item()

    dawdle(rank != 0)
    first, second = start(0), start(0)
    if rank != 0:
        second.wait()
    futures = [second.then(adding(1)), first.then(adding(10)), second.then(adding(100))]
    futures.append(futures[0].then(adding(1000)))
    assert torch.futures.wait_all(futures) == [size * value for value in (1, 10, 100, 1000)]


def test_a_callback_that_raises_fails_its_future_and_no_more(size):
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        start(0).then(lambda _: 1 / 0).wait()
    assert start(1).wait()[0].item() == size


def test_power_sgd_with_equal_buckets(rank, size):
    def train(hook):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(3)))
        parallel = DistributedDataParallel(model, bucket_cap_mb=0.01)
        state = power_sgd.PowerSGDState(None, start_powerSGD_iter=2)
        parallel.register_comm_hook(state, hook)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        torch.manual_seed(1 + rank)
        for _ in range(5):
            optimizer.zero_grad()
            parallel(torch.randn(4, 64)).square().mean().backward()
            optimizer.step()
        assert len(state.p_memory_dict) == 3
        return torch.cat([weight.detach().flatten() for weight in model.parameters()])

    def one_at_a_time(state, bucket):
        future = power_sgd.powerSGD_hook(state, bucket)
        future.wait()
        return future

    def skewed(state, bucket):
        dawdle(rank == 0 and state.iter == 3)
        return power_sgd.powerSGD_hook(state, bucket)

    weights = train(skewed)
    same(weights, train(one_at_a_time))
    dist.all_gather(everyones := [torch.empty_like(weights) for _ in range(size)], weights)
    same(everyones, [weights] * size)


def test_callbacks_that_use_another_group(rank, size):
    other = dist.new_group()

    def on_other(value, delay):
        def callback(_):
            dawdle(delay)
            dist.all_reduce(tensor := torch.tensor([value]), group=other)
            return tensor.item()

        return callback

    dawdle(rank != 0)
    futures = [start(0).then(on_other(value, rank == value)) for value in (0, 1, 10)]
    assert [future.wait() for future in futures] == [0, size, 10 * size]
    # The group now knows that callbacks use it, so its own calls keep their place too.
    future = start(0).then(on_other(1, rank == 0))
    assert on_other(100, False)(None) == 100 * size and future.wait() == size
    dist.destroy_process_group(other)


def test_a_wait_ends_after_the_calls_callbacks(rank):
    dawdle(rank != 0)
    work, seen = dist.barrier(async_op=True), []
    work.get_future().add_done_callback(lambda _: seen.append(dawdle(True)))
    work.wait()
    assert seen == [None]
