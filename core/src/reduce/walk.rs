//! How a kernel walks over its operands.
//!
//! A stretch of every source is read before it is written to any target, so a target may be a
//! source. Nothing here uses a closure, which would not get the target features of its entry.

#![allow(unsafe_code)]

use core::hint::black_box;
use core::ops::Range;

use super::average::float::Float;
use super::rule::Rule;
use super::vector::Vector;
use crate::copy::LINE_BYTES;

/// [`tiles`] takes a multiple of this: four of the widest registers.
pub const TILE_BYTES: usize = 256;

/// The hardware prefetcher stops at each page, and follows only so many sources. This much is asked
/// for ahead in all, which hides another core's cache and fits in the first level of this one's.
const PREFETCHED_BYTES: usize = 8192;
const LEAST_AHEAD_BYTES: usize = 1024;

#[derive(Clone, Copy)]
pub struct Operands<'a> {
    /// The leftmost source.
    pub first: *const u8,
    pub others: &'a [*const u8],
    pub targets: &'a [*mut u8],
    /// For an average, which sources hold partial sums, from the left. Those past its end do not.
    pub partials: &'a [bool],
    /// What an average is divided by, or `None` to store its partial sum.
    pub divisor: Option<u32>,
    /// Whether the only target is stored past the cache. The range then starts at one of its cache lines.
    pub streams: bool,
}

