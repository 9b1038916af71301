//! Algorithms, as pure functions from a [`Shape`] to one rank's list of steps.

mod allreduce;
mod builder;
mod select;
mod step;
mod topology;

pub use select::{Algorithm, Tuning, select};
pub use step::{Chunk, MAX_SCRATCH_CHUNKS, Operand, Schedule, Shape, Size, Step};
pub use topology::Topology;

use builder::Builder;

impl Schedule {
    /// Replaces the steps by those of `algorithm`, which [`select`] chose for this collective.
    pub fn build(&mut self, algorithm: Algorithm, shape: &Shape) {
        let b = &mut Builder::new(self, shape);
        match algorithm {
            _ if b.ranks == 1 => allreduce::flat(b),
            Algorithm::Flat => allreduce::flat(b),
            Algorithm::Direct => allreduce::direct(b),
            Algorithm::RecursiveDoubling => allreduce::recursive_doubling(b),
            Algorithm::Ring => allreduce::ring(b),
        }
    }
}
