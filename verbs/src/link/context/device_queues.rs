//! What a context has on one device, and how its completions find their links.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use outrigger_core::link::{Geometry, LinkError};

use super::Usage;
use super::buffers::{BufferId, Buffers};
use super::mailbox::{Event, Mailboxes};
use super::overflow::Overflow;
use super::qp_receives::QpReceives;
use super::receive_pool::ReceivePool;
use super::shared_receives::SharedReceives;
use crate::limits::{Depths, Limits};
use crate::link::domain::Domain;
use crate::link::format::ControlMessage;
use crate::link::regions::Registered;
use crate::link::system;
use crate::objects::{
    Completion, CompletionChannel, CompletionQueue, Device, Fault, Receives, Rights,
};
use crate::{Error, Result};

/// The largest packet.
const SINK_BYTES: usize = 4096;
/// The entries of a first CQ: a shared receive queue's, and those of a few QPs.
const FIRST_ENTRIES: usize = 1023;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct LaneId {
    pub(super) link: usize,
    pub(super) lane: u8,
}

/// A QP's share of a device's queues.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reservation {
    pub(super) device: usize,
    queue: usize,
    pool: usize,
    entries: usize,
    credits: usize,
    /// The index and the length of its own receive queue, if it has one.
    own: Option<(usize, usize)>,
}

/// Where a QP is in its link.
#[derive(Clone, Copy, Debug)]
pub(super) struct Position {
    pub(super) lanes: usize,
    pub(super) rails: usize,
    /// Only a link's first QP on a rail adds its credit to what a shared receive queue must take.
    pub(super) is_first_on_rail: bool,
}

/// A CQ that overflows is lost with all its QPs, and a QP that fails flushes every request. So each
/// has an entry set aside for every request that can be posted.
#[derive(Debug)]
struct Completions {
    queue: Arc<CompletionQueue>,
    entries: usize,
    reserved: usize,
    /// The pools whose receives have entries here.
    pools: Vec<usize>,
}

#[derive(Debug)]
pub(super) struct DeviceQueues {
    pub(super) domain: Arc<Domain>,
    pub(super) channel: Arc<CompletionChannel>,
    /// By QP number.
    pub(super) lanes: BTreeMap<u32, LaneId>,
    /// One, unless the device could not make it large enough.
    queues: Vec<Completions>,
    /// One for each size of segment.
    pub(super) pools: Vec<ReceivePool>,
    /// The source and target of test packets and pings. Only NICs touch it.
    pub(super) sink: Registered,
    index: usize,
    reaped: Vec<Completion>,
    /// The device's faults that its links have been told of.
    faults: u64,
    /// No QP is to be reconnected before this.
    pub(super) connects_from: Instant,
}

impl DeviceQueues {
    pub(super) fn new(index: usize, domain: &Arc<Domain>) -> Result<Self> {
        let channel = CompletionChannel::new(&domain.handle.device)
            .map_err(Error::doing("create a completion channel on", domain.device_name()))?;
        Ok(Self {
            sink: domain.allocate(SINK_BYTES, Rights::Write)?,
            domain: Arc::clone(domain),
            channel,
            lanes: BTreeMap::new(),
            queues: Vec::new(),
            pools: Vec::new(),
            index,
            reaped: Vec::with_capacity(128),
            faults: domain.handle.device.faults(),
            connects_from: Instant::now(),
        })
    }

    #[inline]
    pub(super) fn device(&self) -> &Device {
        &self.domain.handle.device
    }

