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
/// A busy host makes any burst last, so one that builds less of a queue than this grows further.
const SHORTEST_QUEUE: Nanos = 4 * MILLISECOND;
const LONG_BURST: Nanos = 60 * MILLISECOND;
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
    /// Whether the first byte after the burst had to wait.
    pub held_first: bool,
}

/// The sending end of a probe.
pub struct Prober<'a> {
    pub(super) wire: &'a mut dyn Wire,
    deadline: Nanos,
    most_bytes: u64,
    sent_bytes: u64,
    burst_bytes: u64,
    /// The shortest way that a byte has had, plus the difference between the clocks.
    least_transit: i128,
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
            least_transit: i128::MAX,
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
            self.wait_for(2 * PATIENCE, |wire| {
                called.is_empty() || called.iter().any(|&(flow, _)| wire.owed_bytes(flow) == 0)
            });
            self.collect(called);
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
        let left = (start + PATIENCE).saturating_sub(self.wire.now());
        let has_arrived = self.wait_for(left, |wire| wire.owed_bytes(leader) == 0);
        let took = self.wire.now() - start;
        let (arrivals, waits) = self.collect(called);

        let queue = waits.iter().copied().max().unwrap_or(0);
        let is_short = took < SHORTEST_BURST || (queue < SHORTEST_QUEUE && took < LONG_BURST);
        let is_full = has_arrived && (!is_short || self.burst_bytes == MOST_BURST_BYTES);
        if is_short {
            self.burst_bytes = (self.burst_bytes * 3 / 2).min(MOST_BURST_BYTES);
        } else if has_arrived && took > LONGEST_BURST {
            self.burst_bytes = (self.burst_bytes / 2).max(LEAST_BURST_BYTES);
        }
        let margin = self.wire.jitter().max(took.min(LONGEST_BURST) / 32);
        let held_first = waits.first().is_some_and(|&wait| wait > 4 * margin);
        Some(Trial { arrivals, margin, is_full, held_first })
    }

    pub(super) fn is_idle(&self, flow: usize) -> bool {
        self.wire.owed_bytes(flow) == 0
    }

    /// Waits for `flows` long enough for a lost packet to be sent again.
    pub(super) fn await_stragglers(&mut self, flows: &[usize]) {
        self.wait_for(PATIENCE / 2, |wire| flows.iter().all(|&flow| wire.owed_bytes(flow) == 0));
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

    /// Sends a byte on those of `flows` that owe nothing. Returns them, each with the time.
    fn call(&mut self, flows: &[usize]) -> Vec<(usize, Nanos)> {
        let mut called = Vec::new();
        for &flow in flows {
            if self.is_idle(flow) {
                called.push((flow, self.wire.now()));
                self.send(flow, 1);
            }
        }
        called
    }

    /// Waits for the bytes of a call. Returns those that came, and how long each was in queues.
    fn collect(&mut self, called: Vec<(usize, Nanos)>) -> (Vec<(usize, Nanos)>, Vec<Nanos>) {
        self.wait_for(STRAGGLING, |wire| {
            called.iter().all(|&(flow, _)| wire.owed_bytes(flow) == 0)
        });
        let came =
            called.into_iter().filter(|&(flow, _)| self.is_idle(flow)).map(|(flow, sent)| {
                let arrived = self.wire.arrived_at(flow);
                ((flow, arrived), i128::from(arrived) - i128::from(sent))
            });
        let (arrivals, transits): (_, Vec<_>) = came.unzip();
        self.least_transit = transits.iter().copied().fold(self.least_transit, i128::min);
        (arrivals, transits.iter().map(|transit| (transit - self.least_transit) as Nanos).collect())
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
