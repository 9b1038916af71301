//! The Unix socket at which links are asked for.
//!
//! It is in the abstract namespace, which leaves no file behind but to which any local process can
//! connect. So only a client that sends the address's token is served.

use std::collections::VecDeque;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use outrigger_core::link::Geometry;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};

use super::socket::{self, Files};
use crate::link::secure_random;
use crate::socket::Uninherited;
use crate::{Context, ErrorKind, Result};

/// The kernel cuts this down to `net.core.somaxconn`.
const BACKLOG: i32 = 4096;

/// The most clients that are kept while they have sent nothing. The oldest makes room.
const MAX_PENDING: usize = 64;

const SOCKET_FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// Where a [`Listener`] is, and what admits a client to it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Address {
    /// Every local user can see it.
    pub name: u64,
    /// A secret.
    pub token: [u64; 2],
}

impl Address {
    pub fn random() -> Result<Self> {
        let [name, token @ ..]: [u64; 3] = secure_random()?;
        Ok(Self { name, token })
    }

    pub(super) fn connect(&self) -> rustix::io::Result<OwnedFd> {
        let (socket, name) = self.open()?;
        net::connect(&socket, &name)?;
        Ok(socket)
    }

    fn open(&self) -> rustix::io::Result<(OwnedFd, SocketAddrUnix)> {
        let name = format!("outrigger-{:016x}", self.name);
        let socket =
            net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SOCKET_FLAGS, None)?;
        Ok((socket, SocketAddrUnix::new_abstract_name(name.as_bytes())?))
    }
}

/// A connection that has sent the token. [Accept](super::Handshake::accept) it, or drop it to
/// decline.
#[derive(Debug)]
pub struct Request {
    /// The words by which the client names itself.
    pub client: [u64; 2],
    pub(super) segment_bytes: u64,
    pub(super) depth: u64,
    pub(super) socket: OwnedFd,
    pub(super) files: Files,
}

impl Request {
    pub fn geometry(&self) -> Option<Geometry> {
        let (segment_bytes, depth) = (self.segment_bytes.try_into().ok()?, self.depth);
        Geometry::new(segment_bytes, (depth / 2).try_into().ok()?)
            .filter(|geometry| geometry.window() as u64 == depth)
    }
}

/// Accepts connections for any number of links. It never blocks, and a forked child does not keep
/// it open.
#[derive(Debug)]
pub struct Listener {
    socket: Uninherited<OwnedFd>,
    token: [u64; 2],
    /// Clients that have sent nothing yet, oldest first.
    pending: VecDeque<OwnedFd>,
}

impl Listener {
    pub fn bind(address: &Address) -> Result<Self> {
        let socket = address.open().and_then(|(socket, name)| {
            net::bind(&socket, &name)?;
            net::listen(&socket, BACKLOG)?;
            Ok(Uninherited::new(socket.as_raw_fd(), socket))
        });
        let socket = socket.context(ErrorKind::System, "cannot listen locally")?;
        Ok(Self { socket, token: address.token, pending: VecDeque::new() })
    }

    /// One of these is readable when [`Listener::take`] has something to do.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.pending.iter().chain([&*self.socket]).map(AsFd::as_fd)
    }

    pub fn take(&mut self) -> Result<Option<Request>> {
        self.try_take().context(ErrorKind::System, "cannot accept a local connection")
    }

    fn try_take(&mut self) -> rustix::io::Result<Option<Request>> {
        let earlier = self.pending.len();
        // Bounded, since a stranger could go on connecting for ever.
        for turn in 0..earlier + MAX_PENDING {
            let kept = if turn < earlier { self.pending.pop_front() } else { None };
            let socket =
                match kept.map_or_else(|| net::accept_with(&*self.socket, SOCKET_FLAGS), Ok) {
                    Err(Errno::AGAIN) => break,
                    socket => socket?,
                };
            match socket::receive::<6>(&socket) {
                Ok(([client @ .., segment_bytes, depth, a, b], files)) if [a, b] == self.token => {
                    return Ok(Some(Request { client, segment_bytes, depth, socket, files }));
                }
                Err(Errno::MFILE) => return Err(Errno::MFILE),
                Err(Errno::AGAIN) => self.pending.push_back(socket),
                _ => {}
            }
            if self.pending.len() > MAX_PENDING {
                self.pending.pop_front();
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_client_with_the_token_is_served() {
        let address = Address::random().unwrap();
        let ([a, b], mut listener) = (address.token, Listener::bind(&address).unwrap());
        let [_silent, wrong, right] = [(); 3].map(|()| address.connect().unwrap());
        socket::send(&wrong, [1, 1, 0, 0, a, !b], &[]).unwrap();
        assert!(listener.take().unwrap().is_none());
        socket::send(&right, [2, 3, 0, 0, a, b], &[]).unwrap();
        assert_eq!(listener.take().unwrap().unwrap().client, [2, 3]);
        assert!(listener.take().unwrap().is_none());
    }
}
