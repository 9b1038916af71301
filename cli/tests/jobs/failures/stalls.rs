//! A rank or a daemon stops, a rank never calls, or a link is cut.

#![allow(unsafe_code)]

use std::process::Command;
use std::time::{Duration, Instant};

use outrigger::{Buffer, Error, ErrorKind, Operation, ReduceOp, Transport};
use rustix::process::Signal;
use rustix::thread::{UnshareFlags, unshare_unsafe};

use super::assert_error;
use super::cast::{Cast, LARGE, Process, kinds, threadless_kinds, timed};
use super::puppet::Order;
use crate::waiting::eventually;
use crate::world::World;

const TIMEOUT: Duration = Duration::from_secs(1);

#[test]
fn a_stopped_rank_and_an_absent_one_are_named_after_a_quiet_wait() {
    for kind in kinds() {
        let mut cast = Cast::new(kind, 4);
        let missing = cast.ranks.split_off(2);
        missing[1].signal(Signal::STOP);
        let (waiter, started) = (&cast.ranks[0], Instant::now());
        waiter.ask::<()>(Order::SetTimeout(TIMEOUT));
        // Rank 0 is a call ahead of rank 1, which is no fault of rank 1's.
        cast.all(&Order::Start(1));
        let cpu = waiter.cpu();
        waiter.tell(&Order::Sum(1));
        let error = waiter.error();
        let cpu = waiter.cpu() - cpu;
        println!("  {cpu:?} of CPU in {:.1?}: {error}", started.elapsed());
        assert!(started.elapsed() >= TIMEOUT && cpu < TIMEOUT / 2);
        let faults = ["has not made it (last sequence 1)", "is stopped or cut off"];
        assert_error(&error, ErrorKind::Timeout, &[&["call 2"][..], &faults].concat());
        assert_eq!(error.ranks(), [2, 3], "{error}");
        assert_eq!(cast.ranks[1].ask::<(Error, bool)>(Order::AwaitFailure).0.ranks(), [2, 3]);

        let dump: String = waiter.ask(Order::Dump);
        let lane = format!("rank 1, {} lane 0", kind.transport);
        for part in ["collective 1: allreduce(count 524288, u32, sum)", &lane, "failed: "] {
            assert!(dump.contains(part), "no {part:?} in {dump}");
        }
    }
}

#[test]
fn a_busy_rank_with_no_threads_is_named_and_has_time_to_join_the_survivors() {
    let cast = Cast::new(threadless_kinds()[0], 3);
    let (waiters, absent) = (&cast.ranks[..2], &cast.ranks[2]);
    waiters[0].ask::<()>(Order::SetTimeout(TIMEOUT));
    waiters.iter().for_each(|rank| rank.tell(&Order::Sum(1)));
    for error in waiters.iter().map(Process::error) {
        assert_error(&error, ErrorKind::Timeout, &["not calling progress"]);
        assert_eq!(error.ranks(), [2], "{error}");
    }

    waiters.iter().for_each(|rank| rank.tell(&Order::Shrink));
    // Longer than a rank with threads may be silent.
    std::thread::sleep(Duration::from_millis(3500));
    absent.ask::<()>(Order::Abort);
    absent.tell(&Order::Shrink);
    for rank in &cast.ranks {
        assert_eq!(rank.hear::<Vec<usize>>().unwrap(), [0, 1, 2]);
    }
}

#[test]
fn a_rank_that_is_stopped_for_less_than_the_timeout_is_waited_for() {
    for kind in kinds() {
        let cast = Cast::new(kind, 2);
        cast.ranks[1].signal(Signal::STOP);
        cast.tell_all(&Order::Sum(LARGE));
        std::thread::sleep(Duration::from_millis(700));
        cast.ranks[1].signal(Signal::CONT);
        cast.ranks.iter().for_each(|rank| rank.hear().unwrap());
    }
}

#[test]
fn an_offloaded_call_that_moves_may_outlast_the_timeout() {
    const COUNT: usize = 1 << 20;
    let (timeout, sum) = (2 * TIMEOUT, Operation::allreduce(ReduceOp::Sum));
    let world = World::new(2).daemon(1, 4 << 20).set("OUTRIGGER_SEGMENT_SIZE", 4096);
    world.over_tcp_on(1).without_progress_thread().run(|world| {
        if world.rank() == 0 {
            // The daemon maps this buffer, so its host sees nothing until the end.
            let mut data = Buffer::from_slice(&vec![1u32; COUNT]).unwrap();
            world.barrier().unwrap();
            world.set_timeout(timeout);
            let started = Instant::now();
            world.allreduce(&mut data, ReduceOp::Sum).unwrap();
            assert!(started.elapsed() > timeout && data[..] == vec![2; COUNT]);
        } else {
            // The daemon must ask for each of a thousand pieces, and gets one at a time.
            world.barrier().unwrap();
            let request = world.start(&sum, vec![1u32; COUNT]);
            for _ in 0..300 {
                assert!(!request.wait_for(Duration::ZERO));
                std::thread::sleep(timeout / 200);
            }
            request.wait().unwrap();
        }
    });
}

