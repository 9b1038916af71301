"""A failure is an exception that names its cause, and the process lives on."""

import os
import re
import signal
import socket
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.nn.parallel import DistributedDataParallel

import outrigger.torch
from outrigger.torch import Error

SOON = timedelta(seconds=0.3)


def assert_failure(error, *words, ranks=None):
    assert isinstance(error, Error) and isinstance(error, dist.DistBackendError), repr(error)
    assert all(word in str(error) for word in words), error
    assert ranks is None or error.ranks == ranks


def reduce(tensor=None, op=ReduceOp.SUM):
    dist.all_reduce(torch.ones(4) if tensor is None else tensor, op)


def own_backend():
    return dist.group.WORLD._get_backend(torch.device("cpu"))


def idle():
    time.sleep(600)


def after_all_have_joined(job, action):
    """For the last rank, whose death would otherwise race with the others' start."""

    def victim():
        dist.barrier()
        job.store().wait(["ready 0"])
        action()

    return victim


def ready(job):
    dist.barrier()
    job.store().set(f"ready {dist.get_rank()}", "1")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def gather_list(count):
    dist.all_gather([torch.empty(count) for _ in range(2)], torch.ones(count))
    dist.barrier()


@pytest.mark.parametrize(
    ("one", "other", "words"),
    [
        (reduce, lambda: reduce(torch.ones(5)), ["4", "5"]),
        (reduce, lambda: reduce(torch.ones(4, dtype=torch.int32)), ["f32", "i32"]),
        (reduce, lambda: reduce(op=ReduceOp.MAX), ["sum", "max"]),
        (reduce, dist.barrier, ["allreduce", "barrier"]),
        (lambda: gather_list(50_000), lambda: gather_list(50_001), ["allgatherv"]),
    ],
    ids=["count", "type", "operator", "collective", "list"],
)
def test_ranks_that_disagree(job, one, other, words):
    for error in job.run(one, other):
        assert_failure(error, *words)


def test_a_killed_rank_is_named_by_waits_futures_and_later_calls(job):
    def survivor():
        dist.barrier()
        work = dist.all_reduce(torch.ones(4), async_op=True)
        future = work.get_future()
        job.store().set("ready 0", "1")
        with pytest.raises(RuntimeError, match="rank 1"):
            future.wait()
        with pytest.raises(Error, match="rank 1"):
            work.wait()
        assert work.is_completed() and not work.is_success()
        reduce()

    [error] = job.run(survivor, after_all_have_joined(job, die), awaited=1)
    assert_failure(error, "rank 1", ranks=(1,))


def ddp_step(job):
    """Runs a forward pass, and returns the rest of the step."""
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    loss = model(torch.ones(4)).sum()
    ready(job)
    return lambda: (loss.backward(), model)


def test_a_killed_rank_is_named_inside_ddp(job):
    def victim():
        ddp_step(job)
        job.store().wait(["ready 0"])
        die()

    [error] = job.run(lambda: ddp_step(job)(), victim, awaited=1)
    assert_failure(error, "rank 1", ranks=(1,))


def test_a_forked_child_does_not_hide_its_parents_death(job):
    reader, writer = os.pipe()

    def fork_and_die():
        if os.fork() == 0:
            os.read(reader, 1)
            os._exit(0)
        die()

    try:
        [error] = job.run(
            lambda: (ready(job), reduce()), after_all_have_joined(job, fork_and_die), awaited=1
        )
    finally:
        os.write(writer, b"x")
    assert_failure(error, "rank 1", ranks=(1,))
    assert "waited" not in str(error)


@pytest.mark.parametrize("how", ["init", "variable", "set_timeout", "monitored_barrier"])
def test_a_timeout_names_the_absent_rank(job, how):
    def waiter():
        if how == "variable":
            os.environ["OUTRIGGER_TIMEOUT"] = "0.3"
        # The same timeout covers joining, so the other rank is at the store first.
        job.store().wait(["started"])
        job.join(0, 2, {"init": 3, "variable": None}.get(how, 600))
        if how == "set_timeout":
            own_backend().set_timeout(SOON)
        dist.group.WORLD.monitored_barrier(SOON) if how == "monitored_barrier" else reduce()

    def absentee():
        job.store().set("started", "1")
        job.join(1, 2)
        idle()

    [error] = job.run(waiter, absentee, joined=False, awaited=1)
    assert_failure(error, "timed out", ranks=(1,))


def test_a_barriers_timeout_ends_with_it(job):
    def hurried():
        dist.barrier()
        job.store().wait(["arrived"])
        dist.group.WORLD.monitored_barrier(SOON)
        job.store().set("passed", "1")
        reduce()

    def slow():
        dist.barrier()
        dist.barrier(async_op=True)
        job.store().set("arrived", "1")
        job.store().wait(["passed"])
        time.sleep(2 * SOON.total_seconds())
        reduce()

    assert job.run(hurried, slow) == [None, None]


def test_abort_reaches_the_other_rank(job):
    abort = after_all_have_joined(job, lambda: dist.group.WORLD.abort())
    error, _ = job.run(lambda: (ready(job), reduce()), abort)
    assert_failure(error, "rank 1 aborted")


@pytest.mark.parametrize("where", ["call", "work", "ddp", "joining"])
def test_ctrl_c_interrupts_a_wait(job, where):
    def waiter():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        wait = {
            "call": lambda: reduce,
            "work": lambda: dist.irecv(torch.ones(1), 1).wait,
            "ddp": lambda: ddp_step(job),
            "joining": lambda: dist.new_group,
        }[where]()
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        started = time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            wait()
        return time.monotonic() - started

    def absentee():
        if where == "ddp":
            ddp_step(job)
        idle()

    # A wait that was deaf would end at the group's timeout, after 60 s.
    [seconds] = job.run(waiter, absentee, awaited=1)
    assert seconds < 30


