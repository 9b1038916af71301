//! Calls that run in the background.

#![allow(unsafe_code)]

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures::future::FusedFuture;

use crate::handle::Handle;
use crate::runtime::{CallId, Driver, Outcome, Sender, State, Status};
use crate::{Error, Operation, Owned, invalid};

/// A call in flight. It runs whether or not it is polled, and gives its data back at the end.
///
/// Dropping it detaches the call, which still runs because the other ranks need it.
#[derive(derive_more::Debug)]
#[debug("Request {{ .. }}")]
#[must_use = "the call runs anyway, but only its request has the result"]
pub struct Request<D: Owned> {
    handle: Arc<Handle>,
    /// The data and its call, unless that succeeded at once or never began. `None` once the result is
    /// taken.
    held: Option<(D, Result<Option<CallId>, Error>)>,
    /// Set as the result is taken.
    source: Sender,
}

impl<D: Owned> Request<D> {
    pub(crate) fn start(handle: &Arc<Handle>, operation: &Operation, data: D) -> Self {
        let mut state = handle.lock();
        let request = Self::submit(handle, &mut state, operation, data, false);
        drop(handle.kick(state));
        request
    }

    pub(crate) fn run_for(
        handle: &Arc<Handle>,
        operation: &Operation,
        data: D,
        timeout: Duration,
    ) -> Self {
        let mut state = handle.lock();
        let request = Self::submit(handle, &mut state, operation, data, true);
        if request.running().is_some() {
            let deadline = Instant::now().checked_add(timeout);
            drop(handle.wait(state, deadline, |driver| request.has_ended(driver)));
        } else if !state.worker.is_quiet() || matches!(request.held, Some((_, Err(_)))) {
            drop(handle.kick(state));
        }
        request
    }

    fn submit(
        handle: &Arc<Handle>,
        state: &mut State,
        operation: &Operation,
        mut data: D,
        will_wait: bool,
    ) -> Self {
        // SAFETY: owned data stays in place when it moves. The request keeps it until the call has
        // ended, or hands it to the driver, or is forgotten and leaks it.
        let call = unsafe { state.submit(handle.key, operation, &data.describe(), will_wait) };
        Self { handle: Arc::clone(handle), held: Some((data, call)), source: None }
    }

    /// Whether the call has ended, so that [`Request::wait`] would return at once.
    pub fn is_done(&self) -> bool {
        self.running().is_none()
            || self.has_ended(self.handle.driver(&self.handle.lock_after_poll()))
    }

    /// With `false`, a send or a receive may stay posted for any time, and its peer's leaving fails
    /// nothing. `true` undoes that, as before a wait. A collective is always timed.
    pub fn set_timed(&self, is_timed: bool) {
        match self.running() {
            Some(id) if is_timed => {
                drop(self.handle.change(|driver, _| driver.calls.set_timed(id, true)));
            }
            Some(id) => {
                let mut state = self.handle.lock();
                let driver = self.handle.enter(&mut state).0;
                driver.calls.set_timed(id, false);
                driver.forget_pings();
            }
            None => {}
        }
    }

    pub(crate) fn handle(&self) -> &Arc<Handle> {
        &self.handle
    }

    /// Waits for at most `timeout`, and returns whether the call has ended.
    pub fn wait_for(&self, timeout: Duration) -> bool {
        self.wait_until(Instant::now().checked_add(timeout))
    }

    /// Blocks until the call has ended, doing its work on this thread.
    pub fn wait(mut self) -> Result<D, Failed<D>> {
        self.wait_in_place()
    }

    pub(crate) fn wait_in_place(&mut self) -> Result<D, Failed<D>> {
        if let Some((data, _)) = self.held.take_if(|(_, call)| matches!(call, Ok(None))) {
            return Ok(data);
        }
        self.wait_until(None);
        let handle = Arc::clone(&self.handle);
        let ended = self.end(handle.enter(&mut handle.lock()).0);
        ended.unwrap_or_else(|| Err(Failed::spent()))
    }

