//! Outrigger on Linux: pinned memory, links, connecting and the endpoint.
//!
//! This crate serves `outrigger` and `outrigger-dpu-fw`. Only what `outrigger` re-exports is stable.

#![allow(missing_docs, reason = "an internal crate")]

mod call_regions;
mod control_connection;
mod error;
mod registration;
mod socket;

pub mod connect;
pub mod endpoint;
pub mod job;
pub mod link;
pub mod memory;
pub mod paths;
pub mod progress;
pub mod session;
pub mod settings;
pub mod task;
pub mod timeouts;
pub mod wait;

pub use call_regions::CallRegions;
pub use control_connection::ControlConnection;
pub use error::{Context, Error, ErrorKind, Result};
pub use outrigger_verbs::lock;
pub use registration::Registration;
