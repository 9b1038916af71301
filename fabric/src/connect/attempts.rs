//! Connecting to a listener that may be at any of several addresses, or not be up yet.
//!
//! The addresses are tried in order, as in Happy Eyeballs (RFC 8305). An attempt that gets no
//! answer stays open while the next address is tried, so a dead address costs a moment and not the
//! whole timeout. The first greeting from the right listener wins.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use rustix::event::PollFlags;
use serde_json::value::RawValue;
use smart_default::SmartDefault;

use super::Key;
use super::handshake::{self, Greeting};
use crate::control_connection::Ending;
use crate::task::{readable, ready};
use crate::timeouts::{CONNECT_STAGGER, backoff, never};
use crate::{Context, ControlConnection, Error, ErrorKind, Result, socket};

/// Why an address did not lead to the listener, from least to most informative.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Failure {
    Unreachable,
    Refused,
    /// The connection was made, and dropped by a listener that is full or closing.
    Closed,
    NotYet,
    OtherProgram,
    /// Another job's listener, or another daemon, answered.
    OtherListener,
    NoDescriptors,
    OtherVersion,
}

struct Attempt {
    target: SocketAddr,
    stream: TcpStream,
    since: Instant,
}

#[derive(SmartDefault)]
pub struct Attempts<'a> {
    #[default(never())]
    deadline: Instant,
    /// The id that the listener must greet with, if any.
    pub expected: Option<u64>,
    /// The local addresses to connect from. One is used if it alone suits the target.
    pub sources: &'a [IpAddr],
    /// Until then, a listener that is not there is taken to be still starting.
    #[default(Instant::now())]
    pub retry_until: Instant,
    /// More targets, for when some other program seems to hold one of the first.
    pub spares: Vec<SocketAddr>,
    /// Set once the listener has greeted, or something has accepted a connection and is silent.
    pub has_reached: Option<&'a AtomicBool>,
    untried: VecDeque<SocketAddr>,
    pending: Vec<Attempt>,
    /// The addresses to try again in the next round.
    again: Vec<SocketAddr>,
    #[default(Instant::now())]
    started: Instant,
    #[default(Instant::now())]
    next_attempt_at: Instant,
    worst: Option<(Failure, Error)>,
}

