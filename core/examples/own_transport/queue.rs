//! The least that a transport must do: carry frames in order, and hold one for each credit.

#![allow(unsafe_code)]

use alloc::rc::Rc;
use alloc::vec;
use alloc::vec::Vec;
use core::cell::RefCell;

use outrigger_core::Rank;
use outrigger_core::engine::{Channel, Transport};
use outrigger_core::link::{Geometry, Incoming, Link, LinkError, Outgoing, Sent, Ticket};
use outrigger_core::memory::Span;
use outrigger_core::wire::Header;

struct Slot {
    header: Header,
    payload: Vec<u8>,
}

/// One direction of a link: a ring with a slot for each credit.
struct Queue {
    slots: Vec<Slot>,
    sent: usize,
    released: usize,
}

impl Queue {
    fn shared(geometry: Geometry) -> Rc<RefCell<Self>> {
        let slot =
            |_| Slot { header: Header::default(), payload: vec![0; geometry.segment_bytes()] };
        let slots = (0..geometry.window()).map(slot).collect();
        Rc::new(RefCell::new(Self { slots, sent: 0, released: 0 }))
    }
}

/// One end of a link that copies every payload through a slot.
pub struct QueueLink {
    outbound: Rc<RefCell<Queue>>,
    inbound: Rc<RefCell<Queue>>,
}

impl QueueLink {
    fn pair(geometry: Geometry) -> [Self; 2] {
        let (there, back) = (Queue::shared(geometry), Queue::shared(geometry));
        [
            Self { outbound: there.clone(), inbound: back.clone() },
            Self { outbound: back, inbound: there },
        ]
    }
}

// SAFETY: `peek` points into a slot, which `send` does not fill again until it has been released.
unsafe impl Link for QueueLink {
    unsafe fn send(&mut self, frame: Outgoing<'_>) -> Result<Sent, LinkError> {
        let Queue { slots, sent, released } = &mut *self.outbound.borrow_mut();
        let depth = slots.len();
        if *sent - *released == depth {
            return Ok(Sent::Refused);
        }
        let slot = &mut slots[*sent % depth];
        slot.header = *frame.header;
        slot.payload.clear();
        // SAFETY: the caller keeps the payload readable during this call.
        let payload =
            unsafe { core::slice::from_raw_parts(frame.payload.address, frame.payload.len()) };
        slot.payload.extend_from_slice(payload);
        *sent += 1;
        Ok(Sent::Copied)
    }

    /// `send` is finished with a payload when it returns, and gives out no tickets.
    fn is_done(&mut self, _: Ticket) -> Result<bool, LinkError> {
        Ok(true)
    }

    fn peek(&mut self) -> Result<Option<Incoming>, LinkError> {
        let Queue { slots, sent, released } = &*self.inbound.borrow();
        let Slot { header, payload } = &slots[released % slots.len()];
        let oldest =
            Incoming { header: *header, len: payload.len(), payload: Some(payload.as_ptr()) };
        Ok((released < sent).then_some(oldest))
    }

    fn release(&mut self) -> Result<(), LinkError> {
        self.inbound.borrow_mut().released += 1;
        Ok(())
    }
}

/// A rank's links to the only other rank.
pub struct QueueTransport {
    collective: QueueLink,
    tagged: QueueLink,
}

impl QueueTransport {
    /// The transports of ranks 0 and 1.
    pub fn pair(geometry: Geometry) -> [Self; 2] {
        let ([a, b], [c, d]) = (QueueLink::pair(geometry), QueueLink::pair(geometry));
        [Self { collective: a, tagged: c }, Self { collective: b, tagged: d }]
    }
}

// SAFETY: it has no regions, so it never returns an address.
unsafe impl Transport for QueueTransport {
    type Link = QueueLink;

    fn link(&mut self, _peer: Rank, channel: Channel) -> Option<&mut QueueLink> {
        Some(match channel {
            Channel::Collective => &mut self.collective,
            Channel::Tagged => &mut self.tagged,
        })
    }

    fn address(&mut self, _: Span) -> Option<*mut u8> {
        None
    }
}
