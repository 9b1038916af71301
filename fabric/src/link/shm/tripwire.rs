//! Keeps a cross-memory write from whatever has its target's process id next.
//!
//! `process_vm_writev` goes by that id, and a writer can be stopped for any time between checking
//! that its peer lives and making the call. Only the kernel can act meanwhile. So the write's list of
//! sources lies where the kernel puts the first completion of an AIO context, which polls for the
//! peer's end. That completion overwrites the list with an address that the call refuses.
//!
//! `/proc/PID/mem` is bound to an address space and would need none of this, but it copies every page
//! twice.

#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::{io, ptr, thread};

const IOCB_CMD_POLL: u16 = 5;
const RING_MAGIC: u32 = 0xa10a_10a1;

/// Two `iovec`s.
pub(super) type Ranges = [[AtomicUsize; 2]; 2];

/// The start of the kernel's `aio_ring`, whose address is the context's id.
#[repr(C)]
struct Ring {
    counters: [AtomicU32; 4],
    magic: AtomicU32,
    features: [AtomicU32; 2],
    header_bytes: AtomicU32,
    first_completion: Ranges,
}

/// The kernel's `iocb`, which `libc` has only for glibc.
#[derive(Default)]
#[repr(C)]
struct Request {
    data: u64,
    key_and_flags: u64,
    opcode: u16,
    priority: i16,
    file: i32,
    events: u64,
    unused: [u64; 4],
}

/// The id of an AIO context.
#[derive(Debug)]
pub(super) struct Tripwire(usize);

impl Tripwire {
    /// It trips when the process of a pidfd exits, or `socket` is hung up, as by an `exec`.
    pub(super) fn new(process: BorrowedFd<'_>, socket: BorrowedFd<'_>) -> io::Result<Self> {
        let mut id = 0usize;
        // SAFETY: the kernel writes only `id`.
        checked(unsafe { libc::syscall(libc::SYS_io_setup, 2, &raw mut id) })?;
        let tripwire = Self(id);
        let Ring { magic, header_bytes, .. } = tripwire.ring();
        let layout = [magic, header_bytes].map(|word| word.load(Ordering::Relaxed));
        if layout != [RING_MAGIC, std::mem::offset_of!(Ring, first_completion) as u32] {
            return Err(io::ErrorKind::Unsupported.into());
        }
        for (file, events) in [(process, libc::POLLIN), (socket, libc::POLLHUP)] {
            let (opcode, file, events) = (IOCB_CMD_POLL, file.as_raw_fd(), events as u64);
            // A completion begins with `data`, which thus becomes the first source's address.
            let mut poll = Request { data: u64::MAX, opcode, file, events, ..Request::default() };
            // SAFETY: the list holds one request, which the kernel copies.
            checked(unsafe { libc::syscall(libc::SYS_io_submit, id, 1, &[&raw mut poll]) })?;
        }
        Ok(tripwire)
    }

    /// Where to list a write's sources. Filling them in undoes an earlier trip, so the writer must
    /// check for the peer's end afterwards.
    pub(super) fn sources(&self) -> &Ranges {
        &self.ring().first_completion
    }

    fn ring(&self) -> &Ring {
        // SAFETY: the context keeps at least a page mapped there, and every field is atomic.
        unsafe { &*ptr::with_exposed_provenance(self.0) }
    }
}

impl Drop for Tripwire {
    fn drop(&mut self) {
        let id = self.0;
        // SAFETY: nothing refers to the ring any more.
        let destroy = move || _ = unsafe { libc::syscall(libc::SYS_io_destroy, id) };
        // It sleeps for tens of milliseconds, which a worker's other sessions must not.
        if thread::Builder::new().spawn(destroy).is_err() {
            destroy();
        }
    }
}

fn checked(result: libc::c_long) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
