use alloc::boxed::Box;

use super::Ack;
use crate::link::{Geometry, LinkError};
use crate::wire::Le64;

/// The receiving half of a link: puts frames back in order and says when credits are due.
///
/// `T` is what the link remembers about a frame that has arrived.
#[derive(Debug)]
pub struct Receiver<T> {
    slots: Box<[Option<T>]>,
    released: u64,
    /// Frames that have begun to arrive, or have arrived. Bit 0 is frame `released`.
    claimed: u128,
    arrived: u128,
    /// `released` as of the last acknowledgement.
    reported: u64,
}

impl<T> Receiver<T> {
    pub fn new(geometry: Geometry) -> Self {
        let slots = (0..geometry.window()).map(|_| None).collect();
        Self { slots, released: 0, claimed: 0, arrived: 0, reported: 0 }
    }

    #[inline]
    pub fn slot(&self, number: u64) -> usize {
        number as usize & (self.slots.len() - 1)
    }

    /// The full number of the one frame with a credit whose number ends in these bits.
    #[inline]
    pub fn widen(&self, low_bits: u32) -> u64 {
        self.released + self.slot(u64::from(low_bits).wrapping_sub(self.released)) as u64
    }

    /// Admits a frame that has begun to arrive, if the peer had the credit and has not sent it yet.
    #[inline]
    pub fn claim(&mut self, number: u64) -> Result<(), LinkError> {
        if number < self.released || self.claimed & self.bit(number) != 0 {
            return Err(LinkError::Protocol("a frame came twice"));
        }
        if self.bit(number) == 0 {
            return Err(LinkError::Protocol("a frame came without credit"));
        }
        self.claimed |= self.bit(number);
        Ok(())
    }

    /// Forgets a claimed frame whose lane closed before the rest of it came.
    pub fn abandon(&mut self, number: u64) {
        self.claimed &= self.arrived | !self.bit(number);
    }

    /// Records that all of a claimed frame is here.
    #[inline]
    pub fn arrive(&mut self, number: u64, frame: T) {
        debug_assert!(self.claimed & !self.arrived & self.bit(number) != 0);
        self.arrived |= self.bit(number);
        self.slots[self.slot(number)] = Some(frame);
    }

    #[inline]
    pub fn next_number(&self) -> u64 {
        self.released
    }

    /// The frame that is next in order, if it has arrived.
    #[inline]
    pub fn peek(&self) -> Option<&T> {
        self.slots[self.slot(self.released)].as_ref()
    }

    /// Takes the frame that [`Receiver::peek`] shows, which frees its slot.
    #[inline]
    pub fn release(&mut self) -> Option<T> {
        let frame = self.slots[self.slot(self.released)].take()?;
        self.released += 1;
        self.claimed >>= 1;
        self.arrived >>= 1;
        Some(frame)
    }

    /// Takes every frame that has arrived, in any order, from a link that is ending.
    pub fn drain(&mut self) -> impl Iterator<Item = T> {
        self.slots.iter_mut().filter_map(Option::take)
    }

    /// Whether credits are worth a message of their own, and should not wait to ride on a frame.
    /// They are once the peer has used all that it knows of, or once it has used over half and half
    /// can be returned.
    #[inline]
    pub fn owes_credit(&self) -> bool {
        let credits = self.slots.len() as u64;
        let unreported = self.released - self.reported;
        let used = unreported + u64::from(u128::BITS - self.claimed.leading_zeros());
        (unreported > 0 && used >= credits) || (unreported >= credits / 2 && used > credits / 2)
    }

    /// The present state, which the caller must send to the peer.
    #[inline]
    pub fn ack(&mut self) -> Ack {
        self.reported = self.released;
        Ack { released: Le64::new(self.released), arrived: self.arrived.to_le_bytes() }
    }

    /// The frame's bit, or none if the peer has no credit for it.
    #[inline]
    fn bit(&self, number: u64) -> u128 {
        let ahead = number.wrapping_sub(self.released);
        if ahead < self.slots.len() as u64 { 1 << ahead } else { 0 }
    }
}
