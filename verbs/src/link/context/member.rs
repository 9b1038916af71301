//! One link's part in its context.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use outrigger_core::link::{Geometry, LinkError};
use outrigger_core::timing::FAILED_CONNECT_PAUSE_FACTOR;
use rustix::event::epoll;
use rustix::io::Errno;

use super::device_queues::{DeviceQueues, LaneId, Position, Reservation};
use super::staging::{Requester, STAGING_WAIT, Staged};
use super::{COMPLETIONS, Context, EVENTS, Event, Payload, State};
use crate::limits::{Depths, Limits};
use crate::link::domain::Domain;
use crate::link::format::Location;
use crate::objects::{Piece, QueuePair, ReceiveQueue, Remote};
use crate::{Error, Result};

/// What a link holds of a context. Dropping it gives all that back, so the QPs must go first.
#[derive(Debug)]
pub struct ContextShare {
    pub context: Arc<Context>,
    /// The index of its mailbox.
    link: usize,
    geometry: Geometry,
    /// One for each rail.
    domains: Vec<Arc<Domain>>,
    /// One for each lane.
    reservations: Vec<Reservation>,
    /// The staging of frames that may not have arrived, with their numbers.
    staged: Vec<(u64, Staged)>,
    /// When to ask for staging again, while it is in line for some.
    pub retry_at: Option<Instant>,
}

impl ContextShare {
    pub fn new(
        context: &Arc<Context>,
        geometry: Geometry,
        domains: Vec<Arc<Domain>>,
    ) -> Result<Self> {
        if context.channels.get().is_none() {
            let set = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(cannot_watch)?;
            context.channels.get_or_init(|| set);
        }
        let credits = geometry.window();
        Ok(Self {
            link: context.lock().mailboxes.open(credits),
            context: Arc::clone(context),
            geometry,
            domains,
            reservations: Vec::new(),
            staged: Vec::with_capacity(credits),
            retry_at: None,
        })
    }

    /// Makes the QP for the next of `lanes`, and returns it with its device's sink.
    pub fn create_qp(
        &mut self,
        rail: usize,
        sizes: (Limits, Depths),
        lanes: usize,
        is_first_on_rail: bool,
    ) -> Result<(QueuePair, (Piece, Remote))> {
        let domain = &self.domains[rail];
        let mut state = self.context.lock();
        let device = self.device_of(&mut state, domain)?;
        let queues = &mut state.devices[device];
        let position = Position { lanes, rails: self.domains.len(), is_first_on_rail };
        let reservation = queues.reserve(self.geometry, sizes, position)?;
        let (completions, receives) = queues.queues_of(reservation);
        let sink = queues.sink.as_sink();
        state.is_armed = false;
        // Making a QP waits for the firmware, and the worker should not wait for that.
        drop(state);
        let made = QueuePair::new(&domain.handle, &completions, receives, sizes.1.send);

        let queues = &mut self.context.lock().devices[device];
        let qp = made.inspect_err(|_| queues.cancel(reservation));
        let qp = qp.map_err(Error::doing("create a QP on", domain.device_name()))?;
        queues
            .lanes
            .insert(qp.number, LaneId { link: self.link, lane: self.reservations.len() as u8 });
        self.reservations.push(reservation);
        Ok((qp, sink))
    }

    /// Starts to post to the receive queue of a lane's QP, which has just been connected. `None`
    /// ends that, and must come before the QP is stopped.
    pub fn feed(&self, lane: usize, queue: Option<ReceiveQueue>) {
        let it = self.reservations[lane];
        match (self.context.lock().devices[it.device].own_queue(it), queue) {
            (Some((pool, index)), Some(queue)) => pool.open(index, queue),
            (Some((pool, index)), None) => pool.close(index),
            (None, _) => {}
        }
    }

    /// The receives that a lane's QP holds, if it has a queue of its own.
    pub fn posted_receives(&self, lane: usize) -> Option<usize> {
        let it = self.reservations[lane];
        self.context.lock().devices[it.device].own_queue(it).map(|(pool, index)| pool.posted(index))
    }

    /// Destroys a lane's stopped QP, and puts a new one in its place if the device will make one.
    pub fn replace_qp(&mut self, lane: usize, qp: &mut QueuePair) -> io::Result<()> {
        let (device, owner) =
            (self.reservations[lane].device, LaneId { link: self.link, lane: lane as u8 });
        let mut state = self.context.lock();
        if !qp.destroy() {
            return Err(io::Error::last_os_error());
        }
        // With the lock still held, so that a new QP with the same number gets none of these.
        state.reap();
        state.devices[device].lanes.retain(|_, other| *other != owner);
        drop(state);
        match qp.successor() {
            Ok(successor) => {
                self.context.lock().devices[device].lanes.insert(successor.number, owner);
                *qp = successor;
            }
            Err(error) => tracing::debug!("cannot replace {qp:?} yet: {error}"),
        }
        Ok(())
    }

    /// Whether failed attempts on the lane's device have left the worker time for another.
    pub fn may_connect(&self, lane: usize, now: Instant) -> bool {
        now >= self.context.lock().devices[self.reservations[lane].device].connects_from
    }

    pub fn note_failed_connect(&self, lane: usize, began: Instant) {
        self.context.lock().devices[self.reservations[lane].device].connects_from =
            began + began.elapsed() * FAILED_CONNECT_PAUSE_FACTOR;
    }

