//! Checks of the processor, memory and limits.

use outrigger_core::reduce::Isa;
use outrigger_fabric::memory::{Pages, Region};
use rustix::process::{Resource, getrlimit};

use super::Check;

/// Under this, a job's buffers are unlikely to fit in locked memory.
const AMPLE_LOCKED_BYTES: u64 = 1 << 30;
/// Under this, a rank runs out at a few hundred peers.
const AMPLE_DESCRIPTORS: u64 = 4096;
/// A whole number of 2 MiB pages.
const TRIAL_BYTES: usize = 4 << 20;

pub fn versions() -> Check {
    let (version, system) = (env!("CARGO_PKG_VERSION"), rustix::system::uname());
    let [host, kernel, machine] =
        [system.nodename(), system.release(), system.machine()].map(|it| it.to_string_lossy());
    Check::new("version", format_args!("{version} on {host}, Linux {kernel}, {machine}"))
}

pub fn simd() -> Check {
    match Isa::best() {
        Isa::Portable => Check::new("SIMD", "portable kernels only").warns(
            "use a CPU with AVX2 or NEON; in a virtual machine, pass the host's CPU through",
        ),
        best => Check::new("SIMD", best),
    }
}

pub fn locked_memory() -> Check {
    match getrlimit(Resource::Memlock).current {
        None => Check::new("memlock", "unlimited"),
        Some(bytes) => {
            let check = Check::new("memlock", format_args!("{} KiB", bytes >> 10));
            if bytes >= AMPLE_LOCKED_BYTES {
                return check;
            }
            check.warns(
                "RDMA locks every buffer: run `ulimit -l unlimited`, or set LimitMEMLOCK=infinity \
                 in the systemd unit",
            )
        }
    }
}

/// Allocates as a job would, since the kernel's settings alone do not say what it will get.
pub fn huge_pages() -> Check {
    match Region::shared(TRIAL_BYTES) {
        Ok(region) => {
            let (mib, pages) = (TRIAL_BYTES >> 20, region.pages());
            let pinned = if region.is_pinned() { "pinned" } else { "not pinned" };
            let summary = format!("a trial region of {mib} MiB got {pages}, {pinned}");
            let check = Check::new("huge pages", summary);
            match pages {
                Pages::Plain => check.warns("reserve some with `sysctl vm.nr_hugepages=512`"),
                _ => check,
            }
        }
        Err(error) => Check::new("huge pages", error).fails("let this process use shared memory"),
    }
}

pub fn descriptors() -> Check {
    match getrlimit(Resource::Nofile).current {
        None => Check::new("descriptors", "unlimited"),
        Some(limit @ AMPLE_DESCRIPTORS..) => Check::new("descriptors", limit),
        Some(limit) => Check::new("descriptors", limit)
            .warns("a large job needs several for each peer: run `ulimit -n 65536`"),
    }
}
