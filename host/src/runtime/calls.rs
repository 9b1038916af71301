//! The calls in flight, and what waits for each.

use std::task::Waker;
use std::time::Instant;

use outrigger_core::Rank;
use outrigger_core::call::{Call, Collective};
use outrigger_fabric::CallRegions;

use super::command::Tables;
use super::history::{History, Record};
use crate::data::sealed::Operands;

/// Names a call until its outcome is taken.
pub type CallId = usize;

/// The rank whose send a receive from any rank has met.
pub type MatchedRank = Option<Rank>;

/// The data of a call whose request was dropped.
pub type Orphan = Box<dyn Operands + Send>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CallState {
    #[default]
    Free,
    /// The number of completions still to come: the engine's, and the DPU's if it is offloaded.
    Running(u8),
    Succeeded,
    Failed,
}

#[derive(Clone, Copy)]
pub enum Kind {
    /// With its place among the collectives.
    Collective(u64),
    Transfer(Transfer),
}

#[derive(Clone, Copy)]
pub struct Transfer {
    pub call: Call,
    pub tag: u64,
    /// A receive from any rank has none until a send meets it.
    pub peer: Option<Rank>,
    /// Whether the timeout applies to it.
    is_timed: bool,
}

impl Transfer {
    pub fn new(call: Call, tag: u64, is_from_any: bool) -> Self {
        Self { call, tag, peer: (!is_from_any).then_some(call.root), is_timed: true }
    }

    pub fn is_receive(&self) -> bool {
        self.call.collective == Collective::Receive
    }
}

impl Default for Kind {
    fn default() -> Self {
        Self::Collective(0)
    }
}

#[derive(Default)]
struct Entry {
    state: CallState,
    kind: Kind,
    call: Option<Call>,
    /// Only some calls have a place in the history.
    started: Option<Instant>,
    source: MatchedRank,
    waker: Option<Waker>,
    orphan: Option<Orphan>,
    tables: Tables,
    regions: Option<Box<CallRegions>>,
}

/// What must be woken or dropped with no lock held, since either runs the user's code.
#[derive(Default)]
pub struct Deliveries {
    wakers: Vec<Waker>,
    orphans: Vec<Orphan>,
    /// Counts the changes that a caller may be waiting for.
    pub changes: u64,
}

impl Deliveries {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.wakers.is_empty() && self.orphans.is_empty()
    }

    #[inline]
    pub fn absorb(&mut self, other: &mut Self) {
        self.changes += 1;
        if !other.is_empty() {
            self.wakers.append(&mut other.wakers);
            self.orphans.append(&mut other.orphans);
        }
    }

    /// Takes one of each, so that the lists keep their memory.
    pub fn take(&mut self) -> (Option<Waker>, Option<Orphan>) {
        (self.wakers.pop(), self.orphans.pop())
    }
}

#[derive(Default)]
pub struct Calls {
    entries: Vec<Entry>,
    free: Vec<CallId>,
    pub running: usize,
    receives: usize,
    untimed: usize,
    /// Whether a task has waited for a call since the last time that none was running.
    pub has_wakers: bool,
    pub deliveries: Deliveries,
    pub history: History,
    newest: CallId,
}

impl Calls {
    /// The id and tables that the next call will have.
    #[inline(always)]
    pub fn next(&mut self) -> (CallId, &mut Tables) {
        if self.free.is_empty() {
            self.grow();
        }
        let id = self.free[self.free.len() - 1];
        (id, &mut self.entries[id].tables)
    }

    #[cold]
    fn grow(&mut self) {
        self.free.push(self.entries.len());
        self.entries.push(Entry::default());
        self.history.reserve();
    }

    /// Starts the call that [`Calls::next`] named. Its `regions` last until it ends.
    #[inline]
    pub fn begin(
        &mut self,
        completions: u8,
        call: Call,
        kind: Kind,
        regions: Option<Box<CallRegions>>,
    ) -> CallId {
        let id = self.free.pop().expect("`next` has made room");
        let entry = &mut self.entries[id];
        (entry.state, entry.kind, entry.source) = (CallState::Running(completions), kind, None);
        (entry.call, entry.started, self.newest) = (Some(call), self.history.start(), id);
        entry.regions = regions;
        self.running += 1;
        self.receives += usize::from(matches!(kind, Kind::Transfer(it) if it.is_receive()));
        id
    }

    /// Whether some call that is running is no receive, and so has something for a peer.
    pub fn owes_peers(&self) -> bool {
        self.running > self.receives
    }

    /// The number of the first collective that has not ended.
    pub fn oldest_collective(&self) -> Option<u64> {
        let number = |kind| if let Kind::Collective(number) = kind { Some(number) } else { None };
        self.kinds().filter_map(number).min()
    }

    /// Gives the last call a place in the history, if it is running and has none.
    pub fn time_newest(&mut self, now: Instant) {
        if let Some(Entry { state: CallState::Running(_), started, .. }) =
            self.entries.get_mut(self.newest)
        {
            started.get_or_insert(now);
        }
    }

