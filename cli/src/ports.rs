//! `outrigger ports`: checks a source-port file, and says which lanes a pair gets.

use std::env;
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use outrigger_fabric::link::verbs::flow::LOWEST_PORT;
use outrigger_fabric::settings::{
    LaneChoice, LanePolicy, LaneSource, PORT_FILE_VARIABLE, load_port_file,
};
use outrigger_fabric::{Error, ErrorKind, Result};

use crate::output::{counted, one_line, print, print_json};

#[derive(clap::Subcommand)]
pub enum Arguments {
    /// Validate a MultiQpSrcPort.cfg
    Check {
        /// The file or its directory [default: $HCCL_RDMA_QP_PORT_CONFIG_PATH]
        path: Option<PathBuf>,
    },
    /// Say which lanes this node gives a pair of addresses, and why
    Resolve {
        /// This node's address
        src: IpAddr,
        /// The peer's address
        dst: IpAddr,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
}

pub fn main(arguments: Arguments) -> Result<ExitCode> {
    match arguments {
        Arguments::Check { path } => check(path)?,
        Arguments::Resolve { src, dst, json } => {
            let choice = LanePolicy::from_env()?.resolve(src, dst);
            if json { print_json(&choice)? } else { print(describe(&choice))? }
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn check(path: Option<PathBuf>) -> Result<()> {
    let configured = env::var_os(PORT_FILE_VARIABLE).filter(|value| !value.is_empty());
    let path = path.or(configured.map(PathBuf::from)).ok_or_else(|| {
        let advice = format!("name a port file, or set {PORT_FILE_VARIABLE}");
        Error::new(ErrorKind::InvalidArgument, advice)
    })?;
    let (path, file) = load_port_file(&path)?;
    let path = one_line(path.display());
    print(format_args!("{path}: valid, {}", counted(file.rules().len(), "pair")))?;

    let lowest = |ports: &[u16]| ports.iter().copied().fold(u16::MAX, u16::min);
    match file.rules().map(|it| (it.line, lowest(it.ports))).find(|&(_, port)| port < LOWEST_PORT) {
        Some((line, port)) => print(format_args!(
            "{path}:{line}: note: port {port} is for TCP only; RoCEv2 needs {LOWEST_PORT} or more"
        )),
        None => Ok(()),
    }
}

fn describe(choice: &LaneChoice) -> String {
    if choice.source == LaneSource::Auto {
        return format!("up to {} QPs, chosen by a probe as the link opens (auto)", choice.qps);
    }
    let ports: Vec<_> = choice.ports.iter().map(u16::to_string).collect();
    let ports = match ports.len() {
        0 => "unpinned".to_owned(),
        1 => format!("source port {}", ports[0]),
        _ => format!("source ports {}", ports.join(",")),
    };
    let line = choice.line.map(|line| format!(", line {line}")).unwrap_or_default();
    format!("{}, {ports} ({}{line})", counted(choice.qps as usize, "QP"), choice.source)
}
