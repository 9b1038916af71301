//! What `/proc` shows of the processes from which this one descends, where a launcher's variables do
//! not say enough.

use std::{fs, iter, process};

use crate::settings::Variables;

/// How many wrapper scripts may stand between a launcher and a rank.
const MOST_ANCESTORS: usize = 16;

/// Slurm keeps the numbers above this for the batch script, the interactive shell and the like.
const LAST_STEP: u32 = 0xffff_fff0;

#[derive(Clone, Copy)]
pub struct Process(u32);

impl Process {
    pub fn this() -> Self {
        Self(process::id())
    }

    /// This process, its parent, and so on.
    pub fn lineage() -> impl Iterator<Item = Self> {
        iter::successors(Some(Self::this()), |process| process.parent()).take(1 + MOST_ANCESTORS)
    }

    fn command(self) -> Vec<String> {
        self.strings("cmdline")
    }

    /// The value that it was started with, whatever it has set since.
    pub fn initial_value(self, variable: &str) -> Option<String> {
        let value = |entry: &String| {
            Some(entry.strip_prefix(variable)?.strip_prefix('=')?.trim().to_owned())
        };
        self.strings("environ").iter().find_map(value).filter(|value| !value.is_empty())
    }

    fn parent(self) -> Option<Self> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0)).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok().map(Self)
    }

    fn strings(self, file: &str) -> Vec<String> {
        let bytes = fs::read(format!("/proc/{}/{file}", self.0)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).split_terminator('\0').map(str::to_owned).collect()
    }
}

/// The job step, if `srun` started this process. A batch script and the shell of `salloc` have a
/// rank too.
pub fn slurm_step(variables: Variables<'_>) -> Option<u32> {
    let step = variables.text("SLURM_STEP_ID")?.parse().ok().filter(|&step| step <= LAST_STEP)?;
    // A script that was submitted from inside a step inherits that step's variables. The daemon
    // that runs it is titled `slurmstepd: [JOB.batch]`.
    let mut titles = Process::lineage().filter_map(|process| process.command().into_iter().next());
    let daemon = titles.find(|title| title.starts_with("slurmstepd:"));
    daemon.is_none_or(|title| !title.contains(".batch")).then_some(step)
}

/// What tells this `mpiexec` from others, going by the proxy that started this process. MPICH's
/// Hydra puts no id in the environment.
pub fn hydra_job_id(all_local: bool) -> Option<String> {
    Process::lineage().find_map(|process| {
        let command = process.command();
        command.first().filter(|program| program.ends_with("hydra_pmi_proxy"))?;
        // Every host's proxy calls back to the same port of `mpiexec`, perhaps by different names.
        let control = command.iter().skip_while(|&word| word != "--control-port").nth(1);
        let port = control.and_then(|control| control.rsplit(':').next());
        port.map(str::to_owned).or_else(|| all_local.then(|| process.0.to_string()))
    })
}
