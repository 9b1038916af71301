//! A link between two processes on one host.
//!
//! Frames cross two rings in a shared memory file, with no system call while both ends are awake.
//! Regions are mapped by the peer on first use, after which it reads lent payloads and writes
//! granted windows in place.

mod arena;
mod frame;
mod grants;
mod handshake;
mod link;
mod regions;
mod ring;
mod socket;
mod stores;

// For `ring`, whose model supplies loom's instead.
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use self::link::ShmLink;
use super::{DrivenLink, LinkSpec};
use crate::{Conversation, Result};

/// Sets up a link with the process at the other end of `talk`, which must do the same.
pub fn establish(talk: &mut Conversation, spec: &LinkSpec) -> Result<Box<dyn DrivenLink>> {
    let link = open(talk, spec).inspect_err(|error| talk.refuse(error))?;
    Ok(Box::new(link))
}

fn open(talk: &mut Conversation, spec: &LinkSpec) -> Result<ShmLink> {
    let seed = handshake::random()?;
    let meet = if spec.leads { handshake::lead } else { handshake::follow };
    let (arena, socket) = meet(talk, spec.geometry)?;
    Ok(ShmLink::new(arena, socket, spec.geometry, seed))
}
