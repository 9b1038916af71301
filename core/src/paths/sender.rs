//! The traffic of a probe, kept within its budget.

use alloc::vec::Vec;

use super::Wire;
use crate::lanes::Nanos;

const MILLISECOND: Nanos = 1_000_000;
/// A burst that takes longer has met a dead path.
const PATIENCE: Nanos = 1000 * MILLISECOND;
/// How long single bytes are waited for once others have arrived. It is less than TCP takes to send
/// a lost one again, which would look like a long queue.
const STRAGGLING: Nanos = 100 * MILLISECOND;
/// A burst grows until it lasts this long, so that its queue outlasts a busy host's time slice.
const SHORTEST_BURST: Nanos = 12 * MILLISECOND;
const LONGEST_BURST: Nanos = 150 * MILLISECOND;
const LEAST_BURST_BYTES: u64 = 64 << 10;
const FIRST_BURST_BYTES: u64 = 384 << 10;
const MOST_BURST_BYTES: u64 = 4 << 20;
/// How long a rate is measured for.
const RATE_TIME: Nanos = 250 * MILLISECOND;

/// What a [`Prober`] may spend.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// From when it is made.
    pub time: Nanos,
    /// Of payload.
    pub bytes: u64,
}

/// What one burst showed.
pub(super) struct Trial {
    /// The flows whose byte arrived, and when, in the order of sending.
    pub arrivals: Vec<(usize, Nanos)>,
    /// The least gap between arrivals that means something.
    pub margin: Nanos,
    /// Whether the burst was as large as it will get.
    pub is_full: bool,
    /// Whether even the first byte to arrive had waited behind the burst.
    pub held_all: bool,
}

/// The sending end of a probe.
pub struct Prober<'a> {
    pub(super) wire: &'a mut dyn Wire,
    deadline: Nanos,
    most_bytes: u64,
    sent_bytes: u64,
    burst_bytes: u64,
    idle_round_trip: Nanos,
}

impl<'a> Prober<'a> {
    /// Starts the clock of `budget`.
    pub fn new(wire: &'a mut dyn Wire, budget: Budget) -> Self {
        Self {
            deadline: wire.now().saturating_add(budget.time),
            wire,
            most_bytes: budget.bytes,
            sent_bytes: 0,
            burst_bytes: FIRST_BURST_BYTES,
            idle_round_trip: 0,
        }
    }

    /// The payload that it has sent.
    pub fn sent_bytes(&self) -> u64 {
        self.sent_bytes
    }

    /// The bits a second that `flows` carry together, measured with at most one `parts`th of the
    /// bytes that are left. `None` if the budget is too small for that.
    pub fn rate(&mut self, flows: &[usize], parts: u64) -> Option<u64> {
        let most_bytes = self.sent_bytes + (self.most_bytes - self.sent_bytes) / parts.max(1);
        let (window, start_bytes) = (self.burst_bytes, self.sent_bytes);
        let windows = window * flows.len() as u64;
        let owed = |wire: &dyn Wire| flows.iter().map(|&flow| wire.owed_bytes(flow)).sum::<u64>();
        let (owed_before, mut end) = (owed(self.wire), self.wire.now() + PATIENCE);
        let mut warm: Option<(Nanos, u64)> = None;
        let (now, arrived) = loop {
            let now = self.wire.now();
            let arrived = owed_before + self.sent_bytes - start_bytes - owed(self.wire);
            // The first window says more about slow start and shapers than about the path.
            if warm.is_none() && arrived >= windows {
                (warm, end) = (Some((now, arrived)), now + RATE_TIME);
            }
            if now >= end.min(self.deadline) || self.sent_bytes + windows > most_bytes {
                break (now, arrived);
            }
            for &flow in flows {
                let bytes = window.saturating_sub(self.wire.owed_bytes(flow));
                if bytes >= window / 4 {
                    self.send(flow, bytes);
                }
            }
            self.wait(end);
        };
        self.wait_for(PATIENCE, |wire| owed(wire) == 0);
        let (time, bytes) = warm.map(|(since, before)| (now - since, arrived - before))?;
        (time > 0 && bytes >= 2 * window).then(|| (8e9 * bytes as f64 / time as f64) as u64)
    }

