//! `dpu_server`, the daemon that runs its hosts' collectives.
//!
//! Each process that offloads has a session here. A session has one *shard* for each worker thread:
//! that worker's links to the host and to other daemons, and a proxy for each of the process's
//! communicators. Shard `k` connects only to shard `k` of other sessions, so workers share no link.
//! Whatever may block, from setting links up to taking them down, is done on the session's thread.
//!
//! The library serves `dpu_server` and the `outrigger` command. Its interface is not stable.

#![allow(missing_docs, reason = "an internal crate")]

mod command_line;
mod daemon;
mod gate;
mod metrics;
mod pinning;
mod proxy_driver;
mod serve;
mod server;
mod session;
mod session_table;
mod shard;
mod staging;
mod worker;

pub use command_line::main;
pub use server::{Options, Server};
