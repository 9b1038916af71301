//! How a communicator notices a failure, and how it ends. No step waits, since others share its worker.
//!
//! ```text
//! Running      calls move. After the timeout, a task finds out why they do not
//! Suspecting   a link was lost. Its cause is often a failure elsewhere, which may yet be reported
//! Quiescing    the ranks have been told, and the channels are closing
//! Ended        nothing can touch the calls' memory, or it is quarantined
//! Over         it has also been dropped
//! ```

use std::time::Instant;

use outrigger_core::Rank;
use outrigger_fabric::endpoint::{Closing, Links, Side};
use outrigger_fabric::timeouts::{
    DAEMON_CAUSE, HOST_QUIESCE, LAST_CALL, LAST_FRAMES, QUIESCE_CHECK, ROOT_CAUSE, SESSION_MESSAGE,
};

use super::driver::Driver;
use crate::{Error, ErrorKind, PeerStats, Transport};

pub enum Phase {
    Running,
    Suspecting { error: Error, until: Instant },
    Quiescing { error: Error, until: Instant },
    Ended { error: Error, is_quiesced: bool },
    Over,
}

/// What may still end well after a rank was lost.
#[derive(Clone, Copy)]
pub struct Finishing {
    /// The last collective that had been made by then.
    last_call: u64,
    /// When they are given up, unless they move.
    until: Instant,
}

impl Driver {
    /// Goes on to the next phase if it is time to. Returns whether it did.
    pub(super) fn advance_phase(&mut self, links: &mut Links<'_>, now: Instant) -> bool {
        match &self.phase {
            Phase::Running if self.is_dropped && self.calls.running == 0 => {
                links.linger(self.timeout);
                // With no call in flight, it may not have acted on a failure that was reported.
                self.group.failure().inspect(|error| suspect_blamed(error, links));
                self.phase = Phase::Over;
            }
            Phase::Running => {
                if self.finish_start(links) {
                    return true;
                }
                let is_starting = self.start_by.is_some();
                match self.offload.as_mut().map_or(Ok(false), |it| it.housekeep(is_starting, now)) {
                    Ok(true) => {}
                    Ok(false) => {
                        let Some(error) = self.detect_failure(links, now) else { return false };
                        self.fail(error, links);
                    }
                    // It has already waited for a cause.
                    Err(error) => {
                        self.begin_quiescing(self.departure_error().unwrap_or(error), links)
                    }
                }
            }
            Phase::Suspecting { error, until } => {
                let reported = self.group.failure().or_else(|| self.departure_error());
                let Some(error) = reported.or_else(|| (now >= *until).then(|| error.clone()))
                else {
                    return false;
                };
                self.begin_quiescing(error, links);
            }
            Phase::Quiescing { error, until } => {
                let overdue = now.checked_duration_since(*until);
                let sides = [Side::Peers, Side::Offload].map(|side| links.close(side, overdue));
                if sides.contains(&Closing::Pending) {
                    return false;
                }
                let (error, is_quiesced) = (error.clone(), sides == [Closing::Quiesced; 2]);
                self.first_failed = self.calls.oldest_collective();
                self.calls.fail_all(is_quiesced);
                self.phase = Phase::Ended { error, is_quiesced };
            }
            Phase::Ended { .. } if self.is_dropped => self.phase = Phase::Over,
            Phase::Ended { .. } | Phase::Over => return false,
        }
        true
    }

    /// When the phase must be looked at again.
    pub(super) fn phase_due(&self) -> Option<Instant> {
        match self.phase {
            Phase::Running => {
                let own = match self.start_by {
                    Some(start_by) => self.offload.as_ref().map(|_| start_by + SESSION_MESSAGE),
                    None => self
                        .finishing
                        .map(|it| it.until)
                        .or_else(|| self.expires_at().into_iter().chain(self.ping_due()).min()),
                };
                own.into_iter().chain(self.offload.as_ref().and_then(|it| it.due())).min()
            }
            Phase::Suspecting { until, .. } => Some(until),
            Phase::Quiescing { .. } => Some(Instant::now() + QUIESCE_CHECK),
            Phase::Ended { .. } | Phase::Over => None,
        }
    }

