//! Checks of the processor, memory and limits.

use outrigger_core::reduce::Isa;
use outrigger_fabric::memory::{Pages, Region};
use rustix::process::{Resource, getrlimit};

use super::Finding;

/// Under this, a job's buffers are unlikely to fit in locked memory.
const AMPLE_LOCKED_BYTES: u64 = 1 << 30;
/// Under this, a rank runs out at a few hundred peers.
const AMPLE_DESCRIPTORS: u64 = 4096;
/// A whole number of 2 MiB pages.
const TRIAL_BYTES: usize = 4 << 20;

pub fn simd() -> Finding {
    match Isa::best() {
        Isa::Portable => Finding::new("SIMD", "portable kernels only").warns(
            "use a CPU with AVX2 or NEON; in a virtual machine, pass the host's CPU through",
        ),
        best => Finding::new("SIMD", best),
    }
}

pub fn locked_memory() -> Finding {
    match getrlimit(Resource::Memlock).current {
        None => Finding::new("memlock", "unlimited"),
        Some(bytes) => {
            let finding = Finding::new("memlock", format_args!("{} KiB", bytes >> 10));
            if bytes >= AMPLE_LOCKED_BYTES {
                return finding;
            }
            finding.warns(
                "RDMA locks every buffer: run `ulimit -l unlimited`, or set LimitMEMLOCK=infinity \
                 in the systemd unit",
            )
        }
    }
}

/// Allocates as a job would, since the kernel's settings alone do not say what it will get.
pub fn huge_pages() -> Finding {
    match Region::shared(TRIAL_BYTES) {
        Ok(region) => {
            let (mib, pages) = (TRIAL_BYTES >> 20, region.pages());
            let pinned = if region.is_pinned() { "pinned" } else { "not pinned" };
            let summary = format!("a trial region of {mib} MiB got {pages}, {pinned}");
            let finding = Finding::new("huge pages", summary);
            match pages {
                Pages::Plain => finding.warns("reserve some with `sysctl vm.nr_hugepages=512`"),
                _ => finding,
            }
        }
        Err(error) => Finding::new("huge pages", error).fails("let this process use shared memory"),
    }
}

pub fn descriptors() -> Finding {
    match getrlimit(Resource::Nofile).current {
        None => Finding::new("descriptors", "unlimited"),
        Some(limit @ AMPLE_DESCRIPTORS..) => Finding::new("descriptors", limit),
        Some(limit) => Finding::new("descriptors", limit)
            .warns("a large job needs several for each peer: run `ulimit -n 65536`"),
    }
}
