//! Has a peer connect to this endpoint, when a firewall or a NAT keeps this endpoint from it.
//!
//! The request travels over the [neighbours'](super::monitor) connections, each hop nearer to the
//! peer's rank. It is repeated until it has an outcome, since a rank on the way may not be ready.
//!
//! ```text
//! client               ranks between               peer
//!    ────── Ask ────────────▶ ────── Ask ───────────▶
//!    ◀───── Failed ────────── ◀───── Failed ─────────   from whichever can do no more, or else:
//!    ◀────────── handshake, Reversed(token) ─────────
//!    ─────────── the client's own request ──────────▶   the peer serves it like any other
//! ```

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use async_channel::Sender;
use futures::future::BoxFuture;
use outrigger_core::Rank;
use outrigger_core::mux::CommunicatorId;
use serde::{Deserialize, Serialize};

use super::connections::{Connections, Message};
use super::control::{Shared, State};
use super::monitor::Monitor;
use crate::connect::{EndpointAddress, PeerId, PeerRequest, Reverser};
use crate::link::secure_random;
use crate::task::{pause, unless};
use crate::timeouts::{CONNECT_STAGGER, NEIGHBOUR_START, never, retry_pause};
use crate::{ControlConnection, Error, ErrorKind, Result};

/// How many communicators' neighbours are asked in turn to pass a request on.
const MOST_ROUTES: usize = 3;
/// Twice what the largest communicator needs. It ends a loop that a faulty peer could cause.
const MOST_HOPS: usize = 32;

#[derive(Serialize, Deserialize)]
pub struct Reversal {
    token: u64,
    /// The endpoints between the client, which is first, and the receiver.
    path: Vec<PeerId>,
    step: Step,
}

#[derive(Serialize, Deserialize)]
enum Step {
    /// `id` is the receiver's for the communicator.
    Ask {
        id: CommunicatorId,
        client: Rank,
        peer: Rank,
    },
    Failed,
}

#[derive(Default)]
pub struct Reversals {
    /// By token, whom this endpoint has asked, and where the outcome goes.
    asked: HashMap<u64, (PeerId, Sender<Option<ControlConnection>>)>,
    /// The tokens for which it is connecting.
    serving: HashSet<u64>,
}

impl Reversals {
    /// Gives a peer's connection to whoever asked for it, if that still waits.
    pub fn deliver(&self, token: u64, peer: PeerId, connection: ControlConnection) {
        if let Some((_, outcome)) = self.asked.get(&token).filter(|(asked, _)| *asked == peer) {
            _ = outcome.try_send(Some(connection));
        }
    }
}

/// Forgets a request when its client stops waiting.
struct Asking<'a>(&'a Arc<Shared>, u64);

impl Drop for Asking<'_> {
    fn drop(&mut self) {
        if !self.0.tasks.is_inherited() {
            self.0.with(|state| state.reversals.asked.remove(&self.1));
        }
    }
}

impl Reverser for Shared {
    fn reverse(self: Arc<Self>, peer: PeerId) -> BoxFuture<'static, Option<ControlConnection>> {
        Box::pin(async move {
            let (started, mut failed) = (Instant::now(), Vec::new());
            while failed.len() < MOST_ROUTES {
                let (asking, (sender, outcome)) =
                    (Asking(&self, secure_random().ok()?), async_channel::bounded(1));
                self.with(|state| state.reversals.asked.insert(asking.1, (peer, sender)));
                loop {
                    let route = self.with(|state| self.ask(state, peer, asking.1, &failed));
                    let may_wait = || started.elapsed() < NEIGHBOUR_START;
                    if route.is_none() && !(may_wait() && self.with(|it| is_starting(it, peer))) {
                        return None;
                    }
                    let again = pause(retry_pause(CONNECT_STAGGER, started.elapsed()));
                    match unless(outcome.recv(), again).await {
                        Some(Ok(Some(connection))) => return Some(connection),
                        Some(_) => break failed.extend(route),
                        None => {}
                    }
                }
            }
            None
        })
    }
}

