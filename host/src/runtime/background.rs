//! The progress thread, and how an endpoint ends.

use std::os::fd::AsFd;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::thread::JoinHandle;
use std::time::Instant;

use outrigger_fabric::Context;
use outrigger_fabric::endpoint::{Progress, Worker};
use outrigger_fabric::job::Control;
use outrigger_fabric::link::LinkContext;
use outrigger_fabric::lock;
use outrigger_fabric::progress::Waiter;
use outrigger_fabric::timeouts::{
    BACKGROUND_POLL, DROP_CHECK, DROP_WAIT, LAST_MESSAGE, MODERATED_TICK, PROGRESS_TICK,
    SHORTEST_BACKOFF, backoff,
};
use outrigger_fabric::wait::{Wakeup, sleep};

use super::moderation::Moderation;
use super::report::{SharedRuntime, report};
use super::{Driver, Guard, Runtime, State, or_abort};
use crate::{Error, ErrorKind, Result};

/// After this many ticks with no new caller, the thread sleeps until it is woken.
const QUIET_TICKS: u32 = 10;
const TICK_STEPS: u32 = 64;

/// Keeps a runtime going. Dropping it waits until the peers have all that they are owed.
#[derive(derive_more::Deref)]
pub struct Background {
    #[deref(forward)]
    runtime: Arc<Runtime>,
    thread: Option<JoinHandle<()>>,
    reported: SharedRuntime,
}

impl Background {
    pub fn start(control: &Arc<Control>, context: LinkContext, has_thread: bool) -> Result<Self> {
        let notifier = control.notifier().clone();
        let wakeup = notifier.wakeup.clone();
        let worker = Worker::new(control.connector(context)?, notifier, Default::default())?;
        let poller = worker.links().poller().clone();
        let thread_wakeup = if has_thread { Wakeup::new()? } else { wakeup.clone() };
        let state = Mutex::new(State {
            worker,
            waiter: Waiter::default(),
            is_driven: false,
            takeovers: 0,
            followers: 0,
            has_thread,
            is_thread_due: has_thread,
            is_moderated: false,
            hand_overs: 0,
            is_closing: false,
        });
        let runtime = Arc::new(Runtime {
            state,
            changed: Condvar::new(),
            contenders: AtomicU32::new(0),
            pending_reports: Mutex::default(),
            poller,
            wakeup,
            thread_wakeup,
            control: Arc::clone(control),
        });
        let spawn = || {
            let runtime = Arc::clone(&runtime);
            std::thread::Builder::new()
                .name("outrigger".into())
                .spawn(move || or_abort(|| runtime.run_thread()))
        };
        let thread = has_thread
            .then(spawn)
            .transpose()
            .context(ErrorKind::System, "cannot start the progress thread")?;
        let reported = Arc::new(Mutex::new(Arc::downgrade(&runtime)));
        let shared = Arc::clone(&reported);
        control.set_reporter(Box::new(move |query| Box::pin(report(Arc::clone(&shared), query))));
        Ok(Self { runtime, thread, reported })
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let (runtime, thread) = (&self.runtime, self.thread.take());
        if runtime.control.tasks().is_inherited() {
            return std::mem::forget((thread, Arc::clone(runtime)));
        }
        // The calls' own timeouts bound this wait. A panic must not sit through it.
        let is_owed = |driver: &Driver| {
            let is_moving = driver.stalled_for() < DROP_WAIT;
            driver.is_busy() && (driver.calls.owes_peers() || is_moving)
        };
        let mut state = runtime.lock();
        while state.worker.awake().any(is_owed) && !std::thread::panicking() {
            let deadline = Instant::now() + DROP_CHECK;
            state = runtime.wait(state, Some(deadline), |state| state.worker.is_empty());
        }
        state.is_closing = true;
        // A peer may yet send what a receive waits for, so the thread is left to finish those.
        let ends_now = state.worker.is_empty();
        drop(state);
        *lock(&self.reported) = Weak::new();
        runtime.thread_wakeup.signal();
        let is_other =
            |thread: &JoinHandle<()>| thread.thread().id() != std::thread::current().id();
        if let Some(thread) = thread.filter(|thread| ends_now && is_other(thread)) {
            let _ = thread.join();
        }
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        let mut state = self.lock();
        for key in state.worker.keys() {
            let (driver, mut links, _) = state.worker.enter(key);
            let rank = driver.group.rank();
            let cause = format!("rank {rank} dropped its communicator with calls in flight");
            driver.fail(Error::new(ErrorKind::Aborted, cause).blaming([rank]), &mut links);
        }
        let mut state = self.wait(state, None, |state| state.worker.is_empty());
        let started = Instant::now();
        while !state.worker.is_drained() && !std::thread::panicking() {
            let deadline = Instant::now() + backoff(started.elapsed()).min(PROGRESS_TICK);
            state = self.wait(state, Some(deadline), |_| false);
        }
        let deadline = Instant::now() + LAST_MESSAGE;
        while !state.worker.quiesce_all() && Instant::now() < deadline {
            std::thread::sleep(SHORTEST_BACKOFF);
        }
        drop(state);
        self.control.say_goodbye(deadline);
    }
}

