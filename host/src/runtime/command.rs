//! Turns a caller's operation and buffers into a command for the engine.

use outrigger_core::Rank;
use outrigger_core::call::{Call, Collective};
use outrigger_core::engine::{Command, Config, Extent, Refusal};
use outrigger_core::memory::Span;

use crate::data::Described;
use crate::{Error, ErrorKind, Operation, Result};

/// The tables of an uneven call's input and output, which its command points into.
pub type Tables = [Vec<Extent>; 2];

#[inline]
pub fn build(
    operation: &Operation,
    data: Described,
    config: &Config,
    tables: &mut Tables,
) -> Result<Command> {
    use Collective::*;
    let collective = operation.collective;
    let (dtype, mut spans, mut in_place) = match data {
        Described::One(dtype, span) => (dtype, [span, span], true),
        Described::Pair((input, _), (output, _)) if input != output => {
            return Err(invalid(
                operation,
                format!("the input is {input} but the output is {output}"),
            ));
        }
        Described::Pair(..) if collective == Broadcast => {
            return Err(invalid(operation, "it takes one buffer, not a pair"));
        }
        Described::Pair((dtype, input), (_, output)) => (dtype, [input, output], false),
    };
    let root = Rank::try_from(operation.root)
        .map_err(|_| invalid(operation, format!("there is no rank {}", operation.root)))?;

    // Away from the root, a gather or a scatter has only the rank's own block.
    let has_all = !collective.is_rooted() || root == config.rank();
    let has_blocks =
        [collective.has_input_blocks() && has_all, collective.has_output_blocks() && has_all];
    let mut extents = [Span::EMPTY; 2];
    let mut count = 0;
    let own_block;
    if collective.is_uneven() {
        for side in (0..2).filter(|&side| has_blocks[side]) {
            tables[side].clear();
            tables[side]
                .extend(operation.blocks[side].iter().flat_map(|blocks| blocks.extents(dtype)));
            extents[side] =
                Span::private(tables[side].as_ptr().cast(), size_of_val(&tables[side][..]));
        }
        check_blocks(operation, in_place, has_all)?;
        let own = tables[usize::from(has_blocks[1])]
            .get(config.rank() as usize)
            .copied()
            .unwrap_or_default();
        own_block = (own.offset(), own.bytes());
    } else {
        let side = match collective {
            Scatter if !has_all => 1,
            Receive => 1,
            _ => 0,
        };
        count = spans[side].len >> dtype.size().trailing_zeros();
        if has_blocks[side] || (in_place && has_blocks[1]) {
            count = per_rank(count, config.ranks()).map_err(|cause| invalid(operation, cause))?;
        }
        let bytes = count * dtype.size() as u64;
        own_block = (bytes.saturating_mul(config.rank().into()), bytes);
    }
    if in_place && has_blocks[0] != has_blocks[1] {
        // A block that does not fit is refused with the other blocks.
        spans[usize::from(has_blocks[0])] =
            spans[0].part(own_block.0, own_block.1).unwrap_or(Span::EMPTY);
    }
    if collective == Barrier {
        (spans, count, in_place) = ([Span::EMPTY; 2], 0, false);
    }

    let dtype = if collective == Barrier { crate::DataType::U8 } else { dtype };
    let call = Call::new(collective, dtype, count).with_op(operation.op).with_root(root);
    let mut command = Command::new(call, spans[0], spans[1]);
    (command.in_place, command.tag) = (in_place, operation.tag);
    [command.input_extents, command.output_extents] = extents;
    Ok(command)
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
    if has_all && written.is_some_and(|blocks| blocks.overlap()) {
        return Err(invalid(operation, "blocks that are written must not overlap"));
    }
    if in_place && operation.collective == Collective::Alltoallv && input != output {
        return Err(invalid(operation, "in place, the input and output blocks must be the same"));
    }
    Ok(())
}

#[cold]
pub fn refused(operation: &Operation, refusal: Refusal) -> Error {
    invalid(operation, refusal)
}

#[cold]
fn invalid(operation: &Operation, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidArgument, cause).during(operation.collective)
}
