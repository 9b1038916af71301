//! Shares protection domains, and the registrations in them, among links.

use std::io;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use outrigger_core::memory::RegionId;

use crate::objects::{Device, MemoryRegion, Pinned, ProtectionDomain, Rights};
use crate::{Error, Protection, Result};

static DOMAINS: Mutex<Vec<Weak<Domain>>> = Mutex::new(Vec::new());

/// The protection domain that one [`Protection`] has on one device. It lives while a link uses it.
#[derive(Debug)]
pub(super) struct Domain {
    pub(super) handle: Arc<ProtectionDomain>,
    protection: Protection,
    /// Keyed by an id that is never used twice, so an entry cannot outlast its pages.
    registered: Mutex<Vec<(RegionId, Weak<MemoryRegion>)>>,
}

impl Domain {
    pub(super) fn of(protection: Protection, device: &str) -> io::Result<Arc<Self>> {
        let lock = || DOMAINS.lock().unwrap_or_else(PoisonError::into_inner);
        let find = |domains: &[Weak<Self>]| {
            domains.iter().filter_map(Weak::upgrade).find(|domain| {
                let open = domain.handle.device();
                domain.protection == protection && open.name() == device && !open.is_inherited()
            })
        };
        if let Some(domain) = find(&lock()) {
            return Ok(domain);
        }
        // This is slow, and a fork meanwhile must not leave the child with the lock taken.
        let handle = ProtectionDomain::new(Device::open(device)?)?;
        let mut domains = lock();
        if let Some(domain) = find(&domains) {
            return Ok(domain);
        }
        domains.retain(|domain| domain.strong_count() > 0);
        let domain = Arc::new(Self { handle, protection, registered: Mutex::default() });
        domains.push(Arc::downgrade(&domain));
        Ok(domain)
    }

    /// Registers `memory`, unless a link that is still open has. A region always has the same rights.
    pub(super) fn register(
        &self,
        memory: &Arc<dyn Pinned>,
        rights: Rights,
    ) -> Result<Arc<MemoryRegion>> {
        let view = memory.view();
        let mut registered = self.registered.lock().unwrap_or_else(PoisonError::into_inner);
        registered.retain(|(_, region)| region.strong_count() > 0);
        let mut known = registered.iter().filter(|(id, _)| *id == view.span.region);
        if let Some(region) = known.find_map(|(_, region)| region.upgrade()) {
            return Ok(region);
        }
        let region = MemoryRegion::new(&self.handle, memory, rights)
            .map_err(|cause| Error::registering(self.handle.device().name(), view.len(), &cause))?;
        let region = Arc::new(region);
        registered.push((view.span.region, Arc::downgrade(&region)));
        Ok(region)
    }
}
