//! An endpoint's control plane: its listener, and the task that carries all its communicators'
//! notifications.
//!
//! Each communicator has a [`Monitor`], which decides what to tell which neighbours. They all share
//! the endpoint's [`Connections`], and this module passes messages between the two.
//!
//! A communicator's id is reserved before any other rank can learn it, and never used twice. So a
//! message for an id that is neither reserved nor in use is for a communicator that this rank has
//! left.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::future::poll_fn;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::time::Instant;

use outrigger_core::mux::CommunicatorId;

use super::connections::{Connections, Received};
use super::consensus::TableId;
use super::inspect::{Inspection, Query};
use super::liveness::Watched;
use super::membership::Membership;
use super::monitor::{Loss, Monitor, UNKNOWN_BALLOT};
use super::notification::{Events, Intent, Notification, Successor};
use super::reversal::Reversals;
use super::table_transfer::{self, EncodedTable};
use super::{regroup, status_query};
use crate::connect::{
    Connector, Direction, EndpointAddress, HandlerGuard, Handlers, Identity, Listener, PeerId,
    PeerRequest, Service,
};
use crate::endpoint::Notifier;
use crate::link::LinkContext;
use crate::settings::Settings;
use crate::task::{Tasks, pause, readable};
use crate::timeouts::{DEPARTURE_DELAY, LAST_NOTIFICATIONS, backoff, never};
use crate::wait::{Poller, Wakeup};
use crate::{ControlConnection, Error, Result, lock};

/// The most messages that are read at a stretch, so that a neighbour which never stops holds up
/// nothing else.
const MOST_MESSAGES: usize = 256;

/// The most notifications that are kept for a communicator that is still being made.
const MOST_EARLY: usize = 4096;

pub(super) struct State {
    pub monitors: HashMap<CommunicatorId, Monitor>,
    /// The communicators that are still being made, with the notifications that have come early.
    pub reserved: HashMap<CommunicatorId, Vec<(PeerId, Notification)>>,
    pub last_id: CommunicatorId,
    pub connections: Connections,
    /// The address tables of the communicators that are starting, are being replaced, or just were.
    pub tables: HashMap<CommunicatorId, BTreeMap<TableId, EncodedTable>>,
    /// For those that just were, the table on which this rank decided.
    pub decided: HashMap<CommunicatorId, TableId>,
    /// The communicators whose replacement this rank has decided on, or had heard of when it left.
    pub replaced: BTreeSet<CommunicatorId>,
    /// Connections for probes, until this rank comes to them.
    pub probes: HashMap<(PeerId, PeerRequest), ControlConnection>,
    pub reversals: Reversals,
    pub watched: Watched,
    timers: Timers,
    /// The futures that [wait](Shared::until) for a change.
    waiting: Vec<Waker>,
}

#[derive(Default)]
struct Timers {
    /// The communicators that wait for a new successor to answer.
    repairing: BTreeSet<CommunicatorId>,
    /// When the task must next flush, and check on those successors.
    due: Option<Instant>,
    departed_at: Option<Instant>,
}

impl State {
    /// Whether `id` is reserved or in use.
    pub fn has(&self, id: CommunicatorId) -> bool {
        self.monitors.contains_key(&id) || self.reserved.contains_key(&id)
    }

    pub fn membership(&self, id: CommunicatorId) -> Option<Arc<Membership>> {
        self.monitors.get(&id).map(|monitor| Arc::clone(&monitor.membership))
    }
}

pub(super) struct Shared {
    pub identity: Identity,
    pub tasks: Tasks,
    pub notifier: Notifier,
    pub inspection: Inspection,
    pub handlers: Handlers,
    epoll: Poller,
    /// Tells the task that `due` has changed.
    wakeup: Wakeup,
    state: Mutex<State>,
}

/// An endpoint's control plane. Dropping it frees the listener's port.
pub struct Control {
    pub(super) shared: Arc<Shared>,
    pub(super) listener: Listener,
    _handler: HandlerGuard,
}

