//! Copies that know more than `memcpy` does about where their target is.

#![allow(unsafe_code)]

#[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
#[path = "x86.rs"]
mod native;

use core::arch::asm;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

pub(crate) use self::native::order_streamed_stores;
use self::native::{by_lines, is_loop_quicker};

/// The unit in which cores take memory from each other.
pub const LINE_BYTES: usize = 64;

/// The size of a core's own cache, and this process's part of the last-level one. They have usual
/// values until they are known.
static CORE_CACHE_BYTES: AtomicUsize = AtomicUsize::new(512 << 10);
static CACHE_SHARE_BYTES: AtomicUsize = AtomicUsize::new(16 << 20);

/// Up to this length `memcpy` stores line after line, and waits for each that another core holds.
const CLAIMED_BYTES: usize = 4 << 10;

/// From about this length `memcpy` uses `rep movsb` on x86.
const STRING_COPY_BYTES: usize = 2 << 10;

/// The period at which a CPU confuses addresses.
pub const PAGE_BYTES: usize = 4096;

/// Says how large a core's own cache is, and how much of the last-level one this process can count on.
/// They only change how it moves bytes, so ranks need not agree on them.
pub fn set_caches(core_bytes: usize, share_bytes: usize) {
    CORE_CACHE_BYTES.store(core_bytes, Relaxed);
    CACHE_SHARE_BYTES.store(share_bytes, Relaxed);
}

/// Whether a core's own cache holds a message's source and its target.
#[inline]
pub(crate) fn fits_core_cache(message_bytes: u64) -> bool {
    message_bytes <= CORE_CACHE_BYTES.load(Relaxed) as u64 / 2
}

/// Whether a message will have left the cache before its receiver reads it. Its source and its target
/// both pass through.
#[inline]
pub fn outgrows_cache(message_bytes: u64) -> bool {
    message_bytes > 0 && message_bytes >= CACHE_SHARE_BYTES.load(Relaxed) as u64 / 2
}

/// On AMD's Zen 3, `rep movsb` is over ten times slower if the target lies a few bytes further into
/// its page than the source does. That is common, since a large block from `malloc` begins 16 bytes
/// into a page.
#[inline]
pub fn is_slow_in_memcpy(source: usize, target: usize, len: usize) -> bool {
    let is_just_ahead = (1..32).contains(&(target.wrapping_sub(source) % PAGE_BYTES));
    cfg!(target_arch = "x86_64") && len >= STRING_COPY_BYTES && is_just_ahead
}

/// Copies `len` bytes, which may overlap.
///
/// # Safety
///
/// `source` is readable and `target` writable for `len` bytes.
#[inline]
pub unsafe fn bytes(source: *const u8, target: *mut u8, len: usize) {
    let (from, to) = (source.addr(), target.addr());
    let uses_loop =
        is_slow_in_memcpy(from, to, len) || (len >= STRING_COPY_BYTES && is_loop_quicker(len));
    // SAFETY: as the caller promised, and the first arm has no overlap.
    unsafe {
        if uses_loop && from.abs_diff(to) >= len {
            by_lines::<false>(source, target, len);
        } else {
            target.copy_from(source, len);
        }
    }
}

/// Copies `len` bytes to memory that another core has read.
///
/// # Safety
///
/// As for [`bytes`].
#[inline]
pub unsafe fn to_shared(source: *const u8, target: *mut u8, len: usize) {
    if len <= CLAIMED_BYTES {
        claim_all(target, len);
    }
    // SAFETY: as the caller promised.
    unsafe { bytes(source, target, len) };
}

/// Asks for `len` bytes from the start of a cache line, to write them.
#[inline(always)]
pub fn claim_all(start: *const u8, len: usize) {
    (0..len.div_ceil(LINE_BYTES)).for_each(|line| claim(start.wrapping_add(line * LINE_BYTES)));
}

/// Asks for the cache line at `address`, to write it.
#[inline(always)]
pub fn claim(address: *const u8) {
    // SAFETY: a hint touches no memory, whatever the address.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

/// Copies `len` bytes that are part of a message of `message_bytes`, to a target that was not just
/// read. Those of a long message go past the cache, which saves reading the target first.
///
/// # Safety
///
/// As for [`bytes`].
#[inline(always)]
pub(crate) unsafe fn piece(source: *const u8, target: *mut u8, len: usize, message_bytes: u64) {
    // SAFETY: as the caller promised.
    unsafe {
        match len {
            // One element, for which a call would take longer than the copy.
            4 => target.copy_from(source, 4),
            8 => target.copy_from(source, 8),
            _ if outgrows_cache(message_bytes) => past_cache(source, target, len),
            _ => bytes(source, target, len),
        }
    }
}

/// Copies `len` bytes with stores that go straight to memory, unless the two overlap.
///
/// # Safety
///
/// As for [`bytes`].
pub unsafe fn past_cache(source: *const u8, target: *mut u8, len: usize) {
    // SAFETY: as the caller promised, and the first arm has no overlap.
    unsafe {
        if source.addr().abs_diff(target.addr()) >= len {
            by_lines::<true>(source, target, len);
        } else {
            target.copy_from(source, len);
        }
    }
}

/// Arm cores notice a stream of whole lines by themselves.
#[cfg(not(all(target_arch = "x86_64", target_feature = "sse2")))]
mod native {
    pub fn order_streamed_stores() {}

    pub fn is_loop_quicker(_len: usize) -> bool {
        false
    }

    pub unsafe fn by_lines<const STREAMS: bool>(source: *const u8, target: *mut u8, len: usize) {
        // SAFETY: as the caller promised.
        unsafe { target.copy_from_nonoverlapping(source, len) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_piece_of_a_long_message_is_copied_exactly_at_any_offset() {
        let before: [u8; 640] = core::array::from_fn(|index| (index % 251) as u8);
        let offsets = (0..64).flat_map(|to| [(320, to), (321, to), (to + 3, to), (to, to + 3)]);
        for (from, to) in offsets {
            for len in [0, 1, 4, 8, 63, 64, 65, 127, 128, 200, 256] {
                let (mut actual, mut expected) = (before, before);
                expected.copy_within(from..from + len, to);
                let bytes = actual.as_mut_ptr();
                // SAFETY: both ranges lie in the array.
                unsafe { piece(bytes.add(from), bytes.add(to), len, u64::MAX) };
                assert_eq!(actual, expected, "{len} bytes from {from} to {to}");
            }
        }
    }

    #[test]
    fn a_long_copy_is_exact_wherever_its_target_lies_in_a_page() {
        let before: [u8; 24_000] = core::array::from_fn(|index| (index % 251) as u8);
        let just_ahead = [(4097, 2048), (4112, 4096), (4112, 4113), (4127, 2111), (16, 4096)];
        let prefetched = [(8192, 8192), (8191, 8192), (12_001, 8255), (12_352, 11_003), (70, 9000)];
        for (to, len) in just_ahead.into_iter().chain(prefetched) {
            let (mut actual, mut expected) = (before, before);
            expected.copy_within(..len, to);
            let start = actual.as_mut_ptr();
            // SAFETY: both ranges lie in the array.
            unsafe { bytes(start, start.add(to), len) };
            assert_eq!(actual, expected, "{len} bytes to {to}");
        }
    }
}
