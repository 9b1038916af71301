//! A daemon goes and comes back under running jobs.

use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, Once};
use std::thread;
use std::time::Duration;

use outrigger::{Buffer, Communicator, ErrorKind, Operation, ReduceOp};
use outrigger_fabric::connect::connect_to_daemon;
use outrigger_fabric::settings::Settings;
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

/// Passes messages round the ring. They share a tag, though only some are large enough to offload.
fn transfers(world: &Communicator, salt: u32) {
    let (rank, size, counts) = (world.rank(), world.size(), [40_000, 1, 2000, 2000, 2000]);
    let (right, left) = ((rank + 1) % size, (rank + size - 1) % size);
    let message =
        |from: usize, index: usize| vec![salt << 8 | (from * 8 + index) as u32; counts[index]];
    let receive = |index: usize| {
        let operation =
            if index == 3 { Operation::receive_any(1) } else { Operation::receive(left, 1) };
        world.start(&operation, Buffer::<u32>::zeroed(counts[index]).unwrap())
    };
    let early = [0, 1, 2].map(receive);
    let sends =
        [0, 1, 2, 3, 4].map(|it| world.start(&Operation::send(right, 1), message(rank, it)));
    for (index, request) in early.into_iter().chain([3, 4].map(receive)).enumerate() {
        assert!(request.wait().unwrap()[..] == message(left, index), "a wrong message");
    }
    sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
}

/// Queued calls on the DPU and on the host.
fn mixed_calls(world: &Communicator, salt: u32) {
    let (rank, size) = (world.rank(), world.size());
    let counts = [LARGE, 1, 2000, 5, 40_000];
    let requests = counts.map(|count| {
        let data = Buffer::from_slice(&vec![salt + rank as u32; count]).unwrap();
        world.start(&Operation::allreduce(ReduceOp::Sum), data)
    });
    transfers(world, salt);
    let expected: u32 = (0..size as u32).map(|rank| salt + rank).sum();
    for (request, count) in requests.into_iter().zip(counts) {
        assert!(request.wait().unwrap()[..] == vec![expected; count], "a wrong sum");
    }
    let mut data = vec![if rank == 1 { salt } else { 0 }; 3000];
    world.broadcast(&mut data, 1).unwrap();
    assert!(data == [salt; 3000], "a wrong broadcast");
}

/// Makes checked calls on three communicators, until some rank finds that it `is_over`.
fn all_calls(world: &Communicator, is_over: &AtomicBool) {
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
}

/// The same with no collective that is large enough to offload.
fn only_transfers(world: &Communicator, is_over: &AtomicBool) {
    for salt in 1.. {
        transfers(world, salt);
        let mut must_stop = [u8::from(is_over.load(Ordering::Relaxed))];
        world.allreduce(&mut must_stop, ReduceOp::Max).unwrap();
        if must_stop == [1] {
            break;
        }
    }
}

type Calls = fn(&Communicator, &AtomicBool);

/// Makes `calls` for as long as `meanwhile` runs.
fn under_calls(job: &[Communicator], calls: Calls, meanwhile: impl FnOnce()) {
    struct SetOnDrop<'a>(&'a AtomicBool);
    impl Drop for SetOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let _stop = SetOnDrop(&is_over);
        scope.spawn(|| each(job, |world| calls(world, &is_over)));
        meanwhile();
    });
}

#[track_caller]
fn await_calls(daemon: &Daemon) {
    let before = daemon.status().totals.completed_calls;
    eventually("it runs calls", || daemon.status().totals.completed_calls > before + 20);
}

