//! The receiving side of a transfer.

use super::cts::{CtsPayload, Target};
use super::peers::PeerIndex;
use super::{BURST, Tagged, Transfer, link};
use crate::Rank;
use crate::call::Collective;
use crate::engine::raw::Frame;
use crate::engine::{Fault, Location, Result, Transport};
use crate::link::Access;
use crate::queues::Handle;
use crate::wire::FrameKind;

/// Below this a copy out of the slot costs less than a window.
const PUT_FROM_BYTES: u64 = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Posted,
    /// Its CTS has been sent.
    Cleared,
    Arrived,
}

pub struct Receive {
    pub transfer: Transfer,
    /// Its handle among the unmatched receives, until its send has been heard of.
    pub unmatched: Option<Handle>,
    window: Option<Handle>,
    receive_id: u64,
    /// How many of its segments are on their way to the host.
    pub stores: u8,
    phase: Phase,
}

impl Tagged {
    #[inline]
    pub(super) fn post_receive(&mut self, transfer: Transfer, receive_id: u64) -> Result<()> {
        let (key, peer) = (transfer.key(), &mut self.peers[transfer.peer]);
        let phase = Phase::Posted;
        let receive =
            Receive { transfer, unmatched: None, window: None, receive_id, stores: 0, phase };
        let handle = self.receives.insert(receive);
        let unmatched = self.unmatched.add_receive(key, handle);
        self.receives[handle].unmatched = unmatched;

        peer.awaited += 1;
        peer.unexpected_rts -= usize::from(unmatched.is_none());
        self.queued.push(&mut peer.cts_due, handle);
        self.check_not_refused(&self.receives[handle].transfer)
    }

    #[inline]
    pub(super) fn send_cts(
        &mut self,
        peer: PeerIndex,
        transport: &mut impl Transport,
    ) -> Result<()> {
        let peer = &mut self.peers[peer];
        for _ in 0..BURST {
            let Some(&handle) = self.queued.front(&peer.cts_due) else { break };
            let Receive { transfer, window, receive_id, phase, .. } = &mut self.receives[handle];
            let mut link = link(transport, peer.rank);
            if transfer.len() >= PUT_FROM_BYTES
                && transfer.location == Location::Local
                && window.is_none()
            {
                let exposed = link.expose(transfer.data.whole(0)?, Access::Write)?;
                *window = exposed.map(|window| self.windows.insert(window));
            }
            let target = match *window {
                Some(window) => Target::Window(*self.windows[window].remote_key()),
                None if *receive_id != 0 => Target::Offloaded(*receive_id),
                None => Target::Slots,
            };
            let payload = CtsPayload::new(transfer.refusals, target);
            if !link.send_small(&transfer.header(FrameKind::TaggedCts, handle), payload.bytes())? {
                break;
            }
            self.queued.pop(&mut peer.cts_due);
            (*phase, self.moved) = (Phase::Cleared, true);
        }
        Ok(())
    }

    /// Checks a data frame from `rank`, and copies its payload to a local receive. Returns true if
    /// the receive is staged, so that the payload has yet to be stored.
    #[inline]
    pub(super) fn take_data(&self, rank: Rank, frame: &Frame) -> Result<bool> {
        let header = &frame.header;
        let is_awaited = |Receive { transfer, phase, .. }: &&Receive| {
            *phase == Phase::Cleared
                && transfer.key() == (rank, header.value.get())
                && transfer.counterpart(Collective::Send, self.rank) == header.fingerprint
        };
        let receive = self.receives.get(header.sequence.get()).filter(is_awaited);
        let Some(Receive { transfer, window, .. }) = receive else {
            return Err(Fault::protocol(rank, "data that no receive asked for"));
        };
        let len = (transfer.len() - transfer.moved).min(self.segment_bytes);
        if frame.len as u64 != len {
            return Err(Fault::protocol(rank, "a segment of the wrong length"));
        }
        match frame.payload {
            _ if len == 0 => {}
            None if window.is_some() => {}
            None => return Err(Fault::protocol(rank, "data that was put nowhere")),
            Some(_) if transfer.location == Location::Staged => return Ok(true),
            Some(payload) => {
                transfer.data.slice(0, transfer.moved, len)?.bytes_mut()?.copy_from(payload)?;
            }
        }
        Ok(false)
    }

    /// Notes that `len` more bytes of a receive have been taken from the link.
    #[inline]
    pub(super) fn count_data(&mut self, handle: Handle, len: u64) {
        let Receive { transfer, unmatched, phase, .. } = &mut self.receives[handle];
        if let Some(node) = unmatched.take() {
            self.unmatched.by_key.remove(transfer.key(), node);
        }
        transfer.moved += len;
        if transfer.moved == transfer.len() {
            *phase = Phase::Arrived;
            self.peers[transfer.peer].awaited -= 1;
        }
    }

    #[inline]
    pub(super) fn finish_receive_if_over(
        &mut self,
        handle: Handle,
        transport: &mut impl Transport,
    ) -> Result<()> {
        let Receive { phase: Phase::Arrived, stores: 0, .. } = self.receives[handle] else {
            return Ok(());
        };
        let Receive { transfer, window, .. } = self.receives.remove(handle);
        if let Some(window) = window {
            self.windows.remove(window).revoke(transport)?.remove([transfer.data.pins()]);
        }
        self.finish(transfer)
    }
}
