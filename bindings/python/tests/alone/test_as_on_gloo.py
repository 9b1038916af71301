"""Programs that work on Gloo. Each runs there too, which shows that it does."""

import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist


def count_ranks(group=None):
    dist.all_reduce(tensor := torch.ones(1), group=group)
    return tensor.item()


@pytest.mark.parametrize("source", [1, None])
def test_a_receive_that_nobody_waits_for_outlasts_the_timeout(either, source):
    def rank():
        group, tensor = dist.new_group(timeout=timedelta(seconds=1)), torch.zeros(4)
        work = dist.irecv(tensor, source, group) if dist.get_rank() == 0 else None
        dist.barrier(group)
        time.sleep(1.5)
        assert count_ranks(group) == 2
        work.wait() if work else dist.send(tensor.add_(7), 0, group)
        return tensor.tolist()

    assert either.run(rank, rank) == [[7] * 4] * 2


def test_a_waits_own_timeout_outranks_the_groups(either):
    def rank():
        group = dist.new_group(timeout=timedelta(seconds=1))
        if dist.get_rank() == 0:
            return dist.irecv(torch.zeros(1), 1, group).wait(timedelta(seconds=60))
        time.sleep(2)
        return dist.isend(torch.ones(1), 0, group).wait()

    assert either.run(rank, rank) == [True, True]


def test_a_receive_that_nobody_waits_for_outlasts_its_peer(either):
    def rank():
        standing = dist.irecv(torch.zeros(1), 2) if dist.get_rank() == 0 else None
        dist.barrier()
        if dist.get_rank() == 2:
            dist.destroy_process_group()
            return either.store().set("left", "1")
        either.store().wait(["left"])
        time.sleep(0.5)
        (dist.recv if standing else dist.send)(
            tensor := torch.tensor(dist.get_rank()), 1 - dist.get_rank(), tag=1
        )
        return tensor.item()

    assert either.run(rank, rank, rank) == [1, 1, None]


@pytest.mark.parametrize("attaches", [False, True])
def test_a_backward_hook_takes_futures_that_peers_meet_after_a_barrier(either, attaches):
    def rank():
        other, futures = dist.new_group(), []

        def hook(_):
            for value in (1.0, 10.0):
                future = dist.all_reduce(torch.tensor(value), async_op=True).get_future()
                futures.append(future.then(lambda ended: ended.value()) if attaches else future)

        if dist.get_rank() == 0:
            (leaf := torch.ones(1, requires_grad=True)).register_hook(hook)
            leaf.sum().backward()
        dist.barrier(other)
        if dist.get_rank() == 1:
            hook(None)
        return [future.wait()[0].item() for future in futures]

    assert either.run(rank, rank) == [[2, 20]] * 2


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_handler_runs_after_the_call_and_may_make_another(either, number):
    """Lightning's handlers broadcast, and save checkpoints."""

    def signalled():
        tensor, seen = torch.ones(1), []
        signal.signal(number, lambda *_: seen.extend([tensor.item(), count_ranks()]))
        threading.Timer(0.1, os.kill, (os.getpid(), number)).start()
        dist.all_reduce(tensor)
        return seen

    def late():
        time.sleep(1)
        return [count_ranks(), count_ranks()]

    assert either.run(signalled, late) == [[2, 2]] * 2


def test_a_storm_of_signals_disturbs_nothing(either):
    def rank():
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
        tensors = [torch.ones(1 << (power % 20)) for power in range(60)]
        for tensor in tensors:
            dist.all_reduce(tensor)
        signal.setitimer(signal.ITIMER_REAL, 0)
        return all((tensor == 2).all() for tensor in tensors)

    assert either.run(rank, rank) == [True, True]


def test_a_timeout_of_centuries(either):
    def rank():
        group = dist.new_group(timeout=timedelta(days=365 * 200))
        return dist.barrier(group, async_op=True).wait(timedelta(days=365 * 200))

    assert either.run(rank, rank) == [True, True]


