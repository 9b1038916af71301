//! A daemon goes at the worst moment for a collective. The ranks have no threads, so each test decides
//! when they hear of anything.

use std::thread;
use std::time::Duration;

use outrigger::{Buffer, Communicator, Operation, ReduceOp, Request};
use rustix::process::Signal;

use crate::support::*;

fn pair(arguments: &str, variables: Variables) -> ([Daemon; 2], Vec<Communicator>) {
    let daemons = [0, 1].map(|_| Daemon::start(arguments, variables));
    let job = join_as(2, |rank| rank_of(daemons[rank].address, variables).threads(false));
    (daemons, job)
}

fn start_sum(world: &Communicator, count: usize) -> Request<Buffer<u32>> {
    let data = Buffer::from_slice(&vec![1 + world.rank() as u32; count]).unwrap();
    world.start(&Operation::allreduce(ReduceOp::Sum), data)
}

fn finish_sums(requests: impl IntoIterator<Item = Request<Buffer<u32>>>) {
    for request in requests {
        assert!(request.wait().unwrap().iter().all(|&sum| sum == 3), "a wrong sum");
    }
}

#[track_caller]
fn progress_until(world: &Communicator, what: &str, is_done: impl Fn() -> bool) {
    eventually(what, || {
        (0..100).for_each(|_| _ = world.progress());
        is_done()
    });
}

#[test]
fn completions_that_wait_for_credit_outlast_the_other_daemon() {
    const CALLS: u64 = 40;
    let (mut daemons, job) = pair("2 --drain-timeout 3600", MAPPED);
    let start = |rank: usize, calls| Vec::from_iter((0..calls).map(|_| start_sum(&job[rank], 9)));
    let ahead = start(1, CALLS + 1);
    progress_until(&job[1], "all are posted", || daemons[1].status().totals.calls == CALLS + 1);
    let mut behind = start(0, CALLS);
    let are_complete = || daemons.iter().all(|it| it.status().totals.completed_calls == CALLS);
    progress_until(&job[0], "all but the last are complete", are_complete);
    daemons[0].process.signal(Signal::TERM);
    progress_until(&job[0], "it has left", || daemons[0].log().contains("stopped"));
    assert!(daemons[0].process.exit().success());
    eventually("the other has noticed", || daemons[1].log().contains("interrupted"));
    behind.extend(start(0, 1));
    each([behind, ahead], finish_sums);
    assert_eq!(daemons[1].status().sessions_failed, 0);
    assert!(!daemons[1].log().contains("WARN"));
}

/// The early rank serves no piece, so the collective would still be running at the timeout.
#[test]
fn a_collective_that_a_rank_makes_late_in_a_drain_does_not_begin() {
    for count in [100, 300_000] {
        let (mut daemons, job) = pair("2 --drain-timeout 2", UNMAPPED);
        let early = start_sum(&job[0], count);
        progress_until(&job[0], "it is posted", || daemons[0].status().totals.calls == 1);
        daemons[0].process.signal(Signal::TERM);
        eventually("it is late", || daemons[0].log().contains("withdrew collectives"));
        let late = thread::scope(|scope| {
            let late = scope.spawn(|| finish_sums([start_sum(&job[1], count)]));
            assert!(daemons[0].process.exit().success());
            finish_sums([early]);
            late.join()
        });
        late.unwrap();
    }
}

/// The root's daemon is held up between its two votes, and then has all that it needs to begin.
#[test]
fn a_drain_keeps_a_collective_that_has_its_second_vote() {
    let (mut daemons, job) = pair("2 --drain-timeout 6", UNMAPPED);
    sum_all(&job, 100);
    let start = |rank: usize| {
        let request = job[rank].start(&Operation::broadcast(1), vec![rank as u32; 300_000]);
        progress_until(&job[rank], "it is posted", || daemons[rank].status().totals.calls == 2);
        request
    };
    let root = start(1);
    daemons[1].stop();
    let leaf = start(0);
    daemons[0].process.signal(Signal::TERM);
    // Nothing shows that half of the timeout is over, since nothing is to happen then.
    thread::sleep(Duration::from_millis(3200));
    daemons[1].process.signal(Signal::CONT);
    each([leaf, root], |it| assert!(it.wait().unwrap() == [1; 300_000], "a wrong broadcast"));
    assert!(daemons[0].process.exit().success());
    sum_all(&job, 100);
}
