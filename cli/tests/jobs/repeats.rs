//! A call like an earlier one runs from a cached plan, whichever path its peers take.

use std::sync::Barrier;

use outrigger::{Buffer, Communicator, Data, ErrorKind, ReduceOp, Transport};

use crate::world::World;

fn value(rank: usize, turn: usize, index: usize) -> u32 {
    (rank * 1_000_003 + turn * 1009 + index) as u32
}

/// Makes four collectives with blocks of `count`, in buffers that `make` fills from a list.
fn check_collectives<D>(world: &Communicator, count: usize, turn: usize, make: fn(Vec<u32>) -> D)
where
    D: Data + std::ops::Deref<Target = [u32]>,
{
    let (rank, ranks) = (world.rank(), world.size());
    let list = |len, at: &dyn Fn(usize) -> u32| Vec::from_iter((0..len).map(at));
    let (all, own) = (count * ranks, |len| make(list(len, &|at| value(rank, turn, at))));

    let mut data = own(all);
    world.allreduce(&mut data, ReduceOp::Sum).unwrap();
    let sums = list(all, &|at| (0..ranks).map(|from| value(from, turn, at)).sum());
    assert!(*data == sums, "allreduce of {count}, turn {turn}");

    let mut data = own(all);
    world.broadcast(&mut data, 1).unwrap();
    assert!(*data == list(all, &|at| value(1, turn, at)), "broadcast of {count}, turn {turn}");

    world.allgather((&own(count), &mut data)).unwrap();
    let gathered = list(all, &|at| value(at / count, turn, at % count));
    assert!(*data == gathered, "allgather of {count}, turn {turn}");

    world.alltoall((&own(all), &mut data)).unwrap();
    let swapped = list(all, &|at| value(at / count, turn, rank * count + at % count));
    assert!(*data == swapped, "alltoall of {count}, turn {turn}");
}

#[test]
fn ranks_may_each_change_their_kind_of_memory() {
    for (ranks, transport) in [(2, Transport::Shm), (3, Transport::Shm), (3, Transport::Tcp)] {
        World::new(ranks).over(transport).run(|world| {
            // Chunks that are copied, sent by reference, put, and as long as a segment.
            for count in [3, 1500, 5000, 16 << 10] {
                // Twice through every mix, so that the second time no rank has a new call.
                for turn in 0..2 << ranks {
                    match turn >> world.rank() & 1 {
                        0 => check_collectives(&world, count, turn, |it| it),
                        _ => check_collectives(&world, count, turn, |it| {
                            Buffer::from_slice(&it).unwrap()
                        }),
                    }
                }
            }
        });
    }
}

#[test]
fn a_cached_call_outlives_the_plan_that_it_came_from() {
    World::new(8).run(|world| {
        let pool = |it: Vec<u32>| Buffer::from_slice(&it).unwrap();
        check_collectives(&world, 5000, 0, pool);
        // More plans than an engine keeps, from calls that are too long to be cached themselves.
        let (mut block, mut all) = (vec![0u8; 400 << 10], vec![0u8; 8 * (400 << 10)]);
        for root in 0..world.size() {
            world.gather((&block, &mut all), root).unwrap();
            world.scatter((&all, &mut block), root).unwrap();
            let in_place = if root == world.rank() { &mut all } else { &mut block };
            world.gather(&mut *in_place, root).unwrap();
            world.scatter(in_place, root).unwrap();
            world.reduce(&mut all, ReduceOp::Max, root).unwrap();
            world.broadcast(&mut all, root).unwrap();
        }
        check_collectives(&world, 5000, 1, pool);
    });
}

#[test]
fn a_rank_that_only_listens_never_holds_its_neighbour_up() {
    for ranks in [2, 3] {
        World::new(ranks).run(|world| {
            for turn in 0..1000u32 {
                let mut data = [if world.rank() == 0 { turn } else { 0 }];
                world.broadcast(&mut data, 0).unwrap();
                assert_eq!(data, [turn]);
            }
        });
    }
}

#[test]
fn two_ranks_that_both_listen_hear_of_their_mismatch() {
    World::new(2).run(|world| {
        for root in [0, 1, 0, 1] {
            world.broadcast(&mut [0u32], root).unwrap();
            world.barrier().unwrap();
        }
        let error = world.broadcast(&mut [0u32], 1 - world.rank()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
    });
}

#[test]
fn a_root_fails_if_another_roots_frame_has_come() {
    let step = Barrier::new(2);
    let outcomes = World::new(2).without_threads().run(|world| {
        for root in [0, 1, 0, 1] {
            world.broadcast(&mut [0u32], root).unwrap();
            world.barrier().unwrap();
        }
        let broadcast = || world.broadcast(&mut [0u32], world.rank()).map_err(|it| it.kind());
        let early = (world.rank() == 0).then(broadcast);
        step.wait();
        let outcome = early.unwrap_or_else(broadcast);
        step.wait();
        outcome
    });
    assert_eq!(outcomes[1], Err(ErrorKind::Mismatch));
}
