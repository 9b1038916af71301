//! The ways in which a thread sleeps, and is woken by another.

mod futex;
mod poller;
mod urgency;
mod wakeup;

pub use futex::{FutexWait, FutexWord};
pub use poller::{Poller, sleep};
pub use urgency::{Urgency, with_short_time_slice};
pub use wakeup::Wakeup;
