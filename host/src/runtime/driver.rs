//! One communicator's engine and calls, as its endpoint's worker moves them.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use outrigger_core::Rank;
use outrigger_core::call::{Call, Collective};
use outrigger_core::engine::{Command, Config, Engine, Location, MAX_IN_FLIGHT, Refusal};
use outrigger_fabric::CallRegions;
use outrigger_fabric::endpoint::{Links, Progress};
use outrigger_fabric::job::Group;
use outrigger_fabric::progress::Waiter;
use outrigger_fabric::timeouts::BUSY_POLL;

use super::calls::{CallId, CallState, Calls, Deliveries, Kind, MatchedRank, Transfer};
use super::command;
use super::diagnosis::Diagnosis;
use super::failure::{Finishing, Phase};
use super::held::{Held, HeldReceive};
use crate::data::Described;
use crate::offload::Client;
use crate::{Error, ErrorKind, Operation, Result};

pub struct Driver {
    pub(super) engine: Engine,
    pub offload: Option<Client>,
    pub calls: Calls,
    pub(super) held: Held,
    pub(super) group: Arc<Group>,
    pub timeout: Duration,
    /// When the calls in flight were first seen to be stuck.
    pub(super) stalled_since: Option<Instant>,
    /// When it last had the hosts checked, for calls that were stuck.
    pub(super) pinged_at: Option<Instant>,
    /// What is being done about that, once they have timed out.
    pub(super) diagnosis: Diagnosis,
    /// When it must have reached its neighbours, until it has.
    pub(super) start_by: Option<Instant>,
    /// Whether a caller waits for the links to its neighbours, with no failure if they are late.
    pub awaits_ring: bool,
    pub(super) phase: Phase,
    pub(super) finishing: Option<Finishing>,
    /// The first collective that failed.
    pub(super) first_failed: Option<u64>,
    /// Whether the program will make no more calls on it.
    pub is_draining: bool,
    pub is_dropped: bool,
}

/// How a call failed.
pub struct CallFailure {
    pub error: Error,
    pub must_quarantine: bool,
}

impl Driver {
    pub fn new(
        config: Config,
        offload: Option<Client>,
        group: Arc<Group>,
        timeout: Duration,
        start_by: Option<Instant>,
    ) -> Self {
        Self {
            engine: Engine::borrowing(config),
            offload,
            calls: Calls::default(),
            held: Held::default(),
            group,
            timeout,
            stalled_since: None,
            pinged_at: None,
            diagnosis: Diagnosis::None,
            start_by,
            awaits_ring: false,
            phase: Phase::Running,
            finishing: None,
            first_failed: None,
            is_draining: false,
            is_dropped: false,
        }
    }

    /// The number of the latest collective.
    pub fn sequence(&self) -> u64 {
        self.engine.submitted()
    }

    /// The number up to which no collective is running or has failed.
    pub fn completed(&self) -> u64 {
        let first_open = self.first_failed.or_else(|| self.calls.oldest_collective());
        first_open.map_or(self.sequence(), |number| number - 1)
    }

