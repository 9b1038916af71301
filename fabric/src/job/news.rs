//! What ranks tell each other about the group.

use outrigger_core::Rank;
use serde::{Deserialize, Serialize};

use crate::Error;

/// A message to a neighbour.
#[derive(Serialize, Deserialize)]
pub struct Bulletin {
    pub news: News,
    /// Present if the sender is leaving: the rank ahead of it.
    pub goodbye: Option<Ahead>,
}

/// The next rank round the ring that is thought to remain.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Ahead {
    pub rank: Rank,
    /// Whether some rank before it was passed over for not answering, and so may remain too.
    pub has_doubt: bool,
}

/// All that a rank knows of the group's fate.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct News {
    pub failure: Option<Error>,
    /// The rank that left after the fewest calls, and their number.
    pub departed: Option<(Rank, u64)>,
    /// Whether the survivors have formed a new group.
    pub regrouped: bool,
}

impl News {
    /// Returns whether `heard` added anything.
    pub fn absorb(&mut self, heard: Self) -> bool {
        let calls = |news: &Self| news.departed.map_or(u64::MAX, |(_, calls)| calls);
        let (failed, departed) =
            (self.failure.is_none() && heard.failure.is_some(), calls(&heard) < calls(self));
        let regrouped = heard.regrouped && !self.regrouped;
        self.departed = if departed { heard.departed } else { self.departed };
        self.failure = self.failure.take().or(heard.failure);
        self.regrouped |= regrouped;
        failed || departed || regrouped
    }
}
