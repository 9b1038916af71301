//! Calls in the background.

use std::os::fd::AsFd;
use std::sync::Barrier;
use std::time::{Duration, Instant};

use futures::executor::block_on;
use futures::future::try_join_all;
use outrigger::{Buffer, ErrorKind, Operation, ReduceOp};

use crate::world::World;

const SUM: Operation = Operation::allreduce(ReduceOp::Sum);

#[test]
fn many_are_in_flight_and_may_be_awaited_in_any_order() {
    for world in World::of_every_kind(3) {
        world.run(|world| {
            let start = |call: usize| {
                world.start(&SUM, Buffer::from_slice(&vec![call as u32; call * 97]).unwrap())
            };
            let mut requests: Vec<_> = (0..150).map(start).collect();
            requests.reverse();
            let results = block_on(try_join_all(requests)).unwrap();
            for (call, sums) in results.iter().rev().enumerate() {
                assert!(sums[..] == vec![3 * call as u32; call * 97], "call {call}");
            }
        });
    }
}

#[test]
fn a_call_ends_while_its_caller_does_something_else() {
    for world in World::of_every_kind(2) {
        let other_is_done = Barrier::new(2);
        world.run(|world| {
            // After many calls that were waited for at once, a start no longer wakes the thread.
            for quick_calls in [0, 500] {
                let input = vec![1.5f32; 1 << 20];
                (0..quick_calls).for_each(|_| _ = world.start(&SUM, vec![1u8]).wait().unwrap());
                let mut request = Some(world.start(&SUM, input));
                // Rank 0 makes no call of any kind until rank 1, which needs it, has its result.
                let early = request.take_if(|_| world.rank() == 1).map(|request| request.wait());
                other_is_done.wait();
                let sums = early.unwrap_or_else(|| request.unwrap().wait()).unwrap();
                assert!(sums == vec![3.0; 1 << 20]);
            }
        });
    }
}

#[test]
fn dropped_and_forgotten_requests_still_run() {
    for world in World::of_every_kind(3) {
        world.run(|world| {
            for count in [1, 200_000] {
                let request = world.start(&SUM, Buffer::from_slice(&vec![1i32; count]).unwrap());
                match world.rank() {
                    0 => drop(request),
                    1 => std::mem::forget(request),
                    _ => assert!(request.wait().unwrap()[..] == vec![3; count]),
                }
            }
            world.barrier().unwrap();
        });
    }
}

#[test]
fn a_request_outlives_its_communicator() {
    for world in World::of_every_kind(2) {
        world.run(|world| {
            let request = world.start(&SUM, vec![2u64; 100_000]);
            drop(world);
            assert!(block_on(request).unwrap() == vec![4; 100_000]);
        });
    }
}

#[test]
fn a_dropped_communicator_finishes_its_calls_for_a_late_peer() {
    let is_dropped = Barrier::new(2);
    World::new(2).run(|world| {
        let child = world.split(Some(0), 0).unwrap().unwrap();
        if world.rank() == 0 {
            drop((child.start(&SUM, vec![2u8; 100_000]), child));
            is_dropped.wait();
        } else {
            is_dropped.wait();
            assert!(child.start(&SUM, vec![3u8; 100_000]).wait().unwrap() == vec![5; 100_000]);
        }
    });
}

#[test]
fn a_persistent_call_is_started_many_times() {
    for world in World::of_every_kind(2) {
        world.run(|world| {
            let mut call =
                world.persistent(SUM, (vec![0i16; 9000], Buffer::zeroed(9000).unwrap())).unwrap();
            for round in 0..20 {
                call.data().unwrap().0.fill(round + world.rank() as i16);
                call.start().unwrap();
                assert!(call.data().is_none() && call.start().is_err());
                if round % 2 == 0 { call.wait() } else { block_on(&mut call) }.unwrap();
                assert!(call.data().unwrap().1[..] == [2 * round + 1; 9000]);
            }
            call.data().unwrap().0.fill(21);
            call.start().unwrap();
            assert!(call.into_data().unwrap().1[..] == [42; 9000], "it waits for the call");
        });
    }
}

/// A blocking call leaves links that it polled directly unarmed, and only `progress` arms them again.
#[test]
fn the_descriptor_is_readable_after_blocking_calls_even_if_one_slept() {
    for world in World::of_every_kind(2) {
        world.without_progress_thread().run(|world| {
            world.progress();
            world.barrier().unwrap();
            if world.rank() == 1 {
                std::thread::sleep(Duration::from_millis(100));
            }
            (0..100).for_each(|_| world.barrier().unwrap());
            let is_readable = outrigger_fabric::wait::sleep([world.as_fd()], Some(Instant::now()));
            world.barrier().unwrap();
            assert_eq!(is_readable, [true]);
        });
    }
}

#[test]
fn a_loop_of_the_callers_own_drives_a_call() {
    for world in World::of_every_kind(2) {
        world.without_progress_thread().run(|world| {
            let request = world.start(&SUM, vec![1u32; 500_000]);
            let give_up = Instant::now() + Duration::from_secs(60);
            loop {
                let deadline = world.progress();
                if request.is_done() {
                    break;
                }
                outrigger_fabric::wait::sleep([world.as_fd()], deadline);
                assert!(Instant::now() < give_up, "the descriptor missed an event");
            }
            assert!(request.wait().unwrap() == vec![2; 500_000]);
        });
    }
}

#[test]
fn a_thread_that_keeps_asking_does_not_put_off_the_timeout() {
    let has_timed_out = Barrier::new(2);
    World::new(2).run(|world| {
        world.barrier().unwrap();
        if world.rank() == 0 {
            world.set_timeout(Duration::from_millis(300));
            let request = world.start(&SUM, vec![1u32]);
            std::thread::scope(|scope| {
                let driver = scope.spawn(|| world.barrier());
                std::thread::sleep(Duration::from_millis(5));
                let has_ended = (0..4000).any(|_| request.wait_for(Duration::from_millis(5)));
                world.abort("the test is over");
                let kind = driver.join().unwrap().unwrap_err().kind();
                has_timed_out.wait();
                assert_eq!((has_ended, kind), (true, ErrorKind::Timeout));
            });
        } else {
            has_timed_out.wait();
        }
    });
}

#[test]
fn a_call_with_no_time_to_run_still_wakes_the_driver() {
    World::new(2).set("OUTRIGGER_TIMEOUT", 20).run(|world| {
        let started = Instant::now();
        if world.rank() == 0 {
            std::thread::scope(|scope| {
                scope.spawn(|| world.receive(&mut [0u8], 1, 7).unwrap());
                std::thread::sleep(Duration::from_millis(300));
                drop(world.run_for(&SUM, vec![1u32], Duration::ZERO));
            });
        } else {
            world.allreduce(&mut [1u32], ReduceOp::Sum).unwrap();
            world.send(&[1u8], 0, 7).unwrap();
        }
        assert!(started.elapsed() < Duration::from_secs(19), "only the timeout woke it");
    });
}
