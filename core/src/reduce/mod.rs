//! Reduction kernels.

#![allow(unsafe_code)]

mod element;
mod oracle;
mod types;

pub use element::Element;
pub use types::{DataType, ReduceOp};

crate::named::named_enum! {
    /// An instruction set that the kernels are compiled for.
    #[non_exhaustive]
    pub enum Isa {
        /// What every CPU of the target has.
        Portable = 0 => "portable",
        /// x86-64 with AVX2 and F16C.
        Avx2 = 1 => "avx2",
        /// x86-64 with AVX-512 F, BW, DQ and VL.
        Avx512 = 2 => "avx512",
        /// AArch64 with Advanced SIMD.
        Neon = 3 => "neon",
    }
}

impl Isa {
    /// The fastest set that this CPU has.
    pub fn best() -> Self {
        Self::Portable
    }

    /// Whether this CPU can run the set's kernels.
    pub fn is_available(self) -> bool {
        self == Self::Portable
    }
}

/// One operator on one element type.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    dtype: DataType,
    op: ReduceOp,
}

impl Kernel {
    /// The kernel, or `None` if `op` makes no sense on `dtype`.
    pub fn new(dtype: DataType, op: ReduceOp) -> Option<Self> {
        op.accepts(dtype).then_some(Self { dtype, op })
    }

    /// Combines `count` elements of the sources from left to right, and stores the result in every
    /// target. `Avg` divides by `divisor`; the other operators ignore it.
    ///
    /// # Safety
    ///
    /// There is at least one source. Every pointer is valid for `count` elements, at any alignment.
    /// A target either equals a source exactly or does not overlap it.
    pub unsafe fn fold(
        &self,
        sources: &[*const u8],
        targets: &[*mut u8],
        count: usize,
        divisor: u32,
    ) {
        let size = self.dtype.size();
        for offset in (0..count * size).step_by(size) {
            let values = sources.iter().map(|source| {
                let mut bytes = [0; 8];
                // SAFETY: the element lies within the source.
                unsafe { source.add(offset).copy_to(bytes.as_mut_ptr(), size) };
                u64::from_le_bytes(bytes)
            });
            let result = oracle::fold(self.dtype, self.op, values, divisor).to_le_bytes();
            for target in targets {
                // SAFETY: the element lies within the target.
                unsafe { target.add(offset).copy_from(result.as_ptr(), size) };
            }
        }
    }
}
