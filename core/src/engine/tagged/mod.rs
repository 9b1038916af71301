//! Sends and receives, matched by peer and tag in the order in which they were posted.
//!
//! The receiver speaks first, with a clear-to-send (CTS). The sender matches that with a send,
//! checks that the two calls agree, and answers with the data. So no data arrives that has nowhere
//! to go, and a send finishes only once its receive has been posted.
//!
//! ```text
//! receiver                                                sender
//!    |-- TaggedCts: tag, fingerprint, handle, window? ----->| match by peer and tag
//!    |<--------------- Tagged: handle, segment -------------| one frame for each segment, put
//!    |<--------------- Tagged: handle, segment -------------| into the window if there is one
//! ```
//!
//! The handle names the receive, so its data is found without a search. Whatever waits for a match
//! is in a hash table, and whatever can move is in a queue of its peer's. A poll looks only at the
//! heads of those queues, so a transfer costs the same however many are in flight.

mod cts;
mod peers;
mod probe;
mod receive;
mod refusals;
mod send;
mod staging;

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use self::peers::{PeerIndex, Peers};
use self::probe::Unmatched;
use self::receive::Receive;
use self::refusals::Refusals;
use self::send::{Cts, Send, Waiting};
pub use self::staging::STAGED_SEGMENTS;
use self::staging::Staging;
use super::raw::{CallBuffers, INPUT, OUTPUT, PeerLink, Scratch, Window};
use super::{Channel, Command, Config, Fault, Location, Result, Stall, Token, Transport};
use crate::Rank;
use crate::call::{Call, Collective};
use crate::link::LinkError;
use crate::queues::{Handle, Nodes, Queues, Table};
use crate::wire::{Fingerprint, FrameKind, Header};

/// The most frames of one kind that a poll moves for one peer, so that no peer can hold the thread.
const BURST: usize = 32;

/// What transfers are matched by: the peer and the tag.
type Key = (Rank, u64);

struct Transfer {
    tag: u64,
    call: Call,
    data: CallBuffers<1>,
    /// The bytes that have been handed to the link, or taken from it.
    moved: u64,
    /// How many transfers with its peer and tag this rank had refused before it.
    refusals: u32,
    peer: PeerIndex,
    location: Location,
}

impl Transfer {
    #[inline]
    fn key(&self) -> Key {
        (self.call.root, self.tag)
    }

    /// The bytes that this engine moves, which are none if a DPU does.
    #[inline]
    fn len(&self) -> u64 {
        if self.location == Location::Offloaded { 0 } else { self.data.len(0) }
    }

    /// The header of a frame about it. `receive` is the receiver's handle.
    #[inline]
    fn header(&self, kind: FrameKind, receive: Handle) -> Header {
        Header { fingerprint: Fingerprint::of(&self.call), ..Header::new(kind, receive, self.tag) }
    }

    /// The fingerprint of the peer's side, a `collective` that names this `rank`.
    #[inline]
    fn counterpart(&self, collective: Collective, rank: Rank) -> Fingerprint {
        Fingerprint::of(&Call { collective, root: rank, ..self.call })
    }
}

#[derive(Default)]
pub struct Tagged {
    rank: Rank,
    segment_bytes: u64,
    peers: Peers,
    sends: Table<Send>,
    receives: Table<Receive>,
    /// The elements of the peers' queues, which are handles of sends and receives.
    queued: Nodes<Handle>,
    /// Each CTS that has arrived, until its send has left.
    cts: Table<Cts>,
    /// Under each key, either sends that wait for a CTS or the reverse.
    waiting: Queues<Key, Waiting>,
    windows: Table<Window>,
    unmatched: Unmatched,
    refusals: Refusals,
    staging: Staging,
    /// What was found wrong as a transfer was posted, for the next poll to report, or else what a
    /// poll has [deferred](super::Engine::deferred_fault).
    pub fault: Option<Fault>,
    moved: bool,
    outlives_peers: bool,
    defers_losses: bool,
    /// The offloaded sends that have met their receives, and the ids of those.
    pub receive_ids: VecDeque<(Token, u64)>,
    /// The peers that have closed while transfers waited for them.
    pub closed_peers: Vec<Rank>,
    /// The tokens of finished calls. The engine adds those of its collectives to the same list.
    pub completed: Vec<Token>,
}

impl Tagged {
    pub fn new(config: &Config, scratch: [Scratch; 2]) -> Self {
        let segment_bytes = config.geometry().segment_bytes() as u64;
        let staging = Staging::new(segment_bytes, scratch);
        let Config { rank, outlives_peers, stages: defers_losses, .. } = *config;
        Self { rank, segment_bytes, staging, outlives_peers, defers_losses, ..Self::default() }
    }

    #[inline]
    pub fn in_flight(&self) -> usize {
        self.sends.len() + self.receives.len()
    }

    #[inline]
    pub fn has_sends(&self) -> bool {
        !self.sends.is_empty()
    }

    /// Whether a poll could find anything to do.
    #[inline]
    pub fn is_active(&self) -> bool {
        !self.peers.active.is_empty() || self.staging.has_stores()
    }