    /// How long the calls have not moved.
    pub fn stalled_for(&self) -> Duration {
        self.stalled_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// Whether it has neither reached its neighbours nor ended.
    pub fn is_starting(&self) -> bool {
        self.start_by.is_some() && !self.has_ended()
    }

    /// Why it ended before it had reached them.
    pub fn start_failure(&self) -> Option<Error> {
        self.start_by.and_then(|_| self.failure())
    }

    /// Whether it has failed, and so have all its calls.
    #[inline]
    pub fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Ended { .. } | Phase::Over)
    }

    /// Whether some thread must drive now. Calls that a DPU can finish alone need none until
    /// somebody waits for them.
    #[inline]
    pub fn needs_driving(&self) -> bool {
        self.is_busy()
            && (self.waits_on_peers()
                || self.calls.has_wakers
                || self.is_dropped
                || !matches!(self.phase, Phase::Running)
                || self.offload.as_ref().is_some_and(|client| client.calls.needs_host()))
    }

    /// Whether some call needs this host's own links to its peers.
    #[inline]
    pub fn waits_on_peers(&self) -> bool {
        self.engine.in_flight() > 0
            || !self.held.is_empty()
            || self.offload.as_ref().is_some_and(Client::awaits_hosts)
    }

    /// Says what [`Driver::submit`] would refuse.
    pub fn check(
        &mut self,
        operation: &Operation,
        data: Described,
        links: &mut Links<'_>,
    ) -> Result<()> {
        let command = command::build(operation, data, self.engine.config(), self.calls.next().1)?;
        // SAFETY: the tables were just built.
        unsafe { self.engine.check(&command, links) }
            .map(drop)
            .map_err(|refusal| command::refused(operation, refusal))
    }

    /// Starts a call. A small collective like an earlier one is then polled for as long as
    /// `waiter` allows, if there is one. If that completes it, the result is `None`, and the call has
    /// been spared the bookkeeping of one that must be waited for.
    ///
    /// # Safety
    ///
    /// `data` must stay valid, and be left alone, until the call has ended. With a `waiter`, no
    /// other call may be running.
    #[inline(always)]
    pub unsafe fn submit(
        &mut self,
        operation: &Operation,
        data: &Described,
        links: &mut Links<'_>,
        waiter: Option<&mut Waiter>,
    ) -> Result<Option<CallId>> {
        let waiter = match waiter {
            // SAFETY: the caller's promise is the same.
            Some(waiter) if unsafe { self.submit_cached(operation, data, links) } => waiter,
            // SAFETY: as above.
            _ => return unsafe { self.submit_any(operation, data, links) }.map(Some),
        };
        waiter.reset();
        loop {
            match self.engine.poll_cached(links) {
                Ok((_, true)) => {
                    links.flush();
                    return Ok(None);
                }
                Ok((true, _)) if !links.flush() => break,
                Ok(_) if !waiter.pause_briefly(links.all()) => break,
                Ok((moved, _)) => links.poll_nics(waiter, moved),
                Err(fault) => {
                    self.fail(fault.into(), links);
                    break;
                }
            }
        }
        Ok(Some(self.begin_cached()))
    }

    /// Starts a collective if it stays on the host and has a cached plan.
    ///
    /// # Safety
    ///
    /// As for [`Driver::submit`].
    #[inline(always)]
    unsafe fn submit_cached(
        &mut self,
        operation: &Operation,
        data: &Described,
        links: &mut Links<'_>,
    ) -> bool {
        let collective = operation.collective;
        if collective.is_uneven() || !matches!(self.phase, Phase::Running) {
            return false;
        }
        let (id, tables) = self.calls.next();
        let Ok(command) = command::build(operation, *data, self.engine.config(), tables) else {
            return false;
        };
        // A borrow of the command would keep all of it out of registers.
        let call = command.call;
        let is_started = !matches!(&self.offload, Some(client) if client.wants(&call))
            // SAFETY: the caller keeps the data, and an even call has no tables.
            && unsafe { self.engine.submit_cached(id as u64, &command, links) };
        self.group.note_call(self.engine.submitted());
        is_started
    }

    /// Does the bookkeeping for the call that [`Driver::submit_cached`] has started.
    #[inline(never)]
    fn begin_cached(&mut self) -> CallId {
        let kind = Kind::Collective(self.engine.submitted());
        self.calls.begin(1, self.engine.cached_call(), kind, None)
    }

    /// # Safety
    ///
    /// As for [`Driver::submit`].
    #[inline(never)]
    unsafe fn submit_any(
        &mut self,
        operation: &Operation,
        data: &Described,
        links: &mut Links<'_>,
    ) -> Result<CallId> {
        // SAFETY: the caller's promise is the same.
        let call = unsafe { self.try_submit(operation, *data, links) };
        let (call, regions) = call.inspect_err(|_| self.refuse(operation))?;
        let kind = match operation.collective.is_tagged() {
            true => Kind::Transfer(Transfer::new(call, operation.tag, operation.is_from_any)),
            false => Kind::Collective(self.engine.submitted()),
        };
        Ok(self.calls.begin(1 + u8::from(call.offloaded), call, kind, regions))
    }

    /// Gives a refused call its place, so that this rank's next call is not taken for it.
    #[cold]
    pub fn refuse(&mut self, operation: &Operation) {
        if !matches!(self.phase, Phase::Running) {
            return;
        }
        let peer = Rank::try_from(operation.root).ok().filter(|_| !operation.is_from_any);
        if !operation.collective.is_tagged() {
            self.engine.refuse_collective();
        } else if let Some(held) = self.held.last_with_tag(operation.tag) {
            held.refused_after.push(peer);
        } else {
            self.engine.refuse_transfer(peer, operation.tag);
        }
    }

    /// # Safety
    ///
    /// As for [`Driver::submit`].
    #[inline(always)]
    unsafe fn try_submit(
        &mut self,
        operation: &Operation,
        data: Described,
        links: &mut Links<'_>,
    ) -> Result<(Call, Option<Box<CallRegions>>)> {
        if let Phase::Quiescing { error, .. } | Phase::Ended { error, .. } = &self.phase {
            return Err(error.clone());
        }
        if self.calls.running >= MAX_IN_FLIGHT {
            return Err(command::refused(operation, Refusal::TooMany));
        }
        let (id, tables) = self.calls.next();
        let mut command = command::build(operation, data, self.engine.config(), tables)?;
        if let Some(client) = self.offload.as_mut().filter(|client| client.wants(&command.call)) {
            (command.call.offloaded, command.location) = (true, Location::Offloaded);
            command.receive_id = client.prepare(id as u64);
        }
        let regions = match CallRegions::may_suit(&command) && !command.call.offloaded {
            // SAFETY: the caller keeps the data until the call ends, which drops the regions.
            true => unsafe { links.register(&mut command) },
            false => None,
        };
        let is_receive = operation.collective == Collective::Receive;
        let must_hold = is_receive && (operation.is_from_any || self.held.has_tag(operation.tag));
        let accepted = match must_hold {
            true => self.hold(id, &command, operation.is_from_any, links),
            // SAFETY: the caller keeps the data, and the call's entry keeps its tables.
            false => unsafe { self.post(id, &command, links) },
        };
        accepted.map_err(|refusal| command::refused(operation, refusal))?;
        self.group.note_call(self.engine.submitted());
        Ok((command.call, regions))
    }

    /// Gives a command to the engine, and to the DPU if it is offloaded.
    ///
    /// # Safety
    ///
    /// Its memory must stay valid, and be left alone, until the call has ended.
    #[inline(always)]
    unsafe fn post(
        &mut self,
        id: CallId,
        command: &Command,
        links: &mut Links<'_>,
    ) -> Result<(), Refusal> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.engine.submit(id as u64, command, links) }?;
        if let Some(client) = self.offload.as_mut().filter(|_| command.call.offloaded) {
            // SAFETY: as above, and the engine has checked the command.
            unsafe { client.submit(id as u64, command, self.engine.submitted(), links) };
        }
        Ok(())
    }

    #[cold]
    fn hold(
        &mut self,
        id: CallId,
        receive: &Command,
        is_from_any: bool,
        links: &mut Links<'_>,
    ) -> Result<(), Refusal> {
        // SAFETY: a receive has no tables.
        unsafe { self.engine.check(receive, links) }?;
        links.expect_channels();
        self.held.push(id, *receive, is_from_any);
        Ok(())
    }

    /// Posts the held receives whose senders are now known. Returns whether anything moved.
    #[cold]
    fn post_held(&mut self, links: &mut Links<'_>) -> Result<bool> {
        let mut moved = self.engine.probe(links)?;
        while let Some(released) = self.held.release(&mut self.engine) {
            let HeldReceive { id, mut command, is_from_any, refused_after, .. } = released;
            if let Some(client) = self.offload.as_mut().filter(|_| command.call.offloaded) {
                command.receive_id = client.prepare(id as u64);
            }
            // SAFETY: the call has not ended, so whoever submitted it still keeps the data.
            unsafe { self.post(id, &command, links) }.map_err(|refusal| {
                Error::new(ErrorKind::System, refusal).during("a held receive was refused")
            })?;
            for peer in refused_after {
                self.engine.refuse_transfer(peer, command.tag);
            }
            if is_from_any {
                self.calls.set_source(id, command.call.root);
            }
            moved = true;
        }
        Ok(moved)
    }

    /// The outcome of a call that has ended, which forgets the call.
    #[inline]
    pub fn take(&mut self, id: CallId) -> Option<Result<MatchedRank, CallFailure>> {
        let outcome = match (self.calls.state(id), &self.phase) {
            (CallState::Succeeded, _) => Ok(self.calls.source(id)),
            (CallState::Failed, Phase::Ended { error, is_quiesced }) => {
                Err(CallFailure { error: error.clone(), must_quarantine: !is_quiesced })
            }
            _ => return None,
        };
        self.calls.release(id);
        Some(outcome)
    }

    #[inline(always)]
    fn step(&mut self, links: &mut Links<'_>) -> Result<bool> {
        let mut moved = self.engine.poll(links)?;
        while let Some(token) = self.engine.completed() {
            self.calls.complete(token as CallId);
        }
        moved |= !self.held.is_empty() && self.post_held(links)?;
        if let Some(client) = &mut self.offload {
            let complete = |token| self.calls.complete(token as CallId);
            moved |= client.poll(&mut self.engine, links, complete)?;
        }
        if let Some((call, algorithm)) = self.engine.take_choice() {
            tracing::info!(rank = self.engine.config().rank(), %call, %algorithm, "chose an algorithm");
        }
        Ok(moved)
    }

    /// How long to keep looking before a sleep. While a DPU has the work, the core is the user's.
    #[inline]
    pub fn poll_time(&self) -> Duration {
        match &self.offload {
            _ if self.calls.running == 0 => Duration::ZERO,
            Some(client) if !self.waits_on_peers() => client.spin_time(),
            _ => BUSY_POLL,
        }
    }
}

