//! How the ranks of a group agree on the address table of the group that replaces it.
//!
//! This is single-decree Paxos, as a state machine with no clock and no sockets. The coordinator is
//! the lowest rank that is regrouping. Each rank finds it by asking the ranks below its own, and
//! follows it over one connection. The coordinator asks the ranks that have not joined it.
//!
//! ```text
//! follower                coordinator
//!    ────── Join ──────────▶
//!    ◀───── Heartbeat ──────   until each rank has joined, or is gone, silent or late
//!    ◀───── Prepare ────────
//!    ────── Promise ───────▶   with the table that it last accepted
//!    ◀───── Propose ────────   the latest of those, or a new table of all who promised
//!    ────── Accept ────────▶
//!    ◀───── Commit ─────────   once all have accepted
//! ```
//!
//! A coordinator that loses a follower starts another ballot, and followers that lose their
//! coordinator find the next. A rank that has decided gives the table to whoever asks.
//!
//! Ranks that cannot reach each other must not both go on as the job. So a ballot needs a majority
//! of the ranks that are not known to be gone, and a tie goes to the side that has the lowest of
//! them. A firewall can refuse a connection just as a dead rank's kernel does. So a refusal from
//! another machine counts only if some survivor is a witness: it has seen that rank leave, has seen
//! its kernel end an established connection, or is refused on that rank's own machine.
//!
//! A rank that has died may first have been part of another side's majority. So before a rank accepts
//! a table without some rank that may be alive, it tells its neighbours the ballot. A neighbour *clears*
//! a dead rank if it got all its messages, and had a part in each of those ballots. A dead rank that
//! nobody here has cleared counts against the majority, unless all who are not here are dead.
//! Any two ballots that succeed then have a voter in common, which is what Paxos needs.
//!
//! Time is counted in ticks. A process that was stopped has had none, so it does not wake to the
//! belief that everyone else was silent.

mod messages;
#[cfg(test)]
mod simulation;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use outrigger_core::Rank;

pub use self::messages::{AcceptorState, Action, Answer, Ballot, Message, Outcome, TableId};
use super::status_query::MAX_QUERIES;

/// The ticks for which a rank may be silent.
pub const SILENCE: u64 = 12;
/// The ticks for which a minority waits for witnesses before it gives up.
const WITNESS_WAIT: u64 = SILENCE / 3;
/// The most ranks that one message lists, which keeps it within the limit.
const MOST_LISTED: usize = 4096;

#[derive(Clone, Default)]
pub struct Peer {
    is_local: bool,
    is_threadless: bool,
    answer: Option<Answer>,
    /// The tick of the first question that it has not answered.
    asked_at: Option<u64>,
    is_asked: bool,
    /// Whether it has been asked too recently to be asked again.
    was_asked: bool,
    has_witness: bool,
    cleared_by: Option<Rank>,
}

impl Peer {
    pub fn new(is_local: bool, is_threadless: bool) -> Self {
        Self { is_local, is_threadless, ..Self::default() }
    }
}

enum Phase {
    /// It looks for a coordinator, and is one if there is no lower rank.
    Gathering,
    Following(Rank),
    Preparing(BTreeMap<Rank, AcceptorState>),
    Proposing(TableId, BTreeSet<Rank>),
    Finished,
}

pub struct Consensus {
    own: Rank,
    peers: Vec<Peer>,
    pub vote: AcceptorState,
    /// The ballots in which it has had a part.
    promises: BTreeSet<Ballot>,
    phase: Phase,
    followers: BTreeSet<Rank>,
    highest_round: u64,
    open_questions: usize,
    /// Whether some rank is known to have decided.
    is_replaced: bool,
    ticks: u64,
    /// The ticks for which a rank that is not regrouping is waited for.
    patience: u64,
    /// When the coordinator was last heard, or the ballot last moved.
    heard_at: u64,
    minority_since: Option<u64>,
    actions: VecDeque<Action>,
}

