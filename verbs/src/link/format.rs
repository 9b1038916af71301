//! The bytes that a link adds to frames, and exchanges on its own account.

use bytemuck::{Pod, Zeroable};
use outrigger_core::lanes::Ack;
use outrigger_core::lanes::failover::Status;
use outrigger_core::link::{Access, LinkError, RemoteKey};
use outrigger_core::wire::{Header, Le32, Le64};
use serde::{Deserialize, Serialize};

use crate::limits::ENVELOPE_BYTES;
use crate::objects::{NewQp, Piece, Remote};

/// The most rails of one link. A remote key has room for a key on each.
pub(super) const MOST_RAILS: usize = 8;

/// Opens every frame. The frame's number travels as the immediate value.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Envelope {
    pub(super) header: Header,
    pub(super) ack: Ack,
    pub(super) len: Le32,
    /// Not 0 if the payload went to an exposed window, and so does not follow.
    pub(super) is_put: Le32,
}

const _: () = assert!(size_of::<Envelope>() == ENVELOPE_BYTES);

impl Envelope {
    /// A copy of a received frame's envelope, and the payload that follows it.
    #[inline]
    pub(super) fn split(frame: &[u8]) -> Result<(Self, &[u8]), LinkError> {
        let wrong = LinkError::Protocol("a frame is not as long as it says");
        let (envelope, payload) = frame.split_at_checked(ENVELOPE_BYTES).ok_or(wrong)?;
        let envelope: Self = bytemuck::pod_read_unaligned(envelope);
        let expected = if envelope.is_put.get() == 0 { envelope.len.get() as usize } else { 0 };
        if payload.len() == expected { Ok((envelope, payload)) } else { Err(wrong) }
    }
}

/// What one end of a link tells the other outside any frame. It needs no credit.
#[derive(Clone, Copy, Debug)]
pub(super) enum Control {
    /// Only the acknowledgement.
    Ack,
    Goodbye,
    /// With the QP that the lane has at the sender's end in that generation.
    Status(Status, NewQp),
}

/// A [`Control`] as it is sent into a receive buffer.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct ControlMessage {
    pub(super) ack: Ack,
    kind: u8,
    lane: u8,
    generation: Le64,
    qp: NewQp,
}

impl ControlMessage {
    pub(super) fn new(control: Control, ack: Ack) -> Self {
        let (kind, (status, qp)) = match control {
            Control::Ack => (1, Default::default()),
            Control::Goodbye => (2, Default::default()),
            Control::Status(status, qp) => (if status.is_stalled { 3 } else { 4 }, (status, qp)),
        };
        Self { ack, kind, lane: status.connection, generation: Le64::new(status.generation), qp }
    }

    pub(super) fn read(bytes: &[u8]) -> Result<Self, LinkError> {
        bytemuck::try_pod_read_unaligned(bytes)
            .or(Err(LinkError::Protocol("a control message is of the wrong length")))
    }

    pub(super) fn parse(&self) -> Result<Control, LinkError> {
        let (connection, generation) = (self.lane, self.generation.get());
        let status = Status { connection, generation, port: 0, is_stalled: self.kind == 3 };
        match self.kind {
            1 => Ok(Control::Ack),
            2 => Ok(Control::Goodbye),
            3 | 4 => Ok(Control::Status(status, self.qp)),
            _ => Err(LinkError::Protocol("a control message is of no known kind")),
        }
    }
}

/// An address in registered memory, with its key on each rail.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Location {
    pub(super) address: u64,
    pub(super) keys: [u32; MOST_RAILS],
}

/// A [`Location`] as the token of a remote key.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Token {
    address: Le64,
    writable: Le32,
    /// How many of the window's first and last bytes the NIC cannot reach. Each is less than a page.
    margins: [[u8; 2]; 2],
    keys: [Le32; MOST_RAILS],
}

impl Location {
    pub(super) fn new(address: usize, keys: impl Iterator<Item = u32>) -> Self {
        let mut keys = keys.fuse();
        Self { address: address as u64, keys: std::array::from_fn(|_| keys.next().unwrap_or(0)) }
    }

    pub(super) fn at(self, offset: u64) -> Self {
        // An address that a peer made up is for the peer's NIC to refuse.
        Self { address: self.address.wrapping_add(offset), ..self }
    }

    pub(super) fn piece(&self, rail: usize, len: usize) -> Piece {
        Piece { address: self.address, len: len as u32, key: self.keys[rail] }
    }

    pub(super) fn remote(&self, rail: usize) -> Remote {
        Remote { address: self.address, key: self.keys[rail] }
    }

    pub(super) fn remote_key(self, len: u64, access: Access, margins: [u16; 2]) -> RemoteKey {
        let token = Token {
            address: Le64::new(self.address),
            writable: Le32::new((access == Access::Write).into()),
            margins: margins.map(u16::to_le_bytes),
            keys: self.keys.map(Le32::new),
        };
        RemoteKey { len: Le64::new(len), token: bytemuck::cast(token) }
    }

    /// Where `len` bytes at `offset` of the peer's window are, if the remote key allows `access` to them.
    /// `None` if the peer's NIC cannot reach them all.
    pub(super) fn within(
        remote_key: &RemoteKey,
        offset: u64,
        len: u64,
        access: Access,
    ) -> Result<Option<Self>, LinkError> {
        let token: Token = bytemuck::cast(remote_key.token);
        if offset.checked_add(len).is_none_or(|end| end > remote_key.len.get()) {
            return Err(LinkError::Protocol("a window is too small for what belongs in it"));
        }
        if access == Access::Write && token.writable.get() == 0 {
            return Err(LinkError::Protocol("a window that has to be written is read-only"));
        }
        let [head, tail] = token.margins.map(u16::from_le_bytes).map(u64::from);
        let is_reached = offset >= head && remote_key.len.get() - (offset + len) >= tail;
        let first = Self { address: token.address.get(), keys: token.keys.map(Le32::get) };
        Ok(is_reached.then(|| first.at(offset)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_write_is_aimed_at_the_margins_of_a_window() {
        let key = Location::default().remote_key(1000, Access::Write, [10, 20]);
        let reaches =
            |offset, len| Location::within(&key, offset, len, Access::Write).unwrap().is_some();
        assert!(reaches(10, 970) && !reaches(9, 100) && !reaches(900, 81));
    }

    #[test]
    fn a_frame_cannot_claim_bytes_that_it_did_not_bring() {
        let accepts = |len, is_put, brought: usize| {
            let (len, is_put) = (Le32::new(len), Le32::new(is_put));
            let envelope = Envelope { len, is_put, ..Envelope::zeroed() };
            Envelope::split(&[bytemuck::bytes_of(&envelope), &vec![0; brought]].concat()).is_ok()
        };
        assert!(accepts(100, 0, 100) && accepts(100, 1, 0));
        assert!(!accepts(100, 0, 99) && !accepts(100, 0, 101) && !accepts(100, 1, 100));
        assert!(Envelope::split(&[0; ENVELOPE_BYTES - 1]).is_err());
        assert!(ControlMessage::read(&[0; size_of::<ControlMessage>() - 1]).is_err());
    }
}
