//! The times of a communicator's recent calls, for `outrigger status`.
//!
//! Two reads of the clock would be a large part of a small call. So a call that ends inline is never
//! timed, and the others only at a bounded rate. Beyond that rate, a call is timed from when the
//! housekeeping, which has read the clock anyway, finds it waiting.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use outrigger_core::Rank;
use outrigger_core::call::Call;
use outrigger_fabric::timeouts::TIMED_CALL_INTERVAL;

use super::calls::Kind;

const MOST_RECORDS: usize = 128;

#[derive(Clone, Copy)]
pub struct Record {
    pub call: Call,
    /// Its place among the collectives. A transfer has none.
    pub number: Option<u64>,
    pub peer: Option<Rank>,
    pub started: Instant,
    pub duration: Duration,
}

/// A stretch of time in which a collective waited for one peer.
#[derive(Clone, Copy)]
struct Wait {
    number: u64,
    peer: Rank,
    since: Instant,
}

#[derive(Default)]
pub struct History {
    /// Oldest first.
    pub records: VecDeque<Record>,
    /// The last collective whose record has made room for another.
    pub forgotten: u64,
    /// A leaky bucket: the calls that were timed lately, and when it last leaked.
    timed: usize,
    leaked_at: Option<Instant>,
    wait: Option<Wait>,
    longest_wait: Option<(Duration, Wait)>,
}

impl History {
    /// Takes all its memory, since a warm call must not allocate.
    #[cold]
    pub fn reserve(&mut self) {
        self.records.reserve_exact(MOST_RECORDS - self.records.len());
    }

    /// The time, if the rate allows another call to be timed.
    #[inline]
    pub fn start(&mut self) -> Option<Instant> {
        (self.timed < MOST_RECORDS).then(|| {
            self.timed += 1;
            Instant::now()
        })
    }

    pub fn leak(&mut self, now: Instant) {
        let elapsed = now.saturating_duration_since(*self.leaked_at.get_or_insert(now));
        if elapsed >= TIMED_CALL_INTERVAL {
            let leaked = elapsed.div_duration_f32(TIMED_CALL_INTERVAL) as usize;
            (self.timed, self.leaked_at) = (self.timed.saturating_sub(leaked), Some(now));
        }
    }

    /// Notes that collective `number` is waiting for `peer`.
    pub fn note_wait(&mut self, number: u64, peer: Rank, now: Instant) {
        if self.wait.is_none_or(|wait| (wait.number, wait.peer) != (number, peer)) {
            self.end_wait(now);
            self.wait = Some(Wait { number, peer, since: now });
        }
    }

    fn end_wait(&mut self, now: Instant) {
        let Some(wait) = self.wait.take() else { return };
        let length = now.saturating_duration_since(wait.since);
        if self.longest_wait.is_none_or(|(most, it)| it.number != wait.number || most < length) {
            self.longest_wait = Some((length, wait));
        }
    }

    #[cold]
    pub fn end(&mut self, call: Call, kind: Kind, started: Instant) {
        let now = Instant::now();
        self.leak(now);
        let (number, peer) = match kind {
            Kind::Transfer(transfer) => (None, transfer.peer),
            Kind::Collective(number) => {
                self.end_wait(now);
                let longest = self.longest_wait.filter(|(_, wait)| wait.number == number);
                (Some(number), longest.map(|(_, wait)| wait.peer))
            }
        };
        if self.records.len() == MOST_RECORDS {
            let oldest = self.records.pop_front().and_then(|record| record.number);
            self.forgotten = self.forgotten.max(oldest.unwrap_or(0));
        }
        self.records.push_back(Record { call, number, peer, started, duration: now - started });
    }
}
