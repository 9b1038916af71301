//! The frames that open a collective, and the windows that let a sender put data into the output.
//!
//! As a large call begins, a rank exposes its output to each peer that the schedule lets write it,
//! and sends that peer the remote key in a clear-to-send (CTS). The peer holds those sends back
//! until the CTS is there. It carries the call's fingerprint, so no memory is written unless both
//! ranks made the same call.
//!
//! ```text
//! receiver                                    sender
//!    | expose the output                        |
//!    |-- PutCts: length, remote key or none --->| map the window, if the link shares memory
//!    |<========== the payload, put =============|
//!    |<--------- Data: only the header ---------| one for each segment
//!    | revoke the key when the call ends        |
//! ```
//!
//! A CTS without a key asks for the data through slots, like that of a small call.
//!
//! Segments are short so that slots stay in the cache. A rank whose buffers peers can map needs no slots,
//! and offers longer segments in its CTS, which spares it most frames. It does so only if every rank
//! gets a CTS from every other, and then all know whether all have offered. Two ranks swap CTSs for
//! that alone, whatever they put.

use core::cell::Cell;

use super::cursor::Piece;
use super::{Executor, Run};
use crate::Rank;
use crate::engine::agreement::Agreement;
use crate::engine::frames::{take_control, unexpected};
use crate::engine::plan::{Outbound, Peer, Plan};
use crate::engine::raw::{
    Frame, INPUT, OUTPUT, Operation, Peeks, PeerLink, Window, receive_short, send_control,
};
use crate::engine::{Channel, Config, Fault, Location, Result, Share, Short, Transport};
use crate::link::{Access, RemoteKey};
use crate::schedule::Chunk;
use crate::wire::{FrameKind, Header};

pub struct Cts {
    /// The length of the peer's output, or of this rank's block of it in an uneven collective.
    bytes: u64,
    remote_key: Option<RemoteKey>,
    is_mapped: bool,
    offers_long_segments: bool,
}

impl Cts {
    #[inline(always)]
    fn new(header: &Header, remote_key: Option<RemoteKey>) -> Self {
        let offers_long_segments = header.kind == FrameKind::ZeroCopyCts as u8;
        Self { bytes: header.value.get(), remote_key, is_mapped: false, offers_long_segments }
    }
}

/// What this rank and one peer hold of each other during a call.
#[derive(Default)]
pub struct PeerState {
    cts: Option<Cts>,
    exposed: Option<Window>,
    last_zero_copy: Option<Operation>,
    /// Whether a result has been left in a slot that the peer sent.
    pub(super) has_replied: Cell<bool>,
}

