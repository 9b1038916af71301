//! The offload link's transports, and the memory that a proxy gives its engine.
//!
//! These build on [`engine::raw`](crate::engine::raw). The client and the proxy, which speak the
//! protocol, are safe code on top of them.

#![allow(unsafe_code)]

mod calls;
mod host;

pub use calls::{Calls, Posted};
pub use host::Host;

use super::Bridge;
use crate::Rank;
use crate::engine::{Channel, Transport};
use crate::memory::Span;

/// A host's links to its DPU, as a transport whose peers are the DPU's workers.
pub struct Workers<'a, B>(pub &'a mut B);

// SAFETY: its addresses are the bridge's, and it has no scratch.
unsafe impl<B: Bridge> Transport for Workers<'_, B> {
    type Link = B::Link;

    #[inline]
    fn link(&mut self, worker: Rank, _: Channel) -> Option<&mut Self::Link> {
        Some(self.0.offload_link(worker as usize))
    }

    fn address(&mut self, span: Span) -> Option<*mut u8> {
        self.0.address(span)
    }
}
