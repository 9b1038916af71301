//! Tells the peer that the link is ending, which a QP does not do by itself.

use std::thread;
use std::time::Duration;

use outrigger_core::lanes::members;
use outrigger_core::timing::{GOODBYE_TIMEOUT, QP_POLL_PERIOD};

use super::VerbsLink;
use super::format::Control;
use super::lane::{Lane, Work};

impl VerbsLink {
    /// A QP that is stopped sends nothing more, so this gives the NIC a moment. If the goodbye is lost
    /// all the same, the peer hears from the control plane.
    pub(super) fn say_goodbye(&mut self) {
        self.lanes.iter_mut().for_each(Lane::drop_backlog);
        let goodbye =
            Work { awaited: true, ..Work::control(Control::Goodbye, self.receiver.ack()) };
        members(self.failover.working()).for_each(|index| self.lanes[index].push(goodbye));
        self.wait_briefly(|link| {
            link.post();
            link.failure.is_some()
                || members(link.failover.working()).all(|index| link.lanes[index].load() == 0)
        });
    }

    /// Nothing orders two QPs, so the peer's last frames may follow its goodbye on another lane. Each
    /// lane's own goodbye comes after them.
    #[cold]
    pub(super) fn await_goodbyes(&mut self) {
        self.wait_briefly(|link| link.goodbyes >= link.failover.working().count_ones());
    }

    /// It counts its pauses, so that time for which the process did not run is not lost to it.
    fn wait_briefly(&mut self, is_over: impl Fn(&mut Self) -> bool) {
        for _ in 0..GOODBYE_TIMEOUT / QP_POLL_PERIOD {
            if is_over(self) {
                return;
            }
            thread::sleep(Duration::from_nanos(QP_POLL_PERIOD));
            self.reap();
        }
    }
}
