//! The instruction sets: a [`Vector`](super::vector::Vector) and thin entries for each.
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
    use super::{Isa, Table};

    pub fn detect() -> Isa {
        Isa::Portable
    }

    pub fn table(_: Isa) -> Option<&'static Table> {
        None
    }
}
mod portable;

pub use native::detect;

use super::Isa;
use super::table::Table;

/// The set's kernels, if they are in this build. The CPU may still lack the set.
#[inline]
pub fn table(isa: Isa) -> Option<&'static Table> {
    if isa == Isa::Portable { Some(&portable::TABLE) } else { native::table(isa) }
}
