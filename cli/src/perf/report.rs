//! Rank 0's output: a table, or a JSON object for each size.

use std::collections::BTreeSet;
use std::fmt;

use outrigger::{Communicator, Transport};
use outrigger_core::call::Collective;
use serde::Serialize;

use super::arguments::{Arguments, name_of};
use super::case::Case;
use super::counters::LinkCounters;
use super::layout::has_blocks;
use super::measure::{Measured, Overlap, micros};
use super::team::Team;
use crate::output::counted;

const COLUMNS: &str =
    "       bytes      time_us  algbw_gb_s  busbw_gb_s  host_cpu_us  offloaded  wrong";
const OVERLAP_COLUMNS: &str = "      pure_us  sleeping_us  overlap      busy_us  overlap";

#[derive(Serialize)]
pub struct Row {
    collective: &'static str,
    bytes: usize,
    ranks: usize,
    dtype: &'static str,
    op: &'static str,
    transport: String,
    offloaded: bool,
    lanes: usize,
    time_us: f64,
    step_us: f64,
    algbw_gb_s: f64,
    busbw_gb_s: f64,
    host_cpu_us: f64,
    wrong: u64,
    #[serde(flatten)]
    overlap: Option<Overlap>,
    #[serde(flatten)]
    details: Option<Details>,
    #[serde(skip)]
    memory: String,
}

#[derive(Serialize)]
struct Details {
    startup_us: f64,
    peak_resident_bytes: Option<u64>,
    links: Vec<LinkCounters>,
}

impl Row {
    pub fn new(arguments: &Arguments, team: &Team, case: &Case, measured: Measured) -> Self {
        let (&Arguments { dtype, op, verbose, .. }, collective) = (arguments, case.collective);
        let ranks = team.world.size();
        let (stats, offloaded) = (team.world.stats(), measured.counters.reached_dpu());
        let peers = if offloaded { stats.dpu_peers } else { stats.peers };
        let algbw_gb_s = case.bytes as f64 / measured.time.as_nanos().max(1) as f64;
        Self {
            collective: name_of(collective),
            bytes: case.bytes,
            ranks,
            dtype: dtype.name(),
            op: op.name(),
            transport: names(peers.iter().map(|peer| peer.transport)),
            offloaded,
            lanes: peers.iter().map(|peer| peer.link.lanes.len()).max().unwrap_or(0),
            time_us: micros(measured.time),
            step_us: micros(measured.step),
            algbw_gb_s,
            busbw_gb_s: algbw_gb_s * bus_factor(collective, ranks),
            host_cpu_us: micros(measured.host_cpu),
            wrong: measured.wrong,
            overlap: measured.overlap,
            details: verbose.then(|| Details {
                startup_us: micros(team.startup),
                peak_resident_bytes: peak_resident_bytes(),
                links: measured.counters.per_call(),
            }),
            memory: case.buffers.memory().into(),
        }
    }

    /// What stands above the table, if this is its first row.
    pub fn heading(&self, collective: Collective, world: &Communicator) -> String {
        let mut title = vec![format!("{} of {}", self.collective, self.dtype)];
        title.extend(collective.reduces().then(|| self.op.to_owned()));
        title.push(counted(self.ranks, "rank"));
        if self.lanes > 0 {
            title.push(format!("{} on {}", counted(self.lanes, "lane"), self.transport));
        }
        let to_dpu = world.stats().to_dpu;
        if !to_dpu.is_empty() {
            title.push(format!("DPU reached by {}", names(to_dpu.iter().map(|it| it.transport))));
        }
        if let Some(details) = &self.details {
            title.push(format!("ready in {:.1} ms", details.startup_us / 1000.0));
        }
        let overlap = if self.overlap.is_some() { OVERLAP_COLUMNS } else { "" };
        format!("{}\n{COLUMNS}{overlap}      step_us  buffers", title.join(", "))
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { bytes, time_us, algbw_gb_s, busbw_gb_s, host_cpu_us, wrong, .. } = self;
        let offloaded = if self.offloaded { "yes" } else { "no" };
        write!(f, "{bytes:12} {time_us:12.2} {algbw_gb_s:11.3} {busbw_gb_s:11.3}")?;
        write!(f, " {host_cpu_us:12.2} {offloaded:>10} {wrong:6}")?;
        if let Some(it) = &self.overlap {
            write!(f, " {:12.2}", it.pure_us)?;
            write!(f, " {:12.2} {:7.1}%", it.sleeping_us, it.sleeping_overlap_percent)?;
            write!(f, " {:12.2} {:7.1}%", it.busy_us, it.busy_overlap_percent)?;
        }
        write!(f, " {:12.2}  {}", self.step_us, self.memory)?;
        let mut links = self.details.iter().flat_map(|details| &details.links);
        links.try_for_each(|link| write_link(f, link))
    }
}

/// Bus bandwidth over algorithm bandwidth, as nccl-tests defines it.
fn bus_factor(collective: Collective, ranks: usize) -> f64 {
    let others_share = (ranks - 1) as f64 / ranks as f64;
    match collective {
        Collective::Allreduce => 2.0 * others_share,
        _ if has_blocks(collective) => others_share,
        _ => 1.0,
    }
}

fn write_link(f: &mut fmt::Formatter<'_>, link: &LinkCounters) -> fmt::Result {
    let LinkCounters { to, transport, work_requests, doorbells, completions, copied_bytes, lanes } =
        link;
    write!(f, "\n{:14}{to} on {transport}, per call: {work_requests:.1} work requests, ", "")?;
    write!(f, "{doorbells:.1} doorbells, {completions:.1} completions, ")?;
    write!(f, "{copied_bytes:.0} bytes copied by the CPU")?;
    for (index, lane) in lanes.iter().enumerate() {
        let port = lane.source_port.map(|port| format!(" from port {port}")).unwrap_or_default();
        write!(f, "\n{:16}lane {index}{port}: ", "")?;
        write!(f, "{:.0} bytes sent, {:.0} received", lane.sent_bytes, lane.received_bytes)?;
    }
    Ok(())
}

/// `shm`, `shm+tcp`, or `none` for a rank with no link.
fn names(transports: impl Iterator<Item = Transport>) -> String {
    let names = BTreeSet::from_iter(transports.map(|transport| transport.to_string()));
    if names.is_empty() { "none".into() } else { Vec::from_iter(names).join("+") }
}

fn peak_resident_bytes() -> Option<u64> {
    Some(procfs::process::Process::myself().ok()?.status().ok()?.vmhwm? << 10)
}
