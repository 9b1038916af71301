//! One QP, and the work that waits for it or is on it.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Range;
use std::{fmt, io};

use bytemuck::{Pod, Zeroable};
use outrigger_core::lanes::Ack;
use outrigger_core::lanes::failover::Sample;
use outrigger_core::link::LinkError;
use outrigger_core::timing::Nanos;

use super::format::{Control, ControlMessage};
use super::outbox::Outbox;
use super::{Counters, LaneCounters};
use crate::limits::MOST_QP_RECEIVES;
use crate::objects::{NewQp, Opcode, Piece, QpAddress, QpConfig, QueuePair, Remote, WorkRequest};

/// Keeps the packet numbers of one connection far from those of the one before.
const PACKET_STRIDE: u32 = 0x3c_6ef3;

/// What the completion of a request means to the link.
#[derive(Clone, Copy, Debug)]
pub(super) enum Purpose {
    None,
    /// The frame with this number has arrived.
    Frame(u64),
    /// The one-sided transfer with this number is over.
    Transfer(u64),
    /// So many bytes of a probe have arrived.
    Filler(u64),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Work {
    pub(super) opcode: Opcode,
    pub(super) pieces: [Piece; 2],
    pub(super) purpose: Purpose,
    /// Whether something waits to hear that this very request is complete.
    pub(super) awaited: bool,
    /// What to send in place of `pieces`. It gets its buffer when it is posted.
    pub(super) message: Option<ControlMessage>,
}

impl Work {
    pub(super) fn new(opcode: Opcode, piece: Piece) -> Self {
        let pieces = [piece, Piece::default()];
        Self { opcode, pieces, purpose: Purpose::None, awaited: false, message: None }
    }

    pub(super) fn control(control: Control, ack: Ack) -> Self {
        let message = Some(ControlMessage::new(control, ack));
        Self { message, ..Self::new(Opcode::Send, Piece::default()) }
    }
}

/// Names a send queue's work request in its completion.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct WorkId {
    /// Its position in the lane's sequence.
    pub(super) count: u32,
    pub(super) lane: u16,
    /// Zero, which tells it from the id of a receive.
    unused: [u8; 2],
}

/// What the peer said as it last closed a lane.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Closing {
    pub(super) generation: u64,
    pub(super) qp: NewQp,
    /// It covers every frame that the lane delivered.
    pub(super) ack: Ack,
}

#[derive(Debug)]
pub(super) struct Lane {
    pub(super) qp: QueuePair,
    config: QpConfig,
    peer: QpAddress,
    pub(super) closed_by_peer: Closing,
    /// Whether its QP could be connected when the peer was last told of it.
    is_offered: bool,
    pub(super) rail: usize,
    pub(super) counters: LaneCounters,
    /// When a request last completed.
    answered_at: Nanos,
    /// Memory that only NICs touch, for this end's requests and for the peer's.
    sink: (Piece, Remote),
    /// The number of the first packet in generation 0. Both ends have the same.
    first_packet: u32,
    index: u16,
    /// Its buffers in the outbox, one for each entry of its send queue.
    buffers: Range<usize>,
    /// Oldest first. The first `posted` are on the QP.
    queue: VecDeque<Work>,
    posted: usize,
    /// The requests that have left the queue.
    finished: u64,
    /// How many of the latest posted requests will cause no completion.
    unsignaled: usize,
    chain: Vec<WorkRequest>,
}

impl Lane {
    /// A lane that is not yet connected, with a send queue as long as its range of `buffers`.
    pub(super) fn new(
        index: usize,
        (qp, sink): (QueuePair, (Piece, Remote)),
        config: QpConfig,
        rail: usize,
        buffers: Range<usize>,
    ) -> Self {
        let mut lane = Self {
            qp,
            counters: LaneCounters { source_port: config.source_port, ..LaneCounters::default() },
            config,
            peer: QpAddress::default(),
            closed_by_peer: Closing::default(),
            is_offered: false,
            rail,
            answered_at: 0,
            sink,
            first_packet: 0,
            index: index as u16,
            queue: VecDeque::with_capacity(buffers.len()),
            posted: 0,
            finished: 0,
            unsignaled: 0,
            chain: Vec::with_capacity(buffers.len()),
            buffers,
        };
        lane.look_at_port();
        lane
    }

