//! Where a payload that is copied lies: in its cell, or in a slot of either end's pool.

#![allow(unsafe_code)]

use outrigger_core::link::LinkError;
use outrigger_core::memory::{Span, View};

use super::{Front, Result, ShmLink};
use crate::link::shm::arena::CELL_PAYLOAD_BYTES;
use crate::link::shm::exchange::{self, Exchanged};
use crate::link::shm::frame::{Body, Frame};

/// A slot that came from the peer, and now holds a copy of `source`.
#[derive(Clone, Copy, Debug)]
pub(super) struct ReplySlot {
    source: Span,
    slot: Exchanged,
    skip: u8,
}

impl ShmLink {
    /// The front frame's payload, if it is as long as `source` and this end will keep its slot.
    pub(super) fn prepare_reply(&mut self, source: View) -> Option<*mut u8> {
        let Front { len, exchanged, skip, .. } = self.front.filter(|it| it.len == source.len())?;
        let address = self.exchanged_slot(exchanged?, len).ok()?.wrapping_add(skip.into());
        self.reply = Some(ReplySlot { source: source.span, slot: exchanged?, skip });
        Some(address)
    }

    /// The body that sends `reply`, if that holds `payload`.
    pub(super) fn take_reply(&mut self, reply: ReplySlot, payload: View) -> Option<Body> {
        let ReplySlot { source, slot: slot @ Exchanged { is_ours, offset }, skip } = reply;
        let size = exchange::size_for(payload.len()).filter(|_| source == payload.span)?;
        let body = Body::Exchanged { offset, is_senders: is_ours, skip };
        self.exchanges[size].take_this(slot).then_some(body)
    }

    /// Room for `payload`, at most a segment: after the head of the vacant cell, or in a slot.
    #[inline]
    pub(super) fn room(&mut self, cell: *mut u8, payload: View) -> Result<(*mut u8, Body)> {
        let len = payload.len();
        if len <= CELL_PAYLOAD_BYTES {
            return Ok((cell.wrapping_add(Frame::payload_offset(len)), Body::Cell([0; 2])));
        }
        if let Some(size) = exchange::size_for(len) {
            let (exchange, slot_bytes) = (&mut self.exchanges[size], exchange::slot_bytes(size));
            if !exchange.has_block()
                && let Some((address, offset)) = self.slots.contribute(size)
            {
                exchange.contribute(address, offset, slot_bytes);
            }
            if let Some(slot @ Exchanged { is_ours, offset }) = exchange.take() {
                let skip = exchange::skip(payload);
                let room = self.exchanged_slot(slot, len)?.wrapping_add(skip.into());
                return Ok((room, Body::Exchanged { offset, is_senders: is_ours, skip }));
            }
        }
        let (slot, offset) = self.slots.take(self.rings.in_flight(), payload)?;
        Ok((slot, Body::Slot { offset }))
    }

    /// The address of `slot`, which is of the size for `len` bytes. One that this end holds was mapped
    /// when its frame came.
    #[inline]
    pub(super) fn exchanged_slot(&mut self, slot: Exchanged, len: usize) -> Result<*mut u8> {
        let size = exchange::size_for(len);
        let size = size.ok_or(LinkError::Protocol("a frame is longer than its slot"))?;
        match slot.is_ours {
            true => self.exchanges[size].own(slot.offset, exchange::slot_bytes(size)),
            false => {
                self.their_slot(slot.offset, exchange::slot_bytes(size)).map(<*const u8>::cast_mut)
            }
        }
    }

    #[inline]
    pub(super) fn their_slot(&mut self, offset: u64, len: usize) -> Result<*const u8> {
        match self.remote.slot(offset, len) {
            Some(slot) => Ok(slot),
            None if self.front.is_some() => {
                Err(LinkError::Protocol("it changed a frame that was sent"))
            }
            // SAFETY: every frame that `peek` has returned is released.
            None => unsafe { self.remote.grow(offset, len) },
        }
    }
}
