//! An endpoint's session with its daemon, which all its offloaded communicators share.
//! [`outrigger_fabric::session`] has the protocol.

use std::collections::HashMap;
use std::net::Shutdown;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use outrigger_core::mux::CommunicatorId;
use outrigger_fabric::ControlConnection;
use outrigger_fabric::connect::{connect_to_daemon, establish, link_geometry};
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
use outrigger_fabric::timeouts::{SESSION_MESSAGE, host_silence, never};

use crate::{Error, ErrorKind, Result};

/// The most pings that a stopped daemon is sent. More could fill its socket, which would pass for silence.
const MOST_PINGS: u32 = 256;

/// Whatever ends it, other than its drop, is the failure of all its communicators.
pub struct Session {
    pub address: DaemonAddress,
    pub info: SessionInfo,
    /// To each of the daemon's workers.
    pub links: Arc<[LinkId]>,
    pub connection: Arc<DaemonConnection>,
}

/// The connection to the daemon, as the session shares it with tasks.
pub struct DaemonConnection {
    pub address: String,
    sender: Mutex<ControlConnection>,
    state: Mutex<State>,
    notifier: Notifier,
    tasks: Tasks,
}

#[derive(Default)]
struct State {
    /// Each communicator, and whether the daemon has said that it is ready.
    groups: HashMap<CommunicatorId, (Weak<Group>, bool)>,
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

impl Session {
    /// Connects to the daemon, and gives `add_link` a link to each of its workers.
    pub fn open(
        (control, context): (&Control, &LinkContext),
        address: DaemonAddress,
        settings: &Settings,
        add_link: impl Fn(Box<dyn DrivenLink>) -> Result<LinkId>,
    ) -> Result<Self> {
        let mut connection = connect_to_daemon(&address.host, address.port, settings)?;
        let mut toward_dpu = settings.clone();
        toward_dpu.rdma.devices =
            address.device.clone().map_or(toward_dpu.rdma.devices, |it| vec![it]);
        // The way to the DPU is its own port, whichever NICs the job uses between hosts.
        toward_dpu.rdma.filter = None;
        let context = LinkContext { local_rank: None, ..context.clone() };
        let start = async {
            // With no keepalive, an outage goes unnoticed until a call waits for the daemon.
            limit_silence(&connection, host_silence(settings.host_timeout))?;
            let host = control.address().redacted();
            // A daemon that refuses the session may have disconnected, after sending its reason.
            let sent = connection.send(&SessionRequest { host: host.clone() });
            let info: SessionInfo = connection.receive().await?;
            if sent.is_err() || !(1..=MAX_WORKERS).contains(&info.workers) {
                return Err(Error::new(ErrorKind::Protocol, "its worker count is invalid"));
            }
            let geometry = link_geometry(&host, &info.address);
            let spec = LinkSpec { geometry, leads: true, settings: Arc::new(toward_dpu), context };
            let mut links = Vec::new();
            for _ in 0..info.workers {
                links.push(establish(&mut connection, &spec, &info.address, &host).await?);
            }
            Ok((info, links))
        };
        let started = control.tasks().run(start);
        let (info, links) = started
            .map_err(|error| error.during(format_args!("cannot use the daemon at {address}")))?;
        let shared = Arc::new(DaemonConnection {
            address: address.to_string(),
            sender: Mutex::new(connection.duplicate()?),
            state: Mutex::default(),
            notifier: control.notifier().clone(),
            tasks: control.tasks().sibling(),
        });
        let mut session = Self { address, info, links: Arc::default(), connection: shared };
        for link in links {
            let id = add_link(link)?;
            session.links = session.links.iter().copied().chain([id]).collect();
        }
        connection.deadline = never();
        connection.limit_bytes = MAX_LIST_BYTES;
        session.connection.tasks.spawn(Arc::clone(&session.connection).watch(connection));
        Ok(session)
    }

    pub fn is_alive(&self) -> bool {
        lock(&self.connection.state).loss.is_none()
    }

    /// Tells the daemon whose session this is.
    pub fn name_job(&self, job: JobId) {
        self.connection.send(&Request::Job(job));
    }

    /// Has the daemon run `group`. Any failure to do so becomes the group's.
    pub fn start(&self, group: &Arc<Group>, spec: CommunicatorSpec) {
        let mut state = lock(&self.connection.state);
        state.groups.insert(group.id(), (Arc::downgrade(group), !spec.preconnect));
        let loss = state.loss.clone();
        drop(state);
        match loss {
            Some(loss) => self.connection.fail(group, loss),
            None => self.connection.send(&Request::Open(spec)),
        }
    }

    pub fn is_ready(&self, id: CommunicatorId) -> bool {
        lock(&self.connection.state).groups.get(&id).is_some_and(|&(_, is_ready)| is_ready)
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

impl DaemonConnection {
    /// The daemon, as the messages of `rank` name it.
    pub fn name(&self, rank: u32) -> String {
        format!("the daemon of rank {rank} at {}", self.address)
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
        let loss = loop {
            match connection.receive().await {
                Ok(Event::Ready(id)) => {
                    lock(&self.state).groups.entry(id).and_modify(|group| group.1 = true);
                    self.notifier.notify(id);
                }
                Ok(Event::Failed(id, fault)) => {
                    let group = lock(&self.state).groups.get(&id).and_then(|it| it.0.upgrade());
                    group.into_iter().for_each(|it| self.fail(&it, Loss::Ended(fault.clone())));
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
        state.loss = Some(loss.clone());
        state.answers.clear();
        let groups = Vec::from_iter(state.groups.values().filter_map(|it| it.0.upgrade()));
        drop(state);
        for group in groups {
            // The end of a whole session is never secondary, so there is no cause to wait for.
            group.report(self.describe(&group, loss.clone()));
        }
    }

    fn fail(&self, group: &Arc<Group>, loss: Loss) {
        let is_fault = matches!(loss, Loss::Ended(_));
        let (error, group) = (self.describe(group, loss), Arc::clone(group));
        match is_fault {
            true => self.tasks.spawn(async move { drop(group.report_cause(error).await) }),
            false => drop(group.report(error)),
        }
    }

    fn describe(&self, group: &Group, loss: Loss) -> Error {
        let (rank, daemon) = (group.rank(), self.name(group.rank()));
        match loss {
            // What a daemon does not blame on some rank is its own fault, and so its rank's.
            Loss::Ended(fault) if fault.ranks().is_empty() => fault.during(daemon).blaming([rank]),
            Loss::Ended(fault) => fault.during(daemon),
            Loss::Gone(cause) => {
                Error::new(ErrorKind::PeerLost, format!("{daemon} is gone: {cause}"))
                    .blaming([rank])
            }
        }
    }
}
