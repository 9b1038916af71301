//! How ranks become a group, and how the group learns that one of them has failed.
//!
//! Each rank starts as a [`Bootstrap`] that knows only its own address. The addresses are gathered
//! at a rendezvous that a [`Launch`] describes, or by the embedder's own allgather. From the
//! resulting address table every rank builds the same [`Group`]. After that the endpoint's
//! [`Control`] plane watches a few neighbours for each group.
//!
//! ```text
//! finding the job  launch, launcher, torchrun, hydra, slurm, ancestors, root, network
//! starting         bootstrap, rank_info, rendezvous, address_table, tree, relay
//! running          group, membership, control, connections, reversal
//! failing          monitor, notification, liveness, status_query
//! replacing        regroup, election, consensus, decisions, port
//! reporting        inspect, rounds, path_probe
//! ```

mod address_table;
mod ancestors;
mod bootstrap;
mod connections;
mod consensus;
mod control;
mod election;
mod group;
mod hydra;
pub mod inspect;
mod launch;
mod launcher;
mod liveness;
mod membership;
mod monitor;
mod network;
mod notification;
mod path_probe;
mod port;
mod rank_info;
mod regroup;
mod rendezvous;
mod reversal;
mod root;
mod rounds;
mod slurm;
mod status_query;
mod table_transfer;
mod torchrun;
mod traffic;
mod tree;

pub use bootstrap::{Bootstrap, listen_address};
pub use control::Control;
pub use group::{Group, Reservation};
pub use launch::Launch;
pub use network::local_addresses;
pub use path_probe::{ProbeProgress, probe_paths};
pub use port::{Newcomers, Port};
pub use rank_info::MAX_CARD_BYTES;
pub use regroup::Regrouped;
pub use rounds::Rounds;
pub use traffic::most_bytes_sent;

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
