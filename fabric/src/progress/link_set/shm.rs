//! Finds the shared-memory links that have events.
//!
//! A link is either *active*, and polled on every turn, or armed, so that its peer sets a mark on the
//! worker's doorbell at its next event. A mark or a use makes it active, and idleness arms it again.

use std::sync::atomic::Ordering::Relaxed;

use rustix::thread::futex::WaitFlags;
use rustix::thread::sched_getcpu;

use super::{Entry, Table};
use crate::link::shm::{Context, MARKS, SleepOn};
use crate::link::{LinkId, Transport};
use crate::wait::{FutexWait, FutexWord};

/// So few active links cost a turn less than their marks would cost their messages. They are given a
/// whole tick to be used again.
const FEW: usize = 4;

/// The polls that each of more than a few is given.
const AGE_POLLS: u32 = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Activity {
    /// Armed, and not in the active list.
    #[default]
    Idle,
    /// Armed, and to be polled once more for what came before.
    Leaving,
    /// Not used since the list was last aged.
    Unused,
    Used,
}

#[derive(Default)]
pub(super) struct ShmLinks {
    pub context: Context,
    /// Above every id that one of these links has had.
    id_limit: LinkId,
    pub active: Vec<LinkId>,
    polls: u32,
    /// Counts the armings of the doorbell.
    serial: u32,
    /// What the doorbell's word holds until it is rung, if it is armed.
    armed_word: Option<u32>,
    /// The links whose own words are armed for a futex wait.
    futex_waiting: Vec<LinkId>,
}

impl ShmLinks {
    pub(super) fn new(context: Context) -> Self {
        Self { context, ..Self::default() }
    }

    pub(super) fn insert(&mut self, id: LinkId, table: &mut Table) {
        self.active.reserve(table.len());
        self.futex_waiting.reserve(table.len());
        self.id_limit = self.id_limit.max(id + 1);
        self.note_use(id, &mut table[id as usize]);
    }

    pub(super) fn remove(&mut self, id: LinkId) {
        self.active.retain(|&other| other != id);
        self.futex_waiting.retain(|&other| other != id);
    }

    /// An armed link is left so. That costs its peer one mark, which is no more than a disarming.
    #[inline]
    pub(super) fn note_use(&mut self, id: LinkId, entry: &mut Entry) {
        activate(&mut self.active, id, entry);
    }

    #[inline]
    pub(super) fn poll(&mut self, table: &mut Table, on_ready: &mut impl FnMut(LinkId)) {
        self.take_marks(table);
        let mut index = 0;
        while let Some(&id) = self.active.get(index) {
            let entry = &mut table[id as usize];
            if entry.link.poll() {
                entry.activity = Activity::Used;
                on_ready(id);
            }
            if entry.activity == Activity::Leaving {
                entry.activity = Activity::Idle;
                self.active.swap_remove(index);
            } else {
                index += 1;
            }
        }
    }

    /// Now and then, arms the links that have not been used since the last time.
    #[inline]
    pub(super) fn age(&mut self, has_ticked: bool, table: &mut Table) {
        self.polls = self.polls.wrapping_add(1);
        if has_ticked || (self.active.len() > FEW && self.polls.is_multiple_of(AGE_POLLS)) {
            self.arm_unused(table);
        }
    }

    #[inline(never)]
    fn arm_unused(&mut self, table: &mut Table) {
        self.publish_cpu();
        for &id in &self.active {
            let entry = &mut table[id as usize];
            if entry.activity == Activity::Used {
                entry.activity = Activity::Unused;
            } else {
                entry.link.arm();
                entry.activity = Activity::Leaving;
            }
        }
    }

    pub(super) fn arm_for_futex_wait(
        &mut self,
        futex_wait: &mut FutexWait,
        table: &mut Table,
    ) -> bool {
        self.arm_all(SleepOn::Futex, table);
        self.context.doorbell().zip(self.armed_word).is_none_or(|(doorbell, armed)| {
            futex_wait.add(FutexWord::new(doorbell.word().as_ptr(), armed, WaitFlags::empty()))
        })
    }

    /// Arms the links' own words and not the doorbell, on which other peers go on setting marks.
    pub(super) fn arm_only(
        &mut self,
        only: &[LinkId],
        futex_wait: &mut FutexWait,
        table: &mut Table,
    ) -> bool {
        only.iter().all(|&id| {
            let entry = &mut table[id as usize];
            if entry.transport != Transport::Shm {
                return false;
            }
            self.note_use(id, entry);
            self.futex_waiting.push(id);
            entry.link.futex_word().is_some_and(|word| futex_wait.add(word))
        })
    }

    /// The doorbell comes first. A mark that is not taken here then rings it, so a link that its peer
    /// has disarmed is either armed again or ends the wait.
    pub(super) fn arm_all(&mut self, sleep_on: SleepOn, table: &mut Table) {
        self.serial = self.serial.wrapping_add(1);
        self.armed_word =
            self.context.doorbell().map(|doorbell| doorbell.arm(sleep_on, self.serial));
        self.take_marks(table);
        self.futex_waiting.clear();
        for &id in &self.active {
            let entry = &mut table[id as usize];
            entry.link.arm();
            entry.activity = Activity::Leaving;
        }
    }

    pub(super) fn disarm(&mut self, table: &mut Table) {
        if let Some((doorbell, _)) = self.context.doorbell().zip(self.armed_word.take()) {
            doorbell.disarm();
        }
        self.futex_waiting.drain(..).for_each(|id| table[id as usize].link.disarm());
        self.publish_cpu();
    }

    pub(super) fn was_rung(&self) -> bool {
        let armed = self.context.doorbell().zip(self.armed_word);
        armed.is_some_and(|(doorbell, armed)| doorbell.word().load(Relaxed) != armed)
    }

    /// Tells the peers which CPU this thread is on, and returns it.
    pub(super) fn publish_cpu(&self) -> u32 {
        let cpu = sched_getcpu() as u32;
        self.context.doorbell().inspect(|doorbell| doorbell.set_cpu(cpu));
        cpu
    }

    #[inline]
    fn take_marks(&mut self, table: &mut Table) {
        let Some(doorbell) = self.context.doorbell() else { return };
        doorbell.take_marks(self.id_limit, |mark| {
            for id in (mark..self.id_limit).step_by(MARKS as usize) {
                let entry = table.get_mut(id as usize);
                if let Some(entry) = entry.filter(|entry| entry.transport == Transport::Shm) {
                    activate(&mut self.active, id, entry);
                }
            }
        });
    }
}

#[inline]
fn activate(active: &mut Vec<LinkId>, id: LinkId, entry: &mut Entry) {
    if std::mem::replace(&mut entry.activity, Activity::Used) == Activity::Idle {
        active.push(id);
    }
}
