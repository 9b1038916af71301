//! The payloads of the frames between a host and its DPU.
//!
//! In all of them the header's sequence is the id that the host gave the call, which is below
//! [`MAX_IN_FLIGHT`](crate::engine::MAX_IN_FLIGHT) and used again once the call is complete.

use bytemuck::{Pod, Zeroable};

use super::{Le32, Le64, RemoteKey};

/// The most uneven collectives that a host may have with its DPU, which keeps room for their
/// tables.
pub const MAX_UNEVEN_OFFLOADS: usize = 4;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct MaybeRemoteKey {
    is_present: u8,
    remote_key: RemoteKey,
}

impl MaybeRemoteKey {
    pub fn new(remote_key: Option<RemoteKey>) -> Self {
        remote_key.map_or(Self::zeroed(), |remote_key| Self { is_present: 1, remote_key })
    }

    pub fn get(&self) -> Option<RemoteKey> {
        (self.is_present != 0).then_some(self.remote_key)
    }
}

/// One of a call's buffers in the host's memory.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct HostBuffer {
    pub len: Le64,
    /// How to reach it. Without a remote key the DPU asks the host for each piece.
    pub remote_key: MaybeRemoteKey,
    /// Not 0 if its [extents](crate::engine::Extent) follow the descriptor. Both buffers' may share
    /// a frame.
    pub has_extents: u8,
}

/// A call for the DPU. The header has its fingerprint, and as the value its tag.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Descriptor {
    /// The input, then the output.
    pub buffers: [HostBuffer; 2],
    /// Not 0 if the call is [in place](crate::engine::Command::in_place).
    pub in_place: u8,
    /// How many workers are sent this call, to [share](crate::engine::Share) it.
    pub workers: Le32,
    /// Its number among the host's collectives.
    pub number: Le64,
}

/// The DPU's request for a piece of a buffer. The header's value is the piece's offset.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Fetch {
    /// The index in [`Descriptor::buffers`].
    pub buffer: u8,
    /// The piece's length in bytes, at most a segment.
    pub len: Le64,
    /// Where the answer may be put.
    pub reply_to: MaybeRemoteKey,
}
