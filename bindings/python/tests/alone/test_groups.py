"""Mixed groups, and those that are split, shrunk, large or wrapped for debugging."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed import fake_pg  # noqa: F401

from outrigger.torch import Error


def since(version):
    return pytest.mark.skipif(torch.__version__ < version, reason=f"PyTorch has it from {version}")


def total(value, group=None):
    dist.all_reduce(tensor := torch.tensor([value]), group=group)
    return tensor.item()


@pytest.mark.parametrize(
    "backend",
    [
        "cpu:outrigger",
        "cpu:outrigger,cuda:gloo",
        "cuda:gloo,cpu:outrigger",
        pytest.param("cuda:fake,cpu:outrigger", marks=since("2.14")),
    ],
)
def test_a_mixed_group(job, backend, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def rank():
        model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        model(torch.tensor([2.0 * dist.get_rank()])).backward()
        dist.all_gather_object(objects := [None] * 2, dist.get_rank())
        if "cuda" in backend:
            other = dist.group.WORLD._get_backend(torch.device("cuda"))
            assert other.name() == ("gloo" if "gloo" in backend else "fake")
            other.barrier().wait()
        assert "allreduce" in dist.group.WORLD.dump()
        return model.module.weight.grad.item(), objects, total(1, dist.new_group())

    job.backend = backend
    assert job.run(rank, rank) == [(1, [0, 1], 2)] * 2


def test_another_backends_group_is_as_it_was(job, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert job.run(lambda: hasattr(dist.new_group(backend="gloo"), "dump")) == [False]


@since("2.9")
def test_split(job):
    def rank():
        own = dist.get_rank()
        # The function of this name refuses any backend where there is no accelerator.
        half = dist.group.WORLD.split_group([own % 2, own % 2 + 2], group_name="half")
        half.allreduce(tensor := torch.tensor([own])).wait()
        assert (dist.group.WORLD.split_group([0], group_name="first") is None) == (own != 0)
        if own == 3:
            half.abort()
        elif own == 1:
            with pytest.raises(Error, match="^rank 3 on .*: process group half") as raised:
                half.barrier().wait()
            assert raised.value.ranks == (3,)
        return half.rank(), tensor.item(), total(1)

    assert job.run(*[rank] * 4) == [(0, 2, 4), (0, 4, 4), (1, 2, 4), (1, 4, 4)]


@since("2.10")
@pytest.mark.parametrize("dies", [False, True])
def test_shrink(job, dies):
    def survivor():
        own = dist.get_rank()
        if dies:
            with pytest.raises(Error, match="rank 2"):
                total(own)
        dist.shrink_group([2], shrink_flags=dist.distributed_c10d.SHRINK_ABORT if dies else 0)
        return dist.get_world_size(), total(own + 1), "allreduce" in dist.group.WORLD.dump()

    def excluded():
        job.store().wait(["joined 0", "joined 1"])
        if dies:
            os.kill(os.getpid(), signal.SIGKILL)

    def joined():
        job.store().set(f"joined {dist.get_rank()}", "1")
        return survivor()

    assert job.run(joined, joined, excluded, awaited=2) == [(2, 3, True)] * 2


def test_the_groups_name_and_sequence_number(job):
    def rank():
        assert (type(dist.group.WORLD), dist.group.WORLD.name()) == (dist.ProcessGroup, "outrigger")
        return [total(1) and dist.group.WORLD._get_sequence_number_for_group() for _ in range(2)]

    assert job.run(rank, rank) == [[1, 2]] * 2


def test_abort_ends_a_call_that_nobody_meets(job):
    def aborter():
        job.store().wait(["joined"])
        work = dist.barrier(async_op=True)
        dist.distributed_c10d._abort_process_group()
        work.wait()

    error, _ = job.run(aborter, lambda: job.store().set("joined", "1"))
    assert isinstance(error, Error) and "rank 0 aborted" in str(error)


def test_a_monitored_barrier_names_every_missing_rank(job):
    def present():
        dist.group.WORLD.monitored_barrier(dist.default_pg_timeout / 3600, wait_all_ranks=True)

    error = job.run(present, int, present, int)[0]
    assert isinstance(error, Error) and error.ranks == (1, 3), repr(error)


def test_lists_in_a_group_too_large_for_a_call_each(job):
    size = 33

    def rank():
        own = dist.get_rank()
        outputs = [torch.empty(by + own) for by in range(size)]
        dist.all_to_all(outputs, [torch.full((own + to,), own - to / 2) for to in range(size)])
        return all((output == by - own / 2).all() for by, output in enumerate(outputs))

    assert job.run(*[rank] * size) == [True] * size


def test_debug_detail(job, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("TORCH_DISTRIBUTED_DEBUG", "DETAIL")

    def rank(number):
        dist.set_debug_level_from_env()
        job.join(number, 2)
        model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        model(torch.tensor([2.0 * number])).backward()
        assert model.module.weight.grad.item() == 1 and not dist.group.WORLD.is_offloaded
        dist.all_reduce(torch.ones(1 + number))

    for error in job.run(lambda: rank(0), lambda: rank(1), joined=False):
        assert "Detected mismatch between collectives on ranks" in str(error), repr(error)


def test_a_forked_child_makes_a_group_of_its_own(job, tmp_path):
    """Not run on Gloo, where the forked child can hang."""

    def rank():
        number = dist.get_rank()
        dist.barrier(async_op=True).get_future().wait()
        if (child := os.fork()) == 0:
            try:
                dist.distributed_c10d._update_default_pg(None)
                dist.distributed_c10d._world.pg_names.clear()
                dist.distributed_c10d._unregister_all_process_groups()
                store = dist.FileStore(str(tmp_path / "children"), 2)
                dist.init_process_group("outrigger", store=store, rank=number, world_size=2)
                future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
                total = torch.futures.wait_all([future])[0][0].item()
                store.set(str(number), "1")
                store.wait(["0", "1"])
                os._exit(int(total))
            finally:
                os._exit(100)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        dist.all_reduce(ranks := torch.ones(1))
        return status, ranks.item()

    assert job.run(rank, rank) == [(2, 2)] * 2
