//! A rank's links, with their rates between two reports.

use outrigger::LaneStats;
use outrigger_fabric::job::inspect::{LinkEnds, LinkReport, ProcessReport};
use serde::Serialize;

use super::job::{Reports, seconds};

#[derive(Serialize)]
pub struct Link {
    /// Such as "rank 3", "DPU worker 0" or "DPU of rank 3". The last is a link of the rank's daemon.
    pub to: String,
    /// Which of the rank's endpoints has it. Most ranks have one.
    pub endpoint: usize,
    pub transport: String,
    pub lanes: Vec<LaneStats>,
    pub failovers: u64,
    pub sent_bytes_per_s: Option<f64>,
    pub received_bytes_per_s: Option<f64>,
}

pub fn describe(
    reports: &Reports<'_>,
    now: &ProcessReport,
    before: Option<&ProcessReport>,
) -> Vec<Link> {
    let describe = |link: &LinkReport| {
        let (order, to) = match link.route {
            LinkEnds::Peer(peer) => {
                reports.rank_of(peer).map(|it| ((0, it), format!("rank {it}")))?
            }
            LinkEnds::Worker(index) => ((1, index), format!("DPU worker {index}")),
            LinkEnds::Daemons(peer) => {
                reports.rank_of(peer).map(|it| ((2, it), format!("DPU of rank {it}")))?
            }
        };
        let rate = |count: fn(&LaneStats) -> u64| {
            let total =
                |link: &LinkReport| link.stats.lanes.iter().map(count).fold(0, u64::saturating_add);
            let old = before?
                .links
                .iter()
                .find(|old| (old.endpoint, old.route) == (link.endpoint, link.route))?;
            let time = now.time_us.checked_sub(before?.time_us).filter(|&time| time > 0)?;
            Some(total(link).checked_sub(total(old))? as f64 / seconds(time))
        };
        let link = Link {
            to,
            endpoint: link.endpoint,
            transport: link.transport.to_string(),
            lanes: link.stats.lanes.clone(),
            failovers: link.stats.failovers,
            sent_bytes_per_s: rate(|lane| lane.sent_bytes),
            received_bytes_per_s: rate(|lane| lane.received_bytes),
        };
        Some((order, link))
    };
    let mut links = Vec::from_iter(now.links.iter().filter_map(describe));
    links.sort_by_key(|(order, _)| *order);
    links.into_iter().map(|(_, link)| link).collect()
}
