//! The caller's own memory as a region.
//!
//! It has no file, so no other process can map it, and devices are made to let go of it when the
//! registration ends. Nothing that a peer does or fails to do can therefore delay its return.

#![allow(unsafe_code)]

use std::fmt;
use std::sync::{Arc, Mutex};

use outrigger_core::memory::{Span, View};
use rustix::param::page_size;

use crate::link::verbs;
use crate::memory::{ProcessState, Region};
use crate::{Error, ErrorKind, Result};

/// The caller's own long-lived memory, made known to the library so that a NIC reads and writes it
/// between hosts with no copy, and without pinning it for each call. Calls use it through
/// `Foreign::registered`.
///
/// It works with every communicator of the process. Each RDMA device pins it when a call first
/// needs that, and has let go by the time that this is dropped. Unlike a `Buffer` it is never
/// mapped by another process: on one host and over TCP it moves like any slice, and a failed call
/// always gives it back.
pub struct Registration {
    process: &'static ProcessState,
    region: Arc<Region>,
    /// Never locked. The mutex only lets threads share an owner that is not `Sync`.
    owner: Option<Mutex<Box<dyn Send>>>,
}

impl Registration {
    /// Registers `bytes` bytes at `address`. `owner` is dropped, on any thread, when this is.
    ///
    /// # Safety
    ///
    /// The memory must stay readable and writable while `owner` lives, and must not be unmapped,
    /// remapped or discarded (`MADV_DONTNEED`) meanwhile: a NIC would go on using the old pages.
    pub unsafe fn new(address: *mut u8, bytes: usize, owner: impl Send + 'static) -> Result<Self> {
        check_range(address, bytes).map_err(|cause| {
            Error::new(ErrorKind::InvalidArgument, cause)
                .during(format_args!("cannot register {bytes} bytes at {address:p}"))
        })?;
        // SAFETY: the caller's promise is the same.
        Ok(unsafe { Self::unchecked(address, bytes, true, owner) })
    }

    /// # Safety
    ///
    /// As for [`Registration::new`], but the memory need be writable only if it `is_writable`.
    pub(crate) unsafe fn unchecked(
        address: *mut u8,
        bytes: usize,
        is_writable: bool,
        owner: impl Send + 'static,
    ) -> Self {
        Self {
            process: ProcessState::current(),
            region: Region::of_caller(address, bytes, is_writable),
            owner: Some(Mutex::new(Box::new(owner))),
        }
    }

    /// All of it, which in a forked child is private memory. It must outlive every use of the view.
    #[doc(hidden)]
    #[inline]
    pub fn view(&self) -> View {
        let view = self.region.view();
        match self.process.is_current() {
            true => view,
            false => View { span: Span::private(view.address, view.len()), ..view },
        }
    }

    /// Drops it, and says if a device would not let go. The owner is then never dropped.
    pub fn end(mut self) -> Result<()> {
        self.revoke()
    }

    fn revoke(&mut self) -> Result<()> {
        let Some(owner) = self.owner.take() else { return Ok(()) };
        // In a forked child the devices hold the parent's pages, not this process's copies.
        if self.process.is_current() {
            self.region.retire();
            if !verbs::revoke(self.region.id()) {
                std::mem::forget(owner);
                let cause = "an RDMA device would not let go of registered memory; never reuse it";
                return Err(Error::new(ErrorKind::System, cause));
            }
        }
        Ok(())
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Err(error) = self.revoke() {
            tracing::warn!("{error}");
        }
    }
}

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let View { address, span } = self.view();
        f.debug_struct("Registration").field("address", &address).field("bytes", &span.len).finish()
    }
}

fn check_range(address: *mut u8, len: usize) -> Result<(), &'static str> {
    if address.is_null() {
        return Err("the address is null");
    } else if len == 0 {
        return Err("the range is empty");
    } else if address.addr().checked_add(len).is_none_or(|end| isize::try_from(end).is_err()) {
        return Err("the range overflows the address space");
    }
    // `msync` would find holes in one call, but valgrind takes that for a read of the whole pages.
    let (mut states, end) = ([0; 4096], address.addr() + len);
    let stride = states.len() * page_size();
    for start in (address.addr() / page_size() * page_size()..end).step_by(stride) {
        let (first, bytes) = (address.with_addr(start).cast(), stride.min(end - start));
        // SAFETY: it touches no byte of the range, and `states` has one for each page.
        let has_failed = unsafe { libc::mincore(first, bytes, states.as_mut_ptr()) } != 0;
        if has_failed && std::io::Error::last_os_error().raw_os_error() == Some(libc::ENOMEM) {
            return Err("some of the range is not mapped");
        }
    }
    Ok(())
}
