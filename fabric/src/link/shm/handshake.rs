//! Brings two processes from a conversation to a shared arena and a socket.
//!
//! The leader listens on an abstract Unix socket, which leaves no file behind but which any local
//! process can call, so it admits only the caller that shows the token it sent over the
//! conversation. Each packet is sent before the conversation announces it: only the conversation
//! is ever waited for, within its deadline.

use std::os::fd::{AsFd, OwnedFd};

use outrigger_core::link::Geometry;
use rustix::fs::MemfdFlags;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{PidfdFlags, getpid, pidfd_open};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};

use super::arena::Arena;
use super::socket::{self, Socket, Words};
use crate::memory::mapping::{explain, sealed_file, sealed_len};
use crate::{Context, Conversation, Error, ErrorKind, Result};

const BACKLOG: i32 = 64;
const SOCKET_FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

#[derive(Debug, Serialize, Deserialize)]
struct Invitation {
    name: u64,
    token: Words,
    segment_bytes: usize,
    window: usize,
}

pub(super) async fn lead(talk: &mut Conversation, geometry: Geometry) -> Result<(Arena, Socket)> {
    let invitation = Invitation {
        name: random()?,
        token: [random()?, random()?],
        segment_bytes: geometry.segment_bytes(),
        window: geometry.window(),
    };
    let listener = listen(invitation.name).context(ErrorKind::System, "cannot listen locally")?;
    talk.send(&invitation)?;
    let file = sealed_file("outrigger-link", Arena::file_bytes(geometry), MemfdFlags::empty());
    let own_process = own_process();
    talk.hear::<()>().await?;

    let (file, own_process) = (file?, own_process?);
    let arena = explain(Arena::map(file.as_fd(), geometry, true), "cannot map a link's memory")?;
    let (socket, process) =
        admit(&listener, invitation.token).context(ErrorKind::Connect, "the peer did not call")?;
    socket::send(&socket, invitation.token, Some(file.as_fd()))
        .and_then(|()| {
            socket::send(&socket, invitation.token, own_process.as_ref().map(AsFd::as_fd))
        })
        .context(ErrorKind::Connect, "cannot pass a link's memory to the peer")?;
    let socket = watch(socket, process)?;
    talk.send(&())?;
    talk.hear::<()>().await?;
    Ok((arena, socket))
}

pub(super) async fn follow(talk: &mut Conversation, geometry: Geometry) -> Result<(Arena, Socket)> {
    let Invitation { name, token, segment_bytes, window } = talk.hear().await?;
    if (segment_bytes, window) != (geometry.segment_bytes(), geometry.window()) {
        let (our_window, our_bytes) = (geometry.window(), geometry.segment_bytes());
        let message = format!(
            "one end of a link has {window} segments of {segment_bytes} bytes, and the other \
             {our_window} of {our_bytes}"
        );
        return Err(Error::new(ErrorKind::Mismatch, message));
    }
    let socket = call(name, token, own_process()?).context(
        ErrorKind::Connect,
        "cannot reach the peer's Unix socket (shared memory needs one host and network namespace)",
    )?;
    talk.send(&())?;
    talk.hear::<()>().await?;

    let receive =
        || socket::receive(&socket).context(ErrorKind::Connect, "the peer sent no memory");
    let ((_, file), (_, process)) = (receive()?, receive()?);
    let file = file.filter(|file| sealed_len(file.as_fd()) == Some(Arena::file_bytes(geometry)));
    let file = file.ok_or_else(|| {
        Error::new(ErrorKind::Protocol, "the peer's link memory is unsealed or of the wrong size")
    })?;
    let arena = explain(Arena::map(file.as_fd(), geometry, false), "cannot map a link's memory")?;
    let socket = watch(socket, process)?;
    talk.send(&())?;
    Ok((arena, socket))
}

pub(super) fn random() -> Result<u64> {
    let mut bytes = [0; 8];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .context(ErrorKind::System, "cannot get random bytes")?;
    Ok(u64::from_ne_bytes(bytes))
}

/// This process's pidfd, if the kernel has them and allows them.
fn own_process() -> Result<Option<OwnedFd>> {
    match pidfd_open(getpid(), PidfdFlags::empty()) {
        Err(Errno::NOSYS | Errno::PERM | Errno::NODEV) => Ok(None),
        result => result.map(Some).context(ErrorKind::System, "cannot open a pidfd"),
    }
}

fn watch(socket: OwnedFd, process: Option<OwnedFd>) -> Result<Socket> {
    Socket::new(socket, process).context(ErrorKind::System, "cannot watch a link's socket")
}

fn open(name: u64) -> rustix::io::Result<(OwnedFd, SocketAddrUnix)> {
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SOCKET_FLAGS, None)?;
    Ok((socket, SocketAddrUnix::new_abstract_name(format!("outrigger-{name:016x}").as_bytes())?))
}

fn listen(name: u64) -> rustix::io::Result<OwnedFd> {
    let (listener, address) = open(name)?;
    net::bind(&listener, &address)?;
    net::listen(&listener, BACKLOG)?;
    Ok(listener)
}

fn call(name: u64, token: Words, own_process: Option<OwnedFd>) -> rustix::io::Result<OwnedFd> {
    let (socket, address) = open(name)?;
    net::connect(&socket, &address)?;
    socket::send(&socket, token, own_process.as_ref().map(AsFd::as_fd))?;
    Ok(socket)
}

/// Finds the caller with the token among those waiting. Returns its socket and pidfd.
fn admit(listener: &OwnedFd, token: Words) -> rustix::io::Result<(OwnedFd, Option<OwnedFd>)> {
    for _ in 0..=BACKLOG {
        let caller = net::accept_with(listener, SOCKET_FLAGS)?;
        match socket::receive(&caller) {
            Ok((shown, process)) if shown == token => return Ok((caller, process)),
            Err(Errno::MFILE) => return Err(Errno::MFILE),
            _ => {}
        }
    }
    Err(Errno::AGAIN)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_caller_with_the_token_is_admitted() {
        let (name, token) = (random().unwrap(), [1, 2]);
        let listener = listen(name).unwrap();
        let (silent, address) = open(name).unwrap();
        net::connect(&silent, &address).unwrap();
        let _wrong = call(name, [1, 3], None).unwrap();
        let right = call(name, token, None).unwrap();

        let (admitted, _) = admit(&listener, token).unwrap();
        socket::send(&admitted, [7, 7], None).unwrap();
        assert_eq!(socket::receive(&right).unwrap().0, [7, 7]);
        assert_eq!(admit(&listener, token).err(), Some(Errno::AGAIN));
    }
}
