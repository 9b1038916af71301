//! What passes between [`Failover`](super::Failover), its transport and its peer.

use crate::lanes::Assignment;
use crate::timing::Nanos;

/// What a connection is for, seen from this end.
#[derive(Clone, Copy, Debug)]
pub struct Role {
    pub lane: usize,
    pub sends: bool,
    pub receives: bool,
    pub reopen: Reopen,
}

impl Role {
    /// The role of a connection that is the whole of its lane.
    pub fn two_way(lane: usize, reopen: Reopen) -> Self {
        Self { lane, sends: true, receives: true, reopen }
    }
}

/// This end's part in bringing a connection back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reopen {
    /// It listens on a new port: at once, and then after pauses that double.
    Listen,
    /// It connects to each port that the peer names.
    Connect,
    /// It connects a new QP on [`Action::Down`], and sends on it once a ping has been answered.
    Ping,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Stalled,
    /// A status said that the peer has closed its end.
    ClosedByPeer,
    /// The peer's stream ended. A peer that only gives a connection up resets it instead.
    Ended,
    /// The connection was reset, as it may also be when the peer exits.
    Reset,
    Failed(&'static str),
}

impl Cause {
    /// Whether this may only mean that the peer has exited.
    pub fn is_hang_up(self) -> bool {
        matches!(self, Self::ClosedByPeer | Self::Ended | Self::Reset)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Stalled => "it stalled while other lanes worked",
            Self::ClosedByPeer => "the peer gave it up",
            Self::Ended => "the connection was closed",
            Self::Reset => "the connection was reset",
            Self::Failed(text) => text,
        }
    }
}

/// What one end tells the other about a connection. A later status compares greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Status {
    /// How often this end has closed it.
    pub generation: u64,
    /// The port on which this end listens for it, or 0.
    pub port: u16,
    /// Asks the end that decides on stalls to close it.
    pub is_stalled: bool,
    pub connection: u8,
}

/// How the peer's kernel or NIC has been answering on one connection.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sample {
    /// Whether anything that was sent is not yet acknowledged.
    pub is_busy: bool,
    /// Whether an answer is owed, and none has come since the previous check.
    pub is_silent: bool,
    /// When it last answered, if that shows that its path works both ways.
    pub answered_at: Option<Nanos>,
}

/// Something that the transport must do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Take in all that the connection has delivered, close it, and forget what was queued on it.
    Close {
        connection: usize,
        cause: Cause,
    },
    /// Both ends have closed it. If it had been up there is a cause, of which to warn. An earlier
    /// warning would blame a lane each time that a peer exits.
    Down {
        connection: usize,
        generation: u64,
        cause: Option<Cause>,
    },
    Resend(Assignment),
    /// Listen, connect to `port`, or ping, as the connection's role says.
    Reopen {
        connection: usize,
        generation: u64,
        port: u16,
    },
    /// Call `on_open` for each connection that has come back, and then `check`. `previous` is the
    /// time of the check before.
    Check {
        previous: Nanos,
    },
    /// Send something that the peer's kernel or NIC will acknowledge.
    Probe {
        connection: usize,
    },
    /// End the link, which could not survive the loss of this connection.
    Fail {
        connection: usize,
        cause: Cause,
    },
}
