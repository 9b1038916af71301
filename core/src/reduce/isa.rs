use core::sync::atomic::{AtomicU8, Ordering::Relaxed};

use super::arch;
use crate::named::named_enum;

named_enum! {
    /// An instruction set that the kernels are compiled for.
    #[non_exhaustive]
    pub enum Isa {
        /// Scalar code, for any CPU.
        Portable = 0 => "portable",
        /// x86-64 with AVX2 and F16C.
        Avx2 = 1 => "avx2",
        /// x86-64 with those and AVX-512 F, BW and DQ.
        Avx512 = 2 => "avx512",
        /// AArch64 with Advanced SIMD.
        Neon = 3 => "neon",
    }
}

impl Isa {
    /// The fastest set that this CPU has. Only the first call asks the CPU.
    #[inline]
    pub fn best() -> Self {
        static BEST: AtomicU8 = AtomicU8::new(u8::MAX);
        Self::from_code(BEST.load(Relaxed)).unwrap_or_else(|| {
            // Miri cannot ask the CPU.
            let best = if cfg!(miri) { Self::Portable } else { arch::detect() };
            BEST.store(best as u8, Relaxed);
            best
        })
    }

    /// Whether this CPU can run the set's kernels.
    #[doc(hidden)]
    pub fn is_available(self) -> bool {
        let best = Self::best();
        self == best || self == Self::Portable || (self, best) == (Self::Avx2, Self::Avx512)
    }
}
