#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use outrigger_core::memory::Span;
use outrigger_core::reduce::{DataType, Element};
use outrigger_fabric::memory::{self, Block, Pages};

use super::Data;
use super::sealed::{Pinned, Readable, Writable};
use crate::{Result, invalid};

/// Elements in the library's pool: registered memory, on huge pages and pinned where the system
/// allows. Peers, NICs and DPUs read and write it directly, so a call on it stages no copy.
///
/// It works with every communicator of the process. If a call fails while another process could
/// still write the buffer, the memory is never used again and the buffer becomes empty. A forked
/// child gets a private copy.
///
/// In `/proc/PID/smaps` the pool is `memfd:outrigger-region`. Its transparent huge pages show as
/// `ShmemPmdMapped`. Reserved ones show as `Shared_Hugetlb` or `Private_Hugetlb`, and cannot be
/// swapped although `Locked` is 0.
pub struct Buffer<T> {
    /// `None` when there are no elements.
    block: Option<Block>,
    element: PhantomData<T>,
}

impl<T: Element> Buffer<T> {
    /// `len` zeros.
    pub fn zeroed(len: usize) -> Result<Self> {
        let overflow = || invalid(format_args!("a count of {len} overflows the address space"));
        let bytes = len.checked_mul(size_of::<T>()).ok_or_else(overflow)?;
        let block = (bytes > 0).then(|| memory::allocate(bytes)).transpose()?;
        Ok(Self { block, element: PhantomData })
    }

    /// A copy of `values`.
    pub fn from_slice(values: &[T]) -> Result<Self> {
        let mut buffer = Self::zeroed(values.len())?;
        buffer.copy_from_slice(values);
        Ok(buffer)
    }

    /// The kind of page behind it, unless it is empty.
    pub fn pages(&self) -> Option<Pages> {
        self.block.as_ref().map(|block| block.region().pages())
    }

    /// Whether it is locked in memory.
    pub fn is_pinned(&self) -> bool {
        self.block.as_ref().is_some_and(|block| block.region().is_pinned())
    }

    #[inline]
    pub(super) fn elements(&self) -> *mut [T] {
        let view = self.block.as_ref().map(Block::view);
        let first = view.map_or(NonNull::dangling().as_ptr(), |view| view.address.cast());
        let len = view.map_or(0, |view| view.len() / size_of::<T>());
        std::ptr::slice_from_raw_parts_mut(first, len)
    }
}

impl<T: Element> Deref for Buffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the block is aligned, initialised and this buffer's alone. Others write it only
        // during a call, which owns or mutably borrows the buffer.
        unsafe { &*self.elements() }
    }
}

impl<T: Element> DerefMut for Buffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`.
        unsafe { &mut *self.elements() }
    }
}

impl<T: Element + fmt::Debug> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

impl<T: Element> Readable for Buffer<T> {
    type Element = T;

    #[inline]
    fn as_input(&self) -> (DataType, Span) {
        memory::discard_snapshots();
        (T::TYPE, self.block.as_ref().map_or(Span::EMPTY, |block| block.view().span))
    }
}

impl<T: Element> Writable for Buffer<T> {
    #[inline]
    fn as_output(&mut self) -> (DataType, Span) {
        self.as_input()
    }

    fn quarantine(&mut self) -> bool {
        self.block.take().map(std::mem::forget).is_some()
    }
}

impl<T: Element> Data for Buffer<T> {}

impl<T: Element + Unpin> Pinned for Buffer<T> {}
