//! The ranks of one communicator.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use futures::future::{BoxFuture, join};
use outrigger_core::Rank;
use outrigger_core::mux::CommunicatorId;

use super::bootstrap::tree::Clients;
use super::control::Control;
use super::membership::{Absence, DaemonCheck, Membership};
use super::monitor::Monitor;
use super::notification::Events;
use super::{clip, name_ranks, status_query};
use crate::endpoint::Member;
use crate::task::{before, pause, unless};
use crate::timeouts::{ROOT_CAUSE, SLOW_CONNECT, START_AFTER_FAILURE};
use crate::{Error, ErrorKind, Result, lock};

/// An id for a communicator that is being made. The endpoint keeps what peers send for it.
pub struct Reservation {
    pub(super) control: Arc<Control>,
    pub id: CommunicatorId,
    is_used: bool,
}

impl Reservation {
    /// An id that `control` has never given out.
    pub fn new(control: &Arc<Control>) -> Self {
        let id = control.shared.with(|state| {
            state.last_id += 1;
            state.reserved.insert(state.last_id, Vec::new());
            state.last_id
        });
        Self { control: Arc::clone(control), id, is_used: false }
    }

    /// Becomes `rank` of `members`, whose entry must have this id. It sends nothing and waits for
    /// nothing, so the members must be known to reach each other.
    pub fn into_group(self, rank: Rank, members: Arc<[Member]>) -> Group {
        self.enter(rank, members, None)
    }

    /// The same for ranks that may be gone. A neighbour that cannot be reached within `timeout`
    /// fails the group.
    pub(super) fn subscribe(self, rank: Rank, members: Arc<[Member]>, timeout: Duration) -> Group {
        let group = self.enter(rank, members, Some(Instant::now() + timeout));
        // Sends the subscriptions.
        group.control.shared.change(|_| ());
        group
    }

    /// The same, but it waits until this rank has heard from its neighbours, and meanwhile passes on
    /// the address table.
    pub(super) fn join(
        self,
        rank: Rank,
        members: Arc<[Member]>,
        mut clients: Clients,
        timeout: Duration,
    ) -> Result<Group> {
        let deadline = Instant::now() + timeout;
        let group = self.subscribe(rank, members, timeout);
        let joined = group.control.tasks().run(group.await_neighbours(&mut clients, deadline));
        group.control.shared.with(|state| state.tables.remove(&group.id()));
        let Err(error) = joined else { return Ok(group) };
        let error = group.report(error);
        clients.refuse(&error);
        Err(error)
    }

    fn enter(mut self, rank: Rank, members: Arc<[Member]>, deadline: Option<Instant>) -> Group {
        self.is_used = true;
        let shared = &self.control.shared;
        let membership = Arc::new(Membership::new(rank, members, shared.identity.clone()));
        shared.with(|state| shared.enter(state, Arc::clone(&membership), deadline));
        Group { control: Arc::clone(&self.control), membership }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let shared = &self.control.shared;
        if !self.is_used && !shared.tasks.is_inherited() {
            shared.with(|state| shared.leave(state, self.id));
            shared.notifier.abandon(self.id);
        }
    }
}

/// One rank's view of a communicator: who the others are, and what became of them. Dropping it
/// [leaves](Group::leave).
#[derive(derive_more::Debug)]
#[debug("Group {{ rank: {}, size: {}, .. }}", self.rank(), self.size())]
pub struct Group {
    pub(super) membership: Arc<Membership>,
    /// The endpoint's control plane, whose notifier is signalled when a rank fails or leaves.
    pub control: Arc<Control>,
}

impl Group {
    pub fn rank(&self) -> Rank {
        self.membership.rank
    }

    pub fn size(&self) -> u32 {
        self.membership.size()
    }

    /// This endpoint's id for the communicator.
    pub fn id(&self) -> CommunicatorId {
        self.membership.id()
    }

    pub fn members(&self) -> &Arc<[Member]> {
        &self.membership.members
    }

    /// The first failure that this rank met or was told of.
    pub fn failure(&self) -> Option<Error> {
        lock(&self.membership.events).failure.clone()
    }

    /// Tells every rank of `error`, unless there was a failure before it. Returns the one that stands.
    pub fn report(&self, error: Error) -> Error {
        self.publish(Events { failure: Some(clip(error.clone())), ..Events::default() });
        self.failure().unwrap_or(error)
    }

    /// The same, but an error that [may be secondary](Error::may_be_secondary) first waits for its
    /// cause.
    pub async fn report_cause(&self, error: Error) -> Error {
        if error.may_be_secondary() {
            unless(self.await_failure(), pause(ROOT_CAUSE)).await;
        }
        self.report(error)
    }

    /// Records that this rank has made `calls` calls so far.
    #[inline]
    pub fn note_call(&self, calls: u64) {
        self.membership.calls.store(calls, Ordering::Relaxed);
    }

    /// Has this rank's answers to status queries also say whether its daemon is responding.
    pub fn set_daemon_check(&self, check: DaemonCheck) {
        self.membership.daemon_check.get_or_init(|| check);
    }

