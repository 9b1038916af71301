//! The memory file that the two ends of a link share.
//!
//! It has a half for each end to write: a [`Preamble`], then a window of cells. The file is sparse.
//! Pages are put behind a cell's payload as frames grow into it, so a link that carries only small
//! frames holds about a page per cell.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU64;

use outrigger_core::link::{Geometry, LinkError};

use super::grants::{Entry, MAX_GRANTS};
use super::ring::{Control, Half, Head, Rings};
use crate::memory::Lender;
use crate::memory::mapping::Mapping;

/// Keeps every head on the first line of a pair, with the start of its payload on the second.
const CELL_OVERHEAD_BYTES: usize = 2 * size_of::<Head>();

#[derive(Debug)]
#[repr(C)]
pub(super) struct Preamble {
    control: Control,
    /// How many writable grants this end has open, on other links, in the peer's memory.
    pub(super) passed_on: AtomicU64,
    pub(super) grants: [Entry; MAX_GRANTS],
}

#[derive(Debug)]
pub(super) struct Arena {
    mapping: Mapping,
    geometry: Geometry,
    leads: bool,
}

impl Arena {
    pub(super) fn file_bytes(geometry: Geometry) -> usize {
        2 * half_bytes(geometry)
    }

    /// Maps a sealed file of [`Arena::file_bytes`], and backs what every frame touches.
    pub(super) fn map(file: BorrowedFd<'_>, geometry: Geometry, leads: bool) -> io::Result<Self> {
        let mapping = Mapping::of_file(file, Self::file_bytes(geometry))?;
        let arena = Self { mapping, geometry, leads };
        let Half { control, cells } = arena.half(leads);
        arena.populate(control.cast(), std::mem::offset_of!(Preamble, grants))?;
        for cell in 0..geometry.window() {
            arena.populate(cells.wrapping_add(cell * cell_bytes(geometry)), size_of::<Head>())?;
        }
        Ok(arena)
    }

    /// # Safety
    ///
    /// The arena must outlive the result.
    pub(super) unsafe fn rings(&self) -> Rings {
        let (ours, theirs) = (self.half(self.leads), self.half(!self.leads));
        // SAFETY: the file was created zeroed, and is laid out as `Rings` asks.
        unsafe { Rings::new(ours, theirs, cell_bytes(self.geometry), self.geometry.window()) }
    }

    pub(super) fn ours(&self) -> &Preamble {
        self.preamble(self.leads)
    }

    pub(super) fn theirs(&self) -> &Preamble {
        self.preamble(!self.leads)
    }

    /// Puts pages behind `len` bytes of the arena before their first use.
    #[cold]
    pub(super) fn back(&self, address: *const u8, len: usize) -> Result<(), LinkError> {
        self.populate(address, len).map_err(|_| LinkError::System {
            action: "the kernel has no memory for a link; free some, or check vm.overcommit_memory",
            errno: libc::ENOMEM,
        })
    }

    fn populate(&self, address: *const u8, len: usize) -> io::Result<()> {
        let start = address.addr() - self.mapping.address().addr();
        self.mapping.populate(start..start + len)
    }

    fn half(&self, leads: bool) -> Half {
        let offset = if leads { 0 } else { half_bytes(self.geometry) };
        let start = self.mapping.address().wrapping_add(offset);
        Half { control: start.cast(), cells: start.wrapping_add(size_of::<Preamble>()) }
    }

    fn preamble(&self, leads: bool) -> &Preamble {
        // SAFETY: a half opens with a preamble, which is aligned, in the mapping and all atomics.
        unsafe { &*self.half(leads).control.cast() }
    }
}

impl Lender for Arena {
    fn passed_on(&self) -> &AtomicU64 {
        &self.ours().passed_on
    }
}

fn cell_bytes(geometry: Geometry) -> usize {
    CELL_OVERHEAD_BYTES + geometry.segment_bytes()
}

fn half_bytes(geometry: Geometry) -> usize {
    size_of::<Preamble>() + geometry.window() * cell_bytes(geometry)
}