impl<T: Transport> Executor<'_, T> {
    /// Whether the frames that come before any data have all been sent.
    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.run.announces_to.is_none() && self.run.cts_sent == self.plan.peers.len()
    }

    /// Sends what it can of those frames, and returns whether that was all.
    pub(super) fn open(&mut self) -> Result<bool> {
        if let Some(right) = self.run.announces_to {
            // A CTS would tell it as much, but may have to wait behind those to other peers.
            let first_writer = self.plan.peers.iter().find(|peer| peer.writes.is_some());
            let gets_first_cts =
                self.run.uses_puts && first_writer.is_some_and(|peer| peer.rank == right);
            self.run.awaited = Some(right);
            if !gets_first_cts && !self.shared.agreement.announce(right, self.transport)? {
                return Ok(false);
            }
            (self.run.announces_to, self.moved) = (None, true);
        }
        while let Some(peer) = self.plan.peers.get(self.run.cts_sent) {
            let written = peer.writes.filter(|_| self.run.uses_puts);
            let is_due = written.is_some() || self.run.negotiates;
            if is_due && !self.send_cts(self.run.cts_sent, written)? {
                return Ok(false);
            }
            self.run.cts_sent += 1;
        }
        Ok(true)
    }

    /// Takes the segment that this rank has offered if all have. Returns false until that is known.
    #[inline(never)]
    pub(super) fn agree_on_segment(&mut self) -> Result<bool> {
        if !self.open()? {
            return Ok(false);
        }
        let mut have_all_offered = true;
        for index in 0..self.plan.peers.len() {
            let Some(cts) = self.cts(index)? else { return Ok(false) };
            have_all_offered &= cts.offers_long_segments;
        }
        if let Some(bytes) = self.run.offered_segment_bytes.take().filter(|_| have_all_offered) {
            self.run.slicing.set_segment(bytes, self.plan);
        }
        Ok(true)
    }

    /// To the peer at `index`, which has a chunk of the output to write or else gets no key.
    fn send_cts(&mut self, index: usize, written: Option<u32>) -> Result<bool> {
        let (peer, run) = (self.plan.peers[index].rank, &mut *self.run);
        let (offset, bytes) = match written {
            None => (0, 0),
            Some(chunk) if run.checked.call.collective.is_uneven() => {
                run.extent(Chunk::Output(chunk))
            }
            Some(_) => (0, run.buffers.len(OUTPUT)),
        };
        run.awaited = Some(peer);
        let exposed = &mut run.peers[index].exposed;
        if exposed.is_none() && bytes > 0 && !self.plan.refuses_puts && !run.prefers_slots {
            let output = run.buffers.slice(OUTPUT, offset, bytes)?;
            let mut link = PeerLink::new(self.transport, peer, Channel::Collective);
            *exposed = link.expose(output, Access::Write)?;
        }
        let is_longer = run.offered_segment_bytes > Some(self.plan.segment_bytes);
        let kind = if is_longer { FrameKind::ZeroCopyCts } else { FrameKind::PutCts };
        let header = self.shared.agreement.header(kind, bytes);
        let payload = exposed.as_ref().map_or(&[][..], |it| bytemuck::bytes_of(it.remote_key()));
        let is_sent = send_control(self.transport, peer, header, payload)?;
        self.moved |= is_sent;
        Ok(is_sent)
    }

    /// Takes an announcement or a CTS from `peer`, if one is next.
    pub(super) fn take_control(&mut self, peer: Rank) -> Result<()> {
        let (run, plan) = (&mut *self.run, self.plan);
        run.awaited = Some(peer);
        let is_due = |&index: &usize| {
            let is_written = run.uses_puts && plan.peers[index].is_written;
            (is_written || run.negotiates) && run.peers[index].cts.is_none()
        };
        let (index, mut cts) = (plan.peer_index(peer).filter(is_due), None);
        let parse = |frame: Frame| {
            let kind = index.and(FrameKind::from_code(frame.header.kind));
            if !matches!(kind, Some(FrameKind::PutCts | FrameKind::ZeroCopyCts)) {
                return Err(unexpected(peer));
            }
            let remote_key = frame.read();
            if remote_key.is_none() && frame.len > 0 {
                return Err(Fault::protocol(peer, "a remote key of the wrong length"));
            }
            cts = Some(Cts::new(&frame.header, remote_key));
            Ok(())
        };
        self.moved |= take_control(peer, &mut self.shared.agreement, self.transport, parse)?;
        index.zip(cts).map_or(Ok(()), |(index, cts)| self.keep_cts(index, cts))
    }

    /// The CTS of the peer at `index`, if it has come.
    #[inline(always)]
    pub(super) fn cts(&mut self, index: usize) -> Result<Option<&Cts>> {
        if self.run.peers[index].cts.is_none() {
            self.take_cts(index)?;
        }
        Ok(self.run.peers[index].cts.as_ref())
    }

    #[inline(never)]
    fn take_cts(&mut self, index: usize) -> Result<()> {
        let (peer, agreement) = (self.plan.peers[index].rank, &mut self.shared.agreement);
        // The peer's memory is most likely of the same kind as this rank's.
        let len = if self.run.peers[index].exposed.is_some() { size_of::<RemoteKey>() } else { 0 };
        let mut cts = None;
        let outcome = receive_short(self.transport, peer, len, |header, payload| {
            cts = agreement
                .accept(FrameKind::PutCts, peer, header)
                .then(|| Cts::new(header, payload.read()));
            cts.is_some()
        });
        self.run.awaited = Some(peer);
        match (outcome, cts) {
            (Short::NotYet, _) => Ok(()),
            (Short::Done, Some(cts)) => self.keep_cts(index, cts),
            _ => self.take_control(peer),
        }
    }

    #[inline(always)]
    fn keep_cts(&mut self, index: usize, cts: Cts) -> Result<()> {
        let remote_key = cts.remote_key.filter(|_| !self.run.prefers_slots);
        let cts = self.run.peers[index].cts.insert(Cts { remote_key, ..cts });
        if let Some(remote_key) = &cts.remote_key {
            let peer = self.plan.peers[index].rank;
            cts.is_mapped = Peeks::new(self.transport).window(peer, remote_key, 0, 0)?.is_some();
        }
        self.moved = true;
        Ok(())
    }

    /// Whether `send` has its CTS, or does without.
    #[inline(always)]
    pub(super) fn await_cts(&mut self, send: &Outbound, piece: &Piece) -> Result<bool> {
        if self.run.prefers_slots {
            return Ok(true);
        }
        let Some(&Cts { bytes, .. }) = self.cts(send.peer)? else { return Ok(false) };
        if self.run.checked.call.collective.is_uneven() && bytes != piece.total {
            let agreement = &self.shared.agreement;
            let sender = (agreement.rank, piece.total);
            return Err(self.run.length_fault(agreement, sender, (send.to, bytes)));
        }
        Ok(true)
    }

    /// Keeps the latest zero-copy send to the peer at `index`, which the call's end waits for.
    pub(super) fn note_zero_copy(&mut self, index: usize, send: Operation) -> Result<()> {
        self.run.has_peer_state = true;
        match &mut self.run.peers[index].last_zero_copy {
            Some(earlier) => earlier.merge(send)?.remove([self.run.buffers.pins()]),
            none => *none = Some(send),
        }
        Ok(())
    }

    /// Waits for the zero-copy sends, then closes the windows. Returns whether that is done.
    pub(super) fn close(&mut self) -> Result<bool> {
        let Run { peers, buffers, awaited, .. } = &mut *self.run;
        let peers = &mut peers[..self.plan.peers.len()];
        for PeerState { last_zero_copy, .. } in &mut *peers {
            let Some(send) = last_zero_copy else { continue };
            *awaited = send.peer();
            let Some(pin) = send.poll(self.transport)? else { return Ok(false) };
            pin.remove([buffers.pins()]);
            *last_zero_copy = None;
        }
        for peer in peers {
            (peer.cts, peer.has_replied) = (None, Cell::new(false));
            if let Some(window) = peer.exposed.take() {
                window.revoke(self.transport)?.remove([buffers.pins()]);
            }
        }
        Ok(true)
    }
}