    fn device_of(&self, state: &mut State, domain: &Arc<Domain>) -> Result<usize> {
        let is_it = |device: &DeviceQueues| Arc::ptr_eq(&device.domain, domain);
        if let Some(index) = state.devices.iter().position(is_it) {
            return Ok(index);
        }
        let device = DeviceQueues::new(state.devices.len(), domain)?;
        // Only edges count, since the descriptors of a device that is gone stay readable.
        let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
        let events = device.device().event_descriptors().map(|it| (it, EVENTS));
        for (descriptor, kind) in events.into_iter().chain([(device.channel.as_fd(), COMPLETIONS)])
        {
            match epoll::add(self.descriptor(), descriptor, epoll::EventData::new_u64(kind), flags)
            {
                Ok(()) | Err(Errno::EXIST) => {}
                Err(errno) => return Err(cannot_watch(errno)),
            }
        }
        state.devices.push(device);
        Ok(state.devices.len() - 1)
    }

    /// Makes sure that the context has staging which this link can use.
    pub fn provide_staging(&self) -> Result<()> {
        self.context.lock().staging.provide(self.requester())
    }

    pub fn set_id(&self, id: u32) {
        self.context.lock().mailboxes.set_id(self.link, id);
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.context.descriptor().expect("a member makes it before it joins")
    }

    /// Reaps for the whole context, and swaps this link's events into `empty`. Returns whether the
    /// link was ready: it had events, or it should ask for staging again.
    #[inline]
    pub fn collect(&mut self, empty: &mut Vec<Event>) -> Result<bool, LinkError> {
        let is_due = self.retry_at.take_if(|at| Instant::now() >= *at).is_some();
        let mut state = self.context.lock();
        state.reap();
        state.mailboxes.collect(self.link, empty).map(|was_ready| was_ready || is_due)
    }

    #[inline]
    pub fn release(&self, payload: Payload) {
        if !matches!(payload, Payload::None) {
            self.context.lock().release(payload);
        }
    }

    /// Room for the `len` bytes of frame `number`, until that has arrived. If there is none, the link
    /// becomes ready when it should ask again: through its own frames if it holds staging, and
    /// otherwise by the context or at `retry_at`.
    #[inline]
    pub fn stage(&mut self, number: u64, len: usize) -> Option<Location> {
        let mut state = self.context.lock();
        let first = state.staging.first_waiter();
        let staged = state.staging.take(self.requester(), len, Instant::now);
        if first.is_some() && state.staging.first_waiter() != first {
            state.wake_staging_waiter();
        }
        let is_in_line = staged.is_none() && self.staged.is_empty();
        self.retry_at = is_in_line.then(|| Instant::now() + STAGING_WAIT);
        let (staged, location) = staged?;
        self.staged.push((number, staged));
        Some(location)
    }

    /// Gives back the staging of the frames that have arrived. The NIC may yet send one of them
    /// again with other bytes, but the peer's NIC drops a packet that it has had.
    #[inline]
    pub fn unstage(&mut self, has_arrived: impl Fn(u64) -> bool) {
        if self.staged.iter().any(|(number, _)| has_arrived(*number)) {
            let mut state = self.context.lock();
            for (_, staged) in self.staged.extract_if(.., |(number, _)| has_arrived(*number)) {
                state.staging.give_back(&staged);
            }
            state.wake_staging_waiter();
        }
    }

    /// Destroys the link's QPs, and gives back what only they needed. Returns whether all are gone.
    pub fn destroy<'a>(&mut self, qps: impl Iterator<Item = &'a mut QueuePair>) -> bool {
        if self.is_inherited() {
            return qps.fold(true, |all, qp| qp.destroy() & all);
        }
        let mut qps = Vec::from_iter(qps);
        (0..self.reservations.len()).for_each(|lane| self.feed(lane, None));
        // A provider drops the completions of a QP that is destroyed, and with them the names of
        // its receive buffers. Stopping it first flushes those. It fails if the QP is gone already.
        qps.iter_mut().for_each(|qp| drop(qp.stop()));
        let context = Arc::clone(&self.context);
        // Held throughout, so that a new QP with the same number gets none of these completions.
        let mut state = context.lock();
        state.reap();
        let are_gone = qps.into_iter().fold(true, |all, qp| qp.destroy() & all);
        if are_gone {
            self.detach(&mut state);
        }
        are_gone
    }

    fn detach(&mut self, state: &mut State) {
        state.reap();
        for reservation in self.reservations.drain(..) {
            let queues = &mut state.devices[reservation.device];
            queues.lanes.retain(|_, owner| owner.link != self.link);
            queues.cancel(reservation);
        }
        self.staged.drain(..).for_each(|(_, staged)| state.staging.give_back(&staged));
        self.retry_at = None;
        state.staging.leave(self.link, Instant::now);
        state.wake_staging_waiter();
    }

    #[inline]
    fn requester(&self) -> Requester<'_> {
        Requester {
            link: self.link,
            segment_bytes: self.geometry.segment_bytes(),
            domains: &self.domains,
            holds_some: !self.staged.is_empty(),
        }
    }

    /// In a forked child the queues are the parent's, and the lock may be held for ever.
    pub fn is_inherited(&self) -> bool {
        self.domains.iter().any(|domain| domain.handle.device.is_inherited())
    }
}

impl Drop for ContextShare {
    fn drop(&mut self) {
        if self.is_inherited() {
            return;
        }
        let context = Arc::clone(&self.context);
        let mut state = context.lock();
        self.detach(&mut state);
        for event in state.mailboxes.close(self.link) {
            if let Event::Frame { payload, .. } = event {
                state.release(payload);
            }
        }
    }
}

fn cannot_watch(errno: Errno) -> Error {
    Error::doing("watch", "the RDMA devices")(errno.into())
}
