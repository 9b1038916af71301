//! How other threads get a worker's attention without waiting for its lock.

use std::sync::{Arc, Mutex};

use outrigger_core::mux::CommunicatorId;

use crate::Result;
use crate::connect::PeerId;
use crate::link::LinkId;
use crate::lock;
use crate::wait::Wakeup;

#[derive(Clone, Copy, Debug)]
pub(super) enum Notification {
    Changed(CommunicatorId),
    Abandoned(CommunicatorId),
    Unwanted(LinkId),
    Gone(PeerId),
}

/// A queue of notifications for one worker. A clone is the same queue.
#[derive(Clone, Debug)]
pub struct Notifier {
    notifications: Arc<Mutex<Vec<Notification>>>,
    pub wakeup: Wakeup,
}

impl Notifier {
    pub fn new() -> Result<Self> {
        Ok(Self { notifications: Arc::default(), wakeup: Wakeup::new()? })
    }

    /// Has a communicator do its [housekeeping](super::Progress::housekeep), since something that it watches has changed.
    pub fn notify(&self, communicator: CommunicatorId) {
        self.post(Notification::Changed(communicator));
    }

    /// Says that an id which peers may know will never be given to a communicator.
    pub fn abandon(&self, communicator: CommunicatorId) {
        self.post(Notification::Abandoned(communicator));
    }

    /// Has a link that was [added](super::Worker::add_link) closed.
    pub fn discard(&self, link: LinkId) {
        self.post(Notification::Unwanted(link));
    }

    /// Says that a peer has ended or died. A QP does not tell of that, and would go on sending to it.
    pub(crate) fn report_gone(&self, peer: PeerId) {
        self.post(Notification::Gone(peer));
    }

    pub(super) fn take(&self) -> Vec<Notification> {
        std::mem::take(&mut lock(&self.notifications))
    }

    fn post(&self, notification: Notification) {
        lock(&self.notifications).push(notification);
        self.wakeup.signal();
    }
}
