//! Runs a scenario until nothing can move, and judges all that happens.
//!
//! No news of a failure is spread, so a rank that is not told by its own links keeps going.

use outrigger_core::Rank;
use outrigger_core::call::Collective;
use outrigger_core::engine::{Engine, Fault, Share};
use outrigger_core::lanes::Nanos;
use outrigger_core::link::LinkError;
use outrigger_core::memory::RegionId;

use crate::chance::{Actor, Tally};
use crate::memory::{HOST, Memory, SHARED};
use crate::network::Network;
use crate::operands::Operands;
use crate::port::Port;
use crate::scenario::{Scenario, Trouble};

/// Far more than any scenario needs.
const MOST_TURNS: u32 = 5_000_000;

/// A rank's application.
#[derive(Default)]
struct Caller {
    /// The calls made so far, each with the number of engines that have yet to complete it.
    calls: Vec<Option<(Operands, usize)>>,
    in_flight: usize,
    turns: u64,
}

pub struct World<'a> {
    scenario: &'a Scenario,
    network: Network<'a>,
    engines: Vec<(Engine, Memory)>,
    callers: Vec<Caller>,
    is_mistake_found: bool,
}

impl<'a> World<'a> {
    pub fn new(scenario: &'a Scenario) -> Self {
        let job = &scenario.job;
        let mut network = Network::new(job, !scenario.seed);
        let engine = |index| {
            let config = job.config(network.rank_of(index));
            let scratch = Memory::new(config.scratch_bytes() as u64, RegionId::PRIVATE);
            network.agenda.wake(Actor::Engine(index));
            // SAFETY: the scratch is kept beside its engine.
            (unsafe { Engine::new(config, scratch.view()) }.unwrap(), scratch)
        };
        let engines = (0..job.workers * job.ranks() as usize).map(engine).collect();
        let callers = (0..job.ranks()).map(|_| Caller::default()).collect();
        Self { scenario, network, engines, callers, is_mistake_found: false }
    }

    /// Returns when it ended and what happened.
    pub fn run(mut self) -> (Nanos, Tally) {
        for _ in 0..MOST_TURNS {
            let network = &mut self.network;
            match network.agenda.next_turn() {
                Some(Actor::Pipe(pipe)) => network.pipes[pipe].take_turn(&mut network.agenda),
                Some(Actor::Engine(engine) | Actor::Stager(engine))
                    if network.has_stopped[network.rank_of(engine) as usize] => {}
                Some(Actor::Stager(engine)) => network.complete_staging(engine),
                Some(Actor::Engine(engine)) => self.take_turn(engine),
                None => {
                    self.check_ending();
                    return (self.network.agenda.now, self.network.agenda.tally);
                }
            }
        }
        panic!("the job never comes to rest");
    }

    fn take_turn(&mut self, engine: usize) {
        let rank = self.network.rank_of(engine);
        if self.scenario.trouble == Trouble::Death(rank, self.callers[rank as usize].turns) {
            return self.stop(rank, "death");
        }
        self.callers[rank as usize].turns += 1;
        self.make_call(rank);
        if let Err(fault) = self.poll(engine) {
            return self.fail(rank, fault);
        }
        while let Some(call) = self.engines[engine].0.completed() {
            self.complete(rank, call as usize);
            self.network.agenda.wake(Actor::Engine(engine));
        }
        let may_leave = !matches!(self.scenario.trouble, Trouble::Mistake(_));
        if may_leave && self.has_finished(rank) && self.network.is_drained(rank) {
            self.stop(rank, "departure");
        }
    }

    /// An engine that has not moved sleeps until a link wakes it.
    fn poll(&mut self, index: usize) -> Result<(), Fault> {
        let (engine, mut port) = (&mut self.engines[index].0, Port::new(&mut self.network, index));
        let stays_awake = engine.poll(&mut port)? || port.has_refused;
        if let Some(peer) = port.unreachable {
            return Err(Fault::Link { peer, error: LinkError::Closed });
        }
        if stays_awake {
            self.network.agenda.wake(Actor::Engine(index));
        } else {
            port.may_refuse = false;
            assert_eq!(engine.poll(&mut port), Ok(false), "engine {index} slept with work to do");
        }
        Ok(())
    }

