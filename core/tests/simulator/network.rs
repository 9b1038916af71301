//! Every link of a job, and what a node does for its links that no engine does.
//!
//! Nodes are numbered `team * ranks + rank`. Team 0 is the hosts, and team `1 + k` is worker `k` of
//! every daemon. Two nodes have one link, which all their communicators share.

use outrigger_core::Rank;
use outrigger_core::link::LinkError;
use outrigger_core::mux::{CommunicatorId, Event, Eviction, Mux};

use crate::chance::{Actor, Agenda};
use crate::end::End;
use crate::nic::Nic;
use crate::scenario::Job;
use crate::stream::Stream;
use crate::wire::{Medium, Wire};

/// A node, and the index of one of its links.
pub type LinkId = (usize, usize);

/// One node's end of a link.
struct Shared {
    peer: usize,
    wire: usize,
    end: usize,
    mux: Mux,
    /// The count of frames taken when the node last left one at the head.
    still_at: Option<u64>,
    is_quiesced: bool,
}

pub struct Network<'a> {
    pub job: &'a Job,
    pub agenda: Agenda,
    pub wires: Vec<Box<dyn Wire>>,
    /// By rank.
    pub has_stopped: Vec<bool>,
    /// By node.
    links: Vec<Vec<Shared>>,
}

impl<'a> Network<'a> {
    /// As in a real job, only the links round the ring and to the DPUs are open at the start.
    pub fn new(job: &'a Job, seed: u64) -> Self {
        let ranks = job.ranks() as usize;
        let mut network = Self {
            job,
            agenda: Agenda::new(seed),
            wires: Vec::new(),
            has_stopped: vec![false; ranks],
            links: (0..job.nodes()).map(|_| Vec::new()).collect(),
        };
        for node in 0..job.nodes() {
            let right = job.counterpart(node, job.rank_of(node + 1));
            if ranks > 1 && network.find(node, right).is_none() {
                network.connect(node, right);
            }
            if node >= ranks {
                network.connect(node, node % ranks);
            }
        }
        network
    }

    pub fn find(&self, node: usize, peer: usize) -> Option<LinkId> {
        self.links[node].iter().position(|link| link.peer == peer).map(|index| (node, index))
    }

    pub fn connect(&mut self, from: usize, to: usize) {
        let (job, wire) = (self.job, self.wires.len());
        let medium = job.medium(job.rank_of(from), job.rank_of(to));
        let actors = [Actor::Wire(wire), Actor::Node(from), Actor::Node(to)];
        self.wires.push(match medium {
            Medium::Tcp => Box::new(Stream::new(job, actors)),
            _ => Box::new(Nic::new(job, medium, actors)),
        });
        for (end, (node, peer)) in [(from, to), (to, from)].into_iter().enumerate() {
            let mux = Mux::default();
            self.links[node].push(Shared {
                peer,
                wire,
                end,
                mux,
                still_at: None,
                is_quiesced: false,
            });
            self.agenda.wake(Actor::Node(node));
        }
    }

    pub fn get(&mut self, (node, index): LinkId) -> (&mut Mux, End<'_>) {
        let Shared { mux, wire, end, .. } = &mut self.links[node][index];
        (mux, End { wire: self.wires[*wire].as_mut(), end: *end, agenda: &mut self.agenda })
    }

    pub fn mux(&self, (node, index): LinkId) -> &Mux {
        &self.links[node][index].mux
    }

    pub fn medium(&self, (node, index): LinkId) -> Medium {
        self.wires[self.links[node][index].wire].medium()
    }

