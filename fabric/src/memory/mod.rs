//! Regions of pinned memory, the process's table of them, and the pool that buffers come from.

mod cache;
mod fork;
mod limits;
pub(crate) mod mapping;
mod pages;
mod pool;
mod process;
mod region;

pub(crate) use cache::share_cache_among;
pub use fork::discard_snapshots;
pub use limits::total_memory;
pub use outrigger_verbs::keeps_pinned_pages;
pub use pages::Pages;
pub use pool::{Block, allocate};
pub(crate) use process::ProcessState;
pub use process::fork_count;
pub(crate) use region::Exporter;
pub use region::{Region, lookup, retirements};
