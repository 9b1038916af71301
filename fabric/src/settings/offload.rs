//! Whether collectives are offloaded, and to which daemon.

use std::path::PathBuf;
use std::sync::Arc;

use outrigger_core::config::{Device, DpuList, HostError, HostPort, Quoted};
use smart_default::SmartDefault;

use super::file::{self, config_error, located};
use super::variables::{Variables, items};
use crate::Result;

pub const DEFAULT_DAEMON_PORT: u16 = 13337;

const LIST_VARIABLE: &str = "XCCL_TEAM_DPU_HOST_DPU_LIST";
const SERVER_VARIABLE: &str = "XCCL_TEAM_DPU_SERVER_HOSTNAME";

#[derive(Clone, Debug, SmartDefault)]
pub struct OffloadSettings {
    pub enabled: bool,
    /// Messages smaller than this stay on the host.
    #[default(64 << 10)]
    pub threshold_bytes: u64,
    /// Whether a job whose daemon is unreachable runs on its hosts instead of failing.
    pub fallback: bool,
    /// A fault here is kept until it matters: a job that does not offload must not fail by it.
    #[default(Ok(Daemons::Unnamed))]
    daemons: Result<Daemons>,
}

/// Where daemons are named, and the port of those that are named without one.
#[derive(Clone, Debug)]
enum Daemons {
    Unnamed,
    One(DaemonAddress),
    Listed { path: PathBuf, list: Arc<DpuList>, default_port: u16 },
}

impl OffloadSettings {
    /// Reads the offload settings of this process's environment, and no others.
    pub fn from_env() -> Result<Self> {
        Self::read(Variables::PROCESS)
    }

    pub(super) fn read(variables: Variables<'_>) -> Result<Self> {
        let default = Self::default();
        let torch_asks = variables
            .text("TORCH_UCC_TLS")
            .filter(|list| !list.starts_with('^'))
            .is_some_and(|list| items(&list).any(|item| item.eq_ignore_ascii_case("dpu")));
        let enabled = variables.flag("XCCL_TEAM_DPU_ENABLE")?.unwrap_or(torch_asks);
        let threshold_bytes = variables.size("OUTRIGGER_OFFLOAD_THRESHOLD")?;
        Ok(Self {
            enabled,
            threshold_bytes: threshold_bytes.unwrap_or(default.threshold_bytes),
            fallback: variables.flag("OUTRIGGER_OFFLOAD_FALLBACK")?.unwrap_or(default.fallback),
            daemons: match Daemons::read(variables) {
                Err(error) if enabled => return Err(error),
                daemons => daemons,
            },
        })
    }

    /// The daemons that serve `host`: at least one.
    pub fn daemons_of(&self, host: &str) -> Result<Vec<DaemonAddress>> {
        match self.daemons.as_ref().map_err(Clone::clone)? {
            Daemons::Unnamed => Err(config_error(format_args!(
                "no DPU is named: set {LIST_VARIABLE} or {SERVER_VARIABLE}"
            ))),
            Daemons::One(server) => Ok(vec![server.clone()]),
            Daemons::Listed { path, list, default_port } => match list.dpus_of(host) {
                Ok(dpus) => Ok(dpus
                    .iter()
                    .map(|dpu| DaemonAddress::new(&dpu.endpoint, *default_port, dpu.device.clone()))
                    .collect()),
                Err(HostError::Ambiguous(fault)) => Err(located(path, &fault)),
                Err(HostError::Missing) => Err(config_error(format_args!(
                    "{}: host {} is missing: no line names it",
                    path.display(),
                    Quoted(host)
                ))),
            },
        }
    }

    pub(crate) fn dpu_list(&self) -> Result<Option<Arc<DpuList>>> {
        Ok(match self.daemons.as_ref().map_err(Clone::clone)? {
            Daemons::Listed { list, .. } => Some(Arc::clone(list)),
            _ => None,
        })
    }

    /// The hosts of the DPU list, in its order. Empty when there is no list.
    pub fn listed_hosts(&self) -> Vec<String> {
        match &self.daemons {
            Ok(Daemons::Listed { list, .. }) => {
                list.entries().map(|(host, _)| host.into()).collect()
            }
            _ => Vec::new(),
        }
    }
}

impl Daemons {
    fn read(variables: Variables<'_>) -> Result<Self> {
        let default_port = variables.integer("XCCL_TEAM_DPU_SERVER_PORT", 1..=u16::MAX)?;
        let default_port = default_port.unwrap_or(DEFAULT_DAEMON_PORT);
        if let Some(path) = variables.path(LIST_VARIABLE)? {
            let list = file::parse(&path, DpuList::parse).map_err(|e| e.during(LIST_VARIABLE))?;
            return Ok(Self::Listed { path, list: Arc::new(list), default_port });
        }
        let server = variables.parse(SERVER_VARIABLE, str::parse)?;
        Ok(server
            .map_or(Self::Unnamed, |it| Self::One(DaemonAddress::new(&it, default_port, None))))
    }
}

/// Where a rank finds its daemon. It displays as `host:port`.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
#[display("{}", HostPort { host: host.clone(), port: Some(*port) })]
pub struct DaemonAddress {
    /// A name, or an address without brackets.
    pub host: String,
    pub port: u16,
    /// The host's RDMA device and port that lead to it, if the list names them.
    pub device: Option<(String, u8)>,
}

impl DaemonAddress {
    fn new(endpoint: &HostPort, default_port: u16, device: Option<Device>) -> Self {
        Self {
            host: endpoint.host.clone(),
            port: endpoint.port.unwrap_or(default_port),
            device: device.map(|Device { name, port }| (name, port)),
        }
    }
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
