//! From frames to a connection's bytes.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::vec;
use alloc::vec::Vec;

use super::MOST_PIECES;
use super::heads::{Heads, most_copied_bytes};
use super::raw::Readable;
use super::record::{FrameInfo, PREFIX_BYTES, Prefix, Record};
use super::remote_keys;
use crate::lanes::failover::Role;
use crate::lanes::{Ack, Assignment, Sender};
use crate::link::{Geometry, LinkError, Outgoing, Route, Sent, Ticket};
use crate::memory::View;
use crate::timing::Nanos;

/// The most records in one write, which has two pieces for each.
const BURST: usize = MOST_PIECES / 2;

/// A frame, kept until its credit returns in case it has to be sent again.
#[derive(Clone)]
struct SentFrame {
    number: u64,
    payload: Payload,
    /// Whether a writer has yet to finish with it.
    queued: bool,
}

#[derive(Clone)]
enum Payload {
    /// This many bytes in the head.
    Copied(usize),
    Borrowed(Readable),
    /// The link's own copy of one that was borrowed.
    Withdrawn(Vec<u8>),
}

impl Payload {
    /// How many bytes follow the prefix in the head.
    #[inline]
    fn copied(&self) -> usize {
        if let Self::Copied(len) = *self { len } else { 0 }
    }
}

enum Queued {
    /// The frame in this slot.
    Frame(usize),
    Control(Prefix),
}

impl Queued {
    #[inline]
    fn pieces(&self, frames: &[SentFrame], heads: &Heads) -> [View; 2] {
        let view = |bytes: &[u8]| View::private(bytes.as_ptr(), bytes.len());
        let slot = match self {
            Self::Frame(slot) => *slot,
            Self::Control(prefix) => return [view(bytemuck::bytes_of(prefix)), View::EMPTY],
        };
        let payload = &frames[slot].payload;
        let rest = match payload {
            Payload::Copied(_) => View::EMPTY,
            Payload::Borrowed(source) => **source,
            Payload::Withdrawn(copy) => view(copy),
        };
        [view(heads.get(slot, payload.copied())), rest]
    }
}

/// The records that wait for one connection.
struct Writer {
    queue: VecDeque<Queued>,
    /// How much of the first record has been written.
    written: usize,
    sent_bytes: u64,
}

impl Writer {
    /// The index of the first record of which nothing has been written.
    fn first_unwritten(&self) -> usize {
        usize::from(self.written > 0)
    }
}

/// The frames that have been sent by any connection and are not yet released.
pub struct Outbox {
    pub sender: Sender,
    /// By slot.
    frames: Box<[SentFrame]>,
    heads: Heads,
    writers: Box<[Writer]>,
    lanes: Box<[usize]>,
    pending: u64,
    segment_bytes: usize,
    pub copied_bytes: u64,
}

impl Outbox {
    pub(super) fn new(geometry: Geometry, roles: &[Role], split_threshold_bytes: u64) -> Self {
        let frame = SentFrame { number: 0, payload: Payload::Copied(0), queued: false };
        let lanes: Box<[_]> = (0..roles.len()).filter(|&index| roles[index].sends).collect();
        let writer = |role: &Role| {
            let frames = if role.sends { geometry.window() } else { 0 };
            Writer { queue: VecDeque::with_capacity(frames + 1), written: 0, sent_bytes: 0 }
        };
        Self {
            sender: Sender::new(geometry, lanes.len(), split_threshold_bytes),
            frames: vec![frame; geometry.window()].into(),
            heads: Heads::new(geometry),
            writers: roles.iter().map(writer).collect(),
            lanes,
            pending: 0,
            segment_bytes: geometry.segment_bytes(),
            copied_bytes: 0,
        }
    }

    /// The connection by which each lane sends.
    #[inline]
    pub fn lanes(&self) -> &[usize] {
        &self.lanes
    }

    /// The longest payload that a send copies.
    #[inline]
    pub fn most_copied_bytes(&self) -> usize {
        most_copied_bytes(self.segment_bytes)
    }

    /// The connections that have something to write, as a bit for each.
    #[inline]
    pub fn pending(&self) -> u64 {
        self.pending
    }

    /// The payload that `connection` has been given.
    pub fn sent_bytes(&self, connection: usize) -> u64 {
        self.writers[connection].sent_bytes
    }

    #[inline]
    pub(super) fn send(
        &mut self,
        frame: &Outgoing<'_>,
        source: Readable,
        now: Nanos,
    ) -> Result<Sent, LinkError> {
        let len = source.len();
        if len > self.segment_bytes {
            return Err(LinkError::Protocol("a frame is longer than a segment"));
        }
        let target = match frame.route {
            Route::Slot | Route::ZeroCopy | Route::Reply => None,
            Route::Put { remote_key, offset } => {
                Some(remote_keys::target(remote_key, offset, len as u64)?)
            }
            Route::Written => return Err(LinkError::Protocol("TCP cannot map a window")),
        };
        let Some(assignment) = self.sender.assign(frame, now) else { return Ok(Sent::Refused) };
        let number = assignment.number;
        let slot = self.sender.slot(number);
        let sent = &mut self.frames[slot];
        if sent.queued {
            return Err(LinkError::Protocol("a frame was acknowledged before it was sent"));
        }
        sent.number = number;
        sent.payload = match len <= most_copied_bytes(self.segment_bytes) {
            true => Payload::Copied(len),
            false => Payload::Borrowed(source),
        };
        let info = FrameInfo { number, header: *frame.header, len, target };
        let copied = sent.payload.copied();
        source.copy_to(self.heads.begin(slot, Prefix::emit(Record::Frame(info)), copied));
        self.copied_bytes += copied as u64;
        self.push_frame(assignment);
        Ok(if copied == len { Sent::Copied } else { Sent::Reading(Ticket(number + 1)) })
    }

