//! `outrigger status`: the jobs on this host, and what the ranks of one are doing.
//!
//! Every wait has the same deadline, and what has come by then is the answer.

mod culprit;
mod job;
mod links;
mod local;
mod metrics;
mod stragglers;
#[cfg(test)]
mod tests;
mod text;
mod timeline;

use std::collections::HashMap;
use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::thread;
use std::time::Instant;

use outrigger_fabric::Result;
use outrigger_fabric::job::inspect::JobReport;
use outrigger_fabric::timeouts::{JOB_STATUS, RATE_SAMPLE, REPORT_DELIVERY, WATCH_INTERVAL};

use self::job::Job;
use self::local::LocalJob;
use crate::output::{complain, print, print_json};
use crate::threads;

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

const DETAILS: &str = "\
Numbering:
  Ranks are numbered as in the largest communicator. Communicator 1.2 is the second that the job's
  rank 1 has joined, and has that rank as its rank 0. A process has a further endpoint for
  communicators whose settings differ, and under MPI. Those have the endpoint's number in the
  middle, as in 1.1.2.

Recorded calls:
  Each communicator keeps its last 128 timed calls, and a report has at most 16,384. A small call
  that ends without waiting never reads the clock, and is counted but not timed. Of the others, one
  in 100 microseconds on average is timed from its start, and the rest once they have waited for
  about a millisecond. The timeline uses each host's clock.

Metrics, whose names begin with outrigger_:
  By job_id and uid, which all the others have too
      job_up
  By rank and host
      rank_up, rank_daemon_up, rank_culprit, rank_caused_wait_seconds
  By rank, host and communicator
      call_wait_seconds, collectives_total, offloaded_calls_total, offloaded_bytes_total,
      communicator_failed
  By rank, host, endpoint, to and transport
      link_failovers_total
  By those, lane and source_port
      lane_up, lane_sent_bytes_total, lane_received_bytes_total";

#[derive(clap::Args)]
#[command(after_help = DETAILS)]
pub struct Arguments {
    /// A job's id, or the id of one of its processes on this host [default: list the jobs]
    job: Option<String>,
    /// Print one JSON object
    #[arg(long, group = "format")]
    json: bool,
    /// Print Prometheus metrics, of all this host's jobs if none is named
    #[arg(long, group = "format")]
    metrics: bool,
    /// Print the ranks' recent calls as a trace that Perfetto opens
    #[arg(long, group = "format", requires = "job")]
    timeline: bool,
    /// Ask again every 2 s, until the job ends
    #[arg(long, conflicts_with_all = ["metrics", "timeline"])]
    watch: bool,
}

pub fn main(mut arguments: Arguments) -> Result<ExitCode> {
    // Among many busy ranks it could wait a second for a core. Most users may not, and go on without.
    let _ = rustix::process::nice(-10);
    let mut watched = None;
    loop {
        let deadline = Instant::now() + JOB_STATUS;
        let mut jobs = by_deadline(deadline, local::jobs)?;
        if let Some(watched) = watched {
            jobs.retain(|job| (job.id, job.uid) == watched);
            if jobs.is_empty() {
                return Ok(ExitCode::SUCCESS);
            }
        } else if let Some(name) = arguments.job.take() {
            jobs = vec![local::choose(jobs, &name)?];
            watched = Some((jobs[0].id, jobs[0].uid));
        }
        let clears = arguments.watch && io::stdout().is_terminal();
        let show = |text| print(format_args!("{}{text}", if clears { CLEAR_SCREEN } else { "" }));
        match jobs.first().filter(|_| watched.is_some()) {
            _ if arguments.metrics => print(metrics::render(&examine_all(&jobs, deadline)?))?,
            None if arguments.json => print_json(&HashMap::from([("jobs", &jobs)]))?,
            None => show(text::list(&jobs))?,
            Some(local) if arguments.timeline => {
                print_json(&timeline::trace(&local.ask(deadline)?))?;
            }
            Some(local) => match examine(local, deadline) {
                Ok(job) if arguments.json => print_json(&job)?,
                Ok(job) => show(text::describe(&job))?,
                Err(error) if arguments.watch => complain(error),
                Err(error) => return Err(error),
            },
        }
        if !arguments.watch {
            return Ok(ExitCode::SUCCESS);
        }
        thread::sleep(WATCH_INTERVAL);
    }
}

/// Runs `search` on a thread that may be left behind, since a read in `/proc` can wait for a process
/// that is stuck in the kernel.
fn by_deadline<T: Send + 'static>(deadline: Instant, search: fn() -> Result<T>) -> Result<T> {
    let late = "cannot list the jobs in time, as when the host is overloaded";
    threads::within(deadline.saturating_duration_since(Instant::now()), late, search)
}

/// Asks twice, for the links' rates, if the first answer leaves time for that.
fn examine(local: &LocalJob, deadline: Instant) -> Result<Job> {
    let first = local.ask(deadline)?;
    let again = (Instant::now() + RATE_SAMPLE + REPORT_DELIVERY < deadline).then(|| {
        thread::sleep(RATE_SAMPLE);
        local.ask(deadline).ok()
    });
    let answers = |report: &JobReport| report.iter().filter_map(job::process).count();
    // The second had less time, in which a slow rank would look silent.
    Ok(match again.flatten().filter(|second| answers(second) >= answers(&first)) {
        Some(second) => Job::new(local, &second, &first),
        None => Job::new(local, &first, &JobReport::new()),
    })
}

fn examine_all(jobs: &[LocalJob], deadline: Instant) -> Result<Vec<Job>> {
    let examine = |local: &LocalJob| {
        let report = local.ask(deadline).inspect_err(|error| complain(error));
        Ok(Job::new(local, &report.unwrap_or_default(), &JobReport::new()))
    };
    threads::map_at_once(jobs, examine).into_iter().collect()
}
