//! Wakes futures that wait for descriptors or for the clock.

use std::cell::Cell;
use std::collections::{BTreeSet, HashMap};
use std::future::poll_fn;
use std::mem::ManuallyDrop;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::process;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Wake, Waker};
use std::time::Instant;

use rustix::event::epoll::EventFlags;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use crate::timeouts::{AT_ONCE, RESOURCE_RETRY};
use crate::wait::Poller;
use crate::{Context, ErrorKind, Result, lock};

thread_local! {
    /// The reactor of the future that this thread is polling. It has no destructor, so that a
    /// communicator can still be dropped as its thread ends.
    static CURRENT: Cell<ManuallyDrop<Option<Arc<Reactor>>>> = Cell::default();
}

/// An epoll set with a timer in it. As a [`Waker`] it asks for a [turn](Reactor::turn).
#[derive(Debug)]
pub struct Reactor {
    /// Readable when a turn is due.
    pub poller: Poller,
    timer: OwnedFd,
    process: u32,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// The wakers of the futures that are waiting, by token.
    wakers: HashMap<u64, Waker>,
    deadlines: BTreeSet<(Instant, u64)>,
    last_token: u64,
    /// When a waker first asked for the next turn.
    woken_at: Option<Instant>,
    /// How many threads are in a turn. The last to finish sets the timer.
    turns: u32,
    timer_at: Option<Instant>,
}

impl Reactor {
    pub fn new() -> Result<Arc<Self>> {
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC);
        let (timer, poller) =
            (timer.context(ErrorKind::System, "cannot create a timer")?, Poller::new()?);
        poller.add(&timer)?;
        Ok(Arc::new(Self { poller, timer, process: process::id(), state: Mutex::default() }))
    }

    /// Whether this is a forked child's copy, whose descriptors are still the parent's.
    pub fn is_inherited(&self) -> bool {
        self.process != process::id()
    }

    /// Runs `poll`, whose futures then wait on this reactor.
    pub fn enter<T>(self: &Arc<Self>, poll: impl FnOnce() -> T) -> T {
        let outer = CURRENT.replace(ManuallyDrop::new(Some(Arc::clone(self))));
        let result = poll();
        drop(ManuallyDrop::into_inner(CURRENT.replace(outer)));
        result
    }

    /// Wakes the futures that are due. Then it calls `poll` if any has this reactor as its waker.
    pub fn turn(self: &Arc<Self>, mut poll: impl FnMut()) {
        /// Every wait yields once, and going round again here is cheaper than by the timer.
        const MOST_POLLS: usize = 4;
        let (mut state, mut due) = (lock(&self.state), Vec::new());
        state.turns += 1;
        let mut wake = |token| due.extend(state.wakers.remove(&token));
        while !self.poller.ready::<{ Poller::MOST_EVENTS }>(&mut wake) {}
        let now = Instant::now();
        while let Some(&(_, token)) = state.deadlines.first().filter(|(at, _)| *at <= now) {
            state.deadlines.pop_first();
            due.extend(state.wakers.remove(&token));
        }
        drop(state);
        due.into_iter().for_each(Waker::wake);
        for _ in (0..MOST_POLLS).map_while(|_| lock(&self.state).woken_at.take()) {
            self.enter(&mut poll);
        }
        self.change(|state| state.turns -= 1);
    }

    /// Changes the state, and sets the timer for the next turn.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let state = &mut *lock(&self.state);
        let result = change(state);
        let next = state.woken_at.or(state.deadlines.first().map(|&(at, _)| at));
        if state.turns == 0 && std::mem::replace(&mut state.timer_at, next) != next {
            let left = next.map(|at| at.saturating_duration_since(Instant::now()).max(AT_ONCE));
            let it_value = left.and_then(|left| Timespec::try_from(left).ok()).unwrap_or_default();
            let setting = Itimerspec { it_interval: Timespec::default(), it_value };
            // It fails only for a time that is not valid.
            let _ = time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting);
        }
        result
    }
}

impl Wake for Reactor {
    fn wake(self: Arc<Self>) {
        if !self.is_inherited() {
            self.change(|state| _ = state.woken_at.get_or_insert_with(Instant::now));
        }
    }
}

/// One future's entries in a reactor. It borrows the files, so they are open until it removes them.
struct Interest<'a> {
    reactor: Arc<Reactor>,
    token: u64,
    files: Vec<BorrowedFd<'a>>,
    until: Option<Instant>,
}

impl<'a> Interest<'a> {
    fn new(
        wanted: &[(BorrowedFd<'a>, PollFlags)],
        until: Option<Instant>,
        waker: &Waker,
    ) -> Option<Self> {
        let current = CURRENT.take();
        CURRENT.set(current.clone());
        let reactor = ManuallyDrop::into_inner(current)?;
        let (token, files, until) = reactor.change(|state| {
            state.last_token += 1;
            let token = state.last_token;
            let watched = wanted.iter().filter(|&&(file, flags)| {
                // Linux gives the flags of poll and epoll the same values.
                let flags = EventFlags::from_bits_truncate(flags.bits().into());
                reactor.poller.watch(file, token, flags | EventFlags::ONESHOT).is_ok()
            });
            let files = Vec::from_iter(watched.map(|&(file, _)| file));
            // The kernel may have no room, or another future may be waiting for the same file.
            let retry_at = (files.len() < wanted.len()).then(|| Instant::now() + RESOURCE_RETRY);
            let until = until.into_iter().chain(retry_at).min();
            state.wakers.insert(token, waker.clone());
            state.deadlines.extend(until.map(|at| (at, token)));
            (token, files, until)
        });
        Some(Self { reactor, token, files, until })
    }

    /// Whether the reactor has yet to wake `waker` for it.
    fn is_pending(&self, waker: &Waker) -> bool {
        lock(&self.reactor.state).wakers.get(&self.token).is_some_and(|it| it.will_wake(waker))
    }
}

impl Drop for Interest<'_> {
    fn drop(&mut self) {
        if !self.reactor.is_inherited() {
            self.files.iter().for_each(|file| self.reactor.poller.remove(file));
            self.reactor.change(|state| {
                self.until.map(|at| state.deadlines.remove(&(at, self.token)));
                state.wakers.remove(&self.token)
            });
        }
    }
}

/// Waits until one of `files` is ready as its flags ask, or until the given time. Returns which are.
///
/// It always yields once, so that a peer which never stops sending holds up no other task.
pub async fn ready(files: &[(BorrowedFd<'_>, PollFlags)], until: Option<Instant>) -> Vec<bool> {
    let (mut has_yielded, mut interest) = (false, None::<Interest>);
    let look = |context: &mut std::task::Context<'_>| {
        if !std::mem::replace(&mut has_yielded, true) {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        // A task that waits inside a turn gets no other turn, so it must see the time for itself.
        let is_due = until.is_some_and(|until| Instant::now() >= until);
        // Otherwise another future of the same task was woken, which is worth no system call.
        if !is_due && interest.as_ref().is_some_and(|it| it.is_pending(context.waker())) {
            return Poll::Pending;
        }
        interest = None;
        let watched = files.iter().map(|&(file, flags)| PollFd::from_borrowed_fd(file, flags));
        let mut watched = Vec::from_iter(watched);
        let is_ready =
            !files.is_empty() && poll(&mut watched, Some(&Timespec::default())).unwrap_or(0) > 0;
        if is_ready || is_due {
            return Poll::Ready(watched.iter().map(|file| !file.revents().is_empty()).collect());
        }
        interest = Interest::new(files, until, context.waker());
        Poll::Pending
    };
    poll_fn(look).await
}
