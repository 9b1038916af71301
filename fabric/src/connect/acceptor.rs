//! Accepts connections, and keeps them pending until their hello has come.
//!
//! One task serves all pending connections and blocks on none, so a stray, silent or slow client
//! holds up nobody. Their number is bounded: at the limit, the oldest is closed to make room for a
//! new one.

use std::collections::BTreeMap;
use std::io;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use rustix::event::epoll::EventFlags;
use socket2::Socket;

use super::handshake::{self, Greeting, Incoming};
use crate::link::secure_random;
use crate::socket::{self, Uninherited, is_shortage};
use crate::task::readable;
use crate::timeouts::{ACCEPT_RETRY, HANDSHAKE};
use crate::wait::Poller;
use crate::{Context, ControlConnection, Error, ErrorKind, Result};

const MAX_PENDING: usize = 128;

#[derive(Clone, Debug)]
pub struct ListenSocket(Arc<Uninherited<Socket>>, SocketAddr);

impl ListenSocket {
    pub fn open(address: SocketAddr) -> io::Result<Self> {
        let (socket, address) = socket::listen(address)?;
        Ok(Self(Arc::new(Uninherited::new(socket.as_raw_fd(), socket)), address))
    }

    pub fn address(&self) -> SocketAddr {
        self.1
    }

    /// Frees the port now, whoever else still has the socket.
    pub fn close(&self) {
        // Fails when it is closed already.
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

struct Pending {
    connection: ControlConnection,
    greeting: Greeting,
    since: Instant,
}

pub struct Acceptor {
    socket: ListenSocket,
    id: u64,
    /// Edge-triggered, so that half a message wakes the task only once.
    epoll: Poller,
    /// Tokens only grow, so the first entry is the oldest.
    pending: BTreeMap<u64, Pending>,
    last_token: u64,
    /// A descriptor to give up so that a client can be told that there are no more.
    reserve: Option<OwnedFd>,
    /// No connection is accepted before this.
    paused_until: Instant,
}

impl Acceptor {
    /// The clients of `socket` will be greeted with `id`, by which they know this listener.
    pub fn new(socket: ListenSocket, id: u64) -> Result<Self> {
        let epoll = Poller::new()?;
        let reserve = epoll.as_fd().try_clone_to_owned().ok();
        let (pending, paused_until) = (BTreeMap::new(), Instant::now());
        Ok(Self { socket, id, epoll, reserve, pending, last_token: 0, paused_until })
    }

    /// The next client that has said hello, or what went wrong with one.
    pub async fn next(&mut self) -> Result<Incoming> {
        loop {
            if let Some(incoming) = self.take_hello() {
                return incoming;
            }
            let now = Instant::now();
            let oldest = self.pending.values().next().map(|pending| pending.since);
            let expiry = oldest.map(|since| since + HANDSHAKE);
            if expiry.is_some_and(|expiry| now >= expiry) {
                self.remove_oldest();
                continue;
            }
            let oldest_if_full = oldest.filter(|_| self.pending.len() >= MAX_PENDING);
            let opens_at = oldest_if_full.map_or(now, |since| since + ACCEPT_RETRY);
            let opens_at = opens_at.max(self.paused_until);
            if opens_at > now {
                readable(&[self.epoll.as_fd()], expiry.into_iter().chain([opens_at]).min()).await;
                continue;
            }
            readable(&[self.epoll.as_fd(), self.socket.0.as_fd()], expiry).await;
            // The cause of an error, such as a lack of descriptors, would be there again at once.
            self.accept().inspect_err(|_| self.paused_until = Instant::now() + ACCEPT_RETRY)?;
        }
    }

    /// Accepts and greets one connection, if there is one.
    fn accept(&mut self) -> Result<()> {
        let accepted = match self.socket.0.accept() {
            Ok((socket, _)) => socket,
            Err(error) if !is_shortage(&error) => return Ok(()),
            Err(error) => return self.make_room(error),
        };
        let (since, greeting) =
            (Instant::now(), Greeting { id: self.id, challenge: secure_random()? });
        let Ok(connection) = ControlConnection::new(accepted.into(), since + HANDSHAKE) else {
            return Ok(());
        };
        let mut connection = connection.uninherited();
        connection.was_accepted = true;
        if connection.send(&greeting).is_err() {
            return Ok(());
        }
        connection.limit_bytes = handshake::LIMIT_BYTES;
        if self.pending.len() >= MAX_PENDING {
            self.remove_oldest();
        }
        self.last_token += 1;
        self.epoll.watch(connection.stream(), self.last_token, EventFlags::IN | EventFlags::ET)?;
        self.pending.insert(self.last_token, Pending { connection, greeting, since });
        Ok(())
    }

    /// Closes the oldest pending connection to relieve a `shortage` of descriptors or memory. If
    /// there is none, it spends the reserve on telling the next client what is wrong.
    fn make_room(&mut self, shortage: io::Error) -> Result<()> {
        if let Some(oldest) = self.pending.values().next() {
            self.paused_until = oldest.since + ACCEPT_RETRY;
            if Instant::now() >= self.paused_until {
                self.remove_oldest();
            }
            return Ok(());
        }
        let refusal = Err(shortage).context(ErrorKind::System, "cannot accept a connection");
        self.reserve = None;
        if let (Ok((accepted, _)), Err(refusal)) = (self.socket.0.accept(), &refusal)
            && let Ok(mut connection) =
                ControlConnection::new(accepted.into(), Instant::now() + HANDSHAKE)
        {
            connection.refuse(refusal);
        }
        self.reserve = self.epoll.as_fd().try_clone_to_owned().ok();
        refusal
    }

    fn take_hello(&mut self) -> Option<Result<Incoming>> {
        while let Some(token) = self.epoll.next_ready() {
            let Some(pending) = self.pending.get_mut(&token) else { continue };
            let Some(received) = pending.connection.try_receive().transpose() else { continue };
            let Pending { mut connection, greeting, .. } = self.pending.remove(&token)?;
            self.epoll.remove(connection.stream());
            connection.deadline = Instant::now() + HANDSHAKE;
            match received {
                Ok(hello) => return Some(Ok(Incoming { connection, greeting, hello })),
                // A client that tries several addresses closes all its connections but one.
                Err(error) if error.kind() == ErrorKind::PeerLost => {}
                // The client may have sent this error. It must not choose the kind, which the owner
                // acts on.
                Err(error) => return Some(Err(Error::new(ErrorKind::Protocol, error))),
            }
        }
        None
    }

    fn remove_oldest(&mut self) {
        if let Some((_, oldest)) = self.pending.pop_first() {
            self.epoll.remove(oldest.connection.stream());
        }
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        self.socket.close();
    }
}
