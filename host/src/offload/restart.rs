//! Moves a communicator's offloaded calls to the hosts when a daemon goes, and back.
//!
//! ```text
//! daemon A         rank A          rank B         daemon B
//!    ── Withdrawn ──▶
//!                     ── cutoff ──▶
//!                                     ── Withdraw ───▶
//!                                     ◀─ Withdrawn ───
//!                     ◀══ standby ══▶                      until all have a daemon again
//! ```
//!
//! A *cutoff* is a number from which some daemon will take part in no collective: it has withdrawn
//! them, or its rank has not posted them. No daemon begins a collective without every other's vote, so
//! those never run on the DPUs. A rank that knows of a cutoff posts no more, tells the others the
//! lowest that it knows, and asks its daemon to withdraw the same. Once its collectives below the
//! cutoff are complete, it closes its channels to the daemon and runs the rest on the
//! [standby engine](super::standby).
//!
//! Results are right because a rank takes back only what its *own* daemon has withdrawn, and so has
//! not touched, and because the standby runs a collective only if every rank comes to it. No rank is
//! left waiting because each withdrawal becomes a cutoff, which a daemon obeys whatever the state of
//! its links.
//!
//! [Sends and receives](super::transfers) have no common order. A rank takes back whichever its
//! daemon still has when it leaves.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Instant;

use outrigger_core::engine::Token;
use outrigger_fabric::endpoint::{Links, MAX_GENERATION};
use outrigger_fabric::session::SessionInfo;
use outrigger_fabric::timeouts::{DAEMON_CAUSE, HOST_QUIESCE, backoff};

use super::client::{Client, Mode, forget};
use super::session::Failure;
use super::standby::{Standby, StandbyPoll};
use crate::Result;

/// The cutoff of a rank whose own daemon has gone before the first collective, which is number 1. It
/// tells ranks that are still starting why their daemons cannot reach that one.
const GONE_AT_START: u64 = 0;

impl Client {
    /// Takes in what the daemon and the other ranks have said, as a call is about to be posted.
    pub(super) fn refresh(&mut self) {
        // Otherwise a rank with no threads would post to a daemon that went long ago.
        if let Some(executor) = self.group.control.tasks().threadless() {
            executor.turn();
        }
        self.update_cutoff();
    }

    fn update_cutoff(&mut self) {
        if self.mode != Mode::Dpu {
            return;
        }
        let (health, heard) = (self.health(), self.group.cutoff(self.epoch));
        let known = [self.cutoff, heard, health.cutoff].into_iter().flatten().min();
        if known.is_none() && health.takes_calls() && self.link_error.is_none() {
            return;
        }
        let cutoff = match known.unwrap_or(u64::MAX).min(self.last_posted + 1) {
            1 if health.session.is_draining || health.session.is_lost => GONE_AT_START,
            cutoff => cutoff,
        };
        if self.cutoff.replace(cutoff) == Some(cutoff) {
            return;
        }
        self.has_moved = true;
        if heard != Some(cutoff) {
            self.group.announce_cutoff(self.epoch, cutoff);
        }
        if let Some(session) = &self.session {
            session.withdraw(self.id, cutoff);
        }
    }

    /// Whether its daemon has a call that it cannot take back.
    fn needs_dpu(&self) -> bool {
        let oldest =
            self.collectives.front().map(|it| it.number).filter(|&it| it <= self.last_posted);
        let health = self.health();
        if let Some((cutoff, withdrawn_from)) = self.cutoff.zip(health.withdrawn_from) {
            return oldest.is_some_and(|number| number < cutoff.max(withdrawn_from));
        }
        // Transfers await the answer only so that the daemon does not take their end for a failure.
        oldest.is_some() || (self.posted_transfers > 0 && !health.session.is_silent)
    }

    /// Acts on notifications and the clock. Returns whether a cutoff is new, or why the calls must fail.
    pub fn housekeep(&mut self, is_starting: bool, now: Instant) -> Result<bool> {
        let before = self.cutoff;
        // Only a restart excuses a daemon that does not start.
        let is_starting = is_starting
            && !self.health().session.is_draining
            && self.group.cutoff(0) != Some(GONE_AT_START);
        if !is_starting {
            self.update_cutoff();
        }
        let is_needed = self.mode == Mode::Dpu && (is_starting || self.needs_dpu());
        let lost_link = || Some(Failure { error: self.link_error.clone()?, grace: DAEMON_CAUSE });
        let fault = if is_needed { self.health().fault.or_else(lost_link) } else { None };
        let reported = self.group.failure();
        let Some(Failure { error, grace }) = fault else {
            self.failing = None;
            // A failed job's ranks will not come to the standby.
            let has_stalled = self.mode != Mode::Hosts && self.awaits_standby();
            return reported.filter(|_| has_stalled).map_or(Ok(self.cutoff != before), Err);
        };
        let since = self.failing.filter(|it| it.1 == grace).map_or(now, |it| it.0);
        self.failing = Some((since, grace));
        if now < since + grace && reported.is_none() {
            Ok(self.cutoff != before)
        } else {
            Err(error)
        }
    }

