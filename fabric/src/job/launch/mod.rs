//! A process's rank in its job, what tells that job from others, and where it meets.
//!
//! All three are read from a [launcher]'s variables, with no message to another rank. The place
//! where the ranks meet is the job's [root](mod@root).

mod ancestors;
mod launcher;
mod root;
pub(super) mod torchrun;

use std::ffi::OsString;
use std::sync::Arc;

use outrigger_core::config::{HostPort, Quoted};
use outrigger_core::{MAX_RANKS, Rank};

use self::launcher::{Assignment, JobIdentity};
use self::root::Root;
use crate::connect::Key;
use crate::settings::{Settings, Variables};
use crate::{Error, ErrorKind, Result};

/// What is read whichever launcher it is.
const COMMON_VARIABLES: [&str; 4] =
    ["OUTRIGGER_JOB_ID", "OUTRIGGER_ROOT", "MASTER_ADDR", "MASTER_PORT"];

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launch {
    pub rank: Rank,
    pub size: u32,
    /// This process's index on its host. Where the launcher does not say, its rank.
    pub local_rank: u32,
    /// Tells this job's ranks from another's. Ranks do not meet while it is empty.
    pub job_id: String,
    /// The host and port of `torchrun`'s store, if the id holds only while that lives.
    pub(super) store: Option<(String, u16)>,
    pub(super) root: Root,
}

impl Launch {
    /// Rank `rank` of `size`, meeting at `root`, a `host:port` on rank 0's machine. It has no job
    /// id yet.
    pub fn new(rank: Rank, size: u32, root: &str) -> Result<Self> {
        check_rank(rank, size)?;
        let root = Root::parse(root, None)
            .map_err(|why| Error::new(ErrorKind::InvalidArgument, why).during("the root"))?;
        Ok(Self { rank, size, local_rank: rank, job_id: String::new(), store: None, root })
    }

    /// Keeps the listeners that are opened with `settings` off the port of the rendezvous.
    pub fn keep_port_free(&self, settings: &mut Arc<Settings>) {
        if settings.port_range.count() > 0 {
            Arc::make_mut(settings).port_range.excluded = Some(self.root.port);
        }
    }

    /// Takes the job id from the variables that `lookup` gives. A launcher's counts only if it
    /// started enough ranks: the others would have come from another launch, with another id.
    pub fn identified_by(self, lookup: impl Fn(&str) -> Option<OsString>) -> Self {
        let variables = Variables(&lookup);
        let given = Assignment::innermost(variables).ok().filter(|given| given.size >= self.size);
        let JobIdentity { job_id, store } = identity(variables, given, false);
        Self { job_id, store, ..self }
    }

    /// Fails if the ranks could be mistaken for those of another job.
    pub fn check_identity(&self) -> Result<()> {
        if self.size == 1 || !self.job_id.is_empty() {
            return Ok(());
        }
        let why = "nothing tells this job from another that meets at the same place: run \
                   `export OUTRIGGER_JOB_ID=$(date +%s%N)` once, and give every rank that value";
        Err(Error::new(ErrorKind::Config, why))
    }

    /// What admits the job's ranks and newcomers at the root.
    pub(super) fn key(&self, settings: &Settings) -> Key {
        Key::of_secret(settings).derive(&self.job_id)
    }

    /// The host and port at which the job meets. Of a DPU list's hosts, it is the first.
    pub fn root_address(&self) -> (&str, u16) {
        (self.root.hosts.first().map_or("", String::as_str), self.root.port)
    }

    /// Reads the variables of `torchrun`, Open MPI, Hydra or Slurm.
    pub fn from_env(settings: &Settings) -> Result<Self> {
        Self::from_lookup(settings, |name| std::env::var_os(name))
    }

    /// Whether `variable` is one of those that a launch is read from.
    pub fn reads(variable: &str) -> bool {
        COMMON_VARIABLES.contains(&variable) || launcher::sets(variable)
    }

