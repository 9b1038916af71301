//! What the ranks tell each other, and what the state machine tells its owner.

use outrigger_core::Rank;
use serde::{Deserialize, Serialize};

/// A round, and its coordinator.
pub type Ballot = (u64, Rank);
/// A table is known by the ballot for which it was made.
pub type TableId = Ballot;

/// What a rank must remember for as long as it is a member.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct AcceptorState {
    pub(super) promised: Ballot,
    pub(super) accepted: Option<(Ballot, TableId)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Message {
    /// With the ballot that the sender has promised.
    Join(Ballot),
    /// With the ranks for which the coordinator needs a witness.
    Heartbeat(Vec<Rank>),
    /// The sender is a witness that these ranks have gone, and says whether it clears each.
    Gone(Vec<(Rank, bool)>),
    Prepare(Ballot),
    Promise(AcceptorState),
    /// With whether some rank that has no part in the ballot may be alive.
    Propose(Ballot, TableId, bool),
    Accept(Ballot),
    Commit(TableId),
}

impl Message {
    /// The table that a rank must hold before it is given this message.
    pub fn table(&self) -> Option<TableId> {
        match *self {
            Self::Promise(vote) => vote.accepted.map(|(_, table)| table),
            Self::Propose(_, table, _) | Self::Commit(table) => Some(table),
            _ => None,
        }
    }
}

/// What comes of asking a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    /// It is a member, and is not regrouping.
    Busy,
    Regrouping,
    Decided(TableId),
    /// It knows that there is a new group, and does not have its table.
    Replaced,
    Silent,
    /// Its port on another machine refuses connections.
    Refused,
    /// It has left, or it was on this machine and its process is gone.
    Gone,
}

#[derive(Debug)]
pub enum Action {
    Ask(Rank),
    /// No answer must be given to the questions that are open.
    CancelQuestions,
    Connect(Rank),
    Send(Rank, Message),
    Close(Rank),
    /// Tell the neighbours that this rank accepts a table in this ballot, before the next action.
    Announce(Ballot),
    /// Make this table, of these ranks.
    Compile(TableId, Vec<Rank>),
    Finish(Outcome),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// At the coordinator, `voters` are the ranks that accepted the table.
    Decided {
        table: TableId,
        voters: Option<Vec<Rank>>,
    },
    LeftOut,
    Minority {
        here: Vec<Rank>,
        outside: Vec<Rank>,
        /// The dead ranks that may have voted with those outside.
        uncleared: Vec<Rank>,
    },
    TimedOut {
        waiting_for: Vec<Rank>,
    },
}
