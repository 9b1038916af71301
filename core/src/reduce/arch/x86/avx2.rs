//! AVX2 with F16C.

use core::arch::x86_64::*;

use crate::reduce::DataType::*;
use crate::reduce::Element;
use crate::reduce::vector::{NAN_F32, NAN_F64, Vector, recast};

impl Vector for __m256i {
    instructions! {
        and(other) => _mm256_and_si256,
        or(other) => _mm256_or_si256,
        xor(other) => _mm256_xor_si256,
        shift_up() => _mm256_slli_epi32::<16>,
        shift_down() => _mm256_srli_epi32::<16>,
    }

    #[inline(always)]
    unsafe fn prefetch(address: *const u8) {
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }

    #[inline(always)]
    unsafe fn stream(self, address: *mut Self) {
        _mm256_stream_si256(address, self);
    }

    #[inline(always)]
    unsafe fn is_zero(self) -> bool {
        _mm256_testz_si256(self, self) != 0
    }

    #[inline(always)]
    unsafe fn add<T: Element>(self, other: Self) -> Self {
        match T::TYPE {
            I8 | U8 => _mm256_add_epi8(self, other),
            I16 | U16 => _mm256_add_epi16(self, other),
            I32 | U32 => _mm256_add_epi32(self, other),
            I64 | U64 => _mm256_add_epi64(self, other),
            F64 => on_lanes!(_mm256_add_pd, self, other),
            _ => on_lanes!(_mm256_add_ps, self, other),
        }
    }

    #[inline(always)]
    unsafe fn mul<T: Element>(self, other: Self) -> Self {
        match T::TYPE {
            I8 | U8 => mul_bytes(self, other),
            I16 | U16 => _mm256_mullo_epi16(self, other),
            I32 | U32 => _mm256_mullo_epi32(self, other),
            I64 | U64 => mul_words(self, other),
            F64 => on_lanes!(_mm256_mul_pd, self, other),
            _ => on_lanes!(_mm256_mul_ps, self, other),
        }
    }

    #[inline(always)]
    unsafe fn min<T: Element>(self, other: Self) -> Self {
        match T::TYPE {
            I8 => _mm256_min_epi8(self, other),
            I16 => _mm256_min_epi16(self, other),
            I32 => _mm256_min_epi32(self, other),
            U8 => _mm256_min_epu8(self, other),
            U16 => _mm256_min_epu16(self, other),
            U32 => _mm256_min_epu32(self, other),
            I64 | U64 => _mm256_blendv_epi8(self, other, greater::<T>(self, other)),
            // These return their second operand for a NaN or two zeros. Both orders together
            // keep a NaN's bits and a minus sign.
            F64 => Self::or(
                on_lanes!(_mm256_min_pd, self, other),
                on_lanes!(_mm256_min_pd, other, self),
            ),
            _ => Self::or(
                on_lanes!(_mm256_min_ps, self, other),
                on_lanes!(_mm256_min_ps, other, self),
            ),
        }
    }

    #[inline(always)]
    unsafe fn max<T: Element>(self, other: Self) -> Self {
        match T::TYPE {
            I8 => _mm256_max_epi8(self, other),
            I16 => _mm256_max_epi16(self, other),
            I32 => _mm256_max_epi32(self, other),
            U8 => _mm256_max_epu8(self, other),
            U16 => _mm256_max_epu16(self, other),
            U32 => _mm256_max_epu32(self, other),
            I64 | U64 => _mm256_blendv_epi8(self, other, greater::<T>(other, self)),
            _ => self.negate::<T>().min::<T>(other.negate::<T>()).negate::<T>(),
        }
    }

    #[inline(always)]
    unsafe fn divide<T: Element>(self, divisor: u32) -> Self {
        match T::TYPE {
            F64 => on_lanes!(_mm256_div_pd, self, _mm256_set1_pd(divisor.into())),
            _ => on_lanes!(_mm256_div_ps, self, _mm256_set1_ps(divisor as f32)),
        }
    }

    #[inline(always)]
    unsafe fn canonical<T: Element>(self) -> Self {
        match T::TYPE {
            F64 => {
                let is_nan = _mm256_cmp_pd::<_CMP_UNORD_Q>(recast(self), recast(self));
                on_lanes!(_mm256_blendv_pd, self, _mm256_set1_pd(NAN_F64), is_nan)
            }
            _ => {
                let is_nan = _mm256_cmp_ps::<_CMP_UNORD_Q>(recast(self), recast(self));
                on_lanes!(_mm256_blendv_ps, self, _mm256_set1_ps(NAN_F32), is_nan)
            }
        }
    }

    #[inline(always)]
    unsafe fn widen_f16(self) -> [Self; 2] {
        let (low, high) = (_mm256_castsi256_si128(self), _mm256_extracti128_si256::<1>(self));
        [recast(_mm256_cvtph_ps(low)), recast(_mm256_cvtph_ps(high))]
    }

    #[inline(always)]
    unsafe fn narrow_f16([low, high]: [Self; 2]) -> Self {
        let low = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(recast(low));
        let high = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(recast(high));
        _mm256_set_m128i(high, low)
    }

    #[inline(always)]
    unsafe fn widen_u16(self) -> [Self; 2] {
        let (low, high) = (_mm256_castsi256_si128(self), _mm256_extracti128_si256::<1>(self));
        [_mm256_cvtepu16_epi32(low), _mm256_cvtepu16_epi32(high)]
    }

    #[inline(always)]
    unsafe fn narrow_u16([low, high]: [Self; 2]) -> Self {
        // Packing works within each half of the register, which leaves the middle quarters swapped.
        _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi32(low, high))
    }

    #[inline(always)]
    unsafe fn repeat(word: u64) -> Self {
        _mm256_set1_epi64x(word as i64)
    }
}

/// Multiplies the even and the odd bytes apart, as 16-bit lanes.
#[inline(always)]
unsafe fn mul_bytes(a: __m256i, b: __m256i) -> __m256i {
    let even = _mm256_mullo_epi16(a, b).and(_mm256_set1_epi16(0xff));
    let odd = _mm256_mullo_epi16(_mm256_srli_epi16::<8>(a), _mm256_srli_epi16::<8>(b));
    even.or(_mm256_slli_epi16::<8>(odd))
}

/// Multiplies 64-bit lanes by their 32-bit halves.
#[inline(always)]
unsafe fn mul_words(a: __m256i, b: __m256i) -> __m256i {
    let high_by_low = _mm256_mul_epu32(_mm256_srli_epi64::<32>(a), b);
    let low_by_high = _mm256_mul_epu32(a, _mm256_srli_epi64::<32>(b));
    _mm256_mul_epu32(a, b).add::<u64>(_mm256_slli_epi64::<32>(high_by_low.add::<u64>(low_by_high)))
}

/// All ones in the 64-bit lanes where `a > b`. The only comparison is signed.
#[inline(always)]
unsafe fn greater<T: Element>(a: __m256i, b: __m256i) -> __m256i {
    let bias = _mm256_set1_epi64x(if T::TYPE == U64 { i64::MIN } else { 0 });
    _mm256_cmpgt_epi64(a.xor(bias), b.xor(bias))
}
