//! Chooses how a payload is stored in a slot.
//!
//! The reader's cache still holds the slot's lines. Between cores that share a cache they are quick to
//! take back, but from another die or socket that is several times slower than going through memory.
//! Threads move, and a guest cannot see where its cores are, so the link times both ways now and then.

#![allow(unsafe_code)]

use std::time::Instant;

use outrigger_core::copy;

/// A shorter copy is not worth timing, nor the fence that ends a streaming one.
const LEAST_BYTES: usize = 8 << 10;

/// The copies from one trial to the next.
const PERIOD: u32 = 64;

/// Streaming also costs the reader, so it must be this many times quicker for the writer.
const MARGIN: f32 = 1.6;

/// With half as many votes it streams, so one disturbed trial changes nothing.
const MOST_VOTES: u8 = 4;

#[derive(Debug, Default)]
pub(super) struct Stores {
    copies: u32,
    cached_seconds_per_byte: f32,
    votes: u8,
}

impl Stores {
    /// # Safety
    ///
    /// `source` is readable and `slot` writable for `len` bytes, and they do not overlap.
    #[inline]
    pub(super) unsafe fn copy(&mut self, source: *const u8, slot: *mut u8, len: usize) {
        // SAFETY: as the caller promised.
        let copy = |streams| unsafe {
            if streams {
                copy::past_cache(source, slot, len)
            } else {
                copy::to_shared(source, slot, len)
            }
        };
        if len < LEAST_BYTES {
            return copy(false);
        }
        match self.next() {
            Turn::Usual => copy(self.streams()),
            trial => {
                let started = Instant::now();
                copy(trial == Turn::Streamed);
                self.note(trial, started.elapsed().as_secs_f32() / len as f32);
            }
        }
    }

    fn streams(&self) -> bool {
        self.votes >= MOST_VOTES / 2
    }

    /// The two trials are an even number of copies apart, since a collective's sends often alternate
    /// between a cold source and a warm one.
    fn next(&mut self) -> Turn {
        self.copies = (self.copies + 1) % PERIOD;
        match self.copies {
            20 => Turn::Cached,
            28 => Turn::Streamed,
            _ => Turn::Usual,
        }
    }

    fn note(&mut self, trial: Turn, seconds_per_byte: f32) {
        if trial == Turn::Cached {
            self.cached_seconds_per_byte = seconds_per_byte;
        } else if seconds_per_byte * MARGIN < self.cached_seconds_per_byte {
            self.votes = (self.votes + 1).min(MOST_VOTES);
        } else {
            self.votes = self.votes.saturating_sub(1);
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    Usual,
    Cached,
    Streamed,
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether it streams after each of some periods, in which a streamed copy takes 1.
    fn choices(cached_times: &[f32]) -> Vec<bool> {
        let mut stores = Stores::default();
        let period = |&cached: &f32| {
            for _ in 0..PERIOD {
                match stores.next() {
                    Turn::Usual => {}
                    Turn::Cached => stores.note(Turn::Cached, cached),
                    Turn::Streamed => stores.note(Turn::Streamed, 1.0),
                }
            }
            stores.streams()
        };
        cached_times.iter().map(period).collect()
    }

    #[test]
    fn it_follows_the_cores_but_not_one_odd_trial() {
        assert_eq!(choices(&[1.2, 9.0, 0.5, 1.5]), [false; 4]);
        assert_eq!(choices(&[4.0, 4.0, 4.0, 0.5, 4.0]), [false, true, true, true, true]);
        assert_eq!(choices(&[4.0, 4.0, 4.0, 4.0, 4.0, 1.0, 1.0, 1.0])[5..], [true, true, false]);
    }
}
