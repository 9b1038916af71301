//! Opens the link between two endpoints, in the background and only when one of them asks.
//!
//! The endpoint that wants the link connects to the other's listener. Both may do so at once, so
//! the *leader*, which is the one with the lower id, chooses the connection that is to set the link
//! up. A link that has failed can be replaced, so the two also agree on its *generation*: the
//! number of their earlier links.
//!
//! ```text
//! client                                server
//!    ── handshake, Link(generation) ──▶
//!    ◀───── the later generation ──────
//!    ◀───── chosen, or not ───────────▶  sent by whichever is the leader
//!    ◀───── the transport's set-up ───▶
//! ```
//!
//! A daemon cannot [ask](super::fallback) a peer to connect instead. But both ends of a call ask for
//! its links, so one that cannot reach its peer waits for that one's connection, and tries again.
//!
//! Between processes that share memory there is a [faster way](super::local), which falls back on
//! this one.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use async_channel::{Receiver, Sender};
use futures::channel::oneshot;
use futures::{FutureExt, StreamExt};
use outrigger_core::link::Geometry;

use super::geometry::link_geometry;
use super::transport::{choose, establish, establish_with_probes};
use super::{EndpointAddress, HandlerGuard, Identity, Listener, PeerId, PeerRequest, Service};
use crate::link::{DrivenLink, LinkContext, LinkSpec, Transport};
use crate::task::{Tasks, pause, unless};
use crate::timeouts::{NEIGHBOUR_START, SLOW_CONNECT, never, retry_pause};
use crate::wait::Wakeup;
use crate::{ControlConnection, Error, ErrorKind, Result, lock};

/// The most TCP connections that an endpoint makes at once, slow ones aside. Incoming ones never
/// queue, so the limit cannot cause a deadlock.
const MAX_CONNECTING: usize = 8;

/// How many links between two endpoints have ended.
pub type Generation = u32;

pub(super) type Opened = Result<Box<dyn DrivenLink>>;
type LinkResult = (PeerId, Generation, Opened);

/// How far the present generation of the link to a peer has come.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Stage {
    #[default]
    Idle,
    Requested,
    /// This endpoint leads, and has chosen its own local connection, which the peer may yet close.
    ConnectingLocally,
    /// A connection is setting up the link, or has done so, or has failed to.
    Claimed,
}

/// The stages at which no other connection may set up the link.
const TAKEN: [Stage; 2] = [Stage::ConnectingLocally, Stage::Claimed];

pub(super) struct LinkRequest {
    /// This endpoint and the peer, as the communicator that asked knows them.
    pub ends: [Arc<EndpointAddress>; 2],
    pub deadline: Instant,
    made_at: Instant,
    /// When a daemon stops waiting for a peer that it cannot reach.
    retry_until: Instant,
    /// The generation that is asked for. It is set as the request leaves its queue.
    pub generation: Generation,
}

pub(super) struct Shared {
    pub identity: Identity,
    pub tasks: Tasks,
    context: LinkContext,
    wakeup: Wakeup,
    /// The queue of the links to open over TCP.
    requests: Sender<LinkRequest>,
    peers: Mutex<HashMap<PeerId, (Generation, Stage)>>,
    outcomes: Mutex<VecDeque<LinkResult>>,
}

pub struct Connector {
    pub(super) shared: Arc<Shared>,
    /// The queue of the links to open over Unix sockets, if this endpoint listens on one.
    pub(super) local_requests: Option<Sender<LinkRequest>>,
    _handler: HandlerGuard,
}

impl Connector {
    /// Starts to accept links for `identity` at `listener`. `wakeup` is signalled for each outcome.
    pub fn new(
        listener: &Listener,
        identity: Identity,
        context: LinkContext,
        wakeup: Wakeup,
    ) -> Result<Self> {
        let (tasks, (requests, queued)) = (listener.tasks().sibling(), async_channel::unbounded());
        let (peers, outcomes) = Default::default();
        let shared =
            Arc::new(Shared { identity, tasks, context, wakeup, requests, peers, outcomes });
        shared.serve_queue(queued, MAX_CONNECTING, |shared, request, permit| {
            if let Some(request) = shared.begin(request, Stage::Requested) {
                let theirs = Arc::clone(&request.ends[1]);
                let connecting = Arc::clone(shared).connect(request);
                shared.spawn_setup("connect", &theirs, connecting.map(|()| drop(permit)));
            }
        });
        let server = Arc::clone(&shared);
        let handler = move |peer, request, connection| server.accept(peer, request, connection);
        let _handler = listener.register(&shared.identity, Service::Links, handler);
        Ok(Self { shared, local_requests: None, _handler })
    }

    pub fn context(&self) -> &LinkContext {
        &self.shared.context
    }

    pub(crate) fn tasks(&self) -> &Tasks {
        &self.shared.tasks
    }

