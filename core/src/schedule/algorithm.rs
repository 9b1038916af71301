//! The algorithms' names, and the function that each name means for each collective.

use super::Chunk::{Input, Output};
use super::builder::Builder;
use super::grid::{Grid, Grouping};
use super::pattern::{Hops, Tree};
use super::{Schedule, Shape, Size};
use super::{allgather, allreduce, alltoall, barrier, broadcast};
use super::{gather, reduce, reduce_scatter, scatter};
use crate::call::Collective;
use crate::named::named_enum;

named_enum! {
    /// A pattern of messages.
    #[non_exhaustive]
    pub enum Algorithm {
        /// Whole buffers go straight to the ranks that need them.
        Flat = 0 => "flat",
        /// Each chunk goes straight to its owner, and from there to the ranks that need it.
        Direct = 1 => "direct",
        /// Partners at doubling distances swap all that they have reduced.
        RecursiveDoubling = 2 => "recursive_doubling",
        /// Chunks travel round a ring, or along a chain where there is a root.
        Ring = 3 => "ring",
        /// The bytes of a ring, in a logarithmic number of rounds.
        HalvingDoubling = 4 => "halving_doubling",
        /// Chunks stream along a tree.
        Tree = 5 => "tree",
        /// One message on each edge of a shallow tree.
        Knomial = 6 => "knomial",
        /// One message of many blocks to each of the ranks at doubling distances.
        Bruck = 7 => "bruck",
        /// Every pair of ranks swaps blocks in a round of its own.
        Pairwise = 8 => "pairwise",
        /// Inputs travel unreduced through few peers, to be reduced in rank order.
        GatherFold = 9 => "gather_fold",
        /// One rank of each host runs the latency algorithm for the host.
        Leaders = 10 => "leaders",
        /// [`Self::Direct`] inside hosts and [`Self::Ring`] between them.
        TwoLevelRing = 11 => "two_level_ring",
        /// [`Self::Direct`] inside hosts and [`Self::HalvingDoubling`] between them.
        TwoLevelHalvingDoubling = 12 => "two_level_halving_doubling",
        /// [`Self::Direct`] inside hosts and [`Self::Tree`] between them.
        TwoLevelTree = 13 => "two_level_tree",
    }
}

impl Algorithm {
    /// Whether `collective` has a schedule of this name.
    #[doc(hidden)]
    pub fn applies_to(self, collective: Collective) -> bool {
        self.recipe(collective).is_some()
    }

    /// Whether it reduces each element by one reduction over all ranks, in rank order.
    #[doc(hidden)]
    pub fn is_reproducible(self) -> bool {
        matches!(self, Self::Flat | Self::Direct | Self::GatherFold)
    }

    fn grouping(self) -> Grouping {
        match self {
            Self::Flat => Grouping::Star,
            Self::Direct => Grouping::Mesh,
            Self::Leaders => Grouping::Leaders,
            Self::TwoLevelRing | Self::TwoLevelHalvingDoubling | Self::TwoLevelTree => {
                Grouping::Hosts
            }
            _ => Grouping::Singles,
        }
    }

    #[rustfmt::skip]
    fn recipe(self, collective: Collective) -> Option<fn(&mut Builder)> {
        use Algorithm as A;
        use Collective::*;
        let algorithm = match self {
            A::TwoLevelRing => A::Ring,
            A::TwoLevelHalvingDoubling => A::HalvingDoubling,
            A::TwoLevelTree => A::Tree,
            other => other,
        };
        Some(match (collective, algorithm) {
            (Allreduce, A::Flat) => allreduce::flat,
            (Allreduce, A::RecursiveDoubling | A::Leaders) => allreduce::recursive_doubling,
            (Allreduce, A::Direct | A::Tree) => allreduce::tree,
            (Allreduce, A::Ring) => |b| allreduce::scatter_and_gather(b, Hops::Ring),
            (Allreduce, A::HalvingDoubling) => |b| allreduce::scatter_and_gather(b, Hops::Doubling),
            (Allreduce, A::GatherFold) => allreduce::gather_fold,

            (Reduce, A::Flat | A::Knomial | A::Leaders) => |b| reduce::up(b, Tree::Knomial),
            (Reduce, A::Direct | A::Tree) => |b| reduce::up(b, Tree::Binary),
            (Reduce, A::Ring) => |b| reduce::up(b, Tree::Chain),
            (Reduce, A::GatherFold) => reduce::gather_fold,

            (Broadcast, A::Flat | A::Knomial | A::Leaders) => |b| broadcast::down(b, Tree::Knomial),
            (Broadcast, A::Direct | A::Tree) => |b| broadcast::down(b, Tree::Binary),
            (Broadcast, A::Ring) => |b| broadcast::down(b, Tree::Chain),

            (Barrier, A::Flat | A::Direct) => barrier::flat,
            (Barrier, A::Bruck | A::Leaders) => barrier::dissemination,

            (Allgather | Allgatherv, A::Direct | A::Ring) => |b| allgather::forward(b, Hops::Ring),
            (Allgather | Allgatherv, A::HalvingDoubling) => |b| allgather::forward(b, Hops::Doubling),
            (Allgather, A::Bruck | A::Leaders) => allgather::bruck,

            (ReduceScatter | ReduceScatterv, A::Direct | A::Ring) => reduce_scatter::ring,
            (ReduceScatter, A::Bruck | A::Leaders) => reduce_scatter::recursive_halving,
            (ReduceScatter, A::GatherFold) => reduce_scatter::gather_fold,

            (Alltoall | Alltoallv, A::Direct) => alltoall::direct,
            (Alltoall | Alltoallv, A::Pairwise) => alltoall::pairwise,
            (Alltoall, A::Bruck) => alltoall::bruck,

            (Gather | Gatherv, A::Direct) | (Gather, A::Tree) => gather::relay,
            (Gather, A::Knomial | A::Leaders) => gather::packed,

            (Scatter | Scatterv, A::Direct) | (Scatter, A::Tree) => scatter::relay,
            (Scatter, A::Knomial | A::Leaders) => scatter::packed,
            _ => return None,
        })
    }
}

impl Schedule {
    /// Replaces the steps by those of `algorithm`, or of [`Algorithm::Direct`] if it does not
    /// [apply](Algorithm::applies_to). A tagged transfer has no steps.
    pub fn build(&mut self, algorithm: Algorithm, shape: &Shape) {
        let applies = algorithm.applies_to(shape.collective);
        let algorithm = if applies { algorithm } else { Algorithm::Direct };
        let b = &mut Builder::new(self, shape, Grid::new(algorithm.grouping(), shape));
        match algorithm.recipe(shape.collective) {
            None => {}
            Some(recipe) if b.grid.ranks > 1 => recipe(b),
            // A lone rank still reduces, since a logical operator turns its input into 0 or 1.
            Some(_) if shape.collective.reduces() => allreduce::flat(b),
            Some(_) => b.copy(Input(0), Output(0), Size::Of(Output(0))),
        }
    }
}
