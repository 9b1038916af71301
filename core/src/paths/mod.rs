//! Finds out which of a set of flows to one peer share a path, with no help from the switches.
//!
//! A queue is first in, first out. So a *trial* sends a burst on one flow, to fill the queue of its
//! path, and then a *ping* of one byte on every other flow. A ping that overtakes an earlier one did not
//! share its queue, and pings that are overtaken and then arrive together probably did. Trials go on,
//! with the burst on other flows, until every group of flows has carried a few.
//!
//! Only the order and the gaps of arrivals count. That needs no common clock, a late reader can
//! hide an overtaking but not invent one, and a queue that someone else fills tells as much as ours.

mod evidence;
mod prober;
mod survey;
#[cfg(test)]
mod tests;

pub use prober::{Budget, Prober};
pub use survey::{Survey, Verdict};

use crate::timing::Nanos;

/// Flows that carry filler to a peer and learn when it has arrived. On a dead flow it never does.
pub trait Flows {
    /// How far the hosts themselves may reorder what arrives on different flows.
    const JITTER: Nanos;

    fn count(&self) -> usize;

    fn now(&self) -> Nanos;

    /// Sends `bytes` on `flow`, without waiting.
    fn send(&mut self, flow: usize, bytes: u64);

    /// The bytes sent on `flow` that are not yet known to have arrived.
    fn owed_bytes(&self, flow: usize) -> u64;

    /// When the latest bytes arrived on `flow`, by any one clock.
    fn arrived_at(&self, flow: usize) -> Nanos;

    /// Waits until some bytes have arrived, or at most until the given time. Returns false once the peer has gone.
    fn wait(&mut self, until: Nanos) -> impl Future<Output = bool>;
}
