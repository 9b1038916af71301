//! Opens one connection without blocking.
//!
//! One end listens on a free port, and tells the other end the port and a secret token by some other
//! way. That end connects and sends a [`Hello`] with the token. Each link has listeners of its own,
//! so many links can share a pinned source port, and no listener outlives its purpose.
//!
//! ```text
//! listening end ── by another way: port and token ──────▶ connecting end
//!               ◀── hello: token, connection, generation ──
//! ```

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use rustix::event::PollFlags;
use socket2::Socket;

use crate::socket;
use crate::task::ready;

pub(super) const HELLO_BYTES: usize = 32;

/// A secret that the listening end makes and the connecting end must present.
pub(crate) type Token = [u8; 16];

/// The first bytes on a connection.
pub(super) type Hello = [u8; HELLO_BYTES];

pub(crate) fn hello(token: &Token, connection: usize, generation: u64) -> Hello {
    let numbers = [connection as u64, generation].map(u64::to_le_bytes);
    bytemuck::cast([*token, bytemuck::cast(numbers)])
}

/// One end of a connection, from before it exists until its hello has passed. One that a listener
/// expects is still closed.
#[derive(Default)]
pub(crate) enum Opening {
    #[default]
    Closed,
    Connecting(Socket, Hello),
    Open(Socket),
}

impl Opening {
    /// Connects a socket from [`bind`] to `port` at the address of `peer`. It fails with
    /// [`io::ErrorKind::AddrNotAvailable`] if these two ports are connected already.
    pub fn connect(
        socket: Socket,
        mut peer: SocketAddr,
        port: u16,
        hello: Hello,
    ) -> io::Result<Self> {
        peer.set_port(port);
        socket::connect(&socket, peer).map(|()| Self::Connecting(socket, hello))
    }

    /// Sends the hello if the connection is made. After an error it is closed.
    pub fn advance(&mut self) -> io::Result<()> {
        *self = match std::mem::take(self) {
            Self::Connecting(socket, hello) => match socket::send_some(&socket, &hello)? {
                0 => Self::Connecting(socket, hello),
                HELLO_BYTES => Self::Open(socket),
                _ => return Err(io::ErrorKind::WriteZero.into()),
            },
            finished => finished,
        };
        Ok(())
    }

    /// What becomes ready when [`Opening::advance`] is worth another try.
    pub fn interest(&self) -> Option<(BorrowedFd<'_>, PollFlags)> {
        Some((self.connecting()?.as_fd(), PollFlags::OUT))
    }

    pub fn connecting(&self) -> Option<&Socket> {
        if let Self::Connecting(socket, _) = self { Some(socket) } else { None }
    }

    pub fn socket(&self) -> Option<&Socket> {
        if let Self::Open(socket) = self { Some(socket) } else { None }
    }

    pub fn take(&mut self) -> Option<Socket> {
        self.socket()?;
        if let Self::Open(socket) = std::mem::take(self) { Some(socket) } else { None }
    }
}

/// Whether any of `sockets` is connected by `deadline`. One that fails keeps its error.
pub(super) async fn any_connects(mut sockets: Vec<&Socket>, deadline: Instant) -> bool {
    while !sockets.is_empty() && Instant::now() < deadline {
        let watched = Vec::from_iter(sockets.iter().map(|&it| (it.as_fd(), PollFlags::OUT)));
        let mut are_ready = ready(&watched, Some(deadline)).await.into_iter();
        if sockets.iter().any(|socket| socket.peer_addr().is_ok()) {
            return true;
        }
        sockets.retain(|_| are_ready.next() == Some(false));
    }
    false
}

/// A socket to connect from, at the address of `local`. If `port` is 0, the kernel picks one. A pinned
/// port may be shared with other links, and with what an earlier job left in TIME_WAIT.
pub(crate) fn bind(mut local: SocketAddr, port: u16) -> io::Result<Socket> {
    let socket = socket::open(local)?;
    socket.set_tcp_nodelay(true)?;
    local.set_port(port);
    socket::bind_source(&socket, local)?;
    Ok(socket)
}
