//! What can be done with a communicator, other than calls.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{CString, c_char, c_int};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use outrigger::{Communicator, Result};
use outrigger_fabric::{lock, memory};

use crate::arguments::refuse_collective;
use crate::pointers::{Growing, given, result, text, write_struct};
use crate::request::Request;
use crate::status::{aborting_on_panic, invalid, outrigger_status_t, shielded, shielded_wait};

/// For `outrigger_comm_split()`: this rank joins no group.
pub const OUTRIGGER_NO_COLOR: i64 = -1;

/// One rank's membership of a job.
pub struct outrigger_comm_t {
    member: Arc<SharedCommunicator>,
}

/// Each of the communicator's requests holds it too.
pub(crate) struct SharedCommunicator {
    pub(crate) world: Communicator,
    pub(crate) has_progress_thread: bool,
    /// Its requests, by address.
    pub(crate) requests: Mutex<BTreeMap<usize, Weak<Mutex<Request>>>>,
    pub(crate) origin: Origin,
}

/// The process that made a handle. A forked child has its copy, but none of its threads.
#[derive(Clone, Copy)]
pub(crate) struct Origin(pub(crate) u64);

impl Origin {
    #[inline]
    pub(crate) fn is_inherited(self) -> bool {
        self.0 != memory::fork_count()
    }

    #[inline]
    pub(crate) fn check(self) -> Result<()> {
        match self.is_inherited() {
            true => Err(invalid("a forked child cannot use its parent's communicator")),
            false => Ok(()),
        }
    }
}

/// What this rank's links, to its peers and to its DPU, have carried.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct outrigger_stats_t {
    /// `sizeof(outrigger_stats_t)`, set by the caller.
    pub struct_size: usize,
    /// Payload bytes that this rank sent. What a DPU reads by itself is not among them.
    pub sent_bytes: u64,
    pub received_bytes: u64,
    /// Payload bytes that the links copied with the CPU.
    pub copied_bytes: u64,
}

// SAFETY: it starts with its size, and its integers leave no gap.
unsafe impl Growing for outrigger_stats_t {
    const FIRST_BYTES: usize = std::mem::offset_of!(Self, copied_bytes) + size_of::<u64>();
}

impl outrigger_comm_t {
    pub(crate) fn boxed(world: Communicator, has_progress_thread: bool) -> *mut Self {
        let (requests, origin) = (Mutex::default(), Origin(memory::fork_count()));
        let member = Arc::new(SharedCommunicator { world, has_progress_thread, requests, origin });
        Box::into_raw(Box::new(Self { member }))
    }

    /// # Safety
    ///
    /// `comm` is null or valid.
    #[inline]
    pub(crate) unsafe fn member<'a>(comm: *const Self) -> Result<&'a Arc<SharedCommunicator>> {
        // SAFETY: the caller's promise is the same.
        let member = &unsafe { given(comm, "comm") }?.member;
        member.origin.check().map(|()| member)
    }
}

/// This process's rank, or -1 if `comm` is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_comm_rank(comm: *const outrigger_comm_t) -> c_int {
    // SAFETY: the pointer is null or valid.
    unsafe { given(comm, "comm") }.map_or(-1, |comm| comm.member.world.rank() as c_int)
}

/// The number of ranks, or -1 if `comm` is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_comm_size(comm: *const outrigger_comm_t) -> c_int {
    // SAFETY: the pointer is null or valid.
    unsafe { given(comm, "comm") }.map_or(-1, |comm| comm.member.world.size() as c_int)
}

/// Whether calls above the offload threshold run on the DPUs. It is the same on every rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_comm_is_offloaded(comm: *const outrigger_comm_t) -> bool {
    // SAFETY: the pointer is null or valid.
    unsafe { ask(comm, false, Communicator::is_offloaded) }
}

/// A descriptor that is readable when `outrigger_comm_progress()` has work to do, or -1 if `comm` is
/// null. Only poll it: never read or close it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_comm_fd(comm: *const outrigger_comm_t) -> c_int {
    // SAFETY: the pointer is null or valid.
    unsafe { ask(comm, -1, |world| world.as_fd().as_raw_fd()) }
}

