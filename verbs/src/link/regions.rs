//! The memory that a link has registered: its outbox, and the regions that it has been given.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Once};

use outrigger_core::link::{Access, RemoteKey};
use outrigger_core::memory::{RegionId, View};

use super::domain::Domain;
use super::format::Location;
use crate::objects::{MemoryRegion, Piece, Pinned, Remote, Rights, reach};
use crate::{Protection, Result};

pub trait Memory: std::fmt::Debug + Sync {
    /// A new region of `len` zero bytes for the link's own use, on `numa_node` if there is room.
    fn allocate(&self, len: usize, numa_node: Option<u32>) -> Result<Arc<dyn Pinned>>;

    /// The region with this id, unless it is retired.
    fn lookup(&self, id: RegionId) -> Option<Arc<dyn Pinned>>;
}

/// A region that every rail of a link can reach.
#[derive(Debug)]
pub(super) struct Registered {
    pub(super) view: View,
    /// The addresses in it that the NICs have.
    reach: Range<usize>,
    /// Its first byte, for this side's requests.
    pub(super) local: Location,
    /// Its first byte, for the peer's.
    remote: Location,
    handles: Vec<Arc<MemoryRegion>>,
}

impl Registered {
    /// `len` new bytes, on the NUMA node of the first of `domains`.
    pub(super) fn allocate(len: usize, domains: &[Arc<Domain>], rights: Rights) -> Result<Self> {
        Self::new(&domains[0].memory.allocate(len, domains[0].numa_node)?, domains, rights)
    }

    fn new(memory: &Arc<dyn Pinned>, domains: &[Arc<Domain>], rights: Rights) -> Result<Self> {
        let (view, reach) = (memory.view(), reach(&**memory));
        let handles = domains.iter().map(|domain| domain.register(memory, rights));
        let handles = handles.collect::<Result<Vec<_>>>()?;
        let address = view.address.expose_provenance();
        let local = Location::new(address, handles.iter().map(|handle| handle.local_key));
        let remote = Location::new(address, handles.iter().map(|handle| handle.remote_key));
        Ok(Self { view, reach, local, remote, handles })
    }

    /// All of it as a lane's sink: for this end's requests, and for the peer's.
    pub(super) fn as_sink(&self) -> (Piece, Remote) {
        (self.local.piece(0, self.view.len()), self.remote.remote(0))
    }

    /// How many of the first and last bytes of `part` are out of the NICs' reach.
    #[inline]
    fn margins(&self, part: View) -> [u16; 2] {
        let start = self.view.address.addr() + part.span.offset as usize;
        let tail = (start + part.len()).saturating_sub(self.reach.end);
        [self.reach.start.saturating_sub(start) as u16, tail as u16]
    }
}

#[derive(Debug)]
struct Known {
    memory: Arc<dyn Pinned>,
    /// `None` if a device refused it, which is not tried again.
    registered: Option<Registered>,
}

#[derive(Debug)]
pub(super) struct Regions {
    /// One for each rail.
    pub(super) domains: Vec<Arc<Domain>>,
    known: BTreeMap<RegionId, Known>,
    /// Whether some region may be taken from the NIC as soon as its call has ended.
    pub(super) has_revocable: bool,
}

impl Regions {
    pub(super) fn new(domains: Vec<Arc<Domain>>) -> Self {
        Self { domains, known: BTreeMap::new(), has_revocable: false }
    }

    pub(super) fn protection(&self) -> Protection {
        self.domains[0].protection
    }

    /// Where `view` is for this side's requests, if the NIC can reach it.
    #[inline]
    pub(super) fn local(&mut self, view: View) -> Option<Location> {
        let region = self.holding(view).filter(|region| region.margins(view) == [0, 0])?;
        Some(region.local.at(view.span.offset))
    }

    /// The key by which the peer reaches `window`, if it may be given one.
    pub(super) fn remote_key(&mut self, window: View, access: Access) -> Option<RemoteKey> {
        let region = (self.protection() == Protection::ToHosts).then(|| self.holding(window))??;
        let first = region.remote.at(window.span.offset);
        Some(first.remote_key(window.span.len, access, region.margins(window)))
    }

    /// Lets go of retired regions. No request may still name one.
    pub(super) fn sweep(&mut self) {
        self.known.retain(|_, known| !known.memory.is_retired());
        self.has_revocable = self.known.values().any(|known| known.memory.is_revocable());
    }

    /// Takes the revocable regions from the NIC, since their owners get them back whatever happens.
    pub(super) fn revoke(&self) {
        let revocable = self.known.values().filter(|known| known.memory.is_revocable());
        for handle in revocable.flat_map(|known| &known.registered).flat_map(|it| &it.handles) {
            handle.revoke();
        }
    }

    /// The region that `view` is in, which is registered at its first use.
    pub(super) fn holding(&mut self, view: View) -> Option<&Registered> {
        let id = view.span.region;
        if id == RegionId::PRIVATE {
            return None;
        }
        if !self.known.contains_key(&id) {
            self.learn(id)?;
        }
        let registered = self.known.get(&id)?.registered.as_ref()?;
        registered.view.part(view.span.offset, view.span.len).map(|_| registered)
    }

    #[cold]
    fn learn(&mut self, id: RegionId) -> Option<()> {
        let memory =
            self.domains[0].memory.lookup(id).filter(|memory| !reach(&**memory).is_empty())?;
        let rights = match self.protection() {
            Protection::ToHosts if memory.is_writable() => Rights::ReadWrite,
            Protection::ToHosts => Rights::Read,
            _ => Rights::None,
        };
        let registered = Registered::new(&memory, &self.domains, rights).inspect_err(|error| {
            // Each large call has regions of its own.
            static SAID: Once = Once::new();
            SAID.call_once(|| tracing::warn!("a buffer is out of the NIC's reach: {error}"));
        });
        self.has_revocable |= memory.is_revocable();
        self.known.insert(id, Known { memory, registered: registered.ok() });
        Some(())
    }
}