    pub fn post(&mut self, command: &Command, buffers: CallBuffers<4>) {
        let Command { call, tag, receive_id, location, .. } = *command;
        let is_send = call.collective == Collective::Send;
        let data = buffers.only(if is_send { INPUT } else { OUTPUT });
        let (peer, refusals) = (self.peers.id(call.root), self.refusals.begin((call.root, tag)));
        let transfer = Transfer { tag, call, data, moved: 0, refusals, peer, location };
        self.peers.activate(peer);
        let posted = if is_send {
            self.post_send(transfer)
        } else {
            self.post_receive(transfer, receive_id)
        };
        if let Err(fault) = posted {
            self.fault.get_or_insert(fault);
        }
    }

    #[inline(never)]
    pub fn poll(&mut self, transport: &mut impl Transport) -> Result<bool> {
        self.advance(transport).or_else(|fault| self.defer(fault))
    }

    #[cold]
    fn defer(&mut self, fault: Fault) -> Result<bool> {
        match fault {
            Fault::Link { error: LinkError::Closed | LinkError::Lane { .. }, .. }
                if self.defers_losses =>
            {
                Ok(self.fault.replace(fault).is_none())
            }
            _ => Err(fault),
        }
    }

    #[inline(always)]
    fn advance(&mut self, transport: &mut impl Transport) -> Result<bool> {
        if let Some(fault) = self.fault {
            return Err(fault);
        }
        self.moved = false;
        let mut index = 0;
        while let Some(&peer) = self.peers.active.get(index) {
            if let Err(fault) =
                self.send_cts(peer, transport).and_then(|()| self.listen(peer, transport))
            {
                self.outlive(index, fault)?;
                continue;
            }
            if self.peers[peer].has_output() {
                self.send_rts(peer, transport)?;
                self.send_data(peer, transport)?;
                self.send_refusals(peer, transport)?;
            }
            index += usize::from(self.peers.stays_active(index));
        }
        while let Some(receive) = self.staging.retire_store(transport)? {
            self.receives[receive].stores -= 1;
            self.finish_receive_if_over(receive, transport)?;
            self.moved = true;
        }
        Ok(self.moved)
    }

    /// Stops visiting the active peer at `index` if `fault` is only that it has closed.
    #[cold]
    fn outlive(&mut self, index: usize, fault: Fault) -> Result<()> {
        let peer = &self.peers[self.peers.active[index]];
        let has_closed = fault == Fault::Link { peer: peer.rank, error: LinkError::Closed };
        if !has_closed || !self.outlives_peers || peer.has_output() {
            return Err(fault);
        }
        if !self.closed_peers.contains(&peer.rank) {
            self.closed_peers.push(peer.rank);
        }
        self.peers.deactivate(index);
        Ok(())
    }

    pub fn stall(&self) -> Option<Stall> {
        let receive = self.receives.oldest().map(|receive| &receive.transfer);
        let oldest = receive.or(self.sends.oldest().map(|send| &send.transfer))?;
        Some(Stall { call: oldest.call, number: oldest.tag, peer: Some(oldest.call.root) })
    }

    /// Takes frames from `peer` only while it owes any, so that one which has finished may close.
    #[inline]
    fn listen(&mut self, peer: PeerIndex, transport: &mut impl Transport) -> Result<()> {
        let (mut frames, mut bytes) = (0, 0);
        while self.peers[peer].awaited > 0
            && frames < BURST
            && bytes < self.segment_bytes
            && let Some(len) = self.take_frame(peer, transport)?
        {
            (frames, bytes) = (frames + 1, bytes + len);
        }
        Ok(())
    }

    /// Takes the next frame from `peer` if it can, and returns its length.
    #[inline(always)]
    fn take_frame(
        &mut self,
        peer: PeerIndex,
        transport: &mut impl Transport,
    ) -> Result<Option<u64>> {
        let rank = self.peers[peer].rank;
        let mut peeked = link(transport, rank);
        let Some(frame) = peeked.peek()? else { return Ok(None) };
        let (header, len) = (frame.header, frame.len as u64);
        let kind = FrameKind::from_code(header.kind);
        match kind {
            Some(FrameKind::TaggedCts) => self.take_cts(peer, &frame)?,
            Some(FrameKind::Tagged) => {
                let receive = header.sequence.get();
                let is_staged = self.take_data(rank, &frame)?;
                if is_staged && !self.staging.store(receive, &mut self.receives, len, transport)? {
                    return Ok(None);
                }
                self.count_data(receive, len);
            }
            Some(FrameKind::Probe) => self.take_probe(peer)?,
            Some(FrameKind::TaggedRts) => self.take_rts(peer, header.value.get())?,
            Some(FrameKind::Refused) => self.take_refusal(rank, &header)?,
            _ => return Err(Fault::protocol(rank, "a frame that is no part of a transfer")),
        }
        link(transport, rank).release()?;
        if kind == Some(FrameKind::Tagged) {
            self.finish_receive_if_over(header.sequence.get(), transport)?;
        }
        self.moved = true;
        Ok(Some(len))
    }

    #[inline]
    fn finish(&mut self, mut transfer: Transfer) -> Result<()> {
        self.completed.push(transfer.data.finish()?);
        if self.refusals.has_any() {
            self.count_out(&transfer);
        }
        Ok(())
    }
}

#[inline(always)]
fn link<T: Transport>(transport: &mut T, peer: Rank) -> PeerLink<'_, T::Link> {
    PeerLink::new(transport, peer, Channel::Tagged)
}
