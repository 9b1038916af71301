//! Why a communicator's calls do not end, in words.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use futures::FutureExt;
use outrigger_core::Rank;
use outrigger_core::call::Call;
use outrigger_core::engine::Stall;
use outrigger_fabric::endpoint::Links;
use outrigger_fabric::timeouts::{DAEMON_STATUS, LATE_LINK, SESSION_MESSAGE};

use super::calls::Transfer;
use super::driver::Driver;
use crate::{Error, ErrorKind, LaneStats, LinkStats, Transport};

/// What has been done about calls that have timed out.
pub enum Diagnosis {
    None,
    /// A link has been given more time.
    Extended,
    /// A task is asking the daemon and the other ranks.
    Asking(Arc<OnceLock<StallCause>>),
}

pub enum StallCause {
    /// A host does not see the work that its DPU does alone. That last moved so long ago.
    Moving(Duration),
    Stuck(Error),
}

impl Driver {
    /// Transfers, and the collectives that the rank did make, can still end well without it.
    pub(super) fn departure_error(&self) -> Option<Error> {
        if self.has_only_held_calls() && self.calls.timed() > 0 && self.group.is_last() {
            let (rank, held) = (self.engine.config().rank(), self.describe_held()?);
            let cause = format!("rank {rank} waits for {held}, but every other rank has left");
            return Some(Error::new(ErrorKind::PeerLost, cause));
        }
        let (rank, calls) = self.group.departed()?;
        let number = self.calls.oldest_collective().filter(|&number| number > calls)?;
        let cause = format!(
            "rank {rank} left after {calls} collectives, and will never make call {number}"
        );
        Some(Error::new(ErrorKind::PeerLost, cause).blaming([rank]))
    }

    /// The error for a transfer whose peer has closed its channel, as it also does when it fails.
    pub(super) fn closed_peer_error(&self) -> Option<Error> {
        let engines = self.offload.iter().flat_map(|it| it.transfer_engine()).chain([&self.engine]);
        let closed = Vec::from_iter(engines.flat_map(|it| it.closed_peers()).copied());
        // A rank that drains lets its other transfers end first.
        if closed.is_empty() || self.is_draining {
            return None;
        }
        let is_cut_off = |it: &Transfer| it.peer.is_some_and(|peer| closed.contains(&peer));
        let Transfer { call, tag, peer, .. } = self.calls.timed_transfers().find(is_cut_off)?;
        let (rank, other) = (self.group.rank(), call.root);
        let cause = format!(
            "rank {other} has left or died, and rank {rank} waits for it in {call} with tag {tag}"
        );
        Some(Error::new(ErrorKind::PeerLost, cause).blaming(peer))
    }

    /// When the calls time out, unless that is being looked into.
    pub(super) fn expires_at(&self) -> Option<Instant> {
        let since = self.stalled_since.filter(|_| !matches!(self.diagnosis, Diagnosis::Asking(_)));
        since?.checked_add(self.timeout)
    }

    /// The error for a start-up or for calls that have timed out, once it is known.
    pub(super) fn expiry(&mut self, links: &Links<'_>, now: Instant) -> Option<Error> {
        if let Some(start_by) = self.start_by {
            // A link reports its own lateness, and so does a daemon that is not stopped.
            let client = self.offload.as_ref().filter(|_| now >= start_by + SESSION_MESSAGE)?;
            let cause = format!("cannot use {}: it did not answer in time", client.name());
            return Some(Error::new(ErrorKind::Timeout, cause).blaming([self.group.rank()]));
        }
        if self.stalled_since.is_none() || self.calls.timed() == 0 {
            self.diagnosis = Diagnosis::None;
            self.stalled_since = (self.calls.timed() > 0).then_some(now);
        }
        let waited = now.saturating_duration_since(self.stalled_since?);
        match &self.diagnosis {
            Diagnosis::Asking(finding) => match finding.get()? {
                StallCause::Stuck(error) => {
                    self.log_dump(links);
                    return Some(error.clone());
                }
                StallCause::Moving(idle_time) => {
                    (self.stalled_since, self.diagnosis) =
                        (now.checked_sub(*idle_time), Diagnosis::None);
                }
            },
            _ if waited < self.timeout => {}
            // With no threads, the fault may be that this rank was away.
            Diagnosis::None
                if self.group.control.tasks().threadless().is_some() && links.is_connecting() =>
            {
                self.stalled_since =
                    (now + LATE_LINK).checked_sub(self.timeout).map(|it| it.min(now));
                self.diagnosis = Diagnosis::Extended;
            }
            _ => return self.diagnose(links, waited),
        }
        None
    }

