//! What the kernels ask of an instruction set.

#![allow(unsafe_code)]

use super::Element;

/// The only NaN that the kernels produce. Both halves round it to their own positive quiet NaN.
pub const NAN_F32: f32 = f32::from_bits(0x7fc0_0000);
/// The same in `f64`.
pub const NAN_F64: f64 = f64::from_bits(0x7ff8_0000_0000_0000);

/// A register of plain bytes, which each method reads as lanes of `T`. `T` is never a half.
///
/// Implementations match on `T::TYPE`, which is decided at compile time. They are always inlined,
/// so that they are compiled with the target features of the entry that uses them.
///
/// # Safety
///
/// Every method needs a CPU with the register's instruction set.
pub trait Vector: Copy {
    /// Hints that the cache line at `address` will be read soon.
    unsafe fn prefetch(_address: *const u8) {}

    /// Stores it at an `address` that is aligned for it, past the cache if the instruction set can.
    #[inline(always)]
    unsafe fn stream(self, address: *mut Self) {
        // SAFETY: the caller vouches for the address.
        unsafe { *address = self };
    }

    unsafe fn and(self, other: Self) -> Self;
    unsafe fn or(self, other: Self) -> Self;
    unsafe fn xor(self, other: Self) -> Self;
    unsafe fn is_zero(self) -> bool;

    /// Integers wrap.
    unsafe fn add<T: Element>(self, other: Self) -> Self;
    /// Integers wrap.
    unsafe fn mul<T: Element>(self, other: Self) -> Self;
    /// Some NaN if either is one. -0 is below +0.
    unsafe fn min<T: Element>(self, other: Self) -> Self;
    /// Some NaN if either is one. +0 is above -0.
    unsafe fn max<T: Element>(self, other: Self) -> Self;

    /// For floats: each lane divided by `divisor`.
    unsafe fn divide<T: Element>(self, divisor: u32) -> Self;
    /// For floats: every NaN replaced by [`NAN_F32`] or [`NAN_F64`].
    unsafe fn canonical<T: Element>(self) -> Self;

    /// `f16` lanes as `f32`, in order.
    unsafe fn widen_f16(self) -> [Self; 2];
    /// Rounds canonical lanes to nearest even.
    unsafe fn narrow_f16(wide: [Self; 2]) -> Self;

    /// 16-bit lanes as 32-bit ones, in order.
    unsafe fn widen_u16(self) -> [Self; 2];
    /// The reverse, for lanes that fit.
    unsafe fn narrow_u16(wide: [Self; 2]) -> Self;

    /// `word` in every 64-bit lane.
    unsafe fn repeat(word: u64) -> Self;
    /// Each 32-bit lane shifted left by 16.
    unsafe fn shift_up(self) -> Self;
    /// Each 32-bit lane shifted right by 16.
    unsafe fn shift_down(self) -> Self;

    /// `bits` in every lane of `T`.
    #[inline(always)]
    unsafe fn splat<T>(bits: u64) -> Self {
        let one_in_each_lane = u64::MAX / (u64::MAX >> (64 - 8 * size_of::<T>()));
        // SAFETY: the caller vouches for the CPU.
        unsafe { Self::repeat(bits * one_in_each_lane) }
    }

    /// For floats: each lane with the other sign.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    unsafe fn negate<T>(self) -> Self {
        // SAFETY: the caller vouches for the CPU.
        unsafe { self.xor(Self::splat::<T>(1 << (8 * size_of::<T>() - 1))) }
    }

    /// A register that has `word` and then zeros.
    #[inline(always)]
    unsafe fn from_word(word: u64) -> Self {
        // SAFETY: the caller vouches for the CPU, and every register has room for a word.
        unsafe {
            let mut register = Self::repeat(0);
            *(&raw mut register).cast::<u64>() = word;
            register
        }
    }

    /// The register's first eight bytes.
    #[inline(always)]
    unsafe fn to_word(self) -> u64 {
        // SAFETY: every register is at least as long and as aligned as a word.
        unsafe { *(&raw const self).cast() }
    }

    /// `bf16` lanes as `f32`: the even ones, then the odd ones, which takes no shuffle.
    #[inline(always)]
    unsafe fn widen_bf16(self) -> [Self; 2] {
        // SAFETY: the caller vouches for the CPU.
        unsafe { [self.shift_up(), self.and(Self::splat::<u32>(0xffff_0000))] }
    }

    /// Rounds canonical lanes to nearest even. x86's own instruction would flush subnormals.
    #[inline(always)]
    unsafe fn narrow_bf16([even, odd]: [Self; 2]) -> Self {
        // SAFETY: the caller vouches for the CPU.
        unsafe {
            let odd = odd.round_upper_half().and(Self::splat::<u32>(0xffff_0000));
            even.round_upper_half().shift_down().or(odd)
        }
    }

    /// Adds just under half a unit of the upper 16 bits, or exactly half if they are odd.
    #[inline(always)]
    unsafe fn round_upper_half(self) -> Self {
        // SAFETY: the caller vouches for the CPU.
        unsafe {
            let is_odd = self.shift_down().and(Self::splat::<u32>(1));
            self.add::<u32>(Self::splat::<u32>(0x7fff)).add::<u32>(is_odd)
        }
    }
}

/// # Safety
///
/// Any bytes are valid for `To`.
#[inline(always)]
pub unsafe fn recast<From: Copy, To: Copy>(from: From) -> To {
    union Either<From: Copy, To: Copy> {
        from: From,
        to: To,
    }
    const { assert!(size_of::<From>() == size_of::<To>()) };
    // SAFETY: the sizes are equal, and the caller vouches for the bytes.
    unsafe { Either { from }.to }
}
