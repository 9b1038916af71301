//! The memory that the caller has allocated from the pool or registered, found by address.
//!
//! This is no cache: a range is here exactly from the caller's request until its release.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once, PoisonError, RwLock, RwLockWriteGuard};

use outrigger::{Buffer, DataType, Foreign, Registration, Result};

use crate::pointers::result;
use crate::status::{invalid, outrigger_status_t, shielded};

/// By first address. No two overlap.
static KNOWN: RwLock<BTreeMap<usize, Arc<Known>>> = RwLock::new(BTreeMap::new());

/// Each call and request that uses it holds it.
pub(crate) struct Known {
    range: Range<usize>,
    source: Source,
    is_quarantined: AtomicBool,
}

enum Source {
    Pool(Arc<Buffer<u8>>),
    Registered(Arc<Registration>),
}

/// One buffer of a call.
pub(crate) struct Operand {
    pub(crate) data: Foreign,
    pub(crate) within: Option<Arc<Known>>,
}

/// Allocates `bytes` of zeroed pool memory, aligned to 64 bytes. Peers on the same host, NICs and DPUs
/// reach any part of it in place, in every communicator. For 0 bytes, the address is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_mem_alloc(
    bytes: usize,
    address: *mut *mut c_void,
) -> outrigger_status_t {
    shielded(|| {
        // SAFETY: the pointer is null or valid.
        let address = unsafe { result(address, "address", std::ptr::null_mut()) }?;
        if bytes > 0 {
            let mut buffer = Buffer::<u8>::zeroed(bytes)?;
            let first = buffer.as_mut_ptr();
            enter(first, bytes, Source::Pool(Arc::new(buffer)))?;
            *address = first.cast();
        }
        Ok(())
    })
}

/// Frees pool memory that no request uses. Null does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn outrigger_mem_free(address: *mut c_void) -> outrigger_status_t {
    shielded(|| if address.is_null() { Ok(()) } else { remove(address, true).map(drop) })
}

/// Registers the caller's own memory, so that a NIC, or a DPU over RDMA, reaches any part of it in
/// place, in every communicator. It must stay writable, and keep its pages, until it is deregistered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_mem_register(
    address: *mut c_void,
    bytes: usize,
) -> outrigger_status_t {
    shielded(|| {
        // SAFETY: the caller keeps the memory until it is deregistered.
        let registration = unsafe { Registration::new(address.cast(), bytes, ()) }?;
        enter(address.cast(), bytes, Source::Registered(Arc::new(registration)))
    })
}

/// Ends a registration that no request uses. On success no device can reach the memory any more.
#[unsafe(no_mangle)]
pub extern "C" fn outrigger_mem_deregister(address: *mut c_void) -> outrigger_status_t {
    shielded(|| match remove(address, false)? {
        Source::Registered(it) => Arc::into_inner(it).map_or(Ok(()), Registration::end),
        Source::Pool(_) => Ok(()),
    })
}

/// Has each `fork` wait for the table, which a child would otherwise find locked for ever.
pub(crate) fn guard_forks() {
    type Guard = RwLockWriteGuard<'static, BTreeMap<usize, Arc<Known>>>;
    thread_local!(static HELD: Cell<Option<Guard>> = const { Cell::new(None) });
    extern "C" fn take() {
        _ = HELD.try_with(|held| held.set(KNOWN.write().ok()));
    }
    extern "C" fn release() {
        _ = HELD.try_with(Cell::take);
    }
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        // SAFETY: the handlers are plain functions, and the child's only unlocks.
        _ = unsafe { libc::pthread_atfork(Some(take), Some(release), Some(release)) }
    });
}

impl Known {
    /// Keeps later calls off a block that another process may still write.
    pub(crate) fn quarantine(&self) {
        self.is_quarantined.store(true, Ordering::Relaxed);
    }

    pub(crate) fn check(&self, name: &str) -> Result<()> {
        match self.is_quarantined.load(Ordering::Relaxed) {
            true => Err(invalid(format_args!(
                "{name} is in memory that a failed call quarantined, since a peer may still write it"
            ))),
            false => Ok(()),
        }
    }
}

