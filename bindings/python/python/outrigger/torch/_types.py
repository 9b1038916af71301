"""PyTorch's types and operators in the library's words."""

import torch
from torch.distributed import ReduceOp

#: For each type, the library's type and how many of those make one element.
TYPES = {
    torch.bool: ("u8", 1),
    torch.int8: ("i8", 1),
    torch.int16: ("i16", 1),
    torch.int32: ("i32", 1),
    torch.int64: ("i64", 1),
    torch.uint8: ("u8", 1),
    torch.uint16: ("u16", 1),
    torch.uint32: ("u32", 1),
    torch.uint64: ("u64", 1),
    torch.float16: ("f16", 1),
    torch.bfloat16: ("bf16", 1),
    torch.float32: ("f32", 1),
    torch.float64: ("f64", 1),
    torch.complex32: ("f16", 2),
    torch.complex64: ("f32", 2),
    torch.complex128: ("f64", 2),
}

_LINEAR = {ReduceOp.SUM: "sum", ReduceOp.PREMUL_SUM: "sum", ReduceOp.AVG: "avg"}
_FLOAT = _LINEAR | {ReduceOp.PRODUCT: "prod", ReduceOp.MIN: "min", ReduceOp.MAX: "max"}
_INTEGER = _FLOAT | {ReduceOp.BAND: "band", ReduceOp.BOR: "bor", ReduceOp.BXOR: "bxor"}
del _INTEGER[ReduceOp.PREMUL_SUM]
# A sum of bytes could be neither 0 nor 1, and wraps to false on 256 ranks.
_BOOL = {
    **dict.fromkeys([ReduceOp.SUM, ReduceOp.MAX, ReduceOp.BOR], "lor"),
    **dict.fromkeys([ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.BAND], "land"),
    ReduceOp.BXOR: "lxor",
}


def _operators(dtype: torch.dtype) -> dict[ReduceOp.RedOpType, str]:
    if dtype == torch.bool:
        return _BOOL
    return _LINEAR if dtype.is_complex else _FLOAT if dtype.is_floating_point else _INTEGER


_OPERATORS = {(dtype, op): name for dtype in TYPES for op, name in _operators(dtype).items()}


def carrier(dtype: torch.dtype) -> tuple[str, int]:
    """Any type that the library cannot compute in, such as the 8-bit floats, moves as bytes."""
    return TYPES.get(dtype) or ("u8", dtype.itemsize)


def operator(dtype: torch.dtype, op: ReduceOp) -> tuple[str, float | torch.Tensor | None]:
    """The library's operator, and the factor by which each input is first multiplied, if any."""
    kind = op.op  # type: ignore[attr-defined]
    name = _OPERATORS.get((dtype, kind))
    if name is None:
        raise ValueError(f"outrigger cannot reduce {dtype} with ReduceOp.{kind.name}")
    return name, op.factor if kind == ReduceOp.PREMUL_SUM else None
