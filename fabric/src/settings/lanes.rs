//! How many lanes a pair of addresses gets, and from which source ports.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::Result;

/// What decided a pair's lanes. A greater source has the higher priority.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LaneSource {
    /// Nothing did.
    Default,
    /// `HCCL_RDMA_QPS_PER_CONNECTION`.
    QpsPerConnection,
    /// A line of `MultiQpSrcPort.cfg`.
    PortFile,
    /// A line of the load balancer's plan.
    Nslb,
    /// The node-wide port list.
    Management,
}

/// What one end's settings say about the lanes from it to a peer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LaneChoice {
    /// What decided.
    pub source: LaneSource,
    /// The line that matched, where the source has lines.
    pub line: Option<u32>,
    /// The number of lanes.
    pub qps: u32,
    /// The source ports. Empty when the lanes are unpinned.
    pub ports: Vec<u16>,
}

impl LaneChoice {
    /// This end's source port for each lane, once the other end's choice is known.
    ///
    /// Both ends get the same number of lanes, 1 to 32. An end with fewer ports than lanes uses
    /// its ports in turn, so a port may appear more than once.
    pub fn agree(&self, remote: &Self) -> Vec<Option<u16>> {
        let (_, lanes) = (self.source, self.qps).max((remote.source, remote.qps));
        let mut ports = self.ports.iter().copied().cycle();
        (0..lanes.clamp(1, 32)).map(|_| ports.next()).collect()
    }
}

/// Every source of lanes on this node.
#[derive(Clone, Debug, Default)]
pub struct LanePolicy {
    qps_per_connection: Option<u32>,
}

impl LanePolicy {
    /// A policy of `lanes` unpinned lanes for every pair.
    pub fn with_lanes(lanes: u32) -> Self {
        Self { qps_per_connection: Some(lanes) }
    }

    /// A policy of one port file, given as its text.
    pub fn with_port_file(_text: &str) -> Result<Self> {
        Err(crate::Error::new(crate::ErrorKind::Config, "port files are not read yet"))
    }

    /// What the first source with something to say gives the lanes from `src` to `dst`.
    pub fn resolve(&self, _src: IpAddr, _dst: IpAddr) -> LaneChoice {
        let (source, qps) = match self.qps_per_connection {
            Some(qps) => (LaneSource::QpsPerConnection, qps),
            None => (LaneSource::Default, 1),
        };
        LaneChoice { source, line: None, qps, ports: Vec::new() }
    }

    /// The most lanes that any pair gets.
    pub fn most_lanes(&self) -> u32 {
        self.qps_per_connection.unwrap_or(1)
    }
}
