//! A frame as the head of a cell describes it.

use outrigger_core::copy::LINE_BYTES;
use outrigger_core::link::{Geometry, LinkError};
use outrigger_core::memory::{RegionId, View};
use outrigger_core::wire::Header;

use super::arena::CELL_PAYLOAD_BYTES;
use super::ring::{Head, Metadata};

/// A payload up to this size lies in the head itself.
pub(super) const INLINE_BYTES: usize = 16;

/// The longest payload, whatever the link's geometry. Slots are cut when they are needed, so a long
/// segment that travels by reference takes no memory.
pub(super) const MAX_PAYLOAD_BYTES: usize = *Geometry::SEGMENT_BYTES.end() as usize;

/// The tag is a length, with the kind of body above it.
const LEN_BITS: u32 = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Body {
    /// In the cell. Holds the bytes that lie in the head.
    Cell([u64; 2]),
    /// In a slot of the sender's pool.
    Slot { offset: u64 },
    /// In a slot that the receiver then keeps, of the sender's pool or of the receiver's own. The
    /// payload starts `skip` bytes in, which is less than a cache line.
    Exchanged { offset: u64, is_senders: bool, skip: u8 },
    /// In one of the sender's regions, named by the sender's id.
    ZeroCopy { region: RegionId, offset: u64 },
    /// Already in the receiver's window.
    Put,
}

impl Body {
    /// # Safety
    ///
    /// The payload is readable, and at most [`INLINE_BYTES`] long.
    #[allow(unsafe_code)]
    #[inline(always)]
    pub(super) unsafe fn inline(payload: View) -> Self {
        // SAFETY: as the caller promised.
        let bytes = unsafe { std::slice::from_raw_parts(payload.address, payload.len()) };
        let word = |bytes: &[u8]| match bytes.first_chunk() {
            Some(&whole) => u64::from_ne_bytes(whole),
            None => bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)).to_le(),
        };
        Self::Cell([word(bytes), word(bytes.get(size_of::<u64>()..).unwrap_or_default())])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Frame {
    pub(super) header: Header,
    pub(super) len: usize,
    pub(super) body: Body,
}

impl Frame {
    #[inline]
    pub(super) const fn payload_offset(len: usize) -> usize {
        if len <= INLINE_BYTES { size_of::<Head>() - INLINE_BYTES } else { size_of::<Head>() }
    }

    #[inline]
    pub(super) fn emit(self) -> Metadata {
        let (kind, [x, y]) = match self.body {
            Body::Cell(inline) => (0, inline),
            Body::ZeroCopy { region, offset } => (1, [region.0, offset]),
            Body::Put => (2, [0, 0]),
            Body::Slot { offset } => (3, [offset, 0]),
            Body::Exchanged { offset, is_senders, skip } => {
                (4 + u32::from(is_senders), [offset, skip.into()])
            }
        };
        let [a, b, c, d]: [u64; 4] = bytemuck::cast(self.header);
        Metadata { tag: kind << LEN_BITS | self.len as u32, words: [a, b, c, d, x, y] }
    }

    /// Whether `metadata` is that of a payload of `len` bytes in its cell.
    #[inline(always)]
    pub(super) fn is_in_cell(metadata: Metadata, len: usize) -> bool {
        metadata.tag as usize == len && len <= CELL_PAYLOAD_BYTES
    }

    #[inline(always)]
    pub(super) fn header(metadata: Metadata) -> Header {
        let [header @ .., _, _] = metadata.words;
        bytemuck::cast(header)
    }

    #[inline]
    pub(super) fn parse(metadata: Metadata) -> Result<Self, LinkError> {
        let [.., x, y] = metadata.words;
        let len = (metadata.tag % (1 << LEN_BITS)) as usize;
        if len > MAX_PAYLOAD_BYTES {
            return Err(LinkError::Protocol("a frame is longer than a segment"));
        }
        let body = match metadata.tag >> LEN_BITS {
            0 if len <= CELL_PAYLOAD_BYTES => Body::Cell([x, y]),
            0 => return Err(LinkError::Protocol("a frame is longer than its cell")),
            1 => Body::ZeroCopy { region: RegionId(x), offset: y },
            2 => Body::Put,
            3 => Body::Slot { offset: x },
            kind @ (4 | 5) => Body::Exchanged {
                offset: x,
                is_senders: kind == 5,
                skip: (y % LINE_BYTES as u64) as u8,
            },
            _ => return Err(LinkError::Protocol("a frame is of no known kind")),
        };
        Ok(Self { header: Self::header(metadata), len, body })
    }
}
