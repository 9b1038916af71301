//! A call's buffers on one rank.

use std::ops::Range;

use outrigger_core::Rank;
use outrigger_core::call::Collective;
use outrigger_core::engine::{Command, Extent, Location};
use outrigger_core::memory::{RegionId, Span};

use crate::chance::Dice;
use crate::memory::{Memory, POISON, REGISTERED, SHARED};
use crate::task::Task;

pub struct Operands {
    pub command: Command,
    /// The input and the output, in one allocation.
    memory: Memory,
    /// What `memory` must hold when the call is complete.
    expected: Vec<u8>,
    _tables: Vec<Extent>,
}

/// One buffer, and the blocks in it.
#[derive(Clone)]
struct Side {
    whole: Range<u64>,
    blocks: Vec<Extent>,
}

impl Side {
    /// Lays blocks out from `start` on. Uneven ones may have gaps, and lie in reverse order.
    fn new(start: u64, lengths: Vec<u64>, is_listed: bool, dice: &mut Dice) -> Self {
        let gap = if is_listed { dice.pick(&[0, 8]) } else { 0 };
        let total: u64 = lengths.iter().map(|len| len + gap).sum();
        let (is_reversed, mut offset) = (is_listed && dice.one_in(2), 0);
        let location = |len| {
            offset += len + gap;
            Extent::new(if is_reversed { total - offset } else { offset - len }, len)
        };
        Self { whole: start..start + total, blocks: lengths.into_iter().map(location).collect() }
    }

    fn block(&self, index: usize) -> Range<usize> {
        let start = (self.whole.start + self.blocks[index].offset()) as usize;
        start..start + self.blocks[index].bytes() as usize
    }

    fn only(&self, index: usize) -> Self {
        let block = self.block(index);
        let blocks = vec![Extent::new(0, block.len() as u64)];
        Self { whole: block.start as u64..block.end as u64, blocks }
    }
}

impl Operands {
    pub fn new(task: &Task, rank: Rank, ranks: u32, dice: &mut Dice) -> Self {
        let (collective, size) = (task.call.collective, task.call.dtype.size() as u64);
        let (receivers, senders) = (task.receivers(rank, ranks), task.senders(rank, ranks));
        let has_blocks = [collective.has_input_blocks(), collective.has_output_blocks()];
        let is_listed = has_blocks.map(|has_blocks| has_blocks && collective.is_uneven());
        let lengths = receivers.iter().map(|&to| task.count(rank, to) * size).collect();
        let mut input = Side::new(0, lengths, is_listed[0], dice);
        let lengths = senders.iter().map(|from| task.count(from[0], rank) * size).collect();
        let mut output = Side::new(input.whole.end + 64, lengths, is_listed[1], dice);
        let mut memory = Memory::new(output.whole.end, SHARED);

        let has_both = !receivers.is_empty() && !senders.is_empty();
        let in_place = collective == Collective::Broadcast
            || (has_both && task.may_be_in_place() && dice.one_in(2));
        match has_blocks {
            _ if !in_place => {}
            [false, true] => input = output.only(rank as usize),
            [true, false] => output = input.only(rank as usize),
            _ => output = input.clone(),
        }
        for (index, &to) in receivers.iter().enumerate() {
            task.fill(&mut memory.bytes()[input.block(index)], &[rank], to);
        }
        let mut expected = memory.bytes().to_vec();
        for (index, from) in senders.iter().enumerate() {
            task.fill(&mut expected[output.block(index)], from, rank);
        }

        let mut regions = [dice.pick(&[SHARED, SHARED, RegionId::PRIVATE]); 2];
        if !in_place && dice.one_in(4) {
            regions[dice.index(2)] = dice.pick(&[RegionId::PRIVATE, REGISTERED]);
        }
        let span = |Side { whole, .. }: &Side, region| Span {
            region,
            ..memory.view().span.part(whole.start, whole.end - whole.start).unwrap()
        };
        let mut command =
            Command::new(task.call, span(&input, regions[0]), span(&output, regions[1]));
        (command.in_place, command.tag) = (in_place, task.tag);
        command.location = if task.call.offloaded { Location::Offloaded } else { Location::Local };
        let mut tables = [input.blocks, output.blocks];
        tables
            .iter_mut()
            .zip(is_listed)
            .filter(|(_, is_listed)| !is_listed)
            .for_each(|(table, _)| table.clear());
        let (first, tables) = (tables[0].len(), tables.concat());
        [command.input_extents, command.output_extents] =
            [0..first, first..tables.len()].map(|at| {
                Span::private(
                    tables.as_ptr().wrapping_add(at.start).cast(),
                    size_of_val(&tables[at]),
                )
            });
        // With an odd number of ranks, each table has a frame of its own.
        command.has_joined_extents = is_listed == [true; 2] && first.is_multiple_of(2);
        Self { command, memory, expected, _tables: tables }
    }

    /// The first byte that is wrong, in the output or anywhere else.
    pub fn first_error(&mut self) -> Option<usize> {
        let bytes = self.memory.bytes();
        (*bytes != self.expected)
            .then(|| bytes.iter().zip(&self.expected).take_while(|(is, due)| is == due).count())
    }

    /// Does what an owner may do with memory that it has been given back.
    pub fn reuse(&mut self) {
        self.memory.check_guards();
        self.memory.bytes().fill(POISON);
        self.expected.fill(POISON);
    }
}
