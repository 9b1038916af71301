//! A daemon's staging memory, which its workers and their communicators share.
//!
//! There is one block, the floor, which only the first waiter gets. Unless memory is scarce, others
//! mostly get a block of some grade too.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Poll;

use outrigger_core::engine::ScratchUse;
use outrigger_core::memory::View;
use outrigger_core::mux::CommunicatorId;
use outrigger_core::offload::{Priority, Staging};
use outrigger_core::timing::Nanos;

use crate::chance::{Actor, Agenda, Dice};
use crate::memory::SHARED;
use crate::scratch::Scratch;

struct Waiter {
    priority: Priority,
    failed_bids: u32,
    /// It is kept pending until then, and no longer: its peers may be holding their memory.
    retries_at: Nanos,
}

pub struct Pool {
    dice: Dice,
    is_scarce: bool,
    clock: u64,
    waiters: BTreeMap<CommunicatorId, Waiter>,
    floor: Option<CommunicatorId>,
    reserved: BTreeMap<CommunicatorId, View>,
    /// Whose sends, and whose receives, have been admitted.
    admitted: [BTreeSet<CommunicatorId>; 2],
    /// Whether a transfer that was refused may now be admitted.
    has_dismissed: bool,
    events: Vec<&'static str>,
    pub blocks: Scratch,
}

/// One proxy's access to a pool during one poll.
pub struct Access<'a> {
    pub pool: &'a mut Pool,
    pub id: CommunicatorId,
    pub now: Nanos,
}

impl Pool {
    pub fn new(seed: u64, is_scarce: bool) -> Self {
        let (waiters, floor, reserved, admitted, events, blocks) = Default::default();
        let (dice, clock, has_dismissed) = (Dice::new(seed), 0, false);
        Self {
            dice,
            is_scarce,
            clock,
            waiters,
            floor,
            reserved,
            admitted,
            has_dismissed,
            events,
            blocks,
        }
    }

    /// Counts what has happened, and wakes those of the daemon's `workers` that it concerns.
    pub fn report(&mut self, workers: impl Iterator<Item = usize>, agenda: &mut Agenda) {
        self.events.drain(..).for_each(|event| agenda.count(event));
        if std::mem::take(&mut self.has_dismissed) {
            agenda.has_refused = true;
            workers.for_each(|node| agenda.wake(Actor::Node(node)));
        }
    }

    pub fn retries_at(&self, id: CommunicatorId) -> Option<Nanos> {
        self.waiters.get(&id).map(|waiter| waiter.retries_at)
    }

    pub fn serves(&self, id: CommunicatorId) -> bool {
        self.waiters.contains_key(&id) || self.admitted.iter().any(|ids| ids.contains(&id))
    }

    /// Takes back all that a proxy had, once its links are quiesced.
    pub fn forget(&mut self, id: CommunicatorId) {
        Access { pool: self, id, now: 0 }.release(true);
        self.admitted.iter_mut().for_each(|ids| self.has_dismissed |= ids.remove(&id));
    }
}

// SAFETY: no block is given out twice, and all last as long as the world.
unsafe impl Staging for Access<'_> {
    fn next_priority(&mut self) -> Priority {
        self.pool.clock += 1;
        Priority { clock: self.pool.clock, nonce: self.pool.dice.any() }
    }

    fn reserve(&mut self, priority: Priority, sizes: &[usize]) -> Poll<Option<(usize, View)>> {
        let (pool, id) = (&mut *self.pool, self.id);
        assert!(!pool.reserved.contains_key(&id), "a second block for one proxy");
        pool.clock = pool.clock.max(priority.clock);
        let retries_at = self.now + pool.dice.pick(&[0, 0, 1000]);
        let waiter =
            pool.waiters.entry(id).or_insert(Waiter { priority, failed_bids: 0, retries_at });
        assert_eq!(waiter.priority, priority, "a collective lost its place in the queue");
        if self.now < waiter.retries_at {
            return Poll::Pending;
        }
        let is_first = pool.waiters.values().all(|other| priority <= other.priority);
        if pool.is_scarce || pool.dice.one_in(4) {
            if !is_first || pool.floor.is_some() {
                pool.events.push("no staging");
                return Poll::Ready(None);
            }
            pool.floor = Some(id);
        }
        let index = if pool.dice.one_in(2) { 0 } else { pool.dice.index(sizes.len()) };
        pool.events.extend((index > 0).then_some("lower grade"));
        let block = pool.blocks.allocate(sizes[index], SHARED);
        pool.reserved.insert(id, block);
        Poll::Ready(Some((index, block)))
    }

    fn release(&mut self, has_run: bool) {
        let (pool, id) = (&mut *self.pool, self.id);
        pool.floor.take_if(|holder| *holder == id);
        if let Some(block) = pool.reserved.remove(&id) {
            pool.blocks.take_back(block);
            pool.events.extend((!has_run).then_some("staging let go after a failed bid"));
        }
        if has_run {
            pool.waiters.remove(&id);
        } else {
            let waiter = pool.waiters.get_mut(&id).expect("a release before any bid");
            waiter.failed_bids += 1;
            waiter.retries_at = self.now + pool.dice.below(1000 << waiter.failed_bids.min(10));
        }
    }

    fn admit(&mut self, purpose: ScratchUse) -> bool {
        let admitted = &mut self.pool.admitted[usize::from(purpose == ScratchUse::Sends)];
        assert!(!admitted.contains(&self.id), "{purpose:?} were admitted twice");
        let is_full = self.pool.is_scarce && !admitted.is_empty();
        self.pool.events.extend(is_full.then_some("transfer not admitted"));
        !is_full && admitted.insert(self.id)
    }

    fn dismiss(&mut self, purpose: ScratchUse) {
        let admitted = &mut self.pool.admitted[usize::from(purpose == ScratchUse::Sends)];
        assert!(admitted.remove(&self.id), "{purpose:?} were never admitted");
        self.pool.has_dismissed = true;
    }

    fn wants_second_vote(&mut self) -> bool {
        let is_wanted = self.pool.dice.one_in(8);
        self.pool.events.extend(is_wanted.then_some("second vote"));
        is_wanted
    }
}