impl Control {
    /// Listens at `listen`, with a thread for that and for all its other tasks unless it `is_threadless`.
    pub fn open(listen: IpAddr, settings: Arc<Settings>, is_threadless: bool) -> Result<Arc<Self>> {
        let tasks = Tasks::new(!is_threadless)?;
        let listener = Listener::with_tasks((listen, 0).into(), Arc::clone(&settings), tasks)?;
        let identity = Identity::new(listener.address_at(&[]), 0, settings);
        let epoll = Poller::new()?;
        let state = State {
            monitors: HashMap::new(),
            reserved: HashMap::new(),
            last_id: 0,
            connections: Connections::new(epoll.clone()),
            tables: HashMap::new(),
            decided: HashMap::new(),
            replaced: BTreeSet::new(),
            probes: HashMap::new(),
            reversals: Reversals::default(),
            watched: Watched::new(),
            timers: Timers::default(),
            waiting: Vec::new(),
        };
        let shared = Arc::new(Shared {
            tasks: listener.tasks().sibling(),
            notifier: Notifier::new()?,
            handlers: listener.handlers(),
            inspection: Inspection::default(),
            wakeup: Wakeup::new()?,
            state: Mutex::new(state),
            identity,
            epoll,
        });
        shared.identity.reverser.get_or_init(|| Arc::<Shared>::downgrade(&shared));
        let server = Arc::clone(&shared);
        let handler = move |peer: EndpointAddress, request, connection| {
            server.accept(peer.endpoint, request, connection)
        };
        let _handler = listener.register(&shared.identity, Service::Control, handler);
        shared.tasks.spawn(Arc::clone(&shared).run());
        Ok(Arc::new(Self { shared, listener, _handler }))
    }

    /// The source of the endpoint's links. It must be made before any address is given out.
    pub fn connector(&self, context: LinkContext) -> Result<Connector> {
        let (identity, wakeup) = (self.shared.identity.clone(), self.notifier().wakeup.clone());
        Connector::new(&self.listener, identity, context, wakeup).map(Connector::listening_locally)
    }

    /// How the endpoint's worker learns that something has happened to a communicator.
    pub fn notifier(&self) -> &Notifier {
        &self.shared.notifier
    }

    /// The endpoint's background tasks. Whatever waits for other ranks must be [run](Tasks::run) by
    /// this, so that they go on meanwhile.
    #[inline]
    pub fn tasks(&self) -> &Tasks {
        &self.shared.tasks
    }

    /// The endpoint's address, without the IP addresses, which each communicator chooses.
    pub fn address(&self) -> &EndpointAddress {
        &self.shared.identity.address
    }

    /// Tells the peers that this endpoint is ending, and waits until that has been delivered, or
    /// `deadline`.
    pub fn say_goodbye(&self, deadline: Instant) {
        self.shared.change(|state| state.connections.say_goodbye());
        self.tasks().run(async {
            let started = Instant::now();
            while !lock(&self.shared.state).connections.is_drained() && Instant::now() < deadline {
                pause(backoff(started.elapsed())).await;
            }
        });
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        if !self.tasks().is_inherited() {
            self.say_goodbye(Instant::now());
            self.tasks().cancel();
            lock(&self.shared.state).connections.close();
        }
    }
}

impl Shared {
    /// Reads or changes the state, and starts the connections that the change needs. Any
    /// notifications that it queues are sent by a later flush.
    pub fn with<T>(self: &Arc<Self>, work: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        let result = work(&mut state);
        self.start_connecting(&mut state);
        state.waiting.drain(..).for_each(Waker::wake);
        result
    }

