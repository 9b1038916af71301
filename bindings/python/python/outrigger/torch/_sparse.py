"""The allreduce of sparse tensors, such as the gradients of `Embedding(sparse=True)`."""

import torch
import torch.distributed as dist
from torch import Tensor


def sum_sparse(group: dist.ProcessGroup, tensor: Tensor, op: dist.ReduceOp) -> None:
    """It blocks, since the sizes of the later calls are the result of the first."""
    if op.op != dist.ReduceOp.SUM:  # type: ignore[attr-defined]
        raise ValueError("outrigger reduces sparse tensors only with ReduceOp.SUM")
    own = tensor.detach().coalesce()
    indices, values = own.indices().t(), own.values()

    heading = torch.tensor([len(values), own.sparse_dim(), *own.shape], device="cpu")
    headings = _gather_rows(group, heading[None], [1] * group.size()).tolist()
    for rank, (_, *form) in enumerate(headings):
        if form != headings[0][1:]:
            shapes = f"{headings[0][2:]} on rank 0 and {form[1:]} on rank {rank}"
            raise ValueError(f"sparse tensors differ in shape or in sparse dimensions: {shapes}")

    rows = [count for count, *_ in headings]
    indices, values = _gather_rows(group, indices, rows).t(), _gather_rows(group, values, rows)
    total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=True)
    with torch.no_grad():
        tensor.copy_(total.coalesce())


def _gather_rows(group: dist.ProcessGroup, own: Tensor, rows: list[int]) -> Tensor:
    gathered = own.new_empty((sum(rows), *own.shape[1:]))
    group.allgather([list(gathered.split(rows))], [own]).wait()
    return gathered
