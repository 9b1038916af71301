//! A rank exits after a call that succeeded, while the network still holds the call's data.

#![allow(unsafe_code)]

use std::fs;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use outrigger::Transport;
use rustix::thread::{UnshareFlags, unshare_unsafe};

use super::cast::{Cast, Kind, kinds};
use super::puppet::Order;

/// When this returns at the root, most of a second's data has yet to cross the link.
const LAST_CALL: Order = Order::Broadcast { bytes: 3 << 20, times: 1 };

fn run(line: &str) {
    let mut words = line.split(' ');
    let status = Command::new(words.next().unwrap()).args(words).status().unwrap();
    assert!(status.success(), "{line}");
}

fn tcp_kinds() -> impl Iterator<Item = Kind> {
    kinds().into_iter().filter(|kind| kind.transport == Transport::Tcp)
}

/// Two ranks on a TCP link of 20 Mbit/s, in a network namespace of their own, just after the last
/// call has succeeded on rank 0.
fn slow_pair(kind: Kind) -> Cast {
    // SAFETY: only the network namespace changes, of this thread and the processes it starts.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.expect("this test needs root");
    run("ip link set lo mtu 1500 up");
    // As on a long path, a socket accepts far more than it can deliver at once.
    fs::write("/proc/sys/net/ipv4/tcp_wmem", "4194304 4194304 4194304").unwrap();
    run("tc qdisc add dev lo root tbf rate 20mbit burst 32k latency 50ms");
    let cast = Cast::joined(kind, 2, None);
    cast.tell_all(&LAST_CALL);
    cast.ranks[0].hear::<()>().unwrap();
    cast
}

#[test]
#[ignore = "needs root and iproute2"]
fn the_last_call_crosses_a_slow_link() {
    for kind in tcp_kinds() {
        let mut cast = slow_pair(kind);
        cast.ranks[0].tell(&Order::Exit);
        cast.ranks[1].hear::<()>().unwrap();
        assert_eq!(cast.ranks[0].last_signal(), None);
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn the_last_call_outlasts_an_outage() {
    for kind in tcp_kinds() {
        let mut cast = slow_pair(kind);
        run("nft add table inet lab ; \
         add chain inet lab cut { type filter hook input priority 0 ; policy drop ; }");
        cast.ranks[0].tell(&Order::Exit);
        sleep(Duration::from_millis(1500));
        run("nft delete table inet lab");
        cast.ranks[1].hear::<()>().unwrap();
        assert_eq!(cast.ranks[0].last_signal(), None);
    }
}