impl Shared {
    /// Sends a request by the shortest way that has not `failed`. Returns that way's communicator.
    fn ask(
        &self,
        state: &mut State,
        peer: PeerId,
        token: u64,
        failed: &[CommunicatorId],
    ) -> Option<CommunicatorId> {
        let routes = shared_with(state, peer)
            .filter(|(monitor, _)| !failed.contains(&monitor.membership.id()))
            .filter_map(|(it, rank)| Some((it, rank, next_hop(it, rank, &state.connections)?)));
        let (monitor, rank, hop) =
            routes.min_by_key(|(it, rank, hop)| (hop != rank, it.membership.id()))?;
        let membership = Arc::clone(&monitor.membership);
        let next = &membership.members[hop as usize];
        let step = Step::Ask { id: next.id, client: membership.rank, peer: rank };
        let path = vec![self.identity.address.endpoint];
        let request = Message::Reversal(Reversal { token, path, step });
        state.connections.send(next.address.endpoint, request);
        Some(membership.id())
    }

    pub(super) fn receive_reversal(self: &Arc<Self>, state: &mut State, reversal: Reversal) {
        let Reversal { token, mut path, step } = reversal;
        let Step::Ask { id, client, peer } = step else { return fail(state, token, path) };
        if state.reserved.contains_key(&id) {
            return;
        }
        let is_valid =
            |it: &&Monitor| client.max(peer) < it.membership.size() && path.len() < MOST_HOPS;
        let Some(monitor) = state.monitors.get(&id).filter(is_valid) else {
            return fail(state, token, path);
        };
        let membership = Arc::clone(&monitor.membership);
        if peer == membership.rank {
            if state.reversals.serving.insert(token) {
                let this = Arc::clone(self);
                self.tasks.spawn(async move {
                    let served = this.serve(membership.ends(client), token).await;
                    this.with(|state| {
                        state.reversals.serving.remove(&token);
                        served.unwrap_or_else(|_| fail(state, token, path));
                    });
                });
            }
        } else if let Some(hop) = next_hop(monitor, peer, &state.connections) {
            let next = &membership.members[hop as usize];
            path.push(self.identity.address.endpoint);
            let request = Reversal { token, path, step: Step::Ask { id: next.id, client, peer } };
            state.connections.send(next.address.endpoint, Message::Reversal(request));
        } else if monitor.awaited.is_empty() {
            fail(state, token, path);
        }
    }

    /// Connects to a client, and hands the connection to the service that it then asks for.
    async fn serve(&self, [ours, theirs]: [&Arc<EndpointAddress>; 2], token: u64) -> Result<()> {
        // A client that is stopped is waited for, and one that has given up closes the connection.
        let connecting = self.identity.connect(ours, theirs, PeerRequest::Reversed(token), never());
        let mut connection = connecting.await?;
        let request = connection.receive().await?;
        connection.deadline = Instant::now() + self.identity.settings.connect_timeout;
        match self.handlers.find(&self.identity, request) {
            Some(handler) => handler(theirs.redacted(), request, connection),
            None => connection.refuse(&Error::new(ErrorKind::PeerLost, "it has gone")),
        }
        Ok(())
    }
}

/// Passes word that a request has failed one hop back, or to the client if that is here.
fn fail(state: &mut State, token: u64, mut path: Vec<PeerId>) {
    if let Some(previous) = path.pop() {
        let failed = Reversal { token, path, step: Step::Failed };
        state.connections.send(previous, Message::Reversal(failed));
    } else if let Some((_, outcome)) = state.reversals.asked.get(&token) {
        _ = outcome.try_send(None);
    }
}

/// Each communicator that has `peer`, with its rank there.
fn shared_with(state: &State, peer: PeerId) -> impl Iterator<Item = (&Monitor, Rank)> {
    state.monitors.values().filter_map(move |monitor| {
        let rank = monitor.membership.members.iter().position(|it| it.address.endpoint == peer)?;
        Some((monitor, rank as Rank))
    })
}

/// Whether neighbours that could pass a request to `peer` may yet connect.
fn is_starting(state: &State, peer: PeerId) -> bool {
    shared_with(state, peer).any(|(monitor, _)| !monitor.awaited.is_empty())
        && !shared_with(state, peer).any(|(monitor, rank)| monitor.gone.contains_key(&rank))
}

/// Of the connected ranks, the nearest to `peer` round the ring, if it is nearer than this one.
fn next_hop(monitor: &Monitor, peer: Rank, connections: &Connections) -> Option<Rank> {
    let membership = &monitor.membership;
    let distance = |rank: Rank| rank.abs_diff(peer).min(membership.size() - rank.abs_diff(peer));
    let is_connected =
        |&rank: &Rank| connections.is_connected(membership.members[rank as usize].address.endpoint);
    let candidates = monitor.neighbours.iter().copied().chain([peer]).filter(is_connected);
    candidates.filter(|&it| distance(it) < distance(membership.rank)).min_by_key(|&it| distance(it))
}
