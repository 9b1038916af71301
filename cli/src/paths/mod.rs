//! `outrigger paths probe`: finds source ports that cover the paths between a job's hosts.

mod files;
mod table;

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use outrigger_core::config::parse_size;
use outrigger_fabric::Result;
use outrigger_fabric::job::{Bootstrap, Launch, ProbeProgress, probe_paths};
use outrigger_fabric::paths::{Finding, ProbeOptions};
use outrigger_fabric::settings::{Settings, check_environment};

use crate::output::{complain, counted, print, print_json};

#[derive(clap::Subcommand)]
pub enum Arguments {
    /// Probe every pair of hosts. Start it with a launcher, as a job with a rank on each host
    Probe(Probe),
}

const CONCLUSIONS: &str = "\
Conclusions with --json, of which only the first gets a line in the files:
  paths               The source port chooses among several paths
  not-by-source-port  There are several, but the switches hash more, or the NIC ignores the port
  one-bottleneck      There is one path, or something slower in front of the paths
  no-queue            One flow does not fill a path
  no-pattern          Flows overtake each other but form no groups, as under packet spraying
  out-of-budget       The limit of time or traffic was reached
  no-answer           No port worked

The exit status is 0 whatever the conclusions.";

#[derive(clap::Args)]
#[command(after_help = CONCLUSIONS)]
pub struct Probe {
    /// Write MultiQpSrcPort.cfg and nslb.plan here, on rank 0's host. Neither may exist yet
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// The source ports to try: 2 to 128, and several times as many as there may be paths
    #[arg(long, value_name = "FIRST-LAST", default_value = "61100-61163", value_parser = ports)]
    ports: RangeInclusive<u16>,
    /// The most seconds that a pair of hosts may take
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u64).range(1..=3600))]
    seconds: u64,
    /// The most bytes that a pair of hosts may send, with K, M or G
    #[arg(long, value_name = "SIZE", default_value = "2G", value_parser = traffic)]
    traffic: u64,
    /// What to probe with [default: OUTRIGGER_TRANSPORT, or auto]
    #[arg(long, value_parser = ["auto", "tcp", "verbs"])]
    transport: Option<String>,
    /// Print one JSON object for each direction
    #[arg(long)]
    json: bool,
}

pub fn main(Arguments::Probe(arguments): Arguments) -> Result<ExitCode> {
    let settings = Settings::from_lookup(|name| match &arguments.transport {
        Some(transport) if name == "OUTRIGGER_TRANSPORT" => Some(transport.into()),
        _ => std::env::var_os(name),
    });
    let settings = check_environment().and(settings);
    let launch = Launch::from_env(&settings.clone().unwrap_or_default());
    let launch = launch.and_then(|launch| launch.check_identity().map(|()| launch));
    let launch = launch.map_err(|error| settings.clone().err().unwrap_or(error))?;
    let out = arguments.out.as_deref().filter(|_| launch.rank == 0);
    let time = Duration::from_secs(arguments.seconds);
    let options = ProbeOptions { ports: arguments.ports, time, bytes: arguments.traffic };
    // A directory that will not do stops every rank, before anything is sent.
    let options = out.map_or(Ok(()), files::prepare).map(|()| options);
    let (group, options) = Bootstrap::new(settings.map(Arc::new), options)?.rendezvous(&launch)?;

    let mut findings = probe_paths(&group, &options[0], show_progress)?;
    findings.sort_by_key(|finding| (finding.source, finding.destination));
    // Whichever of the two fails, the other still has the result.
    let written = out.map(|directory| files::write(directory, &findings)).transpose();
    for finding in &findings {
        match arguments.json {
            true => print_json(&to_json(finding))?,
            false => print(table::describe(finding))?,
        }
    }
    if let Some(summary) = written? {
        complain(summary);
    }
    Ok(ExitCode::SUCCESS)
}

/// Names the transport as `outrigger perf` does.
fn to_json(finding: &Finding) -> serde_json::Value {
    let mut object = serde_json::json!(finding);
    object["transport"] = finding.transport.to_string().into();
    object
}

fn show_progress(ProbeProgress { done, pairs, time_left }: ProbeProgress) {
    let (left, seconds) = (counted(pairs - done, "pair"), time_left.as_secs());
    complain(format_args!("probing: {done} done, {left} of hosts to go, in at most {seconds} s"));
}

fn ports(text: &str) -> Result<RangeInclusive<u16>, String> {
    let port = |text: &str| text.trim().parse().ok().filter(|&port| port != 0);
    let range = text.split_once('-').and_then(|(first, last)| Some(port(first)?..=port(last)?));
    let most = ProbeOptions::MOST_PORTS;
    let advice = || format!("it must be a range of 2 to {most} ports, such as 61100-61163");
    range.filter(|range| (2..=most).contains(&range.len())).ok_or_else(advice)
}

fn traffic(text: &str) -> Result<u64, String> {
    let bytes = parse_size(text).map_err(|error| error.to_string())?;
    if bytes < 1 << 20 { Err("it must be at least 1M".into()) } else { Ok(bytes) }
}
