//! What a rank keeps of a [consensus](super::consensus), and how other ranks ask for it. The listener
//! answers, so a rank that has decided and gone back to its program still helps the others.
//!
//! ```text
//! any rank                          another
//!    ── handshake, Decision(id) ──────▶
//!    ◀─ Answer ────────────────────────
//!
//!    ── handshake, Table(id, table) ──▶   which may itself still be fetching it
//!    ◀─ its length, and its bytes ─────
//! ```

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outrigger_core::mux::CommunicatorId;
use outrigger_core::{MAX_RANKS, Rank};

use super::address_table::{MAX_ENTRY_BYTES, malformed};
use super::consensus::{Answer, TableId, Vote};
use super::control::{Entry, Shared, State};
use super::membership::Membership;
use crate::connect::PeerRequest;
use crate::task::{pause, readable, send_all, unless};
use crate::timeouts::{RANK_STATUS, backoff};
use crate::{ControlConnection, Error, ErrorKind, Result, lock};

pub type Table = Arc<[u8]>;

#[derive(Default)]
pub struct Record {
    pub vote: Vote,
    pub tables: BTreeMap<TableId, Table>,
    pub decided: Option<TableId>,
}

/// Records the decision, and keeps its table for as long as another rank may be `waiting` for it.
pub fn decide(shared: &Arc<Shared>, id: CommunicatorId, table: TableId, waiting: Duration) {
    shared.with(|state| {
        state.replaced.insert(id);
        state.records.entry(id).or_default().decided = Some(table);
    });
    let owner = Arc::clone(shared);
    shared.tasks.spawn(async move {
        pause(waiting).await;
        owner.with(|state| state.records.remove(&id));
    });
}

pub fn answer(state: &State, id: CommunicatorId) -> Answer {
    match (state.records.get(&id).and_then(|it| it.decided), state.entries.get(&id)) {
        (Some(table), _) => Answer::Decided(table),
        _ if state.replaced.contains(&id) => Answer::Replaced,
        (_, Some(Entry::Live(it))) if lock(&it.membership.regrouping).is_some() => {
            Answer::Regrouping
        }
        (_, Some(_)) => Answer::Busy,
        (_, None) => Answer::Gone,
    }
}

/// Fails only for want of this rank's own resources.
pub async fn ask(membership: &Membership, rank: Rank, deadline: Instant) -> Result<Answer> {
    let [ours, theirs] = membership.ends(rank);
    match membership.connect(rank, PeerRequest::Decision, deadline).await {
        Ok(mut connection) => Ok(connection.receive().await.unwrap_or(Answer::Silent)),
        Err(error) => match error.kind() {
            ErrorKind::System => Err(error),
            ErrorKind::PeerLost if theirs.is_local_to(ours) => Ok(Answer::Gone),
            ErrorKind::PeerLost => Ok(Answer::Refused),
            // A network that says that there is no route says nothing of the rank.
            _ => Ok(Answer::Silent),
        },
    }
}

pub fn held(shared: &Arc<Shared>, id: CommunicatorId, table: TableId) -> Option<Table> {
    shared.with(|state| state.records.get(&id)?.tables.get(&table).cloned())
}

/// A client that gets no table asks elsewhere, so errors are ignored.
pub fn serve(shared: &Arc<Shared>, id: CommunicatorId, table: TableId, mut to: ControlConnection) {
    let (owner, started) = (Arc::clone(shared), Instant::now());
    shared.tasks.spawn(async move {
        while started.elapsed() < RANK_STATUS {
            match held(&owner, id, table) {
                Some(table) => return drop(send_table(&mut to, &table).await),
                None => pause(backoff(started.elapsed())).await,
            }
        }
    });
}

pub async fn fetch(
    membership: &Membership,
    from: Rank,
    table: TableId,
    deadline: Instant,
) -> Result<Table> {
    let request = |id| PeerRequest::Table(id, table);
    receive_table(&mut membership.connect(from, request, deadline).await?).await
}

pub async fn send_table(connection: &mut ControlConnection, table: &[u8]) -> Result<()> {
    connection.send(&table.len())?;
    let sending = send_all(connection.stream().as_fd(), table);
    let sent = unless(sending, pause(connection.time_left())).await.and_then(|it| it.ok());
    sent.ok_or_else(|| Error::new(ErrorKind::PeerLost, "the address table was not taken"))
}

pub async fn receive_table(connection: &mut ControlConnection) -> Result<Table> {
    let bytes: usize = connection.receive().await?;
    if bytes > MAX_RANKS as usize * MAX_ENTRY_BYTES {
        return Err(malformed(format_args!("it has {bytes} bytes")));
    }
    loop {
        if let Some(table) = connection.try_receive_bytes(bytes)? {
            return Ok(table.into());
        }
        let late = || Error::new(ErrorKind::Timeout, "the address table did not come in time");
        let stream = [connection.stream().as_fd()];
        readable(&stream, Some(connection.deadline)).await.ok_or_else(late)?;
    }
}
