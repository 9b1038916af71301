//! The messages between a host and its daemon, outside the links.
//!
//! An endpoint has one session with a daemon, for all its communicators. The session lasts as long
//! as its control connection, and either side ends it by closing that. Offloaded calls do not pass
//! here: they are descriptors on the links, where each communicator is also closed like any
//! channel.
//!
//! ```text
//! host                          daemon
//!    ───── SessionRequest ─────▶  the host's address
//!    ◀──── SessionInfo ─────────  the session's address, and the number of workers
//!    ◀──── link set-up ────────▶  once for each worker
//!    ───── Request::Job ───────▶  once the job has gathered
//!    ───── Request::Open ──────▶  for each communicator
//!    ◀──── Event::Ready ────────  if it was to preconnect; or, at any time, Event::Failed
//!    ───── Request::Report ────▶  when the host wants statistics, or a call does not move
//!    ◀──── Event::Report ───────
//!    ◀──── Event::Draining ─────  after SIGTERM
//!    ───── Request::Withdraw ──▶  when another rank's daemon is going
//!    ◀──── Event::Withdrawn ────  in answer, or when it is going itself or has lost another
//!    ◀──── Event::Drained ──────  once a draining daemon has no call; this ends the session
//!    ◀──── Event::Ended ────────  if the daemon ends the session
//! ```

mod job_id;
mod metrics;
mod queries;
mod status;

use std::sync::Arc;
use std::time::Duration;

use outrigger_core::Rank;
use outrigger_core::link::Geometry;
use outrigger_core::mux::CommunicatorId;
use serde::{Deserialize, Serialize};
use socket2::{SockRef, TcpKeepalive};

pub use self::job_id::JobId;
pub use self::metrics::MetricsPage;
pub use self::queries::Queries;
pub use self::status::{DaemonStatus, SessionStatus, Totals, Usage};
use crate::connect::{EndpointAddress, choose_geometry};
use crate::endpoint::{Member, PeerStats};
use crate::{Context, ControlConnection, Error, ErrorKind, Result};

pub const MAX_WORKERS: u32 = 64;

/// The staging memory that every session is sure of.
pub const MIN_STAGING_BYTES: u64 = 64 << 10;

/// The longest message that has an entry for each rank or each session.
pub const MAX_LIST_BYTES: usize = 16 << 20;

/// Has the kernel probe the other machine whenever that has been silent for `interval`.
pub fn keep_alive(connection: &ControlConnection, interval: Duration) -> Result<()> {
    SockRef::from(connection.stream())
        .set_tcp_keepalive(&TcpKeepalive::new().with_time(interval).with_interval(interval))
        .context(ErrorKind::System, "cannot turn on TCP keepalive")
}

/// Has the kernel end `connection` if a probe or a message goes unacknowledged for `limit`. A process
/// that is only stopped or busy keeps its connection, since its kernel answers for it.
pub fn limit_silence(connection: &ControlConnection, limit: Duration) -> Result<()> {
    // The kernel takes an int of milliseconds.
    let limit = limit.min(Duration::from_millis(i32::MAX as u64));
    SockRef::from(connection.stream())
        .set_tcp_user_timeout(Some(limit))
        .context(ErrorKind::System, "cannot set TCP's user timeout")
}

/// A host's first message.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SessionRequest {
    /// The host, for the choice of a transport to it and to other daemons.
    pub host: EndpointAddress,
}

/// What a daemon gives a session.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SessionInfo {
    /// How other daemons reach the session.
    pub address: Arc<EndpointAddress>,
    pub workers: u32,
}

impl SessionInfo {
    /// For the other ranks, which may get it padded with spaces.
    pub fn encode(&self) -> Result<Vec<u8>> {
        serde_json::to_vec(self).context(ErrorKind::System, "cannot encode a session's address")
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes)
            .ok()
            .filter(|it: &Self| (1..=MAX_WORKERS).contains(&it.workers))
    }
}

/// A communicator for the daemon to run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CommunicatorSpec {
    /// The host's rank.
    pub rank: Rank,
    /// Every rank's session. Each calls the communicator by its host's [id](crate::endpoint::offload_id).
    pub members: Arc<[Member]>,
    /// How many workers every daemon gives it.
    pub workers: u32,
    pub algorithm: Option<String>,
    pub reproducible: bool,
    /// How long its last frames may take to reach the other daemons.
    pub timeout: Duration,
    /// Whether to reach the neighbouring ranks' daemons at once, and then say [`Event::Ready`].
    pub preconnect: bool,
}

impl CommunicatorSpec {
    /// How the daemons cut chunks up when they have all the memory that they want.
    pub fn geometry(&self) -> Geometry {
        choose_geometry(self.members.iter().map(|member| &*member.address))
    }
}

/// What a host sends while its session runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// Whose session it is, for operators.
    Job(JobId),
    Open(CommunicatorSpec),
    /// A query about a communicator, with a number for the answer to repeat.
    Report(CommunicatorId, u64),
    /// It is to withdraw the collectives from this number on that it has not begun.
    Withdraw(CommunicatorId, u64),
}

/// How a communicator stands in the daemon.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// What its links to other daemons have carried.
    pub links: Vec<PeerStats>,
    /// How long it is since a call moved, if it is still running.
    pub idle_time: Option<Duration>,
}

/// What a daemon tells a host while its session runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Event {
    /// The communicator has reached its neighbours.
    Ready(CommunicatorId),
    /// It is over, for this reason.
    Failed(CommunicatorId, Error),
    /// It has begun no collective from this number on, and never will.
    Withdrawn(CommunicatorId, u64),
    /// The daemon wants to exit, and should be given no more calls.
    Draining,
    /// The session is over, and has read this many requests to open.
    Drained { opens: u64 },
    /// The answer to the query with this number.
    Report(u64, Report),
    /// The whole session is over, for this reason.
    Ended(Error),
}

pub fn sum_by_peer(mut links: Vec<PeerStats>) -> Vec<PeerStats> {
    links.sort_by_key(|peer| peer.rank);
    links.dedup_by(|next, sum| {
        if next.rank != sum.rank {
            return false;
        }
        let (sum, next) = (&mut sum.link, &next.link);
        for (sum, next) in sum.lanes.iter_mut().zip(&next.lanes) {
            sum.is_down |= next.is_down;
            sum.sent_bytes += next.sent_bytes;
            sum.received_bytes += next.received_bytes;
        }
        sum.copied_bytes += next.copied_bytes;
        sum.work_requests += next.work_requests;
        sum.failovers += next.failovers;
        sum.doorbells += next.doorbells;
        sum.completions += next.completions;
        true
    });
    links
}
