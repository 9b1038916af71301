//! How the address table reaches every rank without rank 0 sending it to each.
//!
//! Rank 0 tells each rank only who its parent is in a binary tree. The rank then
//! [fetches](crate::job::table_transfer) the table from that parent.
//!
//! ```text
//! rank r               parent            rank 0
//!    ◀──────────── its parent ─────────────   on the rendezvous' connection
//!    ───── request ─────▶
//!    ◀──── the table ────                     once the parent has it
//!    ───────────── closes ────────────────▶   so rank 0 knows who still lacks it
//! ```
//!
//! If the parent is silent or gone, the rank asks rank 0 instead, so a stopped rank keeps the table
//! from nobody. A parent and its child are a power of two apart, and so are
//! [neighbours](crate::job::monitor). Start-up waits for neighbours, so no parent goes away before
//! its children are served.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use outrigger_core::Rank;

use super::address_table::AddressTable;
use crate::connect::PeerRequest;
use crate::endpoint::Member;
use crate::job::Reservation;
use crate::job::consensus::TableId;
use crate::job::table_transfer::{self, EncodedTable};
use crate::timeouts::{HANDSHAKE, LAST_MESSAGE, never, parent_silence};
use crate::{ControlConnection, Error, Result};

/// Up to this size rank 0 is everyone's parent, which saves the connections.
const MOST_DIRECT: u32 = 16;

/// The table with which a communicator starts. Those that survivors make have a round from 1 on.
const FIRST_TABLE: TableId = (0, 0);

/// A rank's height in the tree is the number of trailing zeros in its binary form, so the odd ranks
/// are the leaves. Rank 0 is above them all, and has one child.
pub fn parent(rank: Rank, size: u32) -> Rank {
    if size <= MOST_DIRECT {
        return 0;
    }
    let step = rank & rank.wrapping_neg();
    if rank & (2 * step) == 0 && rank + step < size { rank + step } else { rank - step }
}

/// What rank 0 tells `rank`: its parent, unless that is rank 0.
pub fn directions(rank: Rank, table: &AddressTable) -> Option<Member> {
    let parent = parent(rank, table.members.len() as u32);
    let (address, (id, _)) = &table.members[parent as usize];
    (parent != 0).then(|| Member { address: Arc::new(address.clone()), id: *id })
}

/// Rank 0's part, which it plays while it waits for its neighbours. Other ranks have no clients.
#[derive(Default)]
pub struct Clients {
    table: EncodedTable,
    clients: Vec<Client>,
}

struct Client {
    rank: Rank,
    /// `None` once the rank has closed it.
    connection: Option<ControlConnection>,
    has_asked: bool,
}

impl Clients {
    /// Tells each rank where to get `table`.
    pub fn direct(table: &AddressTable, connections: Vec<(Rank, ControlConnection)>) -> Self {
        let direct = |(rank, mut connection): (Rank, ControlConnection)| {
            connection.deadline = Instant::now() + HANDSHAKE;
            // A rank that has gone is named when its neighbours connect to it.
            connection.send(&directions(rank, table)).ok()?;
            Some(Client { rank, connection: Some(connection), has_asked: false })
        };
        Self {
            table: table.encode().into(),
            clients: connections.into_iter().filter_map(direct).collect(),
        }
    }

    /// Sends the table to the ranks that ask for it, until all have closed their connections.
    pub async fn serve(&mut self) {
        let clients = self.clients.iter_mut().map(|client| client.serve(&self.table));
        FuturesUnordered::from_iter(clients).count().await;
    }

    /// The ranks that are not known to have the table.
    pub fn unserved(&self) -> impl Iterator<Item = Rank> {
        self.clients.iter().filter(|it| it.connection.is_some()).map(|it| it.rank)
    }

    /// Tells the ranks that have not asked yet why start-up has failed.
    pub fn refuse(self, error: &Error) {
        let waiting = self.clients.into_iter().filter(|client| !client.has_asked);
        for mut connection in waiting.filter_map(|client| client.connection) {
            connection.deadline = Instant::now() + LAST_MESSAGE;
            connection.refuse(error);
        }
    }
}

impl Client {
    async fn serve(&mut self, table: &[u8]) {
        let Some(connection) = &mut self.connection else { return };
        // Start-up keeps the time, and drops this future.
        connection.deadline = never();
        self.has_asked = connection.receive::<()>().await.is_ok();
        if self.has_asked && table_transfer::send(connection, table).await.is_ok() {
            // Whatever comes next stands for its close.
            _ = connection.receive::<()>().await;
        }
        self.connection = None;
    }
}

/// Every other rank's part, in a job of `size`. `root` leads to rank 0.
pub async fn receive(
    mut root: ControlConnection,
    reservation: Result<&Reservation>,
    size: u32,
    timeout: Duration,
) -> Result<AddressTable> {
    // The limit leaves room for an error that blames every rank.
    root.limit_bytes = ControlConnection::DEFAULT_LIMIT_BYTES + 8 * size as usize;
    let parent: Option<Member> = root.receive().await?;
    let Reservation { control, id, .. } = reservation?;
    let (deadline, silence) = (Instant::now() + timeout, parent_silence(timeout));
    let fetch = async {
        if let Some(Member { address, id }) = parent {
            let request = PeerRequest::Table(id, FIRST_TABLE, silence / 4);
            let (identity, by) = (&control.shared.identity, Instant::now() + silence);
            let from_parent = async {
                let mut parent = identity.connect(control.address(), &address, request, by).await?;
                parent.deadline = deadline;
                table_transfer::receive(&mut parent, size, silence).await
            };
            match from_parent.await {
                Ok(table) => return Ok(table),
                Err(error) => tracing::debug!("asking rank 0 for the address table: {error}"),
            }
        }
        // The request is sent even after the deadline, so that rank 0 can say who is at fault.
        root.deadline = Instant::now() + timeout;
        root.send(&())?;
        root.deadline = deadline;
        table_transfer::receive(&mut root, size, timeout).await
    };
    let table = fetch.await?;
    control.shared.with(|state| state.keep_table(*id, FIRST_TABLE, Arc::clone(&table)));
    AddressTable::decode(&table, size..=size)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tree_is_binary_and_shallow_and_joins_only_neighbours() {
        for size in (MOST_DIRECT + 1..300).chain([16_383, 16_384]) {
            let mut children = vec![0; size as usize];
            for rank in 1..size {
                children[parent(rank, size) as usize] += 1;
                assert!(rank.abs_diff(parent(rank, size)).is_power_of_two());
                let top = (0..=size.ilog2()).fold(rank, |rank, _| parent(rank, size));
                assert_eq!(top, 0, "rank {rank} of {size}");
            }
            assert!(children[0] == 1 && children.iter().all(|&count| count <= 2), "{size}");
        }
    }
}