/// [`tiles`], [`pieces`] and [`pair`], compiled for one rule and one instruction set.
#[derive(Debug)]
pub struct Walks {
    pub tiles: unsafe fn(&Operands<'_>, Range<usize>),
    pub pieces: unsafe fn(&Operands<'_>, Range<usize>),
    /// An average has none.
    pub pair: Option<Pair>,
}

type Pair = unsafe fn(*const u8, *const u8, *mut u8, *mut u8, usize);

/// The entries to the walks, which have the target features that a type of register needs.
pub trait Entries {
    unsafe fn tiles<R: Rule>(operands: &Operands<'_>, range: Range<usize>);
    unsafe fn pieces<R: Rule>(operands: &Operands<'_>, range: Range<usize>);
    unsafe fn pair<R: Rule>(a: *const u8, b: *const u8, to: *mut u8, also: *mut u8, width: usize);
    unsafe fn average_tiles<T: Float>(operands: &Operands<'_>, range: Range<usize>);
    unsafe fn average_pieces<T: Float>(operands: &Operands<'_>, range: Range<usize>);
}

/// Reduces a range of bytes, four registers at a time. The partial result stays in registers
/// however many sources there are, so each cache line is read once and written once.
///
/// # Safety
///
/// The CPU has `V`, and the range lies in every operand and is a multiple of [`TILE_BYTES`] long.
#[inline(always)]
pub unsafe fn tiles<V: Vector, R: Rule>(operands: &Operands<'_>, range: Range<usize>) {
    let Operands { first, others, targets, streams, .. } = *operands;
    // SAFETY: the caller's promise is the same.
    unsafe {
        // A ring and a pair of ranks have two sources. With their number known, the loops over the
        // operands go, and with them half of the instructions.
        match (others, targets) {
            (&[other], &[to]) if !streams => tiles_of::<V, R>(first, &[other], &[to], range, false),
            (&[other], &[to, also]) => tiles_of::<V, R>(first, &[other], &[to, also], range, false),
            _ => tiles_of::<V, R>(first, others, targets, range, streams),
        }
    }
}

/// Safety is as for [`tiles`].
#[inline(always)]
unsafe fn tiles_of<V: Vector, R: Rule>(
    first: *const u8,
    others: &[*const u8],
    targets: &[*mut u8],
    range: Range<usize>,
    streams: bool,
) {
    let (mut offset, ahead_bytes) = (range.start, ahead_bytes(others));
    while offset < range.end {
        // Never past the range: what follows it may be another core's to write.
        let ahead = (offset + ahead_bytes).min(range.end - size_of::<[V; 4]>());
        // SAFETY: four registers at `offset` and at `ahead` lie within the range.
        unsafe {
            let [a, b, c, d] = load_tile::<V>(first, offset, ahead);
            let [mut a, mut b, mut c, mut d] = [R::start(a), R::start(b), R::start(c), R::start(d)];
            for &source in others {
                keep_rolled();
                let next = load_tile::<V>(source, offset, ahead);
                a = R::combine(a, next[0]);
                b = R::combine(b, next[1]);
                c = R::combine(c, next[2]);
                d = R::combine(d, next[3]);
            }
            let (a, b) = (R::finish::<V>(a), R::finish::<V>(b));
            let (c, d) = (R::finish::<V>(c), R::finish::<V>(d));
            for &target in targets {
                keep_rolled();
                let tile = target.add(offset).cast::<V>();
                store(tile, a, streams);
                store(tile.add(1), b, streams);
                store(tile.add(2), c, streams);
                store(tile.add(3), d, streams);
            }
        }
        offset += size_of::<[V; 4]>();
    }
}

/// Reduces a short range of bytes: whole registers, then registers that hold 8 bytes or fewer.
/// The last element goes through the same instructions as the first.
///
/// # Safety
///
/// The CPU has `V`, and the range lies in every operand and holds whole elements.
#[inline(always)]
pub unsafe fn pieces<V: Vector, R: Rule>(operands: &Operands<'_>, range: Range<usize>) {
    let Operands { first, others, targets, .. } = *operands;
    let mut offset = range.start;
    while offset < range.end {
        let left = range.end - offset;
        let width = match left {
            ..8 => 1 << left.trailing_zeros(),
            _ if left < size_of::<V>() => 8,
            _ => size_of::<V>(),
        };
        // SAFETY: `width` bytes at `offset` lie within the range.
        unsafe {
            let mut partial = R::start(load_piece::<V>(first.add(offset), width));
            for &source in others {
                keep_rolled();
                partial = R::combine(partial, load_piece::<V>(source.add(offset), width));
            }
            let result = R::finish::<V>(partial);
            for &target in targets {
                keep_rolled();
                store_piece(target.add(offset), width, result);
            }
        }
        offset += width;
    }
}

/// Reduces 1, 2, 4 or 8 bytes of two sources with no loop: the common case of one value per rank.
///
/// # Safety
///
/// The CPU has `V`, and each pointer is valid for `width` bytes, which are whole elements.
#[inline(always)]
pub unsafe fn pair<V: Vector, R: Rule>(
    a: *const u8,
    b: *const u8,
    to: *mut u8,
    also: *mut u8,
    width: usize,
) {
    // SAFETY: the caller vouches for all of it.
    unsafe {
        core::hint::assert_unchecked(width <= 8);
        let partial = R::combine(R::start(load_piece::<V>(a, width)), load_piece::<V>(b, width));
        let result = R::finish::<V>(partial);
        store_piece(to, width, result);
        store_piece(also, width, result);
    }
}

/// How far ahead of its loads a walk prefetches each source, given all but the first.
#[inline(always)]
pub fn ahead_bytes(others: &[*const u8]) -> usize {
    let share = PREFETCHED_BYTES / (1 + others.len());
    share.next_multiple_of(TILE_BYTES).max(LEAST_AHEAD_BYTES)
}

/// Stops the compiler from unrolling a loop over operands, which mostly runs once or twice.
#[inline(always)]
pub fn keep_rolled() {
    black_box(());
}

/// Unlike `read_unaligned`, a read through this adds no checks to a debug build's inner loops.
#[derive(Clone, Copy)]
#[repr(C, packed)]
pub struct Unaligned<T>(pub T);

/// # Safety
///
/// The CPU has `V`, and `to` is writable. If it `streams`, that is aligned.
#[inline(always)]
pub unsafe fn store<V: Vector>(to: *mut V, value: V, streams: bool) {
    // SAFETY: as the caller promised.
    unsafe { if streams { value.stream(to) } else { *to.cast() = Unaligned(value) } }
}

#[inline(always)]
unsafe fn load_tile<V: Vector>(source: *const u8, offset: usize, ahead: usize) -> [V; 4] {
    // SAFETY: the caller vouches for the CPU, and for four registers at each offset.
    unsafe {
        let mut line = 0;
        while line < size_of::<[V; 4]>() {
            V::prefetch(source.add(ahead + line));
            line += LINE_BYTES;
        }
        let tile = source.add(offset).cast::<Unaligned<V>>();
        [(*tile).0, (*tile.add(1)).0, (*tile.add(2)).0, (*tile.add(3)).0]
    }
}

// The next two test bits because a `match` becomes an indirect jump, and under speculation
// mitigations one of those costs more than a whole short reduction.

#[inline(always)]
unsafe fn load_piece<V: Vector>(from: *const u8, width: usize) -> V {
    // SAFETY: the caller vouches for the CPU, and for `width` bytes.
    unsafe {
        if width & 8 != 0 {
            V::from_word((*from.cast::<Unaligned<u64>>()).0)
        } else if width > 8 {
            (*from.cast::<Unaligned<V>>()).0
        } else if width & 4 != 0 {
            V::from_word((*from.cast::<Unaligned<u32>>()).0.into())
        } else if width & 2 != 0 {
            V::from_word((*from.cast::<Unaligned<u16>>()).0.into())
        } else {
            V::from_word((*from).into())
        }
    }
}

#[inline(always)]
unsafe fn store_piece<V: Vector>(to: *mut u8, width: usize, piece: V) {
    // SAFETY: the caller vouches for the CPU, and for `width` bytes.
    unsafe {
        if width & 8 != 0 {
            *to.cast() = Unaligned(piece.to_word());
        } else if width > 8 {
            *to.cast() = Unaligned(piece);
        } else if width & 4 != 0 {
            *to.cast() = Unaligned(piece.to_word() as u32);
        } else if width & 2 != 0 {
            *to.cast() = Unaligned(piece.to_word() as u16);
        } else {
            *to = piece.to_word() as u8;
        }
    }
}
