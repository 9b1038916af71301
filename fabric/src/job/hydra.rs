//! A job id for MPICH's Hydra, which puts none in the environment.

use std::fs;

/// How many wrapper scripts may stand between Hydra's proxy and a rank.
const MOST_ANCESTORS: usize = 8;

/// What tells this `mpiexec` from others, going by the proxy that started this process.
pub fn job_id(all_local: bool) -> Option<String> {
    let first = std::os::unix::process::parent_id();
    let ancestors = std::iter::successors(Some(first), |&process| parent(process));
    ancestors.take(MOST_ANCESTORS).find_map(|process| {
        let command = fs::read_to_string(format!("/proc/{process}/cmdline")).ok()?;
        let mut words = command.split('\0');
        words.next().filter(|program| program.ends_with("hydra_pmi_proxy"))?;
        // Every host's proxy calls back to the same port of `mpiexec`, perhaps by different names.
        let control = words.skip_while(|&word| word != "--control-port").nth(1);
        let port = control.and_then(|control| control.rsplit(':').next());
        port.map(str::to_owned).or_else(|| all_local.then(|| process.to_string()))
    })
}

fn parent(process: u32) -> Option<u32> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
}
