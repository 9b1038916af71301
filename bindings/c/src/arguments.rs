//! From the caller's description of a call to an operation and its data.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ops::Range;

use outrigger::{Blocks, Communicator, DataType, Error, Operation, ReduceOp, Result, Unowned};
use outrigger_core::call::Collective;

use crate::kinds;
use crate::memory::{Holders, byte_range, locate, overlap};
use crate::pointers::{Growing, array, borrow_struct};
use crate::status::invalid;

/// For `outrigger_args_t.flags`: `dst` is also the input, and `src` is not used. Where one buffer has a
/// block for each rank, `dst` is that one, and the single block is at this rank's position in it.
pub const OUTRIGGER_IN_PLACE: u64 = 1;

/// For `outrigger_args_t.flags` of a receive: it takes the first send with its tag from any rank, and
/// `root` is not used. `outrigger_request_source` tells which rank that was.
pub const OUTRIGGER_FROM_ANY: u64 = 2;

/// A collective, a send or a receive. Fields that the call does not use on this rank are ignored.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct outrigger_args_t {
    /// `sizeof(outrigger_args_t)`.
    pub struct_size: usize,
    /// An `outrigger_collective_t`.
    pub collective: u32,
    /// An `outrigger_dtype_t`.
    pub dtype: u32,
    /// An `outrigger_op_t`.
    pub op: u32,
    /// The root, or the peer of a send or a receive.
    pub root: u32,
    /// A send meets the receive with the same tag.
    pub tag: u64,
    pub flags: u64,
    /// The input, with its length in elements.
    pub src: *const c_void,
    pub src_count: usize,
    /// The output, with its length in elements. A broadcast has only this.
    pub dst: *mut c_void,
    pub dst_count: usize,
    /// Where an uneven input has each rank's block, in elements. With null offsets they are packed.
    /// An alltoallv in place goes by those of `dst`.
    pub src_counts: *const usize,
    pub src_offsets: *const usize,
    /// The same for an uneven output.
    pub dst_counts: *const usize,
    pub dst_offsets: *const usize,
}

// SAFETY: it starts with its size, and its integers and pointers leave no gap.
unsafe impl Growing for outrigger_args_t {
    const FIRST_BYTES: usize = std::mem::offset_of!(Self, dst_offsets) + size_of::<usize>();
}

/// What the fields that every call has come to on this rank.
struct Checked {
    dtype: DataType,
    op: ReduceOp,
    in_place: bool,
    src: Range<usize>,
    dst: Range<usize>,
}

/// Reads a call and gives it to `make`, or counts it as refused. Returning the call instead would copy
/// it, which is a large part of a small call's time.
///
/// # Safety
///
/// `args` and its pointers are null or valid, and its buffers are left to the call while it runs.
#[inline(always)]
pub(crate) unsafe fn read_call<T>(
    args: *const outrigger_args_t,
    world: &Communicator,
    is_blocking: bool,
    make: impl FnOnce(&Operation, Unowned, &mut Holders) -> Result<T>,
) -> Result<T> {
    let mut copy = MaybeUninit::uninit();
    // SAFETY: the caller's promise is the same.
    let args = unsafe { borrow_struct(args, "args", &mut copy) }
        .inspect_err(|_| refuse_collective(world))?;
    let collective = kinds::read(Collective::ALL, args.collective, "collective")
        .inspect_err(|_| refuse_collective(world))?;
    let refuse = move |cause| refuse(cause, args, collective, world);
    let is_away = collective.is_rooted() && args.root as usize != world.rank();
    let Checked { dtype, op, in_place, src, dst } =
        check(args, collective, is_away).map_err(refuse)?;
    let mut operation = operation(args, collective, op);
    // SAFETY: the caller vouches for the tables and the buffers, which do not overlap.
    unsafe {
        if collective.is_uneven() {
            operation.set_blocks(read_blocks(args, collective, is_away, world).map_err(refuse)?);
        }
        let (holders, on_host) = (&mut [None, None], || is_blocking && !world.is_offloaded());
        let input =
            if in_place { None } else { Some(locate(src, holders, 0, on_host).map_err(refuse)?.0) };
        let (output, is_shared) = locate(dst, holders, 1, on_host).map_err(refuse)?;
        make(&operation, Unowned::new(dtype, input, output, is_shared), holders)
    }
}

