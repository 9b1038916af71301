//! The host's side of offload: a session with its daemon, the calls that it has handed over, and
//! how those go on while a daemon restarts.

mod client;
mod reconnect;
mod restart;
mod session;
mod standby;

pub use client::{Client, Daemons};
pub use reconnect::Reconnector;
pub use session::{DaemonConnection, Session};
