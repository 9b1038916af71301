//! A warm communicator allocates nothing, whatever the call.

use std::cell::Cell;

use outrigger::{Blocks, Buffer, Operation, ReduceOp};

use crate::allocator::Watched;
use crate::world::World;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

#[global_allocator]
static ALLOCATOR: Watched =
    Watched(|bytes| ALLOCATIONS.set(ALLOCATIONS.get() + u64::from(bytes > 0)));

#[test]
fn warm_collectives_do_not_allocate() {
    for world in World::of_every_kind(3) {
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
            };
            (0..2).for_each(|_| round());
            let warm = ALLOCATIONS.get();
            (0..5).for_each(|_| round());
            assert_eq!(ALLOCATIONS.get() - warm, 0);
        });
    }
}
