//! x86-64: which of its instruction sets this CPU has, and the entries to them.

mod avx2;
mod avx512;

use core::arch::x86_64::{__cpuid, __cpuid_count, __m256i, __m512i, _xgetbv};
use core::ops::Range;

use crate::reduce::rule::{self, Rule};
use crate::reduce::walk::{self, Entries, Loops, Operands};
use crate::reduce::{DataType, Isa, ReduceOp};

/// CPUID leaf 1, ECX: FMA (which the compiler takes AVX-512 to imply), OSXSAVE, AVX and F16C.
const BASICS: u32 = 1 << 12 | 1 << 27 | 1 << 28 | 1 << 29;
/// CPUID leaf 7, EBX.
const AVX2: u32 = 1 << 5;
/// CPUID leaf 7, EBX: AVX-512 F, DQ and BW.
const AVX512: u32 = 1 << 16 | 1 << 17 | 1 << 30;
/// XCR0: the XMM and YMM registers.
const AVX2_STATE: u32 = 0b110;
/// XCR0: the mask and ZMM registers.
const AVX512_STATE: u32 = 0b1110_0000;

/// A set counts only if the CPU has it and the operating system saves its registers.
#[cold]
pub fn detect() -> Isa {
    let has = |bits: u32, wanted: u32| bits & wanted == wanted;
    if __cpuid(0).eax < 7 || !has(__cpuid(1).ecx, BASICS) {
        return Isa::Portable;
    }
    let features = __cpuid_count(7, 0).ebx;
    // SAFETY: OSXSAVE says that XGETBV is enabled.
    let saved_state = unsafe { _xgetbv(0) } as u32;
    if !has(features, AVX2) || !has(saved_state, AVX2_STATE) {
        Isa::Portable
    } else if !has(features, AVX512) || !has(saved_state, AVX512_STATE) {
        Isa::Avx2
    } else {
        Isa::Avx512
    }
}

pub fn loops(isa: Isa, dtype: DataType, op: ReduceOp) -> Option<Loops> {
    match isa {
        Isa::Avx2 => rule::select::<__m256i>(dtype, op),
        Isa::Avx512 => rule::select::<__m512i>(dtype, op),
        _ => None,
    }
}

impl Entries for __m256i {
    fn loops<R: Rule>() -> Loops {
        Loops { tiles: avx2_tiles::<R>, pieces: avx2_pieces::<R> }
    }
}

impl Entries for __m512i {
    /// Short folds stay on AVX2: on some CPUs a single 512-bit instruction lowers the clock.
    fn loops<R: Rule>() -> Loops {
        Loops { tiles: avx512_tiles::<R>, pieces: avx2_pieces::<R> }
    }
}

#[target_feature(enable = "avx2,f16c")]
unsafe fn avx2_pieces<R: Rule>(operands: &Operands<'_>, range: Range<usize>) {
    walk::pieces::<__m256i, R>(operands, range);
}

#[target_feature(enable = "avx2,f16c")]
unsafe fn avx2_tiles<R: Rule>(operands: &Operands<'_>, range: Range<usize>) {
    walk::tiles::<__m256i, R>(operands, range);
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq")]
unsafe fn avx512_tiles<R: Rule>(operands: &Operands<'_>, range: Range<usize>) {
    walk::tiles::<__m512i, R>(operands, range);
}