#[test]
fn a_transfer_that_nobody_meets_names_its_peer_and_tag() {
    for kind in kinds() {
        let cast = Cast::new(kind, 2);
        cast.ranks[1].ask::<()>(Order::SetTimeout(TIMEOUT / 4));
        cast.ranks[1].tell(&Order::Transfer);
        assert_error(&cast.ranks[1].error(), ErrorKind::Timeout, &["from rank 0", "tag 7"]);
    }
}

/// The stopped process has a window onto rank 0's buffer, and writes through it when it wakes.
#[test]
fn memory_that_a_stopped_process_may_write_is_never_handed_out() {
    for kind in kinds() {
        let cast = Cast::new(kind, 2);
        let (ours, writer) = (&cast.ranks[0], cast.daemons.first().unwrap_or(&cast.ranks[1]));
        cast.ranks[1].ask::<()>(Order::Start(LARGE));
        writer.signal(Signal::STOP);
        ours.ask::<()>(Order::Start(LARGE));
        ours.ask::<()>(Order::SetTimeout(TIMEOUT / 4));
        let (error, is_returned): (Error, bool) = ours.ask(Order::AwaitFailure);
        let culprit = if kind.is_offloaded { "the daemon of rank 0" } else { "rank 1" };
        assert_error(&error, ErrorKind::Timeout, &[culprit]);
        assert_eq!(is_returned, kind.transport != Transport::Shm);

        ours.ask::<()>(Order::MarkPool);
        writer.signal(Signal::CONT);
        cast.ranks[1].ask::<(Error, bool)>(Order::AwaitFailure);
        assert!(ours.ask::<bool>(Order::CheckMarks), "a late write");
    }
}

#[test]
fn a_failed_send_waits_for_the_daemon_that_maps_its_data() {
    for kind in kinds().into_iter().filter(|it| it.is_offloaded && it.transport == Transport::Shm) {
        let cast = Cast::new(kind, 2);
        cast.daemons[0].signal(Signal::STOP);
        cast.all(&Order::StartTransfer);
        eventually("the daemon is given the send", || {
            cast.ranks[0].ask::<String>(Order::Dump).contains("waiting for the daemon")
        });
        cast.ranks[0].ask::<()>(Order::Abort);
        let (_, is_returned): (Error, bool) = cast.ranks[0].ask(Order::AwaitFailure);
        assert!(!is_returned, "the daemon has not said that it is finished with the data");
    }
}

#[test]
fn a_transfer_on_a_stopped_daemon_is_not_blamed_on_a_spare_receive() {
    for kind in kinds().into_iter().filter(|kind| kind.is_offloaded) {
        let cast = Cast::new(kind, 2);
        cast.all(&Order::Transfer);
        cast.daemons[0].signal(Signal::STOP);
        cast.ranks[0].ask::<()>(Order::StartSpareReceive);
        cast.ranks[0].ask::<()>(Order::SetTimeout(TIMEOUT));
        cast.tell_all(&Order::Transfer);
        let stuck = "rank 0 is stuck in send(count 1, u8, to rank 1)";
        let parts = [stuck, "waiting for the daemon of rank 0", "the transfer timed out"];
        assert_error(&cast.errors()[0], ErrorKind::Timeout, &parts);
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_cut_link_is_named_with_its_lane() {
    let run = |line: &str| {
        let mut words = line.split(' ');
        assert!(Command::new(words.next().unwrap()).args(words).status().unwrap().success());
    };
    for kind in kinds().into_iter().filter(|kind| kind.transport == Transport::Tcp) {
        // SAFETY: only the network namespace changes, of this thread and the processes it starts.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.expect("this test needs root");
        run("ip link set lo up");
        let cast = Cast::new(kind, 2);
        cast.all(&Order::SetTimeout(TIMEOUT));
        // As on a path whose MTU is too small: data is lost, and the ranks can still confer.
        run("nft add table inet lab");
        run("nft add chain inet lab cut { type filter hook input priority 0 ; }");
        run("nft add rule inet lab cut meta length > 4000 drop");
        cast.tell_all(&Order::Sum(LARGE));
        for error in timed("from the cut to every error", || cast.errors()) {
            let peer = if kind.is_offloaded { "the daemon of rank" } else { "waiting for rank" };
            assert_error(&error, ErrorKind::Timeout, &[peer, "on tcp lane 0", "link is stalled"]);
        }
    }
}
