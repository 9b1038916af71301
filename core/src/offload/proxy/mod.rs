//! A DPU's engine, which runs the calls that its host posts.
//!
//! Nothing that a host sends is trusted. A descriptor is copied out of the link before it is checked.

mod memory;

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::vec;
use alloc::vec::Vec;

use self::memory::{Fetches, staged_span};
use super::Bridge;
use crate::call::Call;
use crate::engine::{Command, Engine, Extent, Fault, MAX_IN_FLIGHT, Place, Share};
use crate::link::{Grant, Incoming, Link, LinkError};
use crate::memory::{RegionId, Span};
use crate::schedule::Algorithm;
use crate::wire::offload::{Descriptor, MAX_UNEVEN_OFFLOADS};
use crate::wire::{FrameKind, Header};

/// What a [`Proxy`] has its owner count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A call was accepted, whose longer buffer has this many bytes.
    Posted(u64),
    /// A call has ended. The host has yet to hear of it.
    Completed,
}

/// More than the collectives that wait, and those that the engine remembers.
const KEPT_NUMBERS: usize = 2 * MAX_IN_FLIGHT;

/// A call that the host has posted and that is not complete.
#[derive(Clone, Copy)]
struct Posted {
    /// For the input, then the output.
    grants: [Option<Grant>; 2],
    /// Where they lie, if they are mapped.
    regions: Option<[RegionId; 2]>,
    is_uneven: bool,
}

/// A call whose tables have yet to arrive.
struct Partial {
    number: u32,
    command: Command,
    awaits_table: [bool; 2],
}

/// Stands in for a host's rank, on one of its DPU's workers.
pub struct Proxy {
    engine: Engine,
    calls: Calls,
}

struct Calls {
    worker: u16,
    ranks: usize,
    /// By the host's number for the call.
    posted: Box<[Option<Posted>]>,
    partial: Option<Partial>,
    /// The host's number for each collective, by the engine's. The engine sees only some of them.
    numbers: Box<[u64]>,
    /// A pair of tables for each uneven call. Those end in order, so the pairs are used in turn.
    tables: Vec<Extent>,
    uneven_begun: usize,
    uneven_ended: usize,
    /// Calls whose completions have yet to be sent.
    finished: VecDeque<u32>,
    in_flight: usize,
    fetches: Fetches,
}

/// The host during one poll. It is the engine's transport.
struct Host<'a, B> {
    links: &'a mut B,
    calls: &'a mut Calls,
}

impl Proxy {
    /// The proxy on worker number `worker`. Its `engine` must be one that stages.
    pub fn new(engine: Engine, worker: u16) -> Self {
        let ranks = engine.config().ranks() as usize;
        let calls = Calls {
            worker,
            ranks,
            posted: vec![None; MAX_IN_FLIGHT].into(),
            partial: None,
            numbers: vec![0; KEPT_NUMBERS].into(),
            tables: vec![Extent::default(); MAX_UNEVEN_OFFLOADS * 2 * ranks],
            uneven_begun: 0,
            uneven_ended: 0,
            finished: VecDeque::with_capacity(MAX_IN_FLIGHT),
            in_flight: 0,
            fetches: Fetches::default(),
        };
        Self { engine, calls }
    }

    /// Its engine.
    #[inline]
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// See [`Engine::take_choice`].
    #[inline]
    pub fn take_choice(&mut self) -> Option<(Call, Algorithm)> {
        self.engine.take_choice()
    }

    /// Whether some call has a buffer in `region`.
    pub fn uses(&self, region: RegionId) -> bool {
        self.calls
            .posted
            .iter()
            .flatten()
            .flat_map(|call| call.regions)
            .flatten()
            .any(|it| it == region)
    }

    /// Does a bounded amount of work and returns whether there was any, as [`Engine::poll`] does.
    ///
    /// # Safety
    ///
    /// `links` must be the same at every poll, and must keep the regions that the proxy
    /// [uses](Proxy::uses), and its peers' windows while its engine may hold any.
    #[inline]
    pub unsafe fn poll(
        &mut self,
        links: &mut impl Bridge,
        mut note: impl FnMut(Event),
    ) -> Result<bool, Fault> {
        let (engine, mut host) = (&mut self.engine, Host { links, calls: &mut self.calls });
        let mut moved = host.listen(engine, &mut note)?;
        moved |= engine.poll(&mut host).map_err(|fault| host.calls.renumber(fault))?;
        Ok(moved | host.complete(engine, &mut note).map_err(Fault::Host)?)
    }
}

impl Calls {
    /// Names a collective as the user would.
    #[cold]
    fn renumber(&self, mut fault: Fault) -> Fault {
        if let Fault::Mismatch { number, ours: call, .. } | Fault::Length { number, call, .. } =
            &mut fault
            && !call.collective.is_tagged()
        {
            *number = self.numbers[*number as usize % KEPT_NUMBERS];
        }
        fault
    }
}

