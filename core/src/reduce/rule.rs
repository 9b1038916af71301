//! The arithmetic of each type and operator, written once for all instruction sets.
//!
//! The methods are unsafe only because [`Vector`]'s are: they need the register's instruction set.

#![allow(unsafe_code, unsafe_op_in_unsafe_fn)]

use core::marker::PhantomData;

use super::vector::Vector;
use super::{DataType, Element};

/// How one register from each source becomes one register of the result.
pub trait Rule {
    /// The result so far.
    type Partial<V: Vector>: Copy;

    unsafe fn start<V: Vector>(first: V) -> Self::Partial<V>;
    unsafe fn combine<V: Vector>(partial: Self::Partial<V>, next: V) -> Self::Partial<V>;
    unsafe fn finish<V: Vector>(partial: Self::Partial<V>) -> V;
}

pub trait Operator {
    unsafe fn apply<V: Vector, T: Element>(a: V, b: V) -> V;
}

macro_rules! operator {
    ($name:ident, $method:expr) => {
        pub struct $name;

        impl Operator for $name {
            #[inline(always)]
            unsafe fn apply<V: Vector, T: Element>(a: V, b: V) -> V {
                $method(a, b)
            }
        }
    };
}

operator!(Add, V::add::<T>);
operator!(Mul, V::mul::<T>);
operator!(Min, V::min::<T>);
operator!(Max, V::max::<T>);
operator!(And, V::and);
operator!(Or, V::or);
operator!(Xor, V::xor);

/// The operator on lanes of `T`, which are unsigned and first made 0 or 1 if it is `LOGICAL`.
pub struct Plain<T, Op, const LOGICAL: bool = false>(PhantomData<(T, Op)>);

impl<T: Element, Op: Operator, const LOGICAL: bool> Rule for Plain<T, Op, LOGICAL> {
    type Partial<V: Vector> = V;

    #[inline(always)]
    unsafe fn start<V: Vector>(first: V) -> V {
        if LOGICAL { first.min::<T>(V::splat::<T>(1)) } else { first }
    }

    #[inline(always)]
    unsafe fn combine<V: Vector>(partial: V, next: V) -> V {
        Op::apply::<V, T>(partial, Self::start(next))
    }

    /// Which NaN an instruction returns depends on the CPU and on the order that the compiler gave
    /// the operands. Ranks must agree, so every NaN is replaced by the same one.
    #[inline(always)]
    unsafe fn finish<V: Vector>(partial: V) -> V {
        if const { T::TYPE.is_float() } { partial.canonical::<T>() } else { partial }
    }
}

/// The operator on lanes that are widened to `f32`, and rounded once at the end.
pub struct Widened<T, Op>(PhantomData<(T, Op)>);

impl<T: Element, Op: Operator> Rule for Widened<T, Op> {
    type Partial<V: Vector> = [V; 2];

    #[inline(always)]
    unsafe fn start<V: Vector>(first: V) -> [V; 2] {
        if const { matches!(T::TYPE, DataType::F16) } {
            first.widen_f16()
        } else {
            first.widen_bf16()
        }
    }

    #[inline(always)]
    unsafe fn combine<V: Vector>(partial: [V; 2], next: V) -> [V; 2] {
        let next = Self::start(next);
        [Op::apply::<V, f32>(partial[0], next[0]), Op::apply::<V, f32>(partial[1], next[1])]
    }

    #[inline(always)]
    unsafe fn finish<V: Vector>([a, b]: [V; 2]) -> V {
        let wide = [a.canonical::<f32>(), b.canonical::<f32>()];
        if const { matches!(T::TYPE, DataType::F16) } {
            V::narrow_f16(wide)
        } else {
            V::narrow_bf16(wide)
        }
    }
}
