//! AVX-512 F, BW and DQ.

use core::arch::x86_64::*;

use crate::reduce::DataType::*;
use crate::reduce::Element;
use crate::reduce::vector::{NAN_F32, NAN_F64, Vector, recast};

impl Vector for __m512i {
    instructions! {
        and(other) => _mm512_and_si512,
        or(other) => _mm512_or_si512,
        xor(other) => _mm512_xor_si512,
        shift_up() => _mm512_slli_epi32::<16>,
        shift_down() => _mm512_srli_epi32::<16>,
    }

    #[inline(always)]
    unsafe fn prefetch(address: *const u8) {
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }

    #[inline(always)]
    unsafe fn stream(self, address: *mut Self) {
        _mm512_stream_si512(address, self);
    }

    #[inline(always)]
    unsafe fn is_zero(self) -> bool {
        _mm512_test_epi64_mask(self, self) == 0
    }

    #[inline(always)]
    unsafe fn add<T: Element>(self, other: Self) -> Self {
        match T::TYPE {
            I8 | U8 => _mm512_add_epi8(self, other),
            I16 | U16 => _mm512_add_epi16(self, other),
            I32 | U32 => _mm512_add_epi32(self, other),
            I64 | U64 => _mm512_add_epi64(self, other),
            F64 => on_lanes!(_mm512_add_pd, self, other),
            _ => on_lanes!(_mm512_add_ps, self, other),
        }
    }

    #[inline(always)]
    unsafe fn mul<T: Element>(self, other: Self) -> Self {
        match T::TYPE {
            I8 | U8 => mul_bytes(self, other),
            I16 | U16 => _mm512_mullo_epi16(self, other),
            I32 | U32 => _mm512_mullo_epi32(self, other),
            I64 | U64 => _mm512_mullo_epi64(self, other),
            F64 => on_lanes!(_mm512_mul_pd, self, other),
            _ => on_lanes!(_mm512_mul_ps, self, other),
        }
    }

    #[inline(always)]
    unsafe fn min<T: Element>(self, other: Self) -> Self {
        match T::TYPE {
            I8 => _mm512_min_epi8(self, other),
            I16 => _mm512_min_epi16(self, other),
            I32 => _mm512_min_epi32(self, other),
            I64 => _mm512_min_epi64(self, other),
            U8 => _mm512_min_epu8(self, other),
            U16 => _mm512_min_epu16(self, other),
            U32 => _mm512_min_epu32(self, other),
            U64 => _mm512_min_epu64(self, other),
            // These return their second operand for a NaN or two zeros. Both orders together
            // keep a NaN's bits and a minus sign.
            F64 => Self::or(
                on_lanes!(_mm512_min_pd, self, other),
                on_lanes!(_mm512_min_pd, other, self),
            ),
            _ => Self::or(
                on_lanes!(_mm512_min_ps, self, other),
                on_lanes!(_mm512_min_ps, other, self),
            ),
        }
    }

    #[inline(always)]
    unsafe fn max<T: Element>(self, other: Self) -> Self {
        match T::TYPE {
            I8 => _mm512_max_epi8(self, other),
            I16 => _mm512_max_epi16(self, other),
            I32 => _mm512_max_epi32(self, other),
            I64 => _mm512_max_epi64(self, other),
            U8 => _mm512_max_epu8(self, other),
            U16 => _mm512_max_epu16(self, other),
            U32 => _mm512_max_epu32(self, other),
            U64 => _mm512_max_epu64(self, other),
            _ => self.negate::<T>().min::<T>(other.negate::<T>()).negate::<T>(),
        }
    }

    #[inline(always)]
    unsafe fn divide<T: Element>(self, divisor: u32) -> Self {
        match T::TYPE {
            F64 => on_lanes!(_mm512_div_pd, self, _mm512_set1_pd(divisor.into())),
            _ => on_lanes!(_mm512_div_ps, self, _mm512_set1_ps(divisor as f32)),
        }
    }

    #[inline(always)]
    unsafe fn canonical<T: Element>(self) -> Self {
        match T::TYPE {
            F64 => {
                let is_nan = _mm512_cmp_pd_mask::<_CMP_UNORD_Q>(recast(self), recast(self));
                recast(_mm512_mask_blend_pd(is_nan, recast(self), _mm512_set1_pd(NAN_F64)))
            }
            _ => {
                let is_nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(recast(self), recast(self));
                recast(_mm512_mask_blend_ps(is_nan, recast(self), _mm512_set1_ps(NAN_F32)))
            }
        }
    }

    #[inline(always)]
    unsafe fn widen_f16(self) -> [Self; 2] {
        let (low, high) = (_mm512_castsi512_si256(self), _mm512_extracti64x4_epi64::<1>(self));
        [recast(_mm512_cvtph_ps(low)), recast(_mm512_cvtph_ps(high))]
    }

    #[inline(always)]
    unsafe fn narrow_f16([low, high]: [Self; 2]) -> Self {
        let low = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(recast(low));
        let high = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(recast(high));
        _mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high)
    }

    #[inline(always)]
    unsafe fn widen_u16(self) -> [Self; 2] {
        let (low, high) = (_mm512_castsi512_si256(self), _mm512_extracti64x4_epi64::<1>(self));
        [_mm512_cvtepu16_epi32(low), _mm512_cvtepu16_epi32(high)]
    }

    #[inline(always)]
    unsafe fn narrow_u16([low, high]: [Self; 2]) -> Self {
        // Packing works within each quarter of the register, which interleaves the two.
        let order = _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7);
        _mm512_permutexvar_epi64(order, _mm512_packus_epi32(low, high))
    }

    #[inline(always)]
    unsafe fn repeat(word: u64) -> Self {
        _mm512_set1_epi64(word as i64)
    }
}

/// Multiplies the even and the odd bytes apart, as 16-bit lanes.
#[inline(always)]
unsafe fn mul_bytes(a: __m512i, b: __m512i) -> __m512i {
    let even = _mm512_mullo_epi16(a, b).and(_mm512_set1_epi16(0xff));
    let odd = _mm512_mullo_epi16(_mm512_srli_epi16::<8>(a), _mm512_srli_epi16::<8>(b));
    even.or(_mm512_slli_epi16::<8>(odd))
}
