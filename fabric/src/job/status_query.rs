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
use serde::{Deserialize, Serialize};

use super::abridge;
use super::membership::Membership;
use crate::connect::PeerRequest;
use crate::endpoint::Member;
use crate::lock;
use crate::task::Tasks;
use crate::timeouts::{RANK_STATUS, STATUS_QUERY};
use crate::{ControlConnection, Error, ErrorKind, Result};

pub const MAX_QUERIES: usize = 32;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RankStatus {
    pub calls: u64,
    pub draining: bool,
    pub awaited_senders: Vec<Rank>,
    pub regrouping: bool,
    pub regrouped: bool,
    /// The name of the rank's daemon, if that does not answer.
    pub silent_daemon: Option<String>,
}

#[derive(Clone, Debug)]
pub enum Answer {
    Here(RankStatus),
    /// It is stopped, or cut off, or has no threads and is busy.
    Silent,
    /// Its port on another machine refuses connections. It has died, or a firewall rejects them.
    Refused,
    /// It has left the communicator, or it was on this machine and its process is gone.
    Gone,
}

/// Sends a member's status. A client that has given up needs no answer, so errors are ignored.
pub fn answer(tasks: &Tasks, membership: &Membership, mut connection: ControlConnection) {
    let events = membership.events();
    let status = RankStatus {
        calls: membership.calls(),
        draining: membership.is_draining.load(Ordering::Relaxed),
        awaited_senders: lock(&membership.awaited_senders).clone(),
        regrouping: lock(&membership.regrouping).is_some(),
        regrouped: events.regrouped,
        silent_daemon: None,
    };
    let Some(check) = membership.daemon_check.get().filter(|_| events.failure.is_none()) else {
        return drop(connection.send(&Some(status)));
    };
    let check = check();
    tasks.spawn_dedicated("status", async move {
        let status = RankStatus { silent_daemon: check.await, ..status };
        drop(connection.send(&Some(status)));
    });
}

/// Asks `ranks`, for as long as `go_on` holds. Fails only for want of this rank's own resources.
pub async fn query_all(
    membership: &Membership,
    ranks: &[Rank],
    timeout: Duration,
    go_on: impl Fn() -> bool,
) -> Result<BTreeMap<Rank, Answer>> {
    let ranks = stream::iter(ranks.iter().copied().take_while(|_| go_on()));
    let answers =
        ranks.map(|rank| async move { Ok((rank, ask(membership, rank, timeout).await?)) });
    answers.buffer_unordered(MAX_QUERIES).try_collect().await
}

pub async fn ask(membership: &Membership, rank: Rank, timeout: Duration) -> Result<Answer> {
    let deadline = Instant::now() + timeout;
    let mut connection = match membership.connect(rank, PeerRequest::Status, deadline).await {
        Ok(connection) => connection,
        Err(error) if error.kind() == ErrorKind::System => return Err(error),
        Err(error) if error.kind() == ErrorKind::PeerLost => {
            let [ours, theirs] = membership.ends(rank);
            return Ok(if theirs.is_local_to(ours) { Answer::Gone } else { Answer::Refused });
        }
        // A network that says that there is no route says nothing of the rank.
        Err(_) => return Ok(Answer::Silent),
    };
    Ok(match connection.receive().await {
        Ok(Some(status)) => Answer::Here(status),
        Ok(None) => Answer::Gone,
        Err(_) => Answer::Silent,
    })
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
    let (own, size, members) = (membership.rank, membership.size(), &membership.members);
    if let Some(daemon) = silent_daemon {
        return timeout(&stopped(&daemon)).blaming([own]);
    }
    // Each rank starts with a different peer, and the first to finish tells the rest.
    let others: Vec<_> = (1..size).map(|step| (own + step) % size).collect();
    let deadline = Instant::now() + STATUS_QUERY;
    let go_on = || Instant::now() < deadline && membership.events().failure.is_none();
    let answers = query_all(&membership, &others, RANK_STATUS, go_on).await;
    let events = membership.events();
    if let Some(failure) = events.failure {
        return failure;
    }
    let answers = match answers {
        Ok(answers) => answers,
        Err(error) => return timeout(&format!("the other ranks could not be asked ({error})")),
    };
    let fault = |(&rank, answer): (&Rank, &Answer)| {
        let fault = match (answer, events.departed) {
            (Answer::Here(RankStatus { silent_daemon: Some(daemon), .. }), _) => {
                return Some((rank, stopped(daemon)));
            }
            (Answer::Here(status), _) if status.calls >= sequence => return None,
            (Answer::Here(status), _) => {
                format!("has not made it (last sequence {})", status.calls)
            }
            (Answer::Silent, _) if membership.is_threadless(rank) => {
                "has no threads and is not calling progress, or is stopped or cut off".to_owned()
            }
            (Answer::Silent, _) => "is stopped or cut off".to_owned(),
            (Answer::Gone | Answer::Refused, Some((_, calls))) if calls >= sequence => return None,
            (Answer::Gone | Answer::Refused, Some((first, calls))) if first == rank => {
                format!("has left (last sequence {calls})")
            }
            (Answer::Gone | Answer::Refused, _) => "has left or died".to_owned(),
        };
        Some((rank, format!("{} {fault}", Member::name(members, rank))))
    };
    let (ranks, faults): (Vec<_>, Vec<_>) = answers.iter().filter_map(fault).unzip();
    let mut why = match faults.is_empty() {
        true => format!("every rank asked {all_are_well}, so a link is stalled"),
        false => abridge(faults.into_iter(), "; "),
    };
    if answers.len() < others.len() {
        why += &format!(" (there was time to ask {} of {} ranks)", answers.len(), others.len());
    }
    timeout(&why).blaming(ranks)
}
