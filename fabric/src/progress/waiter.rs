//! Decides how a loop with nothing to do passes the time: it spins, yields, or goes to sleep.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, Timespec, clock_gettime};

use super::LinkSet;
use super::link_set::Peers;
use crate::timeouts::{
    CONTENDED_SPIN, FIRST_SUSPENSION, LONGEST_SUSPENSION, LOST_SLICE, SHARED_YIELD, SPIN,
};

/// Idle rounds before the first look at the clock or at the peers.
const QUICK_ROUNDS: u32 = 32;

/// How often a small call polls shared memory, or a NIC, or yields, before it looks at anything else.
const BRIEF_ROUNDS: u32 = 256;
const BRIEF_NIC_POLLS: u32 = 64;
const BRIEF_YIELDS: u32 = 4;

/// Yields are suspended this many times as long as before, if a slice is lost again within that time.
const GROWTH: u32 = 4;

/// Quick yields in a row that show the core to be free again.
const CALM_YIELDS: u8 = 8;

/// If other ranks may have taken it, spinning would only delay them, so some waits sleep at once.
/// Each slice lost in a row doubles how many, up to two to this power.
const MAX_LOST_SLICES: u8 = 10;

/// So many more yields that were handed back than not show that other ranks share the core, even if
/// no link tells. Twice as many are remembered.
const HANDOFFS: u8 = 8;

/// Paces a loop that has found nothing to do. It learns what shares its core, so keep it between
/// waits.
///
/// | The core is shared with | A wait |
/// |---|---|
/// | Nothing | Spins, and after a while yields between looks |
/// | A peer, or other threads that soon yield back | Yields at once |
/// | A busy thread, which would keep the core | Spins only while a peer is awake on another core, then sleeps |
#[derive(Debug, Default)]
pub struct Waiter {
    rounds: u32,
    since: Option<Instant>,
    has_futex_waited: bool,
    /// Not zero while the core is known to be shared with threads that yield back.
    yields_until_calm: u8,
    handoffs: u8,
    lost_slices: u8,
    sleeps_until_yield: u16,
    /// When a busy thread last took a slice, and for how long that suspended yields.
    suspended: Option<(Instant, Duration)>,
    spins: Spins,
}

/// The spins of a loop whose yields are suspended. A peer over TCP does not say where it runs, and may
/// need this very core. Ranks that all spun would then take each other for busy threads, for good.
#[derive(Debug, Default)]
struct Spins {
    is_under_way: bool,
    /// The waits in a row that no spin has ended.
    misses: u32,
}

impl Spins {
    /// After this many misses, only one wait in so many spins.
    const MOST_MISSES: u32 = 8;

    /// Whether to sleep now. A wait first asks when it has `waited` no time.
    fn is_over(&mut self, waited: Duration) -> bool {
        if waited.is_zero() && self.is_under_way {
            self.misses = 0;
        }
        let is_worthwhile =
            self.misses < Self::MOST_MISSES || self.misses.is_multiple_of(Self::MOST_MISSES);
        let was_under_way = self.is_under_way || waited.is_zero();
        self.is_under_way = was_under_way && is_worthwhile && waited < CONTENDED_SPIN;
        self.misses = self.misses.wrapping_add((was_under_way && !self.is_under_way).into());
        !self.is_under_way
    }
}

impl Waiter {
    /// Notes that the loop found work.
    #[inline]
    pub fn reset(&mut self) {
        (self.rounds, self.since, self.has_futex_waited) = (0, None, false);
    }

    /// Whether this is the first rest since the loop found work, which may be a [futex wait](crate::wait::FutexWait).
    pub fn should_futex_wait(&mut self) -> bool {
        !std::mem::replace(&mut self.has_futex_waited, true)
    }

    /// Passes a moment in a call that polls nothing but its own engine. Returns false instead once
    /// that has gone on for long enough. [Reset](Waiter::reset) it first.
    #[inline(always)]
    pub fn pause_briefly(&mut self, links: &LinkSet) -> bool {
        if self.rounds >= BRIEF_ROUNDS || self.sleeps_until_yield > 0 {
            return false;
        }
        if self.yields_until_calm == 0 {
            self.rounds += if links.is_all_shm() { 1 } else { BRIEF_ROUNDS / BRIEF_NIC_POLLS };
        } else {
            self.rounds += BRIEF_ROUNDS / BRIEF_YIELDS;
            self.yield_core(Instant::now(), links);
        }
        true
    }

