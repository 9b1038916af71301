//! How a communicator leaves links that others go on using.

use std::time::{Duration, Instant};

use outrigger_core::mux::{CommunicatorId, Eviction};

use super::links::Links;
use super::network::Network;
use super::rank_map::{ChannelState, STANDBY};
use crate::link::{LinkId, Transport};
use crate::timeouts::{SHARED_LINK_QUIESCE, never};

/// Whether the last frames on a link are worth waiting for.
#[derive(Clone, Copy, Default)]
pub struct Linger {
    until: Option<Instant>,
    /// The count of frames taken when the peer was blamed for a failure. Another frame clears it.
    suspected_at: Option<u64>,
    pub(super) is_peer_gone: bool,
}

/// Some of a communicator's channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// Those to other ranks.
    Peers,
    /// Those between a host and its DPU.
    Offload,
}

/// How far the closing of some channels has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Closing {
    /// The peers still have time to confirm it.
    Pending,
    /// Nothing can touch the communicator's memory by those channels.
    Quiesced,
    /// A peer that maps the memory is stopped, and may still touch it.
    Unconfirmed,
}

impl Links<'_> {
    /// Has the endpoint's end wait, for up to `timeout` from now, until the peers have all that this
    /// communicator sent.
    pub fn linger(&mut self, timeout: Duration) {
        let until = Instant::now().checked_add(timeout).unwrap_or_else(never);
        let ids = [self.map.id, self.map.id | STANDBY];
        for link in ids.map(|id| self.network.links_of(id, Side::Peers)).concat() {
            let linger = self.network.linger(link);
            linger.until = linger.until.max(Some(until));
        }
    }

    /// Says that `rank` is stopped or lost, so that the endpoint's end does not wait for it.
    pub fn suspect(&mut self, rank: usize) {
        let member = self.map.members.get(rank);
        if let Some(link) = member.and_then(|member| self.network.link_to(&member.address)) {
            self.network.linger(link).suspected_at = Some(self.network.get(link).0.taken());
        }
    }

    /// Closes the channels of one side, which the engine must not use again. It may be asked again.
    /// Once the peers' confirmation is `overdue`, it does without.
    pub fn close(&mut self, side: Side, overdue: Option<Duration>) -> Closing {
        let has_standby = side == Side::Peers && self.map.standby.is_some();
        let standby = has_standby.then(|| self.standby().close(side, overdue));
        match (self.close_own(side, overdue), standby) {
            (Closing::Pending, _) | (_, Some(Closing::Pending)) => Closing::Pending,
            (Closing::Quiesced, Some(standby)) => standby,
            (own, _) => own,
        }
    }

    /// Closes the channels to the DPU while those to peers go on. It is to be asked until it returns
    /// true, when the DPU can touch none of the communicator's memory. A QP does not tell of its peer's
    /// end, so those to a daemon that `is_lost` are ended.
    pub fn leave_offload(&mut self, is_lost: bool) -> bool {
        if is_lost {
            self.end_rdma_links(Side::Offload, SHARED_LINK_QUIESCE);
        }
        self.map.offload.iter_mut().for_each(|it| it.1 = ChannelState::Closed);
        let is_quiesced = self.network.close(self.map.offload_id, Side::Offload);
        if is_quiesced {
            self.map.offload.clear();
        }
        is_quiesced
    }

    fn id_on(&self, side: Side) -> CommunicatorId {
        if side == Side::Offload { self.map.offload_id } else { self.map.id }
    }

    fn close_own(&mut self, side: Side, overdue: Option<Duration>) -> Closing {
        match side {
            Side::Peers => {
                let channels = self.map.peers.as_flattened_mut().iter_mut();
                channels
                    .filter(|it| **it != ChannelState::Unused)
                    .for_each(|it| *it = ChannelState::Closed);
            }
            Side::Offload => self.map.offload.iter_mut().for_each(|it| it.1 = ChannelState::Closed),
        }
        let id = self.id_on(side);
        self.network.ended.insert(id..=id);
        if self.network.close(id, side) {
            Closing::Quiesced
        } else if !overdue.is_some_and(|overdue| self.end_rdma_links(side, overdue)) {
            Closing::Pending
        } else if self.network.close(id, side) {
            Closing::Quiesced
        } else {
            Closing::Unconfirmed
        }
    }

    /// Ends the verbs links on which closing is unconfirmed, and with them every communicator that
    /// uses one. Nothing else stops a NIC. On shared memory it would stop nobody.
    ///
    /// Returns false if it has spared one for now, going by how long confirmation is `overdue`.
    fn end_rdma_links(&mut self, side: Side, overdue: Duration) -> bool {
        let mut is_done = true;
        for link in self.network.links_of(self.id_on(side), side) {
            if self.network.links.link(link).transport() != Transport::Verbs {
                continue;
            }
            let taken = self.network.get(link).0.taken();
            let is_suspected = self.network.linger(link).suspected_at == Some(taken);
            if overdue < SHARED_LINK_QUIESCE && !is_suspected && self.network.users(link) > 1 {
                is_done = false;
            } else {
                // With no other user, the call's own error says all.
                if self.network.users(link) > 1 {
                    tracing::warn!(
                        "closing an RDMA link whose peer has not let go of a failed call"
                    );
                }
                self.network.quiesce(link);
            }
        }
        is_done
    }
}

impl Network {
    /// Whether the endpoint's end need wait no longer for this link.
    pub fn is_drained(&mut self, link: LinkId) -> bool {
        let Linger { until, suspected_at, is_peer_gone } = *self.linger(link);
        let (mux, link) = self.get(link);
        until.is_none_or(|until| Instant::now() >= until)
            || is_peer_gone
            || suspected_at == Some(mux.taken())
            // The peer has closed every channel too, so it wants nothing more.
            || mux.channels() == 0
            // A frame in a ring outlives the process, and no call ends while a peer still reads its buffers.
            || link.transport() == Transport::Shm
            || link.is_drained()
            || link.failure().is_some()
    }

    /// Returns whether the communicator is quiesced on that side.
    pub fn close(&mut self, id: CommunicatorId, side: Side) -> bool {
        let mut is_quiesced = true;
        for link in self.links_of(id, side) {
            let (mux, raw) = self.get(link);
            let has_failed = mux.failure().or(raw.failure()).is_some();
            if mux.close(id, raw) || (has_failed && self.quiesce(link)) {
                self.forget(id, link);
            } else {
                is_quiesced = false;
            }
        }
        is_quiesced
    }

    /// Closes what is left of a communicator, and waits for no confirmation. Returns whether all
    /// were in hand.
    pub fn retire(&mut self, id: CommunicatorId) -> bool {
        self.ended.insert(id..=id);
        let is_quiesced = self.close(id, Side::Peers) & self.close(id, Side::Offload);
        for side in [Side::Peers, Side::Offload].into_iter().filter(|_| !is_quiesced) {
            self.links_of(id, side).into_iter().for_each(|link| self.forget(id, link));
        }
        is_quiesced
    }

    /// Ends a link. Other communicators keep the frames that had come by it.
    pub fn quiesce(&mut self, link: LinkId) -> bool {
        let (mux, raw) = self.get(link);
        // The first look may stop at a frame that an engine was waiting for.
        let mut taken = None;
        while taken.replace(mux.taken()) != Some(mux.taken()) {
            _ = mux.look(raw, Eviction::All) && mux.look(raw, Eviction::All);
        }
        let is_quiesced = raw.quiesce();
        mux.look(raw, Eviction::None);
        is_quiesced
    }
}
