//! What the engine asks of a connection to one peer.
//!
//! A link is a reliable, ordered, two-way queue of frames, whatever number of lanes carry them.
//! A frame is a [`Header`] and at most a segment of payload. A link carries segments of at least
//! [`Geometry::segment_bytes`]. Each direction has [`Geometry::window`] credits: that many frames
//! can be sent, and their sources released, while the peer only polls and takes none. No method
//! blocks or allocates once the link is warm.

#![allow(unsafe_code)]

use core::fmt;

use crate::memory::View;
use crate::wire::Header;
#[doc(hidden)]
pub use crate::wire::RemoteKey;

/// How chunks are cut up. It is the same on every rank, and never changes a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    segment_bytes: u32,
    slice_segments: u32,
}

impl Geometry {
    /// The limits of a segment's size in bytes.
    pub const SEGMENT_BYTES: core::ops::RangeInclusive<u32> = 256..=4 << 20;
    /// The most segments in a slice.
    pub const MAX_SLICE_SEGMENTS: u32 = 64;

    /// Checks that both numbers are powers of two within their limits.
    pub fn new(segment_bytes: u32, slice_segments: u32) -> Option<Self> {
        let valid = segment_bytes.is_power_of_two()
            && Self::SEGMENT_BYTES.contains(&segment_bytes)
            && slice_segments.is_power_of_two()
            && slice_segments <= Self::MAX_SLICE_SEGMENTS;
        valid.then_some(Self { segment_bytes, slice_segments })
    }

    /// The largest payload of a frame.
    #[inline]
    pub const fn segment_bytes(self) -> usize {
        self.segment_bytes as usize
    }

    /// How many segments of each chunk one pass over a schedule moves.
    #[inline]
    pub const fn slice_segments(self) -> usize {
        self.slice_segments as usize
    }

    /// The bytes of each chunk in a slice.
    #[inline]
    pub const fn slice_bytes(self) -> usize {
        self.segment_bytes() * self.slice_segments()
    }

    /// A link's credits: how many frames may be in flight in one direction, a power of two. They
    /// cover a slice and the frames that open a call, which is what keeps schedules from deadlock.
    ///
    /// Despite its name, this has nothing to do with the windows of memory that a peer may reach.
    #[inline]
    pub const fn window(self) -> usize {
        if self.slice_segments < 2 { 4 } else { 2 * self.slice_segments as usize }
    }
}

#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    /// The peer reads and writes.
    Write,
}

#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub enum Route<'a> {
    /// Through one of the peer's slots.
    Slot,
    /// By reference if the peer can map the source, else through a slot. Nothing overwrites the
    /// source before the peer has taken the frame.
    ZeroCopy,
    /// To `offset` in a window of the peer's, whose key the link checks. A link that cannot do that
    /// for this frame uses a slot.
    Put { remote_key: &'a RemoteKey, offset: u64 },
    /// Not at all: it was already written through [`Link::map`], and only its length travels.
    Written,
    /// Through a slot, which already holds it if it is what [`Link::reply_slot`] was last asked for.
    Reply,
}

/// A frame to send.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Outgoing<'a> {
    /// The header.
    pub header: &'a Header,
    /// The payload.
    pub payload: View,
    #[doc(hidden)]
    pub route: Route<'a>,
    /// The length of the message that this frame is part of, by which lanes decide to share it.
    #[doc(hidden)]
    pub message_bytes: u64,
    /// Whether the frame before this one belongs to the same message.
    #[doc(hidden)]
    pub continues: bool,
}

#[doc(hidden)]
impl<'a> Outgoing<'a> {
    /// A message of one frame that goes through a slot.
    #[inline]
    pub fn whole(header: &'a Header, payload: View) -> Self {
        let message_bytes = payload.span.len;
        Self { header, payload, route: Route::Slot, message_bytes, continues: false }
    }
}

/// Names an operation on a link, for [`Link::is_done`]. Links leave the top bit to their callers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ticket(pub u64);

/// What became of a frame's payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sent {
    /// Nothing: the link has no credit.
    Refused,
    /// The link is finished with the source. It must be so for a payload of up to 256 bytes that
    /// goes through a slot.
    Copied,
    /// The link reads the source until the ticket is done, whether or not the peer takes the frame.
    Reading(Ticket),
    /// The peer reads the source. The ticket is done when it has released the frame. Such tickets
    /// rise from frame to frame, and end in that order.
    #[doc(hidden)]
    ZeroCopy(Ticket),
}

/// A payload up to this size is copied by [`Link::send`], so it may live on the stack.
#[doc(hidden)]
pub const COPIED_BYTES: usize = 256;

/// The oldest frame that has arrived and is not yet released.
#[derive(Clone, Copy, Debug)]
pub struct Incoming {
    /// A copy of the header, not yet checked.
    pub header: Header,
    /// The payload's length, at most a segment.
    pub len: usize,
    /// The payload, at any alignment, or `None` if it was put straight into a window. It is
    /// readable until [`Link::release`]. Where channels share a connection, using another of them
    /// may end that too, but a rank's collective channels to different peers never disturb each
    /// other.
    pub payload: Option<*const u8>,
}

