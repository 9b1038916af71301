//! Sealed memory files, and mappings that are reached only by raw pointer.

#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::param::page_size;

use super::{fork, limits, pages};
use crate::{Context, ErrorKind, Result};

/// A file that cannot shrink cannot raise SIGBUS in those who map it.
const FIXED_SIZE: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW);

/// Linux 6.1's `MADV_COLLAPSE`, which `libc` lacks on some targets.
const MADV_COLLAPSE: i32 = 25;

/// Creates a memory file of `len` zero bytes whose size can never change. It holds no pages yet.
pub(crate) fn sealed_file(name: &str, len: usize, flags: MemfdFlags) -> Result<OwnedFd> {
    limits::check_file_size(len)?;
    fs::memfd_create(name, flags | MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
        .and_then(|file| {
            fs::ftruncate(&file, len as u64)?;
            fs::fcntl_add_seals(&file, FIXED_SIZE | SealFlags::SEAL)?;
            Ok(file)
        })
        .context(ErrorKind::System, "cannot create shared memory")
}

/// The length of a peer's file, if it is a memory file whose size can never change.
pub(crate) fn sealed_len(file: BorrowedFd<'_>) -> Option<usize> {
    fs::fcntl_get_seals(file).ok().filter(|seals| seals.contains(FIXED_SIZE))?;
    fs::fstat(file).ok()?.st_size.try_into().ok()
}

/// Names the `action` that failed. Running out of memory also gets the limit and the fix.
pub(crate) fn explain<T>(result: io::Result<T>, action: &str) -> Result<T> {
    match result.as_ref().map_err(io::Error::raw_os_error) {
        Err(Some(libc::ENOMEM | libc::ENOSPC | libc::EFAULT)) => Err(limits::out_of_memory()),
        _ => result.context(ErrorKind::System, action),
    }
}

/// Readable and writable memory, unmapped on drop. A forked child never shares it.
#[derive(Debug)]
pub(crate) struct Mapping {
    map: MmapRaw,
    /// The part of `map` in use. The rest only served to align it.
    used: Range<usize>,
    is_shared: bool,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.is_shared {
            fork::remove_mapping(self.address());
        }
    }
}

impl Mapping {
    /// The first `len` bytes of a sealed file.
    pub(crate) fn of_file(file: BorrowedFd<'_>, len: usize) -> io::Result<Self> {
        let map = MmapOptions::new().len(len).map_raw(&file)?;
        Ok(Self { map, used: 0..len, is_shared: false }.into_shared())
    }

