use std::ffi::OsString;
use std::io::Write;
use std::net::IpAddr;
use std::process::ExitCode;

use clap::Parser;
use outrigger_core::config::parse_size;
use outrigger_fabric::session::MAX_WORKERS;
use outrigger_fabric::settings::{DEFAULT_DAEMON_PORT, Settings};
use outrigger_fabric::{Error, ErrorKind, Result};

use crate::{Options, Server};

/// Runs the collectives that hosts offload to this machine.
#[derive(Parser)]
#[command(name = "dpu_server", version)]
struct Arguments {
    /// Worker threads
    #[arg(default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_WORKERS)))]
    threads: u32,
    /// The address to listen on
    #[arg(long, default_value = "::")]
    listen: IpAddr,
    /// The port to listen on, or 0 for any
    #[arg(long, default_value_t = DEFAULT_DAEMON_PORT)]
    port: u16,
}

/// Runs the daemon with this command line, whose first item is the program's name.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    match serve(&Arguments::parse_from(arguments)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("dpu_server: {error}");
            ExitCode::FAILURE
        }
    }
}

fn serve(arguments: &Arguments) -> Result<()> {
    let mut options = Options::new((arguments.listen, arguments.port).into());
    options.threads = arguments.threads;
    if let Some(value) = std::env::var_os("DPU_DATA_BUFFER_SIZE") {
        let size = parse_size(&value.to_string_lossy());
        options.staging_bytes = size
            .map_err(|error| Error::new(ErrorKind::Config, error).during("DPU_DATA_BUFFER_SIZE"))?;
    }
    let server = Server::start(&options, Settings::from_env()?)?;
    let _ = writeln!(std::io::stdout(), "listening on {}", server.address());
    loop {
        std::thread::park();
    }
}
