//! Both ends of the link between a host and its DPU.
//!
//! A [`Client`] on the host posts each call to a [`Proxy`] on each of the DPU's workers, which runs
//! it in the rank's stead. The host sends only a description of the call. The DPU then takes the
//! input and delivers the output a piece at a time, by itself if it can, and last says that the
//! buffers are free. [`wire::offload`](crate::wire::offload) has the payloads.
//!
//! ```text
//! host                                             DPU
//!   |-- Descriptor: the call, lengths, remote keys ->|
//!   |-- Extents, if a buffer has uneven blocks ----->| runs the call with the other DPUs
//!   |<----------- Fetch: offset, length -------------| these three only if the DPU can
//!   |------------ Fetched: the piece --------------->| neither map the host's memory nor
//!   |<----------- Store: offset, the piece ----------| reach it by RDMA
//!   |<----------------- Completion ------------------|
//! ```

mod client;
mod proxy;
mod raw;
mod staging;

pub use client::Client;
pub use proxy::{Event, Proxy};
pub use staging::{Priority, Staging, Step, geometries};

use crate::engine::Transport;

/// How a DPU reaches the windows that its host opens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reach {
    /// It maps them, and uses them with its own CPU.
    Mapped,
    /// Its NIC reads and writes them.
    Remote,
    /// The host's CPU moves every piece, and each end checks what the other writes.
    Served,
}

/// A transport that also joins a host to its DPU.
pub trait Bridge: Transport {
    /// On a host, the link to one of the DPU's workers. On a worker, link 0 goes to the host.
    fn offload_link(&mut self, index: usize) -> &mut Self::Link;

    /// What that link allows.
    fn reach(&mut self, index: usize) -> Reach;
}