    /// Of the ranks that have left cleanly, the one that had made the fewest calls, and how many.
    pub fn departed(&self) -> Option<(Rank, u64)> {
        lock(&self.membership.events).departed
    }

    /// Tells every rank that in this `epoch` of offload, no collective from `number` on can run.
    pub fn announce_cutoff(&self, epoch: u32, number: u64) {
        self.publish(Events { cutoff: Some((epoch, number)), ..Events::default() });
    }

    /// The lowest such number that this rank has heard of.
    pub fn cutoff(&self, epoch: u32) -> Option<u64> {
        lock(&self.membership.events).cutoff.filter(|it| it.0 == epoch).map(|it| it.1)
    }

    pub fn is_last(&self) -> bool {
        self.with_monitor(Monitor::is_last).unwrap_or(false)
    }

    /// Finds out, within a few seconds, why call number `sequence` has `waited` in vain. Calls count
    /// from 1: a rank that has noted fewer than `sequence` has not made it. A transfer has no number.
    /// The query starts when the closure is called. If that is given the name of this rank's own
    /// daemon, which is then known to be silent, nobody else is asked.
    ///
    /// If the group fails meanwhile, the result is that failure.
    pub fn status_query(
        &self,
        sequence: Option<u64>,
        waited: Duration,
    ) -> impl FnOnce(Option<String>) -> BoxFuture<'static, Error> + Send + use<> {
        let membership = Arc::clone(&self.membership);
        move |daemon| Box::pin(status_query::explain(membership, sequence, waited, daemon))
    }

    /// Tells the others that this rank will make no more calls. It stays a member meanwhile.
    pub fn begin_draining(&self) {
        if !self.membership.is_draining.swap(true, Ordering::Relaxed) {
            let departed = Some((self.rank(), self.membership.calls()));
            self.publish(Events { departed, ..Events::default() });
        }
    }

    /// Lets a rank that drains find out that this one is stuck in a receive from it.
    pub fn set_awaited_senders(&self, ranks: Vec<Rank>) {
        *lock(&self.membership.awaited_senders) = ranks;
    }

    /// Whether none of `ranks` will make another call. Nor will one that is stuck in a receive from
    /// this rank, unless this rank may be sending to it.
    pub async fn have_finished(
        &self,
        ranks: impl IntoIterator<Item = Rank>,
        may_be_sending_to: impl Fn(Rank) -> bool,
    ) -> bool {
        for rank in ranks {
            match status_query::ask(&self.membership, rank).await {
                Ok(Err(Absence::Gone | Absence::Refused)) => {}
                Ok(Ok(status)) if status.draining => {}
                Ok(Ok(status))
                    if status.awaited_senders.contains(&self.rank())
                        && !may_be_sending_to(rank) => {}
                _ => return false,
            }
        }
        true
    }

    /// Leaves the communicator cleanly, which is not a failure.
    pub fn leave(&self) {
        let shared = &self.control.shared;
        if !shared.tasks.is_inherited() {
            shared.with(|state| shared.leave(state, self.id()));
        }
    }

    pub(super) fn publish(&self, events: Events) {
        let shared = &self.control.shared;
        if shared.tasks.is_inherited() {
            return;
        }
        shared.change(|state| match state.monitors.get(&self.id()) {
            Some(monitor) => monitor.learn(events, &mut state.connections),
            None => lock(&self.membership.events).merge(events),
        });
        shared.notifier.notify(self.id());
    }

    pub(super) fn with_monitor<T>(&self, look: impl FnOnce(&Monitor) -> T) -> Option<T> {
        self.control.shared.with(|state| state.monitors.get(&self.id()).map(look))
    }

    async fn await_failure(&self) -> Error {
        self.control.shared.until(|_| self.failure()).await
    }

    async fn await_neighbours(&self, clients: &mut Clients, deadline: Instant) -> Result<()> {
        let (shared, id) = (&self.control.shared, self.id());
        let all_heard =
            shared.until(|state| state.monitors.get(&id)?.awaited.is_empty().then_some(()));
        let connect_to_late = async {
            pause(SLOW_CONNECT).await;
            shared.with(|state| {
                let monitor = state.monitors.get(&id);
                monitor.inspect(|it| it.connect_to_awaited(deadline, &mut state.connections));
            });
        };
        let give_up = async {
            self.await_failure().await;
            pause(START_AFTER_FAILURE).await;
        };
        let started = join(all_heard, clients.serve());
        before(deadline, unless(started, join(connect_to_late, give_up))).await;
        let mut late = self.with_monitor(|it| it.awaited.clone()).unwrap_or_default();
        late.extend(clients.unserved());
        if late.is_empty() {
            return Ok(());
        }
        let late = Vec::from_iter(late);
        let message =
            format!("{} did not connect within OUTRIGGER_CONNECT_TIMEOUT", name_ranks(&late));
        Err(Error::new(ErrorKind::Timeout, message).blaming(late))
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.leave();
    }
}
