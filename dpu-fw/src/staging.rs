//! The daemon's staging memory and its budget for links.
//!
//! A collective holds staging memory only while it runs. Each session also has a *floor* of its
//! own, which is enough for one call at the least grade (the smallest segments and slices), and
//! floors are held back for the sessions yet to come. So no job ever waits for memory that another
//! holds.

#![allow(unsafe_code)]

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use outrigger_core::memory::View;
use outrigger_core::offload::Priority;
use outrigger_fabric::lock;
use outrigger_fabric::memory::Region;
use outrigger_fabric::session::{MIN_STAGING_BYTES as SLOT_BYTES, Usage};
use outrigger_fabric::{Error, ErrorKind, Result};

pub struct Staging {
    region: Arc<Region>,
    link_bytes: u64,
    pub max_sessions: u32,
    allocator: Mutex<Allocator>,
}

#[derive(Default)]
struct Allocator {
    slots: Vec<Slot>,
    free_slots: usize,
    free_link_bytes: u64,
    /// By session.
    shares: HashMap<u64, Share>,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    is_taken: bool,
    /// The session whose data may be in it.
    last_user: Option<u64>,
}

#[derive(Default)]
struct Share {
    /// The last is the one to use, since a larger communicator may have needed a longer one.
    floors: Vec<Range<usize>>,
    is_floor_in_use: bool,
    /// The collectives that have found no room.
    waiting: BTreeSet<Priority>,
    /// A logical clock for priorities. Peers set it forward, so if sessions shared one, a job could
    /// stop the others' by setting it to the maximum.
    clock: u64,
    slots: usize,
    link_bytes: u64,
}

/// A session's floor and its part of the budget for links, given back when it is dropped.
pub struct Lease {
    staging: Arc<Staging>,
    session: u64,
}

/// The staging memory of one collective, given back when it is dropped.
pub struct Block {
    lease: Arc<Lease>,
    /// `None` for the floor.
    slots: Option<Range<usize>>,
    pub view: View,
}

impl Staging {
    pub fn new(
        staging_bytes: u64,
        link_bytes: u64,
        max_sessions: u32,
        numa_node: Option<u32>,
    ) -> Result<Arc<Self>> {
        let sizes = [("DPU_DATA_BUFFER_SIZE", staging_bytes), ("--link-memory", link_bytes)];
        if let Some((setting, bytes)) = sizes.into_iter().find(|&(_, bytes)| bytes < SLOT_BYTES) {
            let cause = format!("{setting} is {bytes} bytes, and must be at least {SLOT_BYTES}");
            return Err(Error::new(ErrorKind::Config, cause));
        }
        let free_slots = (staging_bytes / SLOT_BYTES) as usize;
        let region = Region::local_on(free_slots * SLOT_BYTES as usize, numa_node)
            .map_err(|error| error.during("DPU_DATA_BUFFER_SIZE"))?;
        // At most half is held back, so that a lone job still has room to pipeline.
        let max_sessions = free_slots.div_ceil(2).min(max_sessions as usize) as u32;
        let slots = vec![Slot::default(); free_slots];
        let allocator =
            Allocator { slots, free_slots, free_link_bytes: link_bytes, ..Allocator::default() };
        Ok(Arc::new(Self { region, link_bytes, max_sessions, allocator: Mutex::new(allocator) }))
    }

    /// Of the staging memory, then of the budget for links.
    pub fn usage(&self) -> (Usage, Usage) {
        let allocator = lock(&self.allocator);
        let usage = |bytes, free| Usage { bytes, held_bytes: bytes - free };
        let staging = usage(bytes_of(allocator.slots.len()), bytes_of(allocator.free_slots));
        (staging, usage(self.link_bytes, allocator.free_link_bytes))
    }

    pub fn held_by(&self, session: u64) -> u64 {
        lock(&self.allocator).shares.get(&session).map_or(0, |share| bytes_of(share.slots))
    }

    pub fn lease(self: &Arc<Self>, session: u64) -> Result<Arc<Lease>> {
        let mut allocator = lock(&self.allocator);
        allocator.shares.insert(session, Share::default());
        let floor = allocator.take_floor(session, 1);
        drop(allocator);
        let lease = Lease { staging: Arc::clone(self), session };
        floor.then(|| Arc::new(lease)).ok_or_else(|| shortage("staging memory", SLOT_BYTES, 0))
    }

