//! Finds the largest pages that the system will give a region.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fmt, fs, io};

use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, fstatfs};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};

use super::limits;
use super::mapping::{Mapping, explain, sealed_file};
use crate::Result;
use crate::socket::Uninherited;

/// What a region's file is called in `/proc/PID/maps`.
const FILE_NAME: &str = "outrigger-region";

/// A large region is filled in steps of this size, with a new look at the free memory before each,
/// since the other ranks of a machine often allocate at the same moment.
const STEP_BYTES: usize = 128 << 20;

const TRANSPARENT: &str = "/sys/kernel/mm/transparent_hugepage";

/// The sizes of reserved huge page that the kernel supports, largest first.
static HUGE_SIZES: LazyLock<Vec<usize>> = LazyLock::new(|| {
    let size = |entry: fs::DirEntry| {
        let name = entry.file_name();
        let kib = name.to_str()?.strip_prefix("hugepages-")?.strip_suffix("kB")?;
        kib.parse::<usize>().ok()?.checked_mul(1024)
    };
    let folders = fs::read_dir("/sys/kernel/mm/hugepages").into_iter().flatten().flatten();
    let mut sizes: Vec<_> = folders.filter_map(size).collect();
    sizes.sort_by(|a, b| b.cmp(a));
    sizes
});

static TRANSPARENT_SIZE: LazyLock<Option<usize>> = LazyLock::new(|| {
    fs::read_to_string(format!("{TRANSPARENT}/hpage_pmd_size")).ok()?.trim().parse().ok()
});

/// The kind of page behind a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pages {
    /// Huge pages that the operator reserved (hugetlb).
    Huge,
    /// Transparent huge pages, but for a tail that fills none.
    Transparent,
    /// The system's base pages.
    Plain,
}

impl fmt::Display for Pages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Huge => "reserved huge pages",
            Self::Transparent => "transparent huge pages",
            Self::Plain => "plain pages",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sharing {
    Shared,
    Local,
}

#[derive(Debug)]
pub(super) struct Backing {
    pub(super) mapping: Mapping,
    /// A forked child that had it would keep the memory from being freed.
    pub(super) file: Option<Uninherited<OwnedFd>>,
    pub(super) pages: Pages,
    pub(super) pinned: bool,
}

impl Backing {
    /// At least `len` zero bytes, with every page present.
    pub(super) fn new(len: usize, sharing: Sharing, node: Option<u32>) -> Result<Self> {
        let mut sizes = HUGE_SIZES.iter().copied().filter(|&size| suits(size, len));
        if let Some(backing) = sizes.find_map(|size| Self::reserved(len, size, sharing, node)) {
            return Ok(backing);
        }
        let backing = Self::ordinary(len, sharing, node)?;
        backing.log_fallback();
        Ok(backing)
    }

    /// The memory of another process's region, whose sealed file holds `len` bytes.
    pub(super) fn of_peer(file: OwnedFd, len: usize) -> io::Result<Self> {
        let reserved = fstatfs(&file)?.f_type == libc::HUGETLBFS_MAGIC;
        let (mapping, pages) = match reserved {
            true => (Mapping::of_file(file.as_fd(), len)?, Pages::Huge),
            false => (Mapping::of_file_aligned(file.as_fd(), len)?, Pages::Plain),
        };
        // Lets the owner's transparent huge pages be mapped whole. Without it they still work.
        let _ = mapping.prefer_huge();
        // The file only serves to pass the region on, which is not worth the last descriptors.
        let plenty = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 2;
        let file = Some(file).filter(|file| (file.as_raw_fd() as u64) < plenty);
        Ok(Self { mapping, file: file.map(uninherited), pages, pinned: reserved })
    }

    fn reserved(
        len: usize,
        page_bytes: usize,
        sharing: Sharing,
        node: Option<u32>,
    ) -> Option<Self> {
        let len = len.checked_next_multiple_of(page_bytes)?;
        let (mapping, file) = match sharing {
            Sharing::Local => (Mapping::anonymous_huge(len, page_bytes).ok()?, None),
            Sharing::Shared => {
                let size = MemfdFlags::from_bits_retain(page_bytes.ilog2() << libc::MFD_HUGE_SHIFT);
                let file = sealed_file(FILE_NAME, len, MemfdFlags::HUGETLB | size).ok()?;
                let mapping = Mapping::of_file(file.as_fd(), len).ok()?;
                // A cgroup may still refuse pages that the mapping has reserved.
                fallocate(&file, FallocateFlags::empty(), 0, len as u64).ok()?;
                (mapping, Some(file))
            }
        };
        mapping.prefer_node(node);
        mapping.populate(0..len).ok()?;
        // The kernel never swaps these pages, so they need no lock and `ulimit -l` does not apply.
        Some(Self { mapping, file: file.map(uninherited), pages: Pages::Huge, pinned: true })
    }

