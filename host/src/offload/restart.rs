//! Moves a communicator's offloaded calls to the hosts when a daemon goes, and back.
//!
//! ```text
//! Dpu ──▶ Leaving ──▶ Hosts ──▶ Dpu, in the next generation
//! ```
//!
//! No daemon touches a collective's data until all have it. So a rank whose daemon is draining or
//! gone posts no more, and tells the others a *cutoff*: the number from which its daemon will have no
//! collective. They post no more either, and one that is behind lowers the cutoff, so nobody waits for
//! a late rank. A rank that has completed its collectives below the cutoff closes its channels to its
//! own daemon, and runs the rest on the [standby engine](super::standby), those that it had posted too.
//!
//! Ranks need not wait to hear the same cutoff. A collective that has completed on one DPU was with
//! every daemon, so no lower cutoff can name it.
//!
//! A rank that is stopped gives no cutoff. So a daemon whose drain times out, or that loses another,
//! *withdraws* the collectives that it has not begun, and its rank takes them back. That rank tells
//! nobody, since another daemon may have begun one. The standby's vote shows that none has: only ranks
//! whose data is untouched come to it with that number.
//!
//! [Sends and receives](super::transfers) have no common order. A rank takes back whichever its
//! daemon still has when it leaves.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use outrigger_core::engine::Token;
use outrigger_fabric::endpoint::{Links, MAX_GENERATION};
use outrigger_fabric::session::SessionInfo;
use outrigger_fabric::timeouts::{DAEMON_CAUSE, HOST_QUIESCE, ROOT_CAUSE, backoff};

