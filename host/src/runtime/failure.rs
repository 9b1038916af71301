//! How a driver notices a failure, and how it ends.

use std::fmt::Write;
use std::time::{Duration, Instant};

use outrigger_fabric::job::Group;

use super::driver::{Driver, Failure};
use crate::{Error, ErrorKind};

/// A lost link is often only the echo of a failure elsewhere, whose news is given this long.
const NEWS_GRACE: Duration = Duration::from_millis(500);

/// How long mapped peers are given to say that they have stopped writing.
const FENCE_GRACE: Duration = Duration::from_millis(400);

/// How long the last frames are given to leave.
const DRAIN_GRACE: Duration = Duration::from_millis(300);

impl Driver {
    /// Fails the driver if it is waiting for something that will never come. Returns whether it did.
    pub(super) fn look_for_trouble(&mut self) -> bool {
        let trouble = self.group.failure().or_else(|| self.desertion()).or_else(|| self.expiry());
        trouble.map(|error| self.fail(error)).is_some()
    }

    fn desertion(&self) -> Option<Error> {
        let (rank, calls) = self.group.departed()?;
        let number = self.engine.submitted();
        (self.is_busy() && number > calls).then(|| {
            let cause = format!(
                "rank {rank} left after {calls} collectives, and will never make call {}",
                calls + 1
            );
            Error::new(ErrorKind::PeerLost, cause).blaming([rank])
        })
    }

    fn expiry(&mut self) -> Option<Error> {
        if !self.is_busy() {
            self.stalled_since = None;
            return None;
        }
        let waited = self.stalled_since.get_or_insert_with(Instant::now).elapsed();
        if waited < self.timeout {
            return None;
        }
        tracing::warn!("{}", self.dump());
        let rank = self.engine.config().rank();
        let stall = self.engine.stall();
        let tagged = stall.filter(|stall| stall.call.collective.is_tagged());
        if let Some(stall) = tagged {
            let (call, tag) = (stall.call, stall.number);
            let cause = format!(
                "rank {rank} waited {waited:.1?} for the other side of {call} with tag {tag}"
            );
            return Some(Error::new(ErrorKind::Timeout, cause).blaming(stall.peer));
        }
        let error = self.group.roll_call(self.engine.submitted(), waited);
        let offloaded = self.offload.as_ref().and_then(|client| client.stall());
        Some(match (stall, offloaded) {
            (Some(stall), _) => {
                let peer = stall
                    .peer
                    .map(|peer| format!(", waiting for {}", self.describe_link(peer)))
                    .unwrap_or_default();
                let blamed = if error.ranks().is_empty() {
                    Vec::from_iter(stall.peer)
                } else {
                    error.ranks().to_vec()
                };
                error.blaming(blamed).during(format_args!(
                    "rank {rank} is stuck in collective {}, {}{peer}",
                    stall.number, stall.call
                ))
            }
            (None, Some(what)) => error.during(format_args!("rank {rank} is stuck in {what}")),
            (None, None) => error,
        })
    }

    fn describe_link(&self, peer: u32) -> String {
        match self.links.stats().iter().find(|stats| stats.rank == peer && !stats.is_tagged) {
            Some(stats) => {
                let lanes = stats.link.lanes.iter().enumerate().map(|(lane, stats)| {
                    match stats.source_port {
                        Some(port) => format!("lane {lane} from port {port}"),
                        None => format!("lane {lane}"),
                    }
                });
                format!(
                    "rank {peer} on {} {}",
                    stats.transport,
                    lanes.collect::<Vec<_>>().join(", ")
                )
            }
            None => format!("a connection to rank {peer}"),
        }
    }

    /// Tells the other ranks, stops every writer, and ends every call with the job's first failure.
    #[cold]
    pub fn fail(&mut self, error: Error) {
        if self.failure.is_some() {
            return;
        }
        let error = report(&self.group, error);
        tracing::debug!(%error, "the communicator failed");
        let is_fenced = self.fence();
        self.calls.fail_all(is_fenced);
        self.failure = Some(Failure { error, is_fenced });
    }

    pub fn failure(&self) -> Option<Error> {
        self.failure.as_ref().map(|failure| failure.error.clone()).or_else(|| self.group.failure())
    }

    pub(super) fn close(&mut self) {
        if self.is_busy() {
            let rank = self.engine.config().rank();
            let cause = format!("rank {rank} dropped its communicator with calls in flight");
            self.fail(Error::new(ErrorKind::Aborted, cause).blaming([rank]));
        } else if self.failure.is_none() {
            retry(DRAIN_GRACE, || self.links.is_drained());
            self.fence();
        }
    }

    fn fence(&mut self) -> bool {
        if let Some(client) = &mut self.offload {
            client.hang_up();
        }
        retry(FENCE_GRACE, || self.links.fence())
    }

    /// The recent collectives and the state of each lane, for a person to read.
    pub fn dump(&self) -> String {
        let config = self.engine.config();
        let mut text = format!(
            "rank {} of {}, {} calls in flight",
            config.rank(),
            config.ranks(),
            self.calls.running()
        );
        let mut line = |line: std::fmt::Arguments| write!(text, "\n  {line}").unwrap_or_default();
        for (number, call) in self.engine.recent() {
            line(format_args!("collective {number}: {call}"));
        }
        if let Some(stall) = self.engine.stall() {
            let peer = stall.peer.map_or("nothing".into(), |peer| format!("rank {peer}"));
            line(format_args!("waiting for {peer} in {}", stall.call));
        }
        for stats in self.links.stats() {
            for (index, lane) in stats.link.lanes.iter().enumerate() {
                let port =
                    lane.source_port.map(|port| format!(" from port {port}")).unwrap_or_default();
                let (rank, transport, sent, received) =
                    (stats.rank, stats.transport, lane.sent_bytes, lane.received_bytes);
                line(format_args!(
                    "rank {rank}, {transport} lane {index}{port}: sent {sent} B, received {received} B"
                ));
            }
        }
        if let Some(error) = self.failure() {
            line(format_args!("failed: {error}"));
        }
        text
    }
}

/// Makes `error` the job's failure, unless another came first. Returns the one that stands.
pub fn report(group: &Group, error: Error) -> Error {
    if matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Connect) {
        retry(NEWS_GRACE, || group.failure().is_some());
    }
    group.report(error.clone());
    group.failure().unwrap_or(error)
}

/// Asks `is_done` until it is true or `grace` has passed.
fn retry(grace: Duration, mut is_done: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + grace;
    while !is_done() {
        if Instant::now() >= deadline {
            return false;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    true
}
