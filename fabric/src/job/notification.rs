//! What ranks tell each other about a communicator. [`monitor`](super::monitor) has the protocol.

use std::cmp::Reverse;

use outrigger_core::Rank;
use outrigger_core::mux::CommunicatorId;
use serde::{Deserialize, Serialize};

use super::consensus::Ballot;
use crate::Error;

/// A message to a neighbour. Each end is its rank, and its own id for the communicator.
#[derive(Serialize, Deserialize)]
pub struct Notification {
    pub from: (Rank, CommunicatorId),
    pub to: (Rank, CommunicatorId),
    #[serde(default, skip_serializing_if = "Events::is_empty")]
    pub events: Events,
    pub intent: Intent,
    /// All the ballots that the sender has [announced](super::consensus::Action::Announce).
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ballots: Vec<Ballot>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Intent {
    /// The sender only passes on what it knows.
    Update,
    /// The sender wants to be a neighbour, and an answer.
    Subscribe,
    /// The sender has left, and this was its successor.
    Leave(Successor),
}

/// The next rank round the ring that is thought to remain.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Successor {
    pub rank: Rank,
    /// Whether some rank before it was skipped for not answering, and so may remain too.
    pub may_have_skipped: bool,
}

/// All that a rank knows to have happened to a communicator.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Events {
    pub failure: Option<Error>,
    /// The rank that left after the fewest calls, and their number.
    pub departed: Option<(Rank, u64)>,
    /// Whether the survivors have formed a new communicator.
    pub regrouped: bool,
    /// The latest epoch of offload that is ending, and its cutoff: the number from which some
    /// rank's daemon will have no collective.
    pub cutoff: Option<(u32, u64)>,
}

impl Events {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Returns whether `received` added anything.
    pub fn merge(&mut self, received: Self) -> bool {
        let departures = self.departed.into_iter().chain(received.departed);
        let cutoffs = self.cutoff.into_iter().chain(received.cutoff);
        let merged = Self {
            failure: self.failure.clone().or(received.failure),
            departed: departures.min_by_key(|&(_, calls)| calls),
            regrouped: self.regrouped || received.regrouped,
            cutoff: cutoffs.min_by_key(|&(epoch, number)| (Reverse(epoch), number)),
        };
        std::mem::replace(self, merged) != *self
    }
}
