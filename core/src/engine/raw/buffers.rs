//! The owners of local memory, and the pins that keep them from giving it up too early.

use core::cell::Cell;
use core::num::NonZeroUsize;
use core::ptr;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::{Bytes, BytesMut, OutOfBounds};
use crate::engine::{Command, Result, ScratchUse, Token, Transport};
use crate::memory::{RegionId, Span, View};

/// Counts the uses that links are making of one owner's memory.
#[derive(Default)]
pub struct Pins {
    /// Drawn at the first use, so that a call whose frames are all copied does not pay for it.
    id: Cell<Option<NonZeroUsize>>,
    count: Cell<usize>,
}

impl Pins {
    pub(super) fn add(&self) -> Pin {
        static DRAWN: AtomicUsize = AtomicUsize::new(0);
        let draw = || NonZeroUsize::MIN.saturating_add(DRAWN.fetch_add(1, Relaxed));
        let id = self.id.get().unwrap_or_else(draw);
        self.id.set(Some(id));
        self.count.set(self.count.get() + 1);
        Pin(id)
    }
}

/// One use of an owner's memory. Code outside this module gets it only after the use has ended.
#[must_use = "the memory's owner cannot finish until the pin is removed"]
#[derive(PartialEq, Eq)]
pub struct Pin(NonZeroUsize);

impl Pin {
    /// Takes the pin out of whichever of `owners` it was put in.
    #[inline]
    pub fn remove<const N: usize>(self, owners: [&Pins; N]) {
        if let Some(pins) = owners.iter().find(|pins| pins.id.get() == Some(self.0)) {
            pins.count.set(pins.count.get() - 1);
        }
    }
}

/// A range of an owner's memory, which may be given to a link.
#[derive(Clone, Copy)]
pub struct Slice<'a> {
    pub(super) view: View,
    pub(super) is_writable: bool,
    pub(super) pins: &'a Pins,
}

impl<'a> Slice<'a> {
    /// `whole` must be valid for as long as `pins` is borrowed or has a pin.
    #[inline(always)]
    fn of(whole: &View, offset: u64, len: u64, pins: &'a Pins) -> Result<Self, OutOfBounds> {
        if offset.checked_add(len).is_none_or(|end| end > whole.span.len) {
            return Err(OutOfBounds);
        }
        let span = Span { offset: whole.span.offset.wrapping_add(offset), len, ..whole.span };
        let address = whole.address.wrapping_add(offset as usize);
        Ok(Self { view: View { span, address }, is_writable: true, pins })
    }

    /// Whether a peer on this host can use it where it lies. An empty one is in nobody's way.
    #[inline]
    pub fn is_mappable(self) -> bool {
        self.view.span.region.is_mappable() || self.view.is_empty()
    }

    /// Whether it lies outside every region.
    #[inline]
    pub fn is_private(self) -> bool {
        self.view.span.region == RegionId::PRIVATE
    }

    #[inline(always)]
    pub fn bytes(self) -> Bytes<'a> {
        // SAFETY: the range lies in memory that its owner keeps while it is borrowed.
        unsafe { Bytes::new(self.view.address, self.view.len()) }
    }

    /// Fails for anything but a call's output and scratch.
    #[inline(always)]
    pub fn bytes_mut(self) -> Result<BytesMut<'a>, OutOfBounds> {
        // SAFETY: as for `bytes`, and this memory was given to be written.
        let bytes = || unsafe { BytesMut::new(self.view.address, self.view.len()) };
        self.is_writable.then(bytes).ok_or(OutOfBounds)
    }
}

/// The indices of a call's buffers.
pub const INPUT: usize = 0;
pub const OUTPUT: usize = 1;
pub const INPUT_EXTENTS: usize = 2;
pub const OUTPUT_EXTENTS: usize = 3;

/// The first `N` buffers of a call, and the token that gives them back to its caller.
pub struct CallBuffers<const N: usize> {
    pub(super) token: Token,
    lens: [u64; N],
    /// Empty for a buffer that this process cannot reach.
    views: [View; N],
    /// The index of the only one that may be written.
    writable: usize,
    pins: Pins,
}

impl<const N: usize> Default for CallBuffers<N> {
    fn default() -> Self {
        Self { token: 0, lens: [0; N], views: [View::EMPTY; N], writable: N, pins: Pins::default() }
    }
}

impl<const N: usize> CallBuffers<N> {
    /// Looks up the command's buffers. Without `has_data`, the input and output have only lengths.
    ///
    /// # Safety
    ///
    /// The buffers must be readable, and the output writable, until [`Self::finish`] has returned
    /// the token, or else until this value is no longer used and the links are quiesced.
    #[inline(always)]
    pub unsafe fn new(
        token: Token,
        command: &Command,
        has_data: bool,
        transport: &mut impl Transport,
    ) -> Self {
        let spans = [command.input, command.output, command.input_extents, command.output_extents];
        let mut buffers = Self { token, writable: OUTPUT, ..Self::default() };
        for (index, span) in spans.into_iter().enumerate().take(N) {
            buffers.look_up(index, span, has_data || index > OUTPUT, transport);
        }
        buffers
    }

