//! How failures and departures in one communicator become known to all its ranks.
//!
//! A rank's neighbours are the ranks 1, 2, 4, ... places after it and before it. Whenever it learns
//! of new [`Events`] it notifies them all, so an event reaches everyone in a logarithmic number of
//! hops and depends on no particular rank. A neighbour whose connection closes before it has left
//! the communicator has died.
//!
//! Ranks may leave cleanly while others go on, and those that stay must remain connected. So each
//! rank also keeps a *successor*, the next rank round the ring that remains, and repairs the ring
//! when that leaves:
//!
//! ```text
//! rank 0               rank 1             rank 2
//!    ◀──── Leave(2) ─────
//!    ───────────────── Subscribe ──────────▶
//!    ◀──────────────── Update ──────────────   if none comes in time, rank 0 tries rank 3 too
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use outrigger_core::Rank;

use super::connections::Connections;
use super::consensus::Ballot;
use super::liveness::LastRound;
use super::membership::Membership;
use super::notification::{Events, Intent, Notification, Successor};
use crate::connect::PeerId;
use crate::endpoint::Member;
use crate::lock;
use crate::timeouts::RANK_STATUS;
use crate::{Error, ErrorKind};

/// Stands for ballots that a rank cannot list. Nobody has had a part in it.
pub const UNKNOWN_BALLOT: Ballot = (0, Rank::MAX);
/// The most ballots that a notification lists.
const MOST_BALLOTS: usize = 64;

/// Why there is no connection to a peer any more.
pub enum Loss {
    /// It said that it was ending.
    Left,
    /// The connection broke. Unless the death `is_certain`, a firewall may have done that.
    Died {
        cause: Error,
        is_certain: bool,
        /// Whether all that the peer sent has arrived.
        is_complete: bool,
    },
    Unreached(Error),
}

impl Loss {
    /// Whether the peer is known not to be running any more.
    pub fn is_gone(&self) -> bool {
        matches!(self, Self::Left | Self::Died { is_certain: true, .. })
    }
}

pub struct Monitor {
    pub membership: Arc<Membership>,
    pub neighbours: BTreeSet<Rank>,
    /// The neighbours that have not answered since this rank subscribed. They may have left.
    unheard: BTreeSet<Rank>,
    /// The neighbours that start-up waits for. One that was found by repairing the ring is not
    /// among them, as it may have finished.
    pub awaited: BTreeSet<Rank>,
    /// The neighbours that this rank has itself seen leave or die, and whether it has all that each sent.
    pub gone: BTreeMap<Rank, bool>,
    /// The ballots that this rank and its neighbours have announced.
    announced: BTreeMap<Rank, Vec<Ballot>>,
    successor: Successor,
    /// When to skip the successor, if it has not answered.
    pub skip_at: Option<Instant>,
    pub last_round: LastRound,
}

impl Monitor {
    /// At start-up, which has a `deadline`, neighbours subscribe to each other to prove that they
    /// can connect. After a split nothing is sent.
    pub fn new(
        membership: Arc<Membership>,
        deadline: Option<Instant>,
        connections: &mut Connections,
    ) -> Self {
        let (rank, size) = (membership.rank, membership.size());
        let steps = (0..u32::BITS).map(|power| 1 << power).take_while(|&step| step < size);
        let both = |step| [(rank + step) % size, (rank + size - step) % size];
        let neighbours: BTreeSet<_> = steps.clone().flat_map(both).collect();
        let awaited = deadline.map(|_| neighbours.clone()).unwrap_or_default();
        let monitor = Self {
            unheard: awaited.clone(),
            awaited,
            gone: BTreeMap::new(),
            announced: BTreeMap::new(),
            successor: Successor { rank: (rank + 1) % size, may_have_skipped: false },
            skip_at: None,
            last_round: None,
            neighbours,
            membership,
        };
        for successor in steps.map(|step| (rank + step) % size) {
            connections.connect(monitor.membership.ends(successor), deadline);
            if deadline.is_some() {
                monitor.send(successor, Intent::Subscribe, connections);
            }
        }
        monitor
    }

    /// Connects to the neighbours on other machines that should have connected by now. A firewall
    /// may let connections pass only this way.
    pub fn connect_to_awaited(&self, deadline: Instant, connections: &mut Connections) {
        let ends = self.awaited.iter().map(|&rank| self.membership.ends(rank));
        for ends in ends.filter(|[ours, theirs]| !theirs.is_local_to(ours)) {
            connections.connect(ends, Some(deadline));
        }
    }

    /// Whether every other rank is known to have gone.
    pub fn is_last(&self) -> bool {
        self.successor == Successor { rank: self.membership.rank, may_have_skipped: false }
    }

    /// Passes on what is new in `received`. Returns whether anything was.
    pub fn learn(&self, received: Events, connections: &mut Connections) -> bool {
        let is_new = lock(&self.membership.events).merge(received);
        if is_new {
            self.notify_all(Intent::Update, connections);
        }
        is_new
    }

    pub fn announce(&mut self, ballot: Ballot, connections: &mut Connections) {
        let own = self.announced.entry(self.membership.rank).or_default();
        own.truncate(MOST_BALLOTS);
        own.push(if own.len() < MOST_BALLOTS { ballot } else { UNKNOWN_BALLOT });
        self.notify_all(Intent::Update, connections);
    }

