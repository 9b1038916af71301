//! Finds out which rank is at fault when a call times out, by asking each how far it has come.
//!
//! ```text
//! rank that timed out          each other rank            its daemon, if it offloads
//!    ── handshake, Status(id) ──▶
//!                                 ── Request::Report ──▶
//!                                 ◀── Event::Report ────
//!    ◀─────── RankStatus ────────
//! ```
//!
//! The rank's listener answers, not its application. So a rank that never made the call answers and
//! is behind, one that has died refuses the connection, and one that is stopped or cut off is
//! silent. So is one with no threads, while its program is busy.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt, stream};
use outrigger_core::Rank;
use outrigger_core::mux::CommunicatorId;
use serde::{Deserialize, Serialize};

use super::abridge;
use super::control::Shared;
use super::membership::{Absence, Membership};
use crate::connect::PeerRequest;
use crate::endpoint::Member;
use crate::timeouts::{RANK_STATUS, STATUS_QUERY};
use crate::{ControlConnection, Error, ErrorKind, Result, lock};

/// The most ranks that one rank asks at once.
pub const MAX_QUERIES: usize = 32;

#[derive(Default, Serialize, Deserialize)]
pub struct RankStatus {
    pub calls: u64,
    pub draining: bool,
    pub awaited_senders: Vec<Rank>,
    /// The name of the rank's daemon, if that does not answer.
    pub silent_daemon: Option<String>,
}

/// Sends this rank's status. A client that has given up needs no answer, so errors are ignored.
pub fn answer(shared: &Arc<Shared>, id: CommunicatorId, mut connection: ControlConnection) {
    let (membership, has_not_left) = shared.with(|state| (state.membership(id), state.has(id)));
    let Some(membership) = membership else {
        return drop(connection.send(&has_not_left.then(RankStatus::default)));
    };
    let status = RankStatus {
        calls: membership.calls(),
        draining: membership.is_draining.load(Ordering::Relaxed),
        awaited_senders: lock(&membership.awaited_senders).clone(),
        silent_daemon: None,
    };
    let check = membership.daemon_check.get().filter(|_| membership.events().failure.is_none());
    let Some(check) = check.map(|check| check()) else {
        return drop(connection.send(&Some(status)));
    };
    shared.tasks.spawn_dedicated("status", async move {
        let status = RankStatus { silent_daemon: check.await, ..status };
        drop(connection.send(&Some(status)));
    });
}

pub async fn ask(membership: &Membership, rank: Rank) -> Result<Result<RankStatus, Absence>> {
    membership.ask(rank, PeerRequest::Status, Instant::now() + RANK_STATUS).await
}

/// Asks the other ranks, until there is a failure or no more time. Each rank starts with a different
/// peer, and the first to finish tells the rest.
async fn ask_all(membership: &Membership) -> Result<BTreeMap<Rank, Result<RankStatus, Absence>>> {
    let (size, deadline) = (membership.size(), Instant::now() + STATUS_QUERY);
    let go_on = |_: &Rank| Instant::now() < deadline && membership.events().failure.is_none();
    let ranks =
        stream::iter((1..size).map(|step| (membership.rank + step) % size).take_while(go_on));
    let answers = ranks.map(|rank| async move { Ok((rank, ask(membership, rank).await?)) });
    answers.buffer_unordered(MAX_QUERIES).try_collect().await
}

/// The error for call number `sequence`, or for a transfer, which has `waited` in vain.
pub async fn explain(
    membership: Arc<Membership>,
    sequence: Option<u64>,
    waited: Duration,
    silent_daemon: Option<String>,
) -> Error {
    let (call, all_are_well, sequence) = match sequence {
        Some(sequence) => (format!("call {sequence}"), "has made it", sequence),
        // No rank is behind for a transfer, however few collectives it has made.
        None => ("the transfer".to_owned(), "has answered", 0),
    };
    let timeout = |why: &str| {
        let waited = waited.as_secs_f64();
        Error::new(ErrorKind::Timeout, format!("{call} timed out after {waited:.1} s: {why}"))
    };
    let stopped = |daemon: &str| format!("{daemon} is stopped or cut off");
    if let Some(daemon) = silent_daemon {
        return timeout(&stopped(&daemon)).blaming([membership.rank]);
    }
    let answers = ask_all(&membership).await;
    let events = membership.events();
    if let Some(failure) = events.failure {
        return failure;
    }
    let answers = match answers {
        Ok(answers) => answers,
        Err(error) => return timeout(&format!("the other ranks could not be asked ({error})")),
    };
    let fault = |(&rank, answer): (&Rank, &Result<RankStatus, Absence>)| {
        let fault = match (answer, events.departed) {
            (Ok(RankStatus { silent_daemon: Some(daemon), .. }), _) => {
                return Some((rank, stopped(daemon)));
            }
            (Ok(status), _) if status.calls >= sequence => return None,
            (Ok(status), _) => format!("has not made it (last sequence {})", status.calls),
            (Err(Absence::Silent), _) if membership.is_threadless(rank) => {
                "has no threads and is not calling progress, or is stopped or cut off".to_owned()
            }
            (Err(Absence::Silent), _) => "is stopped or cut off".to_owned(),
            (Err(_), Some((_, calls))) if calls >= sequence => return None,
            (Err(_), Some((first, calls))) if first == rank => {
                format!("has left (last sequence {calls})")
            }
            (Err(_), _) => "has left or died".to_owned(),
        };
        Some((rank, format!("{} {fault}", Member::name(&membership.members, rank))))
    };
    let (ranks, faults): (Vec<_>, Vec<_>) = answers.iter().filter_map(fault).unzip();
    let mut why = match faults.is_empty() {
        true => format!("every rank asked {all_are_well}, so a link is stalled"),
        false => abridge(faults.into_iter(), "; "),
    };
    let others = membership.members.len() - 1;
    if answers.len() < others {
        why += &format!(" (there was time to ask {} of {others} ranks)", answers.len());
    }
    timeout(&why).blaming(ranks)
}
