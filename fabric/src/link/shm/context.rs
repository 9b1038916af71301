//! What the shared-memory links of one worker share: a memory file that every peer maps.
//!
//! It opens with the worker's [`Doorbell`], and the rest is its [pool of slots](super::slots). The
//! file is sparse and as large as the pool could ever be, since a peer must be able to check its
//! size once and for all. Each process maps only as much as is in use.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, OnceLock};

use memmap2::{MmapOptions, MmapRaw, RemapOptions};
use outrigger_core::link::LinkError;
use rustix::fs::MemfdFlags;
use rustix::io::Errno;
use rustix::process::{PidfdFlags, Resource, getpid, getrlimit, pidfd_open};

use super::doorbell::Doorbell;
use super::slots::SlotPool;
use crate::link::system_error;
use crate::memory::mapping::{Mapping, explain, sealed_file};
use crate::{Context as _, ErrorKind, Result};

/// The least size of the file, and how much of it a peer maps at first.
pub(super) const FIRST_BYTES: usize = 2 << 20;

/// How much its owner maps at first. It holds the slots of a few busy links, so that a warm call seldom
/// needs a further mapping.
const FIRST_OWN_BYTES: usize = 8 << 20;

/// What the shared-memory links of one worker share. It takes nothing from the system until the
/// first such link is set up. A clone is the same context.
#[derive(Clone, Debug, Default)]
pub struct Context(Arc<OnceLock<Arc<OwnFile>>>);

impl Context {
    #[inline]
    pub fn doorbell(&self) -> Option<&Doorbell> {
        self.0.get().map(|local| local.doorbell())
    }

    pub(super) fn local(&self) -> Result<&Arc<OwnFile>> {
        if let Some(local) = self.0.get() {
            return Ok(local);
        }
        // If two threads get here, one's is dropped before any peer has seen it.
        let fresh = Arc::new(OwnFile::new()?);
        Ok(self.0.get_or_init(|| fresh))
    }
}

impl PartialEq for Context {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

#[derive(Debug)]
pub(super) struct OwnFile {
    file: Arc<OwnedFd>,
    first: Arc<Mapping>,
    /// This process's pidfd, if the kernel has them and allows them.
    process: Option<OwnedFd>,
    pub(super) pool: Mutex<SlotPool>,
}

impl OwnFile {
    fn new() -> Result<Self> {
        let len = file_bytes();
        let file = Arc::new(sealed_file("outrigger-slots", len, MemfdFlags::empty())?);
        let first = Mapping::of_file(file.as_fd(), FIRST_OWN_BYTES.min(len))
            .and_then(|first| first.populate(0..size_of::<Doorbell>()).map(|()| first));
        let first = Arc::new(explain(first, "cannot map shared memory")?);
        let process = match pidfd_open(getpid(), PidfdFlags::empty()) {
            Err(Errno::NOSYS | Errno::PERM | Errno::NODEV) => None,
            result => Some(result.context(ErrorKind::System, "cannot open a pidfd")?),
        };
        let pool = SlotPool::new(file.clone(), first.clone(), size_of::<Doorbell>()..len);
        Ok(Self { file, first, process, pool: Mutex::new(pool) })
    }

    /// What a peer is given: the file, then the pidfd if there is one.
    pub(super) fn files(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        [&*self.file].into_iter().chain(&self.process).map(AsFd::as_fd)
    }

    #[inline]
    fn doorbell(&self) -> &Doorbell {
        // SAFETY: the mapping is aligned and longer than a doorbell, which is all atomics.
        unsafe { &*self.first.address().cast() }
    }
}

/// Half of the machine's memory, within `ulimit -f`.
fn file_bytes() -> usize {
    let half = crate::memory::total_memory() / 2;
    let allowed = half.min(getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX));
    (allowed as usize).max(FIRST_BYTES)
}

/// A peer's file, as one link maps it.
#[derive(Debug)]
pub(super) struct PeerFile {
    map: MmapRaw,
    file_bytes: usize,
}

impl PeerFile {
    /// Maps a sealed file of `file_bytes`, at least [`FIRST_BYTES`].
    pub(super) fn map(file: BorrowedFd<'_>, file_bytes: usize) -> io::Result<Self> {
        Ok(Self { map: MmapOptions::new().len(FIRST_BYTES).map_raw(&file)?, file_bytes })
    }

    #[inline]
    pub(super) fn doorbell(&self) -> &Doorbell {
        // SAFETY: the mapping is aligned and longer than a doorbell, which is all atomics.
        unsafe { &*self.map.as_ptr().cast() }
    }

    /// The `len` bytes at `offset`, if they are mapped.
    #[inline]
    pub(super) fn slot(&self, offset: u64, len: usize) -> Option<*const u8> {
        let is_mapped = offset.checked_add(len as u64)? <= self.map.len() as u64;
        is_mapped.then(|| self.map.as_ptr().wrapping_add(offset as usize))
    }

    /// Maps the file as far as the `len` bytes at `offset`, and returns them.
    ///
    /// # Safety
    ///
    /// The mapping may move, so no slot that was returned before may be read again.
    #[cold]
    pub(super) unsafe fn grow(&mut self, offset: u64, len: usize) -> Result<*const u8, LinkError> {
        let end = offset.checked_add(len as u64).filter(|&end| end <= self.file_bytes as u64);
        let end = end.ok_or(LinkError::Protocol("a slot is outside its pool"))? as usize;
        let wanted =
            end.checked_next_power_of_two().unwrap_or(end).clamp(self.map.len(), self.file_bytes);
        // SAFETY: the sealed file has that many bytes, and the caller has let go of the old address.
        let grown = unsafe { self.map.remap(wanted, RemapOptions::new().may_move(true)) };
        let action = "cannot map a peer's slots; check `ulimit -v` and vm.max_map_count";
        grown.map_err(|error| system_error(action, error))?;
        Ok(self.map.as_ptr().wrapping_add(offset as usize))
    }
}
