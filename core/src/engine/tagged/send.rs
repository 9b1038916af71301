//! The sending side of a transfer, which is where the two sides are matched.

use super::cts::{CtsPayload, Target};
use super::peers::PeerIndex;
use super::{BURST, Tagged, Transfer, link};
use crate::call::Collective;
use crate::engine::agreement::mismatch;
use crate::engine::raw::{Frame, Posting};
use crate::engine::{Fault, Location, MAX_IN_FLIGHT, Result, Transport};
use crate::link::Route;
use crate::queues::Handle;
use crate::wire::{Fingerprint, FrameKind};

/// A peer's receive.
pub struct Cts {
    /// The peer's handle for it.
    receive: Handle,
    refusals: u32,
    fingerprint: Fingerprint,
    target: Target,
}

/// One side of a transfer that waits for the other.
#[derive(Clone, Copy)]
pub enum Waiting {
    Send(Handle),
    Cts(Handle),
}

pub struct Send {
    pub transfer: Transfer,
    /// Its CTS, from the match until its last segment has been sent.
    cts: Option<Handle>,
    /// Its handle in the peer's queue of RTS frames, until that or its first segment has been sent.
    pub rts_due: Option<Handle>,
    /// How many of its segments the link is still reading.
    pending: u8,
}

#[derive(Clone, Copy, Default)]
pub struct Segment {
    send: Handle,
    offset: u64,
}

impl Tagged {
    #[inline]
    pub(super) fn post_send(&mut self, transfer: Transfer) -> Result<()> {
        let (key, peer) = (transfer.key(), &mut self.peers[transfer.peer]);
        let handle = self.sends.insert(Send { transfer, cts: None, rts_due: None, pending: 0 });

        self.sends[handle].rts_due = Some(self.queued.push(&mut peer.rts_due, handle));
        let is_cts = |it: &Waiting| matches!(it, Waiting::Cts(_));
        if let Some(Waiting::Cts(cts)) = self.waiting.pop_if(key, is_cts) {
            peer.unexpected_cts -= 1;
            return self.clear(handle, cts);
        }
        peer.awaited += 1;
        self.waiting.push(key, Waiting::Send(handle));
        self.check_not_refused(&self.sends[handle].transfer)
    }

    pub(super) fn take_cts(&mut self, peer: PeerIndex, frame: &Frame) -> Result<()> {
        let (header, peer) = (&frame.header, &mut self.peers[peer]);
        let Some((refusals, target)) = CtsPayload::parse(frame) else {
            return Err(Fault::protocol(peer.rank, "a malformed clear-to-send"));
        };
        let (receive, fingerprint) = (header.sequence.get(), header.fingerprint);
        let cts = self.cts.insert(Cts { receive, refusals, fingerprint, target });
        let key = (peer.rank, header.value.get());
        let is_send = |it: &Waiting| matches!(it, Waiting::Send(_));
        if let Some(Waiting::Send(send)) = self.waiting.pop_if(key, is_send) {
            peer.awaited -= 1;
            return self.clear(send, cts);
        }
        if peer.unexpected_cts == MAX_IN_FLIGHT {
            return Err(Fault::protocol(peer.rank, "more receives than can be in flight"));
        }
        peer.unexpected_cts += 1;
        self.waiting.push(key, Waiting::Cts(cts));
        Ok(())
    }

