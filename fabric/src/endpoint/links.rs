//! A communicator's view of its worker's links. It is the engine's transport.

#![allow(unsafe_code)]

use std::time::Instant;

use outrigger_core::Rank;
use outrigger_core::engine::{self, Channel, Fault, ScratchUse, Short};
use outrigger_core::link::{
    Access, Geometry, Incoming, Link, LinkError, Outgoing, RemoteKey, Sent, Started, Ticket,
};
use outrigger_core::memory::{Span, View};
use outrigger_core::mux::{ChannelId, CommunicatorId, Mux};
use outrigger_core::offload::{Bridge, Reach};
use outrigger_core::wire::Header;
use serde::{Deserialize, Serialize};

use super::network::Network;
use super::rank_map::{ChannelState, RankMap};
use crate::link::{AnyLink, DrivenLink, LinkId, LinkStats, Transport};
use crate::progress::{LinkSet, Waiter};
use crate::{CallRegions, Error};

/// What the link to one peer has carried, for all the communicators that share it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PeerStats {
    /// The peer.
    pub rank: usize,
    /// What carries it.
    pub transport: Transport,
    /// Its counters.
    pub link: LinkStats,
    /// The devices and addresses that it joins, for a person to read.
    pub rails: Vec<String>,
}

/// One communicator's channels. As a [`Link`] it is the channel that was asked for last.
pub struct Links<'a> {
    pub(super) network: &'a mut Network,
    pub(super) map: &'a mut RankMap,
    current: ChannelState,
}

impl<'a> Links<'a> {
    #[inline(always)]
    pub(super) fn new(network: &'a mut Network, map: &'a mut RankMap) -> Self {
        Self { network, map, current: ChannelState::Closed }
    }

    /// A second set of channels to the same peers, for an engine with a sequence of its own.
    pub fn standby(&mut self) -> Links<'_> {
        self.network.expects_channels = true;
        Links::new(self.network, self.map.standby())
    }

    /// As [`Worker::add_link`](super::Worker::add_link).
    pub fn add_link(&mut self, link: Box<dyn DrivenLink>) -> crate::Result<LinkId> {
        self.network.add_offload(link)
    }

    /// Gives it links to a DPU again, after it has [left](Links::leave_offload) the last ones.
    pub fn set_offload(&mut self, links: &[LinkId], id: CommunicatorId, geometry: Geometry) {
        self.map.set_offload(links, id, geometry);
    }

    /// Asks for the links to this rank's two neighbours round the ring, which must open by `deadline`
    /// if there is one. Returns whether they have.
    pub fn open_ring(&mut self, deadline: Option<Instant>) -> bool {
        let (rank, ranks) = (self.map.rank, self.map.members.len() as u32);
        self.map.connect_by = deadline;
        let are_open = [(rank + 1) % ranks, (rank + ranks - 1) % ranks].map(|peer| {
            peer == rank || engine::Transport::link(self, peer, Channel::Collective).is_some()
        });
        if are_open == [true; 2] {
            self.map.connect_by = None;
        }
        are_open == [true; 2]
    }

    /// Pushes out what the engine has queued, as the worker does after a poll. Returns false if a
    /// link now needs a whole turn.
    #[inline(always)]
    pub fn flush(&mut self) -> bool {
        self.network.flush();
        !self.network.needs_attention()
    }

    /// Takes in what has come by socket or CQ, as the worker does between polls. An engine that has
    /// not `moved` will not until something comes, so that is waited for while `waiter` allows.
    #[inline(always)]
    pub fn poll_nics(&mut self, waiter: &mut Waiter, moved: bool) {
        while !self.all().is_all_shm() {
            if self.network.poll() || moved || !waiter.pause_briefly(self.all()) {
                break;
            }
        }
    }

    /// All the worker's links, for a [waiter](Waiter).
    #[inline(always)]
    pub fn all(&self) -> &LinkSet {
        &self.network.links
    }

    /// Lets NICs reach a large call's ordinary memory in place, if the endpoint has used any.
    ///
    /// # Safety
    ///
    /// The call's buffers must stay valid until the result is dropped.
    #[inline(never)]
    pub unsafe fn register(&mut self, command: &mut engine::Command) -> Option<Box<CallRegions>> {
        // SAFETY: the caller's promise is the same.
        unsafe { CallRegions::new(command, self.network.links.verbs_devices()) }
    }

    /// Says that the engine is to probe, and so to wait for channels that only peers can open.
    pub fn expect_channels(&mut self) {
        self.network.expects_channels = true;
    }

    pub fn is_connecting(&self) -> bool {
        self.map.peers.as_flattened().contains(&ChannelState::Connecting)
    }

    /// Why a link could not be set up, or scratch memory not be had. The engine just waits for those.
    #[inline]
    pub fn take_failure(&mut self) -> Option<Error> {
        self.map.failure.take()
    }

    /// The counters of the links to the peers that this communicator has talked to.
    pub fn stats(&self) -> Vec<PeerStats> {
        let stats = self.map.peers.iter().enumerate().filter_map(|(rank, channels)| {
            let link = channels.iter().find_map(|state| match *state {
                ChannelState::Open(link, _) => Some(link),
                ChannelState::Closed => self.network.link_to(&self.map.members[rank].address),
                ChannelState::Unused | ChannelState::Connecting => None,
            });
            let link = self.network.links.link(link?);
            Some(PeerStats {
                rank,
                transport: link.transport(),
                link: link.stats(),
                rails: link.rails(),
            })
        });
        stats.collect()
    }

    /// The same for the links between a host and its DPU.
    pub fn offload_stats(&self) -> Vec<(Transport, LinkStats)> {
        let links = self.map.offload.iter().map(|&(link, ..)| self.network.links.link(link));
        links.map(|link| (link.transport(), link.stats())).collect()
    }

    /// The rails of each of those.
    pub fn offload_rails(&self) -> Vec<Vec<String>> {
        self.map.offload.iter().map(|&(link, ..)| self.network.links.link(link).rails()).collect()
    }

    #[inline(always)]
    fn parts(&mut self) -> Result<(&mut Mux, ChannelId, &mut dyn DrivenLink), LinkError> {
        let ChannelState::Open(link, channel) = self.current else { return Err(LinkError::Closed) };
        let (mux, link) = self.network.get(link);
        Ok((mux, channel, link))
    }

    /// The collective channel to `peer`, if it is open.
    #[inline(always)]
    fn short_parts(&mut self, peer: Rank) -> Option<(&mut Mux, ChannelId, &mut AnyLink)> {
        let state = self.map.peers.get(peer as usize)?[Channel::Collective as usize];
        let ChannelState::Open(link, channel) = state else { return None };
        let (mux, link) = self.network.touch(link);
        Some((mux, channel, link))
    }

    #[cold]
    fn connect(&mut self, peer: Rank, kind: Channel) -> ChannelState {
        let map = &mut *self.map;
        let [ours, theirs] = [map.rank, peer].map(|rank| &map.members[rank as usize]);
        let state = match self.network.find(&theirs.address, map.id, kind) {
            Some(link) => self.network.open(link, (map.id, theirs.id), kind, map.geometry),
            None => {
                self.network.connect([ours, theirs], (peer, kind), map.connect_by);
                ChannelState::Connecting
            }
        };
        map.peers[peer as usize][kind as usize] = state;
        state
    }

    /// Records a one-sided operation, so that closing waits for it.
    fn start(&mut self, begin: impl FnOnce(&mut dyn DrivenLink) -> Started) -> Started {
        let (mux, channel, link) = self.parts()?;
        Ok(begin(link)?.inspect(|&ticket| mux.note_ticket(channel, link, ticket)))
    }
}

