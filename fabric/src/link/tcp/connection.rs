//! The connections of a link, and which way each carries frames.

use std::net::SocketAddr;

use outrigger_core::link::Geometry;
use outrigger_core::stream::{Reader, Writer};
use rustix::io::Errno;
use socket2::Socket;

use super::failover::Recovery;
use super::opening::{Hello, Token, with_port};
use super::stalls::Silence;

/// What a connection is for, seen from this end.
#[derive(Clone, Copy, Debug)]
pub(super) struct Role {
    pub lane: usize,
    /// Whether this end dials it.
    pub dials: bool,
    /// The source port of the end that dials, if it is pinned.
    pub port: Option<u16>,
    pub sends: bool,
    pub receives: bool,
}

impl Role {
    /// The connections for lanes with these source ports, in the same order at both ends.
    ///
    /// A lane that neither end pins is one two-way connection. Otherwise each end dials its own,
    /// so that all it sends leaves from the port that it chose.
    pub fn plan(ours: &[Option<u16>], theirs: &[Option<u16>], leads: bool) -> Vec<Self> {
        let mut roles = Vec::new();
        for (lane, (&our_port, &their_port)) in ours.iter().zip(theirs).enumerate() {
            let one_way = |dials| {
                let port = if dials { our_port } else { their_port };
                Self { lane, dials, port, sends: dials, receives: !dials }
            };
            match our_port.or(their_port) {
                Some(_) => roles.extend([one_way(leads), one_way(!leads)]),
                None => roles.push(Self { sends: true, receives: true, ..one_way(leads) }),
            }
        }
        roles
    }
}

/// What it takes to open any of a link's connections.
pub(super) struct Ends {
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub our_token: Token,
    pub their_token: Token,
}

impl Ends {
    /// The hello of connection `index`, which holds the token of the end that keeps the door.
    pub fn hello(&self, role: Role, index: usize, incarnation: u64) -> Hello {
        let token = if role.dials { &self.their_token } else { &self.our_token };
        Hello::new(token, index, incarnation)
    }

    /// Where this end dials from.
    pub fn source(&self, role: Role) -> SocketAddr {
        with_port(self.local, role.port.unwrap_or(0))
    }

    /// Names a connection to the operator.
    pub fn describe(&self, role: Role) -> String {
        let (local, peer) = (self.local.ip(), self.peer.ip());
        let (from, to) = if role.dials { (local, peer) } else { (peer, local) };
        let port = role.port.map(|port| format!(" (source port {port})")).unwrap_or_default();
        format!("TCP lane {} from {from}{port} to {to}", role.lane)
    }
}

/// Why a connection is closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cause {
    /// The stream ended.
    Ended,
    Failed(Errno),
    Stalled,
    /// The peer said that it has closed its end.
    GivenUp,
}

impl Cause {
    /// Whether a peer that exits looks like this.
    pub fn is_hang_up(self) -> bool {
        matches!(self, Self::Ended | Self::GivenUp | Self::Failed(Errno::CONNRESET | Errno::PIPE))
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Ended => "the connection was closed",
            Self::Stalled => "it stalled while other lanes worked",
            Self::GivenUp => "the peer gave it up",
            Self::Failed(Errno::CONNRESET | Errno::PIPE) => "the connection was reset",
            Self::Failed(Errno::TIMEDOUT) => "the connection timed out",
            Self::Failed(Errno::HOSTUNREACH | Errno::NETUNREACH) => "the peer is unreachable",
            Self::Failed(Errno::FAULT) => "a buffer is not valid memory",
            Self::Failed(_) => "its socket failed",
        }
    }
}

pub(super) struct Connection {
    pub role: Role,
    /// `None` while it is down.
    pub socket: Option<Socket>,
    pub reader: Reader,
    pub writer: Writer,
    /// Set by the operation that met it, until the connection is retired.
    pub fault: Option<Cause>,
    /// Whether it was dialled again and has brought nothing yet. The peer's kernel acknowledges
    /// bytes for a caller that is still at the door, and may never be let in.
    pub awaits_admission: bool,
    pub silence: Silence,
    pub recovery: Recovery,
}

impl Connection {
    pub fn new(role: Role, geometry: Geometry) -> Self {
        Self {
            role,
            socket: None,
            reader: Reader::default(),
            writer: Writer::new(if role.sends { geometry.window() } else { 0 }),
            fault: None,
            awaits_admission: false,
            silence: Silence::default(),
            recovery: Recovery::default(),
        }
    }
}
