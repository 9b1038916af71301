//! Two rings of cells, one each way, and the words by which their ends wake and close each other.
//!
//! A cell opens with a [`Head`] of one cache line. The reader waits on that line, and the line
//! brings it everything that a small frame needs: the stamp that publishes it, its [`Metadata`],
//! and the credit for the opposite ring. So a small frame costs one cache-line transfer.
//!
//! ```text
//! sender                               receiver
//! vacant: is there credit?
//! publish: metadata, then the stamp ─▶ front: is the stamp this frame's?
//!                                      reads the payload
//! has_released  ◀───────────────────── release: a counter, also sent in its next head
//! ```
//!
//! An end that is about to sleep first [arms](Rings::arm) a word, which the other looks at after it
//! has published or released something.
//!
//! A zero-copy frame points into the sender's own memory. The sender may have to take that back
//! before the release, so the receiver reads first and [checks](Rings::zero_copy_state) afterwards.
//!
//! `fabric/loom` compiles this file with loom's atomics, so it uses nothing else of the crate.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::{AtomicU32, AtomicU64, fence};

/// The kinds of event that a sleeper can ask for. A close counts as a frame.
const FRAMES: u32 = 1;
const CREDIT: u32 = 2;

/// Above those, how it is to be told: by this word, or else by the mark in the bits that are left.
const BY_WORD: u32 = 4;
const MARK_SHIFT: u32 = 3;

/// Set in the stamp of a published frame whose zero-copy payload has been withdrawn. No tag uses
/// this bit.
const WITHDRAWN: u64 = 1 << 63;

/// How an end that is not watching its ring is told of an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Notify {
    /// It waits on this link's own word, and is woken.
    Futex,
    /// This mark is set on its worker's doorbell.
    Mark(u32),
}

/// The first line of a cell.
#[derive(Debug, Default)]
#[repr(C, align(64))]
pub(super) struct Head {
    /// The frame's number in the low half, and the metadata's tag in the high half. Stored last.
    stamp: AtomicU64,
    /// How many frames the writer had released.
    credit: AtomicU64,
    words: [AtomicU64; 6],
}

/// What a head carries for the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Metadata {
    pub(super) tag: u32,
    pub(super) words: [u64; 6],
}

/// CPUs fetch lines in pairs, so words that must not disturb each other lie 128 bytes apart.
#[derive(Debug, Default)]
#[repr(C, align(128))]
pub(super) struct CachePadded<T>(pub(super) T);

/// What one end tells the other outside its frames.
#[derive(Debug, Default)]
#[repr(C)]
pub(super) struct Control {
    /// Stored at every release, and read only by a peer that is waiting for one.
    released: CachePadded<AtomicU64>,
    signals: CachePadded<Signals>,
}

impl Control {
    /// How many frames this end will never read again: those released, or all once it has closed.
    pub(super) fn finished(&self) -> u64 {
        match self.signals.0.closed.load(Acquire) {
            0 => self.released.0.load(Acquire),
            _ => u64::MAX,
        }
    }
}

/// Read all the time and seldom stored, so both ends keep the line in cache.
#[derive(Debug, Default)]
#[repr(C)]
struct Signals {
    /// The kinds of event that this end wants to be told of, and how.
    asleep: AtomicU32,
    closed: AtomicU64,
    messages: AtomicU64,
}

/// The memory that one end writes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Half {
    pub(super) control: *const Control,
    pub(super) cells: *mut u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ZeroCopy {
    Valid,
    /// The sender took back this one, and the link goes on.
    Withdrawn,
    /// The sender closed the link, which takes back all.
    Closed,
}

/// The peer claims to have released a frame that was never sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct FalseCredit;

/// One end of the rings. It copies whatever it reads from the peer, and indexes by none of it.
#[derive(Debug)]
pub(super) struct Rings {
    ours: Half,
    theirs: Half,
    cell_bytes: usize,
    depth: u64,
    sent: u64,
    /// How many of the frames sent the peer is known to have released.
    credited: u64,
    released: u64,
    /// The kinds of event that were published since the last look for a sleeper.
    unflushed: u32,
    /// How many frames the peer must release before it has finished with every zero-copy payload.
    zero_copy_end: u64,
    /// The zero-copy payloads that were withdrawn, by their frame's number modulo 128, the largest
    /// depth.
    withdrawn: u128,
    /// How many frames [`Rings::has_new_frames`] has reported.
    reported: u64,
}

// SAFETY: the pointers name shared memory, which belongs to no thread.
unsafe impl Send for Rings {}

impl Rings {
    /// # Safety
    ///
    /// Each half must hold a zeroed [`Control`] and `depth` cells, a power of two, that lie
    /// `cell_bytes` apart and open with a zeroed [`Head`]. They must outlive the result.
    pub(super) unsafe fn new(ours: Half, theirs: Half, cell_bytes: usize, depth: usize) -> Self {
        let depth = depth as u64;
        Self {
            ours,
            theirs,
            cell_bytes,
            depth,
            sent: 0,
            credited: 0,
            released: 0,
            unflushed: 0,
            zero_copy_end: 0,
            withdrawn: 0,
            reported: 0,
        }
    }

