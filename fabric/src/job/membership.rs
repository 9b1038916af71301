//! One rank's state in a communicator, as its owner and the control plane's tasks share it.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use async_channel::Sender;
use futures::future::BoxFuture;
use outrigger_core::Rank;
use outrigger_core::mux::CommunicatorId;
use serde::de::DeserializeOwned;

use super::consensus::AcceptorState;
use super::notification::Events;
use crate::connect::{EndpointAddress, Identity, PeerId, PeerRequest};
use crate::endpoint::Member;
use crate::{ControlConnection, ErrorKind, Result, lock};

/// The connection of a rank that wants to be among the survivors.
pub type RegroupRequest = (Rank, ControlConnection);

/// Asks a rank's daemon for a sign of life. It gives the daemon's name if there is none.
pub type DaemonCheck = Box<dyn Fn() -> BoxFuture<'static, Option<String>> + Send + Sync>;

/// Why a rank that was asked has given no answer.
#[derive(Clone, Copy)]
pub enum Absence {
    /// It is stopped, or cut off, or has no threads and is busy.
    Silent,
    /// Its port on another machine refuses connections. It has died, or a firewall rejects them.
    Refused,
    /// It has left the communicator, or it was on this machine and its process is gone.
    Gone,
}

pub struct Membership {
    pub rank: Rank,
    pub members: Arc<[Member]>,
    pub identity: Identity,
    /// How many collectives this rank has called.
    pub calls: AtomicU64,
    /// Whether it will make no more calls, and only waits for those in flight.
    pub is_draining: AtomicBool,
    /// The ranks from which it has long been waiting to receive.
    pub awaited_senders: Mutex<Vec<Rank>>,
    /// No other lock is taken, and no system call made, while this one is held.
    pub events: Mutex<Events>,
    /// Where join requests go while this rank is regrouping.
    pub regrouping: Mutex<Option<Sender<RegroupRequest>>>,
    pub vote: Mutex<AcceptorState>,
    pub daemon_check: OnceLock<DaemonCheck>,
}

impl Membership {
    pub fn new(rank: Rank, members: Arc<[Member]>, identity: Identity) -> Self {
        Self {
            rank,
            members,
            identity,
            calls: AtomicU64::new(0),
            is_draining: AtomicBool::new(false),
            awaited_senders: Mutex::default(),
            events: Mutex::default(),
            regrouping: Mutex::default(),
            vote: Mutex::default(),
            daemon_check: OnceLock::new(),
        }
    }

    pub fn id(&self) -> CommunicatorId {
        self.members[self.rank as usize].id
    }

    pub fn size(&self) -> u32 {
        self.members.len() as u32
    }

    pub fn calls(&self) -> u64 {
        self.calls.load(Ordering::Relaxed)
    }

    pub fn events(&self) -> Events {
        lock(&self.events).clone()
    }

    /// This rank's address, and `peer`'s.
    pub fn ends(&self, peer: Rank) -> [&Arc<EndpointAddress>; 2] {
        [self.rank, peer].map(|rank| &self.members[rank as usize].address)
    }

    /// Whether `rank`, which a peer may have made up, is a member at that `endpoint`.
    pub fn is_at(&self, rank: Rank, endpoint: PeerId) -> bool {
        self.members.get(rank as usize).is_some_and(|it| it.address.endpoint == endpoint)
    }

    pub fn is_threadless(&self, rank: Rank) -> bool {
        self.members[rank as usize].address.is_threadless
    }

    /// Connects to `peer` with a request that is made from its id for this communicator.
    pub async fn connect(
        &self,
        peer: Rank,
        request: impl FnOnce(CommunicatorId) -> PeerRequest,
        deadline: Instant,
    ) -> Result<ControlConnection> {
        let ([ours, theirs], id) = (self.ends(peer), self.members[peer as usize].id);
        self.identity.connect(ours, theirs, request(id), deadline).await
    }

    /// The same for a request with one answer, which is `None` from a rank that has left. It fails
    /// only for want of this rank's own resources.
    pub async fn ask<T: DeserializeOwned>(
        &self,
        peer: Rank,
        request: impl FnOnce(CommunicatorId) -> PeerRequest,
        deadline: Instant,
    ) -> Result<Result<T, Absence>> {
        let [ours, theirs] = self.ends(peer);
        match self.connect(peer, request, deadline).await {
            Ok(mut connection) => Ok(match connection.receive::<Option<T>>().await {
                Ok(answer) => answer.ok_or(Absence::Gone),
                Err(_) => Err(Absence::Silent),
            }),
            Err(error) => match error.kind() {
                ErrorKind::System => Err(error),
                ErrorKind::PeerLost if theirs.is_local_to(ours) => Ok(Err(Absence::Gone)),
                ErrorKind::PeerLost => Ok(Err(Absence::Refused)),
                // A network that says that there is no route says nothing of the rank.
                _ => Ok(Err(Absence::Silent)),
            },
        }
    }
}
