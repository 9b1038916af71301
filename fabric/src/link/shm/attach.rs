//! Lets a daemon read and write its host's ordinary memory, by Linux's cross-memory attach.
//!
//! The two must be processes of one user, whom the kernel allows to trace each other anyway.
//!
//! When a call fails, its memory goes back to the program, and cannot be quarantined as pool memory
//! is. So the host must shut out a daemon that has checked the remote key and was then stopped. It
//! can, because the list of ranges that the daemon gives the kernel lies in shared memory:
//!
//! ```text
//! daemon                                    host, when a call has failed
//!   fills in the ranges                       retracts the key
//!   announces the write                       sees no write announced: done
//!   checks that the key is not retracted      or else empties the ranges
//!   process_vm_writev, which reads the        and waits while that write is announced
//!     ranges, copies, and as the last           and its thread is running
//!     range clears the announcement
//! ```
//!
//! No signal stops a thread inside that system call. So a thread that is stopped has either finished
//! it, or will find the ranges empty. The kernel unpins each range's pages before the next, and that
//! orders the data before the cleared announcement on Arm too.
//!
//! A host that dies cannot empty the ranges, so a [`Tripwire`] stops the write instead.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, fence};
use std::{fs, io};

use outrigger_core::copy;
use outrigger_core::link::LinkError;
use outrigger_core::memory::View;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, geteuid, getpid, pidfd_open};
use rustix::thread::gettid;

use super::arena::Arena;
use super::tripwire::{Ranges, Tripwire};
use crate::timeouts::SHORTEST_BACKOFF;

/// A write is cancelled whichever call has failed, so it is tried this often.
const ATTEMPTS: usize = 3;

/// One end's access to the other's memory, as both see it.
#[derive(Debug)]
#[repr(C)]
pub(super) struct AttachState {
    /// The write that may be under way: a serial number, and below it the thread's id. Or 0.
    announced: AtomicU64,
    /// Where the other end has mapped that word.
    announced_address: AtomicUsize,
    /// The window's bytes, and that word.
    ranges: Ranges,
    /// Not 0 while this end expects the kernel to let it in.
    is_able: AtomicU32,
}

#[derive(Debug)]
pub(super) struct Attachment {
    arena: Arc<Arena>,
    peer: libc::pid_t,
    /// A pidfd, since the id is the peer's only while that lives.
    pub(super) process: OwnedFd,
    /// Made at the first write, so that a host has none.
    tripwire: Option<Tripwire>,
    /// A descriptor to give up, so that a call can be failed even for want of descriptors.
    spare: Option<OwnedFd>,
    serial: u32,
    bounce: Vec<u8>,
}

impl Attachment {
    /// `None` unless the other end of `socket` is this user's, and its threads can be looked up.
    pub(super) fn new(
        arena: &Arc<Arena>,
        socket: BorrowedFd<'_>,
        segment_bytes: usize,
    ) -> Option<Self> {
        let peer = crate::socket::credentials(socket).ok()?;
        let has_own_proc = fs::read_link("/proc/self").ok()? == Path::new(&getpid().to_string());
        let is_visible = has_own_proc && Path::new(&format!("/proc/{}/task", peer.pid)).exists();
        let pid =
            Pid::from_raw(peer.pid).filter(|_| is_visible && peer.uid == geteuid().as_raw())?;
        let process = pidfd_open(pid, PidfdFlags::empty()).ok()?;
        let (spare, theirs) = (process.try_clone().ok(), &arena.theirs().attach);
        theirs.announced_address.store(theirs.announced.as_ptr().expose_provenance(), SeqCst);
        arena.ours().attach.is_able.store(1, SeqCst);
        let (arena, peer) = (Arc::clone(arena), peer.pid);
        // Reserved now so that no call allocates. Its pages cost nothing until they are used.
        let bounce = Vec::with_capacity(segment_bytes + copy::PAGE_BYTES);
        Some(Self { arena, peer, process, tripwire: None, spare, serial: 0, bounce })
    }

    pub(super) fn is_able(&self) -> bool {
        self.arena.ours().attach.is_able.load(Relaxed) != 0
    }

    pub(super) fn is_peer_able(&self) -> bool {
        self.arena.theirs().attach.is_able.load(Relaxed) != 0
    }

    /// Fills `into` from the peer's `address`, if `check` then finds its window still open. Returns
    /// false if the kernel refuses. `socket` is the one that this was made from.
    ///
    /// # Safety
    ///
    /// `into` is writable.
    pub(super) unsafe fn read(
        &self,
        address: usize,
        into: View,
        socket: BorrowedFd<'_>,
        check: impl Fn() -> Result<(), LinkError>,
    ) -> Result<bool, LinkError> {
        let [local, remote] =
            [into.address.expose_provenance(), address].map(|at| range(at, into.len()));
        // SAFETY: the kernel checks the remote range, and the caller vouches for the local one.
        let copied = unsafe { libc::process_vm_readv(self.peer, &local, 1, &remote, 1, 0) };
        fence(SeqCst);
        self.check_connected(socket).and_then(|()| check())?;
        Ok(copied == into.len() as isize || self.give_up())
    }

