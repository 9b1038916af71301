//! Allreduce.
//!
//! A final chunk may be put early without a race: whatever its receiver did with that chunk before
//! went into the final value, and so is over.

use core::convert::identity;

use super::Chunk::{Input, Output};
use super::Operand::{Local, Peer};
use super::Size::Of;
use super::builder::{BLOCK, Builder};
use super::pattern::{Hops, Tree, doubling};
use super::{broadcast, reduce};

/// Every rank sends its input to all, and reduces all inputs in rank order.
pub fn flat(b: &mut Builder) {
    b.grid.local_peers().for_each(|peer| b.send(peer, Input(0), BLOCK));
    b.reduce_group(0, None, Output(0), true);
}

/// Each group's leader reduces the group's inputs. Leaders at doubling distances then swap and
/// reduce what they have, with the lower group's sum first so that both get the same bits. Groups
/// past the largest power of two hand their sum to a partner beforehand and get the result from it.
pub fn recursive_doubling(b: &mut Builder) {
    let grid = b.grid;
    let paired = 1 << grid.groups.ilog2();
    b.contribute(0..1, identity);
    if grid.local_rank == 0 && grid.group >= paired {
        let partner = grid.peer(grid.group - paired);
        let sum = b.reduce_group(0, None, b.accumulator(0, 0, false), false);
        b.send(partner, sum, BLOCK);
        b.accept(partner, 0);
    } else if grid.local_rank == 0 {
        let extra = Some(grid.group + paired).filter(|&extra| extra < grid.groups);
        let handed = extra.map(|extra| (grid.peer(extra), grid.size_of(extra) > 1));
        let mut sum = b.reduce_group(0, handed, b.accumulator(0, 0, paired == 1), paired == 1);
        for distance in doubling(paired) {
            let (other, last) = (grid.group ^ distance, 2 * distance == paired);
            let has_reduced =
                |group| distance > 1 || grid.size_of(group) > 1 || group + paired < grid.groups;
            let own = (Local(sum), has_reduced(grid.group));
            let theirs = (Peer(grid.peer(other)), has_reduced(other));
            b.send(grid.peer(other), sum, BLOCK);
            sum = b.accumulator(0, 0, last);
            let operands = if grid.group < other { [own, theirs] } else { [theirs, own] };
            b.reduce(operands, sum, BLOCK, last);
        }
        extra.into_iter().for_each(|extra| b.deliver(grid.peer(extra), 0));
    }
    b.share(0..1, identity);
}

/// Each column takes a chunk, reduces it up a binary tree of groups, and passes the result down
/// again.
///
/// With one group this is the direct algorithm: rank `j` reduces chunk `j` of all inputs in rank
/// order and writes it to all outputs, which the engine does in one pass over mapped memory.
pub fn tree(b: &mut Builder) {
    let grid = b.grid;
    let (column, parent) = (grid.local_rank, Tree::Binary.parent(grid));
    b.schedule.parts = grid.columns;
    b.schedule.has_short_slices = grid.is_one_host();
    b.contribute(0..grid.columns, identity);
    if column < grid.columns {
        let (below, last) = (Tree::Binary.sums_from_below(grid), parent.is_none());
        let sum = b.reduce_group(column, below, b.accumulator(column, 0, last), last);
        if let Some(parent) = parent {
            b.send(grid.peer(parent), sum, Of(Output(column)));
            b.accept(grid.peer(parent), column);
        }
        Tree::Binary.children(grid).for_each(|child| b.deliver(grid.peer(child), column));
    }
    b.share(0..grid.columns, identity);
}

/// Reduce-scatter, then allgather. Each group owns a chunk on each column. Partial sums hop towards
/// the owner, and the result hops back along the same paths. A group sends twice the message less
/// its own share, which is the least possible.
pub fn scatter_and_gather(b: &mut Builder, hops: Hops) {
    let grid = b.grid;
    if grid.groups == 1 {
        return tree(b);
    }
    let (column, columns) = (grid.local_rank, grid.columns);
    let part = |distance, column| grid.behind(distance) * columns + column;
    b.schedule.parts = grid.groups * columns;
    // A sum that is passed on at once takes turns with the next. Any other needs a chunk to wait
    // in.
    let waiting = hops.waiting_sums(grid.groups);
    let scratch = |distance| if distance < waiting { distance } else { waiting + distance % 2 };
    if b.has_wide_partials {
        b.schedule.scratch_chunks += waiting;
    }

    for distance in (1..grid.groups).rev() {
        let hop = hops.ending_at(distance);
        // The group's inputs join a chunk when the group first handles it.
        let starts_sent = hops.is_leaf(distance, grid.groups);
        let starts_kept = hops.is_longest(distance, grid.groups);
        let (sent, kept) = (part(distance, column), part(distance - hop, column));
        if starts_sent {
            b.contribute(0..columns, |column| part(distance, column));
        }
        if column < columns {
            let held = b.accumulator(sent, scratch(distance), false);
            let sum = if starts_sent { b.reduce_group(sent, None, held, false) } else { held };
            b.send(grid.peer(grid.behind(hop)), sum, Of(Output(sent)));
        }
        if starts_kept {
            b.contribute(0..columns, |column| part(distance - hop, column));
        }
        if column < columns {
            let (from, last) = (grid.peer(grid.ahead(hop)), distance == 1);
            let is_partial = !starts_sent || grid.size_of(grid.ahead(hop)) > 1;
            let [held, sum] =
                [false, last].map(|last| b.accumulator(kept, scratch(distance - hop), last));
            if starts_kept {
                b.reduce_group(kept, Some((from, is_partial)), sum, last);
            } else {
                let operands = [(Local(held), true), (Peer(from), is_partial)];
                b.reduce(operands, sum, Of(Output(kept)), last);
            }
        }
    }

    b.share(0..columns, |column| part(0, column));
    for distance in 1..grid.groups {
        let hop = hops.ending_at(distance);
        if column < columns {
            b.deliver(grid.peer(grid.ahead(hop)), part(distance - hop, column));
            b.accept(grid.peer(grid.behind(hop)), part(distance, column));
        }
        b.share(0..columns, |column| part(distance, column));
    }
}

/// Rank 0 gathers all inputs, reduces them in rank order and broadcasts the result.
pub fn gather_fold(b: &mut Builder) {
    reduce::gather_fold(b);
    broadcast::down(b, Tree::Knomial);
}
