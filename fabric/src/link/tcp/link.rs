//! A TCP link as the engine and the worker see it.

#![allow(unsafe_code)]

use std::mem;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use memmap2::{MmapOptions, MmapRaw};
use outrigger_core::link::{Access, Incoming, Link, LinkError, Outgoing, RemoteKey, Sent, Ticket};
use outrigger_core::memory::View;
use outrigger_core::stream::{Inbox, Stream};
use outrigger_core::timing::{DRAIN_POLL_PERIOD, Nanos};
use socket2::Socket;

use super::batch::{Batch, Direction, Outcome};
use super::kernel::has_undelivered_bytes;
use super::plan::ConnectionPlan;
use super::recovery::Recovery;
use super::sockets::{Reads, Sockets};
use crate::link::{DrivenLink, LaneStats, LinkSpec, LinkStats, Transport};
use crate::{Context, ErrorKind, Result};

/// A poll stops reading after this much, so that it is used while it is still in the cache.
const POLL_BYTES: usize = 128 << 10;

pub(super) struct TcpLink {
    stream: Stream,
    _slots: MmapRaw,
    sockets: Sockets,
    recovery: Recovery,
    allows_io_uring: bool,
    /// The outcome of reads that a submitter has made ahead of the next poll.
    read_ahead: Option<Reads>,
    opened: Instant,
    /// When to ask again whether it is drained.
    drain_at: Option<Instant>,
    failure: Option<LinkError>,
}

impl TcpLink {
    pub fn new(
        spec: &LinkSpec,
        plan: ConnectionPlan,
        open: impl Iterator<Item = Socket>,
    ) -> Result<Self> {
        let (bytes, settings) = (Inbox::slot_bytes(spec.geometry), &spec.settings);
        let slots = MmapOptions::new().len(bytes).map_anon().map(MmapRaw::from);
        let slots =
            slots.context(ErrorKind::System, format_args!("cannot map {bytes} bytes of slots"))?;
        let view = View::private(slots.as_mut_ptr(), bytes);
        // SAFETY: the mapping is kept beside the stream.
        let stream = unsafe {
            Stream::new(spec.geometry, &plan.roles, settings.split_threshold_bytes, view)
        };
        let mut sockets = Sockets::new(&plan, settings.io_uring && stream.outbox.lanes().len() > 1)
            .context(ErrorKind::System, "cannot create an epoll set")?;
        for (connection, socket) in open.enumerate() {
            let inserted = sockets.insert(connection, socket, true);
            inserted.context(ErrorKind::System, "cannot watch a TCP lane")?;
        }
        Ok(Self {
            stream,
            _slots: slots,
            sockets,
            recovery: Recovery::new(plan),
            allows_io_uring: settings.io_uring,
            read_ahead: None,
            opened: Instant::now(),
            drain_at: None,
            failure: None,
        })
    }

    /// Whether a submitter may run its reads and writes. A link of several lanes has a ring of its own.
    pub fn may_share_ring(&self) -> bool {
        self.allows_io_uring && self.has_one_lane() && self.failure.is_none()
    }

    /// Adds to `batch` the first round of the next flush or poll.
    pub fn prepare(&mut self, direction: Direction, batch: &mut Batch) {
        self.attempt(|Self { stream, sockets, .. }| {
            let set = match direction {
                Direction::Send => {
                    stream.queue_ack(sockets.writable(stream));
                    sockets.prepare_writes(stream)
                }
                // A link that waits for room to write has to ask its own epoll set anyway.
                Direction::Receive if sockets.blocked != 0 => 0,
                Direction::Receive => stream.failover.working(),
            };
            batch.add(direction, set, &sockets.open, stream)
        });
    }

    /// Takes in an outcome of that round, and counts the `system_calls` against this link.
    pub fn finish(&mut self, direction: Direction, outcome: Outcome, system_calls: u64) {
        self.sockets.stats.doorbells += system_calls;
        self.attempt(|link| match direction {
            Direction::Send => link.sockets.on_write(outcome, &mut link.stream),
            Direction::Receive => {
                let now = link.now();
                let reads = link.sockets.on_read(outcome, &mut link.stream, now)?;
                link.read_ahead = Some(link.read_ahead.unwrap_or_default() + reads);
                Ok(())
            }
        });
    }

    fn has_one_lane(&self) -> bool {
        self.stream.outbox.lanes().len() == 1
    }

