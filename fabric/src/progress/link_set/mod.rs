//! The links of one worker. A turn visits those that have events or were used, however many there are.
//!
//! Shared-memory links are found by their [marks](shm), TCP links by [epoll](tcp), and verbs links
//! by their completions. The busiest of the first two kinds are polled directly, since a small call has no time to ask first.

mod shm;
mod tcp;

use std::os::fd::BorrowedFd;
use std::time::Instant;

use rustix::event::epoll::EventFlags;
use slab::Slab;

use self::shm::{Activity, ShmLinks};
use self::tcp::TcpLinks;
use super::Ticker;
use crate::link::shm::SleepOn;
use crate::link::{AnyLink, DrivenLink, LinkContext, LinkId, PeerState, Transport, verbs};
use crate::wait::{FutexWait, Poller};
use crate::{Error, ErrorKind, Result};

struct Entry {
    link: AnyLink,
    transport: Transport,
    is_touched: bool,
    /// Whether its descriptors are in the poller.
    is_watched: bool,
    activity: Activity,
    /// Whether it is among the TCP links that have a timer.
    is_timed: bool,
}

impl Entry {
    fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        [self.link.descriptor()].into_iter().chain(self.link.exit_descriptor())
    }

    fn unwatch(&mut self, poller: &Poller) {
        if std::mem::take(&mut self.is_watched) {
            self.descriptors().for_each(|descriptor| poller.remove(descriptor));
        }
    }
}

/// The links by id.
type Table = Slab<Entry>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Armed {
    No,
    ForFutexWait,
    ForSleep,
    /// For a sleep, but a link has been inserted since.
    Partly,
}

/// Where the peers that a worker may be waiting for are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Peers {
    /// All wait to be woken.
    Asleep,
    /// One is awake, and not known to need this core.
    Elsewhere,
    /// One is awake, and last ran on this core.
    Here,
}

/// The links of one worker. A method that is given the id of no link panics, except `remove`.
pub struct LinkSet {
    table: Table,
    /// The links that were got since the last flush.
    touched: Vec<LinkId>,
    shm: ShmLinks,
    tcp: TcpLinks,
    /// The verbs links, and what has the CQs of them all.
    verbs: Vec<LinkId>,
    verbs_context: verbs::Context,
    /// Whether that context's descriptor is in the poller. Only arming quiets it, links or none.
    watches_verbs: bool,
    poller: Poller,
    ticker: Ticker,
    armed: Armed,
}

impl LinkSet {
    /// An empty set, for links that are made with `context`. A context serves one set.
    pub fn new(context: LinkContext) -> Result<Self> {
        Ok(Self {
            table: Table::default(),
            touched: Vec::new(),
            shm: ShmLinks::new(context.shm),
            tcp: TcpLinks::default(),
            verbs: Vec::new(),
            verbs_context: context.verbs,
            watches_verbs: false,
            poller: Poller::new()?,
            ticker: Ticker::default(),
            armed: Armed::No,
        })
    }

