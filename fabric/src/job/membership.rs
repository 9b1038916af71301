//! One rank's state in a communicator, as its owner and the control plane's tasks share it.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use async_channel::Sender;
use futures::future::BoxFuture;
use outrigger_core::Rank;
use outrigger_core::mux::CommunicatorId;

use super::notification::Events;
use crate::connect::{EndpointAddress, Identity, PeerRequest};
use crate::endpoint::Member;
use crate::lock;
use crate::{ControlConnection, Result};

/// The connection of a rank that wants to be among the survivors.
pub type RegroupRequest = (Rank, ControlConnection);

/// Asks a rank's daemon for a sign of life. It gives the daemon's name if there is none.
pub type DaemonCheck = Box<dyn Fn() -> BoxFuture<'static, Option<String>> + Send + Sync>;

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
    pub daemon_check: OnceLock<DaemonCheck>,
}

impl Membership {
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
}
