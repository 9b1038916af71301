//! A worker's links, and the traffic on them that belongs to no engine.

use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

use outrigger_core::Rank;
use outrigger_core::engine::Channel;
use outrigger_core::link::Geometry;
use outrigger_core::mux::{CommunicatorId, Event, Eviction, Mux};
use rangemap::RangeInclusiveSet;

use super::closing::{Linger, Side};
use super::rank_map::{ChannelState, Member};
use super::regions::Regions;
use super::scratch::ScratchPool;
use crate::connect::{Connector, EndpointAddress, Generation, PeerId};
use crate::link::{AnyLink, DrivenLink, LinkId};
use crate::progress::LinkSet;
use crate::timeouts::HEAD_OF_LINE;
use crate::{Error, Result};

/// A channel gets the credit of this many times its engine's slice. Credit comes back in frames, and
/// with less a sender would often have to copy those out of the link to reach it.
const CREDIT_SLICES: u32 = 4;

/// What waits for a link to be set up.
pub type PendingChannel = (CommunicatorId, Rank, Channel);

#[derive(Default)]
struct LinkState {
    mux: Mux,
    /// Its peer, unless it is between a host and its DPU.
    peer: Option<(PeerId, Generation)>,
    /// How many communicators have channels on it.
    users: usize,
    is_unread: bool,
    awaits_service: bool,
    /// The count of frames taken when its head was first seen to lie still, and the time.
    still_since: Option<(u64, Instant)>,
    linger: Linger,
}

pub struct Network {
    /// Before the memory that they may be using.
    pub links: LinkSet,
    /// By link.
    states: Vec<LinkState>,
    peers: HashMap<PeerId, LinkId>,
    connector: Connector,
    connecting: HashMap<PeerId, Vec<PendingChannel>>,
    /// The links on which each communicator has a channel.
    channels: BTreeSet<(CommunicatorId, LinkId)>,
    /// Ids are given out in order, so this has about as many runs as there are live communicators.
    pub ended: RangeInclusiveSet<CommunicatorId>,
    /// The links that may hold a frame.
    unread: Vec<LinkId>,
    /// The links whose multiplexers need attention, or that have failed.
    to_service: Vec<LinkId>,
    /// For the worker to pass on.
    pub events: Vec<(Event, LinkId)>,
    /// Whether a peer may want any link for another channel: there have been several communicators,
    /// or a probe.
    pub expects_channels: bool,
    pub regions: Regions,
    pub scratch: ScratchPool,
}

impl Network {
    pub fn new(connector: Connector) -> Result<Self> {
        Ok(Self {
            links: LinkSet::new(connector.context().clone())?,
            states: Vec::new(),
            peers: HashMap::new(),
            connector,
            connecting: HashMap::new(),
            channels: BTreeSet::new(),
            ended: RangeInclusiveSet::new(),
            unread: Vec::new(),
            to_service: Vec::new(),
            events: Vec::new(),
            expects_channels: false,
            regions: Regions::default(),
            scratch: ScratchPool::default(),
        })
    }

    #[inline(always)]
    pub fn get(&mut self, link: LinkId) -> (&mut Mux, &mut dyn DrivenLink) {
        (&mut self.states[link as usize].mux, self.links.get(link))
    }

    #[inline(always)]
    pub(super) fn touch(&mut self, link: LinkId) -> (&mut Mux, &mut AnyLink) {
        (&mut self.states[link as usize].mux, self.links.touch(link))
    }

    pub fn add(
        &mut self,
        link: Box<dyn DrivenLink>,
        peer: Option<(PeerId, Generation)>,
    ) -> Result<LinkId> {
        let id = self.links.insert(link)?;
        self.states.resize_with(self.states.len().max(id as usize + 1), LinkState::default);
        self.states[id as usize] = LinkState { peer, is_unread: true, ..LinkState::default() };
        self.unread.push(id);
        self.peers.extend(peer.map(|(peer, _)| (peer, id)));
        Ok(id)
    }

    /// Adds a link between a host and its DPU.
    pub fn add_offload(&mut self, mut link: Box<dyn DrivenLink>) -> Result<LinkId> {
        link.expose_ordinary_memory();
        self.add(link, None)
    }

    pub fn remove(&mut self, link: LinkId) {
        let LinkState { peer, users, .. } = std::mem::take(&mut self.states[link as usize]);
        if let Some((peer, _)) = peer.filter(|(peer, _)| self.peers.get(peer) == Some(&link)) {
            self.peers.remove(&peer);
        }
        if users > 0 {
            self.channels.retain(|&(_, used)| used != link);
        }
        self.unread.retain(|&other| other != link);
        self.to_service.retain(|&other| other != link);
        self.events.retain(|&(_, other)| other != link);
        drop(self.links.remove(link));
    }

