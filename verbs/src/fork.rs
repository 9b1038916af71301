//! What a `fork` does to the memory that a device has pinned.

use std::sync::LazyLock;

/// Whether a parent keeps the pages that are pinned when it forks. Before Linux 5.12 it may get a
/// copy of one that a NIC or a daemon is about to write.
pub fn keeps_pinned_pages() -> bool {
    static KEEPS: LazyLock<bool> = LazyLock::new(|| {
        let system = rustix::system::uname();
        let release = system.release().to_string_lossy();
        release.split(['.', '-']).map_while(|it| it.parse::<u32>().ok()).ge([5, 12])
    });
    *KEEPS
}
