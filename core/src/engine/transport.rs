#![allow(unsafe_code)]

use super::{Fault, Token};
use crate::Rank;
use crate::link::{Link, LinkError, Started, Ticket};
use crate::memory::{Span, View};
use crate::wire::Header;

/// Which of the two channels to a peer. Tagged transfers have their own, so that they and
/// collectives never wait behind each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Channel {
    /// The link for collectives.
    #[default]
    Collective,
    /// The link for sends and receives.
    Tagged,
}

/// What an engine borrows scratch memory for. Each use has at most one block at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScratchUse {
    /// The collective that is running.
    Collective,
    /// Staged sends.
    Sends,
    /// Staged receives.
    Receives,
}

/// Which way staged bytes move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the host's memory to scratch.
    Fetch,
    /// From scratch to the host's memory.
    Store,
}

/// Where a piece of a [staged](super::Location::Staged) command lies in the host's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostPiece {
    /// The command's token.
    pub token: Token,
    /// Whether it is in the output, and not in the input.
    pub is_output: bool,
    /// Bytes from the start of that buffer.
    pub offset: u64,
}

/// What became of an attempt to [take a short frame](Transport::receive_short).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Short {
    /// It was read and released.
    Done,
    /// The link has no frame.
    NotYet,
    /// Nothing was done, and [`Link::peek`] will tell more.
    Unusual,
}

const NO_HOST: LinkError = LinkError::Protocol("this transport has no host to stage from");

/// Everything outside an engine: its links and its memory.
///
/// # Safety
///
/// [`Transport::address`] must return the true address of the whole span, and
/// [`Transport::link`] must always give the same link for one peer and channel.
pub unsafe trait Transport {
    /// The type of its links.
    type Link: Link + ?Sized;

    /// The link to `peer`, or `None` while it is being connected. Once given, it stays.
    fn link(&mut self, peer: Rank, channel: Channel) -> Option<&mut Self::Link>;

    /// Whether [`Transport::link`] would give that link without connecting it first. A link that
    /// one end asks for must open at both.
    #[doc(hidden)]
    fn is_open(&self, _peer: Rank, _: Channel) -> bool {
        true
    }

    /// Sends a copy of `payload` on the collective channel to `peer`, if that can be done at once.
    /// Otherwise it does nothing and returns false, and [`Link::send`] will tell why.
    ///
    /// This and [`Transport::receive_short`] are shortcuts for a link so fast that passing frames and
    /// errors from layer to layer would take longer than moving the bytes.
    ///
    /// # Safety
    ///
    /// The payload is readable.
    #[doc(hidden)]
    #[inline(always)]
    unsafe fn send_short(&mut self, _peer: Rank, _: Header, _payload: View) -> bool {
        false
    }

    /// Shows `read` the next frame on that channel, if it has `len` bytes, which are then readable at
    /// the address given. The frame is released if `read` returns true.
    #[doc(hidden)]
    #[inline(always)]
    fn receive_short(
        &mut self,
        _peer: Rank,
        _len: usize,
        _read: impl FnOnce(Header, *const u8) -> bool,
    ) -> Short
    where
        Self: Sized,
    {
        Short::Unusual
    }

    /// Where a span of a region is in this process, if it is. Private spans are never asked about.
    fn address(&mut self, span: Span) -> Option<*mut u8>;

    /// At least `bytes` of memory for an engine that [borrows](super::Engine::borrowing), or `None`
    /// if it must ask again later. The block must be the engine's alone until it is returned, or
    /// until the links are quiesced.
    #[doc(hidden)]
    fn borrow_scratch(&mut self, _: ScratchUse, _bytes: usize) -> Result<Option<View>, Fault> {
        Err(Fault::OutOfBounds)
    }

    /// Takes back such a block.
    #[doc(hidden)]
    fn return_scratch(&mut self, _: ScratchUse, _block: View) {}

    /// Starts to move at most a segment between the host's memory and scratch, for a
    /// [staged](super::Location::Staged) command. `None` means that there is no room now.
    ///
    /// # Safety
    ///
    /// `scratch` must be left alone until the ticket is done.
    #[doc(hidden)]
    unsafe fn stage(&mut self, _: Direction, _: HostPiece, _scratch: View) -> Started {
        Err(NO_HOST)
    }

    /// Whether a fetch has filled its scratch, or a store is sure to reach the host ahead of the
    /// command's completion and has finished with its scratch.
    #[doc(hidden)]
    fn is_staged(&mut self, _: Direction, _: Ticket) -> Result<bool, LinkError> {
        Err(NO_HOST)
    }
}