    pub(super) fn reserve(
        &mut self,
        geometry: Geometry,
        (limits, depths): (Limits, Depths),
        Position { lanes, rails, is_first_on_rail }: Position,
    ) -> Result<Reservation> {
        let segment_bytes = geometry.segment_bytes();
        let found = self.pools.iter().position(|it| it.buffers().segment_bytes == segment_bytes);
        let pool = found.unwrap_or(self.pools.len());
        if found.is_none() {
            let first = BufferId::first(self.index, pool);
            let buffers = Buffers::new(&self.domain, first, segment_bytes);
            self.pools.push(match limits.shares_receives() {
                true => ReceivePool::Shared(SharedReceives::new(buffers, depths.receive, rails)?),
                false => ReceivePool::PerQp(QpReceives::new(buffers)),
            });
        }
        let receives = match &self.pools[pool] {
            ReceivePool::Shared(_) => 0,
            ReceivePool::PerQp(pool) => pool.share(geometry, lanes, rails).min(depths.receive),
        };
        let entries = depths.send + receives;
        let queue = self.reserve_entries(pool, entries, limits.completions)?;
        let credits = if is_first_on_rail { geometry.window() } else { 0 };
        let mut reservation =
            Reservation { device: self.index, queue, pool, entries, credits, own: None };
        let provided = match &mut self.pools[pool] {
            ReceivePool::Shared(pool) => pool.add_qp(credits, geometry.window()),
            ReceivePool::PerQp(pool) => {
                pool.add_queue(receives).map(|index| reservation.own = Some((index, receives)))
            }
        };
        provided.inspect_err(|_| self.cancel(reservation))?;
        Ok(reservation)
    }

    /// The queues that a QP with this reservation is made with.
    pub(super) fn queues_of(&self, it: Reservation) -> (Arc<CompletionQueue>, Receives) {
        let receives = match &self.pools[it.pool] {
            ReceivePool::Shared(pool) => Receives::Shared(Arc::clone(&pool.queue)),
            ReceivePool::PerQp(_) => Receives::Own(it.own.map_or(0, |(_, depth)| depth)),
        };
        (Arc::clone(&self.queues[it.queue].queue), receives)
    }

    /// The pool and the index of a QP's own receive queue, if it has one.
    pub(super) fn own_queue(&mut self, it: Reservation) -> Option<(&mut QpReceives, usize)> {
        let ReceivePool::PerQp(pool) = &mut self.pools[it.pool] else { return None };
        Some((pool, it.own?.0))
    }

    /// Ends a reservation whose QP is gone, and whose completions have been reaped.
    pub(super) fn cancel(&mut self, reservation: Reservation) {
        let Reservation { queue, pool, entries, credits, own, .. } = reservation;
        self.queues[queue].reserved -= entries;
        match &mut self.pools[pool] {
            ReceivePool::Shared(pool) => pool.remove_qp(credits),
            ReceivePool::PerQp(pool) => own.into_iter().for_each(|it| pool.remove_queue(it.0)),
        }
    }

    /// Returns the CQ in which a QP's `own` entries, and those of `pool`, have been set aside.
    fn reserve_entries(&mut self, pool: usize, own: usize, most: usize) -> Result<usize> {
        let receives = self.pools[pool].shared_depth();
        let need = |queue: &Completions| {
            queue.reserved + own + if queue.pools.contains(&pool) { 0 } else { receives }
        };
        let entries =
            self.queues.last().map_or(FIRST_ENTRIES, |last| 2 * last.entries + 1).min(most);
        let roomy = self.queues.iter().position(|queue| need(queue) <= queue.entries);
        if roomy.is_none() {
            // Not every provider can resize a CQ.
            if let Some(last) = self.queues.last_mut()
                && need(last) <= entries
                && last.queue.resize(entries).is_ok()
            {
                last.entries = entries;
            } else {
                let refusal =
                    Error::doing("create a completion queue on", self.domain.device_name());
                let queue = CompletionQueue::new(&self.channel, entries).map_err(refusal)?;
                self.queues.push(Completions { queue, entries, reserved: 0, pools: Vec::new() });
            }
        }
        let index = roomy.unwrap_or(self.queues.len() - 1);
        let queue = &mut self.queues[index];
        queue.reserved = need(queue);
        if !queue.pools.contains(&pool) {
            queue.pools.push(pool);
        }
        Ok(index)
    }

    #[inline]
    pub(super) fn reap(&mut self, mailboxes: &mut Mailboxes, overflow: &mut Overflow) {
        if let Err(error) = self.queues.iter().try_for_each(|it| it.queue.poll(&mut self.reaped)) {
            self.fail(mailboxes, system("cannot poll an RDMA completion queue", &error));
        }
        if !self.reaped.is_empty() {
            self.dispatch(mailboxes, overflow);
        }
        if self.device().faults() != self.faults {
            self.report_fault(mailboxes);
        }
        let refusal = |error: &_| system("cannot post an RDMA receive", error);
        for index in 0..self.pools.len() {
            match &mut self.pools[index] {
                ReceivePool::Shared(pool) => {
                    if let Some(error) = pool.failure.as_ref().map(refusal) {
                        self.fail(mailboxes, error);
                    }
                }
                ReceivePool::PerQp(pool) => {
                    while let Some((qp, error)) = pool.failures.pop() {
                        if let Some(owner) = self.lanes.get(&qp)
                            && !self.domain.handle.device.turns_out_failed()
                        {
                            mailboxes.fail(owner.link, refusal(&error));
                        }
                    }
                }
            }
        }
    }

