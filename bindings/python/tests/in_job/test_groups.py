"""The job itself, groups made from it, functional collectives and refused calls."""

import re

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

import outrigger.torch
from support import reduced, same, values


def bytes_sent_to_dpu():
    return sum(map(int, re.findall(r"DPU worker .*: sent (\d+) B", dist.group.WORLD.dump())))


def test_the_job_is_as_launched(pytestconfig, size):
    assert (dist.get_backend(), size) == ("outrigger", pytestconfig.option.ranks)
    before = bytes_sent_to_dpu()
    dist.all_reduce(torch.ones(1 << 16))
    assert dist.group.WORLD.is_offloaded == pytestconfig.option.offloaded
    assert (bytes_sent_to_dpu() > before) == pytestconfig.option.offloaded


def test_new_group(pytestconfig, rank, size):
    members = [size - 2, size - 1]
    group, alone = dist.new_group(members), dist.new_group([0])
    if rank in members:
        assert group.is_offloaded == pytestconfig.option.offloaded
        dist.all_reduce(tensor := values(rank, 20_000), group=group)
        same(tensor, reduced([values(r, 20_000) for r in members]))
        dist.broadcast(tensor := values(rank, 3), src=size - 1, group=group)
        same(tensor, values(size - 1, 3))
        if rank == size - 1:
            dist.send(values(rank, 3, block=1), size - 2, group=group)
        else:
            assert dist.recv(tensor, group=group) == size - 1
            same(tensor, values(size - 1, 3, block=1))
        dist.destroy_process_group(group)
        with pytest.raises(outrigger.torch.Error, match="was destroyed"):
            group.allreduce([tensor])
    if rank == 0:
        dist.all_gather(outputs := [torch.empty(20_000)], values(0, 20_000), group=alone)
        same(outputs, [values(0, 20_000)])
        dist.destroy_process_group(alone)


def test_functional_collectives(rank, size):
    group, all_values = dist.group.WORLD, [values(r, 2 * size) for r in range(size)]
    own, total = all_values[rank], reduced(all_values)
    cases = [
        (functional.all_reduce(own, "max", group), reduced(all_values, ReduceOp.MAX)),
        (functional.all_gather_single(own, 0, group), torch.cat(all_values)),
        (functional.reduce_scatter_single(own, "sum", 0, group), total.chunk(size)[rank]),
        (functional.broadcast(own, 1, group), all_values[1]),
        (
            functional.all_to_all_single(own, None, None, group),
            torch.cat([tensor.chunk(size)[rank] for tensor in all_values]),
        ),
        (
            torch.cat(functional.all_reduce_coalesced([own, -own], "sum", group)),
            torch.cat([total, -total]),
        ),
    ]
    for actual, expected in cases:
        same(actual + 0, expected)
    dist.all_reduce(pending := functional.all_reduce(own, "sum", group))
    same(pending + 0, size * total)


def test_the_groups_own_shorthands(rank, size):
    group, all_values = dist.group.WORLD, [values(r, 3) for r in range(size)]
    group.allreduce(tensor := values(rank, 3), ReduceOp.MAX).wait()
    same(tensor, reduced(all_values, ReduceOp.MAX))
    group.broadcast(tensor := values(rank, 3), root=1).get_future().wait()
    same(tensor, all_values[1])
    group.allgather(outputs := [torch.empty(3) for _ in range(size)], values(rank, 3)).wait()
    same(outputs, all_values)
    group.barrier().wait()


def test_several_tensors_on_each_rank(rank, size):
    group, everyones = (
        dist.group.WORLD,
        [values(r, 3, block=b) for r in range(size) for b in (0, 1)],
    )
    group.allreduce(tensors := [values(rank, 3, block=b) for b in (0, 1)]).wait()
    same(tensors, [reduced(everyones)] * 2)
    options = dist.BroadcastOptions()
    options.rootRank = options.rootTensor = 1
    group.broadcast(tensors := [values(rank, 3, block=b) for b in (0, 1)], options).wait()
    same(tensors, [everyones[3]] * 2)


@pytest.mark.parametrize("order", [list, reversed])
def test_a_send_to_oneself(order, rank, size):
    got, peers = torch.zeros(size, 3, 2)[..., 0], range(size)
    sends = [dist.P2POp(dist.isend, values(rank, 3, block=peer), peer) for peer in peers]
    receives = [dist.P2POp(dist.irecv, got[peer], peer) for peer in peers]
    for work in dist.batch_isend_irecv(list(order(sends + receives))):
        work.wait()
    same(got, torch.stack([values(peer, 3, block=rank) for peer in peers]))

    works = dist.isend(torch.ones(2), rank), dist.irecv(torch.ones(3), rank)
    for work in works:
        with pytest.raises(outrigger.torch.Error, match="a send of 2 Float to this rank itself"):
            work.wait()


def test_the_sequence_number_counts_collectives(rank, size):
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    before = backend._get_sequence_number_for_group()
    dist.all_gather([torch.empty(50_000) for _ in range(size)], torch.ones(50_000))
    if rank < 2:
        (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)
    assert backend._get_sequence_number_for_group() == before + 1


def test_coalescing_manager(rank, size):
    outputs = [torch.empty(size * n) for n in (2, 3)]
    with dist._coalescing_manager():
        for output in outputs:
            dist.all_gather_single(output, values(rank, len(output) // size))
    same(outputs, [torch.cat([values(r, n) for r in range(size)]) for n in (2, 3)])


def freed():
    tensor = torch.ones(8)[4:]
    tensor.untyped_storage().resize_(0)
    return tensor


def ones(*size, dtype=None):
    return torch.ones(size, dtype=dtype)


REFUSALS = {
    "reduce torch.float32 with ReduceOp.BOR": lambda n: dist.all_reduce(ones(3), ReduceOp.BOR),
    "torch.bool with ReduceOp.AVG": lambda n: dist.all_reduce(ones(3).bool(), ReduceOp.AVG),
    "reduce torch.float8_e5m2": lambda n: dist.all_reduce(ones(3).to(torch.float8_e5m2)),
    "has 1 tensors for . ranks": lambda n: dist.all_gather([ones(3)], ones(3)),
    "has 2 elements, not 3": lambda n: dist.all_gather([ones(2)] * n, ones(3)),
    "the output has 5 elements": lambda n: dist.all_gather_single(ones(5), ones(3)),
    "different types": lambda n: dist.all_gather_single(ones(n), ones(1, dtype=torch.int32)),
    "5 rows do not divide": lambda n: dist.all_to_all_single(ones(5), ones(5)),
    "does not split": lambda n: dist.all_to_all_single(ones(n), ones(n), [1] * n, [2] * n),
    "no rank 9": lambda n: dist.broadcast(ones(3), group_src=9, async_op=True),
    "no rank -1": lambda n: dist.isend(ones(3), group_dst=-1),
    "expanded tensor": lambda n: dist.all_reduce(ones(1).expand(3)),
    "has been freed": lambda n: dist.all_reduce(freed()),
    "only with ReduceOp.SUM": lambda n: dist.all_reduce(ones(3).to_sparse(), ReduceOp.MAX),
    "different shapes": lambda n: dist.group.WORLD.allreduce([ones(3), ones(4)]),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_call_that_every_rank_refuses_leaves_the_group_working(message, size):
    with pytest.raises(ValueError, match=message):
        REFUSALS[message](size)
    dist.all_reduce(tensor := ones(1))
    assert tensor.item() == size