    pub fn linger(&mut self, link: LinkId) -> &mut Linger {
        &mut self.states[link as usize].linger
    }

    pub fn note_gone(&mut self, peer: PeerId) {
        if let Some(&link) = self.peers.get(&peer) {
            self.linger(link).is_peer_gone = true;
        }
    }

    pub fn users(&self, link: LinkId) -> usize {
        self.states[link as usize].users
    }

    pub fn link_to(&self, peer: &EndpointAddress) -> Option<LinkId> {
        self.peers.get(&peer.endpoint).copied()
    }

    pub fn peer_links(&self) -> Vec<LinkId> {
        self.peers.values().copied().collect()
    }

    /// The link on which a channel to `peer` belongs. One that has failed may still have its frames.
    pub fn find(
        &mut self,
        peer: &EndpointAddress,
        id: CommunicatorId,
        kind: Channel,
    ) -> Option<LinkId> {
        let link = self.link_to(peer)?;
        let (mux, raw) = self.get(link);
        if mux.failure().or(raw.failure()).is_none() {
            return Some(link);
        }
        self.abandon(link);
        self.states[link as usize].mux.has(id, kind).then_some(link)
    }

    pub fn is_opened_by(&self, peer: &EndpointAddress, id: CommunicatorId, kind: Channel) -> bool {
        self.link_to(peer).is_some_and(|link| self.states[link as usize].mux.has(id, kind))
    }

    pub fn open(
        &mut self,
        link: LinkId,
        ends: (CommunicatorId, CommunicatorId),
        kind: Channel,
        geometry: Geometry,
    ) -> ChannelState {
        self.note(ends.0, link);
        let (mux, raw) = self.get(link);
        let segments =
            (CREDIT_SLICES * geometry.slice_segments() as u32).min(Geometry::MAX_SLICE_SEGMENTS);
        let roomy = Geometry::new(geometry.segment_bytes() as u32, segments).unwrap_or(geometry);
        let opened = mux.open(ends, kind, roomy);
        mux.flush(raw);
        opened.map_or(ChannelState::Closed, |channel| ChannelState::Open(link, channel))
    }

    /// Starts to set up a link, which [`Network::take_outcome`] then gives to the channel that waits.
    pub fn connect(
        &mut self,
        [ours, theirs]: [&Member; 2],
        (rank, kind): (Rank, Channel),
        deadline: Option<Instant>,
    ) {
        self.connecting.entry(theirs.address.endpoint).or_default().push((ours.id, rank, kind));
        self.connector.request(&ours.address, &theirs.address, deadline);
    }

    /// Takes in a link that has been set up, or has failed to be. Returns who was waiting for it.
    pub fn take_outcome(&mut self) -> Option<(Vec<PendingChannel>, Option<Error>)> {
        let (peer, generation, link) = self.connector.take()?;
        let added = link.and_then(|link| {
            tracing::debug!(peer, transport = %link.transport(), "connected");
            self.add(link, Some((peer, generation)))
        });
        if added.is_err() {
            self.connector.forget(peer, generation);
        }
        Some((self.connecting.remove(&peer).unwrap_or_default(), added.err()))
    }

    pub fn links_of(&self, id: CommunicatorId, side: Side) -> Vec<LinkId> {
        let links = self.channels.range((id, 0)..=(id, LinkId::MAX)).map(|&(_, link)| link);
        let is_peers = side == Side::Peers;
        links.filter(|&link| self.states[link as usize].peer.is_some() == is_peers).collect()
    }

    fn note(&mut self, id: CommunicatorId, link: LinkId) {
        self.states[link as usize].users += usize::from(self.channels.insert((id, link)));
    }

    /// Says that a communicator has finished with a link.
    pub fn forget(&mut self, id: CommunicatorId, link: LinkId) {
        self.states[link as usize].users -= usize::from(self.channels.remove(&(id, link)));
        self.schedule_service(link);
    }

    /// Clears the peers on these links for the collectives up to `begun`, and keeps those that wait on.
    #[cold]
    pub fn clear(&mut self, id: CommunicatorId, begun: u64, requests: &mut Vec<LinkId>) {
        requests.retain(|&link| {
            self.channels.contains(&(id, link)) && !self.get(link).0.clear(id, begun)
        });
    }

