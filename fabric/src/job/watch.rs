//! The standing control connections, which carry news of failures and departures.
//!
//! Each rank calls the ranks 1, 2, 4, ... places ahead of it. Whenever its [`News`] changes it tells
//! all its neighbours, so news reaches everyone in a logarithmic number of hops and needs no
//! particular rank. A connection that ends without a goodbye means that the neighbour has died.
//!
//! The connections one place ahead form a ring. When the rank ahead leaves, the one behind calls
//! the next that remains, so those who stay are connected however many have gone.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use outrigger_core::Rank;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use super::news::{Ahead, Bulletin, News};
use super::roll_call::{PATIENCE, Status};
use super::tally::Tally;
use super::{clip, name_ranks};
use crate::connect::lobby::ready;
use crate::connect::{Errand, Membership};
use crate::task::{Crew, Mailbox, lock, never, readable};
use crate::{Bell, Context, Conversation, Error, ErrorKind, Result};

/// How long a rank that leaves waits for the ring to close behind it.
const LINGER: Duration = Duration::from_millis(300);
/// How long start-up goes on after a failure, which may have come just after the others finished.
const GRACE: Duration = Duration::from_secs(1);
/// The most that is read at a stretch, so that a neighbour which never stops holds up nothing else.
const MOST_BULLETINS: usize = 4096;

/// The calls of ranks that want a place among the survivors.
pub type Applications = Mailbox<(Rank, Conversation)>;

/// Who made a connection, and so where the neighbour is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Side {
    Ahead,
    Behind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    /// It has sent nothing yet, and may have left before it took up the connection.
    Unheard,
    Present,
    Left,
}

struct Neighbour {
    rank: Rank,
    side: Side,
    ring: bool,
    standing: Standing,
    talk: Conversation,
}

impl Neighbour {
    fn is_next_behind(&self) -> bool {
        self.ring && self.side == Side::Behind
    }
}

#[derive(Default)]
struct State {
    neighbours: BTreeMap<u64, Neighbour>,
    tokens: u64,
    /// The connections that start-up still waits for.
    awaited: BTreeSet<(Rank, Side)>,
    ahead: Ahead,
    leaving: bool,
}

pub struct Watch {
    pub member: Membership,
    pub crew: Crew,
    pub timeout: Duration,
    /// Where applications go while this rank is regrouping.
    pub regrouping: Mutex<Option<Arc<Applications>>>,
    pub calls: Tally,
    /// Rings for news. At start-up and on leaving, when no driver listens, it rings for any change.
    bell: Bell,
    epoll: OwnedFd,
    /// Locked after `state`, and never across a system call.
    news: Mutex<News>,
    state: Mutex<State>,
}

impl Watch {
    pub fn new(member: Membership, crew: Crew, timeout: Duration, bell: Bell) -> Result<Arc<Self>> {
        let (rank, size) = (member.rank, member.contacts.len() as u32);
        let both = |step| {
            [((rank + step) % size, Side::Ahead), ((rank + size - step) % size, Side::Behind)]
        };
        let awaited = steps(size).flat_map(both).collect();
        let calls = Tally::new(&member.contacts[rank as usize])?;
        let ahead = Ahead { rank: (rank + 1) % size, has_doubt: false };
        let state = State { awaited, ahead, ..State::default() };
        Ok(Arc::new(Self {
            member,
            crew,
            timeout,
            regrouping: Mutex::default(),
            calls,
            bell,
            epoll: epoll::create(CreateFlags::CLOEXEC)
                .context(ErrorKind::System, "cannot create an epoll instance")?,
            news: Mutex::default(),
            state: Mutex::new(state),
        }))
    }

    pub fn size(&self) -> u32 {
        self.member.contacts.len() as u32
    }

    pub fn news(&self) -> News {
        lock(&self.news).clone()
    }

    /// Whether every other rank is known to have gone.
    pub fn is_last(&self) -> bool {
        let Ahead { rank, has_doubt } = lock(&self.state).ahead;
        rank == self.member.rank && !has_doubt
    }

    pub fn report(&self, error: Error) {
        self.publish(News { failure: Some(clip(error)), ..News::default() });
    }

    pub fn publish(&self, news: News) {
        if !self.crew.is_inherited() {
            self.learn(&mut lock(&self.state), news);
        }
    }

