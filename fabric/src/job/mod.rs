//! How ranks become a group, and how the group learns that one of them has failed.
//!
//! Each rank starts as a [`Bootstrap`] that knows only its own address. The addresses are gathered
//! at a rendezvous that a [`Launch`] describes, or by the embedder's own allgather. From the
//! resulting address table every rank builds the same [`Group`]. After that the endpoint's
//! [`Control`] plane watches a few neighbours for each group.
//!
//! | Module | What it does |
//! |---|---|
//! | `launch` | Reads the rank, the job's id and the meeting place from the launcher |
//! | `bootstrap` | Gathers the ranks' addresses, and gives each rank the table of them |
//! | `group`, `membership` | One communicator's ranks, as its owner and as the tasks see them |
//! | `control`, `connections` | The endpoint's state for all its groups, and its neighbours' sockets |
//! | `monitor`, `notification` | Spreads failures and departures from neighbour to neighbour |
//! | `liveness` | Finds a host that has vanished |
//! | `status_query` | Finds the rank at fault when a call times out |
//! | `reversal` | Has a peer that cannot be reached connect instead |
//! | `regroup` | Shrinks and grows a group |
//! | `consensus` | The Paxos by which that agrees on the new table, with no sockets or clock |
//! | `table_transfer` | Passes an address table from one rank to another |
//! | `inspect` | Answers `outrigger status` |
//! | `probe` | Pairs the hosts up for `outrigger paths` and `outrigger doctor --job` |

mod bootstrap;
mod connections;
mod consensus;
mod control;
mod group;
pub mod inspect;
mod launch;
mod liveness;
mod membership;
mod monitor;
mod notification;
mod probe;
mod regroup;
mod reversal;
mod status_query;
mod table_transfer;

pub use bootstrap::network::local_addresses;
pub use bootstrap::rank_info::MAX_CARD_BYTES;
pub use bootstrap::traffic::most_bytes_sent;
pub use bootstrap::{Bootstrap, listen_address};
pub use control::Control;
pub use group::{Group, Reservation};
pub use launch::Launch;
pub use probe::{ProbeProgress, Rounds, probe_paths};
pub use regroup::Regrouped;
pub use regroup::port::{Newcomers, Port};

use crate::Error;

const MOST_NAMED: usize = 8;

/// The first few of `items`, and how many more there are.
fn abridge(items: impl ExactSizeIterator<Item = String>, separator: &str) -> String {
    let more = items.len().saturating_sub(MOST_NAMED);
    let named = items.take(MOST_NAMED).collect::<Vec<_>>().join(separator);
    if more == 0 { named } else { format!("{named}{separator}and {more} more") }
}

/// "rank 3", or "ranks 3, 5".
fn name_ranks(ranks: &[outrigger_core::Rank]) -> String {
    let plural = if ranks.len() == 1 { "" } else { "s" };
    format!("rank{plural} {}", abridge(ranks.iter().map(ToString::to_string), ", "))
}

/// `error`, cut down to what any message between ranks has room for.
fn clip(error: Error) -> Error {
    const MOST_BYTES: usize = 4096;
    const MOST_BLAMED: usize = 1024;
    let text = error.to_string();
    if text.len() <= MOST_BYTES && error.ranks().len() <= MOST_BLAMED {
        return error;
    }
    let (start, rest) = text.split_at(text.floor_char_boundary(MOST_BYTES));
    let ellipsis = if rest.is_empty() { "" } else { "..." };
    let blamed = error.ranks().iter().map(|&rank| rank as u32).take(MOST_BLAMED);
    Error::new(error.kind(), format_args!("{start}{ellipsis}")).blaming(blamed)
}
