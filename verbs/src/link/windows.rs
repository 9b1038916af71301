//! Windows that are registered for the length of one call, which is how a host opens any memory to
//! its daemon.
//!
//! Nothing is cached, so no registration can outlive the pages behind it, and a key opens only the
//! buffer that it was made for.

#![allow(unsafe_code)]

use std::sync::{Arc, Once};

use outrigger_core::link::{Access, RemoteKey};
use outrigger_core::memory::View;

use super::domain::Domain;
use super::format::Location;
use crate::objects::{MemoryRegion, Pinned, Rights};

/// Each takes some of the device's own memory, and they are searched in turn.
const MOST_WINDOWS: usize = 1024;

/// The caller's buffer.
#[derive(Debug)]
struct Buffer {
    address: usize,
    len: usize,
}

// SAFETY: it is revocable, and `Windows::open` is promised that it lasts until it is revoked. Memory
// that cannot be written is registered only to be read.
unsafe impl Pinned for Buffer {
    fn view(&self) -> View {
        View::private(std::ptr::with_exposed_provenance(self.address), self.len)
    }

    fn is_retired(&self) -> bool {
        false
    }

    fn is_revocable(&self) -> bool {
        true
    }
}

#[derive(Debug)]
struct Registration {
    first: Location,
    len: usize,
    access: Access,
    /// One for each rail.
    handles: Vec<MemoryRegion>,
}

#[derive(Debug, Default)]
pub(super) struct Windows {
    /// How many more bytes may be registered, if the link registers its windows.
    pub(super) room: Option<usize>,
    open: Vec<(RemoteKey, Arc<Registration>)>,
}

impl Windows {
    /// `None` if there is no room, or a device refuses.
    ///
    /// # Safety
    ///
    /// `window` stays valid until its key is closed.
    pub(super) unsafe fn open(
        &mut self,
        window: View,
        access: Access,
        domains: &[Arc<Domain>],
    ) -> Option<RemoteKey> {
        let (address, len) = (window.address.expose_provenance(), window.len());
        // The input of a call in place lies in its output, which is opened just before.
        let covers = |it: &&Arc<Registration>| {
            let skipped = address.checked_sub(it.first.address as usize);
            skipped.is_some_and(|skipped| skipped + len <= it.len)
                && (it.access, access) == (Access::Write, Access::Read)
        };
        let registration = match self.open.last().map(|(_, it)| it).filter(covers) {
            _ if self.open.len() == MOST_WINDOWS => return None,
            Some(registration) => Arc::clone(registration),
            None => self.register(Buffer { address, len }, access, domains)?,
        };
        let first = Location { address: address as u64, ..registration.first };
        let key = first.remote_key(len as u64, access);
        self.open.push((key, registration));
        Some(key)
    }

    /// Returns false if a device would not let go.
    pub(super) fn close(&mut self, key: &RemoteKey) -> bool {
        let Some(index) = self.open.iter().position(|(open, _)| open == key) else { return true };
        Arc::into_inner(self.open.swap_remove(index).1).is_none_or(|registration| {
            self.room = self.room.map(|room| room + registration.len * registration.handles.len());
            registration.handles.iter().all(MemoryRegion::revoke)
        })
    }

    pub(super) fn close_all(&mut self) {
        self.open.clear();
    }

    fn register(
        &mut self,
        buffer: Buffer,
        access: Access,
        domains: &[Arc<Domain>],
    ) -> Option<Arc<Registration>> {
        let (mut first, len) = (Location::default().at(buffer.address as u64), buffer.len);
        let room = self.room?.checked_sub(len.checked_mul(domains.len())?)?;
        let rights = if access == Access::Write { Rights::ReadWrite } else { Rights::Read };
        let buffer: Arc<dyn Pinned> = Arc::new(buffer);
        let handles = domains.iter().map(|it| MemoryRegion::new(&it.handle, &buffer, rights));
        let handles = handles.collect::<Result<Vec<_>, _>>().inspect_err(|error| {
            static SAID: Once = Once::new();
            SAID.call_once(|| tracing::warn!("copying a buffer that the NIC refuses: {error}"));
        });
        let handles = handles.ok()?;
        first.keys.iter_mut().zip(&handles).for_each(|(key, handle)| *key = handle.remote_key);
        self.room = Some(room);
        Some(Arc::new(Registration { first, len, access, handles }))
    }
}
