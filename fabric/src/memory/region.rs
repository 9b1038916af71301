//! Regions, and the table that finds one by its id.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::{fmt, io};

use outrigger_core::memory::{RegionId, Span, View};

use super::pages::{Backing, Pages, Sharing};
use super::process::ProcessState;
use crate::Result;

static NEXT_ID: AtomicU64 = AtomicU64::new(RegionId::PRIVATE.0 + 1);
static RETIREMENTS: AtomicU64 = AtomicU64::new(0);

/// The region with this id, unless it is retired.
pub fn lookup(id: RegionId) -> Option<Arc<Region>> {
    ProcessState::current().regions().get(&id)?.upgrade()
}

/// How many regions have been retired. When it changes, links have something to sweep.
#[inline]
pub fn retirements() -> u64 {
    RETIREMENTS.load(Ordering::Acquire)
}

/// The process that owns an imported region, as seen through the link to it.
pub(crate) trait Exporter: fmt::Debug + Send + Sync {
    /// Counts the remote keys by which third processes may write its memory. It can read the count even
    /// after this process has died.
    fn passed_on(&self) -> &AtomicU64;
}

/// Memory that links may register or share. It is page-aligned and stays mapped while anything
/// holds it, unless it stands for a [`Registration`](crate::Registration).
#[derive(Debug)]
pub struct Region {
    id: RegionId,
    /// With its provenance exposed.
    address: usize,
    len: usize,
    /// `None` if the memory is the caller's.
    backing: Option<Backing>,
    is_writable: bool,
    retired: AtomicBool,
    /// Its owner, if it was imported.
    pub(crate) exporter: Option<Arc<dyn Exporter>>,
}

impl Region {
    /// `len` zero bytes that other processes can be given.
    pub fn shared(len: usize) -> Result<Arc<Self>> {
        Self::new(len, Sharing::Shared, None)
    }

    /// `len` zero bytes that only this process maps.
    pub fn local(len: usize) -> Result<Arc<Self>> {
        Self::local_on(len, None)
    }

    /// The same on `numa_node`, if that has room and the user has set no memory policy.
    pub fn local_on(len: usize, numa_node: Option<u32>) -> Result<Arc<Self>> {
        Self::new(len, Sharing::Local, numa_node)
    }

    fn new(len: usize, sharing: Sharing, numa_node: Option<u32>) -> Result<Arc<Self>> {
        let backing = Backing::new(len, sharing, numa_node)
            .map_err(|error| error.during(format_args!("cannot allocate {len} bytes")))?;
        Ok(Self::enter(backing.mapping.address(), len, Some(backing), None, true))
    }

    /// Maps another process's region from its sealed file of `len` bytes. It reports only what this
    /// process can tell: pinned on reserved huge pages, or else unpinned on plain ones.
    pub(crate) fn import(
        file: OwnedFd,
        len: usize,
        exporter: Arc<dyn Exporter>,
    ) -> io::Result<Arc<Self>> {
        let backing = Backing::of_peer(file, len)?;
        Ok(Self::enter(backing.mapping.address(), len, Some(backing), Some(exporter), true))
    }

    /// Names memory that the caller keeps.
    pub(crate) fn of_caller(address: *mut u8, len: usize, is_writable: bool) -> Arc<Self> {
        Self::enter(address, len, None, None, is_writable)
    }

    fn enter(
        address: *mut u8,
        len: usize,
        backing: Option<Backing>,
        exporter: Option<Arc<dyn Exporter>>,
        is_writable: bool,
    ) -> Arc<Self> {
        let has_file = backing.as_ref().is_some_and(|backing| backing.file.is_some());
        let mark = if has_file { 0 } else { RegionId::UNMAPPABLE };
        let id = RegionId(NEXT_ID.fetch_add(1, Ordering::Relaxed) | mark);
        if let Some(Backing { pages, pinned, .. }) = &backing {
            tracing::debug!(id = id.0, len, %pages, pinned, "mapped a region");
        }
        let (address, retired) = (address.expose_provenance(), AtomicBool::new(false));
        let region = Arc::new(Self { id, address, len, backing, is_writable, retired, exporter });
        ProcessState::current().regions().insert(id, Arc::downgrade(&region));
        region
    }

    #[inline]
    pub fn id(&self) -> RegionId {
        self.id
    }

    #[inline]
    pub fn view(&self) -> View {
        let span = Span { region: self.id, offset: 0, len: self.len as u64 };
        View { span, address: std::ptr::with_exposed_provenance_mut(self.address) }
    }

    pub fn pages(&self) -> Pages {
        self.backing.as_ref().map_or(Pages::Plain, |backing| backing.pages)
    }

    /// Whether the kernel has promised not to swap it out.
    pub fn is_pinned(&self) -> bool {
        self.backing.as_ref().is_some_and(|backing| backing.pinned)
    }

    /// Whether the memory is the caller's, who takes it back when its registration ends.
    pub fn is_revocable(&self) -> bool {
        self.backing.is_none()
    }

    /// Only a call's input may not be.
    pub fn is_writable(&self) -> bool {
        self.is_writable
    }

    /// The file by which another process can map it.
    pub fn file(&self) -> Option<BorrowedFd<'_>> {
        self.backing.as_ref()?.file.as_deref().map(AsFd::as_fd)
    }

    /// Leaves it out of forked children, which must then neither use nor drop it. Before Linux 5.12,
    /// a fork could otherwise move this process to copies of pages that a NIC goes on writing.
    pub fn hide_from_children(&self) {
        if let Some(Err(error)) = self.backing.as_ref().map(|it| it.mapping.hide_from_children()) {
            tracing::warn!("a fork may disturb RDMA on an old kernel: madvise failed: {error}");
        }
    }

    /// Whether its owner has finished with it, so that whoever caches it should let go.
    pub fn is_retired(&self) -> bool {
        self.retired.load(Ordering::Acquire)
    }

    /// Says that its owner has finished with it. Dropping it does the same, but only once no link
    /// holds it.
    pub fn retire(&self) {
        if !self.retired.swap(true, Ordering::AcqRel) {
            ProcessState::current().regions().remove(&self.id);
            RETIREMENTS.fetch_add(1, Ordering::Release);
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.retire();
    }
}
