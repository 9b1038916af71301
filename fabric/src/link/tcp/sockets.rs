//! Moves bytes between a link's sockets and its [`Stream`].
//!
//! A set of connections has a bit for each.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use outrigger_core::lanes::failover::Cause;
use outrigger_core::lanes::members;
use outrigger_core::link::LinkError;
use outrigger_core::stream::Stream;
use outrigger_core::timing::Nanos;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use socket2::Socket;

use super::batch::{Batch, Direction, Outcome};
use super::plan::ConnectionPlan;
use crate::link::{LinkStats, system_error};

/// Reads from different connections add up.
#[derive(Clone, Copy, Default, derive_more::Add)]
pub(super) struct Reads {
    pub bytes: usize,
    /// The connections that may have more.
    pub readable: u64,
}

pub(super) struct Sockets {
    /// By connection. One that is down has none.
    pub open: Vec<Option<Socket>>,
    /// It is level-triggered, so it is readable exactly while a poll has work to do.
    pub epoll: OwnedFd,
    /// Whether the only connection has been [taken out](Sockets::unwatch) of that set.
    is_unwatched: bool,
    batch: Batch,
    /// All but the lanes and the copied bytes. An operation that moved bytes is a completion.
    pub stats: LinkStats,
    /// The connections that took less than they were given, and that epoll watches for room.
    pub blocked: u64,
    /// The connections that this end has reopened and that have brought nothing yet. On them the
    /// peer's kernel may acknowledge bytes that its program never takes.
    pub unconfirmed: u64,
    is_within_host: bool,
    /// Whether something has happened that no poll of the link has reported.
    pub has_progress: bool,
}

impl Sockets {
    pub fn new(plan: &ConnectionPlan, may_use_ring: bool) -> io::Result<Self> {
        Ok(Self {
            open: plan.roles.iter().map(|_| None).collect(),
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            is_unwatched: false,
            batch: Batch::new(plan.roles.len(), may_use_ring),
            stats: LinkStats::default(),
            blocked: 0,
            unconfirmed: 0,
            is_within_host: plan.is_within_host(),
            has_progress: false,
        })
    }

    /// `is_confirmed` says whether the peer's program is known to have accepted the connection.
    pub fn insert(
        &mut self,
        connection: usize,
        socket: Socket,
        is_confirmed: bool,
    ) -> io::Result<()> {
        epoll::add(&self.epoll, &socket, EventData::new_u64(connection as u64), EventFlags::IN)?;
        if self.is_within_host {
            // Nothing is congested inside one host, and the pacing of BBR costs a timer for each
            // packet. Reno is always there, and a refusal only costs speed.
            let _ = socket.set_tcp_congestion(b"reno");
        }
        self.open[connection] = Some(socket);
        self.unconfirmed |= u64::from(!is_confirmed) << connection;
        Ok(())
    }

    pub fn remove(&mut self, connection: usize) -> Option<Socket> {
        let socket = self.open[connection].take()?;
        // Closing alone would leave it in the set while a forked child has it too.
        let _ = epoll::delete(&self.epoll, &socket);
        self.is_unwatched = false;
        self.blocked &= !(1 << connection);
        self.unconfirmed &= !(1 << connection);
        Some(socket)
    }

    /// Takes a link's only connection out of epoll, which costs each arriving packet half a microsecond.
    /// One that waits for room stays.
    pub fn unwatch(&mut self) {
        if let ([Some(socket)], 0, false) = (&self.open[..], self.blocked, self.is_unwatched) {
            self.is_unwatched = epoll::delete(&self.epoll, socket).is_ok();
        }
    }

    /// Puts it back. Bytes that have come meanwhile make the set readable.
    pub fn watch(&mut self) -> Result<(), LinkError> {
        if let (true, [Some(socket)]) = (std::mem::take(&mut self.is_unwatched), &self.open[..]) {
            epoll::add(&self.epoll, socket, EventData::new_u64(0), EventFlags::IN)
                .map_err(cannot_watch)?;
        }
        Ok(())
    }

    /// Asks epoll which connections are worth reading, and unblocks those that have room again.
    pub fn poll(&mut self) -> Result<u64, LinkError> {
        let mut events = [MaybeUninit::uninit(); u64::BITS as usize];
        let events = match epoll::wait(&self.epoll, &mut events, Some(&Timespec::default())) {
            Err(Errno::INTR) => return Ok(0),
            events => events.map_err(cannot_watch)?.0,
        };
        let (mut readable, mut writable) = (0, 0);
        for &mut epoll::Event { flags, data, .. } in events {
            readable |= u64::from(flags != EventFlags::OUT) << data.u64();
            writable |= u64::from(flags.contains(EventFlags::OUT)) << data.u64();
        }
        members(writable).try_for_each(|connection| self.set_blocked(connection, false))?;
        self.has_progress |= writable != 0;
        Ok(readable)
    }

