//! Which algorithm runs a call. Every rank must reach the same answer alone.

use super::Topology;
use crate::call::Call;
use crate::named::named_enum;

const FLAT_RANKS: u32 = 4;
const DIRECT_RANKS: u32 = 32;
const SMALL_BYTES_ON_HOST: u64 = 2 << 10;
const SMALL_BYTES_ON_NETWORK: u64 = 32 << 10;

named_enum! {
    /// A pattern of messages.
    #[non_exhaustive]
    pub enum Algorithm {
        /// Whole buffers go straight to the ranks that need the result.
        Flat = 0 => "flat",
        /// Each chunk goes straight to its owner, and from there to the ranks that need it.
        Direct = 1 => "direct",
        /// Partners at doubling distances exchange all that they have.
        RecursiveDoubling = 2 => "recursive_doubling",
        /// Chunks travel round a ring.
        Ring = 3 => "ring",
    }
}

/// The settings that bear on [`select`]. All ranks must have the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tuning {
    /// The algorithm to use wherever it applies.
    pub algorithm: Option<Algorithm>,
    /// Whether every element must be reduced in rank order and rounded once.
    pub reproducible: bool,
}

/// Chooses the algorithm for `call`, from values that all ranks share.
pub fn select(call: &Call, topology: &Topology, tuning: Tuning) -> Algorithm {
    use Algorithm::*;
    let allowed = |a: &Algorithm| !tuning.reproducible || matches!(a, Flat | Direct);
    let one_host = topology.hosts() == 1;
    let small = call.bytes() <= if one_host { SMALL_BYTES_ON_HOST } else { SMALL_BYTES_ON_NETWORK };
    tuning.algorithm.filter(allowed).unwrap_or(match topology.ranks() {
        ..=FLAT_RANKS if small => Flat,
        _ if tuning.reproducible => Direct,
        _ if small => RecursiveDoubling,
        ..=DIRECT_RANKS if one_host => Direct,
        _ => Ring,
    })
}
