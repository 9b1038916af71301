use super::Nanos;

/// Tells a stalled lane from a slow one, and from a peer or a network that is silent altogether.
///
/// It must be fed with what the peer's kernel or NIC acknowledges, never with what its program
/// does, so that a peer that is merely busy trips nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct StallTimer {
    silent_since: Option<Nanos>,
}

impl StallTimer {
    /// How often to look at lanes that have something outstanding.
    pub const PERIOD: Nanos = 100_000_000;
    /// How long a lane may stay silent while another works.
    pub const LIMIT: Nanos = 500_000_000;

    /// Records a look at the lane: whether it is owed an answer and has had none since the last.
    pub fn observe(&mut self, silent: bool, now: Nanos) {
        self.silent_since = silent.then(|| self.silent_since.unwrap_or(now));
    }

    /// Whether the lane was silent at the last look. The link should then send something on its
    /// other lanes, to learn whether they work.
    pub fn is_running(&self) -> bool {
        self.silent_since.is_some()
    }

    /// Whether to give the lane up, given when any other lane last had an answer.
    pub fn has_expired(&self, others_answered_at: Nanos) -> bool {
        self.silent_since.is_some_and(|since| others_answered_at >= since + Self::LIMIT)
    }
}
