//! The arithmetic of each type and operator, written once for all instruction sets.
//!
//! The methods are unsafe only because [`Vector`]'s are: they need the register's instruction set.

#![allow(unsafe_code, unsafe_op_in_unsafe_fn)]

use core::marker::PhantomData;

use half::{bf16, f16};

use super::vector::Vector;
use super::walk::{Entries, Loops};
use super::{DataType, Element, ReduceOp};

/// How one register from each source becomes one register of the result.
pub trait Rule {
    /// The result so far.
    type Partial<V: Vector>: Copy;

    unsafe fn start<V: Vector>(first: V) -> Self::Partial<V>;
    unsafe fn combine<V: Vector>(partial: Self::Partial<V>, next: V) -> Self::Partial<V>;
    unsafe fn finish<V: Vector>(partial: Self::Partial<V>, divisor: u32) -> V;
}

/// The loops for a pair, if it makes sense. Pairs that compute the same bits share their code.
pub fn select<E: Entries>(dtype: DataType, op: ReduceOp) -> Option<Loops> {
    macro_rules! integer {
        ($int:ty, $unsigned:ty) => {
            match op {
                ReduceOp::Sum | ReduceOp::Avg => E::loops::<Integer<$unsigned, Add>>(),
                ReduceOp::Prod => E::loops::<Integer<$unsigned, Mul>>(),
                ReduceOp::Min => E::loops::<Integer<$int, Min>>(),
                ReduceOp::Max => E::loops::<Integer<$int, Max>>(),
                ReduceOp::Band => E::loops::<Integer<u8, And>>(),
                ReduceOp::Bor => E::loops::<Integer<u8, Or>>(),
                ReduceOp::Bxor => E::loops::<Integer<u8, Xor>>(),
                ReduceOp::Land => E::loops::<Logical<$unsigned, And>>(),
                ReduceOp::Lor => E::loops::<Logical<$unsigned, Or>>(),
                ReduceOp::Lxor => E::loops::<Logical<$unsigned, Xor>>(),
            }
        };
    }
    macro_rules! float {
        ($rule:ident, $float:ty) => {
            match op {
                ReduceOp::Sum | ReduceOp::Avg => E::loops::<$rule<$float, Add>>(),
                ReduceOp::Prod => E::loops::<$rule<$float, Mul>>(),
                ReduceOp::Min => E::loops::<$rule<$float, Min>>(),
                ReduceOp::Max => E::loops::<$rule<$float, Max>>(),
                _ => return None,
            }
        };
    }
    Some(match dtype {
        DataType::I8 => integer!(i8, u8),
        DataType::I16 => integer!(i16, u16),
        DataType::I32 => integer!(i32, u32),
        DataType::I64 => integer!(i64, u64),
        DataType::U8 => integer!(u8, u8),
        DataType::U16 => integer!(u16, u16),
        DataType::U32 => integer!(u32, u32),
        DataType::U64 => integer!(u64, u64),
        DataType::F16 => float!(Half, f16),
        DataType::Bf16 => float!(Half, bf16),
        DataType::F32 => float!(Float, f32),
        DataType::F64 => float!(Float, f64),
    })
}

trait Operator {
    /// Whether the result may be an average.
    const DIVIDES: bool;

    unsafe fn apply<V: Vector, T: Element>(a: V, b: V) -> V;
}

macro_rules! operator {
    ($name:ident, divides: $divides:literal, $method:expr) => {
        struct $name;

        impl Operator for $name {
            const DIVIDES: bool = $divides;

            #[inline(always)]
            unsafe fn apply<V: Vector, T: Element>(a: V, b: V) -> V {
                $method(a, b)
            }
        }
    };
}

operator!(Add, divides: true, V::add::<T>);
operator!(Mul, divides: false, V::mul::<T>);
operator!(Min, divides: false, V::min::<T>);
operator!(Max, divides: false, V::max::<T>);
operator!(And, divides: false, V::and);
operator!(Or, divides: false, V::or);
operator!(Xor, divides: false, V::xor);

/// The operator as it is. The kernel divides an average afterwards.
struct Integer<T, Op>(PhantomData<(T, Op)>);

impl<T: Element, Op: Operator> Rule for Integer<T, Op> {
    type Partial<V: Vector> = V;

    #[inline(always)]
    unsafe fn start<V: Vector>(first: V) -> V {
        first
    }

    #[inline(always)]
    unsafe fn combine<V: Vector>(partial: V, next: V) -> V {
        Op::apply::<V, T>(partial, next)
    }

    #[inline(always)]
    unsafe fn finish<V: Vector>(partial: V, _: u32) -> V {
        partial
    }
}

/// A bitwise operator on lanes that are first made 0 or 1.
struct Logical<T, Op>(PhantomData<(T, Op)>);

impl<T: Element, Op: Operator> Rule for Logical<T, Op> {
    type Partial<V: Vector> = V;

    #[inline(always)]
    unsafe fn start<V: Vector>(first: V) -> V {
        first.truth::<T>()
    }

    #[inline(always)]
    unsafe fn combine<V: Vector>(partial: V, next: V) -> V {
        Op::apply::<V, T>(partial, next.truth::<T>())
    }

    #[inline(always)]
    unsafe fn finish<V: Vector>(partial: V, _: u32) -> V {
        partial
    }
}

/// Which NaN an instruction returns depends on the CPU and on the order that the compiler gave the
/// operands. Ranks must agree, so every NaN is replaced by the same one.
struct Float<T, Op>(PhantomData<(T, Op)>);

impl<T: Element, Op: Operator> Rule for Float<T, Op> {
    type Partial<V: Vector> = V;

    #[inline(always)]
    unsafe fn start<V: Vector>(first: V) -> V {
        first
    }

    #[inline(always)]
    unsafe fn combine<V: Vector>(partial: V, next: V) -> V {
        Op::apply::<V, T>(partial, next)
    }

    #[inline(always)]
    unsafe fn finish<V: Vector>(partial: V, divisor: u32) -> V {
        let divides = Op::DIVIDES && divisor != 1;
        if divides { partial.divide::<T>(divisor) } else { partial }.canonical::<T>()
    }
}

/// [`Float`] on lanes that are widened to `f32`, and rounded once at the end.
struct Half<T, Op>(PhantomData<(T, Op)>);

impl<T: Element, Op: Operator> Rule for Half<T, Op> {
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
    unsafe fn finish<V: Vector>([a, b]: [V; 2], divisor: u32) -> V {
        let wide = [Float::<f32, Op>::finish(a, divisor), Float::<f32, Op>::finish(b, divisor)];
        if const { matches!(T::TYPE, DataType::F16) } {
            V::narrow_f16(wide)
        } else {
            V::narrow_bf16(wide)
        }
    }
}
