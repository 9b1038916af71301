//! A communicator's rank map: which peer each rank is, and which channel leads to it.

use std::sync::Arc;
use std::time::Instant;

use outrigger_core::Rank;
use outrigger_core::link::Geometry;
use outrigger_core::memory::{RegionId, View};
use outrigger_core::mux::{ChannelId, CommunicatorId};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::connect::EndpointAddress;
use crate::link::LinkId;

/// Set in the id of a communicator's standby channels, on which its hosts stand in for their DPUs.
pub const STANDBY: CommunicatorId = 1 << 63;
/// An id is never used again once its channels have closed, so each epoch of offload has its
/// own. The epoch is above these bits.
const OWN_BITS: u32 = 40;
pub const MAX_GENERATION: u32 = (STANDBY >> OWN_BITS) as u32 - 1;

/// What the daemons call the communicator `id` in this `epoch` of offload.
pub fn offload_id(id: CommunicatorId, epoch: u32) -> CommunicatorId {
    id | CommunicatorId::from(epoch) << OWN_BITS
}

/// The host's communicator that has channels with this id.
pub(super) fn owner_id(id: CommunicatorId) -> CommunicatorId {
    id & ((1 << OWN_BITS) - 1)
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Member {
    pub address: Arc<EndpointAddress>,
    /// What that endpoint calls the communicator.
    pub id: CommunicatorId,
}

impl Member {
    /// A rank and its host, as messages name them.
    pub fn name(members: &[Self], rank: Rank) -> String {
        match members.get(rank as usize) {
            Some(member) => format!("rank {rank} on {}", member.address.node.name),
            None => format!("rank {rank}"),
        }
    }

    /// `error` as a failure of one rank to connect to another. Every rank may hear it, so it names both.
    pub fn unreached(members: &[Self], [from, to]: [Rank; 2], error: Error) -> Error {
        let action = format!("rank {from} cannot connect to {}", Self::name(members, to));
        error.during(action).blaming([to])
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum ChannelState {
    #[default]
    Unused,
    Connecting,
    Open(LinkId, ChannelId),
    /// The peer has gone, or the communicator has closed its channels.
    Closed,
}

/// What a worker keeps for each communicator, beside the communicator's own state.
pub struct RankMap {
    pub(super) id: CommunicatorId,
    pub(super) rank: Rank,
    pub(super) members: Arc<[Member]>,
    pub(super) geometry: Geometry,
    /// By rank, then by kind of channel.
    pub(super) peers: Vec<[ChannelState; 2]>,
    /// The links between a host and its DPU, and the id that both ends of those use.
    pub(super) offload: Vec<(LinkId, ChannelState)>,
    pub(super) offload_id: CommunicatorId,
    pub(super) offload_geometry: Geometry,
    /// During start-up, when a link must be open. Afterwards only the calls' timeout applies.
    pub(super) connect_by: Option<Instant>,
    /// Why a link could not be set up, or scratch memory not be had.
    pub(super) failure: Option<Error>,
    /// The links whose peers wait for a clear-to-send.
    pub(super) requests: Vec<LinkId>,
    /// The other processes' regions that the running calls have mapped.
    pub(super) mapped: Vec<RegionId>,
    /// The blocks of scratch memory that they have borrowed.
    pub(super) scratch: Vec<View>,
    /// The map of its standby channels, once those are wanted.
    pub(super) standby: Option<Box<RankMap>>,
}

impl RankMap {
    /// For `rank`, which must be one of `members`, with engines that have `geometry`.
    pub fn new(rank: Rank, members: Arc<[Member]>, geometry: Geometry) -> Self {
        Self {
            id: members[rank as usize].id,
            offload_id: members[rank as usize].id,
            standby: None,
            rank,
            peers: vec![Default::default(); members.len()],
            members,
            geometry,
            offload: Vec::new(),
            offload_geometry: geometry,
            connect_by: None,
            failure: None,
            requests: Vec::new(),
            mapped: Vec::new(),
            scratch: Vec::new(),
        }
    }

    /// Adds the links between a host and its DPU, on which the communicator is called `id`.
    pub fn with_offload(
        mut self,
        links: &[LinkId],
        id: CommunicatorId,
        geometry: Geometry,
    ) -> Self {
        self.set_offload(links, id, geometry);
        self
    }

    pub(super) fn set_offload(&mut self, links: &[LinkId], id: CommunicatorId, geometry: Geometry) {
        self.offload = links.iter().map(|&link| (link, ChannelState::Unused)).collect();
        (self.offload_id, self.offload_geometry) = (id, geometry);
    }

    pub(super) fn standby(&mut self) -> &mut Self {
        self.standby.get_or_insert_with(|| {
            let member = |it: &Member| Member { id: it.id | STANDBY, ..it.clone() };
            Box::new(Self::new(self.rank, self.members.iter().map(member).collect(), self.geometry))
        })
    }

    /// The map that has the channels to peers with this id.
    pub(super) fn part(&mut self, id: CommunicatorId) -> &mut Self {
        if id == self.id | STANDBY { self.standby() } else { self }
    }

    pub(super) fn has_mapped(&self, region: RegionId) -> bool {
        self.mapped.contains(&region)
            || self.standby.as_ref().is_some_and(|it| it.has_mapped(region))
    }
}
