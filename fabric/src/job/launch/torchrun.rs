//! What tells one `torchrun` from another, when the run id of both may be the default.

use std::future::pending;
use std::io;
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Instant;

use outrigger_core::config::HostPort;

use super::launcher::JobIdentity;
use crate::connect::attempts::reach;
use crate::settings::Variables;
use crate::task::readable;
use crate::{Context, Error, ErrorKind, Result, socket};

/// Whether the agent that started the workers has its own store on `MASTER_PORT`.
pub fn has_store(variables: Variables<'_>) -> bool {
    variables.text("TORCHELASTIC_USE_AGENT_STORE").as_deref() == Some("True")
}

/// The job's identity leaves out the count of restarts, because each agent keeps its own.
pub fn identity(variables: Variables<'_>, all_local: bool, meets_at_master: bool) -> JobIdentity {
    let run_id = variables.text("TORCHELASTIC_RUN_ID").filter(|id| id != "none");
    let attempt = attempt_directory(variables);
    if all_local && attempt.is_some() {
        return JobIdentity::of([run_id, attempt]);
    }
    // The agent either holds this port or has just had the kernel pick it, so no other job on that
    // host has the same one. Nodes may know the host by different names.
    let has_store = has_store(variables);
    let master = master(variables).filter(|_| has_store || attempt.is_some());
    let store = master.clone().filter(|_| has_store && run_id.is_none());
    let store_id = master.map(|(host, port)| match meets_at_master {
        true => port.to_string(),
        false => format!("{host}:{port}"),
    });
    JobIdentity { store, ..JobIdentity::of([run_id, store_id]) }
}

fn master(variables: Variables<'_>) -> Option<(String, u16)> {
    let HostPort { host, .. } = variables.text("MASTER_ADDR")?.parse().ok()?;
    Some((host, variables.text("MASTER_PORT")?.parse().ok()?))
}

/// Each agent logs to `RANDOM/attempt_N/LOCAL_RANK/`, with a new `N` after each restart.
fn attempt_directory(variables: Variables<'_>) -> Option<String> {
    let file = variables.text("TORCHELASTIC_ERROR_FILE")?;
    let directory = Path::new(&file).parent()?.parent()?;
    let is_attempt = directory.file_name()?.to_str()?.starts_with("attempt_");
    is_attempt.then(|| directory.display().to_string())
}

/// An idle connection to the agent's store, if that is all that names the job.
///
/// The store's port stands for the job only while the store lives. A worker that outlasts it must
/// not meet the workers of the next job to take that port.
pub struct Store(Option<TcpStream>);

impl Store {
    pub async fn connect(address: Option<&(String, u16)>, deadline: Instant) -> Result<Self> {
        let Some((host, port)) = address else { return Ok(Self(None)) };
        let targets = socket::resolve(host, *port)?;
        let share =
            deadline.saturating_duration_since(Instant::now()) / targets.len().max(1) as u32;
        let mut stream = Err(io::ErrorKind::AddrNotAvailable.into());
        for target in targets {
            stream = reach(target, Instant::now() + share).await;
            if stream.is_ok() {
                break;
            }
        }
        stream.map(|stream| Self(Some(stream))).context(
            ErrorKind::Connect,
            format_args!(
                "only torchrun's store tells this job from another, unless OUTRIGGER_JOB_ID is \
                 set, and it is not on port {port} of {host}"
            ),
        )
    }

    pub fn check(&self) -> Result<()> {
        match self.0.as_ref().map(|stream| stream.peek(&mut [0])) {
            None | Some(Ok(1..)) => Ok(()),
            Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
            _ => Err(Error::new(ErrorKind::Aborted, "the torchrun of rank 0 has ended")),
        }
    }

    /// Waits until [`Store::check`] fails.
    pub async fn end(&self) {
        readable(self.0.as_ref().map(AsFd::as_fd).as_slice(), None).await;
        if self.check().is_ok() {
            pending().await
        }
    }
}
