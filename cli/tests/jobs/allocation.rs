//! A warm communicator allocates nothing, whatever the call, and keeps nothing that was freed.

use std::cell::Cell;

use outrigger::{Blocks, Buffer, Operation, ReduceOp};

use crate::allocator::Watched;
use crate::waiting::eventually;
use crate::world::World;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

#[global_allocator]
static ALLOCATOR: Watched =
    Watched(|bytes| ALLOCATIONS.set(ALLOCATIONS.get() + u64::from(bytes > 0)));

#[test]
fn warm_collectives_do_not_allocate() {
    let worlds = World::of_every_kind(3);
    for world in worlds.clone().into_iter().chain(worlds.map(World::without_threads)) {
        // With no other thread to drive the engine, this one's count covers all of it.
        world.without_progress_thread().run(|communicator| {
            let before = ALLOCATIONS.get();
            let (mut private, blocks) = (vec![0f32; 90_000], Blocks::packed(&[5, 0, 9000]));
            assert!(ALLOCATIONS.get() > before, "the allocator is not counting");
            let mut pooled = Buffer::<f32>::zeroed(300_000).unwrap();
            let mut persistent =
                communicator.persistent(Operation::allgather(), vec![0u8; 30]).unwrap();
            let mut round = || {
                communicator.allreduce(&mut [1i64], ReduceOp::Sum).unwrap();
                communicator.allreduce(&mut private, ReduceOp::Max).unwrap();
                communicator.allreduce(&mut pooled, ReduceOp::Sum).unwrap();
                communicator.alltoall(&mut pooled).unwrap();
                communicator.allgatherv(&mut private, &blocks).unwrap();
                communicator.broadcast(&mut pooled, 1).unwrap();
                persistent.start().and_then(|()| persistent.wait()).unwrap();
                communicator.barrier().unwrap();
            };
            (0..2).for_each(|_| round());
            let warm = ALLOCATIONS.get();
            (0..5).for_each(|_| round());
            let allocations = ALLOCATIONS.get() - warm;
            // A rank with no threads would count what it takes to hear another's goodbye.
            communicator.barrier().unwrap();
            assert_eq!(allocations, 0);
        });
    }
}

#[test]
fn a_freed_buffer_is_unmapped_everywhere_though_a_receive_is_always_posted() {
    // More than the pool keeps, and than any other test's.
    const BYTES: usize = 66 << 20;
    let mappings = || {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let sizes = maps.lines().filter(|line| line.contains("memfd")).map(|line| {
            let mut bounds =
                line.split([' ', '-']).map(|it| usize::from_str_radix(it, 16).unwrap());
            bounds.next().unwrap().abs_diff(bounds.next().unwrap())
        });
        sizes.filter(|&size| size == BYTES).count()
    };
    for world in [World::new(2), World::new(2).daemon(1, 4 << 20)] {
        world.without_progress_thread().run(|world| {
            let peer = 1 - world.rank();
            let standing =
                world.start(&Operation::receive(peer, 0), Buffer::<u8>::zeroed(1).unwrap());
            let mut data = Buffer::<u8>::zeroed(BYTES).unwrap();
            world.broadcast(&mut data, 0).unwrap();
            assert!(mappings() > 2, "no rank has mapped the other's buffer");
            world.barrier().unwrap();
            drop(data);
            eventually("nobody maps it", || {
                let mut left = [mappings() as u32];
                world.allreduce(&mut left, ReduceOp::Max).unwrap();
                left == [0]
            });
            world.send(&[1u8], peer, 0).unwrap();
            standing.wait().unwrap();
        });
    }
}
