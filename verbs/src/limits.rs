//! How large queues and pools are, and whether a device allows that.

use outrigger_core::link::Geometry;

use crate::{Error, Protection, Result};

/// The bytes that lead each frame's payload.
pub const ENVELOPE_BYTES: usize = 64;

/// The most one-sided reads and writes in flight on a link.
pub const MOST_TRANSFERS: usize = 32;

/// What a context's receive buffers of one size grow to, over all the rails of a link.
pub const RECEIVE_POOL_BYTES: usize = 64 << 20;

/// The most buffers that a shared receive queue is meant to have, however small they are.
pub const MOST_RECEIVES: usize = 256;

/// The fewest receives of a QP with its own receive queue. It gets these even from a full pool.
pub const LEAST_QP_RECEIVES: usize = 4;

/// The most receives of such a QP. One control message more than this fits in a send queue.
pub const MOST_QP_RECEIVES: usize = 24;

pub const STAGING_POOL_BYTES: usize = 32 << 20;

/// The memory that a context keeps for its next copies of received frames.
pub const OVERFLOW_CACHE_BYTES: usize = 16 << 20;

/// The send queue is most of what a peer costs, and more requests than this only have to wait.
/// Devices round a queue up to a power of two, some after adding an entry.
const SEND_DEPTH: usize = 31;

/// Twice [`MOST_RECEIVES`], since a buffer that a failed QP took may have to be replaced.
const RECEIVE_DEPTH: usize = 511;

/// Below this a queue would stall on its own control messages.
const LEAST_DEPTH: usize = 8;

/// The usual huge page, on x86-64 and on Arm.
const HUGE_PAGE_BYTES: usize = 2 << 20;

/// What a port of a device allows.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub completions: usize,
    /// Work requests in one queue of a QP.
    pub work_requests: usize,
    /// Receives in a shared receive queue, or 0 if it has none.
    pub shared_receives: usize,
    pub message_bytes: usize,
    /// Bytes in a packet's payload.
    pub mtu_bytes: u32,
    /// RDMA reads that a QP can have in flight, in either direction.
    pub reads: u8,
    /// Whether packets need a global route header within a subnet too, as a virtual function's may.
    pub needs_grh: bool,
}

/// The lengths of the queues that a QP uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Depths {
    /// Its own work requests, posted and not yet known to be complete.
    pub send: usize,
    /// The receives of the shared receive queue, or else the most of its own.
    pub receive: usize,
}

impl Limits {
    pub fn shares_receives(&self) -> bool {
        self.shared_receives >= LEAST_DEPTH
    }

    /// The depths for a link on `device`. Shallower queues than the usual only make frames wait.
    pub fn fit(&self, device: &str, geometry: Geometry, protection: Protection) -> Result<Depths> {
        let (segment, most) = (geometry.segment_bytes(), self.message_bytes);
        if segment + ENVELOPE_BYTES > most {
            return Err(Error::Config(format!(
                "{device} carries at most {most} bytes a message, too few for segments of {segment}; \
                 choose smaller segments"
            )));
        }
        // Only a daemon makes one-sided transfers.
        let transfers =
            if matches!(protection, Protection::Session(_)) { MOST_TRANSFERS } else { 0 };
        let send = (SEND_DEPTH + transfers).min(self.work_requests).min(self.completions / 2);
        let receive = match self.shares_receives() {
            true => RECEIVE_DEPTH.min(self.shared_receives),
            false => MOST_QP_RECEIVES.min(self.work_requests),
        };
        let receive = receive.min(self.completions / 2);
        if send.min(receive) < LEAST_DEPTH {
            return Err(Error::Config(format!("{device} has too little queue space for a link")));
        }
        Ok(Depths { send, receive })
    }
}

/// The size of a region for up to `count` buffers of `len` bytes. An envelope takes a buffer just past
/// a power of two, so the region ends with its last whole huge page unless that wastes an eighth.
pub fn region_bytes(count: usize, len: usize) -> usize {
    let whole = count * len / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
    if whole > 0 && whole % len <= whole / 8 { whole } else { count * len }
}

/// More requests than this wait for a lane only if the peer acknowledges what it never got.
#[inline]
pub fn most_backlog(geometry: Geometry, lanes: usize) -> usize {
    // A frame or a transfer is at most two requests, and each lane carries the others' statuses.
    4 * (geometry.window() + MOST_TRANSFERS) + 2 * SEND_DEPTH + lanes.pow(2)
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROOMY: Limits = Limits {
        needs_grh: false,
        completions: 1 << 22,
        work_requests: 1 << 15,
        shared_receives: 1 << 15,
        message_bytes: 1 << 30,
        mtu_bytes: 4096,
        reads: 16,
    };

    #[test]
    fn queues_shrink_to_fit_the_device() {
        let geometry = Geometry::new(256 << 10, 64).unwrap();
        for (completions, work_requests, shared_receives) in
            [(64, 1 << 15, 1 << 15), (4095, 20, 1 << 15), (32767, 100, 100)]
        {
            let limits = Limits { completions, work_requests, shared_receives, ..ROOMY };
            let depths = limits.fit("nic", geometry, Protection::session()).unwrap();
            assert!(depths.send + depths.receive <= completions);
            assert!(depths.send <= work_requests && depths.receive <= shared_receives);
        }
    }

    #[test]
    fn without_shared_receive_queues_a_qp_has_its_own() {
        let limits = Limits { shared_receives: 0, work_requests: 16, ..ROOMY };
        let depths = limits.fit("nic", Geometry::new(4096, 64).unwrap(), Protection::default());
        assert_eq!(depths, Ok(Depths { send: 16, receive: 16 }));
    }

    #[test]
    fn receive_buffers_fill_whole_huge_pages() {
        for len in (8..=22).map(|shift| ENVELOPE_BYTES + (1 << shift)) {
            for count in 1..=32 {
                let bytes = region_bytes(count, len);
                assert!((len..=count * len).contains(&bytes));
                let is_on_huge_pages = bytes.is_multiple_of(HUGE_PAGE_BYTES);
                assert!(is_on_huge_pages || count < 8 || bytes < HUGE_PAGE_BYTES, "{count} {len}");
            }
        }
    }

    #[test]
    fn what_cannot_fit_is_refused() {
        let geometry = Geometry::new(1 << 20, 4).unwrap();
        let error = |limits: Limits| {
            limits.fit("nic", geometry, Protection::default()).unwrap_err().to_string()
        };
        assert!(error(Limits { message_bytes: 1 << 20, ..ROOMY }).contains("smaller segments"));
        assert!(error(Limits { completions: 15, ..ROOMY }).contains("queue space"));
    }
}
