//! The part of each frame that the sender keeps itself: the prefix, and the payload if that is copied.
//! The two lie together, so that they leave as one piece.

use alloc::vec::Vec;
use core::ops::Range;

use super::record::{PREFIX_BYTES, Prefix};
use crate::link::{COPIED_BYTES, Geometry};

const SHORT_BYTES: usize = PREFIX_BYTES + COPIED_BYTES;

/// The longest payload that is copied. Up to 2 KiB that costs less than a second piece in the write and a
/// ticket to wait for. A link with small segments keeps its heads small beside its slots.
#[inline]
pub fn most_copied_bytes(segment_bytes: usize) -> usize {
    (segment_bytes / 16).clamp(COPIED_BYTES, 2048)
}

/// A short head for each slot, and then a long one. Room for those is reserved but not touched, so a
/// link that sends no such frame has no memory for them.
pub struct Heads {
    bytes: Vec<u8>,
    slots: usize,
    long_bytes: usize,
}

impl Heads {
    pub fn new(geometry: Geometry) -> Self {
        let slots = geometry.window();
        let long_bytes = PREFIX_BYTES + most_copied_bytes(geometry.segment_bytes());
        let mut bytes = Vec::with_capacity(slots * (SHORT_BYTES + long_bytes));
        bytes.resize(slots * SHORT_BYTES, 0);
        Self { bytes, slots, long_bytes }
    }

    /// Writes the prefix of the frame in `slot`, and returns the room for its `copied` bytes.
    #[inline]
    pub fn begin(&mut self, slot: usize, prefix: Prefix, copied: usize) -> &mut [u8] {
        let range = self.range(slot, copied);
        if self.bytes.len() < range.end {
            self.bytes.resize(range.end, 0);
        }
        *self.prefix(slot, copied) = prefix;
        &mut self.bytes[range.start + PREFIX_BYTES..range.end]
    }

    #[inline]
    pub fn get(&self, slot: usize, copied: usize) -> &[u8] {
        &self.bytes[self.range(slot, copied)]
    }

    #[inline]
    pub fn prefix(&mut self, slot: usize, copied: usize) -> &mut Prefix {
        let start = self.range(slot, copied).start;
        bytemuck::from_bytes_mut(&mut self.bytes[start..start + PREFIX_BYTES])
    }

    #[inline]
    fn range(&self, slot: usize, copied: usize) -> Range<usize> {
        let start = match copied <= COPIED_BYTES {
            true => slot * SHORT_BYTES,
            false => self.slots * SHORT_BYTES + slot * self.long_bytes,
        };
        start..start + PREFIX_BYTES + copied
    }
}

const _: () = assert!(align_of::<Prefix>() == 1, "a head may start anywhere");
