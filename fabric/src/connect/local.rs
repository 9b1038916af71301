//! Opens shared-memory links over the peer's Unix socket, with no TCP connection and no thread.
//!
//! The socket's name and token are derived from the peer's key, so the whole set-up is the one
//! round trip of the [shared-memory handshake](shm::Handshake).
//!
//! ```text
//! client                              server
//!    ── request, with its generation ──▶
//!    ◀─────── reply, or a close ────────
//! ```
//!
//! A server that will not or cannot take a connection just closes it. The client then falls back on
//! the TCP listener, where it can be told what is wrong, or finds the server gone.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use async_channel::{Receiver, Sender};
use futures::FutureExt;

use super::connector::{LinkRequest, Opened, Shared, Stage};
use super::{Connector, EndpointAddress, Generation, Identity, PeerId, link_geometry};
use crate::link::shm::{self, Address, Handshake, Listener, Step};
use crate::task::{pause, readable, unless};
use crate::timeouts::{ACCEPT_RETRY, RESOURCE_RETRY};
use crate::{Error, ErrorKind};

/// The most connections being made at once, slow ones aside. Each has three descriptors in flight.
const MAX_OUTGOING: usize = 64;

/// The most connections that are accepted before the task yields.
const MAX_ACCEPTED: usize = 256;

/// Where the endpoint that has `address` listens. Only those who have its key can work that out.
fn address(identity: &Identity, address: &EndpointAddress) -> Address {
    let (key, shard) = (identity.key_of(address), identity.shard.to_le_bytes());
    let [name, token] = [&b"local name"[..], b"local token"].map(|what| key.sign(&[what, &shard]));
    Address { name: name as u64, token: [token as u64, (token >> 64) as u64] }
}

impl Connector {
    /// Spends a descriptor on opening shared-memory links several times faster, with peers that do
    /// the same. Where that cannot be done, nothing changes.
    pub fn listening_locally(mut self) -> Self {
        let Shared { identity, tasks, .. } = &*self.shared;
        if !identity.address.may_map() {
            return self;
        }
        let bound = Listener::bind(&address(identity, &identity.address));
        if let Ok(listener) = bound.inspect_err(|error| tracing::debug!("{error}")) {
            let (requests, queued) = async_channel::unbounded();
            let (decline, declined) = async_channel::unbounded();
            tasks.spawn(listen(Arc::clone(&self.shared), listener, declined));
            self.shared.serve_queue(queued, MAX_OUTGOING, move |shared, request, permit| {
                let connecting = connect(Arc::clone(shared), request, decline.clone());
                shared.tasks.spawn(connecting.map(|()| drop(permit)));
            });
            self.local_requests = Some(requests);
        }
        self
    }
}

async fn connect(shared: Arc<Shared>, request: LinkRequest, decline: Sender<LinkRequest>) {
    // This protocol has no round in which to choose between two connections that cross, so a leader
    // chooses its own now.
    let leads = shared.leads(request.ends[1].endpoint);
    let stage = if leads { Stage::ConnectingLocally } else { Stage::Requested };
    let Some(request) = shared.begin(request, stage) else { return };
    match open(&shared, &request).await {
        Some(link) => shared.finish_local(request, link),
        None => drop(decline.try_send(request)),
    }
}