    /// The frames that are published and not known to be released.
    #[inline]
    pub(super) fn in_flight(&self) -> Range<u64> {
        self.credited..self.sent
    }

    /// Whether the peer has released the first `count` frames.
    #[inline]
    pub(super) fn has_released(&mut self, count: u64) -> Result<bool, FalseCredit> {
        if self.credited < count {
            self.take_credit(self.control(self.theirs).released.0.load(Acquire))?;
        }
        Ok(self.credited >= count)
    }

    /// The cell for the next frame, if there is credit. What follows its head is the caller's.
    #[inline(always)]
    pub(super) fn vacant(&mut self) -> Result<Option<*mut u8>, FalseCredit> {
        let free = self.has_released((self.sent + 1).saturating_sub(self.depth))?;
        Ok(free.then(|| self.cell(self.ours, self.sent)))
    }

    /// Where the next frame will go, whether or not there is credit for it.
    #[inline]
    pub(super) fn next_cell(&self) -> *const u8 {
        self.cell(self.ours, self.sent)
    }

    /// Publishes the cell that [`Rings::vacant`] returned.
    #[inline(always)]
    pub(super) fn publish(&mut self, metadata: Metadata) {
        // The stores come back to back, so that the waiting reader cannot take the line between.
        let head = self.head(self.ours, self.sent);
        head.credit.store(self.released, Relaxed);
        // A zip is not inlined here, and would take the words through memory.
        for index in 0..metadata.words.len() {
            head.words[index].store(metadata.words[index], Relaxed);
        }
        head.stamp.store(u64::from(metadata.tag) << 32 | u64::from(stamp_of(self.sent)), Release);
        self.sent += 1;
        self.unflushed |= FRAMES;
    }

    /// Marks the next frame as zero-copy, so that its release is worth waking for. Returns the
    /// count to wait for.
    #[inline]
    pub(super) fn mark_zero_copy(&mut self) -> u64 {
        self.withdrawn &= !(1 << (self.sent % 128));
        self.zero_copy_end = self.sent + 1;
        self.zero_copy_end
    }

    /// Takes back the payload for which [`Rings::mark_zero_copy`] returned `count`. Its memory may then be
    /// reused.
    pub(super) fn withdraw(&mut self, count: u64) {
        if self.credited < count && count <= self.sent {
            self.withdrawn |= 1 << ((count - 1) % 128);
            self.head(self.ours, count - 1).stamp.fetch_or(WITHDRAWN, Relaxed);
            // A reader that sees the memory reused must also see the mark.
            fence(Release);
        }
    }

    /// Whether the payload for which [`Rings::mark_zero_copy`] returned `count` is released or withdrawn.
    #[inline]
    pub(super) fn is_zero_copy_done(&mut self, count: u64) -> Result<bool, FalseCredit> {
        Ok(self.has_released(count)? || self.withdrawn >> ((count - 1) % 128) & 1 == 1)
    }

    pub(super) fn are_zero_copies_released(&mut self) -> Result<bool, FalseCredit> {
        self.has_released(self.zero_copy_end)
    }

    /// The oldest frame not yet released, and its cell.
    #[inline(always)]
    pub(super) fn front(&mut self) -> Result<Option<(Metadata, *const u8)>, FalseCredit> {
        let (frame, head) = (self.released, self.head(self.theirs, self.released));
        let (cell, stamp) = (self.cell(self.theirs, frame).cast_const(), head.stamp.load(Acquire));
        if stamp as u32 != stamp_of(frame) {
            return Ok(None);
        }
        let words = std::array::from_fn(|index| head.words[index].load(Relaxed));
        self.take_credit(head.credit.load(Relaxed))?;
        let metadata = Metadata { tag: ((stamp & !WITHDRAWN) >> 32) as u32, words };
        Ok(Some((metadata, cell)))
    }

    /// Whether frames have come since it was last asked, and are not yet released.
    #[inline]
    pub(super) fn has_new_frames(&mut self) -> bool {
        let first = self.reported.max(self.released);
        self.reported = first;
        while self.reported < self.released + self.depth
            && self.head(self.theirs, self.reported).stamp.load(Acquire) as u32
                == stamp_of(self.reported)
        {
            self.reported += 1;
        }
        self.reported > first
    }

    /// Gives back the cell that [`Rings::front`] returned.
    #[inline]
    pub(super) fn release(&mut self) {
        self.released += 1;
        self.control(self.ours).released.0.store(self.released, Release);
        self.unflushed |= CREDIT;
    }

