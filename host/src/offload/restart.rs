//! Moves a communicator's offloaded collectives to the hosts when a daemon goes, and back.
//!
//! ```text
//! Dpu ──▶ Leaving ──▶ Hosts ──▶ Dpu, in the next generation
//! ```
//!
//! No daemon touches a collective's data until all have it. So a rank whose daemon is draining or
//! gone tells the others a *cutoff*: the number from which its daemon will have none. A rank that has
//! completed its collectives below the cutoff closes its channels to its own daemon, and runs the
//! rest on the [standby engine](super::standby), those that it had posted too.
//!
//! Ranks need not wait to hear the same cutoff. A collective that has completed on one DPU was with
//! every daemon, so no lower cutoff can name it.
//!
//! Sends and receives have no common order, and cannot be taken back. New ones stay on the hosts
//! from the first cutoff on, and their fingerprints show if two ranks heard of it on different sides
//! of one.

#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use outrigger_core::engine::Token;
use outrigger_fabric::endpoint::{Links, MAX_GENERATION, Member, offload_id};
use outrigger_fabric::session::SessionInfo;
use outrigger_fabric::timeouts::{DAEMON_CAUSE, LAST_TRANSFERS, LATE_CUTOFF, ROOT_CAUSE, backoff};

use super::client::{Client, Place, forget};
use super::session::Fault;
use super::standby::{Standby, Step};
use crate::{Error, ErrorKind, Result};

impl Client {
    /// Takes in what the daemon and the other ranks have said, as a call is about to be posted.
    pub fn refresh(&mut self) {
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
        let health = self.session.health(self.id);
        let posted = (health.is_ending || self.link_error.is_some()).then_some(self.last_posted);
        let own = posted.into_iter().chain(health.last_call).min().map(|it| it.saturating_add(1));
        let known = self.cutoff.into_iter().chain(self.group.cutoff(self.generation)).min();
        self.cutoff = own.into_iter().chain(known).min();
        if let Some(cutoff) = self.cutoff.filter(|_| self.cutoff != known) {
            self.group.cut_off(self.generation, cutoff);
        }
        self.has_moved |= self.cutoff.is_some();
    }

    /// Whether some call can end nowhere but on this generation's DPUs.
    fn needs_dpu(&self) -> bool {
        let is_below = |number| self.cutoff.is_none_or(|cutoff| number < cutoff);
        self.transfers > 0 || self.collectives.front().is_some_and(|it| is_below(it.number))
    }

    /// Acts on notifications and the clock. Returns whether a cutoff is new, or why the calls must fail.
    pub fn housekeep(&mut self, is_starting: bool, now: Instant) -> Result<bool> {
        let before = self.cutoff;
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
        let is_reported = grace != LAST_TRANSFERS && self.group.failure().is_some();
        if now >= since + grace || is_reported { Err(error) } else { Ok(self.cutoff != before) }
    }

    /// What keeps the DPU from ending its calls, and for how long that may yet be put right.
    fn failure(&self, is_starting: bool) -> Option<(Error, Duration)> {
        match (self.session.health(self.id).fault, &self.link_error) {
            (Some(Fault::Gone(error)), _) => Some((error, Duration::ZERO)),
            (Some(Fault::Interrupted(error)), _)
                if !is_starting && self.transfers == 0 && self.group.failure().is_none() =>
            {
                Some((error, LATE_CUTOFF))
            }
            (Some(Fault::Interrupted(error) | Fault::Secondary(error)), _) => {
                Some((error, ROOT_CAUSE))
            }
            (None, Some(error)) => Some((error.clone(), DAEMON_CAUSE)),
            (None, None) if self.transfers > 0 && self.awaits_hosts() => {
                let cause = format!(
                    "a daemon is restarting, and a send or a receive is still with {}",
                    self.name()
                );
                Some((
                    Error::new(ErrorKind::PeerLost, cause).blaming([self.group.rank()]),
                    LAST_TRANSFERS,
                ))
            }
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

    /// The part of a poll that follows a cutoff. The host has made `submitted` collectives.
    #[cold]
    pub(super) fn poll_after(
        &mut self,
        (cutoff, submitted): (u64, u64),
        links: &mut Links<'_>,
        complete: impl FnOnce(Token),
    ) -> Result<bool> {
        match self.place {
            Place::Dpu if self.needs_dpu() || submitted + 1 < cutoff => return Ok(false),
            Place::Dpu => {
                self.leave();
                tracing::info!(
                    rank = self.group.rank(),
                    cutoff,
                    "moving to the hosts while a daemon is away"
                );
            }
            Place::Leaving { .. } if links.leave_offload() => self.place = Place::Hosts,
            Place::Leaving { .. } => return Ok(false),
            Place::Hosts => return self.poll_standby(links, complete),
        }
        Ok(true)
    }

    fn poll_standby(
        &mut self,
        links: &mut Links<'_>,
        complete: impl FnOnce(Token),
    ) -> Result<bool> {
        let Some(&first) = self.collectives.front() else { return Ok(false) };
        let standby =
            self.standby.get_or_insert_with(|| Box::new(Standby::new(self.config.clone())));
        if standby.is_idle() {
            let session = self.reconnector.poll(&self.group.control, links);
            let session = session.filter(|_| self.generation < MAX_GENERATION);
            standby.begin(
                first.number,
                session.as_ref().map(|it| &it.info),
                &mut links.standby(),
            )?;
            if let Some(session) = session {
                self.session = session;
            }
            return Ok(true);
        }
        // SAFETY: the call has not ended, so whoever submitted it still keeps the data, and the
        // daemon has let go of it.
        match unsafe { standby.poll(&first.command, &mut links.standby()) }? {
            Step::Pending(moved) => return Ok(moved),
            Step::Completed => {
                forget(&mut self.collectives, first.token);
                complete(first.token);
            }
            Step::Resumed(infos) => self.resume(infos, links),
        }
        Ok(true)
    }

    fn resume(&mut self, infos: Vec<SessionInfo>, links: &mut Links<'_>) {
        self.generation += 1;
        let workers = infos.iter().map(|info| info.workers);
        self.spec.workers = workers.fold(self.session.info.workers, u32::min);
        let member = |(info, host): (SessionInfo, &Member)| Member {
            address: info.address,
            id: offload_id(host.id, self.generation),
        };
        self.spec.members =
            infos.into_iter().zip(self.group.members().iter()).map(member).collect();
        self.spec.preconnect = false;
        self.enter(links);
        self.session.start(&self.group, self.spec.clone());
        tracing::info!(rank = self.group.rank(), "offloading to {} again", self.name());
        self.refresh();
        for index in 0..self.collectives.len() {
            // SAFETY: the call has not ended, so whoever submitted it still keeps the data.
            unsafe { self.post_collective(self.collectives[index], links) };
        }
    }
}