    /// Settles what the peer is to be told of a new QP.
    pub(super) fn look_at_port(&mut self) {
        let port = self.qp.device().port_state(self.config.rail.local.port);
        self.config.update(port);
        self.is_offered = port.is_up && self.config.rail.local.has_gid() && self.qp.is_new();
    }

    pub(super) fn is_port_up(&self) -> bool {
        self.qp.device().port_state(self.config.rail.local.port).is_up
    }

    pub(super) fn address(&self) -> QpAddress {
        let mut address = self.qp.address(&self.config, self.sink.1);
        if !self.is_offered {
            address.qp = 0;
        }
        address
    }

    pub(super) fn new_qp(&self) -> NewQp {
        self.address().changes()
    }

    pub(super) fn meet(&mut self, peer: QpAddress, first_packet: u32) {
        (self.peer, self.first_packet) = (peer, first_packet);
        self.config.rail.remote.gid = peer.gid();
    }

    /// Turns to the QP that the peer named as it closed the lane.
    pub(super) fn follow_peer(&mut self) {
        self.peer.update(self.closed_by_peer.qp);
        self.config.rail.remote.gid = self.peer.gid();
    }

    /// Why it is no use to try to connect. Trying may hold the caller up for a second.
    pub(super) fn obstacle(&self) -> Option<&'static str> {
        match (self.is_offered, self.peer.qp) {
            (false, _) => Some("its port is down or has no address"),
            (_, 0) => Some("the peer's port is down or has no address"),
            _ => None,
        }
    }

    /// Connects a new QP. Both ends work out the same packet numbers.
    pub(super) fn connect(&mut self, generation: u64) -> io::Result<()> {
        if generation > 0 {
            self.config.find_gid_again();
        }
        let stride = PACKET_STRIDE.wrapping_mul(generation as u32);
        self.qp.connect(&self.config, &self.peer, self.first_packet.wrapping_add(stride))?;
        tracing::debug!(mtu = self.config.mtu_bytes(&self.peer), "connected {self}");
        Ok(())
    }

    /// Queues a write of nothing. The peer's NIC answers it, and the peer's program never knows.
    pub(super) fn ping(&mut self) {
        self.write_to_sink(0, Purpose::None);
    }

    /// The same, with a full-sized packet.
    pub(super) fn send_test_packet(&mut self) {
        self.write_to_sink(self.config.mtu_bytes(&self.peer), Purpose::None);
    }

    pub(super) fn write_to_sink(&mut self, len: u32, purpose: Purpose) {
        let write = Work::new(Opcode::Write(self.peer.sink), self.sink(len));
        self.push(Work { awaited: true, purpose, ..write });
    }

    /// At most `len` bytes of this end's sink.
    pub(super) fn sink(&self, len: u32) -> Piece {
        Piece { len: len.min(self.sink.0.len), ..self.sink.0 }
    }

    /// Queues control messages to see whether the lane answers. Unlike a ping they need receives,
    /// so if the peer has merely run out of those, every lane is silent and none is blamed.
    pub(super) fn probe(&mut self, ack: Ack) {
        let message = Work::control(Control::Ack, ack);
        // A QP with a receive queue of its own must be sent more than that holds.
        (0..MOST_QP_RECEIVES.min(self.peer.receives.into())).for_each(|_| self.push(message));
        self.push(Work { awaited: true, ..message });
    }

    /// How it has been answering since the `previous` check.
    pub(super) fn sample(&self, previous: Nanos) -> Sample {
        let (is_busy, at) = (self.is_waiting(), self.answered_at);
        Sample { is_busy, is_silent: is_busy && at <= previous, answered_at: Some(at) }
    }

    #[inline]
    pub(super) fn push(&mut self, work: Work) {
        self.queue.push_back(work);
    }

    /// The requests that wait or are on the QP.
    #[inline]
    pub(super) fn load(&self) -> usize {
        self.queue.len()
    }

    /// The requests that wait for room on the QP, or for a flush.
    #[inline]
    pub(super) fn backlog(&self) -> usize {
        self.queue.len() - self.posted
    }

    /// Whether the peer's NIC owes it an answer that will cause a completion.
    pub(super) fn is_waiting(&self) -> bool {
        self.posted > self.unsignaled
    }

    /// Whether the last request has been posted and will cause no completion.
    pub(super) fn ends_unsignaled(&self) -> bool {
        self.backlog() == 0 && self.unsignaled > 0
    }

    /// Whether a request that may name a caller's region is unfinished.
    pub(super) fn has_awaited_work(&self) -> bool {
        self.queue.iter().any(|work| work.awaited)
    }

    /// Whether the NIC has yet to finish with the frame.
    pub(super) fn holds_frame(&self, number: u64) -> bool {
        self.queue.iter().any(|work| matches!(work.purpose, Purpose::Frame(it) if it == number))
    }

    /// Posts what there is room for, as one chain. A request is signaled if it is awaited, if the
    /// queue would otherwise fill with finished requests, or if it is last and `watched` is set.
    /// Only control messages need the `outbox`.
    pub(super) fn post(
        &mut self,
        mut outbox: Option<&mut Outbox>,
        watched: bool,
        counters: &mut Counters,
    ) -> io::Result<()> {
        let depth = self.buffers.len();
        let end = self.queue.len().min(depth);
        self.chain.clear();
        for (work, position) in self.queue.range(self.posted..end).zip(self.posted..) {
            let sequence = self.finished + position as u64;
            let mut pieces = work.pieces;
            if let Some(message) = work.message
                && let Some(outbox) = &mut outbox
            {
                let turn = (sequence % depth as u64) as usize;
                pieces[0] = outbox.set_control(self.buffers.start + turn, message, self.rail);
            }
            let signaled =
                work.awaited || self.unsignaled >= depth / 2 || (watched && position + 1 == end);
            self.unsignaled = if signaled { 0 } else { self.unsignaled + 1 };
            let id = WorkId { count: sequence as u32, lane: self.index, unused: [0; 2] };
            let id = bytemuck::cast(id);
            self.chain.push(WorkRequest { id, opcode: work.opcode, pieces, signaled });
        }
        self.posted = end;
        counters.work_requests += self.chain.len() as u64;
        counters.doorbells += u64::from(!self.chain.is_empty());
        // SAFETY: a piece is in the link's or its context's memory, or in a region that the link
        // holds until the request is finished and whose bytes the caller has left to it until then.
        unsafe { self.qp.post(&self.chain) }
    }

    /// Takes the oldest request off the queue, if the completion of request `count` covers it.
    #[inline]
    pub(super) fn finish_through(&mut self, count: u32, now: Nanos) -> Option<Purpose> {
        self.answered_at = now;
        if count.wrapping_sub(self.finished as u32) as usize >= self.posted {
            return None;
        }
        self.finished += 1;
        self.posted -= 1;
        self.queue.pop_front().map(|work| work.purpose)
    }

    pub(super) fn drop_backlog(&mut self) {
        self.queue.truncate(self.posted);
    }

    /// Forgets every request, once the QP has been destroyed.
    pub(super) fn clear(&mut self) {
        self.queue.clear();
        (self.posted, self.unsignaled) = (0, 0);
    }

    pub(super) fn error(&self, cause: &'static str) -> LinkError {
        let port = self.counters.source_port.unwrap_or(0);
        LinkError::Lane { lane: self.index, port, cause }
    }

    pub(super) fn describe_rail(&self) -> String {
        self.config.rail.describe(self.config.mtu_bytes(&self.peer))
    }
}

impl fmt::Display for Lane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rail = &self.config.rail;
        write!(f, "lane {} from {} to {}", self.index, rail.local, rail.remote)?;
        self.counters.source_port.map_or(Ok(()), |port| write!(f, " on source port {port}"))
    }
}
