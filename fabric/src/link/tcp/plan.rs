//! Which connections a link has, and how each is opened.

use std::io;
use std::net::SocketAddr;

use outrigger_core::lanes::failover::{Reopen, Role};
use socket2::Socket;

use super::listener::Listeners;
use super::opening::{Opening, Token, bind, hello};
use crate::link::LinkSpec;
use crate::settings::PortRange;

pub(super) struct ConnectionPlan {
    local: SocketAddr,
    peer: SocketAddr,
    range: PortRange,
    our_token: Token,
    their_token: Token,
    /// By connection, in the same order at both ends.
    pub roles: Vec<Role>,
    /// By connection, the source port of the end that connects, if it is pinned.
    pub source_ports: Vec<Option<u16>>,
}

impl ConnectionPlan {
    /// `lanes` gives each lane's source port at this end and at the peer's.
    ///
    /// A lane that neither end pins is one two-way connection, opened by the end that `connects`.
    /// Otherwise each end opens one of its own, so that all it sends leaves from the port that it chose.
    pub fn new(
        [local, peer]: [SocketAddr; 2],
        [our_token, their_token]: [Token; 2],
        lanes: impl Iterator<Item = (Option<u16>, Option<u16>)>,
        connects: bool,
        spec: &LinkSpec,
    ) -> Self {
        let (leads, range) = (spec.leads, spec.settings.port_range.clone());
        let (mut roles, mut source_ports) = (Vec::new(), Vec::new());
        let reopen = |connects| if connects { Reopen::Connect } else { Reopen::Listen };
        for (lane, (ours, theirs)) in lanes.enumerate() {
            if ours.or(theirs).is_none() {
                roles.push(Role::two_way(lane, reopen(connects)));
                source_ports.push(None);
                continue;
            }
            for sends in [leads, !leads] {
                roles.push(Role { lane, sends, receives: !sends, reopen: reopen(sends) });
                source_ports.push(if sends { ours } else { theirs });
            }
        }
        Self { local, peer, range, our_token, their_token, roles, source_ports }
    }

    /// Leaves every connection to the end that `connects`, because the other cannot reach it.
    pub fn open_from_one_end(&mut self, connects: bool) {
        let reopen = if connects { Reopen::Connect } else { Reopen::Listen };
        let mut was_pinned = false;
        for (role, port) in self.roles.iter_mut().zip(&mut self.source_ports) {
            if role.reopen != reopen {
                role.reopen = reopen;
                was_pinned |= port.take().is_some();
            }
        }
        if was_pinned && !connects {
            let (ends, peer) = (self.describe_ends(), self.peer.ip());
            tracing::warn!(
                "the source ports from {ends} are not in effect: no connection gets through that \
                 way, so {peer} opens them all; check the firewalls"
            );
        }
    }

    /// Whether this end connects, rather than listens.
    pub fn connects(&self, connection: usize) -> bool {
        self.roles[connection].reopen == Reopen::Connect
    }

    pub fn is_within_host(&self) -> bool {
        crate::socket::is_within_host(self.local, self.peer)
    }

    /// Listeners for `connections`.
    pub fn listen(&self, connections: &[usize], generation: u64) -> io::Result<Listeners> {
        Listeners::open(self.local, &self.range, connections, &self.our_token, generation)
    }

    pub fn bind(&self, connection: usize) -> io::Result<Socket> {
        bind(self.local, self.source_ports[connection].unwrap_or(0))
    }

    /// Connects a socket from [`ConnectionPlan::bind`] to the peer's `port`.
    pub fn connect(
        &self,
        socket: Socket,
        connection: usize,
        generation: u64,
        port: u16,
    ) -> io::Result<Opening> {
        Opening::connect(socket, self.peer, port, hello(&self.their_token, connection, generation))
    }

    /// Starts a connection to the peer's `port` that only tests the way there.
    pub fn connect_unpinned(&self, port: u16) -> io::Result<Socket> {
        let (socket, mut peer) = (bind(self.local, 0)?, self.peer);
        peer.set_port(port);
        crate::socket::connect(&socket, peer).map(|()| socket)
    }

    pub fn describe_ends(&self) -> String {
        format!("{} to {}", self.local.ip(), self.peer.ip())
    }

    pub fn describe(&self, connection: usize) -> String {
        let (local, peer) = (self.local.ip(), self.peer.ip());
        let (from, to) = if self.connects(connection) { (local, peer) } else { (peer, local) };
        let port = self.source_ports[connection].map(|port| format!(" (source port {port})"));
        let (lane, port) = (self.roles[connection].lane, port.unwrap_or_default());
        format!("TCP lane {lane} from {from}{port} to {to}")
    }
}
