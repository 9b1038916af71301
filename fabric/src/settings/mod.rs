//! Settings, read once from the environment and the files that it names.

mod file;
mod hca;
mod ifname;
mod interfaces;
mod lanes;
mod names;
mod offload;
mod port_range;
mod rdma;
mod secret;
mod stored;
#[cfg(test)]
mod tests;
mod transport;
mod variables;

use std::ffi::OsString;
use std::fmt::Display;
use std::net::IpAddr;
use std::time::Duration;

use outrigger_core::config::parse_size;
use outrigger_core::link::Geometry;
use outrigger_core::schedule::Algorithm;
use smart_default::SmartDefault;
use tracing::level_filters::LevelFilter;

pub use hca::DeviceFilter;
pub use ifname::InterfaceFilter;
pub(crate) use interfaces::with_scopes;
pub use interfaces::{InterfaceAddress, interface_addresses, slow_management_interface};
pub use lanes::{
    LaneChoice, LanePolicy, LaneSource, PORT_FILE_NAME, PORT_FILE_VARIABLE, load_port_file,
};
pub use names::{check_environment, nearest_name};
pub use offload::{DEFAULT_DAEMON_PORT, DaemonAddress, OffloadSettings, host_name};
pub use port_range::PortRange;
pub use rdma::RdmaSettings;
pub use secret::Secret;
pub use stored::{PolicyStore, StoredPolicy};
pub use transport::Transport;

pub(crate) use self::variables::Variables;
use crate::Result;
use crate::timeouts::{DEFAULT_CALL, DEFAULT_CONNECT, DEFAULT_HOST};

/// Everything that an operator can set.
#[derive(Clone, Debug, SmartDefault)]
#[non_exhaustive]
pub struct Settings {
    /// The transport that every link must use, or `None` for the best to each peer.
    pub transport: Option<Transport>,
    /// How long a call may wait with no progress.
    #[default(DEFAULT_CALL)]
    pub timeout: Duration,
    #[default(DEFAULT_CONNECT)]
    pub connect_timeout: Duration,
    /// How long a call may wait for a host whose kernel does not answer.
    #[default(DEFAULT_HOST)]
    pub host_timeout: Duration,
    pub port_range: PortRange,
    /// The addresses to give peers, if the operator chose them.
    pub addresses: Vec<IpAddr>,
    /// The interfaces that ranks use, if they were chosen for another library and `addresses` is empty.
    pub interfaces: Option<InterfaceFilter>,
    /// Whether the operator chose addresses or interfaces, so that no others may stand in for them.
    pub(crate) has_chosen_network: bool,
    /// Whether every element is reduced in rank order.
    pub reproducible: bool,
    /// The algorithm to use wherever it fits the call, if the operator chose one.
    pub algorithm: Option<Algorithm>,
    pub segment_bytes: Option<u32>,
    /// Whether TCP links may use io_uring.
    #[default(true)]
    pub io_uring: bool,
    /// The secret that peers and daemons must prove that they know.
    pub secret: Option<Secret>,
    pub rdma: RdmaSettings,
    /// The least that each lane must get before a message is split among lanes.
    #[default(512 << 10)]
    pub split_threshold_bytes: u64,
    /// How many lanes each pair of addresses gets, and from which source ports.
    pub lanes: LanePolicy,
    pub offload: OffloadSettings,
}

impl Settings {
    /// Reads this process's environment, which must pass [`check_environment`], and the files that
    /// it names.
    pub fn from_env() -> Result<Self> {
        check_environment()?;
        Self::read(Variables::PROCESS)
    }

    /// Reads the variables that `lookup` gives, and the files that they name.
    pub fn from_lookup(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        Self::read(Variables(&lookup))
    }

    /// Whether `variable` is one of those that settings are read from.
    pub fn reads(variable: &str) -> bool {
        names::NAMES.contains(&variable)
    }

    fn read(variables: Variables<'_>) -> Result<Self> {
        let default = Self::default();
        let transports = [Transport::Shm, Transport::Verbs, Transport::Tcp];
        let connect_timeout = variables.seconds("OUTRIGGER_CONNECT_TIMEOUT")?;
        let host_timeout = variables.seconds("OUTRIGGER_HOST_TIMEOUT")?;
        let addresses = variables.parse_or_auto("OUTRIGGER_ADDR", interfaces::parse_addresses)?;
        let interfaces = InterfaceFilter::read(variables).filter(|_| addresses.is_none());
        let secret = variables.path("OUTRIGGER_SECRET_FILE")?.map(|path| Secret::load(&path));
        let split_kib = variables.integer("HCCL_MULTI_QP_THRESHOLD", 1..=8192u64)?;
        Ok(Self {
            transport: variables.choice("OUTRIGGER_TRANSPORT", &transports)?,
            timeout: variables.seconds("OUTRIGGER_TIMEOUT")?.unwrap_or(default.timeout),
            connect_timeout: connect_timeout.unwrap_or(default.connect_timeout),
            host_timeout: host_timeout.unwrap_or(default.host_timeout),
            port_range: PortRange::read(variables)?,
            has_chosen_network: addresses.is_some() || interfaces.is_some(),
            interfaces,
            addresses: addresses.unwrap_or_default(),
            reproducible: variables.flag("OUTRIGGER_REPRODUCIBLE")?.unwrap_or(default.reproducible),
            algorithm: variables.choice("OUTRIGGER_ALGO", Algorithm::ALL)?,
            segment_bytes: variables.parse_or_auto("OUTRIGGER_SEGMENT_SIZE", parse_segment_size)?,
            io_uring: variables.flag("OUTRIGGER_IO_URING")?.unwrap_or(default.io_uring),
            secret: secret.transpose().map_err(|error| error.during("OUTRIGGER_SECRET_FILE"))?,
            rdma: RdmaSettings::read(variables)?,
            split_threshold_bytes: split_kib.map_or(default.split_threshold_bytes, |kib| kib << 10),
            lanes: LanePolicy::read(variables)?,
            offload: OffloadSettings::read(variables)?,
        })
    }

