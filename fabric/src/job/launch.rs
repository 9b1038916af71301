//! What a launcher tells a process about its job.

use std::ffi::OsString;

use outrigger_core::config::{Endpoint, Quoted};
use outrigger_core::{MAX_RANKS, Rank};

use super::root::Root;
use crate::settings::Settings;
use crate::{Error, ErrorKind, Result};

/// The variables that one launcher sets.
struct Launcher {
    rank: &'static str,
    size: &'static str,
    local_rank: &'static str,
    /// The first of these that is set holds the number of ranks on this host.
    local_size: &'static [&'static str],
    /// Together, these tell the job from others.
    job_id: &'static [&'static str],
}

/// Innermost first: `torchrun` may run under `mpirun`, and either under Slurm.
const LAUNCHERS: [Launcher; 4] = [
    Launcher {
        rank: "RANK",
        size: "WORLD_SIZE",
        local_rank: "LOCAL_RANK",
        local_size: &["LOCAL_WORLD_SIZE"],
        job_id: &["TORCHELASTIC_RUN_ID"],
    },
    Launcher {
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        local_size: &["OMPI_COMM_WORLD_LOCAL_SIZE"],
        job_id: &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
    },
    // `srun --mpi=pmi2` sets Hydra's rank and size too, beside Slurm's other variables.
    Launcher {
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        local_rank: "MPI_LOCALRANKID",
        local_size: &["MPI_LOCALNRANKS"],
        job_id: &["PMI_JOBID", "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"],
    },
    Launcher {
        rank: "SLURM_PROCID",
        size: "SLURM_NTASKS",
        local_rank: "SLURM_LOCALID",
        // A plain number only when the step has one node.
        local_size: &["SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"],
        job_id: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

/// What is read whichever launcher it is.
const COMMON_VARIABLES: [&str; 5] = [
    "OUTRIGGER_JOB_ID",
    "OUTRIGGER_ROOT",
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_USE_AGENT_STORE",
];

/// A process's place in a job, and where the job meets.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launch {
    /// This process.
    pub rank: Rank,
    /// The number of ranks.
    pub size: u32,
    /// This process's index on its host. Where the launcher does not say, its rank.
    pub local_rank: u32,
    /// Tells this job's ranks from another's. It may be empty.
    pub job_id: String,
    pub(super) root: Root,
}

impl Launch {
    /// Rank `rank` of `size`, meeting at `root`, a `host:port` on rank 0's machine.
    pub fn new(rank: Rank, size: u32, root: &str) -> Result<Self> {
        let invalid = |why| Error::new(ErrorKind::InvalidArgument, why);
        check_place(rank, size).map_err(invalid)?;
        let root = Root::parse(root, None).map_err(|why| invalid(format!("the root: {why}")))?;
        Ok(Self { rank, size, local_rank: rank, job_id: String::new(), root })
    }

    /// The host and port at which the job meets. Of a DPU list's hosts, it is the first.
    pub fn meeting_place(&self) -> (&str, u16) {
        self.root.first_choice()
    }

    /// Reads the variables of `torchrun`, Open MPI, Hydra or Slurm.
    pub fn from_env(settings: &Settings) -> Result<Self> {
        Self::from_lookup(settings, |name| std::env::var_os(name))
    }

    /// Whether `variable` is one of those that a launch is read from.
    pub fn reads(variable: &str) -> bool {
        let sets_it = |&Launcher { rank, size, local_rank, local_size, job_id }: &Launcher| {
            [&[rank, size, local_rank], local_size, job_id].iter().any(|it| it.contains(&variable))
        };
        COMMON_VARIABLES.contains(&variable) || LAUNCHERS.iter().any(sets_it)
    }

    /// Reads the variables that `lookup` gives.
    pub fn from_lookup(
        settings: &Settings,
        lookup: impl Fn(&str) -> Option<OsString>,
    ) -> Result<Self> {
        let text = |name: &str| {
            debug_assert!(Self::reads(name), "{name} is not listed");
            let value = lookup(name)?.to_string_lossy().trim().to_owned();
            (!value.is_empty()).then_some(value)
        };
        Variables(&text).launch(settings).map_err(|why| Error::new(ErrorKind::Config, why))
    }
}

struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    fn launch(&self, settings: &Settings) -> Result<Launch, String> {
        let text = self.0;
        let ranked = || LAUNCHERS.iter().filter(|launcher| text(launcher.rank).is_some());
        let whole = ranked().find(|launcher| text(launcher.size).is_some());
        let launcher = whole.or(ranked().next()).ok_or(
            "no launcher was found: start with `outrigger run`, torchrun, mpirun or srun, \
             or set RANK, WORLD_SIZE and OUTRIGGER_ROOT",
        )?;
        let (Some(rank), Some(size)) = (self.number(launcher.rank)?, self.number(launcher.size)?)
        else {
            return Err(format!("{} is set but {} is not", launcher.rank, launcher.size));
        };
        check_place(rank, size)
            .map_err(|why| format!("{} and {}: {why}", launcher.rank, launcher.size))?;

        // Slurm fills in what an inner launcher leaves out only if it started this very rank.
        let [_, _, hydra, slurm] = &LAUNCHERS;
        let is_slurms =
            text(slurm.rank) == text(launcher.rank) && text(slurm.size) == text(launcher.size);
        let local = if is_slurms && text(launcher.local_rank).is_none() { slurm } else { launcher };
        let local_rank = self.number(local.local_rank)?.unwrap_or(rank);
        let local_size = local.local_size.iter().find_map(|name| text(name));
        let all_local = size == 1 || local_size == Some(size.to_string());

        let job_id = text("OUTRIGGER_JOB_ID").unwrap_or_else(|| {
            let parts = launcher.job_id.iter().filter_map(|name| text(name));
            let proxy = (launcher.rank == hydra.rank).then(|| super::hydra::job_id(all_local));
            parts.chain(proxy.flatten()).collect::<Vec<_>>().join(".")
        });
        let root = self.root(&job_id, all_local, settings)?;
        Ok(Launch { rank, size, local_rank, job_id, root })
    }

    fn root(&self, job_id: &str, all_local: bool, settings: &Settings) -> Result<Root, String> {
        let text = self.0;
        if let Some(root) = text("OUTRIGGER_ROOT") {
            return Root::parse(&root, Some(job_id))
                .map_err(|why| format!("OUTRIGGER_ROOT: {why}"));
        }
        if let Some(host) = text("MASTER_ADDR") {
            let master: Endpoint = host.parse().map_err(|why| format!("MASTER_ADDR: {why}"))?;
            let hosts = vec![master.host];
            let Some(port) = text("MASTER_PORT") else { return Ok(Root::derived(hosts, job_id)) };
            let port = port.parse().ok().filter(|&port| port != 0).ok_or_else(|| {
                format!("MASTER_PORT is {}; expected a port from 1 to 65535", Quoted(&port))
            })?;
            // This is how torchrun tells its workers that its own store listens on the port.
            let is_taken = text("TORCHELASTIC_USE_AGENT_STORE").as_deref() == Some("True");
            return Ok(Root::beside_store(hosts, port, is_taken, job_id));
        }
        match settings.listed_hosts() {
            hosts if !hosts.is_empty() => Ok(Root::derived(hosts, job_id)),
            _ if all_local => Ok(Root::derived(vec!["127.0.0.1".to_owned()], job_id)),
            _ => Err("the ranks have no place to meet: set OUTRIGGER_ROOT to HOST:PORT, \
                      where HOST is rank 0's host"
                .to_owned()),
        }
    }

    fn number(&self, name: &str) -> Result<Option<u32>, String> {
        let parse = |value: String| {
            value
                .parse()
                .map_err(|_| format!("{name} is {}; expected a whole number", Quoted(&value)))
        };
        self.0(name).map(parse).transpose()
    }
}

pub(super) fn check_place(rank: Rank, size: u32) -> Result<(), String> {
    if !(1..=MAX_RANKS).contains(&size) {
        return Err(format!("a job has 1 to {MAX_RANKS} ranks, not {size}"));
    }
    if rank >= size {
        return Err(format!("rank {rank} is not in a job of {size} ranks"));
    }
    Ok(())
}