    /// Asks for a link and returns at once. Both ends get it, however often either asks. Without a
    /// deadline, a peer that is stopped or busy is waited for.
    pub fn request(
        &self,
        ours: &Arc<EndpointAddress>,
        theirs: &Arc<EndpointAddress>,
        deadline: Option<Instant>,
    ) {
        match lock(&self.shared.peers).entry(theirs.endpoint).or_default() {
            (_, stage @ Stage::Idle) => *stage = Stage::Requested,
            _ => return,
        }
        let made_at = Instant::now();
        let retry_until = deadline.map_or_else(never, |it| it.min(made_at + NEIGHBOUR_START));
        let (ends, deadline) = ([ours, theirs].map(Arc::clone), deadline.unwrap_or_else(never));
        let is_shm = matches!(choose(&ours.node, &theirs.node), Ok(Transport::Shm));
        let queue =
            self.local_requests.as_ref().filter(|_| is_shm).unwrap_or(&self.shared.requests);
        // The queues are unbounded, and open until the connector is dropped.
        let _ = queue.try_send(LinkRequest { ends, deadline, made_at, retry_until, generation: 0 });
    }

    /// A link that is ready, or the reason why one could not be set up.
    pub fn take(&self) -> Option<LinkResult> {
        lock(&self.shared.outcomes).pop_front()
    }

    /// Says that a link has failed, or its set-up has, so that the next request opens another.
    pub fn forget(&self, peer: PeerId, generation: Generation) {
        self.shared.advance(peer, generation.saturating_add(1));
    }
}

impl Drop for Connector {
    fn drop(&mut self) {
        self.shared.tasks.cancel();
    }
}

impl Shared {
    /// Has `start` spawn a task for each request, with at most `limit` running. A task counts
    /// against the limit until it drops its permit. A slow peer must not hold up the others, so
    /// its task soon stops counting.
    pub(super) fn serve_queue(
        self: &Arc<Self>,
        requests: Receiver<LinkRequest>,
        limit: usize,
        start: impl Fn(&Arc<Self>, LinkRequest, oneshot::Sender<()>) + Send + 'static,
    ) {
        let this = Arc::clone(self);
        self.tasks.spawn(requests.for_each_concurrent(limit, move |request| {
            let (permit, released) = oneshot::channel();
            start(&this, request, permit);
            unless(released, pause(SLOW_CONNECT)).map(drop)
        }));
    }

    /// Moves a link on to `next` as its request leaves the queue, unless the peer has opened it
    /// meanwhile.
    pub(super) fn begin(&self, request: LinkRequest, next: Stage) -> Option<LinkRequest> {
        let mut peers = lock(&self.peers);
        let (generation, stage @ Stage::Requested) = peers.get_mut(&request.ends[1].endpoint)?
        else {
            return None;
        };
        *stage = next;
        Some(LinkRequest { generation: *generation, ..request })
    }

    async fn connect(self: Arc<Self>, request: LinkRequest) {
        let LinkRequest { ends: [ref ours, ref theirs], deadline, generation: asked, .. } = request;
        let connected = self.identity.connect(ours, theirs, PeerRequest::Link(asked), deadline);
        let mut connection = match connected.await {
            Ok(connection) => connection,
            Err(error) => return self.retry_or_give_up(request, error),
        };
        match connection.receive().await {
            Ok(generation) => {
                self.advance(theirs.endpoint, generation);
                self.set_up(theirs, generation, connection).await
            }
            Err(error) => self.give_up(theirs.endpoint, asked, error),
        }
    }

    /// A refused connection may mean a firewall or a dead daemon, so it is tried again. If the daemon is
    /// dead, its own host reports that.
    fn retry_or_give_up(&self, request: LinkRequest, error: Error) {
        let ([ours, theirs], waited) = (&request.ends, request.made_at.elapsed());
        let retry_in = retry_pause(SLOW_CONNECT, waited);
        let may_be_reversed = self.identity.reverser.get().is_none()
            && !theirs.is_local_to(ours)
            && matches!(error.kind(), ErrorKind::Connect | ErrorKind::PeerLost);
        if !may_be_reversed || request.retry_until < Instant::now() + retry_in {
            return self.give_up(theirs.endpoint, request.generation, error);
        }
        if waited >= NEIGHBOUR_START {
            tracing::warn!("cannot reach {}, which has not connected: {error}", theirs.node.name);
        }
        let requests = self.requests.clone();
        self.tasks.spawn(pause(retry_in).map(move |()| _ = requests.try_send(request)));
    }

    fn accept(
        self: &Arc<Self>,
        peer: EndpointAddress,
        request: PeerRequest,
        mut connection: ControlConnection,
    ) {
        let PeerRequest::Link(asked) = request else { return };
        let (this, id) = (Arc::clone(self), peer.endpoint);
        let generation = self.advance(id, asked);
        // The client's own deadline, if it has one, ends the connection.
        connection.deadline = never();
        // If this fails, so does the set-up.
        let _ = connection.send(&generation);
        let theirs = peer.clone();
        let work = async move { this.set_up(&peer, generation, connection).await };
        self.spawn_setup("accept", &theirs, work);
    }

