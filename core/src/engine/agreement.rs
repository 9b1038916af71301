//! Finds out when ranks do not make the same collective calls.
//!
//! Each rank numbers its collectives from 1. Every frame carries the number of its call and the
//! call's *fingerprint*: the collective, type, operator, count and root, and whether it is
//! offloaded. A receiver compares both with its own before it uses the frame's data.
//!
//! That alone would miss some mistakes. Ranks that disagree may choose schedules in which they
//! never send to each other, and then both would wait for ever. So every call also reaches the next
//! rank round a ring, the *right neighbour*. If any two ranks differ, then some pair of neighbours
//! does. When the call's first frame goes to that neighbour anyway, it serves. Otherwise the rank
//! sends an *announcement*, which is a header with no data.
//!
//! ```text
//! rank 0                        rank 1                        rank 2
//!   |-- Announce 7: allreduce --->|-- Announce 7: allreduce --->|  its call 7 is a broadcast,
//!   |                             |  call 7 matches             |  so it reports a mismatch
//! ```
//!
//! No call waits for the announcement of the left neighbour, since that would add latency. The rank
//! keeps the fingerprints of its last [`HISTORY`] calls and compares whenever the frame arrives. It
//! only waits if it gets so far ahead that it would have to forget a call that is still unchecked.
//!
//! A rank that takes a frame from its right neighbour has compared the two calls itself. So a small call
//! that only listens to that neighbour puts its announcement off until it has waited a moment, and
//! leaves it out if the frame comes first. No two calls in a row do that, since announcements also
//! return credit and let the neighbour forget.
//!
//! A collective that a rank refuses, for a bad argument, still takes its number and is announced
//! with a special fingerprint. The rank's next call therefore cannot be mistaken for it, and no
//! harm is done if every rank refused it.

use super::raw::{PeerLink, receive_short, send_control};
use super::{Channel, Config, Fault, Result, Short, Transport};
use crate::Rank;
use crate::call::Call;
use crate::link::LinkError;
use crate::wire::{Fingerprint, FrameKind, Header};

/// How far a rank may run ahead of the neighbour whose calls it checks.
pub const HISTORY: u64 = 64;

/// What a frame is to the rank that finds it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Relevance {
    /// It belongs to the current call, and is not an announcement.
    Current,
    /// It only announces a call, on which the two ranks agree.
    Announcement,
    /// It belongs to a call that this rank has not begun.
    Later,
}

pub struct Agreement {
    pub rank: Rank,
    ranks: u32,
    pub left: Rank,
    current: Fingerprint,
    /// The number of the current call, or of the last one.
    pub sequence: u64,
    /// The number of the last call that is known to match the left neighbour's.
    checked: u64,
    first: u64,
    history: [Fingerprint; HISTORY as usize],
}

impl Agreement {
    pub fn new(config: &Config) -> Self {
        Self {
            rank: config.rank(),
            ranks: config.ranks(),
            left: config.rank().checked_sub(1).unwrap_or(config.ranks() - 1),
            current: Fingerprint::default(),
            sequence: config.calls_before,
            checked: config.calls_before,
            first: config.calls_before + 1,
            history: [Fingerprint::default(); HISTORY as usize],
        }
    }

    pub fn right(&self) -> Rank {
        (self.rank + 1) % self.ranks
    }