impl Attempts<'_> {
    /// Tries each of `targets` once, for any Outrigger listener.
    pub fn new(targets: Vec<SocketAddr>, deadline: Instant) -> Self {
        Self { deadline, untried: targets.into(), ..Self::default() }
    }

    /// The most informative reason for which an address has failed.
    pub fn failure(&self) -> Option<Failure> {
        self.worst.as_ref().map(|&(failure, _)| failure)
    }

    /// Reaches the listener, exchanges proofs of `key`, and tells it the connection's `purpose`.
    pub async fn connect(
        &mut self,
        key: &Key,
        purpose: impl Fn(&ControlConnection) -> Result<Box<RawValue>>,
    ) -> Result<ControlConnection> {
        loop {
            let (target, mut connection, greeting) = self.await_greeting().await?;
            let purpose = purpose(&connection)?;
            match handshake::introduce(&mut connection, &greeting, key, &purpose).await {
                Ok(true) => {
                    connection.limit_bytes = ControlConnection::DEFAULT_LIMIT_BYTES;
                    return Ok(connection);
                }
                Ok(false) => {
                    let late = format_args!("{target} answers, but was not ready in time");
                    self.record(target, (Failure::NotYet, Error::new(ErrorKind::Timeout, late)));
                }
                Err(error) if error.kind() == ErrorKind::PeerLost => {
                    self.record(target, (Failure::Closed, error));
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Waits for the listener's greeting. Fails with a timeout only if an address stayed silent.
    pub async fn await_greeting(&mut self) -> Result<(SocketAddr, ControlConnection, Greeting)> {
        loop {
            let now = Instant::now();
            let is_over =
                self.untried.is_empty() && self.pending.is_empty() && self.again.is_empty();
            if is_over || now >= self.deadline {
                return Err(self.final_error());
            }
            if now >= self.next_attempt_at {
                self.advance(now)?;
                continue;
            }
            let streams = Vec::from_iter(self.pending.iter().map(|it| it.stream.as_fd()));
            if let Some(index) =
                readable(&streams, Some(self.next_attempt_at.min(self.deadline))).await
            {
                let Attempt { target, stream, .. } = self.pending.remove(index);
                match self.read_greeting(target, stream).await {
                    Ok((connection, greeting)) => {
                        self.note_reached();
                        return Ok((target, connection, greeting));
                    }
                    Err(failure) => self.record(target, failure),
                }
            }
        }
    }

    /// Starts an attempt on the next address, or plans another round.
    fn advance(&mut self, now: Instant) -> Result<()> {
        if self.pending.iter().any(|attempt| attempt.stream.peer_addr().is_ok()) {
            self.note_reached();
            self.untried.extend(self.spares.drain(..));
        }
        let Some(target) = self.untried.pop_front() else {
            let pause = backoff(now - self.started);
            self.next_attempt_at =
                if self.again.is_empty() { now + CONNECT_STAGGER } else { now + pause };
            self.untried.extend(self.again.drain(..));
            return Ok(());
        };
        self.next_attempt_at = now + CONNECT_STAGGER;
        match self.start(target) {
            Ok(stream) => self.pending.push(Attempt { target, stream, since: now }),
            Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {
                return Err(error).context(ErrorKind::System, "cannot open a socket");
            }
            Err(error) => self.record(target, classify(target, &error)),
        }
        Ok(())
    }

    fn note_reached(&self) {
        self.has_reached.inspect(|flag| flag.store(true, Ordering::Relaxed));
    }

    fn start(&self, target: SocketAddr) -> io::Result<TcpStream> {
        let socket = socket::open(target)?;
        let kind = |ip: IpAddr| (ip.is_ipv4(), ip.is_loopback());
        let mut sources = self.sources.iter().filter(|&&source| kind(source) == kind(target.ip()));
        if let (Some(&source), None) = (sources.next(), sources.next()) {
            // Behind a NAT the published address is not this machine's, and the route decides.
            let _ = socket::bind_source(&socket, SocketAddr::new(source, 0));
        }
        socket::connect(&socket, target)?;
        socket.set_nonblocking(false)?;
        Ok(socket.into())
    }

    async fn read_greeting(
        &self,
        target: SocketAddr,
        stream: TcpStream,
    ) -> Result<(ControlConnection, Greeting), (Failure, Error)> {
        if let Ok(Some(error)) = stream.take_error() {
            return Err(classify(target, &error));
        }
        // A greeting comes in one packet, so a part of one is not worth a long wait.
        let deadline = Instant::now() + CONNECT_STAGGER;
        let connection = ControlConnection::new(stream, deadline);
        let mut connection = connection.map_err(|error| (Failure::Closed, error))?.uninherited();
        connection.limit_bytes = handshake::LIMIT_BYTES;
        let greeting: Greeting =
            connection.receive().await.map_err(|error| match error.kind() {
                _ if connection.ending == Some(Ending::OtherVersion) => {
                    connection.refuse(&error);
                    (Failure::OtherVersion, error)
                }
                ErrorKind::PeerLost => (Failure::Closed, error),
                ErrorKind::System => (Failure::NoDescriptors, error.during(target)),
                _ => (Failure::OtherProgram, error),
            })?;
        if self.expected.is_some_and(|id| id != greeting.id) {
            let reason = format!("a rank of another job connected from {}", connection.local.ip());
            connection.refuse(&Error::new(ErrorKind::Connect, reason));
            let error = format_args!("{target} belongs to another job or daemon");
            return Err((Failure::OtherListener, Error::new(ErrorKind::Connect, error)));
        }
        connection.deadline = self.deadline;
        Ok((connection, greeting))
    }

    fn record(&mut self, target: SocketAddr, (failure, error): (Failure, Error)) {
        self.next_attempt_at = Instant::now();
        if matches!(failure, Failure::OtherProgram | Failure::Closed) {
            self.untried.extend(self.spares.drain(..));
        }
        let is_there = matches!(failure, Failure::Closed | Failure::NotYet);
        if is_there || (failure < Failure::NoDescriptors && self.next_attempt_at < self.retry_until)
        {
            self.again.push(target);
        }
        // What a listener said before it went away is out of date.
        let outranks = |&(worst, _): &(Failure, _)| worst > failure && worst > Failure::NotYet;
        if !self.worst.as_ref().is_some_and(outranks) {
            self.worst = Some((failure, error));
        }
    }

    fn final_error(&self) -> Error {
        let silent = self.pending.first().filter(|it| {
            self.failure().is_none_or(|worst| {
                worst <= Failure::Closed && it.since.elapsed() >= CONNECT_STAGGER
            })
        });
        match (silent, &self.worst) {
            (Some(Attempt { target, .. }), _) => {
                Error::new(ErrorKind::Timeout, format_args!("{target} did not answer in time"))
            }
            (None, Some((_, error))) => error.clone(),
            (None, None) if self.untried.is_empty() => Error::new(
                ErrorKind::Connect,
                "it has no address that can be reached from this machine; set OUTRIGGER_ADDR",
            ),
            (None, None) => Error::new(ErrorKind::Timeout, "no time was left to connect"),
        }
    }
}

/// A bare TCP connection, to a server that is not Outrigger's or is not to be spoken to.
pub async fn reach(target: SocketAddr, deadline: Instant) -> io::Result<TcpStream> {
    let socket = socket::open(target)?;
    socket::connect(&socket, target)?;
    ready(&[(socket.as_fd(), PollFlags::OUT)], Some(deadline)).await;
    match socket.peer_addr() {
        Ok(_) => Ok(socket.into()),
        Err(_) => Err(socket.take_error()?.unwrap_or(io::ErrorKind::TimedOut.into())),
    }
}

fn classify(target: SocketAddr, error: &io::Error) -> (Failure, Error) {
    let failure = match error.kind() {
        io::ErrorKind::ConnectionRefused => Failure::Refused,
        io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe => Failure::Closed,
        _ => Failure::Unreachable,
    };
    (failure, Error::new(ErrorKind::Connect, format_args!("{target}: {error}")))
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpListener};
    use std::sync::Arc;
    use std::time::Duration;

    use super::*;
    use crate::connect::Listener;
    use crate::task::block_on;

    #[test]
    fn silent_and_mistaken_addresses_are_passed_over() {
        let anywhere = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
        let silent = TcpListener::bind(anywhere).unwrap();
        let [other, expected] = [(); 2].map(|()| Listener::open(anywhere, Arc::default()).unwrap());
        let targets = vec![silent.local_addr().unwrap(), other.local_addr(), expected.local_addr()];
        // Waiting out the silent address would leave no time for the rest.
        let deadline = Instant::now() + Duration::from_secs(30);
        let mut attempts = Attempts::new(targets, deadline);
        attempts.expected = Some(expected.address(None).listener);
        assert_eq!(block_on(attempts.await_greeting()).unwrap().0, expected.local_addr());
    }
}
