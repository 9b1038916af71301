//! QPs that carry only filler, for a probe of the paths on one rail.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use outrigger_core::timing::Nanos;

use super::domain::Domain;
use super::regions::Registered;
use super::{Context, LinkAddress};
use crate::limits::Limits;
use crate::objects::{
    Completion, CompletionChannel, CompletionQueue, Opcode, QpConfig, QpSettings, QueuePair,
    Receives, Remote, Rights, WorkRequest,
};
use crate::rail::Rail;
use crate::{Error, Protection, Result};

/// The longest write. All of them come from one buffer and go to one.
const WRITE_BYTES: usize = 64 << 10;
/// The most writes on a QP at once.
const DEPTH: usize = 64;

/// What one QP of a probe has sent.
#[derive(Clone, Debug, Default)]
pub struct Flow {
    /// The bytes that the peer's NIC has not acknowledged.
    pub owed_bytes: u64,
    /// When it last acknowledged some.
    pub answered_at: Nanos,
    peer_sink: Remote,
    unposted_bytes: u64,
    posted: usize,
    has_failed: bool,
}

/// One end of a probe's QPs. A flow that fails owes its bytes for good.
#[derive(Debug)]
pub struct ProbeQps {
    // Before the memory, so that the QPs are destroyed first.
    qps: Vec<(QueuePair, QpConfig)>,
    pub flows: Vec<Flow>,
    queue: Arc<CompletionQueue>,
    buffer: Registered,
    write_bytes: usize,
    depth: usize,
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
        let make = |&port| {
            let qp = QueuePair::new(&domain.handle, &queue, Receives::Own(1), depth);
            let qp = qp.map_err(Error::doing("create a QP on", name))?;
            Ok((qp, QpConfig::new(rail, port, limits, settings)?))
        };
        let qps = ports.iter().map(make).collect::<Result<Vec<_>>>()?;
        let buffer = domain.allocate(WRITE_BYTES, Rights::Write)?;
        let sink = buffer.remote.remote(0);
        let address = LinkAddress::new(qps.iter().map(|(qp, config)| qp.address(config, sink)));
        let (flows, reaped) = (vec![Flow::default(); qps.len()], Vec::new());
        let (write_bytes, opened) = (WRITE_BYTES.min(limits.message_bytes), Instant::now());
        Ok((Self { qps, flows, queue, buffer, write_bytes, depth, reaped, opened }, address))
    }

    /// If one QP cannot connect, no other on its rail can, and every flow has failed.
    pub fn connect(&mut self, ours: &LinkAddress, peer: &LinkAddress) {
        for (index, ((qp, config), theirs)) in self.qps.iter_mut().zip(&peer.qps).enumerate() {
            self.flows[index].peer_sink = theirs.sink;
            if let Err(cause) = qp.connect(config, theirs, ours.first_packet ^ peer.first_packet) {
                let Rail { local, remote } = &config.rail;
                tracing::warn!("cannot connect a QP from {local} to {remote}: {cause}");
                return self.flows.iter_mut().for_each(|flow| flow.has_failed = true);
            }
        }
    }

    pub fn now(&self) -> Nanos {
        self.opened.elapsed().as_nanos() as Nanos
    }

    pub fn send(&mut self, flow: usize, bytes: u64) {
        self.flows[flow].owed_bytes += bytes;
        self.flows[flow].unposted_bytes += bytes;
        self.post(flow);
        // Answers must be timed also while the caller goes on sending.
        self.poll();
    }

    /// Takes in completions. Returns whether there were any.
    pub fn poll(&mut self) -> bool {
        let mut reaped = std::mem::take(&mut self.reaped);
        // A queue that is broken leaves every flow owing.
        let _ = self.queue.poll(&mut reaped);
        let (now, any) = (self.now(), !reaped.is_empty());
        for Completion { id, outcome, .. } in reaped.drain(..) {
            let (index, bytes) = ((id >> 32) as usize, u64::from(id as u32));
            let flow = &mut self.flows[index];
            flow.has_failed |= outcome.is_err();
            if !flow.has_failed {
                flow.posted -= 1;
                flow.owed_bytes -= bytes;
                flow.answered_at = now;
                self.post(index);
            }
        }
        self.reaped = reaped;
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

    fn post(&mut self, index: usize) {
        let flow = &mut self.flows[index];
        while flow.unposted_bytes > 0 && flow.posted < self.depth && !flow.has_failed {
            let bytes = flow.unposted_bytes.min(self.write_bytes as u64);
            let write = WorkRequest {
                id: (index as u64) << 32 | bytes,
                opcode: Opcode::Write(flow.peer_sink),
                pieces: [self.buffer.local.piece(0, bytes as usize), Default::default()],
                signaled: true,
            };
            // SAFETY: the buffer outlives the QP, and nothing but NICs uses it.
            flow.has_failed = unsafe { self.qps[index].0.post(&[write]) }.is_err();
            flow.unposted_bytes -= bytes;
            flow.posted += 1;
        }
    }
}
