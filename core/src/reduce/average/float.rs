//! Averages of floats: the sum from left to right, in `f32` for halves, divided once.
//!
//! [`element`] defines the result. Registers compute the same while nothing overflows and every
//! term is finite, and hand their elements to it otherwise. Nothing that handles a register uses a
//! closure, which would not get the target features of its entry.

use core::ops::Range;

use half::{bf16, f16};

use super::load;
use super::overflow::{self, Sum};
use crate::copy::LINE_BYTES;
use crate::reduce::vector::Vector;
use crate::reduce::walk::{self, Operands, Unaligned, keep_rolled};
use crate::reduce::{DataType, Element};

pub trait Float: Element + Into<Self::Sum> {
    type Sum: Sum;
    /// The largest finite element.
    const LARGEST: Self::Sum;
    /// The registers of sums that one register of elements makes.
    const WIDTH: usize = size_of::<Self::Sum>() / size_of::<Self>();

    fn narrow(sum: Self::Sum) -> Self;
}

macro_rules! float {
    ($float:ty => $sum:ty, $largest:expr, $narrow:expr) => {
        impl Float for $float {
            type Sum = $sum;
            const LARGEST: $sum = $largest;

            #[inline(always)]
            fn narrow(sum: $sum) -> Self {
                $narrow(sum)
            }
        }
    };
}

float!(f16 => f32, f16::MAX.to_f32_const(), f16::from_f32);
float!(bf16 => f32, bf16::MAX.to_f32_const(), bf16::from_f32);
float!(f32 => f32, f32::MAX, core::convert::identity);
float!(f64 => f64, f64::MAX, core::convert::identity);

/// Averages a range of the elements' bytes, `N` registers at a time and the rest one by one.
///
/// # Safety
///
/// The CPU has `V`, and the range holds whole elements, which every operand has.
#[inline(always)]
pub unsafe fn walk<V: Vector, T: Float, const N: usize>(
    operands: &Operands<'_>,
    range: Range<usize>,
) {
    let (step, ahead_bytes) = (size_of::<[V; N]>(), walk::ahead_bytes(operands.others));
    let mut offset = range.start;
    // SAFETY: every offset lies in the range.
    unsafe {
        while offset + step <= range.end {
            let ahead = (offset + ahead_bytes).min(range.end - step);
            if !registers::<V, T, N>(operands, offset, ahead) {
                elements::<T>(operands, offset..offset + step);
            }
            offset += step;
        }
        if offset < range.end {
            elements::<T>(operands, offset..range.end);
        }
    }
}

/// Averages `N` registers of elements. Stores nothing and returns false if a result is out of
/// range.
#[inline(always)]
unsafe fn registers<V: Vector, T: Float, const N: usize>(
    operands: &Operands<'_>,
    offset: usize,
    ahead: usize,
) -> bool {
    // SAFETY: the caller vouches for the CPU, and for `N` registers of elements at each offset.
    unsafe {
        let mut sums = terms::<V, T, N>(operands.source(0), offset, ahead);
        for index in 0..operands.others.len() {
            keep_rolled();
            let next = terms::<V, T, N>(operands.source(index + 1), offset, ahead);
            for (sum, next) in sums.iter_mut().zip(&next) {
                for part in 0..T::WIDTH {
                    sum[part] = sum[part].add::<T::Sum>(next[part]);
                }
            }
        }

        // Adding `headroom` to a magnitude carries into the sign bit if it is above the limit.
        let limit = if operands.divisor.is_some() { T::LARGEST } else { T::Sum::MAX };
        let sign = V::splat::<T::Sum>(T::Sum::SIGN);
        let magnitude = V::splat::<T::Sum>(T::Sum::SIGN - 1);
        let headroom = V::splat::<T::Sum>(T::Sum::SIGN - 1 - limit.bits());
        let mut carries = V::repeat(0);
        for sum in &mut sums {
            for part in &mut sum[..T::WIDTH] {
                if let Some(divisor) = operands.divisor {
                    *part = part.divide::<T::Sum>(divisor);
                }
                carries = carries.or(match size_of::<T::Sum>() {
                    4 => part.and(magnitude).add::<u32>(headroom),
                    _ => part.and(magnitude).add::<u64>(headroom),
                });
            }
        }
        if !carries.and(sign).is_zero() {
            return false;
        }

        let is_wide = T::WIDTH > 1 && operands.divisor.is_none();
        if !is_wide {
            for sum in &mut sums {
                sum[0] = narrow::<V, T>(*sum);
            }
        }
        for &target in operands.targets {
            keep_rolled();
            for (index, &sum) in sums.iter().enumerate() {
                let at = offset + index * size_of::<V>();
                match is_wide {
                    true => *target.add(T::WIDTH * at).cast() = Unaligned(sum),
                    false => walk::store(target.add(at).cast(), sum[0], operands.streams),
                }
            }
        }
        true
    }
}

