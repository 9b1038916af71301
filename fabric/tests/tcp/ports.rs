//! Source ports.

use std::net::{Ipv6Addr, TcpListener};

use outrigger_fabric::ErrorKind;
use outrigger_fabric::settings::Settings;

use crate::rig::*;

fn source_ports(end: &End) -> Vec<Option<u16>> {
    end.link.stats().lanes.iter().map(|lane| lane.source_port).collect()
}

#[test]
fn listed_ports_are_the_connections_source_ports() {
    for ip in [LOOPBACK, Ipv6Addr::LOCALHOST.into()] {
        let mut ends = pair(ip, [pinned(&[61091, 61092, 61093]), pinned(&[61094, 61095])]);
        exchange(&mut ends, 200);
        assert_eq!(source_ports(&ends[0]), [61091, 61092, 61093].map(Some));
        assert_eq!(source_ports(&ends[1]), [61094, 61095, 61094].map(Some));
        let sockets = [61091, 61092, 61093, 61094, 61095].map(|port| sockets_from(port).len());
        assert_eq!(sockets, [1, 1, 1, 2, 1]);
        assert!(ends.iter().flat_map(End::sent_bytes).all(|bytes| bytes > 0));
    }
}

#[test]
fn lanes_are_opened_and_reopened_within_the_port_range() {
    let (ports, range) = ([61501, 61502, 61503], 61510..=61512);
    let lookup = |name: &str| (name == "OUTRIGGER_PORT_RANGE").then(|| "61510-61512".into());
    let mut settings = [pinned(&ports), unpinned(1)];
    settings[1].port_range = Settings::from_lookup(lookup).unwrap().port_range;
    let mut ends = pair(LOOPBACK, settings);
    for (lane, port) in ports.into_iter().enumerate() {
        let peer = || sockets_from(port)[0].peer_addr().unwrap().as_socket().unwrap();
        assert!(range.contains(&peer().port()), "{}", peer());
        cut(port);
        exchange(&mut ends, 100);
        await_revival(&mut ends, lane);
        assert!(range.contains(&peer().port()), "{}", peer());
    }
}

#[test]
fn an_end_without_a_line_is_unpinned_and_takes_the_others_count() {
    let mut ends = pair(LOOPBACK, [unpinned(8), pinned(&[61111, 61112])]);
    exchange(&mut ends, 100);
    assert_eq!(source_ports(&ends[0]), [None, None]);
    assert_eq!(source_ports(&ends[1]), [Some(61111), Some(61112)]);
}

#[test]
fn links_share_a_line_and_restart_at_once() {
    for _restart in 0..3 {
        let line = || pinned(&[61121, 61122]);
        let mut pairs: Vec<_> = (0..4).map(|_| pair(LOOPBACK, [line(), line()])).collect();
        pairs.iter_mut().for_each(|ends| exchange(ends, 20));
        assert_eq!(sockets_from(61121).len(), 8);
    }
}

#[test]
fn thirty_two_pinned_lanes_work() {
    let ports: Vec<u16> = (61200..61232).collect();
    let mut ends = pair(LOOPBACK, [pinned(&ports), pinned(&ports)]);
    exchange(&mut ends, 500);
    assert!(ends.iter().flat_map(End::sent_bytes).all(|bytes| bytes > 0));
}

#[test]
fn a_port_that_cannot_be_bound_is_named_at_both_ends() {
    let listener = TcpListener::bind((LOOPBACK, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    for result in try_pair(LOOPBACK, [Settings::default(), pinned(&[61131, port])]) {
        let error = result.err().expect("the port is taken");
        let lane = format!("lane 1 from 127.0.0.1 (source port {port}) to 127.0.0.1: cannot bind");
        assert!(error.to_string().contains(&lane), "{error}");
        assert_eq!(error.kind(), ErrorKind::Connect);
    }
}