impl Consensus {
    /// It gives up after `timeout` ticks.
    pub fn new(own: Rank, peers: Vec<Peer>, vote: AcceptorState, timeout: u64) -> Self {
        Self {
            own,
            peers,
            vote,
            promises: BTreeSet::from([vote.promised]),
            phase: Phase::Gathering,
            followers: BTreeSet::new(),
            highest_round: 0,
            open_questions: 0,
            is_replaced: false,
            ticks: 0,
            patience: timeout / 2,
            heard_at: 0,
            minority_since: None,
            actions: VecDeque::new(),
        }
    }

    /// What to do next, given all that it has been told.
    pub fn next_action(&mut self) -> Option<Action> {
        if self.actions.is_empty() {
            self.advance();
        }
        self.actions.pop_front()
    }

    /// Lets it ask again the ranks that it is waiting for. A higher rank that has answered will join
    /// by itself, and is only checked on at each tick.
    pub fn poll(&mut self) {
        for (rank, peer) in (0..).zip(&mut self.peers) {
            peer.was_asked &= rank > self.own && peer.answer.is_some();
        }
    }

    pub fn tick(&mut self) {
        self.ticks += 1;
        self.peers.iter_mut().for_each(|peer| peer.was_asked = false);
        let is_overdue = self.ticks > self.heard_at + SILENCE;
        let silent = match &self.phase {
            Phase::Finished => return,
            // The coordinator may have begun later, and has a timeout of its own.
            &Phase::Following(coordinator) if self.ticks > 4 * self.patience => {
                return self.finish(Outcome::TimedOut { waiting_for: vec![coordinator] });
            }
            &Phase::Following(coordinator) if is_overdue => vec![coordinator],
            Phase::Preparing(votes) if is_overdue => {
                self.followers.iter().copied().filter(|it| !votes.contains_key(it)).collect()
            }
            Phase::Proposing(_, voters) if is_overdue => {
                self.followers.difference(voters).copied().collect()
            }
            _ => Vec::new(),
        };
        for rank in silent {
            self.disconnect(rank);
            let peer = &mut self.peers[rank as usize];
            (peer.answer, peer.asked_at) = (Some(Answer::Silent), Some(self.heard_at));
        }
        let lacks_witness = |rank: &Rank| {
            let peer = &self.peers[*rank as usize];
            self.minority_since.is_some()
                && matches!(peer.answer, Some(Answer::Refused | Answer::Gone))
                && peer.cleared_by.is_none()
        };
        let doubtful = self.ranks().filter(lacks_witness).take(MOST_LISTED).collect();
        self.tell_followers(&Message::Heartbeat(doubtful));
    }

    /// Says that this rank has seen `rank` leave or die, and all the ballots that it `announced`, if
    /// none can have been missed.
    pub fn witness(&mut self, rank: Rank, announced: Option<&[Ballot]>) {
        let clears = announced.is_some_and(|all| all.iter().all(|it| self.promises.contains(it)));
        self.note_gone(rank, clears.then_some(self.own));
    }

    fn note_gone(&mut self, rank: Rank, cleared_by: Option<Rank>) {
        if let Some(peer) = self.peers.get_mut(rank as usize) {
            peer.has_witness = true;
            // The lowest witness is kept. That is this rank if it is one, whose word cannot be lost
            // with a follower's connection.
            peer.cleared_by = peer.cleared_by.into_iter().chain(cleared_by).min();
        }
    }

    /// Says that some rank has decided.
    pub fn note_replaced(&mut self) {
        self.is_replaced = true;
    }

    pub fn answered(&mut self, rank: Rank, answer: Answer) {
        let peer = &mut self.peers[rank as usize];
        self.open_questions -= usize::from(std::mem::take(&mut peer.is_asked));
        if answer != Answer::Silent {
            (peer.answer, peer.asked_at) = (Some(answer), None);
        } else if peer.asked_at.is_some_and(|at| self.ticks + 1 >= at + SILENCE) {
            peer.answer = Some(answer);
        }
        match answer {
            Answer::Decided(table) => self.finish(Outcome::Decided { table, voters: None }),
            Answer::Replaced => self.note_replaced(),
            Answer::Gone => self.witness(rank, None),
            _ => {}
        }
    }