impl Run {
    /// The longest segment that this rank can offer for the call, if it is to offer one.
    #[inline]
    pub(super) fn segment_to_offer(&self, plan: &Plan, config: &Config) -> Option<u64> {
        let (bytes, checked, end) =
            (config.zero_copy_segment_bytes, &self.checked, self.slicing.end);
        let could_be_longer = plan.segment_bytes < bytes.min(end)
            && !checked.call.collective.is_uneven()
            && checked.location != Location::Offloaded
            && (checked.share, checked.geometry) == (Share::ALL, None);
        if !could_be_longer {
            return None;
        }
        let is_mappable = |side| self.buffers.whole(side).is_ok_and(|it| it.is_mappable());
        let needs_no_slot =
            |send: &Outbound| send.allows_zero_copy || (self.uses_puts && send.put_into.is_some());
        let can_do_longer = checked.location == Location::Local
            && (plan.bank_chunks, plan.partial_width, plan.is_packed) == (0, 1, false)
            && [INPUT, OUTPUT].into_iter().all(is_mappable)
            && plan.sends.iter().all(|send| needs_no_slot(&send.action));
        // Neither knows the other's memory, so both send a CTS even if it offers nothing longer.
        if self.ranks == 2 {
            return Some(if can_do_longer { bytes } else { plan.segment_bytes });
        }
        let swaps_cts = |peer: &&Peer| self.uses_puts && peer.writes.is_some() && peer.is_written;
        let hears_all = plan.peers.iter().filter(swaps_cts).count() + 1 == self.ranks as usize;
        (can_do_longer && hears_all).then_some(bytes)
    }

    /// The peer's window and the offset in it where `send` puts `piece`, if it does.
    #[inline]
    pub(super) fn put_target(&self, send: &Outbound, piece: &Piece) -> Option<(&RemoteKey, u64)> {
        let remote_key = self.peers[send.peer].cts.as_ref()?.remote_key.as_ref()?;
        let start = match self.checked.call.collective.is_uneven() {
            true => 0,
            false => self.extent(Chunk::Output(send.put_into?)).0,
        };
        (piece.len > 0).then_some((remote_key, start + piece.offset))
    }

    /// Whether this process can map that window.
    #[inline]
    pub(super) fn is_mapped(&self, send: &Outbound) -> bool {
        self.peers[send.peer].cts.as_ref().is_some_and(|cts| cts.is_mapped)
    }

    pub(super) fn has_exposed(&self, peer: Rank, plan: &Plan) -> bool {
        plan.peer_index(peer).is_some_and(|index| self.peers[index].exposed.is_some())
    }

    /// Each side is a rank and its length in bytes.
    #[cold]
    pub(super) fn length_fault(
        &self,
        agreement: &Agreement,
        (sender, sent): (Rank, u64),
        (receiver, expected): (Rank, u64),
    ) -> Fault {
        let (call, number) = (self.checked.call, agreement.sequence);
        let [sent, expected] = [sent, expected].map(|bytes| bytes / call.dtype.size() as u64);
        Fault::Length { number, call, sender, sent, receiver, expected }
    }
}
