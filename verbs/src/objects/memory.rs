use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex};
use std::{fmt, io};

use outrigger_core::memory::View;

use super::sys::ibv_access_flags as Flags;
use super::{ProtectionDomain, created, sys};
use crate::fork::{ForkGuard, Pins, whole_pages};
use crate::{abort_with_pinned_buffer, keeps_pinned_pages, lock};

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

    fn is_writable(&self) -> bool;
}

/// The addresses in `memory` that a NIC may be given. On an old kernel that leaves out the caller's
/// pages that also hold other data, since a [fork](crate::fork) would part them from the NIC's.
pub fn reach(memory: &dyn Pinned) -> Range<usize> {
    let bytes = addresses(memory.view());
    if memory.is_revocable() && !keeps_pinned_pages() { whole_pages(&bytes) } else { bytes }
}

fn addresses(view: View) -> Range<usize> {
    view.address.expose_provenance()..view.address.addr() + view.len()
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
    handle: Mutex<Option<(NonNull<sys::ibv_mr>, Option<ForkGuard>)>>,
    pub local_key: u32,
    pub remote_key: u32,
    domain: Arc<ProtectionDomain>,
    bytes: Range<usize>,
    /// `None` for a call's buffer, which nothing can keep from its owner.
    memory: Option<Arc<dyn Pinned>>,
}

// SAFETY: libibverbs lets any thread use the handle, and the mutex lets only one.
unsafe impl Send for MemoryRegion {}
// SAFETY: as above.
unsafe impl Sync for MemoryRegion {}

impl MemoryRegion {
    /// Registers the [`reach`] of `memory`.
    pub fn new(
        domain: &Arc<ProtectionDomain>,
        memory: &Arc<dyn Pinned>,
        rights: Rights,
    ) -> io::Result<Self> {
        // SAFETY: the result holds the memory, and has no end pages where a fork would need care.
        unsafe { Self::register(domain, reach(&**memory), Some(memory.clone()), rights) }
    }

    /// Registers a call's buffer.
    ///
    /// # Safety
    ///
    /// It must allow `rights` until the result is dropped. If they include writing, the CPU must
    /// leave it alone until then.
    pub unsafe fn of_buffer(
        domain: &Arc<ProtectionDomain>,
        buffer: View,
        rights: Rights,
    ) -> io::Result<Self> {
        // SAFETY: the caller's promise is the same.
        unsafe { Self::register(domain, addresses(buffer), None, rights) }
    }

    /// It asks for relaxed ordering, so its users must learn of data from completions, never by
    /// watching the bytes.
    ///
    /// # Safety
    ///
    /// As for [`MemoryRegion::of_buffer`], but the CPU may use whole pages.
    unsafe fn register(
        domain: &Arc<ProtectionDomain>,
        bytes: Range<usize>,
        memory: Option<Arc<dyn Pinned>>,
        rights: Rights,
    ) -> io::Result<Self> {
        let most = domain.device.most_region_bytes;
        if bytes.len() as u64 > most {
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
            let (pd, address) =
                (domain.handle.as_ptr(), ptr::with_exposed_provenance_mut(bytes.start));
            let is_callers = memory.as_ref().is_none_or(|it| it.is_revocable());
            let mut pins = is_callers.then(Pins::lock).flatten();
            // SAFETY: the caller answers for the memory until it is deregistered.
            unsafe {
                let iova = bytes.start as u64;
                let handle =
                    created(sys::ibv_reg_mr_iova2(pd, address, bytes.len(), iova, access))?;
                let guard = pins.as_mut().map(|it| it.add(bytes.clone(), rights != Rights::Read));
                io::Result::Ok((handle, guard))
            }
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
        let keys = handle.as_ref().map(|(it, _)| unsafe { (it.as_ref().lkey, it.as_ref().rkey) });
        let ((local_key, remote_key), handle) = (keys.unwrap_or_default(), Mutex::new(handle));
        Ok(Self { handle, local_key, remote_key, domain: domain.clone(), bytes, memory })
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
        let Some((region, _)) = *handle else { return true };
        let pins = Pins::lock();
        // SAFETY: the handle is live, and is forgotten if it is deregistered.
        let status = unsafe { sys::ibv_dereg_mr(region.as_ptr()) };
        if !device.has_destroyed(status) {
            return false;
        }
        // libibverbs has just let children have the pages, unless the device has failed. The library's
        // own regions are to be kept from them, and the caller's memory is not.
        let is_own = self.memory.as_ref().is_some_and(|memory| !memory.is_revocable());
        if pins.is_some() && (is_own || status != 0) {
            let advice = if is_own { libc::MADV_DONTFORK } else { libc::MADV_DOFORK };
            let start = self.bytes.start - self.bytes.start % rustix::param::page_size();
            // SAFETY: the advice changes no byte of this process's memory.
            unsafe {
                libc::madvise(ptr::without_provenance_mut(start), self.bytes.end - start, advice)
            };
        }
        drop(pins);
        *handle = None;
        true
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        if self.revoke() {
            return;
        }
        if self.memory.is_none() && !self.domain.device.is_inherited() {
            abort_with_pinned_buffer();
        }
        // The device may still write it, or in a child its addresses may mean something else.
        std::mem::forget(self.memory.take());
    }
}
