//! Runs a rank's [`Consensus`] on real connections, and by the clock.
//!
//! A message only names a table, which the receiver gets before it acts on the message. A small one
//! comes with the proposal. A large one comes down a [tree] of the followers, or from the sender
//! if the parent does not have it in time.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::pin::pin;
use std::time::{Duration, Instant};

use async_channel::Receiver;
use futures::future::{Either, LocalBoxFuture, select};
use futures::stream::FuturesUnordered;
use futures::{StreamExt, stream};
use outrigger_core::{MAX_RANKS, Rank};
use rustix::event::epoll::EventFlags;
use serde::{Deserialize, Serialize};

use super::{Candidate, compile, left_out};
use crate::connect::PeerRequest;
use crate::control_connection::Ending;
use crate::job::bootstrap::rendezvous::reserve_descriptors;
use crate::job::bootstrap::tree;
use crate::job::consensus::{Action, Answer, Consensus, Message, Outcome, Peer, SILENCE, TableId};
use crate::job::membership::{Absence, Membership, RegroupRequest};
use crate::job::table_transfer::{self, EncodedTable};
use crate::job::{Group, clip, name_ranks};
use crate::settings::Settings;
use crate::task::{readable, unless};
use crate::timeouts::{REGROUP_MESSAGE, SHRINK_POLL, backoff, shrink_silence};
use crate::wait::Poller;
use crate::{ControlConnection, Error, ErrorKind, Result, lock};

/// The coordinator's own children get a table up to this size with the proposal, which saves
/// the connections.
const MOST_INLINE_BYTES: usize = 4096;
/// Room for the addresses of a rank and of all the processes that it brings.
const LIMIT_BYTES: usize = (super::port::MOST_WAITING + 4) * crate::job::MAX_CARD_BYTES;

#[derive(Serialize, Deserialize)]
enum Attachment {
    None,
    Candidate(Box<Candidate>),
    EncodedTable(Vec<u8>),
    Parent(Rank),
}

/// A rank's answer, and the table that it names.
type Answered = Result<(Rank, Answer, Option<EncodedTable>)>;

pub struct Runner<'a> {
    group: &'a Group,
    settings: &'a Settings,
    consensus: Consensus,
    /// This rank's, and those of the ranks that have joined it.
    candidates: BTreeMap<Rank, Candidate>,
    /// To its coordinator, or to its followers. A rank is its connection's token.
    connections: BTreeMap<Rank, ControlConnection>,
    epoll: Poller,
    /// The ranks that have promised, for each one's place in the tree.
    tree: Vec<Rank>,
    questions: FuturesUnordered<LocalBoxFuture<'a, Answered>>,
    /// How long a rank may be silent.
    silence: Duration,
}

impl<'a> Runner<'a> {
    pub fn new(group: &'a Group, settings: &'a Settings, candidate: Candidate) -> Result<Self> {
        let (membership, timeout) = (&group.membership, settings.connect_timeout);
        let silence = shrink_silence(timeout);
        let ticks = timeout.div_duration_f64(silence) * SILENCE as f64;
        let peer = |rank| {
            let [ours, theirs] = membership.ends(rank);
            Peer::new(theirs.is_local_to(ours), membership.is_threadless(rank))
        };
        let peers = (0..group.size()).map(peer).collect();
        let vote = *lock(&membership.vote);
        Ok(Self {
            consensus: Consensus::new(group.rank(), peers, vote, u64::from(ticks as u32)),
            candidates: BTreeMap::from([(group.rank(), candidate)]),
            connections: BTreeMap::new(),
            epoll: Poller::new()?,
            tree: Vec::new(),
            questions: FuturesUnordered::new(),
            group,
            settings,
            silence,
        })
    }

    /// Returns the table that was decided and, at the coordinator, the ranks that accepted it.
    pub async fn run(
        mut self,
        inbox: Receiver<RegroupRequest>,
    ) -> Result<(EncodedTable, Option<Vec<Rank>>)> {
        let outcome = self.reach_outcome(&inbox).await;
        *lock(&self.group.membership.vote) = self.consensus.vote;
        let error = match outcome {
            Ok(Outcome::Decided { table, voters }) => {
                self.group.decide(table, self.settings.connect_timeout);
                return Ok((self.held(table).ok_or_else(left_out)?, voters));
            }
            Ok(Outcome::LeftOut) => left_out(),
            Ok(Outcome::Minority { here, outside, uncleared }) => {
                let alive = here.len() + outside.len();
                let why = match &uncleared[..] {
                    [] => format!(" of the {alive} ranks that are not known to be dead"),
                    dead => format!(", since {} may have voted before dying", name_ranks(dead)),
                };
                let (here, others) = (name_ranks(&here), name_ranks(&outside));
                let message = format!(
                    "{here} would be no majority{why}, and {others} may be going on as the job"
                );
                Error::new(ErrorKind::PeerLost, message).blaming(outside)
            }
            Ok(Outcome::TimedOut { waiting_for }) => {
                let names = name_ranks(&waiting_for);
                let message = format!("{names} did not agree within OUTRIGGER_CONNECT_TIMEOUT");
                Error::new(ErrorKind::Timeout, message).blaming(waiting_for)
            }
            Err(error) => error,
        };
        // An error that blames no rank is this one's alone, and its followers go on without it.
        let error = clip(error);
        let followers = self.connections.range_mut(self.group.rank()..);
        for (_, connection) in followers.filter(|_| !error.ranks().is_empty()) {
            connection.deadline = Instant::now() + REGROUP_MESSAGE;
            connection.refuse(&error);
        }
        Err(error)
    }