/// Does the work that is ready. Call it again when the descriptor is readable, or after `timeout_ms`,
/// which suits `poll()` and may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_comm_progress(
    comm: *mut outrigger_comm_t,
    timeout_ms: *mut c_int,
) -> outrigger_status_t {
    let progress = |member: &SharedCommunicator| {
        let left = member.world.progress().map(|at| at.saturating_duration_since(Instant::now()));
        let rounded_up = left.map(|left| left.as_nanos().div_ceil(1_000_000));
        let milliseconds = rounded_up.map_or(-1, |ms| ms.try_into().unwrap_or(c_int::MAX));
        if !timeout_ms.is_null() {
            // SAFETY: the pointer is valid.
            unsafe { result(timeout_ms, "timeout_ms", milliseconds) }?;
        }
        Ok(())
    };
    // SAFETY: the pointer is null or valid.
    unsafe { with(comm, progress) }
}

/// A collective that groups the ranks by `color`, which is not negative, in the order of `key` and then
/// of rank. With `OUTRIGGER_NO_COLOR`, `group` becomes null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_comm_split(
    comm: *mut outrigger_comm_t,
    color: i64,
    key: i64,
    group: *mut *mut outrigger_comm_t,
) -> outrigger_status_t {
    let split = |member: &SharedCommunicator| {
        // SAFETY: the pointer is null or valid.
        let group = unsafe { result(group, "group", std::ptr::null_mut()) }
            .inspect_err(|_| refuse_collective(&member.world))?;
        if color < OUTRIGGER_NO_COLOR {
            refuse_collective(&member.world);
            return Err(invalid(format_args!("color is {color}, and must not be negative")));
        }
        if let Some(world) = member.world.split(color.try_into().ok(), key)? {
            *group = outrigger_comm_t::boxed(world, member.has_progress_thread);
        }
        Ok(())
    };
    // SAFETY: the pointer is null or valid.
    unsafe { with(comm, split) }
}

/// After a failure, makes a working communicator of the ranks that call this. Unless it is null,
/// `old_ranks` has room for the old size, and gets each member's rank in `comm`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_comm_shrink(
    comm: *mut outrigger_comm_t,
    shrunk: *mut *mut outrigger_comm_t,
    old_ranks: *mut u32,
) -> outrigger_status_t {
    let shrink = |member: &SharedCommunicator| {
        // SAFETY: the pointer is null or valid.
        let shrunk = unsafe { result(shrunk, "shrunk", std::ptr::null_mut()) }?;
        let (world, ranks) = member.world.shrink()?;
        for (place, &rank) in ranks.iter().enumerate().filter(|_| !old_ranks.is_null()) {
            // SAFETY: the array has room for every old rank, and there are no more new ones.
            unsafe { result(old_ranks.wrapping_add(place), "old_ranks", rank as u32) }?;
        }
        *shrunk = outrigger_comm_t::boxed(world, member.has_progress_thread);
        Ok(())
    };
    // SAFETY: the pointer is null or valid.
    unsafe { with(comm, shrink) }
}

/// Fails the communicator on every rank, which ends its calls. Any thread may call it. `reason` may be
/// null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_comm_abort(
    comm: *mut outrigger_comm_t,
    reason: *const c_char,
) -> outrigger_status_t {
    // SAFETY: the pointers are null or valid.
    unsafe {
        with(comm, |member| {
            let reason = text(reason, "reason").unwrap_or(c"no reason given");
            member.world.abort(&reason.to_string_lossy());
            Ok(())
        })
    }
}

/// Changes how long a call may wait with no progress before it fails. It must be positive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_comm_set_timeout(
    comm: *mut outrigger_comm_t,
    milliseconds: i64,
) -> outrigger_status_t {
    let set = |member: &SharedCommunicator| match u64::try_from(milliseconds) {
        Ok(milliseconds @ 1..) => {
            member.world.set_timeout(Duration::from_millis(milliseconds));
            Ok(())
        }
        _ => Err(invalid(format_args!("a timeout must be positive, not {milliseconds} ms"))),
    };
    // SAFETY: the pointer is null or valid.
    unsafe { with(comm, set) }
}

/// Tells the other ranks that this one will make no more calls, and waits for those in flight. After
/// about `milliseconds` it returns `OUTRIGGER_IN_PROGRESS`. Negative is no limit. A send or a receive
/// ends with an error if its peer drains or leaves without meeting it, which fails no other rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_comm_drain(
    comm: *mut outrigger_comm_t,
    milliseconds: i32,
) -> outrigger_status_t {
    let limit = u64::try_from(milliseconds).map_or(Duration::MAX, Duration::from_millis);
    shielded_wait(|| {
        // SAFETY: the pointer is null or valid.
        let world = &unsafe { outrigger_comm_t::member(comm) }?.world;
        Ok(aborting_on_panic(world, || world.drain(limit)))
    })
}

