//! A daemon that is stopped in the middle of a job.

use std::thread;
use std::time::{Duration, Instant};

use outrigger::{Buffer, Communicator, ErrorKind, Operation, ReduceOp, Result};
use rustix::process::Signal;

use crate::support::*;

const EARLY: u32 = 1;
const LATE: u32 = 1000;

/// Rank 0 `gives` its input, which rank 1 then has as the result of `take`.
fn overwrite_behind_a_stopped_daemon(
    take: &Operation,
    give: impl Fn(&Communicator, &Buffer<u32>) -> Result<()> + Sync,
) {
    for (count, has_begun) in [(16, false), (16, true), (20_000, true)] {
        let daemons = [(); 2].map(|()| Daemon::start("", &[]));
        let addresses = daemons.each_ref().map(|daemon| daemon.address);
        // With no progress thread, rank 1 does not act on the failure before the daemons have run.
        let job = join_as(2, |rank| rank_of(addresses[rank], MAPPED).progress_thread(rank == 0));
        let mut input = Buffer::from_slice(&vec![EARLY; count]).unwrap();
        let start = || job[1].start(take, Buffer::<u32>::zeroed(count).unwrap());
        thread::scope(|scope| {
            scope.spawn(|| give(&job[0], &input).unwrap());
            assert_eq!(*start().wait().unwrap(), *input);
        });

        let calls = daemons[0].status().totals.calls;
        // A send goes to its daemon only once it has met its receive, which must not go further yet.
        daemons[usize::from(has_begun)].stop();
        let request = thread::scope(|scope| {
            let giver = scope.spawn(|| give(&job[0], &input));
            eventually("rank 0 has made its call", || job[0].in_flight() == 1);
            let request = start();
            if has_begun {
                eventually("its daemon has it", || {
                    assert!(!request.wait_for(Duration::from_millis(10)));
                    daemons[0].status().totals.calls > calls
                });
                daemons[0].stop();
                daemons[1].process.signal(Signal::CONT);
            }
            eventually("rank 1's daemon has its call", || {
                assert!(!request.wait_for(Duration::from_millis(10)));
                daemons[1].status().totals.calls > calls
            });
            job[0].abort("its daemon is stopped");
            giver.join().unwrap().unwrap_err();
            request
        });
        assert_eq!(input.len(), count, "the input was not given back");
        input.fill(LATE);
        daemons[0].process.signal(Signal::CONT);
        // A receive stays posted in its daemon after the sender's has given up.
        eventually("a daemon has ended the call", || {
            let has_failed = daemons.iter().any(|daemon| daemon.log().contains("failed: "));
            has_failed || daemons[1].status().totals.completed_calls > calls
        });
        thread::sleep(Duration::from_millis(200));
        if let Ok(result) = request.wait() {
            assert!(result.iter().all(|&value| value == EARLY), "{count}: {:?}", &result[..4]);
        }
    }
}

#[test]
fn no_collective_succeeds_with_an_input_that_was_given_back() {
    overwrite_behind_a_stopped_daemon(&Operation::allreduce(ReduceOp::Sum), |world, input| {
        world.allreduce((input, &mut Buffer::zeroed(input.len())?), ReduceOp::Sum)
    });
}

#[test]
fn no_receive_succeeds_with_an_input_that_was_given_back() {
    let send = |world: &Communicator, input: &Buffer<u32>| world.send(input, 1, 0);
    overwrite_behind_a_stopped_daemon(&Operation::receive(0, 0), send);
}

/// Rank 0's daemon offers its host's input to rank 1's daemon to read in place, and is then stopped,
/// so it cannot withdraw the offer. Rank 1's daemon reads only after the input has been given back.
fn overwrite_before_a_peer_daemon_reads(
    count: usize,
    take: &Operation,
    give: impl Fn(&Communicator, &Buffer<u32>) -> Result<()> + Sync,
) {
    let daemons = [(); 2].map(|()| Daemon::start("", &[]));
    let addresses = daemons.each_ref().map(|daemon| daemon.address);
    let one_hop = [("OUTRIGGER_ALGO", "flat")];
    let job = join_as(2, |rank| rank_of(addresses[rank], &one_hop).progress_thread(rank == 0));
    let mut input = Buffer::from_slice(&vec![EARLY; count]).unwrap();
    let start = || job[1].start(take, Buffer::<u32>::zeroed(count).unwrap());
    thread::scope(|scope| {
        scope.spawn(|| give(&job[0], &input).unwrap());
        assert_eq!(*start().wait().unwrap(), *input);
    });

    let let_it_run = || thread::sleep(Duration::from_millis(200));
    let stop_in_second_call = |daemon: &Daemon| {
        eventually("the daemon has the call", || daemon.status().totals.calls == 2);
        let_it_run();
        daemon.stop();
    };
    let request = start();
    assert!(!request.wait_for(Duration::from_millis(10)));
    stop_in_second_call(&daemons[1]);
    thread::scope(|scope| {
        let giver = scope.spawn(|| give(&job[0], &input));
        stop_in_second_call(&daemons[0]);
        job[0].abort("its daemon is stopped");
        // A send may have succeeded, if the daemon had copied the input.
        let _ = giver.join().unwrap();
    });
    assert_eq!(input.len(), count, "the input was not given back");
    input.fill(LATE);
    for daemon in daemons.iter().rev() {
        daemon.process.signal(Signal::CONT);
        let_it_run();
    }
    if let Ok(result) = request.wait() {
        assert!(result.iter().all(|&value| value == EARLY), "{:?}", &result[..4]);
    }
}

#[test]
fn no_collective_succeeds_with_an_input_that_a_peer_daemon_read_too_late() {
    // Too large to be copied into a slot.
    overwrite_before_a_peer_daemon_reads(
        4000,
        &Operation::reduce(ReduceOp::Sum, 1),
        |world, input| world.reduce((input, &mut Buffer::zeroed(input.len())?), ReduceOp::Sum, 1),
    );
}

#[test]
fn no_receive_succeeds_with_an_input_that_a_peer_daemon_read_too_late() {
    let send = |world: &Communicator, input: &Buffer<u32>| world.send(input, 1, 0);
    // Too large to be copied into a slot, and too small to be put.
    overwrite_before_a_peer_daemon_reads(400, &Operation::receive(0, 0), send);
}

#[test]
fn every_rank_names_the_stopped_daemon() {
    const TIMEOUT: Duration = Duration::from_secs(1);
    for variables in [MAPPED, UNMAPPED] {
        let daemons = [(); 4].map(|()| Daemon::start("", &[]));
        let job = join(&daemons.each_ref().map(|daemon| daemon.address), variables);
        sum_all(&job, 10_000);
        daemons[2].stop();
        each(&job, |world| {
            world.set_timeout(TIMEOUT);
            let started = Instant::now();
            let error = sum(world, 10_000, 0).unwrap_err();
            let waited = started.elapsed();
            assert_has(&error, &format!("the daemon of rank 2 at {}", daemons[2].address));
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::Timeout, &[2][..]), "{error}");
            assert!(waited < TIMEOUT + Duration::from_secs(2), "{waited:?}: {error}");
        });
    }
}
