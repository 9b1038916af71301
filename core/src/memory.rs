//! Names for memory.

/// Names a region within one process. An id is never used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RegionId(pub u64);

impl RegionId {
    /// Ordinary memory of this process, which no peer may see. An offset in it is an address.
    pub const PRIVATE: Self = Self(0);

    /// Set in the id of a region that a NIC may reach, but that no other process can map.
    #[doc(hidden)]
    pub const UNMAPPABLE: u64 = 1 << 63;

    /// Whether a peer on this host can map the region.
    #[inline]
    pub(crate) fn is_mappable(self) -> bool {
        self != Self::PRIVATE && self.0 & Self::UNMAPPABLE == 0
    }
}

/// A range of bytes in a region. Commands name memory this way, since a DPU cannot address its
/// host's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The region.
    pub region: RegionId,
    /// Bytes from the start of the region.
    pub offset: u64,
    /// The length in bytes.
    pub len: u64,
}

impl Span {
    /// No memory.
    pub const EMPTY: Self = Self { region: RegionId::PRIVATE, offset: 0, len: 0 };

    /// `len` bytes of private memory at `address`.
    #[inline]
    pub fn private(address: *const u8, len: usize) -> Self {
        let offset = address.expose_provenance() as u64;
        Self { region: RegionId::PRIVATE, offset, len: len as u64 }
    }

    /// The `len` bytes at `offset` in this span, if it holds them.
    #[inline]
    pub fn part(self, offset: u64, len: u64) -> Option<Self> {
        let fits = offset.checked_add(len)? <= self.len;
        fits.then_some(Self { region: self.region, offset: self.offset.checked_add(offset)?, len })
    }
}

/// A span together with its address in this process.
#[derive(Clone, Copy, Debug)]
pub struct View {
    /// Where the bytes lie in their region.
    pub span: Span,
    /// The address of the first byte.
    pub address: *mut u8,
}

// SAFETY: a view only names memory. Whoever dereferences it answers for the access.
#[allow(unsafe_code)]
unsafe impl Send for View {}

impl View {
    /// No memory.
    pub const EMPTY: Self = Self { span: Span::EMPTY, address: core::ptr::dangling_mut() };

    /// A view of private memory.
    #[inline]
    pub fn private(address: *const u8, len: usize) -> Self {
        Self { span: Span::private(address, len), address: address.cast_mut() }
    }

    /// The length in bytes.
    #[inline]
    pub const fn len(&self) -> usize {
        self.span.len as usize
    }

    /// Whether it holds no bytes.
    #[inline]
    pub const fn is_empty(&self) -> bool {
        self.span.len == 0
    }

    /// The `len` bytes at `offset` in this view, if it holds them.
    #[inline]
    pub fn part(self, offset: u64, len: u64) -> Option<Self> {
        let span = self.span.part(offset, len)?;
        Some(Self { span, address: self.address.wrapping_add(offset as usize) })
    }
}
