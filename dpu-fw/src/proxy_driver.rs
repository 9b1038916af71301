//! One worker's part of one communicator. It drives the [`Proxy`] that stands in for the host's
//! rank, gives that staging memory, and closes its channels in order at the end.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Once};
use std::task::Poll;
use std::time::{Duration, Instant};

use outrigger_core::engine::{Fault, ScratchUse};
use outrigger_core::link::LinkError;
use outrigger_core::memory::{RegionId, View};
use outrigger_core::mux::CommunicatorId;
use outrigger_core::offload::{Priority, Proxy, Staging, Step};
use outrigger_fabric::endpoint::{Closing, Links, Progress, Side};
use outrigger_fabric::link::secure_random;
use outrigger_fabric::session::Event;
use outrigger_fabric::timeouts::{DAEMON_QUIESCE, LATE_VOTE, STAGING_RETRY, backoff};
use outrigger_fabric::{Error, Result, lock};

use crate::gate::Gate;
use crate::session::Session;
use crate::staging::{Block, Lease};

/// How many of a shard's communicators may be moving sends at once, and receives again.
const MAX_TRANSFERRING: u32 = 8;

/// What the drivers of one communicator share.
pub struct Communicator {
    pub id: CommunicatorId,
    pub session: Arc<Session>,
    pub lease: Arc<Lease>,
    /// How many drivers on this daemon need staging memory for the same call.
    pub sharers: usize,
    pub timeout: Duration,
    /// How many of its drivers have yet to reach their neighbours.
    pub unready: AtomicU32,
    pub failure: Once,
    pub gate: Mutex<Gate>,
}

impl Communicator {
    /// As [`Gate::withdraw`], and tells the host. Returns whether that withdrew any more.
    pub fn withdraw(&self, number: u64, step: Step) -> bool {
        // It stays locked, so that no driver can close before the event is queued.
        let mut gate = lock(&self.gate);
        let from = gate.withdraw(number, step);
        from.inspect(|&from| self.session.tell(Event::Withdrawn(self.id, from))).is_some()
    }
}

/// How many of a shard's drivers are moving transfers, by [`ScratchUse`].
pub type Transferring = [u32; 3];

pub struct ProxyDriver {
    proxy: Proxy,
    state: StagingState,
    /// The session whose calls it counts, if it is on the first shard, which sees them all.
    counted: Option<Arc<Session>>,
    /// When it must have reached its neighbours, until it has.
    start_by: Option<Instant>,
    /// When its calls were first seen not to move.
    idle_since: Option<Instant>,
    phase: Phase,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Running,
    Closing { since: Instant },
    Over,
}

/// What a driver holds of the staging memory, or is waiting for.
struct StagingState {
    communicator: Arc<Communicator>,
    /// Breaks ties between priorities.
    nonce: u64,
    block: Option<Block>,
    /// The priority of the collective that is asking for memory, and when it may ask again.
    priority: Option<Priority>,
    retry_at: Option<Instant>,
    transferring: Transferring,
    /// When it came to its latest collective.
    met_at: Option<Instant>,
}

impl ProxyDriver {
    pub fn new(
        communicator: Arc<Communicator>,
        proxy: Proxy,
        is_first: bool,
        start_by: Option<Instant>,
    ) -> Result<Self> {
        let counted = is_first.then(|| Arc::clone(&communicator.session));
        let state = StagingState {
            communicator,
            nonce: secure_random()?,
            block: None,
            priority: None,
            retry_at: None,
            transferring: [0; 3],
            met_at: None,
        };
        Ok(Self { proxy, state, counted, start_by, idle_since: None, phase: Phase::Running })
    }

    pub fn has_calls(&self) -> bool {
        self.phase == Phase::Running && self.proxy.in_flight() > 0
    }

    /// Its communicator and its [last shared collective](Proxy::last_shared), unless it is busy.
    pub fn idle_after(&self) -> Option<(CommunicatorId, u64)> {
        let has_work = self.phase == Phase::Running && self.is_busy();
        (!has_work).then(|| (self.state.communicator.id, self.proxy.last_shared()))
    }

    fn is_withdrawn(&self) -> bool {
        lock(&self.state.communicator.gate).has_withdrawn(self.proxy.current())
    }