/// The name of the host that `rank` is on, or "" if there is no such rank. The text is valid until the
/// thread's next host name or dump.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_comm_host(
    comm: *const outrigger_comm_t,
    rank: u32,
) -> *const c_char {
    let name = |world: &Communicator| world.host(rank as usize).unwrap_or_default().to_owned();
    // SAFETY: the pointer is null or valid.
    keep(unsafe { ask(comm, String::new(), name) })
}

/// `OUTRIGGER_OK`, or the failure that has ended the communicator.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_comm_status(
    comm: *const outrigger_comm_t,
) -> outrigger_status_t {
    // SAFETY: the pointer is null or valid.
    unsafe { with(comm, |member| member.world.failure().map_or(Ok(()), Err)) }
}

/// Fills in `stats`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_comm_stats(
    comm: *const outrigger_comm_t,
    stats: *mut outrigger_stats_t,
) -> outrigger_status_t {
    let count = |member: &SharedCommunicator| {
        let (all, mut sum) = (member.world.stats(), outrigger_stats_t::default());
        let to_peers = all.peers.iter().map(|peer| &peer.link);
        for link in to_peers.chain(all.to_dpu.iter().map(|worker| &worker.link)) {
            sum.sent_bytes += link.lanes.iter().map(|lane| lane.sent_bytes).sum::<u64>();
            sum.received_bytes += link.lanes.iter().map(|lane| lane.received_bytes).sum::<u64>();
            sum.copied_bytes += link.copied_bytes;
        }
        // SAFETY: the pointer is null or valid.
        unsafe { write_struct(stats, "stats", sum) }
    };
    // SAFETY: the pointer is null or valid.
    unsafe { with(comm, count) }
}

/// This rank's recent collectives and the state of each lane, for a person to read, or "" if `comm` is
/// null. The text is valid until the thread's next dump or host name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_comm_dump(comm: *const outrigger_comm_t) -> *const c_char {
    // SAFETY: the pointer is null or valid.
    keep(unsafe { ask(comm, String::new(), Communicator::dump) })
}

/// `text` for the caller, in place of the last that this thread was given.
fn keep(text: String) -> *const c_char {
    thread_local!(static TEXT: RefCell<CString> = RefCell::default());
    let keep = |kept: &RefCell<CString>| {
        kept.replace(CString::new(text).unwrap_or_default());
        kept.borrow().as_ptr()
    };
    TEXT.try_with(keep).unwrap_or(c"".as_ptr())
}

/// Waits for the calls in flight, leaves the job and frees the communicator. Its requests can still be
/// tested, and must still be destroyed. A rank that exits without this is taken for dead. Null does
/// nothing, and so does a forked child.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_comm_destroy(comm: *mut outrigger_comm_t) -> outrigger_status_t {
    shielded(|| {
        if comm.is_null() {
            return Ok(());
        }
        // SAFETY: the pointer is valid.
        let member = &unsafe { given(comm, "comm") }?.member;
        if member.origin.is_inherited() {
            return Ok(());
        }
        let requests = std::mem::take(&mut *lock(&member.requests));
        for request in requests.values().filter_map(Weak::upgrade) {
            lock(&request).detach();
        }
        // SAFETY: it came from a box, and the caller does not use it again.
        drop(unsafe { Box::from_raw(comm) });
        Ok(())
    })
}

pub(crate) unsafe fn with(
    comm: *const outrigger_comm_t,
    body: impl FnOnce(&SharedCommunicator) -> Result<()>,
) -> outrigger_status_t {
    shielded(|| {
        // SAFETY: the pointer is null or valid.
        let member = unsafe { outrigger_comm_t::member(comm) }?;
        aborting_on_panic(&member.world, || body(member))
    })
}

unsafe fn ask<T>(
    comm: *const outrigger_comm_t,
    mut answer: T,
    question: impl FnOnce(&Communicator) -> T,
) -> T {
    let take = |member: &SharedCommunicator| {
        answer = question(&member.world);
        Ok(())
    };
    // SAFETY: the pointer is null or valid.
    unsafe { with(comm, take) };
    answer
}
