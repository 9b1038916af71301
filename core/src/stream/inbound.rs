//! From a connection's bytes to frames.
//!
//! Each read asks for the rest of the payload in progress, straight into its slot or window, and
//! then for a few KiB more. So a small frame takes one read, and of a large one only the start is
//! copied.

use alloc::boxed::Box;
use alloc::vec;
use alloc::vec::Vec;

use super::raw::Writable;
use super::record::{FrameInfo, PREFIX_BYTES, Prefix, Record, Target};
use super::remote_keys::{RemoteKeys, key_of};
use crate::lanes::failover::Role;
use crate::lanes::{Ack, Receiver};
use crate::link::{COPIED_BYTES, Geometry, Incoming, LinkError, RemoteKey};
use crate::memory::View;

const AHEAD_BYTES: usize = 8192 + 2 * PREFIX_BYTES;

#[derive(Clone, Copy, Debug)]
enum Destination {
    Slot(usize),
    Window(Target),
}

#[derive(Clone, Copy, Debug)]
struct Arrival {
    frame: FrameInfo,
    destination: Destination,
}

/// How far one connection has got in its stream of records.
#[derive(Clone)]
struct Reader {
    ahead: Box<[u8]>,
    /// The bytes of an incomplete prefix, which are kept at the start of `ahead`.
    kept: usize,
    /// The frame whose payload is coming, and how much of it is here.
    partial: Option<(Arrival, usize)>,
    received_bytes: u64,
}

/// The frames that have come by any connection and are not yet released.
pub struct Inbox {
    receiver: Receiver<Arrival>,
    readers: Box<[Reader]>,
    slots: Writable,
    segment_bytes: usize,
    /// The slot that was freed last is used first, while it is still in the cache.
    free_slots: Vec<usize>,
    /// Whether the peer keeps each source until it hears of its arrival.
    peer_keeps_sources: bool,
    owes_ack: bool,
    pub remote_keys: RemoteKeys,
    pub copied_bytes: u64,
}

impl Inbox {
    pub fn slot_bytes(geometry: Geometry) -> usize {
        geometry.window() * geometry.segment_bytes()
    }

    pub(super) fn new(geometry: Geometry, roles: &[Role], slots: Writable) -> Self {
        let ahead = vec![0; AHEAD_BYTES].into();
        let reader = Reader { ahead, kept: 0, partial: None, received_bytes: 0 };
        Self {
            receiver: Receiver::new(geometry),
            readers: vec![reader; roles.len()].into(),
            slots,
            segment_bytes: geometry.segment_bytes(),
            free_slots: (0..geometry.window()).rev().collect(),
            peer_keeps_sources: roles.iter().filter(|role| role.sends).count() > 1,
            owes_ack: false,
            remote_keys: RemoteKeys::default(),
            copied_bytes: 0,
        }
    }

    #[inline]
    pub fn peek(&self) -> Option<Incoming> {
        let &Arrival { frame, destination } = self.receiver.peek()?;
        let payload = match destination {
            Destination::Slot(slot) => Some(self.slot(slot, frame.len).address.cast_const()),
            Destination::Window(_) => None,
        };
        Some(Incoming { header: frame.header, len: frame.len, payload })
    }

    #[inline]
    pub fn release(&mut self) {
        if let Some(arrival) = self.receiver.release() {
            self.vacate(arrival.destination);
        }
    }

    /// Whether an acknowledgement should go now, even with no frame to ride on.
    #[inline]
    pub fn owes_ack(&self) -> bool {
        self.owes_ack || self.receiver.owes_credit()
    }

    /// Has puts by `remote_key` land in slots from now on, even those that are half received.
    pub fn retract(&mut self, remote_key: &RemoteKey) {
        for connection in 0..self.readers.len() {
            if let Some((Arrival { frame, destination }, done)) = self.readers[connection].partial
                && let Destination::Window(target) = destination
                && target.key == key_of(remote_key)
                && let Ok(received) = self.remote_keys.resolve(target, frame.len)
            {
                let slot = self.take_slot();
                received.copy_to(self.slot(slot, done));
                self.copied_bytes += done as u64;
                let arrival = Arrival { frame, destination: Destination::Slot(slot) };
                self.readers[connection].partial = Some((arrival, done));
            }
        }
        self.remote_keys.retract(remote_key);
    }

    /// The payload of the frames that `connection` has delivered whole.
    #[inline]
    pub fn received_bytes(&self, connection: usize) -> u64 {
        self.readers[connection].received_bytes
    }

