//! Keeps an endpoint's session with one daemon, and opens another when that daemon is back.

use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use outrigger_fabric::connect::reconnect_to_daemon;
use outrigger_fabric::endpoint::Links;
use outrigger_fabric::job::Control;
use outrigger_fabric::link::LinkContext;
use outrigger_fabric::lock;
use outrigger_fabric::settings::{DaemonAddress, Settings};
use outrigger_fabric::timeouts::DAEMON_RETRY;

use super::session::{Established, Session};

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
    pub fn session(&self) -> Option<Arc<Session>> {
        let session = lock(&self.state).session.upgrade();
        session.filter(|it| it.is_usable())
    }

    pub fn set_session(&self, session: &Arc<Session>) {
        lock(&self.state).session = Arc::downgrade(session);
    }

    /// The same, but if there is none it has a task try for one, which a later call returns.
    pub fn poll(
        self: &Arc<Self>,
        control: &Control,
        links: &mut Links<'_>,
    ) -> Option<Arc<Session>> {
        if let Some(session) = self.session() {
            return Some(session);
        }
        let mut state = lock(&self.state);
        match std::mem::replace(&mut state.attempt, Attempt::Running) {
            Attempt::Done(established) if established.is_stale() => self.connect(control),
            Attempt::Done(established) => {
                state.attempt = Attempt::Due(Instant::now() + DAEMON_RETRY);
                let session = Session::new(*established, control, |link| links.add_link(link));
                let session = Arc::new(session.ok()?);
                control.job().into_iter().for_each(|job| session.name_job(job));
                state.session = Arc::downgrade(&session);
                return Some(session);
            }
            Attempt::Due(at) if Instant::now() >= at => self.connect(control),
            waiting => state.attempt = waiting,
        }
        None
    }

    fn connect(self: &Arc<Self>, control: &Control) {
        let (this, host) = (Arc::clone(self), control.address().redacted());
        control.tasks().spawn_dedicated("reconnect", async move {
            let Self { address, settings, context, state } = &*this;
            let established = async {
                let connection = reconnect_to_daemon(&address.host, address.port, settings).await?;
                Established::new(connection, (host, context), address.clone(), settings).await
            };
            let attempt = match established.await {
                Ok(established) => Attempt::Done(Box::new(established)),
                Err(error) => {
                    tracing::debug!(%error, "the daemon is not back");
                    Attempt::Due(Instant::now() + DAEMON_RETRY)
                }
            };
            lock(state).attempt = attempt;
        });
    }
}
