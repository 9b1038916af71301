//! Settings, read once from the environment and the files that it names.

use std::net::IpAddr;
use std::time::Duration;

use crate::link::Transport;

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
    /// The size of a segment in bytes, if the operator chose it.
    pub segment_bytes: Option<u32>,
    /// Whether TCP links may use io_uring.
    pub io_uring: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            transport: None,
            timeout: Duration::from_secs(600),
            connect_timeout: Duration::from_secs(60),
            addresses: Vec::new(),
            reproducible: false,
            segment_bytes: None,
            io_uring: true,
        }
    }
}