    pub fn from_lookup(
        settings: &Settings,
        lookup: impl Fn(&str) -> Option<OsString>,
    ) -> Result<Self> {
        let variables = Variables(&|name| {
            debug_assert!(Self::reads(name), "{name} is not listed");
            lookup(name)
        });
        let given @ Assignment { rank, size, .. } = Assignment::innermost(variables)?;
        let local_rank = launcher::local_rank(variables, rank, size)?;
        let all_local = Assignment::matching(variables, rank, size).any(|it| it.is_all_local());
        let meets_at_master = variables.text("OUTRIGGER_ROOT").is_none();
        let JobIdentity { job_id, store } = identity(variables, Some(given), meets_at_master);
        let root = root(variables, &job_id, all_local, settings)
            .map_err(|why| Error::new(ErrorKind::Config, why))?;
        Ok(Self { rank, size, local_rank, job_id, store, root: root.within(&settings.port_range) })
    }

    /// The index on its host of this process, which says that it is `rank` of `size`. Only a
    /// launcher that gave it that same rank and size is asked. Where nobody says, it is `rank`.
    pub fn local_rank_of(rank: Rank, size: u32) -> u32 {
        launcher::local_rank(Variables::PROCESS, rank, size).unwrap_or(rank)
    }
}

/// A script that copies its launcher's rank and size to `RANK` and `WORLD_SIZE` is still in that
/// launcher's job.
fn identity(
    variables: Variables<'_>,
    given: Option<Assignment<'_>>,
    meets_at_master: bool,
) -> JobIdentity {
    if let Some(job_id) = variables.text("OUTRIGGER_JOB_ID") {
        return JobIdentity { job_id, store: None };
    }
    let Some(given) = given else { return JobIdentity::default() };
    let others = Assignment::matching(variables, given.rank, given.size);
    let mut identities = [given].into_iter().chain(others).map(|it| it.identity(meets_at_master));
    identities.find(|identity| !identity.job_id.is_empty()).unwrap_or_default()
}

fn root(
    variables: Variables<'_>,
    job_id: &str,
    all_local: bool,
    settings: &Settings,
) -> Result<Root, String> {
    if let Some(root) = variables.text("OUTRIGGER_ROOT") {
        return Root::parse(&root, Some(job_id)).map_err(|why| format!("OUTRIGGER_ROOT: {why}"));
    }
    if let Some(host) = variables.text("MASTER_ADDR") {
        let master: HostPort = host.parse().map_err(|why| format!("MASTER_ADDR: {why}"))?;
        let hosts = vec![master.host];
        let Some(port) = variables.text("MASTER_PORT") else {
            return Ok(Root::derived(hosts, job_id));
        };
        let port = port.parse().ok().filter(|&port| port != 0).ok_or_else(|| {
            format!("MASTER_PORT is {}; expected a port from 1 to 65535", Quoted(&port))
        })?;
        return Ok(Root::beside_store(hosts, port, torchrun::has_store(variables), job_id));
    }
    match settings.offload.listed_hosts() {
        hosts if !hosts.is_empty() => Ok(Root::derived(hosts, job_id)),
        _ if all_local => Ok(Root::derived(vec!["127.0.0.1".to_owned()], job_id)),
        _ => Err("the ranks have no place to meet: set OUTRIGGER_ROOT to HOST:PORT, \
                  where HOST is rank 0's host"
            .to_owned()),
    }
}

pub(super) fn check_rank(rank: Rank, size: u32) -> Result<()> {
    let why = match size {
        1..=MAX_RANKS if rank < size => return Ok(()),
        1..=MAX_RANKS => format!("rank {rank} is not in a job of {size} ranks"),
        _ => format!("a job has 1 to {MAX_RANKS} ranks, not {size}"),
    };
    Err(Error::new(ErrorKind::InvalidArgument, why))
}
