//! Links that share a context.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use outrigger_core::link::{Route, Sent};
use outrigger_fabric::link::{LinkContext, LinkId, LinkSpec};
use outrigger_fabric::progress::LinkSet;
use outrigger_fabric::task::block_on;
use outrigger_fabric::wait::sleep;
use rustix::event::{PollFd, PollFlags, poll};

use super::*;
use crate::alone::alone;
use crate::suite::*;

/// A link between two contexts, each end set up on a thread of its own.
pub fn join(contexts: [&LinkContext; 2], geometry: Geometry, lanes: u32) -> Ends {
    let mut settings = Settings::default();
    settings.lanes = LanePolicy::with_lanes(lanes);
    let (settings, [first, second]) = (Arc::new(settings), control_connections(LOOPBACK));
    let threads = [(first, true), (second, false)].map(|(mut control, leads)| {
        let context = contexts[usize::from(!leads)].clone();
        let spec = LinkSpec { geometry, leads, settings: settings.clone(), context };
        thread::spawn(move || block_on(super::over_verbs(&mut control, &spec)).unwrap())
    });
    threads.map(|thread| thread.join().unwrap())
}

/// Links from `hub` to `others`. The hub's ends have their indices for ids.
fn star(hub: &LinkContext, others: &LinkContext, count: LinkId, geometry: Geometry) -> Vec<Ends> {
    let link = |id| {
        let mut ends = join([hub, others], geometry, 1);
        ends[0].set_id(id);
        ends
    };
    (0..count).map(link).collect()
}

fn ready_links(context: &LinkContext) -> BTreeSet<LinkId> {
    let mut named = BTreeSet::new();
    context.verbs.poll(&mut |id| assert!(named.insert(id)));
    named
}

fn is_woken(context: &LinkContext, within: Duration) -> bool {
    let descriptor = context.verbs.descriptor().unwrap();
    let mut watched = [PollFd::from_borrowed_fd(descriptor, PollFlags::IN)];
    poll(&mut watched, Some(&within.try_into().unwrap())).unwrap() > 0
}

/// Sends a frame for each credit, from private memory.
pub fn fill(link: &mut End, geometry: Geometry, len: usize) {
    for sent in (0..geometry.window()).map(|number| frame(number, len)) {
        accepted(sent.try_send(link, sent.private(), Route::Slot)).unwrap();
    }
    link.flush();
}

pub fn carry([a, b]: &mut Ends, sent: Numbered) {
    drive(a, |a| accepted(sent.try_send(a, sent.private(), Route::Slot)));
    drive(b, |b| pass(a, |_| sent.take(b)));
}

