//! Keeps a transfer from being matched with the wrong partner after one side was refused.
//!
//! If a rank's send is refused, for a bad argument, its next send with that tag would meet the
//! receive that was meant for the first. To prevent that, each rank counts the transfers that it
//! has refused, by peer and tag. A CTS carries the receiver's count, and a send matches it only if
//! it was posted at the same count. Any difference is a fault.
//!
//! The refusing rank also sends its peer the new count in a `Refused` frame, so that a transfer
//! which waits for the refused one fails at once. It holds that frame back until its earlier
//! transfers with the same peer and tag have ended. Otherwise the peer would take the partner of
//! one of those for the transfer that waits.

use alloc::collections::BTreeMap;

use hashbrown::HashMap;

use super::peers::PeerIndex;
use super::send::Waiting;
use super::{BURST, Key, Tagged, Transfer, link};
use crate::Rank;
use crate::engine::{Fault, MAX_IN_FLIGHT, Result, Transport};
use crate::link::LinkError;
use crate::queues::{decrement, trim, trim_map};
use crate::wire::{FrameKind, Header};

#[derive(Default)]
pub struct Refusals {
    /// By peer and tag. One that named no valid peer may have been meant for any, and counts for
    /// all.
    ours: BTreeMap<(Option<Rank>, u64), u32>,
    /// The counts that peers have sent.
    theirs: BTreeMap<Key, u32>,
    /// How many transfers are in flight. They are only counted once there has been a refusal.
    in_flight: HashMap<Key, usize>,
    unsent: BTreeMap<Key, UnsentCount>,
}

#[derive(Default)]
struct UnsentCount {
    count: u32,
    /// How many transfers with a lower count are in flight.
    earlier: usize,
    /// Whether the tag is in the peer's queue.
    is_queued: bool,
}

impl Refusals {
    /// Whether this rank has ever refused a transfer.
    #[inline]
    pub fn has_any(&self) -> bool {
        !self.ours.is_empty()
    }

    /// Notes a new transfer, and returns its count.
    #[inline]
    pub fn begin(&mut self, key: Key) -> u32 {
        if !self.has_any() {
            return 0;
        }
        self.count_in(key);
        self.count(key)
    }

    #[cold]
    fn count_in(&mut self, key: Key) {
        *self.in_flight.entry(key).or_default() += 1;
    }

    #[cold]
    fn count(&self, (peer, tag): Key) -> u32 {
        let of = |peer| self.ours.get(&(peer, tag)).copied().unwrap_or(0);
        of(Some(peer)).wrapping_add(of(None))
    }
}

/// Whether `count` is below `other`, where both wrap.
fn is_behind(count: u32, other: u32) -> bool {
    count.wrapping_sub(other).cast_signed() < 0
}

impl Tagged {
    pub fn refuse(&mut self, peer: Option<Rank>, tag: u64) {
        let refusals = &mut self.refusals;
        if !refusals.has_any() {
            self.sends.values().for_each(|send| refusals.count_in(send.transfer.key()));
            self.receives.values().for_each(|receive| refusals.count_in(receive.transfer.key()));
        }
        let count = refusals.ours.entry((peer, tag)).or_default();
        *count = count.wrapping_add(1);
        let Some(key) = peer.map(|peer| (peer, tag)) else { return };
        let (count, earlier) = (refusals.count(key), refusals.in_flight.get(&key).copied());
        let unsent = refusals.unsent.entry(key).or_default();
        (unsent.count, unsent.earlier) = (count, earlier.unwrap_or(0));
        self.queue_if_due(key);
    }

    #[cold]
    pub(super) fn count_out(&mut self, transfer: &Transfer) {
        let Refusals { in_flight, unsent, .. } = &mut self.refusals;
        decrement(in_flight, transfer.key());
        trim_map(in_flight);
        if let Some(unsent) = unsent.get_mut(&transfer.key())
            && is_behind(transfer.refusals, unsent.count)
        {
            unsent.earlier = unsent.earlier.saturating_sub(1);
            self.queue_if_due(transfer.key());
        }
    }

    fn queue_if_due(&mut self, key @ (rank, tag): Key) {
        if let Some(UnsentCount { earlier: 0, is_queued: is_queued @ false, .. }) =
            self.refusals.unsent.get_mut(&key)
        {
            *is_queued = true;
            let peer = self.peers.id(rank);
            self.peers[peer].refusals_due.push_back(tag);
            self.peers.activate(peer);
        }
    }

    #[inline]
    pub(super) fn send_refusals(
        &mut self,
        peer: PeerIndex,
        transport: &mut impl Transport,
    ) -> Result<()> {
        let peer = &mut self.peers[peer];
        for _ in 0..BURST {
            let Some(&tag) = peer.refusals_due.front() else { break };
            let key = (peer.rank, tag);
            let unsent = self.refusals.unsent.get_mut(&key).ok_or(Fault::OutOfBounds)?;
            if unsent.earlier > 0 {
                // The count has risen since it was queued.
                unsent.is_queued = false;
            } else if tell(key, unsent.count, transport)? {
                self.refusals.unsent.remove(&key);
            } else {
                break;
            }
            peer.refusals_due.pop_front();
            trim(&mut peer.refusals_due);
            self.moved = true;
        }
        Ok(())
    }

    #[cold]
    pub(super) fn take_refusal(&mut self, peer: Rank, header: &Header) -> Result<()> {
        let (theirs, key) = (&mut self.refusals.theirs, (peer, header.value.get()));
        // Forgetting one only delays the error until the peer's next transfer with that tag.
        if theirs.len() == MAX_IN_FLIGHT {
            theirs.pop_first();
        }
        theirs.insert(key, header.sequence.get());
        // The oldest have the lowest counts.
        if let Some(&Waiting::Send(send)) = self.waiting.iter(key).next() {
            self.check_not_refused(&self.sends[send].transfer)?;
        }
        let receive = self.unmatched.oldest_receive(key);
        receive.map_or(Ok(()), |receive| self.check_not_refused(&self.receives[receive].transfer))
    }

    /// Fails if the other side, which `transfer` waits for, is one that the peer has refused.
    #[inline]
    pub(super) fn check_not_refused(&self, transfer: &Transfer) -> Result<()> {
        match self.refusals.theirs.get(&transfer.key()) {
            Some(&theirs) if is_behind(transfer.refusals, theirs) => {
                Err(self.unequal_refusals(transfer, theirs))
            }
            _ => Ok(()),
        }
    }

    #[cold]
    pub(super) fn unequal_refusals(&self, transfer: &Transfer, theirs: u32) -> Fault {
        let (refuser, other) = match is_behind(transfer.refusals, theirs) {
            true => (transfer.call.root, self.rank),
            false => (self.rank, transfer.call.root),
        };
        Fault::RefusedTransfer { tag: transfer.tag, refuser, other }
    }
}

/// Sends a peer a tag's count. Returns false if that must wait.
#[cold]
fn tell((peer, tag): Key, count: u32, transport: &mut impl Transport) -> Result<bool> {
    match link(transport, peer).send_small(&Header::new(FrameKind::Refused, count, tag), &[]) {
        // The peer may have finished and left. If it died, the engine's owner learns that anyway.
        Err(Fault::Link { error: LinkError::Closed | LinkError::Lane { .. }, .. }) => Ok(true),
        told => told,
    }
}
