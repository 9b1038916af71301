//! The memory that a call can be given.
//!
//! A call takes one buffer and works in place, or an `(input, output)` pair. A blocking call borrows
//! them. A call that runs in the background owns them until it ends, so that safety never depends
//! on a destructor.

mod buffer;
mod foreign;
mod unowned;

use outrigger_core::memory::Span;
use outrigger_core::reduce::{DataType, Element};

pub use buffer::Buffer;
pub use foreign::Foreign;
pub use outrigger_fabric::Registration;
pub use unowned::Unowned;

use self::sealed::{Operands, Readable, Writable};
use crate::{Result, invalid};

/// Elements that a call can read and write: a slice, an array, a `Vec`, a [`Buffer`] or a [`Foreign`].
pub trait Data: Writable {}

/// What a blocking call takes: `&mut data`, or `(&input, &mut output)`.
pub trait Borrowed: Operands {}

/// What a background call takes and gives back: a [`Buffer`], a `Vec` or a [`Foreign`], a pair of
/// them as `(input, output)`, or `()` for a barrier.
pub trait Owned: Operands + Send + Unpin + 'static {}

/// A call's memory, with its type erased.
#[derive(Clone, Copy, Debug)]
pub enum Described {
    One(DataType, Span),
    Pair((DataType, Span), (DataType, Span)),
}

fn byte_length(count: usize, dtype: DataType) -> Result<usize> {
    let bytes = count.checked_mul(dtype.size()).filter(|&bytes| isize::try_from(bytes).is_ok());
    bytes.ok_or_else(|| invalid(format_args!("a count of {count} overflows the address space")))
}

pub mod sealed {
    use super::{DataType, Described, Span};

    pub trait Readable {
        /// Keeps the two of a pair to one type, where types are known.
        type Element;

        fn as_input(&self) -> (DataType, Span);
    }

    pub trait Writable: Readable {
        fn as_output(&mut self) -> (DataType, Span);

        /// Gives up for good any memory that another process may still write. Returns whether there
        /// was any.
        fn quarantine(&mut self) -> bool {
            false
        }
    }

    pub trait Operands {
        fn describe(&mut self) -> Described;

        /// See [`Writable::quarantine`].
        fn quarantine(&mut self) -> bool {
            false
        }
    }

    /// Data that stays where it is when its owner moves.
    pub trait Pinned: Writable + Send + Unpin + 'static {}
}

macro_rules! private_data {
    ($([$($generics:tt)*] $type:ty),+) => {$(
        impl<T: Element, $($generics)*> Readable for $type {
            type Element = T;

            #[inline]
            fn as_input(&self) -> (DataType, Span) {
                (T::TYPE, Span::private(self.as_ptr().cast(), size_of::<T>() * self.len()))
            }
        }

        impl<T: Element, $($generics)*> Writable for $type {
            #[inline]
            fn as_output(&mut self) -> (DataType, Span) {
                (T::TYPE, Span::private(self.as_mut_ptr().cast(), size_of::<T>() * self.len()))
            }
        }

        impl<T: Element, $($generics)*> Data for $type {}
    )+};
}

private_data!([] [T], [const N: usize] [T; N], [] Vec<T>);

impl<T: Element + Unpin> sealed::Pinned for Vec<T> {}

impl<D: Data + ?Sized> Borrowed for &mut D {}

impl<D: Data + ?Sized> Operands for &mut D {
    #[inline]
    fn describe(&mut self) -> Described {
        let (dtype, span) = self.as_output();
        Described::One(dtype, span)
    }

    fn quarantine(&mut self) -> bool {
        Writable::quarantine(*self)
    }
}

impl<I: Data + ?Sized, O: Data<Element = I::Element> + ?Sized> Borrowed for (&I, &mut O) {}

impl<I: Data + ?Sized, O: Data + ?Sized> Operands for (&I, &mut O) {
    #[inline]
    fn describe(&mut self) -> Described {
        Described::Pair(self.0.as_input(), self.1.as_output())
    }

    fn quarantine(&mut self) -> bool {
        Writable::quarantine(self.1)
    }
}

macro_rules! owned_data {
    ($([$($generics:tt)*] $type:ty),+) => {$(
        impl<$($generics)*> Owned for $type {}

        impl<$($generics)*> Operands for $type {
            #[inline]
            fn describe(&mut self) -> Described {
                let (dtype, span) = self.as_output();
                Described::One(dtype, span)
            }

            fn quarantine(&mut self) -> bool {
                Writable::quarantine(self)
            }
        }

        impl<O: sealed::Pinned<Element = <$type as Readable>::Element>, $($generics)*> Owned for ($type, O) {}

        impl<O: Writable, $($generics)*> Operands for ($type, O) {
            #[inline]
            fn describe(&mut self) -> Described {
                Described::Pair(self.0.as_input(), self.1.as_output())
            }

            fn quarantine(&mut self) -> bool {
                Writable::quarantine(&mut self.1)
            }
        }
    )+};
}

owned_data!([T: Element + Unpin] Vec<T>, [T: Element + Unpin] Buffer<T>, [] Foreign);

impl Borrowed for () {}

impl Owned for () {}

impl Operands for () {
    fn describe(&mut self) -> Described {
        Described::One(DataType::U8, Span::EMPTY)
    }
}

pub struct ReadOnly<'a, D: ?Sized>(pub &'a D);

impl<D: Data + ?Sized> Borrowed for ReadOnly<'_, D> {}

impl<D: Data + ?Sized> Operands for ReadOnly<'_, D> {
    fn describe(&mut self) -> Described {
        let (dtype, span) = self.0.as_input();
        Described::Pair((dtype, span), (dtype, Span::EMPTY))
    }
}
