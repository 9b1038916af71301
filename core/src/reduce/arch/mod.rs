//! The instruction sets: a [`Vector`](super::vector::Vector) and two thin entries for each.
//!
//! Nearly every line below is an intrinsic, and all are sound for the one reason that `Vector`
//! states: the CPU has the instruction set. So the bodies of unsafe functions have no inner blocks.

#![allow(unsafe_code, unsafe_op_in_unsafe_fn)]

// Soft-float targets, such as x86_64-unknown-none, may not touch vector registers.
#[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
#[path = "x86/mod.rs"]
mod native;
#[cfg(all(target_arch = "aarch64", target_feature = "neon", target_endian = "little"))]
#[path = "neon.rs"]
mod native;
#[cfg(not(any(
    all(target_arch = "x86_64", target_feature = "sse2"),
    all(target_arch = "aarch64", target_feature = "neon", target_endian = "little")
)))]
mod native {
    use crate::reduce::walk::Loops;
    use crate::reduce::{DataType, Isa, ReduceOp};

    pub fn detect() -> Isa {
        Isa::Portable
    }

    pub fn loops(_: Isa, _: DataType, _: ReduceOp) -> Option<Loops> {
        None
    }
}
mod portable;

pub use native::detect;

use super::walk::Loops;
use super::{DataType, Isa, ReduceOp, rule};

/// The loops for a pair, if it makes sense and `isa` is in this build. The CPU may still lack it.
pub fn loops(isa: Isa, dtype: DataType, op: ReduceOp) -> Option<Loops> {
    match isa {
        Isa::Portable => rule::select::<portable::Word>(dtype, op),
        _ => native::loops(isa, dtype, op),
    }
}
