//! What a session's thread shares with its shards, and with whoever asks for the daemon's status.

use std::net::Shutdown;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::Instant;

use outrigger_core::mux::CommunicatorId;
use outrigger_core::offload::Event as ProxyEvent;
use outrigger_fabric::lock;
use outrigger_fabric::session::{CommunicatorSpec, Event, JobId, SessionStatus, Totals};
use outrigger_fabric::wait::Wakeup;
use outrigger_fabric::{ControlConnection, Error, Result};

use crate::staging::Staging;

/// What is kept of the name that a host gives. Linux allows no more.
const MAX_NAME_CHARS: usize = 64;

pub struct Session {
    pub id: u64,
    /// The connection that the session's thread waits on.
    connection: ControlConnection,
    /// The events that are still to be sent to the host. The wakeup is signalled for each.
    events: Mutex<Vec<Event>>,
    pub wakeup: Wakeup,
    host: OnceLock<String>,
    pub job: OnceLock<JobId>,
    /// The host's rank in its first communicator, and the size of that.
    rank: OnceLock<(u32, u32)>,
    communicators: AtomicU32,
    has_lost_communicator: AtomicBool,
    /// The worker of each shard.
    pub workers: OnceLock<Vec<u32>>,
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
        Ok(Self {
            id,
            connection: connection.duplicate()?,
            events: Mutex::default(),
            wakeup: Wakeup::new()?,
            host: OnceLock::new(),
            job: OnceLock::new(),
            rank: OnceLock::new(),
            communicators: AtomicU32::new(0),
            has_lost_communicator: AtomicBool::new(false),
            workers: OnceLock::new(),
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
        let Counters { calls, completed_calls, .. } = &self.counters;
        self.rank.get().is_some()
            && calls.load(Ordering::Relaxed) == completed_calls.load(Ordering::Relaxed)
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

    pub fn note_host(&self, name: &str) {
        self.host.get_or_init(|| name.chars().take(MAX_NAME_CHARS).collect());
    }

    pub fn note_start(&self, spec: &CommunicatorSpec) {
        self.communicators.fetch_add(1, Ordering::Relaxed);
        self.rank.get_or_init(|| {
            let (name, ranks) = (self.host.get().map_or("", String::as_str), spec.members.len());
            let CommunicatorSpec { rank, workers, .. } = *spec;
            tracing::info!(?name, rank, ranks, workers, "starting");
            (rank, ranks as u32)
        });
    }

    pub fn note_end(&self) {
        self.communicators.fetch_sub(1, Ordering::Relaxed);
    }

    pub fn communicators(&self) -> u32 {
        self.communicators.load(Ordering::Relaxed)
    }

    pub fn totals(&self) -> Totals {
        let Counters { calls, completed_calls, bytes } = &self.counters;
        let [completed_calls, calls, bytes] =
            [completed_calls, calls, bytes].map(|count| count.load(Ordering::Acquire));
        Totals { calls, completed_calls, bytes }
    }

    pub fn status(&self, staging: &Staging) -> SessionStatus {
        let (rank, ranks) = self.rank.get().copied().unwrap_or_default();
        SessionStatus {
            id: self.id,
            job: self.job.get().copied(),
            address: self.connection.peer.ip(),
            host: self.host.get().cloned().unwrap_or_default(),
            rank,
            ranks,
            communicators: self.communicators(),
            workers: self.workers.get().cloned().unwrap_or_default(),
            staging_bytes: staging.held_by(self.id),
            totals: self.totals(),
        }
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
