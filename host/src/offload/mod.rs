//! The host's side of offload: a session with its daemon, and the calls that it has handed over.

mod client;
mod session;

pub use client::{Client, Daemons};
pub use session::{DaemonConnection, Session};
