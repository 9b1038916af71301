//! Calls that run in the background.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures::future::FusedFuture;

use crate::handle::Handle;
use crate::runtime::CallFailure;
use crate::submission::Submission;
use crate::{Error, Operation, Owned, invalid};

/// A call in flight. It runs whether or not it is polled, and gives its data back at the end.
///
/// Dropping it detaches the call, which still runs because the other ranks need it.
#[derive(derive_more::Debug)]
#[debug("Request {{ .. }}")]
#[must_use = "the call runs anyway, but only its request has the result"]
pub struct Request<D: Owned> {
    submission: Submission,
    /// `None` once the result is taken.
    data: Option<D>,
}

impl<D: Owned> Request<D> {
    /// Starts the call, and with a `timeout` waits that long for it.
    #[allow(unsafe_code)]
    pub(crate) fn start(
        handle: &Arc<Handle>,
        operation: &Operation,
        mut data: D,
        timeout: Option<Duration>,
    ) -> Self {
        let described = data.describe();
        let mut request = Self { submission: Submission::new(handle), data: Some(data) };
        // SAFETY: owned data stays in place when it moves. The request keeps it until the call has
        // ended, or hands it to the driver, or is forgotten and leaks it.
        unsafe { request.submission.submit(operation, &described, timeout) };
        request
    }

    /// Whether the call has ended, so that [`Request::wait`] would return at once.
    pub fn is_done(&self) -> bool {
        self.submission.is_done()
    }

    /// With `false`, a send or a receive may stay posted for any time, and its peer's leaving fails
    /// nothing. `true` undoes that, as before a wait. A collective is always timed.
    pub fn set_timed(&self, is_timed: bool) {
        self.submission.set_timed(is_timed);
    }

    pub(crate) fn handle(&self) -> &Arc<Handle> {
        &self.submission.handle
    }

    /// Waits for at most `timeout`, and returns whether the call has ended.
    pub fn wait_for(&self, timeout: Duration) -> bool {
        self.submission.wait_until(Instant::now().checked_add(timeout))
    }

    /// Blocks until the call has ended, doing its work on this thread.
    pub fn wait(mut self) -> Result<D, Failed<D>> {
        self.wait_in_place()
    }

    pub(crate) fn wait_in_place(&mut self) -> Result<D, Failed<D>> {
        let outcome = self.submission.wait();
        self.give_back(outcome)
    }

    /// The rank that a [receive from any](Operation::receive_any) got its data from, once it has
    /// succeeded. Ask after [`Request::wait_for`], or after awaiting `&mut` the request.
    pub fn source(&self) -> Option<usize> {
        self.submission.source().map(|rank| rank as usize)
    }

    fn give_back(&mut self, outcome: Result<(), CallFailure>) -> Result<D, Failed<D>> {
        let Some(mut data) = self.data.take() else { return Err(Failed::spent()) };
        let Err(CallFailure { error, must_quarantine }) = outcome else { return Ok(data) };
        let is_whole = !(must_quarantine && data.quarantine());
        Err(Failed { error, data: Some(data), is_whole })
    }
}

impl<D: Owned> Future for Request<D> {
    type Output = Result<D, Failed<D>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.submission.poll(context.waker()).map(|outcome| self.give_back(outcome))
    }
}

impl<D: Owned> FusedFuture for Request<D> {
    fn is_terminated(&self) -> bool {
        self.data.is_none()
    }
}

impl<D: Owned> Drop for Request<D> {
    fn drop(&mut self) {
        let data = &mut self.data;
        let outcome = self.submission.detach(&mut || Some(Box::new(data.take()?)));
        if outcome.is_err_and(|failure| failure.must_quarantine) {
            data.iter_mut().for_each(|data| _ = data.quarantine());
        }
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
