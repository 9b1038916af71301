//! The memory file that the two ends of a link share.
//!
//! It has a half for each end to write: a [`Preamble`], a ring of cells, and a table of remote keys.
//! The file is sparse. With a depth of 8, a half in use is one page of 4 KiB.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU64;

use outrigger_core::link::LinkError;

use super::attach::AttachState;
use super::remote_keys::{Entry, MAX_REMOTE_KEYS};
use super::ring::{Control, Half, Head, Rings};
use crate::memory::Exporter;
use crate::memory::mapping::Mapping;

/// An even number of lines keeps every head on the first of a pair, with the start of its payload
/// on the second.
pub(super) const CELL_BYTES: usize = 6 * size_of::<Head>();

/// A payload up to this size lies in its cell.
pub(super) const CELL_PAYLOAD_BYTES: usize = CELL_BYTES - size_of::<Head>();

const HALF_ALIGNMENT: usize = 4096;

pub(super) const NO_MEMORY: LinkError = LinkError::System {
    action: "the kernel has no memory for a link; free some, or check vm.overcommit_memory",
    errno: libc::ENOMEM,
};

type RemoteKeyTable = [Entry; MAX_REMOTE_KEYS];

#[derive(Debug)]
#[repr(C)]
pub(super) struct Preamble {
    pub(super) control: Control,
    /// How many writable remote keys this end has open, on other links, in the peer's memory.
    pub(super) passed_on: AtomicU64,
    /// How many of the peer's regions this end has unmapped.
    pub(super) unmapped: AtomicU64,
    pub(super) attach: AttachState,
}

#[derive(Debug)]
pub(super) struct Arena {
    mapping: Mapping,
    depth: usize,
    leads: bool,
}

impl Arena {
    pub(super) fn file_bytes(depth: usize) -> usize {
        2 * half_bytes(depth)
    }

    /// Maps a sealed file of [`Arena::file_bytes`], and backs what every frame touches.
    pub(super) fn map(file: BorrowedFd<'_>, depth: usize, leads: bool) -> io::Result<Self> {
        let mapping = Mapping::of_file(file, Self::file_bytes(depth))?;
        let arena = Self { mapping, depth, leads };
        arena.populate(arena.start(leads), ring_bytes(depth))?;
        Ok(arena)
    }

    /// # Safety
    ///
    /// The arena must outlive the result.
    pub(super) unsafe fn rings(&self) -> Rings {
        let [ours, theirs] =
            [self.leads, !self.leads].map(|leads| self.start(leads)).map(|start| Half {
                control: start.cast(),
                cells: start.wrapping_add(size_of::<Preamble>()),
            });
        // SAFETY: the file was created zeroed, and is laid out as `Rings` asks.
        unsafe { Rings::new(ours, theirs, CELL_BYTES, self.depth) }
    }

    pub(super) fn ours(&self) -> &Preamble {
        self.preamble(self.leads)
    }

    pub(super) fn theirs(&self) -> &Preamble {
        self.preamble(!self.leads)
    }

    pub(super) fn our_remote_keys(&self) -> &RemoteKeyTable {
        self.remote_keys(self.leads)
    }

    pub(super) fn their_remote_keys(&self) -> &RemoteKeyTable {
        self.remote_keys(!self.leads)
    }

    /// Puts pages behind `len` bytes of the arena before their first use.
    #[cold]
    pub(super) fn back(&self, address: *const u8, len: usize) -> Result<(), LinkError> {
        self.populate(address, len).map_err(|_| NO_MEMORY)
    }

    fn populate(&self, address: *const u8, len: usize) -> io::Result<()> {
        let start = address.addr() - self.mapping.address().addr();
        self.mapping.populate(start..start + len)
    }

    fn start(&self, leads: bool) -> *mut u8 {
        self.mapping.address().wrapping_add(if leads { 0 } else { half_bytes(self.depth) })
    }

    fn preamble(&self, leads: bool) -> &Preamble {
        // SAFETY: a half opens with a preamble, which is aligned, in the mapping and all atomics.
        unsafe { &*self.start(leads).cast() }
    }

    fn remote_keys(&self, leads: bool) -> &RemoteKeyTable {
        // SAFETY: the table follows the cells, and is aligned, in the mapping and all atomics.
        unsafe { &*self.start(leads).wrapping_add(ring_bytes(self.depth)).cast() }
    }
}

impl Exporter for Arena {
    fn passed_on(&self) -> &AtomicU64 {
        &self.ours().passed_on
    }
}

fn ring_bytes(depth: usize) -> usize {
    size_of::<Preamble>() + depth * CELL_BYTES
}

fn half_bytes(depth: usize) -> usize {
    (ring_bytes(depth) + size_of::<RemoteKeyTable>()).next_multiple_of(HALF_ALIGNMENT)
}
