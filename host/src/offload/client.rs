//! Decides which calls the DPU runs, and hands them over.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use outrigger_core::call::Call;
use outrigger_core::engine::{Command, Config, Engine, Token};
use outrigger_core::link::LinkError;
use outrigger_core::mux::CommunicatorId;
use outrigger_core::offload::{self, Bridge};
use outrigger_core::queues::trim;
use outrigger_fabric::connect::EndpointAddress;
use outrigger_fabric::endpoint::Links;
use outrigger_fabric::job::Group;
use outrigger_fabric::lock;
use outrigger_fabric::session::CommunicatorSpec;
use outrigger_fabric::timeouts::{BRIEF_POLL, DAEMON_STATUS};

use super::standby::Standby;
use super::{DaemonConnection, Reconnector, Session};
use crate::{Error, ErrorKind, Result};

/// A call this small is over before a sleep and a wake-up would be.
const QUICK_BYTES: u64 = 64 << 10;

/// Set in the token of a send or a receive, which is then not looked for among the collectives.
const TRANSFER: Token = 1 << 63;

/// The daemons of a communicator's ranks, as they were when it was made.
pub struct Daemons {
    pub session: Arc<Session>,
    pub reconnector: Arc<Reconnector>,
    /// Every rank's session.
    pub addresses: Vec<Arc<EndpointAddress>>,
    /// How many workers each gives the communicator.
    pub workers: u32,
}

/// Where offloaded collectives run. [`restart`](super::restart) has the steps.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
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
    pub session: Arc<Session>,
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
    pub(super) place: Place,
    /// How often it has returned to the DPUs.
    pub(super) generation: u32,
    pub(super) cutoff: Option<u64>,
    /// Whether it has ever heard of a cutoff.
    pub has_moved: bool,
    /// The number of the last collective that this generation's daemon was given.
    pub(super) last_posted: u64,
    pub(super) collectives: VecDeque<Unfinished>,
    /// How many sends and receives the daemon has.
    pub(super) transfers: usize,
    pub(super) link_error: Option<Error>,
    /// Since when the daemon has been unable to end its calls, and how long that may last.
    pub(super) failing: Option<(Instant, Duration)>,
    pub(super) standby: Option<Box<Standby>>,
}

impl Client {
    pub fn new(
        daemons: &Daemons,
        group: &Arc<Group>,
        (spec, config): (CommunicatorSpec, Config),
        threshold_bytes: u64,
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
        let mut client = Self {
            session: Arc::clone(&daemons.session),
            reconnector: Arc::clone(&daemons.reconnector),
            group: Arc::clone(group),
            spec,
            config,
            id: group.id(),
            daemon,
            threshold_bytes,
            ranks: group.size().into(),
            calls: offload::Client::default(),
            last_bytes: 0,
            offloaded: (0, 0),
            place: Place::Dpu,
            generation: 0,
            cutoff: None,
            has_moved: false,
            last_posted: 0,
            collectives: VecDeque::new(),
            transfers: 0,
            link_error: None,
            failing: None,
            standby: None,
        };
        client.enter(links);
        client
    }

    /// Opens the channels to the daemon, for the communicator of `spec`.
    pub(super) fn enter(&mut self, links: &mut Links<'_>) {
        let (workers, geometry) = (self.spec.workers as usize, self.spec.geometry());
        self.id = self.spec.members[self.spec.rank as usize].id;
        links.set_offload(&self.session.links[..workers], self.id, geometry);
        // The daemon learns of the communicator's end by these channels, so they must exist.
        (0..workers).for_each(|worker| _ = links.offload_link(worker));
        self.calls = offload::Client::new(geometry, workers, links);
        (self.place, self.cutoff, self.last_posted) = (Place::Dpu, None, 0);
        *lock(&self.daemon) = Some((Arc::clone(&self.session.connection), self.id));
    }

    /// Gives up the calls that the daemon has. It may touch their memory until its channels close.
    pub(super) fn leave(&mut self) {
        self.session.forget(self.id);
        (self.calls, self.link_error, self.failing) = Default::default();
        self.place = Place::Leaving { since: Instant::now() };
        *lock(&self.daemon) = None;
    }

    /// Its daemon, unless its calls run on the hosts.
    pub fn daemon(&self) -> Option<Daemon> {
        lock(&self.daemon).clone()
    }

    /// The daemon, as messages name it.
    pub fn name(&self) -> String {
        self.session.connection.name(self.group.rank())
    }

    /// Whether the daemon has reached its neighbours, if it was asked to.
    pub fn is_ready(&self) -> bool {
        self.has_moved || self.session.is_ready(self.id)
    }

    /// Whether some collective is to run on the hosts.
    #[inline]
    pub fn awaits_hosts(&self) -> bool {
        self.cutoff.is_some_and(|at| self.collectives.back().is_some_and(|it| it.number >= at))
    }

    /// The engine that runs those, once there has been one.
    #[inline]
    pub fn standby(&self) -> Option<&Engine> {
        self.standby.as_ref().map(|it| &it.engine)
    }

    /// Whether the DPU should run `call`. It goes by what all ranks share, so an uneven call, whose
    /// size they do not share, always qualifies.
    #[inline]
    pub fn wants(&self, call: &Call) -> bool {
        self.weight(call) >= self.threshold_bytes
    }

    fn weight(&self, call: &Call) -> u64 {
        let collective = call.collective;
        let has_blocks = collective.has_input_blocks() || collective.has_output_blocks();
        let blocks = if has_blocks { self.ranks } else { 1 };
        if collective.is_uneven() { u64::MAX } else { call.bytes().saturating_mul(blocks) }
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
            self.transfers += 1;
            // SAFETY: the caller's promise is the same.
            return unsafe { self.post(token | TRANSFER, command, number, links) };
        }
        let collective = Unfinished { token, number, command: *command };
        self.collectives.push_back(collective);
        // SAFETY: as above.
        unsafe { self.post_collective(collective, links) };
    }

    /// Gives it to the daemon, if it is below the cutoff.
    ///
    /// # Safety
    ///
    /// As for [`offload::Client::submit`].
    pub(super) unsafe fn post_collective(&mut self, collective: Unfinished, links: &mut Links<'_>) {
        let Unfinished { token, number, command } = collective;
        if self.cutoff.is_none_or(|cutoff| number < cutoff) {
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

    /// Moves what it can, and returns whether anything moved. The host has made `submitted` collectives.
    #[inline]
    pub fn poll(
        &mut self,
        submitted: u64,
        links: &mut Links<'_>,
        mut complete: impl FnMut(Token),
    ) -> Result<bool> {
        let polled = self.calls.poll(links, |token| {
            match token & TRANSFER {
                0 => forget(&mut self.collectives, token),
                _ => self.transfers -= 1,
            }
            complete(token & !TRANSFER);
        });
        let moved = polled.or_else(|error| self.note_link_error(error))?;
        let Some(cutoff) = self.cutoff else { return Ok(moved) };
        Ok(self.poll_after((cutoff, submitted), links, complete)? | moved)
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
        self.session.forget(self.id);
    }
}
