//! The windows of local memory that the peer may put frames into.

use bytemuck::Zeroable;
use slab::Slab;

use super::raw::Writable;
use super::record::Target;
use crate::link::{LinkError, RemoteKey};
use crate::wire::Le64;

const MOST_REMOTE_KEYS: u64 = 1024;

#[derive(Clone, Copy, Debug)]
struct Window {
    key: u64,
    memory: Writable,
    is_retracted: bool,
}

#[derive(Debug, Default)]
pub struct RemoteKeys {
    /// A key is a serial number and an index here, so a revoked key never works again.
    windows: Slab<Window>,
    serial: u64,
}

impl RemoteKeys {
    pub(super) fn expose(&mut self, window: Writable) -> Option<RemoteKey> {
        let index = Some(self.windows.vacant_key() as u64).filter(|&it| it < MOST_REMOTE_KEYS)?;
        self.serial += 1;
        let key = self.serial * MOST_REMOTE_KEYS + index;
        self.windows.insert(Window { key, memory: window, is_retracted: false });
        let mut remote_key = RemoteKey { len: Le64::new(window.span.len), ..RemoteKey::zeroed() };
        remote_key.token[..8].copy_from_slice(&key.to_le_bytes());
        Some(remote_key)
    }

    pub fn revoke(&mut self, remote_key: &RemoteKey) {
        if let Some(index) = self.find(key_of(remote_key)) {
            self.windows.remove(index);
        }
    }

    /// Keeps later puts by `remote_key` out of its window.
    pub(super) fn retract(&mut self, remote_key: &RemoteKey) {
        if let Some(index) = self.find(key_of(remote_key)) {
            self.windows[index].is_retracted = true;
        }
    }

    /// The `len` bytes at `target`, if the peer may write them now.
    pub(super) fn resolve(&self, target: Target, len: usize) -> Result<Writable, LinkError> {
        let index =
            self.find(target.key).ok_or(LinkError::Protocol("a put names no open window"))?;
        let window = self.windows[index];
        let part = window.memory.part(target.offset, len).ok_or(OUTSIDE)?;
        if window.is_retracted { Err(LinkError::Withdrawn) } else { Ok(part) }
    }

    fn find(&self, key: u64) -> Option<usize> {
        let index = (key % MOST_REMOTE_KEYS) as usize;
        (self.windows.get(index)?.key == key).then_some(index)
    }
}

const OUTSIDE: LinkError = LinkError::Protocol("a put reaches outside its window");

/// How to name `len` bytes at `offset` in a window of the peer's.
pub(super) fn target(remote_key: &RemoteKey, offset: u64, len: u64) -> Result<Target, LinkError> {
    let fits = offset.checked_add(len).is_some_and(|end| end <= remote_key.len.get());
    fits.then_some(Target { key: key_of(remote_key), offset }).ok_or(OUTSIDE)
}

pub(super) fn key_of(remote_key: &RemoteKey) -> u64 {
    bytemuck::pod_read_unaligned::<Le64>(&remote_key.token[..8]).get()
}