impl<B: Bridge> Host<'_, B> {
    fn host_link(&mut self) -> &mut B::Link {
        self.links.offload_link(0)
    }

    /// Takes one frame from the host, if there is one.
    fn listen(&mut self, engine: &mut Engine, mut note: impl FnMut(Event)) -> Result<bool, Fault> {
        let is_idle = self.calls.in_flight == 0;
        let frame = match self.host_link().peek() {
            Ok(Some(frame)) => frame,
            // A host that leaves between calls has done nothing wrong.
            Err(LinkError::Closed) if is_idle => return Ok(false),
            other => return Ok(other.map_err(Fault::Host)?.is_some()),
        };
        let taken = match FrameKind::from_code(frame.header.kind) {
            Some(FrameKind::Descriptor) => self.take_descriptor(&frame),
            Some(FrameKind::Extents) => self.take_table(&frame),
            Some(FrameKind::Fetched) => self.take_fetched(&frame),
            _ => Err(LinkError::Protocol("a frame that a host does not send")),
        };
        taken.and_then(|()| self.host_link().release()).map_err(Fault::Host)?;
        if let Some(Partial { number, command, .. }) =
            self.calls.partial.take_if(|call| call.awaits_table == [false; 2])
        {
            // SAFETY: mapped spans stay mapped while a call uses them, staged ones are checked
            // by whoever serves them, and the tables are not used again until this call ends.
            unsafe { engine.submit(number.into(), &command, self) }.map_err(Fault::Refused)?;
            if !command.call.collective.is_tagged() {
                self.calls.numbers[engine.submitted() as usize % KEPT_NUMBERS] = command.tag;
            }
            note(Event::Posted(command.input.len.max(command.output.len)));
        }
        Ok(true)
    }

    /// Tells the host of the calls that have ended. Returns whether it did.
    fn complete(
        &mut self,
        engine: &mut Engine,
        mut note: impl FnMut(Event),
    ) -> Result<bool, LinkError> {
        while let Some(token) = engine.completed() {
            self.calls.finished.push_back(token as u32);
            note(Event::Completed);
        }
        let waiting = self.calls.finished.len();
        while let Some(&number) = self.calls.finished.front()
            && self
                .host_link()
                .send_small(&Header::offload(FrameKind::Completion, number, 0), &[])?
        {
            self.calls.finished.pop_front();
            self.calls.in_flight -= 1;
            self.calls.uneven_ended += usize::from(
                self.calls.posted[number as usize].take().is_some_and(|call| call.is_uneven),
            );
        }
        Ok(self.calls.finished.len() != waiting)
    }

    fn take_descriptor(&mut self, frame: &Incoming) -> Result<(), LinkError> {
        const MALFORMED: LinkError = LinkError::Protocol("a malformed descriptor");
        // SAFETY: the frame has not been released.
        let descriptor: Descriptor = unsafe { frame.read() }.ok_or(MALFORMED)?;
        let (number, call) =
            (frame.header.sequence.get(), frame.header.fingerprint.parse().ok_or(MALFORMED)?);
        let is_uneven = call.collective.is_uneven();
        let awaits_table = descriptor.buffers.map(|buffer| buffer.has_extents != 0);
        let has_room =
            !is_uneven || self.calls.uneven_begun - self.calls.uneven_ended < MAX_UNEVEN_OFFLOADS;
        let is_free = matches!(self.calls.posted.get(number as usize), Some(None));
        if !is_free
            || !has_room
            || self.calls.partial.is_some()
            || (awaits_table != [false; 2] && !is_uneven)
        {
            return Err(LinkError::Protocol("a descriptor out of turn"));
        }

        let staged =
            [0, 1].map(|side| staged_span(number, side, descriptor.buffers[side].len.get()));
        let mapped = self.map(&descriptor)?;
        let [input, output] = mapped.unwrap_or(staged);
        let mut command = Command::new(call, input, output);
        command.place = if mapped.is_some() { Place::Here } else { Place::Staged };
        command.share = Share {
            index: self.calls.worker,
            of: descriptor.workers.get().try_into().map_err(|_| MALFORMED)?,
        };
        (command.in_place, command.tag) = (descriptor.in_place != 0, frame.header.value.get());
        // Never 0, which is no mark.
        command.mark = command.tag as u16 | 1 << 15;

        let grants = descriptor.buffers.map(|buffer| buffer.grant.get());
        let regions = mapped.map(|spans| spans.map(|span| span.region));
        self.calls.posted[number as usize] = Some(Posted { grants, regions, is_uneven });
        self.calls.partial = Some(Partial { number, command, awaits_table });
        self.calls.uneven_begun += usize::from(is_uneven);
        self.calls.in_flight += 1;
        Ok(())
    }

    fn take_table(&mut self, frame: &Incoming) -> Result<(), LinkError> {
        const UNEXPECTED: LinkError = LinkError::Protocol("a table that no descriptor asked for");
        let call = self.calls.partial.as_mut().ok_or(UNEXPECTED)?;
        let side = call.awaits_table.iter().position(|&awaits| awaits).ok_or(UNEXPECTED)?;
        let payload = frame
            .payload
            .filter(|_| frame.len == self.calls.ranks * size_of::<Extent>())
            .ok_or(UNEXPECTED)?;
        let first =
            ((self.calls.uneven_begun - 1) % MAX_UNEVEN_OFFLOADS * 2 + side) * self.calls.ranks;
        // No reference is made to the list, since running calls point into its other tables.
        let table = self.calls.tables.as_mut_ptr().wrapping_add(first).cast::<u8>();
        // SAFETY: the link lends that many bytes, which is one table, and no running call has this one.
        unsafe { table.copy_from(payload, frame.len) };
        call.awaits_table[side] = false;
        *[&mut call.command.input_extents, &mut call.command.output_extents][side] =
            Span::private(table, frame.len);
        Ok(())
    }
}
