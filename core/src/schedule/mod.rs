//! Algorithms, as pure functions from a `Shape` to one rank's list of steps.
//!
//! [`select`] names an [`Algorithm`] and `Schedule::build` writes its steps. There is a module for
//! each collective. Its functions are written once over a `grid` of ranks, which makes them the
//! direct, the one-level or the two-level form, and take their peers from a `pattern`.

mod algorithm;
mod allgather;
mod allreduce;
mod alltoall;
mod barrier;
mod broadcast;
mod builder;
mod gather;
mod grid;
mod pattern;
mod reduce;
mod reduce_scatter;
mod scatter;
mod select;
mod step;
mod topology;

pub use algorithm::Algorithm;
pub use select::{Tuning, select};
#[doc(hidden)]
pub use step::{Chunk, MAX_SCRATCH_CHUNKS, Operand, Schedule, Shape, Size, Step};
pub use topology::Topology;
