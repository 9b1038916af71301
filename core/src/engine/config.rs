use super::tagged::STAGED_SEGMENTS;
use crate::Rank;
use crate::call::Collective;
use crate::link::Geometry;
use crate::schedule::{MAX_SCRATCH_CHUNKS, Topology, Tuning};

/// A reduction may need two staged operands and a third chunk for its result.
const STAGED_CHUNKS: u32 = 3;

/// One slice is finished while the next begins.
const SCRATCH_BANKS: usize = 2;

/// How an engine is set up. All but the rank must be the same on every rank.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    pub(super) rank: Rank,
    pub(super) topology: Topology,
    pub(super) geometry: Geometry,
    /// How algorithms are chosen.
    pub tuning: Tuning,
    /// The least chunk that is put straight into its receiver's output, which costs one more
    /// message.
    #[doc(hidden)]
    pub put_from_bytes: u64,
    /// The segment of a call in which no rank copies through slots, if that is to be longer than the
    /// geometry's. The links must carry such frames.
    #[doc(hidden)]
    pub zero_copy_segment_bytes: u64,
    /// Whether commands may be [staged](super::Location::Staged).
    #[doc(hidden)]
    pub stages: bool,
    /// Whether a transfer whose peer has closed stays posted, for the engine's owner to judge by
    /// [`Engine::closed_peers`](super::Engine::closed_peers). Otherwise it is a fault.
    #[doc(hidden)]
    pub outlives_peers: bool,
    /// Where the count of collectives starts.
    #[doc(hidden)]
    pub calls_before: u64,
}

impl Config {
    /// A segment has at least this much for each rank, so that a packed message fits in one.
    #[doc(hidden)]
    pub const SEGMENT_BYTES_PER_RANK: usize = 16;

    /// The defaults, or `None` if `rank` is not in `topology` or the segments are too small for it.
    pub fn new(rank: Rank, topology: Topology, geometry: Geometry) -> Option<Self> {
        let ranks = topology.ranks();
        let fits = geometry.segment_bytes() >= Self::SEGMENT_BYTES_PER_RANK * ranks as usize;
        (rank < ranks && ranks <= crate::MAX_RANKS && fits).then(|| Self {
            rank,
            topology,
            geometry,
            tuning: Tuning::default(),
            put_from_bytes: 64 << 10,
            zero_copy_segment_bytes: 0,
            stages: false,
            outlives_peers: false,
            calls_before: 0,
        })
    }

    /// This engine's rank.
    #[inline]
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn ranks(&self) -> u32 {
        self.topology.ranks()
    }

    /// How chunks are cut up.
    #[inline]
    pub fn geometry(&self) -> Geometry {
        self.geometry
    }

    /// The scratch memory that the engine needs, whatever the size of the messages.
    pub fn scratch_bytes(&self) -> usize {
        self.collective_scratch_bytes(self.geometry) + 2 * self.transfer_scratch_bytes()
    }

    /// The least chunk of `collective` that is put. On one host that spares an allreduce a whole pass
    /// and lets a broadcast's root share the copying, so it pays much sooner.
    pub(super) fn least_put_bytes(&self, collective: Collective) -> u64 {
        const SOONER: u64 = 8;
        let gains = matches!(collective, Collective::Allreduce | Collective::Broadcast);
        self.put_from_bytes / if gains && self.topology.hosts() == 1 { SOONER } else { 1 }
    }

    pub(super) fn scratch_chunks(&self) -> u32 {
        MAX_SCRATCH_CHUNKS + if self.stages { STAGED_CHUNKS } else { 0 }
    }

    /// The most that a collective needs when it is cut up by `geometry`.
    #[doc(hidden)]
    pub fn collective_scratch_bytes(&self, geometry: Geometry) -> usize {
        SCRATCH_BANKS * self.scratch_chunks() as usize * geometry.slice_bytes()
    }

    /// What staged sends need, and staged receives again.
    pub(super) fn transfer_scratch_bytes(&self) -> usize {
        if self.stages { STAGED_SEGMENTS * self.geometry.segment_bytes() } else { 0 }
    }
}
