//! Whether collectives are offloaded, and to which daemon.

/// Whether and when collectives are offloaded.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OffloadSettings {
    /// Whether the user asked for offload.
    pub enabled: bool,
    /// Messages smaller than this stay on the host.
    pub threshold_bytes: u64,
    /// Whether a job whose daemon is unreachable runs on its hosts instead of failing.
    pub fallback: bool,
}

impl Default for OffloadSettings {
    fn default() -> Self {
        Self { enabled: false, threshold_bytes: 64 << 10, fallback: false }
    }
}

/// Where a rank finds its daemon.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DaemonAddress {
    /// A name, or an address without brackets.
    pub host: String,
    /// The daemon's TCP port.
    pub port: u16,
    /// The host's RDMA device and port that lead to it, if the list names them.
    pub device: Option<(String, u8)>,
}
