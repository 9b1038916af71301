//! What turns several lanes into one ordered link, whatever carries them.
//!
//! Frames are numbered per peer and direction, from 0. With `c` credits, frame `n` uses slot `n % c`
//! at both ends, whichever lane it takes, so a credit is also room to put frames back in order. The
//! [`Sender`] gives each frame a number and a lane, the [`Receiver`] hands frames over in order,
//! and an [`Ack`] carries credits and acknowledgements back. [`failover`] replaces a lane that fails.
//!
//! ```text
//! Sender                                   Receiver
//!   ├── frame 1, on lane 1 ─────────────────▶│ holds it, since frame 0 is still on its way
//!   │◀─ ack: none released, 1 arrived ───────┤ frame 1 need never be sent again
//!   ├── frame 0, on lane 0 ─────────────────▶│ hands over 0 and 1, and its owner releases them
//!   │◀─ ack: 2 released ─────────────────────┤ two credits return
//! ```

pub mod failover;
mod receiver;
mod sender;
mod striper;
#[cfg(test)]
mod tests;

use bytemuck::{Pod, Zeroable};

pub use receiver::Receiver;
pub use sender::{Assignment, Sender};

use crate::wire::Le64;

/// What a receiver has taken and what it holds. Acknowledgements may be lost, repeated or reordered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Ack {
    released: Le64,
    /// Bit `i` says that frame `released + i` has arrived. A link has at most 128 credits.
    arrived: [u8; 16],
}

/// The indices of the bits that are set, lowest first.
#[inline]
pub fn members(mut set: u64) -> impl Iterator<Item = usize> {
    core::iter::from_fn(move || {
        let index = (set != 0).then(|| set.trailing_zeros() as usize)?;
        set &= set - 1;
        Some(index)
    })
}

/// Shifts a set of frames, which has a bit for each, so that bit 0 is a frame `frames` later.
fn rebase(set: u128, frames: u64) -> u128 {
    if frames < u128::BITS.into() { set >> frames } else { 0 }
}
