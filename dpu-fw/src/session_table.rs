//! The sessions that are open, the threads that serve them, and counts of those that were.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use outrigger_fabric::lock;
use outrigger_fabric::session::Totals;
use outrigger_fabric::timeouts::SESSION_QUEUE;
use outrigger_fabric::{ControlConnection, Error, ErrorKind, Result};

use crate::session::Session;

/// The most hosts that may wait for room when the daemon is at its session limit.
const MAX_QUEUED: usize = 16;

#[derive(Default)]
pub struct SessionTable {
    max_sessions: usize,
    sessions: Mutex<Sessions>,
    changed: Condvar,
    threads: Arc<Mutex<Vec<JoinHandle<()>>>>,
}

#[derive(Clone, Default)]
pub struct Sessions {
    pub open: Vec<Arc<Session>>,
    pub is_closed: bool,
    pub admitted: u64,
    pub refused: u64,
    pub failed: u64,
    /// The work of the sessions that have ended.
    past: Totals,
}

/// Keeps a session in the table until it is dropped.
pub struct SessionGuard<'a> {
    session_table: &'a SessionTable,
    pub session: Arc<Session>,
}

impl SessionTable {
    pub fn new(max_sessions: u32) -> Self {
        Self { max_sessions: max_sessions as usize, ..Self::default() }
    }

    pub fn snapshot(&self) -> Sessions {
        lock(&self.sessions).clone()
    }

    /// Gives `connection` a thread that runs `serve`, or tells it why not. It does not block.
    pub fn spawn(
        &self,
        mut connection: ControlConnection,
        serve: impl FnOnce(ControlConnection) + Send + 'static,
    ) {
        let mut threads = lock(&self.threads);
        threads.retain(|thread| !thread.is_finished());
        let mut sessions = lock(&self.sessions);
        if sessions.is_closed || threads.len() >= self.max_sessions + MAX_QUEUED {
            let refusal = self.refusal(&mut sessions);
            drop(sessions);
            return refuse(&mut connection, &refusal);
        }
        let all_threads = Arc::clone(&self.threads);
        let work = move || {
            serve(connection);
            // A thread's stack is kept for as long as its handle is.
            lock(&all_threads).retain(|thread| thread.thread().id() != thread::current().id());
        };
        match thread::Builder::new().name("session".into()).spawn(work) {
            Ok(thread) => threads.push(thread),
            Err(error) => tracing::warn!(%error, "cannot start a session's thread"),
        }
    }

    /// Admits the host on `connection`, if there is room now or in a moment.
    pub fn enter(&self, connection: &ControlConnection) -> Result<SessionGuard<'_>> {
        let is_full = |sessions: &Sessions| sessions.open.len() >= self.max_sessions;
        let must_wait = |sessions: &mut Sessions| is_full(sessions) && !sessions.is_closed;
        let waited =
            self.changed.wait_timeout_while(lock(&self.sessions), SESSION_QUEUE, must_wait);
        let (mut sessions, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if sessions.is_closed || is_full(&sessions) {
            return Err(self.refusal(&mut sessions));
        }
        let session = Arc::new(Session::new(sessions.admitted + 1, connection)?);
        sessions.admitted += 1;
        sessions.open.push(Arc::clone(&session));
        Ok(SessionGuard { session_table: self, session })
    }

    /// Admits no more. Returns the sessions that are open.
    pub fn close(&self) -> Vec<Arc<Session>> {
        let mut sessions = lock(&self.sessions);
        sessions.is_closed = true;
        self.changed.notify_all();
        sessions.open.clone()
    }

    pub fn wait_until_empty(&self, timeout: Duration) {
        let is_in_use = |sessions: &mut Sessions| !sessions.open.is_empty();
        drop(self.changed.wait_timeout_while(lock(&self.sessions), timeout, is_in_use));
    }

    /// Fails every session, and waits for their threads.
    pub fn shut_down(&self) {
        for session in self.close() {
            session.fail(Error::new(ErrorKind::PeerLost, "it was shut down"));
        }
        let threads = std::mem::take(&mut *lock(&self.threads));
        // A thread that panicked has said so.
        threads.into_iter().for_each(|thread| drop(thread.join()));
    }

    fn refusal(&self, sessions: &mut Sessions) -> Error {
        sessions.refused += 1;
        if sessions.is_closed {
            // This kind has the host wait for a successor.
            return Error::new(ErrorKind::PeerLost, "it is shutting down");
        }
        let cause = format!(
            "it is at its session limit of {}; raise --max-sessions or DPU_DATA_BUFFER_SIZE",
            self.max_sessions
        );
        Error::new(ErrorKind::Connect, cause)
    }
}

pub fn refuse(connection: &mut ControlConnection, reason: &Error) {
    connection.refuse(reason);
    tracing::warn!(host = %connection.peer, "refused a session: {reason}");
}

impl Sessions {
    pub fn totals(&self) -> Totals {
        let mut totals = self.past;
        self.open.iter().for_each(|session| totals += session.totals());
        totals
    }
}

impl Drop for SessionGuard<'_> {
    fn drop(&mut self) {
        let mut sessions = lock(&self.session_table.sessions);
        sessions.open.retain(|session| !Arc::ptr_eq(session, &self.session));
        sessions.failed += u64::from(self.session.has_failed());
        sessions.past += self.session.totals();
        self.session_table.changed.notify_all();
    }
}
