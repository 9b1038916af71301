//! Registered receive buffers, each with room for an envelope and a segment.

#![allow(unsafe_code)]

use std::ops::Range;
use std::slice;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use outrigger_core::link::LinkError;

use super::overflow::Overflow;
use crate::Result;
use crate::limits::{ENVELOPE_BYTES, region_bytes};
use crate::link::domain::Domain;
use crate::link::format::Envelope;
use crate::link::regions::Registered;
use crate::objects::{Piece, Rights};

/// Names a receive buffer among all of a context's. It is the id of the buffer's work request.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BufferId {
    index: u32,
    pub(super) device: u8,
    pub(super) pool: u8,
    /// Tells the buffer's work request from its earlier ones.
    pub(super) generation: u8,
    /// 1, where the id of every send has 0.
    is_receive: u8,
}

impl BufferId {
    pub(super) fn first(device: usize, pool: usize) -> Self {
        Self { index: 0, device: device as u8, pool: pool as u8, generation: 0, is_receive: 1 }
    }

    #[inline]
    pub(super) fn of_request(id: u64) -> Option<Self> {
        Some(bytemuck::cast::<_, Self>(id)).filter(|id| id.is_receive != 0)
    }

    #[inline]
    pub(super) fn request(self, generation: u8) -> u64 {
        bytemuck::cast(Self { generation, ..self })
    }

    #[inline]
    pub(super) fn index(self) -> usize {
        self.index as usize
    }
}

/// Where a received frame's payload is: nowhere, if it is empty or was put into a window. It must
/// be given back to the context.
#[derive(Debug)]
pub enum Payload {
    None,
    InPlace { buffer: BufferId, address: usize },
    Copied(Vec<u8>),
}

impl Payload {
    /// The first byte. It does not move when the value does.
    #[inline]
    pub fn address(&self) -> *const u8 {
        match self {
            Self::None => std::ptr::dangling(),
            Self::InPlace { address, .. } => std::ptr::with_exposed_provenance(*address),
            Self::Copied(copy) => copy.as_ptr(),
        }
    }
}

/// The buffers of one size on one device.
#[derive(Debug)]
pub(super) struct Buffers {
    regions: Vec<Registered>,
    pub(super) domain: Arc<Domain>,
    first: BufferId,
    pub(super) segment_bytes: usize,
    pieces: Vec<Piece>,
}

impl Buffers {
    pub(super) fn new(domain: &Arc<Domain>, first: BufferId, segment_bytes: usize) -> Self {
        let domain = Arc::clone(domain);
        Self { regions: Vec::new(), domain, first, segment_bytes, pieces: Vec::new() }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.pieces.len()
    }

    pub(super) fn bytes(&self) -> usize {
        self.regions.iter().map(|region| region.view.len()).sum()
    }

    #[inline]
    pub(super) fn id(&self, index: usize) -> BufferId {
        BufferId { index: index as u32, ..self.first }
    }

    #[inline]
    pub(super) fn piece(&self, id: BufferId) -> Piece {
        self.pieces[id.index()]
    }

    /// Registers more, at least one and at most `count`, and returns their indices.
    #[cold]
    pub(super) fn grow(&mut self, count: usize) -> Result<Range<usize>> {
        let (len, before) = (ENVELOPE_BYTES + self.segment_bytes, self.len());
        let bytes = region_bytes(count, len);
        let (region, count) = (self.domain.allocate(bytes, Rights::None)?, bytes / len);
        self.pieces.extend((0..count).map(|nth| region.local.at((nth * len) as u64).piece(0, len)));
        self.regions.push(region);
        Ok(before..self.len())
    }

    /// The first `len` bytes of a buffer whose receive has completed.
    #[inline]
    pub(super) fn contents(&self, id: BufferId, len: usize) -> &[u8] {
        let Piece { address, len: most, .. } = self.piece(id);
        let address = std::ptr::with_exposed_provenance(address as usize);
        // SAFETY: the bytes are in a region that this holds. No peer has a key to it, and the NIC
        // has finished with this buffer.
        unsafe { slice::from_raw_parts(address, len.min(most as usize)) }
    }

    /// The frame of `len` bytes in such a buffer. Its payload is copied out unless it `may_stay`.
    #[inline]
    pub(super) fn frame(
        &self,
        id: BufferId,
        len: usize,
        may_stay: bool,
        overflow: &mut Overflow,
    ) -> Result<(Envelope, Payload), LinkError> {
        let (envelope, payload) = Envelope::split(self.contents(id, len))?;
        let payload = if payload.is_empty() {
            Payload::None
        } else if may_stay {
            Payload::InPlace { buffer: id, address: payload.as_ptr().expose_provenance() }
        } else {
            let action = "cannot allocate memory for a received frame";
            let refusal = LinkError::System { action, errno: libc::ENOMEM };
            Payload::Copied(overflow.copy(payload).ok_or(refusal)?)
        };
        Ok((envelope, payload))
    }
}
