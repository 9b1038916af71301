use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use crate::handle::Handle;
use crate::{Failed, Operation, Owned, Request, Result, invalid};

/// A call that is checked once and then started many times on the same data.
///
/// Await `&mut` it, or call [`Persistent::wait`], between one start and the next.
#[derive(derive_more::Debug)]
#[debug("Persistent {{ operation: {operation:?}, .. }}")]
pub struct Persistent<D: Owned> {
    handle: Arc<Handle>,
    operation: Operation,
    /// At most one of these two is set: neither, after a failure that quarantined the data.
    data: Option<D>,
    request: Option<Request<D>>,
    /// Of the last request that was waited for.
    source: Option<usize>,
}

impl<D: Owned> Persistent<D> {
    pub(crate) fn new(handle: &Arc<Handle>, operation: Operation, mut data: D) -> Result<Self> {
        let mut state = handle.lock();
        let (driver, mut links) = handle.enter(&mut state);
        let checked = driver.check(&operation, data.describe(), &mut links);
        drop(state);
        checked.inspect_err(|_| handle.refuse(&operation))?;
        let (handle, data) = (Arc::clone(handle), Some(data));
        Ok(Self { handle, operation, data, request: None, source: None })
    }

    /// Takes `request` for its first start. `operation` must be the one that it runs.
    #[doc(hidden)]
    pub fn started(operation: Operation, request: Request<D>) -> Self {
        let handle = Arc::clone(request.handle());
        Self { handle, operation, data: None, request: Some(request), source: None }
    }

    /// The data, unless the call is running or a failure has quarantined it.
    pub fn data(&mut self) -> Option<&mut D> {
        self.data.as_mut()
    }

    /// Starts the call, which takes its place in the communicator's sequence now.
    pub fn start(&mut self) -> Result<()> {
        let Some(data) = self.data.take() else {
            self.handle.refuse(&self.operation);
            let running = || invalid("the persistent call is running; wait for it first");
            return Err(self.handle.group.failure().unwrap_or_else(running));
        };
        self.request = Some(Request::start(&self.handle, &self.operation, data, None));
        Ok(())
    }

    /// Whether the call is not running, so that [`Persistent::wait`] would return at once.
    pub fn is_done(&self) -> bool {
        self.request.as_ref().is_none_or(Request::is_done)
    }

    /// [`Request::set_timed`], for the latest start.
    pub fn set_timed(&self, is_timed: bool) {
        self.request.iter().for_each(|request| request.set_timed(is_timed));
    }

    /// Waits for at most `timeout`, and returns [`Persistent::is_done`].
    pub fn wait_for(&self, timeout: Duration) -> bool {
        self.request.as_ref().is_none_or(|request| request.wait_for(timeout))
    }

    /// Blocks until the call has ended, if it is running.
    pub fn wait(&mut self) -> Result<()> {
        let result = self.request.as_mut().map(Request::wait_in_place);
        result.map_or(Ok(()), |result| self.keep(result))
    }

    /// [`Request::source`], for the latest start.
    pub fn source(&self) -> Option<usize> {
        self.request.as_ref().map_or(self.source, Request::source)
    }

    /// Waits for the call, and gives the data back for good.
    pub fn into_data(mut self) -> Option<D> {
        // After a failure the data is still worth having.
        let _ = self.wait();
        self.data
    }

    fn keep(&mut self, result: Result<D, Failed<D>>) -> Result<()> {
        let (outcome, data) = match result.map_err(Failed::into_parts) {
            Ok(data) => (Ok(()), Some(data)),
            Err((error, data)) => (Err(error), data),
        };
        (self.data, self.source) = (data, self.request.take().and_then(|request| request.source()));
        outcome
    }
}

impl<D: Owned> Future for Persistent<D> {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let Some(request) = &mut self.request else { return Poll::Ready(Ok(())) };
        let result = ready!(Pin::new(request).poll(context));
        Poll::Ready(self.keep(result))
    }
}
