//! Decides when to ask epoll about the TCP links, and keeps track of those that it cannot tell of.
//!
//! Asking one socket for its bytes costs no more than asking epoll whether any has some. So while all
//! events come from one link, that link is read directly and epoll is asked less often. If that goes
//! on with no sleep, the link is disarmed, and the kernel no longer tells epoll of its packets.

use std::time::Instant;

use super::{Entry, Table};
use crate::link::tcp::Submitter;
use crate::link::{DrivenLink, LinkId};

/// A link is read directly once this many events in a row have come from it.
const STREAK: u32 = 4;

/// It is disarmed after this many more with no sleep, beside which arming it again costs little.
const EVENTS_TO_DISARM: u32 = 32;

/// The polls from one question to epoll to the next: beside a link that is read directly, and
/// while no TCP link is in use, when a system call would only delay shared memory.
const DIRECT_PERIOD: u32 = 8;
const IDLE_PERIOD: u32 = 256;

/// For how many polls after its last use or event TCP counts as in use.
const IN_USE_POLLS: u32 = 4096;

#[derive(Default)]
pub(super) struct TcpLinks {
    count: usize,
    submitter: Submitter,
    /// The link that had the last event, and how often in a row.
    last: Option<(LinkId, u32)>,
    /// The events that were read directly since the set was last armed.
    direct_events: u32,
    /// The link that epoll may not tell of. Every poll either reads it or arms it.
    disarmed: Option<LinkId>,
    /// The links that wanted a poll at some time when they were last visited.
    pub timed: Vec<LinkId>,
    /// The links that have had events since the last flush, and so may owe an acknowledgement.
    polled: Vec<LinkId>,
    polls_in_use: u32,
    polls_since_epoll: u32,
}

impl TcpLinks {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub(super) fn is_in_use(&self) -> bool {
        self.polls_in_use > 0
    }

    /// The link that is read directly.
    #[inline]
    pub(super) fn busiest(&self) -> Option<LinkId> {
        self.last.filter(|&(_, streak)| streak >= STREAK && self.is_in_use()).map(|(id, _)| id)
    }

    pub(super) fn insert(&mut self, entry: &mut Entry) {
        self.submitter.expect(&mut *entry.link);
        self.count += 1;
        self.timed.reserve(self.count);
        self.polled.reserve(self.count);
        self.polls_in_use = IN_USE_POLLS;
    }

    pub(super) fn remove(&mut self, id: LinkId) {
        self.count -= 1;
        self.timed.retain(|&other| other != id);
        self.polled.retain(|&other| other != id);
        self.last.take_if(|(last, _)| *last == id);
        self.disarmed.take_if(|disarmed| *disarmed == id);
    }

    /// Has epoll tell of every link again.
    pub(super) fn arm(&mut self, table: &mut Table) {
        self.direct_events = 0;
        if let Some(id) = self.disarmed.take() {
            table[id as usize].link.arm();
            self.note_timer(id, &mut table[id as usize]);
        }
    }

    /// Says that the worker may just have been woken by one of the links.
    pub(super) fn expect_events(&mut self) {
        if !self.is_in_use() {
            self.polls_since_epoll = IDLE_PERIOD;
        }
    }

    #[inline]
    pub(super) fn note_use(&mut self, id: LinkId, entry: &mut Entry) {
        self.polls_in_use = IN_USE_POLLS;
        self.note_timer(id, entry);
    }

    #[inline]
    pub(super) fn note_poll(&mut self, id: LinkId, entry: &mut Entry, is_ready: bool) {
        if is_ready {
            let streak = self.last.filter(|&(last, _)| last == id).map_or(0, |(_, streak)| streak);
            self.last = Some((id, STREAK.min(streak + 1)));
            if !self.polled.contains(&id) {
                self.polled.push(id);
            }
            self.polls_in_use = IN_USE_POLLS;
        }
        self.note_timer(id, entry);
    }

    /// Reads the busiest link. Returns whether it is time to ask epoll about the rest.
    #[inline]
    pub(super) fn poll(
        &mut self,
        is_armed: bool,
        table: &mut Table,
        on_ready: &mut impl FnMut(LinkId),
    ) -> bool {
        if self.is_empty() {
            return false;
        }
        if self.disarmed.is_some() && self.disarmed != self.busiest() {
            self.arm(table);
        }
        let period = match self.busiest() {
            Some(id) => {
                let is_ready = table[id as usize].link.poll();
                self.note_poll(id, &mut table[id as usize], is_ready);
                if is_ready {
                    on_ready(id);
                    self.direct_events = self.direct_events.wrapping_add(1);
                    if !is_armed && self.direct_events.is_multiple_of(EVENTS_TO_DISARM) {
                        table[id as usize].link.disarm();
                        self.disarmed = Some(id);
                    }
                }
                // A link that is polled sees to its own timers, so epoll is only for the others.
                if self.count == 1 { IDLE_PERIOD } else { DIRECT_PERIOD }
            }
            None if self.is_in_use() => 1,
            None => IDLE_PERIOD,
        };
        self.polls_in_use = self.polls_in_use.saturating_sub(1);
        self.polls_since_epoll += 1;
        let is_due = self.polls_since_epoll >= period;
        if is_due {
            self.polls_since_epoll = 0;
        }
        is_due
    }

    /// A peer's sources must be released even if the owner only polls and flushes.
    #[inline]
    pub(super) fn flush_polled(&mut self, table: &mut Table) {
        while let Some(id) = self.polled.pop() {
            table[id as usize].link.flush();
            self.note_timer(id, &mut table[id as usize]);
        }
    }

    /// Makes one submission of what the links `ids` have queued, ahead of their flushes.
    #[inline]
    pub(super) fn send_together(&mut self, ids: &[LinkId], table: &mut Table) {
        if self.count > 1 && ids.len() > 1 {
            self.submitter.send(ids, table, find);
        }
    }

    /// Makes one submission of the first reads of the links `ids`, ahead of their polls.
    pub(super) fn receive_together(&mut self, ids: &[LinkId], table: &mut Table) {
        self.submitter.receive(ids, table, find);
    }

    pub(super) fn poll_timed(&mut self, table: &mut Table, on_ready: &mut dyn FnMut(LinkId)) {
        if self.timed.is_empty() {
            return;
        }
        let now = Instant::now();
        self.timed.retain(|&id| {
            let entry = &mut table[id as usize];
            if entry.link.wake_at().is_some_and(|at| at <= now) && entry.link.poll() {
                on_ready(id);
            }
            entry.is_timed = entry.link.wake_at().is_some();
            entry.is_timed
        });
    }

    #[inline]
    fn note_timer(&mut self, id: LinkId, entry: &mut Entry) {
        if !entry.is_timed && entry.link.wake_at().is_some() {
            entry.is_timed = true;
            self.timed.push(id);
        }
    }
}

fn find(table: &mut Table, id: LinkId) -> &mut (dyn DrivenLink + 'static) {
    &mut *table[id as usize].link
}
