//! Ranges that the CPU may read or write.

use alloc::vec::Vec;
use core::marker::PhantomData;

use bytemuck::Pod;

use super::OutOfBounds;
use crate::copy;

/// Bytes that are readable for `'a`, at any alignment. Unlike those of a `&[u8]`, they may change.
#[derive(Clone, Copy)]
pub struct Bytes<'a> {
    address: *const u8,
    len: usize,
    owner: PhantomData<&'a ()>,
}

impl Bytes<'_> {
    pub const EMPTY: Self = Self { address: core::ptr::dangling(), len: 0, owner: PhantomData };

    /// # Safety
    ///
    /// `len` bytes at `address` must be readable for the whole lifetime.
    #[inline(always)]
    pub(super) unsafe fn new(address: *const u8, len: usize) -> Self {
        Self { address, len, owner: PhantomData }
    }

    #[inline(always)]
    pub fn as_ptr(self) -> *const u8 {
        self.address
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    /// A copy of the bytes, if they are exactly as long as a `T`.
    #[inline(always)]
    pub fn read<T: Pod>(self) -> Option<T> {
        // SAFETY: the bytes are readable, and any bytes are a `T`.
        (self.len == size_of::<T>()).then(|| unsafe { self.address.cast::<T>().read_unaligned() })
    }

    pub fn append_to(self, list: &mut Vec<u8>) {
        list.reserve_exact(self.len);
        // SAFETY: the bytes are readable, and the list has room for them.
        unsafe {
            list.as_mut_ptr().add(list.len()).copy_from(self.address, self.len);
            list.set_len(list.len() + self.len);
        }
    }
}

impl<'a> From<&'a [u8]> for Bytes<'a> {
    #[inline(always)]
    fn from(bytes: &'a [u8]) -> Self {
        Self { address: bytes.as_ptr(), len: bytes.len(), owner: PhantomData }
    }
}

/// Bytes that are also writable for `'a`. Unlike a `&mut [u8]`, they may overlap any others.
#[derive(Clone, Copy)]
pub struct BytesMut<'a>(Bytes<'a>);

impl BytesMut<'_> {
    /// # Safety
    ///
    /// `len` bytes at `address` must be readable and writable for the whole lifetime.
    #[inline(always)]
    pub(super) unsafe fn new(address: *mut u8, len: usize) -> Self {
        Self(Bytes { address, len, owner: PhantomData })
    }

    #[inline(always)]
    pub fn as_ptr(self) -> *mut u8 {
        self.0.address.cast_mut()
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.0.len
    }

    /// Fills the bytes from a source of the same length.
    #[inline(always)]
    pub fn copy_from(self, source: Bytes) -> Result<(), OutOfBounds> {
        self.copy_piece(source, 0)
    }

    /// The same for a piece of a message, which goes past the cache if the message is long.
    #[inline(always)]
    pub fn copy_piece(self, source: Bytes, message_bytes: u64) -> Result<(), OutOfBounds> {
        if source.len != self.len() {
            return Err(OutOfBounds);
        }
        // SAFETY: both ranges are valid for this length, and the copy allows them to overlap.
        unsafe { copy::piece(source.address, self.as_ptr(), source.len, message_bytes) };
        Ok(())
    }
}
