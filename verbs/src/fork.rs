//! Makes `fork` safe for the caller's memory while it is pinned, on a kernel that does not.
//!
//! Before Linux 5.12 a fork makes pinned pages copy-on-write. If the parent then writes one, it moves
//! to a copy, and the NIC goes on using the old page. libibverbs prevents that by leaving registered
//! pages out of the child. But a buffer's first and last pages also hold its neighbours, such as the
//! allocator's lists or a stack, which only the kernel can copy at the very moment of the fork. So
//! these `pthread_atfork` handlers treat two kinds of page apart:
//!
//! ```text
//!              before the fork              in the child          when the NIC has let go
//! whole page   copy it, and keep it from    put the copy there
//!              the child
//! end page     let the child have it, and   swap it for a copy    take what the NIC has written
//!              hold it in a pipe                                  since from the pipe
//! ```
//!
//! The last step is only right if the CPU has left the buffer alone, as it does a daemon's window.
//! Of memory that the CPU works on meanwhile, only the [`whole_pages`] may be registered.
//!
//! A fork that runs no handlers leaves the parent right, and its child with none of these pages.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read};
use std::mem::{self, ManuallyDrop};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, Once};
use std::{hint, ptr};

use memmap2::MmapMut;
use procfs::FromRead;
use procfs::process::{MMPermissions, MemoryMap, MemoryMaps, VmFlags};
use rangemap::RangeSet;
use rustix::mm::{self, MprotectFlags, MremapFlags};
use rustix::param::page_size;
use rustix::pipe::{PipeFlags, pipe_with};

use crate::mutex::lock;

const LARGEST_PAGE_BYTES: usize = if cfg!(target_arch = "x86_64") { 4 << 10 } else { 64 << 10 };

static PINS: Mutex<Pins> =
    Mutex::new(Pins { buffers: BTreeMap::new(), added: 0, parts: Vec::new() });

thread_local! {
    /// The lock, from the first handler of a fork to the last.
    static HELD: Cell<Option<ManuallyDrop<MutexGuard<'static, Pins>>>> = const { Cell::new(None) };
}

/// The caller's memory that is pinned.
#[derive(Debug)]
pub struct Pins {
    /// By the number of their guard.
    buffers: BTreeMap<u64, Buffer>,
    added: u64,
    /// Their pages, during a fork.
    parts: Vec<Part>,
}

/// Keeps a buffer among the [`Pins`]. It is dropped when the NIC has let go, with those unlocked.
#[derive(Debug)]
pub struct ForkGuard(u64);

#[derive(Debug)]
struct Buffer {
    bytes: Range<usize>,
    is_written: bool,
    /// Whether it was added after a fork that another pin of its bytes has seen.
    follows_fork: bool,
    /// Its bytes in end pages, by address, once a fork has come.
    ends: BTreeMap<usize, HeldBytes>,
}

/// Bytes of a pinned page, wherever the process's own page may have gone.
#[derive(Debug)]
struct HeldBytes {
    /// It refers to the page, and so yields what is there when it is read.
    pipe: File,
    len: usize,
    /// What the process's own page held before another pin could write it, if one can. Only the bytes
    /// that differ from this are then taken.
    baseline: Option<Vec<u8>>,
}

/// Pages of one kind in one mapping.
#[derive(Debug)]
struct Part {
    pages: Range<usize>,
    is_end: bool,
    access: MprotectFlags,
    /// Whether the mapping was marked `MADV_DONTFORK`.
    was_hidden: bool,
    /// What takes their place in the child, unless it is meant to share them.
    copy: Option<MmapMut>,
}

/// The pages that hold nothing but `bytes`.
pub fn whole_pages(bytes: &Range<usize>) -> Range<usize> {
    let start = bytes.start.next_multiple_of(page_size()).min(bytes.end);
    start..start.max(bytes.end - bytes.end % page_size())
}

