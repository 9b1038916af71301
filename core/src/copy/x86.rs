//! Copies on x86-64 that go a cache line at a time.

use core::arch::x86_64::{
    __m128i, __m256i, __m512i, _MM_HINT_T1, _mm_prefetch, _mm_sfence, _mm_stream_si128,
    _mm256_stream_si256, _mm512_stream_si512,
};
use core::ops::Range;

use core_detect::is_x86_feature_detected as has;

use super::{LINE_BYTES, claim};

/// How far ahead lines are asked for. This hides another core's cache.
const AHEAD_BYTES: usize = 2048;

/// Whether one register holds a line. CPUs from before VBMI2 lower their clock to use those.
#[inline]
fn has_line_registers() -> bool {
    !cfg!(miri) && has!("avx512f") && has!("avx512vbmi2")
}

/// From this length a loop that asks for lines ahead may beat `rep movsb`.
const PREFETCHED_BYTES: usize = 8 << 10;

/// Whether [`by_lines`] beats `rep movsb` between two cores' caches. AMD's CPUs are those with SSE4a.
///
/// It does on Intel's recent CPUs, and loses on AMD's. On Zen 3 the two are mostly level, but there
/// `rep movsb` has spells in which it takes over twice as long to read another core's lines.
#[inline]
pub fn is_loop_quicker(len: usize) -> bool {
    match has_line_registers() {
        true => len >= PREFETCHED_BYTES && !has!("sse4a"),
        false => !cfg!(miri) && has!("sse4a") && has!("avx2"),
    }
}

/// Orders stores that went past the cache before whatever publishes them.
#[inline]
pub fn order_streamed_stores() {
    // SAFETY: this module is compiled only for CPUs with SSE2.
    unsafe { _mm_sfence() };
}

/// If it `STREAMS`, the stores go past the cache.
///
/// # Safety
///
/// `source` is readable and `target` writable for `len` bytes, and they do not overlap.
#[inline(never)]
pub unsafe fn by_lines<const STREAMS: bool>(source: *const u8, target: *mut u8, len: usize) {
    let start = (target.addr().wrapping_neg() % LINE_BYTES).min(len);
    let end = len - (len - start) % LINE_BYTES;
    // SAFETY: every access lies within `len`, and the lines are aligned in the target.
    unsafe {
        target.copy_from_nonoverlapping(source, start);
        if has_line_registers() {
            with_avx512::<STREAMS>(source, target, start..end);
        } else if !cfg!(miri) && has!("avx") {
            with_avx::<STREAMS>(source, target, start..end);
        } else {
            with_sse2::<STREAMS>(source, target, start..end);
        }
        if STREAMS {
            order_streamed_stores();
        }
        target.add(end).copy_from_nonoverlapping(source.add(end), len - end);
    }
}

/// Safety is as for [`by_lines`], the range is whole lines of the target, and the CPU has AVX-512.
#[target_feature(enable = "avx512f")]
unsafe fn with_avx512<const STREAMS: bool>(
    source: *const u8,
    target: *mut u8,
    range: Range<usize>,
) {
    for offset in range.clone().step_by(LINE_BYTES) {
        // Never past the range: what follows it may be another core's to write.
        let ahead = (offset + AHEAD_BYTES).min(range.end - LINE_BYTES);
        // SAFETY: both offsets are those of lines in the range.
        unsafe {
            _mm_prefetch::<_MM_HINT_T1>(source.add(ahead).cast());
            let line = source.add(offset).cast::<__m512i>().read_unaligned();
            if STREAMS {
                _mm512_stream_si512(target.add(offset).cast(), line);
            } else {
                claim(target.add(ahead));
                target.add(offset).cast::<__m512i>().write_volatile(line);
            }
        }
    }
}

/// Safety is as for [`by_lines`], the range is whole lines of the target, and the CPU has AVX.
#[target_feature(enable = "avx")]
unsafe fn with_avx<const STREAMS: bool>(source: *const u8, target: *mut u8, range: Range<usize>) {
    for offset in range.step_by(LINE_BYTES) {
        // SAFETY: the offset is that of a line in the range.
        unsafe {
            let halves = source.add(offset).cast::<[__m256i; 2]>().read_unaligned();
            for (index, half) in halves.into_iter().enumerate() {
                let to = target.add(offset).cast::<__m256i>().add(index);
                if STREAMS { _mm256_stream_si256(to, half) } else { to.write_volatile(half) }
            }
        }
    }
}

/// Safety is as for [`by_lines`], and the range is whole lines of the target.
#[inline(always)]
unsafe fn with_sse2<const STREAMS: bool>(source: *const u8, target: *mut u8, range: Range<usize>) {
    // SAFETY: each offset is that of a line in the range.
    unsafe {
        // A volatile store keeps the compiler from turning the loop back into `memcpy`.
        let store = |to: *mut __m128i, value| match STREAMS {
            true => _mm_stream_si128(to, value),
            false => to.write_volatile(value),
        };
        for offset in range.step_by(LINE_BYTES) {
            let [a, b, c, d] = source.add(offset).cast::<[__m128i; 4]>().read_unaligned();
            let line = target.add(offset).cast::<__m128i>();
            store(line, a);
            store(line.add(1), b);
            store(line.add(2), c);
            store(line.add(3), d);
        }
    }
}
