//! How a collective takes its frames, and how any call waits for the frames that it has sent.
//!
//! A send that finds no credit, or no link yet, does nothing and is tried again at a later poll. A
//! frame that was peeked holds its credit until it is released. It may move between polls, so a
//! step that has to wait for one operand peeks at all of them again.

use alloc::boxed::Box;
use alloc::collections::VecDeque;

use super::agreement::{Agreement, Relevance};
use super::raw::{Frame, Operation, Peeks, PeerLink, Pin};
use super::{Channel, Fault, Result, Transport};
use crate::Rank;
use crate::wire::FrameKind;

pub enum Blocked {
    /// The link to this peer has no frame, or no credit.
    Waiting(Rank),
    /// The next frame from this peer is not data of the current call. See [`take_control`].
    Control(Rank),
    /// Boxed, because a large result would slow every step that succeeds.
    Failed(Box<Fault>),
}

impl Blocked {
    /// The peer that is waited for, and whether its next frame is a control frame.
    #[inline(always)]
    pub fn peer(self) -> Result<(Rank, bool)> {
        match self {
            Self::Waiting(peer) => Ok((peer, false)),
            Self::Control(peer) => Ok((peer, true)),
            Self::Failed(fault) => Err(*fault),
        }
    }
}

impl<F: Into<Fault>> From<F> for Blocked {
    #[cold]
    fn from(fault: F) -> Self {
        Self::Failed(Box::new(fault.into()))
    }
}

/// The next frame from `peer`, if it is data of the current call.
#[inline(always)]
pub fn peek_data<'a>(
    peer: Rank,
    agreement: &mut Agreement,
    peeks: &mut Peeks<'a, impl Transport>,
) -> Result<Frame<'a>, Blocked> {
    match peeks.frame(peer) {
        Ok(Some(frame)) if agreement.accept(FrameKind::Data, peer, &frame.header) => Ok(frame),
        Ok(Some(_)) => Err(Blocked::Control(peer)),
        Ok(None) => Err(Blocked::Waiting(peer)),
        Err(error) => Err(Fault::Link { peer, error }.into()),
    }
}

/// Takes the next frame from `peer` if it is an announcement, or if it belongs to the current call
/// and `take` accepts it. Returns whether a frame was taken.
#[inline(never)]
pub fn take_control(
    peer: Rank,
    agreement: &mut Agreement,
    transport: &mut impl Transport,
    take: impl FnOnce(Frame) -> Result<()>,
) -> Result<bool> {
    let mut link = PeerLink::new(transport, peer, Channel::Collective);
    let Some(frame) = link.peek()? else { return Ok(false) };
    match agreement.check(peer, &frame.header)? {
        Relevance::Announcement => {}
        Relevance::Current => take(frame)?,
        // The peer made some other call in place of this one. Its neighbour will say which.
        Relevance::Later => return Ok(false),
    }
    link.release().map(|()| true)
}

/// Releases the data frame that [`peek_data`] returned.
#[inline(always)]
pub fn release(peer: Rank, transport: &mut impl Transport) -> Result<(), Blocked> {
    Ok(PeerLink::new(transport, peer, Channel::Collective).release()?)
}

#[cold]
pub fn unexpected(peer: Rank) -> Fault {
    Fault::protocol(peer, "a frame that the schedule does not expect")
}

/// Up to `LIMIT` operations that still use their memory, oldest first, each with its owner's note.
#[derive(Default)]
pub struct Pending<T, const LIMIT: usize>(VecDeque<(Operation, T)>);

impl<T: Copy, const LIMIT: usize> Pending<T, LIMIT> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.0.len() < LIMIT
    }

    #[inline(always)]
    pub fn oldest(&self) -> Option<&(Operation, T)> {
        self.0.front()
    }

    /// Allocates all at once, so that a later call cannot allocate by being slower.
    pub fn reserve(&mut self) {
        self.0.reserve_exact(LIMIT.saturating_sub(self.0.len()));
    }

    #[inline(never)]
    pub fn push(&mut self, operation: Operation, note: T) {
        self.reserve();
        self.0.push_back((operation, note));
    }

    /// Removes the oldest operation if it is done.
    #[inline(always)]
    pub fn retire(&mut self, transport: &mut impl Transport) -> Result<Option<(Pin, T)>> {
        let Some((operation, _)) = self.0.front_mut() else { return Ok(None) };
        let Some(pin) = operation.poll(transport)? else { return Ok(None) };
        Ok(self.0.pop_front().map(|(_, note)| (pin, note)))
    }
}
