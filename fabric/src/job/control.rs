//! An endpoint's control plane: its listener, and the task that carries all its communicators'
//! notifications.
//!
//! Each communicator has a [`Monitor`], which decides what to tell which neighbours. They all share
//! the endpoint's [`Connections`], and this module passes messages between the two.
//!
//! A communicator's id is reserved before any other rank can learn it, and never used twice. So a
//! message for an id that is neither reserved nor in use is for a communicator that this rank has
//! left.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use outrigger_core::mux::CommunicatorId;

use super::connections::{Connections, Received};
use super::decisions::{self, Record};
use super::inspect::{Inspection, Query};
use super::liveness::Watched;
use super::membership::Membership;
use super::monitor::{Loss, Monitor, UNKNOWN_BALLOT};
use super::notification::{Events, Intent, Notification, Successor};
use super::relay::{Children, MAX_CHILDREN};
use super::reversal::Reversals;
use super::status_query::{self, RankStatus};
use crate::connect::{
    Connector, Direction, EndpointAddress, HandlerGuard, Handlers, Identity, Listener, PeerId,
    PeerRequest, Service,
};
use crate::endpoint::Notifier;
use crate::link::LinkContext;
use crate::lock;
use crate::settings::Settings;
use crate::task::{Tasks, pause, readable};
use crate::timeouts::{DEPARTURE_DELAY, LAST_NOTIFICATIONS, backoff, never};
use crate::wait::{Poller, Wakeup};
use crate::{ControlConnection, Error, Result};

/// The most messages that are read at a stretch, so that a neighbour which never stops holds up
/// nothing else.
const MOST_MESSAGES: usize = 256;

/// The most notifications that are kept for a communicator that is still being made.
const MOST_EARLY: usize = 4096;

pub(super) enum Entry {
    /// The communicator is still being made. These notifications have come early.
    Reserved(Vec<(PeerId, Notification)>),
    Live(Monitor),
}

pub(super) struct State {
    pub entries: HashMap<CommunicatorId, Entry>,
    pub connections: Connections,
    pub last_id: CommunicatorId,
    /// Each starting communicator's requests for its address table. A child in the tree may connect
    /// before its parent expects it.
    pub children: HashMap<CommunicatorId, Children>,
    /// The communicators whose replacement this rank has decided on, or had heard of when it left.
    pub replaced: BTreeSet<CommunicatorId>,
    /// Its votes and tables for the communicators that are being replaced, or just were.
    pub records: HashMap<CommunicatorId, Record>,
    timers: Timers,
    pub reversals: Reversals,
    pub watched: Watched,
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
    /// Where the connections that ask for the address table of `id` wait.
    pub fn children(&mut self, id: CommunicatorId) -> Children {
        self.children.entry(id).or_insert_with(|| async_channel::bounded(MAX_CHILDREN)).clone()
    }

    pub fn monitor(&self, id: CommunicatorId) -> Option<&Monitor> {
        match self.entries.get(&id)? {
            Entry::Live(monitor) => Some(monitor),
            Entry::Reserved(_) => None,
        }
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
        let (entries, last_id, children, replaced, records, timers) = Default::default();
        let connections = Connections::new(epoll.clone());
        let (reversals, watched) = Default::default();
        let state = State {
            entries,
            connections,
            last_id,
            children,
            replaced,
            records,
            timers,
            reversals,
            watched,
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
        let handler = move |peer, request, connection| server.accept(&peer, request, connection);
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
        result
    }

    fn start_connecting(self: &Arc<Self>, state: &mut State) {
        while let Some(([ours, theirs], deadline)) = state.connections.wanted.pop() {
            let (this, peer) = (Arc::clone(self), theirs.endpoint);
            self.tasks.spawn(async move {
                let made = this.connect(&ours, &theirs, deadline.unwrap_or_else(never)).await;
                this.change(|state| this.adopt(state, peer, made));
            });
        }
    }

    /// Opens the [connections](super::connections) to a neighbour. The one on which it writes comes
    /// first, so that it can answer whatever it receives.
    async fn connect(
        &self,
        ours: &EndpointAddress,
        theirs: &EndpointAddress,
        deadline: Instant,
    ) -> Result<Vec<(Direction, ControlConnection)>> {
        use Direction::{Both, In, Out};
        let open = |its| self.identity.connect(ours, theirs, PeerRequest::Monitor(its), deadline);
        Ok(match theirs.is_local_to(ours) {
            true => vec![(Both, open(Both).await?)],
            false => vec![(In, open(Out).await?), (Out, open(In).await?)],
        })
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
        if let Some(Entry::Reserved(early)) = state.entries.insert(id, Entry::Live(monitor))
            && !early.is_empty()
        {
            early.into_iter().for_each(|(peer, it)| self.receive(state, peer, it));
            state.connections.flush();
        }
    }

    /// Gives up an id, whether it is a communicator's or only reserved.
    pub fn leave(&self, state: &mut State, id: CommunicatorId) {
        state.children.remove(&id);
        if state.records.get(&id).is_some_and(|record| record.decided.is_none()) {
            state.records.remove(&id);
        }
        match state.entries.remove(&id) {
            Some(Entry::Live(monitor)) => {
                state.replaced.extend(lock(&monitor.membership.events).regrouped.then_some(id));
                state.timers.repairing.remove(&id);
                monitor.leave(&mut state.connections);
            }
            Some(Entry::Reserved(early)) => {
                early.into_iter().for_each(|(peer, it)| self.receive(state, peer, it));
            }
            None => return,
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
                match state.connections.receive()? {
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
                Some(())
            });
            if has_received.is_none() {
                return;
            }
        }
    }

