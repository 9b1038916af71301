//! Tasks for clients that only ask for the status or the metrics of a daemon or a rank.
//!
//! Only a few are served at once. At the limit the oldest client is disconnected, so slow ones can
//! neither pile up nor keep a prompt one out.

use std::collections::VecDeque;
use std::sync::Mutex;

use futures::channel::oneshot;

use crate::lock;
use crate::task::{pause, unless};
use crate::timeouts::SESSION_MESSAGE;

const MAX_QUERIES: usize = 16;

/// A sender for each query that is being served, oldest first. Dropping one ends its query.
#[derive(Default)]
pub struct Queries(Mutex<VecDeque<oneshot::Sender<()>>>);

impl Queries {
    /// The task that runs `answer`. If it fails or runs out of time, the client reports that.
    pub fn admit<F: Future>(&self, answer: F) -> impl Future<Output = ()> + use<F> {
        let (mut open, (sender, evicted)) = (lock(&self.0), oneshot::channel());
        open.retain(|query| !query.is_canceled());
        if open.len() == MAX_QUERIES {
            open.pop_front();
        }
        open.push_back(sender);
        async { drop(unless(answer, unless(evicted, pause(SESSION_MESSAGE))).await) }
    }
}
