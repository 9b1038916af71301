//! Reading each launcher's variables.

use std::net::TcpListener;

use outrigger_fabric::job::Launch;
use outrigger_fabric::{ErrorKind, Result};

use crate::support::*;

fn launch(words: &str) -> Result<Launch> {
    Launch::from_lookup(&settings(), variables(words))
}

#[test]
fn each_launcher_gives_rank_size_and_job() {
    let slurm = "SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_LOCALID=1 SLURM_JOB_ID=77 SLURM_STEP_ID=2";
    let open_mpi = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=0";
    let cases = [
        ("RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 TORCHELASTIC_RUN_ID=run".to_owned(), (3, 4, 1, "run")),
        (format!("{open_mpi} PMIX_NAMESPACE=prte@1 {slurm}"), (2, 4, 0, "prte@1")),
        (format!("{open_mpi} RANK=9 OUTRIGGER_JOB_ID=mine PMIX_NAMESPACE=x"), (2, 4, 0, "mine")),
        ("PMI_RANK=6 PMI_SIZE=8 MPI_LOCALRANKID=2 PBS_JOBID=12".to_owned(), (6, 8, 2, "12")),
        (slurm.to_owned(), (5, 8, 1, "77.2")),
        (format!("RANK=5 WORLD_SIZE=8 {slurm}"), (5, 8, 1, "")),
    ];
    for (words, expected) in cases {
        let launch = launch(&format!("{words} MASTER_ADDR=node0")).unwrap();
        assert_eq!(
            (launch.rank, launch.size, launch.local_rank, &*launch.job_id),
            expected,
            "{words}"
        );
    }
}

#[test]
fn a_job_on_one_host_needs_no_root() {
    for words in [
        "RANK=0 WORLD_SIZE=1",
        "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=4",
        "PMI_RANK=1 PMI_SIZE=4 MPI_LOCALNRANKS=4",
        "SLURM_PROCID=1 SLURM_NTASKS=4 SLURM_STEP_TASKS_PER_NODE=4",
    ] {
        assert!(format!("{:?}", launch(words).unwrap()).contains("127.0.0.1"), "{words}");
    }
}

#[test]
fn bad_variables_are_named() {
    for (words, expected) in [
        ("", "no launcher was found"),
        ("RANK=0", "RANK is set but WORLD_SIZE is not"),
        ("RANK=-1 WORLD_SIZE=2", "expected a whole number"),
        ("RANK=2 WORLD_SIZE=2", "rank 2 is not in a job of 2 ranks"),
        ("RANK=0 WORLD_SIZE=16385", "1 to 16384 ranks"),
        ("RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=1", "set OUTRIGGER_ROOT"),
        ("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_TASKS_PER_NODE=2(x2)", "set OUTRIGGER_ROOT"),
        ("RANK=0 WORLD_SIZE=2 OUTRIGGER_ROOT=node0:0", "OUTRIGGER_ROOT: "),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a/b", "MASTER_ADDR: "),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=node0 MASTER_PORT=70000", "MASTER_PORT is"),
    ] {
        assert_error(&launch(words).unwrap_err(), ErrorKind::Config, expected);
    }
    assert_error(&Launch::new(0, 2, "node0").unwrap_err(), ErrorKind::InvalidArgument, "no port");
}

#[test]
fn a_root_port_that_another_program_holds_is_named() {
    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    let launch = Launch::new(0, 2, &holder.local_addr().unwrap().to_string()).unwrap();
    assert_error(&meet(&launch, settings()).unwrap_err(), ErrorKind::Connect, "already in use");
}