    /// A link of one lane has no use for the time, and does not read the clock, until that lane fails.
    fn now(&self) -> Nanos {
        let is_timeless = self.has_one_lane() && self.stream.failover.deadline().is_none();
        if is_timeless { 0 } else { self.opened.elapsed().as_nanos() as Nanos }
    }

    /// Returns whether anything has happened since the last poll.
    fn take_in(&mut self, is_readable: bool) -> bool {
        self.drain_at.take_if(|at| *at <= Instant::now());
        self.attempt(|link| link.receive(is_readable));
        mem::take(&mut self.sockets.has_progress)
    }

    /// Reads what has come, runs failover, and writes what that unblocked or queued. A descriptor
    /// that `is_readable` is left quiet.
    fn receive(&mut self, is_readable: bool) -> Result<(), LinkError> {
        let was_writable = self.sockets.writable(&self.stream);
        // Asking one socket for its bytes costs no more than asking epoll whether it has any. But a
        // connection that only sends becomes readable too if it breaks, and would end every sleep.
        let skips_epoll = self.has_one_lane()
            && self.sockets.blocked == 0
            && (!is_readable || self.sockets.open.len() == 1);
        let Reads { bytes: mut total, mut readable } = match self.read_ahead.take() {
            Some(reads) => reads,
            None if skips_epoll => Reads { bytes: 0, readable: self.stream.failover.receiving() },
            None => Reads { bytes: 0, readable: self.sockets.poll()? },
        };
        while readable != 0 && total < POLL_BYTES {
            let now = self.now();
            let reads = self.sockets.read(readable, &mut self.stream, now)?;
            (total, readable) = (total + reads.bytes, reads.readable);
        }
        self.recover()?;
        // The worker may sleep next, without a flush.
        if self.sockets.writable(&self.stream) & !was_writable != 0 {
            self.transmit()
        } else {
            Ok(())
        }
    }

    /// Writes until each connection has nothing left or no room.
    fn transmit(&mut self) -> Result<(), LinkError> {
        self.stream.queue_ack(self.sockets.writable(&self.stream));
        loop {
            while self.sockets.write(&mut self.stream)? {
                if !self.has_one_lane() {
                    self.stream.failover.on_send(self.now());
                }
            }
            // A write that failed has made failover due at once.
            if self.stream.failover.deadline() != Some(0) {
                return Ok(());
            }
            self.recover()?;
        }
    }

    fn recover(&mut self) -> Result<(), LinkError> {
        let Some(deadline) = self.stream.failover.deadline() else { return Ok(()) };
        let now = self.now();
        if now >= deadline {
            self.recovery.run(&mut self.stream, &mut self.sockets, now)?;
        }
        Ok(())
    }

    fn attempt(&mut self, step: impl FnOnce(&mut Self) -> Result<(), LinkError>) {
        if self.failure.is_none()
            && let Err(error) = step(self)
        {
            self.fail(error);
        }
    }

    /// Ends the link, and returns the first failure. Frames that have arrived can still be taken.
    fn fail(&mut self, error: LinkError) -> LinkError {
        for socket in (0..self.sockets.open.len()).filter_map(|it| self.sockets.remove(it)) {
            let _ = socket.shutdown(Shutdown::Write);
        }
        self.recovery.stop();
        self.sockets.has_progress |= self.failure.is_none();
        *self.failure.get_or_insert(error)
    }
}

// SAFETY: `peek` points into a slot that is not reused before `release`. Every length and offset
// from the peer is checked against its slot or window before the kernel is given it.
unsafe impl Link for TcpLink {
    unsafe fn send(&mut self, frame: Outgoing<'_>) -> Result<Sent, LinkError> {
        self.failure.map_or(Ok(()), Err)?;
        // SAFETY: the caller's promise.
        unsafe { self.stream.send(&frame, self.now()) }.map_err(|error| self.fail(error))
    }

    fn is_done(&mut self, ticket: Ticket) -> Result<bool, LinkError> {
        let is_done = self.stream.outbox.is_done(ticket);
        if is_done { Ok(true) } else { self.failure.map_or(Ok(false), Err) }
    }

    fn withdraw(&mut self, ticket: Ticket) -> bool {
        // A link that has failed reads no source again.
        self.failure.is_some() || self.stream.outbox.withdraw(ticket)
    }

    fn peek(&mut self) -> Result<Option<Incoming>, LinkError> {
        match (self.stream.inbox.peek(), self.failure) {
            (None, Some(error)) => Err(error),
            (frame, _) => Ok(frame),
        }
    }