    /// Writes `from` at the peer's `address`, if `check` finds its window still open. Returns false if
    /// the kernel refuses. `socket` is the one that this was made from.
    ///
    /// # Safety
    ///
    /// `from` is readable.
    pub(super) unsafe fn write(
        &mut self,
        address: usize,
        from: View,
        socket: BorrowedFd<'_>,
        check: impl Fn() -> Result<(), LinkError>,
    ) -> Result<bool, LinkError> {
        if self.tripwire.is_none() {
            self.tripwire = Tripwire::new(self.process.as_fd(), socket).ok();
        }
        let Some(sources) = self.tripwire.as_ref().map(Tripwire::sources) else {
            return Ok(self.give_up());
        };
        let (mut source, len, zero) = (from.address, from.len(), &0u64);
        // The kernel copies with the same instruction as `memcpy`.
        if copy::is_slow_in_memcpy(source.addr(), address, len) {
            self.bounce.resize(self.bounce.len().max(len + copy::PAGE_BYTES), 0);
            let skipped = address.wrapping_sub(self.bounce.as_ptr().addr()) % copy::PAGE_BYTES;
            source = self.bounce[skipped..].as_mut_ptr();
            // SAFETY: the buffer has room for `len` bytes after any part of a page.
            unsafe { copy::bytes(from.address, source, len) };
        }
        let local =
            [source.expose_provenance(), len, std::ptr::from_ref(zero).expose_provenance(), 8];
        let state = &self.arena.ours().attach;
        for _ in 0..ATTEMPTS {
            fill(sources, local);
            fill(&state.ranges, [address, len, state.announced_address.load(SeqCst), 8]);
            self.serial = self.serial.wrapping_add(1);
            state
                .announced
                .store(u64::from(self.serial) << 32 | gettid().as_raw_pid() as u64, SeqCst);
            fence(SeqCst);
            // SAFETY: each list is laid out as two `iovec`s. The peer may change the second, but that
            // names only its own memory.
            let copied = self.check_connected(socket).and_then(|()| check()).map(|()| unsafe {
                libc::process_vm_writev(
                    self.peer,
                    sources.as_ptr().cast(),
                    2,
                    state.ranges.as_ptr().cast(),
                    2,
                    0,
                )
            });
            state.announced.store(0, SeqCst);
            if copied? == len as isize + 8 {
                return Ok(true);
            }
        }
        self.check_connected(socket).and_then(|()| check()).map(|()| self.give_up())
    }

    /// Returns once the peer cannot write by any key that was retracted before. That takes at most
    /// the rest of one segment's copy.
    pub(super) fn cancel_write(&mut self) {
        let state = &self.arena.theirs().attach;
        fence(SeqCst);
        let write = state.announced.load(SeqCst);
        if write == 0 {
            return;
        }
        state.ranges.iter().rev().for_each(|[_, len]| len.store(0, SeqCst));
        self.spare = None;
        while state.announced.load(SeqCst) == write && self.may_be_writing(write as u32) {
            std::thread::sleep(SHORTEST_BACKOFF);
        }
        self.spare = self.process.try_clone().ok();
    }

    fn may_be_writing(&self, thread: u32) -> bool {
        let read = |file| fs::read_to_string(format!("/proc/{}/task/{thread}/{file}", self.peer));
        let stat = match read("stat") {
            Ok(stat) => stat,
            Err(error) => return error.kind() != io::ErrorKind::NotFound,
        };
        let is_in_another_call = |line: String| {
            let number = line.split(' ').next().and_then(|it| it.parse::<libc::c_long>().ok());
            number.is_some_and(|number| number != libc::SYS_process_vm_writev)
        };
        match stat.rsplit_once(") ").and_then(|(_, rest)| rest.chars().next()) {
            Some('T' | 't' | 'Z' | 'X') => false,
            // It may be frozen, or waiting for a page of the window.
            Some('S' | 'D') => !read("syscall").is_ok_and(is_in_another_call),
            _ => self.check_alive().is_ok(),
        }
    }

    fn check_alive(&self) -> Result<(), LinkError> {
        check_quiet(&mut [PollFd::new(&self.process, PollFlags::IN)])
    }

    /// Looks for all that the tripwire does. A host that has called `exec` keeps its process id, but not
    /// its socket.
    fn check_connected(&self, socket: BorrowedFd<'_>) -> Result<(), LinkError> {
        let exit = PollFd::new(&self.process, PollFlags::IN);
        check_quiet(&mut [exit, PollFd::new(&socket, PollFlags::HUP)])
    }

    /// Yama, a seccomp filter, `fs.aio-max-nr` or a device's memory can be the cause. Returns false.
    #[cold]
    fn give_up(&self) -> bool {
        tracing::info!("the kernel refuses cross-memory attach, so the host will copy its memory");
        self.arena.ours().attach.is_able.store(0, Relaxed);
        false
    }
}

fn check_quiet(ends: &mut [PollFd<'_>]) -> Result<(), LinkError> {
    let has_ended = poll(ends, Some(&Timespec::default())).is_ok_and(|ready| ready > 0);
    if has_ended { Err(LinkError::Closed) } else { Ok(()) }
}

fn fill(ranges: &Ranges, words: [usize; 4]) {
    ranges.as_flattened().iter().zip(words).for_each(|(word, value)| word.store(value, Relaxed));
}

fn range(address: usize, len: usize) -> libc::iovec {
    libc::iovec { iov_base: std::ptr::with_exposed_provenance_mut(address), iov_len: len }
}
