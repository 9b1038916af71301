//! Gives up a connection that fails or stalls, sends its frames again on other lanes, and reopens it.
//!
//! A *connection* is a QP or a TCP socket. A lane is one connection that carries frames both ways,
//! or two that carry them one way each. [`Failover`] takes all the decisions for one end of a link.
//! It does no I/O and reads no clock: the transport reports what it sees, and carries out each
//! [`Action`] that [`Failover::poll`] returns.
//!
//! A frame may be sent again only if it has not arrived and never will. So an end first closes the
//! connection and takes in all that it had delivered, and only then sends a [`Status`], which always
//! travels with an acknowledgement. The peer does the same. An end that has both closed the
//! connection and received the peer's status therefore knows exactly which frames were lost.
//!
//! ```text
//!        A                                                B
//!   Up   ├── frames, on connection 1 ──────✗              │ Up
//!        │ Close                                          │
//! Closing├── status of 1: generation 1, acknowledgement ─▶│ Close
//!        │◀─ status of 1: generation 1, acknowledgement ──┤ Closing, then Down
//!   Down ├── the lost frames, on other lanes ────────────▶│
//!        │◀─ status of 1: generation 1, port ─────────────┤ Opening (TCP: B listens)
//! Opening├── connects to that port, or pings the QP ─────▶│
//!   Up   │                                                │ Up
//! ```
//!
//! The *generation* counts how often a connection has been closed, and an attempt to reopen it that
//! fails is closed like any other. Statuses may thus be repeated or reordered, and both ends may
//! begin at once. Any connection may be dead too, so a status is sent on all that are up, and again
//! on each that comes up. That includes those which only bring frames in, so a direction can lose
//! every lane and get them back.
//!
//! A connection *stalls* when it has been silent for [`STALL_TIMEOUT`] and another has answered
//! after that. Answers are those of the peer's kernel or NIC, so a peer that is only busy causes no
//! stall. Nor does an outage of all paths, since then no other connection answers.

mod interface;
#[cfg(test)]
mod tests;

use alloc::boxed::Box;

pub use self::interface::{Action, Cause, Reopen, Role, Sample, Status};
use super::{Sender, members};
use crate::link::LinkError;
use crate::timing::{
    CUT_OFF_GRACE, Nanos, PING_DELAY, REOPEN_BACKOFF_MAX, REOPEN_TIMEOUT, STALL_CHECK_PERIOD,
    STALL_TIMEOUT,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    #[default]
    Up,
    /// Closed here, and waiting for the peer's status. There is a cause if it had been up.
    Closing(Option<Cause>),
    /// Closed at both ends. This end tries to reopen it at the given time.
    Down(Nanos),
    /// An attempt to reopen it is under way, until the given time.
    Opening(Nanos),
    /// Closed at both ends, and this end could not connect its QP. It begins again at the given time.
    Unconnected(Nanos),
}

#[derive(Clone, Copy, Debug, Default)]
struct Connection {
    state: State,
    ours: Status,
    /// The latest that the peer has said.
    theirs: Status,
    /// Why it is to be closed at the next poll.
    fault: Option<Cause>,
    silent_since: Option<Nanos>,
    /// When it was last opened or closed.
    changed_at: Nanos,
    backoff: Nanos,
    /// The connections whose status it has yet to carry.
    unsent: u64,
}

/// One direction of the link has no lane left. Either the peer has gone, or it has closed those
/// connections itself and its statuses are on their way.
#[derive(Clone, Copy, Debug)]
struct CutOff {
    /// The [`Action::Fail`] for the connection that was lost first.
    failure: Action,
    fails_at: Nanos,
    /// The connections for which the peer's status is awaited.
    awaited: u64,
    /// Whether no status can save the link, which then waits only for the peer's last frames.
    is_final: bool,
}

/// See the [module](self). A set of connections has a bit for each, so there are at most 64.
#[derive(Debug, Default)]
pub struct Failover {
    roles: Box<[Role]>,
    connections: Box<[Connection]>,
    decides_stalls: bool,
    sends: u64,
    receives: u64,
    up: u64,
    faulty: u64,
    unprobed: u64,
    checked_at: Nanos,
    check_at: Option<Nanos>,
    deadline: Option<Nanos>,
    cut_off: Option<CutOff>,
    failure: Option<Action>,
    failovers: u64,
}

impl Failover {
    /// Starts with every connection up. An end that does not decide on stalls reports them to the
    /// peer, so that the two cannot each close the connection that the other relies on.
    pub fn new(roles: &[Role], decides_stalls: bool) -> Self {
        let set = |is_member: fn(&Role) -> bool| {
            roles.iter().rev().fold(0, |set, role| set << 1 | u64::from(is_member(role)))
        };
        let connection = |index| Connection {
            ours: Status { connection: index as u8, ..Status::default() },
            ..Connection::default()
        };
        Self {
            roles: roles.into(),
            connections: (0..roles.len()).map(connection).collect(),
            decides_stalls,
            sends: set(|role| role.sends),
            receives: set(|role| role.receives),
            up: set(|_| true),
            ..Self::default()
        }
    }

