//! Interrupt moderation for the progress thread.
//!
//! A call that is started without a wait wakes the thread. If the program then waits at once, the
//! thread only gets in its way, and a small exchange takes several times as long. So while starts
//! and waits follow each other quickly, nobody wakes the thread, and it looks in on a short tick.

use std::time::Instant;

use outrigger_fabric::timeouts::{BACKGROUND_POLL, MODERATED_TICK};

/// Taking the lock from a caller costs it a yield, so the thread lets this many ticks pass first.
const STALE_TICKS: u32 = 8;

/// How often callers have wanted the thread, and how often they have taken the worker over.
pub type Counts = [u64; 2];

pub struct Moderation {
    since: Instant,
    counts: Counts,
    pub is_on: bool,
}

impl Moderation {
    pub fn new(now: Instant) -> Self {
        Self { since: now, counts: [0; 2], is_on: false }
    }

    /// Whether the short tick has gone on with no update, as it does while long calls hold the lock.
    pub fn is_stale(&self, now: Instant) -> bool {
        self.is_on && now.saturating_duration_since(self.since) >= STALE_TICKS * MODERATED_TICK
    }

    /// Decides anew if a tick has passed. It is on while both counts grow at least once in each
    /// [`BACKGROUND_POLL`], which leaves the thread no time to be of use.
    pub fn update(&mut self, counts: Counts, now: Instant) {
        let elapsed = now.saturating_duration_since(self.since);
        if elapsed >= MODERATED_TICK {
            let calls = (counts[0] - self.counts[0]).min(counts[1] - self.counts[1]);
            let is_on = u128::from(calls) * BACKGROUND_POLL.as_nanos() >= elapsed.as_nanos();
            *self = Self { since: now, counts, is_on };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether it is on after each of some ticks, given the counts by then.
    fn states<const N: usize>(ticks: [Counts; N]) -> [bool; N] {
        let mut now = Instant::now();
        let mut moderation = Moderation::new(now);
        ticks.map(|counts| {
            now += MODERATED_TICK;
            moderation.update(counts, now);
            moderation.is_on
        })
    }

    #[test]
    fn it_lasts_only_while_calls_are_started_and_waited_for_in_quick_succession() {
        assert_eq!(states([[1, 1], [50, 50], [99, 99], [100, 100]]), [false, true, true, false]);
    }

    #[test]
    fn futures_alone_or_blocking_calls_alone_leave_it_off() {
        assert_eq!(states([[100, 0], [200, 0], [200, 100]]), [false; 3]);
    }
}
