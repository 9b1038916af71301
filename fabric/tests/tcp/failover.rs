//! Lanes that break, and peers that only look as if theirs had.

use std::time::Duration;

use outrigger_core::link::LinkError;

use crate::rig::*;

#[test]
fn a_broken_lane_is_named_fails_over_and_comes_back() {
    for (io_uring, ports) in [(true, [61151, 61152, 61153]), (false, [61154, 61155, 61156])] {
        let mut settings = [pinned(&ports), unpinned(1)];
        settings.iter_mut().for_each(|settings| settings.io_uring = io_uring);
        let mut ends = pair(LOOPBACK, settings);
        for (lane, port) in ports.into_iter().enumerate() {
            let logged = warnings(|| {
                ends.iter_mut().for_each(|end| end.quota += 300);
                run(&mut ends, |ends| ends[1].taken + 250 > ends[0].quota);
                cut(port);
                exchange(&mut ends, 0);
                await_revival(&mut ends, lane);
            });
            let named = |line: &String| line.contains(&format!("(source port {port})"));
            assert!(logged.iter().any(named), "{logged:?}");
            assert!(ends[0].link.stats().failovers > lane as u64);
        }
    }
}

#[test]
fn lanes_that_keep_breaking_deliver_each_frame_once() {
    let ports = [61161, 61162, 61163, 61164];
    let mut ends = pair(LOOPBACK, [pinned(&ports), pinned(&ports)]);
    for round in 0..12 {
        ends.iter_mut().for_each(|end| end.quota += 100);
        run(&mut ends, |ends| ends[1].taken + 100 > ends[0].quota + round * 7);
        // The last lane is spared.
        cut(ports[round as usize % 3]);
        if round % 3 == 1 {
            run_for(&mut ends, Duration::from_millis(100 + 30 * round));
        }
    }
    exchange(&mut ends, 100);
}

#[test]
fn a_direction_that_loses_every_lane_gets_them_back() {
    let ports = [61175, 61176];
    let mut ends = pair(LOOPBACK, [pinned(&ports), unpinned(1)]);
    for round in 0..3 {
        ends.iter_mut().for_each(|end| end.quota += 100);
        run(&mut ends, |ends| ends[1].taken + 90 > ends[0].quota + round * 7);
        ports.into_iter().for_each(cut);
        exchange(&mut ends, 0);
    }
}

#[test]
fn losing_every_lane_fails_an_end_whose_peer_does_not_answer() {
    let ports = [61171, 61172];
    let mut ends = pair(LOOPBACK, [pinned(&ports), unpinned(1)]);
    exchange(&mut ends, 10);
    ports.into_iter().for_each(cut);
    // The second end gives up and closes its own lanes, which fails the first.
    for end in ends.chunks_mut(1).rev() {
        assert_eq!(try_run(end, |_| false), Err(LinkError::Closed));
    }
}

#[test]
fn a_peer_that_does_not_poll_trips_nothing() {
    let mut ends = pair(LOOPBACK, [unpinned(4), unpinned(4)]);
    let logged = warnings(|| {
        // Few enough that some lanes fill the peer's buffers while others stay clear.
        ends[0].quota = 14;
        run_for(&mut ends[..1], Duration::from_millis(2500));
        assert!(!ends[0].has_sent_all());
        exchange(&mut ends, 100);
    });
    assert_eq!(logged, [""; 0]);
}
