//! What all the communicators of a process share: one link to each peer, and one progress function.
//!
//! A [`Worker`] owns the links and the [communicators](Progress). Whoever holds it moves them all: a
//! caller that waits, the progress thread, the program's own loop, or a thread of the daemon. Each
//! communicator sees its own channels of those links, by rank, as its [`Links`].

mod closing;
mod communicators;
mod links;
mod network;
mod notifier;
mod rank_map;
mod regions;
mod scratch;
mod worker;

use outrigger_core::Rank;
use outrigger_core::engine::{Config, Fault};
use outrigger_core::link::{Geometry, LinkError};
use outrigger_core::schedule::{Topology, Tuning};

pub use self::closing::{Closing, Side};
pub use self::communicators::{CommunicatorKey, Progress};
pub use self::links::{Links, PeerStats};
pub use self::notifier::Notifier;
pub use self::rank_map::{MAX_GENERATION, Member, RankMap, STANDBY, offload_id};
pub use self::worker::Worker;
use crate::connect::zero_copy_segment_bytes;
use crate::memory::share_cache_among;
use crate::{Error, ErrorKind, Result};

/// The engine's set-up for `rank` among `members`.
pub fn engine_config(
    rank: Rank,
    members: &[Member],
    geometry: Geometry,
    tuning: Tuning,
) -> Result<Config> {
    // A rank that may not map its neighbours is as far from them as one on another host.
    let host = |(rank, Member { address, .. }): (Rank, &Member)| {
        (address.node.machine, (!address.may_map()).then_some(rank))
    };
    let topology = Topology::new((0..).zip(members).map(host));
    let zero_copy_bytes = zero_copy_segment_bytes(members.iter().map(|it| &*it.address), geometry)
        .filter(|_| topology.hosts() == 1);
    let mut config = Config::new(rank, topology, geometry).ok_or_else(|| {
        let (ranks, bytes) = (members.len(), geometry.segment_bytes());
        let cause = format!("cannot be rank {rank} of {ranks} with segments of {bytes} bytes");
        Error::new(ErrorKind::Config, cause)
    })?;
    (config.tuning, config.outlives_peers) = (tuning, true);
    config.zero_copy_segment_bytes = zero_copy_bytes.unwrap_or(0);
    Ok(config)
}

/// Lets this process's copies count on no more cache than the `members` on its machine leave it.
pub fn share_cache(rank: Rank, members: &[Member]) {
    let machine = |member: &Member| member.address.node.machine;
    let here = machine(&members[rank as usize]);
    share_cache_among(members.iter().filter(|&member| machine(member) == here).count());
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        let of_link = |error| match error {
            LinkError::Protocol(_) => ErrorKind::Protocol,
            LinkError::System { .. } => ErrorKind::System,
            _ => ErrorKind::PeerLost,
        };
        match fault {
            Fault::Link { peer, error } => Self::new(of_link(error), fault).blaming([peer]),
            Fault::Host(error) => Self::new(of_link(error), fault),
            Fault::Refused(_) => Self::new(ErrorKind::Protocol, fault),
            Fault::Mismatch { rank: one, peer: other, .. }
            | Fault::Length { sender: one, receiver: other, .. } => {
                Self::new(ErrorKind::Mismatch, fault).blaming([one.min(other), one.max(other)])
            }
            Fault::RefusedCollective { refuser, .. } | Fault::RefusedTransfer { refuser, .. } => {
                Self::new(ErrorKind::Mismatch, fault).blaming([refuser])
            }
            _ => Self::new(ErrorKind::System, fault),
        }
    }
}