    /// Waits until `look` finds something. It looks again after every change of the state.
    pub async fn until<T>(&self, look: impl Fn(&mut State) -> Option<T>) -> T {
        poll_fn(|context| {
            let mut state = lock(&self.state);
            let found = look(&mut state);
            if found.is_none() && !state.waiting.iter().any(|it| it.will_wake(context.waker())) {
                state.waiting.push(context.waker().clone());
            }
            found.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    fn start_connecting(self: &Arc<Self>, state: &mut State) {
        while let Some(([ours, theirs], deadline)) = state.connections.wanted.pop() {
            let (this, peer) = (Arc::clone(self), theirs.endpoint);
            self.tasks.spawn(async move {
                let outcome = this.connect(&ours, &theirs, deadline.unwrap_or_else(never)).await;
                this.change(|state| {
                    let received = state.connections.end_connecting(peer, outcome);
                    this.act_on(state, received);
                });
            });
        }
    }

    /// Opens the [connections](super::connections) to a neighbour.
    async fn connect(
        self: &Arc<Self>,
        ours: &EndpointAddress,
        theirs: &EndpointAddress,
        deadline: Instant,
    ) -> Result<()> {
        use Direction::{Both, In, Out};
        let ends =
            if theirs.is_local_to(ours) { &[(Both, Both)][..] } else { &[(In, Out), (Out, In)] };
        for &(here, there) in ends {
            let request = PeerRequest::Monitor(there);
            let connection = self.identity.connect(ours, theirs, request, deadline).await?;
            self.adopt(theirs.endpoint, here, connection)?;
        }
        Ok(())
    }

    /// Changes the state, and sends what that queues.
    pub fn change<T>(self: &Arc<Self>, work: impl FnOnce(&mut State) -> T) -> T {
        self.with(|state| {
            let result = work(state);
            state.connections.flush();
            result
        })
    }

    /// Makes a reserved id a communicator's.
    pub fn enter(&self, state: &mut State, membership: Arc<Membership>, deadline: Option<Instant>) {
        let id = membership.id();
        let monitor = Monitor::new(membership, deadline, &mut state.connections);
        state.monitors.insert(id, monitor);
        if let Some(early) = state.reserved.remove(&id).filter(|early| !early.is_empty()) {
            early.into_iter().for_each(|(peer, it)| self.receive(state, peer, it));
            state.connections.flush();
        }
    }

    /// Gives up an id, whether it is a communicator's or only reserved.
    pub fn leave(&self, state: &mut State, id: CommunicatorId) {
        if !state.decided.contains_key(&id) {
            state.tables.remove(&id);
        }
        if let Some(monitor) = state.monitors.remove(&id) {
            state.replaced.extend(lock(&monitor.membership.events).regrouped.then_some(id));
            state.timers.repairing.remove(&id);
            monitor.leave(&mut state.connections);
        } else if let Some(early) = state.reserved.remove(&id) {
            early.into_iter().for_each(|(peer, it)| self.receive(state, peer, it));
        } else {
            return;
        }
        let now = Instant::now();
        // Departures in quick succession are batched, if there is a thread to send them later.
        match state.timers.departed_at.filter(|_| self.tasks.threadless().is_none()) {
            Some(last) if now < last + DEPARTURE_DELAY => {
                self.wake_by(state, last + DEPARTURE_DELAY)
            }
            _ => {
                state.timers.departed_at = Some(now);
                state.connections.flush();
            }
        }
    }

    /// Acts on what neighbours have sent, without waiting.
    pub fn catch_up(self: &Arc<Self>) {
        for _ in 0..MOST_MESSAGES {
            let has_received = self.change(|state| {
                let received = state.connections.receive()?;
                self.act_on(state, received);
                Some(())
            });
            if has_received.is_none() {
                return;
            }
        }
    }

    fn act_on(self: &Arc<Self>, state: &mut State, received: Received) {
        match received {
            Received::Nothing => {}
            Received::Notifications(peer, notifications) => {
                notifications.into_iter().for_each(|it| self.receive(state, peer, it));
            }
            Received::Reversal(reversal) => self.receive_reversal(state, reversal),
            Received::Ping(ping) => self.receive_ping(state, ping),
            Received::HalfClosed(peer, cause) => {
                self.tasks.spawn(Arc::clone(self).await_last_messages(peer, cause));
            }
            Received::Lost(peer, loss) => self.lose(state, peer, &loss),
        }
    }

    async fn await_last_messages(self: Arc<Self>, peer: PeerId, cause: Error) {
        pause(LAST_NOTIFICATIONS).await;
        self.catch_up();
        self.change(|state| {
            if let Some(loss) = state.connections.give_up(peer, cause, LAST_NOTIFICATIONS) {
                self.lose(state, peer, &loss);
            }
        });
    }

    async fn run(self: Arc<Self>) {
        loop {
            self.wakeup.arm();
            let due = lock(&self.state).timers.due;
            readable(&[self.epoll.as_fd(), self.wakeup.as_fd()], due).await;
            self.catch_up();
            self.change(|state| self.act_on_timers(state));
        }
    }

    fn act_on_timers(&self, state: &mut State) {
        let now = Instant::now();
        if state.timers.due.take_if(|due| *due <= now).is_none() {
            return;
        }
        state.timers.departed_at = Some(now);
        for id in std::mem::take(&mut state.timers.repairing) {
            if let Some(monitor) = state.monitors.get_mut(&id) {
                if monitor.skip_at.is_some_and(|at| at <= now) {
                    monitor.skip_successor(&mut state.connections);
                }
                self.note_change(state, id);
            }
        }
    }

    fn wake_by(&self, state: &mut State, time: Instant) {
        if state.timers.due.is_none_or(|due| time < due) {
            state.timers.due = Some(time);
            self.wakeup.signal();
        }
    }

    /// Sets the monitor's timer, and tells the worker. Neighbours are told first, since a process
    /// that learns of a failure may exit.
    pub fn note_change(&self, state: &mut State, id: CommunicatorId) {
        let Some(monitor) = state.monitors.get(&id) else { return };
        let has_failed = lock(&monitor.membership.events).failure.is_some();
        if let Some(time) = monitor.skip_at {
            state.timers.repairing.insert(id);
            self.wake_by(state, time);
        }
        if has_failed {
            state.connections.flush();
        }
        self.notifier.notify(id);
    }

    fn receive(&self, state: &mut State, peer: PeerId, notification: Notification) {
        let Notification { from, to: (rank, id), intent, .. } = notification;
        if let Some(monitor) = state.monitors.get_mut(&id) {
            monitor.receive(peer, notification, &mut state.connections);
            self.note_change(state, id);
        } else if let Some(early) = state.reserved.get_mut(&id) {
            early.extend((early.len() < MOST_EARLY).then_some((peer, notification)));
        } else if intent == Intent::Subscribe {
            // This rank has left the communicator, and no longer knows its successor.
            let next = Successor { rank: rank.wrapping_add(1), may_have_skipped: false };
            let reply = Notification {
                from: (rank, id),
                to: from,
                events: Events { regrouped: state.replaced.contains(&id), ..Events::default() },
                intent: Intent::Leave(next),
                ballots: vec![UNKNOWN_BALLOT],
            };
            state.connections.queue(peer, reply);
        }
    }

    fn lose(&self, state: &mut State, peer: PeerId, loss: &Loss) {
        if loss.is_gone() {
            self.notifier.report_gone(peer);
        }
        let monitors = state.monitors.iter_mut();
        let affected = monitors
            .filter_map(|(&id, it)| it.lose(peer, loss, &mut state.connections).then_some(id));
        Vec::from_iter(affected).into_iter().for_each(|id| self.note_change(state, id));
    }

    fn adopt(
        self: &Arc<Self>,
        peer: PeerId,
        direction: Direction,
        connection: ControlConnection,
    ) -> Result<()> {
        self.change(|state| match self.tasks.is_cancelled() {
            true => Ok(()),
            false => state.connections.adopt(peer, direction, connection),
        })
    }

    /// Handles a peer's connection, in the listener's task.
    fn accept(
        self: &Arc<Self>,
        peer: PeerId,
        request: PeerRequest,
        mut connection: ControlConnection,
    ) {
        match request {
            // If this fails, the closed connection tells the peer.
            PeerRequest::Monitor(direction) => _ = self.adopt(peer, direction, connection),
            PeerRequest::Status(id) => status_query::answer(self, id, connection),
            // If this rank is not regrouping, the closed connection sends the survivor elsewhere.
            PeerRequest::Regroup(id, rank) => {
                if let Some(membership) = self.with(|state| state.membership(id))
                    && membership.is_at(rank, peer)
                    && let Some(inbox) = &*lock(&membership.regrouping)
                {
                    _ = inbox.try_send((rank, connection));
                }
            }
            PeerRequest::Decision(id) => {
                _ = connection.send(&self.with(|state| regroup::answer(state, id)));
            }
            PeerRequest::Table(id, table, interval) => {
                let this = Arc::clone(self);
                self.tasks.spawn(table_transfer::serve(this, (id, table), interval, connection));
            }
            PeerRequest::Report(most_calls) => {
                self.send_report(Query { asker: peer, most_calls }, connection);
            }
            PeerRequest::Probe | PeerRequest::Findings => {
                self.with(|state| state.probes.insert((peer, request), connection));
            }
            PeerRequest::Reversed(token) => {
                self.with(|state| state.reversals.deliver(token, peer, connection));
            }
            // That is for the connector.
            PeerRequest::Link(_) => {}
        }
    }
}