    /// Whether another call can begin without forgetting one that is unchecked.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.sequence - self.checked < HISTORY
    }

    #[inline]
    pub fn begin(&mut self, fingerprint: Fingerprint) {
        self.sequence += 1;
        self.current = fingerprint;
        self.history[(self.sequence % HISTORY) as usize] = fingerprint;
        if self.ranks == 1 {
            self.checked = self.sequence;
        }
    }

    #[inline]
    pub fn header(&self, kind: FrameKind, value: u64) -> Header {
        Header { fingerprint: self.current, ..Header::new(kind, self.sequence as u32, value) }
    }

    /// Tells the right neighbour of the current call. Returns false if that must wait for credit.
    #[inline(always)]
    pub fn announce(&self, right: Rank, transport: &mut impl Transport) -> Result<bool> {
        match send_control(transport, right, self.header(FrameKind::Announce, 0), &[]) {
            // The neighbour does not wait for announcements, so it may have finished and left. If
            // it died instead, the engine's owner learns that in another way.
            Err(Fault::Link { error: LinkError::Closed, .. }) => Ok(true),
            other => other,
        }
    }

    /// Whether `header` is that of a frame of this `kind` in the current call.
    #[inline(always)]
    pub fn accept(&mut self, kind: FrameKind, peer: Rank, header: &Header) -> bool {
        let words = bytemuck::cast::<Fingerprint, [u64; 2]>;
        let is_current = header.kind == kind as u8
            && header.sequence.get() == self.sequence as u32
            && words(header.fingerprint) == words(self.current);
        if is_current && peer == self.left {
            self.checked = self.sequence;
        }
        is_current
    }

    /// Compares any frame with this rank's call of the same number.
    pub fn check(&mut self, peer: Rank, header: &Header) -> Result<Relevance> {
        let age = (self.sequence as u32).wrapping_sub(header.sequence.get());
        if age.cast_signed() < 0 {
            return Ok(Relevance::Later);
        }
        let number = self.sequence.saturating_sub(age.into());
        if u64::from(age) >= HISTORY || number < self.first {
            return Err(Fault::protocol(peer, "a frame of a call long past"));
        }
        let ours = self.history[(number % HISTORY) as usize];
        if header.fingerprint != ours {
            return Err(mismatch(number, (self.rank, ours), (peer, header.fingerprint)));
        }
        if peer == self.left {
            self.checked = self.checked.max(number);
        }
        match (header.kind == FrameKind::Announce as u8, age) {
            (true, _) => Ok(Relevance::Announcement),
            (false, 0) => Ok(Relevance::Current),
            (false, _) => Err(Fault::protocol(peer, "data for a call that is over")),
        }
    }

    /// Checks what the left neighbour has sent, taking only announcements.
    #[inline(always)]
    pub fn catch_up(&mut self, transport: &mut impl Transport) -> Result<bool> {
        if self.checked == self.sequence { Ok(false) } else { self.take_announcement(transport) }
    }

    #[inline]
    fn take_announcement(&mut self, transport: &mut impl Transport) -> Result<bool> {
        let left = self.left;
        let outcome = receive_short(
            transport,
            left,
            0,
            #[inline(always)]
            |header, _| self.accept(FrameKind::Announce, left, header),
        );
        if outcome == Short::Unusual { self.listen(transport) } else { Ok(outcome == Short::Done) }
    }

    #[inline(never)]
    fn listen(&mut self, transport: &mut impl Transport) -> Result<bool> {
        let (left, before) = (self.left, self.checked);
        let mut link = PeerLink::new(transport, left, Channel::Collective);
        while self.checked < self.sequence {
            let frame = match link.peek() {
                Ok(Some(frame)) => frame,
                // No result depends on this check, so a neighbour that has left is no fault.
                Ok(None) | Err(Fault::Link { error: LinkError::Closed, .. }) => break,
                Err(fault) => return Err(fault),
            };
            if self.check(left, &frame.header)? != Relevance::Announcement {
                break;
            }
            link.release()?;
        }
        Ok(self.checked != before)
    }

    /// The calls in the history, oldest first, with their numbers.
    pub fn recent(&self) -> impl Iterator<Item = (u64, Call)> + '_ {
        let oldest = self.first.max((self.sequence + 1).saturating_sub(HISTORY));
        (oldest..=self.sequence)
            .filter_map(|number| Some((number, self.history[(number % HISTORY) as usize].parse()?)))
    }
}

/// The fault for two ranks whose call `number` has different fingerprints.
#[cold]
pub fn mismatch(number: u64, ours: (Rank, Fingerprint), theirs: (Rank, Fingerprint)) -> Fault {
    let (rank, peer) = (ours.0, theirs.0);
    match (ours.1.parse(), theirs.1.parse()) {
        (Some(ours), Some(theirs)) => Fault::Mismatch { number, rank, ours, peer, theirs },
        (Some(call), None) if theirs.1 == Fingerprint::REFUSED && !call.collective.is_tagged() => {
            Fault::RefusedCollective { number, refuser: peer, other: rank, call }
        }
        (None, Some(call)) if ours.1 == Fingerprint::REFUSED => {
            Fault::RefusedCollective { number, refuser: rank, other: peer, call }
        }
        _ => Fault::protocol(peer, "a frame that names no call"),
    }
}
