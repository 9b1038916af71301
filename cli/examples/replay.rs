//! Makes the calls that `benches/peers/agree.py` wrote for this rank, and saves their outputs.
//!
//! `INPUTS/calls.RANK` has a line for each call: collective, type, operator, root, the counts of the
//! input and the output, then the counts of their blocks. `INPUTS/TYPE.RANK` holds the input.

use std::fs::{self, File};
use std::io::{Read, Write};

use outrigger::{Communicator, Element, Operation, ReduceOp};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const TAG: u64 = 7;

fn main() -> Result<()> {
    let [_, inputs, outputs] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: replay INPUTS OUTPUTS".into());
    };
    let world = Communicator::from_env()?;
    let rank = world.rank();
    let mut results = File::create(format!("{outputs}/results.{rank}"))?;
    for line in fs::read_to_string(format!("{inputs}/calls.{rank}"))?.lines() {
        let [collective, dtype, op, numbers @ ..] = &Vec::from_iter(line.split(' '))[..] else {
            return Err(format!("cannot read the call {line:?}").into());
        };
        let call = match *dtype {
            "i8" => call::<i8>,
            "i16" => call::<i16>,
            "i32" => call::<i32>,
            "i64" => call::<i64>,
            "u8" => call::<u8>,
            "u16" => call::<u16>,
            "u32" => call::<u32>,
            "u64" => call::<u64>,
            "f32" => call::<f32>,
            "f64" => call::<f64>,
            _ => return Err(format!("there is no type {dtype}").into()),
        };
        let op = ReduceOp::from_name(op).ok_or("there is no such operator")?;
        let numbers = numbers.iter().map(|text| Ok(text.parse()?)).collect::<Result<Vec<_>>>()?;
        let values = File::open(format!("{inputs}/{dtype}.{rank}"))?;
        results.write_all(&call(&world, collective, op, &numbers, values)?)?;
    }
    Ok(())
}

fn call<T: Element + Unpin>(
    world: &Communicator,
    collective: &str,
    op: ReduceOp,
    numbers: &[usize],
    mut values: File,
) -> Result<Vec<u8>> {
    let (rank, ranks) = (world.rank(), world.size());
    let (&[root, input_count, output_count], blocks) =
        numbers.split_first_chunk().ok_or("too few counts")?;
    let (sent, received) = blocks.split_at_checked(ranks).ok_or("too few blocks")?;
    let (mut input, mut output) = (vec![T::zeroed(); input_count], vec![T::zeroed(); output_count]);
    values.read_exact(bytemuck::cast_slice_mut(&mut input))?;

    let data = (&input, &mut output);
    match collective {
        "allreduce" => world.allreduce(data, op)?,
        "reduce" => world.reduce(data, op, root)?,
        "barrier" => world.barrier()?,
        "allgather" => world.allgather(data)?,
        "allgatherv" => world.allgatherv(data, received)?,
        "reduce_scatter" => world.reduce_scatter(data, op)?,
        "reduce_scatterv" => world.reduce_scatterv(data, sent, op)?,
        "alltoall" => world.alltoall(data)?,
        "alltoallv" => world.alltoallv(data, sent, received)?,
        "gather" => world.gather(data, root)?,
        "gatherv" => world.gatherv(data, received, root)?,
        "scatter" => world.scatter(data, root)?,
        "scatterv" => world.scatterv(data, sent, root)?,
        "broadcast" => {
            output = input;
            world.broadcast(&mut output, root)?;
        }
        "sendrecv" => {
            let receiving =
                world.start(&Operation::receive((rank + ranks - 1) % ranks, TAG), output);
            world.send(&input, (rank + 1) % ranks, TAG)?;
            output = receiving.wait().map_err(outrigger::Error::from)?;
        }
        _ => return Err(format!("there is no collective {collective}").into()),
    }
    Ok(bytemuck::cast_slice(&output).to_vec())
}
