//! Makes a link in one round trip on a Unix socket, which then stays with the link.
//!
//! ```text
//! client                                                                  listener
//!    ── its id, the geometry, the token; the arena, context file and pidfd ──▶
//!    ◀─────────────────────────────────── the context file and pidfd ─────────
//! ```
//!
//! The files travel as `SCM_RIGHTS`. Each is checked for seals before it is mapped, so that the
//! peer cannot cause a SIGBUS by shrinking it. A listener declines by closing the socket.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use outrigger_core::link::Geometry;
use rustix::fs::MemfdFlags;
use rustix::io::Errno;
use rustix::net::sockopt::socket_peercred;
use rustix::process::geteuid;

use super::arena::Arena;
use super::context::{FIRST_BYTES, PeerFile};
use super::link::ShmLink;
use super::listener::{Address, Request};
use super::socket::{self, Socket};
use crate::link::{DrivenLink, LinkSpec};
use crate::memory::mapping::{explain, sealed_file, sealed_len};
use crate::{Context, Error, ErrorKind, Result};

const CANNOT_MAP: &str = "cannot map a link's memory";

pub enum Step {
    Open(Box<dyn DrivenLink>),
    /// Advance it when its descriptor is readable.
    Waiting(Handshake),
    /// Advance it after a pause. `ulimit -n` also limits the descriptors that all of a user's
    /// processes have sent and not yet received, and no event tells when there is room.
    Blocked(Handshake),
    /// The other end declined, failed or died.
    HungUp,
}

/// One end of a link that is being set up. It never blocks, so one thread can run any number.
#[derive(Debug)]
pub struct Handshake {
    spec: LinkSpec,
    socket: OwnedFd,
    arena: Arena,
    stage: Stage,
}

#[derive(Debug)]
enum Stage {
    Request { words: [u64; 6], arena: OwnedFd },
    AwaitReply,
    Reply { remote: PeerFile, process: Option<OwnedFd> },
}

impl Handshake {
    /// The error for one that is still [blocked](Step::Blocked) at its deadline.
    pub(crate) fn blocked_too_long() -> Error {
        let message = "this user has too many descriptors in flight; raise `ulimit -n`";
        Error::new(ErrorKind::System, message)
    }

    /// Connects to the listener at `address`, and names itself by the words `client`.
    pub fn connect(address: &Address, client: [u64; 2], spec: &LinkSpec) -> Result<Self> {
        let (segment_bytes, depth) = (spec.geometry.segment_bytes(), spec.geometry.window());
        spec.context.shm.local()?;
        let file = sealed_file("outrigger-link", Arena::file_bytes(depth), MemfdFlags::empty())?;
        let arena = explain(Arena::map(file.as_fd(), depth, false), CANNOT_MAP)?;
        let socket = address.connect().context(
            ErrorKind::Connect,
            "cannot reach the peer's Unix socket (shared memory needs one host and network namespace)",
        )?;
        let [a, b] = address.token;
        let words = [client[0], client[1], segment_bytes as u64, depth as u64, a, b];
        Ok(Self { spec: spec.clone(), socket, arena, stage: Stage::Request { words, arena: file } })
    }

    /// Whether the other end runs as this user. Anyone can take the name of a listener that has
    /// gone, so a client whose address is not fresh asks this before it advances, which gives
    /// memory away.
    pub fn is_same_user(&self) -> bool {
        socket_peercred(&self.socket).is_ok_and(|peer| peer.uid == geteuid())
    }

    pub fn accept(request: Request, spec: &LinkSpec) -> Result<Self> {
        let Request { segment_bytes, depth, socket, files, .. } = request;
        check_geometry(segment_bytes, depth, spec.geometry)?;
        spec.context.shm.local()?;
        let (depth, mut files) = (spec.geometry.window(), files.into_iter());
        let (file, _) = sealed(files.next(), Arena::file_bytes(depth))?;
        let arena = explain(Arena::map(file.as_fd(), depth, true), CANNOT_MAP)?;
        let stage = Stage::Reply { remote: map_context(files.next())?, process: files.next() };
        Ok(Self { spec: spec.clone(), socket, arena, stage })
    }

    pub fn advance(mut self) -> Result<Step> {
        let ours = self.spec.context.shm.local()?.files();
        let sent = match &self.stage {
            Stage::AwaitReply => {
                drop(ours);
                return self.take_reply();
            }
            Stage::Request { words, arena } => {
                let files = Vec::from_iter([arena.as_fd()].into_iter().chain(ours));
                socket::send(&self.socket, *words, &files)
            }
            Stage::Reply { .. } => socket::send(&self.socket, [0], &Vec::from_iter(ours)),
        };
        match sent {
            Err(Errno::TOOMANYREFS) => return Ok(Step::Blocked(self)),
            Err(Errno::PIPE | Errno::CONNRESET) => return Ok(Step::HungUp),
            sent => sent.context(ErrorKind::Connect, "cannot pass memory to the peer")?,
        }
        match std::mem::replace(&mut self.stage, Stage::AwaitReply) {
            Stage::Reply { remote, process } => self.open(remote, process),
            _ => Ok(Step::Waiting(self)),
        }
    }

    fn take_reply(self) -> Result<Step> {
        let (_, files) = match socket::receive::<1>(&self.socket) {
            Err(Errno::AGAIN) => return Ok(Step::Waiting(self)),
            Err(Errno::PIPE) => return Ok(Step::HungUp),
            packet => packet.context(ErrorKind::System, "cannot take the peer's memory")?,
        };
        let mut files = files.into_iter();
        self.open(map_context(files.next())?, files.next())
    }

    fn open(self, remote: PeerFile, process: Option<OwnedFd>) -> Result<Step> {
        let socket = Socket::new(self.socket, process);
        Ok(Step::Open(Box::new(ShmLink::new(&self.spec, self.arena, remote, socket)?)))
    }
}

impl AsFd for Handshake {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn check_geometry(segment_bytes: u64, depth: u64, ours: Geometry) -> Result<()> {
    let (our_depth, our_bytes) = (ours.window() as u64, ours.segment_bytes() as u64);
    if (segment_bytes, depth) == (our_bytes, our_depth) {
        return Ok(());
    }
    let message = format!(
        "one end of a link has {our_depth} segments of {our_bytes} bytes, and the other {depth} \
         of {segment_bytes}"
    );
    Err(Error::new(ErrorKind::Mismatch, message))
}

fn map_context(file: Option<OwnedFd>) -> Result<PeerFile> {
    let (file, len) = sealed(file, FIRST_BYTES)?;
    explain(PeerFile::map(file.as_fd(), len), CANNOT_MAP)
}

/// A peer's file and its length, if that can never be less than `least`. Only what is used of it is
/// mapped, so it cannot be too long.
fn sealed(file: Option<OwnedFd>, least: usize) -> Result<(OwnedFd, usize)> {
    let len = file.as_ref().and_then(|file| sealed_len(file.as_fd())).filter(|&len| len >= least);
    let unsealed = "the peer's link memory is unsealed or too short";
    file.zip(len).ok_or_else(|| Error::new(ErrorKind::Protocol, unsealed))
}
