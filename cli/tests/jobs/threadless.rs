//! Communicators with no threads. Most tests drive every rank from one thread, where a turn that
//! waited for a peer would never end.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use outrigger::Transport::{Shm, Tcp};
use outrigger::{Communicator, ErrorKind, Operation, Owned, ReduceOp, Request};
use outrigger_fabric::wait::sleep;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use crate::world::{World, drop_together};

const AGES: Duration = Duration::from_secs(30);

/// An edge-triggered loop, as executors have, itself inside another.
struct Reactor<'a> {
    ranks: &'a [Communicator],
    inner: OwnedFd,
    outer: OwnedFd,
    deadlines: Vec<Option<Instant>>,
}

impl<'a> Reactor<'a> {
    fn new(ranks: &'a [Communicator]) -> Self {
        let [inner, outer] = [(); 2].map(|()| epoll::create(CreateFlags::CLOEXEC).unwrap());
        for (rank, token) in ranks.iter().zip(0..) {
            let flags = EventFlags::IN | EventFlags::ET;
            epoll::add(&inner, rank, EventData::new_u64(token), flags).unwrap();
        }
        epoll::add(&outer, &inner, EventData::new_u64(0), EventFlags::IN).unwrap();
        let deadlines = ranks.iter().map(Communicator::progress).collect();
        Self { ranks, inner, outer, deadlines }
    }

    /// Gives a turn to the ranks that ask for one within `timeout`. Returns whether any did.
    fn turn(&mut self, timeout: Duration) -> bool {
        let until = self.deadlines.iter().flatten().copied().chain([Instant::now() + timeout]);
        sleep([self.outer.as_fd()], until.min());
        let mut events = [MaybeUninit::uninit(); 16];
        let (events, _) = epoll::wait(&self.inner, &mut events, Some(&Default::default())).unwrap();
        let mut due = Vec::from_iter(events.iter().map(|event| { event.data }.u64() as usize));
        let is_late = |&rank: &usize| self.deadlines[rank].is_some_and(|at| at <= Instant::now());
        due.extend((0..self.ranks.len()).filter(is_late));
        due.iter().for_each(|&rank| self.deadlines[rank] = self.ranks[rank].progress());
        !due.is_empty()
    }

    fn run_until(&mut self, is_over: impl Fn() -> bool) {
        let started = Instant::now();
        while !is_over() {
            assert!(self.turn(AGES), "the descriptor missed an event");
            assert!(started.elapsed() < 2 * AGES, "it goes round in vain");
        }
    }

    fn finish<D: Owned>(&mut self, requests: Vec<Request<D>>) -> Vec<D> {
        self.run_until(|| requests.iter().all(Request::is_done));
        requests.into_iter().map(|request| request.wait().unwrap()).collect()
    }
}

#[test]
fn one_loop_opens_every_link_moves_the_data_and_falls_quiet() {
    for world in World::of_every_kind(5) {
        world.without_threads().run_together(|ranks| {
            let mut reactor = Reactor::new(ranks);
            let blocks = |rank: usize| (0..5).flat_map(move |to| [(10 * rank + to) as u32; 9000]);
            let start = |it: &Communicator| {
                it.start(&Operation::alltoall(), Vec::from_iter(blocks(it.rank())))
            };
            for (data, rank) in reactor.finish(ranks.iter().map(start).collect()).iter().zip(0..) {
                assert!(data.iter().copied().eq((0..5).flat_map(|from| [10 * from + rank; 9000])));
            }

            let send = ranks[3].start(&Operation::send(0, 7), vec![9u8]);
            let receive = ranks[0].start(&Operation::receive(3, 7), vec![0u8]);
            assert_eq!(reactor.finish(vec![send, receive]), [[9], [9]]);
            assert!((0..1000).any(|_| !reactor.turn(Duration::from_millis(50))), "it spins");
        });
    }
}

#[test]
fn news_of_a_failure_is_passed_on_by_idle_loops() {
    // Rank 3 is no neighbour of rank 0.
    World::new(8).without_threads().run_together(|ranks| {
        let mut reactor = Reactor::new(&ranks[1..]);
        ranks[0].abort("the test says so");
        assert_eq!(ranks[3].failure(), None, "some thread told it");
        reactor.run_until(|| ranks.iter().all(|rank| rank.failure().is_some()));
        assert_eq!(ranks[3].failure(), ranks[0].failure());
    });
}

