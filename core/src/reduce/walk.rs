//! The two loops that every kernel is made of.
//!
//! Both read a stretch of every source before they write it to any target, so a target may be a
//! source. Neither uses a closure, which would not get the target features of the entry around it.

#![allow(unsafe_code)]

use core::ops::Range;

use super::rule::Rule;
use super::vector::Vector;

/// [`tiles`] takes a multiple of this: four of the widest registers.
pub const TILE_BYTES: usize = 256;

const PREFETCH_AHEAD_BYTES: usize = 1024;

/// What a fold reads and writes.
#[derive(Clone, Copy)]
pub struct Operands<'a> {
    /// The leftmost source.
    pub first: *const u8,
    /// The other sources.
    pub others: &'a [*const u8],
    pub targets: &'a [*mut u8],
    /// What a sum of floats is divided by.
    pub divisor: u32,
}

/// [`tiles`] and [`pieces`], compiled for one rule and one instruction set.
#[derive(Clone, Copy, Debug)]
pub struct Loops {
    pub tiles: unsafe fn(&Operands<'_>, Range<usize>),
    pub pieces: unsafe fn(&Operands<'_>, Range<usize>),
}

/// An instruction set's entries to the loops.
pub trait Entries {
    fn loops<R: Rule>() -> Loops;
}

/// Folds a range of bytes, four registers at a time. The partial result stays in registers however
/// many sources there are, so each cache line is read once and written once.
///
/// # Safety
///
/// The CPU has `V`, and the range lies in every operand and is a multiple of [`TILE_BYTES`] long.
#[inline(always)]
pub unsafe fn tiles<V: Vector, R: Rule>(operands: &Operands<'_>, range: Range<usize>) {
    let Operands { first, others, targets, divisor } = *operands;
    let mut offset = range.start;
    while offset < range.end {
        // Never past the range: what follows it may be another core's to write.
        let ahead = (offset + PREFETCH_AHEAD_BYTES).min(range.end - size_of::<[V; 4]>());
        // SAFETY: four registers at `offset` and at `ahead` lie within the range.
        unsafe {
            let [a, b, c, d] = load_tile::<V>(first, offset, ahead);
            let [mut a, mut b, mut c, mut d] = [R::start(a), R::start(b), R::start(c), R::start(d)];
            for &source in others {
                let next = load_tile::<V>(source, offset, ahead);
                a = R::combine(a, next[0]);
                b = R::combine(b, next[1]);
                c = R::combine(c, next[2]);
                d = R::combine(d, next[3]);
            }
            let (a, b) = (R::finish::<V>(a, divisor), R::finish::<V>(b, divisor));
            let (c, d) = (R::finish::<V>(c, divisor), R::finish::<V>(d, divisor));
            for &target in targets {
                let tile = target.add(offset).cast::<Unaligned<V>>();
                *tile = Unaligned(a);
                *tile.add(1) = Unaligned(b);
                *tile.add(2) = Unaligned(c);
                *tile.add(3) = Unaligned(d);
            }
        }
        offset += size_of::<[V; 4]>();
    }
}

/// Folds a short range of bytes: whole registers, then registers that hold 8, 4, 2 or 1 bytes.
/// The last element goes through the same instructions as the first.
///
/// # Safety
///
/// The CPU has `V`, and the range lies in every operand and holds whole elements.
#[inline(always)]
pub unsafe fn pieces<V: Vector, R: Rule>(operands: &Operands<'_>, range: Range<usize>) {
    let Operands { first, others, targets, divisor } = *operands;
    let mut offset = range.start;
    while offset < range.end {
        let left = range.end - offset;
        let width = if left >= size_of::<V>() { size_of::<V>() } else { 1 << left.ilog2().min(3) };
        // SAFETY: `width` bytes at `offset` lie within the range.
        unsafe {
            let mut partial = R::start(load_piece::<V>(first.add(offset), width));
            for &source in others {
                partial = R::combine(partial, load_piece::<V>(source.add(offset), width));
            }
            let result = R::finish::<V>(partial, divisor);
            for &target in targets {
                store_piece(target.add(offset), width, result);
            }
        }
        offset += width;
    }
}

/// Unlike `read_unaligned`, a read through this adds no checks to a debug build's inner loops.
#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Unaligned<T>(T);

#[inline(always)]
unsafe fn load_tile<V: Vector>(source: *const u8, offset: usize, ahead: usize) -> [V; 4] {
    // SAFETY: the caller vouches for the CPU, and for four registers at each offset.
    unsafe {
        let mut line = 0;
        while line < size_of::<[V; 4]>() {
            V::prefetch(source.add(ahead + line));
            line += 64;
        }
        let tile = source.add(offset).cast::<Unaligned<V>>();
        [(*tile).0, (*tile.add(1)).0, (*tile.add(2)).0, (*tile.add(3)).0]
    }
}

#[inline(always)]
unsafe fn load_piece<V: Vector>(from: *const u8, width: usize) -> V {
    // SAFETY: the caller vouches for the CPU, and for `width` bytes.
    unsafe {
        V::from_word(match width {
            8 => (*from.cast::<Unaligned<u64>>()).0,
            4 => (*from.cast::<Unaligned<u32>>()).0.into(),
            2 => (*from.cast::<Unaligned<u16>>()).0.into(),
            1 => (*from).into(),
            _ => return (*from.cast::<Unaligned<V>>()).0,
        })
    }
}

#[inline(always)]
unsafe fn store_piece<V: Vector>(to: *mut u8, width: usize, piece: V) {
    // SAFETY: the caller vouches for the CPU, and for `width` bytes.
    unsafe {
        match width {
            8 => *to.cast() = Unaligned(piece.to_word()),
            4 => *to.cast() = Unaligned(piece.to_word() as u32),
            2 => *to.cast() = Unaligned(piece.to_word() as u16),
            1 => *to = piece.to_word() as u8,
            _ => *to.cast() = Unaligned(piece),
        }
    }
}
