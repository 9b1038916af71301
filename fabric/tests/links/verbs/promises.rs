//! What only verbs links promise.

use std::sync::Arc;
use std::time::Duration;
use std::{fs, thread};

use outrigger_core::link::{Access, Route};
use outrigger_fabric::link::LinkSpec;
use outrigger_fabric::link::verbs::Protection;
use outrigger_fabric::memory::Region;
use outrigger_fabric::task::block_on;
use outrigger_fabric::{ErrorKind, Registration, Result};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use super::*;
use crate::alone::alone;
use crate::suite::waiting::{fall_asleep, is_readable};
use crate::suite::*;

/// Sets up two ends that differ, and may fail.
pub fn attempt(ends: [(Settings, Protection); 2]) -> [Result<End>; 2] {
    let (mut controls, mut leads) = (control_connections(LOOPBACK).into_iter(), false);
    let threads = ends.map(|(settings, protection)| {
        leads = !leads;
        let spec = LinkSpec {
            geometry: usual(),
            leads,
            settings: Arc::new(settings),
            context: outrigger_fabric::link::LinkContext::new(protection),
        };
        let mut control = controls.next().unwrap();
        thread::spawn(move || block_on(super::over_verbs(&mut control, &spec)))
    });
    threads.map(|thread| thread.join().unwrap())
}

pub fn pinned_kib() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with("VmPin:")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

/// Makes the limit on locked memory apply to root too. No device may be open yet.
pub fn give_up_privilege() {
    let mut sets = capabilities(None).unwrap();
    sets.effective.remove(CapabilitySet::IPC_LOCK);
    set_capabilities(None, sets).unwrap();
}

