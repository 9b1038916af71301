//! Chooses a lane for each frame.
//!
//! A frame of a large message goes to the lane that should deliver it first, judged by the bytes
//! that the lane still owes and the rate at which it has been draining. All lanes then finish at
//! about the same time, so a slow one takes less and holds nobody up. Smaller messages take the
//! lanes in turn, whole.

use alloc::boxed::Box;
use alloc::vec;

use crate::link::{COPIED_BYTES, Outgoing};
use crate::timing::{IDLE_LANE_RETRY, Nanos, RATE_AVERAGING_TIME};

#[derive(Clone, Copy, Debug, Default)]
struct Lane {
    closed: bool,
    owed_bytes: u64,
    /// When `busy` was last brought up to date, or was last halved because the lane is idle.
    since: Nanos,
    drained_bytes: f64,
    busy: f64,
}

impl Lane {
    /// Nanoseconds a byte, once it has been measured over at least `bytes`. Less would mostly
    /// measure latency, and starve a lane that has only had small frames.
    fn pace(&self, bytes: u64) -> Option<f64> {
        (self.busy > 0.0 && self.drained_bytes >= bytes as f64)
            .then(|| self.busy / self.drained_bytes)
    }
}

#[derive(Debug)]
pub(super) struct Striper {
    lanes: Box<[Lane]>,
    split_bytes: u64,
    /// The lane of the latest frame.
    latest: usize,
}

impl Striper {
    pub(super) fn new(lanes: usize, split_threshold_bytes: u64) -> Self {
        Self {
            lanes: vec![Lane::default(); lanes].into(),
            split_bytes: split_threshold_bytes.saturating_mul(lanes as u64),
            latest: lanes.saturating_sub(1),
        }
    }

    #[inline]
    pub(super) fn choose(&mut self, frame: &Outgoing<'_>, now: Nanos) -> Option<usize> {
        if let [only] = &*self.lanes {
            return (!only.closed).then_some(0);
        }
        if frame.message_bytes >= self.split_bytes && is_timed(frame.payload.span.len) {
            self.favour_idle_lanes(now);
            self.latest = self.quickest(frame.payload.span.len)?;
        } else if !frame.continues || self.lanes.get(self.latest)?.closed {
            let next = self.in_turn().next()?;
            self.latest = next;
        }
        Some(self.latest)
    }

    /// The open lane that should deliver `bytes` more first. Equals take turns.
    pub(super) fn quickest(&self, bytes: u64) -> Option<usize> {
        // A lane that has not been measured is assumed to be as fast as the best.
        let paces = self.lanes.iter().filter_map(|lane| lane.pace(bytes));
        let best_pace = paces.min_by(f64::total_cmp).unwrap_or(1.0);
        let finish = |index: usize| {
            let lane = &self.lanes[index];
            (lane.owed_bytes + bytes) as f64 * lane.pace(bytes).unwrap_or(best_pace)
        };
        self.in_turn().min_by(|&a, &b| finish(a).total_cmp(&finish(b)))
    }

    #[inline]
    pub(super) fn load(&mut self, lane: usize, bytes: u64, now: Nanos) {
        let lane = &mut self.lanes[lane];
        if is_timed(bytes) {
            if lane.owed_bytes == 0 {
                lane.since = now;
            }
            lane.owed_bytes += bytes;
        }
    }

    /// Takes back a frame that `lane` will not deliver.
    pub(super) fn unload(&mut self, lane: usize, bytes: u64) {
        if is_timed(bytes) {
            self.lanes[lane].owed_bytes -= bytes;
        }
    }

    #[inline]
    pub(super) fn deliver(&mut self, lane: usize, bytes: u64, now: Nanos) {
        let lane = &mut self.lanes[lane];
        if !is_timed(bytes) {
            return;
        }
        let elapsed = now.saturating_sub(lane.since) as f64;
        let kept = RATE_AVERAGING_TIME as f64 / (RATE_AVERAGING_TIME as f64 + elapsed);
        lane.drained_bytes = lane.drained_bytes * kept + bytes as f64;
        lane.busy = lane.busy * kept + elapsed;
        lane.owed_bytes -= bytes;
        lane.since = now;
    }

    pub(super) fn close(&mut self, lane: usize) {
        self.lanes[lane].closed = true;
    }

    /// The lane may be on another path now, so its rate is forgotten.
    pub(super) fn open(&mut self, lane: usize, now: Nanos) {
        let lane = &mut self.lanes[lane];
        *lane = Lane { owed_bytes: lane.owed_bytes, since: now, ..Lane::default() };
    }

    /// The open lanes, starting after the latest.
    fn in_turn(&self) -> impl Iterator<Item = usize> {
        let first = self.latest + 1;
        (first..self.lanes.len()).chain(0..first).filter(|&lane| !self.lanes[lane].closed)
    }

    fn favour_idle_lanes(&mut self, now: Nanos) {
        for lane in &mut self.lanes {
            if lane.owed_bytes == 0 && now.saturating_sub(lane.since) >= IDLE_LANE_RETRY {
                lane.busy /= 2.0;
                lane.since = now;
            }
        }
    }
}

/// The peer may delay the acknowledgement of a small frame, which thus tells nothing of the rate.
#[inline]
fn is_timed(bytes: u64) -> bool {
    bytes > COPIED_BYTES as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lane_that_has_only_had_a_small_frame_is_not_starved() {
        let mut striper = Striper::new(2, 0);
        for (lane, bytes) in [(0, 300), (1, 128 << 10)] {
            striper.load(lane, bytes, 0);
            striper.deliver(lane, bytes, 1_000_000);
        }
        striper.load(1, 128 << 10, 1_000_000);
        assert_eq!(striper.quickest(128 << 10), Some(0));
    }
}
