//! Runs a scenario until nothing can move, and judges all that happens.
//!
//! A rank that is not told of a failure by its own channels keeps going. Only where staging is shared
//! does the failure spread, since a call that will never end may hold what another needs.

use outrigger_core::Rank;
use outrigger_core::engine::Fault;
use outrigger_core::link::LinkError;
use outrigger_core::mux::Event;
use outrigger_core::timing::Nanos;

use crate::caller::Callers;
use crate::chance::{Actor, EventCounts};
use crate::member::{Member, Phase};
use crate::network::Network;
use crate::port::index_of;
use crate::scenario::{FIRST, Scenario, Trouble};
use crate::staging::Pool;

/// Far more than any scenario needs.
const MOST_TURNS: u32 = 5_000_000;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Health {
    /// It must finish, whatever happens to the others.
    Sound,
    /// It may hang, but has yet to lose a rank or a link.
    Doomed,
    Failed,
}

pub struct World<'a> {
    scenario: &'a Scenario,
    network: Network<'a>,
    /// By node, and then by communicator.
    members: Vec<Vec<Option<Member>>>,
    /// By communicator.
    callers: Vec<Callers<'a>>,
    health: Vec<Health>,
    /// By rank.
    pools: Vec<Pool>,
    /// The turns that count towards the trouble.
    turns: u64,
    /// A node that takes no turns for a while.
    paused: Option<usize>,
    is_mistake_found: bool,
}

impl<'a> World<'a> {
    pub fn new(scenario: &'a Scenario) -> Self {
        let Scenario { job, communicators, .. } = scenario;
        let mut network = Network::new(job, !scenario.seed);
        let members_of = |node| {
            network.agenda.wake(Actor::Node(node));
            communicators.iter().enumerate().map(|it| Member::new(&mut network, node, it)).collect()
        };
        let members = (0..job.nodes()).map(members_of).collect();
        let pool = |_| Pool::new(network.agenda.dice.any(), job.is_scarce);
        let pools = (0..job.ranks()).map(pool).collect();
        let callers = communicators.iter().map(Callers::new).collect();
        let mut health = vec![Health::Sound; communicators.len()];
        if let Trouble::Mistake(..) | Trouble::Stall(..) = scenario.trouble {
            health[FIRST] = Health::Doomed;
        }
        Self {
            scenario,
            network,
            members,
            callers,
            health,
            pools,
            turns: 0,
            paused: None,
            is_mistake_found: false,
        }
    }

    /// Returns when it ended and what happened.
    pub fn run(mut self) -> (Nanos, EventCounts) {
        self.come_to_rest();
        self.check_outcome();
        (0..self.health.len()).for_each(|communicator| self.close_everywhere(communicator));
        self.come_to_rest();
        self.check_ending();
        (self.network.agenda.now, self.network.agenda.counts)
    }

    fn come_to_rest(&mut self) {
        for _ in 0..MOST_TURNS {
            let network = &mut self.network;
            match network.agenda.next_turn() {
                Some(Actor::Wire(wire)) => network.wires[wire].take_turn(&mut network.agenda),
                Some(Actor::Node(node) | Actor::EvictionTimer(node))
                    if network.has_stopped[network.job.rank_of(node) as usize] => {}
                Some(Actor::Node(node)) => self.take_turn(node),
                Some(Actor::EvictionTimer(node)) => network.evict_stale_frames(node),
                Some(Actor::Retry(node, _)) => network.agenda.wake(Actor::Node(node)),
                Some(Actor::Resume(node)) => {
                    self.paused = None;
                    network.agenda.wake(Actor::Node(node));
                }
                Some(Actor::Failure(communicator)) => self.close_everywhere(communicator),
                None => return,
            }
        }
        panic!("the job never comes to rest: {}", self.stalls());
    }

