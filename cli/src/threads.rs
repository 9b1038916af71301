//! Work that may block, on threads of its own.

use std::sync::mpsc;
use std::time::Duration;
use std::{panic, thread};

use outrigger::{Error, ErrorKind, Result};
use outrigger_fabric::Context;

const CANNOT_START: &str = "cannot start a thread";

/// Runs `work` on a thread that is left behind if it takes longer than `time`. The error is then `late`.
pub fn within<T: Send + 'static>(
    time: Duration,
    late: &str,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, outcome) = mpsc::channel();
    let started = thread::Builder::new().spawn(move || drop(sender.send(work())));
    started.context(ErrorKind::System, CANNOT_START)?;
    outcome.recv_timeout(time).map_err(|_| Error::new(ErrorKind::Timeout, late))?
}

/// Runs `work` on all `items` at once, so that those which hang do not take their time one after another.
pub fn map_at_once<I: Sync, T: Send>(
    items: &[I],
    work: impl Fn(&I) -> Result<T> + Sync,
) -> Vec<Result<T>> {
    thread::scope(|scope| {
        let work = &work;
        let start = |item| thread::Builder::new().spawn_scoped(scope, move || work(item));
        let threads = Vec::from_iter(items.iter().map(start));
        let outcomes = threads.into_iter().map(|started| {
            let thread = started.context(ErrorKind::System, CANNOT_START)?;
            thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
        });
        outcomes.collect()
    })
}
