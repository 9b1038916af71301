//! Shares an endpoint's worker among callers and a progress thread.
//!
//! A caller that waits takes the worker over and runs it on its own thread, since a small collective
//! has no time for a hop. It moves every communicator, and other callers wait for it. The progress
//! thread drives only while no caller does.

mod background;
mod calls;
mod command;
mod diagnosis;
mod driver;
mod failure;
mod held;
mod history;
mod moderation;
mod pings;
mod report;

use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use outrigger_fabric::endpoint::{CommunicatorKey, Progress, Worker};
use outrigger_fabric::job::Control;
use outrigger_fabric::link::LinkId;
use outrigger_fabric::progress::Waiter;
use outrigger_fabric::wait::{FutexWait, Poller, Wakeup, sleep, with_short_time_slice};

use crate::data::Described;
use crate::{Operation, Result};

pub use background::Background;
pub use calls::{CallId, CallState, MatchedRank, Orphan};
pub use driver::{CallFailure, Driver};

pub struct State {
    pub worker: Worker<Driver>,
    waiter: Waiter,
    /// Whether a caller has taken the worker over. It may be asleep, with the lock free.
    is_driven: bool,
    /// Counts the takeovers, by which the progress thread sees that callers are active.
    takeovers: u64,
    /// The callers that wait for the one that drives.
    followers: u32,
    has_thread: bool,
    /// Whether the progress thread will look again soon without being woken.
    is_thread_due: bool,
    /// Whether it will look so soon that even calls which need driving do not wake it.
    is_moderated: bool,
    /// Counts the times that a caller has left such calls behind.
    hand_overs: u64,
    is_closing: bool,
}

impl State {
    /// Starts a call, as [`Driver::submit`] does. If its caller `will_wait`, that may poll its own
    /// engine for a while before it takes the worker over, but not while another thread drives or
    /// sleeps on the links, or if other work is waiting.
    ///
    /// # Safety
    ///
    /// `data` must stay valid, and be left alone, until the call has ended.
    #[allow(unsafe_code)]
    #[inline(always)]
    pub unsafe fn submit(
        &mut self,
        key: CommunicatorKey,
        operation: &Operation,
        data: &Described,
        will_wait: bool,
    ) -> Result<Option<CallId>> {
        self.worker.sweep(false);
        self.takeovers += u64::from(will_wait);
        let is_alone =
            will_wait && self.is_thread_due && !self.is_driven && self.worker.skip_turn();
        let (driver, mut links, _) = self.worker.enter(key);
        let waiter = is_alone.then_some(&mut self.waiter);
        // SAFETY: the caller keeps the data, and a worker that skips its turn has no call running.
        or_abort(
            #[inline(always)]
            || unsafe { driver.submit(operation, data, &mut links, waiter) },
        )
    }

    /// Whether calls may have ended without any thread's being there to see it.
    pub fn is_unwatched(&self) -> bool {
        self.is_thread_due && !self.is_driven && (self.is_moderated || !self.needs_driving())
    }

    #[inline]
    fn is_busy(&self) -> bool {
        self.worker.any_awake(Driver::is_busy)
    }

    #[inline]
    fn needs_driving(&self) -> bool {
        self.worker.any_awake(Driver::needs_driving)
    }

    /// How long to keep looking before a sleep.
    #[inline]
    fn poll_time(&self) -> Duration {
        self.worker.active().map(Driver::poll_time).max().unwrap_or_default()
    }

    /// The links to the DPU, if that has all the work. Peers then only announce calls.
    fn offload_links(&self) -> Option<Arc<[LinkId]>> {
        let mut busy = self.worker.awake().filter(|driver| driver.is_busy());
        let only =
            busy.next().filter(|driver| !driver.waits_on_peers() && busy.next().is_none())?;
        Some(Arc::clone(&only.offload.as_ref()?.session.as_ref()?.links))
    }

