//! Futures that have no thread, and advance when their owner gives them a turn.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::lock;
use super::wait::{RETRY, Wishes, step};
use crate::{Context, ErrorKind, Result};

/// The timer's token. Those of chores count from 1.
const TIMER: u64 = 0;

/// A set of futures behind one descriptor, which is readable when a [turn](Chores::turn) is due.
///
/// No two of them may wait for the same file.
pub struct Chores {
    epoll: OwnedFd,
    timer: OwnedFd,
    /// Locked for the whole of a turn.
    waiting: Mutex<Waiting>,
    /// Apart from `waiting`, since one chore may add another. The timer is set under this lock.
    arrivals: Mutex<Vec<Chore>>,
}

#[derive(Default)]
struct Waiting {
    by_token: BTreeMap<u64, Chore>,
    tokens: u64,
}

struct Chore {
    owner: usize,
    wishes: Wishes,
    work: Pin<Box<dyn Future<Output = ()> + Send>>,
}

impl Chores {
    pub(super) fn new() -> Result<Self> {
        let open = || {
            let epoll = epoll::create(CreateFlags::CLOEXEC)?;
            let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
            epoll::add(&epoll, &timer, EventData::new_u64(TIMER), EventFlags::IN)?;
            rustix::io::Result::Ok((epoll, timer))
        };
        let (epoll, timer) = open().context(ErrorKind::System, "cannot create a timer")?;
        Ok(Self { epoll, timer, waiting: Mutex::default(), arrivals: Mutex::default() })
    }

    pub(super) fn add(&self, owner: usize, work: impl Future<Output = ()> + Send + 'static) {
        let mut arrivals = lock(&self.arrivals);
        arrivals.push(Chore { owner, wishes: Wishes::default(), work: Box::pin(work) });
        self.set_timer(Some(Instant::now()));
    }

    /// Drops all that `owner` added. It must not be called by a chore.
    pub(super) fn cancel(&self, owner: usize) {
        let mut waiting = lock(&self.waiting);
        let owned = waiting.by_token.extract_if(.., |_, chore| chore.owner == owner);
        let mut cancelled: Vec<_> = owned.map(|(_, chore)| chore).collect();
        cancelled.iter().for_each(|chore| self.unwatch(chore));
        cancelled.extend(lock(&self.arrivals).extract_if(.., |chore| chore.owner == owner));
        // What they own may have chores to cancel too.
        drop(waiting);
    }

    /// Advances each chore that is ready, up to its next wait. With none it is one system call.
    pub fn turn(&self) {
        let mut waiting = lock(&self.waiting);
        let mut due = self.woken(&waiting);
        if due.is_empty() {
            return;
        }
        let now = Instant::now();
        let is_late = |chore: &Chore| chore.wishes.until.is_some_and(|until| until <= now);
        due.extend(waiting.by_token.iter().filter(|(_, it)| is_late(it)).map(|(&token, _)| token));
        let mut chores: Vec<_> = due.iter().filter_map(|it| waiting.by_token.remove(it)).collect();
        chores.append(&mut lock(&self.arrivals));
        for mut chore in chores {
            // Before it runs, since it may close the files.
            self.unwatch(&chore);
            let Err(wishes) = step(chore.work.as_mut()) else { continue };
            waiting.tokens += 1;
            let token = waiting.tokens;
            chore.wishes = self.watch(wishes, token);
            waiting.by_token.insert(token, chore);
        }
        let arrivals = lock(&self.arrivals);
        let times = waiting.by_token.values().filter_map(|chore| chore.wishes.until);
        self.set_timer(times.chain(arrivals.first().map(|_| now)).min());
    }

    /// Every token that is ready. An edge-triggered loop would not hear again of one left out.
    fn woken(&self, waiting: &Waiting) -> BTreeSet<u64> {
        if !self.is_due() {
            return BTreeSet::new();
        }
        let files: usize = waiting.by_token.values().map(|it| it.wishes.files().count()).sum();
        let mut events = Vec::with_capacity(files + 1);
        // After an error the descriptor is still readable.
        let _ = epoll::wait(&self.epoll, spare_capacity(&mut events), Some(&Timespec::default()));
        events.iter().map(|event| { event.data }.u64()).collect()
    }

    /// Unlike a list of events it allocates nothing, which a warm call must not.
    fn is_due(&self) -> bool {
        crate::driver::sleep([self.as_fd()], Some(Instant::now())) == [true]
    }

    fn watch(&self, mut wishes: Wishes, token: u64) -> Wishes {
        let refused = wishes.files().filter(|&(file, flags)| {
            // Linux gives the flags of both calls the same values.
            let flags = EventFlags::from_bits_truncate(flags.bits().into());
            epoll::add(&self.epoll, file, EventData::new_u64(token), flags).is_err()
        });
        let retry_at = (refused.count() > 0).then(|| Instant::now() + RETRY);
        wishes.wake_by(retry_at);
        wishes
    }

    fn unwatch(&self, chore: &Chore) {
        for (file, _) in chore.wishes.files() {
            // Fails for one that was refused.
            let _ = epoll::delete(&self.epoll, file);
        }
    }

    /// Also makes the timer quiet until then.
    fn set_timer(&self, time: Option<Instant>) {
        // Zero would stop it.
        let least = Duration::from_nanos(1);
        let left = time.map(|time| time.saturating_duration_since(Instant::now()).max(least));
        let it_value = left.and_then(|left| Timespec::try_from(left).ok()).unwrap_or_default();
        let setting = Itimerspec { it_interval: Timespec::default(), it_value };
        // Fails only for a time that is not valid.
        let _ = time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting);
    }
}

impl AsFd for Chores {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

impl fmt::Debug for Chores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Chores").finish_non_exhaustive()
    }
}
