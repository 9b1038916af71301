//! One collective at one size on one rank: its buffers, their inputs and the check of its results.

use outrigger::Result;
use outrigger_core::call::Collective;

use super::Arguments;
use super::buffers::{self, Buffers};
use super::layout::{self, Layout, Part};
use super::pattern::{Pattern, Reduction};

/// How far apart in the pattern the ranks' inputs start, where they share one.
const RANK_STRIDE: usize = 389;

pub struct Case {
    pub collective: Collective,
    pub buffers: Box<dyn Buffers>,
    /// The size of the larger buffer, after rounding to whole elements and blocks.
    pub bytes: usize,
    rank: usize,
    width: usize,
    parts: Vec<Part>,
    input: Pattern,
    /// The result, if the collective reduces.
    reduced: Option<Pattern>,
    /// Moves every pattern along, so that the last call's result is wrong for this one.
    turn: usize,
}

impl Case {
    pub fn new(
        arguments: &Arguments,
        collective: Collective,
        size: u64,
        rank: usize,
        ranks: usize,
    ) -> Result<Self> {
        let &Arguments { dtype, op, memory, .. } = arguments;
        let blocks = if layout::has_blocks(collective) { ranks } else { 1 };
        let count = (size as usize / dtype.size() / blocks).max(usize::from(size > 0)) * blocks;
        let Layout { work, input, output: parts } = Layout::new(collective, op, count, rank, ranks);
        let output = parts.iter().map(|part| part.count).sum();
        let reduction = collective.reduces().then_some(Reduction { dtype, op, ranks });
        Ok(Self {
            collective,
            buffers: buffers::allocate(dtype, memory, work, [input, output])?,
            bytes: count * dtype.size(),
            rank,
            width: dtype.size(),
            parts,
            input: reduction.map_or_else(|| Pattern::noise(dtype), |it| it.input(rank)),
            reduced: reduction.map(Reduction::result),
            turn: 0,
        })
    }

    /// Writes the input of the next call.
    pub fn rewrite(&mut self) {
        self.turn += 1;
        self.input.write(self.phase(Some(self.rank)), self.buffers.input());
    }

    /// Counts the wrong elements in the output of the last call.
    pub fn count_wrong(&mut self) -> usize {
        let (mut wrong, mut start) = (0, 0);
        for part in &self.parts {
            let pattern = self.reduced.as_ref().filter(|_| part.rank.is_none());
            let (phase, len) = (self.phase(part.rank) + part.offset, part.count * self.width);
            let found = &self.buffers.output()[start..][..len];
            wrong += pattern.unwrap_or(&self.input).count_wrong(phase, found);
            start += len;
        }
        wrong
    }

    /// Counts the elements that the last call changed in an input that is not its output.
    pub fn count_disturbed(&mut self) -> usize {
        match layout::is_in_place(self.collective) {
            true => 0,
            false => self.input.count_wrong(self.phase(Some(self.rank)), self.buffers.input()),
        }
    }

    fn phase(&self, rank: Option<usize>) -> usize {
        self.turn + rank.filter(|_| self.reduced.is_none()).map_or(0, |rank| rank * RANK_STRIDE)
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        arguments: Arguments,
    }

    /// Both ranks of a job of two, with the inputs of their first call.
    fn two_ranks(line: &str) -> [Case; 2] {
        let line =
            Line::parse_from(["perf", "--memory=private"].into_iter().chain(line.split(' ')));
        [0, 1].map(|rank| {
            let mut case =
                Case::new(&line.arguments, line.arguments.collectives[0], 64, rank, 2).unwrap();
            case.rewrite();
            case
        })
    }

    #[test]
    fn only_the_true_sum_passes() {
        let [mut first, mut second] = two_ranks("allreduce --dtype=u8");
        assert_eq!(first.count_wrong(), 64);
        for (sum, other) in first.buffers.output().iter_mut().zip(second.buffers.input()) {
            *sum += *other;
        }
        assert_eq!(first.count_wrong(), 0);
        first.buffers.output()[63] += 1;
        assert_eq!(first.count_wrong(), 1);
    }

    #[test]
    fn swapped_blocks_a_stale_output_and_a_changed_input_all_fail() {
        let [mut first, mut second] = two_ranks("allgather");
        let gathered = [&*first.buffers.input(), second.buffers.input()].concat();
        first.buffers.output().copy_from_slice(&gathered);
        assert_eq!((first.count_wrong(), first.count_disturbed()), (0, 0));

        first.buffers.output().rotate_left(32);
        assert_eq!(first.count_wrong(), 16);

        first.buffers.output().copy_from_slice(&gathered);
        first.rewrite();
        first.buffers.input()[0] ^= 1;
        assert_eq!((first.count_wrong(), first.count_disturbed()), (16, 1));
    }
}
