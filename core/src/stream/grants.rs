//! The windows of local memory that the peer may put frames into.

use alloc::vec::Vec;

use bytemuck::Zeroable;

use super::record::Target;
use crate::link::{Grant, LinkError};
use crate::memory::View;
use crate::wire::Le64;

const MOST_GRANTS: u64 = 1024;

#[derive(Debug, Default)]
pub struct Grants {
    /// A key is a serial number and an index here, so a revoked key never works again.
    windows: Vec<Option<(u64, View)>>,
    vacant: Vec<usize>,
    serial: u64,
}

impl Grants {
    pub fn expose(&mut self, window: View) -> Option<Grant> {
        let index = self.vacant.pop().unwrap_or(self.windows.len());
        if index == MOST_GRANTS as usize {
            return None;
        } else if index == self.windows.len() {
            self.windows.push(None);
        }
        self.serial += 1;
        let key = self.serial * MOST_GRANTS + index as u64;
        self.windows[index] = Some((key, window));
        let mut grant = Grant { len: Le64::new(window.span.len), ..Grant::zeroed() };
        grant.token[..8].copy_from_slice(&key.to_le_bytes());
        Some(grant)
    }

    pub fn revoke(&mut self, grant: &Grant) {
        if let Some((index, _)) = self.find(key_of(grant)) {
            self.windows[index] = None;
            self.vacant.push(index);
        }
    }

    /// The `len` bytes at `target`, if the peer may write them now.
    pub fn resolve(&self, target: Target, len: usize) -> Result<View, LinkError> {
        let (_, window) =
            self.find(target.key).ok_or(LinkError::Protocol("a put names no open window"))?;
        window.part(target.offset, len as u64).ok_or(OUTSIDE)
    }

    fn find(&self, key: u64) -> Option<(usize, View)> {
        let index = (key % MOST_GRANTS) as usize;
        let (granted, window) = (*self.windows.get(index)?)?;
        (granted == key).then_some((index, window))
    }
}

const OUTSIDE: LinkError = LinkError::Protocol("a put reaches outside its window");

/// How to name `len` bytes at `offset` in a window of the peer's.
pub(super) fn aim(grant: &Grant, offset: u64, len: u64) -> Result<Target, LinkError> {
    let fits = offset.checked_add(len).is_some_and(|end| end <= grant.len.get());
    fits.then_some(Target { key: key_of(grant), offset }).ok_or(OUTSIDE)
}

fn key_of(grant: &Grant) -> u64 {
    bytemuck::pod_read_unaligned::<Le64>(&grant.token[..8]).get()
}
