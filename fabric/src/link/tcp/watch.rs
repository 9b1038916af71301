//! What a link's failover has to look at, and when.

use outrigger_core::lanes::{Nanos, StallTimer};
use outrigger_core::link::LinkError;
use outrigger_core::stream::Notice;

/// How long a link that is cut off waits in silence for what may be on its way.
const LAST_WORDS: Nanos = 2_000_000_000;

#[derive(Default)]
pub(super) struct Watch {
    pub faulty: u64,
    /// The latest notice about each connection, until it is acted on.
    pub heard: Vec<Notice>,
    pub due: Option<Nanos>,
    pub looked_at: Nanos,
    /// Whether every lane had long been quiet at that look.
    pub is_outage: bool,
    pub cut_off: Option<CutOff>,
}

/// One direction has no lane left, and the link is about to fail.
pub(super) struct CutOff {
    pub error: LinkError,
    /// Connections that the peer hung up. If it has not left, it sends a notice about each.
    pub unexplained: u64,
    /// Whether no notice can save the link.
    pub is_final: bool,
    received_bytes: u64,
    quiet_since: Nanos,
}

impl CutOff {
    pub fn new(error: LinkError, received_bytes: u64, now: Nanos) -> Self {
        Self { error, unexplained: 0, is_final: false, received_bytes, quiet_since: now }
    }

    /// Fails once no frame has come for a while.
    pub fn check(&mut self, received_bytes: u64, now: Nanos) -> Result<(), LinkError> {
        if received_bytes != self.received_bytes {
            (self.received_bytes, self.quiet_since) = (received_bytes, now);
        }
        if now < self.quiet_since + LAST_WORDS { Ok(()) } else { Err(self.error) }
    }
}

impl Watch {
    pub fn note_fault(&mut self, connection: usize) {
        self.faulty |= 1 << connection;
    }

    pub fn hear(&mut self, notice: Notice, connections: usize) -> Result<(), LinkError> {
        if usize::from(notice.connection) >= connections {
            return Err(LinkError::Protocol("a notice names no connection"));
        }
        match self.heard.iter_mut().find(|heard| heard.connection == notice.connection) {
            Some(heard) => *heard = notice.max(*heard),
            None => self.heard.push(notice),
        }
        Ok(())
    }

    /// Notes that the peer is still there after `connection` closed.
    pub fn explain(&mut self, connection: usize) {
        self.cut_off.take_if(|cut_off| {
            cut_off.unexplained &= !(1 << connection);
            cut_off.unexplained == 0 && !cut_off.is_final
        });
    }

    pub fn is_doomed(&self) -> bool {
        self.cut_off.as_ref().is_some_and(|cut_off| cut_off.is_final)
    }

    pub fn look_soon(&mut self, now: Nanos) {
        self.look_by(now + StallTimer::PERIOD);
    }

    pub fn look_by(&mut self, time: Nanos) {
        self.due = Some(self.due.map_or(time, |due| due.min(time)));
    }
}
