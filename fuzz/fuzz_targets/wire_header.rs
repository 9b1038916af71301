//! The header of a frame.

#![no_main]

use outrigger_core::wire::{Fingerprint, FrameKind, Header};
use outrigger_fuzz::assert_one_line;

libfuzzer_sys::fuzz_target!(|bytes: [u8; size_of::<Header>()]| {
    let header: Header = bytemuck::cast(bytes);
    if let Some(kind) = FrameKind::from_code(header.kind) {
        assert_eq!(kind as u8, header.kind);
    }
    // Ranks compare fingerprints as bytes, so a call must have exactly one.
    if let Some(call) = header.fingerprint.parse() {
        assert_eq!(Fingerprint::of(&call), header.fingerprint);
        // A mismatch prints the peer's call before anything has checked it.
        assert_one_line(&call);
    }
});