    /// A node that has not moved sleeps until a link or a timer wakes it.
    fn take_turn(&mut self, node: usize) {
        let rank = self.scenario.job.rank_of(node);
        self.make_trouble(rank);
        if self.network.has_stopped[rank as usize] || self.paused == Some(node) {
            return;
        }
        (self.network.agenda.may_refuse, self.network.agenda.has_refused) = (true, false);
        let mut order = Vec::from_iter(0..self.health.len());
        self.network.agenda.dice.shuffle(&mut order);
        let mut moved = node == rank as usize && order.iter().any(|&it| self.make_call(rank, it));
        for &communicator in &order {
            let is_passed_over = order.len() > 1 && self.network.agenda.refuses(8);
            moved |= !is_passed_over && self.poll(node, communicator);
        }
        moved |= self.attend(node);
        if moved || self.network.agenda.has_refused {
            return self.network.agenda.wake(Actor::Node(node));
        }
        self.network.agenda.may_refuse = false;
        for communicator in order {
            let moved = self.poll(node, communicator);
            assert!(!moved, "node {node} slept with work to do for communicator {communicator}");
        }
        let members = self.scenario.job.nodes_of(rank).flat_map(|node| &self.members[node]);
        let has_ended = members.flatten().all(|member| member.phase == Phase::Closed);
        if self.scenario.job.leaves && has_ended && self.network.is_drained(rank) {
            self.network.agenda.count("departure");
            self.network.stop(rank);
        }
    }

    fn make_trouble(&mut self, rank: Rank) {
        let turns = match self.scenario.trouble {
            Trouble::Death(who, turns) | Trouble::Outage(who, turns) if who == rank => turns,
            Trouble::Abort(who, turns) if who == rank && self.callers[FIRST].is_busy(rank) => turns,
            _ => return,
        };
        self.turns += 1;
        match self.scenario.trouble {
            _ if self.turns != turns + 1 => {}
            Trouble::Abort(..) => self.abort(rank as usize),
            Trouble::Death(..) => {
                self.network.agenda.count("death");
                self.network.stop(rank);
                self.lose([rank; 2]);
                for (callers, it) in self.callers.iter_mut().zip(&self.scenario.communicators) {
                    it.rank_of(rank).inspect(|&rank| callers.take_buffers_back(rank));
                }
            }
            _ => {
                self.network.agenda.count("outage");
                let ends = self.network.cut_any_link();
                self.lose(ends);
            }
        }
    }

    /// The host may lose its core after it has reused its buffers, and before it has told anybody.
    fn abort(&mut self, host: usize) {
        self.fail(host, FIRST, "abort");
        self.poll(host, FIRST);
        if !self.network.agenda.dice.one_in(3) {
            self.paused = Some(host);
            self.network.agenda.wake_in(Actor::Resume(host), 5_000_000);
        }
    }

    /// Lets the communicators fail that have both these ranks.
    fn lose(&mut self, ranks: [Rank; 2]) {
        for (index, communicator) in self.scenario.communicators.iter().enumerate() {
            if ranks.iter().all(|rank| communicator.ranks.contains(rank)) {
                self.mark_failed(index);
            }
        }
        (0..self.members.len()).for_each(|node| self.network.agenda.wake(Actor::Node(node)));
    }

    fn mark_failed(&mut self, communicator: usize) {
        let job = &self.scenario.job;
        let is_first_failure =
            std::mem::replace(&mut self.health[communicator], Health::Failed) != Health::Failed;
        if is_first_failure && job.workers > 0 && job.communicators > 1 {
            let delay = self.network.agenda.dice.pick(&[10_000, 10_000_000]);
            self.network.agenda.wake_in(Actor::Failure(communicator), delay);
        }
    }

