//! The step language.
//!
//! A schedule means what it would do if each rank ran its steps one after another, with room for
//! one unreceived message between each ordered pair of ranks. A send meets the peer's next step
//! that takes something from this rank. The engine keeps that meaning while it cuts chunks into
//! segments and overlaps steps that share no chunk, so element `i` of a result may depend only on
//! element `i` of other chunks. A schedule does not depend on the count.

#![allow(missing_docs)]

use alloc::vec::Vec;
use core::ops::Range;

use super::Topology;
use crate::Rank;
use crate::call::Collective;

/// The scratch chunks that a schedule may use at their full size. One that is
/// [packed](Schedule::packed_blocks) or [asks for more](Schedule::scratch_chunks) gets shorter
/// slices.
pub const MAX_SCRATCH_CHUNKS: u32 = 2;

/// All that a schedule may depend on.
#[derive(Clone, Copy, Debug)]
pub struct Shape<'a> {
    pub collective: Collective,
    /// The rank whose steps are wanted.
    pub rank: Rank,
    /// The root, or 0.
    pub root: Rank,
    /// Whether this rank's input and output overlap. Ranks may differ in this, so it must not
    /// change what they send each other.
    pub in_place: bool,
    /// Whether partial results are wider than elements, so that only scratch can hold them.
    pub has_wide_partials: bool,
    pub topology: &'a Topology,
}

impl Shape<'_> {
    /// The one name for the memory of `chunk`: in place, an input chunk may be an output chunk.
    pub fn canonical(&self, chunk: Chunk) -> Chunk {
        let (Chunk::Input(index), true) = (chunk, self.in_place) else { return chunk };
        match (self.collective.has_input_blocks(), self.collective.has_output_blocks()) {
            (false, true) => Chunk::Output(self.rank),
            (true, false) if index == self.rank => Chunk::Output(0),
            (true, false) => chunk,
            _ => Chunk::Output(index),
        }
    }
}

/// An algorithm's unit of data.
///
/// A buffer with a block for each rank has those as its chunks, and the collective's other buffer
/// is chunk 0. Allreduce, reduce and broadcast cut both buffers into [`Schedule::parts`] chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Chunk {
    /// Part of the caller's input, which is never written under this name.
    Input(u32),
    Output(u32),
    /// The engine's own memory, unset at the start.
    Scratch(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    /// As much as this input or output chunk holds. In an even collective the rank need not have
    /// it.
    Of(Chunk),
    /// This many consecutive scratch chunks of a packed schedule.
    Blocks(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    Local(Chunk),
    /// The next message from a peer, reduced from where it arrives.
    Peer(Rank),
}

impl Operand {
    pub fn chunk(self) -> Option<Chunk> {
        if let Self::Local(chunk) = self { Some(chunk) } else { None }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Sends a chunk. With `put_into` it may be put straight into that output chunk of the peer's,
    /// as soon as its data is ready and the peer has made the call, whatever step the peer is at.
    /// In an uneven collective only a block's first owner may put it.
    Send { to: Rank, from: Chunk, size: Size, put_into: Option<u32> },
    /// Receives into a chunk. It `is_put` exactly when the send has `put_into`.
    Receive { from: Rank, into: Chunk, size: Size, is_put: bool },
    /// Copies a chunk. It does nothing when both are the same memory.
    Copy { from: Chunk, into: Chunk, size: Size },
    /// Reduces [`Schedule::operands`] from left to right, rounding once. At most two are input or
    /// output chunks, and a peer appears once. It is `last` when the result covers all ranks,
    /// and otherwise the result is *partial*: it may only be sent to a reduction, or reduced.
    Reduce { operands: Range<usize>, into: Chunk, size: Size, last: bool },
}

/// One rank's steps. It keeps its memory when it is built again.
#[derive(Clone, Debug, Default)]
pub struct Schedule {
    pub steps: Vec<Step>,
    pub operands: Vec<Operand>,
    /// For each of `operands`, whether it is a partial result rather than some rank's input.
    pub partials: Vec<bool>,
    /// The scratch chunks that it may use if it is not packed. The same on every rank.
    pub scratch_chunks: u32,
    /// The chunks that allreduce, reduce and broadcast cut their buffers into, else 1. The same on
    /// every rank.
    pub parts: u32,
    /// If not 0, the schedule is packed: all its chunks have one length, it may use this many
    /// scratch chunks, and one step may move a run of them. At most twice the number of ranks, and
    /// the same on every rank.
    pub packed_blocks: u32,
    /// Whether a put could harm this rank, so that all its data must go through slots.
    pub refuses_puts: bool,
    /// Whether its sends may run only a little ahead of its receives, so as to hold few slots.
    pub is_paced: bool,
    /// Whether a slice is one segment, so that what all ranks reduce together stays in their caches.
    /// The same on every rank.
    pub has_short_slices: bool,
}
