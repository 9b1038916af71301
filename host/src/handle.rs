//! A communicator's place on its endpoint, which it shares with its requests.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use outrigger_fabric::endpoint::{CommunicatorKey, Links, RankMap};
use outrigger_fabric::job::Group;
use outrigger_fabric::timeouts::DROP_WAIT;

use crate::Operation;
use crate::data::Described;
use crate::endpoint::Endpoint;
use crate::runtime::{CallFailure, Driver, Guard, MatchedRank, State, or_abort};

/// Work of a blocked caller's own, and how often to do it.
pub type Polling<'a> = Option<(Duration, &'a mut dyn FnMut())>;

/// Dropping it ends the communicator, once the calls that peers need are over.
#[derive(derive_more::Deref)]
pub struct Handle {
    /// First, so that it leaves before the endpoint can end.
    pub group: Arc<Group>,
    #[deref(forward)]
    pub endpoint: Arc<Endpoint>,
    pub key: CommunicatorKey,
    /// A loop takes each descriptor only once, and communicators share a poller.
    descriptor: OnceLock<Option<OwnedFd>>,
}

impl Handle {
    pub fn new(
        endpoint: Arc<Endpoint>,
        group: Arc<Group>,
        map: RankMap,
        make: impl FnOnce(&mut Links<'_>) -> Driver,
    ) -> Self {
        let key = endpoint.lock().worker.insert(map, make);
        Self { endpoint, group, key, descriptor: OnceLock::new() }
    }

    #[inline(always)]
    pub fn driver<'a>(&self, state: &'a State) -> &'a Driver {
        state.worker.get(self.key)
    }

    #[inline(always)]
    pub fn enter<'a>(&self, state: &'a mut State) -> (&'a mut Driver, Links<'a>) {
        let (driver, links, _) = state.worker.enter(self.key);
        (driver, links)
    }

    /// Changes what the driver's housekeeping goes by, and sees to it that this is noticed.
    pub fn change(&self, change: impl FnOnce(&mut Driver, &mut Links<'_>)) -> Guard<'_> {
        let mut state = self.lock();
        let (driver, mut links) = self.enter(&mut state);
        change(driver, &mut links);
        state.worker.notify(self.key);
        self.kick(state)
    }

    #[inline]
    pub fn wait<'a>(
        &'a self,
        state: Guard<'a>,
        deadline: Option<Instant>,
        is_over: impl Fn(&Driver) -> bool,
    ) -> Guard<'a> {
        self.endpoint.wait(state, deadline, |state| is_over(self.driver(state)))
    }

    /// Makes a call and waits for its end. It is not generic, so that the hot path is compiled once,
    /// here, whatever the caller's own settings.
    ///
    /// # Safety
    ///
    /// `data` must stay valid, and be left alone, until this returns.
    #[allow(unsafe_code)]
    pub unsafe fn run(
        &self,
        operation: &Operation,
        data: &Described,
        mut polling: Polling<'_>,
    ) -> Result<MatchedRank, CallFailure> {
        let mut state = self.lock();
        // SAFETY: the loop below does not unwind, and ends only when the call has.
        let id = match unsafe { state.submit(self.key, operation, data, true) } {
            Ok(Some(id)) => id,
            Ok(None) if state.worker.is_quiet() => return Ok(None),
            ended => {
                drop(self.kick(state));
                return ended
                    .map(|_| None)
                    .map_err(|error| CallFailure { error, must_quarantine: false });
            }
        };
        let has_ended = |driver: &Driver| driver.calls.has_ended(id);
        loop {
            let deadline = polling.as_ref().and_then(|it| Instant::now().checked_add(it.0));
            state = self.wait(state, deadline, has_ended);
            if let Some(outcome) = self.enter(&mut state).0.take(id) {
                return outcome;
            }
            drop(state);
            polling.iter_mut().for_each(|(_, poll)| or_abort(poll));
            state = self.lock();
        }
    }

    /// Opens the links to this rank's neighbours, unless the communicator fails or `deadline` comes first.
    pub fn open_ring(&self, deadline: Instant) {
        let state = self.change(|driver, _| driver.awaits_ring = true);
        let is_over = |driver: &Driver| !driver.awaits_ring || driver.has_ended();
        self.enter(&mut self.wait(state, Some(deadline), is_over)).0.awaits_ring = false;
    }

    /// Counts a call that was refused before it reached the driver.
    pub fn refuse(&self, operation: &Operation) {
        drop(self.change(|driver, _| driver.refuse(operation)));
    }

    /// Takes the lock, after a look for completions if no thread is watching for them.
    pub fn lock_after_poll(&self) -> Guard<'_> {
        let state = self.lock();
        if state.is_unwatched() { self.kick(state) } else { state }
    }
}

impl AsFd for Handle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        let shared = self.poller.as_fd();
        let own = self.descriptor.get_or_init(|| shared.try_clone_to_owned().ok());
        own.as_ref().map_or(shared, AsFd::as_fd)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.is_inherited() {
            return std::mem::forget((Arc::clone(&self.endpoint), Arc::clone(&self.group)));
        }
        let (mut state, id, now) = (self.lock(), self.group.id(), Instant::now());
        let driver = self.enter(&mut state).0;
        driver.is_dropped = true;
        driver.calls.time_all();
        or_abort(|| state.worker.housekeep(self.key, now));
        if let Some(key) = state.worker.find(id) {
            state.worker.notify(key);
        }
        // What is left then goes on in the background, and the endpoint's own end waits for it.
        let is_over = |state: &State| state.worker.find(id).is_none();
        let state = self.endpoint.wait(state, Some(now + DROP_WAIT), is_over);
        drop(self.hand_over(state));
    }
}