    /// The ballots that a neighbour announced before it went, unless some may have been missed.
    pub fn all_announced(&self, rank: Rank) -> Option<&[Ballot]> {
        self.gone.get(&rank)?.then(|| self.announced_by(rank))
    }

    fn announced_by(&self, rank: Rank) -> &[Ballot] {
        self.announced.get(&rank).map_or(&[], Vec::as_slice)
    }

    pub fn receive(
        &mut self,
        peer: PeerId,
        notification: Notification,
        connections: &mut Connections,
    ) {
        let Notification { from: (rank, _), events, intent, ballots, .. } = notification;
        if rank == self.membership.rank || !self.membership.is_at(rank, peer) {
            return;
        }
        // A repair of the ring may ask a rank that has gone, which then knows less than it told before.
        if !ballots.is_empty() && !self.gone.contains_key(&rank) {
            self.announced.insert(rank, ballots);
        }
        self.unheard.remove(&rank);
        self.awaited.remove(&rank);
        match intent {
            Intent::Update => self.skip_at = self.skip_at.filter(|_| rank != self.successor.rank),
            Intent::Subscribe => _ = self.neighbours.insert(rank),
            Intent::Leave(_) => {
                self.neighbours.remove(&rank);
                self.gone.insert(rank, true);
            }
        }
        let has_notified_all = self.learn(events, connections);
        match intent {
            Intent::Subscribe if !has_notified_all => self.send(rank, Intent::Update, connections),
            Intent::Leave(successor) if rank == self.successor.rank => {
                self.repair(successor, connections)
            }
            _ => {}
        }
    }

    /// Acts on the loss of `peer`. Returns whether it was a neighbour.
    pub fn lose(&mut self, peer: PeerId, loss: &Loss, connections: &mut Connections) -> bool {
        let Some(&rank) = self.neighbours.iter().find(|&&rank| self.membership.is_at(rank, peer))
        else {
            return false;
        };
        self.neighbours.remove(&rank);
        let was_present = !self.unheard.contains(&rank);
        if loss.is_gone() {
            let has_missed = matches!(loss, Loss::Died { is_complete: false, .. });
            self.gone.entry(rank).or_insert(was_present && !has_missed);
        }
        let Membership { rank: own, members, .. } = &*self.membership;
        let is_awaited = self.awaited.contains(&rank);
        let unreached = |error| Some(Member::unreached(members, [*own, rank], error));
        let failure = match loss {
            Loss::Died { cause, .. } if was_present || is_awaited => {
                let name = Member::name(members, rank);
                let message = format_args!("{name} died or was cut off ({cause})");
                Some(Error::new(ErrorKind::PeerLost, message).blaming([rank]))
            }
            Loss::Unreached(error) if is_awaited => unreached(error.clone()),
            Loss::Left if is_awaited => unreached(Error::new(ErrorKind::PeerLost, "it has gone")),
            _ => None,
        };
        self.learn(Events { failure, ..Events::default() }, connections);
        if rank == self.successor.rank {
            let may_have_skipped =
                matches!(loss, Loss::Unreached(it) if it.kind() != ErrorKind::PeerLost);
            self.repair(Successor { rank: rank + 1, may_have_skipped }, connections);
        }
        true
    }

    /// Subscribes to the rank after a successor that is stopped or busy. That one stays a
    /// neighbour.
    pub fn skip_successor(&mut self, connections: &mut Connections) {
        let next = Successor { rank: self.successor.rank + 1, may_have_skipped: true };
        self.repair(next, connections);
    }

    pub fn leave(self, connections: &mut Connections) {
        let departed = Some((self.membership.rank, self.membership.calls()));
        lock(&self.membership.events).merge(Events { departed, ..Events::default() });
        self.notify_all(Intent::Leave(self.successor), connections);
    }

    /// Replaces the successor with `next`, which is the best that is known of that one's own
    /// successor.
    fn repair(&mut self, next: Successor, connections: &mut Connections) {
        let (own, size) = (self.membership.rank, self.membership.size());
        let distance = |rank: Rank| (rank % size + size - own) % size;
        // The old successor may have skipped this very rank, and then the ring has come full circle.
        let is_beyond = distance(next.rank) > distance(self.successor.rank);
        self.successor.rank = if is_beyond { next.rank % size } else { own };
        self.successor.may_have_skipped |= next.may_have_skipped;
        self.skip_at = (self.successor.rank != own).then(|| Instant::now() + RANK_STATUS);
        if self.successor.rank != own {
            if self.neighbours.insert(self.successor.rank) {
                self.unheard.insert(self.successor.rank);
            }
            connections.connect(self.membership.ends(self.successor.rank), None);
            self.send(self.successor.rank, Intent::Subscribe, connections);
        }
    }

    fn notify_all(&self, intent: Intent, connections: &mut Connections) {
        self.neighbours.iter().for_each(|&rank| self.send(rank, intent, connections));
    }

    fn send(&self, to: Rank, intent: Intent, connections: &mut Connections) {
        let Membership { rank, members, events, .. } = &*self.membership;
        let [from, to] = [*rank, to].map(|rank| (rank, members[rank as usize].id));
        let (events, ballots) = (lock(events).clone(), self.announced_by(*rank).to_vec());
        let notification = Notification { from, to, events, intent, ballots };
        connections.queue(members[to.0 as usize].address.endpoint, notification);
    }
}