    /// Reads once from each of `set`.
    pub fn read(&mut self, set: u64, stream: &mut Stream, now: Nanos) -> Result<Reads, LinkError> {
        self.stats.doorbells += self.batch.run_on(Direction::Receive, set, &self.open, stream)?;
        let mut reads = Reads::default();
        for index in 0..self.batch.len() {
            reads = reads + self.on_read(self.batch.outcome(index), stream, now)?;
        }
        Ok(reads)
    }

    /// Writes once to each connection that is writable. Returns false if none is.
    #[inline]
    pub fn write(&mut self, stream: &mut Stream) -> Result<bool, LinkError> {
        if self.writable(stream) == 0 {
            return Ok(false);
        }
        let set = self.prepare_writes(stream);
        self.stats.doorbells += self.batch.run_on(Direction::Send, set, &self.open, stream)?;
        for index in 0..self.batch.len() {
            self.on_write(self.batch.outcome(index), stream)?;
        }
        Ok(true)
    }

    /// The connections that have something to write, and room for it.
    #[inline]
    pub fn writable(&self, stream: &Stream) -> u64 {
        stream.outbox.pending() & stream.failover.working() & !self.blocked
    }

    /// Brings the records of the writable connections up to date, and returns those connections.
    pub fn prepare_writes(&self, stream: &mut Stream) -> u64 {
        let writable = self.writable(stream);
        members(writable).for_each(|connection| stream.prepare_write(connection));
        writable
    }

    pub fn on_read(
        &mut self,
        outcome: Outcome,
        stream: &mut Stream,
        now: Nanos,
    ) -> Result<Reads, LinkError> {
        let Outcome { connection, asked, moved } = self.count(outcome);
        match moved {
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(errno) => stream.failover.on_fault(connection, cause_of(errno)),
            Ok(0) => stream.failover.on_fault(connection, Cause::Ended),
            Ok(bytes) => {
                stream.on_read(connection, bytes, now)?;
                self.unconfirmed &= !(1 << connection);
                self.has_progress = true;
                return Ok(Reads { bytes, readable: u64::from(bytes == asked) << connection });
            }
        }
        Ok(Reads::default())
    }

    pub fn on_write(&mut self, outcome: Outcome, stream: &mut Stream) -> Result<(), LinkError> {
        let Outcome { connection, asked, moved } = self.count(outcome);
        match moved {
            Err(Errno::AGAIN | Errno::INTR) => self.set_blocked(connection, true)?,
            Err(errno) => stream.failover.on_fault(connection, cause_of(errno)),
            Ok(bytes) => {
                self.has_progress |= stream.outbox.advance(connection, bytes);
                if bytes < asked {
                    self.set_blocked(connection, true)?;
                }
            }
        }
        Ok(())
    }

    fn count(&mut self, outcome: Outcome) -> Outcome {
        self.stats.work_requests += 1;
        self.stats.completions += u64::from(matches!(outcome.moved, Ok(1..)));
        outcome
    }

    fn set_blocked(&mut self, connection: usize, is_blocked: bool) -> Result<(), LinkError> {
        self.watch()?;
        let Some(socket) = &self.open[connection] else { return Ok(()) };
        self.blocked = self.blocked & !(1 << connection) | u64::from(is_blocked) << connection;
        let events = if is_blocked { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
        epoll::modify(&self.epoll, socket, EventData::new_u64(connection as u64), events)
            .map_err(cannot_watch)
    }
}

fn cause_of(errno: Errno) -> Cause {
    match errno {
        // A reset that follows the end of the stream is reported as a broken pipe.
        Errno::PIPE => Cause::Ended,
        Errno::CONNRESET => Cause::Reset,
        Errno::TIMEDOUT => Cause::Failed("the connection timed out"),
        Errno::HOSTUNREACH | Errno::NETUNREACH => Cause::Failed("the peer is unreachable"),
        Errno::FAULT => Cause::Failed("a buffer is not valid memory"),
        _ => Cause::Failed("its socket failed"),
    }
}

fn cannot_watch(errno: Errno) -> LinkError {
    system_error("cannot watch a TCP lane", errno)
}
