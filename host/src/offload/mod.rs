//! The host's side of offload: a session with its daemon, the calls that it has handed over, and
//! how those go on while a daemon restarts.

mod client;
mod reconnect;
mod restart;
mod session;
mod standby;
#[cfg(test)]
mod tests;
mod transfers;

pub use client::{Client, Daemons, Sessions};
pub use reconnect::{Occasion, Reconnector};
pub use session::{DaemonConnection, Session};