    /// Sends a byte on every flow, to see which work.
    pub(super) fn call_roll(&mut self) {
        let flows: Vec<_> = (0..self.wire.flows()).collect();
        // The first time includes connecting, for which TCP tries again after a second.
        for _ in 0..2 {
            if !self.can_afford(flows.len() as u64) {
                return;
            }
            let called = self.call(&flows);
            self.idle_round_trip = self.wait_for_first(&called, 2 * PATIENCE);
            self.wait_for_all(&called, STRAGGLING);
        }
    }

    /// Sends a burst on `leader`, then a byte on each of `others`. `None` if the budget is spent.
    pub(super) fn trial(&mut self, leader: usize, others: &[usize]) -> Option<Trial> {
        let (half, start) = (self.burst_bytes / 2, self.wire.now());
        if !self.can_afford(2 * half + others.len() as u64) {
            return None;
        }
        // The first half opens the congestion window, so that the second goes straight to the queue.
        self.send(leader, half);
        self.wait_for(PATIENCE, |wire| wire.owed_bytes(leader) <= half / 2);
        self.send(leader, half);
        let called = self.call(others);
        let round_trip = self.wait_for_first(&called, PATIENCE);
        let left = (start + PATIENCE).saturating_sub(self.wire.now());
        let has_arrived = self.wait_for(left, |wire| wire.owed_bytes(leader) == 0);
        let took = self.wire.now() - start;
        self.wait_for_all(&called, STRAGGLING);

        let is_full = took >= SHORTEST_BURST || self.burst_bytes == MOST_BURST_BYTES;
        if !is_full {
            self.burst_bytes = (self.burst_bytes * 3 / 2).min(MOST_BURST_BYTES);
        } else if has_arrived && took > LONGEST_BURST {
            self.burst_bytes = (self.burst_bytes / 2).max(LEAST_BURST_BYTES);
        }
        let margin = self.wire.jitter().max(took.min(LONGEST_BURST) / 32);
        let arrivals = called.into_iter().filter(|&flow| self.is_idle(flow));
        Some(Trial {
            arrivals: arrivals.map(|flow| (flow, self.wire.arrived_at(flow))).collect(),
            margin,
            is_full: is_full && has_arrived,
            held_all: round_trip > self.idle_round_trip + 4 * margin,
        })
    }

    pub(super) fn is_idle(&self, flow: usize) -> bool {
        self.wire.owed_bytes(flow) == 0
    }

    /// Waits for `flows` long enough for a lost packet to be sent again.
    pub(super) fn await_stragglers(&mut self, flows: &[usize]) {
        self.wait_for_all(flows, PATIENCE / 2);
    }

    pub(super) fn is_late(&self) -> bool {
        self.wire.now() >= self.deadline
    }

    fn can_afford(&self, bytes: u64) -> bool {
        !self.is_late() && self.sent_bytes + bytes <= self.most_bytes
    }

    fn send(&mut self, flow: usize, bytes: u64) {
        self.sent_bytes += bytes;
        self.wire.send(flow, bytes);
    }

    /// Sends a byte on those of `flows` that owe nothing, and returns them.
    fn call(&mut self, flows: &[usize]) -> Vec<usize> {
        let called: Vec<_> = flows.iter().copied().filter(|&flow| self.is_idle(flow)).collect();
        called.iter().for_each(|&flow| self.send(flow, 1));
        called
    }

    /// Returns how long it took.
    fn wait_for_first(&mut self, flows: &[usize], patience: Nanos) -> Nanos {
        let start = self.wire.now();
        self.wait_for(patience, |wire| {
            flows.is_empty() || flows.iter().any(|&flow| wire.owed_bytes(flow) == 0)
        });
        self.wire.now() - start
    }

    fn wait_for_all(&mut self, flows: &[usize], patience: Nanos) {
        self.wait_for(patience, |wire| flows.iter().all(|&flow| wire.owed_bytes(flow) == 0));
    }

    fn wait_for(&mut self, patience: Nanos, is_done: impl Fn(&dyn Wire) -> bool) -> bool {
        let until = self.wire.now().saturating_add(patience);
        while !is_done(self.wire) && self.wire.now() < until.min(self.deadline) {
            self.wait(until);
        }
        is_done(self.wire)
    }

    fn wait(&mut self, until: Nanos) {
        if !self.wire.wait(until.min(self.deadline)) {
            self.deadline = 0;
        }
    }
}
