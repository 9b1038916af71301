//! Links made of one QP per source port, on safe wrappers of the verbs objects.
//!
//! Finding devices and choosing addresses needs no library. The rest is built with the feature
//! `verbs`, which links libibverbs, or `verbs-dlopen`, which opens it when the program starts.
//!
//! This crate serves `outrigger-fabric`. Its interface is not stable.

#![allow(missing_docs, reason = "an internal crate")]

mod error;
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
mod fork;
mod kernel;
mod mutex;
mod protection;

pub mod flow;
pub mod inventory;
pub mod limits;
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
pub mod link;
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
mod objects;
pub mod rail;

pub use error::{Error, Result, abort_with_pinned_buffer};
pub use kernel::keeps_pinned_pages;
pub use mutex::lock;
pub use protection::Protection;
