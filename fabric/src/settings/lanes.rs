//! How many lanes a pair of addresses gets, and from which source ports.

use std::fmt;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use outrigger_core::config::{Diagnostic, PortFile, PortList};
use serde::{Deserialize, Serialize};

use super::file::{self, located};
use super::stored::PolicyStore;
use super::variables::Variables;
use crate::Result;

/// The variable that names the port file, or its directory.
pub const PORT_FILE_VARIABLE: &str = "HCCL_RDMA_QP_PORT_CONFIG_PATH";
pub const PORT_FILE_NAME: &str = "MultiQpSrcPort.cfg";
const MAX_LANES: u32 = PortList::MAX_PORTS as u32;
const MOST_AUTO_LANES: u32 = PortList::ADVISED_PORTS as u32;

/// What decided a pair's lanes. A greater source has the higher priority.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LaneSource {
    Default,
    /// `OUTRIGGER_LANES=auto`: a probe decides when a link opens.
    Auto,
    /// `HCCL_RDMA_QPS_PER_CONNECTION`.
    QpsPerConnection,
    /// A line of `MultiQpSrcPort.cfg`.
    PortFile,
    /// A line of the load balancer's plan.
    Nslb,
    /// The node-wide port list.
    Management,
}

/// The name that it is serialized as.
impl fmt::Display for LaneSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// What one end's settings say about the lanes from it to a peer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LaneChoice {
    pub source: LaneSource,
    /// The line that matched, where the source has lines.
    pub line: Option<u32>,
    /// The number of lanes, or the most that a probe may choose.
    pub qps: u32,
    /// The source ports. Empty when the lanes are unpinned.
    pub ports: Vec<u16>,
}

impl LaneChoice {
    fn pinned(source: LaneSource, line: Option<u32>, ports: &[u16]) -> Self {
        Self { source, line, qps: ports.len() as u32, ports: ports.to_vec() }
    }

    fn unpinned(source: LaneSource, qps: u32) -> Self {
        Self { source, line: None, qps, ports: Vec::new() }
    }

    /// Whether a probe is to decide, once the other end's choice is known.
    pub fn is_auto_with(&self, remote: &Self) -> bool {
        self.source.max(remote.source) == LaneSource::Auto
    }

    /// This end's source port for each lane, once the other end's choice is known.
    ///
    /// Both ends get the same number of lanes, 1 to 32. An end with fewer ports than lanes uses
    /// its ports in turn, so a port may appear more than once.
    pub fn agree(&self, remote: &Self) -> Vec<Option<u16>> {
        let (_, lanes) = (self.source, self.qps).max((remote.source, remote.qps));
        let mut ports = self.ports.iter().copied().cycle();
        (0..lanes.clamp(1, MAX_LANES)).map(|_| ports.next()).collect()
    }
}

/// Every source of lanes on this node.
#[derive(Clone, Debug, Default)]
pub struct LanePolicy {
    multi_qp: Option<PortList>,
    nslb: Option<Arc<PortFile>>,
    port_file: Option<Arc<PortFile>>,
    qps_per_connection: Option<u32>,
    pub(crate) auto: bool,
}

impl LanePolicy {
    pub fn with_lanes(lanes: u32) -> Self {
        Self { qps_per_connection: Some(lanes), ..Self::default() }
    }

    pub fn auto() -> Self {
        Self { auto: true, ..Self::default() }
    }

    /// A policy of one port file, given as its text.
    pub fn with_port_file(text: &str) -> Result<Self> {
        let parsed =
            PortFile::parse(text).map_err(|fault| located(Path::new(PORT_FILE_NAME), &fault))?;
        Ok(Self { port_file: Some(Arc::new(parsed)), ..Self::default() })
    }

    /// Reads every source that this process's environment names, and no other setting.
    pub fn from_env() -> Result<Self> {
        Self::read(Variables::PROCESS)
    }

