use alloc::boxed::Box;
use alloc::vec;

use super::striper::Striper;
use super::{Ack, rebase};
use crate::link::{Geometry, LinkError, Outgoing};
use crate::timing::Nanos;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Assignment {
    pub number: u64,
    pub lane: usize,
}

#[derive(Clone, Copy, Debug, Default)]
struct Flight {
    lane: usize,
    bytes: u64,
    is_lost: bool,
}

/// The sending half of a link: spends credits, picks lanes and knows what has arrived.
#[derive(Debug)]
pub struct Sender {
    flights: Box<[Flight]>,
    pub(super) striper: Striper,
    next: u64,
    released: u64,
    /// Frames sent and not known to have arrived. Bit 0 is frame `released`.
    in_flight: u128,
}

impl Sender {
    /// A sender with all its credits and `lanes` open lanes. A message is shared among
    /// them if it has `split_threshold_bytes` for each.
    pub fn new(geometry: Geometry, lanes: usize, split_threshold_bytes: u64) -> Self {
        Self {
            flights: vec![Flight::default(); geometry.window()].into(),
            striper: Striper::new(lanes, split_threshold_bytes),
            next: 0,
            released: 0,
            in_flight: 0,
        }
    }

    #[inline]
    pub fn slot(&self, number: u64) -> usize {
        number as usize & (self.flights.len() - 1)
    }

    /// The number of the next frame, if there is a credit for it.
    #[inline]
    pub fn next_number(&self) -> Option<u64> {
        (self.next - self.released < self.flights.len() as u64).then_some(self.next)
    }

    /// Spends a credit on `frame`. `None` if there is no credit, or no open lane.
    #[inline]
    pub fn assign(&mut self, frame: &Outgoing<'_>, now: Nanos) -> Option<Assignment> {
        let number = self.next_number()?;
        let lane = self.striper.choose(frame, now)?;
        self.next += 1;
        self.in_flight |= self.bit(number);
        Some(self.record_send(number, lane, frame.payload.span.len, now))
    }

    pub fn acknowledge(&mut self, ack: &Ack, now: Nanos) -> Result<(), LinkError> {
        let (released, held) = (ack.released.get(), u128::from_le_bytes(ack.arrived));
        if released > self.next || rebase(held, self.next - released) != 0 {
            return Err(LinkError::Protocol("a frame was acknowledged before it was sent"));
        }
        let credits = released.saturating_sub(self.released);
        self.record_arrivals(rebase(u128::MAX, u64::from(u128::BITS) - credits), now);
        self.in_flight = rebase(self.in_flight, credits);
        self.released += credits;
        self.record_arrivals(rebase(held, self.released - released), now);
        Ok(())
    }

    /// Records an arrival that the lane itself vouches for, as a reliable QP's completion does.
    pub fn mark_arrived(&mut self, number: u64, now: Nanos) {
        self.record_arrivals(self.bit(number), now);
    }

    /// Whether the peer holds the frame, or has taken it. Until then it may have to be sent again.
    #[inline]
    pub fn has_arrived(&self, number: u64) -> bool {
        number < self.next && self.in_flight & self.bit(number) == 0
    }

    #[inline]
    pub fn all_arrived(&self) -> bool {
        self.in_flight == 0
    }

    /// Whether a frame that `lane` has vouched for is missing from `ack`, which the peer made after it
    /// had closed the lane. Such a frame cannot be sent again.
    pub fn has_vouched_wrongly(&self, lane: usize, ack: &Ack) -> bool {
        let (released, held) = (ack.released.get(), u128::from_le_bytes(ack.arrived));
        (self.released.max(released)..self.next).any(|number| {
            let is_held = rebase(held, number - released) & 1 != 0;
            self.flights[self.slot(number)].lane == lane && self.has_arrived(number) && !is_held
        })
    }

    /// The open lane that should deliver a short message first.
    pub fn quickest_lane(&self) -> Option<usize> {
        self.striper.quickest(0)
    }

    /// Records that the frames which `lane` has not delivered never will be.
    pub(super) fn mark_lost(&mut self, lane: usize) {
        self.flights.iter_mut().for_each(|flight| flight.is_lost |= flight.lane == lane);
    }

    /// Gives the oldest lost frame to an open lane, if there is one of each.
    pub(super) fn reassign(&mut self, now: Nanos) -> Option<Assignment> {
        let is_lost = |&it: &u64| self.flights[self.slot(it)].is_lost && !self.has_arrived(it);
        let number = (self.released..self.next).find(is_lost)?;
        let Flight { lane: old_lane, bytes, .. } = self.flights[self.slot(number)];
        let lane = self.striper.quickest(bytes)?;
        self.striper.unload(old_lane, bytes);
        Some(self.record_send(number, lane, bytes, now))
    }

    #[inline]
    fn record_send(&mut self, number: u64, lane: usize, bytes: u64, now: Nanos) -> Assignment {
        self.flights[self.slot(number)] = Flight { lane, bytes, is_lost: false };
        self.striper.load(lane, bytes, now);
        Assignment { number, lane }
    }

    fn record_arrivals(&mut self, frames: u128, now: Nanos) {
        let mut left = frames & self.in_flight;
        self.in_flight &= !left;
        while left != 0 {
            let flight = self.flights[self.slot(self.released + u64::from(left.trailing_zeros()))];
            self.striper.deliver(flight.lane, flight.bytes, now);
            left &= left - 1;
        }
    }

    /// The frame's bit, or none if it was released or is not sent yet.
    #[inline]
    fn bit(&self, number: u64) -> u128 {
        if (self.released..self.next).contains(&number) { 1 << (number - self.released) } else { 0 }
    }
}
