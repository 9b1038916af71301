//! Verbs objects that own their handles. Each keeps alive what it was made from.
//!
//! A forked child shares its parent's objects, so there they are neither used nor destroyed.

#![allow(unsafe_code)]

mod completion;
mod device;
mod events;
mod memory;
mod queue_pair;
mod receive_queue;
mod request;

use std::ffi::c_int;
use std::ptr::NonNull;
use std::{io, process};

#[cfg(feature = "verbs-dlopen")]
use rdma_mummy_sys as sys;
#[cfg(not(feature = "verbs-dlopen"))]
use rdma_sys as sys;

pub use completion::{Completion, CompletionChannel, CompletionQueue, Fault};
pub use device::{Device, PortState, ProtectionDomain};
pub use memory::{MemoryRegion, Pinned, Rights, reach};
pub use queue_pair::{NewQp, QpAddress, QpConfig, QpSettings, QueuePair, Receives};
pub use receive_queue::{ReceiveQueue, SharedReceiveQueue};
pub use request::{Opcode, Piece, Remote, WorkRequest};

/// Owns an object of libibverbs'. It must be declared before what the object was made from, so that it
/// is dropped first.
#[derive(derive_more::Debug)]
#[debug("{object:?}")]
struct Handle<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    made_by: u32,
}

// SAFETY: libibverbs allows calls on its objects from any thread, also at the same time.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// # Safety
    ///
    /// `object` must be null or just made, and `destroy` must be the function that ends it. Whatever is
    /// made from it must keep the handle alive.
    unsafe fn new(
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        Ok(Self { object: created(object)?, destroy, made_by: process::id() })
    }

    #[inline]
    fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }

    fn is_inherited(&self) -> bool {
        self.made_by != process::id()
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: the promise that was made to `new`.
            unsafe { (self.destroy)(self.as_ptr()) };
        }
    }
}

/// The handle that a call returned, or the reason that it returned none.
fn created<T>(handle: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(handle).ok_or_else(io::Error::last_os_error)
}

/// The outcome of a call that returns an error number, or -1 with the number in `errno`.
fn succeeded(status: i32) -> io::Result<()> {
    match status {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        errno => Err(io::Error::from_raw_os_error(errno.abs())),
    }
}