    fn dispatch(&mut self, mailboxes: &mut Mailboxes, overflow: &mut Overflow) {
        // There is a pool for each size of segment, of which there are 15.
        let mut arrivals = [0; 16];
        for completion in self.reaped.drain(..) {
            let owner = self.lanes.get(&completion.qp).copied();
            if let Some(buffer) = BufferId::of_request(completion.id) {
                arrivals[usize::from(buffer.pool)] += 1;
                let pool = &mut self.pools[usize::from(buffer.pool)];
                receive(pool, buffer, completion, owner, mailboxes, overflow);
            } else if let Some(LaneId { link, .. }) = owner {
                let outcome = completion.outcome.map(drop);
                mailboxes.deliver(link, Event::Sent { id: completion.id, outcome });
            }
        }
        for (pool, arrivals) in self.pools.iter_mut().zip(arrivals).filter(|(_, it)| *it > 0) {
            if let ReceivePool::Shared(pool) = pool {
                pool.adapt(arrivals);
            }
        }
    }

    pub(super) fn arm(&self, mailboxes: &mut Mailboxes) {
        if let Err(error) = self.queues.iter().try_for_each(|it| it.queue.arm()) {
            self.fail(mailboxes, system("cannot arm an RDMA completion queue", &error));
        }
    }

    pub(super) fn add_usage(&self, usage: &mut Usage) {
        usage.completion_queues += self.queues.len();
        usage.receive_queues += self.pools.iter().filter(|it| it.shared_depth() > 0).count();
        usage.receive_bytes += self.pools.iter().map(|it| it.buffers().bytes()).sum::<usize>();
    }

    #[cold]
    fn report_fault(&mut self, mailboxes: &mut Mailboxes) {
        self.faults = self.device().faults();
        let links = BTreeSet::from_iter(self.lanes.values().map(|owner| owner.link));
        links.into_iter().for_each(|link| mailboxes.deliver(link, Event::DeviceFault));
    }

    /// A device that has failed costs its links only their lanes on it.
    #[cold]
    fn fail(&self, mailboxes: &mut Mailboxes, error: LinkError) {
        if !self.device().turns_out_failed() {
            self.lanes.values().for_each(|owner| mailboxes.fail(owner.link, error));
        }
    }
}

/// Hands what a buffer received to the link of its QP. A frame has an immediate value, and a control
/// message has none.
#[inline]
fn receive(
    pool: &mut ReceivePool,
    buffer: BufferId,
    Completion { outcome, len, .. }: Completion,
    owner: Option<LaneId>,
    mailboxes: &mut Mailboxes,
    overflow: &mut Overflow,
) {
    if !pool.complete(buffer, outcome.is_err()) {
        return;
    }
    // A flushed receive is not reported, since only the sends can tell why the QP stopped.
    let owner = owner.filter(|_| outcome != Err(Fault::FLUSHED));
    let is_frame = matches!(outcome, Ok(Some(_)));
    let Some(LaneId { link, lane }) = owner.filter(|it| mailboxes.admits(it.link, is_frame)) else {
        return pool.repost(buffer);
    };
    let event = match outcome {
        Ok(Some(number)) => pool
            .take_frame(buffer, len, overflow)
            .map(|(envelope, payload)| Event::Frame { lane, number, envelope, payload }),
        Ok(None) => ControlMessage::read(pool.buffers().contents(buffer, len)).map(Event::Control),
        Err(fault) => Ok(Event::ReceiveFailed { lane, fault }),
    };
    if !is_frame {
        pool.repost(buffer);
    }
    match event {
        Ok(event) => mailboxes.deliver(link, event),
        Err(error) => mailboxes.fail(link, error),
    }
}
