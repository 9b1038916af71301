"""Tensors in the library's pool."""

import math
import operator
from collections.abc import Sequence

import torch

from outrigger.torch import _backend


def empty(
    *size: int | Sequence[int], dtype: torch.dtype | None = None, requires_grad: bool = False
) -> torch.Tensor:
    """Like `torch.empty`, in memory that peers, NICs and DPUs read and write directly.

    Views of it are in the pool too. It cannot be resized, and a forked child gets a copy of it.
    """
    only = size[0] if len(size) == 1 else None
    shape = [operator.index(n) for n in (only if isinstance(only, Sequence) else size)]  # type: ignore[arg-type]
    if any(n < 0 for n in shape):
        raise ValueError(f"a tensor cannot have the size {shape}")
    tensor = torch.empty(0, dtype=dtype, device="cpu")
    nbytes = math.prod(shape) * tensor.itemsize
    if nbytes >= 1 << 63:
        raise MemoryError(f"{nbytes} bytes overflow the address space")
    storage = _backend.pooled_bytes(nbytes).untyped_storage()
    # Detached, so that autograd does not take it for a view.
    return tensor.set_(storage).view(shape).detach().requires_grad_(requires_grad)


def is_pooled(tensor: torch.Tensor) -> bool:
    """Whether `tensor` has elements, and they are in the pool."""
    return _backend.is_pooled(tensor)
