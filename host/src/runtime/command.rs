//! Turns a caller's operation and buffers into a command for the engine.

use outrigger_core::Rank;
use outrigger_core::call::{Call, Collective};
use outrigger_core::engine::{Command, Config, Extent};
use outrigger_core::memory::Span;

use crate::data::Described;
use crate::{DataType, Error, ErrorKind, Operation, Result};

/// The tables of an uneven call's input and output, which its command points into. They lie end to
/// end, so that one frame can take both to a DPU.
pub type Tables = Vec<Extent>;

#[inline(always)]
pub fn build(
    operation: &Operation,
    data: Described,
    config: &Config,
    tables: &mut Tables,
) -> Result<Command> {
    let collective = operation.collective;
    let (dtype, input, output, in_place) = match data {
        _ if collective == Collective::Barrier => (DataType::U8, Span::EMPTY, Span::EMPTY, false),
        Described::One(dtype, span) => (dtype, span, span, true),
        Described::Pair((dtype, _), (other, _))
            if dtype != other || collective == Collective::Broadcast =>
        {
            return Err(unfit_pair(operation, dtype, other));
        }
        Described::Pair((dtype, input), (_, output)) => (dtype, input, output, false),
    };
    let Ok(root) = Rank::try_from(operation.root) else {
        return Err(refused(operation, format_args!("there is no rank {}", operation.root)));
    };
    let root = match (operation.is_from_any, config.ranks()) {
        (false, _) => root,
        (true, 1) => return Err(refused(operation, "there is no other rank to receive from")),
        // Any peer will do for the checks.
        (true, ranks) => (config.rank() + 1) % ranks,
    };
    let counted = if collective == Collective::Receive { output } else { input };
    let count = counted.len >> dtype.size().trailing_zeros();
    let call = Call::new(collective, dtype, count).with_op(operation.op).with_root(root);
    let mut command = Command::new(call, input, output);
    (command.in_place, command.tag) = (in_place, operation.tag);
    if collective.has_input_blocks() || collective.has_output_blocks() {
        divide(&mut command, operation, config, tables)?;
    }
    Ok(command)
}

/// Finds the count of a block, or fills the tables, and in place finds this rank's own block.
#[inline(always)]
fn divide(
    command: &mut Command,
    operation: &Operation,
    config: &Config,
    tables: &mut Tables,
) -> Result<()> {
    let Command { call: Call { collective, dtype, root, .. }, in_place, .. } = *command;
    let mut spans = [command.input, command.output];
    // Away from the root, a gather or a scatter has only the rank's own block.
    let has_all = !collective.is_rooted() || root == config.rank();
    let has_blocks =
        [collective.has_input_blocks() && has_all, collective.has_output_blocks() && has_all];
    let own_block = if collective.is_uneven() {
        check_blocks(operation, in_place, has_all)?;
        [command.input_extents, command.output_extents] =
            fill(tables, operation, has_blocks, dtype);
        command.has_joined_extents = has_blocks == [true; 2];
        command.call.count = 0;
        // The own block matters only to a call with one table.
        tables.get(config.rank() as usize).copied().unwrap_or_default()
    } else {
        let side = usize::from(collective == Collective::Scatter && !has_all);
        let mut count = spans[side].len >> dtype.size().trailing_zeros();
        if has_blocks[side] || (in_place && has_blocks[1]) {
            count = per_rank(count, config.ranks()).map_err(|cause| refused(operation, cause))?;
        }
        command.call.count = count;
        let bytes = command.call.bytes();
        Extent::new(bytes.saturating_mul(config.rank().into()), bytes)
    };
    if in_place && has_blocks[0] != has_blocks[1] {
        // A block that does not fit is refused with the other blocks.
        let own = spans[0].part(own_block.offset(), own_block.bytes());
        spans[usize::from(has_blocks[0])] = own.unwrap_or(Span::EMPTY);
        [command.input, command.output] = spans;
    }
    Ok(())
}

#[inline(never)]
fn fill(
    tables: &mut Tables,
    operation: &Operation,
    wanted: [bool; 2],
    dtype: DataType,
) -> [Span; 2] {
    tables.clear();
    let ranges = [0, 1].map(|side| {
        let (start, blocks) = (tables.len(), operation.blocks[side].iter());
        tables.extend(blocks.filter(|_| wanted[side]).flat_map(|blocks| blocks.extents(dtype)));
        start..tables.len()
    });
    ranges.map(|range| match size_of_val(&tables[range.clone()]) {
        0 => Span::EMPTY,
        len => Span::private(tables.as_ptr().wrapping_add(range.start).cast(), len),
    })
}

#[cold]
fn unfit_pair(operation: &Operation, input: DataType, output: DataType) -> Error {
    match input == output {
        true => refused(operation, "it takes one buffer, not a pair"),
        false => {
            refused(operation, format_args!("the input is {input} but the output is {output}"))
        }
    }
}

fn per_rank(count: u64, ranks: u32) -> Result<u64, String> {
    match count.is_multiple_of(ranks.into()) {
        true => Ok(count / u64::from(ranks)),
        false => Err(format!("{count} elements do not divide among {ranks} ranks")),
    }
}

fn check_blocks(operation: &Operation, in_place: bool, has_all: bool) -> Result<()> {
    let [input, output] = &operation.blocks;
    let written =
        output.as_ref().or(input.as_ref().filter(|_| in_place && operation.collective.reduces()));
    if has_all && written.is_some_and(|blocks| blocks.overlap) {
        return Err(refused(operation, "blocks that are written must not overlap"));
    }
    if in_place && operation.collective == Collective::Alltoallv && input != output {
        return Err(refused(operation, "in place, the input and output blocks must be the same"));
    }
    Ok(())
}

#[cold]
pub fn refused(operation: &Operation, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidArgument, cause).during(operation.collective)
}
