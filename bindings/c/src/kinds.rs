//! The enums that the caller fills in. Their values are the ABI's own, apart from those on the wire.
//! None is 0, so that a field which was forgotten is an error.

use outrigger::{DataType, ReduceOp, Result};
use outrigger_core::call::Collective;

use crate::status::invalid;

/// What a call does.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum outrigger_collective_t {
    OUTRIGGER_ALLREDUCE = 1,
    OUTRIGGER_REDUCE = 2,
    OUTRIGGER_BROADCAST = 3,
    OUTRIGGER_BARRIER = 4,
    OUTRIGGER_ALLGATHER = 5,
    OUTRIGGER_ALLGATHERV = 6,
    OUTRIGGER_REDUCE_SCATTER = 7,
    OUTRIGGER_REDUCE_SCATTERV = 8,
    OUTRIGGER_ALLTOALL = 9,
    OUTRIGGER_ALLTOALLV = 10,
    OUTRIGGER_GATHER = 11,
    OUTRIGGER_GATHERV = 12,
    OUTRIGGER_SCATTER = 13,
    OUTRIGGER_SCATTERV = 14,
    OUTRIGGER_SEND = 15,
    OUTRIGGER_RECEIVE = 16,
}

/// The type of the elements.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum outrigger_dtype_t {
    OUTRIGGER_INT8 = 1,
    OUTRIGGER_INT16 = 2,
    OUTRIGGER_INT32 = 3,
    OUTRIGGER_INT64 = 4,
    OUTRIGGER_UINT8 = 5,
    OUTRIGGER_UINT16 = 6,
    OUTRIGGER_UINT32 = 7,
    OUTRIGGER_UINT64 = 8,
    OUTRIGGER_FLOAT16 = 9,
    OUTRIGGER_BFLOAT16 = 10,
    OUTRIGGER_FLOAT32 = 11,
    OUTRIGGER_FLOAT64 = 12,
}

/// How elements are combined. The bitwise and logical operators take only integers.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum outrigger_op_t {
    OUTRIGGER_SUM = 1,
    OUTRIGGER_PROD = 2,
    OUTRIGGER_MIN = 3,
    OUTRIGGER_MAX = 4,
    OUTRIGGER_AVG = 5,
    OUTRIGGER_BAND = 6,
    OUTRIGGER_BOR = 7,
    OUTRIGGER_BXOR = 8,
    OUTRIGGER_LAND = 9,
    OUTRIGGER_LOR = 10,
    OUTRIGGER_LXOR = 11,
}

#[inline]
pub(crate) fn collective(value: u32) -> Result<Collective> {
    use outrigger_collective_t::*;
    const ALL: &[(u32, Collective)] = &[
        (OUTRIGGER_ALLREDUCE as u32, Collective::Allreduce),
        (OUTRIGGER_REDUCE as u32, Collective::Reduce),
        (OUTRIGGER_BROADCAST as u32, Collective::Broadcast),
        (OUTRIGGER_BARRIER as u32, Collective::Barrier),
        (OUTRIGGER_ALLGATHER as u32, Collective::Allgather),
        (OUTRIGGER_ALLGATHERV as u32, Collective::Allgatherv),
        (OUTRIGGER_REDUCE_SCATTER as u32, Collective::ReduceScatter),
        (OUTRIGGER_REDUCE_SCATTERV as u32, Collective::ReduceScatterv),
        (OUTRIGGER_ALLTOALL as u32, Collective::Alltoall),
        (OUTRIGGER_ALLTOALLV as u32, Collective::Alltoallv),
        (OUTRIGGER_GATHER as u32, Collective::Gather),
        (OUTRIGGER_GATHERV as u32, Collective::Gatherv),
        (OUTRIGGER_SCATTER as u32, Collective::Scatter),
        (OUTRIGGER_SCATTERV as u32, Collective::Scatterv),
        (OUTRIGGER_SEND as u32, Collective::Send),
        (OUTRIGGER_RECEIVE as u32, Collective::Receive),
    ];
    find(ALL, value, "collective")
}

#[inline]
pub(crate) fn dtype(value: u32) -> Result<DataType> {
    use outrigger_dtype_t::*;
    const ALL: &[(u32, DataType)] = &[
        (OUTRIGGER_INT8 as u32, DataType::I8),
        (OUTRIGGER_INT16 as u32, DataType::I16),
        (OUTRIGGER_INT32 as u32, DataType::I32),
        (OUTRIGGER_INT64 as u32, DataType::I64),
        (OUTRIGGER_UINT8 as u32, DataType::U8),
        (OUTRIGGER_UINT16 as u32, DataType::U16),
        (OUTRIGGER_UINT32 as u32, DataType::U32),
        (OUTRIGGER_UINT64 as u32, DataType::U64),
        (OUTRIGGER_FLOAT16 as u32, DataType::F16),
        (OUTRIGGER_BFLOAT16 as u32, DataType::Bf16),
        (OUTRIGGER_FLOAT32 as u32, DataType::F32),
        (OUTRIGGER_FLOAT64 as u32, DataType::F64),
    ];
    find(ALL, value, "dtype")
}

#[inline]
pub(crate) fn op(value: u32) -> Result<ReduceOp> {
    use outrigger_op_t::*;
    const ALL: &[(u32, ReduceOp)] = &[
        (OUTRIGGER_SUM as u32, ReduceOp::Sum),
        (OUTRIGGER_PROD as u32, ReduceOp::Prod),
        (OUTRIGGER_MIN as u32, ReduceOp::Min),
        (OUTRIGGER_MAX as u32, ReduceOp::Max),
        (OUTRIGGER_AVG as u32, ReduceOp::Avg),
        (OUTRIGGER_BAND as u32, ReduceOp::Band),
        (OUTRIGGER_BOR as u32, ReduceOp::Bor),
        (OUTRIGGER_BXOR as u32, ReduceOp::Bxor),
        (OUTRIGGER_LAND as u32, ReduceOp::Land),
        (OUTRIGGER_LOR as u32, ReduceOp::Lor),
        (OUTRIGGER_LXOR as u32, ReduceOp::Lxor),
    ];
    find(ALL, value, "op")
}

#[inline]
fn find<T: Copy>(all: &[(u32, T)], value: u32, field: &str) -> Result<T> {
    let found = all.iter().find(|&&(known, _)| known == value).map(|&(_, meaning)| meaning);
    found
        .ok_or_else(|| invalid(format_args!("{field} is {value}, which is no outrigger_{field}_t")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn c_can_name_all_that_rust_can() {
        fn named<T>(find: fn(u32) -> Result<T>) -> Vec<T> {
            (0..100).filter_map(|value| find(value).ok()).collect()
        }
        assert!(Collective::ALL.iter().all(|it| named(collective).contains(it)));
        assert!(DataType::ALL.iter().all(|it| named(dtype).contains(it)));
        assert!(ReduceOp::ALL.iter().all(|it| named(op).contains(it)));
    }
}
