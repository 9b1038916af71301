//! What a session's thread shares with its shards, and with whoever asks for the daemon's status.

use std::net::Shutdown;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::Instant;

use outrigger_core::mux::CommunicatorId;
use outrigger_core::offload::Event as ProxyEvent;
use outrigger_fabric::lock;
use outrigger_fabric::session::{CommunicatorSpec, Event, SessionStatus, Totals};
use outrigger_fabric::wait::Wakeup;
use outrigger_fabric::{ControlConnection, Error, Result};

use crate::staging::Staging;

pub struct Session {
    pub id: u64,
    /// The connection that the session's thread waits on.
    connection: ControlConnection,
    /// The events that are still to be sent to the host. The wakeup is signalled for each.
    events: Mutex<Vec<Event>>,
    pub wakeup: Wakeup,
    /// All of its status but its memory and its totals.
    pub status: Mutex<SessionStatus>,
    has_lost_communicator: AtomicBool,
    fault: OnceLock<Error>,
    is_over: AtomicBool,
    drain_midpoint: OnceLock<Instant>,
    pub counters: Counters,
}

/// Counts a session's calls. Only its first shard writes here, since that one sees them all.
#[derive(Default)]
#[repr(align(128))]
pub struct Counters {
    calls: AtomicU64,
    completed_calls: AtomicU64,
    bytes: AtomicU64,
}

impl Session {
    pub fn new(id: u64, connection: &ControlConnection) -> Result<Self> {
        let status = SessionStatus {
            id,
            job: None,
            address: connection.peer.ip(),
            host: String::new(),
            rank: 0,
            ranks: 0,
            communicators: 0,
            workers: Vec::new(),
            staging_bytes: 0,
            totals: Totals::default(),
        };
        Ok(Self {
            id,
            connection: connection.duplicate()?,
            events: Mutex::default(),
            wakeup: Wakeup::new()?,
            status: Mutex::new(status),
            has_lost_communicator: AtomicBool::new(false),
            fault: OnceLock::new(),
            is_over: AtomicBool::new(false),
            drain_midpoint: OnceLock::new(),
            counters: Counters::default(),
        })
    }

    /// Wakes the session's thread, at whatever stage, to end the session. Returns the first fault.
    pub fn fail(&self, fault: Error) -> &Error {
        let first = self.fault.get_or_init(|| fault);
        // The thread can still tell the host why. This fails only if the host has gone.
        let _ = self.connection.stream().shutdown(Shutdown::Read);
        first
    }

    pub fn fault(&self) -> Option<&Error> {
        self.fault.get()
    }

    /// Has the session's thread hand the host's calls back, and end once it has none.
    pub fn drain(&self, midpoint: Instant) {
        // First, so that the host knows why its calls are withdrawn.
        self.tell(Event::Draining);
        self.drain_midpoint.get_or_init(|| midpoint);
        self.wakeup.signal();
    }

    /// When half of the drain timeout is over, if it is draining.
    #[inline]
    pub fn drain_midpoint(&self) -> Option<Instant> {
        self.drain_midpoint.get().copied()
    }

    /// Tells the shards to close.
    pub fn end(&self) {
        self.is_over.store(true, Ordering::Release);
    }

    #[inline]
    pub fn is_over(&self) -> bool {
        self.is_over.load(Ordering::Acquire)
    }

    /// Whether its job has started, and has no call with the daemon.
    pub fn is_between_calls(&self) -> bool {
        let Totals { calls, completed_calls, .. } = self.totals();
        lock(&self.status).ranks > 0 && calls == completed_calls
    }

    pub fn has_failed(&self) -> bool {
        self.fault().is_some() || self.has_lost_communicator.load(Ordering::Relaxed)
    }

    /// Queues `event` for the session's thread to send to the host.
    pub fn tell(&self, event: Event) {
        lock(&self.events).push(event);
        self.wakeup.signal();
    }

    pub fn take_events(&self) -> Vec<Event> {
        std::mem::take(&mut lock(&self.events))
    }

    pub fn note_failure(&self, id: CommunicatorId, error: Error) {
        self.has_lost_communicator.store(true, Ordering::Relaxed);
        self.tell(Event::Failed(id, error));
    }

    pub fn note_start(&self, spec: &CommunicatorSpec) {
        let mut status = lock(&self.status);
        status.communicators += 1;
        if status.ranks == 0 {
            (status.rank, status.ranks) = (spec.rank, spec.members.len() as u32);
            let SessionStatus { host: name, rank, ranks, .. } = status.clone();
            drop(status);
            tracing::info!(?name, rank, ranks, workers = spec.workers, "starting");
        }
    }

    pub fn totals(&self) -> Totals {
        let Counters { calls, completed_calls, bytes } = &self.counters;
        let [completed_calls, calls, bytes] =
            [completed_calls, calls, bytes].map(|count| count.load(Ordering::Acquire));
        Totals { calls, completed_calls, bytes }
    }

    pub fn status(&self, staging: &Staging) -> SessionStatus {
        let (staging_bytes, totals) = (staging.held_by(self.id), self.totals());
        SessionStatus { staging_bytes, totals, ..lock(&self.status).clone() }
    }
}

impl Counters {
    #[inline]
    pub fn count(&self, event: ProxyEvent) {
        match event {
            ProxyEvent::Posted(bytes) => {
                add(&self.calls, 1);
                add(&self.bytes, bytes);
            }
            ProxyEvent::Completed => add(&self.completed_calls, 1),
        }
    }
}

/// With one writer there is no need for a locked instruction.
#[inline]
fn add(count: &AtomicU64, more: u64) {
    count.store(count.load(Ordering::Relaxed).wrapping_add(more), Ordering::Release);
}
