//! A background call without its data. It is not generic, so waiting is compiled once and not for
//! each type of buffer.

use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use crate::Operation;
use crate::data::Described;
use crate::handle::Handle;
use crate::runtime::{CallFailure, CallId, CallState, Driver, MatchedRank, Orphan};

pub struct Submission {
    pub handle: Arc<Handle>,
    stage: Stage,
}

enum Stage {
    /// The driver has the call, which may have ended there.
    Submitted(CallId),
    Succeeded(MatchedRank),
    /// Taking the failure leaves a success with no source.
    Failed(CallFailure),
}

impl Submission {
    /// One that has nothing to wait for until it is [submitted](Submission::submit).
    #[inline]
    pub fn new(handle: &Arc<Handle>) -> Self {
        Self { handle: Arc::clone(handle), stage: Stage::Succeeded(None) }
    }

    /// Starts the call, and with a `timeout` waits that long for it.
    ///
    /// # Safety
    ///
    /// `data` must stay valid, and be left alone, until the call has ended.
    #[allow(unsafe_code)]
    pub unsafe fn submit(
        &mut self,
        operation: &Operation,
        data: &Described,
        timeout: Option<Duration>,
    ) {
        let handle = &*self.handle;
        let mut state = handle.lock();
        // SAFETY: the caller's promise is the same.
        self.stage = match unsafe { state.submit(handle.key, operation, data, timeout.is_some()) } {
            Ok(id) => id.map_or(Stage::Succeeded(None), Stage::Submitted),
            Err(error) => Stage::Failed(CallFailure { error, must_quarantine: false }),
        };
        match (&self.stage, timeout) {
            (&Stage::Submitted(id), Some(timeout)) => {
                let deadline = Instant::now().checked_add(timeout);
                drop(handle.wait(state, deadline, |driver| driver.calls.has_ended(id)));
            }
            (Stage::Succeeded(_), _) if state.worker.is_quiet() => {}
            _ => drop(handle.kick(state)),
        }
    }

    pub fn is_done(&self) -> bool {
        let Stage::Submitted(id) = self.stage else { return true };
        self.handle.driver(&self.handle.lock_after_poll()).calls.has_ended(id)
    }

    pub fn set_timed(&self, is_timed: bool) {
        let Stage::Submitted(id) = self.stage else { return };
        if is_timed {
            return drop(self.handle.change(|driver, _| driver.calls.set_timed(id, true)));
        }
        let mut state = self.handle.lock();
        let driver = self.handle.enter(&mut state).0;
        driver.calls.set_timed(id, false);
        driver.forget_pings();
    }

    pub fn source(&self) -> MatchedRank {
        match self.stage {
            Stage::Submitted(id) => {
                let state = self.handle.lock();
                let calls = &self.handle.driver(&state).calls;
                calls.source(id).filter(|_| calls.state(id) == CallState::Succeeded)
            }
            Stage::Succeeded(source) => source,
            Stage::Failed(_) => None,
        }
    }

    /// Returns whether the call has ended.
    pub fn wait_until(&self, deadline: Option<Instant>) -> bool {
        let Stage::Submitted(id) = self.stage else { return true };
        let has_ended = |driver: &Driver| driver.calls.has_ended(id);
        has_ended(self.handle.driver(&self.handle.wait(self.handle.lock(), deadline, has_ended)))
    }

    pub fn wait(&mut self) -> Result<(), CallFailure> {
        while let Stage::Submitted(id) = self.stage {
            let handle = &*self.handle;
            let mut state = handle.wait(handle.lock(), None, |driver| driver.calls.has_ended(id));
            self.stage = Stage::of(id, handle.enter(&mut state).0);
        }
        self.take_outcome()
    }

    pub fn poll(&mut self, waker: &Waker) -> Poll<Result<(), CallFailure>> {
        if let Stage::Submitted(id) = self.stage {
            let mut state = self.handle.lock();
            let driver = self.handle.enter(&mut state).0;
            self.stage = Stage::of(id, driver);
            if let Stage::Submitted(_) = self.stage {
                let is_first = !driver.calls.has_wakers;
                let replaced = driver.calls.set_waker(id, waker);
                let state = if is_first { self.handle.kick(state) } else { state };
                // Dropping a waker runs the user's code, so the lock goes first.
                drop((state, replaced));
                return Poll::Pending;
            }
        }
        Poll::Ready(self.take_outcome())
    }

    /// Returns the outcome of a call that has ended. One that has not is given its `data` to keep.
    pub fn detach(&mut self, data: &mut dyn FnMut() -> Option<Orphan>) -> Result<(), CallFailure> {
        if let Stage::Submitted(id) = self.stage
            && !self.handle.is_inherited()
        {
            let mut state = self.handle.lock();
            let driver = self.handle.enter(&mut state).0;
            self.stage = Stage::of(id, driver);
            if let Stage::Submitted(_) = self.stage
                && let Some(data) = data()
            {
                driver.calls.orphan(id, data);
            }
        }
        self.take_outcome()
    }

    fn take_outcome(&mut self) -> Result<(), CallFailure> {
        let source = if let Stage::Succeeded(source) = self.stage { source } else { None };
        match std::mem::replace(&mut self.stage, Stage::Succeeded(source)) {
            Stage::Failed(failure) => Err(failure),
            Stage::Submitted(_) | Stage::Succeeded(_) => Ok(()),
        }
    }
}

impl Stage {
    /// Where the call `id` is now. The driver forgets one that has ended.
    fn of(id: CallId, driver: &mut Driver) -> Self {
        match driver.take(id) {
            None => Self::Submitted(id),
            Some(Ok(source)) => Self::Succeeded(source),
            Some(Err(failure)) => Self::Failed(failure),
        }
    }
}
