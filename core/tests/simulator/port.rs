//! The network as one communicator sees it from one node.

use std::collections::{BTreeMap, BTreeSet};

use outrigger_core::Rank;
use outrigger_core::engine::{Channel, Fault, ScratchUse, Short, Transport};
use outrigger_core::link::{
    Access, COPIED_BYTES, Incoming, Link, LinkError, Outgoing, RemoteKey, Sent, Started, Ticket,
};
use outrigger_core::memory::{RegionId, Span, View};
use outrigger_core::mux::{ChannelId, CommunicatorId, Mux};
use outrigger_core::offload::{Bridge, Reach};
use outrigger_core::wire::Header;

use crate::end::End;
use crate::memory::{SHARED, address_of};
use crate::network::{LinkId, Network};
use crate::scratch::Scratch;
use crate::wire::Medium;

/// A node's name for the communicator with this index. No two nodes have the same.
pub fn id_of(communicator: usize, node: usize) -> CommunicatorId {
    (node << 8 | communicator) as u64
}

pub fn index_of(id: CommunicatorId) -> usize {
    usize::from(id as u8)
}

/// What a communicator holds on a node.
#[derive(Default)]
pub struct Routes {
    pub communicator: usize,
    pub node: usize,
    /// The node of each rank.
    pub peers: Vec<usize>,
    /// By the other node.
    pub channels: BTreeMap<(usize, Channel), (LinkId, ChannelId)>,
    pub scratch: Scratch,
    pub open_windows: usize,
    /// The next node round the ring, and the calls of which it has been told.
    pub right: usize,
    pub announced: BTreeSet<u32>,
    /// The calls of which it has sent this node a frame.
    pub heard: BTreeSet<u32>,
}

/// The communicator's transport, and also the channel that it last asked for.
pub struct Port<'a, 'job> {
    pub network: &'a mut Network<'job>,
    routes: &'a mut Routes,
    /// `None` if the peer had stopped before there was a link to it.
    current: Option<(LinkId, ChannelId)>,
    is_to_right: bool,
}

impl<'a, 'job> Port<'a, 'job> {
    pub fn new(network: &'a mut Network<'job>, routes: &'a mut Routes) -> Self {
        Self { network, routes, current: None, is_to_right: false }
    }

    /// Turns to the channel to another node, unless the link is still being set up.
    pub fn channel(&mut self, other: usize, kind: Channel) -> Option<&mut Self> {
        let (network, Routes { communicator, node, right, .. }) =
            (&mut *self.network, &*self.routes);
        self.is_to_right = (other, kind) == (*right, Channel::Collective);
        self.current = self.routes.channels.get(&(other, kind)).copied();
        if self.current.is_some() {
            return Some(self);
        }
        if network.find(*node, other).is_none() {
            if network.has_stopped[network.job.rank_of(other) as usize] {
                return Some(self);
            } else if !network.agenda.refuses(2) {
                network.connect(*node, other);
            }
        }
        let (link, geometry) = (network.find(*node, other)?, network.job.geometry);
        let ends = (id_of(*communicator, *node), id_of(*communicator, other));
        let (mux, mut end) = network.get(link);
        let route = (link, mux.open(ends, kind, geometry).unwrap());
        mux.flush(&mut end);
        self.routes.channels.insert((other, kind), route);
        self.current = Some(route);
        Some(self)
    }

    fn parts(&mut self) -> Result<(&mut Mux, ChannelId, End<'_>), LinkError> {
        let (link, channel) = self.current.ok_or(LinkError::Closed)?;
        let (mux, end) = self.network.get(link);
        Ok((mux, channel, end))
    }

    /// The collective channel to `peer`, if it is open and as fast as shared memory.
    fn short_parts(&mut self, peer: Rank) -> Option<(&mut Mux, ChannelId, End<'_>)> {
        let key = (self.routes.peers[peer as usize], Channel::Collective);
        let &(link, channel) = self.routes.channels.get(&key)?;
        let is_mapped = self.network.medium(link) == Medium::Mapped;
        let (mux, end) = self.network.get(link);
        is_mapped.then_some((mux, channel, end))
    }

    fn start(&mut self, local: View, begin: impl FnOnce(&mut End) -> Started) -> Started {
        assert!(local.len() <= self.network.job.geometry.segment_bytes());
        let (mux, channel, mut end) = self.parts()?;
        Ok(begin(&mut end)?.inspect(|&ticket| mux.note_ticket(channel, &mut end, ticket)))
    }
}

// SAFETY: in the simulator's regions an offset is an address, and no block is given out twice.
unsafe impl Transport for Port<'_, '_> {
    type Link = Self;

    fn link(&mut self, peer: Rank, kind: Channel) -> Option<&mut Self> {
        let other = self.routes.peers[peer as usize];
        assert_ne!(other, self.routes.node, "a link to itself");
        self.channel(other, kind)
    }

    unsafe fn send_short(&mut self, peer: Rank, header: Header, payload: View) -> bool {
        let parts = self.short_parts(peer).filter(|_| payload.len() <= COPIED_BYTES);
        let Some((mux, channel, mut end)) = parts else { return false };
        // SAFETY: the caller's promise is the same, and so short a payload is copied.
        let send =
            |header| unsafe { end.send(Outgoing::whole(&header, payload)) == Ok(Sent::Copied) };
        let is_sent = mux.send_short(channel, header, payload.len(), send);
        if is_sent && self.routes.peers[peer as usize] == self.routes.right {
            self.routes.announced.insert(header.sequence.get());
        }
        is_sent
    }

