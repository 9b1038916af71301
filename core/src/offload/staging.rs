//! The memory through which a DPU moves its hosts' data, which all its communicators share.

use core::task::Poll;

use crate::engine::{Config, ScratchUse};
use crate::link::Geometry;
use crate::memory::View;

/// Segments shrink to this before a slice is given fewer of them.
const SMALL_SEGMENT_BYTES: usize = 16 << 10;
const LEAST_SEGMENT_BYTES: usize = 4 << 10;

/// Orders the collectives that wait for memory, alike on every DPU. The lowest goes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Priority {
    /// A Lamport clock.
    pub clock: u64,
    /// A random number, which breaks a tie.
    pub nonce: u64,
}

/// The steps of a collective before which a DPU can still withdraw it, in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// It tells the other DPUs that it has the call.
    FirstVote,
    /// It has heard that they all have, and lets them begin.
    SecondVote,
    /// It touches the call's data.
    Run,
}

/// One proxy's access to its DPU's staging memory, and its leave to go on with a collective.
///
/// # Safety
///
/// A block that is reserved must be the proxy's alone until it is released, or its links are
/// quiesced.
#[allow(unsafe_code)]
pub unsafe trait Staging {
    /// A priority that is behind all those that this DPU has heard of.
    fn next_priority(&mut self) -> Priority;

    /// A block of one of `sizes`, which descend, and that size's index. `None` if there is no room
    /// now. The collective then counts as waiting, and the first that waits must soon get room.
    ///
    /// `Pending` puts off the answer. That must end whether or not there is room by then, since
    /// other DPUs hold their blocks meanwhile.
    fn reserve(&mut self, _: Priority, sizes: &[usize]) -> Poll<Option<(usize, View)>>;

    /// Gives back the block, if there is one. Unless the collective `has_run`, it goes on waiting.
    fn release(&mut self, has_run: bool);

    /// Whether transfers may now borrow a block from the transport. Receives must never wait for
    /// the room that sends hold, since those may be waiting for a peer's receives.
    fn admit(&mut self, _: ScratchUse) -> bool;

    /// Says that they have returned it, or got none.
    fn dismiss(&mut self, _: ScratchUse);

    /// Asked once for each collective: whether this DPU or another may withdraw it after the first vote.
    fn wants_second_vote(&mut self) -> bool {
        false
    }

    /// Asked before each step of the host's collective with this number. If the answer is no, the
    /// proxy runs no more collectives.
    fn try_step(&mut self, _: Step, _number: u64) -> bool {
        true
    }
}

/// The geometries by which a collective among `ranks` may be cut up: `best`, then ever smaller ones. A
/// *grade* is an index into these.
pub fn geometries(best: Geometry, ranks: u32) -> impl Iterator<Item = Geometry> {
    let least = LEAST_SEGMENT_BYTES.max(Config::SEGMENT_BYTES_PER_RANK * ranks as usize);
    core::iter::successors(Some(best), move |last| {
        let (half, segments) = (last.segment_bytes() / 2, last.slice_segments() as u32);
        match half >= least.max(SMALL_SEGMENT_BYTES) || (segments == 1 && half >= least) {
            true => Geometry::new(half as u32, segments),
            false => Geometry::new(last.segment_bytes() as u32, segments / 2),
        }
    })
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use super::*;

    fn listed(segment_kib: u32, segments: u32, ranks: u32) -> Vec<(usize, usize)> {
        let geometries = geometries(Geometry::new(segment_kib << 10, segments).unwrap(), ranks);
        geometries.map(|it| (it.segment_bytes() >> 10, it.slice_segments())).collect()
    }

    #[test]
    fn segments_shrink_first_and_keep_room_for_every_rank() {
        assert_eq!(listed(64, 4, 2), [(64, 4), (32, 4), (16, 4), (16, 2), (16, 1), (8, 1), (4, 1)]);
        assert_eq!(listed(64, 2, 1025), [(64, 2), (32, 2), (32, 1)]);
        assert_eq!(listed(1, 1, 2), [(1, 1)]);
    }
}