    /// Gets ready to sleep on the poller. Returns when to wake at the latest, or `None` if there is
    /// work after all.
    fn prepare_sleep(&mut self) -> Option<Option<Instant>> {
        self.worker.arm();
        // That has taken back any signal to the user's own loop.
        self.is_thread_due &= self.has_thread;
        let wake_at = self.worker.poll_all();
        if wake_at.is_none() {
            self.worker.disarm();
        }
        wake_at
    }
}

pub type Guard<'a> = MutexGuard<'a, State>;

pub struct Runtime {
    state: Mutex<State>,
    /// Tells followers that a call has ended or the driver is free.
    changed: Condvar,
    /// The threads that want the lock. The mutex is not fair, so its holder must step aside.
    contenders: AtomicU32,
    /// Each of these counts as a contender.
    pending_reports: Mutex<Vec<report::Pending>>,
    pub poller: Poller,
    /// Wakes whoever sleeps on the poller.
    wakeup: Wakeup,
    /// Wakes the progress thread. Without one it is `wakeup`, for the user's own loop.
    thread_wakeup: Wakeup,
    /// After the worker, since peers are told of the endpoint's end when its links have ended.
    control: Arc<Control>,
}

/// A panic, say in a log subscriber, must not free data that a peer or a NIC still writes, nor leave
/// calls with nobody to drive them.
#[inline(always)]
pub fn or_abort<T>(drive: impl FnOnce() -> T) -> T {
    // Unlike `catch_unwind`, a guard lets `drive` be inlined.
    struct Guard;
    impl Drop for Guard {
        fn drop(&mut self) {
            std::process::abort();
        }
    }
    let guard = Guard;
    let result = drive();
    std::mem::forget(guard);
    result
}

