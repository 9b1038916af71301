//! A daemon goes and comes back under running jobs.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use outrigger::{Buffer, Communicator, ErrorKind, Operation, ReduceOp};
use rustix::process::Signal;

use crate::support::*;

/// Large enough for both workers, and for a request to send.
const LARGE: usize = 300_000;
/// Only a drain that waits for nothing needlessly ends in time.
const ARGUMENTS: &str = "2 --drain-timeout 3600";

fn daemons(variables: Variables) -> [Daemon; 2] {
    [0, 1].map(|_| Daemon::start(ARGUMENTS, variables))
}

/// Even ranks share one daemon, and odd ranks the other. Small calls stay on the hosts.
fn job_of(daemons: &[Daemon; 2], variables: Variables, has_threads: bool) -> Vec<Communicator> {
    join_as(3, |rank| {
        let builder = rank_of(daemons[rank % 2].address, variables).threads(has_threads);
        builder.set("OUTRIGGER_OFFLOAD_THRESHOLD", "4K").timeout(Duration::from_secs(20))
    })
}

fn end(daemons: &mut [Daemon], signal: Signal) {
    daemons.iter().for_each(|daemon| daemon.process.signal(signal));
    for daemon in daemons {
        assert_eq!(daemon.process.exit().success(), signal == Signal::TERM);
    }
}

fn start_again(daemon: &mut Daemon, variables: Variables) {
    *daemon = Daemon::start(&format!("{ARGUMENTS} --port {}", daemon.address.port()), variables);
}

/// Queued calls on the DPU and on the host, and a transfer that is too small to offload.
fn mixed_calls(world: &Communicator, salt: u32) {
    let (rank, size) = (world.rank(), world.size());
    let counts = [LARGE, 1, 2000, 5, 40_000];
    let requests = counts.map(|count| {
        let data = Buffer::from_slice(&vec![salt + rank as u32; count]).unwrap();
        world.start(&Operation::allreduce(ReduceOp::Sum), data)
    });
    let sent = world.start(&Operation::send((rank + 1) % size, 1), vec![salt]);
    let mut received = [u32::MAX];
    world.receive(&mut received, (rank + size - 1) % size, 1).unwrap();
    assert_eq!((received, sent.wait().is_ok()), ([salt], true));
    let expected: u32 = (0..size as u32).map(|rank| salt + rank).sum();
    for (request, count) in requests.into_iter().zip(counts) {
        assert!(request.wait().unwrap()[..] == vec![expected; count], "a wrong sum");
    }
    let mut data = vec![if rank == 1 { salt } else { 0 }; 3000];
    world.broadcast(&mut data, 1).unwrap();
    assert!(data == [salt; 3000], "a wrong broadcast");
}

/// Makes checked calls on two communicators for as long as `meanwhile` runs.
fn under_calls(job: &[Communicator], meanwhile: impl FnOnce()) {
    struct SetOnDrop<'a>(&'a AtomicBool);
    impl Drop for SetOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let is_over = AtomicBool::new(false);
    let stream = |world: &Communicator| {
        let reversed = world.split(Some(0), -(world.rank() as i64)).unwrap().unwrap();
        let operation = Operation::allreduce(ReduceOp::Max);
        let mut persistent = reversed.persistent(operation, vec![0u32; 2000]).unwrap();
        for salt in 1.. {
            let data = persistent.data().unwrap();
            data.fill(salt + world.rank() as u32);
            data[0] = is_over.load(Ordering::Relaxed).into();
            persistent.start().unwrap();
            mixed_calls(world, salt);
            sum(&world.split(Some(0), 0).unwrap().unwrap(), 2000, salt).unwrap();
            persistent.wait().unwrap();
            let data = persistent.data().unwrap();
            assert!(data[1..] == [salt + 2; 1999], "a wrong maximum");
            if data[0] == 1 {
                break;
            }
        }
    };
    thread::scope(|scope| {
        let _stop = SetOnDrop(&is_over);
        scope.spawn(|| each(job, stream));
        meanwhile();
    });
}

#[track_caller]
fn await_calls(daemon: &Daemon) {
    let before = daemon.status().totals.completed_calls;
    eventually("it runs calls", || daemon.status().totals.completed_calls > before + 20);
}

