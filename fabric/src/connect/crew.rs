//! Background threads that end with their owner.

use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};
use std::{process, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::{Bell, Context, Conversation, Error, ErrorKind, Result};

const STACK_BYTES: usize = 256 << 10;

/// How long an owner waits for its threads. One that takes longer ends by itself.
const PATIENCE: Duration = Duration::from_millis(150);

/// A set of threads, and the means to interrupt whatever they wait for.
///
/// Its descriptor becomes readable when it is dismissed.
#[derive(Clone, Debug)]
pub struct Crew(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    process: u32,
    dismissed: AtomicBool,
    alarm: Bell,
    streams: Mutex<Vec<Weak<TcpStream>>>,
    running: Mutex<usize>,
    finished: Condvar,
}

/// Counts a thread as running until it is dropped.
struct Shift(Crew);

impl Drop for Shift {
    fn drop(&mut self) {
        *lock(&self.0.0.running) -= 1;
        self.0.0.finished.notify_all();
    }
}

impl Crew {
    pub fn new() -> Result<Self> {
        Ok(Self(Arc::new(Shared {
            process: process::id(),
            dismissed: AtomicBool::new(false),
            alarm: Bell::new()?,
            streams: Mutex::default(),
            running: Mutex::new(0),
            finished: Condvar::new(),
        })))
    }

    pub fn spawn(&self, name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
        *lock(&self.0.running) += 1;
        let shift = Shift(self.clone());
        let started = builder(name).spawn(move || {
            work();
            drop(shift);
        });
        started.map(drop).context(ErrorKind::System, "cannot start a thread (see `ulimit -u`)")
    }

    /// Makes a dismissal end `talk`, for as long as the result is kept.
    pub fn supervise(&self, talk: &Conversation) -> Result<Arc<TcpStream>> {
        let stream = talk.stream().try_clone();
        let stream = Arc::new(stream.context(ErrorKind::System, "cannot watch a connection")?);
        let mut streams = lock(&self.0.streams);
        self.check()?;
        streams.retain(|stream| stream.strong_count() > 0);
        streams.push(Arc::downgrade(&stream));
        Ok(stream)
    }

    /// Fails once the crew is dismissed.
    pub fn check(&self) -> Result<()> {
        match self.0.dismissed.load(Ordering::SeqCst) {
            true => Err(Error::new(ErrorKind::Aborted, "the communicator is closing")),
            false => Ok(()),
        }
    }

    /// Waits until one of `files` is readable, or until the given time. Returns the first that is.
    pub fn wait(&self, files: &[BorrowedFd<'_>], until: Option<Instant>) -> Result<Option<usize>> {
        let files = files.iter().copied().chain([self.as_fd()]);
        let mut files: Vec<_> =
            files.map(|file| PollFd::from_borrowed_fd(file, PollFlags::IN)).collect();
        let left = until.map(|until| until.saturating_duration_since(Instant::now()));
        match poll(&mut files, left.and_then(|left| Timespec::try_from(left).ok()).as_ref()) {
            Ok(_) | Err(rustix::io::Errno::INTR) => {
                self.check().map(|()| files.iter().position(|file| !file.revents().is_empty()))
            }
            Err(error) => Err(error).context(ErrorKind::System, "cannot wait for a connection"),
        }
    }

    /// Whether this is a forked child, where the threads are gone and the files are the parent's.
    pub fn is_inherited(&self) -> bool {
        self.0.process != process::id()
    }

    /// Interrupts every thread, and waits briefly for them to end.
    pub fn dismiss(&self) {
        if self.is_inherited() {
            return;
        }
        self.0.dismissed.store(true, Ordering::SeqCst);
        self.0.alarm.ring();
        for stream in lock(&self.0.streams).iter().filter_map(Weak::upgrade) {
            // Fails when the peer has closed it already.
            let _ = stream.shutdown(Shutdown::Both);
        }
        let running = lock(&self.0.running);
        drop(self.0.finished.wait_timeout_while(running, PATIENCE, |running| *running > 0));
    }
}

impl AsFd for Crew {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.alarm.as_fd()
    }
}

/// A named thread with a small stack.
pub fn builder(name: &str) -> thread::Builder {
    thread::Builder::new().name(format!("outrigger-{name}")).stack_size(STACK_BYTES)
}

/// Locks `mutex`, also after another thread panicked with it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
