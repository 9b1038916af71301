//! The logic of a TCP link, without its sockets.
//!
//! Each connection carries a stream of records: frames, acknowledgements and failover's statuses.
//! Frames are numbered across all [lanes](crate::lanes), so the receiver can put them in order.
//! Every record carries the latest acknowledgement, which also returns credit. A record with
//! nothing else is sent only when one is due and no frame is going that way.
//!
//! ```text
//! A                                            B
//! |-- Frame 0, ack; payload ------- lane 0 --->| into a slot, or the window that it names
//! |-- Frame 1, ack; payload ------- lane 1 --->|
//! |<------------- Ack: 0 released, 1 arrived --| A regains a credit, and frees both sources
//! ```
//!
//! A read or a write may move any part of what it is asked to, so the caller asks for the pieces of
//! memory that are next, makes its system call, and says how many bytes moved:
//!
//! ```text
//! Stream::send ─▶ Stream::prepare_write ─▶ Outbox::pieces ─▶ write ─▶ Outbox::advance
//! Inbox::pieces ─▶ read ─▶ Stream::on_read ─▶ Inbox::peek ─▶ Inbox::release
//! ```

mod heads;
mod inbound;
mod outbound;
mod raw;
mod record;
mod remote_keys;

pub use self::inbound::Inbox;
pub use self::outbound::Outbox;
use self::record::Record;
use crate::lanes::failover::{Action, Failover};
use crate::lanes::members;
use crate::link::LinkError;
use crate::timing::Nanos;

/// The most pieces of memory in one read or write.
pub const MOST_PIECES: usize = 64;

/// One end of a link. Its own methods are those that involve more than one of its parts.
pub struct Stream {
    pub inbox: Inbox,
    pub outbox: Outbox,
    pub failover: Failover,
}

impl Stream {
    /// Takes in the `bytes` that a read from `connection` put into [`Inbox::pieces`].
    #[inline]
    pub fn on_read(
        &mut self,
        connection: usize,
        bytes: usize,
        now: Nanos,
    ) -> Result<(), LinkError> {
        let before = self.inbox.received_bytes(connection);
        self.inbox.advance(connection, bytes, |record, ack| {
            self.outbox.sender.acknowledge(ack, now)?;
            let Record::Status(status) = record else { return Ok(()) };
            self.failover.on_status(*status)
        })?;
        if self.inbox.received_bytes(connection) != before {
            self.failover.on_frame(now);
        }
        Ok(())
    }

    /// Queues an acknowledgement if one is due and no `writable` connection has a record to carry it.
    #[inline(always)]
    pub fn queue_ack(&mut self, writable: u64) {
        if self.inbox.owes_ack()
            && !members(writable).any(|connection| self.outbox.has_room_for_ack(connection))
            && let Some(lane) = self.outbox.sender.quickest_lane()
        {
            self.outbox.push_ack(self.outbox.lanes()[lane]);
        }
    }

    /// Brings what is queued on `connection` up to date, just before it is written.
    #[inline]
    pub fn prepare_write(&mut self, connection: usize) {
        // Statuses are queued only now, so that they cannot pile up for a peer that does not read.
        for status in self.failover.take_statuses(connection) {
            self.outbox.push_control(connection, Record::Status(status));
        }
        if self.outbox.has_room_for_ack(connection) {
            self.outbox.stamp(connection, self.inbox.ack());
        }
    }

    /// Like [`Failover::poll`], but carries out the actions that need no socket.
    pub fn poll_failover(&mut self, now: Nanos) -> Option<Action> {
        loop {
            match self.failover.poll(&mut self.outbox.sender, now) {
                Some(Action::Resend(assignment)) => self.outbox.push_frame(assignment),
                Some(Action::Probe { connection }) if self.outbox.lanes().contains(&connection) => {
                    self.outbox.push_ack(connection);
                }
                Some(Action::Probe { connection }) => self.ack_on_lanes_and(connection),
                None => {
                    self.failover.announcing().for_each(|it| self.outbox.push_ack(it));
                    return None;
                }
                action => return action,
            }
        }
    }

    /// Completes an [`Action::Close`], once the connection has been read for the last time.
    pub fn on_close(&mut self, connection: usize) {
        self.inbox.reset(connection);
        self.outbox.reset(connection);
    }

    /// Reports that an [`Action::Reopen`] has succeeded.
    pub fn on_open(&mut self, connection: usize, now: Nanos) {
        self.failover.on_open(connection, &mut self.outbox.sender, now);
        self.ack_on_lanes_and(connection);
    }

    /// The lanes repeat the acknowledgement, since credits that go against a connection's direction
    /// are not sent again if they are lost.
    fn ack_on_lanes_and(&mut self, connection: usize) {
        members(self.failover.sending() | 1 << connection).for_each(|it| self.outbox.push_ack(it));
    }
}
