//! In reproducible mode the bits are those of a plain loop over the ranks, however they were moved.

use outrigger::{Buffer, ReduceOp, bf16};

use crate::world::World;

/// Values so far apart in size that any other order of addition rounds differently.
fn value(rank: usize, index: usize) -> f32 {
    let rng = &mut fastrand::Rng::with_seed((rank * 1009 + index % 1009) as u64);
    (rng.f32() - 0.5) * 2f32.powi(rng.i32(-12..12))
}

#[test]
fn sums_equal_a_plain_loop_at_every_size_and_offset() {
    for world in World::of_every_kind(5) {
        world.set("OUTRIGGER_REPRODUCIBLE", 1).run(|world| {
            let in_order = |index| {
                (1..world.size()).fold(value(0, index), |sum, rank| sum + value(rank, index))
            };
            let (own, sums): (Vec<_>, Vec<_>) =
                (0..1009).map(|index| (value(world.rank(), index), in_order(index))).unzip();
            for (start, count) in [(0, 1), (3, 100), (17, 5000), (1, 150_000)] {
                let part =
                    |period: &[f32]| period.repeat(count / 1009 + 2)[start..start + count].to_vec();
                let mut data = Buffer::from_slice(&part(&own)).unwrap();
                world.allreduce(&mut data, ReduceOp::Sum).unwrap();
                assert!(data[..] == part(&sums), "allreduce of {count}");

                let mut data = part(&own);
                world.reduce(&mut data, ReduceOp::Sum, 3).unwrap();
                assert!(
                    data == part(if world.rank() == 3 { &sums } else { &own }),
                    "reduce of {count}"
                );

                let mut block = vec![0.0; count];
                world.reduce_scatter((&part(&own).repeat(5), &mut block), ReduceOp::Sum).unwrap();
                assert!(block == part(&sums), "reduce_scatter of {count}");
            }
        });
    }
}

#[test]
fn bf16_rounds_once() {
    for world in World::of_every_kind(3) {
        world.set("OUTRIGGER_REPRODUCIBLE", 1).run(|world| {
            for count in [1, 70_000] {
                let mut data = vec![bf16::from_f32([256.0, 1.0, 1.0][world.rank()]); count];
                world.allreduce(&mut data, ReduceOp::Sum).unwrap();
                assert!(data.iter().all(|sum| sum.to_f32() == 258.0), "{count} elements");
            }
        });
    }
}