    /// The same in place for the input and output of a call with no tables. If either cannot be
    /// reached, it keeps neither and returns false.
    ///
    /// # Safety
    ///
    /// As for [`Self::new`].
    #[inline(always)]
    pub unsafe fn refill(
        &mut self,
        token: Token,
        command: &Command,
        transport: &mut impl Transport,
    ) -> bool {
        (self.token, self.writable) = (token, OUTPUT);
        let is_mapped = self.look_up(INPUT, command.input, true, transport)
            && self.look_up(OUTPUT, command.output, true, transport);
        if !is_mapped {
            self.views = [View::EMPTY; N];
        }
        is_mapped
    }

    /// Returns whether the buffer is mapped. The input comes before the output.
    #[inline(always)]
    fn look_up(
        &mut self,
        index: usize,
        span: Span,
        has_data: bool,
        transport: &mut impl Transport,
    ) -> bool {
        let input = self.views[INPUT];
        let address = match span.region {
            _ if span.len == 0 || !has_data => None,
            RegionId::PRIVATE => Some(ptr::with_exposed_provenance_mut(span.offset as usize)),
            _ if index == OUTPUT && span == input.span => Some(input.address),
            _ => transport.address(span),
        };
        self.lens[index] = span.len;
        // In place. A view from the stack would be copied in wider words than it was built in, which stalls.
        let view = &mut self.views[index];
        match address {
            Some(address) => (view.span, view.address) = (span, address),
            None => *view = View::EMPTY,
        }
        address.is_some() || span.len == 0
    }

    /// Keeps one buffer, as number 0.
    pub fn only(self, index: usize) -> CallBuffers<1> {
        let Self { token, lens, views, writable, pins } = self;
        let writable = if index == writable { 0 } else { usize::MAX };
        CallBuffers { token, lens: [lens[index]], views: [views[index]], writable, pins }
    }

    #[inline(always)]
    pub fn len(&self, index: usize) -> u64 {
        self.lens[index]
    }

    /// Whether the buffer is in this process's address space.
    #[inline(always)]
    pub fn is_mapped(&self, index: usize) -> bool {
        self.views[index].span.len == self.lens[index]
    }

    #[inline(always)]
    pub fn slice(&self, index: usize, offset: u64, len: u64) -> Result<Slice<'_>, OutOfBounds> {
        let slice = Slice::of(&self.views[index], offset, len, &self.pins)?;
        Ok(Slice { is_writable: index == self.writable, ..slice })
    }

    #[inline]
    pub fn whole(&self, index: usize) -> Result<Slice<'_>, OutOfBounds> {
        self.slice(index, 0, self.len(index))
    }

    #[inline(always)]
    pub fn pins(&self) -> &Pins {
        &self.pins
    }

    pub fn token(&self) -> Token {
        self.token
    }

    /// Gives up the buffers and returns the token. Fails if a link may still be using them.
    #[inline(always)]
    pub fn finish(&mut self) -> Result<Token, OutOfBounds> {
        if self.pins.count.get() > 0 {
            return Err(OutOfBounds);
        }
        self.views.iter_mut().for_each(|view| view.span.len = 0);
        Ok(self.token)
    }
}

/// Memory for partial results or staged pieces: the engine's own, or borrowed while it is needed.
#[derive(smart_default::SmartDefault)]
pub struct Scratch {
    #[default(View::EMPTY)]
    view: View,
    /// `None` if the memory is the engine's own.
    borrowed_for: Option<ScratchUse>,
    pins: Pins,
}

impl Scratch {
    /// # Safety
    ///
    /// The memory must be writable until this value is no longer used and the links are quiesced.
    pub unsafe fn own(view: View) -> Self {
        Self { view, ..Self::default() }
    }

    pub fn borrowing(purpose: ScratchUse) -> Self {
        Self { borrowed_for: Some(purpose), ..Self::default() }
    }

    /// Borrows `bytes` unless it has memory already. Returns false if that must be waited for.
    #[inline(always)]
    pub fn reserve(&mut self, bytes: u64, transport: &mut impl Transport) -> Result<bool> {
        if bytes > 0
            && self.view.is_empty()
            && let Some(purpose) = self.borrowed_for
        {
            let Some(block) = transport.borrow_scratch(purpose, bytes as usize)? else {
                return Ok(false);
            };
            self.view = block;
        }
        Ok(true)
    }

    #[inline(always)]
    pub fn slice(&self, offset: u64, len: u64) -> Result<Slice<'_>, OutOfBounds> {
        Slice::of(&self.view, offset, len, &self.pins)
    }

    #[inline(always)]
    pub fn pins(&self) -> &Pins {
        &self.pins
    }

    /// Returns borrowed memory to the transport, unless a link may still be using it.
    #[inline]
    pub fn give_back(&mut self, transport: &mut impl Transport) {
        if !self.view.is_empty()
            && self.pins.count.get() == 0
            && let Some(purpose) = self.borrowed_for
        {
            transport.return_scratch(purpose, core::mem::replace(&mut self.view, View::EMPTY));
        }
    }
}
