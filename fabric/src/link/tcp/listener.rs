//! The short-lived listeners at which lanes and probes' flows are accepted.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::RecvFlags;
use socket2::Socket;

use super::opening::{HELLO_BYTES, Hello};
use crate::settings::PortRange;
use crate::socket;

/// How many accepted connections may wait without having sent a hello, beside those expected.
const MOST_PENDING: usize = 32;

/// Accepts each connection that sends an expected hello, and drops any other.
pub(crate) struct Listener {
    socket: Socket,
    /// The port for the peer to connect to.
    pub port: u16,
    /// The connections that have yet to come, by the owner's numbers for them.
    pub expected: Vec<(usize, Hello)>,
    pending: VecDeque<Unverified>,
}

struct Unverified {
    socket: Socket,
    received: [u8; HELLO_BYTES],
    len: usize,
}

impl Listener {
    /// Listens at the address of `local`. It fails with [`io::ErrorKind::AddrInUse`] if no port of
    /// `range` is free.
    pub fn open(
        mut local: SocketAddr,
        range: &PortRange,
        expected: Vec<(usize, Hello)>,
    ) -> io::Result<Self> {
        local.set_port(0);
        let (socket, address) = range.listen(local, socket::listen)?;
        // An accepted socket inherits this.
        socket.set_tcp_nodelay(true)?;
        Ok(Self { socket, port: range.outer(address.port()), expected, pending: VecDeque::new() })
    }

    /// Listeners for all of `expected`. Each connection has its own, so that their destination ports
    /// vary, unless a range makes ports scarce.
    pub fn open_all(
        local: SocketAddr,
        range: &PortRange,
        expected: &[(usize, Hello)],
    ) -> io::Result<Vec<Self>> {
        let sharing = if range.count() == 0 { 1 } else { usize::MAX };
        expected.chunks(sharing).map(|some| Self::open(local, range, some.to_vec())).collect()
    }

    /// The port for each of `count` connections, or 0 if none of `listeners` expects it.
    pub fn ports(listeners: &[Self], count: usize) -> Vec<u16> {
        let mut ports = vec![0; count];
        for listener in listeners {
            listener.expected.iter().for_each(|&(index, _)| ports[index] = listener.port);
        }
        ports
    }

    /// The expected connections that have come, without waiting.
    pub fn accept(&mut self) -> io::Result<Vec<(usize, Socket)>> {
        let (most, mut accepted) = (MOST_PENDING + self.expected.len(), Vec::new());
        for _ in 0..most {
            match self.socket.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) {
                Ok((socket, _)) => {
                    let received = [0; HELLO_BYTES];
                    self.pending.push_back(Unverified { socket, received, len: 0 });
                }
                Err(error) if socket::is_shortage(&error) => return Err(error),
                // Nobody is waiting, or the connection has been reset already.
                Err(_) => break,
            }
        }
        for mut pending in std::mem::take(&mut self.pending) {
            let rest = &mut pending.received[pending.len..];
            match rustix::net::recv(&pending.socket, rest, RecvFlags::empty()) {
                Ok((len @ 1.., _)) => pending.len += len,
                Err(Errno::AGAIN) => {}
                _ => continue,
            }
            if pending.len < HELLO_BYTES {
                self.pending.push_back(pending);
            } else if let Some(at) = self.expected.iter().position(|it| it.1.0 == pending.received)
            {
                accepted.push((self.expected.remove(at).0, pending.socket));
            }
        }
        self.pending.drain(..self.pending.len().saturating_sub(most));
        Ok(accepted)
    }

    /// What becomes ready when [`Listener::accept`] is worth another try.
    pub fn interests(&self) -> impl Iterator<Item = (BorrowedFd<'_>, PollFlags)> {
        let sockets = self.pending.iter().map(|pending| &pending.socket).chain([&self.socket]);
        sockets.map(|socket| (socket.as_fd(), PollFlags::IN))
    }
}