impl Operand {
    /// `count` elements at `address`, which the caller calls `name`.
    ///
    /// # Safety
    ///
    /// They must be valid, and left to the library, while a call has them.
    #[inline]
    pub(crate) unsafe fn new(
        address: *mut u8,
        count: usize,
        dtype: DataType,
        name: &str,
    ) -> Result<Self> {
        let range = byte_range(address, count, dtype, name)?;
        let within = if range.is_empty() { None } else { holder(&range, name)? };
        // SAFETY: the caller's promise is the same, and `Buffer` is never borrowed as a slice again.
        let data = unsafe {
            match within.as_ref().map(|known| &known.source) {
                Some(Source::Pool(it)) => Foreign::pooled(address, count, dtype, Arc::clone(it)),
                Some(Source::Registered(it)) => {
                    Foreign::registered(address, count, dtype, Arc::clone(it))
                }
                None => Foreign::new(address, count, dtype, ()),
            }
        }?;
        Ok(Self { data, within })
    }
}

/// The addresses of `count` elements, if memory could hold them.
#[inline]
pub(crate) fn byte_range(
    address: *const u8,
    count: usize,
    dtype: DataType,
    name: &str,
) -> Result<Range<usize>> {
    if address.is_null() && count > 0 {
        return Err(invalid(format_args!("{name} is null, and {name}_count is {count}")));
    }
    let end = count.checked_mul(dtype.size()).and_then(|bytes| address.addr().checked_add(bytes));
    let end = end.filter(|&end| isize::try_from(end).is_ok());
    let overflow = || invalid(format_args!("{name}_count of {count} overflows the address space"));
    Ok(address.addr()..end.ok_or_else(overflow)?)
}

pub(crate) fn overlap(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start.max(other.start) < one.end.min(other.end)
}

/// What holds all of `range`. Memory that is only partly registered counts as ordinary memory.
#[inline]
fn holder(range: &Range<usize>, name: &str) -> Result<Option<Arc<Known>>> {
    let table = KNOWN.read().unwrap_or_else(PoisonError::into_inner);
    let below = table.range(..=range.start).next_back().map(|(_, known)| known);
    let Some(known) = below.filter(|known| range.start < known.range.end) else { return Ok(None) };
    known.check(name)?;
    match (range.end.saturating_sub(known.range.end), &known.source) {
        (0, _) => Ok(Some(Arc::clone(known))),
        (_, Source::Registered(_)) => Ok(None),
        (excess, Source::Pool(_)) => {
            Err(invalid(format_args!("{name} ends {excess} bytes past its allocation")))
        }
    }
}

fn enter(first: *mut u8, bytes: usize, source: Source) -> Result<()> {
    let range = first.addr()..first.addr() + bytes;
    let mut table = KNOWN.write().unwrap_or_else(PoisonError::into_inner);
    let below = table.range(..range.end).next_back().map(|(_, known)| known);
    if let Some(other) = below.filter(|other| overlap(&other.range, &range)) {
        let (start, len) = (other.range.start, other.range.len());
        let kind = if matches!(other.source, Source::Pool(_)) { "pool" } else { "registered" };
        return Err(invalid(format_args!(
            "{bytes} bytes at {first:p} overlap {len} bytes of {kind} memory at {start:#x}"
        )));
    }
    table.insert(range.start, Arc::new(Known { range, source, is_quarantined: false.into() }));
    Ok(())
}

fn remove(address: *mut c_void, is_pool: bool) -> Result<Source> {
    let mut table = KNOWN.write().unwrap_or_else(PoisonError::into_inner);
    let is_right = |known: &Arc<Known>| matches!(known.source, Source::Pool(_)) == is_pool;
    let found = table.get(&address.addr()).is_some_and(is_right);
    let Some(known) = found.then(|| table.remove(&address.addr())).flatten() else {
        let kind = if is_pool { "an allocation from the pool" } else { "a registration" };
        return Err(invalid(format_args!("{address:p} is not the start of {kind}")));
    };
    Arc::try_unwrap(known).map(|known| known.source).map_err(|known| {
        table.insert(address.addr(), known);
        invalid(format_args!("the memory at {address:p} is in use; destroy its requests first"))
    })
}
