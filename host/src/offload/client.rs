//! Decides which calls the DPU runs, and hands them over.
//!
//! A call at or above the threshold goes to the daemon. Its command is kept until it completes, so that
//! it can run elsewhere. [`restart`](super::restart) moves calls to the hosts and back. There
//! [`standby`](super::standby) runs the collectives, and [`transfers`](super::transfers) the sends and
//! receives.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use outrigger_core::call::{Call, Collective};
use outrigger_core::engine::{Command, Config, Engine, Token};
use outrigger_core::link::LinkError;
use outrigger_core::mux::CommunicatorId;
use outrigger_core::offload::{self, Bridge};
use outrigger_core::queues::trim;
use outrigger_fabric::endpoint::{Links, Member, offload_id};
use outrigger_fabric::job::Group;
use outrigger_fabric::lock;
use outrigger_fabric::session::{CommunicatorSpec, SessionInfo};
use outrigger_fabric::settings::Settings;
use outrigger_fabric::timeouts::{BRIEF_POLL, DAEMON_STATUS};

use super::session::{Health, name_daemon};
use super::standby::Standby;
use super::transfers::{ReceiveId, Transfers};
use super::{DaemonConnection, Reconnector, Session};
use crate::{Error, ErrorKind, Result};

/// A call this small is over before a sleep and a wake-up would be.
const QUICK_BYTES: u64 = 64 << 10;

/// Set in the token of a send or a receive, which is then not looked for among the collectives.
const TRANSFER: Token = 1 << 63;

/// The daemons of a communicator's ranks, as they were when it was made.
pub struct Daemons {
    pub reconnector: Arc<Reconnector>,
    /// `None` if one was away.
    pub sessions: Option<Sessions>,
}

pub struct Sessions {
    pub own: Arc<Session>,
    /// Every rank's.
    pub infos: Vec<SessionInfo>,
}

/// Where offloaded collectives run. [`restart`](super::restart) has the steps.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    Dpu,
    /// The channels to the daemon are closing.
    Leaving {
        since: Instant,
    },
    Hosts,
}

/// An offloaded collective, kept so that it can run elsewhere.
#[derive(Clone, Copy)]
pub(super) struct Unfinished {
    pub token: Token,
    pub number: u64,
    pub command: Command,
}

/// The connection to a communicator's daemon, and that one's id for it.
type Daemon = (Arc<DaemonConnection>, CommunicatorId);

pub struct Client {
    /// The session that runs the calls or, while they run on the hosts, the one that this rank proposed
    /// in its last vote.
    pub session: Option<Arc<Session>>,
    pub(super) reconnector: Arc<Reconnector>,
    pub(super) group: Arc<Group>,
    pub(super) spec: CommunicatorSpec,
    pub(super) config: Config,
    /// The daemon's id for the communicator.
    pub(super) id: CommunicatorId,
    /// Shared with the answers to status queries.
    daemon: Arc<Mutex<Option<Daemon>>>,
    threshold_bytes: u64,
    ranks: u64,
    pub calls: offload::Client,
    last_bytes: u64,
    /// How many calls it has handed over, and the bytes in the longer buffer of each.
    pub offloaded: (u64, u64),
    pub(super) mode: Mode,
    /// How often it has returned to the DPUs.
    pub(super) epoch: u32,
    pub(super) cutoff: Option<u64>,
    /// Whether it has ever heard of a cutoff.
    pub has_moved: bool,
    /// The number of the last collective that this epoch's daemon was given.
    pub(super) last_posted: u64,
    pub(super) collectives: VecDeque<Unfinished>,
    pub(super) transfers: Option<Box<Transfers>>,
    /// How many sends and receives the daemon has.
    pub(super) posted_transfers: usize,
    /// Whether it has made a send or a receive on the hosts since it last looked for its daemon.
    pub(super) wants_vote: bool,
    pub(super) link_error: Option<Error>,
    /// Since when the daemon has been unable to end its calls, and how long that may last.
    pub(super) failing: Option<(Instant, Duration)>,
    pub(super) standby: Option<Box<Standby>>,
}

