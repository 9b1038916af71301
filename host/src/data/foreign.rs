#![allow(unsafe_code)]

use std::sync::Arc;

use outrigger_core::memory::{RegionId, Span, View};
use outrigger_core::reduce::DataType;
use outrigger_fabric::memory;

use super::sealed::{Pinned, Readable, Writable};
use super::{Buffer, Data, Registration, byte_length};
use crate::{Result, invalid};

/// Memory that another runtime owns, such as a tensor, with its element type known only at run time.
#[derive(derive_more::Debug)]
#[debug("Foreign {{ dtype: {dtype:?}, bytes: {} }}", span.len)]
pub struct Foreign {
    dtype: DataType,
    span: Span,
    /// Whether another process may be let in to write it, and cannot then be shut out.
    is_shared: bool,
    is_quarantined: bool,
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
        Ok(Self {
            dtype,
            span,
            is_shared: false,
            is_quarantined: false,
            owner: Some(Box::new(owner)),
        })
    }

    /// `count` elements at `address`, which lie in `pool` and so need no staging.
    ///
    /// # Safety
    ///
    /// As for [`Foreign::new`], and no slice of `pool` may be held during a call. After a failure that
    /// quarantines the memory, another process may still write it.
    pub unsafe fn pooled(
        address: *mut u8,
        count: usize,
        dtype: DataType,
        pool: Arc<Buffer<u8>>,
    ) -> Result<Self> {
        let whole = View { span: pool.as_input().1, address: pool.elements().cast() };
        let span = inside(whole, "buffer", address, byte_length(count, dtype)?)?;
        let is_shared = span.region != RegionId::PRIVATE;
        Ok(Self { dtype, span, is_shared, is_quarantined: false, owner: Some(Box::new(pool)) })
    }

    /// `count` elements at `address`, which lie in `registration` and so need no staging over RDMA.
    ///
    /// # Safety
    ///
    /// During a call nothing else may write them, or read them if they are the call's output. The two
    /// of a pair must not overlap.
    pub unsafe fn registered(
        address: *mut u8,
        count: usize,
        dtype: DataType,
        registration: Arc<Registration>,
    ) -> Result<Self> {
        let bytes = byte_length(count, dtype)?;
        let span = inside(registration.view(), "registration", address, bytes)?;
        Ok(Self {
            dtype,
            span,
            is_shared: false,
            is_quarantined: false,
            owner: Some(Box::new(registration)),
        })
    }

    /// Whether a failed call has given the memory up, because another process may still write it.
    #[inline]
    pub fn is_quarantined(&self) -> bool {
        self.is_quarantined
    }
}

fn inside(whole: View, name: &str, address: *mut u8, bytes: usize) -> Result<Span> {
    let offset = address.addr().wrapping_sub(whole.address.addr());
    let part = whole.span.part(offset as u64, bytes as u64);
    part.ok_or_else(|| invalid(format_args!("the elements are not inside the {name}")))
}

impl Readable for Foreign {
    type Element = ();

    #[inline]
    fn as_input(&self) -> (DataType, Span) {
        memory::discard_snapshots();
        (self.dtype, self.span)
    }
}

impl Writable for Foreign {
    #[inline]
    fn as_output(&mut self) -> (DataType, Span) {
        self.as_input()
    }

    #[inline]
    fn quarantine(&mut self) -> bool {
        let is_shared = std::mem::take(&mut self.is_shared);
        if is_shared {
            (self.span, self.is_quarantined) = (Span::EMPTY, true);
            std::mem::forget(self.owner.take());
        }
        is_shared
    }
}

impl Data for Foreign {}

impl Pinned for Foreign {}