use super::client::{Client, Place, forget};
use super::session::Fault;
use super::standby::{Standby, Step};
use crate::{Error, Result};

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
        if self.place != Place::Dpu {
            return;
        }
        let health = self.health();
        let known = self.cutoff.into_iter().chain(self.group.cutoff(self.generation)).min();
        let is_ending = (health.is_ending || self.link_error.is_some()) && !self.has_lost_calls();
        let posted = (is_ending || known.is_some()).then_some(self.last_posted);
        let own = posted.into_iter().chain(health.last_call).min().map(|it| it.saturating_add(1));
        self.cutoff = own.into_iter().chain(known).min();
        if let Some(cutoff) = self.cutoff.filter(|_| self.cutoff != known) {
            self.group.cut_off(self.generation, cutoff);
        }
        self.has_moved |= self.cutoff.is_some();
    }

    /// Whether some call can end nowhere but on this generation's DPUs.
    fn needs_dpu(&self) -> bool {
        let is_below = |number| self.cutoff.is_none_or(|cutoff| number < cutoff);
        self.collectives.front().is_some_and(|it| is_below(it.number))
            || (self.posted_transfers > 0 && self.has_lost_calls())
    }

    /// Whether its daemon seems to have gone with no warning while it had calls, which then fail.
    fn has_lost_calls(&self) -> bool {
        let is_lost = |fault| matches!(fault, Fault::Gone(_));
        self.calls.unfinished().is_some()
            && !self.is_draining()
            && self.health().fault.map_or(self.link_error.is_some(), is_lost)
    }

    fn is_lost(&self) -> bool {
        self.session.as_ref().is_some_and(|it| it.is_lost())
    }

    fn is_draining(&self) -> bool {
        self.session.as_ref().is_some_and(|it| it.is_draining())
    }

    /// Acts on notifications and the clock. Returns whether a cutoff is new, or why the calls must fail.
    pub fn housekeep(&mut self, is_starting: bool, now: Instant) -> Result<bool> {
        let before = self.cutoff;
        // Only a restart excuses a daemon that does not start. No rank has a call yet, so its cutoff is 1.
        let is_starting = is_starting && !self.is_draining() && self.group.cutoff(0) != Some(1);
        if !is_starting {
            self.update_cutoff();
        }
        let is_needed = self.place == Place::Dpu && (is_starting || self.needs_dpu());
        let failure = if is_needed { self.failure(is_starting) } else { None };
        let Some((error, grace)) = failure else {
            self.failing = None;
            return Ok(self.cutoff != before);
        };
        // The grace is for a cutoff that makes it harmless, or the report of its cause.
        let since = self.failing.filter(|it| it.1 == grace).map_or(now, |it| it.0);
        self.failing = Some((since, grace));
        let is_reported = self.group.failure().is_some();
        if now < since + grace && !is_reported {
            return Ok(self.cutoff != before);
        }
        match self.withdrawn() {
            Some(number) if !is_reported && !self.has_lost_calls() => {
                (self.cutoff, self.failing) = (Some(number), None);
                Ok(true)
            }
            _ => Err(error),
        }
    }

    /// The number of its oldest collective, if the daemon has withdrawn that.
    fn withdrawn(&self) -> Option<u64> {
        let from = self.health().withdrawn_from?;
        self.collectives.front().map(|it| it.number).filter(|&number| number >= from)
    }

    /// What keeps the DPU from ending its calls, and for how long that may yet be put right.
    fn failure(&self, is_starting: bool) -> Option<(Error, Duration)> {
        let health = self.health();
        match (health.fault, &self.link_error) {
            // A daemon that has drained has sent every completion, but by other connections.
            (Some(Fault::Gone(error)), _)
                if health.last_call.or(health.withdrawn_from).is_some() =>
            {
                Some((error, ROOT_CAUSE))
            }
            (Some(Fault::Gone(error)), _) => Some((error, Duration::ZERO)),
            // Other workers still have the collectives before those that were withdrawn.
            (Some(Fault::Interrupted(_)), _)
                if !is_starting
                    && !self.is_lost()
                    && self.group.failure().is_none()
                    && self.withdrawn().is_none() =>
            {
                None
            }
            (Some(Fault::Interrupted(error) | Fault::Secondary(error)), _) => {
                Some((error, ROOT_CAUSE))
            }
            (None, Some(error)) => Some((error.clone(), DAEMON_CAUSE)),
            (None, None) => None,
        }
    }

    /// When to look again, since a daemon's last confirmation may wake nobody.
    pub fn due(&self) -> Option<Instant> {
        match self.place {
            Place::Leaving { since } if self.awaits_hosts() => {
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
        match (self.place, self.cutoff) {
            (Place::Dpu, Some(cutoff)) if !self.needs_dpu() => {
                self.leave();
                let rank = self.group.rank();
                tracing::info!(rank, cutoff, "moving to the hosts while a daemon is away");
            }
            (Place::Leaving { since }, _) => {
                if !links.leave_offload(self.is_lost() && since.elapsed() >= HOST_QUIESCE) {
                    return Ok(false);
                }
                self.transfers.iter_mut().for_each(|it| it.take_back());
                self.place = Place::Hosts;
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
        let is_away = self.place == Place::Hosts;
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
            (Step::Pending(moved), _) => return Ok(moved),
            (Step::Completed, Some(first)) => {
                forget(&mut self.collectives, first.token);
                complete(first.token);
            }
            (Step::Completed, None) => {}
            (Step::Resumed(infos), _) => self.resume(&infos, links),
        }
        Ok(true)
    }

    /// Begins the vote before the collective `number`. With no collective it votes only to return.
    fn vote(&mut self, number: Option<u64>, links: &mut Links<'_>) -> Result<bool> {
        let session = self.reconnector.poll(&self.group.control, links);
        self.session = session.filter(|_| self.generation < MAX_GENERATION);
        let info = self.session.as_ref().map(|it| &it.info);
        if number.is_none() && info.is_none() {
            return Ok(false);
        }
        let standby =
            self.standby.get_or_insert_with(|| Box::new(Standby::new(self.config.clone())));
        standby.begin(number, info, &mut links.standby()).map(|()| true)
    }

    fn resume(&mut self, infos: &[SessionInfo], links: &mut Links<'_>) {
        // It has voted to, so it has one.
        let Some(session) = self.session.take() else { return };
        (self.generation, self.spec.preconnect) = (self.generation + 1, false);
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
