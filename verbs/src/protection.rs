use std::sync::atomic::{AtomicU64, Ordering};

/// Says which links share a protection domain, and so their registrations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Protection {
    /// A host's links to other hosts, to which its regions may be exposed.
    #[default]
    ToHosts,
    /// A host's links to daemons. They reach only windows that are registered for a call.
    ToDaemons,
    /// The links of one session of a daemon. No peer can reach a region through them.
    Session(u64),
}

impl Protection {
    /// That of a new session.
    pub fn session() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self::Session(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}