#[test]
fn a_rank_may_be_away_for_longer_than_a_link_may_take() {
    const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
    let world = World::new(4).set("OUTRIGGER_CONNECT_TIMEOUT", CONNECT_TIMEOUT.as_secs());
    // Each of ranks 0 and 1 meets one that has threads. Rank 0 is called, and rank 1 calls and goes.
    world.without_threads_on(0..2).run(|world| {
        let (rank, peer) = (world.rank(), (world.rank() + 2) % 4);
        let operation = if rank < 2 { Operation::receive } else { Operation::send }(peer, 0);
        let start = || world.start(&operation, vec![rank as u8]);
        let early = (rank > 0).then(start);
        if rank < 2 {
            world.progress();
            thread::sleep(CONNECT_TIMEOUT + Duration::from_millis(500));
        }
        assert_eq!(early.unwrap_or_else(start).wait().unwrap(), [rank.max(peer) as u8]);
        world.barrier().unwrap();
    });
}

#[test]
fn a_link_that_stood_still_while_its_rank_was_away_is_no_timeout() {
    const TIMEOUT: Duration = Duration::from_secs(1);
    World::new(2).without_threads_on(0..1).run(|world| {
        if world.rank() == 0 {
            world.set_timeout(TIMEOUT);
            let request = world.start(&Operation::receive(1, 0), vec![0u8]);
            world.progress();
            thread::sleep(TIMEOUT);
            world.progress();
            assert_eq!(request.wait().unwrap(), [9]);
        } else {
            world.send(&[9u8], 0, 0).unwrap();
        }
    });
}

#[test]
fn the_ring_closes_past_ranks_that_are_away() {
    // Of 12 ranks, every third stays. No two of those are neighbours at first.
    let ranks = World::new(12).without_threads().run(|world| world);
    let (stayers, leavers): (Vec<_>, Vec<_>) = ranks.into_iter().partition(|it| it.rank() % 3 == 0);
    drop_together(leavers);
    let (mut ranks, away): (Vec<_>, Vec<_>) =
        stayers.into_iter().partition(|it| it.rank() % 2 == 0);
    let have_heard = |ranks: &[Communicator]| ranks.iter().all(|rank| rank.failure().is_some());
    ranks[0].abort("the test says so");
    Reactor::new(&ranks).run_until(|| have_heard(&ranks));
    ranks.extend(away);
    assert!(!have_heard(&ranks));
    Reactor::new(&ranks).run_until(|| have_heard(&ranks));
    drop_together(ranks);
}

#[test]
fn a_rank_that_never_has_to_wait_still_hears_news() {
    World::new(2).without_threads().run(|world| {
        if world.rank() == 1 {
            world.abort("the test says so");
        }
        let started = Instant::now();
        // This takes one step, as a call does whose data is there already, and never rests.
        while world.failure().is_none() {
            assert!(started.elapsed() < AGES, "it never heard");
            world.set_timeout(AGES);
        }
    });
}

#[test]
fn a_peer_that_leaves_at_any_step_of_a_set_up_is_lost() {
    let leave = |transport, leaver: usize, rounds: usize| {
        let mut ranks = World::new(2).over(transport).without_threads().run(|world| world);
        let request = ranks[1 - leaver].start(&Operation::receive(leaver, 0), vec![0u8]);
        for rank in ranks.iter().cycle().take(2 * rounds) {
            sleep([rank.as_fd()], Some(Instant::now() + Duration::from_millis(20)));
            rank.progress();
        }
        drop(ranks.remove(leaver));
        let error = outrigger::Error::from(request.wait().unwrap_err());
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::PeerLost, &[leaver][..]), "{error}");
    };
    for (transport, leaver) in [Shm, Tcp].into_iter().flat_map(|it| [(it, 0), (it, 1)]) {
        thread::scope(|scope| {
            for rounds in 0..8 {
                scope.spawn(move || leave(transport, leaver, rounds));
            }
        });
    }
}

#[test]
fn blocking_calls_subgroups_and_the_daemons_answers_need_no_loop() {
    for world in World::of_every_kind(4) {
        world.without_threads().run(|world| {
            let half = world.split(Some(world.rank() as u64 % 2), 0).unwrap().unwrap();
            let mut sums = [world.rank() as u32];
            half.allreduce(&mut sums, ReduceOp::Sum).unwrap();
            assert_eq!(sums, [2 + 2 * (world.rank() as u32 % 2)]);
            assert_eq!(half.stats().dpu_peers.is_empty(), !world.is_offloaded());
            world.barrier().unwrap();
        });
    }
}

/// Rank 1 announces its call to rank 4, to which the world has no link.
#[test]
fn a_subgroups_last_caller_does_not_need_those_that_have_finished() {
    let (finished, last) = (Barrier::new(3), 1);
    World::new(16).without_threads().run(|world| {
        if let Some(group) = world.subset(&[0, last, 4]).unwrap() {
            group.set_timeout(Duration::from_secs(5));
            let is_last = world.rank() == last;
            is_last.then(|| finished.wait());
            let mut data = [world.rank() as u8 + 7];
            let outcome = group.broadcast(&mut data, 0);
            (!is_last).then(|| finished.wait());
            finished.wait();
            assert_eq!((outcome, data), (Ok(()), [7]));
        }
        world.barrier().unwrap();
    });
}
