//! Keeps an endpoint's session with one daemon, and opens another when that daemon is back.

use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use outrigger_fabric::connect::{EndpointAddress, connect_to_daemon, reconnect_to_daemon};
use outrigger_fabric::endpoint::Links;
use outrigger_fabric::job::Control;
use outrigger_fabric::link::{DrivenLink, LinkContext, LinkId};
use outrigger_fabric::settings::{DaemonAddress, Settings};
use outrigger_fabric::task::{pause, unless};
use outrigger_fabric::timeouts::{DAEMON_RETRY, DAEMON_STATUS, HANDSHAKE, daemon_restart};
use outrigger_fabric::{ControlConnection, lock};

use super::session::{Established, Session};
use crate::{Error, ErrorKind, Result};

/// Why a rank wants a session, which decides what it does about a daemon that is away.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Occasion {
    /// Its job starts. It waits for a restart, and then fails.
    Start,
    /// It joins a running job. It goes on without, unless the daemon refuses it.
    Join,
    /// Its job shrinks or grows. It goes on without.
    Regroup,
}

pub struct Reconnector {
    pub address: DaemonAddress,
    settings: Settings,
    context: LinkContext,
    state: Mutex<State>,
}

struct State {
    session: Weak<Session>,
    attempt: Attempt,
}

enum Attempt {
    Due(Instant),
    Running,
    Done(Box<Established>),
}

impl Reconnector {
    pub fn new(address: DaemonAddress, settings: Settings, context: LinkContext) -> Self {
        let state =
            Mutex::new(State { session: Weak::new(), attempt: Attempt::Due(Instant::now()) });
        Self { address, settings, context, state }
    }

    /// The latest session, if its daemon takes calls.
    fn session(&self) -> Option<Arc<Session>> {
        let session = lock(&self.state).session.upgrade();
        session.filter(|it| it.is_usable())
    }

    /// The same, if the daemon also [answers](Session::check).
    pub fn checked_session(&self, control: &Control) -> Option<Arc<Session>> {
        self.session().filter(|session| control.tasks().run(session.check()))
    }

    /// The same, but if there is none it opens one. That is `None` if the rank is to go on without.
    pub fn open(
        &self,
        occasion: Occasion,
        (control, settings): (&Control, &Settings),
        add_link: impl FnMut(Box<dyn DrivenLink>) -> Result<LinkId>,
    ) -> Result<Option<Arc<Session>>> {
        let is_start = occasion == Occasion::Start;
        if let known @ Some(_) =
            if is_start { self.session() } else { self.checked_session(control) }
        {
            return Ok(known);
        }
        let (tasks, host) = (control.tasks(), control.address().redacted());
        let established = match occasion {
            Occasion::Start => {
                let connection =
                    connect_to_daemon(&self.address.host, self.address.port, settings)?;
                tasks.run(self.establish_patiently(connection, &host, settings))
            }
            _ => tasks.run(self.reestablish(&host, settings, DAEMON_STATUS)),
        };
        match established.and_then(|it| Session::new(it, control, add_link)).map(Arc::new) {
            Ok(session) => {
                let mut state = lock(&self.state);
                state.session = Arc::downgrade(&session);
                // A task's session would only take up a place in the daemon.
                if let Attempt::Done(_) = state.attempt {
                    state.attempt = Attempt::Due(Instant::now());
                }
                Ok(Some(session))
            }
            Err(error) if occasion == Occasion::Regroup || error.kind() == ErrorKind::PeerLost => {
                if is_start {
                    return Err(Error::new(ErrorKind::Connect, error));
                }
                tracing::warn!(%error, "running on the hosts until {} is back", self.address);
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// The latest session. If there is none it has a task try for one, which a later call returns.
    pub fn poll(
        self: &Arc<Self>,
        control: &Control,
        links: &mut Links<'_>,
    ) -> Option<Arc<Session>> {
        let session = self.session();
        let mut state = lock(&self.state);
        match std::mem::replace(&mut state.attempt, Attempt::Running) {
            Attempt::Done(_) if session.is_some() => state.attempt = Attempt::Due(Instant::now()),
            // The daemon has since drained or died.
            Attempt::Done(it) if it.connection.has_hung_up() => self.spawn_attempt(control),
            Attempt::Done(established) => {
                state.attempt = Attempt::Due(Instant::now() + DAEMON_RETRY);
                let session = Session::new(*established, control, |link| links.add_link(link));
                let session = Arc::new(session.ok()?);
                control.job().into_iter().for_each(|job| session.name_job(job));
                state.session = Arc::downgrade(&session);
                return Some(session);
            }
            Attempt::Due(at) if session.is_none() && Instant::now() >= at => {
                self.spawn_attempt(control);
            }
            waiting => state.attempt = waiting,
        }
        session
    }

    fn spawn_attempt(self: &Arc<Self>, control: &Control) {
        let (this, host) = (Arc::clone(self), control.address().redacted());
        control.tasks().spawn_dedicated("reconnect", async move {
            this.end_attempt(this.reestablish(&host, &this.settings, HANDSHAKE).await);
        });
    }

    pub(super) fn end_attempt(&self, outcome: Result<Established>) {
        let attempt = match outcome {
            Ok(established) => Attempt::Done(Box::new(established)),
            Err(error) => {
                tracing::debug!(%error, "the daemon is not back");
                Attempt::Due(Instant::now() + DAEMON_RETRY)
            }
        };
        lock(&self.state).attempt = attempt;
    }

    /// Tries once, and gives the daemon `patience` to greet.
    async fn reestablish(
        &self,
        host: &EndpointAddress,
        settings: &Settings,
        patience: Duration,
    ) -> Result<Established> {
        let connecting = reconnect_to_daemon(&self.address.host, self.address.port, &self.settings);
        let silent = || Error::new(ErrorKind::PeerLost, "it does not answer");
        let connection = unless(connecting, pause(patience)).await.ok_or_else(silent)??;
        Established::new(connection, (host, &self.context), &self.address, settings).await
    }

    /// If the daemon on `connection` is shutting down, it waits for the next.
    async fn establish_patiently(
        &self,
        connection: ControlConnection,
        host: &EndpointAddress,
        settings: &Settings,
    ) -> Result<Established> {
        let is_away = |outcome: &Result<Established>| {
            outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::PeerLost)
        };
        let first =
            Established::new(connection, (host, &self.context), &self.address, settings).await;
        if !is_away(&first) {
            return first;
        }
        tracing::info!("waiting for the daemon at {} to restart", self.address);
        let retry = async {
            loop {
                pause(DAEMON_RETRY).await;
                let outcome = self.reestablish(host, settings, HANDSHAKE).await;
                if !is_away(&outcome) {
                    return outcome;
                }
            }
        };
        unless(retry, pause(daemon_restart(settings.connect_timeout))).await.unwrap_or(first)
    }
}