    /// How often a lane that this end sent on has failed, and the peer has agreed to close it.
    pub fn failovers(&self) -> u64 {
        self.failovers
    }

    /// The connections that are up and have met no fault.
    #[inline]
    pub fn working(&self) -> u64 {
        self.up & !self.faulty
    }

    /// Those of them that carry frames out.
    pub fn sending(&self) -> u64 {
        self.working() & self.sends
    }

    /// Those of them that carry frames in.
    #[inline]
    pub fn receiving(&self) -> u64 {
        self.working() & self.receives
    }

    /// Whether `connection` is in use. One that has met a fault is until the next poll.
    #[inline]
    pub fn is_up(&self, connection: usize) -> bool {
        self.connections[connection].state == State::Up
    }

    /// Whether `connection` is closed here, and it is not yet known which of its frames were lost.
    #[inline]
    pub fn is_closing(&self, connection: usize) -> bool {
        matches!(self.connections[connection].state, State::Closing(_))
    }

    /// Whether there is no use in waiting for the peer to take anything more.
    ///
    /// The end of a peer's link never shows on a connection whose path is dead, which then looks
    /// like an outage. But a peer that was still there would have answered the end of another.
    pub fn has_peer_left(&self, now: Nanos) -> bool {
        let is_unanswered = |it: &Connection| {
            it.state == State::Closing(Some(Cause::Ended)) && now >= it.changed_at + CUT_OFF_GRACE
        };
        self.is_doomed() || self.connections.iter().any(is_unanswered)
    }

    /// Whether the link is sure to fail, and waits only for the peer's last frames.
    fn is_doomed(&self) -> bool {
        self.cut_off.is_some_and(|cut_off| cut_off.is_final)
    }

    /// When to poll next. It is 0 if something has been reported since the last poll.
    #[inline]
    pub fn deadline(&self) -> Option<Nanos> {
        self.deadline
    }

    /// Reports that something was sent, so that stalls are looked for.
    #[inline]
    pub fn on_send(&mut self, now: Nanos) {
        let check_at = *self.check_at.get_or_insert(now + STALL_CHECK_PERIOD);
        self.deadline = Some(self.deadline.map_or(check_at, |deadline| deadline.min(check_at)));
    }

    /// Reports that a frame has arrived. A link that is cut off lives on while they keep coming.
    #[inline]
    pub fn on_frame(&mut self, now: Nanos) {
        if let Some(cut_off) = &mut self.cut_off {
            cut_off.fails_at = now + CUT_OFF_GRACE;
        }
    }

    /// Reports that `connection` has failed. The first cause counts.
    pub fn on_fault(&mut self, connection: usize, cause: Cause) {
        if !self.is_closing(connection) {
            self.connections[connection].fault.get_or_insert(cause);
            self.faulty |= 1 << connection;
            self.deadline = Some(0);
        }
    }

    /// Reports a status from the peer. The sender must have had the acknowledgement that came with it.
    pub fn on_status(&mut self, status: Status) -> Result<(), LinkError> {
        let (index, is_doomed) = (usize::from(status.connection), self.is_doomed());
        let connection = self.connections.get_mut(index);
        let connection = connection.ok_or(LinkError::Protocol("a status names no connection"))?;
        if status.generation > connection.ours.generation + 1 {
            return Err(LinkError::Protocol("a status closes a connection that never opened"));
        }
        if !is_doomed {
            connection.theirs = connection.theirs.max(status);
            if status.is_stalled && status.generation == connection.ours.generation {
                self.give_up(index);
            }
            self.deadline = Some(0);
        }
        Ok(())
    }

    /// Reports the port on which this end listens after an [`Action::Reopen`].
    pub fn on_listening(&mut self, connection: usize, port: u16) {
        self.connections[connection].ours.port = port;
        self.announce(connection);
    }

    /// Reports that an [`Action::Reopen`] has succeeded.
    pub fn on_open(&mut self, index: usize, sender: &mut Sender, now: Nanos) {
        // Every connection that carried the earlier statuses may have died since.
        let connections = self.connections.iter().rev();
        let ever_closed =
            connections.fold(0, |set, it| set << 1 | u64::from(it.ours.generation > 0));
        let connection = &mut self.connections[index];
        (connection.state, connection.changed_at) = (State::Up, now);
        (connection.unsent, connection.ours.port) = (ever_closed, 0);
        self.up |= 1 << index;
        if self.roles[index].sends {
            sender.striper.open(self.roles[index].lane, now);
        }
        self.deadline = Some(0);
    }

