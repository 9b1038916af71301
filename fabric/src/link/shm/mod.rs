//! A link between two processes on one host.
//!
//! Frames cross two [rings](ring) in a shared memory file, with no system call while both ends are
//! awake. A payload travels in one of four ways:
//!
//! - A small one is copied into the ring's cell.
//! - A larger one is copied into a [slot](slots) of the sender's pool, or into one that the two
//!   ends [exchange].
//! - One that lies in a shareable [region](regions) is not copied. The receiver maps the region at
//!   first use, and reads it there (a zero-copy read).
//! - If the receiver has sent a [remote key](remote_keys), the sender writes the receiver's buffer
//!   (a put).
//!
//! A daemon may also [attach] to its host, and then copies ordinary memory by itself.
//!
//! A Unix [socket] beside the rings carries the [handshake], passes the regions' files, wakes a
//! sleeping peer and shows when the peer has died. The links of one worker share a [`Context`].

mod arena;
mod attach;
mod context;
mod doorbell;
mod establish;
mod exchange;
mod frame;
mod handshake;
mod link;
mod listener;
mod regions;
mod remote_keys;
mod ring;
mod slots;
mod socket;
mod stores;
mod tripwire;

// For `ring` and `doorbell`, whose model supplies loom's instead.
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

pub use self::context::Context;
pub(crate) use self::doorbell::MARKS;
pub use self::doorbell::SleepOn;
pub use self::establish::establish;
pub use self::handshake::{Handshake, Step};
pub(crate) use self::link::ShmLink;
pub use self::listener::{Address, Listener, Request};
use crate::Result;

/// Whether this process may make what a shared-memory link needs. The error says why not. It takes
/// under twenty system calls, and keeps nothing.
pub fn probe() -> Result<()> {
    Context::default().local()?;
    Listener::bind(&Address::random()?).map(drop)
}
