//! What a seed asks for: a job, its communicators, and what goes wrong.

use std::fmt;

use outrigger_core::Rank;
use outrigger_core::link::Geometry;
use outrigger_core::schedule::Topology;
use outrigger_core::timing::Nanos;

use crate::chance::Dice;
use crate::communicator::Communicator;
use crate::wire::Medium;

/// The communicator that stalls, differs or aborts. Its ranks are the job's own.
pub const FIRST: usize = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    /// Nothing may fail.
    None,
    /// This rank makes the call with this index differently from the others.
    Mistake(Rank, usize),
    /// This rank never makes the call with this index.
    Stall(Rank, usize),
    /// This rank gives up, and takes its buffers back, after so many turns with a call in flight.
    Abort(Rank, u64),
    /// This rank dies, with its daemon, after so many turns of its own.
    Death(Rank, u64),
    /// Some link loses all its lanes, after so many turns of this rank.
    Outage(Rank, u64),
}

#[derive(Debug)]
pub struct Job {
    pub topology: Topology,
    pub geometry: Geometry,
    /// The workers of each rank's daemon, or 0 if it has none.
    pub workers: usize,
    /// What joins ranks on one host, and on two.
    media: [Medium; 2],
    /// By rank, what joins it to its daemon.
    to_daemon: Vec<Medium>,
    pub lanes: usize,
    pub communicators: usize,
    /// By rank, whether it waits for each call before it makes one on another communicator.
    pub is_blocking: Vec<bool>,
    /// Whether a daemon has staging for only one call at a time.
    pub is_scarce: bool,
    /// How long a frame may lie at the head of a link that nobody is known to be waiting on.
    pub eviction_delay: Nanos,
    /// Whether ranks close a communicator, and leave, as soon as they have finished.
    pub leaves: bool,
}

pub struct Scenario {
    pub seed: u64,
    pub job: Job,
    pub communicators: Vec<Communicator>,
    pub trouble: Trouble,
}

impl Job {
    /// Links carry longer frames than slots need, for calls on shared memory.
    pub fn link_geometry(&self) -> Geometry {
        let (bytes, segments) = (self.geometry.segment_bytes(), self.geometry.slice_segments());
        Geometry::new(2 * bytes as u32, segments as u32).unwrap()
    }

    fn new(dice: &mut Dice) -> Self {
        let communicators = dice.pick(&[1, 1, 1, 1, 1, 1, 2, 2, 3, 4, 6, 6]);
        let most_ranks =
            dice.pick(&[3, 4, 5, 6, 8, 9, 16][..if communicators > 1 { 3 } else { 7 }]);
        let ranks = if dice.one_in(50) { 1 } else { 2 + dice.below(most_ranks - 1) };
        let hosts = dice.pick(&[1, 2, 3, 4, ranks]);
        let is_in_blocks = dice.one_in(2);
        let host_of = |rank| if is_in_blocks { rank * hosts / ranks } else { dice.below(hosts) };
        let topology = Topology::new((0..ranks).map(host_of));
        let (has_daemon, network) = (dice.one_in(2), dice.pick(&[Medium::Verbs, Medium::Tcp]));
        // Only large calls ask to send, and bid for staging.
        let is_large = ranks <= 4 && dice.one_in(if communicators > 2 { 2 } else { 10 });
        let segment_bytes = if is_large { 8192 } else { dice.pick(&[256, 512, 512]) };
        Self {
            topology,
            geometry: Geometry::new(segment_bytes, dice.pick(&[1, 1, 2, 4])).unwrap(),
            workers: if has_daemon { dice.pick(&[1, 1, 2, 3]) } else { 0 },
            to_daemon: (0..ranks)
                .map(|_| dice.pick(&[Medium::Mapped, Medium::Verbs, Medium::Tcp]))
                .collect(),
            media: [dice.pick(&[Medium::Mapped, Medium::Mapped, network]), network],
            lanes: dice.pick(&[1, 2, 4]),
            communicators,
            is_blocking: (0..ranks).map(|_| communicators > 1 && dice.one_in(3)).collect(),
            is_scarce: !dice.one_in(3),
            eviction_delay: dice.pick(&[10_000, 10_000_000]),
            leaves: !dice.one_in(3),
        }
    }

    pub fn ranks(&self) -> u32 {
        self.topology.ranks()
    }

    pub fn nodes(&self) -> usize {
        (1 + self.workers) * self.ranks() as usize
    }

    pub fn rank_of(&self, node: usize) -> Rank {
        node as Rank % self.ranks()
    }

    /// The node of `rank` in the team of `node`.
    pub fn counterpart(&self, node: usize, rank: Rank) -> usize {
        node - self.rank_of(node) as usize + rank as usize
    }

    /// The host of `rank`, and then its daemon's workers.
    pub fn nodes_of(&self, rank: Rank) -> impl Iterator<Item = usize> + use<> {
        (rank as usize..self.nodes()).step_by(self.ranks() as usize)
    }

    pub fn medium(&self, one: Rank, other: Rank) -> Medium {
        let is_remote = self.topology.host_of(one) != self.topology.host_of(other);
        if one == other { self.to_daemon[one as usize] } else { self.media[usize::from(is_remote)] }
    }
}

impl Scenario {
    pub fn new(seed: u64) -> Self {
        let dice = &mut Dice::new(seed);
        let mut job = Job::new(dice);
        let communicator = |index| Communicator::new(&job, index, seed, dice);
        let mut communicators = Vec::from_iter((0..job.communicators).map(communicator));
        let (ranks, first) = (job.ranks(), &mut communicators[FIRST]);
        let (rank, call) = (dice.below(ranks.into()) as Rank, dice.index(first.calls.len()));
        let trouble = match (dice.below(11), &mut first.calls[call][rank as usize]) {
            (0, _) => Trouble::Death(rank, dice.below(30 * (1 + job.workers as u64))),
            (7, _) if ranks > 1 && dice.one_in(2) => Trouble::Outage(rank, dice.below(30)),
            (8 | 9, _) => {
                let most_turns = dice.pick(&[4, 20, 40, 100]);
                Trouble::Abort(rank, dice.below(most_turns))
            }
            (4 | 10, _) if job.communicators > 1 => Trouble::Stall(rank, call),
            // Its DPU then takes its next call for the one that the others are making.
            (1..4, Some(task)) if first.repeats && task.call.offloaded && ranks > 1 => {
                task.call.offloaded = false;
                Trouble::Mistake(rank, call)
            }
            (1 | 2, Some(task)) if ranks > 1 => {
                let mistaken = task.mistaken(rank, ranks, job.workers > 0, dice);
                let is_same = std::mem::replace(task, mistaken) == mistaken;
                if is_same { Trouble::None } else { Trouble::Mistake(rank, call) }
            }
            _ => Trouble::None,
        };
        // Only a call without an output gives a mapped host its buffers back before its DPU knows.
        if matches!(trouble, Trouble::Abort(..)) && job.workers > 0 && ranks > 1 && !dice.one_in(3)
        {
            job.to_daemon[rank as usize] = Medium::Mapped;
            first.take_only_inputs(&job, rank, dice);
        }
        Self { seed, job, communicators, trouble }
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "seed {}, trouble {:?}, {:?}", self.seed, self.trouble, self.job)?;
        let mut communicators = self.communicators.iter().enumerate();
        communicators.try_for_each(|(index, it)| write!(f, "\ncommunicator {index}: {it}"))
    }
}
