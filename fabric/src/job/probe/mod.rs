//! Probes every pair of a job's hosts, in [`Rounds`] in which each host has one partner.
//!
//! The first rank on each host probes for it, so no two probes share a host.

mod rounds;

use std::time::{Duration, Instant};

use itertools::Itertools;
use outrigger_core::Rank;

pub use self::rounds::Rounds;
use super::Group;
use crate::endpoint::Member;
use crate::paths::{self, Finding, ProbeOptions};
use crate::{Error, ErrorKind, Result};

#[derive(Clone, Copy, Debug)]
pub struct ProbeProgress {
    /// The pairs of hosts that are done.
    pub done: usize,
    pub pairs: usize,
    /// The longest that the rest may take.
    pub time_left: Duration,
}

/// Every rank of `group` calls this with the same `options`. Rank 0 is told of the progress, and gets
/// the findings.
pub fn probe_paths(
    group: &Group,
    options: &ProbeOptions,
    report: impl FnMut(ProbeProgress),
) -> Result<Vec<Finding>> {
    let hosts = hosts(group.members());
    if hosts.len() < 2 {
        let cause =
            "the job is on one host, so it has no paths to probe; start a rank on each host";
        return Err(Error::new(ErrorKind::InvalidArgument, cause));
    }
    let probed = group.control.tasks().run(probe_hosts(group, &hosts, options, report));
    probed.map_err(|error| group.report(error))
}

/// The first rank on each host. Ranks that were given different addresses count as different hosts.
fn hosts(members: &[Member]) -> Vec<Rank> {
    let nodes = members.iter().map(|it| &it.address.node).zip(0..);
    nodes.unique_by(|&(it, _)| (it.machine, &it.ips)).map(|(_, rank)| rank).collect()
}

fn rounds(hosts: usize) -> usize {
    hosts.next_multiple_of(2) - 1
}

/// A round robin: hosts whose numbers add up to the round meet, and the last takes the odd one out.
fn partner(host: usize, round: usize, hosts: usize) -> Option<usize> {
    let last = rounds(hosts);
    let opposite = |host| (round + last - host) % last;
    let partner = match host {
        _ if host == last => (0..last).find(|&other| opposite(other) == other)?,
        _ if opposite(host) == host => last,
        _ => opposite(host),
    };
    (partner < hosts).then_some(partner)
}

async fn probe_hosts(
    group: &Group,
    hosts: &[Rank],
    options: &ProbeOptions,
    mut report: impl FnMut(ProbeProgress),
) -> Result<Vec<Finding>> {
    let (rank, connect_timeout) = (group.rank(), group.control.listener.settings().connect_timeout);
    let (host, count) = (hosts.binary_search(&rank).ok(), rounds(hosts.len()));
    let (mut rounds, mut findings) = (Rounds::begin(group).await?, Vec::new());
    for round in 0..count {
        if rank == 0 {
            let (pairs, time_left) = (hosts.len() / 2, options.time * (count - round) as u32);
            report(ProbeProgress { done: round * pairs, pairs: count * pairs, time_left });
        }
        let deadline = Instant::now() + options.time + 2 * connect_timeout;
        let mut found = Vec::new();
        if let Some(peer) = host.and_then(|host| partner(host, round, hosts.len())) {
            let mut control = rounds.meet(hosts[peer], Instant::now() + connect_timeout).await?;
            control.deadline = Instant::now() + options.time + connect_timeout;
            let examined = match rounds.link_to(hosts[peer], None) {
                Ok((spec, transport)) => {
                    paths::examine(&mut control, &spec, transport, options).await
                }
                Err(error) => Err(error),
            };
            found = examined.map_err(|error| {
                control.refuse(&error);
                let name = Member::name(group.members(), hosts[peer]);
                error.during(format_args!("cannot probe the paths to {name}"))
            })?;
        }
        rounds.end(found, deadline, &mut findings).await?;
    }
    Ok(findings)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_pair_meets_once() {
        for hosts in 2..40 {
            let mut met = HashSet::new();
            for (round, host) in (0..rounds(hosts)).flat_map(|r| (0..hosts).map(move |h| (r, h))) {
                if let Some(other) = partner(host, round, hosts) {
                    assert_eq!(partner(other, round, hosts), Some(host));
                    assert!(other != host && met.insert((host, other)));
                }
            }
            assert_eq!(met.len(), hosts * (hosts - 1));
        }
    }
}
