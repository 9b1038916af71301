//! Finds out who is sending, for a receive from any rank.
//!
//! Such a receive has nobody to send its clear-to-send (CTS) to. So the rank *probes*: it asks each
//! peer, once, to send a request to send (RTS) ahead of every send from then on. A job that never
//! probes pays for no RTS. When an RTS has no receive, the engine's owner is told of that
//! unexpected send, and posts an ordinary receive for it.
//!
//! ```text
//! receiver                           sender
//!    |------------- Probe ------------>|
//!    |<------- TaggedRts: tag ---------| for each send that has not begun
//!    |------- TaggedCts: tag --------->| and so on, as usual
//! ```
//!
//! An RTS may cross the CTS of an ordinary receive, and must not then count as unexpected. To tell
//! the two cases apart, the receiver hears of each send exactly once, by its RTS or by its first
//! data, and pairs it with the oldest receive for that peer and tag that has no send yet.

use super::peers::PeerIndex;
use super::{BURST, Key, Tagged, link};
use crate::Rank;
use crate::engine::{Channel, Fault, MAX_IN_FLIGHT, Result, Transport};
use crate::link::LinkError;
use crate::queues::{Handle, Queues, Table};
use crate::wire::{FrameKind, Header};

/// The receives whose sends have not been heard of, and the reverse.
#[derive(Default)]
pub struct Unmatched {
    /// Each queue has only one of the two kinds.
    pub by_key: Queues<Key, Unpaired>,
    /// In order of arrival.
    rts_by_tag: Queues<u64, Rts>,
    /// Those that the engine's owner has not been told of: the tag, and the handle under it.
    unreported: Table<(u64, Handle)>,
}

#[derive(Clone, Copy)]
pub enum Unpaired {
    Receive(Handle),
    /// Its handle under its tag.
    Rts(Handle),
}

struct Rts {
    sender: Rank,
    unreported: Option<Handle>,
}

impl Unmatched {
    /// Returns the new receive's handle here, or `None` if an RTS was waiting for it.
    #[inline]
    pub fn add_receive(&mut self, key: Key, receive: Handle) -> Option<Handle> {
        let is_rts = |it: &Unpaired| matches!(it, Unpaired::Rts(_));
        let Some(Unpaired::Rts(rts)) = self.by_key.pop_if(key, is_rts) else {
            return Some(self.by_key.push(key, Unpaired::Receive(receive)));
        };
        if let Some(unreported) = self.rts_by_tag.remove(key.1, rts).and_then(|it| it.unreported) {
            self.unreported.remove(unreported);
        }
        None
    }

    pub fn oldest_receive(&self, key: Key) -> Option<Handle> {
        match self.by_key.iter(key).next()? {
            Unpaired::Receive(receive) => Some(*receive),
            Unpaired::Rts(_) => None,
        }
    }

    /// Returns the receive that was waiting for it, if any.
    fn add_rts(&mut self, key @ (sender, tag): Key) -> Option<Handle> {
        let is_receive = |it: &Unpaired| matches!(it, Unpaired::Receive(_));
        if let Some(Unpaired::Receive(receive)) = self.by_key.pop_if(key, is_receive) {
            return Some(receive);
        }
        let handle = self.rts_by_tag.push(tag, Rts { sender, unreported: None });
        self.by_key.push(key, Unpaired::Rts(handle));
        self.rts_by_tag.get_mut(handle)?.unreported = Some(self.unreported.insert((tag, handle)));
        None
    }
}

impl Tagged {
    pub fn unexpected_sends(&self, tag: u64) -> impl Iterator<Item = Rank> {
        self.unmatched.rts_by_tag.iter(tag).map(|rts| rts.sender)
    }

    pub fn take_unexpected_tag(&mut self) -> Option<u64> {
        let Unmatched { rts_by_tag, unreported, .. } = &mut self.unmatched;
        let &(tag, handle) = unreported.oldest()?;
        unreported.remove(rts_by_tag.get_mut(handle)?.unreported.take()?);
        Some(tag)
    }

    pub fn probe(&mut self, ranks: u32, transport: &mut impl Transport) -> Result<bool> {
        self.moved = false;
        for rank in 0..ranks {
            // A rank that sends opens the link itself.
            if rank == self.rank || !transport.is_open(rank, Channel::Tagged) {
                continue;
            }
            let peer = self.peers.id(rank);
            match self.probe_peer(peer, transport) {
                // The peer may have finished and left, which a NIC can take for a lane's failure.
                // If it died instead, the engine's owner learns that in another way.
                Err(Fault::Link { error: LinkError::Closed | LinkError::Lane { .. }, .. }) => {}
                probed => probed?,
            }
        }
        Ok(self.moved)
    }

    fn probe_peer(&mut self, peer: PeerIndex, transport: &mut impl Transport) -> Result<()> {
        if !self.peers[peer].is_probed {
            let probe = Header::new(FrameKind::Probe, 0, 0);
            if link(transport, self.peers[peer].rank).send_small(&probe, &[])? {
                (self.peers[peer].is_probed, self.moved) = (true, true);
            }
        }
        // A peer that owes frames is left to the poll, for which its closing is a fault. No data is
        // taken here, so no transfer can complete.
        for _ in 0..BURST {
            if self.peers[peer].awaited > 0 || self.take_frame(peer, transport)?.is_none() {
                break;
            }
        }
        Ok(())
    }

    pub(super) fn take_probe(&mut self, peer: PeerIndex) -> Result<()> {
        if core::mem::replace(&mut self.peers[peer].wants_rts, true) {
            return Err(Fault::protocol(self.peers[peer].rank, "a second probe"));
        }
        self.peers.activate(peer);
        Ok(())
    }

    #[inline]
    pub(super) fn send_rts(
        &mut self,
        peer: PeerIndex,
        transport: &mut impl Transport,
    ) -> Result<()> {
        let peer = &mut self.peers[peer];
        if !peer.wants_rts {
            return Ok(());
        }
        for _ in 0..BURST {
            let Some(&handle) = self.queued.front(&peer.rts_due) else { break };
            let send = &mut self.sends[handle];
            let header = send.transfer.header(FrameKind::TaggedRts, 0);
            if !link(transport, peer.rank).send_small(&header, &[])? {
                break;
            }
            self.queued.pop(&mut peer.rts_due);
            (send.rts_due, self.moved) = (None, true);
        }
        Ok(())
    }

    pub(super) fn take_rts(&mut self, peer: PeerIndex, tag: u64) -> Result<()> {
        let peer = &mut self.peers[peer];
        if !peer.is_probed {
            return Err(Fault::protocol(peer.rank, "a request to send that no probe asked for"));
        }
        match self.unmatched.add_rts((peer.rank, tag)) {
            Some(receive) => self.receives[receive].unmatched = None,
            None => peer.unexpected_rts += 1,
        }
        if peer.unexpected_rts > MAX_IN_FLIGHT {
            return Err(Fault::protocol(peer.rank, "more sends than can be in flight"));
        }
        Ok(())
    }
}