#[test]
fn a_context_with_no_link_holds_nothing() {
    let context = LinkContext::default();
    context.verbs.arm();
    assert!(ready_links(&context).is_empty() && context.verbs.descriptor().is_none());
    assert_eq!(context.verbs.usage(), Default::default());
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_context_wakes_its_worker_and_names_the_links_with_events() {
    let (hub, others) = Default::default();
    let mut links = star(&hub, &others, 3, usual());
    ready_links(&hub).into_iter().for_each(|id| _ = links[id as usize][0].poll());
    for (number, id) in [(0, 2), (0, 0), (1, 2)] {
        hub.verbs.arm();
        assert!(ready_links(&hub).is_empty() && !is_woken(&hub, Duration::ZERO));
        let sent = frame(number, 8);
        drive(&mut links[id][1], |link| accepted(sent.try_send(link, sent.private(), Route::Slot)));
        assert!(is_woken(&hub, TIMEOUT));
        // The thread that sets up another link reaps the frame, and must leave the wake-up.
        let late = join([&hub, &others], usual(), 1);
        assert!(is_woken(&hub, Duration::ZERO));
        assert_eq!(ready_links(&hub), [id as LinkId].into());
        pass(&mut links[id][0], |link| sent.take(link)).unwrap();
        drop(late);
        eventually(|| {
            hub.verbs.arm();
            ready_links(&hub);
            (!is_woken(&hub, Duration::from_millis(20))).then_some(())
        });
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_set_is_woken_by_its_last_link_and_sleeps_once_that_has_gone() {
    let (hub, others) = Default::default();
    let [ours, theirs] = join([&hub, &others], usual(), 1);
    let mut set = LinkSet::new(hub).unwrap();
    let id = set.insert(ours).unwrap();
    let is_woken = |set: &LinkSet, within| {
        sleep([set.poller().as_fd()], Some(Instant::now() + within)) == [true]
    };
    set.arm();
    set.poll(drop);
    drop(theirs);
    assert!(is_woken(&set, TIMEOUT) && set.poll(|ready| assert_eq!(ready, id)));
    assert!(set.remove(id).unwrap().failure().is_some());
    set.arm();
    assert!(!set.poll(drop) && !is_woken(&set, Duration::ZERO));
}

#[test]
#[ignore = "needs an RDMA device"]
fn one_cq_grows_to_hold_every_qp_and_keeps_its_completions() {
    let (hub, others) = Default::default();
    let mut first = join([&hub, &others], tiny(), 1);
    fill(&mut first[0], tiny(), 8);
    let mut wide = [(); 2].map(|()| join([&hub, &others], tiny(), 32));
    (0..tiny().window()).for_each(|number| drive(&mut first[1], |it| frame(number, 8).take(it)));
    (0..64).for_each(|number| carry(&mut wide[number % 2], frame(number, 200)));
    let usage = hub.verbs.usage();
    assert_eq!((usage.completion_queues, usage.receive_queues), (1, 1));
}

#[test]
#[ignore = "needs an RDMA device"]
fn frames_that_are_held_keep_no_other_link_from_receiving() {
    // More credit than a shared receive queue ever has buffers.
    let (geometry, (hub, others)) = (Geometry::new(4096, 64).unwrap(), Default::default());
    let mut links = star(&hub, &others, 4, geometry);
    let (free, held) = links.split_first_mut().unwrap();
    let mut heads = Vec::new();
    for [ours, theirs] in held.iter_mut() {
        fill(theirs, geometry, 500);
        drive(theirs, |theirs| pass(ours, |_| theirs.is_drained().then_some(())));
        heads.push(pass(ours, |ours| ours.peek()).unwrap().unwrap());
    }
    free.reverse();
    (0..20).for_each(|number| carry(free, frame(number, 4096)));
    let usage = hub.verbs.usage();
    assert!(usage.receive_bytes <= verbs::limits::MOST_RECEIVES * (4096 + 64), "{usage:?}");
    assert!(usage.overflow_bytes > 0);
    assert!(heads.into_iter().all(|head| frame(0, 500).matches(head)));
    for [ours, _] in held {
        (0..geometry.window()).for_each(|number| drive(ours, |it| frame(number, 500).take(it)));
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_stopped_peer_loses_no_lane_and_holds_up_no_other() {
    let (geometry, (hub, stopped, running)) =
        (Geometry::new(4096, 32).unwrap(), Default::default());
    let [mut ours, mut theirs] = join([&hub, &stopped], geometry, 2);
    let mut other = join([&hub, &running], geometry, 1);
    fill(&mut ours, geometry, 1000);
    // Several times as long as a lane may be silent.
    let (end, mut number) = (Instant::now() + Duration::from_secs(3), 0);
    drive(&mut ours, |_| {
        carry(&mut other, frame(number, 4096));
        number += 1;
        (Instant::now() > end).then_some(())
    });
    assert!(!ours.is_drained(), "the peer never ran out of receives");
    assert!(ours.failure().is_none() && ours.stats().lanes.iter().all(|lane| !lane.is_down));
    for number in 0..geometry.window() {
        drive(&mut theirs, |theirs| pass(&mut ours, |_| frame(number, 1000).take(theirs)));
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_link_that_was_refused_staging_is_named_when_some_comes_back() {
    alone(|| {
        promises::give_up_privilege();
        let (hub, others) = Default::default();
        let mut links = star(&hub, &others, 2, usual());
        // The pool cannot grow past its first segment.
        promises::limit_locked_memory(promises::pinned_kib());
        links.iter_mut().for_each(|ends| _ = ends[0].poll());
        let sent = frame(0, SEGMENT);
        let try_send = |link: &mut End| sent.try_send(link, sent.private(), Route::Slot).unwrap();
        assert_eq!([0, 1].map(|id| try_send(&mut links[id][0])), [Sent::Copied, Sent::Refused]);
        assert!(links[1][0].wake_at().is_some() && ready_links(&hub).is_empty());
        drive(&mut links[0][0], |link| link.is_drained().then_some(()));
        assert!(ready_links(&hub).contains(&1) && links[1][0].poll());
        assert_eq!(pass(&mut links[1][0], try_send), Sent::Copied);
        links.iter_mut().for_each(|ends| drive(&mut ends[1], |link| sent.take(link)));
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_link_that_closes_gives_back_what_it_held() {
    let (hub, others) = Default::default();
    let mut usages = Vec::new();
    for _ in 0..4 {
        let [mut ours, mut theirs] = join([&hub, &others], usual(), 1);
        fill(&mut theirs, usual(), 300);
        drive(&mut theirs, |link| link.is_drained().then_some(()));
        ours.poll();
        let unsent = frame(0, SEGMENT);
        accepted(unsent.try_send(&mut ours, unsent.private(), Route::Slot)).unwrap();
        usages.push(hub.verbs.usage());
    }
    assert!(usages.iter().all(|usage| *usage == usages[0]), "{usages:?}");
}

#[test]
#[ignore = "needs an RDMA device"]
fn links_of_different_segments_share_a_cq() {
    let (hub, others) = Default::default();
    for geometry in [tiny(), usual()] {
        carry(&mut join([&hub, &others], geometry, 1), frame(0, geometry.segment_bytes()));
    }
    let usage = hub.verbs.usage();
    assert_eq!((usage.completion_queues, usage.receive_queues), (1, 2));
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_sessions_context_starts_small_and_grows_with_use() {
    let (session, host) = (LinkContext::new(verbs::Protection::session()), Default::default());
    let [mut ours, mut theirs] = join([&session, &host], usual(), 1);
    let buffers = || session.verbs.usage().receive_bytes / SEGMENT;
    assert_eq!(buffers(), 4);
    fill(&mut theirs, usual(), 300);
    drive(&mut theirs, |theirs| pass(&mut ours, |_| theirs.is_drained().then_some(())));
    (0..usual().window()).for_each(|number| drive(&mut ours, |it| frame(number, 300).take(it)));
    assert!(buffers() > usual().window());
}
