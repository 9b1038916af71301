//! The memory that a stream borrows, and the only ways to give it some.
//!
//! Each entry point has its caller promise that a range is valid until some event, and wraps it. The
//! rest of the stream can only cut such a range and copy within its bounds, and must not do so after
//! that event. No reference is made, since a peer may put two frames to the same place.

#![allow(unsafe_code)]

#[cfg(test)]
mod tests;

use alloc::vec::Vec;

use super::{Inbox, Outbox, Stream};
use crate::lanes::failover::{Failover, Role};
use crate::link::{Geometry, LinkError, Outgoing, RemoteKey, Sent};
use crate::memory::View;
use crate::timing::Nanos;

impl Stream {
    /// # Safety
    ///
    /// `slots` must be writable, and be the stream's alone, for as long as that lives.
    pub unsafe fn new(
        geometry: Geometry,
        roles: &[Role],
        split_threshold_bytes: u64,
        slots: View,
    ) -> Self {
        Self {
            inbox: Inbox::new(geometry, roles, Writable(slots)),
            outbox: Outbox::new(geometry, roles, split_threshold_bytes),
            failover: Failover::new(roles, true),
        }
    }

    /// Queues `frame` on a lane, if there is a credit for it.
    ///
    /// # Safety
    ///
    /// The payload must be readable, until its ticket is done if it gets one.
    #[inline]
    pub unsafe fn send(&mut self, frame: &Outgoing<'_>, now: Nanos) -> Result<Sent, LinkError> {
        self.outbox.send(frame, Readable(frame.payload), now)
    }

    /// Lets the peer put frames into `window`, unless too many are open.
    ///
    /// # Safety
    ///
    /// The window must be writable until it is retracted or revoked.
    pub unsafe fn expose(&mut self, window: View) -> Option<RemoteKey> {
        self.inbox.remote_keys.expose(Writable(window))
    }
}

/// A payload to send.
#[derive(Clone, Copy, derive_more::Deref)]
pub(super) struct Readable(View);

impl Readable {
    /// Copies as much as fits.
    #[inline]
    pub fn copy_to(self, into: &mut [u8]) {
        // SAFETY: both have that many bytes.
        unsafe { self.address.copy_to(into.as_mut_ptr(), self.len().min(into.len())) };
    }

    /// A copy, if there is memory for it.
    pub fn to_vec(self) -> Option<Vec<u8>> {
        let mut copy = Vec::new();
        copy.try_reserve_exact(self.len()).ok()?;
        copy.resize(self.len(), 0);
        self.copy_to(&mut copy);
        Some(copy)
    }
}

/// Slots or a window, or a part of either.
#[derive(Clone, Copy, Debug, derive_more::Deref)]
pub(super) struct Writable(View);

impl Writable {
    #[inline]
    pub fn part(self, offset: u64, len: usize) -> Option<Self> {
        self.0.part(offset, len as u64).map(Self)
    }

    /// Copies as much of `bytes` as fits, and returns how much that was.
    #[inline]
    pub fn fill(self, bytes: &[u8]) -> usize {
        let len = self.len().min(bytes.len());
        // SAFETY: both have that many bytes.
        unsafe { self.address.copy_from(bytes.as_ptr(), len) };
        len
    }

    /// Copies as much as fits.
    pub fn copy_to(self, into: Self) {
        // SAFETY: both have that many bytes.
        unsafe { self.address.copy_to(into.address, self.len().min(into.len())) };
    }
}