/// Runs the client's side. It returns `None` if the peer has taken nothing, so that a TCP
/// connection can start afresh.
async fn open(shared: &Shared, request: &LinkRequest) -> Option<Opened> {
    let (ours, theirs) = (&shared.identity.address, &request.ends[1]);
    let spec = shared.spec(theirs.endpoint, link_geometry(ours, theirs));
    let client = [ours.endpoint, request.generation.into()];
    let handshake = Handshake::connect(&address(&shared.identity, theirs), client, &spec);
    let handshake = handshake.ok().filter(Handshake::is_same_user)?;
    // These keep room for the reply's two files. By then the peer has its link, and could not be
    // told of a shortage.
    let spare = || handshake.as_fd().try_clone_to_owned().ok();
    let mut spares = Some([spare()?, spare()?]);
    let mut step = handshake.advance().ok()?;
    loop {
        let is_late = Instant::now() >= request.deadline;
        step = match step {
            Step::Open(link) => return Some(Ok(link)),
            Step::HungUp => return None,
            Step::Blocked(_) if is_late => return Some(Err(Handshake::blocked_too_long())),
            Step::Blocked(handshake) => {
                pause(RESOURCE_RETRY).await;
                handshake.advance().ok()?
            }
            Step::Waiting(_) if is_late => {
                let late = Error::new(ErrorKind::Timeout, "the peer did not answer in time");
                return Some(Err(late));
            }
            Step::Waiting(handshake) => {
                readable(&[handshake.as_fd()], Some(request.deadline)).await;
                spares.take();
                match handshake.advance() {
                    Ok(step) => step,
                    Err(error) => return Some(Err(error)),
                }
            }
        };
    }
}

/// Accepts peers' connections, and sends this endpoint's `declined` requests on to TCP.
async fn listen(shared: Arc<Shared>, listener: Listener, declined: Receiver<LinkRequest>) {
    let mut listener = Some(listener);
    loop {
        let sockets = Vec::from_iter(listener.iter().flat_map(Listener::descriptors));
        let retry_at = listener.is_none().then(|| Instant::now() + ACCEPT_RETRY);
        let request = unless(declined.recv(), readable(&sockets, retry_at)).await;
        for _ in 0..MAX_ACCEPTED {
            match listener.as_mut().map(Listener::take) {
                Some(Ok(Some(request))) => _ = accept(&shared, request),
                Some(Ok(None)) => break,
                // Closing it refuses the waiting clients, and needs no spare descriptor.
                Some(Err(_)) | None => {
                    drop(listener);
                    listener =
                        Listener::bind(&address(&shared.identity, &shared.identity.address)).ok();
                    break;
                }
            }
        }
        // A peer that declined may have connected too, and then its connection is accepted by now.
        request.into_iter().flatten().for_each(|request| shared.fall_back(request));
    }
}

struct Client {
    peer: PeerId,
    generation: Generation,
    /// Keeps the client from seeing a failure, and connecting again, before it has been recorded.
    _socket: OwnedFd,
}

/// Closes the connection unless it is the one to set up the link, and can.
fn accept(shared: &Arc<Shared>, request: shm::Request) -> Option<()> {
    let [peer, generation] = request.client;
    let (ours, generation) = (&shared.identity.address, generation.try_into().ok()?);
    // A peer can only lengthen the segments, and lower the credit.
    let own = link_geometry(ours, ours);
    let geometry = request.geometry().filter(|asked| {
        asked.segment_bytes() >= own.segment_bytes() && asked.window() <= own.window()
    })?;
    if shared.advance(peer, generation) != generation || !shared.is_unclaimed(peer) {
        return None;
    }
    let handshake = Handshake::accept(request, &shared.spec(peer, geometry)).ok()?;
    let client = Client { peer, generation, _socket: handshake.as_fd().try_clone_to_owned().ok()? };
    shared.claim(peer, generation).then(|| reply(shared, handshake, client))
}

fn reply(shared: &Arc<Shared>, handshake: Handshake, client: Client) {
    let outcome = match handshake.advance() {
        Ok(Step::Open(link)) => Ok(link),
        Ok(Step::Blocked(handshake) | Step::Waiting(handshake)) => {
            let later = Arc::clone(shared);
            let retry = pause(RESOURCE_RETRY).map(move |()| reply(&later, handshake, client));
            return shared.tasks.spawn(retry);
        }
        Ok(Step::HungUp) => Err(Error::new(ErrorKind::PeerLost, "the peer disconnected")),
        Err(error) => Err(error),
    };
    if outcome.is_err() {
        shared.advance(client.peer, client.generation.saturating_add(1));
    }
    shared.deliver((client.peer, client.generation, outcome));
}
