//! Collective communication over shared memory, RDMA and TCP, on the host or offloaded to a DPU.
//!
//! Run this under `outrigger run -n 4 [--dpu]`, `torchrun`, `mpirun` or `srun`:
//!
//! ```no_run
//! use outrigger::{Buffer, Communicator, Operation, ReduceOp};
//!
//! let world = Communicator::from_env()?;
//!
//! let mut loss = [world.rank() as f32];
//! world.allreduce(&mut loss, ReduceOp::Avg)?;
//!
//! let gradients = Buffer::<f32>::zeroed(1 << 20)?;
//! let request = world.start(&Operation::allreduce(ReduceOp::Sum), gradients);
//! // The core is free until here. Any executor can `.await` the request instead.
//! let gradients = request.wait()?;
//! # Ok::<(), outrigger::Error>(())
//! ```

mod blocks;
mod builder;
mod collectives;
mod communicator;
mod data;
mod endpoint;
mod handle;
mod joining;
mod offload;
mod operation;
mod persistent;
mod regrouping;
mod request;
mod runtime;
mod subgroups;
mod submission;

pub use half::{bf16, f16};
pub use outrigger_core::engine::MAX_IN_FLIGHT;
pub use outrigger_core::reduce::{DataType, Element, ReduceOp};
pub use outrigger_fabric::endpoint::PeerStats;
pub use outrigger_fabric::job::MAX_CARD_BYTES;
pub use outrigger_fabric::link::{LaneStats, LinkStats, Transport};
pub use outrigger_fabric::memory::Pages;
pub use outrigger_fabric::{Error, ErrorKind, Result};

pub use self::blocks::Blocks;
pub use self::builder::Builder;
pub use self::communicator::Communicator;
#[doc(hidden)]
pub use self::data::Unowned;
pub use self::data::{Borrowed, Buffer, Data, Foreign, Owned, Registration};
pub use self::operation::Operation;
pub use self::persistent::Persistent;
pub use self::regrouping::{Port, Survivors};
pub use self::request::{Failed, Request};

/// What a rank's links have carried, for all the communicators that share them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stats {
    /// The links to other ranks.
    pub peers: Vec<PeerStats>,
    /// The link to each of the DPU's workers.
    pub to_dpu: Vec<WorkerStats>,
    /// The DPU's links to other ranks' DPUs, added up over its workers. Empty if the DPU has failed,
    /// or does not answer within five seconds.
    pub dpu_peers: Vec<PeerStats>,
}

/// What the link to one of the DPU's workers has carried.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct WorkerStats {
    /// What carries it.
    pub transport: Transport,
    /// Its counters.
    pub link: LinkStats,
    /// The devices and addresses that it joins, for a person to read.
    pub rails: Vec<String>,
}

/// The error for a call that is refused before it begins.
fn invalid(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidArgument, cause)
}
