//! What trials say about each pair of flows, and the groups that fit it best.

use alloc::vec;
use alloc::vec::Vec;
use core::cmp::Reverse;

use super::prober::Trial;

/// An overtaking is nearly proof, while two queues can be equally long by chance.
const APART_WEIGHT: i64 = 2;

#[derive(Clone, Copy, Default, derive_more::Add, derive_more::Sum)]
struct Votes {
    together: i64,
    apart: i64,
}

impl Votes {
    fn affinity(self) -> i64 {
        self.together - APART_WEIGHT * self.apart
    }
}

pub(super) struct Evidence(Vec<Vec<Votes>>);

impl Evidence {
    pub fn new(flows: usize) -> Self {
        Self(vec![vec![Votes::default(); flows]; flows])
    }

    /// Takes in a trial whose burst was on `leader`. Returns whether anything was overtaken.
    pub fn add(&mut self, leader: usize, trial: &Trial) -> bool {
        let mut held = Vec::new();
        for (index, &(flow, at)) in trial.arrivals.iter().enumerate() {
            let mut longest_lag = 0;
            for &(later, later_at) in &trial.arrivals[index + 1..] {
                let lag = at.saturating_sub(later_at);
                if lag > trial.margin {
                    self.vote(flow, later, |votes| votes.apart += 1);
                    longest_lag = longest_lag.max(lag);
                }
            }
            if longest_lag > 0 {
                held.push((flow, at, longest_lag));
            }
        }
        for (index, &(flow, at, lag)) in held.iter().enumerate() {
            self.vote(flow, leader, |votes| votes.together += 1);
            for &(later, later_at, later_lag) in &held[index + 1..] {
                let is_close = at.abs_diff(later_at) < lag.min(later_lag) / 2;
                if is_close && at.saturating_sub(later_at) <= trial.margin {
                    self.vote(flow, later, |votes| votes.together += 1);
                }
            }
        }
        !held.is_empty()
    }

    /// `flows` in groups, the largest first, each led by the flow that most surely belongs to it.
    pub fn groups(&self, flows: &[usize]) -> Vec<Vec<usize>> {
        let mut groups: Vec<Vec<usize>> = flows.iter().map(|&flow| vec![flow]).collect();
        let row = |&a: &usize| flows.iter().map(|&b| self.0[a][b].affinity()).collect();
        let mut affinities: Vec<Vec<i64>> = flows.iter().map(row).collect();
        loop {
            let pairs = (0..groups.len()).flat_map(|b| (0..b).map(move |a| (a, b)));
            let closest = pairs.max_by_key(|&(a, b)| affinities[a][b]);
            let Some((a, b)) = closest.filter(|&(a, b)| affinities[a][b] > 0) else { break };
            let (members, gained) = (groups.swap_remove(b), affinities.swap_remove(b));
            groups[a].extend(members);
            affinities[a].iter_mut().zip(gained).for_each(|(sum, more)| *sum += more);
            for row in &mut affinities {
                row[a] += row.swap_remove(b);
            }
        }
        for group in &mut groups {
            let members = group.clone();
            group.sort_by_cached_key(|&flow| {
                let votes = self.with(flow, &members);
                (votes.apart, Reverse(votes.together), flow)
            });
        }
        groups.sort_by_key(|group| (Reverse(group.len()), group[0]));
        groups
    }

    /// Whether members of a group seldom overtook each other. They often do where a flow's packets
    /// take no one path.
    pub fn bears_out(&self, groups: &[Vec<usize>]) -> bool {
        let members =
            groups.iter().flat_map(|group| group.iter().map(|&flow| self.with(flow, group)));
        members.map(|votes| votes.together - 8 * votes.apart).sum::<i64>() > 0
    }

    fn with(&self, flow: usize, others: &[usize]) -> Votes {
        others.iter().map(|&other| self.0[flow][other]).sum()
    }

    fn vote(&mut self, a: usize, b: usize, cast: fn(&mut Votes)) {
        cast(&mut self.0[a][b]);
        cast(&mut self.0[b][a]);
    }
}
