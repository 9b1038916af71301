"""Collective communication over RDMA, with DPU offload. `outrigger.torch` is the way in."""

from outrigger import _native

__all__ = ["HAS_RDMA", "__version__"]

__version__ = _native.VERSION

#: Whether this build can use RDMA, where libibverbs and a device are present.
HAS_RDMA = _native.HAS_RDMA
