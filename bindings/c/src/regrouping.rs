//! Shrinking and growing.

use std::ffi::c_char;
use std::time::Duration;

use outrigger::{Communicator, Port, Result, Survivors};
use outrigger_fabric::memory;

use crate::arguments::refuse_collective;
use crate::communicator::{Origin, SharedCommunicator, outrigger_comm_t, with};
use crate::joining::{join, outrigger_options_t, read_options};
use crate::pointers::{Growing, given, read_struct, result, text, write_struct};
use crate::status::{outrigger_status_t, shielded};

/// Where new processes wait to join a running job. It has a thread of its own, and belongs to no
/// communicator.
pub struct outrigger_port_t {
    port: Port,
    origin: Origin,
}

/// What became of a communicator's ranks when it was replaced. It is the same on every rank.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct outrigger_survivors_t {
    /// `sizeof(outrigger_survivors_t)`, set by the caller.
    pub struct_size: usize,
    /// Set by the caller to null, or to room for the old size. It gets each survivor's old rank.
    pub old_ranks: *mut u32,
    /// The same, for the sequence number up to which all of each survivor's collectives succeeded.
    pub completed: *mut u64,
    /// The least of those: the last collective that every survivor completed, or 0.
    pub last_completed: u64,
    /// The number of survivors. Newcomers have the ranks after theirs.
    pub count: usize,
}

// SAFETY: it starts with its size, and its integers and pointers leave no gap.
unsafe impl Growing for outrigger_survivors_t {
    const FIRST_BYTES: usize = std::mem::offset_of!(Self, count) + size_of::<usize>();
}

/// The number of this rank's latest collective, counting from 1. Those that the library makes count
/// too, as in a split.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_comm_sequence(
    comm: *mut outrigger_comm_t,
    sequence: *mut u64,
) -> outrigger_status_t {
    // SAFETY: the pointers are null or valid.
    unsafe { with(comm, |member| result(sequence, "sequence", member.world.sequence()).map(drop)) }
}

/// The same as `outrigger_comm_shrink()`, but it also tells how far each survivor had come.
/// `survivors` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_comm_shrink_with_survivors(
    comm: *mut outrigger_comm_t,
    shrunk: *mut *mut outrigger_comm_t,
    survivors: *mut outrigger_survivors_t,
) -> outrigger_status_t {
    // SAFETY: the pointers are null or valid.
    unsafe {
        with(comm, |member| {
            let (shrunk, asked) =
                (result(shrunk, "shrunk", std::ptr::null_mut())?, ask(survivors)?);
            hand_over(member, member.world.shrink_with_survivors()?, shrunk, survivors, asked)
        })
    }
}

/// A collective that takes in the processes which are waiting at any rank's `port`. If there are
/// none, `grown` becomes null. Otherwise it replaces `comm`, which must still be destroyed. A rank
/// that is lost meanwhile is left out. `port` and `survivors` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_comm_grow(
    comm: *mut outrigger_comm_t,
    port: *const outrigger_port_t,
    grown: *mut *mut outrigger_comm_t,
    survivors: *mut outrigger_survivors_t,
) -> outrigger_status_t {
    // SAFETY: the pointers are null or valid.
    unsafe {
        let arguments = || -> Result<_> {
            let grown = result(grown, "grown", std::ptr::null_mut())?;
            Ok((grown, ask(survivors)?, (!port.is_null()).then(|| port_of(port)).transpose()?))
        };
        with(comm, |member| {
            let (grown, asked, port) =
                arguments().inspect_err(|_| refuse_collective(&member.world))?;
            let new = member.world.grow(port)?;
            new.map_or(Ok(()), |new| hand_over(member, new, grown, survivors, asked))
        })
    }
}