impl Client {
    /// With `preconnect`, the daemon is to reach its neighbours at once.
    pub fn new(
        daemons: &Daemons,
        group: &Arc<Group>,
        (settings, config): (&Settings, Config),
        preconnect: bool,
        links: &mut Links<'_>,
    ) -> Self {
        let (daemon, rank) = (Arc::new(Mutex::new(None::<Daemon>)), group.rank());
        let shared = Arc::clone(&daemon);
        group.set_daemon_check(Box::new(move || {
            let daemon = lock(&shared).clone();
            Box::pin(async move {
                let (connection, id) = daemon?;
                let name = connection.name(rank);
                connection.query(id, DAEMON_STATUS).await.is_none().then_some(name)
            })
        }));
        let spec = CommunicatorSpec {
            rank,
            members: Arc::default(),
            workers: 0,
            algorithm: settings.algorithm.map(|algorithm| algorithm.name().into()),
            reproducible: settings.reproducible,
            timeout: settings.timeout,
            preconnect,
        };
        let mut client = Self {
            session: None,
            reconnector: Arc::clone(&daemons.reconnector),
            group: Arc::clone(group),
            spec,
            config,
            id: group.id(),
            daemon,
            threshold_bytes: settings.offload.threshold_bytes,
            ranks: group.size().into(),
            calls: offload::Client::default(),
            last_bytes: 0,
            offloaded: (0, 0),
            mode: Mode::Hosts,
            epoch: 0,
            cutoff: Some(0),
            has_moved: daemons.sessions.is_none(),
            last_posted: 0,
            collectives: VecDeque::new(),
            transfers: None,
            posted_transfers: 0,
            wants_vote: false,
            link_error: None,
            failing: None,
            standby: None,
        };
        if let Some(Sessions { own, infos }) = &daemons.sessions {
            client.enter(Arc::clone(own), infos, links);
        }
        client
    }

    /// Opens this epoch's channels to the daemon of `session`, given every rank's.
    pub(super) fn enter(
        &mut self,
        session: Arc<Session>,
        infos: &[SessionInfo],
        links: &mut Links<'_>,
    ) {
        let member = |(info, host): (&SessionInfo, &Member)| Member {
            address: Arc::clone(&info.address),
            id: offload_id(host.id, self.epoch),
        };
        self.spec.members = infos.iter().zip(self.group.members().iter()).map(member).collect();
        self.spec.workers = infos.iter().map(|it| it.workers).fold(session.info.workers, u32::min);
        let (workers, geometry) = (self.spec.workers as usize, self.spec.geometry());
        self.id = self.spec.members[self.spec.rank as usize].id;
        links.set_offload(&session.links[..workers], self.id, geometry);
        // The daemon learns of the communicator's end by these channels, so they must exist.
        (0..workers).for_each(|worker| _ = links.offload_link(worker));
        self.calls = offload::Client::new(geometry, workers, links);
        (self.mode, self.cutoff, self.last_posted) = (Mode::Dpu, None, 0);
        *lock(&self.daemon) = Some((Arc::clone(&session.connection), self.id));
        self.session = Some(session);
    }

    /// The current session, and the communicator to pass to its [`start`](Session::start).
    pub fn opening(&self) -> Option<(Arc<Session>, CommunicatorSpec)> {
        Some((Arc::clone(self.session.as_ref()?), self.spec.clone()))
    }

    /// Gives up the calls that the daemon has. It may touch their memory until its channels close.
    pub(super) fn leave(&mut self) {
        self.forget();
        (self.calls, self.posted_transfers) = (offload::Client::default(), 0);
        (self.link_error, self.failing) = (None, None);
        self.mode = Mode::Leaving { since: Instant::now() };
        *lock(&self.daemon) = None;
    }

    fn forget(&self) {
        self.session.iter().for_each(|session| session.forget(self.id));
    }