    fn sessions_to_come(&self, allocator: &Allocator) -> usize {
        (self.max_sessions as usize).saturating_sub(allocator.shares.len())
    }

    fn view(&self, slots: &Range<usize>) -> View {
        self.region.view().part(bytes_of(slots.start), bytes_of(slots.len())).unwrap_or(View::EMPTY)
    }
}

impl fmt::Display for Staging {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (staging, links) = (self.usage().0.bytes >> 10, self.link_bytes >> 10);
        let pinned = if self.region.is_pinned() { "pinned" } else { "not pinned" };
        write!(f, "{staging} KiB of staging memory on {}, {pinned}; ", self.region.pages())?;
        write!(f, "at most {} sessions, and {links} KiB for their links", self.max_sessions)
    }
}

impl Allocator {
    fn share(&mut self, session: u64) -> &mut Share {
        self.shares.entry(session).or_default()
    }

    /// Floors come from the far end, so that they do not break up what calls share.
    fn take_floor(&mut self, session: u64, count: usize) -> bool {
        let is_free = |run: &[Slot]| run.iter().all(|slot| !slot.is_taken);
        let Some(first) = self.slots.windows(count).rposition(is_free) else { return false };
        self.mark(session, first..first + count, true);
        self.share(session).floors.push(first..first + count);
        true
    }

    /// The first run of `count` free slots, by preference one that need not be zeroed.
    fn find(&self, session: u64, count: usize) -> Option<Range<usize>> {
        let first_run = |is_fit: &dyn Fn(&Slot) -> bool| {
            let mut run = 0;
            let end = self.slots.iter().position(|slot| {
                run = if !slot.is_taken && is_fit(slot) { run + 1 } else { 0 };
                run == count
            })?;
            Some(end + 1 - count..end + 1)
        };
        first_run(&|slot| slot.last_user.is_none_or(|user| user == session))
            .or_else(|| first_run(&|_| true))
    }

    fn mark(&mut self, session: u64, run: Range<usize>, is_taken: bool) {
        let count = if is_taken { run.len().cast_signed() } else { -run.len().cast_signed() };
        self.slots[run].iter_mut().for_each(|slot| slot.is_taken = is_taken);
        self.free_slots = self.free_slots.wrapping_add_signed(-count);
        let share = self.share(session);
        share.slots = share.slots.wrapping_add_signed(count);
    }
}

impl Lease {
    /// Makes room for a communicator that has `sharers` ranks on this daemon. `link_bytes` has what its
    /// links may need at each grade. Returns the best grade that it may use.
    pub fn admit(&self, floor_bytes: u64, link_bytes: &[u64], sharers: u64) -> Result<usize> {
        let (staging, session) = (&self.staging, self.session);
        let mut allocator = lock(&staging.allocator);
        let (to_come, held) =
            (staging.sessions_to_come(&allocator), allocator.share(session).link_bytes);
        // Half of the budget is held back, so that every session is sure of an even part of that.
        let least = staging.link_bytes / 2 / u64::from(staging.max_sessions);
        let unclaimed = allocator.shares.values().map(|it| least.saturating_sub(it.link_bytes));
        let spare = allocator
            .free_link_bytes
            .saturating_sub(unclaimed.sum::<u64>() + to_come as u64 * least);
        let room = held.max(least) + spare / 4 * 3 / sharers;
        let needed = link_bytes.last().copied().unwrap_or(0);
        let grade = link_bytes.iter().position(|&bytes| bytes <= room);
        let grade = grade.ok_or_else(|| shortage("link memory", needed, room))?;

        let (count, spare) = (slots_for(floor_bytes), allocator.free_slots.saturating_sub(to_come));
        if allocator.share(session).floors.last().is_none_or(|floor| floor.len() < count)
            && (count > spare || !allocator.take_floor(session, count))
        {
            return Err(shortage("staging memory", floor_bytes, bytes_of(spare)));
        }
        let more = link_bytes[grade].saturating_sub(held);
        allocator.free_link_bytes -= more;
        allocator.share(session).link_bytes += more;
        Ok(grade)
    }

