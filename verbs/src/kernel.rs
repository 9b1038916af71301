//! What depends on the kernel's version.

use std::sync::LazyLock;

/// The major and minor version.
pub(crate) static VERSION: LazyLock<[u32; 2]> = LazyLock::new(|| {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let mut numbers = release.split(['.', '-']).map(|number| number.parse().unwrap_or(0));
    [numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)]
});

/// Whether a parent keeps the pages that are pinned when it forks. Before Linux 5.12 it may get a
/// copy of one that a NIC or a daemon is about to write.
pub fn keeps_pinned_pages() -> bool {
    *VERSION >= [5, 12]
}