    /// Returns the error if this rank knows it. Otherwise it starts a task that finds out.
    fn diagnose(&mut self, links: &Links<'_>, waited: Duration) -> Option<Error> {
        let (rank, stall) = (self.group.rank(), self.engine.stall());
        let (oldest, offloaded) = (self.calls.oldest_collective(), self.describe_offloaded(links));
        let alone = self.explain_transfer(links, waited).filter(|_| oldest.is_none());
        if let (Some(error), None) = (&alone, &offloaded) {
            self.log_dump(links);
            return Some(error.clone());
        }
        let daemon = self.offload.as_ref().filter(|_| offloaded.is_some());
        let daemon = daemon.and_then(|client| client.daemon());
        let (place, suspect) = match stall.filter(|stall| !stall.call.collective.is_tagged()) {
            Some(Stall { call, number, peer: Some(peer), .. }) => {
                let link = describe_link(links, peer);
                (format!("collective {number}, {call}, waiting for rank {peer} on {link}"), peer)
            }
            Some(Stall { call, number, .. }) => (format!("collective {number}, {call}"), rank),
            None => (offloaded.unwrap_or_else(|| "a call".into()), rank),
        };
        // Ranks that wait in the same call as this one are not behind, whatever it has queued since.
        let (status_query, timeout) = (self.group.status_query(oldest, waited), self.timeout);
        let (control, id) = (&self.group.control, self.group.id());
        let find = async move {
            let mut silent = None;
            if let Some((daemon, id)) = daemon {
                match Arc::clone(&daemon).query(id, DAEMON_STATUS).await.map(|it| it.idle_time) {
                    Some(Some(idle_time)) if idle_time < timeout => {
                        return StallCause::Moving(idle_time);
                    }
                    Some(_) => {}
                    None => silent = Some(daemon.name(rank)),
                }
            }
            let error = match (silent, alone) {
                (None, Some(error)) => return StallCause::Stuck(error),
                (silent, _) => status_query(silent).await,
            };
            let error = if error.ranks().is_empty() { error.blaming([suspect]) } else { error };
            StallCause::Stuck(error.during(format_args!("rank {rank} is stuck in {place}")))
        };
        let (finding, notifier) = (Arc::new(OnceLock::new()), control.notifier().clone());
        self.diagnosis = Diagnosis::Asking(Arc::clone(&finding));
        let task = async move {
            // The calls must end even if a log subscriber panics in there.
            let found = AssertUnwindSafe(find).catch_unwind().await.unwrap_or_else(|_| {
                StallCause::Stuck(Error::new(ErrorKind::Timeout, "a call timed out"))
            });
            _ = finding.set(found);
            notifier.notify(id);
        };
        control.tasks().spawn_dedicated("status", task);
        None
    }

    /// The error for a transfer whose other side has not been posted.
    fn explain_transfer(&self, links: &Links<'_>, waited: Duration) -> Option<Error> {
        let rank = self.group.rank();
        let Transfer { call, tag, peer, .. } = self.calls.timed_transfers().next()?;
        let awaited = match peer {
            Some(peer) => {
                let link = describe_link(links, peer);
                format!("the other side of {call} with tag {tag}, on {link}")
            }
            None => describe_any_source(call, tag),
        };
        let cause = format!("rank {rank} timed out after {waited:.1?}, waiting for {awaited}");
        Some(Error::new(ErrorKind::Timeout, cause).blaming(peer))
    }

    fn log_dump(&self, links: &Links<'_>) {
        if !self.is_abandoning() {
            tracing::warn!("{}", self.dump(links));
        }
    }

    fn has_only_held_calls(&self) -> bool {
        !self.held.is_empty() && self.held.len() == self.calls.running
    }

    fn describe_held(&self) -> Option<String> {
        self.held.oldest().map(|receive| describe_any_source(receive.call, receive.tag))
    }

    fn describe_offloaded(&self, links: &Links<'_>) -> Option<String> {
        let call = self.offload.as_ref()?.stall()?;
        let (transport, link) = links.offload_stats().into_iter().next()?;
        Some(format!("{call} on {}", name_lanes(transport, &link)))
    }

    /// The recent collectives and the state of each lane, for a person to read.
    pub fn dump(&self, links: &Links<'_>) -> String {
        let (config, running) = (self.engine.config(), self.calls.running);
        let (rank, ranks) = (config.rank(), config.ranks());
        let mut lines = vec![format!("rank {rank} of {ranks}, {running} calls in flight")];
        let recent = self.engine.recent();
        lines.extend(recent.map(|(number, call)| format!("collective {number}: {call}")));
        if let Some(Stall { call, peer: Some(peer), .. }) = self.engine.stall() {
            lines.push(format!("waiting for rank {peer} in {call}"));
        }
        lines.extend(self.describe_held().map(|held| format!("waiting for {held}")));
        lines.extend(self.offload.as_ref().and_then(|client| client.stall()));

        let mut list_lanes = |to: String, transport: Transport, link: LinkStats| {
            lines.extend(link.lanes.iter().enumerate().map(|(index, lane)| {
                let (name, sent, received) =
                    (name_lane((index, lane)), lane.sent_bytes, lane.received_bytes);
                format!("{to}, {transport} {name}: sent {sent} B, received {received} B")
            }));
        };
        for peer in links.stats() {
            list_lanes(format!("rank {}", peer.rank), peer.transport, peer.link);
        }
        for (worker, (transport, link)) in links.offload_stats().into_iter().enumerate() {
            list_lanes(format!("DPU worker {worker}"), transport, link);
        }
        lines.extend(self.failure().map(|error| format!("failed: {error}")));
        lines.join("\n  ")
    }
}

fn describe_any_source(Call { count, dtype, .. }: Call, tag: u64) -> String {
    format!("any rank to send {count} of {dtype} with tag {tag}")
}

fn describe_link(links: &Links<'_>, peer: Rank) -> String {
    let link = links.stats().into_iter().find(|link| link.rank == peer as usize);
    link.map_or("a link that has not opened".into(), |it| name_lanes(it.transport, &it.link))
}

fn name_lanes(transport: Transport, link: &LinkStats) -> String {
    let lanes = Vec::from_iter(link.lanes.iter().enumerate().map(name_lane));
    format!("{transport} {}", lanes.join(", "))
}

fn name_lane((index, lane): (usize, &LaneStats)) -> String {
    let port = lane.source_port.map(|port| format!(" from port {port}")).unwrap_or_default();
    format!("lane {index}{port}{}", if lane.is_down { " (down)" } else { "" })
}