    async fn reach_outcome(&mut self, inbox: &Receiver<RegroupRequest>) -> Result<Outcome> {
        let (started, period) = (Instant::now(), self.silence / SILENCE as u32);
        let (mut tick_at, mut poll_at) = (started + period, started + SHRINK_POLL);
        self.read_notifications();
        loop {
            if let Some(outcome) = self.act().await? {
                return Ok(outcome);
            }
            match self.next_event(inbox, tick_at.min(poll_at)).await {
                Some(Either::Left(reply)) => {
                    let (rank, answer, table) = reply?;
                    if let (Answer::Decided(id), Some(table)) = (answer, table) {
                        self.keep(id, table);
                    }
                    self.read_notifications();
                    self.consensus.answered(rank, answer);
                }
                Some(Either::Right(Some((rank, connection)))) if rank > self.group.rank() => {
                    // If this fails, some ranks cannot join, and the timeout names them.
                    let _ = reserve_descriptors(self.connections.len() as u32 + 1);
                    self.lose(rank);
                    self.adopt(rank, connection);
                }
                Some(_) => {}
                None => self.receive().await?,
            }
            let now = Instant::now();
            if now >= tick_at {
                tick_at = now + period;
                self.read_notifications();
                self.consensus.tick();
            } else if now >= poll_at {
                poll_at = now + backoff(now - started).max(SHRINK_POLL);
                self.consensus.poll();
            }
        }
    }

    /// `None` if a connection is readable, or at the given time.
    async fn next_event(
        &mut self,
        inbox: &Receiver<RegroupRequest>,
        until: Instant,
    ) -> Option<Either<Answered, Option<RegroupRequest>>> {
        let files = [self.epoll.as_fd()];
        let mut replies = self.questions.by_ref().chain(stream::pending());
        let request = pin!(inbox.recv());
        match unless(select(replies.next(), request), readable(&files, Some(until))).await? {
            Either::Left((reply, _)) => reply.map(Either::Left),
            Either::Right((request, _)) => Some(Either::Right(request.ok())),
        }
    }

    /// A rank that was stopped finds these waiting in its sockets.
    fn read_notifications(&mut self) {
        self.group.control.shared.catch_up();
        if self.group.membership.events().regrouped {
            self.consensus.note_replaced();
        }
        self.group.with_monitor(|monitor| {
            for &rank in monitor.gone.keys() {
                self.consensus.witness(rank, monitor.all_announced(rank));
            }
        });
    }

    async fn act(&mut self) -> Result<Option<Outcome>> {
        while let Some(action) = self.consensus.next_action() {
            match action {
                Action::Ask(rank) => {
                    self.questions.push(Box::pin(ask(&self.group.membership, rank, self.silence)));
                }
                Action::CancelQuestions => self.questions.clear(),
                Action::Connect(rank) => {
                    let request = |id| PeerRequest::Regroup(id, self.group.rank());
                    let deadline = Instant::now() + self.silence;
                    match self.group.membership.connect(rank, request, deadline).await {
                        Ok(connection) => self.adopt(rank, connection),
                        Err(_) => self.lose(rank),
                    }
                }
                Action::Send(rank, message) => self.send(rank, message),
                Action::Close(rank) => self.close(rank),
                Action::Announce(ballot) => self.group.announce(ballot),
                Action::Compile(id, ranks) => {
                    self.keep(id, compile(ranks, &self.candidates, self.settings)?);
                }
                Action::Finish(outcome) => return Ok(Some(outcome)),
            }
        }
        Ok(None)
    }

