//! A host or a DPU goes silent, with no reset, for a while or for good.

#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::process::{self, Command};
use std::thread::sleep;
use std::time::{Duration, Instant};

use outrigger::{ErrorKind, Transport};
use rustix::process::Signal;
use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};

use super::assert_error;
use super::cast::{Cast, Kind, LARGE, kinds, timed};
use super::puppet::Order;
use super::regrouping::{agreed, free_address, join};
use crate::waiting::eventually;

const HOST_TIMEOUT: Duration = Duration::from_secs(3);
/// Longer than anything that the host timeout bounds, with keepalive's whole seconds.
const OUTAGE: Duration = Duration::from_secs(5);

fn run(line: &str) {
    let mut words = line.split(' ');
    assert!(Command::new(words.next().unwrap()).args(words).status().unwrap().success(), "{line}");
}

/// Moves this thread to a new network namespace.
pub fn new_host() -> File {
    // SAFETY: only the network namespace changes, of this thread and the processes it starts.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.expect("this test needs root");
    run("ip link set lo up");
    File::open("/proc/thread-self/ns/net").unwrap()
}

/// Drops the packets that come to this thread's namespace and match `which`.
pub fn cut(which: &str) {
    run(&format!(
        "nft add table inet lab ; add chain inet lab cut {{ type filter hook input priority 0 ; }} ; \
         add rule inet lab cut {which} drop"
    ));
}

pub fn mend() {
    run("nft delete table inet lab");
}

fn tcp(is_offloaded: bool) -> Kind {
    let is_wanted = |it: &Kind| it.transport == Transport::Tcp && it.is_offloaded == is_offloaded;
    kinds().into_iter().find(is_wanted).unwrap()
}

fn hurry(command: &mut Command) {
    command.env("OUTRIGGER_HOST_TIMEOUT", HOST_TIMEOUT.as_secs().to_string());
}

/// A job whose last rank is alone on the second of two hosts, where this thread is left.
fn on_two_hosts(ranks: usize) -> Cast {
    let (kind, hosts) = (tcp(false), [new_host(), new_host()]);
    let enter = |host: usize| move_into_link_name_space(hosts[host].as_fd(), None).unwrap();
    let first = format!("/proc/{}/fd/{}", process::id(), hosts[0].as_raw_fd());
    run(&format!("ip link add eth0 type veth peer name eth0 netns {first}"));
    for host in [0, 1] {
        enter(host);
        run(&format!("ip address add 10.9.0.{}/24 dev eth0", host + 1));
        run("ip link set eth0 up");
    }
    let cast = Cast::prepared(kind, ranks, None, |rank, command| {
        enter(usize::from(rank == Some(ranks - 1)));
        hurry(command.env("OUTRIGGER_ADDR", "eth0"));
    });
    cast.all(&Order::Sum(LARGE));
    cast
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_vanished_host_is_named_and_is_not_taken_for_dead() {
    let cast = on_two_hosts(3);
    cut("iifname eth0");
    let started = Instant::now();
    cast.tell_all(&Order::Sum(LARGE));
    let errors = timed("from the cut to every error", || cast.errors());
    assert!(started.elapsed() >= HOST_TIMEOUT * 3 / 4);
    for error in &errors[..2] {
        assert_error(error, ErrorKind::PeerLost, &["rank 2 on", "has not answered"]);
        assert_eq!(error.ranks(), [2], "{error}");
    }
    cast.tell_all(&Order::Shrink);
    cast.ranks[..2].iter().for_each(|it| assert_eq!(it.hear::<Vec<usize>>().unwrap(), [0, 1]));
    assert_error(&cast.ranks[2].error(), ErrorKind::PeerLost, &["no majority"]);
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_stopped_rank_on_another_host_is_waited_for_even_if_old_connections_are_dead() {
    let cast = on_two_hosts(2);
    cast.ranks[1].signal(Signal::STOP);
    cast.tell_all(&Order::Sum(LARGE));
    sleep(OUTAGE);
    // As when they lie on a dead path, and a new connection takes another.
    cut("tcp flags & syn == 0");
    sleep(OUTAGE);
    mend();
    cast.ranks[1].signal(Signal::CONT);
    cast.ranks.iter().for_each(|rank| rank.hear().unwrap());
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn an_idle_job_rides_out_an_outage_between_its_hosts() {
    let cast = on_two_hosts(2);
    cut("iifname eth0");
    sleep(OUTAGE);
    mend();
    cast.all(&Order::Sum(LARGE));
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn only_a_job_with_a_call_in_flight_loses_a_silent_daemon() {
    let (kind, _host) = (tcp(true), new_host());
    let cast = Cast::prepared(kind, 2, None, |_, command| hurry(command));
    cast.all(&Order::Sum(LARGE));
    // A daemon takes up to a keepalive's interval to see that the call has ended.
    sleep(Duration::from_secs(1));
    cut("iifname lo");
    sleep(OUTAGE);
    mend();
    cast.all(&Order::Sum(LARGE));

    cut("iifname lo");
    cast.tell_all(&Order::Sum(LARGE));
    for error in timed("from the cut to every error", || cast.errors()) {
        assert_error(&error, ErrorKind::PeerLost, &["the daemon of rank", "is gone"]);
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_job_regroups_on_its_hosts_while_the_link_to_a_daemon_is_down() {
    let (kind, _host) = (tcp(true), new_host());
    let (mut cast, port) = (Cast::new(kind, 3), free_address(5));
    let step = Order::Steps { count: LARGE, times: 1 };
    cast.ranks[0].ask::<()>(Order::OpenPort(port.clone()));
    cut(&format!("tcp dport {}", cast.addresses[1].port()));
    cast.tell_all(&Order::Split(1));
    cast.ranks.iter().for_each(|rank| _ = rank.hear::<[usize; 2]>().unwrap());

    drop(cast.ranks.pop());
    cast.tell_all(&step);
    cast.errors();
    cast.tell_all(&Order::Recover);
    agreed(&cast);
    let newcomer = join(cast.spare_of(kind, 1), &port, &[]);
    assert_eq!(cast.ranks[0].ask::<usize>(Order::AwaitNewcomers(1)), 1);
    cast.tell_all(&Order::Grow);
    agreed(&cast);
    assert_eq!(newcomer.hear::<(usize, usize, bool)>().unwrap(), (2, 3, true));
    cast.ranks.push(newcomer);
    cast.all(&step);
    assert!(!cast.ranks.iter().any(|rank| rank.ask(Order::UsesDaemon)));

    mend();
    eventually("offload resumes", || {
        cast.all(&step);
        cast.ranks.iter().all(|rank| rank.ask(Order::UsesDaemon))
    });
}
