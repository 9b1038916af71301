//! The traffic of a probe, kept within its budget.

use alloc::vec::Vec;

use super::Flows;
use crate::timing::{
    BURST_TIMEOUT, FIRST_PING_TIMEOUT, LONG_BURST, LONGEST_BURST, Nanos, PING_TIMEOUT,
    RATE_PROBE_TIME, SHORTEST_BURST, SHORTEST_QUEUE,
};

/// This many pings after a burst are unlikely all to be on its path by chance.
const FIRST_PINGS: usize = 8;
const LEAST_BURST_BYTES: u64 = 64 << 10;
const FIRST_BURST_BYTES: u64 = 384 << 10;
const MOST_BURST_BYTES: u64 = 4 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// From when it is made.
    pub time: Nanos,
    /// Of payload.
    pub bytes: u64,
}

pub(super) struct Trial {
    /// The flows whose ping arrived, and when, in the order of sending.
    pub arrivals: Vec<(usize, Nanos)>,
    /// The least gap between arrivals that means something.
    pub margin: Nanos,
    /// Whether it would have shown a queue if there were one, which takes a burst of full size and
    /// pings that follow it closely.
    pub is_fair: bool,
    /// Whether the first few pings after the burst all had to wait.
    pub blocked_all: bool,
}

/// The sending end of a probe.
pub struct Prober<'a, F> {
    pub(super) flows: &'a mut F,
    deadline: Nanos,
    last_trial_at: Nanos,
    most_bytes: u64,
    sent_bytes: u64,
    burst_bytes: u64,
    /// The shortest time that a ping has taken, plus the difference between the clocks.
    least_transit: i128,
}

impl<'a, F: Flows> Prober<'a, F> {
    /// Starts the clock of `budget`.
    pub fn new(flows: &'a mut F, budget: Budget) -> Self {
        let deadline = flows.now().saturating_add(budget.time);
        Self {
            deadline,
            last_trial_at: deadline - (budget.time / 8).min(BURST_TIMEOUT),
            flows,
            most_bytes: budget.bytes,
            sent_bytes: 0,
            burst_bytes: FIRST_BURST_BYTES,
            least_transit: i128::MAX,
        }
    }

    pub fn sent_bytes(&self) -> u64 {
        self.sent_bytes
    }

    /// The bits a second that `flows` carry together, measured with at most one `parts`th of the
    /// bytes that are left. `None` if the budget is too small for that.
    pub async fn rate(&mut self, flows: &[usize], parts: u64) -> Option<u64> {
        let most_bytes = self.sent_bytes + (self.most_bytes - self.sent_bytes) / parts.max(1);
        // Each flow is kept owing a burst, and a round is a burst on each.
        let (burst, start_bytes) = (self.burst_bytes, self.sent_bytes);
        let round = burst * flows.len() as u64;
        let owed = |all: &F| flows.iter().map(|&flow| all.owed_bytes(flow)).sum::<u64>();
        let (owed_before, mut end) = (owed(self.flows), self.flows.now() + BURST_TIMEOUT);
        let mut warm: Option<(Nanos, u64)> = None;
        let (now, arrived) = loop {
            let now = self.flows.now();
            let arrived = owed_before + self.sent_bytes - start_bytes - owed(self.flows);
            // The first round says more about slow start and shapers than about the path.
            if warm.is_none() && arrived >= round {
                (warm, end) = (Some((now, arrived)), now + RATE_PROBE_TIME);
            }
            if now >= end.min(self.deadline) || self.sent_bytes + round > most_bytes {
                break (now, arrived);
            }
            for &flow in flows {
                let bytes = burst.saturating_sub(self.flows.owed_bytes(flow));
                if bytes >= burst / 4 {
                    self.send(flow, bytes);
                }
            }
            self.wait(end).await;
        };
        self.wait_for(BURST_TIMEOUT, |all| owed(all) == 0).await;
        let (time, bytes) = warm.map(|(since, before)| (now - since, arrived - before))?;
        (time > 0 && bytes >= 3 * round).then(|| (8e9 * bytes as f64 / time as f64) as u64)
    }

    /// Pings every flow, to see which work.
    pub(super) async fn ping_all(&mut self) {
        let flows: Vec<_> = (0..self.flows.count()).collect();
        // The first round includes connecting, so only the second measures the transit time.
        for _ in 0..2 {
            if !self.can_afford(flows.len() as u64) {
                return;
            }
            let pinged = self.ping(&flows);
            self.wait_for(FIRST_PING_TIMEOUT, |all| {
                pinged.is_empty() || pinged.iter().any(|&(flow, _)| all.owed_bytes(flow) == 0)
            })
            .await;
            self.collect(pinged).await;
        }
    }

    /// Whether the budget has room for a trial, and for its bytes to arrive.
    pub(super) fn can_try(&self) -> bool {
        self.flows.now() < self.last_trial_at
            && self.can_afford(self.burst_bytes + self.flows.count() as u64)
    }