    /// The first collective that has not ended, or else a transfer that the timeout applies to. If
    /// its start is not known, it is taken to be when the calls stalled.
    pub fn oldest(&self, stalled_since: Option<Instant>, now: Instant) -> Option<Record> {
        let records = self.running_entries().filter_map(|entry| {
            let (call, number, peer) = match entry.kind {
                Kind::Collective(number) => (entry.call?, Some(number), None),
                Kind::Transfer(it) => it.is_timed.then_some((it.call, None, it.peer))?,
            };
            let started = entry.started.or(stalled_since).unwrap_or(now);
            let duration = now.saturating_duration_since(started);
            Some(Record { call, number, peer, started, duration })
        });
        records.min_by_key(|record| (record.number.unwrap_or(u64::MAX), record.started))
    }

    /// How many running calls the timeout applies to.
    #[inline]
    pub fn timed(&self) -> usize {
        self.running - self.untimed
    }

    pub fn transfers(&self) -> impl Iterator<Item = Transfer> {
        self.kinds().filter_map(|kind| if let Kind::Transfer(it) = kind { Some(it) } else { None })
    }

    pub fn timed_transfers(&self) -> impl Iterator<Item = Transfer> {
        self.transfers().filter(|transfer| transfer.is_timed)
    }

    /// It changes nothing for a collective, or for a call that has ended.
    pub fn set_timed(&mut self, id: CallId, is_timed: bool) {
        if let Entry { state: CallState::Running(_), kind: Kind::Transfer(transfer), .. } =
            &mut self.entries[id]
        {
            self.untimed = self.untimed + usize::from(!is_timed) - usize::from(!transfer.is_timed);
            transfer.is_timed = is_timed;
        }
    }

    pub fn time_all(&mut self) {
        (0..self.entries.len()).for_each(|id| self.set_timed(id, true));
    }

    fn kinds(&self) -> impl Iterator<Item = Kind> {
        self.running_entries().map(|entry| entry.kind)
    }

    fn running_entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|it| matches!(it.state, CallState::Running(_)))
    }

    #[inline]
    pub fn state(&self, id: CallId) -> CallState {
        self.entries[id].state
    }

    #[inline]
    pub fn has_ended(&self, id: CallId) -> bool {
        !matches!(self.state(id), CallState::Running(_))
    }

    #[inline]
    pub fn source(&self, id: CallId) -> MatchedRank {
        self.entries[id].source
    }

    pub fn set_source(&mut self, id: CallId, rank: Rank) {
        let entry = &mut self.entries[id];
        entry.source = Some(rank);
        if let Kind::Transfer(transfer) = &mut entry.kind {
            (transfer.peer, transfer.call.root) = (Some(rank), rank);
        }
    }

    #[inline]
    pub fn complete(&mut self, id: CallId) {
        match &mut self.entries[id].state {
            CallState::Running(1) => self.end(id, CallState::Succeeded),
            CallState::Running(completions) => *completions -= 1,
            _ => {}
        }
    }

    pub fn fail_all(&mut self, is_quiesced: bool) {
        for id in 0..self.entries.len() {
            if let Entry { state: CallState::Running(_), orphan, .. } = &mut self.entries[id] {
                if let Some(orphan) = orphan.as_mut().filter(|_| !is_quiesced) {
                    orphan.quarantine();
                }
                self.end(id, CallState::Failed);
            }
        }
    }

    pub fn set_waker(&mut self, id: CallId, waker: &Waker) -> Option<Waker> {
        self.has_wakers = true;
        let kept = &mut self.entries[id].waker;
        if kept.as_ref().is_some_and(|kept| kept.will_wake(waker)) {
            None
        } else {
            kept.replace(waker.clone())
        }
    }

    /// Lets a running call finish with nobody waiting.
    pub fn orphan(&mut self, id: CallId, data: Orphan) {
        self.entries[id].orphan = Some(data);
    }

    /// Forgets a call that has ended.
    #[inline]
    pub fn release(&mut self, id: CallId) {
        self.entries[id].state = CallState::Free;
        self.free.push(id);
    }

    #[inline]
    fn end(&mut self, id: CallId, state: CallState) {
        let entry = &mut self.entries[id];
        (entry.state, entry.regions) = (state, None);
        self.running -= 1;
        if let Some(started) = entry.started
            && let Some(call) = entry.call
        {
            self.history.end(call, entry.kind, started);
        }
        if let Kind::Transfer(transfer) = &entry.kind {
            self.receives -= usize::from(transfer.is_receive());
            self.untimed -= usize::from(!transfer.is_timed);
        }
        self.has_wakers &= self.running > 0;
        if let Some(waker) = entry.waker.take() {
            self.deliveries.wakers.push(waker);
        }
        if let Some(orphan) = entry.orphan.take() {
            self.deliveries.orphans.push(orphan);
            self.release(id);
        }
    }
}
