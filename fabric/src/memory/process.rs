//! What a process knows of its memory. A forked child starts afresh: it has only private copies of
//! the shared regions, and a lock may have been held by a thread that the child does not have.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::sync::{Mutex, MutexGuard, Weak};

use outrigger_core::memory::RegionId;

use super::Region;
use super::pool::PoolState;
use crate::lock;

static CURRENT: AtomicPtr<ProcessState> = AtomicPtr::new(ptr::null_mut());

/// A number that differs in a forked child from what its parent saw.
#[inline]
pub fn fork_count() -> u64 {
    // No state is ever freed, so a child's has an address that no ancestor's had.
    ptr::from_ref(ProcessState::current()).addr() as u64
}

#[derive(Debug, Default)]
pub(crate) struct ProcessState {
    regions: Mutex<BTreeMap<RegionId, Weak<Region>>>,
    pool: Mutex<PoolState>,
}

impl ProcessState {
    #[inline]
    pub(crate) fn current() -> &'static Self {
        loop {
            // SAFETY: the pointer is null or comes from a box that is never freed.
            match unsafe { CURRENT.load(Ordering::Acquire).as_ref() } {
                Some(process) => return process,
                None => Self::install(),
            }
        }
    }

    /// False in a child that inherited this from its parent.
    #[inline]
    pub(crate) fn is_current(&self) -> bool {
        ptr::eq(self, CURRENT.load(Ordering::Relaxed))
    }

    pub(super) fn regions(&self) -> MutexGuard<'_, BTreeMap<RegionId, Weak<Region>>> {
        lock(&self.regions)
    }

    pub(super) fn pool(&self) -> MutexGuard<'_, PoolState> {
        lock(&self.pool)
    }

    #[cold]
    fn install() {
        extern "C" fn forget_parent() {
            CURRENT.store(ptr::null_mut(), Ordering::Relaxed);
        }
        // Not a `Once`, which a fork could leave locked. Registering twice does no harm.
        static WATCHES_FORKS: AtomicBool = AtomicBool::new(false);
        if !WATCHES_FORKS.load(Ordering::Acquire) {
            // SAFETY: the handler only stores to an atomic, which is allowed after a fork.
            unsafe { libc::pthread_atfork(None, None, Some(forget_parent)) };
            WATCHES_FORKS.store(true, Ordering::Release);
        }
        let fresh = Box::into_raw(Box::<Self>::default());
        let null = ptr::null_mut();
        if CURRENT.compare_exchange(null, fresh, Ordering::Release, Ordering::Relaxed).is_err() {
            // SAFETY: another thread came first, so this box was never published.
            drop(unsafe { Box::from_raw(fresh) });
        }
    }
}
