//! Which algorithm runs a call. Every rank must reach the same answer alone.
//!
//! The first row that fits wins. The size is that of the whole buffer for allreduce, reduce and
//! broadcast, and of one block otherwise. A job has two levels if it has several hosts and some
//! have several ranks. It then gets the name in brackets, or the `two_level` form.
//!
//! | Collective | When | Algorithm |
//! |---|---|---|
//! | allreduce, reduce, broadcast, barrier | small, on up to 4 ranks, or 8 on one host | `flat` (`leaders`) |
//! | allreduce | small | `recursive_doubling` (`leaders`) |
//! | reduce, broadcast | small | `knomial` (`leaders`) |
//! | barrier | otherwise | `bruck` (`leaders`) |
//! | allreduce | on 2 ranks, up to 32 KiB on one host and 1 MiB on two | `flat` |
//! | reduce | on 2 ranks of one host | `flat` |
//! | allreduce, reduce, broadcast | one host of up to 32 ranks | `direct` |
//! | allreduce, reduce, broadcast | a share of 256 KiB or more | `ring` |
//! | allreduce | up to 3 ranks, or 3 hosts with two levels | `ring` |
//! | allreduce | a share of 4 KiB or more, unless it averages integers or halves on more than 128 ranks (with two levels, hosts) | `halving_doubling` |
//! | allreduce, reduce, broadcast | otherwise | `tree` |
//!
//! Small is up to 2 KiB on one host and 16 KiB on several. A share is the size divided by the
//! ranks, or with two levels by the hosts and by the fewest ranks that a host has.
//!
//! | Collective | When | Algorithm |
//! |---|---|---|
//! | reduce_scatter | packed | `bruck` (`leaders`) |
//! | alltoall | packed | `bruck` |
//! | allgather | packed, and up to 256 KiB in all | `bruck` (`leaders`) |
//! | gather, scatter | packed, and up to 256 KiB in all | `knomial` (`leaders`) |
//! | allgather(v), reduce_scatter(v) | one host of up to 32 ranks, or up to 8 hosts of one rank | `direct` |
//! | allgather | blocks of 256 KiB or more | `ring` |
//! | allgather(v) | otherwise | `halving_doubling` |
//! | reduce_scatter(v) | otherwise | `ring` |
//! | alltoall(v), gather, scatter | up to 32 ranks | `direct` |
//! | alltoall(v) | otherwise | `pairwise` |
//! | gather, scatter | otherwise | `tree` |
//! | gatherv, scatterv | always | `direct` |
//!
//! Blocks are packed when there are more than 8 ranks and a block has up to 256 B on one host, or 1
//! KiB on several.

use super::Algorithm::{self, *};
use super::Topology;
use crate::call::{Call, Collective};
use crate::reduce::partial_width;

/// Up to this many ranks, a small message is sent to all at once, on one host and on a network.
/// On one host another frame costs little, and another round may have to wait for a core.
const FLAT_RANKS: (u32, u32) = (8, 4);
/// Up to this many ranks, a rank may talk to every other.
const DIRECT_RANKS: u32 = 32;
/// Up to this many ranks, packing blocks saves too few messages to pay for its copies.
const UNPACKED_RANKS: u32 = 8;
/// Up to this many ranks or hosts, no path round a ring is longer than in a tree.
const SHORT_RING: u32 = 3;
/// Up to this many ranks or hosts, scratch holds the wide partial sums of `halving_doubling` in
/// pieces that are still worth a message each.
const WIDE_HALVING_GROUPS: u32 = 128;

/// The largest message that a latency algorithm takes, on one host and on a network.
const SMALL_BYTES: (u64, u64) = (2 << 10, 16 << 10);
/// The largest allreduce that two ranks simply swap, on one host and on a network. That sends no
/// more than a ring, in one hop, but each reduces all of it.
const SWAPPED_BYTES: (u64, u64) = (32 << 10, 1 << 20);
/// The largest block that is packed with others, on one host and on a network.
const SMALL_BLOCK_BYTES: (u64, u64) = (256, 1 << 10);
/// The most that is packed where an unpacked algorithm also has few peers.
const PACKED_BYTES: u64 = 256 << 10;
/// The largest message that one rank gathers from all others to reduce.
const GATHER_FOLD_BYTES: u64 = 2 << 10;
/// The smallest chunk that is worth a message of its own.
const CHUNK_BYTES: u64 = 4 << 10;
/// The smallest chunk that hides the latency of a ring's many hops.
const RING_CHUNK_BYTES: u64 = 256 << 10;

/// The settings that bear on [`select`]. All ranks must have the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tuning {
    /// The algorithm to use wherever it applies.
    pub algorithm: Option<Algorithm>,
    /// Whether every element must be reduced in rank order and rounded once.
    pub reproducible: bool,
}

impl Tuning {
    /// These two, with any other setting at its default.
    pub const fn new(algorithm: Option<Algorithm>, reproducible: bool) -> Self {
        Self { algorithm, reproducible }
    }
}

