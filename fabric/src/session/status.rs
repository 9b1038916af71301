//! What a daemon says of itself.

use std::net::IpAddr;
use std::ops::AddAssign;

use outrigger_core::Rank;
use serde::{Deserialize, Serialize};

use super::{JobId, MAX_LIST_BYTES};
use crate::Result;
use crate::connect::connect_for_status;
use crate::settings::{DaemonAddress, Settings};

/// A daemon at one moment. Counts run from its start.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DaemonStatus {
    pub version: String,
    pub uptime_s: u64,
    /// Whether it is about to exit, and refuses new sessions.
    pub draining: bool,
    pub workers: u32,
    pub max_sessions: u32,
    pub staging: Usage,
    /// The memory that links' slots may take.
    pub link_memory: Usage,
    pub sessions_admitted: u64,
    /// The sessions that it has refused at a limit, or while draining.
    pub sessions_refused: u64,
    pub sessions_failed: u64,
    /// The work of all sessions, past and present.
    pub totals: Totals,
    pub sessions: Vec<SessionStatus>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Usage {
    pub bytes: u64,
    pub held_bytes: u64,
}

/// Work that hosts have handed over.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Totals {
    pub calls: u64,
    /// The calls that are complete on their first worker.
    pub completed_calls: u64,
    /// The length of each posted call's longer buffer, added up.
    pub bytes: u64,
}

/// One host process's session.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SessionStatus {
    /// Its number in the daemon's log.
    pub id: u64,
    /// Its job, as `outrigger status` names it, once that has gathered.
    pub job: Option<JobId>,
    /// Where its host connected from.
    pub address: IpAddr,
    pub host: String,
    /// Its rank in its first communicator.
    pub rank: Rank,
    /// The size of that, or 0 while the job gathers.
    pub ranks: u32,
    pub communicators: u32,
    /// The workers that it runs on. The first has its small calls.
    pub workers: Vec<u32>,
    pub staging_bytes: u64,
    pub totals: Totals,
}

impl DaemonStatus {
    /// Asks a daemon, which admits this process as it would a host but opens no session.
    pub fn ask(daemon: &DaemonAddress, settings: &Settings) -> Result<Self> {
        let mut connection = connect_for_status(&daemon.host, daemon.port, settings)?;
        connection.limit_bytes = MAX_LIST_BYTES;
        let status = connection.receive_blocking();
        status.map_err(|error| error.during(format_args!("the daemon at {daemon}")))
    }
}

impl AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.calls += other.calls;
        self.completed_calls += other.completed_calls;
        // A host may claim buffers of any length.
        self.bytes = self.bytes.wrapping_add(other.bytes);
    }
}
