//! An endpoint's session with its daemon, which all its offloaded communicators share.
//! [`outrigger_fabric::session`] has the protocol.

use std::collections::HashMap;
use std::fmt::Display;
use std::net::Shutdown;
use std::sync::{Arc, Mutex, Once, Weak};
use std::time::{Duration, Instant};

use outrigger_core::mux::CommunicatorId;
use outrigger_fabric::ControlConnection;
use outrigger_fabric::connect::{EndpointAddress, establish, link_geometry};
use outrigger_fabric::endpoint::Notifier;
use outrigger_fabric::job::{Control, Group};
use outrigger_fabric::link::{DrivenLink, LinkContext, LinkId, LinkSpec};
use outrigger_fabric::lock;
use outrigger_fabric::session::{
    CommunicatorSpec, Event, JobId, MAX_LIST_BYTES, MAX_WORKERS, Report, Request, SessionInfo,
    SessionRequest, limit_silence,
};
use outrigger_fabric::settings::{DaemonAddress, Settings};
use outrigger_fabric::task::{Tasks, pause, unless};
use outrigger_fabric::timeouts::{DAEMON_STATUS, ROOT_CAUSE, SESSION_MESSAGE, host_silence, never};

use crate::{Error, ErrorKind, Result};

/// The most pings that a stopped daemon is sent. More could fill its socket, which would pass for silence.
const MOST_PINGS: u32 = 256;

pub struct Session {
    pub info: SessionInfo,
    /// To each of the daemon's workers.
    pub links: Arc<[LinkId]>,
    pub connection: Arc<DaemonConnection>,
    named: Once,
}

/// A session that the daemon has granted, whose links no worker has yet.
pub struct Established {
    pub(super) address: DaemonAddress,
    pub(super) connection: ControlConnection,
    pub(super) info: SessionInfo,
    pub(super) links: Vec<Box<dyn DrivenLink>>,
}

/// What the daemon has said of one communicator.
#[derive(Clone, Default)]
pub struct Health {
    pub is_ready: bool,
    /// Its place among the session's requests to open, from 1.
    open_number: u64,
    /// The first collective that the daemon has withdrawn.
    pub withdrawn_from: Option<u64>,
    /// That number, not counting withdrawals made after the communicator had failed.
    pub cutoff: Option<u64>,
    pub fault: Option<Failure>,
    pub session: SessionHealth,
}

/// The default is a session whose daemon takes calls.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct SessionHealth {
    pub is_draining: bool,
    /// Whether it has said nothing since it failed a [check](Session::check).
    pub is_silent: bool,
    pub is_lost: bool,
}

impl Health {
    /// Whether the daemon should be given more calls.
    pub fn takes_calls(&self) -> bool {
        self.fault.is_none() && self.session == SessionHealth::default()
    }

    fn withdraw(&mut self, from: u64) {
        self.withdrawn_from = self.withdrawn_from.into_iter().chain([from]).min();
        if self.fault.is_none() {
            self.cutoff = self.withdrawn_from;
        }
    }
}

/// Why the daemon runs a communicator no longer. It matters only to calls that need the daemon.
#[derive(Clone)]
pub struct Failure {
    pub error: Error,
    /// How long they wait for a cutoff that makes it harmless, or for the report of its cause.
    pub grace: Duration,
}

/// The connection to the daemon, as the session shares it with tasks.
pub struct DaemonConnection {
    pub address: String,
    sender: Mutex<ControlConnection>,
    /// Counts the requests to open, and is held while one is sent.
    opens: Mutex<u64>,
    state: Mutex<State>,
    notifier: Notifier,
    tasks: Tasks,
}

#[derive(Default)]
struct State {
    /// Each communicator, by the daemon's id for it.
    groups: HashMap<CommunicatorId, (Weak<Group>, Health)>,
    health: SessionHealth,
    /// Where the answer to each outstanding query goes, by its number.
    answers: HashMap<u64, async_channel::Sender<Report>>,
    last_query: u64,
    unanswered_pings: u32,
    loss: Option<Loss>,
}

#[derive(Clone)]
enum Loss {
    /// The daemon ended the session, for this reason.
    Ended(Error),
    Gone(Error),
}

