//! Shares devices, protection domains and the registrations in them among links.

use std::slice;
use std::sync::{Arc, Mutex, Weak};

use outrigger_core::memory::RegionId;

use super::Context;
use super::regions::{Memory, Registered};
use crate::limits::Limits;
use crate::mutex::lock;
use crate::objects::{Device, MemoryRegion, Pinned, ProtectionDomain, Rights};
use crate::{Error, Protection, Result};

static DOMAINS: Mutex<Vec<Weak<Domain>>> = Mutex::new(Vec::new());

/// Every registration of a revocable region. It is kept until [`revoke`], also when its links have
/// closed, since one that a closing link was still deregistering could not be waited for.
static REVOCABLE: Mutex<Vec<Revocable>> = Mutex::new(Vec::new());

struct Revocable {
    id: RegionId,
    handle: Arc<MemoryRegion>,
    /// So that later links join the domain, and find the memory registered.
    _domain: Arc<Domain>,
}

/// Takes a revocable region from every device, whatever links still know of it. Returns true once no
/// device can reach it. No call may be using it.
pub fn revoke(id: RegionId) -> bool {
    let found = Vec::from_iter(lock(&REVOCABLE).extract_if(.., |entry| entry.id == id));
    found.iter().fold(true, |all, entry| entry.handle.revoke() & all)
}

/// The protection domain that one [`Protection`] has on one device. It lives while a context or a
/// revocable region uses it.
#[derive(Debug)]
pub(super) struct Domain {
    pub(super) handle: Arc<ProtectionDomain>,
    pub(super) protection: Protection,
    pub(super) numa_node: Option<u32>,
    pub(super) memory: &'static dyn Memory,
    /// Keyed by an id that is never used twice, so an entry cannot outlast its pages.
    registered: Mutex<Vec<(RegionId, Weak<MemoryRegion>)>>,
}

impl Domain {
    pub(super) fn of(context: &Context, protection: Protection, device: &str) -> Result<Arc<Self>> {
        let on_device = |domain: &Arc<Self>| {
            let open = &domain.handle.device;
            open.name == device && !open.is_inherited() && !open.has_failed()
        };
        let is_it = |domain: &Arc<Self>| on_device(domain) && domain.protection == protection;
        let live = Vec::from_iter(lock(&DOMAINS).iter().filter_map(Weak::upgrade));
        if let Some(domain) = live.iter().find(|it| is_it(it)) {
            return Ok(Arc::clone(domain));
        }
        let open = live.into_iter().find(on_device).map(|other| Arc::clone(&other.handle.device));
        // This is slow, and a fork meanwhile must not leave the child with the lock taken.
        let handle = open.map_or_else(|| Device::open(device), Ok).and_then(ProtectionDomain::new);
        let handle = handle.map_err(Error::doing("open", device))?;
        let (memory, numa_node) = (context.memory, crate::inventory::numa_node_of(device));
        let mut domains = lock(&DOMAINS);
        domains.retain(|domain| domain.strong_count() > 0);
        Ok(domains.iter().filter_map(Weak::upgrade).find(is_it).unwrap_or_else(|| {
            let domain = Arc::new(Self {
                handle,
                protection,
                numa_node,
                memory,
                registered: Mutex::default(),
            });
            domains.push(Arc::downgrade(&domain));
            domain
        }))
    }

    pub(super) fn device_name(&self) -> &str {
        &self.handle.device.name
    }

    pub(super) fn limits(&self, port: u8) -> Result<Limits> {
        self.handle.device.limits(port).map_err(Error::doing("query", self.device_name()))
    }

    /// `len` new bytes, registered only in this domain.
    pub(super) fn allocate(self: &Arc<Self>, len: usize, rights: Rights) -> Result<Registered> {
        Registered::allocate(len, slice::from_ref(self), rights)
    }

    /// Registers `memory`, unless a link that is still open has. A region always has the same rights.
    pub(super) fn register(
        self: &Arc<Self>,
        memory: &Arc<dyn Pinned>,
        rights: Rights,
    ) -> Result<Arc<MemoryRegion>> {
        let view = memory.view();
        let mut registered = lock(&self.registered);
        registered.retain(|(_, region)| region.strong_count() > 0);
        let mut known = registered.iter().filter(|(id, _)| *id == view.span.region);
        if let Some(region) =
            known.find_map(|(_, region)| region.upgrade().filter(|it| it.is_live()))
        {
            return Ok(region);
        }
        let region = MemoryRegion::new(&self.handle, memory, rights)
            .map_err(|cause| Error::registering(self.device_name(), view.len(), &cause))?;
        let region = Arc::new(region);
        registered.push((view.span.region, Arc::downgrade(&region)));
        if memory.is_revocable() {
            let (id, handle) = (view.span.region, Arc::clone(&region));
            let entry = Revocable { id, handle, _domain: Arc::clone(self) };
            lock(&REVOCABLE).push(entry);
        }
        Ok(region)
    }
}