    /// Says that the connection with `rank` has ended, or could not be made.
    pub fn closed(&mut self, rank: Rank) {
        let is_coordinator = matches!(self.phase, Phase::Following(it) if it == rank);
        if is_coordinator {
            // What the others said before this rank began to follow is out of date.
            let is_stale = |it: &mut Answer| matches!(it, Answer::Busy | Answer::Regrouping);
            self.peers.iter_mut().for_each(|peer| _ = peer.answer.take_if(is_stale));
        }
        if (is_coordinator || self.followers.remove(&rank))
            && !matches!(self.phase, Phase::Finished)
        {
            self.phase = Phase::Gathering;
            self.peers.iter_mut().for_each(|peer| _ = peer.cleared_by.take_if(|it| *it == rank));
            let peer = &mut self.peers[rank as usize];
            (peer.answer, peer.asked_at) = (None, None);
        }
    }

    pub fn receive(&mut self, from: Rank, message: Message) {
        let (is_follower, ballot) = (self.followers.contains(&from), self.vote.promised);
        match (&mut self.phase, message) {
            (Phase::Finished, _) => {}
            (&mut Phase::Following(coordinator), message) if from == coordinator => {
                self.obey(coordinator, message)
            }
            (Phase::Following(_), _) => self.disconnect(from),
            (_, Message::Join((round, _))) if from > self.own => {
                self.highest_round = self.highest_round.max(round);
                self.followers.insert(from);
                self.phase = Phase::Gathering;
            }
            (_, Message::Gone(ranks)) => {
                for (rank, clears) in ranks {
                    self.note_gone(rank, (clears && is_follower).then_some(from));
                }
            }
            (Phase::Preparing(votes), Message::Promise(vote))
                if is_follower && vote.promised == ballot =>
            {
                votes.insert(from, vote);
                self.heard_at = self.ticks;
            }
            (Phase::Proposing(_, voters), Message::Accept(it)) if is_follower && it == ballot => {
                voters.insert(from);
                self.heard_at = self.ticks;
            }
            // These answer a ballot that has been given up.
            (_, Message::Promise(_) | Message::Accept(_)) => {}
            _ => self.disconnect(from),
        }
    }

    fn obey(&mut self, coordinator: Rank, message: Message) {
        self.heard_at = self.ticks;
        let reply = match message {
            Message::Heartbeat(doubtful) => {
                for &rank in &doubtful {
                    let peer = self.peers.get(rank as usize);
                    if peer.is_some_and(|it| it.is_local && !it.has_witness) {
                        self.ask(rank);
                    }
                }
                match self.witnessed(doubtful.into_iter()) {
                    gone if gone.is_empty() => return,
                    gone => Message::Gone(gone),
                }
            }
            Message::Prepare(ballot) if ballot > self.vote.promised => {
                self.promise(ballot);
                Message::Promise(self.vote)
            }
            Message::Propose(ballot, table, is_contested) if ballot == self.vote.promised => {
                self.accept(table, is_contested);
                Message::Accept(ballot)
            }
            Message::Commit(table) => return self.finish(Outcome::Decided { table, voters: None }),
            _ => return self.disconnect(coordinator),
        };
        self.actions.push_back(Action::Send(coordinator, reply));
    }

    fn advance(&mut self) {
        match &self.phase {
            Phase::Finished => {}
            // Every rank that a decision counts on has accepted it.
            _ if self.is_replaced && self.vote.accepted.is_none() => self.finish(Outcome::LeftOut),
            Phase::Gathering => self.gather(),
            Phase::Preparing(votes) if votes.len() == self.followers.len() => {
                let votes = votes.values().chain([&self.vote]);
                self.propose(votes.filter_map(|vote| vote.accepted).max());
            }
            &Phase::Proposing(table, ref voters) if voters.len() == self.followers.len() => {
                self.tell_followers(&Message::Commit(table));
                self.finish(Outcome::Decided { table, voters: Some(self.here()) });
            }
            _ => {}
        }
    }