    /// How long it is since a call moved, if it is running.
    pub fn idle_time(&self) -> Option<Duration> {
        let idle_time = self.idle_since.map_or(Duration::ZERO, |since| since.elapsed());
        (self.phase == Phase::Running).then_some(idle_time)
    }

    /// Ends it because the host has closed the communicator. That is a failure only during a call
    /// which was not withdrawn.
    pub fn end(&mut self, links: &mut Links<'_>) {
        if self.phase != Phase::Running {
            return;
        }
        if self.has_calls() && !self.is_withdrawn() {
            self.fail(Fault::Host(LinkError::Closed).into());
        }
        // Other daemons may still need its last frames of a collective that is complete here.
        if !self.proxy.has_begun() {
            links.linger(self.state.communicator.timeout);
        }
        self.phase = Phase::Closing { since: Instant::now() };
    }

    #[cold]
    fn fail(&mut self, error: Error) {
        let communicator = &self.state.communicator;
        communicator
            .failure
            .call_once(|| communicator.session.note_failure(communicator.id, error));
        // The cause may be another daemon's restart, and the host then takes its calls back.
        communicator.withdraw(0, Step::Run);
        self.phase = Phase::Closing { since: Instant::now() };
    }

    /// Returns whether that has ended it.
    #[cold]
    fn handle_fault(&mut self, fault: Fault, links: &mut Links<'_>) -> bool {
        match fault {
            Fault::Host(LinkError::Closed) => self.end(links),
            // The host has taken back a call whose descriptor was still unread here.
            Fault::Host(LinkError::Withdrawn) if self.is_withdrawn() => self.end(links),
            Fault::Host(LinkError::Protocol(_)) | Fault::Refused(_) => {
                self.state.communicator.session.fail(fault.into());
                self.phase = Phase::Closing { since: Instant::now() };
            }
            Fault::Link { error: LinkError::Closed, .. } if !self.proxy.has_begun() => {
                // If only transfers have lost their peer, the collectives that have a vote can end.
                let communicator = &self.state.communicator;
                let is_new = match self.proxy.current() {
                    Some(number) => communicator.withdraw(number, Step::Run),
                    None => communicator.withdraw(0, Step::FirstVote),
                };
                if is_new {
                    tracing::info!(communicator.id, "interrupted: {}", Error::from(fault));
                }
                if !self.is_withdrawn() {
                    self.fail(fault.into());
                }
                self.state.stop_waiting();
            }
            _ => self.fail(fault.into()),
        }
        self.phase != Phase::Running
    }
}

impl Progress for ProxyDriver {
    type Shared = Transferring;

    #[inline]
    fn poll(&mut self, links: &mut Links<'_>, transferring: &mut Transferring) -> bool {
        if self.phase != Phase::Running {
            return false;
        }
        let count = |event| self.counted.iter().for_each(|session| session.counters.count(event));
        let staging = &mut StagingAccess { state: &mut self.state, transferring };
        // SAFETY: the links are this driver's, and keep the regions that it says it uses.
        let moved = unsafe { self.proxy.poll(links, staging, count) }
            .unwrap_or_else(|fault| self.handle_fault(fault, links));
        if let Some((call, algorithm)) = self.proxy.take_choice() {
            let rank = self.proxy.engine().config().rank();
            tracing::debug!(rank, %call, %algorithm, "chose an algorithm");
        }
        if moved {
            self.idle_since = None;
        }
        moved
    }

    fn housekeep(&mut self, links: &mut Links<'_>, _: &mut Transferring, now: Instant) -> bool {
        match self.phase {
            Phase::Running => {
                self.idle_since.get_or_insert(now);
                if self.start_by.take_if(|deadline| links.open_ring(Some(*deadline))).is_some() {
                    let Communicator { id, session, unready, .. } = &*self.state.communicator;
                    if unready.fetch_sub(1, Ordering::Relaxed) == 1 {
                        session.tell(Event::Ready(*id));
                    }
                }
                links.take_failure().map(|error| self.fail(error)).is_some()
            }
            Phase::Closing { since } => {
                // A stopped peer can make this last, and the floor must not be kept for it meanwhile.
                self.state.stop_waiting();
                let overdue = now.checked_duration_since(since + DAEMON_QUIESCE);
                let mut close = |side| links.close(side, overdue) == Closing::Quiesced;
                // The host's channel is closed last, because the host takes that to mean that no
                // daemon is writing its memory any more.
                if close(Side::Peers) && close(Side::Offload) {
                    self.phase = Phase::Over;
                }
                self.phase == Phase::Over
            }
            Phase::Over => false,
        }
    }

