//! Registered memory into which a payload is copied if the NIC cannot reach it where it is.
//!
//! A payload stays until the peer's NIC has it, which for a stopped peer may be never. So links that
//! hold some already get only the first half of the pool. The other half is for links that hold
//! none, in the order that they asked. If even that is all held, the pool grows by a slab each
//! time that the first in line has waited [`STAGING_WAIT`].

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outrigger_core::timing;

use crate::Result;
use crate::link::domain::Domain;
use crate::link::format::Location;
use crate::link::regions::Memory;
use crate::objects::{MemoryRegion, Pinned, Rights};

pub(super) const STAGING_WAIT: Duration = Duration::from_nanos(timing::STAGING_WAIT);
/// A slab is one segment, or this if that is more.
const LEAST_SLAB_BYTES: usize = 64 << 10;
/// A slab is shared out in this many blocks.
const BLOCKS: usize = u64::BITS as usize;

/// Room for one payload. It must be given back to the pool.
#[derive(Debug)]
pub(super) struct Staged {
    slab: usize,
    blocks: u64,
}

/// A link that asks for room.
#[derive(Clone, Copy, Debug)]
pub(super) struct Requester<'a> {
    pub(super) link: usize,
    pub(super) segment_bytes: usize,
    /// One for each of its rails.
    pub(super) domains: &'a [Arc<Domain>],
    pub(super) holds_some: bool,
}

#[derive(Debug)]
struct Slab {
    memory: Arc<dyn Pinned>,
    block_bytes: usize,
    /// A bit for each block that is in use.
    used: u64,
    regions: Vec<(Arc<Domain>, Arc<MemoryRegion>)>,
}

#[derive(Debug)]
pub(super) struct Staging {
    memory: &'static dyn Memory,
    slabs: Vec<Slab>,
    limit_bytes: usize,
    pub(super) bytes: usize,
    used_bytes: usize,
    waiters: VecDeque<usize>,
    /// When the first of the waiters became the first.
    first_since: Option<Instant>,
    has_warned: bool,
}

impl Staging {
    pub(super) fn new(memory: &'static dyn Memory, limit_bytes: usize) -> Self {
        Self {
            memory,
            slabs: Vec::new(),
            limit_bytes,
            bytes: 0,
            used_bytes: 0,
            waiters: VecDeque::new(),
            first_since: None,
            has_warned: false,
        }
    }

    pub(super) fn first_waiter(&self) -> Option<usize> {
        self.waiters.front().copied()
    }

    /// Makes sure of one slab that a new link can use, so that it can send whatever fails later.
    pub(super) fn provide(&mut self, requester: Requester<'_>) -> Result<()> {
        let fits = |slab: &&mut Slab| slab.block_bytes * BLOCKS >= requester.segment_bytes;
        match self.slabs.iter_mut().find(fits) {
            Some(slab) => slab.locate(0, requester.domains).map(drop),
            None => self.grow(requester),
        }
    }

    /// Room for `len` bytes, and its keys. A link that gets none and holds none is put in line.
    #[inline]
    pub(super) fn take(
        &mut self,
        requester: Requester<'_>,
        len: usize,
        now: impl Fn() -> Instant,
    ) -> Option<(Staged, Location)> {
        let Requester { link, holds_some, segment_bytes, .. } = requester;
        let is_plentiful = self.used_bytes + len <= self.limit_bytes / 2;
        if holds_some && !is_plentiful {
            return None;
        }
        let waited = self.first_since.map(|since| now() - since).unwrap_or_default();
        if waited >= 2 * STAGING_WAIT && self.first_waiter() != Some(link) {
            // The first in line would have asked again by now if it still wanted room.
            self.waiters.pop_front();
            self.first_since = (!self.waiters.is_empty()).then(&now);
        }
        let is_first = self.first_waiter().is_none_or(|first| first == link);
        if is_plentiful || is_first {
            let is_overdue =
                is_first && self.first_since.is_some_and(|it| now() - it >= STAGING_WAIT);
            let may_grow = is_overdue || self.bytes + slab_bytes(segment_bytes) <= self.limit_bytes;
            let found = self.find(requester, len).or_else(|| {
                may_grow.then(|| self.try_to_grow(requester))?;
                self.find(requester, len)
            });
            if found.is_some() {
                self.leave(link, now);
                return found;
            }
        }
        if !holds_some && !self.waiters.contains(&link) {
            self.waiters.push_back(link);
            self.first_since.get_or_insert_with(now);
        }
        None
    }

    #[inline]
    pub(super) fn give_back(&mut self, staged: &Staged) {
        let slab = &mut self.slabs[staged.slab];
        slab.used &= !staged.blocks;
        self.used_bytes -= staged.blocks.count_ones() as usize * slab.block_bytes;
    }

    #[inline]
    pub(super) fn leave(&mut self, link: usize, now: impl Fn() -> Instant) {
        let Some(index) = self.waiters.iter().position(|&waiter| waiter == link) else { return };
        self.waiters.remove(index);
        if index == 0 {
            self.first_since = (!self.waiters.is_empty()).then(now);
        }
    }

    /// The lowest room that fits, which keeps later slabs whole and the memory in cache.
    fn find(&mut self, requester: Requester<'_>, len: usize) -> Option<(Staged, Location)> {
        self.slabs.iter_mut().enumerate().find_map(|(index, slab)| {
            let count = len.div_ceil(slab.block_bytes).next_power_of_two();
            let run = u64::MAX >> BLOCKS.checked_sub(count)?;
            let first = (0..BLOCKS).step_by(count).find(|first| slab.used & (run << first) == 0)?;
            let location = slab.locate(first, requester.domains).ok()?;
            slab.used |= run << first;
            self.used_bytes += count * slab.block_bytes;
            Some((Staged { slab: index, blocks: run << first }, location))
        })
    }

    #[cold]
    fn try_to_grow(&mut self, requester: Requester<'_>) {
        if let Err(error) = self.grow(requester) {
            self.limit_bytes = self.limit_bytes.min(self.bytes);
            if !std::mem::replace(&mut self.has_warned, true) {
                tracing::warn!("sends may have to wait for staging memory: {error}");
            }
        }
    }

    fn grow(&mut self, requester: Requester<'_>) -> Result<()> {
        let bytes = slab_bytes(requester.segment_bytes);
        let numa_node = requester.domains.first().and_then(|domain| domain.numa_node);
        let memory = self.memory.allocate(bytes, numa_node)?;
        let mut slab = Slab { memory, block_bytes: bytes / BLOCKS, used: 0, regions: Vec::new() };
        slab.locate(0, requester.domains)?;
        self.slabs.push(slab);
        self.bytes += bytes;
        Ok(())
    }
}

fn slab_bytes(segment_bytes: usize) -> usize {
    segment_bytes.max(LEAST_SLAB_BYTES)
}

impl Slab {
    /// Where a block is for each of `domains`. The slab is registered in those that are new to it.
    fn locate(&mut self, block: usize, domains: &[Arc<Domain>]) -> Result<Location> {
        let address = self.memory.view().address.expose_provenance() + block * self.block_bytes;
        let mut location = Location { address: address as u64, ..Location::default() };
        for (key, domain) in location.keys.iter_mut().zip(domains) {
            let known = self.regions.iter().position(|(known, _)| Arc::ptr_eq(known, domain));
            let index = known.unwrap_or(self.regions.len());
            if known.is_none() {
                let region = domain.register(&self.memory, Rights::None)?;
                self.regions.push((Arc::clone(domain), region));
            }
            *key = self.regions[index].1.local_key;
        }
        Ok(location)
    }
}

#[cfg(test)]
mod tests;
