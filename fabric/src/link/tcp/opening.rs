//! Opens one connection without blocking: one end dials, and the other keeps a door for it.
//!
//! Each connection gets a door of its own, on a port that the kernel picks. So any number of links
//! can share a pinned source port, and no listener outlives its purpose.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};
use socket2::{Domain, Socket, Type};

use super::socket::defer_port_choice;

/// How many connections may wait at a door without having said who they are.
const MOST_CALLERS: usize = 32;
const HELLO_BYTES: usize = 32;

/// A secret that one end of a link makes and its peer must present.
pub(super) type Token = [u8; 16];

/// The first bytes on a connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Hello([u8; HELLO_BYTES]);

impl Hello {
    pub fn new(token: &Token, connection: usize, incarnation: u64) -> Self {
        let mut bytes = [0; HELLO_BYTES];
        bytes[..16].copy_from_slice(token);
        bytes[16..24].copy_from_slice(&(connection as u64).to_le_bytes());
        bytes[24..].copy_from_slice(&incarnation.to_le_bytes());
        Self(bytes)
    }
}

/// A connection on its way out.
pub(super) struct Dial {
    socket: Socket,
    hello: Hello,
}

/// A socket bound to `source`, whose port may be 0.
pub(super) fn bind_source(source: SocketAddr) -> io::Result<Socket> {
    let socket = open_socket(source)?;
    defer_port_choice(&socket);
    socket.bind(&source.into())?;
    Ok(socket)
}

impl Dial {
    /// Fails with [`io::ErrorKind::AddrNotAvailable`] if these two ports are connected already.
    pub fn start(socket: Socket, door: SocketAddr, hello: Hello) -> io::Result<Self> {
        match socket.connect(&door.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(Self { socket, hello }),
        }
    }

    /// Sends the hello if the connection is up, and returns whether it was.
    pub fn greet(&self) -> io::Result<bool> {
        match rustix::net::send(&self.socket, &self.hello.0, SendFlags::NOSIGNAL) {
            Ok(HELLO_BYTES) => Ok(true),
            Ok(_) => Err(io::ErrorKind::WriteZero.into()),
            Err(Errno::AGAIN) => Ok(false),
            Err(errno) => Err(errno.into()),
        }
    }

    pub fn into_socket(self) -> Socket {
        self.socket
    }
}

impl AsFd for Dial {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Admits the one connection that presents a hello, and drops any other.
pub(super) struct Door {
    listener: Socket,
    port: u16,
    hello: Hello,
    callers: VecDeque<Caller>,
}

struct Caller {
    socket: Socket,
    said: [u8; HELLO_BYTES],
    len: usize,
}

impl Door {
    pub fn open(local: SocketAddr, hello: Hello) -> io::Result<Self> {
        let listener = open_socket(local)?;
        listener.bind(&with_port(local, 0).into())?;
        listener.listen(4 * MOST_CALLERS as i32)?;
        let port = listener.local_addr()?.as_socket().map_or(0, |address| address.port());
        Ok(Self { listener, port, hello, callers: VecDeque::new() })
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// What becomes readable when [`Door::admit`] is worth another try.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.callers.iter().map(|caller| caller.socket.as_fd()).chain([self.listener.as_fd()])
    }

    pub fn admit(&mut self) -> io::Result<Option<Socket>> {
        for _ in 0..MOST_CALLERS {
            match self.listener.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) {
                Ok((socket, _)) => {
                    self.callers.push_back(Caller { socket, said: [0; HELLO_BYTES], len: 0 });
                }
                Err(error) if is_exhaustion(&error) => return Err(error),
                // Nobody is waiting, or a caller has left already.
                Err(_) => break,
            }
        }
        for _ in 0..self.callers.len() {
            let Some(mut caller) = self.callers.pop_front() else { break };
            let rest = &mut caller.said[caller.len..];
            match rustix::net::recv(&caller.socket, rest, RecvFlags::empty()) {
                Ok((0, _)) => continue,
                Ok((len, _)) => caller.len += len,
                Err(Errno::AGAIN) => {}
                Err(_) => continue,
            }
            if caller.len < HELLO_BYTES {
                self.callers.push_back(caller);
            } else if Hello(caller.said) == self.hello {
                return Ok(Some(caller.socket));
            }
        }
        self.callers.drain(..self.callers.len().saturating_sub(MOST_CALLERS));
        Ok(None)
    }
}

/// `address` with another port. An IPv6 scope is kept.
pub(super) fn with_port(mut address: SocketAddr, port: u16) -> SocketAddr {
    address.set_port(port);
    address
}

/// An accepted socket inherits these options from its listener.
fn open_socket(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    // Shares a pinned port with other links, and with what an earlier job left in TIME_WAIT.
    socket.set_reuse_address(true)?;
    socket.set_tcp_nodelay(true)?;
    Ok(socket)
}

pub(super) fn is_exhaustion(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM))
}
