//! Windows that are registered for the length of one call, which is how a host opens any memory to
//! its daemon.
//!
//! Nothing is cached, so no registration can outlive the pages behind it, and a key opens only the
//! buffer that it was made for.

use std::io;
use std::sync::{Arc, Once};

use outrigger_core::link::{Access, RemoteKey};
use outrigger_core::memory::View;

use super::domain::Domain;
use super::format::Location;
use crate::objects::{MemoryRegion, Rights};

/// Each takes some of the device's own memory, and they are searched in turn.
const MOST_WINDOWS: usize = 1024;

#[derive(Debug)]
struct Registration {
    address: usize,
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
    /// `None` if there is no room, or a device refuses to `register` the window.
    pub(super) fn open(
        &mut self,
        window: View,
        access: Access,
        domains: &[Arc<Domain>],
        register: impl Fn(&Domain, Rights) -> io::Result<MemoryRegion>,
    ) -> Option<RemoteKey> {
        let (address, len) = (window.address.expose_provenance(), window.len());
        // The input of a call in place lies in its output, which is opened just before.
        let covers = |it: &&Arc<Registration>| {
            let skipped = address.checked_sub(it.address);
            skipped.is_some_and(|skipped| skipped + len <= it.len)
                && (it.access, access) == (Access::Write, Access::Read)
        };
        let registration = match self.open.last().map(|(_, it)| it).filter(covers) {
            _ if self.open.len() == MOST_WINDOWS => return None,
            Some(registration) => Arc::clone(registration),
            None => {
                let room = self.room?.checked_sub(len.checked_mul(domains.len())?)?;
                let rights = if access == Access::Write { Rights::ReadWrite } else { Rights::Read };
                let handles =
                    domains.iter().map(|it| register(it, rights)).collect::<Result<_, _>>();
                let handles = handles.inspect_err(warn_once).ok()?;
                self.room = Some(room);
                Arc::new(Registration { address, len, access, handles })
            }
        };
        let keys = registration.handles.iter().map(|handle| handle.remote_key);
        let key = Location::new(address, keys).remote_key(len as u64, access, [0, 0]);
        self.open.push((key, registration));
        Some(key)
    }

    pub(super) fn close(&mut self, key: &RemoteKey) {
        if let Some(index) = self.open.iter().position(|(open, _)| open == key)
            && let Some(registration) = Arc::into_inner(self.open.swap_remove(index).1)
        {
            self.room = self.room.map(|room| room + registration.len * registration.handles.len());
        }
    }

    pub(super) fn close_all(&mut self) {
        self.open.clear();
    }
}

fn warn_once(error: &io::Error) {
    static SAID: Once = Once::new();
    SAID.call_once(|| tracing::warn!("copying a buffer that the NIC refuses: {error}"));
}
