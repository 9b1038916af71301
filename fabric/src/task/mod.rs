//! Work beside the fast path: listening, setting links up and watching for failures.
//!
//! It is written once, as futures, and the `futures` crate schedules them. This module adds what is
//! particular to an embedded library: all of an endpoint's tasks wait behind one descriptor, which
//! either a thread of ours or the program's own loop watches, and which a forked child leaves alone.

mod executor;
mod reactor;
#[cfg(test)]
mod tests;

use std::os::fd::BorrowedFd;
use std::pin::pin;
use std::time::{Duration, Instant};

use futures::future::{Either, select};
use rustix::event::PollFlags;

pub use self::executor::{Executor, Tasks, block_on};
pub(crate) use self::reactor::ready;

/// Waits until one of `files` is readable, or until the given time. Returns the first that is.
pub async fn readable(files: &[BorrowedFd<'_>], until: Option<Instant>) -> Option<usize> {
    let files: Vec<_> = files.iter().map(|&file| (file, PollFlags::IN)).collect();
    ready(&files, until).await.into_iter().position(|is_ready| is_ready)
}

/// Sends all of `bytes`, however long the peer takes to read them.
pub async fn send_all(socket: BorrowedFd<'_>, mut bytes: &[u8]) -> std::io::Result<()> {
    while !bytes.is_empty() {
        ready(&[(socket, PollFlags::OUT)], None).await;
        bytes = &bytes[crate::socket::send_some(socket, bytes)?..];
    }
    Ok(())
}

pub async fn pause(time: Duration) {
    pause_until(Instant::now() + time).await;
}

pub async fn pause_until(time: Instant) {
    ready(&[], Some(time)).await;
}

/// The result of `work`, unless `deadline` comes first.
pub async fn before<T>(deadline: Instant, work: impl Future<Output = T>) -> Option<T> {
    unless(work, pause_until(deadline)).await
}

/// The result of `work`, unless `interruption` ends first.
pub async fn unless<T>(work: impl Future<Output = T>, interruption: impl Future) -> Option<T> {
    match select(pin!(work), pin!(interruption)).await {
        Either::Left((result, _)) => Some(result),
        Either::Right(_) => None,
    }
}