    /// Makes this rank's calls, and waits for its neighbours'.
    pub async fn connect(self: &Arc<Self>) -> Result<()> {
        let (member, deadline) = (&self.member, Instant::now() + self.timeout);
        if self.size() > 1 {
            let this = Arc::clone(self);
            self.crew.spawn("watch", async move {
                loop {
                    readable(&[this.epoll.as_fd()], None).await;
                    this.catch_up();
                }
            })?;
        }
        // One failure does not end the calls: the other neighbours must hear its true cause.
        for step in steps(self.size()) {
            let peer = (member.rank + step) % self.size();
            if let Err(error) = self.call(peer, step == 1, deadline).await {
                self.report(member.unreached(peer, error));
            }
        }
        self.await_neighbours(deadline).await.map_err(|error| {
            self.report(error.clone());
            self.news().failure.unwrap_or(error)
        })
    }

    async fn await_neighbours(&self, mut deadline: Instant) -> Result<()> {
        loop {
            self.bell.arm();
            let mut late: Vec<_> =
                lock(&self.state).awaited.iter().map(|&(rank, _)| rank).collect();
            if late.is_empty() {
                return Ok(());
            }
            let now = Instant::now();
            if self.news().failure.is_some() {
                deadline = deadline.min(now + GRACE);
            }
            if now >= deadline {
                late.dedup();
                let names = name_ranks(&late);
                let message = format!("{names} did not connect within OUTRIGGER_CONNECT_TIMEOUT");
                return Err(Error::new(ErrorKind::Timeout, message).blaming(late));
            }
            readable(&[self.bell.as_fd()], Some(deadline)).await;
        }
    }

    async fn call(&self, peer: Rank, ring: bool, deadline: Instant) -> Result<()> {
        let talk = self.member.call(peer, Errand::Watch { ring }, deadline).await?;
        self.adopt(peer, Side::Ahead, ring, talk)
    }

    /// Takes a call from another member, in the switchboard's task.
    pub fn answer(&self, peer: Rank, errand: Errand, mut talk: Conversation) {
        let regrouping = lock(&self.regrouping).clone();
        let answered = match (errand, regrouping) {
            (Errand::Watch { ring }, _) => self.adopt(peer, Side::Behind, ring, talk),
            (Errand::Status, regrouping) => talk.send(&Status {
                calls: self.calls.get(),
                regrouping: regrouping.is_some(),
                regrouped: self.news().regrouped,
            }),
            // Hanging up sends the caller to look for another coordinator.
            (Errand::Regroup, Some(applications)) => return applications.post((peer, talk)),
            (Errand::Regroup | Errand::Link(_) | Errand::Probe | Errand::Findings, _) => return,
        };
        if let Err(error) = answered {
            tracing::debug!("could not answer rank {peer}: {error}");
        }
    }

    fn adopt(&self, rank: Rank, side: Side, ring: bool, talk: Conversation) -> Result<()> {
        let mut neighbour = Neighbour { rank, side, ring, standing: Standing::Unheard, talk };
        let mut state = lock(&self.state);
        if self.crew.is_dismissed() {
            return Ok(());
        }
        state.tokens += 1;
        let token = state.tokens;
        epoll::add(&self.epoll, neighbour.talk.stream(), EventData::new_u64(token), EventFlags::IN)
            .context(ErrorKind::System, "cannot watch a connection")?;
        self.tell(&mut neighbour, &self.bulletin(&state));
        state.neighbours.insert(token, neighbour);
        Ok(())
    }

    /// Reads what neighbours have sent.
    pub fn catch_up(self: &Arc<Self>) {
        for _ in 0..MOST_BULLETINS {
            let mut state = lock(&self.state);
            let Some(token) = ready(&self.epoll) else { return };
            let is_awaited = state.leaving || !state.awaited.is_empty();
            self.hear(&mut state, token);
            if is_awaited {
                self.bell.ring();
            }
        }
    }

    fn hear(self: &Arc<Self>, state: &mut State, token: u64) {
        let Some(neighbour) = state.neighbours.get_mut(&token) else { return };
        let (rank, side, was) = (neighbour.rank, neighbour.side, neighbour.standing);
        let must_mend = neighbour.ring && side == Side::Ahead && was != Standing::Left;
        // The rank behind hangs up on one that is leaving once it has mended the ring.
        let may_hang_up = was != Standing::Present || state.leaving && neighbour.is_next_behind();
        let (news, ahead) = match neighbour.talk.try_receive() {
            Ok(None) => return,
            Ok(Some(Bulletin { news, goodbye })) => {
                neighbour.standing = goodbye.map_or(Standing::Present, |_| Standing::Left);
                state.awaited.remove(&(rank, side));
                (news, goodbye)
            }
            Err(cause) => {
                self.hang_up(state, token);
                let failure = (!may_hang_up).then(|| self.obituary(rank, &cause));
                let ahead = Ahead { rank: rank + 1, has_doubt: false };
                (News { failure, ..News::default() }, Some(ahead))
            }
        };
        self.learn(state, news);
        if let Some(ahead) = ahead.filter(|_| must_mend) {
            self.look_ahead(state, ahead);
            if !state.leaving
                && let Err(error) = self.crew.spawn("mend", Arc::clone(self).mend(token))
            {
                tracing::warn!("news of a failure may not reach this rank: {error}");
            }
        }
    }

