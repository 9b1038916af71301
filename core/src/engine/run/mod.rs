//! Runs a plan.
//!
//! A large message does not fit in scratch or in the links, so the plan runs many times. Each pass
//! handles one *slice*: the same few segments of every chunk. Each queue walks its tasks segment by
//! segment, and goes on to the next slice without waiting for the other queues. So fetching,
//! sending, reducing and storing all overlap. Scratch is divided into a few *banks*, which the
//! slices use in turn, and a queue that runs too far ahead waits for its bank to be free.

mod cursor;
mod send;
mod single;
mod stage;
mod windows;
mod work;

use alloc::vec::Vec;

use self::cursor::{Cursor, Position};
pub(super) use self::cursor::{Piece, Slicing};
pub(super) use self::single::{Setup, TaskId};
use self::windows::PeerState;
use super::check::CheckedCommand;
use super::frames::Pending;
use super::plan::{Plan, Queue};
use super::raw::CallBuffers;
use super::{Channel, Config, Direction, Location, Result, Shared, Token, Transport};
use crate::Rank;

/// The most sends, fetches or stores that are left to finish on their own at once.
const MAX_PENDING: usize = 128;

/// A run with more peers than this asks for all its links together.
const FEW_PEERS: usize = 2;

/// The state of the collective that is running. Between collectives its lists are empty.
#[derive(Default)]
pub struct Run {
    pub(super) checked: CheckedCommand,
    pub(super) buffers: CallBuffers<4>,
    ranks: u32,
    /// By [`Queue`].
    cursors: [Cursor; 4],
    /// By [`Queue`]. Work is never pending.
    pending: [Pending<Position, MAX_PENDING>; 4],
    pub(super) slicing: Slicing,
    /// Whether the sends that the schedule marks as puts are put, and do not go through slots.
    pub(super) uses_puts: bool,
    /// Whether it opens no window, and sends without waiting for a CTS. Only the eager path does so.
    prefers_slots: bool,
    /// Whether it swaps CTSs with every peer, even one that puts nothing, to agree on the segment.
    negotiates: bool,
    /// The segment that its CTSs offer, until it has every peer's answer.
    offered_segment_bytes: Option<u64>,
    /// The neighbour that has yet to be told of the call.
    pub(super) announces_to: Option<Rank>,
    /// How many of the plan's peers have been sent the CTS that they are due, if any.
    cts_sent: usize,
    /// Whether the links to all the plan's peers have been asked for, or need not be.
    has_asked: bool,
    /// By [`Plan::peers`].
    peers: Vec<PeerState>,
    /// Whether any of `peers` has something to undo at the end.
    has_peer_state: bool,
    /// The peer that it last found not ready.
    pub(super) awaited: Option<Rank>,
}

impl Run {
    #[inline]
    pub fn begin(
        &mut self,
        checked: CheckedCommand,
        buffers: CallBuffers<4>,
        plan: &Plan,
        config: &Config,
    ) {
        (self.checked, self.buffers) = (checked, buffers);
        self.checked.cut(plan.parts);
        (self.slicing, self.ranks) = (Slicing::new(&self.checked, plan, config), config.ranks());
        let (call, end) = (&self.checked.call, self.slicing.end);
        // Both ends of a send must decide alike, so uneven lengths play no part.
        let is_large = end >= config.least_put_bytes(call.collective);
        self.uses_puts = plan.has_puts && (call.collective.is_uneven() || is_large);
        self.prefers_slots = false;
        self.offered_segment_bytes = self.segment_to_offer(plan, config);
        self.negotiates = self.offered_segment_bytes.is_some();
        self.expect_windows(plan);
        self.announces_to = plan.announces_to[usize::from(self.uses_puts)];
        self.has_asked = plan.peers.len() <= FEW_PEERS;
        if self.peers.len() < plan.peers.len() {
            self.peers.resize_with(plan.peers.len(), PeerState::default);
        }
        let lengths = [plan.sends.len(), plan.work.len(), plan.fetches.len(), plan.stores.len()];
        self.cursors = lengths.map(|tasks| Cursor::new(&self.slicing, tasks));
        self.awaited = None;
    }

    #[inline]
    fn expect_windows(&mut self, plan: &Plan) {
        self.has_peer_state = self.uses_puts || self.negotiates;
        self.cts_sent = if self.has_peer_state { 0 } else { plan.peers.len() };
    }

    /// What a reduction divides an average by, if it is the one that does.
    #[inline]
    pub fn divisor(&self, is_last: bool) -> Option<u32> {
        is_last.then_some(self.ranks)
    }

    /// Gives each queue a turn. Returns whether any used it, and the token if the call is over.
    #[inline]
    pub fn advance(
        &mut self,
        plan: &Plan,
        shared: &mut Shared,
        transport: &mut impl Transport,
    ) -> Result<(bool, Option<Token>)> {
        if !shared.scratch.reserve(self.slicing.scratch_bytes, transport)? {
            return Ok((false, None));
        }
        let mut executor = Executor { run: self, plan, shared, transport, moved: false };
        let (moved, is_over) = (executor.advance()?, executor.finish()?);
        Ok((moved, is_over.then(|| self.buffers.finish()).transpose()?))
    }
}

struct Executor<'a, T> {
    run: &'a mut Run,
    plan: &'a Plan,
    shared: &'a mut Shared,
    transport: &'a mut T,
    moved: bool,
}

impl<T: Transport> Executor<'_, T> {
    #[inline]
    fn advance(&mut self) -> Result<bool> {
        let is_staged = self.run.checked.location == Location::Staged;
        if is_staged {
            self.stage(Direction::Fetch)?;
        }
        if self.run.offered_segment_bytes.is_none() || self.agree_on_segment()? {
            self.send()?;
            if self.work()? {
                self.send()?;
            }
        }
        if is_staged {
            self.stage(Direction::Store)?;
        }
        if !self.moved && !self.run.has_asked {
            self.ask_for_links();
        }
        Ok(self.moved)
    }

    /// The queues would ask for one link at a time, and wait for each to be set up.
    fn ask_for_links(&mut self) {
        self.run.has_asked = true;
        // From the next rank on, so that not all call the same one first.
        let (peers, rank) = (&self.plan.peers, self.shared.agreement.rank);
        let (lower, higher) = peers.split_at(peers.partition_point(|peer| peer.rank < rank));
        for peer in higher.iter().chain(lower) {
            self.transport.link(peer.rank, Channel::Collective);
        }
    }

    /// Ends the run if nothing is left to do and no peer still uses its memory.
    #[inline]
    fn finish(&mut self) -> Result<bool> {
        let queues = [Queue::Work, Queue::Send, Queue::Fetch, Queue::Store];
        let is_over = queues.into_iter().all(|queue| self.run.done(queue) == Position::END);
        Ok(is_over && self.is_open() && (!self.run.has_peer_state || self.close()?))
    }

    /// Takes the finished operations off the front of `queue`.
    #[inline]
    fn retire(&mut self, queue: Queue) -> Result<()> {
        let Run { pending, buffers, awaited, .. } = &mut *self.run;
        let pending = &mut pending[queue as usize];
        while let Some((operation, _)) = pending.oldest() {
            *awaited = operation.peer().or(*awaited);
            let Some((pin, _)) = pending.retire(self.transport)? else { break };
            pin.remove([buffers.pins(), self.shared.scratch.pins()]);
            self.moved = true;
        }
        Ok(())
    }
}
