#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use outrigger_core::memory::{RegionId, Span};
use outrigger_core::reduce::DataType;

use super::sealed::{Pinned, Sink, Source};
use super::{Buffer, Data};
use crate::{Error, ErrorKind, Result};

/// Memory that another runtime owns, such as a tensor, with its element type known only at run time.
pub struct Foreign {
    dtype: DataType,
    span: Span,
    owner: Option<Box<dyn Send>>,
}

impl Foreign {
    /// `count` elements at `address`. `owner` is dropped, on any thread, when this is.
    ///
    /// # Safety
    ///
    /// The memory must be valid while `owner` lives. During a call nothing else may write it, or read
    /// it if it is the call's output. The two of a pair must not overlap.
    pub unsafe fn new(
        address: *mut u8,
        count: usize,
        dtype: DataType,
        owner: impl Send + 'static,
    ) -> Result<Self> {
        let span = Span::private(address, byte_length(count, dtype)?);
        Ok(Self { dtype, span, owner: Some(Box::new(owner)) })
    }

    /// `count` elements at `address`, which lie in `pool` and so need no staging.
    ///
    /// # Safety
    ///
    /// As for [`Foreign::new`], and no slice of `pool` may be held during a call. After a failure that
    /// withholds the memory, another process may still write it.
    pub unsafe fn pooled(
        address: *mut u8,
        count: usize,
        dtype: DataType,
        pool: Arc<Buffer<u8>>,
    ) -> Result<Self> {
        let offset = address.addr().wrapping_sub(pool.elements().addr());
        let span = pool.source().1.part(offset as u64, byte_length(count, dtype)? as u64);
        let span = span.ok_or_else(|| {
            Error::new(ErrorKind::InvalidArgument, "the elements are not inside the buffer")
        })?;
        Ok(Self { dtype, span, owner: Some(Box::new(pool)) })
    }
}

fn byte_length(count: usize, dtype: DataType) -> Result<usize> {
    let bytes = count.checked_mul(dtype.size()).filter(|&bytes| isize::try_from(bytes).is_ok());
    bytes.ok_or_else(|| {
        Error::new(
            ErrorKind::InvalidArgument,
            format!("a count of {count} overflows the address space"),
        )
    })
}

impl fmt::Debug for Foreign {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Foreign")
            .field("dtype", &self.dtype)
            .field("bytes", &self.span.len)
            .finish()
    }
}

impl Source for Foreign {
    type Element = ();

    fn source(&self) -> (DataType, Span) {
        (self.dtype, self.span)
    }
}

impl Sink for Foreign {
    fn sink(&mut self) -> (DataType, Span) {
        self.source()
    }

    fn withhold(&mut self) -> bool {
        let is_shared = self.span.region != RegionId::PRIVATE;
        if is_shared {
            self.span = Span::EMPTY;
            std::mem::forget(self.owner.take());
        }
        is_shared
    }
}

impl Data for Foreign {}

impl Pinned for Foreign {}
