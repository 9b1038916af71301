//! `outrigger dpus`: the DPUs that serve a host.

mod status;

use std::process::ExitCode;

use outrigger_fabric::Result;
use outrigger_fabric::settings::{DaemonAddress, OffloadSettings, host_name};
use serde::Serialize;

use crate::output::{print, print_json};

#[derive(clap::Subcommand)]
pub enum Arguments {
    /// Show a host's DPUs, from $XCCL_TEAM_DPU_HOST_DPU_LIST or $XCCL_TEAM_DPU_SERVER_HOSTNAME
    Resolve {
        /// The host to look up [default: this one]
        #[arg(long, value_name = "NAME")]
        host: Option<String>,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Ask daemons what they are doing
    Status(status::Arguments),
}

#[derive(Serialize)]
struct Mapping<'a> {
    dpus: Vec<Dpu<'a>>,
}

#[derive(Serialize)]
struct Dpu<'a> {
    host: &'a str,
    port: u16,
    #[serde(skip_serializing_if = "Option::is_none")]
    device: Option<String>,
}

pub fn main(arguments: Arguments) -> Result<ExitCode> {
    match arguments {
        Arguments::Resolve { host, json } => resolve(&host.unwrap_or_else(host_name), json)?,
        Arguments::Status(arguments) => return status::main(arguments),
    }
    Ok(ExitCode::SUCCESS)
}

fn resolve(host: &str, json: bool) -> Result<()> {
    let daemons = OffloadSettings::from_env()?.daemons_of(host)?;
    if json {
        let dpus =
            daemons.iter().map(|at| Dpu { host: &at.host, port: at.port, device: device(at) });
        return print_json(&Mapping { dpus: dpus.collect() });
    }
    daemons.iter().try_for_each(|daemon| match device(daemon) {
        Some(device) => print(format_args!("{daemon} through {device}")),
        None => print(daemon),
    })
}

fn device(daemon: &DaemonAddress) -> Option<String> {
    daemon.device.as_ref().map(|(name, port)| format!("{name}:{port}"))
}
