//! A link's own registered memory.
//!
//! The inbox, which the peer writes, is a window of slots: an envelope and room for a segment. The
//! outbox has the same slots for frames on their way out, then a scratch line and each lane's notices.

#![allow(unsafe_code)]

use std::ptr;

use bytemuck::Pod;
use outrigger_core::link::Geometry;
use outrigger_core::memory::View;

use super::format::{Envelope, Notice, Place};
use super::regions::{Regions, Registered};
use crate::Result;
use crate::limits::ENVELOPE_BYTES;
use crate::objects::{Piece, Rights};

const SCRATCH_BYTES: usize = 64;

#[derive(Debug)]
pub(super) struct Slots {
    inbox: Registered,
    outbox: Registered,
    slot_bytes: usize,
    window: usize,
}

impl Slots {
    pub(super) fn new(regions: &Regions, geometry: Geometry, notices: usize) -> Result<Self> {
        let (slot_bytes, window) = (ENVELOPE_BYTES + geometry.segment_bytes(), geometry.window());
        let inbox = regions.allocate(window * slot_bytes, Rights::Write)?;
        let outbox = regions.allocate(
            window * slot_bytes + SCRATCH_BYTES + notices * size_of::<Notice>(),
            Rights::None,
        )?;
        Ok(Self { inbox, outbox, slot_bytes, window })
    }

    /// Where the peer finds the inbox.
    pub(super) fn inbox(&self) -> Place {
        self.inbox.remote
    }

    /// The distance of a slot from the start of either box, at either end.
    #[inline]
    pub(super) fn offset(&self, slot: usize) -> u64 {
        (slot * self.slot_bytes) as u64
    }

    /// Where this side's requests find an outgoing slot.
    #[inline]
    pub(super) fn outgoing(&self, slot: usize) -> Place {
        self.outbox.local.at(self.offset(slot))
    }

    #[inline]
    pub(super) fn set_envelope(&mut self, slot: usize, envelope: Envelope) {
        store(self.outbox.view, self.offset(slot), envelope);
    }

    /// Copies `payload` to follow the envelope of an outgoing slot.
    ///
    /// # Safety
    ///
    /// `payload` must be readable, and at most a segment.
    #[inline]
    pub(super) unsafe fn set_payload(&mut self, slot: usize, payload: View) {
        let to = locate(self.outbox.view, self.offset(slot) + ENVELOPE_BYTES as u64, payload.len());
        // SAFETY: the target is in the outbox, to which no caller has a pointer.
        unsafe { ptr::copy_nonoverlapping(payload.address, to, payload.len()) };
    }

    /// A copy of the envelope that the peer wrote.
    #[inline]
    pub(super) fn envelope(&self, slot: usize) -> Envelope {
        load(self.inbox.view, self.offset(slot))
    }

    /// The segment that follows it.
    #[inline]
    pub(super) fn payload(&self, slot: usize) -> *const u8 {
        locate(self.inbox.view, self.offset(slot), self.slot_bytes).wrapping_add(ENVELOPE_BYTES)
    }

    /// A byte that the NIC may write and nothing reads.
    pub(super) fn scratch_byte(&self, rail: usize) -> Piece {
        self.outgoing(self.window).piece(rail, 1)
    }

    /// The buffer of a notice, for a request on `rail`.
    pub(super) fn notice_buffer(&self, index: usize, rail: usize) -> Piece {
        self.outbox.local.at(self.notice_offset(index)).piece(rail, size_of::<Notice>())
    }

    pub(super) fn set_notice(&mut self, index: usize, notice: Notice) {
        store(self.outbox.view, self.notice_offset(index), notice);
    }

    pub(super) fn notice(&self, index: usize) -> Notice {
        load(self.outbox.view, self.notice_offset(index))
    }

    fn notice_offset(&self, index: usize) -> u64 {
        self.offset(self.window) + (SCRATCH_BYTES + index * size_of::<Notice>()) as u64
    }
}

#[inline]
fn locate(view: View, offset: u64, len: usize) -> *mut u8 {
    view.part(offset, len as u64).expect("the link computes its own offsets").address
}

#[inline]
fn load<T: Pod>(view: View, offset: u64) -> T {
    // SAFETY: the bytes are in a region that the slots hold, and any bytes are a valid `T`.
    unsafe { locate(view, offset, size_of::<T>()).cast::<T>().read_unaligned() }
}

#[inline]
fn store<T: Pod>(view: View, offset: u64, value: T) {
    // SAFETY: the bytes are in a region that the slots hold, and nothing refers to them.
    unsafe { locate(view, offset, size_of::<T>()).cast::<T>().write_unaligned(value) };
}