    pub(super) fn read(variables: Variables<'_>) -> Result<Self> {
        let qps_per_connection =
            variables.integer("HCCL_RDMA_QPS_PER_CONNECTION", 1..=MAX_LANES)?;
        let advised = PortList::ADVISED_PORTS;
        if let Some(qps) = qps_per_connection.filter(|&qps| qps as usize > advised) {
            tracing::warn!(
                "HCCL_RDMA_QPS_PER_CONNECTION is {qps}: more than {advised} lanes use much memory"
            );
        }
        let port_file = variables.path(PORT_FILE_VARIABLE)?.map(|path| load_port_file(&path));
        let port_file = port_file.transpose().map_err(|error| error.during(PORT_FILE_VARIABLE))?;
        let store = PolicyStore::read(variables)?;
        Ok(Self {
            multi_qp: store.multi_qp()?,
            nslb: store.nslb()?.map(Arc::new),
            port_file: port_file.map(|(_, parsed)| Arc::new(parsed)),
            qps_per_connection,
            auto: variables.parse("OUTRIGGER_LANES", parse_auto)?.unwrap_or(false),
        })
    }

    /// What the first source with something to say gives the lanes from `src` to `dst`.
    pub fn resolve(&self, src: IpAddr, dst: IpAddr) -> LaneChoice {
        if let Some(list) = &self.multi_qp {
            return LaneChoice::pinned(LaneSource::Management, None, &list.ports);
        }
        match self.files().find_map(|(source, file)| Some((source, file.lookup(src, dst)?))) {
            Some((source, rule)) => LaneChoice::pinned(source, Some(rule.line), rule.ports),
            None => self.last_resort(),
        }
    }

    /// The port files that are set, highest priority first.
    fn files(&self) -> impl Iterator<Item = (LaneSource, &PortFile)> {
        let files = [(LaneSource::Nslb, &self.nslb), (LaneSource::PortFile, &self.port_file)];
        files.into_iter().filter_map(|(source, file)| Some((source, file.as_deref()?)))
    }

    /// What a pair with no ports gets.
    fn last_resort(&self) -> LaneChoice {
        match self.qps_per_connection {
            Some(qps) => LaneChoice::unpinned(LaneSource::QpsPerConnection, qps),
            None if self.auto => LaneChoice::unpinned(LaneSource::Auto, MOST_AUTO_LANES),
            None => LaneChoice::unpinned(LaneSource::Default, 1),
        }
    }

    pub fn most_lanes(&self) -> u32 {
        if let Some(list) = &self.multi_qp {
            return list.ports.len() as u32;
        }
        let rules = self.files().flat_map(|(_, file)| file.rules());
        rules.map(|rule| rule.ports.len() as u32).fold(self.last_resort().qps, u32::max)
    }
}

/// The sources that are set, highest priority first.
impl fmt::Display for LanePolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(list) = &self.multi_qp {
            write!(f, "{} (ports {list}), then ", LaneSource::Management)?;
        }
        for (source, file) in self.files() {
            write!(f, "{source} (pairs: {}), then ", file.rules().len())?;
        }
        match self.last_resort() {
            LaneChoice { source: LaneSource::Auto, .. } => LaneSource::Auto.fmt(f),
            LaneChoice { qps, .. } => write!(f, "{qps} unpinned"),
        }
    }
}

fn parse_auto(value: &str) -> Result<bool, String> {
    match value.to_ascii_lowercase().as_str() {
        "auto" => Ok(true),
        "1" => Ok(false),
        _ => Err("it must be auto or 1; HCCL_RDMA_QPS_PER_CONNECTION sets other numbers".into()),
    }
}

/// Reads the port file at `path`, or in the directory `path`, and logs its warnings.
/// Returns the file's own path too.
pub fn load_port_file(path: &Path) -> Result<(PathBuf, PortFile)> {
    let path = port_file_path(path);
    let parsed = file::parse(&path, PortFile::parse)?;
    log_warnings(&path, &parsed.warnings);
    Ok((path, parsed))
}

pub(super) fn port_file_path(path: &Path) -> PathBuf {
    if path.is_dir() { path.join(PORT_FILE_NAME) } else { path.to_owned() }
}

pub(super) fn log_warnings(path: &Path, warnings: &[Diagnostic]) {
    warnings.iter().for_each(|warning| tracing::warn!("{}", located(path, warning)));
}