    /// Sends a node's control frames, and copies out the frames that hold up a channel. Returns
    /// whether anything moved.
    pub fn attend(
        &mut self,
        node: usize,
        is_probing: bool,
        events: &mut Vec<(Event, LinkId)>,
    ) -> bool {
        let mut moved = false;
        for link in self.links_of(node) {
            let (mux, mut end) = self.get(link);
            let is_unread = mux.look(&mut end, Eviction::None);
            if mux.is_blocked() && !end.agenda.refuses(2) {
                moved |= mux.unblock(&mut end);
            }
            moved |= mux.flush(&mut end);
            if let Some(error) = mux.failure() {
                assert!(!matches!(error, LinkError::Protocol(_)), "node {node}: {error}");
                moved |= self.quiesce(link);
            }
            let Shared { mux, still_at, .. } = &mut self.links[node][link.1];
            events.extend(std::iter::from_fn(|| mux.take_event()).map(|event| (event, link)));
            // A probe waits for an `Open`, which may lie behind the frames of the only channel.
            let is_shared = self.job.communicators > 1 || mux.channels() > 1 || is_probing;
            *still_at = (is_unread && is_shared).then(|| mux.taken());
            if still_at.is_some() {
                self.agenda.wake_in(Actor::EvictionTimer(node), self.job.eviction_delay);
            }
        }
        moved || !events.is_empty()
    }

    /// Nobody here may be waiting behind a frame that lies still, but the peer may be waiting for room.
    pub fn evict_stale_frames(&mut self, node: usize) {
        for link in self.links_of(node) {
            let still_at = self.links[node][link.1].still_at.take();
            let (mux, mut end) = self.get(link);
            if still_at == Some(mux.taken()) {
                mux.look(&mut end, Eviction::All);
                end.agenda.count("head that lay still");
                end.agenda.wake(Actor::Node(node));
            }
        }
    }

    /// Closes a communicator's channels to its DPU or host, or else those to its peers. Returns
    /// whether nothing can touch its memory by them.
    pub fn close(&mut self, node: usize, id: CommunicatorId, is_offload: bool) -> bool {
        let mut is_quiesced = true;
        for link in self.links_of(node) {
            let Shared { peer, is_quiesced: is_dead, .. } = self.links[node][link.1];
            if (self.job.rank_of(peer) == self.job.rank_of(node)) == is_offload {
                let (mux, mut end) = self.get(link);
                is_quiesced &= mux.close(id, &mut end) || is_dead;
            }
        }
        is_quiesced
    }

    pub fn is_drained(&self, rank: Rank) -> bool {
        let mut links = self.job.nodes_of(rank).flat_map(|node| &self.links[node]);
        links.all(|link| link.mux.is_flushed() && self.wires[link.wire].is_drained(link.end))
    }

    /// Ends the links of `rank`, and of its daemon.
    pub fn stop(&mut self, rank: Rank) {
        self.has_stopped[rank as usize] = true;
        for link in self.job.nodes_of(rank).flat_map(|node| &self.links[node]) {
            self.wires[link.wire].close(&mut self.agenda);
        }
    }

    /// Returns the ranks at its ends.
    pub fn cut_any_link(&mut self) -> [Rank; 2] {
        let node = self.agenda.dice.index(self.links.len());
        let link = &self.links[node][self.agenda.dice.index(self.links[node].len())];
        self.wires[link.wire].close(&mut self.agenda);
        [node, link.peer].map(|node| self.job.rank_of(node))
    }

    /// Once every communicator has ended, nothing of them remains on a link that works.
    pub fn check_all_is_closed(&self) {
        for (node, links) in self.links.iter().enumerate() {
            for Shared { peer, wire, end, mux, .. } in links {
                let wire = &self.wires[*wire];
                let is_clean = mux.channels() == 0
                    && !wire.has_open_windows()
                    && matches!(wire.peek(*end), Ok(None));
                assert!(is_clean || wire.is_closed(), "something is left from {node} to {peer}");
            }
        }
    }

    fn links_of(&self, node: usize) -> impl Iterator<Item = LinkId> + use<> {
        (0..self.links[node].len()).map(move |index| (node, index))
    }

    /// Keeps the frames that came by a link that has failed. Returns false if that had been done.
    fn quiesce(&mut self, link: LinkId) -> bool {
        if std::mem::replace(&mut self.links[link.0][link.1].is_quiesced, true) {
            return false;
        }
        let (mux, mut end) = self.get(link);
        let is_emptied = (0..100).any(|_| {
            let taken = mux.taken();
            _ = mux.look(&mut end, Eviction::All) && mux.look(&mut end, Eviction::All);
            mux.taken() == taken
        });
        assert!(is_emptied, "a link that has failed has no end of frames");
        true
    }
}
