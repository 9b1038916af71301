//! Gives each rank of a timed job a core, which its daemon shares.

use outrigger_core::Rank;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Confines this thread to the core of `rank`, if its mask has one for each of `ranks`. Returns the
/// mask that it had.
pub fn pin(rank: Rank, ranks: u32) -> Option<CpuSet> {
    let allowed = sched_getaffinity(None).ok().filter(|allowed| ranks <= allowed.count())?;
    let mut own = CpuSet::new();
    own.set((0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).nth(rank as usize)?);
    confine(&own);
    Some(allowed)
}

/// Sets the mask of this thread, and so of the processes that it starts.
pub fn confine(cores: &CpuSet) {
    if let Err(error) = sched_setaffinity(None, cores) {
        tracing::warn!("cannot choose a core: {error}");
    }
}
