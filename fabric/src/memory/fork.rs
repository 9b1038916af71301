//! Gives a forked child private memory in place of every shared mapping.
//!
//! A private mapping of the same file would stop the child's writes, but would show it the parent's
//! later ones. So the parent copies the pool's blocks just before the fork, and the child moves that
//! snapshot to their address. Rings and peers' regions become zeros. The parent's own mappings are not
//! touched, so they keep their huge pages, their locks and their registrations with a NIC.
//!
//! The parent keeps a snapshot until it next uses the pool, and rewrites only the pages that have
//! changed. Children that are forked in a row, as a data loader's are, therefore share one copy.
//!
//! A raw `clone` or `_Fork` runs no handlers, so between forks the mappings are marked
//! `MADV_DONTFORK`, and such a child faults if it touches them. The mark is lifted for a fork that
//! does run handlers, or another library's handler could map something into the gap before ours runs.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeMap;
use std::mem::{self, ManuallyDrop};
use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, Once};

use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};
use rustix::param::page_size;

use super::limits;
use super::mapping::{Mapping, explain};
use crate::{Result, lock};

/// No other lock is taken under this one, since a fork takes them in an order of its own.
static SHARED: Mutex<Shared> = Mutex::new(Shared::new());
static HAS_SNAPSHOTS: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The lock, held across a fork so that the child finds the tables whole. With no destructor it
    /// can also be reached in an `atexit` handler.
    static HELD: Cell<Option<ManuallyDrop<MutexGuard<'static, Shared>>>> = const { Cell::new(None) };
}

/// Each table goes by first address.
struct Shared {
    /// The length of each shared mapping.
    mappings: BTreeMap<usize, usize>,
    /// The length of each block in them whose bytes a child inherits.
    blocks: BTreeMap<usize, usize>,
    snapshots: BTreeMap<usize, Result<Mapping>>,
}

impl Shared {
    const fn new() -> Self {
        Self { mappings: BTreeMap::new(), blocks: BTreeMap::new(), snapshots: BTreeMap::new() }
    }
}

/// Frees the copy of the pool that the last fork made. Whoever uses the pool calls this.
#[inline]
pub fn discard_snapshots() {
    #[cold]
    fn discard() {
        let mut shared = lock(&SHARED);
        let snapshots = mem::take(&mut shared.snapshots);
        HAS_SNAPSHOTS.store(false, Ordering::Relaxed);
        drop((shared, snapshots));
    }
    if HAS_SNAPSHOTS.load(Ordering::Relaxed) {
        discard();
    }
}

pub(super) fn add_mapping(address: *mut u8, len: usize) {
    static INSTALL: Once = Once::new();
    // SAFETY: the handlers are plain functions, and the child's makes only system calls.
    INSTALL.call_once(|| unsafe {
        libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
    });
    let mut shared = lock(&SHARED);
    shared.mappings.insert(address.expose_provenance(), len);
    set_inherited(address.addr(), len, false);
}

/// Must come before the memory is unmapped.
pub(super) fn remove_mapping(address: *mut u8) {
    let mut shared = lock(&SHARED);
    shared.mappings.remove(&address.addr());
    shared.snapshots.remove(&address.addr());
}

pub(super) fn add_block(address: *mut u8, len: usize) {
    discard_snapshots();
    lock(&SHARED).blocks.insert(address.addr(), len);
}

/// Must come before the pool can hand the block out again.
pub(super) fn remove_block(address: *mut u8) {
    discard_snapshots();
    lock(&SHARED).blocks.remove(&address.addr());
}

/// Says whether a child gets the mapping. A refusal leaves only the handlers to protect it.
fn set_inherited(start: usize, len: usize, is_inherited: bool) {
    let advice = if is_inherited { Advice::LinuxDoFork } else { Advice::LinuxDontFork };
    // SAFETY: the advice changes no byte of this process's memory.
    let _ = unsafe { mm::madvise(ptr::with_exposed_provenance_mut(start), len, advice) };
}

