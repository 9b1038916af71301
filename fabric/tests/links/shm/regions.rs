//! How regions are passed, mapped, passed on and let go.

use std::sync::Arc;

use outrigger_core::link::{Access, LinkError, RemoteKey, Route, Sent};
use outrigger_core::memory::View;
use outrigger_fabric::memory::{self, Region};

use super::pair;
use crate::suite::waiting::{arm, fall_asleep, was_rung};
use crate::suite::*;

fn expose(link: &mut End, window: View, access: Access) -> Option<RemoteKey> {
    // SAFETY: each test keeps its regions until its links are dropped.
    unsafe { link.expose(window, access) }.unwrap()
}

#[test]
fn only_large_payloads_of_shared_regions_are_lent() {
    let local = Region::local(SEGMENT).unwrap();
    let mut pair = Pair::new(pair, usual());
    let [small, large] = [frame(0, 100), frame(0, SEGMENT)];
    assert!(matches!(pair.send(large, large.shared(), Route::ZeroCopy), Sent::ZeroCopy(_)));
    assert_eq!(pair.a.stats().copied_bytes, 0);
    assert_eq!(pair.send(small, small.shared(), Route::ZeroCopy), Sent::Copied);
    for unshared in [large.private(), local.view()] {
        assert_eq!(pair.send(large, unshared, Route::ZeroCopy), Sent::Copied);
        assert_eq!(expose(&mut pair.a, unshared, Access::Read), None);
    }
}

#[test]
fn ends_that_are_awake_make_no_system_call() {
    let mut pair = Pair::new(pair, usual());
    frames::stream(&mut pair, 100, |_| 8);
    assert_eq!(pair.a.stats().doorbells + pair.b.stats().doorbells, 0);
    fall_asleep(&mut pair.b, |_| true);
    frames::stream(&mut pair, 100, |_| 8);
    assert_eq!(pair.a.stats().doorbells, 1);
}

#[test]
fn a_wake_up_that_is_read_along_with_a_region_is_not_lost() {
    let mut pair = Pair::new(pair, usual());
    let sent = frame(0, SEGMENT);
    arm(&mut pair.b);
    pass(&mut pair.a, |a| sent.try_send(a, sent.shared(), Route::ZeroCopy)).unwrap();
    assert!(pair.b.peek().unwrap().is_some());
    assert!(was_rung(&pair.b));
}

#[test]
fn a_retired_region_is_unmapped_by_the_peers_next_sweep() {
    let mut pair = Pair::new(pair, usual());
    let remote_key = pair.expose(0, 1, Access::Read);
    let id = pair.a.map(&remote_key).unwrap().unwrap().span.region;
    let imported = Arc::downgrade(&memory::lookup(id).unwrap());
    pair.b.revoke(&remote_key);
    pair.target.retire();
    pair.b.sweep();
    pair.a.poll();
    assert!(memory::lookup(id).is_none() && imported.upgrade().is_some());
    pair.a.sweep();
    assert!(imported.upgrade().is_none());
}

#[test]
fn regions_that_the_peer_is_slow_to_take_are_copied_meanwhile() {
    let mut pair = Pair::new(pair, usual());
    let mut regions = Vec::new();
    let refused = loop {
        let region = Region::shared(4096).unwrap();
        let Some(remote_key) = expose(&mut pair.a, region.view(), Access::Read) else {
            break region;
        };
        pair.a.revoke(&remote_key);
        regions.push(region);
    };
    bytes(refused.view()).copy_from_slice(frame(0, 4096).payload());
    assert_eq!(pair.send(frame(0, 4096), refused.view(), Route::ZeroCopy), Sent::Copied);
    pair.receive(frame(0, 4096));

    // The socket is full, so the messages about these have to wait for room.
    drop(regions);
    pair.a.sweep();
    let remote_key = pair.until(|a, b| {
        b.poll_readable();
        b.sweep();
        expose(a, refused.view(), Access::Read)
    });
    assert!(bytes(pair.b.map(&remote_key).unwrap().unwrap()) == frame(0, 4096).payload());
}