    /// Reports after an [`Action::Down`] that the QP could not be connected. It is closed again later.
    pub fn postpone(&mut self, connection: usize, now: Nanos) {
        self.connections[connection].state = State::Unconnected(now + PING_DELAY);
    }

    /// Reports that `connection` carries nothing while others do. The end that decides on stalls
    /// closes it.
    pub fn on_stall(&mut self, connection: usize) {
        if self.decides_stalls {
            self.give_up(connection);
        } else {
            self.connections[connection].ours.is_stalled = true;
            self.announce(connection);
            self.deadline = Some(0);
        }
    }

    pub fn announcing(&self) -> impl Iterator<Item = usize> {
        members(self.up).filter(|&index| self.connections[index].unsent != 0)
    }

    /// Takes the statuses that `connection` is to carry. Each needs a current acknowledgement.
    #[inline]
    pub fn take_statuses(&mut self, connection: usize) -> impl Iterator<Item = Status> {
        let unsent = core::mem::take(&mut self.connections[connection].unsent);
        members(unsent).map(|index| self.connections[index].ours)
    }

    /// The next thing to do, which must be done before anything more is sent. Call it until it returns
    /// `None`, and then send the statuses.
    pub fn poll(&mut self, sender: &mut Sender, now: Nanos) -> Option<Action> {
        // What the peer has said comes before the timers, in case this end is the one that is late.
        let action = (self.failure)
            .or_else(|| (0..self.roles.len()).find_map(|index| self.advance(index, sender, now)))
            .or_else(|| sender.reassign(now).map(Action::Resend));
        if action.is_some() {
            return action;
        }
        if let Some(CutOff { failure, fails_at, .. }) = self.cut_off {
            self.deadline = Some(fails_at);
            return (now >= fails_at).then_some(failure);
        }
        if let Some(connection) = members(self.unprobed & self.up).next() {
            self.unprobed &= !(1 << connection);
            return Some(Action::Probe { connection });
        }
        if self.check_at.take_if(|at| now >= *at).is_some() {
            return Some(Action::Check { previous: core::mem::replace(&mut self.checked_at, now) });
        }
        let retries = self.connections.iter().filter_map(|connection| match connection.state {
            State::Down(at) | State::Unconnected(at) if at != Nanos::MAX => Some(at),
            _ => None,
        });
        self.deadline = retries.chain(self.check_at).min();
        None
    }

    /// Answers an [`Action::Check`]. `sample` is asked only about connections that are up.
    pub fn check(&mut self, now: Nanos, mut sample: impl FnMut(usize) -> Sample) {
        for index in 0..self.roles.len() {
            match self.connections[index].state {
                State::Opening(until) if now >= until => self.on_fault(index, Cause::Stalled),
                State::Opening(_) => self.on_send(now),
                _ => {}
            }
        }
        let (mut silent, mut answered_at) = (0, None);
        for index in members(self.up & self.sends) {
            let (sample, connection) = (sample(index), &mut self.connections[index]);
            connection.ours.is_stalled &= sample.is_silent;
            connection.silent_since =
                sample.is_silent.then(|| connection.silent_since.unwrap_or(now));
            match sample.is_silent {
                true => silent |= 1 << index,
                false => answered_at = answered_at.max(sample.answered_at),
            }
            if sample.is_busy {
                self.on_send(now);
            }
        }
        // Only a connection that is sent something can answer, so the others are probed.
        self.unprobed = if silent == 0 { 0 } else { self.up & self.sends & !silent };
        if silent != 0 && self.unprobed == 0 {
            // Acknowledgements take paths of their own, so one dead path can silence every lane.
            // The connections that only bring frames in tell that from an outage.
            for index in members(self.up & !self.sends) {
                let answer = sample(index).answered_at;
                self.unprobed |= u64::from(answer.is_some()) << index;
                answered_at = answered_at.max(answer);
            }
        }
        for index in members(silent) {
            let connection = &mut self.connections[index];
            let has_stalled = |since: &mut Nanos| answered_at >= Some(*since + STALL_TIMEOUT);
            if connection.silent_since.take_if(has_stalled).is_some() {
                self.on_stall(index);
            }
        }
    }

    /// Has a stalled connection closed, unless no other is thought to work.
    fn give_up(&mut self, stalled: usize) {
        let is_open = |it: &Connection| it.theirs.generation <= it.ours.generation;
        if members(self.working() & !(1 << stalled)).any(|other| is_open(&self.connections[other]))
        {
            self.on_fault(stalled, Cause::Stalled);
        }
    }

