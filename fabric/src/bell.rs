use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::event::{EventfdFlags, eventfd};

use crate::{Context, ErrorKind, Result};

/// Gets a driver's attention from another thread, whether it is spinning or asleep.
#[derive(Clone, Debug)]
pub struct Bell(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    rung: AtomicBool,
    event: OwnedFd,
}

impl Bell {
    /// A bell that has not been rung.
    pub fn new() -> Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .context(ErrorKind::System, "cannot create an eventfd")?;
        Ok(Self(Arc::new(Shared { rung: AtomicBool::new(false), event })))
    }

    /// Rings it. Publish the news first.
    pub fn ring(&self) {
        self.0.rung.store(true, Ordering::SeqCst);
        // Only a full counter fails, and that is readable already.
        let _ = rustix::io::write(&self.0.event, &1u64.to_ne_bytes());
    }

    /// Whether it was rung since the last answer. Costs one load when it was not.
    #[inline]
    pub fn answer(&self) -> bool {
        self.0.rung.load(Ordering::Relaxed) && self.0.rung.swap(false, Ordering::SeqCst)
    }

    /// Quiets the descriptor. Call it before the last [`Bell::answer`] ahead of a sleep.
    pub fn arm(&self) {
        // Fails when it is quiet already.
        let _ = rustix::io::read(&self.0.event, &mut [0; 8]);
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.event.as_fd()
    }
}