    /// Returns whether it made one.
    fn make_call(&mut self, rank: Rank, communicator: usize) -> bool {
        let Scenario { job, communicators, trouble, .. } = self.scenario;
        let Some(own) = communicators[communicator].rank_of(rank) else { return false };
        let index = self.callers[communicator].made(own);
        // Blocking calls are correct only in an order that all ranks share.
        let is_sound = |other: usize| self.health[other] == Health::Sound;
        let comes_first = |other: usize| {
            communicators[other].rank_of(rank).is_some_and(|own| {
                let callers = &self.callers[other];
                let is_earlier = (callers.made(own), other) < (index, communicator);
                callers.is_busy(own) || (is_earlier && !callers.has_finished(own))
            })
        };
        let must_wait = job.is_blocking[rank as usize]
            && is_sound(communicator)
            && (0..communicators.len()).any(|other| is_sound(other) && comes_first(other));
        let is_stalled = communicator == FIRST && *trouble == Trouble::Stall(rank, index);
        let host = self.members[rank as usize][communicator].as_mut().unwrap();
        !must_wait
            && !is_stalled
            && host.phase == Phase::Open
            && self.callers[communicator].make_call(own, host, &mut self.network)
    }

    /// Returns whether anything moved.
    fn poll(&mut self, node: usize, communicator: usize) -> bool {
        let Scenario { job, communicators, trouble, .. } = self.scenario;
        let Some(member) = &mut self.members[node][communicator] else { return false };
        let (rank, callers) = (job.rank_of(node), &mut self.callers[communicator]);
        let (own, is_host) =
            (communicators[communicator].rank_of(rank).unwrap(), node == rank as usize);
        let (pool, mut completed) = (&mut self.pools[rank as usize], Vec::new());
        let polled = match member.phase {
            Phase::Open => member.poll(&mut self.network, pool, &mut completed),
            Phase::Closing => Ok(member.close(&mut self.network, pool)),
            Phase::Closed => return false,
        };
        pool.report(job.nodes_of(rank).skip(1), &mut self.network.agenda);
        for &call in &completed {
            if callers.complete(own, call as usize) {
                self.network.agenda.count("call checked");
            }
        }
        if is_host && member.phase == Phase::Closed {
            callers.take_buffers_back(own);
        }
        // A rank that has closed checks no announcement.
        let may_close =
            job.leaves && !(communicator == FIRST && matches!(trouble, Trouble::Mistake(..)));
        match polled {
            Ok(moved) if !is_host || member.phase != Phase::Open => return moved,
            Ok(moved) if !may_close || !callers.has_finished(own) => {
                callers.check_unexpected_sends(own, member.engine());
                return moved || !completed.is_empty();
            }
            Err(fault) if !member.is_dismissed_by(fault) => self.judge(node, communicator, fault),
            _ => {
                if self.health[communicator] == Health::Sound {
                    member.check_is_idle(pool, &mut self.network.agenda);
                }
                member.phase = Phase::Closing;
            }
        }
        true
    }

    /// Passes on what the node's links have found. Returns whether anything moved.
    fn attend(&mut self, node: usize) -> bool {
        let mut events = Vec::new();
        let is_probing = self.members[node].iter().flatten().any(|member| member.is_probing);
        let moved = self.network.attend(node, is_probing, &mut events);
        for (event, link) in events {
            let (Event::Opened(id) | Event::Requested(id) | Event::Ready(id)) = event;
            let member = self.members[node][index_of(id)].as_mut().unwrap();
            assert_eq!(member.id(), id);
            match (event, member.phase) {
                (Event::Requested(_), _) => member.requests.push(link),
                (Event::Opened(_), Phase::Closed) => {
                    let (mux, mut end) = self.network.get(link);
                    assert!(mux.close(id, &mut end), "a channel that was never used has memory");
                    end.agenda.count("channel opened too late");
                }
                _ => {}
            }
        }
        moved
    }