    /// The same, at an address where the kernel can use transparent huge pages.
    pub(super) fn of_file_aligned(file: BorrowedFd<'_>, len: usize) -> io::Result<Self> {
        if pages::transparent_bytes(len).is_none() {
            return Self::of_file(file, len);
        }
        let mapping = Self::anonymous(len)?;
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED);
        // SAFETY: this replaces part of a mapping that was just made and that nothing refers to.
        unsafe {
            mm::mmap(mapping.address().cast(), len, access, flags | MapFlags::FIXED, file, 0)
        }?;
        Ok(mapping.into_shared())
    }

    fn into_shared(mut self) -> Self {
        fork::add_mapping(self.address(), self.len());
        self.is_shared = true;
        self
    }

    /// Private memory, at an address where the kernel can use transparent huge pages.
    pub(super) fn anonymous(len: usize) -> io::Result<Self> {
        let align = pages::transparent_bytes(len).unwrap_or(page_size());
        let padded = len.saturating_add(align - page_size());
        let map = MmapRaw::from(MmapOptions::new().len(padded).no_reserve_swap().map_anon()?);
        let start = map.as_ptr().addr().wrapping_neg() % align;
        let mapping = Self { map, used: start..start + len, is_shared: false };
        if align == page_size() {
            // Or the kernel may put one huge page behind it and a larger neighbour's padding.
            let _ = mapping.advise(0..len, libc::MADV_NOHUGEPAGE);
        }
        Ok(mapping)
    }

    /// Private memory on reserved huge pages of `page_bytes`, which divides `len`.
    pub(super) fn anonymous_huge(len: usize, page_bytes: usize) -> io::Result<Self> {
        let map = MmapOptions::new().len(len).huge(Some(page_bytes.ilog2() as u8)).map_anon()?;
        Ok(Self { map: map.into(), used: 0..len, is_shared: false })
    }

    pub(crate) fn address(&self) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(self.used.start)
    }

    pub(crate) fn len(&self) -> usize {
        self.used.len()
    }

    /// Puts pages behind `range` now, when a shortage is an error and not a signal.
    pub(crate) fn populate(&self, range: Range<usize>) -> io::Result<()> {
        match self.advise(range.clone(), libc::MADV_POPULATE_WRITE) {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => self.populate_each(range),
            result => result,
        }
    }

    /// The same before Linux 5.14. To find a shared futex, the kernel faults its page in for writing.
    /// Unlike a store, that changes no byte and fails with an error.
    fn populate_each(&self, range: Range<usize>) -> io::Result<()> {
        let start = range.start - range.start % page_size();
        (start..range.end).step_by(page_size()).try_for_each(|offset| {
            let word = self.address().wrapping_add(offset);
            // SAFETY: the call reads and writes no memory, and every waiter allows for a stray wake.
            match unsafe { libc::syscall(libc::SYS_futex, word, libc::FUTEX_WAKE, 0) } {
                -1 => Err(io::Error::last_os_error()),
                _ => Ok(()),
            }
        })
    }

    /// Asks for transparent huge pages when memory is first touched.
    pub(super) fn prefer_huge(&self) -> io::Result<()> {
        self.advise(0..self.len(), libc::MADV_HUGEPAGE)
    }

    /// Asks that the pages to come be on a NUMA node, unless the thread has a policy of its own, as
    /// under `numactl`. It only affects speed, so a refusal is no error.
    pub(super) fn prefer_node(&self, node: Option<u32>) {
        const WORD_BITS: usize = libc::c_ulong::BITS as usize;
        /// The most that Linux supports.
        const MOST_NODES: usize = 1024;
        let Some(node) = node.map(|it| it as usize).filter(|&it| it < MOST_NODES) else { return };
        let mut mask = [0 as libc::c_ulong; MOST_NODES / WORD_BITS];
        mask[node / WORD_BITS] = 1 << (node % WORD_BITS);
        let (mut policy, none) = (libc::MPOL_DEFAULT, 0usize);
        // SAFETY: the first call writes only `policy`. The second reads one bit less of the mask than
        // it is told, and changes no byte of the range, which is this mapping's.
        let is_refused = unsafe {
            libc::syscall(libc::SYS_get_mempolicy, &raw mut policy, none, none, none, none);
            let (mode, mask) = (libc::MPOL_PREFERRED as usize, mask.as_ptr());
            let (address, len) = (self.address(), self.len());
            policy == libc::MPOL_DEFAULT
                && libc::syscall(libc::SYS_mbind, address, len, mode, mask, MOST_NODES + 1, none)
                    != 0
        };
        if is_refused {
            let error = io::Error::last_os_error();
            tracing::debug!("cannot put memory on NUMA node {node}: {error}");
        }
    }

    /// Moves `range` to transparent huge pages, also where the system gives none unasked.
    pub(super) fn collapse(&self, range: Range<usize>) -> io::Result<()> {
        self.advise(range, MADV_COLLAPSE)
    }

    pub(super) fn hide_from_children(&self) -> io::Result<()> {
        self.advise(0..self.len(), libc::MADV_DONTFORK)
    }

    /// Keeps the pages in memory. Returns whether the system allowed it.
    pub(super) fn lock(&self) -> bool {
        // SAFETY: the range is this mapping's, and locking changes no byte of it.
        unsafe { mm::mlock(self.address().cast(), self.len()) }.is_ok()
    }

    fn advise(&self, range: Range<usize>, advice: i32) -> io::Result<()> {
        assert!(range.start <= range.end && range.end <= self.len());
        let start = range.start - range.start % page_size();
        let address = self.address().wrapping_add(start).cast();
        // SAFETY: the range is this mapping's, and no advice given in this module changes a byte.
        match unsafe { libc::madvise(address, range.end - start, advice) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::fd::AsFd;
    use std::os::unix::fs::{FileExt, MetadataExt};

    use rustix::fs::{MemfdFlags, memfd_create};

    use super::*;

    #[test]
    fn an_old_kernel_fills_pages_too_and_reports_one_that_it_cannot() {
        let (file, page) =
            (File::from(memfd_create("test", MemfdFlags::CLOEXEC).unwrap()), page_size());
        file.set_len(4 * page as u64).unwrap();
        file.write_all_at(&[7], 0).unwrap();
        let mapping = Mapping::of_file(file.as_fd(), 5 * page).unwrap();

        mapping.populate_each(1..3 * page + 1).unwrap();
        assert!(512 * file.metadata().unwrap().blocks() >= 4 * page as u64);
        let mut first = [0];
        file.read_exact_at(&mut first, 0).unwrap();
        assert_eq!(first, [7]);
        // A store past the end of the file would raise SIGBUS, as one without a page does.
        assert!(mapping.populate_each(4 * page..5 * page).is_err());
    }
}