extern "C" fn before_fork() {
    let mut shared = lock(&SHARED);
    let Shared { mappings, blocks, snapshots } = &mut *shared;
    for (&start, &len) in &*mappings {
        set_inherited(start, len, true);
        let blocks =
            blocks.range(start..start + len).map(|(&at, &len)| at - start..at - start + len);
        if blocks.clone().next().is_some() {
            let earlier = snapshots.remove(&start).and_then(Result::ok);
            snapshots.insert(start, snapshot(start, len, blocks, earlier));
            HAS_SNAPSHOTS.store(true, Ordering::Relaxed);
        }
    }
    HELD.set(Some(ManuallyDrop::new(shared)));
}

/// A private copy of `blocks`, which are offsets in the mapping of `len` bytes at `start`.
fn snapshot(
    start: usize,
    len: usize,
    blocks: impl Iterator<Item = Range<usize>> + Clone,
    earlier: Option<Mapping>,
) -> Result<Mapping> {
    let is_new = earlier.is_none();
    let copy = match earlier {
        Some(copy) => copy,
        None => {
            let bytes = blocks.clone().map(|block| block.len()).sum();
            limits::check_memory(bytes)?;
            let copy = explain(Mapping::anonymous(len), "cannot map memory")?;
            if bytes > len / 2 {
                // It only makes the copying quicker.
                let _ = copy.prefer_huge();
            }
            copy
        }
    };
    let step = if is_new { len } else { page_size() };
    for block in blocks {
        for offset in block.clone().step_by(step) {
            let (from, bytes) =
                (ptr::with_exposed_provenance(start + offset), step.min(block.end - offset));
            // SAFETY: the bytes lie in both mappings, and the lock keeps the shared one mapped. A block
            // that is being written meanwhile is torn, as ordinary memory would be.
            unsafe {
                let to = copy.address().add(offset).cast();
                if is_new || libc::memcmp(to, from, bytes) != 0 {
                    libc::memcpy(to, from, bytes);
                }
            }
        }
    }
    Ok(copy)
}

extern "C" fn in_parent() {
    let Some(shared) = HELD.take().map(ManuallyDrop::into_inner) else { return };
    shared.mappings.iter().for_each(|(&start, &len)| set_inherited(start, len, false));
    let failure = shared.snapshots.values().find_map(|it| it.as_ref().err().cloned());
    drop(shared);
    if let Some(error) = failure {
        tracing::warn!(
            "a forked child has no copy of pool memory, and faults if it uses it: {error}"
        );
    }
}

extern "C" fn in_child() {
    let Some(mut shared) = HELD.take().map(ManuallyDrop::into_inner) else { return };
    // Not dropped, since the allocator may not be ready yet, and the snapshots are about to move.
    let inherited = ManuallyDrop::new(mem::replace(&mut *shared, Shared::new()));
    HAS_SNAPSHOTS.store(false, Ordering::Relaxed);
    for (&start, &len) in &inherited.mappings {
        let address = ptr::with_exposed_provenance_mut(start);
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: each call replaces a whole mapping of this module's table, in a process with one
        // thread. Its owner still has the same addresses to use and to unmap.
        unsafe {
            let blank = |access| mm::mmap_anonymous(address, len, access, flags).is_ok();
            let is_usable = match inherited.snapshots.get(&start) {
                Some(Ok(copy)) => {
                    mm::mremap_fixed(copy.address().cast(), len, len, MremapFlags::MAYMOVE, address)
                        .is_ok()
                }
                Some(Err(_)) => false,
                None => blank(ProtFlags::READ | ProtFlags::WRITE),
            };
            // A fault is better than wrong values, and no child is better than one that writes through.
            if !is_usable && !blank(ProtFlags::empty()) {
                libc::abort();
            }
        }
    }
}
