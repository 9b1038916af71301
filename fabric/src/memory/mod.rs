//! Regions of pinned memory, the process's table of them, and the pool that buffers come from.

mod limits;
pub(crate) mod mapping;
mod pages;
mod pool;
mod process;
mod region;

pub use pages::Pages;
pub use pool::{Block, allocate};
pub use region::{Region, lookup, retirements};
