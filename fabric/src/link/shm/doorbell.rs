//! Where the peers of one worker mark the links that have something new, and find out whether to
//! wake it.
//!
//! A peer rings only for a link that the worker has [armed](super::ring::Rings::arm), and once for
//! each arming. So a link that is polled directly costs its sender nothing here.
//!
//! `fabric/loom` compiles this file with loom's atomics, so it uses nothing else of the crate.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::ring::CachePadded;
use super::{AtomicU32, AtomicU64, fence};

/// As many as fill one cache line. Links whose ids are this far apart share a mark.
pub(crate) const MARKS: u32 = 512;

/// The low bits of the word. With neither of the first two, the worker needs no waking.
const SLEEPS: u32 = 1;
const FUTEX_WAITS: u32 = 2;
const RUNG: u32 = 4;
const FLAG_BITS: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SleepOn {
    Descriptors,
    Futex,
}

#[derive(Debug, Default)]
#[repr(C)]
pub struct Doorbell {
    marks: CachePadded<[AtomicU64; (MARKS / u64::BITS) as usize]>,
    worker: CachePadded<WorkerState>,
}

#[derive(Debug, Default)]
#[repr(C)]
struct WorkerState {
    /// How it sleeps, and above that a number that is new for each sleep.
    word: AtomicU32,
    /// One more than the CPU on which it last ran, or 0.
    cpu: AtomicU32,
}

impl Doorbell {
    /// Sets a mark, and calls `wake` if the worker sleeps.
    ///
    /// The peer marks, fences and looks for a sleeper. The worker says that it sleeps, fences and
    /// looks for marks. Whichever fence comes second, the look after it sees the other's store.
    pub(crate) fn ring(&self, mark: u32, wake: impl FnOnce(SleepOn)) {
        let mark = mark % MARKS;
        self.marks.0[(mark / u64::BITS) as usize].fetch_or(1 << (mark % u64::BITS), Release);
        fence(SeqCst);
        if self.word().load(Relaxed) & (SLEEPS | FUTEX_WAITS) == 0 {
            return;
        }
        let rung = self.word().fetch_or(RUNG, Relaxed) | RUNG;
        if rung & (SLEEPS | FUTEX_WAITS) != 0 {
            wake(if rung & FUTEX_WAITS != 0 { SleepOn::Futex } else { SleepOn::Descriptors });
            // Only now may other peers skip the wake: this one could have been stopped before the
            // wake.
            let _ = self.word().compare_exchange(rung, 0, Relaxed, Relaxed);
        }
    }

    /// Clears the marks that are set, of at least the first `count`, and gives each to `marked`.
    #[inline]
    pub(crate) fn take_marks(&self, count: u32, mut marked: impl FnMut(u32)) {
        for (index, word) in (0..count.div_ceil(u64::BITS)).zip(&self.marks.0) {
            let mut marks = if word.load(Relaxed) == 0 { 0 } else { word.swap(0, Acquire) };
            while marks != 0 {
                marked(index * u64::BITS + marks.trailing_zeros());
                marks &= marks - 1;
            }
        }
    }

    /// Asks to be woken by any mark that the next look does not find. `serial` must differ from
    /// the last. Returns what the word holds until a peer rings.
    pub fn arm(&self, sleep_on: SleepOn, serial: u32) -> u32 {
        let armed =
            serial << FLAG_BITS | if sleep_on == SleepOn::Futex { FUTEX_WAITS } else { SLEEPS };
        self.word().swap(armed, Relaxed);
        fence(SeqCst);
        armed
    }

    pub(crate) fn disarm(&self) {
        self.word().swap(0, Relaxed);
    }

    /// The word of the worker's futex wait.
    #[inline]
    pub(crate) fn word(&self) -> &AtomicU32 {
        &self.worker.0.word
    }

    /// Whether the worker sleeps, and no peer has begun to wake it.
    pub fn is_armed(&self) -> bool {
        let word = self.word().load(Relaxed);
        word & (SLEEPS | FUTEX_WAITS) != 0 && word & RUNG == 0
    }

    /// The CPU on which the worker last ran. It is only a hint for waiters.
    pub(crate) fn cpu(&self) -> Option<u32> {
        self.worker.0.cpu.load(Relaxed).checked_sub(1)
    }

    pub(crate) fn set_cpu(&self, cpu: u32) {
        // Peers keep the line in their caches for as long as nothing is stored.
        if self.cpu() != Some(cpu) {
            self.worker.0.cpu.store(cpu + 1, Relaxed);
        }
    }
}
