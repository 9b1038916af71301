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
/// A burst grows until its end is this long on its way, so that its queue outlasts a time slice.
const SHORTEST_BURST: Nanos = 8 * MILLISECOND;
/// A slow host makes any burst last, so one that builds less of a queue than this grows further.
const SHORTEST_QUEUE: Nanos = 4 * MILLISECOND;
const LONG_BURST: Nanos = 40 * MILLISECOND;
const LONGEST_BURST: Nanos = 100 * MILLISECOND;
/// So many bytes after a burst are unlikely to be on its path by chance.
const WITNESSES: usize = 8;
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
    /// Whether it would have shown a queue: the burst will grow no more, and the bytes came in time.
    pub is_fair: bool,
    /// Whether the first few bytes after the burst all had to wait.
    pub blocked_all: bool,
}

/// The sending end of a probe.
pub struct Prober<'a, W> {
    pub(super) wire: &'a mut W,
    deadline: Nanos,
    last_trial_at: Nanos,
    most_bytes: u64,
    sent_bytes: u64,
    burst_bytes: u64,
    /// The shortest way that a byte has had, plus the difference between the clocks.
    least_transit: i128,
}

impl<'a, W: Wire> Prober<'a, W> {
    /// Starts the clock of `budget`.
    pub fn new(wire: &'a mut W, budget: Budget) -> Self {
        let deadline = wire.now().saturating_add(budget.time);
        Self {
            deadline,
            last_trial_at: deadline - (budget.time / 8).min(PATIENCE),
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
    pub async fn rate(&mut self, flows: &[usize], parts: u64) -> Option<u64> {
        let most_bytes = self.sent_bytes + (self.most_bytes - self.sent_bytes) / parts.max(1);
        let (window, start_bytes) = (self.burst_bytes, self.sent_bytes);
        let windows = window * flows.len() as u64;
        let owed = |wire: &W| flows.iter().map(|&flow| wire.owed_bytes(flow)).sum::<u64>();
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
            self.wait(end).await;
        };
        self.wait_for(PATIENCE, |wire| owed(wire) == 0).await;
        let (time, bytes) = warm.map(|(since, before)| (now - since, arrived - before))?;
        (time > 0 && bytes >= 3 * windows).then(|| (8e9 * bytes as f64 / time as f64) as u64)
    }

    /// Sends a byte on every flow, to see which work.
    pub(super) async fn call_roll(&mut self) {
        let flows: Vec<_> = (0..self.wire.flows()).collect();
        // The first time includes connecting, for which TCP tries again after a second.
        for _ in 0..2 {
            if !self.can_afford(flows.len() as u64) {
                return;
            }
            let called = self.call(&flows);
            self.wait_for(2 * PATIENCE, |wire| {
                called.is_empty() || called.iter().any(|&(flow, _)| wire.owed_bytes(flow) == 0)
            })
            .await;
            self.collect(called).await;
        }
    }

    /// Whether the budget has room for a trial, and for its bytes to arrive.
    pub(super) fn can_try(&self) -> bool {
        self.wire.now() < self.last_trial_at
            && self.can_afford(self.burst_bytes + self.wire.flows() as u64)
    }

    /// Sends a burst on `leader`, then a byte on each of `others`.
    pub(super) async fn trial(&mut self, leader: usize, others: &[usize]) -> Trial {
        // The first half opens the congestion window, so that the second goes straight to the queue.
        let half = self.burst_bytes / 2;
        self.send(leader, half);
        self.wait_for(PATIENCE / 2, |wire| wire.owed_bytes(leader) <= half / 2).await;
        let start = self.wire.now();
        self.send(leader, half);
        let called = self.call(others);
        let witnessed_at = called.iter().take(WITNESSES).next_back().map_or(start, |call| call.1);
        let has_arrived = self.wait_for(PATIENCE / 2, |wire| wire.owed_bytes(leader) == 0).await;
        let (arrivals, waits) = self.collect(called).await;

        let took = self.transit(leader, start).saturating_sub(self.least_transit);
        let took = if has_arrived { took.clamp(0, PATIENCE.into()) as Nanos } else { LONG_BURST };
        let is_prompt = witnessed_at - start < SHORTEST_QUEUE.max(took / 2);
        let is_shallow = is_prompt && waits.iter().all(|&wait| wait < SHORTEST_QUEUE);
        let is_short = took < if is_shallow { LONG_BURST } else { SHORTEST_BURST };
        let is_grown = !is_short || self.burst_bytes == MOST_BURST_BYTES;
        if is_short {
            self.burst_bytes = (self.burst_bytes * 3 / 2).min(MOST_BURST_BYTES);
        } else if took > LONGEST_BURST {
            self.burst_bytes = (self.burst_bytes / 2).max(LEAST_BURST_BYTES);
        }
        let margin = self.wire.jitter().max(took.min(LONG_BURST) / 32);
        let least_wait = waits.iter().take(WITNESSES).min();
        let blocked_all = least_wait.is_some_and(|&wait| wait > 4 * margin);
        Trial { arrivals, margin, is_fair: has_arrived && is_grown && is_prompt, blocked_all }
    }

    pub(super) fn is_idle(&self, flow: usize) -> bool {
        self.wire.owed_bytes(flow) == 0
    }

    /// Waits for `flows` long enough for a lost packet to be sent again.
    pub(super) async fn await_stragglers(&mut self, flows: &[usize]) {
        self.wait_for(PATIENCE / 2, |wire| flows.iter().all(|&flow| wire.owed_bytes(flow) == 0))
            .await;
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
    async fn collect(&mut self, called: Vec<(usize, Nanos)>) -> (Vec<(usize, Nanos)>, Vec<Nanos>) {
        self.wait_for(STRAGGLING, |wire| {
            called.iter().all(|&(flow, _)| wire.owed_bytes(flow) == 0)
        })
        .await;
        let came = called.into_iter().filter(|&(flow, _)| self.is_idle(flow));
        let came =
            came.map(|(flow, at)| ((flow, self.wire.arrived_at(flow)), self.transit(flow, at)));
        let (arrivals, transits): (_, Vec<_>) = came.unzip();
        self.least_transit = transits.iter().copied().fold(self.least_transit, i128::min);
        (arrivals, transits.iter().map(|transit| (transit - self.least_transit) as Nanos).collect())
    }

    fn transit(&self, flow: usize, sent_at: Nanos) -> i128 {
        i128::from(self.wire.arrived_at(flow)) - i128::from(sent_at)
    }

    async fn wait_for(&mut self, patience: Nanos, is_done: impl Fn(&W) -> bool) -> bool {
        let until = self.wire.now().saturating_add(patience);
        while !is_done(self.wire) && self.wire.now() < until.min(self.deadline) {
            self.wait(until).await;
        }
        is_done(self.wire)
    }

    async fn wait(&mut self, until: Nanos) {
        if !self.wire.wait(until.min(self.deadline)).await {
            self.deadline = 0;
        }
    }
}