impl Runtime {
    #[inline]
    pub fn lock(&self) -> Guard<'_> {
        // A poisoned mutex's error holds the lock, so it must go before the second try.
        let free = self.state.try_lock().ok();
        free.unwrap_or_else(|| {
            self.contenders.fetch_add(1, Ordering::Relaxed);
            let guard = self.state.lock().unwrap_or_else(PoisonError::into_inner);
            // Or the progress thread would take the lock to be held for ever.
            self.state.clear_poison();
            self.contenders.fetch_sub(1, Ordering::Relaxed);
            guard
        })
    }

    /// Waits until `is_over` or `deadline`, driving unless another caller is.
    #[inline]
    pub fn wait<'a>(
        &'a self,
        mut state: Guard<'a>,
        deadline: Option<Instant>,
        is_over: impl Fn(&State) -> bool,
    ) -> Guard<'a> {
        while !is_over(&state) {
            if !state.is_driven {
                let must_go_on;
                (state, must_go_on) = or_abort(|| self.drive(state, deadline, &is_over));
                if must_go_on { continue } else { break }
            }
            let left = deadline.map_or(Duration::MAX, |deadline| {
                deadline.saturating_duration_since(Instant::now())
            });
            // Before giving up, since the call may be new to the driver.
            self.wakeup.signal();
            if left.is_zero() {
                break;
            }
            state.followers += 1;
            state =
                self.changed.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner).0;
            state.followers -= 1;
        }
        state
    }

    /// Also returns whether it stopped only to deliver. A waker may make a call, or wait for one, so
    /// the worker must be free by then.
    #[inline]
    fn drive<'a>(
        &'a self,
        mut state: Guard<'a>,
        deadline: Option<Instant>,
        is_over: impl Fn(&State) -> bool,
    ) -> (Guard<'a>, bool) {
        state.is_driven = true;
        state.takeovers += 1;
        state.worker.disarm();
        state.waiter.reset();
        let must_go_on = loop {
            let changes = state.worker.shared.changes;
            let moved = state.worker.progress();
            if is_over(&state) {
                break false;
            }
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                // A caller that never waits long enough to sleep must still hear of a failure.
                state.worker.poll_all();
                break false;
            }
            if !state.worker.shared.is_empty() {
                break true;
            }
            let poll_time = state.poll_time();
            let State { waiter, worker, .. } = &mut *state;
            if moved {
                waiter.reset();
            } else if waiter.should_sleep(poll_time, worker.links()) {
                state = self.block(state, deadline);
            }
            if state.followers > 0 && state.worker.shared.changes != changes {
                self.changed.notify_all();
            }
            state = self.step_aside(state);
        };
        state.is_driven = false;
        (self.hand_over(state), must_go_on)
    }

    /// Sleeps on futexes or on the poller, with the lock free, unless there is work after all.
    fn block<'a>(&'a self, mut state: Guard<'a>, deadline: Option<Instant>) -> Guard<'a> {
        let mut futex_wait = FutexWait::default();
        let only = state.offload_links();
        let is_futex_wait = state.waiter.should_futex_wait()
            && state.worker.arm_for_futex_wait(&mut futex_wait, only.as_deref());
        let wake_at = match (is_futex_wait, only) {
            (true, Some(_)) => state.worker.poll_before_offload_wait(),
            (true, None) => state.worker.poll_all(),
            (false, _) => state.prepare_sleep(),
        };
        match wake_at {
            None => state.waiter.reset(),
            Some(wake_at) => {
                let until = wake_at.into_iter().chain(deadline).min();
                let is_contended = state.waiter.is_contended();
                drop(state);
                let rest = || match is_futex_wait {
                    true => _ = futex_wait.wait(until),
                    false => _ = sleep([self.poller.as_fd()], until),
                };
                if is_contended {
                    with_short_time_slice(rest)
                } else {
                    rest()
                }
                state = self.lock();
            }
        }
        state.worker.disarm();
        state
    }

    /// Sees to it that whatever was just submitted or changed is noticed, with no caller waiting.
    pub fn kick<'a>(&'a self, mut state: Guard<'a>) -> Guard<'a> {
        if state.is_driven {
            self.wakeup.signal();
        } else {
            state.worker.disarm();
            or_abort(|| state.worker.progress());
        }
        self.hand_over(state)
    }

    /// Does the work that is ready, for a user's own loop. Returns when to come back at the latest.
    pub fn progress(&self) -> Option<Instant> {
        let mut state = self.lock();
        while !state.is_driven {
            state.worker.disarm();
            let wake_at =
                or_abort(|| if state.worker.progress() { None } else { state.prepare_sleep() });
            if let Some(wake_at) = wake_at {
                state.is_thread_due = false;
                drop(self.pause(state));
                return wake_at;
            }
            state = self.pause(state);
        }
        state.is_thread_due = false;
        None
    }

    #[inline]
    pub fn hand_over<'a>(&'a self, mut state: Guard<'a>) -> Guard<'a> {
        if state.followers > 0 {
            self.changed.notify_all();
        }
        let needs_driving = state.needs_driving();
        state.hand_overs += u64::from(needs_driving);
        if !state.is_thread_due || (needs_driving && !state.is_moderated) {
            state.is_thread_due = true;
            self.thread_wakeup.signal();
        }
        self.deliver(state)
    }

    /// Between two steps: delivers what has ended, and lets other threads at the lock.
    #[inline]
    fn pause<'a>(&'a self, state: Guard<'a>) -> Guard<'a> {
        self.step_aside(self.deliver(state))
    }

    #[inline]
    fn step_aside<'a>(&'a self, mut state: Guard<'a>) -> Guard<'a> {
        if self.contenders.load(Ordering::Relaxed) == 0 {
            return state;
        }
        self.take_pending_snapshots(&mut state);
        drop(state);
        std::thread::yield_now();
        self.lock()
    }

    #[inline]
    fn deliver<'a>(&'a self, state: Guard<'a>) -> Guard<'a> {
        if state.worker.shared.is_empty() { state } else { self.wake_and_drop(state) }
    }

    fn wake_and_drop<'a>(&'a self, mut state: Guard<'a>) -> Guard<'a> {
        while !state.worker.shared.is_empty() {
            let delivery = state.worker.shared.take();
            drop(state);
            // A panic here must not unwind through a caller whose borrowed data is still in use.
            let _ = catch_unwind(AssertUnwindSafe(|| {
                let (waker, _orphan) = delivery;
                waker.map(std::task::Waker::wake)
            }));
            state = self.lock();
        }
        state
    }
}
