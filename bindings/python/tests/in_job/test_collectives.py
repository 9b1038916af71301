"""Each call against values that the rank works out for itself."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from support import Place, reduced, same, values

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated:FutureWarning")

# The longest is past the offload threshold, and past the size at which lists are packed.
CASES = [
    ("plain", 0, False),
    ("plain", 5, True),
    ("plain", 20_011, False),
    ("pool", 5, False),
    ("pool", 20_011, True),
    ("strided", 5, False),
    ("strided", 20_011, True),
]


@pytest.fixture(params=CASES, ids=str)
def case(request):
    return request.param


@pytest.fixture
def place(case):
    place = Place(case[0])
    yield place
    place.check_guards()


@pytest.fixture
def count(case):
    return case[1]


@pytest.fixture
def call(case):
    """Makes a call that blocks, or one in the background and then waits for it."""
    if case[2]:
        return lambda function, *arguments: function(*arguments, async_op=True).wait()
    return lambda function, *arguments: function(*arguments)


def test_all_reduce(call, place, count, rank, size):
    tensor = place(values(rank, count))
    call(dist.all_reduce, tensor)
    same(tensor, reduced([values(r, count) for r in range(size)]))


def test_all_reduce_coalesced(call, place, count, rank, size):
    tensors = [place(values(rank, count + b, block=b)) for b in range(3)]
    call(dist.all_reduce_coalesced, tensors, ReduceOp.MAX)
    for b, tensor in enumerate(tensors):
        same(tensor, reduced([values(r, count + b, block=b) for r in range(size)], ReduceOp.MAX))


def test_reduce(call, place, count, rank, size):
    tensor = place(values(rank, count))
    call(dist.reduce, tensor, 1, ReduceOp.MIN)
    least = reduced([values(r, count) for r in range(size)], ReduceOp.MIN)
    same(tensor, least if rank == 1 else values(rank, count))


def test_broadcast(call, place, count, rank, size):
    tensor = place(values(rank, count))
    call(dist.broadcast, tensor, size - 1)
    same(tensor, values(size - 1, count))


@pytest.mark.parametrize("slope", [0, 3])
def test_all_gather(call, place, count, rank, size, slope):
    counts = [count + slope * r for r in range(size)]
    outputs = [place.blank(n) for n in counts]
    call(dist.all_gather, outputs, place(values(rank, counts[rank])))
    same(outputs, [values(r, n) for r, n in enumerate(counts)])


def test_all_gather_from_its_own_output(call, place, count, rank, size):
    outputs = [place(values(rank, count)) for _ in range(size)]
    call(dist.all_gather, outputs, outputs[rank])
    same(outputs, [values(r, count) for r in range(size)])


def test_all_gather_coalesced(call, place, count, rank, size):
    outputs = [[place.blank(count + b) for b in range(2)] for _ in range(size)]
    inputs = [place(values(rank, count + b, block=b)) for b in range(2)]
    call(dist.all_gather_coalesced, outputs, inputs)
    same(outputs, [[values(r, count + b, block=b) for b in range(2)] for r in range(size)])


@pytest.mark.parametrize("where", ["apart", "own block", "first block"])
def test_all_gather_into_tensor(call, place, count, rank, size, where):
    output = place.blank(size * count)
    start = rank * count if where == "own block" else 0
    input = place.blank(count) if where == "apart" else output[start : start + count]
    call(dist.all_gather_into_tensor, output, input.copy_(values(rank, count)))
    same(output, torch.cat([values(r, count) for r in range(size)]))


@pytest.mark.parametrize("where", ["apart", "own block", "first block"])
@pytest.mark.parametrize("slope", [0, 3])
def test_reduce_scatter(call, place, count, rank, size, slope, where):
    counts = [count + slope * (size - r) for r in range(size)]
    inputs = [place(values(rank, n, block=b)) for b, n in enumerate(counts)]
    output = inputs[rank if where == "own block" else 0][: counts[rank]]
    output = place.blank(counts[rank]) if where == "apart" else output
    call(dist.reduce_scatter, output, inputs)
    same(output, reduced([values(r, counts[rank], block=rank) for r in range(size)]))


@pytest.mark.parametrize("where", ["apart", "own block", "first block"])
def test_reduce_scatter_tensor(call, place, count, rank, size, where):
    blocks = torch.cat([values(rank, count, block=b) for b in range(size)])
    input = place(blocks)
    start = rank * count if where == "own block" else 0
    output = place.blank(count) if where == "apart" else input[start : start + count]
    call(dist.reduce_scatter_tensor, output, input, ReduceOp.AVG)
    same(output, reduced([values(r, count, block=rank) for r in range(size)], ReduceOp.AVG))
    if where == "apart":
        same(input, blocks)


def test_gather(call, place, count, rank, size):
    outputs = [place.blank(count) for _ in range(size)] if rank == 1 else None
    call(dist.gather, place(values(rank, count)), outputs, 1)
    if rank == 1:
        same(outputs, [values(r, count) for r in range(size)])


@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="this PyTorch does not have it")
def test_gather_single(call, place, count, rank, size):
    output = place.blank(size * count) if rank == 1 else None
    call(dist.gather_single, place(values(rank, count)), output, 1)
    if rank == 1:
        same(output, torch.cat([values(r, count) for r in range(size)]))


def test_scatter(call, place, count, rank, size):
    inputs = [place(values(1, count, block=b)) for b in range(size)] if rank == 1 else None
    output = place.blank(count)
    call(dist.scatter, output, inputs, 1)
    same(output, values(1, count, block=rank))


def test_all_to_all(call, place, count, rank, size):
    inputs = [place(values(rank, count + 2 * rank + to, block=to)) for to in range(size)]
    outputs = [place.blank(count + 2 * by + rank) for by in range(size)]
    call(dist.all_to_all, outputs, inputs)
    same(outputs, [values(by, count + 2 * by + rank, block=rank) for by in range(size)])


def test_all_to_all_in_place(call, place, count, rank, size):
    tensors = [place(values(rank, count, block=to)) for to in range(size)]
    call(dist.all_to_all, tensors, tensors)
    same(tensors, [values(by, count, block=rank) for by in range(size)])


def test_all_to_all_single(call, place, count, rank, size):
    input = place(torch.cat([values(rank, count, block=to) for to in range(size)]))
    output = place.blank(size * count)
    call(dist.all_to_all_single, output, input)
    same(output, torch.cat([values(by, count, block=rank) for by in range(size)]))


def test_all_to_all_single_with_splits(call, place, count, rank, size):
    sent, received = [2 * rank + to for to in range(size)], [2 * by + rank for by in range(size)]
    input = place(torch.cat([values(rank, n * count, block=to) for to, n in enumerate(sent)]))
    output = place.blank(sum(received) * count)
    rows = output.view(sum(received), count), input.view(sum(sent), count)
    call(dist.all_to_all_single, *rows, received, sent)
    same(output, torch.cat([values(by, n * count, block=rank) for by, n in enumerate(received)]))


def test_send_and_recv(place, count, rank, size):
    for sender, receiver in itertools.permutations(range(size), 2):
        if rank == sender:
            dist.send(place(values(rank, count, block=receiver)), receiver)
        elif rank == receiver:
            tensor = place.blank(count)
            assert dist.recv(tensor, sender) == sender
            same(tensor, values(sender, count, block=rank))


def test_recv_from_any_rank(place, count, rank, size):
    for receiver in range(size):
        if rank != receiver:
            for block in (0, 1):
                dist.send(place(values(rank, count, block=block)), receiver, tag=3)
            continue
        seen = []
        for turn in range(2 * (size - 1)):
            tensor = place.blank(count)
            if turn % 2:
                sender = dist.recv(tensor, tag=3)
            else:
                (work := dist.irecv(tensor, tag=3)).wait()
                sender = work._source_rank()
            same(tensor, values(sender, count, block=seen.count(sender)))
            seen.append(sender)
        assert sorted(seen) == sorted(2 * [r for r in range(size) if r != rank])
    # Or a quick rank's send in the next case could meet a receive of this one.
    dist.barrier()


def test_batch_isend_irecv_matches_by_tag(place, count, rank, size):
    ahead, behind = (rank + 1) % size, (rank - 1) % size
    outputs = [place.blank(count) for _ in range(2)]
    sends = [
        dist.P2POp(dist.isend, place(values(rank, count, block=t)), ahead, tag=t) for t in (0, 1)
    ]
    receives = [dist.P2POp(dist.irecv, outputs[t], behind, tag=t) for t in (1, 0)]
    for work in dist.batch_isend_irecv(sends + receives):
        work.wait()
    same(outputs, [values(behind, count, block=t) for t in (0, 1)])