impl Pins {
    /// `None` if the kernel needs no help. No fork begins until the result is dropped.
    pub fn lock() -> Option<MutexGuard<'static, Self>> {
        static INSTALL: Once = Once::new();
        (!crate::keeps_pinned_pages()).then(|| {
            // SAFETY: the handlers are plain functions, and the child's does not allocate.
            INSTALL.call_once(|| unsafe {
                libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
            });
            lock(&PINS)
        })
    }

    /// # Safety
    ///
    /// `bytes` must stay readable while the guard lives. If they are written, they must stay writable
    /// too, and the CPU must leave alone those that are in end pages.
    pub unsafe fn add(&mut self, bytes: Range<usize>, is_written: bool) -> ForkGuard {
        self.added += 1;
        let mut follows_fork = false;
        for (&start, held) in self.buffers.values_mut().flat_map(|it| &mut it.ends) {
            if is_written && start < bytes.end && bytes.start < start + held.len {
                held.keep_baseline(start);
                follows_fork = true;
            }
        }
        let buffer = Buffer { bytes, is_written, follows_fork, ends: BTreeMap::new() };
        self.buffers.insert(self.added, buffer);
        ForkGuard(self.added)
    }

    fn prepare(&mut self) -> io::Result<()> {
        let smaps = std::fs::read("/proc/self/smaps")?;
        let mappings = MemoryMaps::from_read(String::from_utf8_lossy(&smaps).as_bytes());
        let mappings = mappings.map_err(io::Error::other)?;
        let (mut whole, mut ends) = (RangeSet::new(), BTreeSet::new());
        let page_at = |start: usize| start..start + page_size();
        for buffer in self.buffers.values_mut() {
            let (bytes, inner) = (buffer.bytes.clone(), whole_pages(&buffer.bytes));
            whole.extend(Some(inner.clone()).filter(|pages| !pages.is_empty()));
            for end in [bytes.start..inner.start, inner.end..bytes.end] {
                if end.is_empty() {
                    continue;
                }
                ends.insert(end.start - end.start % page_size());
                if buffer.is_written && !buffer.ends.contains_key(&end.start) {
                    let mut held = HeldBytes::new(end.clone())?;
                    if buffer.follows_fork {
                        held.keep_baseline(end.start);
                    }
                    buffer.ends.insert(end.start, held);
                }
            }
        }
        let ends = ends.into_iter().filter(|page| !whole.contains(page)).map(page_at);
        for (pages, is_end) in
            ends.map(|it| (it, true)).chain(whole.iter().map(|it| (it.clone(), false)))
        {
            for mapping in &mappings {
                let (start, end) = (mapping.address.0 as usize, mapping.address.1 as usize);
                let pages = pages.start.max(start)..pages.end.min(end);
                if !pages.is_empty() {
                    self.parts.push(Part::new(pages, is_end, mapping)?);
                }
            }
        }
        Ok(())
    }
}

impl Drop for ForkGuard {
    fn drop(&mut self) {
        let mut pins = lock(&PINS);
        for (address, mut held) in pins.buffers.remove(&self.0).into_iter().flat_map(|it| it.ends) {
            let mut now = vec![0; held.len];
            held.pipe.read_exact(&mut now).expect("the pipe was given this many bytes");
            let is_new = |&at: &usize| held.baseline.as_ref().is_none_or(|old| old[at] != now[at]);
            for offset in (0..now.len()).filter(is_new) {
                // SAFETY: the promise that was made to `add`.
                unsafe { pointer(address + offset).write(now[offset]) };
            }
        }
    }
}

impl HeldBytes {
    /// `bytes` lie in one page.
    fn new(bytes: Range<usize>) -> io::Result<Self> {
        let (pipe, input) = pipe_with(PipeFlags::CLOEXEC)?;
        let range = libc::iovec { iov_base: pointer(bytes.start).cast(), iov_len: bytes.len() };
        // SAFETY: the bytes are readable.
        let spliced = unsafe { libc::vmsplice(input.as_raw_fd(), &range, 1, 0) };
        match spliced == bytes.len() as isize {
            true => Ok(Self { pipe: pipe.into(), len: bytes.len(), baseline: None }),
            false => Err(io::Error::last_os_error()),
        }
    }

    fn keep_baseline(&mut self, start: usize) {
        // SAFETY: the bytes are writable, and none changes. Writing them first gives the process the
        // page that it will keep.
        let touch =
            |at| unsafe { AtomicU8::from_ptr(pointer(at)) }.fetch_add(hint::black_box(0), Relaxed);
        self.baseline.get_or_insert_with(|| (start..start + self.len).map(touch).collect());
    }
}

impl Part {
    fn new(pages: Range<usize>, is_end: bool, mapping: &MemoryMap) -> io::Result<Self> {
        let mut access = MprotectFlags::READ;
        access.set(MprotectFlags::WRITE, mapping.perms.contains(MMPermissions::WRITE));
        access.set(MprotectFlags::EXEC, mapping.perms.contains(MMPermissions::EXECUTE));
        let is_private = mapping.perms.contains(MMPermissions::PRIVATE | MMPermissions::READ);
        let copy = is_private.then(|| MmapMut::map_anon(pages.len())).transpose()?;
        let was_hidden = mapping.extension.vm_flags.contains(VmFlags::DC);
        let mut part = Self { pages, is_end, access, was_hidden, copy };
        if is_private && !is_end {
            part.fill_copy();
            // Zeros are better than a gap, which an earlier handler might map something into.
            let is_wiped = part.advise(libc::MADV_WIPEONFORK);
            part.advise(if is_wiped { libc::MADV_DOFORK } else { libc::MADV_DONTFORK });
        } else if !part.advise(libc::MADV_DOFORK) && was_hidden {
            // The child will not have the page to copy, as when it is a part of a huge one.
            part.is_end = false;
            part.fill_copy();
        }
        Ok(part)
    }

