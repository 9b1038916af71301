//! A link of any kind, as its worker holds it.

use std::any::Any;
use std::ops::{Deref, DerefMut};

use outrigger_core::engine::Short;
use outrigger_core::link::Incoming;
use outrigger_core::wire::Header;

use super::DrivenLink;
use super::shm::ShmLink;

/// Shared memory has a variant of its own so that its methods can be inlined. Indirect calls would be
/// a large part of a small collective's time there, and are none of it on a network.
pub(crate) enum AnyLink {
    Shm(Box<ShmLink>),
    Other(Box<dyn DrivenLink>),
}

impl AnyLink {
    pub fn new(link: Box<dyn DrivenLink>) -> Self {
        if !(link.as_ref() as &dyn Any).is::<ShmLink>() {
            return Self::Other(link);
        }
        Self::Shm((link as Box<dyn Any>).downcast().expect("its type was just checked"))
    }

    /// The next frame's header and payload, if that has `len` bytes and is a copy.
    #[inline(always)]
    pub fn peek_short(&mut self, len: usize) -> Result<(Header, *const u8), Short> {
        match self {
            Self::Shm(link) => link.peek_short(len),
            Self::Other(link) => match link.peek() {
                Ok(Some(Incoming { header, len: found, payload: Some(payload) }))
                    if found == len =>
                {
                    Ok((header, payload))
                }
                Ok(None) => Err(Short::NotYet),
                _ => Err(Short::Unusual),
            },
        }
    }

    /// Releases that frame. A link that refuses has failed, and says so at its next use.
    #[inline(always)]
    pub fn release_short(&mut self, len: usize) {
        match self {
            Self::Shm(link) => link.release_short(len),
            Self::Other(link) => _ = link.release(),
        }
    }

    pub fn into_box(self) -> Box<dyn DrivenLink> {
        match self {
            Self::Shm(link) => link,
            Self::Other(link) => link,
        }
    }
}

impl Deref for AnyLink {
    type Target = dyn DrivenLink;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        match self {
            Self::Shm(link) => link.as_ref(),
            Self::Other(link) => link.as_ref(),
        }
    }
}

impl DerefMut for AnyLink {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        match self {
            Self::Shm(link) => link.as_mut(),
            Self::Other(link) => link.as_mut(),
        }
    }
}
