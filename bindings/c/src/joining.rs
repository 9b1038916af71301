//! The ways to make a communicator.

use std::ffi::{OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;

use outrigger::{Builder, Communicator, MAX_CARD_BYTES, Result};
use outrigger_core::MAX_RANKS;

use crate::communicator::outrigger_comm_t;
use crate::pointers::{Growing, given, read_struct, result, text};
use crate::status::{invalid, outrigger_status_t, shielded};

/// For `outrigger_options_t.flags`: no thread moves data. Requests move only inside a wait or
/// `outrigger_comm_progress()`.
pub const OUTRIGGER_NO_PROGRESS_THREAD: u32 = 1;
/// For `outrigger_options_t.flags`: `local_rank` is set.
pub const OUTRIGGER_HAS_LOCAL_RANK: u32 = 2;
/// For `outrigger_options_t.flags`: no thread at all. Peers too are answered only inside a wait or
/// `outrigger_comm_progress()`.
pub const OUTRIGGER_NO_THREADS: u32 = 4;

/// How to set up a communicator. A null pointer to these means all the defaults.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct outrigger_options_t {
    /// `sizeof(outrigger_options_t)`.
    pub struct_size: usize,
    pub flags: u32,
    /// This process's index on its host, by which it picks among the host's DPUs.
    pub local_rank: u32,
    /// Null, or strings "VARIABLE=VALUE" that end with a null one. They override the environment.
    pub settings: *const *const c_char,
}

// SAFETY: it starts with its size, and its integers and pointers leave no gap.
unsafe impl Growing for outrigger_options_t {
    const FIRST_BYTES: usize = std::mem::offset_of!(Self, settings) + size_of::<usize>();
}

/// The caller's blocking allgather: it takes `bytes` from every rank's `src` and puts them in `dst`, in
/// rank order. It returns 0 on success, and must not throw or `longjmp`.
pub type outrigger_allgather_fn = Option<
    unsafe extern "C" fn(
        src: *const c_void,
        dst: *mut c_void,
        bytes: usize,
        context: *mut c_void,
    ) -> c_int,
>;

/// Joins the job that a launcher's variables describe.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_comm_init_from_env(
    options: *const outrigger_options_t,
    comm: *mut *mut outrigger_comm_t,
) -> outrigger_status_t {
    // SAFETY: the pointers are null or valid.
    shielded(|| unsafe { join(options, comm, Builder::connect) })
}

/// Joins as `rank` of `size`. `root` is a "host:port" on which rank 0 can listen. Ranks that no one
/// launcher started need the setting OUTRIGGER_JOB_ID.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_comm_init_at(
    rank: u32,
    size: u32,
    root: *const c_char,
    options: *const outrigger_options_t,
    comm: *mut *mut outrigger_comm_t,
) -> outrigger_status_t {
    // SAFETY: the pointers are null or valid.
    shielded(|| unsafe {
        join(options, comm, |builder| {
            check_place(rank, size)?;
            builder.connect_at(rank as usize, size as usize, &text(root, "root")?.to_string_lossy())
        })
    })
}

/// Joins as `rank` of `size` by the caller's own `allgather`, which gets `context`. It is called the
/// same few times on every rank, on this thread, and never after this returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_comm_init(
    rank: u32,
    size: u32,
    allgather: outrigger_allgather_fn,
    context: *mut c_void,
    options: *const outrigger_options_t,
    comm: *mut *mut outrigger_comm_t,
) -> outrigger_status_t {
    let connect = |builder: Builder| {
        let allgather = allgather.ok_or_else(|| invalid("allgather is null"))?;
        check_place(rank, size)?;
        let gather = |own: &[u8]| {
            let mut all = vec![0u8; own.len() * size as usize];
            // SAFETY: the buffers have the lengths that the callback is promised.
            match unsafe {
                allgather(own.as_ptr().cast(), all.as_mut_ptr().cast(), own.len(), context)
            } {
                0 if all[own.len() * rank as usize..].starts_with(own) => Ok(all),
                0 => Err(format!("it did not put this rank's bytes in place {rank}")),
                code => Err(format!("it returned {code}")),
            }
        };
        builder.connect_by(rank as usize, |address| gather_addresses(address, gather))
    };
    // SAFETY: the pointers are null or valid.
    shielded(|| unsafe { join(options, comm, connect) })
}

