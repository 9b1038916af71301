//! A link's own registered memory, which no peer can reach.
//!
//! It has a slot for each credit, with room for an envelope and a small payload, and then a buffer
//! for each control message that a lane can have posted.

#![allow(unsafe_code)]

use std::sync::Arc;

use bytemuck::Pod;
use outrigger_core::link::{COPIED_BYTES, Geometry};

use super::domain::Domain;
use super::format::{ControlMessage, Envelope, Location};
use super::lane::{Lane, Purpose, Work};
use super::regions::Registered;
use crate::Result;
use crate::limits::ENVELOPE_BYTES;
use crate::objects::{Opcode, Piece, Rights};

const SLOT_BYTES: usize = ENVELOPE_BYTES + COPIED_BYTES;

/// Where a frame's payload comes from and goes to.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct SentFrame {
    pub(super) len: usize,
    /// A caller's region, or staging. Without one the payload follows the envelope in the outbox.
    pub(super) source: Option<Location>,
    /// A window of the peer's. Without one the payload follows the envelope into a receive buffer.
    pub(super) target: Option<Location>,
    /// Whether it ends a channel. The peer may leave once it has that, and then answers no ping.
    pub(super) is_close: bool,
}

#[derive(Debug)]
pub(super) struct Outbox {
    memory: Registered,
    /// By slot, what it takes to send each frame again.
    frames: Box<[SentFrame]>,
}

impl Outbox {
    pub(super) fn new(
        domains: &[Arc<Domain>],
        geometry: Geometry,
        messages: usize,
    ) -> Result<Self> {
        let credits = geometry.window();
        let len = credits * SLOT_BYTES + messages * size_of::<ControlMessage>();
        let frames = vec![SentFrame::default(); credits].into();
        Ok(Self { memory: Registered::allocate(len, domains, Rights::None)?, frames })
    }

    /// Queues the requests that carry a frame that is ready in its slot.
    pub(super) fn dispatch(&self, slot: usize, number: u64, lane: &mut Lane) {
        let SentFrame { len, source, target, is_close } = &self.frames[slot];
        let (rail, envelope) = (lane.rail, self.memory.local.at((slot * SLOT_BYTES) as u64));
        let payload = source.unwrap_or(envelope.at(ENVELOPE_BYTES as u64)).piece(rail, *len);

        let send = Opcode::SendWithImmediate(number as u32);
        let mut work = Work {
            purpose: Purpose::Frame(number),
            // Its completion frees the source, and is what the striper measures lanes by.
            awaited: source.is_some() || *is_close,
            ..Work::new(send, envelope.piece(rail, ENVELOPE_BYTES))
        };
        match (target, source) {
            (Some(target), _) => lane.push(Work::new(Opcode::Write(target.remote(rail)), payload)),
            (None, Some(_)) => work.pieces[1] = payload,
            (None, None) => work.pieces[0].len += payload.len,
        }
        lane.push(work);
        lane.counters.sent_bytes += *len as u64;
    }

    #[inline]
    pub(super) fn set_frame(&mut self, slot: usize, envelope: Envelope, frame: SentFrame) {
        self.frames[slot] = frame;
        self.store(slot * SLOT_BYTES, envelope);
    }

    /// Room for [`COPIED_BYTES`] after the envelope of a slot.
    #[inline]
    pub(super) fn payload(&self, slot: usize) -> *mut u8 {
        self.locate(slot * SLOT_BYTES + ENVELOPE_BYTES, COPIED_BYTES)
    }

    /// Fills the buffer of a control message, and returns it for a request on `rail`.
    pub(super) fn set_control(
        &mut self,
        index: usize,
        message: ControlMessage,
        rail: usize,
    ) -> Piece {
        let offset = self.frames.len() * SLOT_BYTES + index * size_of::<ControlMessage>();
        self.store(offset, message);
        self.memory.local.at(offset as u64).piece(rail, size_of::<ControlMessage>())
    }

    #[inline]
    fn locate(&self, offset: usize, len: usize) -> *mut u8 {
        let part = self.memory.view.part(offset as u64, len as u64);
        part.expect("the link computes its own offsets").address
    }

    #[inline]
    fn store<T: Pod>(&mut self, offset: usize, value: T) {
        // SAFETY: the bytes are in a region that the outbox holds, and nothing refers to them.
        unsafe { self.locate(offset, size_of::<T>()).cast::<T>().write_unaligned(value) };
    }
}
