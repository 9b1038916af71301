//! `outrigger run`: starts the ranks of a job on this machine.

use std::ffi::OsString;
use std::process::ExitCode;

use outrigger_fabric::Result;

use crate::launch::{self, Job};

#[derive(clap::Args)]
pub struct Arguments {
    /// How many ranks to start
    #[arg(short = 'n', value_name = "N", value_parser = launch::rank_count())]
    ranks: u32,
    /// Start a daemon for each rank, and offload to it
    #[arg(long)]
    dpu: bool,
    /// The program that each rank runs, and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn main(Arguments { ranks, dpu, command }: Arguments) -> Result<ExitCode> {
    Job { ranks, dpu, pins: false, command }.run(&[])
}
