//! Chooses how a payload is stored in memory that the peer has read: a slot, or its window.
//!
//! The peer's cache may still hold those lines. Between cores that share a cache they are quick to
//! take back, but from another die or socket that is several times slower than going through memory.
//! Threads move, and a guest cannot see where its cores are, so the link times both ways now and then.

#![allow(unsafe_code)]

use std::time::Instant;

use outrigger_core::copy;

/// A shorter copy is not worth timing, nor the fence that ends a streaming one.
pub(super) type SlotStores = Stores<{ 8 << 10 }>;

/// A window's lines were read more lately than a slot's, and the CPU buffers most of a shorter streaming
/// copy. So that would win its trial even between cores that share a cache.
pub(super) type WindowStores = Stores<{ 32 << 10 }>;

/// A longer copy counts as several. It then brings the next trial sooner, and little of it is at stake.
const MOST_BYTES: usize = 64 << 10;

/// The copies from one trial to the next.
const PERIOD: u32 = 64;

/// Streaming also costs the reader, so it must be this many times quicker for the writer.
const MARGIN: f32 = 1.6;

/// With half as many votes it streams, so one disturbed trial changes nothing.
const MOST_VOTES: u8 = 4;

/// It streams only copies of `LEAST_BYTES` or more.
#[derive(Debug, Default)]
pub(super) struct Stores<const LEAST_BYTES: usize> {
    copies: u32,
    cached_seconds_per_byte: f32,
    votes: u8,
}

impl<const LEAST_BYTES: usize> Stores<LEAST_BYTES> {
    /// # Safety
    ///
    /// `source` is readable and `target` writable for `len` bytes.
    #[inline]
    pub(super) unsafe fn copy(&mut self, source: *const u8, target: *mut u8, len: usize) {
        for start in (0..len).step_by(MOST_BYTES) {
            let len = MOST_BYTES.min(len - start);
            // SAFETY: the part lies within what the caller vouches for.
            unsafe { self.copy_part(source.add(start), target.add(start), len) };
        }
    }

    /// Safety is as for [`Stores::copy`].
    #[inline]
    unsafe fn copy_part(&mut self, source: *const u8, target: *mut u8, len: usize) {
        // SAFETY: as the caller promised.
        let copy = |streams| unsafe {
            if streams {
                copy::past_cache(source, target, len)
            } else {
                copy::to_shared(source, target, len)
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
        let mut stores = SlotStores::default();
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

    #[test]
    fn a_long_copy_is_exact_and_counts_as_several() {
        let source = Vec::from_iter((0..40 * MOST_BYTES).map(|index| (index % 251) as u8));
        let cases = [(16 << 10, 0), (MOST_BYTES + 1, 1), (30 * MOST_BYTES + 40_001, 31)];
        for ((len, copies), votes) in cases.into_iter().flat_map(|it| [(it, 0), (it, MOST_VOTES)]) {
            let (mut actual, mut expected) = (vec![255; source.len()], vec![255; source.len()]);
            expected[5..][..len].copy_from_slice(&source[..len]);
            let mut stores = WindowStores { votes, ..Stores::default() };
            // SAFETY: both ranges lie in their vectors.
            unsafe { stores.copy(source.as_ptr(), actual.as_mut_ptr().add(5), len) };
            assert!(actual == expected, "{len} bytes with {votes} votes");
            assert_eq!(stores.copies, copies);
        }
    }
}
