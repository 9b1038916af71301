//! This machine's ranks against a daemon of another architecture.

use std::process::Command;

use fastrand::Rng;
use outrigger::{Buffer, Communicator, Element, ReduceOp, bf16, f16};

use crate::support::*;

/// Every reduction's result as bytes, on inputs whose sums and products round.
fn results(world: &Communicator) -> Vec<(String, Vec<u8>)> {
    let rng = &mut Rng::with_seed(world.rank() as u64);
    // From subnormal halves up to hundreds, with both signs.
    let real = |rng: &mut Rng| (rng.f64() - 0.5) * 2f64.powi(rng.i32(-24..10));
    let floats = [ReduceOp::Sum, ReduceOp::Prod, ReduceOp::Avg, ReduceOp::Min, ReduceOp::Max];
    [
        reduce(world, &floats, || f16::from_f64(real(rng))),
        reduce(world, &floats, || bf16::from_f64(real(rng))),
        reduce(world, &floats, || real(rng) as f32),
        reduce(world, &floats, || real(rng)),
        reduce(world, ReduceOp::ALL, || rng.i8(..)),
        reduce(world, ReduceOp::ALL, || rng.u16(..)),
        reduce(world, ReduceOp::ALL, || rng.i32(..)),
        reduce(world, ReduceOp::ALL, || rng.u64(..)),
    ]
    .concat()
}

fn reduce<T: Element>(
    world: &Communicator,
    ops: &[ReduceOp],
    mut element: impl FnMut() -> T,
) -> Vec<(String, Vec<u8>)> {
    let counts = [3, 70_001 / size_of::<T>()];
    let inputs = counts.map(|count| Vec::from_iter((0..count).map(|_| element())));
    let cases = ops.iter().flat_map(|&op| inputs.iter().map(move |input| (op, input)));
    let run = |(op, input): (ReduceOp, &Vec<T>)| {
        let mut data = Buffer::from_slice(input).unwrap();
        world.allreduce(&mut data, op).unwrap();
        (format!("{op} of {} {}", data.len(), T::TYPE), bytemuck::cast_slice(&data).to_vec())
    };
    cases.map(run).collect()
}

#[test]
#[ignore = "needs an aarch64 dpu_server and an emulator, as the command in $FOREIGN_DAEMON"]
fn a_foreign_daemon_gives_the_same_bits() {
    let line = std::env::var("FOREIGN_DAEMON").expect("FOREIGN_DAEMON is not set");
    let mut words = line.lines();
    let mut command = Command::new(words.next().unwrap());
    command.args(words).args(["2", "--listen", "127.0.0.1", "--port", "0"]);
    let (foreign, native) = (Daemon::run(&mut command), Daemon::start("2", &[]));
    let (arm, ours) = (foreign.address, native.address);

    for variables in [UNMAPPED, MAPPED] {
        let variables = [variables, &[("OUTRIGGER_SEGMENT_SIZE", "4096")]].concat();
        let expected = each(&join(&[ours; 3], &variables), results).remove(0);
        for daemons in [[arm; 3], [arm, ours, arm]] {
            for rank in each(&join(&daemons, &variables), results) {
                for (actual, expected) in rank.iter().zip(&expected) {
                    assert!(actual == expected, "{} differs with {variables:?}", expected.0);
                }
            }
        }
        println!("{} reductions are identical with {variables:?}", expected.len());
    }
    assert!(foreign.status().totals.calls > 0);
}
