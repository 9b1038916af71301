//! Algorithms, as pure functions from a [`Shape`] to one rank's list of steps.

mod step;
mod topology;

pub use step::{Chunk, MAX_SCRATCH_CHUNKS, Operand, Schedule, Shape, Size, Step};
pub use topology::Topology;