/// A rank `is_away` if the call has a root, and that is another.
#[inline(always)]
fn check(args: &outrigger_args_t, collective: Collective, is_away: bool) -> Result<Checked> {
    use Collective::*;
    let allowed = match collective {
        Send => 0,
        Receive => OUTRIGGER_IN_PLACE | OUTRIGGER_FROM_ANY,
        _ => OUTRIGGER_IN_PLACE,
    };
    if args.flags & !allowed != 0 {
        return Err(unfit_flags(args.flags));
    }
    let in_place =
        args.flags & OUTRIGGER_IN_PLACE != 0 || matches!(collective, Broadcast | Barrier | Receive);
    let has_no_input = in_place || (is_away && matches!(collective, Scatter | Scatterv));
    let has_no_output = matches!(collective, Send | Barrier)
        || (is_away && !in_place && matches!(collective, Reduce | Gather | Gatherv));

    let dtype = match collective {
        Barrier => DataType::U8,
        _ => kinds::read(DataType::ALL, args.dtype, "dtype")?,
    };
    let src = if has_no_input { 0..0 } else { byte_range(args.src, args.src_count, dtype, "src")? };
    let dst =
        if has_no_output { 0..0 } else { byte_range(args.dst, args.dst_count, dtype, "dst")? };
    if overlap(&src, &dst) {
        return Err(invalid("src and dst overlap; for one buffer, set OUTRIGGER_IN_PLACE"));
    }
    let op = match collective.reduces() {
        true => kinds::read(ReduceOp::ALL, args.op, "op")?,
        false => ReduceOp::Sum,
    };
    Ok(Checked { dtype, op, in_place, src, dst })
}

#[inline(always)]
fn operation(args: &outrigger_args_t, collective: Collective, op: ReduceOp) -> Operation {
    let root = args.root as usize;
    match collective {
        Collective::Send => Operation::send(root, args.tag),
        Collective::Receive if args.flags & OUTRIGGER_FROM_ANY != 0 => {
            Operation::receive_any(args.tag)
        }
        Collective::Receive => Operation::receive(root, args.tag),
        _ => Operation::new(collective, op, if collective.is_rooted() { root } else { 0 }),
    }
}

/// The blocks of an uneven call's input and output.
#[inline(never)]
unsafe fn read_blocks(
    args: &outrigger_args_t,
    collective: Collective,
    is_away: bool,
    world: &Communicator,
) -> Result<[Option<Blocks>; 2]> {
    let read = |counts, offsets: *const usize, [counts_name, offsets_name]: [&str; 2]| {
        if is_away {
            return Ok(Blocks::packed(&[]));
        }
        // SAFETY: a table is null, or has an entry for each rank.
        let table = |pointer, name| unsafe { array(pointer, world.size(), name) };
        match (table(counts, counts_name)?, offsets.is_null()) {
            (counts, true) => Ok(Blocks::packed(counts)),
            (counts, false) => Blocks::at(counts, table(offsets, offsets_name)?),
        }
    };
    let output = || read(args.dst_counts, args.dst_offsets, ["dst_counts", "dst_offsets"]);
    let output = collective.has_output_blocks().then(output).transpose()?;
    let input = || match &output {
        Some(output) if args.flags & OUTRIGGER_IN_PLACE != 0 => Ok(output.clone()),
        _ => read(args.src_counts, args.src_offsets, ["src_counts", "src_offsets"]),
    };
    Ok([collective.has_input_blocks().then(input).transpose()?, output])
}

#[cold]
fn unfit_flags(flags: u64) -> Error {
    if flags & !(OUTRIGGER_IN_PLACE | OUTRIGGER_FROM_ANY) != 0 {
        invalid(format_args!("flags of {flags:#x} has unknown bits"))
    } else if flags & OUTRIGGER_FROM_ANY != 0 {
        invalid("OUTRIGGER_FROM_ANY is only for a receive")
    } else {
        invalid("it has only src, and cannot be in place")
    }
}

/// Counts a call that was refused for `cause`, and returns its error.
#[cold]
fn refuse(
    cause: Error,
    args: &outrigger_args_t,
    collective: Collective,
    world: &Communicator,
) -> Error {
    world.refuse(&operation(args, collective, ReduceOp::Sum));
    cause.during(collective)
}

/// Counts a refused collective. A call whose kind cannot be read is taken for one.
#[cold]
pub(crate) fn refuse_collective(world: &Communicator) {
    world.refuse(&Operation::barrier());
}
