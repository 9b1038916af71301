//! Jobs, for a person to read.

use std::fmt::Display;

use super::job::{Communicator, Job, Rank, State, Wait};
use super::links::Link;
use super::local::LocalJob;
use crate::output::{counted, one_line};

const MOST_NAMED: usize = 8;

pub fn list(jobs: &[LocalJob]) -> String {
    let row = |job: &LocalJob| {
        let pids = job.pids.iter().map(|pid| match job.stopped_pids.contains(pid) {
            true => format!("{pid} (stopped)"),
            false => pid.to_string(),
        });
        vec![job.id.to_string(), job.uid.to_string(), job.command.clone(), abridge(pids)]
    };
    table("JOB,UID,COMMAND,PROCESSES", jobs.iter().map(row))
        .unwrap_or_else(|| "This host has no job that you may ask.".into())
}

pub fn describe(job: &Job) -> String {
    let Job { id, uid, command, ranks, stragglers, culprit } = job;
    let size = counted(ranks.len(), "rank");
    let links = ranks.iter().flat_map(|rank| rank.links.iter().map(|link| link_row(rank, link)));
    let stragglers = stragglers.iter().take(MOST_NAMED).map(|it| {
        let caused = format!("{:.3} s", it.caused_wait_s);
        vec![format!("rank {}", it.rank), caused, counted(it.collectives as usize, "collective")]
    });
    let calls = ranks.iter().flat_map(call_rows);
    let parts = [
        Some(one_line(format_args!("Job {id}: {command}, user {uid}, {size}"))),
        table("RANK,LINK TO,TRANSPORT,LANES,SOURCE PORTS,SENDS,RECEIVES,FAILOVERS", links),
        table("RANK,DAEMON,OFFLOADED", ranks.iter().filter_map(offload_row)),
        table("STRAGGLER,WAITING CAUSED,LAST IN", stragglers),
        table("RANK,HOST,PROCESS,COMMUNICATOR,WAITED,FOR RANKS,CALL", calls),
        Some(one_line(&culprit.sentence)),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join("\n\n")
}

fn call_rows(rank: &Rank) -> Vec<Vec<String>> {
    let pid = rank.pid.map(|pid| pid.to_string()).unwrap_or_default();
    let row = |cells: [String; 4]| {
        [rank.rank.to_string(), rank.host.clone(), pid.clone()].into_iter().chain(cells).collect()
    };
    let describe = |Communicator { name, collectives, current, failure, .. }: &Communicator| {
        let (name, none) = (name.clone(), String::new);
        row(match (current, failure) {
            (Some(wait), _) => {
                let waited = format!("{:.3} s", wait.waited_s);
                [name, waited, abridge(wait.waits_for.iter()), name_call(wait)]
            }
            (None, Some(failure)) => [name, none(), none(), format!("failed: {failure}")],
            (None, None) => {
                let made = counted(*collectives as usize, "collective");
                [name, none(), none(), format!("none, after {made}")]
            }
        })
    };
    if rank.state == State::Answering {
        return rank.communicators.iter().map(describe).collect();
    }
    vec![row([String::new(), String::new(), String::new(), format!("unknown: it {}", rank.state)])]
}

fn link_row(rank: &Rank, link: &Link) -> Vec<String> {
    let rate = |rate: Option<f64>| rate.map(|it| format!("{}/s", bytes(it))).unwrap_or_default();
    let lanes = match link.lanes.iter().filter(|lane| lane.is_down).count() {
        0 => link.lanes.len().to_string(),
        down => format!("{} ({down} down)", link.lanes.len()),
    };
    vec![
        rank.rank.to_string(),
        link.to.clone(),
        link.transport.clone(),
        lanes,
        abridge(link.lanes.iter().filter_map(|lane| lane.source_port)),
        rate(link.sent_bytes_per_s),
        rate(link.received_bytes_per_s),
        link.failovers.to_string(),
    ]
}

fn offload_row(rank: &Rank) -> Option<Vec<String>> {
    let (daemon, sides) = (rank.daemon.as_ref()?, rank.communicators.iter());
    let calls = sides.clone().map(|it| it.offloaded_calls as usize).fold(0, usize::saturating_add);
    let size = bytes(sides.map(|it| it.offloaded_bytes as f64).sum());
    let silent = if daemon.is_answering { "" } else { " (does not answer)" };
    let (daemon, calls) = (format!("{}{silent}", daemon.address), counted(calls, "call"));
    Some(vec![rank.rank.to_string(), daemon, format!("{calls}, {size}")])
}

pub fn name_call(Wait { call, number, .. }: &Wait) -> String {
    number.map_or_else(|| call.clone(), |number| format!("call {number}, {call}"))
}

/// The first few of `items`, and how many more there are.
pub fn abridge(mut items: impl Iterator<Item = impl Display>) -> String {
    let named = Vec::from_iter(items.by_ref().take(MOST_NAMED).map(|item| item.to_string()));
    match items.count() {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}

fn bytes(count: f64) -> String {
    let units = [("GB", 1e9), ("MB", 1e6), ("kB", 1e3)];
    match units.into_iter().find(|&(_, size)| count >= size) {
        Some((unit, size)) => format!("{:.1} {unit}", count / size),
        None => format!("{count:.0} B"),
    }
}

/// Aligned columns under comma-separated `headings`, unless there are no rows.
fn table(headings: &str, rows: impl Iterator<Item = Vec<String>>) -> Option<String> {
    let cell = |text: &String| if text.is_empty() { "-".into() } else { one_line(text) };
    let mut lines = vec![Vec::from_iter(headings.split(',').map(String::from))];
    lines.extend(rows.map(|row| row.iter().map(cell).collect()));
    let width = |column: usize| {
        // The formatter refuses a width past `u16::MAX`.
        let widest = lines.iter().map(|line| line[column].chars().count()).max();
        widest.unwrap_or(0).min(u8::MAX.into())
    };
    let widths = Vec::from_iter((0..lines[0].len()).map(width));
    let render = |line: &Vec<String>| {
        let cells = line.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}  "));
        String::from_iter(cells).trim_end().to_owned()
    };
    (lines.len() > 1).then(|| Vec::from_iter(lines.iter().map(render)).join("\n"))
}
