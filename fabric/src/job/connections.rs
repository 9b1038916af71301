//! An endpoint's connections for notifications, to each peer that is a neighbour in some
//! communicator. Nothing here blocks, however little a peer reads.
//!
//! ```text
//! either end                     the other
//!    ─────── Notifications ──────▶  first, even if empty, and then at any time
//!    ─────────── Goodbye ────────▶  so that the close which follows is not taken for a death
//! ```
//!
//! A shrink must tell a dead peer from one behind a firewall. A firewall may reset a connection but
//! never closes one. A dead process's kernel closes its connections, except that it resets those
//! with unread bytes. So between machines each connection carries messages one way. The one on which
//! a peer writes never has unread bytes there, and closes after the peer's last message.
//!
//! The end that connects opens both, first the one on which it reads. Neither end reads before it can
//! answer, or it might finish its job with a neighbour still waiting to hear from it. If both ends
//! connect at once, each writes on the first connection that it got.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use itertools::Itertools;
use rustix::event::epoll::EventFlags;
use rustix::net::sockopt::set_socket_linger;
use serde::{Deserialize, Serialize};

use super::liveness::Ping;
use super::monitor::Loss;
use super::notification::Notification;
use super::reversal::Reversal;
use crate::connect::{Direction, EndpointAddress, PeerId};
use crate::control_connection::Ending;
use crate::link::tcp::has_undelivered_bytes;
use crate::socket::send_some;
use crate::wait::Poller;
use crate::{ControlConnection, Error, ErrorKind, Result};

/// The most notifications in one message, and room for as many of the longest.
const BATCH: usize = 64;
const LIMIT_BYTES: usize = BATCH * (32 << 10);

#[derive(Serialize, Deserialize)]
pub enum Message {
    Notifications(Vec<Notification>),
    Reversal(Reversal),
    Ping(Ping),
    Goodbye,
}

/// A connection to make: this endpoint's address and the peer's, and when to give up.
pub type Wanted = ([Arc<EndpointAddress>; 2], Option<Instant>);

pub enum Received {
    Nothing,
    Notifications(PeerId, Vec<Notification>),
    Reversal(Reversal),
    Ping(Ping),
    /// Nothing more can be sent to the peer. Its last messages may still come, until the owner
    /// calls [`Connections::give_up`].
    HalfClosed(PeerId, Error),
    Lost(PeerId, Loss),
}

struct Connection {
    peer: PeerId,
    control: ControlConnection,
    direction: Direction,
    unsent: VecDeque<u8>,
    is_watched_for_room: bool,
    /// A peer may also close a connection because it gave up its handshake, but never after this.
    has_brought_message: bool,
}

#[derive(Default)]
struct Peer {
    /// The tokens of the connections on which it writes.
    inbound: Vec<u64>,
    /// Those on which it reads. Notifications go by the first, so that they stay in order.
    outbound: Vec<u64>,
    is_connecting: bool,
    half_closed_at: Option<Instant>,
    queued: Vec<Notification>,
    /// Whether it has sent a message. Only then, and with no goodbye, is a closed connection a
    /// death.
    is_present: bool,
    has_left: bool,
    /// Whether its own kernel has ended one of the connections.
    has_ended: bool,
    may_have_lost_messages: bool,
}

pub struct Connections {
    epoll: Poller,
    by_token: HashMap<u64, Connection>,
    tokens: u64,
    peers: HashMap<PeerId, Peer>,
    /// The peers for which something has been queued since the last flush.
    unflushed: Vec<PeerId>,
    /// The connections that the owner is to make.
    pub wanted: Vec<Wanted>,
}

impl Connections {
    /// `epoll` is readable when [`Connections::receive`] has something to do.
    pub fn new(epoll: Poller) -> Self {
        Self {
            epoll,
            by_token: HashMap::new(),
            tokens: 0,
            peers: HashMap::new(),
            unflushed: Vec::new(),
            wanted: Vec::new(),
        }
    }

    /// Asks the owner for a connection between these two, unless one exists or is being made.
    pub fn connect(&mut self, ends: [&Arc<EndpointAddress>; 2], deadline: Option<Instant>) {
        let peer = self.peers.entry(ends[1].endpoint).or_default();
        let is_connected = !peer.inbound.is_empty() && !peer.outbound.is_empty();
        if !is_connected && !std::mem::replace(&mut peer.is_connecting, true) {
            self.wanted.push((ends.map(Arc::clone), deadline));
        }
    }

