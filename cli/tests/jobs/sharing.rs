//! The communicators of a process share its links, and none can hold up or fail another.

use std::sync::Barrier;

use outrigger::{Buffer, Communicator, ErrorKind, Operation, ReduceOp};

use crate::world::World;

const SUM: Operation = Operation::allreduce(ReduceOp::Sum);

/// From one frame to more than a link has credits for.
const COUNTS: [usize; 3] = [1, 5000, 700_000];

fn duplicate(world: &Communicator) -> Communicator {
    world.split(Some(0), 0).unwrap().unwrap()
}

fn check_sums(world: &Communicator) {
    for count in COUNTS {
        let mut data = vec![world.rank() as u32 + 1; count];
        world.allreduce(&mut data, ReduceOp::Sum).unwrap();
        assert!(data == vec![(1..=world.size() as u32).sum::<u32>(); count]);
    }
}

#[test]
fn calls_that_start_in_opposite_orders_all_end() {
    for world in World::of_every_kind(2) {
        world.run(|world| {
            let mut groups = Vec::from_iter((0..12).map(|index| (index, duplicate(&world))));
            if world.rank() == 1 {
                groups.reverse();
            }
            let start = |(index, group): &(usize, Communicator)| {
                (*index, group.start(&SUM, vec![*index as u32; COUNTS[index % 3] / 4 + 1]))
            };
            for (index, request) in Vec::from_iter(groups.iter().map(start)) {
                assert!(request.wait().unwrap().iter().all(|&sum| sum == 2 * index as u32));
            }
        });
    }
}

#[test]
fn a_stalled_communicator_holds_up_no_other_and_can_still_finish() {
    for world in World::of_every_kind(3) {
        world.run(|world| {
            let stalled = duplicate(&world);
            let start = || {
                let broadcast =
                    |_| stalled.start(&Operation::broadcast(0), vec![world.rank() as u64; 5000]);
                let broadcasts = Vec::from_iter((0..40).map(broadcast));
                (broadcasts, stalled.start(&SUM, Buffer::from_slice(&[1u32; 300_000]).unwrap()))
            };
            let early = (world.rank() < 2).then(start);
            check_sums(&world);
            let (broadcasts, sum) = early.unwrap_or_else(start);
            assert!(broadcasts.into_iter().all(|request| request.wait().unwrap() == [0; 5000]));
            assert!(sum.wait().unwrap()[..] == [3; 300_000]);
        });
    }
}

#[test]
fn an_aborted_or_mismatched_communicator_fails_no_other() {
    for world in World::of_every_kind(3) {
        let have_started = Barrier::new(3);
        world.run(|world| {
            let [aborted, mismatched] = [(); 2].map(|()| duplicate(&world));
            let start = || aborted.start(&SUM, Buffer::<u32>::zeroed(1 << 20).unwrap());
            let request = (world.rank() < 2).then(start);
            have_started.wait();
            if world.rank() == 2 {
                aborted.abort("the test says so");
            }
            check_sums(&world);
            for failed in request.into_iter().map(|request| request.wait().map(drop).unwrap_err()) {
                assert_eq!(failed.error().kind(), ErrorKind::Aborted, "{failed}");
            }
            let mut data = vec![0u32; 100_000 + world.rank()];
            let error = mismatched.allreduce(&mut data, ReduceOp::Sum).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
            check_sums(&world);
            check_sums(&duplicate(&world));
            assert_eq!(world.failure(), None);
        });
    }
}
