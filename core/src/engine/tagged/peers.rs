//! What is queued for each peer, and which peers a poll must visit.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::ops::{Index, IndexMut};

use hashbrown::HashMap;

use super::send::Segment;
use crate::Rank;
use crate::engine::frames::Pending;
use crate::queues::List;

/// The most segments that the link to one peer may be reading at once.
const MAX_PENDING: usize = 32;

/// Counts the peers that there has been a transfer with, so that the others cost no memory.
pub type PeerIndex = u16;

const _: () = assert!(crate::MAX_RANKS <= 1 << PeerIndex::BITS);

#[derive(Default)]
pub struct Peer {
    pub rank: Rank,
    /// The sends that wait for its CTS, and the receives that wait for its data.
    pub awaited: usize,
    /// The receives whose CTS is still to be sent.
    pub cts_due: List,
    /// The sends that it has not heard of.
    pub rts_due: List,
    /// The sends that have their CTS. Only the first is being sent.
    pub cleared: List,
    pub pending: Pending<Segment, MAX_PENDING>,
    /// The tags whose counts of refusals it is to be told.
    pub refusals_due: VecDeque<u64>,
    /// How many of its CTS and RTS frames nothing here has matched.
    pub unexpected_cts: usize,
    pub unexpected_rts: usize,
    /// Whether it has sent this rank a probe, and the reverse.
    pub wants_rts: bool,
    pub is_probed: bool,
    is_active: bool,
}

impl Peer {
    /// Whether it has anything but a CTS to be sent, or to be retired.
    #[inline]
    pub fn has_output(&self) -> bool {
        !self.cleared.is_empty()
            || !self.pending.is_empty()
            || !self.refusals_due.is_empty()
            || (self.wants_rts && !self.rts_due.is_empty())
    }
}

#[derive(Default)]
pub struct Peers {
    all: Vec<Peer>,
    ids: HashMap<Rank, PeerIndex>,
    /// The one that was last looked up, which is most often the next.
    latest: PeerIndex,
    pub active: Vec<PeerIndex>,
}

impl Peers {
    #[inline]
    pub fn id(&mut self, rank: Rank) -> PeerIndex {
        if self.all.get(usize::from(self.latest)).is_none_or(|peer| peer.rank != rank) {
            self.latest = self.find_or_add(rank);
        }
        self.latest
    }

    fn find_or_add(&mut self, rank: Rank) -> PeerIndex {
        *self.ids.entry(rank).or_insert_with(|| {
            self.all.push(Peer { rank, ..Peer::default() });
            self.active.reserve(self.all.len() - self.active.len());
            (self.all.len() - 1) as PeerIndex
        })
    }

    /// Has polls visit `peer` until it has nothing left to do.
    #[inline]
    pub fn activate(&mut self, peer: PeerIndex) {
        if !core::mem::replace(&mut self[peer].is_active, true) {
            self.active.push(peer);
        }
    }

    /// Whether the active peer at `index` has more to do. If not, the last takes its place.
    #[inline]
    pub fn stays_active(&mut self, index: usize) -> bool {
        let peer = &self[self.active[index]];
        let has_work = peer.awaited > 0 || peer.has_output();
        if !has_work {
            self.deactivate(index);
        }
        has_work
    }

    #[inline]
    pub fn deactivate(&mut self, index: usize) {
        let peer = self.active.swap_remove(index);
        self[peer].is_active = false;
    }
}

impl Index<PeerIndex> for Peers {
    type Output = Peer;

    #[inline]
    fn index(&self, peer: PeerIndex) -> &Peer {
        &self.all[usize::from(peer)]
    }
}

impl IndexMut<PeerIndex> for Peers {
    #[inline]
    fn index_mut(&mut self, peer: PeerIndex) -> &mut Peer {
        &mut self.all[usize::from(peer)]
    }
}