    /// What its daemon has said of it.
    pub(super) fn health(&self) -> Health {
        self.session.as_ref().map(|session| session.health(self.id)).unwrap_or_default()
    }

    /// Its daemon, unless its calls run on the hosts.
    pub fn daemon(&self) -> Option<Daemon> {
        lock(&self.daemon).clone()
    }

    /// The daemon, as messages name it.
    pub fn name(&self) -> String {
        name_daemon(self.group.rank(), &self.reconnector.address)
    }

    /// Whether the daemon has reached its neighbours, if it was asked to.
    pub fn is_ready(&self) -> bool {
        self.has_moved || self.health().is_ready
    }

    /// Whether some call needs the other hosts.
    #[inline]
    pub fn awaits_hosts(&self) -> bool {
        self.cutoff.is_some_and(|at| self.collectives.back().is_some_and(|it| it.number >= at))
            || self.transfers.as_ref().is_some_and(|it| it.running > 0)
    }

    /// The engine that runs collectives on the hosts, once there has been one.
    #[inline]
    pub fn standby(&self) -> Option<&Engine> {
        self.standby.as_ref().map(|it| &it.engine)
    }

    /// The engine that runs sends and receives on the hosts.
    #[inline]
    pub fn transfer_engine(&self) -> Option<&Engine> {
        self.transfers.as_ref().map(|it| &it.engine)
    }

    /// Whether either of those engines may hold a peer's window.
    #[inline]
    pub fn may_hold_windows(&self) -> bool {
        self.standby.as_ref().is_some_and(|it| it.may_hold_windows())
            || self.transfer_engine().is_some_and(Engine::may_hold_windows)
    }

    /// Whether the DPU should run `call`. It goes by what all ranks share, so an uneven call, whose
    /// size they do not share, always qualifies.
    #[inline(always)]
    pub fn wants(&self, call: &Call) -> bool {
        self.weight(call) >= self.threshold_bytes
    }

    #[inline(always)]
    fn weight(&self, call: &Call) -> u64 {
        let collective = call.collective;
        let has_blocks = collective.has_input_blocks() || collective.has_output_blocks();
        let blocks = if has_blocks { self.ranks } else { 1 };
        if collective.is_uneven() { u64::MAX } else { call.bytes().saturating_mul(blocks) }
    }

    /// Comes just before the call `token` is submitted. Returns the id that it has if it is a receive.
    #[inline(never)]
    pub fn prepare(&mut self, token: Token) -> u64 {
        self.refresh();
        // Until the standby's barrier is over, the sender may not have returned to its DPU.
        ReceiveId::new(token, (!self.is_restarting()).then_some(self.epoch)).0
    }

    #[inline]
    fn is_restarting(&self) -> bool {
        self.cutoff.is_some() || self.standby.as_ref().is_some_and(|it| !it.is_idle())
    }

    /// Takes a call that the engine has accepted, which has this `number` if it is a collective.
    ///
    /// # Safety
    ///
    /// As for [`offload::Client::submit`].
    pub unsafe fn submit(
        &mut self,
        token: Token,
        command: &Command,
        number: u64,
        links: &mut Links<'_>,
    ) {
        if command.call.collective.is_tagged() {
            let new = || Box::new(Transfers::new(self.config.clone()));
            // SAFETY: the caller's promise is the same.
            unsafe { self.transfers.get_or_insert_with(new).insert(token, command) };
            self.wants_vote = self.cutoff.is_some();
            if command.call.collective == Collective::Receive {
                self.begin_transfer(token, ReceiveId(command.receive_id), links);
            }
            return;
        }
        let collective = Unfinished { token, number, command: *command };
        self.collectives.push_back(collective);
        // SAFETY: the caller's promise is the same.
        unsafe { self.post_collective(collective, links) };
    }

