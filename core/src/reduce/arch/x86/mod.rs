//! x86-64: which of its instruction sets this CPU has, and the entries to them.

mod avx2;
mod avx512;

use core::arch::x86_64::{__m256i, __m512i};
use core::ops::Range;

use core_detect::is_x86_feature_detected as has;

use crate::reduce::Isa;
use crate::reduce::average::float::{self, Float};
use crate::reduce::rule::Rule;
use crate::reduce::table::KernelTable;
use crate::reduce::walk::{self, Entries, Operands};

static AVX2_TABLE: KernelTable = KernelTable::new::<__m256i, __m256i>();
/// Short reductions stay on AVX2: on some CPUs a single 512-bit instruction lowers the clock.
static AVX512_TABLE: KernelTable = KernelTable::new::<__m512i, __m256i>();

/// A set counts only if the CPU has it and the operating system saves its registers.
#[cold]
pub fn detect() -> Isa {
    // The compiler takes AVX-512 to imply FMA.
    if !(has!("avx2") && has!("f16c") && has!("fma")) {
        Isa::Portable
    } else if !(has!("avx512f") && has!("avx512bw") && has!("avx512dq")) {
        Isa::Avx2
    } else {
        Isa::Avx512
    }
}

#[inline]
pub fn table(isa: Isa) -> Option<&'static KernelTable> {
    match isa {
        Isa::Avx2 => Some(&AVX2_TABLE),
        Isa::Avx512 => Some(&AVX512_TABLE),
        _ => None,
    }
}

entries!(__m256i, "avx2,f16c");
entries!(__m512i, "avx512f,avx512bw,avx512dq");