fn restart_under_calls(calls: Calls, at_once: usize, kinds: [(Variables, bool); 2]) {
    for (variables, has_threads) in kinds {
        let mut daemons = daemons(variables);
        let job = job_of(&daemons, variables, has_threads);
        under_calls(&job, calls, || {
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
        calls().iter().sum::<u64>() == before.iter().sum::<u64>() + job.len() as u64
    });
}

#[test]
fn no_call_fails_while_a_daemon_restarts_and_offload_resumes() {
    restart_under_calls(all_calls, 1, [(MAPPED, true), (UNMAPPED, false)]);
}

#[test]
fn two_daemons_can_restart_at_once() {
    restart_under_calls(all_calls, 2, [(UNMAPPED, true), (MAPPED, false)]);
}

#[test]
fn sends_and_receives_ride_out_restarts_and_return_with_no_collective() {
    restart_under_calls(only_transfers, 1, [(MAPPED, true), (UNMAPPED, false)]);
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
        under_calls(&job, all_calls, || {
            await_calls(&daemons[1]);
            end(&mut daemons[1..], Signal::TERM);
        });
        each(&job, |world| (0..5).for_each(|salt| mixed_calls(world, salt)));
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

/// Eight ranks with no threads, which hear of nothing between calls. The first has a daemon to itself.
fn threadless_job() -> ([Daemon; 2], Vec<Communicator>) {
    let daemons = [0, 1].map(|_| Daemon::start("2 --drain-timeout 1", &[]));
    let job = join_as(8, |rank| rank_of(daemons[rank.min(1)].address, &[]).threads(false));
    (daemons, job)
}

/// Some daemons have the vote of the one that went at second hand, and must not begin on that alone.
#[test]
fn a_call_that_a_late_rank_posts_before_it_hears_of_a_restart_is_taken_back() {
    for count in [100, LARGE] {
        let (mut daemons, job) = threadless_job();
        sum_all(&job, count);
        let calls = |daemons: &[Daemon; 2]| daemons.each_ref().map(|it| it.status().totals.calls);
        let start = |rank: usize| {
            let data = vec![rank as u32; count];
            let request = job[rank].start(&Operation::allreduce(ReduceOp::Sum), data);
            (0..10).for_each(|_| _ = job[rank].progress());
            request
        };
        let mut requests = Vec::from_iter((0..7).map(start));
        eventually("they are posted", || calls(&daemons) == [2, 13]);
        end(&mut daemons[..1], Signal::TERM);
        requests.push(start(7));
        eventually("the other has noticed", || daemons[1].log().contains("interrupted"));
        each(requests, |it| assert!(it.wait().unwrap() == vec![28; count], "a wrong sum"));
        assert!(!daemons[1].log().contains("WARN"), "{}", daemons[1].log());
    }
}

/// The daemons have links only round the ring, and try to open others to the one that has gone.
#[test]
fn a_first_call_waits_for_a_rank_that_has_not_heard_that_its_daemon_has_gone() {
    let (mut daemons, job) = threadless_job();
    end(&mut daemons[..1], Signal::TERM);
    thread::scope(|scope| {
        scope.spawn(|| each(&job[1..], |world| sum(world, 100, 3).unwrap()));
        // Longer than a lost link waits for its cause.
        thread::sleep(Duration::from_secs(1));
        sum(&job[0], 100, 3).unwrap();
    });
}

/// Those from before, during and after a restart meet their sends in order, wherever each runs.
#[test]
fn unmatched_receives_hold_no_daemon_up_and_keep_their_order() {
    for variables in [MAPPED, UNMAPPED] {
        let mut daemons = daemons(variables);
        let job = job_of(&daemons, variables, true);
        let receive = || job[1].start(&Operation::receive(0, 5), vec![0u32; LARGE]);
        let send = |value: u32| job[0].start(&Operation::send(1, 6), vec![value; LARGE]);
        let (mut receives, mut sends) = (vec![receive()], vec![send(0)]);
        eventually("it is posted", || daemons[1].status().totals.calls == 1);
        end(&mut daemons[1..], Signal::TERM);
        receives.push(receive());
        sends.push(send(1));
        start_again(&mut daemons[1], variables);
        assert_returns(&job, &daemons);
        each(&job, |world| mixed_calls(world, 1));
        let before = daemons[1].status().totals;
        receives.push(receive());
        sends.push(send(2));
        for (value, (receive, send)) in (0..).zip(receives.into_iter().zip(sends)) {
            let mut data = vec![value; LARGE];
            job[0].send(&data, 1, 5).unwrap();
            assert!(receive.wait().unwrap() == data, "a wrong message");
            data.fill(u32::MAX);
            job[1].receive(&mut data, 0, 6).unwrap();
            assert!(send.wait().unwrap() == data, "a wrong message");
        }
        // The last receive with the first tag, and all with the other.
        assert_eq!(daemons[1].status().totals.completed_calls, before.completed_calls + 4);
    }
}

#[test]
fn a_late_rank_holds_no_daemon_up() {
    let mut daemons = daemons(UNMAPPED);
    let job = job_of(&daemons, UNMAPPED, true);
    let receive = job[1].start(&Operation::receive(0, 5), vec![0u32; LARGE]);
    thread::scope(|scope| {
        scope.spawn(|| each(&job[1..], |world| sum(world, LARGE, 3).unwrap()));
        eventually("both are posted", || daemons[1].status().totals.calls == 2);
        end(&mut daemons[1..], Signal::TERM);
        job[0].send(&vec![9u32; LARGE], 1, 5).unwrap();
        sum(&job[0], LARGE, 3).unwrap();
    });
    assert!(receive.wait().unwrap() == vec![9; LARGE], "a wrong message");
}

#[test]
fn a_daemon_that_is_killed_with_a_call_fails_it_by_name() {
    for operation in [Operation::receive(0, 0), Operation::allreduce(ReduceOp::Sum)] {
        let mut daemons = daemons(MAPPED);
        let job = job_of(&daemons, MAPPED, true);
        let request = job[1].start(&operation, vec![0u32; LARGE]);
        eventually("it is posted", || daemons[1].status().totals.calls == 1);
        end(&mut daemons[1..], Signal::KILL);
        let (error, _) = request.wait().map(drop).unwrap_err().into_parts();
        assert_eq!(error.kind(), ErrorKind::PeerLost);
        assert_has(error, "the daemon of rank 1");
    }
}

#[test]
fn a_job_splits_shrinks_and_grows_while_a_daemon_is_away() {
    let mut daemons = daemons(UNMAPPED);
    let mut job = job_of(&daemons, UNMAPPED, true);
    let (away, meeting) =
        (daemons[1].address, TcpListener::bind("127.0.19.9:0").unwrap().local_addr());
    let meeting = meeting.unwrap().to_string();
    let newcomer = || {
        rank_of(away, UNMAPPED)
            .set("OUTRIGGER_OFFLOAD_THRESHOLD", "4K")
            .set("OUTRIGGER_JOB_ID", "away")
    };
    let port = newcomer().open_port(&meeting).unwrap();
    end(&mut daemons[1..], Signal::TERM);

    job = each(job, |world| world.split(Some(0), 0).unwrap().unwrap());
    each(&job, |world| mixed_calls(world, 1));
    job[0].abort("the test says so");
    job = each(job, |world| {
        eventually("it has failed", || world.failure().is_some());
        world.shrink().unwrap().0
    });
    each(&job, |world| mixed_calls(world, 2));
    thread::scope(|scope| {
        let joined = scope.spawn(|| newcomer().join(&meeting).unwrap());
        assert_eq!(port.wait(1, Duration::from_secs(60)), 1);
        let grow = |world: Communicator| world.grow((world.rank() == 0).then_some(&port));
        job = each(job.drain(..), |world| grow(world).unwrap().unwrap().0);
        job.push(joined.join().unwrap());
    });
    each(&job, |world| mixed_calls(world, 3));
    assert!(job.iter().all(Communicator::is_offloaded));
    start_again(&mut daemons[1], UNMAPPED);
    assert_returns(&job, &daemons);
}

#[test]
fn a_job_that_starts_while_its_daemon_shuts_down_waits_for_the_next() {
    let mut daemon = Daemon::start(ARGUMENTS, &[]);
    let address = daemon.address;
    // A session that is still being set up keeps the daemon from exiting.
    let starting = connect_to_daemon("127.0.0.1", address.port(), &Settings::default()).unwrap();
    eventually("it is admitted", || daemon.status().sessions.len() == 1);
    daemon.process.signal(Signal::TERM);
    eventually("it drains", || daemon.status().draining);
    let job = thread::spawn(move || join(&[address], &[]));
    eventually("it is refused", || daemon.status().sessions_refused > 0);
    drop(starting);
    assert!(daemon.process.exit().success());
    start_again(&mut daemon, &[]);
    sum_all(&job.join().unwrap(), LARGE);
    assert_eq!(daemon.status().totals.completed_calls, 1);
}

#[test]
fn a_job_starts_on_its_hosts_if_a_daemon_drains_while_the_ranks_meet() {
    let daemons = Mutex::new(daemons(UNMAPPED));
    let addresses = daemons.lock().unwrap().each_ref().map(|it| it.address);
    let drained = Once::new();
    let job = try_join(&addresses, UNMAPPED, |_| {
        drained.call_once(|| end(&mut daemons.lock().unwrap()[1..], Signal::TERM));
        Ok(())
    });
    let job = Vec::from_iter(job.into_iter().map(Result::unwrap));
    sum_all(&job, LARGE);
    let mut daemons = daemons.into_inner().unwrap();
    start_again(&mut daemons[1], UNMAPPED);
    assert_returns(&job, &daemons);
}
