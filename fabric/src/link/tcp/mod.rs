//! Links over TCP, with a connection or two for each lane.
//!
//! A link is a [`Stream`](outrigger_core::stream::Stream), which holds the framing and decides on
//! failover, and two parts that make system calls for it: `sockets` moves the bytes, and `recovery`
//! closes and reopens connections. `establish` opens them at first, by a `plan` that recovery keeps.
//!
//! ```text
//! TcpLink ─┬─ Stream     frames, credits and failover, with no system call
//!          ├─ Sockets    ── Batch: one round of reads or writes, which a Submitter may share
//!          └─ Recovery   ── Listeners, Opening, and the kernel's view of stalls
//! ```
//!
//! Every socket operation is non-blocking and over when its system call returns, on io_uring too.
//! So the kernel never holds on to a buffer, and any thread can pick the link up at any time.

mod batch;
mod establish;
pub(crate) mod kernel;
mod link;
pub(crate) mod listener;
pub(crate) mod opening;
mod plan;
mod recovery;
mod sockets;
mod stalls;
mod submitter;

pub use batch::probe_io_uring;
pub(crate) use establish::Lanes;
pub(crate) use kernel::has_undelivered_bytes;
pub(crate) use submitter::Submitter;