#[test]
fn regions_are_copied_while_the_peer_has_too_many_left_to_sweep() {
    let mut pair = Pair::new(pair, usual());
    let sent = frame(0, 4096);
    let is_lent = |pair: &mut Pair| {
        let region = Region::shared(4096).unwrap();
        bytes(region.view()).copy_from_slice(sent.payload());
        let is_lent = pair.send(sent, region.view(), Route::ZeroCopy) != Sent::Copied;
        pair.receive(sent);
        drop(region);
        pair.a.sweep();
        is_lent
    };
    assert_eq!((0..4200).filter(|_| is_lent(&mut pair)).count(), 4096);

    // A frame that is being read keeps only its own region from a sweep.
    pair.b.sweep();
    let held = frame(0, SEGMENT);
    assert!(matches!(pair.send(held, held.shared(), Route::ZeroCopy), Sent::ZeroCopy(_)));
    assert!(pair.b.peek().unwrap().is_some());
    for _ in 0..4200 {
        let region = Region::shared(4096).unwrap();
        let remote_key = expose(&mut pair.a, region.view(), Access::Read).unwrap();
        assert!(pair.b.map(&remote_key).unwrap().is_some());
        pair.a.revoke(&remote_key);
        drop(region);
        pair.a.sweep();
        pair.b.sweep();
    }
    pair.receive(held);
}

#[test]
fn a_remote_key_of_one_link_is_refused_by_another() {
    let [mut first, mut second] = [(); 2].map(|()| Pair::new(pair, usual()));
    let [remote_key, _] = [&mut first, &mut second].map(|pair| pair.expose(0, 8, Access::Write));
    assert!(matches!(second.a.map(&remote_key), Err(LinkError::Protocol(_))));
}

#[test]
fn a_reader_learns_that_its_window_was_retracted() {
    let mut pair = Pair::new(pair, usual());
    let remote_key = pair.expose(0, 8, Access::Read);
    assert!(pair.a.map(&remote_key).unwrap().is_some());
    assert!(pair.b.retract(&remote_key));
    assert_eq!(pair.a.map(&remote_key).err(), Some(LinkError::Withdrawn));
    pair.target.retire();
    pair.b.sweep();
    pair.settle();
    assert_eq!(pair.a.map(&remote_key).err(), Some(LinkError::Withdrawn));
    assert_eq!(pair.a.failure(), None);
}

#[test]
fn a_quiesce_waits_only_for_writers() {
    let mut reader = Pair::new(pair, usual());
    reader.expose(0, 8, Access::Read);
    assert!(reader.b.quiesce());

    let mut writer = Pair::new(pair, usual());
    writer.expose(0, 8, Access::Write);
    assert!(!writer.b.quiesce());
    assert_eq!(writer.a.peek().err(), Some(LinkError::Closed));
    assert!(!writer.b.quiesce(), "the writer may still be using its mapping");
    assert!(writer.a.quiesce() && writer.b.quiesce());
}

#[test]
fn a_daemon_passes_its_hosts_memory_on_and_the_host_knows() {
    let mut host = Pair::new(pair, usual());
    let mut daemons = Pair::new(pair, usual());
    let remote_key = host.expose(100, SEGMENT, Access::Write);
    let window = host.a.map(&remote_key).unwrap().unwrap();

    let (frame, remote_key) =
        (frame(0, SEGMENT), &expose(&mut daemons.b, window, Access::Write).unwrap());
    daemons.send(frame, frame.private(), Route::Put { remote_key, offset: 0 });
    host.assert_target(100, frame.payload());
    daemons.reverse();
    assert!(matches!(daemons.send(frame, window, Route::ZeroCopy), Sent::ZeroCopy(_)));
    daemons.receive(frame);

    // The host's own daemon is done, but the other can still write.
    assert!(host.a.quiesce());
    assert!(!host.b.quiesce());
    assert!(daemons.b.quiesce() && daemons.a.quiesce());
    assert!(host.b.quiesce());
}

#[test]
#[ignore = "needs a free huge page of 2 MiB"]
fn a_region_on_huge_pages_is_mapped_by_the_peer() {
    let region = Region::shared((2 << 20) - 1).unwrap();
    let mut pair = Pair::new(pair, usual());
    let remote_key = expose(&mut pair.b, region.view(), Access::Write).unwrap();
    let window = pair.a.map(&remote_key).unwrap().unwrap();
    assert_eq!(memory::lookup(window.span.region).unwrap().pages(), memory::Pages::Huge);
    bytes(window).fill(7);
    assert!(bytes(region.view()).iter().all(|&byte| byte == 7));
}
