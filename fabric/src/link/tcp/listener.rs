//! The short-lived listeners at which lanes and probes' flows are accepted.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::RecvFlags;
use socket2::Socket;

use super::opening::{HELLO_BYTES, Hello, Token, hello};
use crate::settings::PortRange;
use crate::socket;

/// How many accepted connections may wait without having sent a hello, beside those expected.
const MOST_PENDING: usize = 32;

/// The listeners for some connections, which their owner numbers. Each is closed once all that it
/// expects have come.
#[derive(Default)]
pub(crate) struct Listeners(Vec<Listener>);

impl Listeners {
    /// Listens at the address of `local` for `connections`, which must present `token` and
    /// `generation`. It fails with [`io::ErrorKind::AddrInUse`] if no port of `range` is free.
    pub fn open(
        mut local: SocketAddr,
        range: &PortRange,
        connections: &[usize],
        token: &Token,
        generation: u64,
    ) -> io::Result<Self> {
        local.set_port(0);
        let open = |connections: &[usize]| {
            let (socket, address) = range.listen(local, socket::listen)?;
            // An accepted socket inherits this.
            socket.set_tcp_nodelay(true)?;
            let expected =
                connections.iter().map(|&it| (it, hello(token, it, generation))).collect();
            Ok(Listener {
                socket,
                port: range.outer(address.port()),
                expected,
                pending: VecDeque::new(),
            })
        };
        // Each has its own, so that their destination ports vary, unless a range makes ports scarce.
        let sharing = if range.count() == 0 { 1 } else { usize::MAX };
        connections.chunks(sharing).map(open).collect::<io::Result<_>>().map(Self)
    }

    pub fn append(&mut self, more: Self) {
        self.0.extend(more.0);
    }

    /// The connections that have yet to come, each with the port for the peer to connect to.
    pub fn expected(&self) -> impl Iterator<Item = (usize, u16)> {
        self.0.iter().flat_map(|listener| listener.expected.iter().map(|it| (it.0, listener.port)))
    }

    /// The port for each of `count` connections, or 0 if it is not expected.
    pub fn ports(&self, count: usize) -> Vec<u16> {
        let mut ports = vec![0; count];
        self.expected().for_each(|(connection, port)| ports[connection] = port);
        ports
    }

    pub fn cancel(&mut self, is_cancelled: impl Fn(usize) -> bool) {
        self.0.retain_mut(|listener| {
            listener.expected.retain(|&(connection, _)| !is_cancelled(connection));
            !listener.expected.is_empty()
        });
    }

    /// The expected connections that have come, without waiting.
    pub fn accept(&mut self) -> io::Result<Vec<(usize, Socket)>> {
        let mut accepted = Vec::new();
        let outcome = self.0.iter_mut().try_for_each(|listener| listener.accept(&mut accepted));
        self.0.retain(|listener| !listener.expected.is_empty());
        outcome.map(|()| accepted)
    }

    /// What becomes ready when [`Listeners::accept`] is worth another try.
    pub fn interests(&self) -> impl Iterator<Item = (BorrowedFd<'_>, PollFlags)> {
        let pending = self.0.iter().flat_map(|it| &it.pending).map(|it| &it.socket);
        pending
            .chain(self.0.iter().map(|it| &it.socket))
            .map(|socket| (socket.as_fd(), PollFlags::IN))
    }
}

/// Accepts each connection that sends an expected hello, and drops any other.
struct Listener {
    socket: Socket,
    port: u16,
    expected: Vec<(usize, Hello)>,
    pending: VecDeque<Unverified>,
}

struct Unverified {
    socket: Socket,
    received: Hello,
    len: usize,
}

impl Listener {
    fn accept(&mut self, accepted: &mut Vec<(usize, Socket)>) -> io::Result<()> {
        let most = MOST_PENDING + self.expected.len();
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
            } else if let Some(at) = self.expected.iter().position(|it| it.1 == pending.received) {
                accepted.push((self.expected.remove(at).0, pending.socket));
            }
        }
        self.pending.drain(..self.pending.len().saturating_sub(most));
        Ok(())
    }
}
