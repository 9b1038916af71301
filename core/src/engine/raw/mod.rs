//! The types through which safe code touches raw memory.
//!
//! An engine reads and writes memory that Rust's references cannot describe: a caller's buffers,
//! scratch memory, a link's slots and a peer's mapped window. Links, NICs and peers use the same
//! memory in the background. The unsafe entry points and traits of this crate promise that each
//! kind is valid until a certain event. The types here make that event the end of all access:
//!
//! | Memory | Valid until | Type | Why no access comes later |
//! |---|---|---|---|
//! | A call's buffers | its token is returned | [`CallBuffers`] | Only `finish` gives the token, and it empties the buffers. |
//! | Scratch | it is given back | [`Scratch`] | `give_back` empties it. |
//! | A frame's payload | the frame is released | [`Frame`] | It borrows the link, which a release needs. |
//! | A peer's window | the peer is told that it is free | [`Peeks`] | It borrows the transport, which a send needs. |
//!
//! The CPU reaches these only through [`Bytes`] and [`BytesMut`], which borrow their owner and have
//! been checked against its bounds. A link is given only a [`Slice`], and whenever it keeps the
//! address, the owner gains a [`Pin`]. The pin is held by an [`Operation`] or a [`Window`], which
//! gives it up only when that same link has finished. An owner with a pin can be neither finished
//! nor given back. So a mistake in safe code ends in a [`Fault`](super::Fault), a leak or a wrong
//! result, and no destructor has to run.
//!
//! Two things are outside this guarantee. Every method must be given the transport that its owner
//! was made with, which the entry points make their callers promise. And nothing here says what
//! the bytes are: the plan orders the accesses of honest ranks, but a peer can write shared memory
//! at any time. That is why no reference to such memory is ever made, and why a value is copied
//! out before it is checked.

#![allow(unsafe_code)]

mod buffers;
mod bytes;
mod link;
mod reduction;
#[cfg(test)]
mod tests;

pub use buffers::{CallBuffers, INPUT, INPUT_EXTENTS, OUTPUT, OUTPUT_EXTENTS, Pin, Scratch, Slice};
pub use bytes::{Bytes, BytesMut};
pub use link::{
    Frame, Operation, Peeks, PeerLink, Posting, Window, receive_short, send_control, send_short,
};
pub use reduction::{Addresses, Reduction, reduce_pair};

use super::Fault;

/// An access that these types refuse. It has no fields, so that checking for it costs a small call
/// only a branch.
#[derive(Debug, PartialEq, Eq)]
pub struct OutOfBounds;

impl From<OutOfBounds> for Fault {
    fn from(_: OutOfBounds) -> Self {
        Self::OutOfBounds
    }
}
