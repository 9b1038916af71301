//! Has the other hosts and the DPU checked while calls do not move, so that one that has vanished
//! is named long before the calls time out.

use std::collections::BTreeSet;
use std::time::Instant;

use super::calls::Transfer;
use super::driver::Driver;

impl Driver {
    pub(super) fn ping_due(&self) -> Option<Instant> {
        let since = self.stalled_since?;
        self.pinged_at.map_or(since, |at| at.max(since)).checked_add(self.group.ping_interval())
    }

    /// The calls have moved, or the program has stopped waiting for one.
    #[inline]
    pub fn forget_pings(&mut self) {
        if self.pinged_at.take().is_some() {
            self.group.set_awaited_senders(Vec::new());
        }
    }

    pub(super) fn ping_if_due(&mut self, now: Instant) {
        if self.ping_due().is_none_or(|due| now < due) {
            return;
        }
        self.pinged_at = Some(now);
        let receives = self.calls.timed_transfers().filter(Transfer::is_receive);
        // A receive from any rank can still be met by another, unless there are only two.
        let is_pair = self.group.size() == 2;
        let senders = receives.filter_map(|it| it.peer.or(is_pair.then_some(it.call.root)));
        self.group.set_awaited_senders(BTreeSet::from_iter(senders).into_iter().collect());
        if self.calls.timed() > 0 {
            self.group.ping_hosts();
            let client = self.offload.as_ref().filter(|it| it.stall().is_some());
            if let Some((connection, id)) = client.and_then(|it| it.daemon()) {
                connection.ping(id);
            }
        }
    }
}
