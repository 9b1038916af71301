//! A `LinkSet`: what it reports, what wakes it, and which links it leaves alone.

use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::thread;
use std::time::{Duration, Instant};

use outrigger_core::link::{LinkError, Route, Sent};
use outrigger_fabric::ErrorKind;
use outrigger_fabric::link::{LinkContext, LinkId, Transport, shm, tcp};
use outrigger_fabric::progress::LinkSet;
use outrigger_fabric::settings::{LanePolicy, Settings};
use outrigger_fabric::wait::{FutexWait, sleep};
use rustix::io::Errno;

use crate::suite::*;

const NONE: [LinkId; 0] = [];

/// A set, and the other end of each of its links, by id.
pub struct Star {
    pub hub: LinkSet,
    pub peers: Vec<End>,
}

fn connect_to(context: &LinkContext, transport: Transport) -> Ends {
    let (at, contexts) = (Ipv4Addr::LOCALHOST.into(), [context.clone(), LinkContext::default()]);
    match transport {
        Transport::Shm => {
            connect_within(shm::establish, at, usual(), Settings::default(), contexts)
        }
        _ => connect_within(crate::suite::over_tcp, at, usual(), Settings::default(), contexts),
    }
}

impl Star {
    pub fn shm(links: usize) -> Self {
        Self::of(&[Transport::Shm], links)
    }

    pub fn tcp(links: usize) -> Self {
        Self::of(&[Transport::Tcp], links)
    }

    /// Links that take the `transports` in turn.
    fn of(transports: &[Transport], links: usize) -> Self {
        let context = LinkContext::default();
        let mut hub = LinkSet::new(context.clone()).unwrap();
        let peers = (0..).zip(transports.iter().cycle().take(links)).map(|(id, &transport)| {
            let [ours, theirs] = connect_to(&context, transport);
            assert_eq!(hub.insert(ours), Ok(id));
            theirs
        });
        Self { peers: peers.collect(), hub }
    }

    /// Has a peer send a frame to the hub.
    pub fn send(&mut self, id: LinkId, frame: Numbered) {
        let peer = &mut self.peers[id as usize];
        drive(peer, |peer| accepted(frame.try_send(peer, frame.private(), Route::Slot)));
    }

    /// Waits for an event on that link alone, and takes its frame.
    #[track_caller]
    pub fn receive(&mut self, id: LinkId, frame: Numbered) {
        eventually(|| self.hub.poll(|ready| assert_eq!(ready, id)).then_some(()));
        assert!(take(&mut self.hub, id, frame));
    }

    fn ready(&mut self) -> Vec<LinkId> {
        let mut ready = Vec::new();
        assert_eq!(self.hub.poll(|id| ready.push(id)), !ready.is_empty());
        ready
    }

    /// Polls until every link that is going to be armed for idleness is.
    fn idle(&mut self) {
        (0..5000).for_each(|_| assert_eq!(self.ready(), NONE));
    }

    /// Arms the hub, which must then be free to sleep for good.
    #[track_caller]
    fn fall_asleep(&mut self) {
        self.hub.disarm();
        self.hub.arm();
        assert_eq!(self.ready(), NONE);
        assert_eq!(self.hub.wake_at(), None);
        assert!(!self.is_readable(Duration::ZERO));
    }

    fn is_readable(&self, within: Duration) -> bool {
        sleep([self.hub.poller().as_fd()], Some(Instant::now() + within)) == [true]
    }
}

fn take(hub: &mut LinkSet, id: LinkId, frame: Numbered) -> bool {
    let incoming = hub.get(id).peek().unwrap();
    assert!(incoming.is_none_or(|incoming| frame.matches(incoming)));
    hub.get(id).release().unwrap();
    hub.flush(|touched| assert_eq!(touched, id));
    incoming.is_some()
}

fn stars(links: usize) -> impl Iterator<Item = Star> {
    use Transport::{Shm, Tcp};
    [&[Shm][..], &[Tcp], &[Shm, Tcp]].into_iter().map(move |kinds| Star::of(kinds, links))
}

#[test]
fn each_frame_is_reported_once_on_busy_links_and_idle_ones() {
    for mut star in stars(8) {
        for (number, id) in [3, 3, 3, 3, 3, 3, 5, 0, 3, 7, 7, 2].into_iter().enumerate() {
            if number % 5 == 4 {
                star.idle();
            }
            star.send(id, frame(number, 8));
            star.receive(id, frame(number, 8));
        }
        // A frame that lies there is not reported, but the one behind it is.
        for number in 0..2 {
            star.send(1, frame(number, 8));
            eventually(|| (star.ready() == [1]).then_some(()));
            star.idle();
            star.fall_asleep();
            star.hub.disarm();
        }
    }
}

