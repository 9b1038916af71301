//! The progress function.
//!
//! A turn costs what has happened, not what exists: it polls the [active](super::communicators)
//! communicators, and the links that have events.

use std::collections::HashMap;
use std::time::Instant;

use outrigger_core::mux::{CommunicatorId, Event};

use super::communicators::{CommunicatorKey, Communicators, Entry, Progress};
use super::links::Links;
use super::network::Network;
use super::notifier::{Notification, Notifier};
use super::rank_map::{ChannelState, Member, RankMap, STANDBY, owner_id};
use crate::connect::Connector;
use crate::link::{DrivenLink, LinkId};
use crate::progress::{LinkSet, Ticker};
use crate::task::Tasks;
use crate::timeouts::PROGRESS_TICK;
use crate::wait::FutexWait;
use crate::{ErrorKind, Result};

/// A worker that always has work still looks at everything else once in this many turns.
const BUSY_PERIOD: u32 = 64;

/// An idle turn is the wait for a small frame, so only one in this many reads the other links.
const IDLE_PERIOD: u32 = 16;

pub struct Worker<C: Progress> {
    /// First, so that the links end before the communicators' memory is freed.
    network: Network,
    table: Communicators<C>,
    /// The requests to send that came for communicators which are not here yet.
    early_requests: HashMap<CommunicatorId, Vec<LinkId>>,
    pub shared: C::Shared,
    notifier: Notifier,
    /// The endpoint's tasks, if they have no thread and this worker must give them turns.
    tasks: Option<Tasks>,
    ticker: Ticker,
    /// When it last looked at everything.
    polled_all_at: Instant,
    turns: u32,
}

impl<C: Progress> Worker<C> {
    /// A worker with no links yet. `connector` must signal the wakeup of `notifier`.
    pub fn new(connector: Connector, notifier: Notifier, shared: C::Shared) -> Result<Self> {
        let tasks = Some(connector.tasks().clone()).filter(|tasks| tasks.threadless().is_some());
        let network = Network::new(connector)?;
        let poller = network.links.poller();
        poller.add(&notifier.wakeup)?;
        tasks.iter().flat_map(Tasks::threadless).try_for_each(|executor| poller.add(executor))?;
        Ok(Self {
            network,
            table: Communicators::default(),
            early_requests: HashMap::new(),
            shared,
            notifier,
            tasks,
            ticker: Ticker::default(),
            polled_all_at: Instant::now(),
            turns: 0,
        })
    }

    /// Its links, and what to sleep on.
    #[inline]
    pub fn links(&self) -> &LinkSet {
        &self.network.links
    }

    /// Adds a link between a host and its DPU. It stays until it is [discarded](Notifier::discard).
    pub fn add_link(&mut self, link: Box<dyn DrivenLink>) -> Result<LinkId> {
        self.network.add_offload(link)
    }

    /// Whether the peers would get all that was sent to them, if the links closed now.
    pub fn is_drained(&mut self) -> bool {
        self.network.peer_links().into_iter().all(|link| self.network.is_drained(link))
    }

    /// Ends every link. Returns true once none can touch any memory.
    pub fn quiesce_all(&mut self) -> bool {
        let links = self.network.links.ids().into_iter();
        links.fold(true, |all, link| self.network.quiesce(link) & all)
    }

    /// Whether it has or has had a communicator with this id.
    pub fn knows(&self, id: CommunicatorId) -> bool {
        self.table.by_id.contains_key(&id) || self.network.ended.contains(&id)
    }

