//! The enums that the caller fills in. A value is a place in the Rust enum's list, and a test keeps
//! the two in step. Places count from 1, so that a field which was forgotten is an error.

#![allow(dead_code, reason = "only the header names the variants")]

use outrigger::{Error, Result};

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

/// What `value` means in `field`, whose Rust enum has `all`.
#[inline(always)]
pub(crate) fn read<T: Copy>(all: &[T], value: u32, field: &str) -> Result<T> {
    #[cold]
    fn unknown(value: u32, field: &str) -> Error {
        invalid(format_args!("{field} is {value}, which is no outrigger_{field}_t"))
    }
    all.get((value as usize).wrapping_sub(1)).copied().ok_or_else(|| unknown(value, field))
}

#[cfg(test)]
mod tests {
    use outrigger::{DataType, ReduceOp};
    use outrigger_core::call::Collective;

    fn check<T: Copy>(all: &[T], c_name: impl Fn(T) -> String) {
        for value in 1..=all.len() as u32 {
            let name = c_name(super::read(all, value, "").unwrap()).to_uppercase();
            let line = format!(" OUTRIGGER_{name} = {value},");
            assert!(include_str!("../include/outrigger.h").contains(&line), "no{line}");
        }
    }

    #[test]
    fn the_header_has_every_rust_variant_at_its_place() {
        check(Collective::ALL, |it| it.name().into());
        check(ReduceOp::ALL, |it| it.name().into());
        check(DataType::ALL, |it| {
            it.name().replace('i', "int").replace('u', "uint").replace('f', "float")
        });
    }
}
