//! Which launcher started this process, and what it says of the process and of its job.
//!
//! | Launcher | What identifies its job |
//! |---|---|
//! | `torchrun` | On one node, the agent's log directory. On several, `TORCHELASTIC_RUN_ID` and the port of its store |
//! | Open MPI | `PMIX_NAMESPACE` or `OMPI_MCA_ess_base_jobid` |
//! | Hydra | `PMI_JOBID`, its proxy's control port or the Slurm step. The batch job is not enough |
//! | `srun` | `SLURM_JOB_ID` and the step |

use itertools::Itertools;
use outrigger_core::Rank;

use super::ancestors::{Process, hydra_job_id, slurm_step};
use super::{check_rank, torchrun};
use crate::settings::Variables;
use crate::{Error, ErrorKind, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// Also `outrigger run`, and ranks that are started by hand.
    Torchrun,
    OpenMpi,
    /// Also `srun --mpi=pmi2`.
    Hydra,
    Slurm,
}

/// The variables that one launcher sets. Of several for one value, the first that is set counts.
struct Launcher {
    kind: Kind,
    rank: &'static str,
    size: &'static [&'static str],
    local_rank: &'static str,
    local_size: &'static [&'static str],
    /// What its job id is made from.
    job_id: &'static [&'static str],
}

