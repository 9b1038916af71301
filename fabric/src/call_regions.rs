//! A large call's ordinary memory as regions, so that a NIC moves it between hosts with no copy.
//!
//! A device pins a region when a link first needs it, and lets go as the call ends. Nothing is cached,
//! so no registration can outlive the pages behind it.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicUsize, Ordering};

use outrigger_core::engine::{Command, MAX_EAGER_BUFFER_BYTES};
use outrigger_core::memory::{RegionId, Span};

use crate::Registration;
use crate::link::verbs::room_for_ordinary_memory;

/// Registering costs a call to the NIC's firmware and some time for each page, so a smaller buffer is
/// quicker to copy.
const LEAST_BYTES: u64 = 2 << 20;

// The eager path does not ask for regions.
const _: () = assert!(MAX_EAGER_BUFFER_BYTES < LEAST_BYTES);

/// What the process's calls may have pinned.
static PINNED_BYTES: AtomicUsize = AtomicUsize::new(0);

/// The regions of one call. No device can reach them once this is dropped.
#[derive(Debug, Default)]
pub struct CallRegions {
    registrations: Vec<Registration>,
    pinned_bytes: usize,
}

impl CallRegions {
    /// Whether the call has a buffer that is large enough.
    #[inline]
    pub fn may_suit(command: &Command) -> bool {
        command.input.len.max(command.output.len) >= LEAST_BYTES
    }

    /// Moves the command's large private buffers into regions, if each of `devices` has room to pin them.
    ///
    /// # Safety
    ///
    /// The buffers must stay readable, and the output writable, until the result is dropped.
    pub(crate) unsafe fn new(command: &mut Command, devices: usize) -> Option<Box<Self>> {
        if devices == 0 {
            return None;
        }
        let Command { input, output, .. } = command;
        let end = |span: &Span| span.offset.saturating_add(span.len);
        let overlap = input.region == output.region
            && input.offset < end(output)
            && output.offset < end(input);
        let mut regions = Self::default();
        // SAFETY: the caller's promise is the same. Buffers overlap only in place, where all is written.
        unsafe {
            if overlap {
                regions.add(&mut [input, output], true, devices);
            } else {
                regions.add(&mut [input], false, devices);
                regions.add(&mut [output], true, devices);
            }
        }
        (regions.pinned_bytes > 0).then(|| Box::new(regions))
    }

    /// Makes one region of the largest of `spans`, if the others lie in it.
    ///
    /// # Safety
    ///
    /// As for [`Registration::unchecked`].
    unsafe fn add(&mut self, spans: &mut [&mut Span], is_writable: bool, devices: usize) {
        let Some(whole) = spans.iter().map(|span| **span).max_by_key(|span| span.len) else {
            return;
        };
        let part =
            |of: Span, span: &Span| of.part(span.offset.wrapping_sub(whole.offset), span.len);
        let suits = whole.region == RegionId::PRIVATE
            && whole.len >= LEAST_BYTES
            && spans.iter().all(|span| part(whole, span).is_some());
        let bytes = (whole.len as usize).saturating_mul(devices);
        let take =
            |used: usize| used.checked_add(bytes).filter(|&it| it <= room_for_ordinary_memory());
        if !suits || PINNED_BYTES.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take).is_err()
        {
            return;
        }
        let address = std::ptr::with_exposed_provenance_mut(whole.offset as usize);
        // SAFETY: the caller's promise is the same.
        let registration =
            unsafe { Registration::unchecked(address, whole.len as usize, is_writable, ()) };
        for span in spans {
            **span = part(registration.view().span, span).unwrap_or(**span);
        }
        self.registrations.push(registration);
        self.pinned_bytes += bytes;
    }
}

impl Drop for CallRegions {
    fn drop(&mut self) {
        if self.registrations.drain(..).any(|registration| registration.end().is_err()) {
            outrigger_verbs::abort_with_pinned_buffer();
        }
        PINNED_BYTES.fetch_sub(self.pinned_bytes, Ordering::Relaxed);
    }
}
