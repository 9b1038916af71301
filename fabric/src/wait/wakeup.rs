//! An eventfd with a flag in front of it, so that a spinning thread can check it without a system
//! call.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::event::{EventfdFlags, eventfd};
use rustix::thread::futex::{self, WaitFlags};

use super::FutexWord;
use crate::{Context, ErrorKind, Result};

const QUIET: u32 = 0;
const SIGNALLED: u32 = 1;
/// Quiet, and a thread may be in a futex wait on the state.
const AWAITED: u32 = 2;

/// Gets a worker's attention from another thread, whether it is spinning or asleep.
#[derive(Clone, Debug)]
pub struct Wakeup(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    state: AtomicU32,
    event: OwnedFd,
}

impl Wakeup {
    pub fn new() -> Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .context(ErrorKind::System, "cannot create an eventfd")?;
        Ok(Self(Arc::new(Shared { state: AtomicU32::new(QUIET), event })))
    }

    /// Signals it. Publish whatever the woken thread is to find before calling this.
    pub fn signal(&self) {
        if self.0.state.swap(SIGNALLED, Ordering::SeqCst) == AWAITED {
            let _ = futex::wake(&self.0.state, futex::Flags::PRIVATE, 1);
        }
        // Only a full counter fails, and that is readable already.
        let _ = rustix::io::write(&self.0.event, &1u64.to_ne_bytes());
    }

    /// Whether it was signalled since this was last asked. That costs one load when it was not.
    #[inline]
    pub fn take_signal(&self) -> bool {
        self.0.state.load(Ordering::Relaxed) == SIGNALLED && self.swap(SIGNALLED, QUIET)
    }

    /// The word that ends one thread's futex wait if the wakeup is signalled, or already has been.
    pub fn futex_word(&self) -> FutexWord {
        self.swap(QUIET, AWAITED);
        FutexWord::new(self.0.state.as_ptr(), AWAITED, WaitFlags::PRIVATE)
    }

    fn swap(&self, from: u32, to: u32) -> bool {
        self.0.state.compare_exchange(from, to, Ordering::SeqCst, Ordering::Relaxed).is_ok()
    }

    /// Drains the eventfd. Call it before the last [`Wakeup::take_signal`] ahead of a sleep.
    pub fn arm(&self) {
        // Fails when it is quiet already.
        let _ = rustix::io::read(&self.0.event, &mut [0; 8]);
    }
}

impl AsFd for Wakeup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.event.as_fd()
    }
}