// SAFETY: an address comes from a region that holds the whole span, and the network keeps it mapped.
// Scratch comes from a pool that gives each block to one call at a time.
unsafe impl engine::Transport for Links<'_> {
    type Link = Self;

    #[inline(always)]
    fn link(&mut self, peer: Rank, kind: Channel) -> Option<&mut Self> {
        self.current = self.map.peers.get(peer as usize)?[kind as usize];
        if self.current == ChannelState::Unused {
            self.current = self.connect(peer, kind);
        }
        (self.current != ChannelState::Connecting).then_some(self)
    }

    #[inline(always)]
    unsafe fn send_short(&mut self, peer: Rank, header: Header, payload: View) -> bool {
        let Some((mux, channel, link)) = self.short_parts(peer) else { return false };
        // SAFETY: the caller's promise is the same.
        mux.send_short(
            channel,
            header,
            payload.len(),
            #[inline(always)]
            |header| unsafe {
                match link {
                    AnyLink::Shm(link) => link.send_short(header, payload),
                    // Only this copy of the header is borrowed, so the other arm keeps it in registers.
                    AnyLink::Other(link) => {
                        payload.len() <= link.most_copied_bytes()
                            && link.send(Outgoing::whole(&{ header }, payload)) == Ok(Sent::Copied)
                    }
                }
            },
        )
    }

    #[inline(always)]
    fn receive_short(
        &mut self,
        peer: Rank,
        len: usize,
        read: impl FnOnce(Header, *const u8) -> bool,
    ) -> Short {
        let Some((mux, channel, link)) = self.short_parts(peer) else { return Short::Unusual };
        let Some(mut receive) = mux.expect_short(channel) else { return Short::Unusual };
        let outcome = match link.peek_short(len) {
            Ok((header, payload)) if receive.accepts(&header) && read(header, payload) => {
                link.release_short(len);
                Short::Done
            }
            Ok(_) => Short::Unusual,
            Err(outcome) => outcome,
        };
        receive.finish(outcome);
        outcome
    }

    fn is_open(&self, peer: Rank, kind: Channel) -> bool {
        match self.map.peers.get(peer as usize).map(|channels| channels[kind as usize]) {
            Some(ChannelState::Open(..)) => true,
            Some(ChannelState::Unused) => {
                let address = &self.map.members[peer as usize].address;
                self.network.is_opened_by(address, self.map.id, kind)
            }
            _ => false,
        }
    }

    #[inline(always)]
    fn address(&mut self, span: Span) -> Option<*mut u8> {
        Some(self.network.regions.hold(span.region)?.part(span.offset, span.len)?.address)
    }

    #[inline]
    fn borrow_scratch(&mut self, _: ScratchUse, bytes: usize) -> Result<Option<View>, Fault> {
        match self.network.scratch.take(bytes) {
            Ok(block) => Ok(Some(block).inspect(|&block| self.map.scratch.push(block))),
            Err(error) => {
                self.map.failure = Some(error.during("no memory for partial results"));
                Ok(None)
            }
        }
    }

    #[inline]
    fn return_scratch(&mut self, _: ScratchUse, block: View) {
        self.map.scratch.retain(|borrowed| borrowed.span != block.span);
        self.network.scratch.give(block);
    }
}

