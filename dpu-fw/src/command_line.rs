//! The daemon as a process: its arguments, its log, its limits and its signals.

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, ValueEnum};
use itertools::Itertools;
use outrigger_fabric::settings::{Settings, log_level, staging_size};
use outrigger_fabric::timeouts::DEFAULT_DRAIN;
use outrigger_fabric::{Context, Error, ErrorKind, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tracing::level_filters::LevelFilter;

use crate::{Options, Server};

const ENVIRONMENT: &str = "\
Environment:
  DPU_DATA_BUFFER_SIZE   The staging memory, in bytes or with K, M or G [default: 16M]
  OUTRIGGER_SECRET_FILE  A secret that hosts must prove they know
  XCCL_TEAM_DPU_HOST_DPU_LIST
                         Admit the hosts whose lines name this DPU [default: the first attached
                         host to open a session]
  OUTRIGGER_ADDR         The addresses that other DPUs reach this one by
  OUTRIGGER_LOG          off, error, warn, info, debug or trace [default: info]";

#[derive(Parser)]
#[command(name = "dpu_server", version, after_help = ENVIRONMENT)]
#[command(about = "Runs the collectives that hosts offload to this machine")]
struct Arguments {
    #[command(flatten)]
    options: Options,
    /// How long calls in flight may go on after SIGTERM
    #[arg(long, value_name = "SECONDS", default_value_t = DEFAULT_DRAIN.as_secs() as u32)]
    drain_timeout: u32,
    /// The form of the log on standard error
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

/// Runs the daemon with this command line, whose first item is the program's name.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    let (error, status) = match Arguments::try_parse_from(arguments) {
        Ok(arguments) => match serve(arguments) {
            Ok(()) => return ExitCode::SUCCESS,
            Err(error) => (error, ExitCode::FAILURE),
        },
        Err(help) if !help.use_stderr() => help.exit(),
        Err(misuse) => (in_one_line(&misuse), ExitCode::from(2)),
    };
    let _ = writeln!(io::stderr(), "dpu_server: {error}");
    status
}

fn serve(arguments: Arguments) -> Result<()> {
    start_log(arguments.log_format)?;
    raise_limits();
    let mut signals =
        Signals::new([SIGTERM, SIGINT]).context(ErrorKind::System, "cannot watch signals")?;
    let staging_bytes = staging_size()?.unwrap_or(arguments.options.staging_bytes);
    let options = Options { staging_bytes, ..arguments.options };
    let server = Server::start(&options, Settings::from_env()?)?;
    // The daemon is of use even if nobody reads these.
    let _ = writeln!(io::stdout(), "listening on {}", server.address());
    if let Some(address) = server.metrics_address {
        let _ = writeln!(io::stdout(), "metrics on {address}");
    }

    signals.forever().next();
    let (watch, timeout) = (signals.handle(), Duration::from_secs(arguments.drain_timeout.into()));
    let drain = move || {
        server.drain(timeout);
        watch.close();
    };
    std::thread::Builder::new().spawn(drain).context(ErrorKind::System, "cannot start to drain")?;
    match signals.forever().next() {
        Some(_) => Err(Error::new(ErrorKind::Aborted, "a second signal cut the drain short")),
        None => Ok(()),
    }
}

fn in_one_line(misuse: &clap::Error) -> Error {
    let rendered = misuse.render().to_string();
    let cause = rendered.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
    let cause = cause.split_whitespace().join(" ");
    Error::new(ErrorKind::InvalidArgument, format_args!("{cause} (see --help)"))
}

fn start_log(format: LogFormat) -> Result<()> {
    let log = tracing_subscriber::fmt()
        .with_max_level(log_level()?.unwrap_or(LevelFilter::INFO))
        .with_writer(io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    // A program that embeds the daemon may have its own subscriber, which then stays.
    let _ = match format {
        LogFormat::Text => log.try_init(),
        LogFormat::Json => log.json().flatten_event(true).with_span_list(false).try_init(),
    };
    Ok(())
}

/// Every link takes descriptors, and RDMA locks memory.
fn raise_limits() {
    for resource in [Resource::Nofile, Resource::Memlock] {
        let maximum = getrlimit(resource).maximum;
        if let Err(error) = setrlimit(resource, Rlimit { current: maximum, maximum }) {
            tracing::warn!(?resource, %error, "cannot raise a limit");
        }
    }
}