/// The lengths go first, since addresses padded to their limit would take 256 MiB in the largest job.
fn gather_addresses(
    address: &[u8],
    gather: impl Fn(&[u8]) -> Result<Vec<u8>, String>,
) -> Result<Vec<Vec<u8>>, String> {
    let lengths = gather(&(address.len() as u32).to_le_bytes())?;
    let lengths = lengths.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes) as usize);
    let longest = lengths.fold(1, usize::max);
    if longest > MAX_CARD_BYTES {
        return Err("it delivered bytes that no rank sent".into());
    }
    let mut padded = address.to_vec();
    padded.resize(longest, 0);
    Ok(gather(&padded)?.chunks(longest).map(<[u8]>::to_vec).collect())
}

fn check_place(rank: u32, size: u32) -> Result<()> {
    if !(1..=MAX_RANKS).contains(&size) {
        Err(invalid(format_args!("size is {size}, and must be from 1 to {MAX_RANKS}")))
    } else if rank >= size {
        Err(invalid(format_args!("there is no rank {rank} in a communicator of {size}")))
    } else {
        Ok(())
    }
}

pub(crate) unsafe fn join(
    options: *const outrigger_options_t,
    comm: *mut *mut outrigger_comm_t,
    connect: impl FnOnce(Builder) -> Result<Communicator>,
) -> Result<()> {
    // SAFETY: the pointers are null or valid.
    let (comm, (builder, has_progress_thread)) =
        unsafe { (result(comm, "comm", std::ptr::null_mut())?, read_options(options)?) };
    crate::log::start();
    crate::memory::guard_forks();
    *comm = outrigger_comm_t::boxed(connect(builder)?, has_progress_thread);
    Ok(())
}

/// Also returns whether there is to be a progress thread.
pub(crate) unsafe fn read_options(options: *const outrigger_options_t) -> Result<(Builder, bool)> {
    if options.is_null() {
        return Ok((Builder::default(), true));
    }
    // SAFETY: the pointer is valid.
    let outrigger_options_t { flags, local_rank, mut settings, .. } =
        unsafe { read_struct(options, "options") }?;
    let own_loop = OUTRIGGER_NO_PROGRESS_THREAD | OUTRIGGER_NO_THREADS;
    if flags & !(own_loop | OUTRIGGER_HAS_LOCAL_RANK) != 0 {
        return Err(invalid(format_args!("options->flags of {flags:#x} has unknown bits")));
    }
    let has_progress_thread = flags & own_loop == 0;
    let mut builder = Builder::default()
        .progress_thread(has_progress_thread)
        .threads(flags & OUTRIGGER_NO_THREADS == 0);
    if flags & OUTRIGGER_HAS_LOCAL_RANK != 0 {
        builder = builder.local_rank(local_rank as usize);
    }
    // SAFETY: the list is valid up to its null entry.
    while !settings.is_null() && !unsafe { given(settings, "options->settings") }?.is_null() {
        // SAFETY: as above.
        let setting = unsafe { text(*settings, "a setting") }?;
        let mut halves = setting.to_bytes().splitn(2, |&byte| byte == b'=');
        let (Some(variable @ [_, ..]), Some(value)) = (halves.next(), halves.next()) else {
            return Err(invalid(format_args!("the setting {setting:?} is not VARIABLE=VALUE")));
        };
        builder = builder.set(&String::from_utf8_lossy(variable), OsStr::from_bytes(value));
        settings = settings.wrapping_add(1);
    }
    Ok((builder, has_progress_thread))
}