    fn begin_transfer(&mut self, token: Token, receive_id: ReceiveId, links: &mut Links<'_>) {
        let epoch = self.cutoff.is_none().then_some(self.epoch);
        if let Some(command) =
            self.transfers.as_mut().and_then(|it| it.begin(token, receive_id, epoch))
        {
            self.posted_transfers += 1;
            // SAFETY: the call has not ended, so whoever submitted it still keeps the data.
            unsafe { self.post(token | TRANSFER, &command, 0, links) };
        }
    }

    /// Gives it to the daemon, unless there is a cutoff.
    ///
    /// # Safety
    ///
    /// As for [`offload::Client::submit`].
    pub(super) unsafe fn post_collective(&mut self, collective: Unfinished, links: &mut Links<'_>) {
        let Unfinished { token, number, command } = collective;
        if self.cutoff.is_none() {
            self.last_posted = number;
            // SAFETY: the caller's promise is the same.
            unsafe { self.post(token, &command, number, links) };
        }
    }

    /// # Safety
    ///
    /// As for [`offload::Client::submit`].
    unsafe fn post(&mut self, token: Token, command: &Command, number: u64, links: &mut Links<'_>) {
        self.last_bytes = self.weight(&command.call);
        let (calls, bytes) = self.offloaded;
        self.offloaded = (calls + 1, bytes.wrapping_add(command.input.len.max(command.output.len)));
        // SAFETY: the caller's promise is the same.
        unsafe { self.calls.submit(token, command, number, links) };
    }

    /// Moves what it can, and returns whether anything moved. `engine` is the host's own.
    #[inline]
    pub fn poll(
        &mut self,
        engine: &mut Engine,
        links: &mut Links<'_>,
        mut complete: impl FnMut(Token),
    ) -> Result<bool> {
        while let Some((token, receive_id)) = engine.take_receive_id() {
            self.refresh();
            self.begin_transfer(token, ReceiveId(receive_id), links);
        }
        let polled = self.calls.poll(links, |token| match &mut self.transfers {
            Some(transfers) if token & TRANSFER != 0 => {
                self.posted_transfers -= 1;
                transfers.release(token & !TRANSFER, true);
            }
            _ => {
                forget(&mut self.collectives, token);
                complete(token);
            }
        });
        let mut moved = polled.or_else(|error| self.note_link_error(error))?;
        if self.is_restarting() {
            moved |= self.poll_restart(links, &mut complete)?;
        }
        if let Some(transfers) = self.transfers.as_mut().filter(|it| it.running > 0) {
            moved |= transfers.poll(&mut links.standby(), complete)?;
        }
        Ok(moved)
    }

    /// A link that is lost fails no call yet, since the daemon may be restarting.
    #[cold]
    fn note_link_error(&mut self, error: LinkError) -> Result<bool> {
        let is_protocol = matches!(error, LinkError::Protocol(_));
        let kind = if is_protocol { ErrorKind::Protocol } else { ErrorKind::PeerLost };
        let error = Error::new(kind, error)
            .during(format_args!("the link to {} failed", self.name()))
            .blaming([self.group.rank()]);
        if is_protocol {
            return Err(error);
        }
        if self.link_error.is_none() {
            self.link_error = Some(error);
            self.group.control.notifier().notify(self.group.id());
        }
        Ok(false)
    }

    /// How long the host should look for work before it sleeps.
    pub fn spin_time(&self) -> Duration {
        let is_quick = self.last_bytes <= QUICK_BYTES || self.calls.is_serving();
        if is_quick { BRIEF_POLL } else { Duration::ZERO }
    }

    /// Some call that the DPU has not finished, in words.
    pub fn stall(&self) -> Option<String> {
        Some(format!("{}, waiting for {}", self.calls.unfinished()?, self.name()))
    }
}

/// Takes out one that has ended, which is nearly always the first.
pub(super) fn forget(collectives: &mut VecDeque<Unfinished>, token: Token) {
    if let Some(index) = collectives.iter().position(|it| it.token == token) {
        collectives.remove(index);
        trim(collectives);
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.forget();
    }
}
