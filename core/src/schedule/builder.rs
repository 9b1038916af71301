//! Shorthand for writing steps, and the phases inside a group that the algorithms share.

use core::ops::Range;

use super::Chunk::{Input, Output, Scratch};
use super::Operand::{Local, Peer};
use super::Size::Of;
use super::grid::Grid;
use super::{Chunk, MAX_SCRATCH_CHUNKS, Operand, Schedule, Shape, Size, Step};
use crate::Rank;
use crate::call::Collective;

/// The size of any one chunk, where all have the same.
pub const BLOCK: Size = Of(Input(0));

/// The size of a run of scratch chunks in a packed schedule.
pub fn blocks(count: u32) -> Size {
    if count == 1 { BLOCK } else { Size::Blocks(count) }
}

/// Appends one rank's steps to a schedule.
pub struct Builder<'a> {
    pub schedule: &'a mut Schedule,
    pub grid: Grid<'a>,
    pub in_place: bool,
    pub has_wide_partials: bool,
    collective: Collective,
}

impl<'a> Builder<'a> {
    pub fn new(schedule: &'a mut Schedule, shape: &Shape, grid: Grid<'a>) -> Self {
        schedule.steps.clear();
        schedule.operands.clear();
        schedule.partials.clear();
        schedule.scratch_chunks = MAX_SCRATCH_CHUNKS;
        (schedule.parts, schedule.packed_blocks, schedule.refuses_puts) = (1, 0, false);
        (schedule.is_paced, schedule.has_short_slices) = (false, false);
        let Shape { in_place, has_wide_partials, collective, .. } = *shape;
        Self { schedule, grid, in_place, has_wide_partials, collective }
    }

    /// Where a reduction towards output chunk `index` puts its result: there, if it fits.
    pub fn accumulator(&self, index: u32, scratch: u32, last: bool) -> Chunk {
        if self.has_wide_partials && !last { Scratch(scratch) } else { Output(index) }
    }

    pub fn send(&mut self, to: Rank, from: Chunk, size: Size) {
        self.send_or_put(to, from, size, None);
    }

    pub fn send_or_put(&mut self, to: Rank, from: Chunk, size: Size, put_into: Option<u32>) {
        self.schedule.steps.push(Step::Send { to, from, size, put_into });
    }

    pub fn receive(&mut self, from: Rank, into: Chunk, size: Size) {
        self.schedule.steps.push(Step::Receive { from, into, size, is_put: false });
    }

    pub fn receive_output(&mut self, from: Rank, index: u32, is_put: bool) {
        let into = Output(index);
        self.schedule.steps.push(Step::Receive { from, into, size: Of(into), is_put });
    }

    pub fn copy(&mut self, from: Chunk, into: Chunk, size: Size) {
        self.schedule.steps.push(Step::Copy { from, into, size });
    }

    /// Each operand comes with whether it is a partial result.
    pub fn reduce(
        &mut self,
        operands: impl IntoIterator<Item = (Operand, bool)>,
        into: Chunk,
        size: Size,
        last: bool,
    ) {
        let start = self.schedule.operands.len();
        for (operand, is_partial) in operands {
            self.schedule.operands.push(operand);
            self.schedule.partials.push(is_partial);
        }
        let operands = start..self.schedule.operands.len();
        self.schedule.steps.push(Step::Reduce { operands, into, size, last });
    }

    /// Sends the final value of an output chunk, which the peer [accepts](Self::accept).
    pub fn deliver(&mut self, to: Rank, index: u32) {
        let own = self.collective.has_output_blocks() && index == self.grid.me;
        let from = if own { Input(0) } else { Output(index) };
        self.send_or_put(to, from, Of(from), self.may_put(self.grid.me, index).then_some(index));
    }

    /// Receives the final value of an output chunk.
    pub fn accept(&mut self, from: Rank, index: u32) {
        self.receive_output(from, index, self.may_put(from, index));
    }

    fn may_put(&self, sender: Rank, index: u32) -> bool {
        !self.collective.is_uneven() || sender == index
    }

    /// Sends input chunk `index(local_rank)` to the rank that serves each of `local_ranks`, for its
    /// [`Self::reduce_group`].
    pub fn contribute(&mut self, local_ranks: Range<u32>, index: impl Fn(u32) -> u32) {
        for local_rank in self.grid.other_local_ranks_in(local_ranks) {
            let chunk = Input(index(local_rank));
            self.send(self.grid.member(local_rank), chunk, Of(chunk));
        }
    }

    /// Reduces the group's input chunks `index` in rank order, and then a message from each of
    /// `others`, which may be a partial result. Returns where the result is: with nothing to add,
    /// it stays in the input.
    pub fn reduce_group(
        &mut self,
        index: u32,
        others: impl IntoIterator<Item = (Rank, bool)>,
        into: Chunk,
        last: bool,
    ) -> Chunk {
        let (grid, mine) = (self.grid, Input(index));
        let mut others = others.into_iter().peekable();
        if grid.size == 1 && others.peek().is_none() && !last {
            return mine;
        }
        let operand = |(rank, is_partial)| {
            (if rank == grid.me { Local(mine) } else { Peer(rank) }, is_partial)
        };
        let inputs = grid.members().map(|member| (member, false));
        let size = Of(if matches!(into, Output(_)) { into } else { mine });
        self.reduce(inputs.chain(others).map(operand), into, size, last);
        into
    }

    /// The rank that serves each of `local_ranks` gives output chunk `index(local_rank)` to all its
    /// local peers.
    pub fn share(&mut self, local_ranks: Range<u32>, index: impl Fn(u32) -> u32) {
        let grid = self.grid;
        let has_all = (self.collective == Collective::Broadcast).then_some(grid.root);
        if let Some(local_rank) = grid.my_local_rank_in(&local_ranks) {
            for peer in grid.local_peers().filter(|&peer| Some(peer) != has_all) {
                self.deliver(peer, index(local_rank));
            }
        }
        if Some(grid.me) != has_all {
            for local_rank in grid.other_local_ranks_in(local_ranks).rev() {
                self.accept(grid.member(local_rank), index(local_rank));
            }
        }
    }

    /// Copies every input block to scratch, starting with those of this rank's group.
    pub fn pack_input(&mut self) {
        for (slot, rank) in (0..).zip(self.grid.ranks_in(self.grid.group, self.grid.groups)) {
            self.copy(Input(rank), Scratch(slot), BLOCK);
        }
    }

    /// Copies every block from scratch, in the order of [`Self::pack_input`], to the output.
    pub fn unpack_output(&mut self) {
        for (slot, rank) in (0..).zip(self.grid.ranks_in(self.grid.group, self.grid.groups)) {
            self.copy(Scratch(slot), Output(rank), BLOCK);
        }
    }
}
