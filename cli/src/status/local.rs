//! The jobs that have a process on this host, as far as the kernel knows them.

use std::collections::BTreeMap;
use std::time::Instant;

use outrigger_core::config::Quoted;
use outrigger_fabric::job::inspect::{JobReport, LocalProcess, ask_for_report, local_processes};
use outrigger_fabric::session::JobId;
use outrigger_fabric::{Error, ErrorKind, Result};
use procfs::process::Process;
use serde::Serialize;

use super::text::abridge;

#[derive(Serialize)]
pub struct LocalJob {
    pub id: JobId,
    pub uid: u32,
    pub command: String,
    pub pids: Vec<u32>,
    pub stopped_pids: Vec<u32>,
    /// Those that are running come first.
    #[serde(skip)]
    pub processes: Vec<LocalProcess>,
}

/// Anyone can make up a job's id, so processes of different users are never one job.
pub fn jobs() -> Result<Vec<LocalJob>> {
    let mut jobs = BTreeMap::<_, Vec<_>>::new();
    for process in local_processes()? {
        jobs.entry((process.job, process.uid)).or_default().push(process);
    }
    let describe = |((id, uid), mut processes): (_, Vec<LocalProcess>)| {
        let stat = |pid: u32| Process::new(pid as i32).and_then(|it| it.stat()).ok();
        let mut pids = Vec::from_iter(processes.iter().map(|process| process.pid));
        pids.sort_unstable();
        pids.dedup();
        let is_stopped = |&pid: &u32| stat(pid).is_some_and(|it| matches!(it.state, 'T' | 't'));
        let stopped_pids = Vec::from_iter(pids.iter().copied().filter(is_stopped));
        processes.sort_by_key(|process| stopped_pids.contains(&process.pid));
        let command = pids.iter().find_map(|&pid| stat(pid)).map(|it| it.comm).unwrap_or_default();
        LocalJob { id, uid, command, pids, stopped_pids, processes }
    };
    Ok(jobs.into_iter().map(describe).collect())
}

/// The job with this id, or with a process that has it.
pub fn choose(mut jobs: Vec<LocalJob>, name: &str) -> Result<LocalJob> {
    jobs.retain(|job| {
        job.id.to_string() == name || job.pids.iter().any(|pid| pid.to_string() == name)
    });
    let name = Quoted(name);
    let cause = match jobs.len() {
        1 => return Ok(jobs.remove(0)),
        0 => format!(
            "this host has no job or process {name} that you may ask; `outrigger status` lists them"
        ),
        _ => {
            let each = jobs.iter().map(|job| format!("{} (process {})", job.id, job.pids[0]));
            format!("{name} could be any of these jobs: {}", abridge(each))
        }
    };
    Err(Error::new(ErrorKind::InvalidArgument, cause))
}

impl LocalJob {
    pub fn ask(&self, deadline: Instant) -> Result<JobReport> {
        let are_all_stopped = self.stopped_pids == self.pids;
        let report =
            if are_all_stopped { None } else { ask_for_report(&self.processes, deadline)? };
        report.ok_or_else(|| {
            let (id, pids) = (self.id, abridge(self.pids.iter()));
            let why = match are_all_stopped {
                true => "are stopped",
                false => "do not answer, as when the host is overloaded, or they have no threads and are busy",
            };
            let cause = format!(
                "the processes of job {id} on this host ({pids}) {why}; ask on another of its hosts"
            );
            Error::new(ErrorKind::Timeout, cause)
        })
    }
}
