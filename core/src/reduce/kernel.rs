#![allow(unsafe_code)]

use super::table::KernelTable;
use super::walk::{Operands, TILE_BYTES, Walks};
use super::{DataType, Isa, ReduceOp, arch, mode};
use crate::copy::{LINE_BYTES, order_streamed_stores};

/// Below this, reaching a cache line's boundary first costs more than it saves.
const ALIGN_FROM_BYTES: usize = 2048;

/// One operator on one element type, in the code of one instruction set.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    walks: &'static Walks,
    dtype: DataType,
    op: ReduceOp,
    /// The base-2 logarithm of an element's size, which is too slow to look up for one element.
    size_log2: u8,
    streams: bool,
}

impl Kernel {
    /// The fastest kernel for this CPU, or `None` if `op` makes no sense on `dtype`.
    #[inline]
    pub fn new(dtype: DataType, op: ReduceOp) -> Option<Self> {
        Self::from_table(arch::table(Isa::best())?, dtype, op)
    }

    /// Like [`Self::new`] for a chosen instruction set, and also `None` if this CPU lacks it.
    pub fn with_isa(isa: Isa, dtype: DataType, op: ReduceOp) -> Option<Self> {
        Self::from_table(arch::table(isa).filter(|_| isa.is_available())?, dtype, op)
    }

    #[inline]
    fn from_table(table: &'static KernelTable, dtype: DataType, op: ReduceOp) -> Option<Self> {
        let size_log2 = dtype.size().trailing_zeros() as u8;
        Some(Self { walks: table.get(dtype, op)?, dtype, op, size_log2, streams: false })
    }

    /// The same kernel for a result that would leave the cache before it is read. If that has one
    /// target, the stores go past the cache, which saves reading the target first.
    #[inline]
    pub(crate) fn streaming(self) -> Self {
        Self { streams: true, ..self }
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DataType {
        self.dtype
    }

    #[inline(always)]
    pub(crate) fn count_in(&self, bytes: usize) -> usize {
        bytes >> self.size_log2
    }

    #[inline]
    pub(crate) fn partial_width(&self) -> usize {
        super::partial_width(self.dtype, self.op) as usize
    }

    /// Combines `count` elements of the sources from left to right, and stores the result in every
    /// target. Halves are combined in `f32` and rounded once. Every NaN that is computed is the
    /// positive quiet one.
    ///
    /// `Avg` sums up to [`MAX_RANKS`](crate::MAX_RANKS) sources without overflow, and divides by
    /// `divisor` before it rounds. If that is above 1, finite floats give a finite result. The
    /// other operators ignore it. A single source is copied, unless it is divided or made 0 and 1
    /// by a logical operator. With no source or no target, nothing happens.
    ///
    /// On x86-64 and AArch64 the thread's floating-point mode plays no part, and is left as it was.
    ///
    /// # Safety
    ///
    /// Every pointer is valid for `count` elements, at any alignment, and nothing else writes them
    /// meanwhile. A target either equals another operand exactly or does not overlap it.
    #[inline]
    pub unsafe fn reduce(
        &self,
        sources: &[*const u8],
        targets: &[*mut u8],
        count: usize,
        divisor: u32,
    ) {
        // SAFETY: the caller's promise is the same.
        unsafe { self.reduce_partials(sources, &[], targets, count, Some(divisor.max(1))) }
    }

    /// One of the several reductions that make up a reduction. `partials` says which sources are
    /// results of earlier ones, and only the last has a `divisor`, which is not 0.
    ///
    /// # Safety
    ///
    /// Every pointer is valid for `count` elements, or for as many partial results, which are
    /// [`partial_width`](super::partial_width) times as long. Operands may overlap in any way, but
    /// the result is then right only if each target starts where any source that it overlaps does,
    /// and is no longer.
    #[inline(always)]
    pub(crate) unsafe fn reduce_partials(
        &self,
        sources: &[*const u8],
        partials: &[bool],
        targets: &[*mut u8],
        count: usize,
        divisor: Option<u32>,
    ) {
        let bytes = count << self.size_log2;
        // SAFETY: the caller vouches for the operands, and the constructors for the CPU.
        unsafe {
            match (sources, targets, bytes, self.walks.pair) {
                (&[a, b], &([to @ also] | [to, also]), ..=8, Some(pair))
                    if bytes.is_power_of_two() && mode::is_default() =>
                {
                    pair(a, b, to, also, bytes);
                }
                (&[first, ref others @ ..], [_, ..], ..) => {
                    self.reduce_any(
                        &Operands { first, others, targets, partials, divisor, streams: false },
                        bytes,
                    );
                }
                _ => {}
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Self::reduce_partials`], and there is a target.
    unsafe fn reduce_any(&self, operands: &Operands<'_>, bytes: usize) {
        let keeps_one_source = || match self.op {
            ReduceOp::Land | ReduceOp::Lor | ReduceOp::Lxor => false,
            ReduceOp::Avg => operands.divisor == Some(1) && !operands.partials.contains(&true),
            _ => true,
        };
        // SAFETY: every access is to the elements in the first `bytes`.
        mode::in_default(|| unsafe {
            if operands.others.is_empty() && keeps_one_source() {
                copy(operands.first, operands.targets, bytes);
            } else if bytes < TILE_BYTES {
                (self.walks.pieces)(operands, 0..bytes);
            } else {
                self.walk(operands, bytes);
            }
        });
    }

    /// Covers the operands with whole tiles, aligned in the first target, and pieces around them.
    /// No byte is visited twice, since a target may be a source.
    ///
    /// # Safety
    ///
    /// As for [`Self::reduce_partials`].
    unsafe fn walk(&self, operands: &Operands<'_>, bytes: usize) {
        let to_boundary = operands.targets[0].addr().wrapping_neg() % LINE_BYTES;
        let whole_elements = to_boundary & !(self.dtype.size() - 1);
        let start = if bytes < ALIGN_FROM_BYTES { 0 } else { whole_elements };
        let end = bytes - (bytes - start) % TILE_BYTES;
        // SAFETY: each range holds whole elements of the operands, and the second whole tiles.
        unsafe {
            if start > 0 {
                (self.walks.pieces)(operands, 0..start);
            }
            if self.streams && operands.targets.len() == 1 && start == to_boundary {
                (self.walks.tiles)(&Operands { streams: true, ..*operands }, start..end);
                order_streamed_stores();
            } else if start < end {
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
/// As for [`Kernel::reduce`].
unsafe fn copy(source: *const u8, targets: &[*mut u8], bytes: usize) {
    for target in targets.iter().filter(|target| target.cast_const() != source) {
        // SAFETY: both hold `bytes`. A host that breaks its word can make them overlap in a daemon.
        unsafe { crate::copy::bytes(source, *target, bytes) };
    }
}
