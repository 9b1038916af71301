//! `outrigger._native`: the C library, for the backend to link to, and what a launcher says.
//!
//! It knows nothing of PyTorch, so one build serves every version.

use outrigger_c as _;
use outrigger_fabric::job::Launch;
use outrigger_fabric::settings::Settings;
use pyo3::prelude::*;

/// The rank, size, local rank, root's host and root's port, if a launcher's variables give them.
#[pyfunction]
fn launch() -> Option<(u32, u32, u32, String, u16)> {
    // A bad setting is reported when the ranks join, where all of them hear of it.
    let settings = Settings::from_lookup(|name| std::env::var_os(name)).unwrap_or_default();
    let launch = Launch::from_env(&settings).ok()?;
    let (host, port) = launch.root_address();
    Some((launch.rank, launch.size, launch.local_rank, host.to_owned(), port))
}

/// The index on its host of this process, which is `rank` of `size` in its job.
#[pyfunction]
fn local_rank(rank: u32, size: u32) -> u32 {
    Launch::local_rank_of(rank, size)
}

#[pymodule(gil_used = true)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add("HAS_RDMA", cfg!(feature = "verbs-dlopen"))?;
    module.add_function(wrap_pyfunction!(launch, module)?)?;
    module.add_function(wrap_pyfunction!(local_rank, module)?)
}