    /// A clock reading that is later than every priority which has asked for memory in this session.
    pub fn tick(&self) -> u64 {
        let mut allocator = lock(&self.staging.allocator);
        let share = allocator.share(self.session);
        share.clock = share.clock.saturating_add(1);
        share.clock
    }

    /// The first of `sizes` that can be spared for one of `sharers` who need as much at once, and its
    /// index. If there is none, the collective [waits](Lease::set_waiting).
    pub fn reserve(
        self: &Arc<Self>,
        priority: Priority,
        sizes: &[usize],
        sharers: usize,
    ) -> Option<(usize, Block)> {
        let (staging, session) = (&self.staging, self.session);
        let mut allocator = lock(&staging.allocator);
        let clock = &mut allocator.share(session).clock;
        *clock = priority.clock.max(*clock);
        // A quarter is always left for the next call.
        let shared = allocator.slots.len() - staging.max_sessions as usize;
        let spare = allocator.free_slots.saturating_sub(staging.sessions_to_come(&allocator));
        let most = (spare * 3 / 4).min(shared * 3 / 4 / sharers);
        let mut counts = sizes.iter().map(|&bytes| slots_for(bytes as u64)).enumerate();
        let found = (counts.clone().filter(|&(_, count)| count <= most))
            .find_map(|(grade, count)| Some((grade, allocator.find(session, count)?)));
        let (grade, run) = match found.clone() {
            Some((grade, run)) => {
                allocator.mark(session, run.clone(), true);
                (grade, run)
            }
            None => {
                let share = allocator.share(session);
                share.waiting.insert(priority);
                let is_next = !share.is_floor_in_use && share.waiting.first() == Some(&priority);
                let floor = share.floors.last().filter(|_| is_next)?.clone();
                let (grade, _) = counts.find(|&(_, count)| count <= floor.len())?;
                share.is_floor_in_use = true;
                (grade, floor)
            }
        };
        allocator.share(session).waiting.remove(&priority);
        let mut is_foreign = false;
        for slot in &mut allocator.slots[run.clone()] {
            is_foreign |= slot.last_user.replace(session).is_some_and(|user| user != session);
        }
        drop(allocator);
        let view = staging.view(&run);
        if is_foreign {
            // SAFETY: the slots have just been taken, and their last user's links are done with them.
            unsafe { view.address.write_bytes(0, view.len()) };
        }
        Some((grade, Block { lease: Arc::clone(self), slots: found.map(|_| run), view }))
    }

    /// Says whether a collective waits for memory. The floor is kept for the first that does.
    pub fn set_waiting(&self, priority: Priority, is_waiting: bool) {
        let mut allocator = lock(&self.staging.allocator);
        let waiting = &mut allocator.share(self.session).waiting;
        _ = if is_waiting { waiting.insert(priority) } else { waiting.remove(&priority) };
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let (mut allocator, session) = (lock(&self.lease.staging.allocator), self.lease.session);
        match self.slots.take() {
            Some(run) => allocator.mark(session, run, false),
            None => allocator.share(session).is_floor_in_use = false,
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut allocator = lock(&self.staging.allocator);
        for floor in std::mem::take(&mut allocator.share(self.session).floors) {
            allocator.mark(self.session, floor, false);
        }
        allocator.free_link_bytes +=
            allocator.shares.remove(&self.session).map_or(0, |it| it.link_bytes);
    }
}

fn bytes_of(slots: usize) -> u64 {
    slots as u64 * SLOT_BYTES
}

fn slots_for(bytes: u64) -> usize {
    bytes.div_ceil(SLOT_BYTES).max(1) as usize
}

fn shortage(kind: &str, needed: u64, free: u64) -> Error {
    let fix = if kind == "link memory" { "--link-memory" } else { "DPU_DATA_BUFFER_SIZE" };
    let cause = format!("{needed} bytes of {kind} are needed and {free} are free; raise {fix}");
    Error::new(ErrorKind::System, cause)
}

#[cfg(test)]
mod tests;