    fn fill_copy(&mut self) {
        if let Some(copy) = &mut self.copy {
            // SAFETY: the pages are mapped and readable, and the copy is as long.
            unsafe { pointer(self.pages.start).copy_to(copy.as_mut_ptr(), copy.len()) };
        }
    }

    fn advise(&self, advice: i32) -> bool {
        // SAFETY: advice about forks changes no byte of this process's memory.
        unsafe { libc::madvise(pointer(self.pages.start).cast(), self.pages.len(), advice) == 0 }
    }

    /// In the child, puts the copy in the place of the pages. Nothing may write an end page
    /// meanwhile, so this must not be running on one.
    #[inline(never)]
    fn replace(&mut self) {
        if self.is_end {
            self.fill_copy();
        }
        let Some(copy) = &mut self.copy else { return };
        let (from, len, to) = (copy.as_mut_ptr().cast(), copy.len(), pointer(self.pages.start));
        // SAFETY: the child has one thread, and the same bytes end up at the same addresses. The copy
        // is never unmapped from its old ones.
        unsafe {
            let _ = mm::mprotect(from, len, self.access);
            if mm::mremap_fixed(from, len, len, MremapFlags::MAYMOVE, to.cast()).is_err()
                && !self.is_end
            {
                // A fault is better than the zeros that may be there.
                let _ = mm::munmap(to.cast(), len);
            }
        }
    }
}

fn pointer(address: usize) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address)
}

extern "C" fn before_fork() {
    let mut pins = lock(&PINS);
    // What is not prepared stays as libibverbs has marked it, which is safe for the parent.
    let outcome = if pins.buffers.is_empty() { Ok(()) } else { pins.prepare() };
    if let Err(error) = outcome {
        tracing::warn!("a forked child faults if it uses pages that a NIC has pinned: {error}");
    }
    HELD.set(Some(ManuallyDrop::new(pins)));
}

extern "C" fn in_parent() {
    let Some(mut pins) = HELD.take().map(ManuallyDrop::into_inner) else { return };
    for part in pins.parts.drain(..) {
        part.advise(if part.was_hidden { libc::MADV_DONTFORK } else { libc::MADV_DOFORK });
        part.advise(libc::MADV_KEEPONFORK);
    }
}

extern "C" fn in_child() {
    let Some(mut pins) = HELD.take().map(ManuallyDrop::into_inner) else { return };
    // This takes the calls below off the end page of a buffer on this thread's stack.
    let padding = [0u8; LARGEST_PAGE_BYTES];
    hint::black_box(&padding);
    pins.parts.iter_mut().for_each(Part::replace);
    hint::black_box(&padding);
    // Not dropped, since the allocator may not be ready yet, and the copies have moved.
    mem::forget((mem::take(&mut pins.buffers), mem::take(&mut pins.parts)));
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A buffer that a fork has parted from its pinned page, which `pinned` stands for.
    fn parted(own: &mut [u8; 2], pinned: &mut [u8; 2]) -> ForkGuard {
        let range = |it: &mut [u8; 2]| it.as_mut_ptr().expose_provenance()..it.as_ptr().addr() + 2;
        let mut pins = lock(&PINS);
        // SAFETY: the test keeps the bytes for longer than the guard.
        let guard = unsafe { pins.add(range(own), true) };
        let held = HeldBytes::new(range(pinned)).unwrap();
        pins.buffers.get_mut(&guard.0).unwrap().ends.insert(range(own).start, held);
        guard
    }

    fn store(bytes: &mut [u8; 2], values: [u8; 2]) {
        *hint::black_box(bytes) = values;
    }

    #[test]
    fn a_partial_result_does_not_outlast_a_result_that_equals_the_input() {
        let (mut own, mut pinned) = (Box::new([1, 1]), Box::new([1, 1]));
        let guard = parted(&mut own, &mut pinned);
        store(&mut own, [7, 7]);
        store(&mut pinned, [1, 2]);
        drop(guard);
        assert_eq!(*hint::black_box(own), [1, 2]);
    }

    #[test]
    fn what_a_later_pin_has_written_stays() {
        let (mut own, mut pinned) = (Box::new([1, 1]), Box::new([1, 1]));
        let guard = parted(&mut own, &mut pinned);
        store(&mut own, [7, 1]);
        let start = own.as_mut_ptr().expose_provenance();
        // SAFETY: as above.
        let later = unsafe { lock(&PINS).add(start..start + 2, true) };
        store(&mut own, [7, 9]);
        drop((later, guard));
        assert_eq!(*hint::black_box(own), [1, 9]);
    }
}
