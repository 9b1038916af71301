//! What a session's thread shares with its shards, and with whoever asks for the daemon's status.

use std::net::{IpAddr, Shutdown};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use outrigger_core::offload::Event;
use outrigger_fabric::session::{SessionStatus, Start, Totals};
use outrigger_fabric::{Conversation, Error, Result};

use crate::staging::Staging;

/// What is kept of the name that a host gives. Linux allows no more.
const MAX_NAME_CHARS: usize = 64;

pub struct Session {
    id: u64,
    address: IpAddr,
    /// The connection that the session's thread waits on.
    line: Conversation,
    /// The host's name, its rank and the number of ranks.
    member: OnceLock<(String, u32, u32)>,
    seats: OnceLock<Vec<u32>>,
    fault: OnceLock<Error>,
    is_over: AtomicBool,
    pub tally: Tally,
}

/// Counts a session's calls. Only its first shard writes here, since that one sees them all.
#[derive(Default)]
#[repr(align(128))]
pub struct Tally {
    calls: AtomicU64,
    completed_calls: AtomicU64,
    bytes: AtomicU64,
}

impl Session {
    pub fn new(id: u64, talk: &Conversation) -> Result<Self> {
        let line = talk.duplicate()?;
        let (member, seats, fault, is_over, tally) = Default::default();
        Ok(Self { id, address: talk.peer().ip(), line, member, seats, fault, is_over, tally })
    }

    pub fn id(&self) -> u64 {
        self.id
    }

    /// Wakes the session's thread, at whatever stage, to end the session. Returns the first fault.
    pub fn fail(&self, fault: Error) -> &Error {
        let first = self.fault.get_or_init(|| fault);
        // The thread can still tell the host why. This fails only if the host has gone.
        let _ = self.line.stream().shutdown(Shutdown::Read);
        first
    }

    pub fn fault(&self) -> Option<&Error> {
        self.fault.get()
    }

    /// Tells the shards to close.
    pub(super) fn end(&self) {
        self.is_over.store(true, Ordering::Release);
    }

    #[inline]
    pub fn is_over(&self) -> bool {
        self.is_over.load(Ordering::Acquire)
    }

    pub(super) fn is_idle(&self) -> bool {
        let totals = self.totals();
        totals.calls == totals.completed_calls
    }

    pub(super) fn note_start(&self, start: &Start) {
        let (rank, ranks) = (start.rank, start.daemons.len() as u32);
        let name: String = start.host.host().chars().take(MAX_NAME_CHARS).collect();
        tracing::info!(?name, rank, ranks, terms = ?start.terms, "starting");
        self.member.get_or_init(|| (name, rank, ranks));
    }

    pub(super) fn note_seats(&self, seats: &[u32]) {
        self.seats.get_or_init(|| seats.to_vec());
    }

    pub fn totals(&self) -> Totals {
        let Tally { calls, completed_calls, bytes } = &self.tally;
        let [completed_calls, calls, bytes] =
            [completed_calls, calls, bytes].map(|count| count.load(Ordering::Acquire));
        Totals { calls, completed_calls, bytes }
    }

    pub fn status(&self, staging: &Staging) -> SessionStatus {
        let (host, rank, ranks) = self.member.get().cloned().unwrap_or_default();
        SessionStatus {
            id: self.id,
            address: self.address,
            host,
            rank,
            ranks,
            workers: self.seats.get().cloned().unwrap_or_default(),
            staging_bytes: staging.held_by(self.id),
            totals: self.totals(),
        }
    }
}

impl Tally {
    #[inline]
    pub fn count(&self, event: Event) {
        match event {
            Event::Posted(bytes) => {
                add(&self.calls, 1);
                add(&self.bytes, bytes);
            }
            Event::Completed => add(&self.completed_calls, 1),
            _ => {}
        }
    }
}

/// With one writer there is no need for a locked instruction.
#[inline]
fn add(count: &AtomicU64, more: u64) {
    count.store(count.load(Ordering::Relaxed).wrapping_add(more), Ordering::Release);
}