    /// Whether the source will never be read again, whatever the peer claims to have.
    #[inline]
    pub fn is_done(&self, ticket: Ticket) -> bool {
        let Some(number) = ticket.0.checked_sub(1) else { return true };
        let sent = &self.frames[self.sender.slot(number)];
        let wanted = sent.queued || (self.keeps_sources() && !self.sender.has_arrived(number));
        sent.number != number || !wanted || !matches!(sent.payload, Payload::Borrowed(_))
    }

    /// Copies a payload that may still be read, so that its ticket is done. Returns false if there
    /// is no memory for that.
    pub fn withdraw(&mut self, ticket: Ticket) -> bool {
        if self.is_done(ticket) {
            return true;
        }
        let sent = &mut self.frames[self.sender.slot(ticket.0 - 1)];
        if let Payload::Borrowed(source) = sent.payload {
            let Some(copy) = source.to_vec() else { return false };
            self.copied_bytes += copy.len() as u64;
            sent.payload = Payload::Withdrawn(copy);
        }
        true
    }

    /// What to write next on `connection`. Valid until the outbox changes.
    #[inline]
    pub fn pieces(&self, connection: usize) -> impl Iterator<Item = View> {
        let Writer { queue, written, .. } = &self.writers[connection];
        let mut skip = *written;
        queue.iter().take(BURST).flat_map(|entry| entry.pieces(&self.frames, &self.heads)).map(
            move |piece| {
                let skipped = skip.min(piece.len());
                skip -= skipped;
                View::private(piece.address.wrapping_add(skipped), piece.len() - skipped)
            },
        )
    }

    /// Drops the `bytes` that a write took. Returns whether that finished a frame with a ticket.
    #[inline]
    pub fn advance(&mut self, connection: usize, bytes: usize) -> bool {
        let (writer, mut finished_source) = (&mut self.writers[connection], false);
        writer.written += bytes;
        while let Some(entry) = writer.queue.front() {
            let [head, source] = entry.pieces(&self.frames, &self.heads);
            let Some(past) = writer.written.checked_sub(head.len() + source.len()) else { break };
            if let Some(Queued::Frame(slot)) = writer.queue.pop_front() {
                self.frames[slot].queued = false;
            }
            finished_source |= !source.is_empty();
            writer.written = past;
        }
        self.pending &= !(u64::from(writer.queue.is_empty()) << connection);
        finished_source
    }

    #[inline]
    pub(super) fn push_frame(&mut self, Assignment { number, lane }: Assignment) {
        let (slot, connection) = (self.sender.slot(number), self.lanes[lane]);
        let (entry, writer) = (Queued::Frame(slot), &mut self.writers[connection]);
        let [head, rest] = entry.pieces(&self.frames, &self.heads);
        writer.sent_bytes += (head.len() + rest.len() - PREFIX_BYTES) as u64;
        writer.queue.push_back(entry);
        self.frames[slot].queued = true;
        self.pending |= 1 << connection;
    }

    /// Puts a record without a payload ahead of all that have not begun.
    #[inline]
    pub(super) fn push_control(&mut self, connection: usize, record: Record) {
        let writer = &mut self.writers[connection];
        writer.queue.insert(writer.first_unwritten(), Queued::Control(Prefix::emit(record)));
        self.pending |= 1 << connection;
    }

    /// Makes sure that a record will follow on `connection`, since each carries an acknowledgement.
    #[inline]
    pub(super) fn push_ack(&mut self, connection: usize) {
        if !self.has_room_for_ack(connection) {
            self.push_control(connection, Record::Ack);
        }
    }

    #[inline]
    pub(super) fn has_room_for_ack(&self, connection: usize) -> bool {
        self.writers[connection].queue.len() > self.writers[connection].first_unwritten()
    }

    /// Puts `ack` in each record that the next write on `connection` may begin.
    #[inline]
    pub(super) fn stamp(&mut self, connection: usize, ack: Ack) {
        let writer = &mut self.writers[connection];
        let first = writer.first_unwritten();
        for entry in writer.queue.iter_mut().take(BURST).skip(first) {
            match entry {
                Queued::Frame(slot) => {
                    self.heads.prefix(*slot, self.frames[*slot].payload.copied()).ack = ack
                }
                Queued::Control(prefix) => prefix.ack = ack,
            }
        }
    }

    /// Forgets what a closed connection did not write. With one lane nothing will send it again,
    /// so its frames stay queued and their tickets are never done.
    pub(super) fn reset(&mut self, connection: usize) {
        let stays_queued = !self.keeps_sources();
        self.writers[connection].written = 0;
        self.pending &= !(1 << connection);
        for entry in self.writers[connection].queue.drain(..) {
            if let Queued::Frame(slot) = entry {
                self.frames[slot].queued = stays_queued;
            }
        }
    }

    /// With several lanes, a frame that has been written may still be lost with its lane.
    #[inline]
    fn keeps_sources(&self) -> bool {
        self.lanes.len() > 1
    }
}