    async fn await_last_messages(self: Arc<Self>, peer: PeerId, cause: Error) {
        pause(LAST_NOTIFICATIONS).await;
        self.catch_up();
        self.change(|state| {
            if let Some(loss) = state.connections.give_up(peer, cause) {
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
            if let Some(Entry::Live(monitor)) = state.entries.get_mut(&id) {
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
        let Some(monitor) = state.monitor(id) else { return };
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
        match state.entries.get_mut(&id) {
            Some(Entry::Live(monitor)) => {
                monitor.receive(peer, notification, &mut state.connections);
                self.note_change(state, id);
            }
            Some(Entry::Reserved(early)) if early.len() < MOST_EARLY => {
                early.push((peer, notification))
            }
            // This rank has left the communicator, and no longer knows its successor.
            None if intent == Intent::Subscribe => {
                let regrouped = state.replaced.contains(&id);
                let events = Events { regrouped, ..Events::default() };
                let next = Successor { rank: rank.wrapping_add(1), may_have_skipped: false };
                let reply = Notification {
                    from: (rank, id),
                    to: from,
                    events,
                    intent: Intent::Leave(next),
                    ballots: vec![UNKNOWN_BALLOT],
                };
                state.connections.queue(peer, reply);
            }
            _ => {}
        }
    }

    fn lose(&self, state: &mut State, peer: PeerId, loss: &Loss) {
        let State { entries, connections, .. } = state;
        let is_affected = |(&id, entry): (&CommunicatorId, &mut Entry)| match entry {
            Entry::Live(monitor) => monitor.lose(peer, loss, connections).then_some(id),
            Entry::Reserved(_) => None,
        };
        for id in Vec::from_iter(entries.iter_mut().filter_map(is_affected)) {
            self.note_change(state, id);
        }
    }

    fn adopt(
        &self,
        state: &mut State,
        peer: PeerId,
        made: Result<Vec<(Direction, ControlConnection)>>,
    ) {
        let adopt = |(direction, connection)| state.connections.adopt(peer, direction, connection);
        if !self.tasks.is_cancelled()
            && let Err(error) = made.and_then(|made| made.into_iter().try_for_each(adopt))
            && state.connections.fail_connect(peer)
        {
            self.lose(state, peer, &Loss::Unreached(error));
        }
    }

    /// Handles a peer's connection, in the listener's task.
    fn accept(
        self: &Arc<Self>,
        peer: &EndpointAddress,
        request: PeerRequest,
        mut connection: ControlConnection,
    ) {
        match request {
            // If there is no queue or no room, the closed connection sends the child to rank 0.
            PeerRequest::AddressTable(id) => self.with(|state| {
                let is_reserved = matches!(state.entries.get(&id), Some(Entry::Reserved(_)));
                if is_reserved || state.children.contains_key(&id) {
                    _ = state.children(id).0.try_send(connection);
                }
            }),
            // If this rank is not regrouping, the closed connection sends the survivor elsewhere.
            PeerRequest::Regroup(id, rank) => self.with(|state| {
                if let Some(Monitor { membership, .. }) = state.monitor(id)
                    && let Some(member) = membership.members.get(rank as usize)
                    && member.address.endpoint == peer.endpoint
                    && let Some(inbox) = &*lock(&membership.regrouping)
                {
                    _ = inbox.try_send((rank, connection));
                }
            }),
            PeerRequest::Decision(id) => {
                _ = connection.send(&self.with(|state| decisions::answer(state, id)));
            }
            PeerRequest::Table(id, table) => decisions::serve(self, id, table, connection),
            PeerRequest::Report(most_calls) => {
                self.send_report(Query { asker: peer.endpoint, most_calls }, connection);
            }
            PeerRequest::Reversed(token) => {
                self.with(|state| state.reversals.deliver(token, peer.endpoint, connection));
            }
            PeerRequest::Status(id) => {
                let state = lock(&self.state);
                let status = match state.entries.get(&id) {
                    Some(Entry::Live(monitor)) => {
                        let membership = Arc::clone(&monitor.membership);
                        drop(state);
                        return status_query::answer(&self.tasks, &membership, connection);
                    }
                    Some(Entry::Reserved(_)) => Some(RankStatus::default()),
                    None if state.replaced.contains(&id) => {
                        Some(RankStatus { regrouped: true, ..RankStatus::default() })
                    }
                    None => None,
                };
                drop(state);
                // A client that has given up needs no answer.
                _ = connection.send(&status);
            }
            PeerRequest::Monitor(direction) => self.change(|state| {
                self.adopt(state, peer.endpoint, Ok(vec![(direction, connection)]));
            }),
            PeerRequest::Link(_) | PeerRequest::Probe | PeerRequest::Findings => {}
        }
    }
}