impl Established {
    /// Asks for a session on `connection`, and sets up a link to each of the daemon's workers.
    pub async fn new(
        mut connection: ControlConnection,
        (host, context): (&EndpointAddress, &LinkContext),
        address: &DaemonAddress,
        settings: &Settings,
    ) -> Result<Self> {
        let mut toward_dpu = settings.clone();
        toward_dpu.rdma.devices =
            address.device.clone().map_or(toward_dpu.rdma.devices, |it| vec![it]);
        // The way to the DPU is its own port, whichever NICs the job uses between hosts.
        toward_dpu.rdma.filter = None;
        let context = LinkContext { local_rank: None, ..context.clone() };
        let start = async {
            // With no keepalive, an outage goes unnoticed until a call waits for the daemon.
            limit_silence(&connection, host_silence(settings.host_timeout))?;
            // A daemon that refuses the session may have disconnected, after sending its reason.
            let sent = connection.send(&SessionRequest { host: host.clone() });
            let info: SessionInfo = connection.receive().await?;
            if sent.is_err() || !(1..=MAX_WORKERS).contains(&info.workers) {
                return Err(Error::new(ErrorKind::Protocol, "its worker count is invalid"));
            }
            let geometry = link_geometry(host, &info.address);
            let mut spec =
                LinkSpec { geometry, leads: true, settings: Arc::new(toward_dpu), context };
            spec.context.verbs.confine_daemons();
            let mut links = Vec::new();
            for _ in 0..info.workers {
                links.push(establish(&mut connection, &spec, &info.address, host).await?);
            }
            Ok((info, links))
        };
        let (info, links) = start
            .await
            .map_err(|error| error.during(format_args!("cannot use the daemon at {address}")))?;
        Ok(Self { address: address.clone(), connection, info, links })
    }
}

impl Session {
    /// Gives `add_link` a link to each of the daemon's workers.
    pub fn new(
        Established { address, mut connection, info, links }: Established,
        control: &Control,
        mut add_link: impl FnMut(Box<dyn DrivenLink>) -> Result<LinkId>,
    ) -> Result<Self> {
        let shared = Arc::new(DaemonConnection {
            address: address.to_string(),
            sender: Mutex::new(connection.duplicate()?),
            opens: Mutex::default(),
            state: Mutex::default(),
            notifier: control.notifier().clone(),
            tasks: control.tasks().sibling(),
        });
        let mut session =
            Self { info, links: Arc::default(), connection: shared, named: Once::new() };
        for link in links {
            let id = add_link(link)?;
            session.links = session.links.iter().copied().chain([id]).collect();
        }
        connection.deadline = never();
        connection.limit_bytes = MAX_LIST_BYTES;
        session.connection.tasks.spawn(Arc::clone(&session.connection).watch(connection));
        Ok(session)
    }

    /// Whether its daemon takes calls.
    pub fn is_usable(&self) -> bool {
        lock(&self.connection.state).health == SessionHealth::default()
    }

    /// Whether its daemon answers. One that does not, as when its link is down, is given no more
    /// calls until it has.
    pub async fn check(&self) -> bool {
        let connection = &self.connection;
        // No communicator has the id 0.
        let answers = Arc::clone(connection).query(0, DAEMON_STATUS).await.is_some();
        if !answers {
            lock(&connection.state).health.is_silent = true;
            connection.update_all(|_, _| {});
            // The answer may have come just too late to end the silence.
            connection.ping(0);
        }
        answers
    }

    /// Tells the daemon whose session this is, unless it has been told.
    pub fn name_job(&self, job: JobId) {
        self.named.call_once(|| self.connection.send(&Request::Job(job)));
    }

    /// Has the daemon run `group`, which is notified whenever its [health](Session::health) changes.
    pub fn start(&self, group: &Arc<Group>, spec: CommunicatorSpec) {
        let mut opens = lock(&self.connection.opens);
        *opens += 1;
        let (id, mut state) = (spec.members[spec.rank as usize].id, lock(&self.connection.state));
        let (is_ready, open_number) = (!spec.preconnect, *opens);
        let health = Health { is_ready, open_number, ..Health::default() };
        state.groups.insert(id, (Arc::downgrade(group), health));
        let loss = state.loss.clone();
        drop(state);
        match loss {
            Some(loss) => self.connection.update(id, |group, health| {
                health.withdraw(1);
                health.fault = Some(self.connection.fault(group, loss, ROOT_CAUSE));
            }),
            None => self.connection.send(&Request::Open(spec)),
        }
        if !self.is_usable() {
            self.connection.notifier.notify(group.id());
        }
    }

    pub fn health(&self, id: CommunicatorId) -> Health {
        let state = lock(&self.connection.state);
        let own = state.groups.get(&id).map(|it| it.1.clone()).unwrap_or_default();
        Health { session: state.health, ..own }
    }

    /// Sends [`Request::Withdraw`]. The answer changes the communicator's health.
    pub fn withdraw(&self, id: CommunicatorId, from: u64) {
        self.connection.send(&Request::Withdraw(id, from));
    }

    pub fn forget(&self, id: CommunicatorId) {
        lock(&self.connection.state).groups.remove(&id);
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // First, so that it does not take this for the daemon's death.
        self.connection.tasks.cancel();
        self.connection.close();
        self.links.iter().for_each(|&link| self.connection.notifier.discard(link));
    }
}

/// The daemon at `address`, as the messages of `rank` name it.
pub fn name_daemon(rank: u32, address: impl Display) -> String {
    format!("the daemon of rank {rank} at {address}")
}

impl DaemonConnection {
    pub fn name(&self, rank: u32) -> String {
        name_daemon(rank, &self.address)
    }

