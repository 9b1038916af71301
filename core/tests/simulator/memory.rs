//! Buffers that notice a stray or late write, and spoil a late read.

use std::ptr;

use outrigger_core::memory::{RegionId, Span, View};

/// Memory that a peer can map or a NIC can reach. As in private memory, an offset is an address.
pub const SHARED: RegionId = RegionId(1);
/// A region that no peer can map.
pub const REGISTERED: RegionId = RegionId(RegionId::UNMAPPABLE | 2);

pub const POISON: u8 = 0xdb;
const GUARD_BYTES: usize = 64;

pub fn address_of(span: Span) -> *mut u8 {
    ptr::with_exposed_provenance_mut(span.offset as usize)
}

/// Poison, between two guards of the same.
pub struct Memory {
    whole: *mut [u8],
    region: RegionId,
}

impl Memory {
    pub fn new(len: u64, region: RegionId) -> Self {
        let bytes = vec![POISON; len as usize + 2 * GUARD_BYTES];
        Self { whole: Box::into_raw(bytes.into_boxed_slice()), region }
    }

    pub fn view(&self) -> View {
        let address = self.whole.cast::<u8>().wrapping_add(GUARD_BYTES);
        let span = Span::private(address, self.whole.len() - 2 * GUARD_BYTES);
        View { span: Span { region: self.region, ..span }, address }
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        let len = self.view().len();
        &mut self.whole()[GUARD_BYTES..][..len]
    }

    #[track_caller]
    pub fn check_guards(&mut self) {
        let whole = self.whole();
        let guards = [&whole[..GUARD_BYTES], &whole[whole.len() - GUARD_BYTES..]];
        assert!(guards == [[POISON; GUARD_BYTES]; 2], "a write outside a buffer");
    }

    fn whole(&mut self) -> &mut [u8] {
        // SAFETY: the allocation is this value's, and nothing else runs while it is borrowed.
        unsafe { &mut *self.whole }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: it came from `Box::into_raw`.
        drop(unsafe { Box::from_raw(self.whole) });
    }
}