    fn release(&mut self) -> Result<(), LinkError> {
        self.stream.inbox.release();
        Ok(())
    }

    unsafe fn expose(
        &mut self,
        window: View,
        access: Access,
    ) -> Result<Option<RemoteKey>, LinkError> {
        // Over TCP the peer can only put.
        // SAFETY: the caller's promise. A link that is quiesced reads no socket again.
        Ok(if access == Access::Write { unsafe { self.stream.expose(window) } } else { None })
    }

    fn revoke(&mut self, remote_key: &RemoteKey) {
        self.stream.inbox.remote_keys.revoke(remote_key);
    }

    fn retract(&mut self, remote_key: &RemoteKey) -> bool {
        self.stream.inbox.retract(remote_key);
        true
    }
}

impl DrivenLink for TcpLink {
    fn transport(&self) -> Transport {
        Transport::Tcp
    }

    fn most_copied_bytes(&self) -> usize {
        self.stream.outbox.most_copied_bytes()
    }

    fn poll(&mut self) -> bool {
        self.take_in(false)
    }

    fn poll_readable(&mut self) -> bool {
        self.take_in(true)
    }

    fn flush(&mut self) {
        self.attempt(Self::transmit);
    }

    fn arm(&mut self) {
        self.attempt(|link| link.sockets.watch());
    }

    fn disarm(&mut self) {
        self.sockets.unwatch();
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.sockets.epoll.as_fd()
    }

    fn wake_at(&self) -> Option<Instant> {
        if self.sockets.has_progress {
            return Some(self.opened);
        }
        let deadline =
            self.stream.failover.deadline().map(|at| self.opened + Duration::from_nanos(at));
        deadline.into_iter().chain(self.drain_at).min().filter(|_| self.failure.is_none())
    }

    /// Closing with unread credits resets a connection, and a reset discards what the kernel has
    /// not delivered. So bytes count only once the peer's kernel has acknowledged them.
    fn is_drained(&mut self) -> bool {
        self.flush();
        let Stream { outbox, failover, .. } = &self.stream;
        let all_arrived = outbox.sender.all_arrived();
        let has_peer_left = failover.has_peer_left(self.opened.elapsed().as_nanos() as Nanos);
        if self.failure.is_some() || has_peer_left || (all_arrived && self.has_one_lane()) {
            return true;
        }
        for socket in self.sockets.open.iter().flatten() {
            // The peer may be waiting in the same way, for an acknowledgement that is being delayed.
            let _ = socket.set_tcp_quickack(true);
        }
        let unfinished = outbox.pending() | self.sockets.unconfirmed;
        let is_drained =
            outbox.lanes().iter().all(|&connection| match &self.sockets.open[connection] {
                Some(socket) => unfinished >> connection & 1 == 0 && !has_undelivered_bytes(socket),
                // With no lane open, the peer may still lack an acknowledgement.
                None => {
                    failover.sending() != 0 && (all_arrived || !failover.is_closing(connection))
                }
            });
        self.drain_at =
            (!is_drained).then(|| Instant::now() + Duration::from_nanos(DRAIN_POLL_PERIOD));
        is_drained
    }

    /// No operation outlasts its system call, so it is enough never to make another.
    fn quiesce(&mut self) -> bool {
        self.fail(LinkError::Closed);
        self.sockets.has_progress = false;
        true
    }

    fn stats(&self) -> LinkStats {
        let (Stream { inbox, outbox, .. }, plan) = (&self.stream, &self.recovery.plan);
        let mut lanes = vec![LaneStats::default(); outbox.lanes().len()];
        for (connection, role) in plan.roles.iter().enumerate() {
            let lane = &mut lanes[role.lane];
            lane.is_down |= self.failure.is_none() && self.sockets.open[connection].is_none();
            lane.source_port =
                lane.source_port.or(plan.source_ports[connection].filter(|_| role.sends));
            lane.sent_bytes += outbox.sent_bytes(connection);
            lane.received_bytes += inbox.received_bytes(connection);
        }
        let copied_bytes = inbox.copied_bytes + outbox.copied_bytes;
        let failovers = self.stream.failover.failovers();
        LinkStats { lanes, copied_bytes, failovers, ..self.sockets.stats }
    }

    fn rails(&self) -> Vec<String> {
        vec![self.recovery.plan.describe_ends()]
    }

    fn failure(&self) -> Option<LinkError> {
        self.failure
    }
}
