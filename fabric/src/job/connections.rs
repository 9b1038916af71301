//! An endpoint's connections for notifications: one to each peer that is a neighbour in some
//! communicator, or two if both connected at once. Nothing here blocks, however little a peer
//! reads.
//!
//! ```text
//! either end                     the other
//!    ◀────── Notifications ──────▶  first from both, even if empty, and then at any time
//!    ─────────── Goodbye ────────▶  so that the close which follows is not taken for a death
//! ```

use std::collections::{HashMap, VecDeque};
use std::io::ErrorKind::BrokenPipe;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use itertools::Itertools;
use rustix::event::epoll::EventFlags;
use serde::{Deserialize, Serialize};

use super::liveness::Ping;
use super::monitor::Loss;
use super::notification::Notification;
use super::reversal::Reversal;
use crate::connect::{EndpointAddress, PeerId};
use crate::control_connection::Ending;
use crate::link::tcp::has_undelivered_bytes;
use crate::socket::{is_within_host, send_some};
use crate::timeouts::PROVOKED_RESET;
use crate::wait::Poller;
use crate::{ControlConnection, Result};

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
    Lost(PeerId, Loss),
}

struct Connection {
    peer: PeerId,
    control: ControlConnection,
    unsent: VecDeque<u8>,
    is_watched_for_room: bool,
    heard_at: Instant,
    /// Whether a write has taken the socket's error. A read then finds what looks like a close.
    has_failed: bool,
}

impl Connection {
    /// Whether the peer's own kernel ended the connection. A firewall never closes one, and resets
    /// one only in answer to a packet. A kernel resets it unasked if its process dies with a
    /// message unread.
    fn was_ended_by_peer(&self) -> bool {
        let is_provoked = has_undelivered_bytes(self.control.stream())
            || self.heard_at.elapsed() < PROVOKED_RESET;
        (self.control.ending == Some(Ending::Closed) && !self.has_failed) || !is_provoked
    }

    /// Whether its last messages may have been lost. A reset can overtake those on a network.
    fn may_have_lost_messages(&self) -> bool {
        let is_in_order = self.control.has_ended_in_order() && !self.has_failed;
        !is_in_order && !is_within_host(self.control.local, self.control.peer)
    }
}

#[derive(Default)]
struct Peer {
    /// The tokens of its connections. Notifications go by the first, so that they stay in order.
    tokens: Vec<u64>,
    is_connecting: bool,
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
        let (by_token, tokens, peers, unflushed, wanted) = Default::default();
        Self { epoll, by_token, tokens, peers, unflushed, wanted }
    }

    /// Asks the owner for a connection between these two, unless one exists or is being made.
    pub fn connect(&mut self, ends: [&Arc<EndpointAddress>; 2], deadline: Option<Instant>) {
        let peer = self.peers.entry(ends[1].endpoint).or_default();
        if peer.tokens.is_empty() && !std::mem::replace(&mut peer.is_connecting, true) {
            self.wanted.push((ends.map(Arc::clone), deadline));
        }
    }

    /// Notes that connecting has failed. Returns whether there is no other connection.
    pub fn fail_connect(&mut self, peer: PeerId) -> bool {
        let is_lost = self.peers.get(&peer).is_some_and(|it| it.tokens.is_empty());
        if is_lost {
            self.peers.remove(&peer);
        }
        is_lost
    }

    /// Takes up a connection that either end has made.
    pub fn adopt(&mut self, id: PeerId, mut control: ControlConnection) -> Result<()> {
        self.tokens += 1;
        let token = self.tokens;
        self.epoll.watch(control.stream(), token, EventFlags::IN)?;
        control.limit_bytes = LIMIT_BYTES;
        let (heard_at, (unsent, is_watched_for_room, has_failed)) =
            (Instant::now(), Default::default());
        let connection =
            Connection { peer: id, control, unsent, is_watched_for_room, heard_at, has_failed };
        self.by_token.insert(token, connection);
        let peer = self.peers.entry(id).or_default();
        peer.tokens.push(token);
        match peer.queued.is_empty() {
            true => self.write(token, [Message::Notifications(Vec::new())]),
            false => self.unflushed.push(id),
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
        self.peers.get(&peer)?.tokens.first().copied()
    }

    pub fn flush(&mut self) {
        while let Some(id) = self.unflushed.pop() {
            let Some(Peer { tokens, queued, .. }) = self.peers.get_mut(&id) else { continue };
            let Some(&token) = tokens.first() else { continue };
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
        let received = connection.control.try_receive();
        if received.is_ok() {
            connection.heard_at = Instant::now();
        }
        let cause = match received {
            Ok(None) => return Some(Received::Nothing),
            Ok(Some(Message::Notifications(notifications))) => {
                peer.is_present = true;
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
        peer.has_ended |= connection.was_ended_by_peer();
        peer.may_have_lost_messages |= connection.may_have_lost_messages();
        self.epoll.remove(connection.control.stream());
        self.by_token.remove(&token);
        peer.tokens.retain(|&other| other != token);
        // Its last messages may be on its other connection.
        if !peer.tokens.is_empty() {
            return Some(Received::Nothing);
        }
        let loss = match cause.filter(|_| !peer.has_left) {
            Some(cause) if peer.is_present => {
                let is_complete = !peer.may_have_lost_messages;
                Loss::Died { cause, is_certain: peer.has_ended, is_complete }
            }
            Some(cause) => Loss::Unreached(cause),
            None => Loss::Left,
        };
        self.peers.remove(&id);
        Some(Received::Lost(id, loss))
    }

    /// Sends what is queued, and then that this endpoint is ending.
    pub fn say_goodbye(&mut self) {
        self.flush();
        for token in Vec::from_iter(self.by_token.keys().copied()) {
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
        let Connection { control, unsent, is_watched_for_room, has_failed, .. } = connection;
        // They are plain data, so encoding cannot fail.
        unsent.extend(messages.into_iter().flat_map(|it| ControlConnection::encode(&it)).flatten());
        while !unsent.is_empty() {
            match send_some(control.stream(), unsent.as_slices().0) {
                Ok(0) => break,
                Ok(bytes) => drop(unsent.drain(..bytes)),
                // Only reading can tell a peer that has died from one that has said goodbye.
                Err(error) => {
                    // A reset that follows the peer's close is reported as a broken pipe.
                    *has_failed |= error.kind() != BrokenPipe;
                    unsent.clear();
                }
            }
        }
        if std::mem::replace(is_watched_for_room, !unsent.is_empty()) == unsent.is_empty() {
            let room = if unsent.is_empty() { EventFlags::empty() } else { EventFlags::OUT };
            self.epoll.modify(control.stream(), token, EventFlags::IN | room);
        }
    }
}
