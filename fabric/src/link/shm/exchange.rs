//! Slots that change hands with their frames.
//!
//! A slot that has just been read is in its reader's cache. For the sender to fill it again, every
//! line must cross between the cores a second time. So when both ends send, the reader keeps the slot
//! and sends its own next frame in it. That halves the traffic between the cores.
//!
//! Each end contributes a block of its own pool. An end that holds none of these slots, as when all
//! the data goes one way, takes an ordinary [slot](super::slots).

use outrigger_core::copy::LINE_BYTES;
use outrigger_core::link::LinkError;
use outrigger_core::memory::View;

/// How many slots each end contributes: one for each credit, less the one that their padding takes.
pub(super) const SLOTS: usize = 7;

/// The sizes of slot: for the frames of small calls, and for a segment between ranks on one host.
pub(super) const SIZES: [usize; 2] = [4 << 10, 64 << 10];

/// How far into a slot `payload` starts. Both copies are quicker if it lies as far into a cache line as
/// its source does, so a slot is a line longer than its size.
#[inline]
pub(super) fn skip(payload: View) -> u8 {
    (payload.address.addr() % LINE_BYTES) as u8
}

#[inline]
pub(super) const fn slot_bytes(size: usize) -> usize {
    SIZES[size] + LINE_BYTES
}

/// The index of the least size that holds `len` bytes.
#[inline]
pub(super) fn size_for(len: usize) -> Option<usize> {
    SIZES.iter().position(|&bytes| len <= bytes)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Exchanged {
    /// Whether it lies in this end's pool, and not the peer's.
    pub(super) is_ours: bool,
    /// In that pool's file.
    pub(super) offset: u64,
}

/// One end's slots of one size.
#[derive(Debug, Default)]
pub(super) struct Exchange {
    /// The address, with its provenance exposed, and the offset of this end's block.
    block: Option<(usize, u64)>,
    /// The latest that was read comes last.
    held: heapless::Vec<Exchanged, { 2 * SLOTS }>,
}

impl Exchange {
    pub(super) fn has_block(&self) -> bool {
        self.block.is_some()
    }

    pub(super) fn contribute(&mut self, address: usize, offset: u64, slot_bytes: usize) {
        self.block = Some((address, offset));
        for index in 0..SLOTS {
            self.keep(Exchanged { is_ours: true, offset: offset + (index * slot_bytes) as u64 });
        }
    }

    #[inline]
    pub(super) fn take(&mut self) -> Option<Exchanged> {
        self.held.pop()
    }

    /// Takes `slot`, and returns whether this end held it.
    pub(super) fn take_this(&mut self, slot: Exchanged) -> bool {
        let index = self.held.iter().rposition(|&held| held == slot);
        index.map(|index| self.held.remove(index)).is_some()
    }

    /// Only a peer that names a slot twice can overfill it, and that spoils only its own data.
    #[inline]
    pub(super) fn keep(&mut self, slot: Exchanged) {
        let _ = self.held.push(slot);
    }

    /// The address of a slot in this end's block.
    #[inline]
    pub(super) fn own(&self, offset: u64, slot_bytes: usize) -> Result<*mut u8, LinkError> {
        let inside = self.block.and_then(|(address, start)| {
            let skipped = usize::try_from(offset.checked_sub(start)?).ok()?;
            (skipped <= (SLOTS - 1) * slot_bytes).then(|| address + skipped)
        });
        let address = inside.ok_or(LinkError::Protocol("it returned a slot that it was not given"));
        address.map(std::ptr::with_exposed_provenance_mut)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_slots_of_the_block_are_found() {
        let mut exchange = Exchange::default();
        exchange.contribute(1000, 50, 10);
        let found = [49, 50, 110, 111].map(|at| exchange.own(at, 10).ok().map(<*mut u8>::addr));
        assert_eq!(found, [None, Some(1000), Some(1060), None]);
    }
}
