//! Short frames: those of small calls, sent and taken when nothing is amiss.
//!
//! Nothing here reports an error, so all of it stays in registers. Whatever is unusual is left as it
//! is, for the methods of [`Link`] to find.

#![allow(unsafe_code)]

use outrigger_core::engine::Short;
use outrigger_core::link::{Link, Outgoing, Sent};
use outrigger_core::memory::View;
use outrigger_core::wire::Header;

use super::ShmLink;
use crate::link::shm::arena::CELL_PAYLOAD_BYTES;
use crate::link::shm::frame::{Body, Frame, INLINE_BYTES};

impl ShmLink {
    /// Sends a copy of `payload`, and returns whether it could.
    ///
    /// # Safety
    ///
    /// The payload is readable.
    #[inline(always)]
    pub(crate) unsafe fn send_short(&mut self, header: Header, payload: View) -> bool {
        let len = payload.len();
        if len > INLINE_BYTES {
            // Only this copy is borrowed, so the other path keeps the header in registers.
            let header = { header };
            // SAFETY: a payload that goes through a slot is copied at once.
            return unsafe { self.send(Outgoing::whole(&header, payload)) } == Ok(Sent::Copied);
        }
        let is_open = self.failure.is_none() && !self.has_peer_left();
        if !is_open || !matches!(self.rings.vacant(), Ok(Some(_))) {
            return false;
        }
        // SAFETY: the caller vouches for the payload.
        self.rings.publish(Frame { header, len, body: unsafe { Body::inline(payload) } }.emit());
        self.lane.sent_bytes += len as u64;
        self.counters.copied_bytes += len as u64;
        true
    }

    /// The next frame's header and payload, if that has `len` bytes and is a copy.
    #[inline(always)]
    pub(crate) fn peek_short(&mut self, len: usize) -> Result<(Header, *const u8), Short> {
        if self.failure.is_some() {
            return Err(Short::Unusual);
        }
        let Some((metadata, cell)) = self.rings.front().map_err(|_| Short::Unusual)? else {
            return Err(if self.has_peer_left() { Short::Unusual } else { Short::NotYet });
        };
        let payload = match Frame::is_in_cell(metadata, len) {
            true => cell.wrapping_add(Frame::payload_offset(len)),
            false => self.peek_slot(len).ok_or(Short::Unusual)?,
        };
        Ok((Frame::header(metadata), payload))
    }

    /// Releases that frame.
    #[inline(always)]
    pub(crate) fn release_short(&mut self, len: usize) {
        if len <= CELL_PAYLOAD_BYTES {
            self.front = None;
            self.release_cell(len);
        } else {
            // Only a zero-copy frame, or a link that has failed, can refuse.
            _ = self.release();
        }
    }

    #[inline(never)]
    fn peek_slot(&mut self, len: usize) -> Option<*const u8> {
        let frame = self.peek().ok()??;
        frame
            .payload
            .filter(|_| frame.len == len && self.front.is_some_and(|it| it.region.is_none()))
    }
}
