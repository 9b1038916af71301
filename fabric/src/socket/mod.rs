//! Non-blocking sockets, as control connections and links both need them.

mod uninherited;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, AsRawFd};

use rustix::io::Errno;
use rustix::net::{SendFlags, send};
use socket2::{Domain, Socket, Type};

pub use self::uninherited::Uninherited;
use crate::{Context, ErrorKind, Result};

/// Every address, in both families where the machine has IPv6.
pub const EVERYWHERE: Ipv6Addr = Ipv6Addr::UNSPECIFIED;

pub fn open(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    // Otherwise a connection that has closed keeps its port from later sockets for a minute.
    socket.set_reuse_address(true)?;
    Ok(socket)
}

/// Binds a socket that is to connect. A port of 0 is chosen only then, so that it can serve many
/// peers: to search for a wholly free one takes milliseconds on a host with a thousand ranks.
pub fn bind_source(socket: &Socket, source: SocketAddr) -> io::Result<()> {
    set_flag(socket, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, true);
    socket.bind(&source.into())
}

/// Sets an option that nothing depends on, so a failure is ignored.
#[allow(unsafe_code)]
pub fn set_flag(socket: &Socket, level: libc::c_int, option: libc::c_int, on: bool) {
    let on = libc::c_int::from(on);
    let (fd, len) = (socket.as_raw_fd(), size_of_val(&on) as libc::socklen_t);
    // SAFETY: the option is one int, which the kernel only reads.
    unsafe { libc::setsockopt(fd, level, option, (&raw const on).cast(), len) };
}

/// Starts to connect a socket from [`open`]. It becomes writable when that has succeeded or failed.
pub fn connect(socket: &Socket, target: SocketAddr) -> io::Result<()> {
    match socket.connect(&target.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        // With nobody listening, the kernel may pick the target's own port and connect it to itself.
        _ if socket.local_addr()?.as_socket() == Some(target) => {
            Err(io::ErrorKind::ConnectionRefused.into())
        }
        _ => Ok(()),
    }
}

/// A non-blocking listener at `address`, and the address with the port that it got.
pub fn listen(address: SocketAddr) -> io::Result<(Socket, SocketAddr)> {
    let is_everywhere = address.ip() == EVERYWHERE;
    let socket = match open(address) {
        Err(error) if is_everywhere && error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {
            return listen((Ipv4Addr::UNSPECIFIED, address.port()).into());
        }
        socket => socket?,
    };
    if is_everywhere {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    // The kernel lowers the backlog to `somaxconn`.
    socket.listen(i32::MAX)?;
    let address = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::Unsupported)?;
    Ok((socket, address))
}

/// Whether `ip` is known not to be this machine's, as the outer address of a NAT is not.
pub fn is_foreign(ip: IpAddr) -> bool {
    let address = SocketAddr::new(ip, 0);
    let bound = open(address).and_then(|socket| bind_source(&socket, address));
    bound.is_err_and(|error| error.kind() == io::ErrorKind::AddrNotAvailable)
}

/// Whether a connection with these ends stays inside this machine.
pub fn is_within_host(local: SocketAddr, peer: SocketAddr) -> bool {
    local.ip() == peer.ip() || peer.ip().is_loopback()
}

/// Sends as much of `bytes` as the socket has room for, without blocking. Returns how much that was.
pub fn send_some(socket: impl AsFd, bytes: &[u8]) -> io::Result<usize> {
    match send(socket, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
        Err(Errno::AGAIN) => Ok(0),
        sent => Ok(sent?),
    }
}

/// Whether `accept` failed for want of descriptors or memory, and not because a client left.
pub fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM))
}

/// The addresses of `host`, which is a name or an address. It blocks while a name server answers.
pub fn resolve(host: &str, port: u16) -> Result<Vec<SocketAddr>> {
    let found = (host, port).to_socket_addrs();
    Ok(found.context(ErrorKind::Connect, format_args!("cannot resolve {host}"))?.collect())
}

/// The process at the other end of a Unix socket. Its id is 0 if it is outside this one's PID namespace.
#[allow(unsafe_code)]
pub fn credentials(socket: impl AsFd) -> io::Result<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let (fd, mut len) = (socket.as_fd().as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
    let (level, option) = (libc::SOL_SOCKET, libc::SO_PEERCRED);
    // SAFETY: the kernel writes at most `len` bytes. rustix's type for them cannot hold an id of 0.
    match unsafe { libc::getsockopt(fd, level, option, (&raw mut peer).cast(), &mut len) } {
        0 => Ok(peer),
        _ => Err(io::Error::last_os_error()),
    }
}
