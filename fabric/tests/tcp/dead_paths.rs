//! Paths that drop every packet. Each test makes a network namespace for its own thread.

use std::net::Ipv6Addr;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use outrigger_core::link::LinkError;
use outrigger_fabric::ErrorKind;
use outrigger_fabric::task::block_on;

use crate::rig::*;
use crate::rogue::empty_ack;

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

fn spare_packets(matching: &str) {
    command("nft", &format!("insert rule inet lab paths {matching} accept"));
}

fn heal() {
    command("nft", "flush chain inet lab paths");
}

/// The port that accepted the connection from `port`.
fn listening_port_of(port: u16) -> u16 {
    sockets_from(port)[0].peer_addr().unwrap().as_socket().unwrap().port()
}

struct OpenSocket {
    has_unread_bytes: bool,
    local_port: u16,
    peer_port: u16,
}

fn open_sockets() -> Vec<OpenSocket> {
    let listing = Command::new("ss").args(["-tnH", "state", "established"]).output().unwrap();
    let port = |address: &str| address.rsplit(':').next().unwrap().parse().unwrap();
    let parse = |line: &str| {
        let words = Vec::from_iter(line.split_whitespace());
        let (local_port, peer_port) = (port(words[2]), port(words[3]));
        OpenSocket { has_unread_bytes: words[0] != "0", local_port, peer_port }
    };
    String::from_utf8(listing.stdout).unwrap().lines().map(parse).collect()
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
            let mut controls = control_connections(LOOPBACK);
            for (control, seconds) in controls.iter_mut().zip(limits) {
                control.deadline = Instant::now() + Duration::from_secs(seconds);
            }
            for result in establish(controls, [pinned(&[61101, 61102]), unpinned(1)]) {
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
fn an_end_that_reaches_its_peer_only_from_other_ports_fails_at_connect() {
    enter_private_network();
    command("nft", "add rule inet lab paths tcp sport 61101 reject with tcp reset");
    for result in try_pair(LOOPBACK, [unpinned(1), pinned(&[61101])]) {
        let error = result.err().expect("the lane is dead").to_string();
        assert!(error.contains("(source port 61101)") && error.contains("refused"), "{error}");
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn an_end_that_cannot_connect_warns_once_and_its_peer_opens_and_reopens_the_lanes() {
    enter_private_network();
    let [mut left, mut right] = control_connections([127, 0, 0, 2].into());
    command("nft", "add rule inet lab paths ip daddr 127.0.0.1 tcp flags == syn reject");
    let open_end = |control, ports, leads| {
        let mut link = None;
        let logged = warnings(|| link = Some(block_on(open(control, &spec(pinned(ports), leads)))));
        (link.unwrap().unwrap(), logged)
    };
    let ((left, silent), (right, logged)) = thread::scope(|scope| {
        let other = scope.spawn(|| open_end(&mut right, &[61203, 61204], false));
        (open_end(&mut left, &[61201, 61202], true), other.join().unwrap())
    });
    assert!(silent.is_empty() && logged.len() == 1, "{silent:?} {logged:?}");
    assert!(logged[0].contains("from 127.0.0.2 to 127.0.0.1 are not in effect"), "{logged:?}");

    let mut ends = [right, left].map(End::new);
    exchange(&mut ends, 100);
    let is_unpinned = |it: &&OpenSocket| it.local_port.max(it.peer_port) < 61201;
    let sends_lane = |it: &&OpenSocket| it.has_unread_bytes && is_unpinned(it);
    // Frames that the peer leaves unread show which connections carry this direction.
    ends[0].quota += 20;
    run_for(&mut ends[..1], Duration::from_millis(50));
    cut(open_sockets().iter().find(sends_lane).unwrap().peer_port);
    exchange(&mut ends, 100);
    run(&mut ends, |ends| ends[0].link.stats().failovers > 0 && ends[0].lanes_down() == [false; 2]);
    exchange(&mut ends, 100);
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
            assert_eq!(ends[0].lanes_down(), [false, true, false]);
            heal();
            await_revival(&mut ends, 1);
            run(&mut ends, |ends| ends[0].lanes_down() == [false; 3]);
        });
        assert!(logged.iter().any(|line| line.contains("it stalled")), "{logged:?}");
        assert!(logged.iter().all(|line| line.contains("(source port 61102)")), "{logged:?}");
    }
}

/// Acknowledgements leave from a port that nobody chose, so they can share a dead lane's path.
#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn lanes_come_back_though_every_one_of_a_direction_went_silent() {
    enter_private_network();
    for (side, dead, ports) in
        [(0, 0, &[61191, 61192][..]), (1, 1, &[61193, 61194]), (0, 2, &[61195, 61196, 61197])]
    {
        let mut settings = [pinned(ports), unpinned(1)];
        settings.swap(0, side);
        let mut ends = pair(LOOPBACK, settings);
        start_traffic(&mut ends);
        for (lane, &port) in ports.iter().enumerate() {
            drop_packets(&format!(
                "tcp sport {}",
                if lane == dead { port } else { listening_port_of(port) }
            ));
        }
        let logged = warnings(|| {
            // The peer is busy elsewhere, for longer than one that has left is waited for.
            ends[side].quota += 100;
            run_for(&mut ends[side..=side], Duration::from_secs(4));
            assert!(!ends[side].link.is_drained());
            exchange(&mut ends, 100);
        });
        for port in ports {
            let named = |line: &String| line.contains(&format!("(source port {port})"));
            assert!(logged.iter().any(named), "{logged:?}");
        }
        assert!(ends[side].link.stats().lanes[dead].is_down);
        heal();
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_lane_that_loses_its_data_stalls_though_packets_come_back_on_it() {
    enter_private_network();
    let mut ends = pair(LOOPBACK, [pinned(&[61198, 61199]), unpinned(1)]);
    let far_end = sockets_from(listening_port_of(61198)).remove(0);
    start_traffic(&mut ends);
    drop_packets("tcp sport 61198 meta length > 100");
    let deadline = Instant::now() + TIMEOUT;
    while !ends[0].link.stats().lanes[0].is_down {
        assert!(Instant::now() < deadline, "the lane was never given up");
        // It fails once the lane is closed.
        let _ = far_end.send(&empty_ack());
        run_for(&mut ends, Duration::from_millis(10));
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_peer_that_leaves_is_missed_though_a_dead_path_hides_one_closing() {
    enter_private_network();
    for (stayer, ports) in [(0, [61201, 61202]), (1, [61203, 61204])] {
        let mut ends = Vec::from(pair(LOOPBACK, [pinned(&ports), unpinned(1)]));
        for end in ["sport", "dport"] {
            drop_packets(&format!("tcp {end} {}", ports[0]));
        }
        ends.remove(1 - stayer);
        assert_eq!(try_run(&mut ends, |_| false), Err(LinkError::Closed));
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn an_end_that_closes_waits_for_its_last_frames_to_leave_a_dead_lane() {
    enter_private_network();
    let mut ends = pair(LOOPBACK, [pinned(&[61207, 61208]), unpinned(1)]);
    drop_packets("tcp sport 61208");
    ends[0].quota = 7;
    ends[0].send().unwrap();
    assert_ne!(ends[0].sent_bytes()[1], 0);
    assert_eq!(close_first(ends).taken, 7);
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn two_way_lanes_survive_the_loss_of_all_but_one() {
    enter_private_network();
    let mut ends = pair(LOOPBACK, [unpinned(4), unpinned(4)]);
    start_traffic(&mut ends);
    let spared = open_sockets()[0].local_port;
    for end in ["sport", "dport"] {
        spare_packets(&format!("tcp {end} {spared}"));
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
    for first in [unpinned(3), pinned(&[61101, 61102, 61103])] {
        let mut ends = pair(LOOPBACK, [first, unpinned(3)]);
        start_traffic(&mut ends);
        drop_packets("meta l4proto tcp");
        assert_eq!(warnings(|| run_for(&mut ends, Duration::from_millis(1500))), [""; 0]);
        assert!(!ends[0].link.is_drained());
        assert!(ends[0].link.stats().lanes.iter().all(|lane| !lane.is_down));
        heal();
        exchange(&mut ends, 100);
    }
}

/// Ends an outage for the packets that match, and has both ends look before either hears the other.
/// Returns which lanes the first end gave up then.
fn look_at_once_after_an_outage(mut ends: [End; 2], first_through: &[&str]) -> Vec<bool> {
    exchange(&mut ends, 30);
    drop_packets("meta l4proto tcp");
    ends.iter_mut().for_each(|end| end.quota += 100);
    run_for(&mut ends, Duration::from_millis(1200));
    first_through.iter().for_each(|matching| spare_packets(matching));
    std::thread::sleep(Duration::from_millis(1500));
    command("nft", "insert rule inet lab paths meta l4proto tcp drop");
    run_for(&mut ends, Duration::from_millis(50));
    let given_up = ends[0].lanes_down();
    heal();
    exchange(&mut ends, 100);
    given_up
}

/// A link of two unpinned lanes, and the second end's socket on each.
fn two_way_pair() -> ([End; 2], [OpenSocket; 2]) {
    let mut ends = pair(LOOPBACK, [unpinned(2), unpinned(2)]);
    ends[0].quota = 7;
    ends[0].send().unwrap();
    let mut far_ends = open_sockets().into_iter().filter(|it| it.has_unread_bytes);
    (ends, [(); 2].map(|()| far_ends.next().expect("each lane has had a frame")))
}

const SMALL_PACKETS: &str = "meta length < 200";

/// Connections retransmit at times of their own, so each end may see a different one work first.
#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn after_an_outage_each_end_keeps_the_two_way_lane_that_the_other_counts_on() {
    enter_private_network();
    let (ends, [one, other]) = two_way_pair();
    let crossed = format!("tcp sport {{ {}, {} }}", one.local_port, other.peer_port);
    look_at_once_after_an_outage(ends, &[SMALL_PACKETS, &crossed]);
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn after_an_outage_each_end_keeps_the_pinned_lanes_that_the_other_has_tested() {
    enter_private_network();
    let ends = pair(LOOPBACK, [pinned(&[61205, 61206]), unpinned(1)]);
    look_at_once_after_an_outage(ends, &[SMALL_PACKETS]);
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_lane_that_returns_one_way_after_an_outage_gets_no_other_given_up() {
    enter_private_network();
    let (ends, [one, _]) = two_way_pair();
    let inwards = format!("tcp sport {}", one.local_port);
    assert_eq!(look_at_once_after_an_outage(ends, &[&inwards]), [false; 2]);
}