def test_a_receive_from_any_rank_fails_once_all_have_left(job):
    leave = dist.destroy_process_group
    [error] = job.run(lambda: dist.recv(torch.ones(1)), leave, leave, awaited=1)
    assert isinstance(error, outrigger.torch.Error) and "every other rank has left" in str(error)


def test_a_pool_tensor_that_a_stopped_peer_may_write_is_refused(job):
    def survivor():
        tensor = outrigger.torch.empty(1 << 20)
        spare = dist.new_group([0])
        dist.barrier()
        own_backend().set_timeout(SOON)
        victim = int(job.store().get("victim"))
        os.kill(victim, signal.SIGSTOP)
        with pytest.raises(Error, match="discard the output tensor"):
            reduce(tensor)
        dist.all_reduce(tensor, group=spare)

    def victim():
        dist.new_group([0])
        dist.barrier()
        job.store().set("victim", str(os.getpid()))
        idle()

    [error] = job.run(survivor, victim, awaited=1)
    assert isinstance(error, ValueError) and "may still write" in str(error), repr(error)


@pytest.mark.parametrize("how", ["killed", "absent", "silent", "mismatched", "unjoined"])
def test_an_error_in_a_subgroup_leads_with_the_global_rank(job, how):
    def join():
        timeout = timedelta(seconds=2)
        return dist.new_group([2, 3], timeout, use_local_synchronization=True, group_desc="pair")

    def accuser():
        group = join()
        dist.barrier(group)
        job.store().set("ready", "1")
        if how == "silent":
            dist.recv(torch.ones(4), 3, group)
        dist.all_reduce(torch.ones(4), group=group)

    def culprit():
        if how != "unjoined":
            dist.barrier(group := join())
            job.store().wait(["ready"])
        if how == "killed":
            die()
        if how == "mismatched":
            dist.all_reduce(torch.ones(5), group=group)
        idle()

    error = job.run(int, int, accuser, culprit, awaited=3)[2]
    ranks = (2, 3) if how == "mismatched" else (3,)
    assert_failure(error, ranks=ranks)
    assert not re.search(r"ranks? [01]\b", str(error)), error
    assert ("timed out" in str(error)) == (how not in ("killed", "mismatched")), error
    if how == "unjoined":
        assert str(error).startswith("missing ranks 3:"), error
    else:
        named = ", ".join(f"rank {rank} on {socket.gethostname()}" for rank in ranks)
        assert re.match(rf"{re.escape(named)}: process group \w+ \(pair\)", str(error)), error


def test_a_receive_from_a_rank_that_has_left_fails_at_once(job):
    def receiver():
        work = dist.irecv(torch.ones(1), 1)
        dist.barrier()
        work.wait()

    def leaver():
        dist.barrier()
        dist.destroy_process_group()

    assert_failure(job.run(receiver, leaver)[0], "rank 1 has left", ranks=(1,))


def test_a_rank_that_waits_for_its_transfer_to_leave_makes_no_more_calls(job):
    def leaver():
        dist.isend(torch.ones(1), 0)
        dist.destroy_process_group()

    [error] = job.run(reduce, leaver, awaited=1)
    assert_failure(error, "rank 1 left after 0 collectives", ranks=(1,))


def test_a_callback_that_has_lost_its_place_is_refused(job):
    def early():
        other = dist.new_group()
        future = dist.barrier(async_op=True).get_future()
        late = future.then(lambda _: dist.all_reduce(torch.ones(1), group=other))
        dist.barrier(other)
        late.wait()

    def late():
        other = dist.new_group()
        dist.barrier(other)
        dist.barrier()
        dist.all_reduce(torch.ones(1), group=other)

    refused, told = job.run(early, late)
    assert "started a collective on process group 1 after later ones" in str(refused)
    assert_failure(told, "of rank 0 was refused")


def test_a_wait_behind_a_callback_that_never_returns_times_out(job):
    def stuck():
        own_backend().set_timeout(timedelta(seconds=1))
        dist.barrier(async_op=True).get_future().then(lambda _: idle())
        work = dist.barrier(async_op=True)
        job.store().set("attached", "1")
        time.sleep(0.5)
        work.wait()

    def other():
        job.store().wait(["attached"])
        dist.barrier()

    assert_failure(job.run(stuck, other)[0], "timed out", "callback that has not returned")


def test_short_waits_for_a_receive_do_not_add_up_to_the_groups_timeout(job):
    def rank():
        group = dist.new_group(timeout=timedelta(seconds=1))
        if dist.get_rank() == 1:
            dist.barrier()
            return dist.send(torch.ones(1), 0, group)
        work = dist.irecv(torch.zeros(1), 1, group)
        for _ in range(3):
            with pytest.raises(outrigger.torch.Error, match="is still running"):
                work.wait(timedelta(seconds=0.8))
        dist.barrier()
        return work.wait()

    assert job.run(rank, rank) == [True, None]


def test_a_receive_that_is_only_polled_ends_when_its_peer_dies(job):
    def poller():
        work = dist.irecv(torch.zeros(1), 1)
        dist.barrier()
        while not work.is_completed():
            time.sleep(0.01)
        work.wait()

    def peer():
        dist.barrier()
        os._exit(0)

    [error] = job.run(poller, peer, awaited=1)
    assert isinstance(error, Error) and error.ranks == (1,)