    #[inline(always)]
    pub fn flush(&mut self) {
        let Self { links, states, to_service, .. } = self;
        links.flush(|link| {
            let state = &mut states[link as usize];
            if state.mux.needs_attention() && !std::mem::replace(&mut state.awaits_service, true) {
                to_service.push(link);
            }
        });
    }

    /// Takes in what has arrived. Returns whether anything had.
    #[inline]
    pub fn poll(&mut self) -> bool {
        let Self { links, states, unread, .. } = self;
        links.poll(|link| {
            if !std::mem::replace(&mut states[link as usize].is_unread, true) {
                unread.push(link);
            }
        })
    }

    /// The same if there is need. An engine finds a frame in shared memory by itself, but not one that
    /// is in a socket or a CQ.
    #[inline(always)]
    pub fn poll_nics(&mut self) -> bool {
        !self.links.is_all_shm() && self.poll()
    }

    #[inline]
    pub fn needs_attention(&self) -> bool {
        !self.to_service.is_empty()
    }

    /// Sends control frames and collects events. If `may_evict`, it also copies out the frames that
    /// hold up a channel. Returns whether anything moved.
    pub fn service(&mut self, may_evict: bool) -> bool {
        let (mut moved, mut index) = (false, 0);
        while let Some(&link) = self.to_service.get(index) {
            let (mux, raw) = self.get(link);
            moved |= may_evict && mux.is_blocked() && mux.unblock(raw);
            if mux.failure().is_some() {
                self.abandon(link);
            }
            moved |= self.collect_events(link);
            let (mux, raw) = self.get(link);
            moved |= mux.flush(raw);
            let (stays, has_failed) = (mux.needs_attention(), mux.failure().is_some());
            let state = &mut self.states[link as usize];
            if has_failed && !stays && state.users == 0 && state.peer.is_some() {
                self.remove(link);
            } else if stays {
                index += 1;
            } else {
                state.awaits_service = false;
                self.to_service.swap_remove(index);
            }
        }
        self.flush();
        moved
    }

    /// Reads the links that no engine may be reading. With the time, it also clears those whose head
    /// has lain still for too long, and returns when to do so again.
    pub fn read(&mut self, now: Option<Instant>) -> Option<Instant> {
        let (mut index, mut again) = (0, None::<Instant>);
        while let Some(&link) = self.unread.get(index) {
            let LinkState { mux, still_since, is_unread, .. } = &mut self.states[link as usize];
            let raw = self.links.get(link);
            *is_unread = mux.look(raw, Eviction::None);
            if let Some(now) =
                now.filter(|_| *is_unread && (self.expects_channels || mux.channels() > 1))
            {
                let since = still_since.filter(|&(taken, _)| taken == mux.taken());
                let mut since = since.map_or(now, |(_, since)| since);
                if now >= since + HEAD_OF_LINE {
                    (*is_unread, since) = (mux.look(raw, Eviction::All), now);
                }
                *still_since = Some((mux.taken(), since));
                let due = is_unread.then_some(since + HEAD_OF_LINE);
                again = again.into_iter().chain(due).min();
            }
            let has_failed = mux.failure().is_some();
            match *is_unread {
                true => index += 1,
                false => _ = self.unread.swap_remove(index),
            }
            if has_failed {
                self.schedule_service(link);
            }
        }
        self.flush();
        again
    }

    fn schedule_service(&mut self, link: LinkId) {
        if !std::mem::replace(&mut self.states[link as usize].awaits_service, true) {
            self.to_service.push(link);
        }
    }

    /// Ends a link that has failed, so that its peer hears of that and another can be set up.
    #[cold]
    fn abandon(&mut self, link: LinkId) {
        self.quiesce(link);
        if let Some((peer, generation)) = self.states[link as usize].peer {
            self.connector.forget(peer, generation);
        }
    }

    fn collect_events(&mut self, link: LinkId) -> bool {
        let mut any = false;
        while let Some(event) = self.states[link as usize].mux.take_event() {
            any = true;
            match event {
                Event::Opened(id) if self.ended.contains(&id) => {
                    // A communicator that is still closing does this itself.
                    if !self.channels.contains(&(id, link)) {
                        let (mux, raw) = self.get(link);
                        mux.close(id, raw);
                    }
                }
                Event::Opened(id) => self.note(id, link),
                Event::Requested(_) | Event::Ready(_) => {}
            }
            self.events.push((event, link));
        }
        any
    }
}
