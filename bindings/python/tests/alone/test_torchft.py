"""The process group for torchft."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from outrigger.torch import Error, _joining

pytest.importorskip("torchft", reason="torchft is not installed")

from torchft.checkpointing.pg_transport import PGTransport  # noqa: E402

from outrigger.torchft import ProcessGroupOutrigger  # noqa: E402

EXAMPLE = Path(__file__).parents[4] / "examples/train_torchft.py"
LONG, SHORT = timedelta(seconds=60), timedelta(seconds=0.5)
#: Far less than `LONG`, and enough for a busy machine.
PROMPT_SECONDS = 5


@pytest.fixture
def store(job):
    """The address of a store, whose process is apart from the ranks'."""

    def serve():
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        kept.append(dist.TCPStore("127.0.0.1", port, 1, True, master_listen_fd=listener.detach()))
        return f"127.0.0.1:{port}"

    kept = []
    return job.run(serve, joined=False)[0]


def run(job, function, size, awaited=None):
    ranks = [partial(function, rank) for rank in range(size)]
    return job.run(*ranks, joined=False, awaited=awaited)


def formed(store, rank, size, **timeouts):
    group = ProcessGroupOutrigger(**timeouts)
    group.configure(f"{store}/first", str(rank), rank, size)
    return group


def total(group):
    tensor = torch.ones(50_000)
    group.allreduce([tensor], dist.ReduceOp.SUM).wait()
    return tensor.unique().item()


def test_the_other_collectives_and_callbacks_work(job, store):
    def main(rank):
        group = formed(store, rank, 2)
        own, summed = torch.tensor([rank + 1.0]), torch.zeros(1)
        gathered, swapped = [torch.zeros(1), torch.zeros(1)], torch.zeros(2)
        group.allgather([gathered], [own], c10d.AllgatherOptions()).wait()
        group.reduce_scatter([summed], [[own, own * 10]], c10d.ReduceScatterOptions()).wait()
        group.alltoall_base(swapped, own.repeat(2), [], [], c10d.AllToAllOptions()).wait()
        later = group.broadcast_one(own, 1).get_future().then(lambda _: total(group)).wait()
        group.barrier().wait()
        return torch.cat([*gathered, summed, swapped, own]).tolist(), later, group.errored()

    assert run(job, main, 2) == [([1, 2, summed, 1, 2, 2], 2, None) for summed in (3, 30)]


def test_reconfiguring_leaks_nothing(job, store):
    def held():
        mappings = Path("/proc/self/maps").read_text().count("memfd:")
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), mappings

    def main(rank):
        # Each replica has a launcher of its own.
        os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0", TORCHELASTIC_RUN_ID=str(rank))
        group, counts = ProcessGroupOutrigger(), []
        for quorum in range(52):
            group.configure(f"{store}/{quorum}", str(rank), (rank + quorum) % 3, 3, quorum)
            assert total(group) == 3
            everyone.wait()
            if quorum in (1, 51):
                group.shutdown()
                time.sleep(0.3)
                counts.append(held())
        return [max(after - before, 0) for before, after in zip(*counts, strict=True)]

    everyone = job.context.Barrier(3, timeout=30)
    assert run(job, main, 3) == [[0, 0, 0]] * 3


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_reconfiguring_does_not_wait_for_a_lost_rank(job, store, fate):
    def main(rank):
        group = formed(store, rank, 3)
        assert total(group) == 3
        everyone.wait()
        if rank == 2:
            os.kill(os.getpid(), fate)
        work = group.allreduce([torch.ones(50_000)], dist.ReduceOp.SUM)
        started = time.monotonic()
        group.configure(f"{store}/second", str(rank), rank, 2)
        assert time.monotonic() - started < PROMPT_SECONDS
        with pytest.raises(Error):
            work.wait()
        return total(group), group.size(), group.errored()

    everyone = job.context.Barrier(3, timeout=30)
    assert run(job, main, 3, awaited=2) == [(2, 2, None)] * 2


def test_errored_names_the_dead_rank_without_a_wait(job, store):
    def main(rank):
        group = ProcessGroupOutrigger()
        group.configure(f"{store}/first", str(rank), rank, 2, 7, 0, 1, [4, 9])
        assert total(group) == 2 and group.errored() is None
        everyone.wait()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        group.barrier()
        deadline = time.monotonic() + PROMPT_SECONDS
        while not group.errored() and time.monotonic() < deadline:
            time.sleep(0.01)
        return group.errored().ranks, "quorum 7" in str(group.errored())

    everyone = job.context.Barrier(2, timeout=30)
    assert run(job, main, 2, awaited=1) == [((9,), True)]


