//! A rank is stopped or late for a while, and the job still succeeds.

use std::thread::sleep;
use std::time::Duration;

use outrigger::Transport;
use rustix::process::Signal;

use super::cast::{Cast, LARGE, kinds};
use super::puppet::Order;

/// Longer than any grace period of a drop.
const DELAY: Duration = Duration::from_millis(1500);

#[test]
fn after_start_up_a_new_link_waits_longer_than_the_connect_timeout() {
    const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
    let [shm, tcp, _, offloaded] = kinds();
    let casts = [shm, tcp, offloaded].map(|kind| Cast::joined(kind, 4, Some(CONNECT_TIMEOUT)));
    for cast in &casts {
        cast.ranks[2].signal(Signal::STOP);
        cast.ranks[0].tell(&Order::Transfer);
    }
    sleep(CONNECT_TIMEOUT + DELAY);
    for cast in &casts {
        cast.ranks[2].signal(Signal::CONT);
        cast.ranks[2].ask::<()>(Order::Transfer);
        cast.ranks[0].hear::<()>().unwrap();
    }
}

/// The broadcasts fit in the root's socket, but not in its peer's.
#[test]
fn what_a_rank_sent_last_reaches_a_peer_that_is_slow_to_take_it() {
    let is_plain_tcp =
        |kind: &super::cast::Kind| kind.transport == Transport::Tcp && !kind.is_offloaded;
    let cast = Cast::joined(kinds().into_iter().find(is_plain_tcp).unwrap(), 2, None);
    let broadcasts = Order::Broadcast { bytes: 60_000, times: 6 };
    cast.ranks[1].signal(Signal::STOP);
    cast.ranks[0].ask::<()>(broadcasts.clone());
    cast.ranks[0].tell(&Order::Exit);
    sleep(DELAY);
    cast.ranks[1].signal(Signal::CONT);
    cast.ranks[1].ask::<()>(broadcasts);
}

#[test]
fn a_call_in_flight_at_exit_completes_for_a_late_peer() {
    let casts = kinds().map(|kind| Cast::new(kind, 2));
    for cast in &casts {
        cast.ranks[0].ask::<()>(Order::Start(LARGE));
        cast.ranks[0].tell(&Order::Exit);
    }
    sleep(DELAY);
    for mut cast in casts {
        cast.ranks[1].ask::<()>(Order::Start(LARGE));
        cast.ranks[1].ask::<()>(Order::Await);
        assert_eq!(cast.ranks[0].last_signal(), None);
    }
}