    /// The daemon that serves the rank with this index on this host. Ranks take the host's DPUs in
    /// turn.
    pub fn daemon(&self, local_rank: u32) -> Result<DaemonAddress> {
        let mut daemons = self.offload.daemons_of(&host_name())?;
        Ok(daemons.swap_remove(local_rank as usize % daemons.len()))
    }

    /// The variables that all ranks must agree on, each with its value in force.
    pub fn shared(&self) -> Vec<(&'static str, String)> {
        // How a rank would offload does not matter while it does not.
        let idle = OffloadSettings::default();
        let offload = if self.offload.enabled { &self.offload } else { &idle };
        vec![
            ("OUTRIGGER_REPRODUCIBLE", u8::from(self.reproducible).to_string()),
            ("OUTRIGGER_ALGO", or_auto(self.algorithm)),
            ("OUTRIGGER_SEGMENT_SIZE", or_auto(self.segment_bytes)),
            ("XCCL_TEAM_DPU_ENABLE", u8::from(offload.enabled).to_string()),
            ("OUTRIGGER_OFFLOAD_THRESHOLD", offload.threshold_bytes.to_string()),
            ("OUTRIGGER_OFFLOAD_FALLBACK", u8::from(offload.fallback).to_string()),
        ]
    }

    /// Whether communicators with these settings and with `other` can have the same links.
    pub fn shares_links_with(&self, other: &Self) -> bool {
        let of_links = |it: &Self| {
            let Self { transport, addresses, interfaces, segment_bytes, io_uring, rdma, .. } = it;
            let lanes = (&it.lanes, it.split_threshold_bytes);
            let all = (transport, addresses, interfaces, segment_bytes, io_uring, rdma, lanes);
            let listening = (it.port_range.to_string(), it.host_timeout);
            (
                format!("{all:?} {listening:?}"),
                it.secret.as_ref().map(|secret| secret.bytes.to_vec()),
            )
        };
        of_links(self) == of_links(other)
    }

    /// Every variable that names no file, each with its value in force.
    pub fn in_force(&self) -> Vec<(&'static str, String)> {
        let devices = self.rdma.devices.iter().map(|(name, port)| format!("{name}:{port}"));
        let devices = if self.rdma.excludes_all { "none".into() } else { or_auto(devices) };
        let seconds = |duration: Duration| (duration.as_millis() as f64 / 1e3).to_string();
        let mut all = vec![
            ("OUTRIGGER_TRANSPORT", or_auto(self.transport)),
            ("OUTRIGGER_TIMEOUT", seconds(self.timeout)),
            ("OUTRIGGER_CONNECT_TIMEOUT", seconds(self.connect_timeout)),
            ("OUTRIGGER_HOST_TIMEOUT", seconds(self.host_timeout)),
            ("OUTRIGGER_PORT_RANGE", self.port_range.to_string()),
            ("OUTRIGGER_ADDR", or_auto(&self.addresses)),
            ("OUTRIGGER_IO_URING", u8::from(self.io_uring).to_string()),
            ("OUTRIGGER_DEVICES", devices),
            ("OUTRIGGER_GID_INDEX", or_auto(self.rdma.gid_index)),
            ("OUTRIGGER_PKEY", or_auto(self.rdma.pkey.map(|pkey| format!("{pkey:#06x}")))),
            ("HCCL_MULTI_QP_THRESHOLD", (self.split_threshold_bytes >> 10).to_string()),
            ("HCCL_RDMA_TC", self.rdma.traffic_class.to_string()),
            ("HCCL_RDMA_SL", self.rdma.service_level.to_string()),
            ("HCCL_RDMA_TIMEOUT", self.rdma.timeout.to_string()),
            ("HCCL_RDMA_RETRY_CNT", self.rdma.retry_count.to_string()),
        ];
        all.extend(self.shared());
        all
    }
}

/// The level that `OUTRIGGER_LOG` sets for a program's log, if it is set.
pub fn log_level() -> Result<Option<LevelFilter>> {
    Variables::PROCESS.parse("OUTRIGGER_LOG", |value| {
        value.parse().map_err(|_| "it must be one of off, error, warn, info, debug, trace".into())
    })
}

/// The bytes of staging memory that `DPU_DATA_BUFFER_SIZE` gives a daemon, if it is set.
pub fn staging_size() -> Result<Option<u64>> {
    Variables::PROCESS.size("DPU_DATA_BUFFER_SIZE")
}

fn parse_segment_size(value: &str) -> Result<u32, String> {
    let bytes = parse_size(value).map_err(|error| error.to_string())?;
    u32::try_from(bytes).ok().filter(|&bytes| Geometry::new(bytes, 1).is_some()).ok_or_else(|| {
        let (least, most) = Geometry::SEGMENT_BYTES.into_inner();
        format!("it must be a power of two from {least} to {}M", most >> 20)
    })
}

fn or_auto(values: impl IntoIterator<Item: Display>) -> String {
    let values: Vec<_> = values.into_iter().map(|value| value.to_string()).collect();
    if values.is_empty() { "auto".into() } else { values.join(",") }
}
