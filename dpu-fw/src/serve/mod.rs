//! One process's session, from its first message to its end. [`outrigger_fabric::session`] has the
//! protocol.
//!
//! The session has a thread of its own, which mostly sleeps. It does whatever may block, so that
//! the workers never do.

mod setup;

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use outrigger_fabric::connect::EndpointAddress;
use outrigger_fabric::session::{CommunicatorSpec, Event, MAX_LIST_BYTES, Request, limit_silence};
use outrigger_fabric::timeouts::{
    DRAIN_CHECK, IDLE_SESSION, SESSION_MESSAGE, host_silence, keepalive_interval,
};
use outrigger_fabric::wait::sleep;
use outrigger_fabric::{ControlConnection, ErrorKind, Result};

use crate::daemon::Daemon;
use crate::session::Session;
use crate::session_table::refuse;
use crate::staging::Lease;
use crate::worker::ShardSet;

/// Starts to serve a host that has been admitted. It does not block.
pub fn begin(daemon: &Arc<Daemon>, connection: ControlConnection) {
    let shared = Arc::clone(daemon);
    daemon.session_table.spawn(connection, move |mut connection| {
        match shared.session_table.enter(&connection) {
            Ok(entry) => serve(&shared, &entry.session, &mut connection),
            Err(refusal) => refuse(&mut connection, &refusal),
        }
    });
}

fn serve(daemon: &Daemon, session: &Arc<Session>, connection: &mut ControlConnection) {
    let (id, job) = (session.id, tracing::field::Empty);
    let _span = tracing::warn_span!("session", id, host = %connection.peer, job).entered();
    let lease = match daemon.staging.lease(session.id) {
        Ok(lease) => lease,
        Err(error) => return refuse(connection, &error),
    };
    match setup::open(daemon, session, connection) {
        Ok((address, shards)) => {
            let shards = daemon.workers.assign(session.id, shards);
            session.workers.get_or_init(|| shards.indices.clone());
            SessionLoop { daemon, session, connection, lease, address, shards }.run();
        }
        Err(error) if error.kind() == ErrorKind::PeerLost && session.fault().is_none() => {
            tracing::info!("the host left before its job started");
        }
        Err(error) => {
            let fault = session.fail(error);
            connection.deadline = Instant::now() + SESSION_MESSAGE;
            connection.refuse(fault);
            tracing::warn!("did not start: {fault}");
        }
    }
}

/// A session whose shards are running.
struct SessionLoop<'a> {
    daemon: &'a Daemon,
    session: &'a Arc<Session>,
    connection: &'a mut ControlConnection,
    lease: Arc<Lease>,
    address: Arc<EndpointAddress>,
    shards: ShardSet<'a>,
}

impl SessionLoop<'_> {
    fn run(mut self) {
        let session = self.session;
        self.connection.limit_bytes = MAX_LIST_BYTES;
        match self.serve_requests() {
            // Its communicators fail only if they have calls in flight.
            Err(error) if error.kind() == ErrorKind::PeerLost => {}
            Err(error) => _ = session.fail(error),
            Ok(()) => {}
        }
        if session.is_draining() && session.fault().is_some() {
            self.shards.withdraw();
            // A host that is gone has nothing to take back.
            let _ = self.send_events();
        }
        session.end();
        if let Some(fault) = session.fault() {
            // A host that is gone needs no reason.
            let _ = self.send(&Event::Ended(fault.clone()));
        }
        drop(self.shards);
        session.take_events().iter().for_each(log);
        let totals = session.totals();
        match session.fault() {
            Some(fault) => tracing::warn!(totals.calls, totals.bytes, "failed: {fault}"),
            None => tracing::info!(totals.calls, totals.bytes, "ended"),
        }
    }

    /// Returns when the host leaves, or the session fails or has drained.
    fn serve_requests(&mut self) -> Result<()> {
        let (session, timeout) = (self.session, self.daemon.listener.settings().host_timeout);
        let (mut check_at, mut opens) = (None, 0);
        while session.fault().is_none() {
            let limit = host_silence(timeout);
            let limit = if session.is_between_calls() { limit.max(IDLE_SESSION) } else { limit };
            limit_silence(self.connection, limit)?;
            // Calls do not wake this thread, so it looks as often as the kernel probes.
            let until = Instant::now() + keepalive_interval(timeout);
            session.wakeup.arm();
            if check_at.is_none() && session.is_draining() {
                session.tell(Event::Draining);
                check_at = Some(Instant::now() + DRAIN_CHECK);
            }
            let mut last_calls = None;
            if check_at.is_some_and(|at| Instant::now() >= at) {
                last_calls = self.shards.stop_if_idle();
                check_at = Some(Instant::now() + DRAIN_CHECK);
            }
            // After that, so that the host has heard of every communicator that is not listed.
            self.send_events()?;
            if let Some(last_calls) = last_calls {
                return self.send(&Event::Drained { opens, last_calls });
            }
            let until = check_at.unwrap_or(until);
            if !sleep([self.connection.stream().as_fd(), session.wakeup.as_fd()], Some(until))[0] {
                continue;
            }
            self.connection.deadline = Instant::now() + SESSION_MESSAGE;
            match self.connection.receive_blocking()? {
                Request::Job(job) => {
                    if session.job.set(job).is_ok() {
                        tracing::Span::current().record("job", tracing::field::display(job));
                    }
                }
                Request::Open(spec) => {
                    opens += 1;
                    self.open(spec)?;
                }
                Request::Report(id, number) => {
                    self.send(&Event::Report(number, self.shards.report(id)))?;
                }
            }
        }
        Ok(())
    }

    fn open(&mut self, spec: CommunicatorSpec) -> Result<()> {
        setup::check(&spec, &self.address, self.daemon.workers.count())?;
        let id = spec.members[spec.rank as usize].id;
        let drivers = setup::drivers(self.daemon, self.session, &self.lease, &spec);
        let drivers = drivers.map_err(|error| self.session.note_failure(id, error));
        self.shards.open(id, spec, drivers.unwrap_or_default());
        Ok(())
    }

    fn send_events(&mut self) -> Result<()> {
        let events = self.session.take_events();
        events.iter().for_each(log);
        events.iter().try_for_each(|event| self.send(event))
    }

    fn send(&mut self, event: &Event) -> Result<()> {
        self.connection.deadline = Instant::now() + SESSION_MESSAGE;
        self.connection.send(event)
    }
}

fn log(event: &Event) {
    match event {
        Event::Failed(communicator, fault) => tracing::warn!(communicator, "failed: {fault}"),
        Event::Interrupted(communicator, cause) => {
            tracing::info!(communicator, "interrupted: {cause}")
        }
        _ => {}
    }
}
