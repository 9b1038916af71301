//! A call's memory for the C library, which keeps its own account of who owns what.

#![allow(unsafe_code)]

use outrigger_core::memory::Span;
use outrigger_core::reduce::DataType;
use outrigger_fabric::memory;

use super::sealed::Operands;
use super::{Borrowed, Described, Owned};

/// An output, and an input unless the call is in place. It has no destructor, so that a small call can
/// keep it in registers.
#[doc(hidden)]
#[derive(Debug)]
pub struct Unowned {
    dtype: DataType,
    input: Option<Span>,
    output: Span,
    /// Whether another process may be let in to write the output, and cannot then be shut out.
    is_shared: bool,
    is_quarantined: bool,
}

impl Unowned {
    /// # Safety
    ///
    /// As for [`Foreign::new`](super::Foreign::new), for as long as this lives. If a call quarantines the
    /// output, as it may when that `is_shared`, the memory must never be used again.
    #[inline]
    pub unsafe fn new(dtype: DataType, input: Option<Span>, output: Span, is_shared: bool) -> Self {
        Self { dtype, input, output, is_shared, is_quarantined: false }
    }

    /// Whether a failed call has given the output up, because another process may still write it.
    #[inline]
    pub fn is_quarantined(&self) -> bool {
        self.is_quarantined
    }
}

impl Owned for Unowned {}

impl Operands for Unowned {
    #[inline(always)]
    fn describe(&mut self) -> Described {
        memory::discard_snapshots();
        match self.input {
            Some(input) => Described::Pair((self.dtype, input), (self.dtype, self.output)),
            None => Described::One(self.dtype, self.output),
        }
    }

    #[inline]
    fn quarantine(&mut self) -> bool {
        let is_shared = std::mem::take(&mut self.is_shared);
        if is_shared {
            (self.output, self.is_quarantined) = (Span::EMPTY, true);
        }
        is_shared
    }
}

impl Borrowed for &mut Unowned {}

impl Operands for &mut Unowned {
    #[inline(always)]
    fn describe(&mut self) -> Described {
        Unowned::describe(self)
    }

    #[inline]
    fn quarantine(&mut self) -> bool {
        Unowned::quarantine(self)
    }
}
