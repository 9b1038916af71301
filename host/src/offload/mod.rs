//! The host's side of offload: a session with its daemon, and the calls that it has handed over.

mod client;
mod session;

pub use client::Client;
pub use session::{Opening, Session, Stance};
