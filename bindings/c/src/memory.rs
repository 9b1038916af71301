//! The memory that the caller has allocated from the pool or registered, found by address.
//!
//! This is no cache: a range is here exactly from the caller's request until its release.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Once, PoisonError, RwLock, RwLockWriteGuard};

use outrigger::{DataType, Error, Registration, Result};
use outrigger_core::memory::{RegionId, Span, View};
use outrigger_fabric::memory::{self, Block};

use crate::pointers::result;
use crate::status::{invalid, outrigger_status_t, shielded};

/// By first address. No two overlap.
static KNOWN: RwLock<BTreeMap<usize, Arc<Known>>> = RwLock::new(BTreeMap::new());

/// No address outside these has ever been in the table, so a call on the stack or on a small
/// allocation is mostly spared the lock.
static LOWEST: AtomicUsize = AtomicUsize::new(usize::MAX);
static HIGHEST: AtomicUsize = AtomicUsize::new(0);

/// Counts the releases and quarantines, after which a range must be looked up again.
static CHANGES: AtomicUsize = AtomicUsize::new(0);

/// A buffer up to this size gains less from lying in a region than it costs to hold that region.
const MOST_UNHELD_BYTES: usize = 1024;

/// Each call and request that uses it holds it, but for a small blocking call.
pub(crate) struct Known {
    range: Range<usize>,
    source: Source,
    is_quarantined: AtomicBool,
}

enum Source {
    Pool(Block),
    Registered(Registration),
}

impl Source {
    /// It is not kept, since a forked child's is another.
    #[inline]
    fn view(&self) -> View {
        match self {
            Self::Pool(block) => block.view(),
            Self::Registered(registration) => registration.view(),
        }
    }
}

/// What holds a call's input and its output. It must be kept for as long as the call has them.
pub(crate) type Holders = [Option<Arc<Known>>; 2];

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
            let block = memory::allocate(bytes)?;
            let first = block.view().address;
            enter(Source::Pool(block))?;
            *address = first.cast();
        }
        Ok(())
    })
}

/// Frees pool memory that no call or request uses. Null does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn outrigger_mem_free(address: *mut c_void) -> outrigger_status_t {
    shielded(|| {
        if !address.is_null()
            && let Known { source: Source::Pool(block), is_quarantined, .. } =
                remove(address, true)?
            && is_quarantined.into_inner()
        {
            std::mem::forget(block);
        }
        Ok(())
    })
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
        enter(Source::Registered(registration))
    })
}

/// Ends a registration that no call or request uses. On success no device can reach the memory.
#[unsafe(no_mangle)]
pub extern "C" fn outrigger_mem_deregister(address: *mut c_void) -> outrigger_status_t {
    shielded(|| match remove(address, false)?.source {
        Source::Registered(registration) => registration.end(),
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
        CHANGES.fetch_add(1, Ordering::Release);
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

/// The memory at `range` as a call names it, and whether a peer may be let in to write it. What holds
/// it goes into `holders`, at `side`: 0 for `src`, and 1 for `dst`. A small buffer of a call that
/// `blocks_on_host` is only checked, and then goes as ordinary memory.
#[inline(always)]
pub(crate) fn locate(
    range: Range<usize>,
    holders: &mut Holders,
    side: usize,
    blocks_on_host: impl FnOnce() -> bool,
) -> Result<(Span, bool)> {
    let (start, len) = (range.start as u64, range.len() as u64);
    let may_be_known = range.start >= LOWEST.load(Ordering::Relaxed)
        && range.start < HIGHEST.load(Ordering::Relaxed);
    if may_be_known && range.len() <= MOST_UNHELD_BYTES && blocks_on_host() {
        check_small(range, side)?;
    } else if may_be_known
        && len > 0
        && let Some(known) = holder(range, ["src", "dst"][side])?
    {
        let Known { range, source, .. } = &**holders[side].insert(known);
        let whole = source.view().span;
        let is_shared = matches!(source, Source::Pool(_)) && whole.region != RegionId::PRIVATE;
        let offset = whole.offset + (start - range.start as u64);
        return Ok((Span { offset, len, ..whole }, is_shared));
    }
    Ok((Span { region: RegionId::PRIVATE, offset: start, len }, false))
}

/// The addresses of `count` elements, if memory could hold them.
#[inline(always)]
pub(crate) fn byte_range(
    address: *const c_void,
    count: usize,
    dtype: DataType,
    name: &str,
) -> Result<Range<usize>> {
    #[cold]
    fn unfit(is_null: bool, count: usize, name: &str) -> Error {
        match is_null {
            true => invalid(format_args!("{name} is null, and {name}_count is {count}")),
            false => invalid(format_args!("{name}_count of {count} overflows the address space")),
        }
    }
    let start = address.expose_provenance();
    match count.checked_mul(dtype.size()).and_then(|bytes| start.checked_add(bytes)) {
        Some(end) if isize::try_from(end).is_ok() && (start != 0 || count == 0) => Ok(start..end),
        _ => Err(unfit(start == 0, count, name)),
    }
}

#[inline]
pub(crate) fn overlap(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start.max(other.start) < one.end.min(other.end)
}

/// Refuses what [`holder`] would. A thread remembers the last good memory of each `side`, since the table's
/// lock and the count of holders would be a tenth of such a call's time.
fn check_small(range: Range<usize>, side: usize) -> Result<()> {
    thread_local!(static GOOD: [Cell<[usize; 3]>; 2] = const { [const { Cell::new([0; 3]) }; 2] });
    let changes = CHANGES.load(Ordering::Acquire);
    GOOD.with(|good| {
        let [start, end, found_at] = good[side].get();
        let is_good = found_at == changes && start <= range.start && range.end <= end;
        if !is_good
            && !range.is_empty()
            && let Some(known) = holder(range, ["src", "dst"][side])?
        {
            good[side].set([known.range.start, known.range.end, changes]);
        }
        Ok(())
    })
}

/// What holds all of `range`. Memory that is only partly registered counts as ordinary memory.
fn holder(range: Range<usize>, name: &str) -> Result<Option<Arc<Known>>> {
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

fn enter(source: Source) -> Result<()> {
    let (first, bytes) = (source.view().address, source.view().len());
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
    // Whoever is told of the memory is thereby also ordered after these.
    LOWEST.fetch_min(range.start, Ordering::Relaxed);
    HIGHEST.fetch_max(range.end, Ordering::Relaxed);
    let known = Known { range, source, is_quarantined: false.into() };
    table.insert(first.addr(), Arc::new(known));
    Ok(())
}

fn remove(address: *mut c_void, is_pool: bool) -> Result<Known> {
    let mut table = KNOWN.write().unwrap_or_else(PoisonError::into_inner);
    let is_right = |known: &Arc<Known>| matches!(known.source, Source::Pool(_)) == is_pool;
    let found = table.get(&address.addr()).is_some_and(is_right);
    let Some(known) = found.then(|| table.remove(&address.addr())).flatten() else {
        let kind = if is_pool { "an allocation from the pool" } else { "a registration" };
        return Err(invalid(format_args!("{address:p} is not the start of {kind}")));
    };
    CHANGES.fetch_add(1, Ordering::Release);
    Arc::try_unwrap(known).map_err(|known| {
        table.insert(address.addr(), known);
        invalid(format_args!("the memory at {address:p} is in use; destroy its requests first"))
    })
}