    /// Moves a connection to its next state, if it is ready for that.
    fn advance(&mut self, index: usize, sender: &mut Sender, now: Nanos) -> Option<Action> {
        let Connection { state, ours, theirs, fault, .. } = self.connections[index];
        let generation = ours.generation;
        let by_peer = (theirs.generation > generation).then_some(Cause::ClosedByPeer);
        if let Some(cause) = fault.or(by_peer) {
            return self.close(index, cause, sender, now);
        }
        let reopen = self.roles[index].reopen;
        match state {
            State::Closing(cause) if theirs.generation == generation => {
                self.failovers += u64::from(cause.is_some() && self.roles[index].sends);
                self.settle(index, sender, now);
                Some(Action::Down { connection: index, generation, cause })
            }
            State::Unconnected(at) if now >= at => self.close(index, Cause::Stalled, sender, now),
            State::Down(at) if self.cut_off.is_none() => {
                let is_due = if reopen == Reopen::Connect { theirs.port != 0 } else { now >= at };
                is_due.then(|| {
                    // A QP gives up on a ping by itself.
                    let until =
                        if reopen == Reopen::Ping { Nanos::MAX } else { now + REOPEN_TIMEOUT };
                    self.connections[index].state = State::Opening(until);
                    self.on_send(now);
                    Action::Reopen { connection: index, generation, port: theirs.port }
                })
            }
            _ => None,
        }
    }

    fn close(
        &mut self,
        index: usize,
        cause: Cause,
        sender: &mut Sender,
        now: Nanos,
    ) -> Option<Action> {
        let old = self.connections[index];
        let was_stable = old.state == State::Up && now >= old.changed_at + REOPEN_BACKOFF_MAX;
        let generation = old.ours.generation + 1;
        self.connections[index] = Connection {
            state: match old.state {
                State::Up => State::Closing(Some(cause)),
                State::Closing(_) => old.state,
                _ => State::Closing(None),
            },
            ours: Status { generation, connection: index as u8, ..Status::default() },
            theirs: old.theirs,
            changed_at: now,
            backoff: if was_stable { 0 } else { old.backoff },
            ..Connection::default()
        };
        self.up &= !(1 << index);
        self.faulty &= !(1 << index);
        if old.state == State::Up {
            if self.roles[index].sends {
                sender.striper.close(self.roles[index].lane);
            }
            self.use_resting_qps(sender, now);
            self.check_lanes_left(index, cause, now);
        }
        self.announce(index);
        match old.state {
            // The peer has tried to reopen it and failed, and its first status never came.
            State::Closing(_) => self.advance(index, sender, now),
            _ => Some(Action::Close { connection: index, cause }),
        }
    }

    /// A resting QP is connected already, so one that is untested is better than no lane at all.
    fn use_resting_qps(&mut self, sender: &mut Sender, now: Nanos) {
        if self.up != 0 {
            return;
        }
        for index in 0..self.roles.len() {
            let is_resting =
                matches!(self.connections[index].state, State::Down(_) | State::Opening(_));
            if is_resting && self.roles[index].reopen == Reopen::Ping {
                self.on_open(index, sender, now);
            }
        }
    }

    /// Decides whether the link survives the loss of a connection that was up.
    fn check_lanes_left(&mut self, connection: usize, cause: Cause, now: Nanos) {
        let failure = Action::Fail { connection, cause };
        let (can_send, can_receive) = (self.up & self.sends != 0, self.up & self.receives != 0);
        let may_return = self.sends.count_ones() > 1 && !matches!(cause, Cause::Failed(_));
        if !(can_receive || (can_send && may_return)) {
            self.failure = Some(self.cut_off.map_or(failure, |first| first.failure));
        // After a stall the peer's kernel is known to answer, so its program may take its time.
        } else if !(can_send && can_receive) && cause != Cause::Stalled {
            let first =
                CutOff { failure, fails_at: now + CUT_OFF_GRACE, awaited: 0, is_final: false };
            let cut_off = self.cut_off.get_or_insert(first);
            cut_off.awaited |= 1 << connection;
            cut_off.is_final |= !may_return;
        }
    }

    /// Both ends have closed the connection, so what it has not delivered is lost.
    fn settle(&mut self, index: usize, sender: &mut Sender, now: Nanos) {
        let (role, connection) = (self.roles[index], &mut self.connections[index]);
        if role.sends {
            sender.mark_lost(role.lane);
        }
        connection.state = State::Down(match role.reopen {
            Reopen::Listen => now + connection.backoff,
            Reopen::Connect => Nanos::MAX,
            Reopen::Ping => now + PING_DELAY,
        });
        connection.backoff = (2 * connection.backoff).clamp(STALL_CHECK_PERIOD, REOPEN_BACKOFF_MAX);
        self.cut_off.take_if(|cut_off| {
            cut_off.awaited &= !(1 << index);
            cut_off.awaited == 0 && !cut_off.is_final
        });
    }

    fn announce(&mut self, about: usize) {
        if !self.is_doomed() {
            members(self.up).for_each(|index| self.connections[index].unsent |= 1 << about);
        }
    }
}
