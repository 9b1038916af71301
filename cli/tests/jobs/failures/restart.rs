//! A daemon is restarted while a rank is stopped, and the others have posted a collective.

use std::time::Duration;

use super::cast::{Cast, Kind, LARGE, kinds, threadless_kinds};
use super::puppet::Order;

const STOPPED: usize = 1;

/// Long enough for the other ranks to have taken their calls back.
const LONG: Duration = Duration::from_secs(1);

fn restart(kind: Kind, ranks: usize, daemon: usize, count: usize, delay: Duration) {
    let mut cast = Cast::new(kind, ranks);
    cast.drain_while_stopped(STOPPED, daemon, &Order::Sum(count), delay);
    cast.replace_daemon(kind, daemon);
    let is_back = || {
        cast.all(&Order::Sum(count));
        std::thread::sleep(Duration::from_millis(20));
        cast.ranks.iter().all(|rank| rank.ask(Order::UsesDaemon))
    };
    assert!((0..1000).any(|_| is_back()), "offload does not resume");
}

fn restart_each_way(daemon: usize) {
    let ([.., shm, tcp], [.., threadless]) = (kinds(), threadless_kinds());
    restart(shm, 2, daemon, 100, Duration::ZERO);
    restart(tcp, 4, daemon, LARGE, LONG);
    restart(threadless, 3, daemon, 100, LONG);
}

#[test]
fn a_collective_waits_for_a_stopped_rank_while_another_ranks_daemon_restarts() {
    restart_each_way(0);
}

#[test]
fn a_collective_waits_for_a_stopped_rank_while_its_own_daemon_restarts() {
    restart_each_way(STOPPED);
}
