//! AArch64's Advanced SIMD, as of Armv8.0.

use core::arch::aarch64::*;
use core::arch::asm;
use core::ops::Range;

use crate::reduce::DataType::*;
use crate::reduce::average::float::{self, Float};
use crate::reduce::rule::Rule;
use crate::reduce::table::KernelTable;
use crate::reduce::vector::{NAN_F32, NAN_F64, Vector, recast};
use crate::reduce::walk::{self, Entries, Operands};
use crate::reduce::{Element, Isa};

static TABLE: KernelTable = KernelTable::new::<uint8x16_t, uint8x16_t>();

/// This module is compiled only for targets on which every CPU has the set.
pub fn detect() -> Isa {
    Isa::Neon
}

#[inline]
pub fn table(isa: Isa) -> Option<&'static KernelTable> {
    (isa == Isa::Neon).then_some(&TABLE)
}

entries!(uint8x16_t, "neon");

impl Vector for uint8x16_t {
    instructions! {
        and(other) => vandq_u8,
        or(other) => vorrq_u8,
        xor(other) => veorq_u8,
        shift_up() => vshlq_n_u32::<16>,
        shift_down() => vshrq_n_u32::<16>,
    }

    #[inline(always)]
    unsafe fn is_zero(self) -> bool {
        vmaxvq_u32(recast(self)) == 0
    }

    #[inline(always)]
    unsafe fn add<T: Element>(self, other: Self) -> Self {
        match T::TYPE {
            I8 | U8 => on_lanes!(vaddq_u8, self, other),
            I16 | U16 => on_lanes!(vaddq_u16, self, other),
            I32 | U32 => on_lanes!(vaddq_u32, self, other),
            I64 | U64 => on_lanes!(vaddq_u64, self, other),
            F64 => on_lanes!(vaddq_f64, self, other),
            _ => on_lanes!(vaddq_f32, self, other),
        }
    }

    #[inline(always)]
    unsafe fn mul<T: Element>(self, other: Self) -> Self {
        match T::TYPE {
            I8 | U8 => on_lanes!(vmulq_u8, self, other),
            I16 | U16 => on_lanes!(vmulq_u16, self, other),
            I32 | U32 => on_lanes!(vmulq_u32, self, other),
            I64 | U64 => on_lanes!(mul_words, self, other),
            F64 => on_lanes!(vmulq_f64, self, other),
            _ => on_lanes!(vmulq_f32, self, other),
        }
    }

    #[inline(always)]
    unsafe fn min<T: Element>(self, other: Self) -> Self {
        match T::TYPE {
            I8 => on_lanes!(vminq_s8, self, other),
            I16 => on_lanes!(vminq_s16, self, other),
            I32 => on_lanes!(vminq_s32, self, other),
            U8 => on_lanes!(vminq_u8, self, other),
            U16 => on_lanes!(vminq_u16, self, other),
            U32 => on_lanes!(vminq_u32, self, other),
            I64 => vbslq_u8(on_lanes!(vcltq_s64, self, other), self, other),
            U64 => vbslq_u8(on_lanes!(vcltq_u64, self, other), self, other),
            F64 => on_lanes!(vminq_f64, self, other),
            _ => on_lanes!(vminq_f32, self, other),
        }
    }

    #[inline(always)]
    unsafe fn max<T: Element>(self, other: Self) -> Self {
        match T::TYPE {
            I8 => on_lanes!(vmaxq_s8, self, other),
            I16 => on_lanes!(vmaxq_s16, self, other),
            I32 => on_lanes!(vmaxq_s32, self, other),
            U8 => on_lanes!(vmaxq_u8, self, other),
            U16 => on_lanes!(vmaxq_u16, self, other),
            U32 => on_lanes!(vmaxq_u32, self, other),
            I64 => vbslq_u8(on_lanes!(vcgtq_s64, self, other), self, other),
            U64 => vbslq_u8(on_lanes!(vcgtq_u64, self, other), self, other),
            F64 => on_lanes!(vmaxq_f64, self, other),
            _ => on_lanes!(vmaxq_f32, self, other),
        }
    }

    #[inline(always)]
    unsafe fn divide<T: Element>(self, divisor: u32) -> Self {
        match T::TYPE {
            F64 => on_lanes!(vdivq_f64, self, vdupq_n_f64(divisor.into())),
            _ => on_lanes!(vdivq_f32, self, vdupq_n_f32(divisor as f32)),
        }
    }

    #[inline(always)]
    unsafe fn canonical<T: Element>(self) -> Self {
        match T::TYPE {
            F64 => vbslq_u8(on_lanes!(vceqq_f64, self, self), self, recast(vdupq_n_f64(NAN_F64))),
            _ => vbslq_u8(on_lanes!(vceqq_f32, self, self), self, recast(vdupq_n_f32(NAN_F32))),
        }
    }

    /// In assembly, so that it needs nothing beyond Armv8.0 with any compiler.
    #[inline(always)]
    unsafe fn widen_f16(self) -> [Self; 2] {
        let (low, high);
        asm!(
            "fcvtl {low:v}.4s, {halves:v}.4h",
            "fcvtl2 {high:v}.4s, {halves:v}.8h",
            halves = in(vreg) self,
            low = out(vreg) low,
            high = lateout(vreg) high,
            options(pure, nomem, nostack),
        );
        [low, high]
    }

    #[inline(always)]
    unsafe fn narrow_f16([low, high]: [Self; 2]) -> Self {
        let halves;
        asm!(
            "fcvtn {halves:v}.4h, {low:v}.4s",
            "fcvtn2 {halves:v}.8h, {high:v}.4s",
            low = in(vreg) low,
            high = in(vreg) high,
            halves = out(vreg) halves,
            options(pure, nomem, nostack),
        );
        halves
    }

    #[inline(always)]
    unsafe fn widen_u16(self) -> [Self; 2] {
        [recast(vmovl_u16(vget_low_u16(recast(self)))), on_lanes!(vmovl_high_u16, self)]
    }

    #[inline(always)]
    unsafe fn narrow_u16([low, high]: [Self; 2]) -> Self {
        on_lanes!(vuzp1q_u16, low, high)
    }

    #[inline(always)]
    unsafe fn repeat(word: u64) -> Self {
        recast(vdupq_n_u64(word))
    }
}

/// There is no multiplication of 64-bit lanes.
#[inline(always)]
fn mul_words(a: [u64; 2], b: [u64; 2]) -> [u64; 2] {
    [a[0].wrapping_mul(b[0]), a[1].wrapping_mul(b[1])]
}
