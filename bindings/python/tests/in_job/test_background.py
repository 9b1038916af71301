"""Calls that run while Python does something else."""

import gc
import os
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import outrigger.torch
from support import reduced, same, values

COUNT = 200_000


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def total(size, count=COUNT):
    return reduced([values(r, count) for r in range(size)])


def take_turns(rank, name):
    """Returns on rank 0 at once, and on the others when rank 0 has called what it returns."""
    store = dist.distributed_c10d._get_default_store()
    if rank != 0:
        store.wait([name])
    return lambda: store.set(name, "1")


@pytest.mark.parametrize("step", [1, 2])
def test_a_call_ends_though_its_work_is_dropped(step, rank, size):
    tensor, expected = torch.empty(COUNT * step)[::step].copy_(values(rank, COUNT)), total(size)
    dist.all_reduce(tensor, async_op=True)
    eventually(lambda: torch.equal(tensor, expected))
    dist.barrier()


def test_a_barrier_ends_after_earlier_calls(rank, size):
    tensor = torch.empty(2 * COUNT)[::2].copy_(values(rank, COUNT))
    dist.all_reduce(tensor, async_op=True)
    dist.barrier()
    same(tensor, total(size))


def test_a_call_keeps_its_tensor_alive(rank, size):
    tensor = values(rank, COUNT)
    release = take_turns(rank, "alive")
    work = dist.all_reduce(tensor, async_op=True)
    if rank == 0:
        del work
        tensor.set_()
        gc.collect()
        bystanders = [torch.zeros(COUNT) for _ in range(4)]
        release()
        dist.barrier()
        assert not any(bystander.any() for bystander in bystanders)
    else:
        dist.barrier()
        same(tensor, total(size))


def test_a_wait_may_time_out_and_be_repeated(rank, size):
    release = take_turns(rank, "repeated")
    work = dist.all_reduce(tensor := values(rank, 5), async_op=True)
    if rank == 0:
        assert not work.is_completed() and not work.get_future().done()
        with pytest.raises(outrigger.torch.Error, match="has not ended after 0.01 s"):
            work.wait(timedelta(milliseconds=10))
        release()
    assert work.wait() and work.is_completed() and work.get_future().done()
    assert work.exception() is None and work.result()[0] is tensor
    same(tensor, total(size, 5))


@pytest.mark.parametrize("async_op", [False, True])
def test_other_threads_run_during_a_wait(async_op, rank):
    timer = threading.Timer(0.1, take_turns(rank, f"threads {async_op}"))
    timer.start() if rank == 0 else None
    work = dist.barrier(async_op=async_op)
    assert work is None or work.wait()


def test_futures_complete_by_themselves(rank, size):
    future = dist.all_reduce(values(rank, COUNT), async_op=True).get_future()
    same(future.then(lambda ended: ended.value()[0] + 1).wait(), total(size) + 1)


def test_a_callback_may_wait_for_another_future(rank, size):
    def again(ended):
        return dist.all_reduce(ended.value()[0], async_op=True).get_future().wait()[0]

    release = take_turns(rank, "nested")
    future = dist.all_reduce(values(rank, 5), async_op=True).get_future().then(again)
    release()
    same(future.wait(), size * total(size, 5))


def test_a_waiting_receive_holds_no_other_future_back(rank, size):
    receive = dist.irecv(got := torch.empty(3), (rank - 1) % size).get_future()
    dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
    dist.send(values(rank, 3), (rank + 1) % size)
    receive.wait()
    same(got, values((rank - 1) % size, 3))


def test_thousands_of_collectives_in_flight(rank, size):
    tensor = values(rank, 3000)
    release = take_turns(rank, "many")
    works = [dist.all_reduce(element, async_op=True) for element in tensor]
    release()
    assert all(work.wait() for work in works)
    same(tensor, total(size, 3000))


@pytest.mark.parametrize("order", [list, reversed])
def test_thousands_of_receives_before_their_sends(order, rank, size):
    left, right, tags = (rank - 1) % size, (rank + 1) % size, range(5000)
    sent, got = values(rank, len(tags)), torch.empty(len(tags))
    works = [dist.irecv(got[tag : tag + 1], left, tag=tag) for tag in tags]
    works += [dist.isend(sent[tag : tag + 1], right, tag=tag) for tag in order(tags)]
    assert all(work.wait() for work in works)
    same(got, values(left, len(tags)))


def test_contiguous_tensors_are_not_copied(size):
    def copies(profile):
        return sum(event.name in ("aten::copy_", "aten::cat") for event in profile.function_events)

    one, whole = torch.ones(10_000), torch.ones(10_000 * size)
    some, others = ([torch.ones(10_000) for _ in range(size)] for _ in range(2))
    with torch.autograd.profiler.profile() as contiguous:
        dist.all_reduce(one)
        dist.broadcast(one, 0)
        dist.all_gather_single(whole, one)
        dist.reduce_scatter_single(one, whole)
        dist.all_gather(some, one)
        dist.reduce_scatter(one, some)
        dist.all_to_all(some, others)
    with torch.autograd.profiler.profile() as strided:
        dist.all_reduce(one[::2])
    assert (copies(contiguous), copies(strided)) == (0, 2)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_workers_do_no_harm(rank, size):
    class Rows(torch.utils.data.Dataset):
        rows = outrigger.torch.empty(4, 5).copy_(values(rank, 20).view(4, 5))
        parent = os.getpid()

        def __len__(self):
            return 4

        def __getitem__(self, index):
            assert os.getpid() != self.parent
            with pytest.raises(outrigger.torch.Error, match="forked child"):
                dist.all_reduce(torch.ones(1))
            dist.group.WORLD.shutdown()
            return outrigger.torch.empty(5).copy_(self.rows[index]).clone()

    work = dist.all_reduce(tensor := values(rank, COUNT), async_op=True)
    work.get_future()
    batches = []
    for batch in DataLoader(Rows(), 2, num_workers=1, multiprocessing_context="fork"):
        dist.all_reduce(batch)
        batches.append(batch)
    work.wait()
    same(tensor, total(size))
    same(torch.cat(batches).flatten(), total(size, 20))