    /// Whether its oldest collective is to run on the hosts.
    fn awaits_standby(&self) -> bool {
        self.cutoff.zip(self.collectives.front()).is_some_and(|(at, it)| it.number >= at)
    }

    /// When to look again, since a daemon's last confirmation may wake nobody.
    pub fn due(&self) -> Option<Instant> {
        match self.mode {
            Mode::Leaving { since } if self.awaits_hosts() => {
                Some(Instant::now() + backoff(since.elapsed()))
            }
            _ => self.failing.map(|(since, grace)| since + grace),
        }
    }

    /// The part of a poll from a cutoff until all ranks are back on their DPUs.
    #[cold]
    pub(super) fn poll_restart(
        &mut self,
        links: &mut Links<'_>,
        complete: impl FnOnce(Token),
    ) -> Result<bool> {
        match (self.mode, self.cutoff) {
            (Mode::Dpu, Some(cutoff)) if !self.needs_dpu() => {
                self.leave();
                let rank = self.group.rank();
                tracing::info!(rank, cutoff, "moving to the hosts while a daemon is away");
            }
            (Mode::Leaving { since }, _) => {
                if !links
                    .leave_offload(self.health().session.is_lost && since.elapsed() >= HOST_QUIESCE)
                {
                    return Ok(false);
                }
                self.transfers.iter_mut().for_each(|it| it.take_back());
                self.mode = Mode::Hosts;
            }
            _ => return self.poll_standby(links, complete),
        }
        Ok(true)
    }

    fn poll_standby(
        &mut self,
        links: &mut Links<'_>,
        complete: impl FnOnce(Token),
    ) -> Result<bool> {
        let is_away = self.mode == Mode::Hosts;
        let first = self.collectives.front().copied().filter(|_| is_away);
        if self.standby.as_ref().is_none_or(|it| it.is_idle()) {
            let wants_vote = is_away && std::mem::take(&mut self.wants_vote);
            return match first {
                None if !wants_vote => Ok(false),
                _ => self.vote(first.map(|it| it.number), links),
            };
        }
        let Some(standby) = &mut self.standby else { return Ok(false) };
        let command = first.as_ref().map(|it| &it.command);
        // SAFETY: the call has not ended, so whoever submitted it still keeps the data, and the
        // daemon has let go of it.
        match (unsafe { standby.poll(command, &mut links.standby()) }?, first) {
            (StandbyPoll::Pending(moved), _) => return Ok(moved),
            (StandbyPoll::Completed, Some(first)) => {
                forget(&mut self.collectives, first.token);
                complete(first.token);
            }
            (StandbyPoll::Completed, None) => {}
            (StandbyPoll::Resumed(infos), _) => self.resume(&infos, links),
        }
        Ok(true)
    }

    /// Begins the vote before the collective `number`. With no collective it votes only to return.
    fn vote(&mut self, number: Option<u64>, links: &mut Links<'_>) -> Result<bool> {
        let session = self.reconnector.poll(&self.group.control, links);
        self.session = session.filter(|_| self.epoch < MAX_GENERATION);
        let info = self.session.as_ref().map(|it| &it.info);
        if number.is_none() && info.is_none() {
            return Ok(false);
        }
        let standby =
            self.standby.get_or_insert_with(|| Box::new(Standby::new(self.config.clone())));
        let was_posted = number.is_some_and(|it| it <= self.last_posted);
        standby.begin(number, was_posted, info, &mut links.standby()).map(|()| true)
    }

    fn resume(&mut self, infos: &[SessionInfo], links: &mut Links<'_>) {
        // This rank voted to return to the DPUs, which it does only with a session.
        let Some(session) = self.session.take() else { return };
        (self.epoch, self.spec.preconnect) = (self.epoch + 1, false);
        self.enter(Arc::clone(&session), infos, links);
        session.start(&self.group, self.spec.clone());
        tracing::info!(rank = self.group.rank(), "offloading to {} again", self.name());
        self.refresh();
        for index in 0..self.collectives.len() {
            // SAFETY: the call has not ended, so whoever submitted it still keeps the data.
            unsafe { self.post_collective(self.collectives[index], links) };
        }
    }
}
