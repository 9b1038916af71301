use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use outrigger_core::wire::{MAGIC, VERSION};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Context, Error, ErrorKind, Result};

const PREFIX_BYTES: usize = 10;

/// Blocking set-up talk over TCP, all of it within one deadline.
///
/// A message is the magic, the wire version (2 bytes), a length (4 bytes) and that much JSON, which
/// holds either a value or the error that made the other side give up.
#[derive(Debug)]
pub struct Conversation {
    stream: TcpStream,
    local: SocketAddr,
    peer: SocketAddr,
    deadline: Instant,
    limit_bytes: usize,
}

impl Conversation {
    /// The longest message accepted until [`Conversation::set_limit`] says otherwise.
    pub const DEFAULT_LIMIT_BYTES: usize = 64 << 10;

    /// Talks over a connected, blocking stream.
    pub fn new(stream: TcpStream, deadline: Instant) -> Result<Self> {
        let ends =
            stream.set_nodelay(true).and_then(|()| Ok((stream.local_addr()?, stream.peer_addr()?)));
        let (local, peer) = ends.context(ErrorKind::Connect, "the connection closed at once")?;
        let plain = |end: SocketAddr| match end.ip().to_canonical() {
            ip if ip.is_ipv4() => SocketAddr::new(ip, end.port()),
            _ => end,
        };
        let limit_bytes = Self::DEFAULT_LIMIT_BYTES;
        Ok(Self { stream, local: plain(local), peer: plain(peer), deadline, limit_bytes })
    }

    /// This end's address, never IPv4-mapped.
    pub fn local(&self) -> SocketAddr {
        self.local
    }

    /// The other end's address, never IPv4-mapped.
    pub fn peer(&self) -> SocketAddr {
        self.peer
    }

    /// When the talk must be over.
    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    /// Moves the deadline.
    pub fn set_deadline(&mut self, deadline: Instant) {
        self.deadline = deadline;
    }

    /// Changes the longest message accepted, for a peer that has proved itself.
    pub fn set_limit(&mut self, limit_bytes: usize) {
        self.limit_bytes = limit_bytes;
    }

    /// The stream, to wait on or shut down.
    pub fn stream(&self) -> &TcpStream {
        &self.stream
    }

    /// Ends the talk and keeps the stream. No byte past the last message has been read.
    pub fn into_stream(self) -> TcpStream {
        self.stream
    }

    /// Sends a value.
    pub fn send<T: Serialize>(&mut self, value: &T) -> Result<()> {
        self.write(&Ok(value))
    }

    /// Tells the other side why this one gives up: its next `receive` fails with `error`.
    pub fn refuse(&mut self, error: &Error) {
        // The caller has an error to report already.
        let _ = self.write::<()>(&Err(error));
    }

    /// Receives a value.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut prefix = [0; PREFIX_BYTES];
        self.fill(&mut prefix)?;
        let [magic @ .., v0, v1, l0, l1, l2, l3] = prefix;
        if magic != MAGIC {
            return Err(self.broke("does not speak Outrigger's protocol"));
        }
        let version = u16::from_le_bytes([v0, v1]);
        if version != VERSION {
            return Err(
                self.broke(&format!("speaks wire version {version}, and this build {VERSION}"))
            );
        }
        let len = u32::from_le_bytes([l0, l1, l2, l3]) as usize;
        if len > self.limit_bytes {
            return Err(
                self.broke(&format!("sent {len} bytes, past the limit of {}", self.limit_bytes))
            );
        }
        let mut body = vec![0; len];
        self.fill(&mut body)?;
        serde_json::from_slice::<Result<T>>(&body)
            .map_err(|error| self.broke(&format!("sent a malformed message ({error})")))?
    }

    /// Sends `value` and receives the other side's.
    pub fn exchange<T: Serialize + DeserializeOwned>(&mut self, value: &T) -> Result<T> {
        self.send(value)?;
        self.receive()
    }

    fn write<T: Serialize>(&mut self, message: &Result<&T, &Error>) -> Result<()> {
        let mut bytes = [&MAGIC[..], &VERSION.to_le_bytes(), &[0; 4]].concat();
        serde_json::to_writer(&mut bytes, message)
            .context(ErrorKind::System, "cannot encode a message")?;
        let len = (bytes.len() - PREFIX_BYTES) as u32;
        bytes[PREFIX_BYTES - 4..PREFIX_BYTES].copy_from_slice(&len.to_le_bytes());
        self.transfer(bytes.len(), |mut stream, done, left| {
            stream.set_write_timeout(Some(left))?;
            stream.write(&bytes[done..])
        })
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.transfer(bytes.len(), |mut stream, done, left| {
            stream.set_read_timeout(Some(left))?;
            stream.read(&mut bytes[done..])
        })
    }

    /// Repeats `step` until `len` bytes have moved. A peer that trickles still meets the deadline.
    fn transfer(
        &self,
        len: usize,
        mut step: impl FnMut(&TcpStream, usize, Duration) -> io::Result<usize>,
    ) -> Result<()> {
        let (peer, mut done) = (self.peer, 0);
        while done < len {
            let left = self.deadline.saturating_duration_since(Instant::now());
            if left.is_zero() {
                return Err(Error::new(
                    ErrorKind::Timeout,
                    format!("{peer} did not answer in time"),
                ));
            }
            match step(&self.stream, done, left) {
                Ok(0) => {
                    return Err(Error::new(
                        ErrorKind::PeerLost,
                        format!("{peer} closed the connection"),
                    ));
                }
                Ok(moved) => done += moved,
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::Interrupted | io::ErrorKind::WouldBlock
                    ) => {}
                Err(error) => {
                    return Err(error).context(ErrorKind::PeerLost, format_args!("lost {peer}"));
                }
            }
        }
        Ok(())
    }

    fn broke(&self, what: &str) -> Error {
        Error::new(ErrorKind::Protocol, format_args!("{} {what}", self.peer))
    }
}
