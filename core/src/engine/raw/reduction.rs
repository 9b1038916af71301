//! Runs a kernel on operands whose lengths have been checked.

use alloc::vec::Vec;

use super::{Bytes, BytesMut, OutOfBounds};
use crate::copy;
use crate::reduce::Kernel;

/// Room for the addresses of a [`Reduction`], kept so that the next one allocates nothing.
#[derive(Default)]
pub struct Addresses {
    sources: Vec<*const u8>,
    targets: Vec<*mut u8>,
}

// SAFETY: the addresses are used only by the reduction that stored them, while it borrows this.
unsafe impl Send for Addresses {}

/// One run of a kernel, whose operands are all valid for `'a`.
pub struct Reduction<'a> {
    operands: &'a mut Addresses,
    kernel: Kernel,
    /// The length of an operand that holds elements.
    len: usize,
    partials: &'a [bool],
    divisor: Option<u32>,
}

impl<'a> Reduction<'a> {
    /// A reduction of `len` bytes of elements. `partials` says which sources hold partial results
    /// instead, and without a `divisor` the targets do.
    #[inline(always)]
    pub fn new(
        operands: &'a mut Addresses,
        kernel: Kernel,
        len: usize,
        partials: &'a [bool],
        divisor: Option<u32>,
    ) -> Self {
        operands.sources.clear();
        operands.targets.clear();
        Self { operands, kernel, len, partials, divisor }
    }

    #[inline(always)]
    pub fn add_source(&mut self, source: Bytes<'a>) -> Result<(), OutOfBounds> {
        let is_partial = self.partials.get(self.operands.sources.len()) == Some(&true);
        self.check(source.len(), is_partial)?;
        self.operands.sources.push(source.as_ptr());
        Ok(())
    }

    /// The first target is local. Any others are in the windows of peers.
    #[inline(always)]
    pub fn add_target(&mut self, target: BytesMut<'a>) -> Result<(), OutOfBounds> {
        self.check(target.len(), self.divisor.is_none())?;
        self.operands.targets.push(target.as_ptr());
        Ok(())
    }

    /// Adds a slot that is a source too. With one, a long result can reach the first target as a
    /// copy that goes past the cache, which saves reading that target.
    #[inline(always)]
    pub fn add_slot(&mut self, slot: BytesMut<'a>, message_bytes: u64) -> Result<(), OutOfBounds> {
        self.add_target(slot)?;
        if copy::outgrows_cache(message_bytes) {
            self.operands.targets.rotate_right(1);
        }
        Ok(())
    }

    /// Reduces the sources into every target. The result is a piece of a message of
    /// `message_bytes`, and `is_final` if the call will not read it again.
    #[inline(always)]
    pub fn run(self, message_bytes: u64, is_final: bool) {
        let Self { operands: Addresses { sources, targets }, kernel, len, partials, divisor } =
            self;
        let Some((_, windows)) = targets.split_first_mut() else { return };
        // A kernel's stores wait for each line that a peer holds, unless it has just read the line.
        // So it stores only to the windows that are sources too, and the others get a copy.
        let is_unread = |target: &*mut u8| !sources.contains(&target.cast_const());
        windows.sort_unstable_by_key(is_unread);
        let stored = 1 + windows.partition_point(|target| !is_unread(target));
        let streams = is_final
            && copy::outgrows_cache(message_bytes)
            && matches!(&targets[..], [only] if is_unread(only));
        let kernel = if streams { kernel.streaming() } else { kernel };
        let (stored, copied) = targets.split_at(stored);
        // SAFETY: each operand is valid for `'a`, and was checked to be as long as the kernel takes
        // it to be, which is at least `len`.
        unsafe {
            kernel.reduce_partials(sources, partials, stored, kernel.count_in(len), divisor);
            for &target in copied {
                copy::piece(stored[0], target, len, message_bytes);
            }
        }
    }

    #[inline(always)]
    fn check(&self, len: usize, is_partial: bool) -> Result<(), OutOfBounds> {
        let width = if is_partial { self.kernel.partial_width() } else { 1 };
        if self.len.checked_mul(width) == Some(len) { Ok(()) } else { Err(OutOfBounds) }
    }
}

/// Reduces two sources of elements into `target`. It needs no lists, and does not divide.
#[inline(always)]
pub fn reduce_pair(
    kernel: &Kernel,
    [a, b]: [Bytes; 2],
    target: BytesMut,
) -> Result<(), OutOfBounds> {
    if a.len() != target.len() || b.len() != target.len() {
        return Err(OutOfBounds);
    }
    let count = kernel.count_in(target.len());
    // SAFETY: all three hold `count` elements, and none is taken for a partial result.
    unsafe {
        kernel.reduce_partials(&[a.as_ptr(), b.as_ptr()], &[], &[target.as_ptr()], count, Some(1));
    }
    Ok(())
}