    /// A set-up gets a thread of its own if it may block, as verbs do, or time packets, as path probes do.
    fn spawn_setup(
        &self,
        name: &str,
        theirs: &EndpointAddress,
        work: impl Future<Output = ()> + Send + 'static,
    ) {
        let ours = &self.identity.address;
        if ours.is_local_to(theirs) && choose(&ours.node, &theirs.node) != Ok(Transport::Verbs) {
            self.tasks.spawn(work);
        } else {
            self.tasks.spawn_dedicated(name, work);
        }
    }

    /// Sets up the link on `connection`, unless another connection is chosen.
    async fn set_up(
        &self,
        theirs: &EndpointAddress,
        generation: Generation,
        mut connection: ControlConnection,
    ) {
        let (ours, peer) = (&*self.identity.address, theirs.endpoint);
        if self.leads(peer) {
            let is_chosen = self.claim(peer, generation);
            // If this fails, so does the set-up.
            let _ = connection.send(&is_chosen);
            if !is_chosen {
                return;
            }
        } else {
            match connection.receive().await {
                Ok(true) if self.claim(peer, generation) => {}
                Ok(_) => return,
                Err(error) => return self.give_up(peer, generation, error),
            }
        }
        let spec = self.spec(peer, link_geometry(ours, theirs));
        let link = async {
            // Within one machine there are no paths to probe.
            if ours.is_local_to(theirs) {
                connection.may_become_lane = true;
                return establish(&mut connection, &spec, theirs, ours).await;
            }
            establish_with_probes(&mut connection, &spec, theirs, ours).await
        };
        self.deliver((peer, generation, link.await));
    }

    pub(super) fn leads(&self, peer: PeerId) -> bool {
        self.identity.address.endpoint < peer
    }

    pub(super) fn spec(&self, peer: PeerId, geometry: Geometry) -> LinkSpec {
        let (settings, context) = (Arc::clone(&self.identity.settings), self.context.clone());
        LinkSpec { geometry, leads: self.leads(peer), settings, context }
    }

    /// Delivers the outcome of a local connection, unless another connection has been chosen.
    pub(super) fn finish_local(&self, request: LinkRequest, link: Opened) {
        let (peer, generation) = (request.ends[1].endpoint, request.generation);
        if self.claim_unless(peer, generation, &[Stage::Claimed]) {
            self.deliver((peer, generation, link));
        } else {
            self.fall_back(request);
        }
    }

    /// Tries the peer's TCP listener instead of its Unix socket, if the link is still wanted.
    pub(super) fn fall_back(&self, request: LinkRequest) {
        let mut peers = lock(&self.peers);
        let (present, stage) = peers.entry(request.ends[1].endpoint).or_default();
        if (*present, *stage) == (request.generation, Stage::ConnectingLocally) {
            *stage = Stage::Requested;
        }
        if *stage == Stage::Requested {
            let _ = self.requests.try_send(request);
        }
    }

    /// Moves on to `generation` if that is later than the present one, and returns the later.
    pub(super) fn advance(&self, peer: PeerId, generation: Generation) -> Generation {
        let mut peers = lock(&self.peers);
        let (present, stage) = peers.entry(peer).or_default();
        if generation > *present {
            *present = generation;
            *stage = match *stage {
                Stage::Idle | Stage::Claimed => Stage::Idle,
                Stage::Requested | Stage::ConnectingLocally => Stage::Requested,
            };
        }
        *present
    }

    pub(super) fn is_unclaimed(&self, peer: PeerId) -> bool {
        lock(&self.peers).get(&peer).is_none_or(|(_, stage)| !TAKEN.contains(stage))
    }

    /// Returns whether this is the first claim on the present generation.
    pub(super) fn claim(&self, peer: PeerId, generation: Generation) -> bool {
        self.claim_unless(peer, generation, &TAKEN)
    }

    fn claim_unless(&self, peer: PeerId, generation: Generation, taken: &[Stage]) -> bool {
        let mut peers = lock(&self.peers);
        let (present, stage) = peers.entry(peer).or_default();
        let is_first = *present == generation && !taken.contains(stage);
        if is_first {
            *stage = Stage::Claimed;
        }
        is_first
    }

    fn give_up(&self, peer: PeerId, generation: Generation, error: Error) {
        if self.claim(peer, generation) {
            self.deliver((peer, generation, Err(error)));
        }
    }

    pub(super) fn deliver(&self, outcome: LinkResult) {
        lock(&self.outcomes).push_back(outcome);
        self.wakeup.signal();
    }
}
