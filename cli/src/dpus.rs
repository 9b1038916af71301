//! `outrigger dpus`: the DPUs that serve a host, and what each daemon is doing.

use std::collections::{HashMap, HashSet};
use std::process::ExitCode;

use outrigger_core::config::HostPort;
use outrigger_fabric::session::{DaemonStatus, SessionStatus};
use outrigger_fabric::settings::{
    DEFAULT_DAEMON_PORT, DaemonAddress, OffloadSettings, Settings, host_name,
};
use outrigger_fabric::{Error, Result};
use serde::Serialize;

use crate::output::{complain, counted, one_line, print, print_json};

/// How many daemons are asked at once, so that dead ones do not take their time one after another.
const AT_ONCE: usize = 64;

#[derive(clap::Subcommand)]
pub enum Arguments {
    /// Show a host's DPUs, from $XCCL_TEAM_DPU_HOST_DPU_LIST or $XCCL_TEAM_DPU_SERVER_HOSTNAME
    Resolve {
        /// The host to look up [default: this one]
        #[arg(long, value_name = "NAME")]
        host: Option<String>,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Ask daemons what they are doing
    Status(StatusArguments),
}

const STATUS_FIELDS: &str = "\
The exit status is 1 if any daemon did not answer.

With --json it prints {\"dpus\":[...]}. Each entry has host and port, and either error or version,
uptime_s, draining, workers, max_sessions, staging, link_memory, sessions_admitted,
sessions_refused, sessions_failed, totals and sessions. A session has a count of communicators, and
its rank and ranks in the first of them.";

#[derive(clap::Args)]
#[command(after_help = STATUS_FIELDS)]
pub struct StatusArguments {
    /// The daemons to ask, each as NAME or NAME:PORT [default: those that serve this host]
    #[arg(value_name = "DPU", group = "which")]
    dpus: Vec<HostPort>,
    /// Ask those that serve this host instead
    #[arg(long, value_name = "NAME", group = "which")]
    host: Option<String>,
    /// Ask every daemon in the DPU list
    #[arg(long, group = "which")]
    all: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// One daemon in a JSON report.
#[derive(Default, Serialize)]
struct Entry<'a> {
    host: &'a str,
    port: u16,
    #[serde(skip_serializing_if = "Option::is_none")]
    device: Option<String>,
    #[serde(flatten)]
    status: Option<&'a DaemonStatus>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

impl<'a> Entry<'a> {
    fn of(daemon: &'a DaemonAddress) -> Self {
        Self { host: &daemon.host, port: daemon.port, ..Self::default() }
    }
}

fn print_report<'a>(entries: impl Iterator<Item = Entry<'a>>) -> Result<()> {
    print_json(&HashMap::from([("dpus", Vec::from_iter(entries))]))
}

pub fn main(arguments: Arguments) -> Result<ExitCode> {
    match arguments {
        Arguments::Resolve { host, json } => resolve(&host.unwrap_or_else(host_name), json)?,
        Arguments::Status(arguments) => return status(arguments),
    }
    Ok(ExitCode::SUCCESS)
}

fn resolve(host: &str, json: bool) -> Result<()> {
    let daemons = OffloadSettings::from_env()?.daemons_of(host)?;
    if json {
        return print_report(
            daemons.iter().map(|at| Entry { device: device(at), ..Entry::of(at) }),
        );
    }
    daemons.iter().try_for_each(|daemon| match device(daemon) {
        Some(device) => print(format_args!("{daemon} through {device}")),
        None => print(daemon),
    })
}

fn device(daemon: &DaemonAddress) -> Option<String> {
    daemon.device.as_ref().map(|(name, port)| format!("{name}:{port}"))
}

fn status(arguments: StatusArguments) -> Result<ExitCode> {
    let settings = Settings::from_env()?;
    let daemons = chosen(&arguments, &settings)?;
    let answers: Vec<_> = daemons.chunks(AT_ONCE).flat_map(|some| ask(some, &settings)).collect();
    if arguments.json {
        print_report(daemons.iter().zip(&answers).map(|(daemon, answer)| Entry {
            status: answer.as_ref().ok(),
            error: answer.as_ref().err().map(Error::to_string),
            ..Entry::of(daemon)
        }))?;
    }
    for (daemon, answer) in daemons.iter().zip(&answers) {
        match answer {
            Ok(_) if arguments.json => {}
            Ok(status) => show(daemon, status)?,
            Err(error) => complain(error),
        }
    }
    Ok(if answers.iter().all(Result::is_ok) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn chosen(arguments: &StatusArguments, settings: &Settings) -> Result<Vec<DaemonAddress>> {
    let mut daemons = Vec::from_iter(arguments.dpus.iter().map(|dpu| DaemonAddress {
        host: dpu.host.clone(),
        port: dpu.port.unwrap_or(DEFAULT_DAEMON_PORT),
        device: None,
    }));
    for host in settings.offload.listed_hosts().iter().filter(|_| arguments.all) {
        daemons.extend(settings.offload.daemons_of(host)?);
    }
    if daemons.is_empty() {
        daemons = settings.offload.daemons_of(&arguments.host.clone().unwrap_or_else(host_name))?;
    }
    let mut seen = HashSet::new();
    daemons.retain(|daemon| seen.insert(daemon.to_string()));
    Ok(daemons)
}

fn ask(daemons: &[DaemonAddress], settings: &Settings) -> Vec<Result<DaemonStatus>> {
    crate::threads::map_at_once(daemons, |daemon| DaemonStatus::ask(daemon, settings))
}

fn show(daemon: &DaemonAddress, status: &DaemonStatus) -> Result<()> {
    let DaemonStatus { uptime_s, max_sessions, staging, totals, .. } = status;
    let state = if status.draining { "draining" } else { "serving" };
    let (version, workers) =
        (one_line(&status.version), counted(status.workers as usize, "worker"));
    print(format_args!("{daemon}: {state}, version {version}, up {uptime_s} s, {workers}"))?;
    print(format_args!(
        "  sessions: {} of {max_sessions} open; {} admitted, {} failed and {} refused so far",
        status.sessions.len(),
        status.sessions_admitted,
        status.sessions_failed,
        status.sessions_refused
    ))?;
    let (held, all) = (staging.held_bytes >> 10, staging.bytes >> 10);
    print(format_args!("  staging:  {held} of {all} KiB held"))?;
    print(format_args!("  calls:    {}, of {} bytes", totals.calls, totals.bytes))?;
    status.sessions.iter().try_for_each(show_session)
}

fn show_session(session: &SessionStatus) -> Result<()> {
    let SessionStatus { id, address, rank, ranks, totals, .. } = session;
    if *ranks == 0 {
        return print(format_args!("  session {id}: {address}, waiting for its job to gather"));
    }
    let (host, staging) = (one_line(&session.host), session.staging_bytes >> 10);
    let job = session.job.map(|job| format!(", job {job}")).unwrap_or_default();
    let running = totals.calls.saturating_sub(totals.completed_calls);
    print(format_args!(
        "  session {id}: rank {rank} of {ranks} on {host} ({address}), {}, {staging} KiB, {}, {running} running{job}",
        counted(session.communicators as usize, "communicator"),
        counted(totals.calls as usize, "call")
    ))
}
