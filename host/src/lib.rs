//! Collective communication over RDMA, with DPU offload.
