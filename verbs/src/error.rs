use std::io;

use rustix::process::{Resource, getrlimit};

const RAISE_MEMLOCK: &str =
    "raise it with `ulimit -l unlimited` (in a container, `--ulimit memlock=-1`)";

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why RDMA could not be set up, in one line.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
pub enum Error {
    /// The settings ask for something that the devices cannot do.
    Config(String),
    Path(String),
    System(String),
}

impl Error {
    /// Turns a driver's refusal into "cannot `action` `device`", with the fix where there is one.
    pub fn doing(action: &str, device: &str) -> impl FnOnce(io::Error) -> Self {
        move |cause| {
            let limit = |resource| getrlimit(resource).current;
            let advice =
                match (cause.raw_os_error(), limit(Resource::Nofile), limit(Resource::Memlock)) {
                    (Some(libc::EMFILE), Some(files), _) => {
                        format!("all {files} file descriptors are in use; raise `ulimit -n`")
                    }
                    // On a real NIC, queues are locked memory too.
                    (Some(libc::ENOMEM), _, Some(bytes)) => format!(
                        "it needs more locked memory than the limit of {} KiB; {RAISE_MEMLOCK}",
                        bytes / 1024
                    ),
                    _ => cause.to_string(),
                };
            Self::System(format!("cannot {action} {device}: {advice}"))
        }
    }

    /// The failure to register `need_bytes` with `device`. Running out of lockable memory gets the
    /// limit, the need and the fix.
    pub fn registering(device: &str, need_bytes: usize, cause: &io::Error) -> Self {
        let limit_bytes = getrlimit(Resource::Memlock).current;
        Self::System(registration_advice(device, need_bytes, cause, limit_bytes))
    }
}

fn registration_advice(
    device: &str,
    need_bytes: usize,
    cause: &io::Error,
    limit_bytes: Option<u64>,
) -> String {
    let need = need_bytes.div_ceil(1024);
    // The kernel answers EPERM when the limit is zero.
    let over_limit = matches!(cause.raw_os_error(), Some(libc::ENOMEM | libc::EPERM));
    match limit_bytes.filter(|_| over_limit).map(|bytes| bytes / 1024) {
        Some(limit) => format!(
            "{device} needs {need} KiB more of locked memory and the limit is {limit} KiB; \
             {RAISE_MEMLOCK}"
        ),
        None => format!("cannot register {need} KiB with {device}: {cause}"),
    }
}

impl std::error::Error for Error {}

/// Ends the process, since the alternative is to hand back memory that a NIC may still write.
#[cold]
pub fn abort_with_pinned_buffer() -> ! {
    eprintln!("outrigger: an RDMA device would not let go of a call's buffer; see `dmesg`");
    std::process::abort()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_is_blamed_only_when_it_can_be_the_cause() {
        let advice = |errno, limit| {
            registration_advice("rxe0", 3 << 20, &io::Error::from_raw_os_error(errno), limit)
        };
        let low = advice(libc::ENOMEM, Some(64 << 10));
        for part in ["rxe0", "needs 3072 KiB", "limit is 64 KiB", "ulimit -l"] {
            assert!(low.contains(part), "{low}");
        }
        assert!(!advice(libc::ENOMEM, None).contains("ulimit"));
        assert!(!advice(libc::EFAULT, Some(64 << 10)).contains("ulimit"));
    }
}