@pytest.mark.parametrize("cause", ["aborted", "timed out"])
def test_a_stalled_call_ends_and_the_group_forms_again(job, store, cause):
    def main(rank):
        group = formed(store, rank, 2)
        if rank == 0:
            if cause == "aborted":
                threading.Timer(0.2, group.abort).start()
            else:
                group.set_timeout(SHORT)
            started = time.monotonic()
            with pytest.raises(Error):
                total(group)
            assert time.monotonic() - started < PROMPT_SECONDS
            assert cause in str(group.errored())
            time.sleep(0.2)
            group.set_timeout(LONG)
        everyone.wait()
        with pytest.raises(Error):
            total(group)
        group.configure(f"{store}/second", str(rank), rank, 2)
        return total(group), group.errored()

    everyone = job.context.Barrier(2, timeout=30)
    assert run(job, main, 2) == [(2, None)] * 2


@pytest.mark.parametrize("cause", ["aborted", "missing ranks 1"])
def test_the_wait_for_a_member_that_never_comes_ends(job, store, cause):
    def main(rank):
        group = ProcessGroupOutrigger(join_timeout=LONG if cause == "aborted" else SHORT)
        if cause == "aborted":
            threading.Timer(0.5, group.abort).start()
        started = time.monotonic()
        with pytest.raises(Error, match=cause):
            group.configure(f"{store}/first", "0", 0, 2)
        assert time.monotonic() - started < PROMPT_SECONDS
        assert cause in str(group.errored())
        with pytest.raises(Error, match="needs `configure`"):
            total(group)
        group.configure(f"{store}/second", "0", 0, 1)
        return total(group), group.errored()

    assert run(job, main, 1) == [(1, None)]


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
@pytest.mark.parametrize("victim", [0, 1])
def test_a_member_that_is_lost_while_joining_costs_only_the_timeout(job, store, victim, fate):
    def give_address_and_go(exchange, address):
        allgather(exchange, address)
        os.kill(os.getpid(), fate)

    def survive():
        group = ProcessGroupOutrigger(timeout=timedelta(seconds=1))
        started = time.monotonic()
        with pytest.raises(Error):
            group.configure(f"{store}/first", "0", 1 - victim, 2)
            total(group)
        assert time.monotonic() - started < PROMPT_SECONDS
        group.configure(f"{store}/second", "0", 0, 1)
        return total(group)

    def fail():
        _joining._Exchange.allgather = give_address_and_go
        formed(store, victim, 2)

    allgather = _joining._Exchange.allgather
    assert job.run(survive, fail, joined=False, awaited=1) == [1]


@pytest.mark.parametrize("in_place", [False, True])
def test_a_checkpoint_travels_over_the_group(job, store, in_place):
    def state(scale):
        weights = torch.arange(1e6).view(1000, 1000) * scale
        return {"weights": weights.t(), "half": weights[0].bfloat16(), "step": 5 * scale}

    def main(rank):
        group, own = formed(store, rank, 3), state(0)
        transport = PGTransport(
            group, LONG, torch.device("cpu"), (lambda: own) if in_place else None
        )
        if rank == 0:
            return transport.send_checkpoint([1, 2], 5, state(1), LONG)
        received = transport.recv_checkpoint(0, transport.metadata(), 5, LONG)
        torch.testing.assert_close(received, state(1), rtol=0, atol=0)
        return torch.equal(own["weights"], received["weights"])

    assert run(job, main, 3) == [None, in_place, in_place]


def test_training_through_kills_ends_with_equal_weights(job, monkeypatch):
    monkeypatch.setenv("RUST_LOG", "error")
    command = [sys.executable, EXAMPLE, "--seed", "1", "--kills", "3"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as run:
        try:
            output, _ = run.communicate(timeout=120)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)
    assert run.returncode == 0
    assert output.count("killed replica") == 3
    ends = re.findall(r"step (\d+), loss (\S+) -> (\S+), weights (\w+)", output)
    assert len(ends) == 3
    assert len({(step, weights) for step, _, _, weights in ends}) == 1
    assert all(float(last) < float(first) / 20 for _, first, last, _ in ends)
