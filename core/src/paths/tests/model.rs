//! A fabric of first-in, first-out paths on virtual time, with all that can blur a measurement.

use std::collections::BTreeMap;
use std::vec;
use std::vec::Vec;

use fastrand::Rng;

use crate::paths::Flows;
use crate::timing::Nanos;

pub const MILLISECOND: Nanos = 1_000_000;
const PACKET_BYTES: u64 = 64 << 10;
const LATENCY: Nanos = 20_000;
const SYSTEM_CALL: Nanos = 15_000;
/// The peer's clock is not ours.
const CLOCK_OFFSET: Nanos = 123_456_789_000;

#[derive(Clone, Debug)]
pub struct Fabric {
    /// Each path's Mbit/s. A dead one has 0.
    pub paths: Vec<u64>,
    pub nic_mbit: u64,
    /// What a path that has rested lets through at once.
    pub bucket_bytes: u64,
    /// The share of time slices in which each host does not run.
    pub busy_percent: u64,
    /// The mean time between other senders' bursts on a path.
    pub cross_traffic_every: Option<Nanos>,
    /// The share of single bytes that are lost and sent again.
    pub loss_percent: u64,
    /// Whether each packet takes any path.
    pub sprays: bool,
    /// When the peer goes away.
    pub ends_at: Nanos,
}

impl Fabric {
    pub fn of(paths: &[u64]) -> Self {
        Self {
            paths: paths.into(),
            nic_mbit: 25_000,
            bucket_bytes: 256 << 10,
            busy_percent: 0,
            cross_traffic_every: None,
            loss_percent: 0,
            sprays: false,
            ends_at: Nanos::MAX,
        }
    }
}

pub struct Model {
    fabric: Fabric,
    seed: u64,
    dice: Rng,
    /// Each flow's path.
    pub routes: Vec<usize>,
    pub sent_bytes: u64,
    now: Nanos,
    nic_free_at: Nanos,
    /// For each path, when it will have sent what it was given, and the next foreign burst.
    queues: Vec<(Nanos, Nanos)>,
    /// By the time at which the peer reads them: a flow and its bytes.
    packets: BTreeMap<Nanos, Vec<(usize, u64)>>,
    owed_bytes: Vec<u64>,
    arrived_at: Vec<Nanos>,
}

impl Model {
    pub fn new(fabric: &Fabric, flows: usize, seed: u64) -> Self {
        let (paths, mut dice) = (fabric.paths.len(), Rng::with_seed(!seed));
        Self {
            fabric: fabric.clone(),
            seed,
            routes: (0..flows).map(|_| dice.usize(..paths)).collect(),
            dice,
            sent_bytes: 0,
            now: 0,
            nic_free_at: 0,
            queues: vec![(0, 0); paths],
            packets: BTreeMap::new(),
            owed_bytes: vec![0; flows],
            arrived_at: vec![0; flows],
        }
    }

    /// The first moment from `time` on at which `host` runs.
    fn running(&self, host: u64, mut time: Nanos) -> Nanos {
        const SLICE: Nanos = 3 * MILLISECOND;
        loop {
            let mut dice = Rng::with_seed(time / SLICE * 2 + host + (self.seed << 20));
            if dice.u64(..100) >= self.fabric.busy_percent {
                return time;
            }
            time = (time / SLICE + 1) * SLICE;
        }
    }

    /// When a packet that reaches `path` at `time` has crossed it.
    fn cross(&mut self, path: usize, time: Nanos, bytes: u64) -> Option<Nanos> {
        let mbit = Some(self.fabric.paths[path]).filter(|&mbit| mbit > 0)?;
        let (free_at, foreign_at) = &mut self.queues[path];
        while let Some(every) = self.fabric.cross_traffic_every.filter(|_| *foreign_at < time) {
            *free_at = (*free_at).max(*foreign_at) + 20 * MILLISECOND;
            *foreign_at += self.dice.u64(..) % (2 * every);
        }
        *free_at = (*free_at).max(time) + bytes * 8000 / mbit;
        Some(free_at.saturating_sub(self.fabric.bucket_bytes * 8000 / mbit).max(time) + LATENCY)
    }
}

impl Flows for Model {
    const JITTER: Nanos = 50_000;

    fn count(&self) -> usize {
        self.routes.len()
    }

    fn now(&self) -> Nanos {
        self.now
    }

    fn send(&mut self, flow: usize, bytes: u64) {
        self.sent_bytes += bytes;
        self.owed_bytes[flow] += bytes;
        for start in (0..bytes).step_by(PACKET_BYTES as usize) {
            let len = PACKET_BYTES.min(bytes - start);
            self.nic_free_at = self.nic_free_at.max(self.now) + len * 8000 / self.fabric.nic_mbit;
            let any_path = self.dice.u64(..) as usize % self.queues.len();
            let path = if self.fabric.sprays { any_path } else { self.routes[flow] };
            let Some(mut at) = self.cross(path, self.nic_free_at, len) else { continue };
            if bytes == 1 && self.dice.u64(..) % 100 < self.fabric.loss_percent {
                at += 200 * MILLISECOND;
            }
            at += self.dice.u64(..) % Self::JITTER;
            let read_at = self.running(1, at);
            self.packets.entry(read_at).or_default().push((flow, len));
        }
        self.now = self.running(0, self.now + SYSTEM_CALL);
    }

    fn owed_bytes(&self, flow: usize) -> u64 {
        self.owed_bytes[flow]
    }

    fn arrived_at(&self, flow: usize) -> Nanos {
        self.arrived_at[flow]
    }

    async fn wait(&mut self, until: Nanos) -> bool {
        let next = self.packets.keys().next().map_or(until, |&at| until.min(at + LATENCY));
        self.now = self.running(0, self.now.max(next.min(self.fabric.ends_at)));
        while let Some(due) = self.packets.first_entry().filter(|at| at.key() + LATENCY <= self.now)
        {
            let (at, packets) = due.remove_entry();
            for (flow, bytes) in packets {
                self.owed_bytes[flow] -= bytes;
                self.arrived_at[flow] = at + CLOCK_OFFSET;
            }
        }
        self.now < self.fabric.ends_at
    }
}