    /// How to tell the peer, if it has asked to be told of something that was published.
    ///
    /// This end publishes, fences and looks for a sleeper. The sleeper says so, fences and looks
    /// for events. Whichever fence comes second, the look after it sees the other's store.
    #[inline]
    pub(super) fn peer_to_notify(&mut self) -> Option<Notify> {
        let events = std::mem::take(&mut self.unflushed);
        if events == 0 {
            return None;
        }
        fence(SeqCst);
        if self.their_word().load(Relaxed) & events == 0 {
            return None;
        }
        match self.their_word().swap(0, Relaxed) {
            0 => None,
            asleep if asleep & BY_WORD != 0 => Some(Notify::Futex),
            asleep => Some(Notify::Mark(asleep >> MARK_SHIFT)),
        }
    }

    /// Whether the peer is in a futex wait on this link's own word.
    pub(super) fn is_peer_futex_waiting(&self) -> bool {
        self.their_word().load(Relaxed) & BY_WORD != 0
    }

    /// The word of the peer's futex wait.
    #[inline]
    pub(super) fn their_word(&self) -> &AtomicU32 {
        &self.signals(self.theirs).asleep
    }

    /// Asks to be told, once, of anything that the next look does not find. Credit counts only
    /// while this end is short of it, so that a host sleeps on when its daemon takes a descriptor.
    /// Returns this end's word, and what it holds until then.
    pub(super) fn arm(&self, notify: Notify) -> (&AtomicU32, u32) {
        let wants_credit =
            self.credited < self.zero_copy_end || self.sent - self.credited >= self.depth;
        let how = match notify {
            Notify::Futex => BY_WORD,
            Notify::Mark(mark) => mark << MARK_SHIFT,
        };
        let asleep = how | FRAMES | if wants_credit { CREDIT } else { 0 };
        let word = &self.signals(self.ours).asleep;
        word.swap(asleep, Relaxed);
        fence(SeqCst);
        (word, asleep)
    }

    pub(super) fn disarm(&self) {
        self.signals(self.ours).asleep.swap(0, Relaxed);
    }

    /// Says that this end will never again touch the peer's memory, and takes back its zero-copy
    /// payloads.
    pub(super) fn close(&mut self) {
        self.signals(self.ours).closed.store(1, Release);
        // A reader that sees such a payload reused must also see the word.
        fence(Release);
        self.unflushed |= FRAMES;
    }

    /// Once this is true, everything that the peer published is visible.
    #[inline]
    pub(super) fn is_peer_closed(&self) -> bool {
        self.signals(self.theirs).closed.load(Acquire) != 0
    }

    /// Whether the front frame's zero-copy payload, as it was read before this, was still valid.
    #[inline]
    pub(super) fn zero_copy_state(&self) -> ZeroCopy {
        fence(Acquire);
        // Read first: the peer may withdraw the payload and close between the two looks.
        let is_closed = self.is_peer_closed();
        match self.head(self.theirs, self.released).stamp.load(Relaxed) & WITHDRAWN {
            0 if is_closed => ZeroCopy::Closed,
            0 => ZeroCopy::Valid,
            _ => ZeroCopy::Withdrawn,
        }
    }

    /// Tells a peer that is too busy to sleep that the socket has something for it.
    pub(super) fn count_message(&self) {
        self.signals(self.ours).messages.fetch_add(1, Release);
    }

    /// How many socket messages the peer has counted.
    #[inline]
    pub(super) fn messages(&self) -> u64 {
        self.signals(self.theirs).messages.load(Acquire)
    }

    #[inline]
    fn take_credit(&mut self, released: u64) -> Result<(), FalseCredit> {
        if released > self.sent {
            return Err(FalseCredit);
        }
        self.credited = self.credited.max(released);
        Ok(())
    }

    #[inline]
    fn cell(&self, half: Half, frame: u64) -> *mut u8 {
        half.cells.wrapping_add((frame & (self.depth - 1)) as usize * self.cell_bytes)
    }

    #[inline]
    fn head(&self, half: Half, frame: u64) -> &Head {
        // SAFETY: `new` was promised a head in every cell, and a head is all atomics.
        unsafe { &*self.cell(half, frame).cast() }
    }

    #[inline]
    fn control(&self, half: Half) -> &Control {
        // SAFETY: `new` was promised a control block, which is all atomics.
        unsafe { &*half.control }
    }

    #[inline]
    fn signals(&self, half: Half) -> &Signals {
        &self.control(half).signals.0
    }

    /// Puts an unused end in the state that `frames` frames each way would leave it in.
    #[cfg(test)]
    pub(super) fn skip(&mut self, frames: u64) {
        for frame in frames - self.depth..frames {
            self.head(self.ours, frame).stamp.store(stamp_of(frame).into(), Relaxed);
        }
        (self.sent, self.credited, self.released) = (frames, frames, frames);
    }
}

/// It wraps, which is harmless: a cell holds either this frame or the one a lap before.
#[inline]
fn stamp_of(frame: u64) -> u32 {
    (frame + 1) as u32
}