impl Runtime {
    fn run_thread(&self) {
        let (mut takeovers, mut quiet_ticks, mut is_woken) = (0, 0, false);
        let mut moderation = Moderation::new(Instant::now());
        loop {
            // After a mere tick the signal is left, since one that has just come must end the next sleep.
            if is_woken {
                self.thread_wakeup.arm();
            }
            // A held lock means an active caller, who is not worth disturbing for a tick.
            let must_look = is_woken || moderation.is_stale(Instant::now());
            let state = if must_look { Some(self.lock()) } else { self.state.try_lock().ok() };
            let (now, mut is_ticking) = (Instant::now(), true);
            if let Some(mut state) = state {
                moderation.update([state.hand_overs, state.takeovers], now);
                state.is_moderated = moderation.is_on;
                let has_had_callers =
                    std::mem::replace(&mut takeovers, state.takeovers) != takeovers;
                quiet_ticks = if has_had_callers { 0 } else { QUIET_TICKS.min(quiet_ticks + 1) };
                is_ticking = quiet_ticks < QUIET_TICKS;
                if state.is_closing && state.worker.is_empty() {
                    return;
                } else if state.is_driven {
                    state.is_thread_due = is_ticking;
                } else if state.is_busy() || !is_ticking {
                    self.drive_in_background(state);
                    is_woken = true;
                    continue;
                } else {
                    state.is_thread_due = true;
                    if !has_had_callers {
                        // Bounded, since a faulty peer could keep a link busy.
                        (0..TICK_STEPS)
                            .all(|_| state.worker.progress() || state.worker.poll_all().is_none());
                    }
                }
            }
            let tick = if moderation.is_on { MODERATED_TICK } else { PROGRESS_TICK };
            [is_woken] = sleep([self.thread_wakeup.as_fd()], is_ticking.then(|| now + tick));
        }
    }

    /// Drives until a caller takes over or there is nothing to do, and then sleeps once.
    fn drive_in_background<'a>(&'a self, mut state: Guard<'a>) {
        let mut waiter = Waiter::default();
        let takeovers = state.takeovers;
        state.worker.disarm();
        while state.takeovers == takeovers && !(state.is_closing && state.worker.is_empty()) {
            if state.worker.progress() {
                waiter.reset();
            } else if waiter
                .should_sleep(state.poll_time().min(BACKGROUND_POLL), state.worker.links())
                && state.worker.shared.is_empty()
                && let Some(wake_at) = state.prepare_sleep()
            {
                state.is_thread_due = false;
                drop(state);
                sleep([self.poller.as_fd(), self.thread_wakeup.as_fd()], wake_at);
                return;
            }
            state = self.pause(state);
        }
    }
}
