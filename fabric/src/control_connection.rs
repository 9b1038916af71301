//! The TCP connections on which processes set links up and report failures. They carry no
//! collective's data.
//!
//! ```text
//! magic (4 bytes) | wire version (2) | length (4) | JSON: {"Ok": value} or {"Err": error}
//! ```
//!
//! Either side can answer with an error in place of any message, so both learn why a set-up failed.

use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use outrigger_core::wire::{MAGIC, VERSION};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use crate::socket::{Uninherited, send_some};
use crate::task::{block_on, readable};
use crate::timeouts::{LAST_MESSAGE, never};
use crate::wait::sleep;
use crate::{Context, Error, ErrorKind, Result};

const PREFIX_BYTES: usize = 10;

/// A connection that carries typed messages. All its waits share one deadline.
#[derive(Debug)]
pub struct ControlConnection {
    /// Before `stream`, so that it is dropped while that is open.
    uninherited: Option<Uninherited<()>>,
    stream: TcpStream,
    /// Neither address is ever IPv4-mapped.
    pub local: SocketAddr,
    pub peer: SocketAddr,
    /// Whether the other side is known to have connected to this one, and so to be able to.
    pub(crate) was_accepted: bool,
    /// Whether both ends are on one machine and have no use for it once their link is set up. It
    /// may then become that link's lane.
    pub(crate) may_become_lane: bool,
    pub deadline: Instant,
    /// The longest message accepted. Raise it only for a peer that has authenticated.
    pub limit_bytes: usize,
    /// Room for as much of the next message as is known to be due.
    incoming: Vec<u8>,
    /// How much of that has come.
    arrived: usize,
    /// Why no more messages can be received, where callers need more than the error's kind.
    pub(crate) ending: Option<Ending>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    /// The other side has sent its reason for giving up.
    Refused,
    OtherVersion,
    /// A read has found the end of the stream, as opposed to a reset.
    Closed,
}

impl ControlConnection {
    pub const DEFAULT_LIMIT_BYTES: usize = 64 << 10;

    /// Wraps a connected stream.
    pub fn new(stream: TcpStream, deadline: Instant) -> Result<Self> {
        let ends =
            stream.set_nodelay(true).and_then(|()| Ok((stream.local_addr()?, stream.peer_addr()?)));
        let (local, peer) = ends.context(ErrorKind::Connect, "the connection closed at once")?;
        let plain = |end: SocketAddr| match end.ip().to_canonical() {
            ip if ip.is_ipv4() => SocketAddr::new(ip, end.port()),
            _ => end,
        };
        Ok(Self::between(plain(local), plain(peer), stream, deadline))
    }

    fn between(local: SocketAddr, peer: SocketAddr, stream: TcpStream, deadline: Instant) -> Self {
        Self {
            uninherited: None,
            stream,
            local,
            peer,
            was_accepted: false,
            may_become_lane: false,
            deadline,
            limit_bytes: Self::DEFAULT_LIMIT_BYTES,
            incoming: Vec::new(),
            arrived: 0,
            ending: None,
        }
    }

    /// Keeps the socket out of forked children, which would hide its closing from the peer.
    pub(crate) fn uninherited(mut self) -> Self {
        self.uninherited.get_or_insert_with(|| Uninherited::new(self.stream.as_raw_fd(), ()));
        self
    }

    /// A second handle on the connection, with no deadline. No forked child inherits it.
    pub fn duplicate(&self) -> Result<Self> {
        let stream =
            self.stream.try_clone().context(ErrorKind::System, "cannot keep a connection")?;
        Ok(Self::between(self.local, self.peer, stream, never()).uninherited())
    }

    pub(crate) fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    /// When to give up on a lane that is given `timeout` from now. Half of the time until the
    /// deadline is held back, so that the peer learns which lane is dead instead of timing out.
    pub(crate) fn deadline_for_lane(&self, timeout: Duration) -> Instant {
        Instant::now() + timeout.min(self.time_left() / 2)
    }

