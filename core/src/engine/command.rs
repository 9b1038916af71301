use bytemuck::{Pod, Zeroable};

use super::MAX_IN_FLIGHT;
use crate::Rank;
use crate::call::Call;
use crate::link::Geometry;
use crate::memory::Span;
use crate::reduce::{DataType, ReduceOp};
use crate::wire::Le64;

/// Where a command's buffers are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Location {
    /// In this process's address space.
    Local,
    /// In a host's memory, reached through [`Transport::stage`](super::Transport::stage). Of
    /// the command's spans only the lengths count.
    Staged,
    /// With a DPU that runs the call. This engine only checks that the ranks agree on it.
    Offloaded,
}

/// The stripes of a collective that one of several engines runs: `index`, `index + of`, and so on.
/// A stripe is [`Geometry::slice_bytes`] of each chunk, however an engine then cuts it up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    /// The first stripe.
    pub index: u16,
    /// How many engines share the collective.
    pub of: u16,
}

impl Share {
    /// Every stripe.
    pub const ALL: Self = Self { index: 0, of: 1 };
}

/// Where one rank's block lies in a buffer of an uneven collective.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Extent {
    offset: Le64,
    len: Le64,
}

impl Extent {
    /// `len` bytes at `offset`.
    pub const fn new(offset: u64, len: u64) -> Self {
        Self { offset: Le64::new(offset), len: Le64::new(len) }
    }

    /// Bytes from the start of the buffer.
    pub const fn offset(self) -> u64 {
        self.offset.get()
    }

    /// The length in bytes.
    pub const fn bytes(self) -> u64 {
        self.len.get()
    }
}

/// A call and its memory, as plain data.
///
/// A buffer that the rank does not use is [`Span::EMPTY`]. A send has only an input, and a receive
/// only an output. A broadcast is in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Command {
    /// What all ranks agree on.
    pub call: Call,
    /// What is read.
    pub input: Span,
    /// What is written.
    pub output: Span,
    /// Whether the two are the same memory, or the smaller is this rank's block of the larger.
    /// Otherwise they must not overlap.
    pub in_place: bool,
    /// One [`Extent`] for each rank if the input has uneven blocks. It is always in this process.
    #[doc(hidden)]
    pub input_extents: Span,
    /// The same for the output.
    #[doc(hidden)]
    pub output_extents: Span,
    /// Whether the output's table directly follows the input's, in the same allocation.
    #[doc(hidden)]
    pub has_joined_extents: bool,
    #[doc(hidden)]
    pub tag: u64,
    /// Unless it is 0, what an offloaded receive [tells](super::Engine::take_receive_id) its sender.
    #[doc(hidden)]
    pub receive_id: u64,
    #[doc(hidden)]
    pub location: Location,
    #[doc(hidden)]
    pub share: Share,
    /// Smaller segments than the engine's, on which the DPUs have agreed for this collective.
    pub(crate) geometry: Option<Geometry>,
}

impl Command {
    /// A call from `input` to a separate `output`.
    #[inline]
    pub const fn new(call: Call, input: Span, output: Span) -> Self {
        Self {
            call,
            input,
            output,
            in_place: false,
            input_extents: Span::EMPTY,
            output_extents: Span::EMPTY,
            has_joined_extents: false,
            tag: 0,
            receive_id: 0,
            location: Location::Local,
            share: Share::ALL,
            geometry: None,
        }
    }

    /// A call whose input and output are both all of `data`.
    #[inline]
    pub const fn in_place(call: Call, data: Span) -> Self {
        Self { in_place: true, ..Self::new(call, data, data) }
    }
}

/// Why a command was not accepted. The engine is unharmed. Lengths are in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Refusal {
    /// [`MAX_IN_FLIGHT`] calls are unfinished.
    #[error("{MAX_IN_FLIGHT} calls are in flight already; wait for one")]
    TooMany,
    /// The operator is not defined on the type.
    #[error("{op} is for integers, and the type is {dtype}")]
    Operator { op: ReduceOp, dtype: DataType },
    /// The root or peer is not a rank.
    #[error("there is no rank {rank} in a communicator of {ranks}")]
    NoSuchRank { rank: Rank, ranks: u32 },
    /// A rank named itself as the peer of a transfer.
    #[error("a rank cannot send to or receive from itself")]
    OwnPeer,
    /// The count does not fit in memory.
    #[error("a count of {count} overflows the address space")]
    Overflow { count: u64 },
    /// The input or the output has the wrong length.
    #[error("the {buffer} has {actual} elements and needs {needed}")]
    Length { buffer: &'static str, actual: u64, needed: u64 },
    /// A buffer's table does not have one block for each rank.
    #[error("the {buffer} has {actual} counts for {ranks} ranks")]
    Blocks { buffer: &'static str, actual: u64, ranks: u32 },
    /// A block is not whole elements inside its buffer.
    #[error("the block for rank {rank} does not fit in the {buffer}")]
    Block { buffer: &'static str, rank: Rank },
    /// The rank's block for itself has one length in the input and another in the output.
    #[error("this rank sends itself {input} elements but expects {output}")]
    OwnBlock { input: u64, output: u64 },
    /// The command's memory, location or share is not one that this engine can use.
    #[error("{0}")]
    Unusable(&'static str),
}