    /// Whether a busy thread has lately taken a time slice from this one. One lost slice, as when a job
    /// starts, counts only briefly.
    pub fn is_contended(&self) -> bool {
        self.suspended.is_some_and(|(at, length)| at.elapsed() < GROWTH * length)
    }

    /// Passes a moment. Returns true instead once the loop has been idle for `poll_time`, or sooner
    /// if none of the peers that it uses `links` for is likely to answer while it holds the core.
    #[inline]
    pub fn should_sleep(&mut self, poll_time: Duration, links: &LinkSet) -> bool {
        if poll_time.is_zero() {
            return true;
        }
        if self.yields_until_calm == 0 && self.rounds < QUICK_ROUNDS {
            self.rounds += 1;
            return false;
        }
        self.back_off(poll_time, links)
    }

    fn back_off(&mut self, poll_time: Duration, links: &LinkSet) -> bool {
        if self.sleeps_until_yield > 0 {
            self.sleeps_until_yield -= 1;
            return true;
        }
        let now = Instant::now();
        let waited = now - *self.since.get_or_insert(now);
        if waited >= poll_time {
            return true;
        }
        if self.yields_until_calm == 0 {
            let is_suspended = self.suspended.is_some_and(|(at, length)| now - at < length);
            match links.peers() {
                Peers::Here | Peers::Asleep if is_suspended => return true,
                Peers::Here => {}
                _ if is_suspended => return self.spins.is_over(waited),
                _ if waited < SPIN => return false,
                _ => {}
            }
        }
        self.yield_core(now, links);
        false
    }

    fn yield_core(&mut self, began: Instant, links: &LinkSet) {
        std::thread::yield_now();
        let away = began.elapsed();
        let was_handed_back = (SHARED_YIELD..LOST_SLICE).contains(&away);
        self.handoffs = match was_handed_back {
            true => (self.handoffs + 1).min(2 * HANDOFFS),
            false => self.handoffs.saturating_sub(1),
        };
        self.yields_until_calm = match away >= SHARED_YIELD {
            true => CALM_YIELDS,
            false => self.yields_until_calm.saturating_sub(1),
        };
        if away < LOST_SLICE {
            self.lost_slices = self.lost_slices.saturating_sub(1);
        } else if self.handoffs >= HANDOFFS || links.has_peer_here() {
            self.lost_slices = (self.lost_slices + 1).min(MAX_LOST_SLICES);
            self.sleeps_until_yield = 1 << self.lost_slices;
        } else {
            let recent = self.suspended.filter(|&(at, length)| began - at < GROWTH * length);
            let length = recent.map_or(FIRST_SUSPENSION, |(_, last)| GROWTH * last);
            self.suspended = Some((began + away, length.min(LONGEST_SUSPENSION)));
            self.yields_until_calm = 0;
        }
    }
}

/// Lets a busy loop do something every few milliseconds, by the clock that is cheapest to read.
#[derive(Debug, Default)]
pub struct Ticker(Timespec);

impl Ticker {
    /// Whether the kernel's tick has come since it was last asked.
    pub fn has_ticked(&mut self) -> bool {
        let now = clock_gettime(ClockId::MonotonicCoarse);
        std::mem::replace(&mut self.0, now) != now
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether each of some waits spins. The peer answers during the spin, or only after it.
    fn spins(state: &mut Spins, waits: usize, is_answered: bool) -> Vec<bool> {
        let wait = |_| {
            let has_spun = !state.is_over(Duration::ZERO);
            assert!(is_answered || state.is_over(CONTENDED_SPIN));
            has_spun
        };
        (0..waits).map(wait).collect()
    }

    #[test]
    fn spins_become_rare_while_none_is_answered() {
        let state = &mut Spins::default();
        assert_eq!(spins(state, 9, false), [true; 9]);
        assert_eq!(spins(state, 80, false).into_iter().filter(|&it| it).count(), 10);
        assert_eq!(spins(state, 20, true)[7..], [true; 13]);
    }
}
