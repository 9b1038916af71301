//! The bytes that cross a link. Integers are little-endian, and sizes are 64-bit.
//!
//! Each format is a plain struct that any bytes are valid for, so it can be copied out of a peer's
//! reach first and checked afterwards.

mod header;
#[doc(hidden)]
pub mod offload;

use bytemuck::{Pod, Zeroable};

pub use header::Header;
#[doc(hidden)]
pub use header::{Fingerprint, FrameKind};
/// Integers that are stored little-endian, at any alignment.
#[doc(hidden)]
pub use pack1::{U32LE as Le32, U64LE as Le64};

/// Opens every connection.
#[doc(hidden)]
pub const MAGIC: [u8; 4] = *b"ORIG";

/// The version of every format that crosses a connection. Both ends must have the same.
#[doc(hidden)]
pub const VERSION: u16 = 4;

/// Permission for the peer to reach a window of this process's memory over one link.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct RemoteKey {
    /// The window's length in bytes.
    pub len: Le64,
    /// Whatever the kind of link needs to find the window.
    pub token: [u8; 48],
}