/// Loads `N` registers of elements, or their partial sums. Only halves use the second of each pair.
#[inline(always)]
unsafe fn terms<V: Vector, T: Float, const N: usize>(
    (source, is_partial): (*const u8, bool),
    offset: usize,
    ahead: usize,
) -> [[V; 2]; N] {
    // SAFETY: as for `registers`.
    unsafe {
        if T::WIDTH > 1 && is_partial {
            prefetch::<V>(source.add(2 * ahead), size_of::<[[V; 2]; N]>());
            return (*source.add(2 * offset).cast::<Unaligned<[[V; 2]; N]>>()).0;
        }
        prefetch::<V>(source.add(ahead), size_of::<[V; N]>());
        let mut terms = [[V::repeat(0); 2]; N];
        for (index, term) in terms.iter_mut().enumerate() {
            let elements = (*source.add(offset).cast::<Unaligned<V>>().add(index)).0;
            *term = match T::TYPE {
                DataType::F16 => elements.widen_f16(),
                DataType::Bf16 => {
                    let [low, high] = elements.widen_u16();
                    [low.shift_up(), high.shift_up()]
                }
                _ => [elements; 2],
            };
        }
        terms
    }
}

#[inline(always)]
unsafe fn narrow<V: Vector, T: Float>([low, high]: [V; 2]) -> V {
    // SAFETY: the caller vouches for the CPU.
    unsafe {
        match T::TYPE {
            DataType::F16 => V::narrow_f16([low, high]),
            DataType::Bf16 => V::narrow_u16([
                low.round_upper_half().shift_down(),
                high.round_upper_half().shift_down(),
            ]),
            _ => low,
        }
    }
}

#[inline(always)]
unsafe fn prefetch<V: Vector>(start: *const u8, bytes: usize) {
    for line in 0..bytes / LINE_BYTES {
        // SAFETY: the caller vouches for the CPU, and for `bytes`.
        unsafe { V::prefetch(start.add(line * LINE_BYTES)) };
    }
}

#[inline(never)]
unsafe fn elements<T: Float>(operands: &Operands<'_>, range: Range<usize>) {
    for index in range.start / size_of::<T>()..range.end / size_of::<T>() {
        // SAFETY: the caller vouches for the range.
        unsafe {
            let result = element::<T>(operands, index);
            match operands.divisor {
                Some(_) => operands.store(index, T::narrow(result)),
                None => operands.store(index, result),
            }
        }
    }
}

/// The mean or the partial sum of the elements at `index`.
#[inline(always)]
unsafe fn element<T: Float>(operands: &Operands<'_>, index: usize) -> T::Sum {
    // SAFETY: the caller vouches for the index.
    let term = |source| unsafe {
        match operands.source(source) {
            (source, true) => (load::<T::Sum>(source, index), true),
            (source, false) => (load::<T>(source, index).into(), false),
        }
    };
    let others = 1..1 + operands.others.len();
    let sum = others.clone().fold(term(0).0, |sum, source| sum + term(source).0);
    let (result, limit) = match operands.divisor {
        Some(divisor) => (sum / T::Sum::of(divisor), T::LARGEST),
        None => (sum, T::Sum::MAX),
    };
    if result.is_within(limit) {
        return result;
    }

    let scaled = |source| match term(source) {
        (partial, true) => overflow::decode(partial),
        (element, false) => element * T::Sum::SCALE,
    };
    let sum = others.fold(scaled(0), |sum, source| sum + scaled(source));
    match operands.divisor {
        Some(divisor) => overflow::divide(sum, divisor, T::LARGEST),
        None => overflow::encode(sum),
    }
}