impl Bridge for Links<'_> {
    #[inline]
    fn offload_link(&mut self, index: usize) -> &mut Self {
        let RankMap { offload_id: id, offload_geometry: geometry, offload, .. } = &mut *self.map;
        let (link, state) = &mut offload[index];
        if *state == ChannelState::Unused {
            *state = self.network.open(*link, (*id, *id), Channel::Collective, *geometry);
        }
        self.current = *state;
        self
    }

    fn reach(&mut self, index: usize) -> Reach {
        match self.network.links.link(self.map.offload[index].0).transport() {
            Transport::Shm => Reach::Mapped,
            Transport::Verbs => Reach::Remote,
            Transport::Tcp => Reach::Served,
        }
    }
}

// SAFETY: its pointers are the link's own, or the multiplexer's copy of a frame. A mapped window's
// region is held for as long as the communicator may hold windows.
unsafe impl Link for Links<'_> {
    #[inline(always)]
    unsafe fn send(&mut self, frame: Outgoing<'_>) -> Result<Sent, LinkError> {
        let (mux, channel, link) = self.parts()?;
        // SAFETY: the caller's promise is the same.
        unsafe { mux.send(channel, link, frame) }
    }

    #[inline]
    fn is_done(&mut self, ticket: Ticket) -> Result<bool, LinkError> {
        self.parts()?.2.is_done(ticket)
    }

    #[inline(always)]
    fn peek(&mut self) -> Result<Option<Incoming>, LinkError> {
        let (mux, channel, link) = self.parts()?;
        mux.peek(channel, link)
    }

    #[inline(always)]
    fn release(&mut self) -> Result<(), LinkError> {
        let (mux, channel, link) = self.parts()?;
        mux.release(channel, link)
    }

    #[inline]
    fn reply_slot(&mut self, source: View) -> Option<*mut u8> {
        let (mux, channel, link) = self.parts().ok()?;
        mux.reply_slot(channel, link, source)
    }

    unsafe fn expose(
        &mut self,
        window: View,
        access: Access,
    ) -> Result<Option<RemoteKey>, LinkError> {
        let (mux, channel, link) = self.parts()?;
        // SAFETY: the caller's promise is the same, and a communicator's quiesce is its channels' close.
        unsafe { mux.expose(channel, link, window, access) }
    }

    fn revoke(&mut self, remote_key: &RemoteKey) {
        if let Ok((mux, channel, link)) = self.parts() {
            mux.revoke(channel, link, remote_key);
        }
    }

    fn map(&mut self, remote_key: &RemoteKey) -> Result<Option<View>, LinkError> {
        let Some(window) = self.parts()?.2.map(remote_key)? else { return Ok(None) };
        let region = window.span.region;
        self.network.regions.hold(region).ok_or(LinkError::Withdrawn)?;
        if !self.map.mapped.contains(&region) {
            self.map.mapped.push(region);
        }
        Ok(Some(window))
    }

    fn is_one_sided(&self) -> bool {
        matches!(self.current, ChannelState::Open(link, _) if self.network.links.link(link).is_one_sided())
    }

    unsafe fn read(&mut self, remote_key: &RemoteKey, offset: u64, into: View) -> Started {
        // SAFETY: the caller's promise is the same.
        self.start(|link| unsafe { link.read(remote_key, offset, into) })
    }

    unsafe fn write(&mut self, remote_key: &RemoteKey, offset: u64, from: View) -> Started {
        // SAFETY: the caller's promise is the same.
        self.start(|link| unsafe { link.write(remote_key, offset, from) })
    }
}
