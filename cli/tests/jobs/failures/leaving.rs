//! Ranks leave early, and requests are let go of in every state.

#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Barrier;
use std::task::{Context, RawWaker, RawWakerVTable, Waker};
use std::time::{Duration, Instant};

use outrigger::{Buffer, ErrorKind, Operation, ReduceOp, Request};

use super::assert_error;
use crate::world::World;

const SUM: Operation = Operation::allreduce(ReduceOp::Sum);
const COUNT: usize = 20_000;

fn is_pending(request: &mut Request<Buffer<u32>>, waker: &Waker) -> bool {
    Pin::new(request).poll(&mut Context::from_waker(waker)).is_pending()
}

#[test]
fn a_rank_that_leaves_without_a_call_is_named() {
    for world in World::of_every_kind(3) {
        let results = world.run(|world| (world.rank() != 1).then(|| world.barrier()));
        for error in results.into_iter().flatten().map(Result::unwrap_err) {
            assert_error(&error, ErrorKind::PeerLost, &["rank 1"]);
        }
    }
}

#[test]
fn ranks_go_on_with_transfers_after_another_has_left() {
    for world in World::of_every_kind(3) {
        let has_left = Barrier::new(3);
        world.run(|world| {
            world.reduce(&mut vec![1u32; COUNT], ReduceOp::Sum, 0).unwrap();
            let world = (world.rank() < 2).then_some(world);
            has_left.wait();
            let Some(world) = world else { return };
            if world.rank() == 0 {
                std::thread::sleep(Duration::from_millis(50));
                world.send(&[9u8], 1, 0).unwrap();
            } else {
                assert_eq!(world.start(&Operation::receive(0, 0), vec![0u8]).wait().unwrap(), [9]);
            }
        });
    }
}

#[test]
fn a_departure_fails_only_the_transfers_that_need_the_rank() {
    for world in World::of_every_kind(3) {
        let turn = Barrier::new(3);
        world.without_progress_thread().run(|world| {
            let data = vec![7u32; COUNT];
            // Rank 2 leaves as soon as its send is over, while the receiver may be far from done.
            if world.rank() == 2 {
                turn.wait();
                world.send(&data, 0, 1).unwrap();
                drop(world);
                turn.wait();
            } else if world.rank() == 1 {
                turn.wait();
                turn.wait();
                world.send(&data, 0, 2).unwrap();
            } else {
                let receive =
                    |from, tag| world.start(&Operation::receive(from, tag), vec![0u32; COUNT]);
                let (from_leaver, from_stayer) = (receive(2, 1), receive(1, 2));
                turn.wait();
                assert_eq!(from_leaver.wait().unwrap(), data);
                turn.wait();
                assert_eq!(from_stayer.wait().unwrap(), data);
            }
        });
    }
}

#[test]
fn a_transfer_in_flight_names_its_peer_when_that_leaves() {
    for world in World::of_every_kind(2) {
        for (has_link, operation) in [
            (false, Operation::receive(1, 0)),
            (true, Operation::receive(1, 0)),
            (true, Operation::send(1, 0)),
        ] {
            let is_posted = Barrier::new(2);
            world.run(|world| {
                match (has_link, world.rank()) {
                    (false, _) => {}
                    (true, 0) => world.send(&[1u8], 1, 9).unwrap(),
                    (true, _) => world.receive(&mut [0u8], 0, 9).unwrap(),
                }
                let request =
                    (world.rank() == 0).then(|| world.start(&operation, vec![0u32; COUNT]));
                is_posted.wait();
                if let Some(request) = request {
                    assert_error(
                        request.wait().unwrap_err().error(),
                        ErrorKind::PeerLost,
                        &["rank 1"],
                    );
                }
            });
        }
    }
}

#[test]
fn a_caller_that_only_ever_waits_for_a_moment_still_times_out() {
    let has_failed = Barrier::new(2);
    let results = World::new(2).without_progress_thread().run(|world| {
        let result = (world.rank() == 0).then(|| {
            world.set_timeout(Duration::from_millis(100));
            let (request, started) = (world.start(&SUM, vec![0u8]), Instant::now());
            while !request.wait_for(Duration::ZERO) && started.elapsed().as_secs() < 60 {
                std::thread::sleep(Duration::from_millis(5));
            }
            world.failure()
        });
        has_failed.wait();
        result.flatten()
    });
    assert_error(results[0].as_ref().unwrap(), ErrorKind::Timeout, &["rank 1"]);
}

#[test]
fn a_request_may_be_dropped_or_forgotten_in_every_state() {
    let ways: [fn(Request<Buffer<u32>>); 2] = [drop, std::mem::forget];
    for world in World::of_every_kind(2) {
        let meeting = Barrier::new(2);
        world.run(|world| {
            let start = || world.start(&SUM, Buffer::from_slice(&[1u32; COUNT]).unwrap());
            // Unpolled, polled, waited for in vain, ended, and with its result taken.
            for (state, let_go) in (0..5).flat_map(|state| ways.map(|way| (state, way))) {
                if world.rank() == 1 {
                    meeting.wait();
                    assert!(start().wait().unwrap()[..] == [2; COUNT]);
                    continue;
                }
                let mut request = start();
                assert!(state < 1 || is_pending(&mut request, Waker::noop()));
                assert!(state < 2 || !request.wait_for(Duration::from_millis(1)));
                if state >= 3 {
                    meeting.wait();
                    assert!(request.wait_for(Duration::MAX));
                    assert!(state < 4 || !is_pending(&mut request, Waker::noop()));
                }
                let_go(request);
                // If the pool had the call's buffer back too early, this would be it.
                let next = Buffer::from_slice(&[7u32; COUNT]).unwrap();
                if state < 3 {
                    meeting.wait();
                }
                assert!(next[..] == [7; COUNT]);
            }
            world.barrier().unwrap();

            // About to fail, failed, and refused. A forgotten request keeps the communicator open.
            let mut doomed = Vec::from_iter((0..4 * (1 - world.rank())).map(|_| start()));
            doomed
                .drain(doomed.len() / 2..)
                .zip(ways)
                .for_each(|(request, let_go)| let_go(request));
            meeting.wait();
            world.abort("the test is over");
            for (request, let_go) in doomed.into_iter().zip(ways) {
                assert!(request.is_done());
                let_go(request);
                let_go(start());
            }
            assert_error(start().wait().unwrap_err().error(), ErrorKind::Aborted, &["is over"]);
        });
    }
}

#[test]
fn a_waker_that_panics_leaves_the_communicator_working() {
    static BROKEN: RawWakerVTable = RawWakerVTable::new(|_| panic!("as planned"), drop, drop, drop);
    let has_panicked = Barrier::new(2);
    World::new(2).run(|world| {
        let start = || world.start(&SUM, Buffer::from_slice(&[1u32]).unwrap());
        let early = (world.rank() == 0).then(|| {
            // SAFETY: none of its functions uses the pointer.
            let waker = unsafe { Waker::from_raw(RawWaker::new(std::ptr::null(), &BROKEN)) };
            let mut request = start();
            catch_unwind(AssertUnwindSafe(|| is_pending(&mut request, &waker))).unwrap_err();
            request
        });
        has_panicked.wait();
        assert_eq!(early.unwrap_or_else(start).wait().unwrap()[..], [2]);
    });
}
