//! Every link of a job, and each daemon's way to its host's memory.
//!
//! Engines are numbered `worker * ranks + rank`. Each worker's engines form a job of their own.

use std::collections::BTreeMap;

use outrigger_core::Rank;
use outrigger_core::engine::Channel;
use outrigger_core::memory::View;

use crate::chance::{Actor, Agenda};
use crate::pipe::Pipe;
use crate::scenario::Job;

/// A fetch or a store that has not completed.
pub struct Staging {
    pub ticket: u64,
    /// Its source and target, until the bytes have moved.
    pub unmoved: Option<(View, *mut u8)>,
}

impl Staging {
    pub fn move_bytes(&mut self) {
        if let Some((source, target)) = self.unmoved.take() {
            // SAFETY: the target is as long as the source, and both last as long as the world.
            unsafe { target.copy_from(source.address, source.len()) };
        }
    }
}

pub struct Network<'a> {
    pub job: &'a Job,
    pub agenda: Agenda,
    /// Pipe `n ^ 1` is the other direction of pipe `n`.
    pub pipes: Vec<Pipe>,
    /// By engine.
    pub stagings: Vec<Vec<Staging>>,
    /// By rank.
    pub has_stopped: Vec<bool>,
    /// The pipe from one engine to another, on each channel.
    routes: BTreeMap<(usize, usize, usize), usize>,
}

impl<'a> Network<'a> {
    /// As in a real job, only the links round the ring are open at the start.
    pub fn new(job: &'a Job, seed: u64) -> Self {
        let ranks = job.ranks() as usize;
        let mut network = Self {
            job,
            agenda: Agenda::new(seed),
            pipes: Vec::new(),
            stagings: (0..job.workers * ranks).map(|_| Vec::new()).collect(),
            has_stopped: vec![false; ranks],
            routes: BTreeMap::new(),
        };
        for engine in (0..job.workers * ranks).filter(|_| ranks > 1) {
            let right = (network.rank_of(engine) + 1) % job.ranks();
            if network.route(engine, right, Channel::Collective).is_none() {
                network.connect(engine, right, Channel::Collective);
            }
        }
        network
    }

    pub fn rank_of(&self, engine: usize) -> Rank {
        engine as Rank % self.job.ranks()
    }

    pub fn route(&self, engine: usize, peer: Rank, channel: Channel) -> Option<usize> {
        self.routes.get(&(engine, self.counterpart(engine, peer), channel as usize)).copied()
    }

    pub fn connect(&mut self, engine: usize, peer: Rank, channel: Channel) {
        let (other, topology) = (self.counterpart(engine, peer), &self.job.topology);
        let is_remote = topology.host_of(self.rank_of(engine)) != topology.host_of(peer);
        for (from, to) in [(engine, other), (other, engine)] {
            let actors = [Actor::Pipe(self.pipes.len()), Actor::Engine(from), Actor::Engine(to)];
            self.routes.insert((from, to, channel as usize), self.pipes.len());
            self.pipes.push(Pipe::new(self.job, self.job.media[usize::from(is_remote)], actors));
            self.agenda.wake(Actor::Engine(from));
        }
    }

    pub fn is_drained(&self, rank: Rank) -> bool {
        self.pipes_from(rank).into_iter().all(|pipe| self.pipes[pipe].is_drained())
    }

    /// Fences the links of `rank`.
    pub fn stop(&mut self, rank: Rank) {
        self.has_stopped[rank as usize] = true;
        for pipe in self.pipes_from(rank).into_iter().flat_map(|pipe| [pipe, pipe ^ 1]) {
            self.pipes[pipe].close(&mut self.agenda);
        }
    }

    /// Completes any one of an engine's fetches and stores.
    pub fn complete_staging(&mut self, engine: usize) {
        let stagings = &mut self.stagings[engine];
        stagings.swap_remove(self.agenda.dice.index(stagings.len())).move_bytes();
        self.agenda.wake(Actor::Engine(engine));
        if !stagings.is_empty() {
            self.agenda.wake(Actor::Stager(engine));
        }
    }

    fn counterpart(&self, engine: usize, peer: Rank) -> usize {
        engine - self.rank_of(engine) as usize + peer as usize
    }

    fn pipes_from(&self, rank: Rank) -> Vec<usize> {
        let routes = self.routes.iter().filter(|((from, ..), _)| self.rank_of(*from) == rank);
        routes.map(|(_, &pipe)| pipe).collect()
    }
}