def test_ranks_that_vanish_after_their_last_call(either):
    """A rank that `multiprocessing` has forked ends so, with no exit handler."""
    ranks, totals = 7, either.context.Array("f", 7)

    def rank():
        totals[dist.get_rank()] = count_ranks()
        os._exit(0)

    for _ in range(10):
        totals[:] = [0] * ranks
        either.run(*[rank] * ranks, awaited=0)
        either.await_exits()
        assert totals[:] == [ranks] * ranks


@pytest.mark.parametrize("limit", [None, timedelta(seconds=50)])
@pytest.mark.parametrize("ending", ["dies", "leaves"])
def test_a_wait_for_a_posted_receive_ends_with_its_peer(either, ending, limit):
    def waiter():
        work = dist.irecv(torch.zeros(1), 1)
        dist.barrier()
        work.wait(limit) if limit else work.wait()

    def peer():
        dist.barrier()
        time.sleep(0.3)
        if ending == "leaves":
            dist.destroy_process_group()
        os._exit(0)

    [error] = either.run(waiter, peer, awaited=1)
    assert isinstance(error, RuntimeError) and "timed out" not in str(error).lower()
    assert either.backend == "gloo" or error.ranks == (1,)


def test_a_group_with_an_unmet_receive_is_destroyed_before_its_peer_gets_there(either):
    def rank():
        group = dist.new_group()
        if dist.get_rank() == 0:
            kept = dist.irecv(torch.zeros(1), 1, group)  # noqa: F841
            dist.destroy_process_group(group)
        return count_ranks()

    assert either.run(rank, rank) == [2, 2]


def test_a_rank_that_leaves_a_receive_behind_does_not_wait_for_a_peer_that_waits_for_it(either):
    def leaver():
        kept = dist.irecv(torch.zeros(1), 0)  # noqa: F841
        dist.barrier()
        dist.destroy_process_group()
        os._exit(0)

    def waiter():
        dist.barrier()
        dist.recv(torch.zeros(1), 1)

    [error] = either.run(waiter, leaver, awaited=1)
    assert isinstance(error, RuntimeError) and "timed out" not in str(error).lower()


def test_a_group_is_destroyed_in_an_except_block_with_a_call_in_flight(either):
    def early():
        work = dist.all_reduce(torch.ones(1), async_op=True)
        try:
            next(iter([]))
        except StopIteration:
            dist.destroy_process_group()
        return work.wait()

    def late():
        time.sleep(0.3)
        return count_ranks()

    assert either.run(early, late) == [True, 2]


def test_a_forked_worker_returns_from_a_broadcast_that_its_peer_has_yet_to_make(either):
    def root():
        either.join(1, 2)
        dist.broadcast(torch.tensor(7), 1)

    def rank():
        worker = either.context.Process(target=root)
        worker.start()
        either.join(0, 2)
        worker.join(1)
        time.sleep(0.1)
        dist.broadcast(tensor := torch.tensor(0), 1)
        return tensor.item()

    assert either.run(rank, joined=False) == [7]


@pytest.mark.parametrize("shape", ["chained", "two futures"])
def test_a_callback_blocks_in_a_collective_behind_another_callback(either, shape):
    def rank():
        time.sleep(0.3 * dist.get_rank())
        work = dist.all_reduce(torch.ones(1), async_op=True)
        first = work.get_future()
        later = first.then(lambda _: None) if shape == "chained" else first
        (first if shape == "chained" else work.get_future()).add_done_callback(lambda _: None)
        return later.then(lambda _: count_ranks()).wait()

    assert either.run(rank, rank) == [2, 2]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_coalesced_call_lists_memory_twice(either):
    def rank():
        tensor = torch.ones(4)
        dist.all_reduce_coalesced([tensor[:3], tensor[:3], tensor[2:]])
        return tensor.tolist()

    assert either.run(rank, rank) == [[2] * 4] * 2