    fn ordinary(len: usize, sharing: Sharing, node: Option<u32>) -> Result<Self> {
        limits::check_memory(len)?;
        let len = len.max(1).next_multiple_of(page_size());
        let file = match sharing {
            Sharing::Shared => Some(sealed_file(FILE_NAME, len, MemfdFlags::empty())?),
            Sharing::Local => None,
        };
        let mapping = match &file {
            Some(file) => Mapping::of_file_aligned(file.as_fd(), len),
            None => Mapping::anonymous(len),
        };
        let mapping = explain(mapping, "cannot map memory")?;
        mapping.prefer_node(node);
        let pages = fill(&mapping, sharing)?;
        let pinned = mapping.lock();
        Ok(Self { mapping, file: file.map(uninherited), pages, pinned })
    }

    /// Says once in a process's life what it lacks, and how to provide it.
    fn log_fallback(&self) {
        static SAID_PAGES: AtomicBool = AtomicBool::new(false);
        static SAID_UNPINNED: AtomicBool = AtomicBool::new(false);
        let (bytes, pages) = (self.mapping.len(), self.pages);
        if HUGE_SIZES.iter().any(|&size| suits(size, bytes))
            && !SAID_PAGES.swap(true, Ordering::Relaxed)
        {
            tracing::info!(
                "too few reserved huge pages are free for a region of {bytes} bytes, so it is on \
                 {pages}; reserve some with `sysctl vm.nr_hugepages=N`"
            );
        }
        if !self.pinned && !SAID_UNPINNED.swap(true, Ordering::Relaxed) {
            let limit = getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX);
            tracing::info!(
                "a region of {bytes} bytes is not pinned, since locked memory is limited to \
                 {limit} bytes; raise `ulimit -l`"
            );
        }
    }
}

fn uninherited(file: OwnedFd) -> Uninherited<OwnedFd> {
    Uninherited::new(file.as_raw_fd(), file)
}

/// Whether rounding `len` up to pages of this size adds at most a quarter.
fn suits(page_bytes: usize, len: usize) -> bool {
    len > 0 && len.wrapping_neg() % page_bytes <= len / 4
}

/// The size of a transparent huge page, if `len` fills one.
pub(super) fn transparent_bytes(len: usize) -> Option<usize> {
    TRANSPARENT_SIZE.filter(|&size| size <= len)
}

/// Puts pages behind all of a new mapping, transparent huge ones if it can.
fn fill(mapping: &Mapping, sharing: Sharing) -> Result<Pages> {
    let len = mapping.len();
    let huge_bytes = transparent_bytes(len).filter(|_| mapping.prefer_huge().is_ok());
    let step = STEP_BYTES.max(huge_bytes.unwrap_or(0));
    let mut all_huge = huge_bytes.is_some();
    for start in (0..len).step_by(step) {
        if start > 0 {
            limits::check_memory(len - start)?;
        }
        let end = len.min(start + step);
        if let Some(size) = huge_bytes {
            let whole = start..end - end % size;
            // The kernel collapses no empty range, and one page in each leaves it little to copy.
            let seeded =
                whole.clone().step_by(size).try_for_each(|at| mapping.populate(at..at + 1));
            all_huge &= match seeded.and_then(|()| mapping.collapse(whole)) {
                Err(error) if error.raw_os_error() == Some(libc::EINVAL) => follows_advice(sharing),
                result => result.is_ok(),
            };
        }
        explain(mapping.populate(start..end), "cannot fill memory")?;
    }
    Ok(if all_huge { Pages::Transparent } else { Pages::Plain })
}

/// Whether a kernel too old to collapse on request gives transparent huge pages when advised to.
fn follows_advice(sharing: Sharing) -> bool {
    let setting = if sharing == Sharing::Shared { "shmem_enabled" } else { "enabled" };
    let allowed = !rustix::thread::transparent_huge_pages_are_disabled().unwrap_or(false);
    fs::read_to_string(format!("{TRANSPARENT}/{setting}"))
        .is_ok_and(|choice| allowed && !choice.contains("[never]") && !choice.contains("[deny]"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_huge_page_is_not_spent_on_a_region_that_would_waste_it() {
        const MIB: usize = 1 << 20;
        for len in [2 * MIB, 2 * MIB - 1, 8 * MIB + 1] {
            assert!(suits(2 * MIB, len), "{len}");
        }
        for len in [0, 1, MIB, 2 * MIB + 1] {
            assert!(!suits(2 * MIB, len), "{len}");
        }
        assert!(!suits(512 * MIB, 64 * MIB));
    }
}
