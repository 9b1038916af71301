//! The windows that an end has opened. They are listed in shared memory, so that the peer can
//! refuse a revoked or mangled remote key before it writes.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use outrigger_core::link::{Access, LinkError, RemoteKey};
use outrigger_core::memory::{RegionId, Span};
use outrigger_core::wire::Le64;
use slab::Slab;

use super::arena::Arena;
use crate::memory::Exporter;

/// The most remote keys that one end has open at once.
pub(super) const MAX_REMOTE_KEYS: usize = 1024;

/// Set in the serial of a remote key that is retracted and not yet revoked.
const RETRACTED: u64 = 1 << 63;

#[derive(Debug)]
#[repr(C)]
pub(super) struct Entry {
    /// Never used twice. Odd if the peer may write, and 0 if the entry is free.
    serial: AtomicU64,
    region: AtomicU64,
    offset: AtomicU64,
    len: AtomicU64,
}

#[derive(Debug)]
struct Open {
    remote_key: RemoteKey,
    access: Access,
    /// Whether the window is ordinary memory, which the peer reaches by [attaching](super::attach).
    is_private: bool,
    /// The third process that owns a writable window. It must not reuse it while this is open.
    exporter: Option<Arc<dyn Exporter>>,
}

#[derive(Debug)]
pub(super) struct RemoteKeys {
    arena: Arc<Arena>,
    /// By the index of their entry.
    open: Slab<Open>,
    /// How many entries have pages behind them.
    backed: usize,
    last_serial: u64,
}

impl RemoteKeys {
    pub(super) fn new(arena: Arc<Arena>) -> Self {
        // A random start keeps a remote key of one link from being valid on another.
        let last_serial = RandomState::new().hash_one(()) >> 3;
        Self { arena, open: Slab::new(), backed: 0, last_serial }
    }

    /// Opens `window`, unless the table is full.
    pub(super) fn open(
        &mut self,
        window: Span,
        access: Access,
        exporter: Option<&Arc<dyn Exporter>>,
    ) -> Result<Option<RemoteKey>, LinkError> {
        let index = self.open.vacant_key();
        let Some(entry) = self.arena.our_remote_keys().get(index) else { return Ok(None) };
        if index == self.backed {
            self.arena.back(std::ptr::from_ref(entry).cast(), size_of::<Entry>())?;
            self.backed += 1;
        }
        let exporter = exporter.filter(|_| access == Access::Write).cloned();
        if let Some(exporter) = &exporter {
            exporter.passed_on().fetch_add(1, Relaxed);
        }
        self.last_serial += 1;
        let serial = self.last_serial << 1 | u64::from(access == Access::Write);
        entry.region.store(window.region.0, Relaxed);
        entry.offset.store(window.offset, Relaxed);
        entry.len.store(window.len, Relaxed);
        entry.serial.store(serial, Release);
        let remote_key = remote_key_of(index, serial, window.len);
        let is_private = window.region == RegionId::PRIVATE;
        self.open.insert(Open { remote_key, access, is_private, exporter });
        Ok(Some(remote_key))
    }

    pub(super) fn revoke(&mut self, remote_key: &RemoteKey) {
        let index = index_of(remote_key);
        if self.open.get(index).is_some_and(|open| open.remote_key == *remote_key) {
            self.close(index);
        }
    }

    /// Marks the remote key as retracted. Returns false if the peer has mapped its window to write it,
    /// since the peer could be stopped between its check and its write.
    pub(super) fn retract(&mut self, remote_key: &RemoteKey) -> bool {
        let index = index_of(remote_key);
        let open = self.open.get(index);
        let Some(open) = open.filter(|open| open.remote_key == *remote_key) else { return true };
        self.arena.our_remote_keys()[index].serial.fetch_or(RETRACTED, Relaxed);
        // A reader that sees the window reused must also see the mark.
        fence(Release);
        open.access == Access::Read || open.is_private
    }

    /// The keys by which the peer may write ordinary memory.
    pub(super) fn attached_writable(&self) -> Vec<RemoteKey> {
        let open = self.open.iter().map(|(_, open)| open.remote_key);
        open.filter(|key| self.is_attached_writable(key)).collect()
    }

    pub(super) fn is_attached_writable(&self, remote_key: &RemoteKey) -> bool {
        let open = self.open.get(index_of(remote_key)).filter(|it| it.remote_key == *remote_key);
        open.is_some_and(|it| it.is_private && it.access == Access::Write)
    }

    pub(super) fn revoke_all(&mut self) {
        (0..self.backed).for_each(|index| self.close(index));
    }

    /// Whether the peer may write some window through a mapping.
    pub(super) fn any_writable(&self) -> bool {
        self.open.iter().any(|(_, open)| open.access == Access::Write && !open.is_private)
    }

    /// Whether the peer has let some third process write this end's memory.
    pub(super) fn are_passed_on(&self) -> bool {
        self.arena.theirs().passed_on.load(Acquire) != 0
    }

    /// The window that a remote key of the peer's names, by the peer's region id.
    pub(super) fn resolve(&self, remote_key: &RemoteKey) -> Result<(Span, Access), LinkError> {
        let refused = LinkError::Protocol("a remote key is unknown or revoked");
        let index = index_of(remote_key);
        let entry = self.arena.their_remote_keys().get(index).ok_or(refused)?;
        let serial = entry.serial.load(Acquire);
        let [region, offset, len] =
            [&entry.region, &entry.offset, &entry.len].map(|word| word.load(Relaxed));
        if serial == 0 || *remote_key != remote_key_of(index, serial & !RETRACTED, len) {
            return Err(refused);
        } else if serial & RETRACTED != 0 {
            return Err(LinkError::Withdrawn);
        }
        let access = if serial & 1 == 1 { Access::Write } else { Access::Read };
        Ok((Span { region: RegionId(region), offset, len }, access))
    }

    fn close(&mut self, index: usize) {
        let Some(open) = self.open.try_remove(index) else { return };
        self.arena.our_remote_keys()[index].serial.store(0, Relaxed);
        if let Some(exporter) = open.exporter {
            exporter.passed_on().fetch_sub(1, Release);
        }
    }
}

fn remote_key_of(index: usize, serial: u64, len: u64) -> RemoteKey {
    RemoteKey { len: Le64::new(len), token: bytemuck::cast([index as u64, serial, 0, 0, 0, 0]) }
}

fn index_of(remote_key: &RemoteKey) -> usize {
    bytemuck::cast::<_, [u64; 6]>(remote_key.token)[0] as usize
}