/// Chooses the algorithm for `call`, from values that all ranks share.
pub fn select(call: &Call, topology: &Topology, tuning: Tuning) -> Algorithm {
    use Collective::*;
    let ordered = tuning.reproducible && call.collective.reduces();
    let allowed = |algorithm: &Algorithm| {
        algorithm.applies_to(call.collective) && (algorithm.is_reproducible() || !ordered)
    };
    if let Some(algorithm) = tuning.algorithm.filter(allowed) {
        return algorithm;
    }
    let facts = Facts::new(call, topology);
    match call.collective {
        // One copies while the other reduces, which shares the work with half the copies.
        Reduce if facts.one_host && facts.ranks == 2 => Flat,
        Allreduce | Reduce if ordered => facts.ordered(),
        Allreduce => facts.allreduce(),
        Reduce | Broadcast => facts.rooted(),
        Barrier => facts.latency(Bruck),

        Allgather if facts.packs_all() => facts.by_level(Bruck, Leaders),
        Allgather | Allgatherv if facts.is_direct() => Direct,
        Allgather if facts.bytes >= RING_CHUNK_BYTES => facts.by_level(Ring, TwoLevelRing),
        Allgather | Allgatherv => facts.by_level(HalvingDoubling, TwoLevelHalvingDoubling),

        ReduceScatter if facts.packs() && ordered => GatherFold,
        ReduceScatter if facts.packs() => facts.by_level(Bruck, Leaders),
        ReduceScatter | ReduceScatterv if ordered || facts.is_direct() => Direct,
        ReduceScatter | ReduceScatterv => facts.by_level(Ring, TwoLevelRing),

        Alltoall if facts.packs() => Bruck,
        Alltoall | Alltoallv if facts.ranks > DIRECT_RANKS => Pairwise,

        Gather | Scatter if facts.packs_all() => facts.by_level(Knomial, Leaders),
        Gather | Scatter if facts.ranks > DIRECT_RANKS => facts.by_level(Tree, TwoLevelTree),

        Alltoall | Alltoallv | Gather | Gatherv | Scatter | Scatterv | Send | Receive => Direct,
    }
}

struct Facts {
    /// The message, or one block of it.
    bytes: u64,
    ranks: u32,
    one_host: bool,
    /// Whether there are several hosts and some have several ranks.
    two_level: bool,
    /// The length of a ring: hosts if there are two levels, else ranks.
    groups: u32,
    /// The chunk of an allreduce on that ring.
    chunk_bytes: u64,
    has_wide_partials: bool,
}

impl Facts {
    fn new(call: &Call, topology: &Topology) -> Self {
        let (ranks, hosts) = (topology.ranks(), topology.hosts());
        let two_level = 1 < hosts && hosts < ranks;
        let (groups, columns) =
            if two_level { (hosts, topology.fewest_per_host) } else { (ranks, 1) };
        let bytes = if call.collective == Collective::Barrier { 0 } else { call.bytes() };
        let chunk_bytes = bytes / u64::from(groups * columns).max(1);
        let has_wide_partials = partial_width(call.dtype, call.op) > 1;
        let one_host = hosts == 1;
        Self { bytes, ranks, one_host, two_level, groups, chunk_bytes, has_wide_partials }
    }

    fn allreduce(&self) -> Algorithm {
        if self.is_within(SMALL_BYTES) {
            self.latency(RecursiveDoubling)
        } else if self.ranks == 2 && self.is_within(SWAPPED_BYTES) {
            Flat
        } else if self.is_mapped() {
            Direct
        } else if self.groups <= SHORT_RING || self.chunk_bytes >= RING_CHUNK_BYTES {
            self.by_level(Ring, TwoLevelRing)
        } else if self.chunk_bytes >= CHUNK_BYTES
            && (!self.has_wide_partials || self.groups <= WIDE_HALVING_GROUPS)
        {
            self.by_level(HalvingDoubling, TwoLevelHalvingDoubling)
        } else {
            self.by_level(Tree, TwoLevelTree)
        }
    }

    fn rooted(&self) -> Algorithm {
        if self.is_within(SMALL_BYTES) {
            self.latency(Knomial)
        } else if self.is_mapped() {
            Direct
        } else if self.chunk_bytes >= RING_CHUNK_BYTES {
            self.by_level(Ring, TwoLevelRing)
        } else {
            self.by_level(Tree, TwoLevelTree)
        }
    }

    fn ordered(&self) -> Algorithm {
        if self.is_flat() && self.is_within(SMALL_BYTES) {
            Flat
        } else if self.bytes <= GATHER_FOLD_BYTES {
            GatherFold
        } else {
            Direct
        }
    }

    fn latency(&self, logarithmic: Algorithm) -> Algorithm {
        self.by_level(if self.is_flat() { Flat } else { logarithmic }, Leaders)
    }

    fn by_level(&self, one_level: Algorithm, two_level: Algorithm) -> Algorithm {
        if self.two_level { two_level } else { one_level }
    }

    fn is_within(&self, (on_host, on_network): (u64, u64)) -> bool {
        self.bytes <= if self.one_host { on_host } else { on_network }
    }

    fn is_flat(&self) -> bool {
        self.ranks <= if self.one_host { FLAT_RANKS.0 } else { FLAT_RANKS.1 }
    }

    fn is_mapped(&self) -> bool {
        self.one_host && self.ranks <= DIRECT_RANKS
    }

    /// Whether blocks should go straight to the ranks that need them.
    fn is_direct(&self) -> bool {
        self.is_mapped() || (!self.two_level && self.ranks <= UNPACKED_RANKS)
    }

    fn packs(&self) -> bool {
        self.ranks > UNPACKED_RANKS && self.is_within(SMALL_BLOCK_BYTES)
    }

    fn packs_all(&self) -> bool {
        self.packs() && self.bytes * u64::from(self.ranks) <= PACKED_BYTES
    }
}