    fn gather(&mut self) {
        let (mut waiting_for, mut absent) = (Vec::new(), Vec::new());
        for rank in self.ranks().filter(|it| *it != self.own && !self.followers.contains(it)) {
            let peer = &self.peers[rank as usize];
            let is_early = self.ticks < self.patience;
            match peer.answer {
                Some(Answer::Regrouping) if rank < self.own && waiting_for.is_empty() => {
                    return self.follow(rank);
                }
                // The ranks above a live one are that one's concern.
                Some(Answer::Regrouping) if rank < self.own => break,
                None | Some(Answer::Regrouping) => waiting_for.push(rank),
                Some(Answer::Busy) if is_early => waiting_for.push(rank),
                // It may only be busy.
                Some(Answer::Silent) if is_early && peer.is_threadless => waiting_for.push(rank),
                Some(Answer::Gone) => {}
                Some(_) => absent.push(rank),
            }
        }
        if waiting_for.is_empty() {
            let (here, outside) = (self.here(), self.outside());
            let against = self.absent(|dead| dead.cleared_by.is_none());
            if outside.is_empty() || has_quorum(&here, &against) {
                return self.prepare();
            }
            if self.ticks >= *self.minority_since.get_or_insert(self.ticks) + WITNESS_WAIT {
                let is_dead = |rank: &Rank| outside.binary_search(rank).is_err();
                let uncleared = against.into_iter().filter(is_dead).collect();
                let minority = Outcome::Minority { here, outside, uncleared };
                return self.finish(if self.is_replaced { Outcome::LeftOut } else { minority });
            }
        } else if self.ticks >= 2 * self.patience {
            return self.finish(Outcome::TimedOut { waiting_for });
        } else {
            self.minority_since = None;
        }
        // Most ranks find their coordinator at the first try. If that one is silent, the next few
        // may be too, and are asked meanwhile.
        if let Some(&lowest) = waiting_for.first().filter(|&&rank| rank < self.own) {
            let is_slow = self.peers[lowest as usize].asked_at.is_some_and(|at| self.ticks > at);
            waiting_for.truncate(if is_slow { MAX_QUERIES } else { 1 });
        }
        // Ranks that have never answered go first, or the others could keep them from being asked.
        waiting_for.sort_by_key(|&rank| self.peers[rank as usize].answer.is_some());
        waiting_for.into_iter().chain(absent).for_each(|rank| self.ask(rank));
    }

    fn follow(&mut self, coordinator: Rank) {
        // Closing their connections sends this rank's own followers to look again.
        Vec::from_iter(self.followers.clone()).into_iter().for_each(|rank| self.disconnect(rank));
        (self.phase, self.heard_at) = (Phase::Following(coordinator), self.ticks);
        self.minority_since = None;
        let gone = Message::Gone(self.witnessed(self.ranks()));
        self.actions.extend([
            Action::Connect(coordinator),
            Action::Send(coordinator, Message::Join(self.vote.promised)),
            Action::Send(coordinator, gone),
        ]);
    }

    fn prepare(&mut self) {
        let ballot = (self.highest_round.max(self.vote.promised.0).saturating_add(1), self.own);
        self.promise(ballot);
        (self.phase, self.heard_at) = (Phase::Preparing(BTreeMap::new()), self.ticks);
        self.minority_since = None;
        self.tell_followers(&Message::Prepare(ballot));
    }

