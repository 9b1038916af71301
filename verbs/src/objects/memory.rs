use std::ptr::NonNull;
use std::sync::{Arc, Mutex};
use std::{fmt, io};

use outrigger_core::memory::View;

use super::sys::ibv_access_flags as Flags;
use super::{ProtectionDomain, created, sys};
use crate::mutex::lock;

/// A whole region, which stays mapped while this is held.
///
/// # Safety
///
/// [`Pinned::view`] must always name the same memory, readable and, if it says so, writable for the
/// life of `self` or, if it is revocable, until every [`MemoryRegion`] of it has been revoked.
pub unsafe trait Pinned: fmt::Debug + Send + Sync {
    fn view(&self) -> View;

    /// Whether its owner has finished with it.
    fn is_retired(&self) -> bool;

    /// Whether its owner may take it back as soon as no call uses it, whoever still holds this.
    fn is_revocable(&self) -> bool;

    fn is_writable(&self) -> bool {
        true
    }
}

/// What a peer that holds the key may do. The local NIC may read, and write too unless the peer
/// may only read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rights {
    None,
    Read,
    Write,
    ReadWrite,
}

/// Memory that a device has pinned and can reach.
#[derive(Debug)]
pub struct MemoryRegion {
    /// `None` once it is revoked.
    handle: Mutex<Option<NonNull<sys::ibv_mr>>>,
    pub local_key: u32,
    pub remote_key: u32,
    domain: Arc<ProtectionDomain>,
    memory: Arc<dyn Pinned>,
}

// SAFETY: libibverbs lets any thread use the handle, and the mutex lets only one.
unsafe impl Send for MemoryRegion {}
// SAFETY: as above.
unsafe impl Sync for MemoryRegion {}

impl MemoryRegion {
    /// Registers all of `memory`, with relaxed ordering where the device has it. Its users must
    /// therefore learn of data from completions, never by watching the bytes.
    pub fn new(
        domain: &Arc<ProtectionDomain>,
        memory: &Arc<dyn Pinned>,
        rights: Rights,
    ) -> io::Result<Self> {
        let view = memory.view();
        let most = domain.device.most_region_bytes;
        if view.span.len > most {
            return Err(io::Error::other(format!("it takes at most {most} bytes in one piece")));
        }
        let (read, write) = (Flags::IBV_ACCESS_REMOTE_READ, Flags::IBV_ACCESS_REMOTE_WRITE);
        let Flags(access) = match rights {
            Rights::None => Flags::IBV_ACCESS_LOCAL_WRITE,
            Rights::Read => read,
            Rights::Write => Flags::IBV_ACCESS_LOCAL_WRITE | write,
            Rights::ReadWrite => Flags::IBV_ACCESS_LOCAL_WRITE | write | read,
        };
        let register = |access| {
            let (pd, address) = (domain.handle.as_ptr(), view.address);
            // SAFETY: the memory stays mapped until it is deregistered, since the result holds it.
            created(unsafe {
                sys::ibv_reg_mr_iova2(pd, address.cast(), view.len(), address as u64, access)
            })
        };
        // A device without relaxed ordering ignores the flag, but an old library refuses it.
        let handle =
            register(access | Flags::IBV_ACCESS_RELAXED_ORDERING.0).or_else(|_| register(access));
        let handle = match handle {
            // No lane is left that would use the keys, and the other rails must go on.
            Err(_) if domain.device.turns_out_failed() => None,
            handle => Some(handle?),
        };
        // SAFETY: the handle is live.
        let keys = handle.map(|it| unsafe { (it.as_ref().lkey, it.as_ref().rkey) });
        let ((local_key, remote_key), handle) = (keys.unwrap_or_default(), Mutex::new(handle));
        Ok(Self { handle, local_key, remote_key, domain: domain.clone(), memory: memory.clone() })
    }

    /// Whether the device still takes its keys.
    pub fn is_live(&self) -> bool {
        lock(&self.handle).is_some()
    }

    /// Deregisters it, so that the device refuses its keys. Returns true once the device has let go.
    pub fn revoke(&self) -> bool {
        let device = &self.domain.device;
        if device.is_inherited() {
            return false;
        }
        let mut handle = lock(&self.handle);
        // SAFETY: the handle is live, and is forgotten if it is deregistered.
        let ended =
            handle.take_if(|it| device.has_destroyed(unsafe { sys::ibv_dereg_mr(it.as_ptr()) }));
        if ended.is_some() && !crate::keeps_pinned_pages() {
            // libibverbs has just let children have the region, which its owner keeps from them.
            let view = self.memory.view();
            // SAFETY: the advice changes no byte of this process's memory.
            unsafe { libc::madvise(view.address.cast(), view.len(), libc::MADV_DONTFORK) };
        }
        handle.is_none()
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        if !self.revoke() {
            // The device may still write it, or in a child its addresses may mean something else.
            std::mem::forget(self.memory.clone());
        }
    }
}
