//! Any CPU: the register is a 64-bit word, and its lanes are computed one by one.

use core::ops::Range;

use half::f16;

use crate::reduce::DataType::*;
use crate::reduce::Element;
use crate::reduce::average::float::{self, Float};
use crate::reduce::rule::Rule;
use crate::reduce::table::KernelTable;
use crate::reduce::vector::{NAN_F32, NAN_F64, Vector, recast};
use crate::reduce::walk::{self, Entries, Operands};

pub static TABLE: KernelTable = KernelTable::new::<Word, Word>();

#[derive(Clone, Copy)]
struct Word(u64);

// One loop serves for all three walks, to keep the fallback small.
impl Entries for Word {
    unsafe fn tiles<R: Rule>(operands: &Operands<'_>, range: Range<usize>) {
        Self::pieces::<R>(operands, range);
    }

    unsafe fn average_tiles<T: Float>(operands: &Operands<'_>, range: Range<usize>) {
        Self::average_pieces::<T>(operands, range);
    }

    #[inline(never)]
    unsafe fn pieces<R: Rule>(operands: &Operands<'_>, range: Range<usize>) {
        walk::pieces::<Self, R>(operands, range);
    }

    unsafe fn pair<R: Rule>(a: *const u8, b: *const u8, to: *mut u8, also: *mut u8, width: usize) {
        let operands = Operands {
            first: a,
            others: &[b],
            targets: &[to, also],
            partials: &[],
            divisor: None,
            streams: false,
        };
        Self::pieces::<R>(&operands, 0..width);
    }

    #[inline(never)]
    unsafe fn average_pieces<T: Float>(operands: &Operands<'_>, range: Range<usize>) {
        float::walk::<Self, T, 1>(operands, range);
    }
}

impl Word {
    #[inline]
    fn zip<T: Element>(mut self, other: Self, combine: impl Fn(T, T) -> T) -> Self {
        let lanes = bytemuck::cast_slice_mut(core::slice::from_mut(&mut self.0));
        for (lane, other) in lanes.iter_mut().zip(bytemuck::cast_slice(&[other.0])) {
            *lane = combine(*lane, *other);
        }
        self
    }

    #[inline]
    fn map<T: Element>(self, change: impl Fn(T) -> T) -> Self {
        self.zip(self, |lane, _| change(lane))
    }
}

/// `$a.$integer($b)` on each lane of integers, or `$float` on each lane of floats.
macro_rules! lanewise {
    ($a:ident, $b:ident, $integer:ident, $float:expr) => {
        match T::TYPE {
            I8 => $a.zip($b, i8::$integer),
            I16 => $a.zip($b, i16::$integer),
            I32 => $a.zip($b, i32::$integer),
            I64 => $a.zip($b, i64::$integer),
            U8 => $a.zip($b, u8::$integer),
            U16 => $a.zip($b, u16::$integer),
            U32 => $a.zip($b, u32::$integer),
            U64 => $a.zip($b, u64::$integer),
            F64 => $a.zip::<f64>($b, $float),
            _ => $a.zip::<f32>($b, $float),
        }
    };
}

impl Vector for Word {
    instructions! {
        and(other) => |a: u64, b: u64| a & b,
        or(other) => |a: u64, b: u64| a | b,
        xor(other) => |a: u64, b: u64| a ^ b,
        shift_up() => |word: u64| word << 16 & 0xffff_0000_ffff_0000,
        shift_down() => |word: u64| word >> 16 & 0x0000_ffff_0000_ffff,
    }

    #[inline]
    unsafe fn is_zero(self) -> bool {
        self.0 == 0
    }

    unsafe fn add<T: Element>(self, other: Self) -> Self {
        lanewise!(self, other, wrapping_add, |a, b| a + b)
    }

    unsafe fn mul<T: Element>(self, other: Self) -> Self {
        lanewise!(self, other, wrapping_mul, |a, b| a * b)
    }

    unsafe fn min<T: Element>(self, other: Self) -> Self {
        lanewise!(self, other, min, |a, b| {
            if a < b || a.is_nan() || (a == b && a.is_sign_negative()) { a } else { b }
        })
    }

    unsafe fn max<T: Element>(self, other: Self) -> Self {
        lanewise!(self, other, max, |a, b| {
            if a > b || a.is_nan() || (a == b && a.is_sign_positive()) { a } else { b }
        })
    }

    unsafe fn divide<T: Element>(self, divisor: u32) -> Self {
        match T::TYPE {
            F64 => self.map(|lane: f64| lane / f64::from(divisor)),
            _ => self.map(|lane: f32| lane / divisor as f32),
        }
    }

    unsafe fn canonical<T: Element>(self) -> Self {
        match T::TYPE {
            F64 => self.map(|lane: f64| if lane.is_nan() { NAN_F64 } else { lane }),
            _ => self.map(|lane: f32| if lane.is_nan() { NAN_F32 } else { lane }),
        }
    }

    #[inline(never)]
    unsafe fn widen_f16(self) -> [Self; 2] {
        recast(recast::<_, [f16; 4]>(self).map(f16::to_f32))
    }

    #[inline(never)]
    unsafe fn narrow_f16(wide: [Self; 2]) -> Self {
        recast(recast::<_, [f32; 4]>(wide).map(f16::from_f32))
    }

    #[inline]
    unsafe fn widen_u16(self) -> [Self; 2] {
        recast(recast::<_, [u16; 4]>(self).map(u32::from))
    }

    #[inline]
    unsafe fn narrow_u16([low, high]: [Self; 2]) -> Self {
        recast(recast::<_, [u32; 4]>([low, high]).map(|lane| lane as u16))
    }

    #[inline]
    unsafe fn repeat(word: u64) -> Self {
        Self(word)
    }
}