    /// The daemon's report on a communicator, if that answers in time.
    pub async fn query(self: Arc<Self>, id: CommunicatorId, timeout: Duration) -> Option<Report> {
        let (sender, answer) = async_channel::bounded(1);
        let number = {
            let mut state = Some(lock(&self.state)).filter(|state| state.loss.is_none())?;
            state.last_query += 1;
            let number = state.last_query;
            state.answers.insert(number, sender);
            number
        };
        self.send(&Request::Report(id, number));
        let report = unless(answer.recv(), pause(timeout)).await;
        lock(&self.state).answers.remove(&number);
        report?.ok()
    }

    /// Sends a query that nobody waits for. If the DPU's kernel does not acknowledge it, the session ends.
    pub fn ping(&self, id: CommunicatorId) {
        let mut state = lock(&self.state);
        if state.loss.is_none() && state.unanswered_pings < MOST_PINGS {
            state.unanswered_pings += 1;
            drop(state);
            // Other queries count from 1.
            self.send(&Request::Report(id, 0));
        }
    }

    /// Half a message would spoil the rest, so a failure ends the session, as the watcher then finds.
    fn send(&self, request: &Request) {
        let mut connection = lock(&self.sender);
        connection.deadline = Instant::now() + SESSION_MESSAGE;
        if connection.send(request).is_err() {
            drop(connection);
            self.close();
        }
    }

    fn close(&self) {
        // Fails only if the daemon has closed it already.
        let _ = lock(&self.sender).stream().shutdown(Shutdown::Both);
    }

    async fn watch(self: Arc<Self>, mut connection: ControlConnection) {
        let mut opens_read = u64::MAX;
        let loss = loop {
            let event = connection.receive().await;
            lock(&self.state).health.is_silent = false;
            match event {
                Ok(Event::Ready(id)) => self.update(id, |_, health| health.is_ready = true),
                Ok(Event::Failed(id, fault)) => self.update(id, |group, health| {
                    health.fault = Some(self.fault(group, Loss::Ended(fault), ROOT_CAUSE));
                }),
                Ok(Event::Withdrawn(id, from)) => {
                    self.update(id, |_, health| health.withdraw(from))
                }
                Ok(Event::Draining) => {
                    lock(&self.state).health.is_draining = true;
                    self.update_all(|_, _| {});
                }
                Ok(Event::Drained { opens }) => {
                    opens_read = opens;
                    break Loss::Ended(Error::new(ErrorKind::PeerLost, "it was shut down"));
                }
                Ok(Event::Report(0, _)) => lock(&self.state).unanswered_pings = 0,
                Ok(Event::Report(number, report)) => {
                    lock(&self.state).answers.remove(&number).map(|to| to.try_send(report));
                }
                Ok(Event::Ended(fault)) => break Loss::Ended(fault),
                Err(error) => break Loss::Gone(error),
            }
        };
        let mut state = lock(&self.state);
        (state.loss, state.health.is_lost) = (Some(loss.clone()), true);
        state.answers.clear();
        drop(state);
        self.update_all(|group, health| {
            if health.open_number > opens_read {
                health.withdraw(1);
            }
            // A daemon that has drained has sent every completion, but by other connections.
            let grace = health.withdrawn_from.map_or(Duration::ZERO, |_| ROOT_CAUSE);
            health.fault = Some(self.fault(group, loss.clone(), grace));
        });
    }

    fn update_all(&self, change: impl Fn(&Group, &mut Health)) {
        let ids = Vec::from_iter(lock(&self.state).groups.keys().copied());
        ids.into_iter().for_each(|id| self.update(id, &change));
    }

    /// Changes a communicator's health, and notifies it.
    fn update(&self, id: CommunicatorId, change: impl FnOnce(&Group, &mut Health)) {
        let mut state = lock(&self.state);
        let Some((group, health)) = state.groups.get_mut(&id) else { return };
        let Some(group) = group.upgrade() else { return };
        change(&group, health);
        let fault = health.fault.clone();
        drop(state);
        // Only a lost daemon or link can be part of a restart.
        if let Some(Failure { error, .. }) = fault
            && !error.may_be_secondary()
        {
            group.report(error);
        }
        self.notifier.notify(group.id());
    }

    fn fault(&self, group: &Group, loss: Loss, grace: Duration) -> Failure {
        let (rank, daemon) = (group.rank(), self.name(group.rank()));
        let error = match loss {
            // What a daemon does not blame on some rank is its own fault, and so its rank's.
            Loss::Ended(fault) if fault.ranks().is_empty() => fault.during(daemon).blaming([rank]),
            Loss::Ended(fault) => fault.during(daemon),
            Loss::Gone(cause) => {
                Error::new(ErrorKind::PeerLost, format!("{daemon} is gone: {cause}"))
                    .blaming([rank])
            }
        };
        Failure { error, grace }
    }
}