    /// Adds a link. Ids are small, and are used again after a removal.
    pub fn insert(&mut self, link: Box<dyn DrivenLink>) -> Result<LinkId> {
        if link.shm_context().is_some_and(|context| *context != self.shm.context) {
            let message = "a link was made with the context of another worker";
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let (id, transport) = (self.table.vacant_key() as LinkId, link.transport());
        // Verbs links have one descriptor between them, which stays when any of them goes.
        let is_watched = transport != Transport::Verbs;
        let mut entry = Entry {
            link: AnyLink::new(link),
            transport,
            is_touched: false,
            is_watched,
            activity: Activity::Idle,
            is_timed: false,
        };
        let watched = entry.descriptors().try_for_each(|descriptor| match is_watched {
            true => self.poller.watch(descriptor, id.into(), EventFlags::IN),
            false => self.poller.add(descriptor),
        });
        watched.inspect_err(|_| entry.unwatch(&self.poller))?;

        entry.link.set_id(id);
        self.table.insert(entry);
        self.touched.reserve(self.table.len());
        match transport {
            Transport::Shm => self.shm.insert(id, &mut self.table),
            Transport::Tcp => self.tcp.insert(&mut self.table[id as usize]),
            Transport::Verbs => {
                self.verbs.push(id);
                self.watches_verbs = true;
            }
        }
        if self.armed == Armed::ForSleep {
            self.armed = Armed::Partly;
        }
        Ok(id)
    }

    /// Takes a link out, as it is. It can still be polled, drained and quiesced, but not slept on.
    pub fn remove(&mut self, id: LinkId) -> Option<Box<dyn DrivenLink>> {
        let mut entry = self.table.try_remove(id as usize)?;
        entry.unwatch(&self.poller);
        self.touched.retain(|&other| other != id);
        match entry.transport {
            Transport::Shm => self.shm.remove(id),
            Transport::Tcp => self.tcp.remove(id),
            Transport::Verbs => self.verbs.retain(|&other| other != id),
        }
        Some(entry.link.into_box())
    }

    /// A link to use. The next [`LinkSet::flush`] flushes it.
    #[inline]
    pub fn get(&mut self, id: LinkId) -> &mut (dyn DrivenLink + 'static) {
        &mut **self.touch(id)
    }

    #[inline(always)]
    pub(crate) fn touch(&mut self, id: LinkId) -> &mut AnyLink {
        let entry = &mut self.table[id as usize];
        if !std::mem::replace(&mut entry.is_touched, true) {
            self.touched.push(id);
        }
        &mut entry.link
    }

    #[inline]
    pub fn is_all_shm(&self) -> bool {
        self.tcp.is_empty() && self.verbs.is_empty()
    }

    pub fn verbs_devices(&self) -> usize {
        if self.verbs.is_empty() { 0 } else { self.verbs_context.devices() }
    }

    pub fn ids(&self) -> Vec<LinkId> {
        self.table.iter().map(|(id, _)| id as LinkId).collect()
    }

    #[inline]
    pub fn link(&self, id: LinkId) -> &dyn DrivenLink {
        &*self.table[id as usize].link
    }

    /// Takes in what has arrived or completed, and returns whether anything had. It calls `on_ready` at
    /// least once after a link has failed, has a new frame that is not yet released, or has credit
    /// again after it refused a frame.
    ///
    /// Unless the set is armed, a death or an event on a TCP link that was idle may wait for a later
    /// poll: at most 256 polls, or until the kernel's next tick.
    #[inline]
    pub fn poll(&mut self, mut on_ready: impl FnMut(LinkId)) -> bool {
        let mut moved = false;
        let mut on_ready = |id| {
            moved = true;
            on_ready(id);
        };
        let has_ticked = self.ticker.has_ticked();
        if self.armed == Armed::No {
            self.shm.age(has_ticked, &mut self.table);
        }
        self.shm.poll(&mut self.table, &mut on_ready);
        if self.watches_verbs {
            self.poll_verbs(has_ticked || self.armed != Armed::No, &mut on_ready);
        }
        let wants_epoll = self.tcp.poll(self.armed != Armed::No, &mut self.table, &mut on_ready);
        if wants_epoll || has_ticked || matches!(self.armed, Armed::ForSleep | Armed::Partly) {
            self.poll_readable(&mut on_ready);
        }
        moved
    }

    /// Flushes the links that were got since the last flush, and names each to `touched`.
    #[inline(always)]
    pub fn flush(&mut self, mut touched: impl FnMut(LinkId)) {
        while let Some(&id) = self.touched.last()
            && let entry = &mut self.table[id as usize]
            && let AnyLink::Shm(link) = &mut entry.link
        {
            self.touched.pop();
            link.flush();
            entry.is_touched = false;
            self.shm.note_use(id, entry);
            touched(id);
        }
        if !self.touched.is_empty() || !self.tcp.is_empty() {
            self.flush_any(touched);
        }
    }

    #[inline(never)]
    fn flush_any(&mut self, mut touched: impl FnMut(LinkId)) {
        self.tcp.send_together(&self.touched, &mut self.table);
        for &id in &self.touched {
            let entry = &mut self.table[id as usize];
            entry.is_touched = false;
            entry.link.flush();
            touched(id);
        }
        self.note_touched();
        self.touched.clear();
        self.tcp.flush_polled(&mut self.table);
    }

    /// After this a poll reports all that has come, and the poller is readable at the next event.
    /// Ask [`LinkSet::wake_at`] after the last poll before a sleep.
    pub fn arm(&mut self) {
        self.armed = Armed::ForSleep;
        self.note_touched();
        self.shm.arm_all(SleepOn::Descriptors, &mut self.table);
        self.tcp.arm(&mut self.table);
        if self.watches_verbs {
            self.verbs_context.arm();
        }
    }

    /// Like [`LinkSet::arm`] for a futex wait, which with `only` just those links end. Returns false if
    /// some link cannot end one.
    pub fn arm_for_futex_wait(
        &mut self,
        futex_wait: &mut FutexWait,
        only: Option<&[LinkId]>,
    ) -> bool {
        if only.is_none() && !self.is_all_shm() {
            return false;
        }
        self.disarm();
        self.armed = Armed::ForFutexWait;
        self.note_touched();
        match only {
            Some(only) => self.shm.arm_only(only, futex_wait, &mut self.table),
            None => self.shm.arm_for_futex_wait(futex_wait, &mut self.table),
        }
    }

    /// Spares the peers the cost of waking a worker that is awake.
    #[inline]
    pub fn disarm(&mut self) {
        if std::mem::replace(&mut self.armed, Armed::No) != Armed::No {
            self.shm.disarm(&mut self.table);
            self.tcp.expect_events();
        }
    }

    /// When some link wants a poll even if nothing happens.
    pub fn wake_at(&self) -> Option<Instant> {
        // A poll may have read the packet that was to end the sleep.
        if self.armed == Armed::Partly || (self.armed == Armed::ForSleep && self.shm.was_rung()) {
            return Some(Instant::now());
        }
        let timed = self.tcp.timed.iter().chain(&self.touched).chain(&self.verbs);
        timed.filter_map(|&id| self.table[id as usize].link.wake_at()).min()
    }

    /// Readable when an armed set has an event. The owner may add descriptors of its own.
    pub fn poller(&self) -> &Poller {
        &self.poller
    }

    /// Lets go of regions that their owner has freed. It visits every link.
    pub fn sweep(&mut self) {
        self.table.iter_mut().for_each(|(_, entry)| entry.link.sweep());
    }

    /// Whether any peer is awake on this thread's CPU. It visits every link.
    pub(super) fn has_peer_here(&self) -> bool {
        let here = PeerState::Awake { cpu: Some(self.shm.publish_cpu()) };
        self.table.iter().any(|(_, entry)| entry.link.peer_state() == here)
    }

    /// Where the peers of the links in use are. It also tells them this thread's CPU.
    pub(super) fn peers(&self) -> Peers {
        let here = self.shm.publish_cpu();
        let in_use = self.shm.active.iter().copied().chain(self.tcp.busiest());
        let peers = in_use.map(|id| match self.table[id as usize].link.peer_state() {
            PeerState::Asleep => Peers::Asleep,
            PeerState::Awake { cpu } if cpu == Some(here) => Peers::Here,
            PeerState::Awake { .. } => Peers::Elsewhere,
        });
        let has_unseen = self.tcp.is_in_use() || !self.verbs.is_empty();
        peers.chain(has_unseen.then_some(Peers::Elsewhere)).max().unwrap_or(Peers::Elsewhere)
    }

    /// Polls the verbs links that have completions and, if it `minds_timers`, those whose time has come.
    #[inline(never)]
    fn poll_verbs(&mut self, minds_timers: bool, on_ready: &mut dyn FnMut(LinkId)) {
        let table = &mut self.table;
        self.verbs_context.poll(&mut |id| {
            // An engine's own look at the link may have left it nothing to report.
            let entry = table.get_mut(id as usize);
            if let Some(entry) = entry.filter(|entry| entry.transport == Transport::Verbs) {
                entry.link.poll();
                on_ready(id);
            }
        });
        let Some(now) = minds_timers.then(Instant::now) else { return };
        for &id in &self.verbs {
            let link = &mut table[id as usize].link;
            if link.wake_at().is_some_and(|time| time <= now) && link.poll() {
                on_ready(id);
            }
        }
    }

    /// Polls the links whose descriptors are readable, and those whose time has come.
    #[inline(never)]
    fn poll_readable(&mut self, on_ready: &mut dyn FnMut(LinkId)) {
        // Each round takes up where the last stopped, so this many reach both descriptors of all.
        for _ in 0..=2 * self.table.len() / Poller::MOST_EVENTS {
            let mut ids = heapless::Vec::<LinkId, { Poller::MOST_EVENTS }>::new();
            let is_all = self.poller.ready::<{ Poller::MOST_EVENTS }>(|token| {
                ids.extend(
                    LinkId::try_from(token).ok().filter(|&id| self.table.contains(id as usize)),
                );
            });
            self.tcp.receive_together(&ids, &mut self.table);
            for id in ids {
                let entry = &mut self.table[id as usize];
                let is_ready = entry.link.poll_readable();
                if entry.transport == Transport::Tcp {
                    self.tcp.note_poll(id, entry, is_ready);
                }
                if is_ready {
                    on_ready(id);
                }
                if entry.link.failure().is_some() {
                    entry.unwatch(&self.poller);
                }
            }
            if is_all {
                break;
            }
        }
        self.tcp.poll_timed(&mut self.table, on_ready);
    }

    /// What was done to a link that was got may have changed what it waits for.
    #[inline]
    fn note_touched(&mut self) {
        for &id in &self.touched {
            let entry = &mut self.table[id as usize];
            match entry.transport {
                Transport::Shm => self.shm.note_use(id, entry),
                Transport::Tcp => self.tcp.note_use(id, entry),
                Transport::Verbs => {}
            }
        }
    }
}