    /// The rank that a [receive from any](Operation::receive_any) got its data from, once it has
    /// succeeded. Ask after [`Request::wait_for`], or after awaiting `&mut` the request.
    pub fn source(&self) -> Option<usize> {
        let untaken = |id| {
            let state = self.handle.lock();
            let calls = &self.handle.driver(&state).calls;
            calls.source(id).filter(|_| calls.status(id) == Status::Succeeded)
        };
        self.running().map_or(self.source, untaken).map(|rank| rank as usize)
    }

    fn wait_until(&self, deadline: Option<Instant>) -> bool {
        let state = self.handle.wait(self.handle.lock(), deadline, |driver| self.has_ended(driver));
        self.has_ended(self.handle.driver(&state))
    }

    fn running(&self) -> Option<CallId> {
        self.held.as_ref()?.1.as_ref().ok().copied()?
    }

    fn has_ended(&self, driver: &Driver) -> bool {
        self.running().is_none_or(|id| !matches!(driver.calls.status(id), Status::Running(_)))
    }

    /// The result, if the call has ended and nobody has taken it.
    fn end(&mut self, driver: &mut Driver) -> Option<Result<D, Failed<D>>> {
        let outcome = match &self.held.as_ref()?.1 {
            Ok(None) => Ok(None),
            Ok(Some(id)) => driver.take(*id)?,
            Err(error) => Err(Outcome { error: error.clone(), must_quarantine: false }),
        };
        let (mut data, _) = self.held.take()?;
        Some(match outcome {
            Ok(source) => {
                self.source = source;
                Ok(data)
            }
            Err(Outcome { error, must_quarantine }) => {
                let is_whole = !(must_quarantine && data.quarantine());
                Err(Failed { error, data: Some(data), is_whole })
            }
        })
    }
}

impl<D: Owned> Future for Request<D> {
    type Output = Result<D, Failed<D>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let handle = Arc::clone(&self.handle);
        let mut state = handle.lock();
        let driver = handle.enter(&mut state).0;
        if let Some(result) = self.end(driver) {
            return Poll::Ready(result);
        }
        let Some(id) = self.running() else { return Poll::Ready(Err(Failed::spent())) };
        let is_first = !driver.calls.has_wakers;
        let replaced = driver.calls.set_waker(id, context.waker());
        let state = if is_first { handle.kick(state) } else { state };
        drop((state, replaced));
        Poll::Pending
    }
}

impl<D: Owned> FusedFuture for Request<D> {
    fn is_terminated(&self) -> bool {
        self.held.is_none()
    }
}

impl<D: Owned> Drop for Request<D> {
    fn drop(&mut self) {
        let Some(id) = self.running().filter(|_| !self.handle.is_inherited()) else { return };
        let handle = Arc::clone(&self.handle);
        let mut state = handle.lock();
        let driver = handle.enter(&mut state).0;
        let ended = self.end(driver);
        if let Some((data, _)) = self.held.take() {
            driver.calls.orphan(id, Box::new(data));
        }
        drop((state, ended));
    }
}

/// Why a background call failed, with its data if that is safe to use again.
#[derive(derive_more::Debug, derive_more::Display)]
#[debug("Failed {{ error: {error:?}, .. }}")]
#[display("{error}")]
pub struct Failed<D> {
    error: Error,
    data: Option<D>,
    is_whole: bool,
}

impl<D> Failed<D> {
    fn spent() -> Self {
        let error = invalid("the request's result was taken already");
        Self { error, data: None, is_whole: false }
    }

    /// The cause.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The cause and the data, whose output is undefined. There is no data if another process might
    /// still write it.
    pub fn into_parts(self) -> (Error, Option<D>) {
        (self.error, self.data.filter(|_| self.is_whole))
    }
}

impl<D> From<Failed<D>> for Error {
    fn from(failed: Failed<D>) -> Self {
        failed.error
    }
}

impl<D> std::error::Error for Failed<D> {}
