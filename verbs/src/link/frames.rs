//! Serves the calls of [`Link`].

use std::ptr;

use outrigger_core::lanes::Assignment;
use outrigger_core::link::{
    Access, COPIED_BYTES, Incoming, Link, LinkError, Outgoing, RemoteKey, Route, Sent, Started,
    Ticket,
};
use outrigger_core::memory::{RegionId, View};
use outrigger_core::wire::{FrameKind, Le32};

use super::VerbsLink;
use super::format::{Envelope, Location};
use super::outbox::SentFrame;
use super::transfers::Transfer;
use crate::objects::MemoryRegion;

/// Set in the ticket of a one-sided transfer. The rest of a ticket is a frame's or transfer's number.
const TRANSFER: u64 = 1 << 62;

const UNREGISTERED: LinkError = LinkError::System {
    action: "cannot register a staging buffer with the RDMA device; raise `ulimit -l`",
    errno: libc::ENOMEM,
};

impl VerbsLink {
    pub(super) fn dispatch(&mut self, Assignment { number, lane }: Assignment) {
        self.outbox.dispatch(self.sender.slot(number), number, &mut self.lanes[lane]);
    }

    /// Starts a one-sided transfer, unless too many are in flight.
    fn transfer(&mut self, access: Access, key: &RemoteKey, offset: u64, view: View) -> Started {
        self.check_payload(view)?;
        let remote = Location::within(key, offset, view.span.len, access)?
            .ok_or(LinkError::Protocol("a window is partly out of the NIC's reach"))?;
        if self.transfers.is_full() {
            return Ok(None);
        }
        let local =
            if view.is_empty() { Some(Location::default()) } else { self.regions.local(view) };
        let transfer =
            Transfer { access, local: local.ok_or(UNREGISTERED)?, remote, len: view.len() };
        Ok(Some(Ticket(self.transfers.start(transfer, &mut self.lanes, &self.failover) | TRANSFER)))
    }

    /// A frame can be known to have arrived before the NIC knows, which may then send it again. If its
    /// source were revoked by then, that would fail the QP.
    fn may_read_again(&self, number: u64) -> bool {
        self.regions.has_revocable
            && self.failure.is_none()
            && self.lanes.iter().any(|lane| lane.holds_frame(number))
    }

    /// Fails unless the link works and `view` is at most a segment.
    fn check_payload(&self, view: View) -> Result<(), LinkError> {
        self.check()?;
        match view.len() <= self.geometry.segment_bytes() {
            true => Ok(()),
            false => Err(LinkError::Protocol("a payload is longer than a segment")),
        }
    }
}

// SAFETY: `peek` points to a payload that the link holds until it is released, and whose length was
// checked on arrival. Requests name only the link's and its context's memory, and the regions of
// views that it was given.
#[allow(unsafe_code)]
unsafe impl Link for VerbsLink {
    unsafe fn send(&mut self, frame: Outgoing<'_>) -> Result<Sent, LinkError> {
        let (payload, len) = (frame.payload, frame.payload.len());
        self.check_payload(payload)?;
        let target = match frame.route {
            Route::Slot | Route::ZeroCopy | Route::Reply => None,
            Route::Put { remote_key, offset } => {
                Location::within(remote_key, offset, len as u64, Access::Write)?
            }
            Route::Written => return Err(LinkError::Protocol("this link maps no memory")),
        };
        let Some(number) = self.sender.next_number() else { return Ok(Sent::Refused) };
        let slot = self.sender.slot(number);
        // A small payload is quickest in the packet of its envelope, wherever it belongs.
        let is_small = len <= COPIED_BYTES;
        let (region, target) =
            if is_small { (None, None) } else { (self.regions.local(payload), target) };
        let mut source = region;
        if region.is_none() {
            let to = if is_small {
                self.outbox.payload(slot)
            } else {
                let Some(staged) = self.member.stage(number, len) else { return Ok(Sent::Refused) };
                ptr::with_exposed_provenance_mut(source.insert(staged).address as usize)
            };
            // SAFETY: the caller vouches for the payload, and the room is this frame's alone.
            unsafe { ptr::copy_nonoverlapping(payload.address, to, len) };
            self.counters.copied_bytes += len as u64;
        }
        // A link that has not failed has a lane in use.
        let assignment = self.sender.assign(&frame, self.now()).ok_or(LinkError::Closed)?;
        let envelope = Envelope {
            header: *frame.header,
            ack: self.receiver.ack(),
            len: Le32::new(len as u32),
            is_put: Le32::new(target.is_some().into()),
        };
        let is_close = frame.header.kind == FrameKind::Close as u8;
        self.outbox.set_frame(slot, envelope, SentFrame { len, source, target, is_close });
        self.dispatch(assignment);
        Ok(if region.is_some() { Sent::Reading(Ticket(number)) } else { Sent::Copied })
    }

    fn is_done(&mut self, Ticket(ticket): Ticket) -> Result<bool, LinkError> {
        let done = match ticket & TRANSFER {
            0 => self.sender.has_arrived(ticket) && !self.may_read_again(ticket),
            _ => self.transfers.is_over(ticket & !TRANSFER),
        };
        if done { Ok(true) } else { self.check().map(|()| false) }
    }

    fn peek(&mut self) -> Result<Option<Incoming>, LinkError> {
        let Some((envelope, payload)) = self.receiver.peek() else {
            return self.check().map(|()| None);
        };
        let payload = (envelope.is_put.get() == 0).then(|| payload.address());
        Ok(Some(Incoming { header: envelope.header, len: envelope.len.get() as usize, payload }))
    }

    fn release(&mut self) -> Result<(), LinkError> {
        if let Some((_, payload)) = self.receiver.release() {
            self.member.release(payload);
        }
        Ok(())
    }

    unsafe fn expose(
        &mut self,
        window: View,
        access: Access,
    ) -> Result<Option<RemoteKey>, LinkError> {
        self.check()?;
        if self.windows.room.is_none() {
            return Ok(self.regions.remote_key(window, access));
        }
        // On an old kernel, libibverbs lets children have pages when their last registration ends. A
        // region must be kept from them for longer than its window, so it is registered whole too.
        let is_in_region = window.span.region != RegionId::PRIVATE;
        if is_in_region && !crate::keeps_pinned_pages() && self.regions.holding(window).is_none() {
            return Ok(None);
        }
        Ok(self.windows.open(window, access, &self.regions.domains, |domain, rights| {
            // SAFETY: the caller keeps the window until its key is revoked or the link quiesced, and
            // either drops this. Only the daemon uses an offloaded call's output.
            unsafe { MemoryRegion::of_buffer(&domain.handle, window, rights) }
        }))
    }

    fn revoke(&mut self, remote_key: &RemoteKey) {
        self.windows.close(remote_key);
    }

    fn is_one_sided(&self) -> bool {
        true
    }

    unsafe fn read(&mut self, remote_key: &RemoteKey, offset: u64, into: View) -> Started {
        self.transfer(Access::Read, remote_key, offset, into)
    }

    unsafe fn write(&mut self, remote_key: &RemoteKey, offset: u64, from: View) -> Started {
        self.transfer(Access::Write, remote_key, offset, from)
    }
}
