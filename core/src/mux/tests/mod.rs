//! One end of a link, with the test as its peer. The simulator has honest peers at both ends.

#![allow(unsafe_code)]

mod closing;
mod hostile;
mod sending;

use alloc::collections::VecDeque;
use alloc::vec;
use alloc::vec::Vec;

use super::{ChannelId, CommunicatorId, EAGER_BYTES, Event, Eviction, Mux};
use crate::engine::Channel;
use crate::link::{Access, Geometry, Incoming, Link, LinkError, Outgoing, RemoteKey, Sent, Ticket};
use crate::memory::View;
use crate::wire::{FrameKind, Header, Le32, Le64};

const CREDITS: u64 = 8;
const LARGE: usize = EAGER_BYTES + 1;
static PAYLOAD: [u8; LARGE] = [0; LARGE];

#[derive(Default)]
struct Wire {
    incoming: VecDeque<(Header, Vec<u8>)>,
    /// Whether the peer sends its first frame for ever.
    repeats: bool,
    sent: Vec<Header>,
    is_full: bool,
    /// Whether it goes on reading what it is given.
    is_reading: bool,
    /// Found by a send at once, and by a peek after the frames.
    failure: Option<LinkError>,
    /// What the next release says.
    release_error: Option<LinkError>,
    open_windows: usize,
}

// SAFETY: a payload is kept until its frame is released.
unsafe impl Link for Wire {
    unsafe fn send(&mut self, frame: Outgoing<'_>) -> Result<Sent, LinkError> {
        self.failure.map_or(Ok(()), Err)?;
        if self.is_full {
            return Ok(Sent::Refused);
        }
        self.sent.push(*frame.header);
        let is_read = self.is_reading && frame.payload.len() == LARGE;
        Ok(if is_read { Sent::Reading(Ticket(0)) } else { Sent::Copied })
    }

    fn is_done(&mut self, _: Ticket) -> Result<bool, LinkError> {
        Ok(!self.is_reading)
    }

    fn peek(&mut self) -> Result<Option<Incoming>, LinkError> {
        let Some((header, bytes)) = self.incoming.front() else {
            return self.failure.map_or(Ok(None), Err);
        };
        Ok(Some(Incoming { header: *header, len: bytes.len(), payload: Some(bytes.as_ptr()) }))
    }

    fn release(&mut self) -> Result<(), LinkError> {
        if !self.repeats {
            self.incoming.pop_front().unwrap();
        }
        self.release_error.take().map_or(Ok(()), Err)
    }

    unsafe fn expose(&mut self, _: View, _: Access) -> Result<Option<RemoteKey>, LinkError> {
        self.open_windows += 1;
        Ok(Some(bytemuck::Zeroable::zeroed()))
    }

    fn revoke(&mut self, _: &RemoteKey) {
        self.open_windows -= 1;
    }
}

/// Both ends give a communicator the same id, which is also the peer's number for its channel.
#[derive(Default)]
struct End {
    mux: Mux,
    wire: Wire,
}

fn header(kind: FrameKind, channel: u16) -> Header {
    Header { kind: kind as u8, channel: channel.to_le_bytes(), ..Header::default() }
}

fn open_frame(communicator: u16, credits: u64) -> (Header, Vec<u8>) {
    let ends = [Le64::new(communicator.into()); 2];
    let header = Header { value: Le64::new(credits), ..header(FrameKind::Open, communicator) };
    (header, bytemuck::bytes_of(&ends).to_vec())
}

impl End {
    /// Communicators `0..count`, each with a channel of that number which both ends have opened.
    fn with_channels(count: u16) -> Self {
        let mut end = Self::default();
        for id in 0..count {
            assert_eq!(end.open((id.into(), id.into())), Ok(id));
            end.wire.incoming.push_back(open_frame(id, CREDITS));
        }
        end.settle();
        end.wire.sent.clear();
        end
    }

    fn open(&mut self, ends: (CommunicatorId, CommunicatorId)) -> Result<ChannelId, LinkError> {
        self.mux.open(ends, Channel::Collective, Geometry::new(8192, 1).unwrap())
    }

    fn arrive(&mut self, header: Header, len: usize) {
        self.wire.incoming.push_back((header, vec![header.value.get() as u8; len]));
    }

    /// Does what an owner does, and returns the events.
    fn settle(&mut self) -> Vec<Event> {
        while self.mux.look(&mut self.wire, Eviction::All) && self.mux.failure().is_none() {}
        self.mux.flush(&mut self.wire);
        core::iter::from_fn(|| self.mux.take_event()).collect()
    }

    /// Takes a frame, and returns its payload.
    fn take(&mut self, id: ChannelId) -> Result<Option<Vec<u8>>, LinkError> {
        let Some(frame) = self.mux.peek(id, &mut self.wire)? else { return Ok(None) };
        // SAFETY: the frame has not been released.
        let bytes =
            unsafe { core::slice::from_raw_parts(frame.payload.unwrap(), frame.len) }.to_vec();
        self.mux.release(id, &mut self.wire).map(|()| Some(bytes))
    }

    /// Sends a frame of collective number `call`, and returns whether it went.
    fn send(&mut self, id: ChannelId, call: u32, len: usize) -> Result<bool, LinkError> {
        let header = Header { sequence: Le32::new(call), ..header(FrameKind::Data, 0) };
        let frame = Outgoing::whole(&header, View::private(PAYLOAD.as_ptr(), len));
        // SAFETY: the payload is static.
        Ok(unsafe { self.mux.send(id, &mut self.wire, frame) }? != Sent::Refused)
    }

    fn count_sent(&self, kind: FrameKind) -> usize {
        self.wire.sent.iter().filter(|header| header.kind == kind as u8).count()
    }
}