    /// Sends a burst on `leader`, then a ping on each of `others`.
    pub(super) async fn trial(&mut self, leader: usize, others: &[usize]) -> Trial {
        // The first half opens the congestion window, so that the second goes straight to the queue.
        let half = self.burst_bytes / 2;
        self.send(leader, half);
        self.wait_for(BURST_TIMEOUT / 2, |all| all.owed_bytes(leader) <= half / 2).await;
        let start = self.flows.now();
        self.send(leader, half);
        let pinged = self.ping(others);
        let first_pings_at =
            pinged.iter().take(FIRST_PINGS).next_back().map_or(start, |ping| ping.1);
        let has_arrived = self.wait_for(BURST_TIMEOUT / 2, |all| all.owed_bytes(leader) == 0).await;
        let (arrivals, waits) = self.collect(pinged).await;

        let took = self.transit(leader, start).saturating_sub(self.least_transit);
        let took =
            if has_arrived { took.clamp(0, BURST_TIMEOUT.into()) as Nanos } else { LONG_BURST };
        let is_prompt = first_pings_at - start < SHORTEST_QUEUE.max(took / 2);
        let is_shallow = is_prompt && waits.iter().all(|&wait| wait < SHORTEST_QUEUE);
        let is_short = took < if is_shallow { LONG_BURST } else { SHORTEST_BURST };
        let is_grown = !is_short || self.burst_bytes == MOST_BURST_BYTES;
        if is_short {
            self.burst_bytes = (self.burst_bytes * 3 / 2).min(MOST_BURST_BYTES);
        } else if took > LONGEST_BURST {
            self.burst_bytes = (self.burst_bytes / 2).max(LEAST_BURST_BYTES);
        }
        let margin = F::JITTER.max(took.min(LONG_BURST) / 32);
        let least_wait = waits.iter().take(FIRST_PINGS).min();
        let blocked_all = least_wait.is_some_and(|&wait| wait > 4 * margin);
        Trial { arrivals, margin, is_fair: has_arrived && is_grown && is_prompt, blocked_all }
    }

    pub(super) fn is_idle(&self, flow: usize) -> bool {
        self.flows.owed_bytes(flow) == 0
    }

    /// Waits for `flows` long enough for a lost packet to be sent again.
    pub(super) async fn await_stragglers(&mut self, flows: &[usize]) {
        self.wait_for(BURST_TIMEOUT / 2, |all| flows.iter().all(|&flow| all.owed_bytes(flow) == 0))
            .await;
    }

    pub(super) fn is_late(&self) -> bool {
        self.flows.now() >= self.deadline
    }

    fn can_afford(&self, bytes: u64) -> bool {
        !self.is_late() && self.sent_bytes + bytes <= self.most_bytes
    }

    fn send(&mut self, flow: usize, bytes: u64) {
        self.sent_bytes += bytes;
        self.flows.send(flow, bytes);
    }

    /// Sends a byte on those of `flows` that owe nothing. Returns them, each with the time.
    fn ping(&mut self, flows: &[usize]) -> Vec<(usize, Nanos)> {
        let mut pinged = Vec::new();
        for &flow in flows {
            if self.is_idle(flow) {
                pinged.push((flow, self.flows.now()));
                self.send(flow, 1);
            }
        }
        pinged
    }

    /// Waits for pings. Returns those that came, and how long each was in queues.
    async fn collect(&mut self, pinged: Vec<(usize, Nanos)>) -> (Vec<(usize, Nanos)>, Vec<Nanos>) {
        self.wait_for(PING_TIMEOUT, |all| {
            pinged.iter().all(|&(flow, _)| all.owed_bytes(flow) == 0)
        })
        .await;
        let came = pinged.into_iter().filter(|&(flow, _)| self.is_idle(flow));
        let came =
            came.map(|(flow, at)| ((flow, self.flows.arrived_at(flow)), self.transit(flow, at)));
        let (arrivals, transits): (_, Vec<_>) = came.unzip();
        self.least_transit = transits.iter().copied().fold(self.least_transit, i128::min);
        (arrivals, transits.iter().map(|transit| (transit - self.least_transit) as Nanos).collect())
    }

    fn transit(&self, flow: usize, sent_at: Nanos) -> i128 {
        i128::from(self.flows.arrived_at(flow)) - i128::from(sent_at)
    }

    async fn wait_for(&mut self, timeout: Nanos, is_done: impl Fn(&F) -> bool) -> bool {
        let until = self.flows.now().saturating_add(timeout);
        while !is_done(self.flows) && self.flows.now() < until.min(self.deadline) {
            self.wait(until).await;
        }
        is_done(self.flows)
    }

    async fn wait(&mut self, until: Nanos) {
        if !self.flows.wait(until.min(self.deadline)).await {
            self.deadline = 0;
        }
    }
}
