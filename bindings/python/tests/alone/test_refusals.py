"""A call that only some ranks refuse is an error for the others, and never another call's data."""

import contextlib

import pytest
import torch
import torch.distributed as dist

from outrigger.torch import Error


def assert_blames(error, rank):
    assert isinstance(error, Error) and f"of rank {rank} was refused" in str(error), repr(error)


def test_a_broadcast_that_only_the_root_accepts(job):
    def broadcasts():
        with contextlib.suppress(ValueError):
            dist.broadcast(torch.ones(1).expand(8), 0)
        dist.broadcast(tensor := torch.full((8,), 2.0), 0)
        assert tensor.tolist() == [2] * 8
        dist.barrier()

    for error in job.run(broadcasts, broadcasts):
        assert_blames(error, 1)


@pytest.mark.parametrize("retries", [False, True])
def test_a_copy_for_which_there_is_no_memory(job, retries):
    def unlucky():
        dist.barrier()
        with pytest.raises(RuntimeError, match="allocate"):
            dist.reduce(torch.ones(1).expand(1 << 58), 0)
        if retries:
            dist.reduce(torch.ones(4), 0)

    def other():
        dist.barrier()
        dist.reduce(torch.ones(4), 0)

    assert_blames(job.run(other, unlucky)[0], 1)


@pytest.mark.parametrize("refuser", [0, 1])
@pytest.mark.parametrize("retries", [False, True])
def test_a_transfer_that_one_side_refuses(job, refuser, retries):
    def transfer():
        dist.barrier()
        rank = dist.get_rank()
        call = dist.recv if rank else dist.send
        if rank == refuser:
            with pytest.raises(ValueError, match="has been freed"):
                (freed := torch.ones(4)).untyped_storage().resize_(0)
                call(freed, 1 - rank)
        if rank != refuser or retries:
            call(torch.ones(4), 1 - rank)

    assert_blames(job.run(transfer, transfer)[1 - refuser], refuser)
