//! Chooses the trials, and says when they are enough.

use alloc::vec;
use alloc::vec::Vec;
use core::mem;

use super::evidence::Evidence;
use super::prober::Trial;
use super::{Flows, Prober};

/// The bursts that each group carries before it is believed.
const BURSTS_A_GROUP: u32 = 4;
/// After this many bursts with no overtaking, none is to be expected.
const BURSTS_IN_VAIN: u32 = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Each group is a path of its own.
    Paths,
    /// A burst on any flow holds up all the others.
    OneBottleneck,
    /// A burst holds up no other flow, so there is nothing to tell paths by.
    NoQueue,
    /// Flows overtake each other, but not as groups.
    NoPattern,
    OutOfBudget,
    /// No flow works.
    NoAnswer,
}

/// Which flows share a path.
#[derive(Clone, Debug)]
pub struct Survey {
    /// How far the groups can be trusted.
    pub verdict: Verdict,
    /// The flows that work, the largest group first. A group's first flow is its surest.
    pub groups: Vec<Vec<usize>>,
}

impl Survey {
    /// Every flow, in an order in which any first few cover as many groups as they can.
    pub fn spread(&self) -> impl Iterator<Item = usize> {
        let positions = 0..self.groups.first().map_or(0, Vec::len);
        positions.flat_map(|at| self.groups.iter().filter_map(move |group| group.get(at).copied()))
    }
}

/// Counts the bursts that showed a queue, or would have if there were one.
#[derive(Clone, Copy, Default, derive_more::Add, derive_more::Sum)]
struct Bursts {
    all: u32,
    /// Those after which a ping was overtaken.
    telling: u32,
    /// Those that held up every flow.
    blocking: u32,
}

struct Findings {
    evidence: Evidence,
    /// By the flow that carried them.
    bursts: Vec<Bursts>,
}

impl<F: Flows> Prober<'_, F> {
    /// Sorts the flows into groups. Probers that may run at once need different seeds.
    pub async fn survey(&mut self, seed: u64) -> Survey {
        let mut random = fastrand::Rng::with_seed(seed);
        self.ping_all().await;
        let flows = self.flows.count();
        let mut findings =
            Findings { evidence: Evidence::new(flows), bursts: vec![Bursts::default(); flows] };
        // Flows that have worked and now owe bytes. A whole path may lose packets for a moment, so
        // they are waited for before the end.
        let mut expected = Vec::new();
        loop {
            let mut working: Vec<_> = (0..flows).filter(|&flow| self.is_idle(flow)).collect();
            let groups = findings.evidence.groups(&working);
            expected.retain(|flow| !working.contains(flow));
            let verdict = findings.verdict(&groups).filter(|_| !self.is_late());
            match verdict.or((!self.can_try()).then_some(Verdict::OutOfBudget)) {
                Some(_) if !expected.is_empty() => {
                    self.await_stragglers(&mem::take(&mut expected)).await
                }
                Some(verdict @ (Verdict::OneBottleneck | Verdict::NoQueue)) => {
                    return Survey { verdict, groups: vec![working] };
                }
                Some(verdict) => return Survey { verdict, groups },
                None => {
                    expected.extend(&working);
                    random.shuffle(&mut working);
                    let leader = findings.next_leader(&groups, &working);
                    working.retain(|&flow| flow != leader);
                    findings.add(leader, &self.trial(leader, &working).await);
                }
            }
        }
    }
}

impl Findings {
    fn add(&mut self, leader: usize, trial: &Trial) {
        let (tells, bursts) = (self.evidence.add(leader, trial), &mut self.bursts[leader]);
        if tells || trial.blocked_all || trial.is_fair {
            bursts.all += 1;
            bursts.telling += u32::from(tells);
            bursts.blocking += u32::from(trial.blocked_all);
        }
    }

    /// `None` while more trials are needed.
    fn verdict(&self, groups: &[Vec<usize>]) -> Option<Verdict> {
        let Bursts { all, telling, blocking } = self.bursts.iter().copied().sum();
        if groups.is_empty() {
            Some(Verdict::NoAnswer)
        } else if all >= BURSTS_IN_VAIN + 4 * telling {
            // A stray overtaking buys more trials, but not without end.
            Some(if 2 * blocking > all { Verdict::OneBottleneck } else { Verdict::NoQueue })
        } else {
            let is_done = telling > 0 && groups.iter().all(|group| self.is_tried(group));
            is_done.then(|| judge(groups, &self.evidence))
        }
    }

    /// Picks the flow for the next burst: of the largest group that needs more, the one that has
    /// carried fewest. Among equals the first in `order` wins.
    fn next_leader(&self, groups: &[Vec<usize>], order: &[usize]) -> usize {
        let group = groups.iter().find(|group| !self.is_tried(group)).unwrap_or(&groups[0]);
        // Flows that are alone take turns, since any of them may reveal a group.
        let is_alone = |flow: usize| groups.iter().any(|group| *group == [flow]);
        let may_lead =
            |&flow: &usize| group.contains(&flow) || (group.len() == 1 && is_alone(flow));
        let leaders = order.iter().copied().filter(may_lead);
        leaders.min_by_key(|&flow| self.bursts[flow].all).unwrap_or(group[0])
    }

    fn is_tried(&self, group: &[usize]) -> bool {
        let bursts = match group {
            // A flow that is alone in its group can hold up no other, so every burst counts.
            [alone] => self.bursts[*alone].all,
            _ => group.iter().map(|&flow| self.bursts[flow].telling).sum(),
        };
        bursts >= BURSTS_A_GROUP
    }
}

fn judge(groups: &[Vec<usize>], evidence: &Evidence) -> Verdict {
    let flows: usize = groups.iter().map(Vec::len).sum();
    let alone = groups.iter().filter(|group| group.len() == 1).count();
    let is_sound = groups.len() > 1 && 2 * alone <= flows && evidence.bears_out(groups);
    if is_sound { Verdict::Paths } else { Verdict::NoPattern }
}