#[test]
fn a_frame_a_credit_and_a_close_wake_the_set() {
    for mut star in stars(4) {
        for id in 0..4 {
            star.fall_asleep();
            star.send(id, frame(0, 8));
            assert!(star.is_readable(TIMEOUT));
            star.receive(id, frame(0, 8));

            let small = frame(1, 8);
            let try_send =
                |hub: &mut LinkSet| small.offer_to(hub.get(id), small.private(), Route::Slot);
            while try_send(&mut star.hub) != Ok(Sent::Refused) {}
            star.hub.flush(|_| {});
            star.fall_asleep();
            for _ in 0..usual().window() {
                drive(&mut star.peers[id as usize], |peer| small.take(peer));
            }
            assert!(star.is_readable(TIMEOUT));
            assert_eq!(star.ready(), [id]);
            assert_eq!(try_send(&mut star.hub), Ok(Sent::Copied));
            star.hub.flush(|_| {});
        }
        for id in (0..4).rev() {
            star.fall_asleep();
            drop(star.peers.pop());
            assert!(star.is_readable(TIMEOUT));
            eventually(|| (star.ready() == [id]).then_some(()));
            assert_eq!(star.hub.link(id).failure(), Some(LinkError::Closed));
        }
        star.fall_asleep();
    }
}

#[test]
fn a_tcp_link_that_is_read_directly_leaves_epoll_only_while_it_is() {
    let (mut star, small) = (Star::tcp(2), frame(0, 8));
    let leave_epoll = |star: &mut Star| {
        star.hub.disarm();
        for _ in 0..200 {
            star.send(0, small);
            star.receive(0, small);
        }
        star.send(0, small);
        assert!(!star.is_readable(Duration::from_millis(20)), "it is still in epoll");
    };
    leave_epoll(&mut star);
    star.hub.arm();
    assert!(star.is_readable(TIMEOUT), "a frame that came meanwhile ends a sleep");
    star.receive(0, small);

    leave_epoll(&mut star);
    star.receive(0, small);
    for id in [1, 1, 1, 1, 1, 1, 0] {
        star.send(id, small);
        star.receive(id, small);
    }

    leave_epoll(&mut star);
    star.receive(0, small);
    star.idle();
    drop(star.peers.remove(0));
    eventually(|| (star.ready() == [0]).then_some(()));
}

#[test]
fn a_wake_up_that_a_poll_has_read_still_ends_the_sleep() {
    let mut star = Star::shm(2);
    star.fall_asleep();
    star.send(0, frame(0, 8));
    assert!(take(&mut star.hub, 0, frame(0, 8)));
    assert_eq!(star.ready(), NONE);
    assert!(!star.is_readable(Duration::ZERO) && star.hub.wake_at().is_some());
}

#[test]
fn a_link_that_is_never_got_still_acknowledges() {
    let mut settings = Settings::default();
    settings.lanes = LanePolicy::with_lanes(2);
    let [ours, mut peer] =
        connect(crate::suite::over_tcp, Ipv4Addr::LOCALHOST.into(), usual(), settings);
    let mut hub = LinkSet::new(LinkContext::default()).unwrap();
    hub.insert(ours).unwrap();
    let large = frame(0, SEGMENT);
    let sent = ticket(large.try_send(&mut peer, large.private(), Route::Slot).unwrap()).unwrap();
    drive(&mut peer, |peer| {
        hub.poll(|_| {});
        hub.flush(|id| panic!("link {id} was not got"));
        peer.is_done(sent).unwrap().then_some(())
    });
}

#[test]
fn idle_tcp_links_are_not_read() {
    let mut star = Star::tcp(8);
    for number in 0..20 {
        star.send(2, frame(number, 8));
        star.receive(2, frame(number, 8));
        star.fall_asleep();
    }
    let reads = |id| star.hub.link(id).stats().work_requests;
    assert_eq!(Vec::from_iter((0..8).filter(|&id| reads(id) > 0)), [2]);
}

