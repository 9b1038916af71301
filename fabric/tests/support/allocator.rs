//! The system's allocator, watched.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};

/// Tells a function the bytes of each allocation, and of each release as a negative number.
pub struct Watched(pub fn(isize));

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Watched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0(layout.size() as isize);
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        self.0(-(layout.size() as isize));
        // SAFETY: the caller's promise is passed on.
        unsafe { System.dealloc(address, layout) }
    }
}