    fn make_call(&mut self, rank: Rank) {
        let (job, caller) = (&self.scenario.job, &mut self.callers[rank as usize]);
        let index = caller.calls.len();
        let Some(tasks) = self.scenario.calls.get(index).filter(|_| caller.in_flight < job.depth)
        else {
            return;
        };
        self.network.agenda.wake(Actor::Engine(rank as usize));
        let Some(task) = &tasks[rank as usize] else { return caller.calls.push(None) };
        let dice = &mut self.network.agenda.dice;
        let region = match job.is_daemon {
            true => dice.pick(&[HOST, HOST, SHARED]),
            false => dice.pick(&[SHARED, SHARED, RegionId::PRIVATE]),
        };
        let operands = Operands::new(task, rank, job.ranks(), region, dice);
        let workers = if task.is_shared { job.workers } else { 1 };
        for worker in 0..workers {
            let engine = worker * job.ranks() as usize + rank as usize;
            let mut command = operands.command;
            command.share = Share { index: worker as u16, of: workers as u16 };
            let mut port = Port::new(&mut self.network, engine);
            // SAFETY: the operands last as long as the world.
            unsafe { self.engines[engine].0.submit(index as u64, &command, &mut port) }.unwrap();
            self.network.agenda.wake(Actor::Engine(engine));
        }
        caller.calls.push(Some((operands, workers)));
        caller.in_flight += 1;
    }

    fn complete(&mut self, rank: Rank, index: usize) {
        let caller = &mut self.callers[rank as usize];
        let (operands, workers) = caller.calls[index].as_mut().unwrap();
        *workers = workers.checked_sub(1).expect("a call completed twice");
        if *workers > 0 {
            return;
        }
        let wrong = operands.first_error();
        assert_eq!(wrong, None, "call {index} left a wrong byte on rank {rank}");
        operands.reuse();
        caller.in_flight -= 1;
        self.network.agenda.count("call checked");

        let tasks = &self.scenario.calls[index];
        let ours = tasks[rank as usize].unwrap();
        let senders = ours.senders(rank, tasks.len() as u32).concat();
        for from in senders.into_iter().filter(|_| !ours.call.offloaded) {
            let agrees = ours.agrees(&tasks[from as usize].unwrap(), from, rank);
            assert!(agrees, "call {index} succeeded on rank {rank}, though rank {from} differs");
            let is_early = self.callers[from as usize].calls.len() <= index;
            let is_barrier = ours.call.collective == Collective::Barrier;
            assert!(!(is_barrier && is_early), "rank {rank} left a barrier before {from} came");
        }
    }

    fn fail(&mut self, rank: Rank, fault: Fault) {
        let is_at_fault =
            |ranks: [Rank; 2]| ranks.map(Trouble::Mistake).contains(&self.scenario.trouble);
        let event = match fault {
            Fault::Mismatch { rank, ours, peer, theirs, .. }
                if is_at_fault([rank, peer]) && ours != theirs =>
            {
                "mismatch"
            }
            Fault::Length { sender, sent, receiver, expected, .. }
                if is_at_fault([sender, receiver]) && sent.abs_diff(expected) == 1 =>
            {
                "length mismatch"
            }
            Fault::Link { peer, error: LinkError::Closed }
                if self.network.has_stopped[peer as usize]
                    && self.scenario.trouble != Trouble::None =>
            {
                "lost link"
            }
            _ => panic!("rank {rank} failed without cause: {fault}"),
        };
        self.is_mistake_found |= event != "lost link";
        self.stop(rank, event);
    }

    /// Fences a rank's links, and gives back the memory of its calls.
    fn stop(&mut self, rank: Rank, event: &'static str) {
        self.network.agenda.count(event);
        self.network.stop(rank);
        let calls = self.callers[rank as usize].calls.iter_mut().flatten();
        calls.filter(|(_, workers)| *workers > 0).for_each(|(operands, _)| operands.reuse());
    }

    fn has_finished(&self, rank: Rank) -> bool {
        let caller = &self.callers[rank as usize];
        caller.calls.len() == self.scenario.calls.len() && caller.in_flight == 0
    }

    fn check_ending(&mut self) {
        let stalls = || Vec::from_iter(self.engines.iter().map(|(engine, _)| engine.stall()));
        let is_untroubled = match self.scenario.trouble {
            Trouble::None => true,
            Trouble::Death(..) => !self.network.agenda.tally.contains_key("death"),
            Trouble::Mistake(_) => {
                assert!(self.is_mistake_found, "nobody saw the mismatch: {:?}", stalls());
                false
            }
        };
        if is_untroubled {
            let is_over = (0..self.scenario.job.ranks()).all(|rank| self.has_finished(rank));
            assert!(is_over, "the job hangs: {:?}", stalls());
            assert!(self.network.stagings.iter().all(Vec::is_empty), "staging outlived its call");
            self.network.pipes.iter_mut().for_each(|pipe| pipe.check_all_is_returned());
        }
        self.engines.iter_mut().for_each(|(_, scratch)| scratch.check_guards());
        let calls = self.callers.iter_mut().flat_map(|caller| caller.calls.iter_mut().flatten());
        for (operands, _) in calls.filter(|(_, workers)| *workers == 0) {
            assert_eq!(operands.first_error(), None, "a write after its call was complete");
        }
    }
}
