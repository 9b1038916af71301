//! Paths that drop every packet. Each test makes a network namespace for its own thread.

use std::net::Ipv6Addr;
use std::process::Command;
use std::time::{Duration, Instant};

use outrigger_fabric::ErrorKind;

use crate::rig::*;

fn command(program: &str, arguments: &str) {
    let status = Command::new(program).args(arguments.split(' ')).status().unwrap();
    assert!(status.success(), "{program} {arguments}: {status}");
}

fn enter_private_network() {
    // SAFETY: it changes nothing but this thread's network namespace.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0, "this test needs root");
    command("ip", "link set lo up");
    command("nft", "add table inet lab");
    command("nft", "add chain inet lab paths { type filter hook input priority 0 ; }");
}

fn drop_packets(matching: &str) {
    command("nft", &format!("add rule inet lab paths {matching} drop"));
}

fn heal() {
    command("nft", "flush chain inet lab paths");
}

fn start_traffic(ends: &mut [End; 2]) {
    ends.iter_mut().for_each(|end| end.quota += 400);
    run(ends, |ends| ends[1].taken + 350 > ends[0].quota);
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_dead_path_fails_at_connect_with_both_addresses_and_the_port() {
    enter_private_network();
    // The second lets the connection open, and then loses its data.
    for rule in ["tcp sport 61102", "tcp sport 61102 tcp flags & psh != 0"] {
        heal();
        drop_packets(rule);
        // The end that cannot see the fault must hear of it, though its own time ends first.
        for limits in [[6, 5], [5, 6]] {
            let mut talks = conversations(LOOPBACK);
            for (talk, seconds) in talks.iter_mut().zip(limits) {
                talk.set_deadline(Instant::now() + Duration::from_secs(seconds));
            }
            for result in establish(talks, [pinned(&[61101, 61102]), unpinned(1)]) {
                let error = result.err().expect("a lane is dead");
                let lane = "lane 1 from 127.0.0.1 (source port 61102) to 127.0.0.1";
                let cause = format!("{lane}: nothing got through");
                assert!(error.to_string().contains(&cause), "{rule}, {limits:?}: {error}");
                assert_eq!(error.kind(), ErrorKind::Connect);
            }
        }
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_stalled_lane_fails_over_and_returns_with_its_path() {
    enter_private_network();
    // First its data is lost, then only its acknowledgements.
    for (ip, rule) in
        [(LOOPBACK, "tcp sport 61102"), (Ipv6Addr::LOCALHOST.into(), "tcp dport 61102")]
    {
        let line = || pinned(&[61101, 61102, 61103]);
        let mut ends = pair(ip, [line(), line()]);
        let logged = warnings(|| {
            start_traffic(&mut ends);
            drop_packets(rule);
            exchange(&mut ends, 0);
            run_for(&mut ends, Duration::from_millis(1500));
            exchange(&mut ends, 100);
            let down =
                |end: &End| Vec::from_iter(end.link.stats().lanes.iter().map(|it| it.is_down));
            assert_eq!(down(&ends[0]), [false, true, false]);
            heal();
            await_revival(&mut ends, 1);
            run(&mut ends, |ends| down(&ends[0]) == [false; 3]);
        });
        assert!(logged.iter().any(|line| line.contains("it stalled")), "{logged:?}");
        assert!(logged.iter().all(|line| line.contains("(source port 61102)")), "{logged:?}");
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn two_way_lanes_survive_the_loss_of_all_but_one() {
    enter_private_network();
    let mut ends = pair(LOOPBACK, [unpinned(4), unpinned(4)]);
    start_traffic(&mut ends);
    let sockets = Command::new("ss").args(["-tnH", "state", "established"]).output().unwrap();
    let sockets = String::from_utf8(sockets.stdout).unwrap();
    let spared = sockets.split_whitespace().find_map(|word| word.strip_prefix("127.0.0.1:"));
    for end in ["sport", "dport"] {
        command("nft", &format!("add rule inet lab paths tcp {end} {} accept", spared.unwrap()));
    }
    drop_packets("meta l4proto tcp");
    let logged = warnings(|| exchange(&mut ends, 100));
    assert!(!logged.is_empty());
    heal();
    (0..4).for_each(|lane| await_revival(&mut ends, lane));
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn an_outage_of_every_path_is_waited_out() {
    enter_private_network();
    let mut ends = pair(LOOPBACK, [unpinned(3), unpinned(3)]);
    start_traffic(&mut ends);
    drop_packets("meta l4proto tcp");
    assert_eq!(warnings(|| run_for(&mut ends, Duration::from_millis(1500))), [""; 0]);
    assert!(!ends[0].link.is_drained());
    heal();
    exchange(&mut ends, 100);
}