    /// A connection that fails here is found to have ended when it is read.
    fn send(&mut self, rank: Rank, message: Message) {
        let own = self.group.rank();
        if matches!(message, Message::Prepare(_)) {
            self.tree.clear();
        } else if matches!(message, Message::Propose(..)) && self.tree.is_empty() {
            self.tree.extend(self.candidates.keys());
        }
        let attachment = match message {
            Message::Join(_) => Attachment::Candidate(Box::new(self.candidates[&own].clone())),
            Message::Propose(_, id, _) => {
                let parent = self.tree.binary_search(&rank).map_or(own, |place| {
                    self.tree[tree::parent(place as Rank, self.tree.len() as u32) as usize]
                });
                let inline =
                    self.held(id).filter(|it| it.len() <= MOST_INLINE_BYTES && parent == own);
                inline
                    .map_or(Attachment::Parent(parent), |it| Attachment::EncodedTable(it.to_vec()))
            }
            _ => Attachment::None,
        };
        if let Some(connection) = self.connections.get_mut(&rank) {
            connection.deadline = Instant::now() + self.silence;
            _ = connection.send(&(message, attachment));
        }
    }

    /// Takes one message, if there is one. Fails with the coordinator's error.
    async fn receive(&mut self) -> Result<()> {
        let Some(rank) = self.epoll.next_ready().map(|token| token as Rank) else { return Ok(()) };
        let Some(connection) = self.connections.get_mut(&rank) else { return Ok(()) };
        match connection.try_receive() {
            Ok(None) => {}
            Ok(Some((message, attachment))) => {
                match self.unpack(rank, &message, attachment).await {
                    Some(()) => self.consensus.receive(rank, message),
                    None => self.lose(rank),
                }
            }
            Err(error)
                if connection.ending == Some(Ending::Refused) && rank < self.group.rank() =>
            {
                return Err(error);
            }
            Err(_) => self.lose(rank),
        }
        Ok(())
    }

    /// Gets what must be in hand before `message` is acted on. `None` if that cannot be had.
    async fn unpack(&mut self, from: Rank, message: &Message, attached: Attachment) -> Option<()> {
        if let Message::Join(_) = message {
            let Attachment::Candidate(candidate) = attached else { return None };
            self.candidates.insert(from, *candidate);
            return Some(());
        }
        let Some(id) = message.table().filter(|&id| self.held(id).is_none()) else {
            return Some(());
        };
        let membership = &self.group.membership;
        let fetch = |rank, time| fetch(membership, rank, id, time);
        let table = match attached {
            Attachment::EncodedTable(table) => Some(table.into()),
            Attachment::Parent(parent) if parent != from && parent < membership.size() => {
                fetch(parent, REGROUP_MESSAGE.min(self.silence / 2)).await.ok()
            }
            _ => None,
        };
        match table {
            Some(table) => self.keep(id, table),
            None => self.keep(id, fetch(from, self.silence / 2).await.ok()?),
        }
        Some(())
    }

    fn adopt(&mut self, rank: Rank, mut connection: ControlConnection) {
        connection.limit_bytes = LIMIT_BYTES;
        match self.epoll.watch(connection.stream(), rank.into(), EventFlags::IN) {
            Ok(()) => drop(self.connections.insert(rank, connection)),
            Err(_) => self.lose(rank),
        }
    }

    fn lose(&mut self, rank: Rank) {
        self.close(rank);
        self.consensus.closed(rank);
    }

    fn close(&mut self, rank: Rank) {
        self.candidates.remove(&rank);
        if let Some(connection) = self.connections.remove(&rank) {
            self.epoll.remove(connection.stream());
        }
    }

    fn held(&self, id: TableId) -> Option<EncodedTable> {
        self.group.control.shared.with(|state| state.table(self.group.id(), id))
    }

    fn keep(&self, id: TableId, table: EncodedTable) {
        self.group.control.shared.with(|state| state.keep_table(self.group.id(), id, table));
    }
}

/// Asks whether `rank` is regrouping or has decided. Fails only for want of this rank's own resources.
async fn ask(membership: &Membership, rank: Rank, silence: Duration) -> Answered {
    let answer = match membership.ask(rank, PeerRequest::Decision, Instant::now() + silence).await?
    {
        Ok(Answer::Decided(id)) => match fetch(membership, rank, id, silence).await {
            Ok(table) => return Ok((rank, Answer::Decided(id), Some(table))),
            Err(_) => Answer::Silent,
        },
        Ok(answer) => answer,
        Err(Absence::Silent) => Answer::Silent,
        Err(Absence::Refused) => Answer::Refused,
        Err(Absence::Gone) => Answer::Gone,
    };
    Ok((rank, answer, None))
}

async fn fetch(
    membership: &Membership,
    from: Rank,
    table: TableId,
    time: Duration,
) -> Result<EncodedTable> {
    let request = |id| PeerRequest::Table(id, table, time);
    let mut connection = membership.connect(from, request, Instant::now() + time).await?;
    table_transfer::receive(&mut connection, MAX_RANKS, time).await
}
