use std::sync::atomic::{AtomicU64, Ordering};

/// Says which links share a protection domain, and so their registrations.
///
/// The default is that of a host's links to other hosts, whose regions may be exposed to them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Protection(u64);

impl Protection {
    /// That of a host's links to daemons. They reach no region through it, only windows that are
    /// registered for a call.
    pub const TO_DAEMONS: Self = Self(u64::MAX);

    /// A new domain for one session of a daemon. No peer can reach a region through it.
    pub fn session() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }

    pub fn is_session(self) -> bool {
        !self.exposes_regions() && self != Self::TO_DAEMONS
    }

    pub fn exposes_regions(self) -> bool {
        self == Self::default()
    }
}