pub fn limit_locked_memory(kib: u64) {
    let bytes = Some(kib << 10);
    setrlimit(Resource::Memlock, Rlimit { current: bytes, maximum: bytes }).unwrap();
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_burst_is_one_doorbell_and_only_private_payloads_are_copied() {
    let mut pair = Pair::new(pair, usual());
    let small = (0..4).map(|number| frame(number, 8));
    for frame in small.clone() {
        accepted(frame.try_send(&mut pair.a, frame.private(), Route::Slot)).unwrap();
    }
    small.for_each(|frame| pair.receive(frame));
    let stats = pair.a.stats();
    assert_eq!((stats.work_requests, stats.doorbells, stats.copied_bytes), (4, 1, 32));
    // None of the four was signaled. The peer may have returned its credits.
    assert_eq!(stats.completions.saturating_sub(pair.b.stats().work_requests), 0);

    let large = frame(4, SEGMENT);
    pair.carry(large, large.shared(), Route::Slot);
    assert_eq!(pair.a.stats().copied_bytes, 32);
    pair.carry(large, large.private(), Route::Slot);
    assert_eq!(pair.a.stats().copied_bytes, 32 + SEGMENT as u64);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_daemon_reaches_a_sleeping_host_and_exposes_nothing() {
    let ends =
        [Protection::default(), Protection::session()].map(|kind| (Settings::default(), kind));
    let [mut host, mut daemon] = attempt(ends).map(Result::unwrap);
    let (buffer, staging) = (patterned_region(), Region::local(SEGMENT).unwrap());
    // SAFETY: the links hold the regions that they register, and nothing else touches the bytes.
    let remote_key = unsafe {
        assert_eq!(daemon.expose(staging.view(), Access::Read), Ok(None));
        assert_eq!(host.expose(frame(0, 1000).private(), Access::Read), Ok(None));
        host.expose(buffer.view(), Access::Write).unwrap().unwrap()
    };
    fall_asleep(&mut host, |_| true);
    // SAFETY: as above.
    let read = unsafe { daemon.read(&remote_key, 0, staging.view()) }.unwrap().unwrap();
    drive(&mut daemon, |daemon| daemon.is_done(read).unwrap().then_some(()));
    // SAFETY: as above.
    let write =
        unsafe { daemon.write(&remote_key, SEGMENT as u64, staging.view()) }.unwrap().unwrap();
    drive(&mut daemon, |daemon| daemon.is_done(write).unwrap().then_some(()));
    assert!(bytes(buffer.view())[SEGMENT..] == *frame(0, SEGMENT).payload());
    assert!(!is_readable(&host, Duration::from_millis(50)));
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_region_is_registered_once_a_domain() {
    alone(|| {
        let [mut first, mut second] = pair(usual(), Settings::default());
        let sessions = [(); 2].map(|()| (Settings::default(), Protection::session()));
        let [mut third, mut fourth] = attempt(sessions).map(Result::unwrap);
        let (source, sent) = (patterned_region(), frame(0, SEGMENT));
        let growth = [&mut first, &mut second, &mut third, &mut fourth].map(|link| {
            let before = pinned_kib();
            accepted(sent.try_send(link, sent.within(&source), Route::Slot)).unwrap();
            pinned_kib() - before
        });
        let kib = source.view().span.len >> 10;
        assert_eq!(growth, [kib, 0, kib, kib]);
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn the_callers_memory_is_reached_in_place_and_revoked_at_once() {
    alone(|| {
        let mut pair = Pair::new(pair, usual());
        let (sent, before) = (frame(0, SEGMENT), pinned_kib());
        let mut memory = [&[0], sent.payload()].concat();
        // SAFETY: the vector outlives the registration.
        let registration = unsafe { Registration::new(&raw mut memory[1], SEGMENT, Box::new(())) };
        let registration = registration.unwrap();
        pair.carry(sent, registration.view(), Route::Slot);
        assert_eq!(pair.a.stats().copied_bytes, 0);
        assert!(pinned_kib() >= before + (SEGMENT as u64 >> 10));

        // SAFETY: the window is the registration's, whose end closes it.
        let remote_key =
            unsafe { pair.a.expose(registration.view(), Access::Write) }.unwrap().unwrap();
        let (early, late) = (frame(1, SEGMENT), frame(2, SEGMENT));
        let put = Route::Put { remote_key: &remote_key, offset: 0 };
        accepted(early.try_send(&mut pair.b, early.private(), put)).unwrap();
        pair.b.flush();
        drive(&mut pair.a, |link| link.peek().unwrap());
        assert!(memory[1..] == *early.payload());

        // Neither link is told, and the peer still has the key.
        registration.end().unwrap();
        assert_eq!(pinned_kib(), before);
        accepted(late.try_send(&mut pair.b, late.private(), put)).unwrap();
        drive(&mut pair.b, |link| link.failure());
        assert!(memory[0] == 0 && memory[1..] == *early.payload());
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn both_ends_hear_why_one_gave_up() {
    let mut low_port = Settings::default();
    low_port.lanes = LanePolicy::with_port_file("0.0.0.0,0.0.0.0=61100,5000").unwrap();
    let mut no_device = Settings::default();
    no_device.rdma.devices = vec![("absent0".to_owned(), 1)];
    for (settings, cause) in [(low_port, "port 5000"), (no_device, "no RDMA device absent0:1")] {
        for end in attempt(
            [settings, Settings::default()].map(|settings| (settings, Protection::default())),
        ) {
            let error = end.err().unwrap();
            assert!(
                error.kind() == ErrorKind::Config && error.to_string().contains(cause),
                "{error}"
            );
        }
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_low_memlock_limit_is_named() {
    alone(|| {
        give_up_privilege();
        limit_locked_memory(64);
        for end in attempt(Default::default()) {
            let error = end.err().unwrap().to_string();
            let parts = ["needs 833 KiB", "limit is 64 KiB", "ulimit -l"];
            assert!(parts.iter().all(|part| error.contains(part)), "{error}");
        }
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_region_that_cannot_be_registered_is_copied() {
    alone(|| {
        give_up_privilege();
        let mut pair = Pair::new(pair, usual());
        limit_locked_memory(pinned_kib());
        let sent = frame(0, SEGMENT);
        pair.carry(sent, sent.shared(), Route::ZeroCopy);
        assert_eq!(pair.a.stats().copied_bytes, SEGMENT as u64);
        // SAFETY: the target outlives the links.
        assert_eq!(unsafe { pair.b.expose(pair.target.view(), Access::Write) }, Ok(None));
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_forked_child_leaves_its_parents_links_alone_and_makes_its_own() {
    alone(|| {
        let exercise = |pair: &mut Pair| {
            let sent = frame(0, SEGMENT);
            pair.carry(sent, sent.private(), Route::Slot);
        };
        let mut links = Pair::new(pair, usual());
        exercise(&mut links);
        // SAFETY: the process's only other thread waits for this one, and holds no lock.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                let mut own = Pair::new(pair, usual());
                drop(links);
                exercise(&mut own);
            }));
            // SAFETY: it ends the child without running the test harness's code.
            unsafe { libc::_exit(outcome.is_err().into()) };
        }
        exercise(&mut links);
        let mut status = -1;
        // SAFETY: `status` is valid for the call.
        unsafe { libc::waitpid(child, &mut status, 0) };
        assert_eq!(status, 0);
        exercise(&mut links);
    });
}
