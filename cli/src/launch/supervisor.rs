//! The process that starts a job's daemons and ranks, watches them and ends them.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader};
use std::net::SocketAddr;
use std::os::unix::process::ExitStatusExt;
use std::process::{ChildStdout, Command, ExitCode, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{env, thread};

use outrigger_core::Rank;
use outrigger_fabric::link::secure_random;
use outrigger_fabric::timeouts::{FAILURE_REPORT, LAUNCHED_DAEMON_START};
use outrigger_fabric::{Context, Error, ErrorKind, Result};
use rustix::process::{Pid, Signal, getppid, set_parent_process_death_signal, setsid};
use signal_hook::consts::{SIGCHLD, SIGINT, SIGPIPE};
use signal_hook::low_level::signal_name;

use super::descendants::{Descendants, die_with_parent, reap};
use super::port::ReservedPort;
use super::{DAEMON_COMMAND, Job, cores, exit_code, this_program, watch_signals};
use crate::output::{complain, counted};

#[derive(clap::Args)]
pub struct SupervisorArguments {
    /// The launcher's process id.
    #[arg(long)]
    launcher: i32,
    #[arg(long)]
    pins: bool,
    #[command(flatten)]
    job: Job,
}

/// Runs the job until its ranks end, or the launcher dies or says to stop.
pub fn supervise(arguments: SupervisorArguments) -> Result<ExitCode> {
    let descendants = Descendants::adopt()?;
    let mut supervisor = Supervisor::new()?;
    set_parent_process_death_signal(Some(Signal::TERM))
        .context(ErrorKind::System, "cannot watch the launcher")?;
    if Pid::as_raw(getppid()) != arguments.launcher {
        return Ok(ExitCode::FAILURE);
    }
    let outcome = supervisor.run(&arguments.job, arguments.pins);
    descendants.end();
    outcome
}

enum Event {
    ChildEnded,
    Stop,
    /// A daemon's first line, or nothing if it ended without one.
    FirstLine(String),
}

struct Supervisor {
    events: Receiver<Event>,
    sender: Sender<Event>,
    port: ReservedPort,
    job_id: String,
    /// The ranks that are running.
    ranks: HashMap<Pid, Rank>,
    /// The daemons that are running, each with the rank that it serves.
    daemons: HashMap<Pid, Rank>,
}

impl Supervisor {
    fn new() -> Result<Self> {
        let (sender, events) = mpsc::channel();
        let (mut signals, relay) = (watch_signals()?, sender.clone());
        spawn_thread(move || {
            for signal in &mut signals {
                let _ = relay.send(if signal == SIGCHLD { Event::ChildEnded } else { Event::Stop });
            }
        })?;
        Ok(Self {
            events,
            sender,
            port: ReservedPort::find()?,
            job_id: format!("{:032x}", secure_random::<u128>()?),
            ranks: HashMap::new(),
            daemons: HashMap::new(),
        })
    }

    fn run(&mut self, job: &Job, pins: bool) -> Result<ExitCode> {
        let mut daemons = Vec::new();
        for rank in (0..job.ranks).filter(|_| job.dpu) {
            let mask = pins.then(|| cores::pin(rank, job.ranks)).flatten();
            let Some(address) = self.start_daemon(rank)? else { return Ok(ExitCode::FAILURE) };
            mask.iter().for_each(cores::confine);
            daemons.push(address);
        }
        for rank in 0..job.ranks {
            let mut command = self.rank_command(job, rank, daemons.get(rank as usize));
            match die_with_parent(&mut command).spawn() {
                Ok(child) => self.ranks.insert(Pid::from_child(&child), rank),
                Err(error) => return Ok(cannot_run(job, &error)),
            };
        }
        // The job stays in the launcher's group, where the terminal reaches it. The supervisor
        // leaves, so that it outlives a SIGKILL sent to the whole group. It leaves the session too,
        // or the last rank's exit could orphan the group, and the kernel would send SIGHUP to it.
        let _ = setsid();
        Ok(self.watch())
    }

    /// Returns where the daemon listens, or `None` if it said why it cannot or the job was stopped.
    fn start_daemon(&mut self, rank: Rank) -> Result<Option<SocketAddr>> {
        let daemon = format!("the daemon for rank {rank}");
        let mut child = die_with_parent(&mut this_program()?)
            .args([DAEMON_COMMAND, "--listen", "127.0.0.1", "--port", "0"])
            .env("OUTRIGGER_LOG", env::var_os("OUTRIGGER_LOG").unwrap_or("error".into()))
            // It serves only this machine, and the list is not meant for it.
            .env_remove("XCCL_TEAM_DPU_HOST_DPU_LIST")
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .spawn()
            .context(ErrorKind::System, format_args!("cannot start {daemon}"))?;
        self.daemons.insert(Pid::from_child(&child), rank);
        if let Some(output) = child.stdout.take() {
            let sender = self.sender.clone();
            spawn_thread(move || relay_output(output, &sender))?;
        }
        let failed = || Error::new(ErrorKind::Connect, format_args!("{daemon} did not start"));
        let deadline = Instant::now() + LAUNCHED_DAEMON_START;
        let first_line = loop {
            match self.next_event(Some(deadline)) {
                Some(Event::ChildEnded) => {}
                Some(Event::Stop) => return Ok(None),
                Some(Event::FirstLine(line)) => break line,
                None => return Err(failed()),
            }
        };
        if first_line.is_empty() && child.wait().is_ok_and(|status| status.code() == Some(1)) {
            return Ok(None);
        }
        let address = first_line.trim_end().strip_prefix("listening on ").map(str::parse);
        address.and_then(Result::ok).map(Some).ok_or_else(failed)
    }

    fn rank_command(&self, job: &Job, rank: Rank, daemon: Option<&SocketAddr>) -> Command {
        let mut command = Command::new(&job.command[0]);
        command
            .args(&job.command[1..])
            .stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() })
            .envs(["RANK", "LOCAL_RANK"].map(|name| (name, rank.to_string())))
            .envs(["WORLD_SIZE", "LOCAL_WORLD_SIZE"].map(|name| (name, job.ranks.to_string())))
            .env("MASTER_ADDR", "127.0.0.1")
            .env("MASTER_PORT", self.port.number.to_string())
            .env("OUTRIGGER_JOB_ID", &self.job_id)
            // An inherited root or list would win over what is set here.
            .env_remove("OUTRIGGER_ROOT");
        if let Some(daemon) = daemon {
            command
                .env("XCCL_TEAM_DPU_ENABLE", "1")
                .env("XCCL_TEAM_DPU_SERVER_HOSTNAME", daemon.ip().to_string())
                .env("XCCL_TEAM_DPU_SERVER_PORT", daemon.port().to_string())
                .env_remove("XCCL_TEAM_DPU_HOST_DPU_LIST");
        }
        command
    }

    /// Waits for the ranks, and returns the status of the first that failed.
    fn watch(&mut self) -> ExitCode {
        let (mut failure, mut deadline) = (None, None);
        loop {
            while let Some((pid, status)) = reap() {
                if let Some(rank) = self.daemons.remove(&pid) {
                    report(&format!("the daemon for rank {rank}"), status);
                }
                let rank = self.ranks.remove(&pid);
                if let Some(rank) = rank.filter(|_| !status.success() && failure.is_none()) {
                    report(&format!("rank {rank}"), status);
                    failure = Some(exit_code(status));
                    deadline = Some(Instant::now() + FAILURE_REPORT);
                }
            }
            if self.ranks.is_empty() {
                return failure.unwrap_or(ExitCode::SUCCESS);
            }
            let running = counted(self.ranks.len(), "rank");
            match self.next_event(deadline) {
                Some(Event::ChildEnded | Event::FirstLine(_)) => continue,
                Some(Event::Stop) => {}
                None => complain(format!("ending {running} still running")),
            }
            return failure.unwrap_or(ExitCode::FAILURE);
        }
    }

    fn next_event(&self, deadline: Option<Instant>) -> Option<Event> {
        let left = |deadline: Instant| deadline.saturating_duration_since(Instant::now());
        self.events.recv_timeout(deadline.map_or(Duration::MAX, left)).ok()
    }
}