    /// Notes how the connecting that was [wanted](Connections::wanted) has ended.
    pub fn end_connecting(&mut self, id: PeerId, outcome: Result<()>) -> Received {
        let Some(peer) = self.peers.get_mut(&id) else { return Received::Nothing };
        peer.is_connecting = false;
        let Some(cause) = outcome.err().filter(|_| peer.outbound.is_empty()) else {
            return Received::Nothing;
        };
        self.start_reading(id);
        self.after_end(id, Some(cause))
    }

    fn start_reading(&self, id: PeerId) {
        for token in self.peers.get(&id).into_iter().flat_map(|peer| &peer.inbound) {
            if let Some(held) = self.by_token.get(token).filter(|it| it.direction == Direction::In)
            {
                self.epoll.modify(held.control.stream(), *token, EventFlags::IN);
            }
        }
    }

    /// Takes up a connection that either end has made.
    pub fn adopt(
        &mut self,
        id: PeerId,
        direction: Direction,
        mut control: ControlConnection,
    ) -> Result<()> {
        self.tokens += 1;
        let token = self.tokens;
        let peer = self.peers.entry(id).or_default();
        let is_held = direction == Direction::In && peer.is_connecting && peer.outbound.is_empty();
        let events = if is_held { EventFlags::empty() } else { EventFlags::IN };
        self.epoll.watch(control.stream(), token, events)?;
        control.limit_bytes = LIMIT_BYTES;
        let unsent = VecDeque::new();
        let connection = Connection {
            peer: id,
            control,
            direction,
            unsent,
            is_watched_for_room: false,
            has_brought_message: false,
        };
        self.by_token.insert(token, connection);
        peer.inbound.extend((direction != Direction::Out).then_some(token));
        if direction != Direction::In {
            peer.outbound.push(token);
            peer.half_closed_at = None;
            match peer.queued.is_empty() {
                true => self.write(token, [Message::Notifications(Vec::new())]),
                false => self.unflushed.push(id),
            }
        }
        if direction == Direction::Out {
            self.start_reading(id);
        }
        Ok(())
    }

    /// Queues a notification until the next flush, and until there is a connection.
    pub fn queue(&mut self, to: PeerId, notification: Notification) {
        let queued = &mut self.peers.entry(to).or_default().queued;
        self.unflushed.extend(queued.is_empty().then_some(to));
        queued.push(notification);
    }

    pub fn is_connected(&self, peer: PeerId) -> bool {
        self.first_token(peer).is_some()
    }

    /// Sends a message at once, or drops it if there is no connection.
    pub fn send(&mut self, to: PeerId, message: Message) {
        if let Some(token) = self.first_token(to) {
            self.write(token, [message]);
        }
    }

    /// The peer's end of its connection, if its kernel has not acknowledged all that was sent.
    pub fn unacknowledged(&self, peer: PeerId) -> Option<SocketAddr> {
        let control = &self.by_token.get(&self.first_token(peer)?)?.control;
        has_undelivered_bytes(control.stream()).then_some(control.peer)
    }

    fn first_token(&self, peer: PeerId) -> Option<u64> {
        self.peers.get(&peer)?.outbound.first().copied()
    }

    pub fn flush(&mut self) {
        while let Some(id) = self.unflushed.pop() {
            let Some(Peer { outbound, queued, .. }) = self.peers.get_mut(&id) else { continue };
            let Some(&token) = outbound.first() else { continue };
            let batches = std::mem::take(queued).into_iter().chunks(BATCH);
            self.write(token, batches.into_iter().map(|it| Message::Notifications(it.collect())));
        }
    }

    /// Reads from one connection that is ready, if there is one.
    pub fn receive(&mut self) -> Option<Received> {
        let token = self.epoll.next_ready()?;
        self.write(token, []);
        let connection = self.by_token.get_mut(&token)?;
        let (id, peer) = (connection.peer, self.peers.get_mut(&connection.peer)?);
        let cause = match connection.control.try_receive() {
            Ok(None) => return Some(Received::Nothing),
            Ok(Some(Message::Notifications(notifications))) => {
                (peer.is_present, connection.has_brought_message) = (true, true);
                return Some(Received::Notifications(id, notifications));
            }
            Ok(Some(Message::Reversal(reversal))) => return Some(Received::Reversal(reversal)),
            Ok(Some(Message::Ping(ping))) => return Some(Received::Ping(ping)),
            Ok(Some(Message::Goodbye)) => {
                peer.has_left = true;
                None
            }
            Err(cause) => Some(cause),
        };
        let Connection { control, direction, has_brought_message, .. } = connection;
        let is_closed = match direction {
            // No firewall stands inside a machine, and no reset overtakes a message there.
            Direction::Both => cause.as_ref().is_some_and(|it| it.kind() == ErrorKind::PeerLost),
            Direction::In | Direction::Out => control.ending == Some(Ending::Closed),
        };
        peer.has_ended |= is_closed && *has_brought_message;
        peer.may_have_lost_messages |= *direction == Direction::In && !control.has_ended_in_order();
        peer.inbound.retain(|&other| other != token);
        peer.outbound.retain(|&other| other != token);
        let has_left = peer.has_left;
        self.remove(token, has_left);
        Some(self.after_end(id, cause))
    }

