//! What the links of one worker share: on each device a CQ and a pool of receive buffers, and over
//! all devices a pool of send staging.
//!
//! Whoever polls reaps for every link. A completion goes to the mailbox of its QP's link, and a
//! receive buffer is dealt with at once, so a link that nobody polls holds up no other.
//!
//! Only the worker arms. Other threads, which set links up, may reap but never take an event from
//! a completion channel, so whatever they reap after the worker has armed still wakes it.

mod buffers;
mod device_queues;
mod mailbox;
mod member;
mod overflow;
mod qp_receives;
mod receive_pool;
mod shared_receives;
mod staging;

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use rustix::event::{Timespec, epoll};

pub(super) use self::buffers::Payload;
use self::device_queues::DeviceQueues;
pub(super) use self::mailbox::Event;
use self::mailbox::Mailboxes;
pub(super) use self::member::ContextShare;
use self::overflow::Overflow;
use self::staging::Staging;
use super::regions::Memory;
use crate::Protection;
use crate::limits::STAGING_POOL_BYTES;
use crate::mutex::lock;

/// What the descriptors of a context's epoll set tell of.
const COMPLETIONS: u64 = 0;
const EVENTS: u64 = 1;
/// A worker that never sleeps looks for asynchronous events once in this many reaps. That is a system
/// call for each device.
const REAPS_PER_LOOK: u32 = 1 << 14;

/// What the links of one worker share. It holds nothing until its first link is made.
#[derive(Debug)]
pub struct Context {
    pub(super) memory: &'static dyn Memory,
    /// An epoll set of every device's completion channel and asynchronous events.
    channels: OnceLock<OwnedFd>,
    state: Mutex<State>,
}

/// What a context holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub completion_queues: usize,
    /// Only those that are shared.
    pub receive_queues: usize,
    pub receive_bytes: usize,
    pub staging_bytes: usize,
    /// Copies of received frames, and the memory that is kept for the next ones.
    pub overflow_bytes: usize,
}

#[derive(Debug)]
struct State {
    devices: Vec<DeviceQueues>,
    mailboxes: Mailboxes,
    staging: Staging,
    overflow: Overflow,
    /// Whether nothing has been reaped since the CQs were armed.
    is_armed: bool,
    reaps: u32,
}

impl Context {
    pub fn new(memory: &'static dyn Memory) -> Arc<Self> {
        let state = Mutex::new(State {
            devices: Vec::new(),
            mailboxes: Mailboxes::default(),
            staging: Staging::new(memory, STAGING_POOL_BYTES),
            overflow: Overflow::default(),
            is_armed: false,
            reaps: 0,
        });
        Arc::new(Self { memory, channels: OnceLock::new(), state })
    }

    /// Reaps the CQs, and gives `on_ready` the id of each link that must be polled, which it may do.
    ///
    /// Calls on one link can reap completions of another, so a worker that has moved anything calls
    /// this again before it sleeps.
    #[inline]
    pub fn poll(&self, on_ready: &mut dyn FnMut(u32)) {
        if self.channels.get().is_none() {
            return;
        }
        let mut state = self.lock();
        state.reap();
        // Links that become ready meanwhile wait for the next call, so that this one ends.
        for _ in 0..state.mailboxes.listed() {
            if let Some(id) = state.mailboxes.next_ready() {
                drop(state);
                on_ready(id);
                state = self.lock();
            }
        }
    }

    /// Asks that the descriptor become readable at the next completion, and not for earlier ones.
    /// Only the worker may arm, and it polls once more before it sleeps.
    pub fn arm(&self) {
        let Some(set) = self.channels.get() else { return };
        let State { devices, mailboxes, is_armed, .. } = &mut *self.lock();
        if std::mem::replace(is_armed, true) {
            return;
        }
        let mut room = [const { MaybeUninit::<epoll::Event>::uninit() }; 32];
        let ready = epoll::wait(set, &mut room, Some(&Timespec::default()));
        let ready: &[epoll::Event] = ready.map_or(&[], |(ready, _)| ready);
        let [has_completions, has_events] =
            [COMPLETIONS, EVENTS].map(|kind| ready.iter().any(|it| { it.data }.u64() == kind));
        for queues in devices {
            if has_completions {
                queues.channel.clear();
            }
            if has_events {
                queues.device().take_events();
            }
            queues.arm(mailboxes);
        }
    }

    /// What to sleep on, for all devices. Once there is one it never changes.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.channels.get().map(AsFd::as_fd)
    }

    /// How many devices its links to other hosts have used.
    pub fn devices(&self) -> usize {
        self.lock().devices.iter().filter(|it| it.domain.protection == Protection::ToHosts).count()
    }

    pub fn usage(&self) -> Usage {
        let state = self.lock();
        let mut usage = Usage {
            staging_bytes: state.staging.bytes,
            overflow_bytes: state.overflow.bytes(),
            ..Usage::default()
        };
        state.devices.iter().for_each(|device| device.add_usage(&mut usage));
        usage
    }

    #[inline]
    fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}

impl State {
    #[inline]
    fn reap(&mut self) {
        (self.is_armed, self.reaps) = (false, self.reaps.wrapping_add(1));
        for device in &mut self.devices {
            if self.reaps.is_multiple_of(REAPS_PER_LOOK) {
                device.device().take_events();
            }
            device.reap(&mut self.mailboxes, &mut self.overflow);
        }
    }

    #[inline]
    fn release(&mut self, payload: Payload) {
        match payload {
            Payload::None => {}
            Payload::InPlace { buffer, .. } => self.devices[usize::from(buffer.device)].pools
                [usize::from(buffer.pool)]
            .repost(buffer),
            Payload::Copied(copy) => self.overflow.recycle(copy),
        }
    }

    /// Has the link that is first in line for staging try again.
    fn wake_staging_waiter(&mut self) {
        if let Some(link) = self.staging.first_waiter() {
            self.mailboxes.wake(link);
        }
    }
}