fn restart_under_calls(at_once: usize, kinds: [(Variables, bool); 2]) {
    for (variables, has_threads) in kinds {
        let mut daemons = daemons(variables);
        let job = job_of(&daemons, variables, has_threads);
        under_calls(&job, || {
            for _ in 0..2 {
                daemons.iter().for_each(await_calls);
                end(&mut daemons[..at_once], Signal::TERM);
                let before = job[0].sequence();
                eventually("the hosts run calls", || job[0].sequence() > before + 20);
                daemons[..at_once].iter_mut().for_each(|it| start_again(it, variables));
                daemons.reverse();
            }
            daemons.iter().for_each(await_calls);
        });
        assert_returns(&job, &daemons);
        drop(job);
        daemons.iter().for_each(Daemon::await_empty);
    }
}

/// Makes calls until one runs on both daemons.
#[track_caller]
fn assert_returns(job: &[Communicator], daemons: &[Daemon; 2]) {
    let calls = || daemons.each_ref().map(|it| it.status().totals.completed_calls);
    eventually("offload resumes", || {
        let before = calls();
        sum_all(job, LARGE);
        calls().iter().sum::<u64>() == before.iter().sum::<u64>() + 3
    });
}

#[test]
fn no_call_fails_while_a_daemon_restarts_and_offload_resumes() {
    restart_under_calls(1, [(MAPPED, true), (UNMAPPED, false)]);
}

#[test]
fn two_daemons_can_restart_at_once() {
    restart_under_calls(2, [(UNMAPPED, true), (MAPPED, false)]);
}

#[test]
fn an_idle_job_holds_no_daemon_up_and_outlasts_even_its_death() {
    for (variables, has_threads) in [(MAPPED, true), (UNMAPPED, false)] {
        let mut daemons = daemons(variables);
        let job = job_of(&daemons, variables, has_threads);
        sum_all(&job, LARGE);
        for signal in [Signal::TERM, Signal::KILL] {
            end(&mut daemons[1..], signal);
            start_again(&mut daemons[1], variables);
            assert_returns(&job, &daemons);
        }
    }
}

#[test]
fn a_job_goes_on_without_a_daemon_that_never_returns() {
    for variables in [MAPPED, UNMAPPED] {
        let mut daemons = daemons(variables);
        let job = job_of(&daemons, variables, true);
        under_calls(&job, || {
            await_calls(&daemons[1]);
            end(&mut daemons[1..], Signal::TERM);
        });
        each(&job, |world| (0..5).for_each(|salt| mixed_calls(world, salt)));
        each(&job[..2], |world| {
            let mut data = vec![world.rank() as u32 + 7; LARGE];
            match world.rank() {
                0 => world.send(&data, 1, 2).unwrap(),
                _ => world.receive(&mut data, 0, 2).unwrap(),
            }
            assert!(data == vec![7; LARGE], "a wrong transfer");
        });
    }
}

/// The rank whose daemon has gone has no threads, so nobody gives a cutoff until its next call.
#[test]
fn a_call_that_waits_for_a_late_rank_is_taken_back_from_its_daemon() {
    for variables in [MAPPED, UNMAPPED] {
        let mut daemons = daemons(variables);
        let job = job_of(&daemons, variables, false);
        sum_all(&job, LARGE);
        let before = daemons[0].status().totals.calls;
        thread::scope(|scope| {
            scope.spawn(|| each([&job[0], &job[2]], |world| sum(world, LARGE, 3).unwrap()));
            eventually("both are posted", || daemons[0].status().totals.calls == before + 2);
            end(&mut daemons[1..], Signal::TERM);
            // Longer than a lost link waits for its cause.
            thread::sleep(Duration::from_secs(1));
            sum(&job[1], LARGE, 3).unwrap();
        });
    }
}

#[test]
fn a_receive_that_outlasts_the_drain_fails_by_name() {
    let mut daemon = Daemon::start("--drain-timeout 1", &[]);
    let job = join(&[daemon.address; 2], &[]);
    let receive = job[0].start(&Operation::receive(1, 0), vec![0u32; LARGE]);
    eventually("it is posted", || daemon.status().totals.calls == 1);
    end(std::slice::from_mut(&mut daemon), Signal::TERM);
    let (error, _) = receive.wait().map(drop).unwrap_err().into_parts();
    assert_eq!(error.kind(), ErrorKind::PeerLost);
    assert_has(error, "the daemon of rank 0");
}