    /// Adds a communicator whose id it does not [know](Worker::knows).
    pub fn insert(
        &mut self,
        mut map: RankMap,
        make: impl FnOnce(&mut Links<'_>) -> C,
    ) -> CommunicatorKey {
        let communicator = make(&mut Links::new(&mut self.network, &mut map));
        self.network.expects_channels |= !self.is_empty() || !self.network.ended.is_empty();
        map.requests = self.early_requests.remove(&map.id).unwrap_or_default();
        if let Some(requests) = self.early_requests.remove(&(map.id | STANDBY)) {
            map.standby().requests = requests;
        }
        self.table.insert(communicator, map)
    }

    /// Where the communicator with this id is, unless it is over.
    pub fn find(&self, id: CommunicatorId) -> Option<CommunicatorKey> {
        self.table.by_id.get(&id).copied()
    }

    /// The same for the id of any of a communicator's channels.
    fn find_owner(&self, id: CommunicatorId) -> Option<CommunicatorKey> {
        let is_owner = |&key: &CommunicatorKey| {
            let map = &self.table.get(key).map;
            id == map.id | STANDBY || id == map.offload_id
        };
        self.find(id).or_else(|| self.find(owner_id(id)).filter(is_owner))
    }

    /// A communicator that is not over.
    #[inline(always)]
    pub fn get(&self, key: CommunicatorKey) -> &C {
        &self.table.get(key).communicator
    }

    /// The same to be changed, with its links. It is polled at the next turn.
    #[inline(always)]
    pub fn enter(&mut self, key: CommunicatorKey) -> (&mut C, Links<'_>, &mut C::Shared) {
        let Entry { communicator, map, .. } = self.table.activate(key);
        (communicator, Links::new(&mut self.network, map), &mut self.shared)
    }

    /// Has a communicator do its housekeeping at the next turn that finds nothing for it to do.
    pub fn notify(&mut self, key: CommunicatorKey) {
        self.table.activate(key).is_notified = true;
    }

    /// The communicators that may be [busy](Progress::is_busy), the active ones first.
    #[inline]
    pub fn awake(&self) -> impl Iterator<Item = &C> {
        self.table.awake().map(|entry| &entry.communicator)
    }

    /// Whether `holds` for one of them. This is on the path of every call, and a chained iterator is slow.
    #[inline(always)]
    pub fn any_awake(&self, holds: impl Fn(&C) -> bool) -> bool {
        match (&self.table.active[..], self.table.parked.is_empty()) {
            (&[only], true) => holds(self.get(only)),
            _ => self.awake().any(holds),
        }
    }

    /// Those of them that have moved lately.
    #[inline]
    pub fn active(&self) -> impl Iterator<Item = &C> {
        self.table.active.iter().map(|&key| self.get(key))
    }

    /// Every communicator that is not over.
    pub fn keys(&self) -> Vec<CommunicatorKey> {
        self.table.by_id.values().copied().collect()
    }

    /// Whether every communicator is over.
    pub fn is_empty(&self) -> bool {
        self.table.by_id.is_empty()
    }

    /// Does a bounded amount of work, and returns whether there was any.
    #[inline]
    pub fn progress(&mut self) -> bool {
        let moved = self.poll_active();
        self.turns = self.turns.wrapping_add(1);
        let period = if moved { BUSY_PERIOD } else { IDLE_PERIOD };
        if self.turns.is_multiple_of(period) || (!moved && self.network.needs_attention()) {
            return self.poll_links() | moved;
        }
        moved || self.network.poll_nics()
    }

    /// Whether a caller may poll its own communicator in place of a turn, which this then counts as one.
    /// That is so if no communicator is busy and nothing else is due.
    #[inline(always)]
    pub fn skip_turn(&mut self) -> bool {
        let turns = self.turns.wrapping_add(1);
        let skips =
            !turns.is_multiple_of(BUSY_PERIOD) && self.is_quiet() && !self.any_awake(C::is_busy);
        if skips {
            self.turns = turns;
        }
        skips
    }

    /// Whether no link has a control frame to send or an event to report.
    #[inline(always)]
    pub fn is_quiet(&self) -> bool {
        !self.network.needs_attention()
    }

    /// Makes the next event end a sleep on the links' poller. Then [poll_all](Worker::poll_all).
    pub fn arm(&mut self) {
        self.notifier.wakeup.arm();
        self.network.links.arm();
    }

    /// The same for a futex wait, which with `only` is deaf to the other links. Returns false if it cannot be.
    pub fn arm_for_futex_wait(
        &mut self,
        futex_wait: &mut FutexWait,
        only: Option<&[LinkId]>,
    ) -> bool {
        // A futex wait is deaf to tasks.
        self.tasks.is_none()
            && futex_wait.add(self.notifier.wakeup.futex_word())
            && self.network.links.arm_for_futex_wait(futex_wait, only)
    }

    /// Spares the peers the cost of waking a worker that is awake.
    #[inline]
    pub fn disarm(&mut self) {
        self.network.links.disarm();
    }

    /// Looks at everything. Returns when to do so again at the latest, or `None` if there was work.
    pub fn poll_all(&mut self) -> Option<Option<Instant>> {
        self.run_tasks();
        let mut moved = self.network.poll() | self.poll_active() | self.answer_wakeup();
        let now = Instant::now();
        let read_at = self.network.read(Some(now));
        self.polled_all_at = now;
        moved |= self.service(true) | self.housekeep_all(now);
        self.sweep(true);
        moved |= self.service(true);
        let times = self.awake().map(C::wake_at).chain([read_at, self.network.links.wake_at()]);
        (!moved).then(|| times.flatten().min())
    }

    /// The same before a futex wait that only the links of the active communicators can end. A host that
    /// sleeps for each offloaded call then looks at the rest no more often than its progress thread would.
    pub fn poll_before_offload_wait(&mut self) -> Option<Option<Instant>> {
        if self.answer_wakeup() || self.poll_active() {
            return None;
        }
        let is_due = self.polled_all_at.elapsed() >= PROGRESS_TICK
            || !self.table.parked.is_empty()
            || self.table.awake().any(|entry| entry.is_notified)
            || !self.is_quiet();
        if is_due { self.poll_all() } else { Some(self.active().filter_map(C::wake_at).min()) }
    }

    /// Lets go of freed regions. A program that only makes blocking calls never leaves the worker
    /// idle, so its calls do this too.
    #[inline]
    pub fn sweep(&mut self, is_thorough: bool) {
        let regions = &self.network.regions;
        if regions.has_new_retirements() || (is_thorough && regions.has_retired) {
            self.release_regions();
        }
    }

    #[cold]
    fn release_regions(&mut self) {
        self.network.regions.sweep(|region| {
            self.table.awake().any(|Entry { communicator, map, .. }| {
                communicator.uses(region)
                    || (communicator.may_hold_windows() && map.has_mapped(region))
            })
        });
        self.network.links.sweep();
    }

    #[inline(always)]
    fn poll_active(&mut self) -> bool {
        let moved = match self.table.active[..] {
            [only] => self.poll_one(only),
            _ => self.poll_several(),
        };
        self.network.flush();
        if self.network.needs_attention() { self.service(false) | moved } else { moved }
    }

    #[inline(never)]
    fn poll_several(&mut self) -> bool {
        // They take turns to be first, since the first has the first claim on a link's credit.
        if let Some(first) = (self.turns as usize).checked_rem(self.table.active.len()) {
            self.table.active.swap(0, first);
        }
        let (mut moved, mut index) = (false, 0);
        while let Some(&key) = self.table.active.get(index) {
            moved |= self.poll_one(key);
            index += usize::from(!self.table.demote(index));
        }
        moved
    }

    #[inline(always)]
    fn poll_one(&mut self, key: CommunicatorKey) -> bool {
        let Entry { communicator, map, idle_turns, .. } = self.table.get_mut(key);
        let moved = communicator.poll(&mut Links::new(&mut self.network, map), &mut self.shared);
        *idle_turns = if moved { 0 } else { idle_turns.saturating_add(1) };
        if !map.mapped.is_empty() && !communicator.may_hold_windows() {
            map.mapped.clear();
        }
        if !map.requests.is_empty() {
            let (id, begun) = (map.id, communicator.begun());
            self.network.clear(id, begun, &mut map.requests);
        }
        if let Some(map) = &mut map.standby {
            if !communicator.may_hold_windows() {
                map.mapped.clear();
            }
            if !map.requests.is_empty() {
                self.network.clear(map.id, communicator.begun_on_standby(), &mut map.requests);
            }
        }
        moved
    }

    /// Does what the active communicators' polls leave undone.
    #[inline(never)]
    fn poll_links(&mut self) -> bool {
        let mut moved = self.network.poll() | self.service(true);
        if !self.turns.is_multiple_of(IDLE_PERIOD) {
            return moved;
        }
        moved |= self.answer_wakeup();
        let has_ticked = self.turns.is_multiple_of(BUSY_PERIOD) && self.ticker.has_ticked();
        let now = has_ticked.then(Instant::now);
        self.network.read(now);
        if let Some(now) = now {
            self.run_tasks();
            moved |= self.housekeep_all(now);
        } else if !self.table.parked.is_empty() {
            let key =
                self.table.parked[(self.turns / IDLE_PERIOD) as usize % self.table.parked.len()];
            moved |= self.poll_and_activate(key);
        }
        let mut index = 0;
        while let Some(&key) = self.table.active.get(index) {
            index += 1;
            if self.table.get_mut(key).is_notified {
                moved |= self.housekeep(key, Instant::now());
            }
        }
        self.sweep(has_ticked);
        self.service(false) | moved
    }

    fn poll_and_activate(&mut self, key: CommunicatorKey) -> bool {
        let moved = self.poll_one(key);
        if moved {
            self.table.activate(key);
        }
        moved
    }

    fn housekeep_all(&mut self, now: Instant) -> bool {
        let mut moved = false;
        // From the back, since housekeeping may take one out of its list.
        for index in (0..self.table.active.len()).rev() {
            moved |= self.housekeep(self.table.active[index], now);
        }
        for index in (0..self.table.parked.len()).rev() {
            moved |= self.housekeep(self.table.parked[index], now);
        }
        moved
    }

    /// Has a communicator do its housekeeping now, unless it can still move: a call that has all its data in hand ends
    /// well, whatever has happened to the job since. Returns whether anything changed.
    pub fn housekeep(&mut self, key: CommunicatorKey, now: Instant) -> bool {
        if self.poll_and_activate(key) {
            return true;
        }
        let Entry { communicator, map, is_notified, .. } = self.table.get_mut(key);
        *is_notified = false;
        let links = &mut Links::new(&mut self.network, map);
        let changed = communicator.housekeep(links, &mut self.shared, now);
        if communicator.is_over() {
            self.remove(key);
            return true;
        }
        if changed {
            self.notify(key);
        }
        changed
    }

    fn remove(&mut self, key: CommunicatorKey) {
        let Entry { mut communicator, map, .. } = *self.table.remove(key);
        let ids = [map.id, map.id | STANDBY, map.offload_id];
        // Otherwise a NIC may still be reading them.
        if ids.map(|id| self.network.retire(id)) == [true; 3] {
            let blocks =
                map.scratch.into_iter().chain(map.standby.into_iter().flat_map(|it| it.scratch));
            blocks.for_each(|block| self.network.scratch.give(block));
        }
        communicator.finish(&mut self.shared);
    }

    /// Has the network act for the engines, and tells them what it found.
    fn service(&mut self, may_evict: bool) -> bool {
        self.network.flush();
        let moved = self.network.needs_attention() && self.network.service(may_evict);
        while let Some((event, link)) = self.network.events.pop() {
            let (Event::Opened(id) | Event::Requested(id) | Event::Ready(id)) = event;
            let requests = match self.find_owner(id) {
                Some(key) => &mut self.table.activate(key).map.part(id).requests,
                None if event == Event::Requested(id) && !self.network.ended.contains(&id) => {
                    self.early_requests.entry(id).or_default()
                }
                None => continue,
            };
            requests.extend((event == Event::Requested(id)).then_some(link));
        }
        moved
    }

    fn run_tasks(&self) {
        if let Some(executor) = self.tasks.as_ref().and_then(Tasks::threadless) {
            executor.turn();
        }
    }

    /// Takes in the notifications and the links that have been set up, if there are any.
    #[inline]
    fn answer_wakeup(&mut self) -> bool {
        let is_signalled = self.notifier.wakeup.take_signal();
        if is_signalled {
            self.take_outcomes();
            self.take_notifications();
        }
        is_signalled
    }

    #[cold]
    fn take_notifications(&mut self) {
        for notification in self.notifier.take() {
            match notification {
                Notification::Changed(id) => {
                    self.find(id).into_iter().for_each(|it| self.notify(it))
                }
                Notification::Abandoned(id) if self.knows(id) => {}
                Notification::Abandoned(id) => {
                    for id in [id, id | STANDBY] {
                        self.early_requests.remove(&id);
                        self.network.retire(id);
                    }
                }
                Notification::Unwanted(link) => self.network.remove(link),
                Notification::Gone(peer) => self.network.note_gone(peer),
            }
        }
    }

    #[cold]
    fn take_outcomes(&mut self) {
        while let Some((waiters, failure)) = self.network.take_outcome() {
            for (id, peer, kind) in waiters {
                let Some(key) = self.find_owner(id) else { continue };
                self.notify(key);
                let map = self.table.get_mut(key).map.part(id);
                let state = &mut map.peers[peer as usize][kind as usize];
                match &failure {
                    _ if *state != ChannelState::Connecting => {}
                    None => *state = ChannelState::Unused,
                    // It may have finished with nothing owed. At start-up it cannot have.
                    Some(error)
                        if error.kind() == ErrorKind::PeerLost && map.connect_by.is_none() =>
                    {
                        *state = ChannelState::Closed;
                    }
                    Some(error) => {
                        let (members, ends) = (&map.members, [map.rank, peer]);
                        map.failure = Some(Member::unreached(members, ends, error.clone()));
                    }
                }
            }
        }
    }
}
