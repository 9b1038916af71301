//! Some of a job's ranks in some order, and the calls that they make.

use std::fmt;

use outrigger_core::Rank;
use outrigger_core::call::Collective;
use outrigger_core::engine::Config;
use outrigger_core::schedule::{Algorithm, Topology, Tuning};

use crate::chance::Dice;
use crate::scenario::{FIRST, Job};
use crate::task::Task;

pub struct Communicator {
    /// The job's rank for each of its own.
    pub ranks: Vec<Rank>,
    /// For each call, the task of each rank that takes part.
    pub calls: Vec<Vec<Option<Task>>>,
    /// Whether they are all the same call.
    pub repeats: bool,
    /// The most calls that a rank has in flight.
    pub depth: usize,
    /// Where counters start: at 0, or a few calls short of a wrap.
    pub calls_before: u64,
    tuning: Tuning,
    put_from_bytes: u64,
}

impl Communicator {
    pub fn new(job: &Job, index: usize, seed: u64, dice: &mut Dice) -> Self {
        let mut ranks = Vec::from_iter(0..job.ranks());
        if index != FIRST {
            dice.shuffle(&mut ranks);
            ranks.truncate(2 + dice.index(ranks.len() + 1));
        }
        let algorithm = Algorithm::ALL.get((seed as usize + index) % (Algorithm::ALL.len() + 2));
        let mut new = Self {
            ranks,
            calls: Vec::new(),
            repeats: false,
            depth: dice.pick(&[1, 2, 1000]),
            calls_before: dice
                .pick(&[0u64, 1 << 31, 1 << 32, 1 << 32])
                .saturating_sub(1 + dice.below(3)),
            tuning: Tuning::new(algorithm.copied(), dice.one_in(10)),
            put_from_bytes: dice.pick(&[0, 64, 1024, u64::MAX, u64::MAX]),
        };
        new.choose_calls(job, dice);
        new
    }

    pub fn size(&self) -> u32 {
        self.ranks.len() as u32
    }

    /// Its own rank for one of the job's, if that is a member.
    pub fn rank_of(&self, in_job: Rank) -> Option<Rank> {
        self.ranks.iter().position(|&rank| rank == in_job).map(|rank| rank as Rank)
    }

    pub fn config(&self, job: &Job, rank: Rank) -> Config {
        let topology = Topology::new(self.ranks.iter().map(|&rank| job.topology.host_of(rank)));
        let mut config = Config::new(rank, topology, job.geometry).unwrap();
        (config.tuning, config.calls_before) = (self.tuning, self.calls_before);
        config.put_from_bytes = self.put_from_bytes;
        config.zero_copy_segment_bytes = job.link_geometry().segment_bytes() as u64;
        config
    }

    /// What an error calls the call at `index`: its place among the collectives, or its tag.
    pub fn number(&self, index: usize) -> u64 {
        let first = |tasks: &[Option<Task>]| *tasks.iter().flatten().next().unwrap();
        let is_collective = |tasks: &&Vec<_>| !first(tasks).call.collective.is_tagged();
        match is_collective(&&self.calls[index]) {
            true => {
                self.calls_before + self.calls[..=index].iter().filter(is_collective).count() as u64
            }
            false => first(&self.calls[index]).tag,
        }
    }

    /// Replaces the calls with offloaded ones in which `giver` has no output.
    pub fn take_only_inputs(&mut self, job: &Job, giver: Rank, dice: &mut Dice) {
        let kinds = [Collective::Gather, Collective::Reduce, Collective::Send, Collective::Send];
        let kind = dice.pick(&kinds);
        let gives = |tasks: &Vec<Option<Task>>| {
            tasks[giver as usize].is_some_and(|task| task.senders(giver, self.size()).is_empty())
        };
        let calls = (0..18).map(|_| self.call(job, kind, false, dice)).filter(gives);
        self.calls = calls.take(6).collect();
        self.depth = 1000;
        self.calls.iter_mut().flatten().flatten().for_each(|task| task.call.offloaded = true);
    }

