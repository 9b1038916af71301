//! Settings, read once from the environment and the files that it names.

mod interfaces;
mod lanes;
mod offload;
mod secret;

use std::ffi::OsString;
use std::net::IpAddr;
use std::time::Duration;

use outrigger_core::schedule::Algorithm;

pub use interfaces::{InterfaceAddress, interface_addresses};
pub use lanes::{LaneChoice, LanePolicy, LaneSource};
pub use offload::{DaemonAddress, OffloadSettings};
pub use secret::Secret;

use crate::link::Transport;
use crate::{Error, ErrorKind, Result};

/// Everything that an operator can set.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// The transport that every link must use, or `None` for the best to each peer.
    pub transport: Option<Transport>,
    /// How long a call may wait with no progress.
    pub timeout: Duration,
    /// How long start-up, and each later connection, may take.
    pub connect_timeout: Duration,
    /// The addresses to offer peers, if the operator chose them.
    pub addresses: Vec<IpAddr>,
    /// Whether every element is reduced in rank order.
    pub reproducible: bool,
    /// The algorithm to use wherever it fits the call, if the operator chose one.
    pub algorithm: Option<Algorithm>,
    /// The size of a segment in bytes, if the operator chose it.
    pub segment_bytes: Option<u32>,
    /// Whether TCP links may use io_uring.
    pub io_uring: bool,
    /// The secret that peers and daemons must prove that they know.
    pub secret: Option<Secret>,
    /// How QPs are set up.
    pub rdma: RdmaSettings,
    /// The least that each lane must get before a message is split among lanes.
    pub split_threshold_bytes: u64,
    /// How many lanes each pair of addresses gets, and from which source ports.
    pub lanes: LanePolicy,
    /// Whether and where collectives are offloaded.
    pub offload: OffloadSettings,
}

/// How QPs are set up. The defaults are HCCL's.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RdmaSettings {
    /// The devices and ports that may be used. Empty means any.
    pub devices: Vec<(String, u8)>,
    /// The GID to use, in place of the one found by address.
    pub gid_index: Option<u8>,
    /// The IP traffic class: four times the DSCP.
    pub traffic_class: u8,
    /// The service level.
    pub service_level: u8,
    /// A QP retransmits after 4.096 µs times two to this power.
    pub timeout: u8,
    /// How often a QP retransmits before it fails.
    pub retry_count: u8,
}

impl Default for RdmaSettings {
    fn default() -> Self {
        Self {
            devices: Vec::new(),
            gid_index: None,
            traffic_class: 132,
            service_level: 4,
            timeout: 20,
            retry_count: 7,
        }
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            transport: None,
            timeout: Duration::from_secs(600),
            connect_timeout: Duration::from_secs(60),
            addresses: Vec::new(),
            reproducible: false,
            algorithm: None,
            segment_bytes: None,
            io_uring: true,
            secret: None,
            rdma: RdmaSettings::default(),
            split_threshold_bytes: 512 << 10,
            lanes: LanePolicy::default(),
            offload: OffloadSettings::default(),
        }
    }
}

impl Settings {
    /// Reads this process's environment, and the files that it names.
    pub fn from_env() -> Result<Self> {
        Self::from_lookup(|name| std::env::var_os(name))
    }

    /// Reads the variables that `lookup` gives, and the files that they name.
    pub fn from_lookup(_lookup: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        Ok(Self::default())
    }

    /// The daemon that serves the rank with this index on this host.
    pub fn daemon(&self, _local_rank: u32) -> Result<DaemonAddress> {
        Err(Error::new(ErrorKind::Config, "no daemon is named"))
    }

    /// The hosts of the DPU list, in its order. Empty when there is no list.
    pub fn listed_hosts(&self) -> Vec<String> {
        Vec::new()
    }

    /// The variables that all ranks must agree on, each with its value in force.
    pub fn shared(&self) -> Vec<(&'static str, String)> {
        vec![("OUTRIGGER_REPRODUCIBLE", u8::from(self.reproducible).to_string())]
    }
}
