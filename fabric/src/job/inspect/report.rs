//! What the processes of a job say of themselves. They name each other by their endpoints, since
//! ranks differ between communicators.

use outrigger_core::Rank;
use outrigger_core::mux::CommunicatorId;
use serde::{Deserialize, Serialize};

use crate::connect::PeerId;
use crate::link::{LinkStats, Transport};

/// Every process, in the order of the ranks of the largest communicator.
pub type JobReport = Vec<MemberReport>;

/// Names a communicator alike on all its ranks: its rank 0, and that one's id for it.
pub type CommunicatorName = (PeerId, CommunicatorId);

#[derive(Debug, Serialize, Deserialize)]
pub struct MemberReport {
    pub endpoint: PeerId,
    pub host: String,
    pub is_threadless: bool,
    pub reply: Reply,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Here(Box<ProcessReport>),
    Silent,
    Gone,
    /// The rank that asks ran out of time or descriptors first.
    NotAsked,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ProcessReport {
    pub pid: u32,
    /// The other endpoints of the same rank, which this covers too.
    pub siblings: Vec<PeerId>,
    /// When it was made, in microseconds since 1970 by its host's clock.
    pub time_us: u64,
    pub communicators: Vec<CommunicatorReport>,
    pub links: Vec<LinkReport>,
    pub daemon: Option<DaemonReport>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct CommunicatorReport {
    pub name: CommunicatorName,
    pub rank: Rank,
    pub size: u32,
    /// Empty where the asker knows them or has no use for them, so that a large job's report stays small.
    pub members: Vec<PeerId>,
    /// How many collectives it has called.
    pub calls: u64,
    pub offloaded_calls: u64,
    pub offloaded_bytes: u64,
    /// The oldest collective in flight, or else a transfer.
    pub current: Option<CallReport>,
    /// The calls that were timed and have ended, oldest first.
    pub recent: Vec<CallReport>,
    /// A collective from this number on that is not among those was too quick to be timed.
    pub recent_from: u64,
    pub failure: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CallReport {
    pub call: String,
    /// Its place among the collectives. A transfer has none.
    pub number: Option<u64>,
    /// The peer that it waits for, or waited for longest.
    pub peer: Option<PeerId>,
    /// How long before the report it began.
    pub age_us: u64,
    pub duration_us: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct LinkReport {
    /// Which of the rank's endpoints has it: 0, or one of the siblings, counted from 1.
    pub endpoint: usize,
    pub route: LinkEnds,
    pub transport: Transport,
    pub stats: LinkStats,
}

/// What a link joins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum LinkEnds {
    Peer(PeerId),
    /// The process and this worker of its daemon.
    Worker(usize),
    /// Its daemon and this peer's.
    Daemons(PeerId),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DaemonReport {
    pub address: String,
    pub is_answering: bool,
}
