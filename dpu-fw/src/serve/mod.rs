//! One process's session, from its first message to its end. [`outrigger_fabric::session`] has the
//! protocol.
//!
//! The session has a thread of its own, which mostly sleeps. It does whatever may block, so that
//! the workers never do.
//!
//! After SIGTERM it *withdraws* collectives, for the hosts to run instead, at three moments:
//!
//! | When | Those that have not | Because |
//! |---|---|---|
//! | At once | had its first vote | No daemon can begin them |
//! | At half the drain timeout | had its second vote | They wait for a late rank |
//! | At the end | begun | It is their last chance |
//!
//! A small call may have no second vote, but only if every daemon voted on it promptly, and this one
//! before SIGTERM. It has then begun long before half the timeout. So unless a daemon stalls, none
//! begins a collective that another withdraws, and one that begins has half the timeout to end.

mod setup;

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::time::Instant;

use outrigger_core::mux::CommunicatorId;
use outrigger_core::offload::Step;
use outrigger_fabric::connect::EndpointAddress;
use outrigger_fabric::session::{CommunicatorSpec, Event, MAX_LIST_BYTES, Request, limit_silence};
use outrigger_fabric::timeouts::{
    DRAIN_CHECK, IDLE_SESSION, SESSION_MESSAGE, host_silence, keepalive_interval,
};
use outrigger_fabric::wait::sleep;
use outrigger_fabric::{ControlConnection, ErrorKind, Result, lock};

use crate::daemon::Daemon;
use crate::proxy_driver::Communicator;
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
            lock(&session.status).workers = shards.indices.clone();
            let (communicators, opens) = (HashMap::new(), 0);
            SessionLoop {
                daemon,
                session,
                connection,
                lease,
                address,
                shards,
                communicators,
                opens,
            }
            .run();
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
    communicators: HashMap<CommunicatorId, Weak<Communicator>>,
    /// How many requests to open it has read.
    opens: u64,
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
        // Sending fails only if the host is gone, and then it has nothing to take back.
        if session.drain_midpoint().is_some() {
            self.withdraw_all(Step::Run);
            session.tell(Event::Drained { opens: self.opens });
            let _ = self.send_events();
        }
        session.end();
        if let Some(fault) = session.fault() {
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
        let mut check_at = None;
        while session.fault().is_none() {
            let limit = host_silence(timeout);
            let limit = if session.is_between_calls() { limit.max(IDLE_SESSION) } else { limit };
            limit_silence(self.connection, limit)?;
            let now = Instant::now();
            // Calls do not wake this thread, so it looks as often as the kernel probes.
            let mut until = now + keepalive_interval(timeout);
            session.wakeup.arm();
            if let Some(midpoint) = session.drain_midpoint() {
                if now < midpoint {
                    self.withdraw_all(Step::FirstVote);
                    until = until.min(midpoint);
                } else if self.withdraw_all(Step::SecondVote) {
                    tracing::info!("withdrew collectives that wait for a rank");
                }
                if check_at.take_if(|at| now >= *at).is_some() && self.shards.is_idle() {
                    return Ok(());
                }
                until = until.min(*check_at.get_or_insert(now + DRAIN_CHECK));
            }
            self.send_events()?;
            if !sleep([self.connection.stream().as_fd(), session.wakeup.as_fd()], Some(until))[0] {
                continue;
            }
            self.connection.deadline = Instant::now() + SESSION_MESSAGE;
            match self.connection.receive_blocking()? {
                Request::Job(job) => {
                    if lock(&session.status).job.replace(job).is_none() {
                        tracing::Span::current().record("job", tracing::field::display(job));
                    }
                }
                Request::Open(spec) => self.open(spec)?,
                Request::Withdraw(id, from) => {
                    let communicator = self.communicators.get(&id).and_then(Weak::upgrade);
                    communicator.map(|it| it.withdraw(from, Step::Run));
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
        self.opens += 1;
        let opened = setup::drivers(self.daemon, self.session, &self.lease, &spec);
        let opened = opened.map_err(|error| self.session.note_failure(id, error));
        let (communicator, drivers) = opened.unwrap_or_default();
        self.communicators.retain(|_, it| it.strong_count() > 0);
        self.communicators.insert(id, communicator);
        self.shards.open(id, spec, drivers);
        Ok(())
    }

    /// Withdraws the collectives that have not taken `step`. Returns whether there were any more.
    fn withdraw_all(&self, step: Step) -> bool {
        let open = self.communicators.values().filter_map(Weak::upgrade);
        open.filter(|it| it.withdraw(0, step)).count() > 0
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
    if let Event::Failed(communicator, fault) = event {
        tracing::warn!(communicator, "failed: {fault}");
    }
}
