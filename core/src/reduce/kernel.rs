#![allow(unsafe_code)]

use super::walk::{CACHE_LINE_BYTES, Operands, TILE_BYTES, Walks};
use super::{DataType, Isa, ReduceOp, arch};

/// Below this, reaching a cache line's boundary first costs more than it saves.
const ALIGN_FROM_BYTES: usize = 2048;

/// One operator on one element type, in the code of one instruction set.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    walks: &'static Walks,
    dtype: DataType,
    op: ReduceOp,
}

impl Kernel {
    /// The fastest kernel for this CPU, or `None` if `op` makes no sense on `dtype`.
    #[inline]
    pub fn new(dtype: DataType, op: ReduceOp) -> Option<Self> {
        Some(Self { walks: arch::table(Isa::best())?.get(dtype, op)?, dtype, op })
    }

    /// Like [`Self::new`] for a chosen instruction set, and also `None` if this CPU lacks it.
    pub fn with_isa(isa: Isa, dtype: DataType, op: ReduceOp) -> Option<Self> {
        let walks = arch::table(isa).filter(|_| isa.is_available())?.get(dtype, op)?;
        Some(Self { walks, dtype, op })
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DataType {
        self.dtype
    }

    /// Combines `count` elements of the sources from left to right, and stores the result in every
    /// target. Halves are combined in `f32` and rounded once. Every NaN that is computed is the
    /// positive quiet one.
    ///
    /// `Avg` divides by `divisor` before it rounds, so 1 gives a partial sum. The other operators
    /// ignore it. A single source is copied, unless it is divided or made 0 and 1 by a logical
    /// operator. With no source or no target, nothing happens.
    ///
    /// # Safety
    ///
    /// Every pointer is valid for `count` elements, at any alignment, and nothing else writes them
    /// meanwhile. A target either equals another operand exactly or does not overlap it.
    #[inline]
    pub unsafe fn fold(
        &self,
        sources: &[*const u8],
        targets: &[*mut u8],
        count: usize,
        divisor: u32,
    ) {
        let Some((&first, others)) = sources.split_first() else { return };
        let divisor = if self.op == ReduceOp::Avg { divisor.max(1) } else { 1 };
        let bytes = count * self.dtype.size();
        // SAFETY: the caller vouches for the operands, and the constructors for the CPU.
        unsafe {
            match (others, targets, bytes, divisor) {
                (&[second], &([to @ also] | [to, also]), ..=8, 1) if bytes.is_power_of_two() => {
                    (self.walks.pair)(first, second, to, also, bytes);
                }
                ([_, ..], _, ..TILE_BYTES, 1) => {
                    (self.walks.pieces)(&Operands { first, others, targets, divisor }, 0..bytes);
                }
                _ => self.fold_any(&Operands { first, others, targets, divisor }, bytes),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Self::fold`].
    unsafe fn fold_any(&self, operands: &Operands<'_>, bytes: usize) {
        let Some((&target, other_targets)) = operands.targets.split_first() else { return };
        let is_logical = matches!(self.op, ReduceOp::Land | ReduceOp::Lor | ReduceOp::Lxor);
        // SAFETY: every access is to the first `bytes` of an operand.
        unsafe {
            if operands.others.is_empty() && operands.divisor == 1 && !is_logical {
                copy(operands.first, operands.targets, bytes);
            } else if operands.divisor != 1 && !self.dtype.is_float() {
                self.walk(&Operands { targets: &[target], ..*operands }, bytes);
                divide_integers(self.dtype, target, bytes, operands.divisor);
                copy(target, other_targets, bytes);
            } else {
                self.walk(operands, bytes);
            }
        }
    }

    /// Covers the operands with whole tiles, aligned in the first target, and pieces around them.
    /// No byte is visited twice, since a target may be a source.
    ///
    /// # Safety
    ///
    /// As for [`Self::fold`].
    unsafe fn walk(&self, operands: &Operands<'_>, bytes: usize) {
        let to_boundary = operands.targets[0].addr().wrapping_neg() % CACHE_LINE_BYTES;
        let whole_elements = to_boundary & !(self.dtype.size() - 1);
        let start = if bytes < ALIGN_FROM_BYTES { 0 } else { whole_elements };
        let end = bytes - (bytes - start) % TILE_BYTES;
        // SAFETY: each range holds whole elements of the operands, and the second whole tiles.
        unsafe {
            if start > 0 {
                (self.walks.pieces)(operands, 0..start);
            }
            if start < end {
                (self.walks.tiles)(operands, start..end);
            }
            if end < bytes {
                (self.walks.pieces)(operands, end..bytes);
            }
        }
    }
}

/// # Safety
///
/// As for [`Kernel::fold`].
unsafe fn copy(source: *const u8, targets: &[*mut u8], bytes: usize) {
    for target in targets.iter().filter(|target| target.cast_const() != source) {
        // SAFETY: both hold `bytes`. A host that breaks its word can make them overlap in a daemon.
        unsafe { target.copy_from(source, bytes) };
    }
}

/// Divides in place, towards zero. No instruction set here divides vectors of integers.
///
/// # Safety
///
/// `values` is valid for `bytes`.
unsafe fn divide_integers(dtype: DataType, values: *mut u8, bytes: usize, divisor: u32) {
    macro_rules! divide {
        ($int:ty as $wide:ty) => {
            for index in 0..bytes / size_of::<$int>() {
                // SAFETY: the element lies within `bytes`.
                unsafe {
                    let value = values.cast::<$int>().add(index);
                    let quotient = <$wide>::from(value.read_unaligned()) / <$wide>::from(divisor);
                    value.write_unaligned(quotient as $int);
                }
            }
        };
    }
    // Dividing floats is faster, and `f64` is too precise to round a 32-bit quotient to an integer.
    match dtype {
        DataType::I8 => divide!(i8 as f64),
        DataType::I16 => divide!(i16 as f64),
        DataType::I32 => divide!(i32 as f64),
        DataType::I64 => divide!(i64 as i64),
        DataType::U8 => divide!(u8 as f64),
        DataType::U16 => divide!(u16 as f64),
        DataType::U32 => divide!(u32 as f64),
        _ => divide!(u64 as u64),
    }
}
