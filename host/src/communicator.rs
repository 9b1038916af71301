#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use outrigger_fabric::settings::Settings;
use outrigger_fabric::timeouts::{DROP_WAIT, SESSION_MESSAGE, SHARED_LINK_QUIESCE};

use crate::handle::{Handle, Polling};
use crate::offload::{Client, Daemons};
use crate::runtime::{Driver, MatchedRank};
use crate::{
    Borrowed, Error, ErrorKind, Operation, Owned, Persistent, Request, Result, Stats, WorkerStats,
};

/// One rank's membership of a job.
///
/// Threads may share it, but the order of its collectives must be the same on every rank. After any
/// failure other than an [invalid argument](ErrorKind::InvalidArgument) it refuses further calls.
/// Drop it before the process exits, or the other ranks take this one for dead.
#[derive(derive_more::Debug)]
#[debug("Communicator {{ rank: {}, size: {}, .. }}", self.rank(), self.size())]
pub struct Communicator {
    /// Before the handle, whose drop may be the endpoint's end.
    pub(crate) daemons: Option<Daemons>,
    pub(crate) handle: Arc<Handle>,
    pub(crate) settings: Arc<Settings>,
    pub(crate) local_rank: u32,
}

impl Communicator {
    /// This process's rank, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.handle.group.rank() as usize
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.handle.group.size() as usize
    }

    /// Whether calls above the offload threshold run on the DPUs, except while a daemon is away. It
    /// is the same on every rank.
    pub fn is_offloaded(&self) -> bool {
        self.settings.offload.enabled
    }

    /// Makes a call and blocks until it has ended, doing the work on this thread.
    #[inline]
    pub fn run(&self, operation: &Operation, data: impl Borrowed) -> Result<()> {
        self.run_borrowed(operation, data, None).map(drop)
    }

    /// The same, but each time that `interval` has passed it calls `poll`, with no lock held. A peer
    /// may be late because it waits for this rank in another library, which `poll` can keep moving.
    /// A panic in `poll` ends the process, since peers may still be using the data.
    #[inline]
    pub fn run_polling(
        &self,
        operation: &Operation,
        data: impl Borrowed,
        interval: Duration,
        mut poll: impl FnMut(),
    ) -> Result<()> {
        self.run_borrowed(operation, data, Some((interval, &mut poll))).map(drop)
    }

    #[inline]
    pub(crate) fn run_borrowed(
        &self,
        operation: &Operation,
        mut data: impl Borrowed,
        polling: Polling<'_>,
    ) -> Result<MatchedRank> {
        // SAFETY: the data is borrowed until this returns.
        unsafe { self.handle.run(operation, &data.describe(), polling) }.map_err(|outcome| {
            if outcome.must_quarantine {
                data.quarantine();
            }
            outcome.error
        })
    }

    /// Starts a call, which takes its place in the sequence now and runs in the background.
    pub fn start<D: Owned>(&self, operation: &Operation, data: D) -> Request<D> {
        Request::start(&self.handle, operation, data, None)
    }

    /// Starts a call and waits for at most `timeout`. It is [`Communicator::start`] and then
    /// [`Request::wait_for`], without waking the progress thread in between.
    pub fn run_for<D: Owned>(
        &self,
        operation: &Operation,
        data: D,
        timeout: Duration,
    ) -> Request<D> {
        Request::start(&self.handle, operation, data, Some(timeout))
    }

    /// Stands in for a call that the program cannot make, such as one whose arguments a binding has
    /// rejected. As with a call that the library refuses, the communicator still works if the other
    /// ranks refuse theirs too. Otherwise they get an error that says so, and never this rank's next
    /// call in its place. Of a collective nothing else matters, and of a transfer its peer and tag.
    pub fn refuse(&self, operation: &Operation) {
        self.handle.refuse(operation);
    }

    /// How many calls have started and not ended. At most [`MAX_IN_FLIGHT`](crate::MAX_IN_FLIGHT) can.
    pub fn in_flight(&self) -> usize {
        self.handle.driver(&self.handle.lock()).calls.running
    }

    /// Checks a call once, to be started many times. It involves no other rank.
    pub fn persistent<D: Owned>(&self, operation: Operation, data: D) -> Result<Persistent<D>> {
        Persistent::new(&self.handle, operation, data)
    }

    /// Does the work that is ready, for a program without a [progress thread](crate::Builder::progress_thread)
    /// or [any](crate::Builder::threads). Call it again when the communicator's [descriptor](AsFd) is
    /// readable, or at the time returned.
    pub fn progress(&self) -> Option<Instant> {
        self.handle.progress()
    }

    /// Changes how long a call may wait with no progress before it fails.
    pub fn set_timeout(&self, timeout: Duration) {
        drop(self.handle.change(|driver, _| driver.timeout = timeout));
    }

    /// Tells the other ranks that this one will make no more calls, and waits for about `timeout` for
    /// those in flight. Returns whether all have ended.
    ///
    /// A send or a receive ends with an error if its peer drains or leaves without meeting it, or is
    /// stuck in a receive that this rank will never meet. That fails no other rank.
    pub fn drain(&self, timeout: Duration) -> bool {
        let (handle, started) = (&self.handle, Instant::now());
        if self.in_flight() > 0 {
            handle.group.begin_draining();
        }
        loop {
            let state = handle.change(|driver, _| {
                driver.is_draining = true;
                driver.calls.time_all();
            });
            let deadline =
                Instant::now() + timeout.saturating_sub(started.elapsed()).min(DROP_WAIT);
            let state = handle.wait(state, Some(deadline), |driver| driver.calls.running == 0);
            let calls = &handle.driver(&state).calls;
            if calls.running == 0 {
                return true;
            }
            let peers: Option<BTreeSet<_>> = calls.timed_transfers().map(|it| it.peer).collect();
            let sends = calls.transfers().filter(|it| !it.is_receive());
            let receivers: BTreeSet<_> = sends.filter_map(|it| it.peer).collect();
            // Until then, a peer may be waiting for what this rank has just sent.
            let is_stalled = handle.driver(&state).stalled_for() >= SHARED_LINK_QUIESCE;
            let has_only_transfers = calls.oldest_collective().is_none();
            drop(state);
            let others = (0..handle.group.size()).filter(|&rank| rank != handle.group.rank());
            let peers = peers.unwrap_or_else(|| others.collect());
            let have_finished =
                handle.group.have_finished(peers, |it| !is_stalled || receivers.contains(&it));
            if has_only_transfers && handle.endpoint.control.tasks().run(have_finished) {
                // Those that have been met keep moving, and so outlast this.
                drop(handle.change(|driver, _| driver.timeout = driver.timeout.min(DROP_WAIT)));
            }
            if started.elapsed() >= timeout {
                return false;
            }
        }
    }

    /// The name of the host that `rank` is on, if there is such a rank.
    pub fn host(&self, rank: usize) -> Option<&str> {
        Some(&self.handle.group.members().get(rank)?.address.node.name)
    }

    /// Fails the communicator on every rank, with `reason`.
    pub fn abort(&self, reason: &str) {
        let rank = self.handle.group.rank();
        let reason: String = reason.chars().take(1000).collect();
        let error = Error::new(ErrorKind::Aborted, format!("rank {rank} aborted: {reason}"))
            .blaming([rank]);
        // First, so that the other ranks hear of it however long the lock takes.
        self.handle.group.report(error.clone());
        let state = self.handle.change(|driver, links| driver.fail(error, links));
        drop(self.handle.wait(state, None, Driver::has_ended));
    }

    /// Why the communicator no longer works, if it does not.
    pub fn failure(&self) -> Option<Error> {
        self.handle.group.failure()
    }

    /// What each of this rank's links has carried. When offloaded, it also asks the daemon.
    pub fn stats(&self) -> Stats {
        let mut state = self.handle.lock();
        let (driver, links) = self.handle.enter(&mut state);
        let daemon = driver.offload.as_ref().and_then(Client::daemon);
        let workers = links.offload_stats().into_iter().zip(links.offload_rails());
        let to_dpu = workers
            .map(|((transport, link), rails)| WorkerStats { transport, link, rails })
            .collect();
        let peers = links.stats();
        drop(state);
        let report = daemon.and_then(|(connection, id)| {
            self.handle.endpoint.control.tasks().run(connection.query(id, SESSION_MESSAGE))
        });
        Stats { peers, to_dpu, dpu_peers: report.unwrap_or_default().links }
    }

    /// This rank's recent collectives and the state of each lane, for a person to read.
    pub fn dump(&self) -> String {
        let mut state = self.handle.lock();
        let (driver, links) = self.handle.enter(&mut state);
        driver.dump(&links)
    }
}

/// Readable when [`Communicator::progress`] has work to do.
impl AsFd for Communicator {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.as_fd()
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if self.handle.is_inherited() {
            std::mem::forget(self.daemons.take());
        }
    }
}