    /// Where the next read from `connection` must put its bytes. Valid until the inbox changes.
    #[inline]
    pub fn pieces(&mut self, connection: usize) -> Result<[View; 2], LinkError> {
        let rest = match &self.readers[connection].partial {
            Some((arrival, done)) => {
                let room = self.room(arrival)?;
                View::private(room.address.wrapping_add(*done), room.len() - done)
            }
            None => View::EMPTY,
        };
        let Reader { ahead, kept, .. } = &mut self.readers[connection];
        let ahead = &mut ahead[*kept..];
        Ok([rest, View::private(ahead.as_mut_ptr(), ahead.len())])
    }

    /// Takes in the `bytes` that a read put into the pieces, and shows `on_record` each record that
    /// begins in them, with its acknowledgement.
    #[inline]
    pub(super) fn advance(
        &mut self,
        connection: usize,
        bytes: usize,
        mut on_record: impl FnMut(&Record, &Ack) -> Result<(), LinkError>,
    ) -> Result<(), LinkError> {
        let end = self.readers[connection].kept + bytes - self.extend_payload(connection, bytes);
        let mut at = 0;
        while end - at >= PREFIX_BYTES {
            let ahead = &self.readers[connection].ahead;
            let prefix: Prefix = bytemuck::pod_read_unaligned(&ahead[at..at + PREFIX_BYTES]);
            at += PREFIX_BYTES;
            let record = prefix.parse(self.segment_bytes)?;
            on_record(&record, &prefix.ack)?;
            if let Record::Frame(frame) = record {
                let arrival = self.admit(frame)?;
                let len = self.room(&arrival)?.fill(&self.readers[connection].ahead[at..end]);
                self.copied_bytes += len as u64;
                self.readers[connection].partial = Some((arrival, 0));
                at += self.extend_payload(connection, len);
            }
        }
        let reader = &mut self.readers[connection];
        reader.ahead.copy_within(at..end, 0);
        reader.kept = end - at;
        Ok(())
    }

    /// Forgets the record that a closed connection cut short.
    pub(super) fn reset(&mut self, connection: usize) {
        self.readers[connection].kept = 0;
        if let Some((arrival, _)) = self.readers[connection].partial.take() {
            self.receiver.abandon(arrival.frame.number);
            self.vacate(arrival.destination);
        }
    }

    #[inline]
    pub(super) fn ack(&mut self) -> Ack {
        self.owes_ack = false;
        self.receiver.ack()
    }

    fn take_slot(&mut self) -> usize {
        self.free_slots.pop().expect("each credit has a slot")
    }

    fn admit(&mut self, frame: FrameInfo) -> Result<Arrival, LinkError> {
        self.receiver.claim(frame.number)?;
        let is_retracted = |&target: &Target| {
            matches!(self.remote_keys.resolve(target, frame.len), Err(LinkError::Withdrawn))
        };
        let destination = match frame.target.filter(|target| !is_retracted(target)) {
            Some(target) => Destination::Window(target),
            None => Destination::Slot(self.take_slot()),
        };
        Ok(Arrival { frame, destination })
    }

    /// Where the payload goes. A window is looked up for every read, since it may have been revoked
    /// in between.
    fn room(&self, arrival: &Arrival) -> Result<Writable, LinkError> {
        match arrival.destination {
            Destination::Slot(slot) => Ok(self.slot(slot, arrival.frame.len)),
            Destination::Window(target) => self.remote_keys.resolve(target, arrival.frame.len),
        }
    }

    /// Counts up to `bytes` as part of the payload in progress, and returns how many were.
    fn extend_payload(&mut self, connection: usize, bytes: usize) -> usize {
        let reader = &mut self.readers[connection];
        let Some((arrival, done)) = &mut reader.partial else { return 0 };
        let taken = bytes.min(arrival.frame.len - *done);
        *done += taken;
        if *done == arrival.frame.len {
            reader.received_bytes += *done as u64;
            // The peer may be keeping its source, and times its lanes by such frames.
            self.owes_ack |= self.peer_keeps_sources && *done > COPIED_BYTES;
            self.receiver.arrive(arrival.frame.number, *arrival);
            reader.partial = None;
        }
        taken
    }

    /// The first `len` bytes of a slot.
    #[inline]
    fn slot(&self, index: usize, len: usize) -> Writable {
        self.slots.part((index * self.segment_bytes) as u64, len).expect("a frame fits its slot")
    }

    fn vacate(&mut self, destination: Destination) {
        if let Destination::Slot(slot) = destination {
            self.free_slots.push(slot);
        }
    }
}