    pub fn stream(&self) -> &TcpStream {
        &self.stream
    }

    /// Whether a peer that is only waiting has given up. Such a peer sends nothing else, so anything
    /// to read means that. It does not wait.
    pub fn has_hung_up(&self) -> bool {
        sleep([self.stream.as_fd()], Some(Instant::now()))[0]
    }

    /// Whether the other side has closed it after a whole message, so that none can have been lost.
    pub(crate) fn has_ended_in_order(&self) -> bool {
        self.ending == Some(Ending::Closed) && self.arrived == 0
    }

    /// Sends a value. It blocks only if the peer has left a socket's worth unread, so a task may call it.
    pub fn send<T: Serialize>(&mut self, value: &T) -> Result<()> {
        self.write(&Self::encode(value)?, self.check_time()?)
    }

    /// Tells the other side why this one gives up: its next `receive` fails with `error`.
    /// It does so even after the deadline, which may be the reason.
    pub fn refuse(&mut self, error: &Error) {
        // This side already has an error to report.
        let left = self.check_time().unwrap_or(LAST_MESSAGE);
        let _ = frame::<()>(&Err(error)).and_then(|bytes| self.write(&bytes, left));
    }

    /// Passes on the `outcome` of a link's set-up, and tells the other side if it is a failure.
    ///
    /// A peer that leaves half-way also closes the sockets that it had offered. That looks like a
    /// fault of the network, and is reported as the loss of the peer that it is.
    pub(crate) async fn finish_setup<T>(&mut self, outcome: Result<T>) -> Result<T> {
        let error = match outcome {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        self.deadline = Instant::now() + LAST_MESSAGE;
        self.refuse(&error);
        while error.kind() == ErrorKind::Connect && self.ending != Some(Ending::Refused) {
            match self.receive::<IgnoredAny>().await {
                Ok(_) if self.check_time().is_ok() => {}
                Err(_) if self.ending == Some(Ending::Refused) => break,
                Err(end) if end.kind() == ErrorKind::PeerLost => return Err(end),
                _ => break,
            }
        }
        Err(error)
    }

    /// Ends a set-up that failed with `error`, as the other side does, so that another can follow.
    /// Returns the error as `Ok` if both sides blame the network or the machine, and not a setting.
    ///
    /// Each side sends one error, and reads up to the other's.
    pub(crate) async fn restart_setup(&mut self, error: Error) -> Result<Error> {
        let allows_another =
            |it: &Error| matches!(it.kind(), ErrorKind::Connect | ErrorKind::System);
        if !allows_another(&error) {
            return self.finish_setup(Err(error)).await;
        }
        self.refuse(&error);
        while self.ending != Some(Ending::Refused) {
            match self.receive::<IgnoredAny>().await {
                Ok(_) => drop(self.check_time()?),
                Err(theirs) if self.ending == Some(Ending::Refused) && allows_another(&theirs) => {}
                Err(other) => return Err(other),
            }
        }
        self.ending = None;
        Ok(error)
    }

    pub fn receive_blocking<T: DeserializeOwned>(&mut self) -> Result<T> {
        block_on(self.receive())
    }

    /// Receives a value, in a [task](crate::task). A peer that trickles still meets the deadline.
    ///
    /// What has come is taken even after the deadline: this end may be the one that is late.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        loop {
            readable(&[self.stream.as_fd()], Some(self.deadline)).await;
            let left = self.check_time();
            if let Some(value) = self.try_receive()? {
                return Ok(value);
            }
            left?;
        }
    }

    /// Sends `value` and receives the other side's.
    pub async fn exchange<T: Serialize + DeserializeOwned>(&mut self, value: &T) -> Result<T> {
        self.send(value)?;
        self.receive().await
    }

    /// Takes in what has come of the next message, and no more. Returns its value once it is whole.
    pub fn try_receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        if !self.fill(PREFIX_BYTES)? {
            return Ok(None);
        }
        let len = self.announced_len()?;
        let Some(message) = self.try_receive_bytes(PREFIX_BYTES + len)? else { return Ok(None) };
        serde_json::from_slice::<Result<T>>(&message[PREFIX_BYTES..])
            .map_err(|error| self.violation(&format!("sent a malformed message ({error})")))?
            .inspect_err(|_| self.ending = Some(Ending::Refused))
            .map(Some)
    }

    /// The same for `len` bytes that have no prefix.
    pub(crate) fn try_receive_bytes(&mut self, len: usize) -> Result<Option<Vec<u8>>> {
        Ok(self.fill(len)?.then(|| {
            self.arrived = 0;
            std::mem::take(&mut self.incoming)
        }))
    }

    fn announced_len(&mut self) -> Result<usize> {
        let prefix: [u8; PREFIX_BYTES] = std::array::from_fn(|index| self.incoming[index]);
        let [magic @ .., v0, v1, l0, l1, l2, l3] = prefix;
        if magic != MAGIC {
            return Err(self.violation("does not speak Outrigger's protocol"));
        }
        let version = u16::from_le_bytes([v0, v1]);
        if version != VERSION {
            self.ending = Some(Ending::OtherVersion);
            return Err(self.violation(&format!(
                "speaks wire version {version}, and this build {VERSION}; \
                 upgrade all ranks and daemons together"
            )));
        }
        let len = u32::from_le_bytes([l0, l1, l2, l3]) as usize;
        let limit = self.limit_bytes;
        if len > limit {
            return Err(self.violation(&format!("sent {len} bytes, past the limit of {limit}")));
        }
        Ok(len)
    }

    /// Reads towards the first `len` bytes of the message. Returns whether they are all there.
    fn fill(&mut self, len: usize) -> Result<bool> {
        self.incoming.resize(len.max(self.incoming.len()), 0);
        while self.arrived < len {
            match recv(&self.stream, &mut self.incoming[self.arrived..len], RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN | Errno::INTR) => return Ok(false),
                Ok((0, _)) => {
                    self.ending.get_or_insert(Ending::Closed);
                    let closed = format!("{} closed the connection", self.peer);
                    return Err(Error::new(ErrorKind::PeerLost, closed));
                }
                read => self.arrived += self.unless_lost(read)?.0,
            }
        }
        Ok(true)
    }

    /// The message that holds `value`, for code that writes to the stream without blocking.
    pub fn encode<T: Serialize>(value: &T) -> Result<Vec<u8>> {
        frame(&Ok(value))
    }

    fn write(&self, mut rest: &[u8], mut left: Duration) -> Result<()> {
        loop {
            rest = &rest[self.unless_lost(send_some(&self.stream, rest))?..];
            if rest.is_empty() {
                return Ok(());
            }
            // An error is only an early waking.
            _ = poll(
                &mut [PollFd::new(&self.stream, PollFlags::OUT)],
                left.try_into().ok().as_ref(),
            );
            left = self.check_time()?;
        }
    }

    fn unless_lost<T>(&self, outcome: Result<T, impl Into<std::io::Error>>) -> Result<T> {
        outcome.context(ErrorKind::PeerLost, format_args!("lost {}", self.peer))
    }

    /// The time that is left, if any is.
    fn check_time(&self) -> Result<Duration> {
        let left = self.time_left();
        let late =
            || Error::new(ErrorKind::Timeout, format!("{} did not answer in time", self.peer));
        if left.is_zero() { Err(late()) } else { Ok(left) }
    }

    fn violation(&self, what: &str) -> Error {
        Error::new(ErrorKind::Protocol, format_args!("{} {what}", self.peer))
    }
}

fn frame<T: Serialize>(message: &Result<&T, &Error>) -> Result<Vec<u8>> {
    let json = serde_json::to_vec(message).context(ErrorKind::System, "cannot encode a message")?;
    Ok([&MAGIC[..], &VERSION.to_le_bytes(), &(json.len() as u32).to_le_bytes(), &json].concat())
}

#[cfg(test)]
mod tests;
