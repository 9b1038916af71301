//! Two jobs of one size that start together, and meet at the same address and port.

use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::thread;
use std::time::Duration;

use crate::support::{Finish, OUTRIGGER, Outcome, Sandbox};

/// Runs ranks 0 and 1 of jobs 1 and 2, each under a shell called `parent` with `arguments`. In those and in
/// the `NAME=value` words of `variables`, `{rank}` and `{job}` stand for the numbers.
fn run_both(variables: &str, parent: &str, arguments: &str) -> [Outcome; 4] {
    let sandbox = Sandbox::new();
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let run = |job: usize, rank: usize| {
        let fill = |text: &str| {
            text.replace("{job}", &job.to_string()).replace("{rank}", &rank.to_string())
        };
        // The operators differ, so that ranks of different jobs cannot succeed together.
        let op = ["sum", "max"][job - 1];
        let script = format!("\"$0\" perf allreduce --op {op} --sizes 1K --iters 1 --json; exit");
        let mut command = sandbox.command("bash");
        command.arg0(parent).args(["-c", &script, OUTRIGGER]).args(fill(arguments).split(' '));
        command.envs([("MASTER_ADDR", "127.0.0.1"), ("OUTRIGGER_CONNECT_TIMEOUT", "30")]);
        command.env("MASTER_PORT", port.to_string());
        command.envs(fill(variables).split(' ').filter_map(|word| word.split_once('='))).outcome()
    };
    thread::scope(|scope| {
        // The first two would make a whole job, if nothing told them apart.
        let early = [(1, 0), (2, 1)].map(|(job, rank)| scope.spawn(move || run(job, rank)));
        thread::sleep(Duration::from_millis(400));
        let late = [(2, 0), (1, 1)].map(|(job, rank)| scope.spawn(move || run(job, rank)));
        let ([a, b], [c, d]) = (early, late);
        [a, d, c, b].map(|rank| rank.join().unwrap())
    })
}

#[track_caller]
fn assert_apart(outcomes: [Outcome; 4]) {
    assert!(outcomes.iter().all(|outcome| outcome.code == Some(0)), "{outcomes:#?}");
    for first in [&outcomes[0], &outcomes[2]] {
        let row: serde_json::Value = serde_json::from_str(&first.stdout).unwrap();
        assert!(row["ranks"] == 2 && row["wrong"] == 0, "{row}");
    }
}

#[test]
fn with_nothing_to_tell_them_apart_neither_starts() {
    for variables in [
        "RANK={rank} WORLD_SIZE=2",
        "RANK={rank} WORLD_SIZE=2 TORCHELASTIC_RUN_ID=none",
        "PMI_RANK={rank} PMI_SIZE=2 SLURM_JOB_ID=7",
    ] {
        for outcome in run_both(variables, "bash", "") {
            let has_fix = outcome.stderr.contains("export OUTRIGGER_JOB_ID=");
            assert!(outcome.code == Some(1) && has_fix, "{variables}: {outcome:?}");
        }
    }
}

#[test]
fn each_launcher_tells_them_apart() {
    for variables in [
        "RANK={rank} WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 TORCHELASTIC_RUN_ID=none \
         TORCHELASTIC_ERROR_FILE=/none_{job}/attempt_0/{rank}/error.json",
        "OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE=prte@{job}",
        "SLURM_PROCID={rank} SLURM_NTASKS=2 SLURM_JOB_ID=7 SLURM_STEP_ID={job}",
    ] {
        assert_apart(run_both(variables, "bash", ""));
    }
}

/// Each rank has a proxy of its own, which knows `mpiexec`'s host by another name.
#[test]
fn hydra_tells_them_apart_by_the_port_of_mpiexec() {
    let (variables, proxy) = ("PMI_RANK={rank} PMI_SIZE=2 SLURM_JOB_ID=7", "/bin/hydra_pmi_proxy");
    assert_apart(run_both(variables, proxy, "--control-port name{rank}:4000{job} --rmk user"));
}
