"""Element types, operators, layouts and Python objects."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from support import COMBINE, reduced, same, values

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
COMPLEX = [torch.complex64, torch.complex128]
ARITHMETIC = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX, ReduceOp.AVG]


def operators(dtype):
    if dtype in COMPLEX:
        return [ReduceOp.SUM, ReduceOp.AVG]
    return ARITHMETIC if dtype in FLOATS else [*COMBINE] + [ReduceOp.AVG] * (dtype != torch.bool)


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, *COMPLEX, torch.bool], ids=str)
def test_every_operator(dtype, rank, size):
    for op in operators(dtype):
        expected = reduced([values(r, 67 * size, dtype) for r in range(size)], op)
        tensor, block = values(rank, 67 * size, dtype), torch.empty(67, dtype=dtype)
        dist.reduce_scatter_single(block, tensor, op)
        dist.all_reduce(tensor, op)
        # PyTorch divides a complex number otherwise than part by part.
        check = torch.testing.assert_close if dtype in COMPLEX else same
        check(tensor, expected)
        check(block, expected.chunk(size)[rank])


def test_a_sum_of_bools_holds_only_zeros_and_ones():
    tensor = torch.tensor([True, False])
    dist.all_reduce(tensor)
    assert tensor.view(torch.uint8).tolist() == [1, 0]


def test_premultiplied_sum(rank, size):
    op, expected = (
        dist._make_nccl_premul_sum(0.5),
        reduced([values(r, size) for r in range(size)]) / 2,
    )
    tensor, block = values(rank, size), torch.empty(1)
    dist.reduce_scatter_single(block, tensor, op)
    same(block[0], expected[rank])
    dist.reduce(rooted := tensor.clone(), 0, op)
    same(rooted, expected if rank == 0 else tensor)
    dist.all_reduce(tensor, op)
    same(tensor, expected)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.complex64, torch.bool], ids=str)
@pytest.mark.parametrize("count", [3, 40_000])
def test_any_type_can_be_moved(dtype, count, rank, size):
    outputs = [torch.empty(count, dtype=dtype) for _ in range(size)]
    dist.gather(values(rank, count, dtype), outputs if rank == 0 else None, 0)
    for r, output in enumerate(outputs):
        dist.broadcast(output, 0)
        same(output.view(torch.uint8), values(r, count, dtype).view(torch.uint8))


def test_ranks_may_lay_a_tensor_out_differently(rank, size):
    tensor = values(rank, 120).view(2, 3, 4, 5)
    tensor = tensor.contiguous(memory_format=torch.channels_last) if rank == 1 else tensor
    dist.all_reduce(tensor)
    same(tensor, reduced([values(r, 120) for r in range(size)]).view(2, 3, 4, 5))


def test_scalars_parameters_and_inference_tensors(rank, size):
    with torch.inference_mode():
        inferred = torch.full((4, 2), rank + 1.0).t()
    parameter = torch.nn.Parameter(torch.full((4, 2), rank + 1.0).t())
    for tensor in (torch.tensor(rank + 1.0), parameter, inferred):
        dist.all_reduce(tensor, async_op=True).get_future().wait()
        assert (tensor == size * (size + 1) / 2).all()


def test_lazily_conjugated_and_expanded_inputs(rank, size):
    output = torch.empty(size, 3, dtype=torch.complex64)
    dist.group.WORLD._allgather_base(output, values(rank, 3, torch.complex64).conj()).wait()
    same(output, torch.stack([values(r, 3, torch.complex64).conj() for r in range(size)]))
    dist.all_gather_single(output := torch.empty(size, 3), torch.tensor(rank + 0.0).expand(3))
    same(output, torch.arange(size + 0.0)[:, None].expand(size, 3))


def test_sparse_sum(rank, size):
    def dense(r):
        return values(r, 24).view(8, 3) * (torch.arange(8) < 3 * r)[:, None]

    tensor = dense(rank).to_sparse(1)
    dist.all_reduce(tensor)
    same(tensor.to_dense(), reduced([dense(r) for r in range(size)]))


def test_objects(rank, size):
    def thing(r):
        return {"rank": r, "text": "é" * (1 + 50_000 * r)}

    things = [thing(r) for r in range(size)]
    dist.all_gather_object(got := [None] * size, thing(rank))
    assert got == things
    dist.gather_object(thing(rank), got := [None] * size if rank == 1 else None, dst=1)
    assert got == (things if rank == 1 else None)
    dist.broadcast_object_list(got := [thing(rank), rank], src=1)
    assert got == [thing(1), 1]
    dist.scatter_object_list(got := [None], things if rank == 1 else None, src=1)
    assert got == [thing(rank)]
    if rank == 1:
        dist.send_object_list(things, dst=0)
    elif rank == 0:
        assert dist.recv_object_list(got := [None] * size, src=1) == 1
        assert got == things
