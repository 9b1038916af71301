//! Averages do not overflow, and no rank's floating-point mode changes a result.

#![allow(unsafe_code)]

use std::ops::RangeInclusive;

use fastrand::Rng;
use outrigger::{Blocks, Buffer, Communicator, Element, ReduceOp, Transport, bf16, f16};
use outrigger_core::call::Collective;
use outrigger_core::schedule::Algorithm;

use crate::world::World;

/// Elements before the inputs repeat. It is prime, so that a misplaced segment shows.
const PERIOD: usize = 61;

#[test]
fn the_f16_average_of_10000_is_10000() {
    let (tcp, shm) = (World::new(8).over(Transport::Tcp), World::new(16).over(Transport::Shm));
    for (world, count) in [(tcp, 1 << 20), (shm, 4)] {
        let averages = world.run(|world| {
            let mut data = vec![f16::from_f32(10_000.0); count];
            world.allreduce(&mut data, ReduceOp::Avg).unwrap();
            data
        });
        assert!(averages.concat() == vec![f16::from_f32(10_000.0); world.ranks * count]);
    }
}

#[test]
fn the_u8_average_of_100_and_200_is_150() {
    for world in World::of_every_kind(2) {
        let averages = world.run(|world| {
            let mut data = vec![[100u8, 200][world.rank()]];
            world.allreduce(&mut data, ReduceOp::Avg).unwrap();
            data[0]
        });
        assert_eq!(averages, [150; 2]);
    }
}

#[test]
fn averages_of_the_largest_values_are_right_with_every_algorithm() {
    let reductions = Collective::ALL.iter().filter(|collective| collective.reduces());
    for (turn, &algorithm) in Algorithm::ALL.iter().enumerate() {
        let collectives = Vec::from_iter(reductions.clone().filter(|&&c| algorithm.applies_to(c)));
        if collectives.is_empty() {
            continue;
        }
        // The types are dealt out to the kinds of job, differently for each algorithm.
        for (kind, world) in World::of_every_kind(3 + turn % 3).into_iter().enumerate() {
            let checks = Vec::from_iter(CHECKS.iter().skip((turn + kind) % 4).step_by(4));
            let world = world.set("OUTRIGGER_ALGO", algorithm).set("OUTRIGGER_SEGMENT_SIZE", 1024);
            let wrong = world.run(|world| {
                let wrong =
                    |&&it| Vec::from_iter(checks.iter().flat_map(|check| check(&world, it)));
                Vec::from_iter(collectives.iter().flat_map(wrong))
            });
            assert_eq!(wrong.concat(), [""; 0], "{world:?}");
        }
    }
}

macro_rules! integer {
    ($int:ty) => {
        |world, it| {
            check(world, it, <$int>::MIN.into()..=<$int>::MAX.into(), |s, n| (s / n) as $int)
        }
    };
}

/// Averages one type, and describes the result if it is wrong.
type Check = fn(&Communicator, Collective) -> Option<String>;

/// Floats have eight significant bits and the highest exponents, so that every sum is exact.
const CHECKS: [Check; 12] = [
    integer!(i8),
    integer!(i16),
    integer!(i32),
    integer!(i64),
    integer!(u8),
    integer!(u16),
    integer!(u32),
    integer!(u64),
    |world, it| check(world, it, -255..=255, |s, n| f16::from_f32(mean(s, n, 8) as f32)),
    |world, it| check(world, it, -255..=255, |s, n| bf16::from_f32(mean(s, n, 120) as f32)),
    |world, it| check(world, it, -255..=255, |s, n| mean(s, n, 120) as f32),
    |world, it| check(world, it, -255..=255, |s, n| mean(s, n, 1016)),
];

fn mean(sum: i128, ranks: i128, exponent: i32) -> f64 {
    sum as f64 / ranks as f64 * 2f64.powi(exponent)
}