/// Joins a running job, which has or will have a port at `address`. It waits until the ranks grow,
/// for up to the connect timeout. It needs the setting OUTRIGGER_JOB_ID.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_comm_join(
    address: *const c_char,
    options: *const outrigger_options_t,
    comm: *mut *mut outrigger_comm_t,
) -> outrigger_status_t {
    // SAFETY: the pointers are null or valid.
    shielded(|| unsafe {
        join(options, comm, |builder| builder.join(&text(address, "address")?.to_string_lossy()))
    })
}

/// Listens at `address`, a "host:port" on this machine, for processes that want to join. It needs the
/// setting OUTRIGGER_JOB_ID.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_port_open(
    address: *const c_char,
    options: *const outrigger_options_t,
    port: *mut *mut outrigger_port_t,
) -> outrigger_status_t {
    // SAFETY: the pointers are null or valid.
    shielded(|| unsafe {
        let place = result(port, "port", std::ptr::null_mut())?;
        let (builder, address) = (read_options(options)?.0, text(address, "address")?);
        crate::memory::guard_forks();
        let port = builder.open_port(&address.to_string_lossy())?;
        let origin = Origin(memory::fork_count());
        *place = Box::into_raw(Box::new(outrigger_port_t { port, origin }));
        Ok(())
    })
}

/// Waits until `count` processes are waiting at the port, or for `timeout_ms`. `waiting` gets how many
/// are.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_port_wait(
    port: *const outrigger_port_t,
    count: usize,
    timeout_ms: u32,
    waiting: *mut usize,
) -> outrigger_status_t {
    // SAFETY: the pointers are null or valid.
    shielded(|| unsafe {
        let waiting = result(waiting, "waiting", 0)?;
        *waiting = port_of(port)?.wait(count, Duration::from_millis(timeout_ms.into()));
        Ok(())
    })
}

/// Turns away the processes that are waiting, and frees the port, which may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_port_close(port: *mut outrigger_port_t) -> outrigger_status_t {
    // SAFETY: the pointer is null, or is from `outrigger_port_open` and is not used again.
    shielded(|| unsafe {
        if port.as_ref().is_some_and(|port| !port.origin.is_inherited()) {
            drop(Box::from_raw(port));
        }
        Ok(())
    })
}

unsafe fn port_of<'a>(port: *const outrigger_port_t) -> Result<&'a Port> {
    // SAFETY: the pointer is null or valid.
    let outrigger_port_t { port, origin } = unsafe { given(port, "port") }?;
    origin.check().map(|()| port)
}

/// Read before the call, since a bad argument found after it would lose the new communicator.
unsafe fn ask(survivors: *const outrigger_survivors_t) -> Result<Option<outrigger_survivors_t>> {
    // SAFETY: the pointer is valid.
    (!survivors.is_null()).then(|| unsafe { read_struct(survivors, "survivors") }).transpose()
}

unsafe fn hand_over(
    old: &SharedCommunicator,
    (world, found): (Communicator, Survivors),
    comm: &mut *mut outrigger_comm_t,
    survivors: *mut outrigger_survivors_t,
    asked: Option<outrigger_survivors_t>,
) -> Result<()> {
    if let Some(mut asked) = asked {
        (asked.last_completed, asked.count) = (found.last_completed(), found.old_ranks.len());
        // SAFETY: the struct is valid, and its arrays have room for every old rank.
        unsafe {
            fill(asked.old_ranks, "old_ranks", found.old_ranks.iter().map(|&rank| rank as u32))?;
            fill(asked.completed, "completed", found.completed.into_iter())?;
            write_struct(survivors, "survivors", asked)?;
        }
    }
    *comm = outrigger_comm_t::boxed(world, old.has_progress_thread);
    Ok(())
}

unsafe fn fill<T>(array: *mut T, name: &str, values: impl Iterator<Item = T>) -> Result<()> {
    values.enumerate().filter(|_| !array.is_null()).try_for_each(|(place, value)| {
        // SAFETY: the array has room for the values.
        unsafe { result(array.wrapping_add(place), name, value) }.map(drop)
    })
}
