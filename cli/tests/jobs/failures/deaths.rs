//! A rank or a daemon is killed.

use std::time::{Duration, Instant};

use outrigger::ErrorKind;
use rustix::process::Signal;

use super::assert_error;
use super::cast::{Cast, LARGE, kinds, threadless_kinds, timed};
use super::puppet::Order;

#[test]
fn every_rank_names_a_killed_one_and_the_survivors_shrink() {
    for (kind, dead) in kinds().into_iter().chain(threadless_kinds()).zip([0, 2, 2, 0, 2, 0, 0, 2])
    {
        let mut cast = Cast::new(kind, 5);
        cast.tell_all(&Order::SumForever(LARGE));
        let victim = cast.ranks.remove(dead);
        victim.signal(Signal::KILL);
        let errors = timed("from the kill to every error", || cast.errors());
        for error in &errors {
            assert_error(error, ErrorKind::PeerLost, &[&format!("rank {dead}")]);
            assert_eq!(error.ranks(), [dead], "{error}");
        }

        cast.tell_all(&Order::Sum(1));
        assert_eq!(cast.errors(), errors, "a failed communicator refuses work, with the cause");

        cast.tell_all(&Order::Shrink);
        let survivors = Vec::from_iter((0..5).filter(|&rank| rank != dead));
        for rank in &cast.ranks {
            assert_eq!(rank.hear::<Vec<usize>>().unwrap(), survivors);
        }
        cast.all(&Order::Sum(LARGE));
    }
}

#[test]
fn every_rank_names_a_killed_daemon() {
    for kind in kinds().into_iter().chain(threadless_kinds()).filter(|kind| kind.is_offloaded) {
        let cast = Cast::new(kind, 3);
        // A kill between two calls would fail neither.
        cast.daemons[1].signal(Signal::STOP);
        cast.all(&Order::Start(LARGE));
        cast.tell_all(&Order::Await);
        cast.daemons[1].signal(Signal::KILL);
        for error in timed("from the kill to every error", || cast.errors()) {
            assert_error(&error, ErrorKind::PeerLost, &["the daemon of rank 1 at 127.0.0.1"]);
        }
    }
}

#[test]
fn abort_and_drop_return_when_the_peers_are_dead_or_stopped() {
    for kind in kinds() {
        for (signal, drops_first) in
            [(Signal::KILL, true), (Signal::STOP, true), (Signal::STOP, false)]
        {
            let cast = Cast::new(kind, 3);
            cast.ranks[2..].iter().chain(&cast.daemons).for_each(|peer| peer.signal(signal));
            cast.ranks[..2].iter().for_each(|rank| rank.ask(Order::Start(LARGE)));
            if drops_first {
                // A drop waits for its call, as long as that does for a stopped peer.
                cast.ranks[0].ask::<()>(Order::SetTimeout(Duration::from_millis(100)));
                timed(&format!("drop after {signal:?}"), || cast.ranks[0].ask::<()>(Order::Drop));
            }
            timed("abort", || cast.ranks[1].ask::<()>(Order::Abort));
            let (error, _): (outrigger::Error, bool) = cast.ranks[1].ask(Order::AwaitFailure);
            assert!(error.kind() == ErrorKind::Aborted || drops_first, "{error}");
            timed("drop after abort", || cast.ranks[1].ask::<()>(Order::Drop));
        }
    }
}

/// A busy machine can only add time, so the best of a few tries is held to the exact bound.
#[test]
fn the_survivors_of_a_stopped_rank_exit_within_2_s_of_the_timeout() {
    const TIMEOUT: Duration = Duration::from_millis(500);
    for kind in kinds() {
        let time_to_exit = || {
            let mut cast = Cast::new(kind, 3);
            let stopped = cast.ranks.remove(2);
            stopped.signal(Signal::STOP);
            cast.all(&Order::SetTimeout(TIMEOUT));
            let started = Instant::now();
            cast.tell_all(&Order::Sum(LARGE));
            cast.tell_all(&Order::Exit);
            cast.errors().iter().for_each(|it| assert_error(it, ErrorKind::Timeout, &["rank 2"]));
            cast.ranks.iter_mut().for_each(|rank| assert_eq!(rank.last_signal(), None));
            println!("  from the call to every exit: {:.2?}", started.elapsed());
            started.elapsed()
        };
        assert!((0..4).any(|_| time_to_exit() < TIMEOUT + Duration::from_secs(2)), "{kind:?}");
    }
}

/// The first call of a kind is logged by its caller, and a timeout by whoever drives.
#[test]
fn a_panic_while_driving_ends_the_process_and_not_just_the_driver() {
    let (kind, timeout) = (kinds()[0], Order::SetTimeout(Duration::from_millis(50)));
    let (call, wait) = (Order::Start(LARGE), Order::AwaitFailure);
    let in_progress_thread = [timeout, call.clone()];
    let in_wait = [Order::SetTimeout(Duration::from_millis(300)), call, wait];
    for orders in [&[Order::Sum(1)][..], &[Order::Start(1)], &in_wait, &in_progress_thread] {
        let mut cast = Cast::new(kind, 2);
        cast.ranks[0].ask::<()>(Order::BreakLog);
        orders.iter().for_each(|order| cast.ranks[0].tell(order));
        assert_eq!(cast.ranks[0].last_signal(), Some(Signal::ABORT), "{orders:?}");
        cast.ranks[1].tell(&Order::Transfer);
        assert_error(&cast.ranks[1].error(), ErrorKind::PeerLost, &["rank 0"]);
    }
}