/// In the usual order of nesting: `torchrun` may run under `mpirun`, and either under Slurm.
static LAUNCHERS: [Launcher; 4] = [
    Launcher {
        kind: Kind::Torchrun,
        rank: "RANK",
        size: &["WORLD_SIZE"],
        local_rank: "LOCAL_RANK",
        local_size: &["LOCAL_WORLD_SIZE"],
        job_id: &["TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_USE_AGENT_STORE"],
    },
    Launcher {
        kind: Kind::OpenMpi,
        rank: "OMPI_COMM_WORLD_RANK",
        size: &["OMPI_COMM_WORLD_SIZE"],
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        local_size: &["OMPI_COMM_WORLD_LOCAL_SIZE"],
        job_id: &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
    },
    Launcher {
        kind: Kind::Hydra,
        rank: "PMI_RANK",
        size: &["PMI_SIZE"],
        local_rank: "MPI_LOCALRANKID",
        local_size: &["MPI_LOCALNRANKS"],
        job_id: &["PMI_JOBID", "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"],
    },
    Launcher {
        kind: Kind::Slurm,
        rank: "SLURM_PROCID",
        size: &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"],
        local_rank: "SLURM_LOCALID",
        // A plain number only when the step has one node.
        local_size: &["SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"],
        job_id: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

pub fn sets(variable: &str) -> bool {
    LAUNCHERS.iter().any(|it| {
        let names = [&[it.rank, it.local_rank], it.size, it.local_size, it.job_id];
        names.iter().any(|names| names.contains(&variable))
    })
}

#[derive(Default)]
pub struct JobIdentity {
    /// Empty if nothing tells the job from others.
    pub job_id: String,
    /// The host and port of `torchrun`'s store, if the id holds only while that lives.
    pub store: Option<(String, u16)>,
}

impl JobIdentity {
    pub fn of(parts: impl IntoIterator<Item = Option<String>>) -> Self {
        Self { job_id: parts.into_iter().flatten().join("."), store: None }
    }
}

/// The rank and size that one launcher gave this process, or a process from which it descends.
#[derive(Clone, Copy)]
pub struct Assignment<'a> {
    launcher: &'static Launcher,
    variables: Variables<'a>,
    pub rank: Rank,
    pub size: u32,
}

impl<'a> Assignment<'a> {
    /// The assignment from the launcher that started this process.
    pub fn innermost(variables: Variables<'a>) -> Result<Self> {
        let mut assignments = Self::all(variables);
        let first = assignments.next().ok_or_else(|| no_launcher(variables))??;
        // A launcher of one rank is only a wrapper, and leaves the process the rank that it had.
        let newest = assignments.flatten().filter(|given| given.size > 1).min_by_key(Self::age);
        Ok(newest.filter(|given| given.age() < first.age()).unwrap_or(first))
    }

    /// The assignments from those launchers that started this very process as `rank` of `size`.
    pub fn matching(variables: Variables<'a>, rank: Rank, size: u32) -> impl Iterator<Item = Self> {
        Self::all(variables).flatten().filter(move |it| (it.rank, it.size) == (rank, size))
    }

    fn all(variables: Variables<'a>) -> impl Iterator<Item = Result<Self>> {
        let assignments =
            LAUNCHERS.iter().filter_map(move |it| Self::read(it, variables).transpose());
        // A batch script has Slurm's rank too, so that counts only in a step. A job of one rank waits
        // for nobody, and is accepted anywhere.
        assignments.filter(move |given| match given {
            Ok(Self { launcher: Launcher { kind: Kind::Slurm, .. }, size: 2.., .. }) => {
                slurm_step(variables).is_some()
            }
            _ => true,
        })
    }

    fn read(launcher: &'static Launcher, variables: Variables<'a>) -> Result<Option<Self>> {
        let Some(size_name) = first_set(variables, launcher.size) else { return Ok(None) };
        let Some(rank) = number(variables, launcher.rank)? else { return Ok(None) };
        let size = number(variables, size_name)?.unwrap_or_default();
        check_rank(rank, size).map_err(|why| {
            Error::new(ErrorKind::Config, format_args!("{} and {size_name}: {why}", launcher.rank))
        })?;
        Ok(Some(Self { launcher, variables, rank, size }))
    }

    fn age(&self) -> usize {
        let size = first_set(self.variables, self.launcher.size);
        age(self.variables, &Vec::from_iter(size.into_iter().chain([self.launcher.rank])))
    }

    /// Whether the launcher says that all of its ranks are on this host.
    pub fn is_all_local(&self) -> bool {
        let local_size = self.launcher.local_size.iter().find_map(|name| self.variables.text(name));
        self.size == 1 || local_size == Some(self.size.to_string())
    }

    /// The launcher's job. `meets_at_master` if its ranks meet on the host in `MASTER_ADDR`.
    pub fn identity(&self, meets_at_master: bool) -> JobIdentity {
        let variables = self.variables;
        let parts = self.launcher.job_id.iter().map(|name| variables.text(name));
        match self.launcher.kind {
            Kind::Torchrun => torchrun::identity(variables, self.is_all_local(), meets_at_master),
            Kind::Hydra => {
                let step = || slurm_step(variables).map(|step| step.to_string());
                let run = hydra_job_id(self.is_all_local()).or_else(step);
                // The batch job's id is not enough, since every `mpiexec` in the job has it.
                if run.is_none() && variables.text("PMI_JOBID").is_none() {
                    return JobIdentity::default();
                }
                JobIdentity::of(parts.chain([run]))
            }
            Kind::OpenMpi | Kind::Slurm => JobIdentity::of(parts),
        }
    }
}

/// The index on its host of the process that is `rank` of `size`. Where nobody says, it is `rank`.
pub fn local_rank(variables: Variables<'_>, rank: Rank, size: u32) -> Result<u32> {
    let this = Process::this();
    let differs = |name, own| this.initial_value(name).is_some_and(|it| it.parse() != Ok(own));
    let outer = Assignment::matching(variables, rank, size).find(|given| {
        given.launcher.kind != Kind::Torchrun && variables.text(given.launcher.local_rank).is_some()
    });
    // `LOCAL_RANK` is some other process's if it was inherited together with another rank, or was
    // set before the launcher ran.
    let own_age = age(variables, &["LOCAL_RANK"]);
    let is_anothers = (own_age > 0 && (differs("RANK", rank) || differs("WORLD_SIZE", size)))
        || outer.is_some_and(|given| given.age() < own_age);
    let own = if is_anothers { None } else { number(variables, "LOCAL_RANK")? };
    match (own, outer) {
        (None, Some(given)) => Ok(number(variables, given.launcher.local_rank)?.unwrap_or(rank)),
        _ => Ok(own.unwrap_or(rank)),
    }
}

/// How many processes in a row, from this one up, were started with these variables as they are
/// now. It is 0 for what the program set itself.
fn age(variables: Variables<'_>, names: &[&str]) -> usize {
    let had_them = |process: &Process| {
        names.iter().all(|name| process.initial_value(name) == variables.text(name))
    };
    Process::lineage().take_while(had_them).count()
}

fn no_launcher(variables: Variables<'_>) -> Error {
    let ranked = LAUNCHERS.iter().find(|launcher| variables.text(launcher.rank).is_some());
    let why = match ranked {
        None => "no launcher was found: start with `outrigger run`, torchrun, mpirun or srun, \
                 or set RANK, WORLD_SIZE, OUTRIGGER_ROOT and OUTRIGGER_JOB_ID"
            .to_owned(),
        Some(Launcher { kind: Kind::Slurm, .. }) if slurm_step(variables).is_none() => {
            "no launcher was found: this process is in a Slurm job, but srun did not start it; \
             start it with srun, mpirun, torchrun or `outrigger run`"
                .to_owned()
        }
        Some(it) => format!("{} is set but {} is not", it.rank, it.size.join(" or ")),
    };
    Error::new(ErrorKind::Config, why)
}

fn first_set(variables: Variables<'_>, names: &[&'static str]) -> Option<&'static str> {
    names.iter().copied().find(|name| variables.text(name).is_some())
}

fn number(variables: Variables<'_>, name: &str) -> Result<Option<u32>> {
    variables.parse(name, |value| value.parse().map_err(|_| "expected a whole number".into()))
}