    fn look_ahead(&self, state: &mut State, Ahead { rank, has_doubt }: Ahead) {
        state.ahead.rank = rank % self.size();
        state.ahead.has_doubt |= has_doubt;
        if state.ahead.rank == self.member.rank {
            self.bell.ring();
        }
    }

    fn obituary(&self, rank: Rank, cause: &Error) -> Error {
        let name = self.member.name(rank);
        let message = format_args!("{name} died or was cut off ({cause})");
        Error::new(ErrorKind::PeerLost, message).blaming([rank])
    }

    /// Closes the ring over the ranks that have gone, then lets go of the connection `old`.
    async fn mend(self: Arc<Self>, old: u64) {
        let (mut peer, mut has_waiter) = (lock(&self.state).ahead.rank, false);
        while peer != self.member.rank
            && let Err(error) = self.call(peer, true, Instant::now() + PATIENCE).await
        {
            // The nearest that may only be busy is still waited for, or the ring could fall in two.
            if error.kind() == ErrorKind::Timeout && self.member.may_be_away(peer) && !has_waiter {
                let this = Arc::clone(&self);
                let wait = async move { drop(this.call(peer, true, never()).await) };
                has_waiter = self.crew.spawn("mend", wait).is_ok();
            }
            peer = (peer + 1) % self.size();
            let has_doubt = error.kind() != ErrorKind::PeerLost;
            self.look_ahead(&mut lock(&self.state), Ahead { rank: peer, has_doubt });
        }
        self.hang_up(&mut lock(&self.state), old);
    }

    fn hang_up(&self, state: &mut State, token: u64) {
        if let Some(neighbour) = state.neighbours.remove(&token) {
            // It was added, so this cannot fail.
            let _ = epoll::delete(&self.epoll, neighbour.talk.stream());
        }
    }

    fn learn(&self, state: &mut State, heard: News) {
        if lock(&self.news).absorb(heard) {
            // Neighbours first: the bell may make this process exit.
            self.tell_all(state);
            self.bell.ring();
        }
    }

    fn bulletin(&self, state: &State) -> Bulletin {
        Bulletin { news: self.news(), goodbye: state.leaving.then_some(state.ahead) }
    }

    fn tell_all(&self, state: &mut State) {
        let bulletin = self.bulletin(state);
        state.neighbours.values_mut().for_each(|neighbour| self.tell(neighbour, &bulletin));
    }

    fn tell(&self, neighbour: &mut Neighbour, bulletin: &Bulletin) {
        neighbour.talk.set_deadline(Instant::now() + self.timeout);
        // Only reading can tell a neighbour that has died from one that has said goodbye.
        let _ = neighbour.talk.send(bulletin);
    }

    /// Says goodbye, and keeps watch until the rank behind has taken over.
    pub fn leave(&self) {
        if self.crew.is_inherited() {
            return;
        }
        let mut state = lock(&self.state);
        state.leaving = true;
        let departed = Some((self.member.rank, self.calls.get()));
        lock(&self.news).absorb(News { departed, ..News::default() });
        self.tell_all(&mut state);
        drop(state);
        self.crew.run(self.linger());
        self.crew.dismiss();
        lock(&self.state).neighbours.clear();
    }

    async fn linger(&self) {
        let needs_this = |n: &Neighbour| n.is_next_behind() && n.standing != Standing::Left;
        let deadline = Instant::now() + LINGER;
        loop {
            self.bell.arm();
            if !lock(&self.state).neighbours.values().any(needs_this) || Instant::now() >= deadline
            {
                return;
            }
            readable(&[self.bell.as_fd()], Some(deadline)).await;
        }
    }
}

/// How many places ahead a rank's neighbours are.
fn steps(size: u32) -> impl Iterator<Item = u32> {
    (0..u32::BITS).map(|power| 1 << power).take_while(move |&step| step < size)
}
