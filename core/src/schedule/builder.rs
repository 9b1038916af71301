//! Shorthand for writing steps.

use super::{Chunk, Operand, Schedule, Shape, Size, Step};
use crate::Rank;

/// Appends one rank's steps to a schedule.
pub(super) struct Builder<'a> {
    pub schedule: &'a mut Schedule,
    pub me: Rank,
    pub ranks: u32,
}

impl<'a> Builder<'a> {
    pub fn new(schedule: &'a mut Schedule, shape: &Shape) -> Self {
        schedule.steps.clear();
        schedule.operands.clear();
        (schedule.parts, schedule.packed_blocks, schedule.refuses_placement) = (1, 0, false);
        Self { schedule, me: shape.rank, ranks: shape.topology.ranks() }
    }

    /// Every other rank, starting after this one so that no rank is everyone's first.
    pub fn others(&self) -> impl DoubleEndedIterator<Item = Rank> + use<> {
        let (me, ranks) = (self.me, self.ranks);
        (1..ranks).map(move |distance| (me + distance) % ranks)
    }

    pub fn send(&mut self, to: Rank, from: Chunk) {
        self.schedule.steps.push(Step::Send { to, from, size: Size::Of(from), lands: None });
    }

    pub fn deliver(&mut self, to: Rank, part: u32) {
        let from = Chunk::Output(part);
        self.schedule.steps.push(Step::Send { to, from, size: Size::Of(from), lands: Some(part) });
    }

    pub fn accept(&mut self, from: Rank, part: u32) {
        let into = Chunk::Output(part);
        self.schedule.steps.push(Step::Receive { from, into, size: Size::Of(into), placed: true });
    }

    pub fn fold(&mut self, operands: impl IntoIterator<Item = Operand>, into: Chunk, last: bool) {
        let start = self.schedule.operands.len() as u32;
        self.schedule.operands.extend(operands);
        let operands = start..self.schedule.operands.len() as u32;
        self.schedule.steps.push(Step::Fold { operands, into, size: Size::Of(into), last });
    }

    pub fn fold_all(&mut self, mine: Chunk, into: Chunk) {
        let me = self.me;
        let operand = |rank| if rank == me { Operand::Local(mine) } else { Operand::Peer(rank) };
        self.fold((0..self.ranks).map(operand), into, true);
    }
}