    /// Only for empty frames, since the release of another may be refused.
    fn receive_short(
        &mut self,
        peer: Rank,
        len: usize,
        read: impl FnOnce(Header, *const u8) -> bool,
    ) -> Short {
        let parts = self.short_parts(peer).filter(|_| len == 0);
        let Some((mux, channel, mut end)) = parts else { return Short::Unusual };
        let Some(mut receive) = mux.expect_short(channel) else { return Short::Unusual };
        let mut heard = None;
        let outcome = match end.peek() {
            Ok(None) => Short::NotYet,
            Ok(Some(Incoming { header, len: 0, payload: Some(payload) }))
                if receive.accepts(&header) && read(header, payload) =>
            {
                end.release().unwrap();
                end.agenda.count("short frame");
                heard = Some(header.sequence.get());
                Short::Done
            }
            _ => Short::Unusual,
        };
        receive.finish(outcome);
        let is_from_right = self.routes.peers[peer as usize] == self.routes.right;
        self.routes.heard.extend(heard.filter(|_| is_from_right));
        outcome
    }

    fn is_open(&self, peer: Rank, kind: Channel) -> bool {
        let Routes { communicator, node, ref peers, .. } = *self.routes;
        let link = self.network.find(node, peers[peer as usize]);
        link.is_some_and(|link| self.network.mux(link).has(id_of(communicator, node), kind))
    }

    fn address(&mut self, span: Span) -> Option<*mut u8> {
        (span.region != RegionId::PRIVATE).then(|| address_of(span))
    }

    fn borrow_scratch(&mut self, _: ScratchUse, bytes: usize) -> Result<Option<View>, Fault> {
        let refuses = self.network.agenda.refuses(4);
        let region = self.network.agenda.dice.pick(&[RegionId::PRIVATE, SHARED]);
        Ok((!refuses).then(|| self.routes.scratch.allocate(bytes, region)))
    }

    fn return_scratch(&mut self, _: ScratchUse, block: View) {
        self.routes.scratch.take_back(block);
    }
}

impl Bridge for Port<'_, '_> {
    fn offload_link(&mut self, index: usize) -> &mut Self {
        let (job, node) = (self.network.job, self.routes.node);
        let other = job.nodes_of(job.rank_of(node)).filter(|&other| other != node).nth(index);
        self.channel(other.unwrap(), Channel::Collective).unwrap()
    }

    fn reach(&mut self, _: usize) -> Reach {
        let rank = self.network.job.rank_of(self.routes.node);
        match self.network.job.medium(rank, rank) {
            Medium::Mapped => Reach::Mapped,
            Medium::Verbs => Reach::Remote,
            Medium::Tcp => Reach::Served,
        }
    }
}

// SAFETY: its pointers are the wire's own, or the multiplexer's copy of a frame.
unsafe impl Link for Port<'_, '_> {
    unsafe fn send(&mut self, frame: Outgoing<'_>) -> Result<Sent, LinkError> {
        assert!(frame.payload.len() <= self.network.job.link_geometry().segment_bytes());
        if frame.payload.len() > self.network.job.geometry.segment_bytes() {
            assert_eq!(frame.payload.span.region, SHARED, "a long segment would need a slot");
            self.network.agenda.count("long segment");
        }
        // SAFETY: the caller's promise is the same.
        let sent =
            self.parts().and_then(|(mux, id, mut end)| unsafe { mux.send(id, &mut end, frame) });
        if self.is_to_right && sent != Ok(Sent::Refused) {
            self.routes.announced.insert(frame.header.sequence.get());
        }
        sent
    }

    fn is_done(&mut self, ticket: Ticket) -> Result<bool, LinkError> {
        self.parts()?.2.is_done(ticket)
    }

    fn peek(&mut self) -> Result<Option<Incoming>, LinkError> {
        let (mux, channel, mut end) = self.parts()?;
        let frame = mux.peek(channel, &mut end)?;
        let heard = frame.filter(|_| self.is_to_right).map(|frame| frame.header.sequence.get());
        self.routes.heard.extend(heard);
        Ok(frame)
    }

    fn release(&mut self) -> Result<(), LinkError> {
        let (mux, channel, mut end) = self.parts()?;
        let taken = mux.taken();
        mux.release(channel, &mut end)?;
        if mux.taken() == taken {
            end.agenda.count("evicted frame");
        }
        Ok(())
    }

    unsafe fn expose(
        &mut self,
        window: View,
        access: Access,
    ) -> Result<Option<RemoteKey>, LinkError> {
        let (mux, channel, mut end) = self.parts()?;
        // SAFETY: the caller's promise is the same.
        let remote_key = unsafe { mux.expose(channel, &mut end, window, access) }?;
        Ok(remote_key.inspect(|_| self.routes.open_windows += 1))
    }

    fn revoke(&mut self, remote_key: &RemoteKey) {
        let (mux, channel, mut end) = self.parts().unwrap();
        mux.revoke(channel, &mut end, remote_key);
        self.routes.open_windows -= 1;
    }

    fn map(&mut self, remote_key: &RemoteKey) -> Result<Option<View>, LinkError> {
        self.parts()?.2.map(remote_key)
    }

    fn is_one_sided(&self) -> bool {
        self.current.is_some_and(|(link, _)| self.network.medium(link) == Medium::Verbs)
    }

    unsafe fn read(&mut self, remote_key: &RemoteKey, offset: u64, into: View) -> Started {
        // SAFETY: the caller's promise is the same.
        self.start(into, |end| unsafe { end.read(remote_key, offset, into) })
    }

    unsafe fn write(&mut self, remote_key: &RemoteKey, offset: u64, from: View) -> Started {
        // SAFETY: the caller's promise is the same.
        self.start(from, |end| unsafe { end.write(remote_key, offset, from) })
    }
}