    /// Checks that a send and its CTS agree, and queues the data.
    #[inline]
    fn clear(&mut self, handle: Handle, cts: Handle) -> Result<()> {
        self.sends[handle].cts = Some(cts);
        let (send, Cts { refusals, fingerprint, target, .. }) =
            (&self.sends[handle].transfer, &self.cts[cts]);
        if *refusals != send.refusals {
            return Err(self.unequal_refusals(send, *refusals));
        }
        if *fingerprint != send.counterpart(Collective::Receive, self.rank) {
            let ours = (self.rank, Fingerprint::of(&send.call));
            return Err(mismatch(send.tag, ours, (send.call.root, *fingerprint)));
        }
        if let (&Target::Offloaded(receive_id), Location::Offloaded) = (target, send.location) {
            self.receive_ids.push_back((send.data.token(), receive_id));
        }
        if send.location != Location::Staged || self.staging.join_sends(handle) {
            self.queued.push(&mut self.peers[send.peer].cleared, handle);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn send_data(
        &mut self,
        peer: PeerIndex,
        transport: &mut impl Transport,
    ) -> Result<()> {
        while let Some((pin, segment)) = self.peers[peer].pending.retire(transport)? {
            let send = &mut self.sends[segment.send];
            pin.remove([send.transfer.data.pins(), self.staging.for_sends.pins()]);
            send.pending -= 1;
            self.end_segment(segment, transport)?;
        }
        for _ in 0..BURST {
            let Some(&handle) = self.queued.front(&self.peers[peer].cleared) else { break };
            if !self.send_segment(handle, transport)? {
                break;
            }
        }
        Ok(())
    }

    /// Sends the next segment if it can. Even an empty transfer has one.
    #[inline]
    fn send_segment(&mut self, handle: Handle, transport: &mut impl Transport) -> Result<bool> {
        let Send { transfer, cts, rts_due, pending } = &mut self.sends[handle];
        let (peer, cts_handle) = (&mut self.peers[transfer.peer], cts.ok_or(Fault::OutOfBounds)?);
        if !peer.pending.has_room() {
            return Ok(false);
        }
        let (offset, total) = (transfer.moved, transfer.len());
        let len = (total - offset).min(self.segment_bytes);
        let (payload, route) = match transfer.location {
            _ if len == 0 => (transfer.data.slice(0, 0, 0)?, Route::Slot),
            Location::Staged => {
                self.moved |= self.staging.fetch(transfer, transport)?;
                let Some(scratch) = self.staging.fetched(offset, len, transport)? else {
                    return Ok(false);
                };
                (scratch, Route::Slot)
            }
            _ => (transfer.data.slice(0, offset, len)?, Route::ZeroCopy),
        };
        let Cts { receive, target, .. } = &self.cts[cts_handle];
        let route = match target {
            Target::Window(remote_key) if len > 0 => Route::Put { remote_key, offset },
            _ => route,
        };
        let header = transfer.header(FrameKind::Tagged, *receive);
        let segment = Segment { send: handle, offset };
        let mut link = link(transport, peer.rank);
        let is_copied = match link.send_segment(&header, payload, route, total, offset > 0)? {
            Posting::Refused => return Ok(false),
            Posting::Copied => true,
            Posting::Started(operation) => {
                peer.pending.push(operation, segment);
                (*pending, self.moved) = (*pending + 1, true);
                false
            }
        };
        if let Some(node) = rts_due.take() {
            self.queued.remove(&mut peer.rts_due, node);
        }
        transfer.moved += len;
        if transfer.moved == total {
            self.queued.pop(&mut peer.cleared);
            self.cts.remove(cts_handle);
            *cts = None;
        }
        if is_copied {
            self.end_segment(segment, transport)?;
        }
        Ok(true)
    }

    /// Notes that the link has finished with a segment, and finishes its send if that was the last.
    #[inline]
    fn end_segment(
        &mut self,
        Segment { send: handle, offset }: Segment,
        transport: &mut impl Transport,
    ) -> Result<()> {
        self.moved = true;
        let send = &self.sends[handle];
        let is_staged = send.transfer.location == Location::Staged;
        if is_staged {
            self.staging.free_fetched(offset);
        }
        if send.cts.is_some() || send.pending > 0 {
            return Ok(());
        }
        let transfer = self.sends.remove(handle).transfer;
        self.finish(transfer)?;
        if is_staged && let Some(next) = self.staging.next_send(transport) {
            let peer = self.sends[next].transfer.peer;
            self.queued.push(&mut self.peers[peer].cleared, next);
            self.peers.activate(peer);
        }
        Ok(())
    }
}