#[test]
fn many_tcp_links_share_their_system_calls() {
    const LINKS: LinkId = 70;
    let mut star = Star::tcp(LINKS as usize);
    let numbered = |id| frame(id as usize, [8, 3000][id as usize % 2]);
    for (id, frame) in (0..LINKS).map(|id| (id, numbered(id))) {
        accepted(frame.offer_to(star.hub.get(id), frame.private(), Route::Slot)).unwrap();
    }
    star.hub.flush(|_| {});
    for (id, frame) in (0..LINKS).map(|id| (id, numbered(id))) {
        drive(&mut star.peers[id as usize], |peer| frame.take(peer));
        star.send(id, frame);
        assert_eq!(sleep([star.hub.link(id).descriptor()], Some(Instant::now() + TIMEOUT)), [true]);
    }
    star.hub.arm();
    star.ready();
    assert!((0..LINKS).all(|id| take(&mut star.hub, id, numbered(id))));
    let system_calls: u64 = (0..LINKS).map(|id| star.hub.link(id).stats().doorbells).sum();
    assert_eq!(system_calls, if tcp::probe_io_uring().is_ok() { 4 } else { 2 * u64::from(LINKS) });
}

#[test]
fn only_the_named_links_end_a_futex_wait() {
    let mut star = Star::shm(2);
    let mut futex_wait_after_frame = |id, only: Option<&[LinkId]>| {
        let mut futex_wait = FutexWait::default();
        assert!(star.hub.arm_for_futex_wait(&mut futex_wait, only));
        assert_eq!(star.ready(), NONE);
        star.send(id, frame(0, 8));
        let end = futex_wait.wait(None);
        star.hub.disarm();
        star.receive(id, frame(0, 8));
        end
    };
    for _ in 0..2 {
        assert_eq!(futex_wait_after_frame(1, None), Err(Errno::AGAIN));
        assert_eq!(futex_wait_after_frame(1, Some(&[0])), Err(Errno::TIMEDOUT));
        assert_eq!(futex_wait_after_frame(0, Some(&[0])), Err(Errno::AGAIN));
    }
    let mut mixed = Star::of(&[Transport::Shm, Transport::Tcp], 2);
    let mut can_futex_wait = |only| mixed.hub.arm_for_futex_wait(&mut FutexWait::default(), only);
    assert_eq!([None, Some(&[1][..]), Some(&[0])].map(&mut can_futex_wait), [false, false, true]);
}

#[test]
fn no_wake_up_is_lost_among_many_senders() {
    const FRAMES: usize = 300;
    for Star { mut hub, mut peers } in stars(6) {
        thread::scope(|scope| {
            for peer in &mut peers {
                scope.spawn(move || {
                    for frame in (0..FRAMES).map(|number| frame(number, 8)) {
                        let try_send =
                            |it: &mut End| frame.try_send(it, frame.private(), Route::Slot);
                        waiting::sleep_until(peer, |peer| accepted(try_send(peer)));
                    }
                });
            }
            let (mut taken, deadline) = ([0; 6], Instant::now() + TIMEOUT);
            while taken != [FRAMES; 6] {
                let mut ready = Vec::new();
                hub.arm();
                if !hub.poll(|id| ready.push(id)) {
                    sleep([hub.poller().as_fd()], hub.wake_at().or(Some(deadline)));
                }
                hub.disarm();
                for id in ready {
                    while take(&mut hub, id, frame(taken[id as usize], 8)) {
                        taken[id as usize] += 1;
                    }
                }
                assert!(Instant::now() < deadline, "a wake-up was lost");
            }
        });
    }
}

#[test]
fn ids_are_used_again_and_a_foreign_link_is_refused() {
    let context = LinkContext::default();
    let mut star = Star { hub: LinkSet::new(context.clone()).unwrap(), peers: Vec::new() };
    for transport in [Transport::Shm, Transport::Tcp, Transport::Shm] {
        let [ours, theirs] = connect_to(&context, transport);
        star.fall_asleep();
        assert_eq!(star.hub.insert(ours), Ok(0));
        assert!(star.hub.wake_at().is_some(), "the new link is not armed");
        star.peers = vec![theirs];
        star.send(0, frame(0, 8));
        star.receive(0, frame(0, 8));
        star.hub.get(0);
        assert!(star.hub.remove(0).is_some() && star.hub.remove(0).is_none());
        star.hub.flush(|id| panic!("link {id} is gone"));
    }
    let [foreign, _] = connect_to(&LinkContext::default(), Transport::Shm);
    assert_eq!(star.hub.insert(foreign).unwrap_err().kind(), ErrorKind::InvalidArgument);
}

#[test]
fn a_warm_set_does_not_allocate() {
    for mut star in stars(4) {
        warm::assert_settles(|number| {
            let (id, frame) = (number as LinkId % 4, frame(number, 3000));
            star.hub.arm();
            star.send(id, frame);
            star.hub.disarm();
            star.receive(id, frame);
        });
    }
}
