//! `dpu_server`, the daemon that runs its hosts' collectives.
//!
//! Each rank that offloads has a session here. A session is cut into one shard for each worker
//! thread, and shard `k` of every rank's session forms a job of its own, so workers share nothing.

mod command_line;
mod host;
mod server;
mod session;
mod shard;
mod staging;
mod worker;

pub use command_line::main;
pub use server::{Options, Server};
