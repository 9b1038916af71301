//! Fits a link's queues to what a device allows.

use outrigger_core::link::Geometry;

use crate::{Error, Result};

/// The bytes that lead each frame's payload in a slot.
pub const ENVELOPE_BYTES: usize = 64;

/// The most one-sided reads and writes in flight on a link.
pub const MOST_TRANSFERS: usize = 32;

/// Room in each queue for notices, beyond the receipts that frames can cause.
const SPARE: usize = 32;
/// Below this a queue would stall on its own notices.
const LEAST_DEPTH: usize = 8;

/// What a port of a device allows.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Entries in a completion queue.
    pub completions: usize,
    /// Work requests in one queue of a QP.
    pub work_requests: usize,
    /// Bytes in a message.
    pub message_bytes: usize,
    /// Bytes in a packet's payload.
    pub mtu_bytes: u32,
    /// RDMA reads that a QP can have in flight, in either direction.
    pub reads: u8,
}

/// The lengths of a QP's two queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Depths {
    /// Work requests posted and not yet known to be complete.
    pub send: usize,
    /// Receives posted.
    pub receive: usize,
}

impl Depths {
    /// Depths at which one lane can carry a whole window and never wait for its queues.
    pub fn ideal(geometry: Geometry) -> Self {
        // A frame is at most two requests, and causes at most one receipt.
        let receive = 2 * geometry.window() + SPARE;
        Self { send: receive + 2 * MOST_TRANSFERS, receive }
    }

    /// The completions that a QP can cause before any is reaped. A failed QP flushes every request.
    pub fn completions(self) -> usize {
        self.send + self.receive
    }
}

impl Limits {
    /// The depths for `lanes` QPs that share a completion queue of `device`. Shallower queues than
    /// the ideal only make frames wait.
    pub fn fit(&self, device: &str, geometry: Geometry, lanes: usize) -> Result<Depths> {
        let (segment, most) = (geometry.segment_bytes(), self.message_bytes);
        if segment + ENVELOPE_BYTES > most {
            return Err(Error::Config(format!(
                "{device} carries at most {most} bytes a message, too few for segments of {segment}; \
                 choose smaller segments"
            )));
        }
        let room = self.work_requests.min(self.completions / lanes.max(1) / 2);
        if room < LEAST_DEPTH {
            return Err(Error::Config(format!(
                "{device} has too little queue space for {lanes} QPs to a peer; use fewer"
            )));
        }
        let ideal = Depths::ideal(geometry);
        Ok(Depths { send: ideal.send.min(room), receive: ideal.receive.min(room) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROOMY: Limits = Limits {
        completions: 1 << 22,
        work_requests: 1 << 15,
        message_bytes: 1 << 30,
        mtu_bytes: 4096,
        reads: 16,
    };

    #[test]
    fn queues_shrink_to_fit_the_device() {
        let geometry = Geometry::new(256 << 10, 64).unwrap();
        assert_eq!(ROOMY.fit("nic", geometry, 32), Ok(Depths::ideal(geometry)));
        for (completions, work_requests) in [(512, 1 << 15), (4095, 1 << 15), (32767, 100)] {
            for lanes in 1..=32 {
                let limits = Limits { completions, work_requests, ..ROOMY };
                let depths = limits.fit("nic", geometry, lanes).unwrap();
                assert!(lanes * depths.completions() <= completions);
                assert!(depths.send.max(depths.receive) <= work_requests);
            }
        }
    }

    #[test]
    fn what_cannot_fit_is_refused() {
        let geometry = Geometry::new(1 << 20, 4).unwrap();
        let error = |limits: Limits| limits.fit("nic", geometry, 32).unwrap_err().to_string();
        assert!(error(Limits { message_bytes: 1 << 20, ..ROOMY }).contains("smaller segments"));
        assert!(error(Limits { completions: 511, ..ROOMY }).contains("32 QPs"));
    }
}
