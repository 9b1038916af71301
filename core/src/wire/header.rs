use bytemuck::{Pod, Zeroable};

use super::{Le32, Le64};
use crate::call::{Call, Collective};
use crate::named::named_enum;
use crate::reduce::{DataType, ReduceOp};

named_enum! {
    /// What a frame is for, and so what its [`Header::value`] and payload mean.
    #[non_exhaustive]
    pub enum FrameKind {
        /// A segment of a chunk. The value is the length of the whole chunk.
        Data = 1 => "data",
        /// Only the fingerprint, for the neighbour that compares it with its own.
        Announce = 2 => "announce",
        /// Clear to put. The payload is a remote key, or nothing. The value is the window's length.
        PutCts = 3 => "clear to put",
        /// Clear to send: a receive is posted. The value is its tag, and the sequence names it.
        TaggedCts = 4 => "tagged clear to send",
        /// A segment of a tagged transfer. The value is its tag, and the sequence names its
        /// receive.
        Tagged = 5 => "tagged",
        /// A call for the DPU to run.
        Descriptor = 6 => "descriptor",
        /// The DPU has finished a call.
        Completion = 7 => "completion",
        /// The DPU asks its host for a piece of a buffer.
        Fetch = 8 => "fetch",
        /// The host's answer to a fetch.
        Fetched = 9 => "fetched",
        /// The DPU hands its host a piece of the output. The value is its offset.
        Store = 10 => "store",
        /// One or both tables of blocks for the descriptor before it.
        Extents = 11 => "extents",
        /// The sender wants a request ahead of each send to it from now on.
        Probe = 12 => "probe",
        /// Request to send: a send is posted. The value is its tag.
        TaggedRts = 13 => "tagged request to send",
        /// A send or a receive was refused. The value is its tag, and the sequence how many were.
        Refused = 14 => "refused",
        /// As `PutCts`, from a rank that copies through no slots and so offers longer segments.
        ZeroCopyCts = 15 => "clear to put in long segments",
        /// A channel's first frame. This kind and those after it are never shown to an engine.
        Open = 64 => "open",
        /// Only returns credit.
        Credit = 65 => "credit",
        /// Asks for the credit that is owed.
        CreditRequest = 66 => "credit request",
        /// Request to send the large frames of the collective that the sequence names.
        Rts = 67 => "request to send",
        /// Clear to send them.
        Cts = 68 => "clear to send",
        /// A channel's last frame.
        Close = 69 => "close",
    }
}

/// A [`Call`] as bytes. Two ranks agree exactly when their fingerprints are equal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Fingerprint {
    collective: u8,
    dtype: u8,
    op: u8,
    offloaded: u8,
    root: Le32,
    count: Le64,
}

impl Fingerprint {
    /// Stands in the sequence for a collective that was refused. It is no call's fingerprint.
    pub(crate) const REFUSED: Self =
        Self { collective: u8::MAX, ..Self::of(&Call::new(Collective::Barrier, DataType::U8, 0)) };

    /// The fingerprint of `call`.
    #[inline]
    pub const fn of(call: &Call) -> Self {
        Self {
            collective: call.collective as u8,
            dtype: call.dtype as u8,
            op: call.op as u8,
            offloaded: call.offloaded as u8,
            root: Le32::new(call.root),
            count: Le64::new(call.count),
        }
    }

    /// The call, or `None` if these bytes name none.
    pub fn parse(&self) -> Option<Call> {
        Some(Call {
            collective: Collective::from_code(self.collective)?,
            dtype: DataType::from_code(self.dtype)?,
            op: ReduceOp::from_code(self.op)?,
            offloaded: (self.offloaded <= 1).then_some(self.offloaded == 1)?,
            root: self.root.get(),
            count: self.count.get(),
        })
    }
}

/// Leads every frame. A link carries its 32 bytes without reading them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    /// A [`FrameKind`] code.
    #[doc(hidden)]
    pub kind: u8,
    /// How many more of the receiver's frames on this channel have been taken. Engines ignore it.
    #[doc(hidden)]
    pub credit: u8,
    /// The sender's number for the channel, on a link that communicators share. Engines ignore it.
    #[doc(hidden)]
    pub channel: [u8; 2],
    /// The call's number in its communicator's sequence. It wraps.
    #[doc(hidden)]
    pub sequence: Le32,
    /// The call that this frame belongs to.
    #[doc(hidden)]
    pub fingerprint: Fingerprint,
    /// See [`FrameKind`].
    #[doc(hidden)]
    pub value: Le64,
}

impl Header {
    /// A header with no fingerprint. The [`FrameKind`] says what the two numbers mean.
    #[doc(hidden)]
    #[inline]
    pub fn new(kind: FrameKind, sequence: u32, value: u64) -> Self {
        let (sequence, value) = (Le32::new(sequence), Le64::new(value));
        Self { kind: kind as u8, sequence, value, ..Self::default() }
    }
}

// Leaves half a cache line for a link's own fields and a small payload.
const _: () = assert!(size_of::<Header>() == 32);
