//! QPs that carry only filler, for a probe of the paths on one rail.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use outrigger_core::timing::Nanos;

use super::domain::Domain;
use super::lane::{Lane, Purpose, WorkId};
use super::regions::Registered;
use super::{Context, Counters, LinkAddress};
use crate::limits::Limits;
use crate::objects::{
    Completion, CompletionChannel, CompletionQueue, QpConfig, QpSettings, QueuePair, Receives,
    Rights,
};
use crate::rail::Rail;
use crate::{Error, Protection, Result};

/// The longest write. All of them come from one buffer and go to one.
const WRITE_BYTES: usize = 64 << 10;
/// The most writes on a QP at once.
const DEPTH: usize = 64;

/// What one QP of a probe has sent.
#[derive(Debug)]
pub struct Flow {
    lane: Lane,
    /// The bytes that the peer's NIC has not acknowledged.
    pub owed_bytes: u64,
    /// When it last acknowledged some.
    pub answered_at: Nanos,
    has_failed: bool,
}

/// One end of a probe's QPs. A flow that fails owes its bytes for good.
#[derive(Debug)]
pub struct ProbeQps {
    // Before the memory, so that the QPs are destroyed first.
    pub flows: Vec<Flow>,
    queue: Arc<CompletionQueue>,
    _buffer: Registered,
    write_bytes: usize,
    reaped: Vec<Completion>,
    opened: Instant,
}

impl ProbeQps {
    /// Makes a QP on `rail` for each of `ports`. Returns what to send the peer too.
    pub fn new(
        rail: &Rail,
        ports: &[Option<u16>],
        settings: QpSettings,
        context: &Context,
        protection: Protection,
    ) -> Result<(Self, LinkAddress)> {
        let (name, count) = (&rail.local.device, ports.len().max(1));
        let domain = Domain::of(context, protection, name)?;
        // A probe makes no RDMA reads.
        let limits = Limits { reads: 1, ..domain.limits(rail.local.port)? };
        let depth = DEPTH.min(limits.work_requests).min(limits.completions / count).max(1);
        let queue = CompletionChannel::new(&domain.handle.device)
            .and_then(|channel| CompletionQueue::new(&channel, count * depth))
            .map_err(Error::doing("create a completion queue on", name))?;
        let buffer = domain.allocate(WRITE_BYTES, Rights::Write)?;
        let make = |(index, &port)| {
            let qp = QueuePair::new(&domain.handle, &queue, Receives::Own(1), depth);
            let qp = qp.map_err(Error::doing("create a QP on", name))?;
            let config = QpConfig::new(rail, port, limits, settings)?;
            let lane = Lane::new(index, (qp, buffer.as_sink()), config, 0, 0..depth);
            Ok(Flow { lane, owed_bytes: 0, answered_at: 0, has_failed: false })
        };
        let flows = ports.iter().enumerate().map(make).collect::<Result<Vec<_>>>()?;
        let address = LinkAddress::new(flows.iter().map(|flow| flow.lane.address()));
        let (write_bytes, opened) = (WRITE_BYTES.min(limits.message_bytes), Instant::now());
        Ok((
            Self { flows, queue, _buffer: buffer, write_bytes, reaped: Vec::new(), opened },
            address,
        ))
    }

    /// If one QP cannot connect, no other on its rail can, and every flow has failed.
    pub fn connect(&mut self, ours: &LinkAddress, peer: &LinkAddress) {
        for (Flow { lane, .. }, &theirs) in self.flows.iter_mut().zip(&peer.qps) {
            lane.meet(theirs, ours.first_packet ^ peer.first_packet);
            if let Err(cause) = lane.connect(0) {
                tracing::warn!("cannot connect {lane}: {cause}");
                return self.flows.iter_mut().for_each(|flow| flow.has_failed = true);
            }
        }
    }

    pub fn now(&self) -> Nanos {
        self.opened.elapsed().as_nanos() as Nanos
    }

    pub fn send(&mut self, flow: usize, bytes: u64) {
        let flow = &mut self.flows[flow];
        flow.owed_bytes += bytes;
        for start in (0..bytes).step_by(self.write_bytes) {
            let len = (bytes - start).min(self.write_bytes as u64);
            flow.lane.write_to_sink(len as u32, Purpose::Filler(len));
        }
        flow.post();
        // Answers must be timed also while the caller goes on sending.
        self.poll();
    }

    /// Takes in completions. Returns whether there were any.
    pub fn poll(&mut self) -> bool {
        // A queue that is broken leaves every flow owing.
        let _ = self.queue.poll(&mut self.reaped);
        let (now, any) = (self.now(), !self.reaped.is_empty());
        for Completion { id, outcome, .. } in self.reaped.drain(..) {
            let id: WorkId = bytemuck::cast(id);
            let flow = &mut self.flows[usize::from(id.lane)];
            flow.has_failed |= outcome.is_err();
            if !flow.has_failed
                && let Some(Purpose::Filler(bytes)) = flow.lane.finish_through(id.count, now)
            {
                flow.owed_bytes -= bytes;
                flow.answered_at = now;
                flow.post();
            }
        }
        any
    }

    /// Asks that the descriptor become readable at the next completion, and not for earlier ones.
    pub fn arm(&mut self) -> io::Result<()> {
        self.queue.channel.clear();
        self.queue.arm()
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.queue.channel.as_fd()
    }
}

impl Flow {
    fn post(&mut self) {
        self.has_failed =
            self.has_failed || self.lane.post(None, false, &mut Counters::default()).is_err();
    }
}