    fn judge(&mut self, node: usize, communicator: usize, fault: Fault) {
        let is_mistake = |number, ranks: [Rank; 2]| match self.scenario.trouble {
            Trouble::Mistake(rank, call) if communicator == FIRST => {
                ranks.contains(&rank) && number == self.scenario.communicators[FIRST].number(call)
            }
            _ => false,
        };
        let has_failed = self.health[communicator] == Health::Failed;
        let event = match fault {
            Fault::Mismatch { number, rank, ours, peer, theirs }
                if is_mistake(number, [rank, peer]) && ours != theirs =>
            {
                "mismatch"
            }
            Fault::Length { number, sender, sent, receiver, expected, .. }
                if is_mistake(number, [sender, receiver]) && sent.abs_diff(expected) == 1 =>
            {
                "length mismatch"
            }
            Fault::Link { error: LinkError::Withdrawn, .. } if has_failed => "withdrawn by a peer",
            Fault::Host(LinkError::Withdrawn) if has_failed => "withdrawn by a host",
            Fault::Link { error: LinkError::Closed | LinkError::Lane { .. }, .. }
            | Fault::Host(LinkError::Closed | LinkError::Lane { .. })
                if has_failed =>
            {
                "lost link"
            }
            _ => panic!("communicator {communicator} failed on node {node} without cause: {fault}"),
        };
        self.is_mistake_found |= event.ends_with("mismatch");
        self.fail(node, communicator, event);
    }

    fn fail(&mut self, node: usize, communicator: usize, event: &'static str) {
        self.network.agenda.count(event);
        self.network.agenda.wake(Actor::Node(node));
        self.members[node][communicator].as_mut().unwrap().phase = Phase::Closing;
        self.mark_failed(communicator);
    }

    fn close_everywhere(&mut self, communicator: usize) {
        let members = self.members.iter_mut().filter_map(|members| members[communicator].as_mut());
        for member in members.filter(|member| member.phase == Phase::Open) {
            member.phase = Phase::Closing;
            self.network.agenda.wake(Actor::Node(member.routes.node));
        }
    }

    fn stalls(&self) -> String {
        let members =
            self.members.iter().flatten().flatten().filter(|it| it.phase != Phase::Closed);
        let line = |it: &Member| {
            let (node, communicator) = (it.routes.node, it.routes.communicator);
            let (phase, stall) = (it.phase, it.engine().stall());
            format!("\ncommunicator {communicator} on node {node}: {phase:?}, {stall:?}")
        };
        members.map(line).collect()
    }

    fn check_outcome(&mut self) {
        let is_mistaken = matches!(self.scenario.trouble, Trouble::Mistake(..));
        assert!(
            self.is_mistake_found || !is_mistaken,
            "nobody saw the mismatch: {}",
            self.stalls()
        );
        for (index, communicator) in self.scenario.communicators.iter().enumerate() {
            if self.health[index] != Health::Sound {
                continue;
            }
            let is_over = (0..communicator.size()).all(|it| self.callers[index].has_finished(it));
            assert!(is_over, "communicator {index} hangs: {}", self.stalls());
            let members = self.members.iter_mut().filter_map(|members| members[index].as_mut());
            for member in members.filter(|member| member.phase == Phase::Open) {
                let rank = self.scenario.job.rank_of(member.routes.node);
                member.check_is_idle(&self.pools[rank as usize], &mut self.network.agenda);
                member.check_all_is_taken(&mut self.network);
            }
            self.network.agenda.count(match self.scenario.trouble {
                _ if self.health[FIRST] == Health::Sound => continue,
                Trouble::Stall(..) => "finished beside a stall",
                Trouble::Mistake(..) => "finished beside a mismatch",
                Trouble::Abort(..) => "finished beside an abort",
                _ => "finished beside a lost link",
            });
        }
    }

    fn check_ending(&mut self) {
        let Network { job, has_stopped, .. } = &self.network;
        let is_dead = |it: &Member| has_stopped[job.rank_of(it.routes.node) as usize];
        let mut members = self.members.iter().flatten().flatten();
        let is_over = members.all(|member| member.phase == Phase::Closed || is_dead(member));
        assert!(is_over, "closing hangs: {}", self.stalls());
        self.network.check_all_is_closed();
        self.members.iter_mut().flatten().flatten().for_each(|it| it.routes.scratch.check());
        self.pools.iter_mut().for_each(|pool| pool.blocks.check());
        let is_confirmed =
            !matches!(self.scenario.trouble, Trouble::Death(..) | Trouble::Outage(..));
        self.callers.iter_mut().for_each(|callers| callers.check_buffers(is_confirmed));
    }
}
