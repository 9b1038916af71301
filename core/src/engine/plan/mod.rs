//! A schedule, compiled into the form that the engine runs.
//!
//! A schedule lists one rank's steps in order, but running them strictly in that order would leave
//! the network idle during each reduction. So the compiler deals the steps into four queues: sends,
//! work (receives, copies and reductions), and, on a DPU, fetches from the host and stores to it.
//! Each queue runs in order. For each task the compiler finds the latest tasks of the other queues
//! that touch the same chunk, and the task waits only for those, and only for the same segment.
//!
//! A plan does not depend on the count, so it is compiled once for each kind of call.

mod cache;
mod compile;
mod lifetimes;
mod staging;

use alloc::vec::Vec;
use core::ops::Range;

pub use cache::{PlanCache, PlanId};

use crate::Rank;
use crate::schedule::{Chunk, Operand, Size};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    Send,
    Work,
    Fetch,
    Store,
}

/// For each [`Queue`], a number of its first tasks.
pub type Progress = [u32; 4];

#[derive(Clone, Debug)]
pub struct Task<A> {
    pub action: A,
    pub size: Size,
    /// What must be done with a segment before this task touches it.
    pub after: Progress,
}

#[derive(Clone, Copy, Debug)]
pub struct Outbound {
    pub to: Rank,
    /// The index of `to` in [`Plan::peers`].
    pub peer: usize,
    pub from: Chunk,
    pub put_into: Option<u32>,
    pub is_partial: bool,
    /// Nothing overwrites the source before the peer has taken it.
    pub allows_zero_copy: bool,
    /// The reduction that makes the source also writes it to the peer, if the peer's memory is
    /// mapped.
    pub is_fused: bool,
    /// The work up to the last task before it in the schedule that takes something from a peer.
    pub work_before: u32,
}

/// A copy from a peer is a receive. If it `is_put`, the data may be in place already.
#[derive(Clone, Debug)]
pub enum Work {
    Copy { from: Operand, into: Chunk, is_put: bool },
    Reduce(Reduce),
}

#[derive(Clone, Debug)]
pub struct Reduce {
    pub operands: Range<usize>,
    pub into: Chunk,
    pub last: bool,
    /// The sends that are fused with it.
    pub fused: Range<usize>,
}

/// A fetch or a store.
#[derive(Clone, Copy, Debug)]
pub struct StagedChunk {
    pub host: Chunk,
    pub scratch: Chunk,
}

#[derive(Clone, Copy, Debug)]
pub struct Peer {
    pub rank: Rank,
    /// An output chunk of this rank's that the peer may write early.
    pub writes: Option<u32>,
    /// Whether this rank may write some of the peer's output early.
    pub is_written: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub sends: Vec<Task<Outbound>>,
    pub work: Vec<Task<Work>>,
    pub fetches: Vec<Task<StagedChunk>>,
    pub stores: Vec<Task<StagedChunk>>,
    pub operands: Vec<Operand>,
    /// For each of `operands`, whether it is a partial result.
    pub partials: Vec<bool>,
    /// How many times as wide as an element a partial result is. Scratch chunks have room for that.
    pub partial_width: u64,
    /// Sorted by rank.
    pub peers: Vec<Peer>,
    /// The neighbour that must be told of the call, if its data does not tell it at once. The
    /// second is for a call that uses puts, whose data may wait for a CTS.
    pub announces_to: [Option<Rank>; 2],
    /// Whether any of `peers` writes or is written.
    pub has_puts: bool,
    pub refuses_puts: bool,
    pub is_paced: bool,
    pub parts: u32,
    pub is_packed: bool,
    /// The bytes of one chunk's elements in one frame.
    pub segment_bytes: u64,
    pub slice_segments: u32,
    /// The scratch memory that one slice uses, as a multiple of its length, and how many slices can
    /// have their own at once.
    pub bank_chunks: u64,
    pub banks: u64,
}

impl Plan {
    #[inline]
    pub fn slice_bytes(&self) -> u64 {
        self.segment_bytes * u64::from(self.slice_segments)
    }

    /// What the length of some elements is multiplied by, to give that of a value made from them.
    #[inline]
    pub fn width(&self, is_partial: bool) -> u64 {
        if is_partial { self.partial_width } else { 1 }
    }

    /// Whether `work` takes a frame from `rank`.
    pub fn takes_in(&self, work: &Work, rank: Rank) -> bool {
        match work {
            Work::Copy { from, .. } => *from == Operand::Peer(rank),
            Work::Reduce(reduce) => {
                self.operands[reduce.operands.clone()].contains(&Operand::Peer(rank))
            }
        }
    }

    pub fn sends_to(&self, rank: Rank) -> bool {
        self.sends.iter().any(|send| send.action.to == rank)
    }

    pub fn peer_index(&self, rank: Rank) -> Option<usize> {
        self.peers.binary_search_by_key(&rank, |peer| peer.rank).ok()
    }
}
