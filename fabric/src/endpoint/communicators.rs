//! A worker's communicators, sorted by how often they are worth polling.
//!
//! An *active* one has moved lately, or a link has brought something for it, and every turn polls it.
//! One that stays stuck in a call is *parked*, and is polled now and then and before each sleep. An
//! idle one costs nothing.

use std::collections::HashMap;
use std::time::Instant;

use outrigger_core::memory::RegionId;
use outrigger_core::mux::CommunicatorId;
use slab::Slab;
use smart_default::SmartDefault;

use super::links::Links;
use super::rank_map::RankMap;

/// A communicator is parked after this many turns in vain, unless only a few are active.
const PARK_AFTER: u32 = 256;
const FEW: usize = 4;

/// A communicator's own state, as its worker sees it.
pub trait Progress {
    /// What all the communicators of a worker share.
    type Shared;

    /// Does a bounded amount of work, and returns whether there was any.
    fn poll(&mut self, links: &mut Links<'_>, shared: &mut Self::Shared) -> bool;

    /// Acts on the clock and on [notifications](super::Notifier::notify), after a poll that found nothing to do.
    /// Returns whether that changed anything.
    fn housekeep(&mut self, links: &mut Links<'_>, shared: &mut Self::Shared, now: Instant)
    -> bool;

    fn wake_at(&self) -> Option<Instant>;

    /// Whether it has calls in flight, or is on its way to its end.
    fn is_busy(&self) -> bool;

    /// Whether it has ended, so that the worker should forget it.
    fn is_over(&self) -> bool;

    /// Gives back what it holds of the shared state, as the worker forgets it.
    fn finish(&mut self, _: &mut Self::Shared) {}

    /// The number of the last collective that its engine has begun.
    fn begun(&self) -> u64;

    /// The same for the engine on its [standby channels](Links::standby).
    fn begun_on_standby(&self) -> u64 {
        0
    }

    /// Whether its engine may be holding a peer's window.
    fn may_hold_windows(&self) -> bool;

    /// Whether some call has a buffer in a region that another process may free at any time.
    fn uses(&self, _: RegionId) -> bool {
        false
    }
}

/// Where a worker keeps a communicator, until that is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CommunicatorKey(u32);

#[derive(Clone, Copy, PartialEq, Eq)]
enum List {
    Idle,
    Active,
    /// At this index among the parked.
    Parked(usize),
}

pub struct Entry<C> {
    pub communicator: C,
    pub map: RankMap,
    pub idle_turns: u32,
    pub is_notified: bool,
    list: List,
}

#[derive(SmartDefault)]
pub struct Communicators<C> {
    entries: Slab<Box<Entry<C>>>,
    pub by_id: HashMap<CommunicatorId, CommunicatorKey>,
    pub active: Vec<CommunicatorKey>,
    pub parked: Vec<CommunicatorKey>,
}

impl<C: Progress> Communicators<C> {
    #[inline(always)]
    pub fn get(&self, key: CommunicatorKey) -> &Entry<C> {
        &self.entries[key.0 as usize]
    }

    #[inline(always)]
    pub fn get_mut(&mut self, key: CommunicatorKey) -> &mut Entry<C> {
        &mut self.entries[key.0 as usize]
    }

    #[inline]
    pub fn awake(&self) -> impl Iterator<Item = &Entry<C>> + Clone {
        self.active.iter().chain(&self.parked).map(|&key| self.get(key))
    }

    pub fn insert(&mut self, communicator: C, map: RankMap) -> CommunicatorKey {
        let id = map.id;
        let entry = Entry { communicator, map, idle_turns: 0, is_notified: true, list: List::Idle };
        let key = CommunicatorKey(self.entries.insert(Box::new(entry)) as u32);
        self.by_id.insert(id, key);
        self.activate(key);
        key
    }

    pub fn remove(&mut self, key: CommunicatorKey) -> Box<Entry<C>> {
        if let Some(index) = self.active.iter().position(|&other| other == key) {
            self.active.swap_remove(index);
        }
        self.move_to(key, List::Idle);
        let entry = self.entries.remove(key.0 as usize);
        self.by_id.remove(&entry.map.id);
        entry
    }

    #[inline(always)]
    pub fn activate(&mut self, key: CommunicatorKey) -> &mut Entry<C> {
        if self.get_mut(key).list != List::Active {
            self.move_to(key, List::Active);
        }
        let entry = self.get_mut(key);
        entry.idle_turns = 0;
        entry
    }

    /// Takes the one at `index` out of the active list, if polling it is in vain. Returns whether it did.
    pub fn demote(&mut self, index: usize) -> bool {
        let (active, entry) = (self.active.len(), self.get(self.active[index]));
        let list = match entry.communicator.is_busy() {
            _ if entry.idle_turns == 0 || entry.is_notified || active == 1 => return false,
            false => List::Idle,
            true if entry.idle_turns < PARK_AFTER || active <= FEW => return false,
            true => List::Parked(self.parked.len()),
        };
        let key = self.active.swap_remove(index);
        self.move_to(key, list);
        true
    }

    /// The communicator must not be in the active list.
    #[inline(never)]
    fn move_to(&mut self, key: CommunicatorKey, list: List) {
        if let List::Parked(index) = std::mem::replace(&mut self.get_mut(key).list, list) {
            self.parked.swap_remove(index);
            if let Some(&other) = self.parked.get(index) {
                self.get_mut(other).list = List::Parked(index);
            }
        }
        match list {
            List::Idle => {}
            List::Active => self.active.push(key),
            List::Parked(_) => self.parked.push(key),
        }
    }
}