    /// An answer that is still on its way may be the decision of a rank that has died since. The
    /// promise says that this rank has not decided, so it must not act on that.
    fn promise(&mut self, ballot: Ballot) {
        self.vote.promised = ballot;
        self.promises.insert(ballot);
        for peer in self.peers.iter_mut().filter(|peer| peer.is_asked) {
            (peer.is_asked, peer.asked_at) = (false, None);
        }
        self.open_questions = 0;
        self.actions.push_back(Action::CancelQuestions);
    }

    /// A table that was accepted before may hold ranks that have been lost since, so it is kept only
    /// if some live rank may have decided on it. None has if all have promised, or if this rank
    /// itself made the table, proposed it last and did not commit it.
    fn propose(&mut self, latest: Option<(Ballot, TableId)>) {
        let is_contested = !self.outside().is_empty();
        let may_be_decided = |&(ballot, table): &(Ballot, TableId)| {
            let is_own = ballot == table && ballot.1 == self.own;
            self.is_replaced || (is_contested && !is_own)
        };
        let ballot = self.vote.promised;
        let table = latest.filter(may_be_decided).map_or(ballot, |(_, table)| table);
        if table == ballot {
            self.actions.push_back(Action::Compile(table, self.here()));
        }
        self.accept(table, is_contested);
        (self.phase, self.heard_at) = (Phase::Proposing(table, BTreeSet::new()), self.ticks);
        self.tell_followers(&Message::Propose(ballot, table, is_contested));
    }

    fn accept(&mut self, table: TableId, is_contested: bool) {
        self.vote.accepted = Some((self.vote.promised, table));
        self.actions.extend(is_contested.then_some(Action::Announce(self.vote.promised)));
    }

    fn ask(&mut self, rank: Rank) {
        let peer = &mut self.peers[rank as usize];
        if !peer.is_asked && !peer.was_asked && self.open_questions < MAX_QUERIES {
            (peer.is_asked, peer.was_asked) = (true, true);
            peer.asked_at.get_or_insert(self.ticks);
            self.open_questions += 1;
            self.actions.push_back(Action::Ask(rank));
        }
    }

    fn disconnect(&mut self, rank: Rank) {
        self.actions.push_back(Action::Close(rank));
        self.closed(rank);
    }

    fn finish(&mut self, outcome: Outcome) {
        if !matches!(std::mem::replace(&mut self.phase, Phase::Finished), Phase::Finished) {
            self.actions.push_back(Action::Finish(outcome));
        }
    }

    fn tell_followers(&mut self, message: &Message) {
        self.actions.extend(self.followers.iter().map(|&rank| Action::Send(rank, message.clone())));
    }

    fn ranks(&self) -> std::ops::Range<Rank> {
        0..self.peers.len() as Rank
    }

    fn witnessed(&self, ranks: impl Iterator<Item = Rank>) -> Vec<(Rank, bool)> {
        let seen = |rank: Rank| {
            let peer = self.peers.get(rank as usize).filter(|it| it.has_witness)?;
            Some((rank, peer.cleared_by == Some(self.own)))
        };
        ranks.filter_map(seen).take(MOST_LISTED).collect()
    }

    fn here(&self) -> Vec<Rank> {
        [self.own].into_iter().chain(self.followers.iter().copied()).collect()
    }

    /// The ranks that are not here, and may be alive.
    fn outside(&self) -> Vec<Rank> {
        self.absent(|_| false)
    }

    /// Those, and the dead ones that `count`.
    fn absent(&self, count: impl Fn(&Peer) -> bool) -> Vec<Rank> {
        let is_outside = |rank: &Rank| match &self.peers[*rank as usize] {
            _ if *rank == self.own || self.followers.contains(rank) => false,
            dead @ Peer {
                answer: Some(Answer::Gone | Answer::Refused), has_witness: true, ..
            } => count(dead),
            _ => true,
        };
        self.ranks().filter(is_outside).collect()
    }
}

/// Whether `members` may go on without the ranks that are `outside`. Both ascend.
fn has_quorum(members: &[Rank], outside: &[Rank]) -> bool {
    members.len() > outside.len() || (members.len() == outside.len() && members < outside)
}
