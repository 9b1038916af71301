//! Frames that were copied out of the link before their engine wanted them.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use super::{EAGER_BYTES, OVERDRAWN, Result};
use crate::engine::raw;
use crate::link::{Incoming, LinkError};
use crate::wire::Header;

/// The most that one link keeps for channels that no engine has used yet. An honest peer is held
/// far below this by its credit, and no other can take more memory.
pub const MAX_UNCLAIMED_BYTES: usize = 256 << 20;

/// How many small buffers are kept for the next frames.
const SPARE_BUFFERS: usize = 16;

struct CopiedFrame {
    header: Header,
    len: usize,
    /// `None` if the payload went to a window.
    payload: Option<Vec<u8>>,
    /// Whether the peer took the payload back while it was being copied.
    is_withdrawn: bool,
}

impl CopiedFrame {
    fn cost(&self) -> usize {
        size_of::<Self>() + self.payload.as_ref().map_or(0, Vec::capacity)
    }
}

/// One channel's frames, oldest first.
#[derive(Default)]
pub struct Queue {
    frames: VecDeque<CopiedFrame>,
    is_claimed: bool,
}

impl Queue {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    pub fn front(&self) -> Option<Result<Incoming>> {
        let CopiedFrame { header, len, ref payload, is_withdrawn } = *self.frames.front()?;
        let frame = Incoming { header, len, payload: payload.as_ref().map(Vec::as_ptr) };
        Some(if is_withdrawn { Err(LinkError::Withdrawn) } else { Ok(frame) })
    }

    pub fn mark_last_withdrawn(&mut self) {
        if let Some(frame) = self.frames.back_mut() {
            frame.is_withdrawn = true;
        }
    }
}

/// The memory behind all the queues of one link.
#[derive(Default)]
pub struct Buffers {
    spare: Vec<Vec<u8>>,
    unclaimed_bytes: usize,
}

impl Buffers {
    /// Adds a copy of `frame` to a queue that may hold one frame for each of its `credits`.
    pub fn push(&mut self, queue: &mut Queue, frame: raw::Frame, credits: u16) -> Result<()> {
        if queue.frames.len() >= credits.into() || self.unclaimed_bytes > MAX_UNCLAIMED_BYTES {
            return Err(OVERDRAWN);
        }
        let payload = frame.payload.map(|source| {
            let is_small = (1..=EAGER_BYTES).contains(&frame.len);
            let mut copy = is_small.then(|| self.spare.pop()).flatten().unwrap_or_default();
            source.append_to(&mut copy);
            copy
        });
        let frame =
            CopiedFrame { header: frame.header, len: frame.len, payload, is_withdrawn: false };
        self.unclaimed_bytes += if queue.is_claimed { 0 } else { frame.cost() };
        queue.frames.push_back(frame);
        Ok(())
    }

    /// Drops the oldest frame of a claimed queue. Returns whether there was one.
    pub fn pop(&mut self, queue: &mut Queue) -> bool {
        let Some(frame) = queue.frames.pop_front() else { return false };
        let is_small = |payload: &Vec<u8>| (1..=EAGER_BYTES).contains(&payload.capacity());
        if let Some(mut payload) = frame.payload.filter(is_small)
            && self.spare.len() < SPARE_BUFFERS
        {
            payload.clear();
            self.spare.push(payload);
        }
        true
    }

    /// Notes that the queue belongs to a communicator of this process.
    pub fn claim(&mut self, queue: &mut Queue) {
        if !core::mem::replace(&mut queue.is_claimed, true) {
            self.unclaimed_bytes -= queue.frames.iter().map(CopiedFrame::cost).sum::<usize>();
        }
    }
}