/// Passes on a daemon's first line as an event, and the rest to standard error: standard output
/// is the ranks'.
fn relay_output(output: ChildStdout, events: &Sender<Event>) {
    let (mut output, mut first_line) = (BufReader::new(output), String::new());
    let _ = output.read_line(&mut first_line);
    let _ = events.send(Event::FirstLine(first_line));
    for line in output.lines().map_while(Result::ok) {
        complain(line);
    }
}

/// Says how a process ended, unless it ended well or as the user meant it to.
fn report(process: &str, status: ExitStatus) {
    match (status.code(), status.signal()) {
        (Some(code @ 1..), _) => complain(format_args!("{process} exited with status {code}")),
        (_, None | Some(SIGINT | SIGPIPE)) => {}
        (_, Some(signal)) => {
            let name =
                signal_name(signal).map_or_else(|| format!("signal {signal}"), str::to_owned);
            complain(format_args!("{process} was killed by {name}"));
        }
    }
}

/// Reports a program that would not start, and returns the status that a shell would.
fn cannot_run(job: &Job, error: &io::Error) -> ExitCode {
    complain(format_args!("cannot run {}: {error}", job.command[0].display()));
    ExitCode::from(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
}

fn spawn_thread(work: impl FnOnce() + Send + 'static) -> Result<()> {
    thread::Builder::new().spawn(work).map(drop).context(ErrorKind::System, "cannot start a thread")
}