    fn choose_calls(&mut self, job: &Job, dice: &mut Dice) {
        let (ranks, kind) = (self.size(), self.any_kind(dice));
        let call = |kind, is_tiny, dice: &mut Dice| self.call(job, kind, is_tiny, dice);
        let pattern = dice.below(30);
        self.calls = match pattern {
            // Some ranks then run further ahead than the engine remembers, or than a link holds.
            0 if ranks <= 4 && job.communicators <= 2 => {
                (0..100).map(|_| call(kind, true, dice)).collect()
            }
            1 if ranks > 1 => (0..12).map(|_| call(Collective::Send, false, dice)).collect(),
            // The engine caches the plan of a small call that it has made before.
            2..8 => {
                let tasks = call(kind, dice.one_in(2), dice);
                let again = |round| tasks.iter().map(|task| Some((*task)?.again(round))).collect();
                (0..if ranks <= 4 { dice.pick(&[4, 4, 4, 12]) } else { 3 }).map(again).collect()
            }
            _ => {
                let last = dice.below(if job.communicators > 2 { 2 } else { 4 });
                (0..=last).map(|_| call(self.any_kind(dice), false, dice)).collect()
            }
        };
        self.repeats = (2..8).contains(&pattern);
    }

    /// A collective, most often one that the forced algorithm applies to, or a transfer.
    fn any_kind(&self, dice: &mut Dice) -> Collective {
        if self.size() > 1 && dice.one_in(5) {
            return Collective::Send;
        }
        let mut kinds = Collective::ALL[..Collective::Send as usize].to_vec();
        if let Some(algorithm) = self.tuning.algorithm.filter(|_| !dice.one_in(4)) {
            kinds.retain(|&kind| algorithm.applies_to(kind));
        }
        dice.pick(&kinds)
    }

    fn call(
        &self,
        job: &Job,
        kind: Collective,
        is_tiny: bool,
        dice: &mut Dice,
    ) -> Vec<Option<Task>> {
        let (ranks, slice_bytes) = (self.size(), job.geometry.slice_bytes() as u64);
        // Enough for every bank of scratch to be used twice, but not by every pair of many ranks.
        let slices = match kind.has_input_blocks() || kind.has_output_blocks() {
            true => (48 / ranks / ranks).max(1),
            false => 24,
        };
        let longest = slice_bytes * u64::from(slices);
        let most_bytes = match job.geometry.segment_bytes() > 512 {
            true => dice.pick(&[slice_bytes, longest / 4]).min(64 << 10),
            false => dice.pick(&[16, 300, slice_bytes, longest]),
        };
        let mut task = Task::new(kind, ranks, if is_tiny { 16 } else { most_bytes }, dice);
        task.call.offloaded = job.workers > 0 && !dice.one_in(6);
        if kind != Collective::Send {
            return vec![Some(task); ranks as usize];
        }
        // Among the first few ranks, so that transfers often share a link.
        let among = ranks.min(3) as usize;
        let from = dice.index(among);
        let to = (from + 1 + dice.index(among - 1)) % among;
        let mut tasks = vec![None; ranks as usize];
        for (rank, collective, peer) in [(from, kind, to), (to, Collective::Receive, from)] {
            (task.call.collective, task.call.root) = (collective, peer as Rank);
            tasks[rank] = Some(task);
        }
        tasks
    }
}

impl fmt::Display for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { ranks, depth, calls_before, tuning, put_from_bytes, .. } = self;
        write!(f, "ranks {ranks:?}, depth {depth}, after call {calls_before}, {tuning:?}, ")?;
        write!(f, "putting from {put_from_bytes} bytes")?;
        for (index, tasks) in self.calls.iter().enumerate() {
            let mut calls =
                Vec::from_iter(tasks.iter().flatten().map(|task| task.call.to_string()));
            calls.dedup();
            write!(f, "\n  call {index}: {}", calls.join(" / "))?;
        }
        Ok(())
    }
}
