//! The regions that the two ends have given each other.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use outrigger_core::link::LinkError;
use outrigger_core::memory::{RegionId, Span, View};

use super::arena::Arena;
use super::socket::{Message, Socket};
use crate::link::system_error;
use crate::memory::mapping::sealed_len;
use crate::memory::{self, Exporter, Region};

/// The most regions that one end shares at once. Payloads in any others are copied.
pub(super) const MAX_REGIONS: usize = 1024;

/// The most that one end has the other keep mapped, with the retired ones that await a sweep there.
const MAX_MAPPED: usize = 4 * MAX_REGIONS;

/// The third process that owns a shared region, unless the region is this process's own.
type Owner = Option<Arc<dyn Exporter>>;

/// What the peer has been given. It keeps no region alive.
#[derive(Debug)]
pub(super) struct Exports {
    live: BTreeMap<RegionId, Owner>,
    /// How many it has ever been given.
    given: u64,
    arena: Arc<Arena>,
}

impl Exports {
    pub(super) fn new(arena: Arc<Arena>) -> Self {
        Self { live: BTreeMap::new(), given: 0, arena }
    }

    /// Gives the peer the region, if that is possible and not yet done.
    #[inline]
    pub(super) fn share(&mut self, id: RegionId, socket: &Socket) -> Option<&Owner> {
        if id != RegionId::PRIVATE && !self.live.contains_key(&id) {
            self.export(id, socket);
        }
        self.live.get(&id)
    }

    #[cold]
    fn export(&mut self, id: RegionId, socket: &Socket) {
        let mapped = self.given.wrapping_sub(self.arena.theirs().unmapped.load(Relaxed));
        if self.live.len() < MAX_REGIONS
            && mapped < MAX_MAPPED as u64
            && let Some(region) = memory::lookup(id)
            && region.file().is_some_and(|file| socket.send(Message::Region(id, file)))
        {
            self.live.insert(id, region.exporter.clone());
            self.given += 1;
        }
    }

    /// Tells the peer of retired regions, and returns whether it did. Those that the socket has no
    /// room for wait for the next sweep.
    pub(super) fn sweep(&mut self, socket: &Socket) -> bool {
        let before = self.live.len();
        self.live
            .retain(|&id, _| memory::lookup(id).is_some() || !socket.send(Message::Retired(id)));
        self.live.len() < before
    }
}

/// The peer's regions as they are mapped here, by the peer's ids.
#[derive(Debug)]
pub(super) struct Imports {
    live: BTreeMap<RegionId, Arc<Region>>,
    /// Only a sweep unmaps these, so that the peer cannot pull memory from under a reader.
    retired: Vec<(RegionId, Arc<Region>)>,
    arena: Arc<Arena>,
}

impl Imports {
    pub(super) fn new(arena: Arc<Arena>) -> Self {
        Self { live: BTreeMap::new(), retired: Vec::new(), arena }
    }

    pub(super) fn add(&mut self, id: RegionId, file: OwnedFd) -> Result<(), LinkError> {
        if self.live.len() == MAX_REGIONS || self.live.contains_key(&id) {
            return Err(LinkError::Protocol("a region is one too many, or was shared twice"));
        }
        if self.live.len() + self.retired.len() == MAX_MAPPED {
            return Err(LinkError::Protocol("it shared a region without waiting for room"));
        }
        let len = sealed_len(file.as_fd())
            .filter(|&len| (1..=memory::total_memory()).contains(&(len as u64)))
            .ok_or(LinkError::Protocol("a region is not sealed memory of a possible size"))?;
        let action = "cannot map a peer's region; check `ulimit -v` and vm.max_map_count";
        let region = Region::import(file, len, self.arena.clone());
        self.live.insert(id, region.map_err(|error| system_error(action, error))?);
        Ok(())
    }

    pub(super) fn retire(&mut self, id: RegionId) {
        self.retired.extend(self.live.remove_entry(&id).inspect(|(_, region)| region.retire()));
    }

    /// Takes every region out of the process's table, so that none is passed on any more.
    pub(super) fn retire_all(&mut self) {
        self.live.values().for_each(|region| region.retire());
        self.retired.extend(std::mem::take(&mut self.live));
    }

    /// Unmaps the retired regions, but for one that is being `read`, and so gives the peer room.
    pub(super) fn sweep(&mut self, read: Option<RegionId>) {
        let count = self.retired.extract_if(.., |(id, _)| Some(*id) != read).count();
        if count > 0 {
            self.arena.ours().unmapped.fetch_add(count as u64, Relaxed);
        }
    }

    /// A span of the peer's as this process names it.
    #[inline]
    pub(super) fn view(&self, span: Span) -> Result<View, LinkError> {
        let region = self.live.get(&span.region);
        let view = region.and_then(|region| region.view().part(span.offset, span.len));
        view.ok_or(LinkError::Protocol("it named memory outside its shared regions"))
    }
}