/// Why a link can do no more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LinkError {
    /// The peer closed the link, or died.
    #[error("the peer closed the connection")]
    Closed,
    /// The peer [withdrew](Link::withdraw) the payload, or [retracted](Link::retract) the window.
    /// Unlike the other errors it fails only the one operation, and the link goes on.
    #[doc(hidden)]
    #[error("the peer gave up its call")]
    Withdrawn,
    /// The peer sent something that the protocol does not allow.
    #[error("the peer broke the protocol: {0}")]
    Protocol(&'static str),
    /// A lane failed.
    #[error(fmt = describe_lane)]
    Lane {
        /// The lane's index.
        lane: u16,
        /// The source port that it is pinned to, or 0.
        port: u16,
        /// What went wrong.
        cause: &'static str,
    },
    /// A system call failed on this side.
    #[error("{action} (os error {errno})")]
    System {
        /// What was being done, and the fix if there is one.
        action: &'static str,
        /// The error number.
        errno: i32,
    },
}

fn describe_lane(lane: &u16, port: &u16, cause: &str, f: &mut fmt::Formatter) -> fmt::Result {
    match port {
        0 => write!(f, "lane {lane} failed: {cause}"),
        _ => write!(f, "lane {lane} (source port {port}) failed: {cause}"),
    }
}

/// A connection to one peer. See the [module](self).
///
/// # Safety
///
/// A pointer that a link returns must be valid as its method describes, whatever the peer sends.
/// The link must touch no memory but what it was given, and only for as long as it has said.
pub unsafe trait Link {
    /// Queues a frame. It may wait in the link until the owner flushes it.
    ///
    /// # Safety
    ///
    /// The payload must stay readable and unchanged for as long as the answer says.
    unsafe fn send(&mut self, frame: Outgoing<'_>) -> Result<Sent, LinkError>;

    /// Queues a frame with at most [`COPIED_BYTES`] of payload. Returns false if there is no
    /// credit.
    #[doc(hidden)]
    fn send_small(&mut self, header: &Header, payload: &[u8]) -> Result<bool, LinkError> {
        if payload.len() > COPIED_BYTES {
            return Err(LinkError::Protocol("a small frame that is not small"));
        }
        let frame = Outgoing::whole(header, View::private(payload.as_ptr(), payload.len()));
        // SAFETY: a payload this small is copied before `send` returns.
        Ok(unsafe { self.send(frame) }? != Sent::Refused)
    }

    /// Whether the operation has finished with its local memory.
    fn is_done(&mut self, ticket: Ticket) -> Result<bool, LinkError>;

    /// Takes back the source of a frame whose call has failed. Returns true if the source may now
    /// be reused: the peer gets the bytes as they were, or [`LinkError::Withdrawn`] as it releases
    /// the frame. After false it may be asked again.
    #[doc(hidden)]
    fn withdraw(&mut self, ticket: Ticket) -> bool {
        self.is_done(ticket) == Ok(true)
    }

    /// The next frame. Frames that arrived before the peer closed come before the error.
    fn peek(&mut self) -> Result<Option<Incoming>, LinkError>;

    /// Gives back the credit of the frame that [`Link::peek`] returned. Fails if the peer gave up
    /// a zero-copy payload while it was being read.
    fn release(&mut self) -> Result<(), LinkError>;

    /// The payload of the frame that [`Link::peek`] returned, if the link can send that slot back.
    /// Until the release, the caller may fill it with what `source` is about to hold. Sending
    /// `source` by [`Route::Reply`] may then need no copy.
    #[doc(hidden)]
    fn reply_slot(&mut self, _source: View) -> Option<*mut u8> {
        None
    }

    /// Opens `window` to the peer, or returns `None` if this link cannot do so for that memory.
    ///
    /// # Safety
    ///
    /// The window must stay valid until [`Link::revoke`], or until the link is quiesced.
    #[doc(hidden)]
    unsafe fn expose(&mut self, _window: View, _: Access) -> Result<Option<RemoteKey>, LinkError> {
        Ok(None)
    }

    /// Ends a remote key that the peer has finished with.
    #[doc(hidden)]
    fn revoke(&mut self, _remote_key: &RemoteKey) {}

    /// Stops honouring a remote key whose call has failed, and which the peer may still be using.
    /// Returns true if the window may now be reused. Either way the remote key is still to be
    /// revoked, once the peer has said that it has finished.
    #[doc(hidden)]
    fn retract(&mut self, _remote_key: &RemoteKey) -> bool {
        false
    }

    /// The peer's window in this process's address space, if the link shares memory. It holds
    /// `remote_key.len` bytes and is valid until the peer is told that this side has finished with
    /// it.
    #[doc(hidden)]
    fn map(&mut self, _remote_key: &RemoteKey) -> Result<Option<View>, LinkError> {
        Ok(None)
    }

    /// Whether [`Link::read`] and [`Link::write`] work, with no help from the peer's CPU.
    #[doc(hidden)]
    fn is_one_sided(&self) -> bool {
        false
    }

    /// Starts to fill `into`, at most a segment of a region, from the peer's window. `None` means
    /// that there is no room now.
    ///
    /// # Safety
    ///
    /// `into` must stay writable, and be left alone, until the ticket is done.
    #[doc(hidden)]
    unsafe fn read(&mut self, _: &RemoteKey, _offset: u64, _into: View) -> Started {
        Err(LinkError::Protocol("this link cannot read remote memory"))
    }

    /// Starts to write `from`, at most a segment of a region, to the peer's window. The peer sees
    /// the bytes with any frame that is sent after the ticket is done. `None` means that there is no
    /// room now.
    ///
    /// # Safety
    ///
    /// `from` must stay readable and unchanged until the ticket is done.
    #[doc(hidden)]
    unsafe fn write(&mut self, _: &RemoteKey, _offset: u64, _from: View) -> Started {
        Err(LinkError::Protocol("this link cannot write remote memory"))
    }
}

/// The result of starting a one-sided operation.
#[doc(hidden)]
pub type Started = Result<Option<Ticket>, LinkError>;
