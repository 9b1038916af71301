//! What one rank passes to a collective, and where each part of its output must come from.

use outrigger::{Blocks, Operation, ReduceOp};
use outrigger_core::call::Collective::{self, *};

use super::buffers::Work;

const ROOT: usize = 0;

pub struct Layout {
    pub work: Work,
    /// Elements in the input.
    pub input: usize,
    /// The output, from start to end.
    pub output: Vec<Part>,
}

/// `count` elements from `offset` on in a rank's input, or in the reduction of all inputs.
pub struct Part {
    pub rank: Option<usize>,
    pub offset: usize,
    pub count: usize,
}

impl Layout {
    /// `count` is the elements in the larger buffer. If that holds blocks, `ranks` divides it.
    pub fn new(
        collective: Collective,
        op: ReduceOp,
        count: usize,
        rank: usize,
        ranks: usize,
    ) -> Self {
        let is_uneven = collective.is_uneven();
        let block = |index: usize| block_count(index % ranks, count / ranks, ranks, is_uneven);
        let blocks_from = |first: usize| (first..first + ranks).map(block);
        let blocks = |first| Blocks::packed(&Vec::from_iter(blocks_from(first)));
        let (previous, next) = ((rank + ranks - 1) % ranks, (rank + 1) % ranks);

        let work = match collective {
            Allreduce => Work::InPlace(Operation::allreduce(op)),
            Reduce => Work::InPlace(Operation::reduce(op, ROOT)),
            Broadcast => Work::InPlace(Operation::broadcast(ROOT)),
            Barrier => Work::InPlace(Operation::barrier()),
            Allgather => Work::Apart(Operation::allgather()),
            Allgatherv => Work::Apart(Operation::allgatherv(blocks(0))),
            ReduceScatter => Work::Apart(Operation::reduce_scatter(op)),
            ReduceScatterv => Work::Apart(Operation::reduce_scatterv(blocks(0), op)),
            Alltoall => Work::Apart(Operation::alltoall()),
            Alltoallv => Work::Apart(Operation::alltoallv(blocks(rank), blocks(rank))),
            Gather => Work::Apart(Operation::gather(ROOT)),
            Gatherv => Work::Apart(Operation::gatherv(blocks(0), ROOT)),
            Scatter => Work::Apart(Operation::scatter(ROOT)),
            Scatterv => Work::Apart(Operation::scatterv(blocks(0), ROOT)),
            _ => Work::Exchange {
                send: Operation::send(next, 0),
                receive: Operation::receive(previous, 0),
            },
        };

        let whole = |source| vec![Part { rank: source, offset: 0, count }];
        // This rank's block of an input whose blocks have the counts of `blocks_from(first)`.
        let own_block = |source, first| Part {
            rank: source,
            offset: blocks_from(first).take(rank).sum(),
            count: block(first + rank),
        };
        let input_of = |source| Part { rank: Some(source), offset: 0, count: block(source) };
        let (input, output) = match collective {
            Reduce if rank != ROOT => (count, whole(Some(rank))),
            Allreduce | Reduce => (count, whole(None)),
            Broadcast | Barrier => (count, whole(Some(ROOT))),
            Gather | Gatherv if rank != ROOT => (block(rank), Vec::new()),
            Allgather | Allgatherv | Gather | Gatherv => {
                (block(rank), (0..ranks).map(input_of).collect())
            }
            ReduceScatter | ReduceScatterv => (count, vec![own_block(None, 0)]),
            Scatter | Scatterv => {
                (if rank == ROOT { count } else { 0 }, vec![own_block(Some(ROOT), 0)])
            }
            Alltoall | Alltoallv => {
                (count, (0..ranks).map(|source| own_block(Some(source), source)).collect())
            }
            _ => (count, whole(Some(previous))),
        };
        Self { work, input, output }
    }
}

pub fn is_in_place(collective: Collective) -> bool {
    matches!(collective, Allreduce | Reduce | Broadcast | Barrier)
}

/// Whether its larger buffer holds a block for each rank.
pub fn has_blocks(collective: Collective) -> bool {
    collective.has_input_blocks() || collective.has_output_blocks()
}

/// In an uneven collective, every second block gives half of itself to the one before.
fn block_count(index: usize, mean: usize, ranks: usize, is_uneven: bool) -> usize {
    match (is_uneven && (index | 1) < ranks, index % 2) {
        (false, _) => mean,
        (true, 0) => mean + mean.div_ceil(2),
        (true, _) => mean / 2,
    }
}
