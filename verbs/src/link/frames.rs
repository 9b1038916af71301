//! The link as the engine sees it.

#![allow(unsafe_code)]

use outrigger_core::lanes::Assignment;
use outrigger_core::link::{
    Access, COPIED_BYTES, Grant, Incoming, Link, LinkError, Outgoing, Route, Sent, Started, Ticket,
};
use outrigger_core::memory::View;
use outrigger_core::wire::Le32;

use super::VerbsLink;
use super::format::{Envelope, Place};
use super::lane::{Purpose, Work};
use crate::limits::ENVELOPE_BYTES;
use crate::objects::Action;

/// Set in the ticket of a one-sided transfer. The rest of a ticket is a frame's or transfer's number.
const TRANSFER: u64 = 1 << 62;

/// Where a frame's payload comes from and goes to.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Parcel {
    len: usize,
    /// A caller's region. Without one the payload follows the envelope in the outbox.
    source: Option<Place>,
    /// A window of the peer's. Without one the payload follows the envelope in the peer's inbox.
    target: Option<Place>,
}

impl VerbsLink {
    /// Queues the requests that carry a frame whose envelope and parcel are ready.
    pub(super) fn dispatch(&mut self, Assignment { number, lane }: Assignment) {
        let (slot, watched) = (self.sender.slot(number), self.has_spare_lanes());
        let (lane, Parcel { len, source, target }) = (&mut self.lanes[lane], &self.parcels[slot]);
        let (rail, staged) = (lane.rail, self.slots.outgoing(slot));
        let payload = source.unwrap_or(staged.at(ENVELOPE_BYTES as u64)).piece(rail, *len);
        let inbox = self.peer_inbox.at(self.slots.offset(slot)).remote(rail);

        let mut work = Work {
            purpose: Purpose::Frame(number),
            // The striper measures lanes by when their large frames complete.
            awaited: source.is_some() || (watched && *len > COPIED_BYTES),
            ..Work::new(
                Action::WriteAndTell(inbox, number as u32),
                staged.piece(rail, ENVELOPE_BYTES),
            )
        };
        match (target, source) {
            (Some(target), _) => lane.push(Work::new(Action::Write(target.remote(rail)), payload)),
            (None, Some(_)) => work.pieces[1] = payload,
            (None, None) => work.pieces[0].len += payload.len,
        }
        lane.push(work);
        lane.counters.sent_bytes += *len as u64;
    }

    /// A frame can be known to have arrived before the NIC knows, which may then send it again. If its
    /// source were revoked by then, that would fail the QP.
    fn may_read_again(&self, number: u64) -> bool {
        self.regions.has_revocable()
            && self.failure.is_none()
            && self.lanes.iter().any(|lane| lane.holds_frame(number))
    }

    /// Fails unless the link works and `view` is at most a segment.
    pub(super) fn admit(&self, view: View) -> Result<(), LinkError> {
        self.check()?;
        match view.len() <= self.geometry.segment_bytes() {
            true => Ok(()),
            false => Err(LinkError::Protocol("a payload is longer than a segment")),
        }
    }
}

// SAFETY: `peek` points into the inbox, which the link holds, and a frame's length was checked
// against its slot on arrival. Requests name only slots and the regions of views that it was given.
unsafe impl Link for VerbsLink {
    unsafe fn send(&mut self, frame: Outgoing<'_>) -> Result<Sent, LinkError> {
        let (payload, len) = (frame.payload, frame.payload.len());
        self.admit(payload)?;
        let target = match frame.route {
            Route::Slot | Route::Lend => None,
            Route::Put { grant, offset } => {
                Some(Place::within(grant, offset, len as u64, Access::Write)?)
            }
            Route::Written => return Err(LinkError::Protocol("this link maps no memory")),
        };
        let Some(assignment) = self.sender.assign(&frame, self.now()) else {
            return Ok(Sent::Refused);
        };

        // A small payload is quickest in the packet of its envelope, wherever it belongs.
        let (source, target) = match len > COPIED_BYTES {
            true => (self.regions.local(payload), target),
            false => (None, None),
        };
        let slot = self.sender.slot(assignment.number);
        if source.is_none() {
            // SAFETY: the caller vouches for the payload, and its length was admitted.
            unsafe { self.slots.set_payload(slot, payload) };
            self.counters.copied_bytes += len as u64;
        }
        let envelope = Envelope {
            header: *frame.header,
            receipt: self.receiver.receipt(),
            len: Le32::new(len as u32),
            placed: Le32::new(target.is_some().into()),
        };
        self.slots.set_envelope(slot, envelope);
        self.parcels[slot] = Parcel { len, source, target };
        self.dispatch(assignment);
        Ok(if source.is_some() { Sent::Reading(Ticket(assignment.number)) } else { Sent::Copied })
    }

    fn is_done(&mut self, Ticket(ticket): Ticket) -> Result<bool, LinkError> {
        let done = match ticket & TRANSFER {
            0 => self.sender.has_arrived(ticket) && !self.may_read_again(ticket),
            _ => self.transfers.is_over(ticket & !TRANSFER),
        };
        if done { Ok(true) } else { self.check().map(|()| false) }
    }

    fn peek(&mut self) -> Result<Option<Incoming>, LinkError> {
        let Some(envelope) = self.receiver.peek() else { return self.check().map(|()| None) };
        let slot = self.receiver.slot(self.receiver.next_number());
        let payload = (envelope.placed.get() == 0).then(|| self.slots.payload(slot));
        Ok(Some(Incoming { header: envelope.header, len: envelope.len.get() as usize, payload }))
    }

    fn release(&mut self) -> Result<(), LinkError> {
        self.receiver.release();
        Ok(())
    }

    unsafe fn expose(&mut self, window: View, access: Access) -> Result<Option<Grant>, LinkError> {
        self.check()?;
        Ok(self.regions.remote(window).map(|place| place.grant(window.span.len, access)))
    }

    fn is_one_sided(&self) -> bool {
        true
    }

    unsafe fn read(&mut self, grant: &Grant, offset: u64, into: View) -> Started {
        Ok(self
            .transfer(Access::Read, grant, offset, into)?
            .map(|number| Ticket(number | TRANSFER)))
    }

    unsafe fn write(&mut self, grant: &Grant, offset: u64, from: View) -> Started {
        Ok(self
            .transfer(Access::Write, grant, offset, from)?
            .map(|number| Ticket(number | TRANSFER)))
    }
}
