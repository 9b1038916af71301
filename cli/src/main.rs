//! The `outrigger` command. Each subcommand has a module with its `Arguments` and its `main`.

mod admin;
mod doctor;
mod dpus;
mod launch;
mod output;
mod paths;
mod perf;
mod ports;
mod status;
mod threads;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use outrigger_fabric::Result;
use outrigger_fabric::settings::check_environment;

/// Launches, measures and diagnoses collective jobs.
#[derive(Parser)]
#[command(name = "outrigger", version)]
struct CommandLine {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start the ranks of a job on this machine
    Run(launch::Job),
    /// Time a collective and check its results
    Perf(perf::Arguments),
    /// List this host's jobs, or show what the ranks of one are doing
    Status(status::Arguments),
    /// Report what this machine or a job offers, and how to fix what it lacks
    Doctor(doctor::Arguments),
    /// Check a source-port file, or see which lanes a pair of addresses gets
    #[command(subcommand)]
    Ports(ports::Arguments),
    /// Find source ports that cover the network's paths
    #[command(subcommand)]
    Paths(paths::Arguments),
    /// See which DPUs serve a host, and what they are doing
    #[command(subcommand)]
    Dpus(dpus::Arguments),
    /// Set, show and clear this node's stored lane policies
    #[command(subcommand)]
    Admin(admin::Arguments),
    #[command(name = launch::SUPERVISOR_COMMAND, hide = true)]
    Supervisor(launch::SupervisorArguments),
}

fn main() -> ExitCode {
    // The daemon has a command line and a log of its own.
    let mut arguments = std::env::args_os().skip(1).peekable();
    if arguments.peek().is_some_and(|first| first == launch::DAEMON_COMMAND) {
        return outrigger_dpu_fw::main(arguments);
    }
    let command = match CommandLine::try_parse() {
        Ok(line) => line.command,
        Err(error) => return output::usage(&error),
    };
    dispatch(command).unwrap_or_else(|error| {
        output::complain(error);
        ExitCode::FAILURE
    })
}

fn dispatch(command: Command) -> Result<ExitCode> {
    output::start_log()?;
    // `doctor` puts the fault in its report, and a rank passes it on to the other ranks.
    if !matches!(command, Command::Doctor(_) | Command::Perf(_) | Command::Paths(_)) {
        check_environment()?;
    }
    match command {
        Command::Run(job) => job.run(false, &[]),
        Command::Perf(arguments) => perf::main(arguments),
        Command::Status(arguments) => status::main(arguments),
        Command::Doctor(arguments) => doctor::main(arguments),
        Command::Ports(arguments) => ports::main(arguments),
        Command::Paths(arguments) => paths::main(arguments),
        Command::Dpus(arguments) => dpus::main(arguments),
        Command::Admin(arguments) => admin::main(arguments),
        Command::Supervisor(arguments) => launch::supervise(arguments),
    }
}