    /// What it means that one connection to a peer has ended, or could not be made.
    fn after_end(&mut self, id: PeerId, cause: Option<Error>) -> Received {
        let peer = self.peers.entry(id).or_default();
        match cause {
            _ if peer.inbound.is_empty() => Received::Lost(id, self.lose(id, cause)),
            Some(cause) if peer.outbound.is_empty() => {
                peer.half_closed_at.get_or_insert_with(Instant::now);
                Received::HalfClosed(id, cause)
            }
            _ => Received::Nothing,
        }
    }

    /// Stops waiting for the last messages of a peer that has been [half closed](Received::HalfClosed)
    /// for `waited`.
    pub fn give_up(&mut self, id: PeerId, cause: Error, waited: Duration) -> Option<Loss> {
        let peer = self.peers.get_mut(&id)?;
        peer.half_closed_at.filter(|at| at.elapsed() >= waited)?;
        peer.may_have_lost_messages = true;
        Some(self.lose(id, Some(cause)))
    }

    fn lose(&mut self, id: PeerId, cause: Option<Error>) -> Loss {
        let peer = self.peers.remove(&id).unwrap_or_default();
        for &token in peer.inbound.iter().chain(&peer.outbound) {
            self.remove(token, peer.has_left);
        }
        match cause.filter(|_| !peer.has_left) {
            Some(cause) if peer.is_present => {
                let is_complete = !peer.may_have_lost_messages;
                Loss::Died { cause, is_certain: peer.has_ended, is_complete }
            }
            Some(cause) => Loss::Unreached(cause),
            None => Loss::Left,
        }
    }

    /// Resets the connection unless the peer has left, since it would take a close for a death.
    fn remove(&mut self, token: u64, has_left: bool) {
        if let Some(Connection { control, .. }) = self.by_token.remove(&token) {
            self.epoll.remove(control.stream());
            _ = set_socket_linger(control.stream(), (!has_left).then_some(Duration::ZERO));
        }
    }

    /// Sends what is queued, and then that this endpoint is ending.
    pub fn say_goodbye(&mut self) {
        self.flush();
        for token in self.peers.values().flat_map(|it| &it.outbound).copied().collect_vec() {
            self.write(token, [Message::Goodbye]);
        }
    }

    /// Whether the peers' kernels have all that was sent.
    pub fn is_drained(&self) -> bool {
        self.by_token.values().all(|Connection { control, unsent, .. }| {
            unsent.is_empty() && !has_undelivered_bytes(control.stream())
        })
    }

    pub fn close(&mut self) {
        self.by_token.clear();
    }

    fn write(&mut self, token: u64, messages: impl IntoIterator<Item = Message>) {
        let Some(connection) = self.by_token.get_mut(&token) else { return };
        let Connection { control, unsent, is_watched_for_room, .. } = connection;
        // They are plain data, so encoding cannot fail.
        unsent.extend(messages.into_iter().flat_map(|it| ControlConnection::encode(&it)).flatten());
        while !unsent.is_empty() {
            match send_some(control.stream(), unsent.as_slices().0) {
                Ok(0) => break,
                Ok(bytes) => drop(unsent.drain(..bytes)),
                // Only reading can tell a peer that has died from one that has said goodbye.
                Err(_) => unsent.clear(),
            }
        }
        if std::mem::replace(is_watched_for_room, !unsent.is_empty()) == unsent.is_empty() {
            let room = if unsent.is_empty() { EventFlags::empty() } else { EventFlags::OUT };
            self.epoll.modify(control.stream(), token, EventFlags::IN | room);
        }
    }
}

#[cfg(test)]
mod tests;
