//! How one rank gets an encoded address table from another, at start-up and when ranks regroup.
//!
//! The endpoint's tasks answer, so a rank that has gone back to its program still helps the others.
//! It may be asked for a table that it is itself still fetching.
//!
//! ```text
//! client                          server
//!    ── handshake, Table ───────────▶
//!    ◀─ not yet ─────────────────────   any number of times, to show that it is not stopped
//!    ◀─ the length, and the bytes ───
//! ```

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outrigger_core::mux::CommunicatorId;

use super::bootstrap::address_table::{MAX_ENTRY_BYTES, malformed};
use super::consensus::TableId;
use super::control::{Shared, State};
use crate::task::{before, readable, send_all, unless};
use crate::timeouts::{HANDSHAKE, LIVENESS_CHECK};
use crate::{ControlConnection, Error, ErrorKind, Result};

pub type EncodedTable = Arc<[u8]>;

const NOT_YET: Option<usize> = None;

impl State {
    pub fn table(&self, id: CommunicatorId, table: TableId) -> Option<EncodedTable> {
        self.tables.get(&id)?.get(&table).cloned()
    }

    /// From now on the endpoint gives `bytes` to those who ask for this table.
    pub fn keep_table(&mut self, id: CommunicatorId, table: TableId, bytes: EncodedTable) {
        self.tables.entry(id).or_default().insert(table, bytes);
    }
}

/// Sends a table once this endpoint has it, and "not yet" at every `interval` until then. A client
/// whose connection closes asks elsewhere, so errors are ignored.
pub async fn serve(
    shared: Arc<Shared>,
    (id, table): (CommunicatorId, TableId),
    interval: Duration,
    mut client: ControlConnection,
) {
    loop {
        let outcome = shared.until(|state| match state.table(id, table) {
            None if state.has(id) => None,
            held_or_gone => Some(held_or_gone),
        });
        // The client chose the interval, and must not be able to fill its own socket.
        let next = Instant::now() + interval.clamp(LIVENESS_CHECK, HANDSHAKE);
        let outcome = unless(outcome, readable(&[client.stream().as_fd()], Some(next))).await;
        match outcome {
            Some(Some(table)) => return drop(send(&mut client, &table).await),
            None if !client.has_hung_up() && client.send(&NOT_YET).is_ok() => {}
            _ => return,
        }
    }
}

pub async fn send(connection: &mut ControlConnection, table: &[u8]) -> Result<()> {
    connection.send(&Some(table.len()))?;
    match before(connection.deadline, send_all(connection.stream().as_fd(), table)).await {
        Some(Ok(())) => Ok(()),
        _ => Err(Error::new(ErrorKind::PeerLost, "the address table was not taken")),
    }
}

/// Receives a table of at most `ranks` by the connection's deadline. It gives up earlier if the server
/// is silent for longer than `silence`.
pub async fn receive(
    connection: &mut ControlConnection,
    ranks: u32,
    silence: Duration,
) -> Result<EncodedTable> {
    let (peer, deadline) = (connection.peer, connection.deadline);
    let next_by = || deadline.min(Instant::now() + silence);
    let late =
        || Error::new(ErrorKind::Timeout, format!("{peer} did not send the address table in time"));
    let bytes: usize = loop {
        connection.deadline = next_by();
        match connection.receive().await? {
            Some(bytes) => break bytes,
            None if Instant::now() < deadline => {}
            None => return Err(late()),
        }
    };
    if bytes > ranks as usize * MAX_ENTRY_BYTES {
        return Err(malformed(format_args!("it has {bytes} bytes")));
    }
    loop {
        if let Some(table) = connection.try_receive_bytes(bytes)? {
            return Ok(table.into());
        }
        readable(&[connection.stream().as_fd()], Some(next_by())).await.ok_or_else(late)?;
    }
}