    fn wake_at(&self) -> Option<Instant> {
        match self.phase {
            Phase::Closing { since } => Some(Instant::now() + backoff(since.elapsed())),
            _ => self.state.retry_at,
        }
    }

    #[inline]
    fn is_busy(&self) -> bool {
        self.phase != Phase::Running || self.proxy.in_flight() > 0 || self.start_by.is_some()
    }

    fn is_over(&self) -> bool {
        self.phase == Phase::Over
    }

    fn finish(&mut self, transferring: &mut Transferring) {
        transferring.iter_mut().zip(self.state.transferring).for_each(|(all, own)| *all -= own);
    }

    #[inline]
    fn begun(&self) -> u64 {
        self.proxy.engine().begun()
    }

    #[inline]
    fn may_hold_windows(&self) -> bool {
        self.proxy.engine().may_hold_windows()
    }

    fn uses(&self, region: RegionId) -> bool {
        self.proxy.uses(region)
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        lock(&self.session.status).communicators -= 1;
    }
}

impl StagingState {
    fn stop_waiting(&mut self) {
        if let Some(priority) = self.priority.take() {
            self.communicator.lease.set_waiting(priority, false);
        }
    }
}

impl Drop for StagingState {
    fn drop(&mut self) {
        self.stop_waiting();
    }
}

/// What the proxy sees of the staging memory during one poll.
struct StagingAccess<'a> {
    state: &'a mut StagingState,
    transferring: &'a mut Transferring,
}

// SAFETY: the allocator gives a block to one driver at a time, and a driver is dropped only after
// it has quiesced.
unsafe impl Staging for StagingAccess<'_> {
    fn next_priority(&mut self) -> Priority {
        Priority { clock: self.state.communicator.lease.tick(), nonce: self.state.nonce }
    }

    fn reserve(&mut self, priority: Priority, sizes: &[usize]) -> Poll<Option<(usize, View)>> {
        let state = &mut *self.state;
        if state.retry_at.is_some_and(|time| Instant::now() < time) {
            return Poll::Pending;
        }
        let Communicator { lease, sharers, .. } = &*state.communicator;
        if let Some(earlier) = state.priority.replace(priority).filter(|&it| it != priority) {
            lease.set_waiting(earlier, false);
        }
        let (grade, block) = lease.reserve(priority, sizes, *sharers).unzip();
        (state.block, state.retry_at) = (block, None);
        Poll::Ready(grade.zip(state.block.as_ref().map(|block| block.view)))
    }

    fn release(&mut self, has_run: bool) {
        let state = &mut *self.state;
        state.priority = state.priority.filter(|_| !has_run);
        if let Some(priority) = state.priority {
            state.communicator.lease.set_waiting(priority, true);
            state.retry_at = Some(Instant::now() + STAGING_RETRY);
        }
        state.block = None;
    }

    fn admit(&mut self, purpose: ScratchUse) -> bool {
        let has_room = self.transferring[purpose as usize] < MAX_TRANSFERRING;
        self.transferring[purpose as usize] += u32::from(has_room);
        self.state.transferring[purpose as usize] += u32::from(has_room);
        has_room
    }

    fn dismiss(&mut self, purpose: ScratchUse) {
        self.transferring[purpose as usize] -= 1;
        self.state.transferring[purpose as usize] -= 1;
    }

    fn wants_second_vote(&mut self) -> bool {
        let now = Instant::now();
        let is_late = self.state.met_at.replace(now).is_none_or(|last| now - last >= LATE_VOTE);
        is_late || self.state.communicator.session.drain_midpoint().is_some()
    }

    fn try_step(&mut self, step: Step, number: u64) -> bool {
        lock(&self.state.communicator.gate).try_step(step, number)
    }
}