impl Progress for Driver {
    type Shared = Deliveries;

    #[inline(always)]
    fn poll(&mut self, links: &mut Links<'_>, deliveries: &mut Deliveries) -> bool {
        if !matches!(self.phase, Phase::Running) {
            return false;
        }
        let running = self.calls.running;
        let moved = self.step(links).unwrap_or_else(|error| {
            self.fail(error, links);
            true
        });
        if moved {
            self.stalled_since = None;
            self.forget_pings();
        }
        if self.calls.running != running {
            deliveries.absorb(&mut self.calls.deliveries);
        }
        moved
    }

    fn housekeep(
        &mut self,
        links: &mut Links<'_>,
        deliveries: &mut Deliveries,
        now: Instant,
    ) -> bool {
        self.note_waiting(now);
        let has_changed = self.advance_phase(links, now);
        if has_changed {
            deliveries.absorb(&mut self.calls.deliveries);
        }
        has_changed
    }

    fn wake_at(&self) -> Option<Instant> {
        self.phase_due()
    }

    #[inline(always)]
    fn is_busy(&self) -> bool {
        match self.phase {
            Phase::Running => {
                self.calls.running > 0
                    || self.start_by.is_some()
                    || self.awaits_ring
                    || self.is_dropped
                    || self.finishing.is_some()
            }
            Phase::Ended { .. } => self.is_dropped,
            _ => true,
        }
    }

    fn is_over(&self) -> bool {
        matches!(self.phase, Phase::Over)
    }

    #[inline]
    fn begun(&self) -> u64 {
        self.engine.begun()
    }

    fn begun_on_standby(&self) -> u64 {
        self.offload.as_ref().and_then(Client::standby).map_or(0, Engine::begun)
    }

    /// A call owns its data, so only peers' windows can be in a region that has been freed.
    #[inline]
    fn may_hold_windows(&self) -> bool {
        matches!(self.phase, Phase::Running)
            && (self.engine.may_hold_windows()
                || self.offload.as_ref().is_some_and(Client::may_hold_windows))
    }
}