    /// Returns true once, when the links round the ring are open and the daemon is ready.
    fn finish_start(&mut self, links: &mut Links<'_>) -> bool {
        let is_ready = self.offload.as_ref().is_none_or(|client| client.is_ready());
        if self.awaits_ring && links.open_ring(None) {
            self.awaits_ring = false;
            return true;
        }
        self.start_by.take_if(|deadline| links.open_ring(Some(*deadline)) && is_ready).is_some()
    }

    /// Why it waits for something that will never come, if it does.
    fn detect_failure(&mut self, links: &mut Links<'_>, now: Instant) -> Option<Error> {
        let reported = self.group.failure();
        if reported.as_ref().is_some_and(|error| !self.may_finish(error, links, now)) {
            return reported;
        }
        let known = links.take_failure().or_else(|| self.departure_error());
        let known = known.or_else(|| self.closed_peer_error());
        self.ping_if_due(now);
        // Calls that may finish have a shorter limit, which holds for untimed ones too.
        known.or_else(|| if reported.is_some() { None } else { self.expiry(links, now) })
    }

    /// Whether calls go on although `error` was reported. A rank that exits without leaving may have
    /// done its part in those that are in flight. If it has not, whoever needs it finds its channel
    /// closed and closes its own, and so the failure reaches all the same.
    fn may_finish(&mut self, error: &Error, links: &Links<'_>, now: Instant) -> bool {
        if error.kind() != ErrorKind::PeerLost || self.start_by.is_some() {
            return false;
        }
        if self.finishing.is_none() {
            self.stalled_since = None;
        }
        let is_lost =
            |peer: Option<Rank>| peer.is_some_and(|it| error.ranks().contains(&(it as usize)));
        let last_call = self.finishing.map_or(self.engine.submitted(), |it| it.last_call);
        let awaited =
            self.engine.stall().and_then(|stall| stall.peer).filter(|&it| is_lost(Some(it)));
        // A QP does not tell of its peer's end.
        let is_unheard = |peer: &PeerStats| {
            Some(peer.rank as Rank) == awaited && peer.transport == Transport::Verbs
        };
        let grace = if links.stats().iter().any(is_unheard) { LAST_FRAMES } else { LAST_CALL };
        let until = *self.stalled_since.get_or_insert(now) + grace;
        self.finishing = Some(Finishing { last_call, until });
        now < until
            && (self.calls.oldest_collective().is_some_and(|oldest| oldest <= last_call)
                || self
                    .calls
                    .transfers()
                    .any(|it| (it.is_receive() || it.call.offloaded) && is_lost(it.peer)))
    }

    /// Stops the engine. The calls end, with the job's first failure, once nothing writes their data.
    #[cold]
    pub fn fail(&mut self, error: Error, links: &mut Links<'_>) {
        if !matches!(self.phase, Phase::Running | Phase::Suspecting { .. }) {
            return;
        }
        if !error.may_be_secondary() || self.group.failure().is_some() {
            return self.begin_quiescing(error, links);
        }
        // The daemon's account of a lost link waits for such a report too, and says more than this one.
        let grace = if self.offload.is_some() { DAEMON_CAUSE } else { ROOT_CAUSE };
        self.phase = Phase::Suspecting { error, until: Instant::now() + grace };
        self.group.control.notifier().notify(self.group.id());
    }

    fn begin_quiescing(&mut self, error: Error, links: &mut Links<'_>) {
        if self.is_abandoning() && matches!(error.kind(), ErrorKind::Timeout | ErrorKind::PeerLost)
        {
            self.group.leave();
        }
        let error = self.group.report(error);
        tracing::debug!(%error, "the communicator failed");
        suspect_blamed(&error, links);
        self.phase = Phase::Quiescing { error, until: Instant::now() + HOST_QUIESCE };
    }

    /// Whether it is draining, with only transfers left. If those time out or lose their peer, that
    /// is no failure of the other ranks.
    pub(super) fn is_abandoning(&self) -> bool {
        self.is_draining && self.calls.oldest_collective().is_none()
    }

    /// What a new call fails with, if the communicator takes no more.
    #[cold]
    pub fn failure(&self) -> Option<Error> {
        match &self.phase {
            Phase::Quiescing { error, .. } | Phase::Ended { error, .. } => Some(error.clone()),
            _ => self.group.failure(),
        }
    }
}

fn suspect_blamed(error: &Error, links: &mut Links<'_>) {
    if matches!(error.kind(), ErrorKind::Timeout | ErrorKind::PeerLost) {
        error.ranks().iter().for_each(|&rank| links.suspect(rank));
    }
}