/// Averages some of the whole `numbers`. `mean` makes an element of a sum and its divisor.
fn check<T: Element + PartialEq>(
    world: &Communicator,
    collective: Collective,
    numbers: RangeInclusive<i128>,
    mean: impl Fn(i128, i128) -> T,
) -> Option<String> {
    let (me, ranks) = (world.rank(), world.size());
    let number = |rank: usize, index: usize| match index {
        0 => *numbers.start(),
        1 => *numbers.end(),
        _ => Rng::with_seed((rank * PERIOD + index) as u64).i128(numbers.clone()),
    };
    let sum = |index| (0..ranks).map(|rank| number(rank, index)).sum();
    let own = Vec::from_iter((0..PERIOD).map(|index| mean(number(me, index), 1)));
    let means = Vec::from_iter((0..PERIOD).map(|index| mean(sum(index), ranks as i128)));
    let take = |period: &[T], start, count| {
        Vec::from_iter(period.iter().copied().cycle().skip(start).take(count))
    };

    let mut wrong = None;
    // The engine takes a shorter way when a small call is repeated.
    for count in [3, 3, 3000 / size_of::<T>()] {
        let step = usize::from(collective.is_uneven());
        let counts = Vec::from_iter((0..ranks).map(|rank| count + step * rank));
        let mut data = Buffer::from_slice(&take(&own, 0, counts.iter().sum())).unwrap();
        let mut block = vec![T::zeroed(); counts[me]];
        match collective {
            Collective::Allreduce => world.allreduce(&mut data, ReduceOp::Avg),
            Collective::Reduce => world.reduce(&mut data, ReduceOp::Avg, 1),
            Collective::ReduceScatter => world.reduce_scatter((&data, &mut block), ReduceOp::Avg),
            _ => world.reduce_scatterv((&data, &mut block), Blocks::packed(&counts), ReduceOp::Avg),
        }
        .unwrap();
        let is_right = match collective {
            Collective::Reduce if me != 1 => true,
            Collective::Allreduce | Collective::Reduce => data[..] == take(&means, 0, data.len()),
            _ => block == take(&means, counts[..me].iter().sum(), counts[me]),
        };
        if !is_right {
            wrong = Some(format!("{collective} of {count} {} on rank {me}", T::TYPE));
        }
    }
    wrong
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod mode {
    use std::arch::asm;

    use super::*;

    /// Flush to zero, round upwards, and trap on overflow.
    const ODD: u64 = if cfg!(target_arch = "x86_64") { 0xdbc0 } else { 0x0140_0400 };

    /// Sets this thread's mode, as a C library would, and returns the one before.
    fn replace(mode: u64) -> u64 {
        let mut before = 0u64;
        // SAFETY: the test computes with no floats until it has put the mode back.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &mut before, in(reg) &mode);
            #[cfg(target_arch = "aarch64")]
            asm!("mrs {}, fpcr", "msr fpcr, {}", inout(reg) before, in(reg) mode);
        }
        // The low bits of MXCSR are flags, not the mode.
        before & !0x3f
    }

    #[test]
    fn one_ranks_mode_changes_no_bits_and_is_kept() {
        let tiny = f32::from_bits(1);
        for (op, inputs, result) in [
            (ReduceOp::Sum, [tiny, tiny], f32::from_bits(2)),
            (ReduceOp::Sum, [1.0, 1e-10], 1.0),
            (ReduceOp::Max, [tiny, 0.0], tiny),
            (ReduceOp::Avg, [tiny, tiny], tiny),
            (ReduceOp::Prod, [1e30, 1e30], f32::INFINITY),
        ] {
            let outcomes = World::new(2).without_threads().run(|world| {
                [2, 2, 40_000].map(|count| {
                    let mut data = vec![inputs[world.rank()]; count];
                    let usual = replace(ODD);
                    // A CPU may not have every bit.
                    let set = replace(ODD);
                    let mode = [usual, set][world.rank()];
                    replace(mode);
                    let outcome = world.allreduce(&mut data, op);
                    let is_kept = replace(usual) == mode;
                    outcome.unwrap();
                    (data.iter().all(|it| it.to_bits() == result.to_bits()), is_kept)
                })
            });
            assert_eq!(outcomes, [[(true, true); 3]; 2], "{op} of {inputs:?}");
        }
    }

    #[test]
    fn reproducible_sums_keep_subnormals_though_one_rank_flushes_them() {
        for world in World::of_every_kind(3) {
            let are_right = world.set("OUTRIGGER_REPRODUCIBLE", 1).run(|world| {
                // Threads that the rank has started keep their own mode, but a blocked caller reduces.
                let usual = (world.rank() == 1).then(|| replace(ODD));
                let sums = [1, 1000, 150_000].map(|count| {
                    let mut data = vec![f32::from_bits(1 << world.rank()); count];
                    world.allreduce(&mut data, ReduceOp::Sum).map(|()| data)
                });
                usual.map(replace);
                sums.map(|sums| sums.unwrap().iter().all(|sum| sum.to_bits() == 0b111))
            });
            assert_eq!(are_right, [[true; 3]; 3]);
        }
    }
}
