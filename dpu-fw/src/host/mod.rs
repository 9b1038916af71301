//! A shard's host: the calls that it posts, and its memory.
//!
//! Nothing that a host sends is trusted. A descriptor is copied out of the link before it is checked.

#![allow(unsafe_code)]

mod memory;

use std::collections::VecDeque;

use outrigger_core::engine::{Command, Config, Engine, Extent, Fault, MAX_IN_FLIGHT, Place, Share};
use outrigger_core::link::{Grant, Incoming, LinkError};
use outrigger_core::memory::Span;
use outrigger_core::wire::offload::{Descriptor, MAX_UNEVEN_OFFLOADS};
use outrigger_core::wire::{FrameKind, Header};
use outrigger_fabric::driver::Links;
use outrigger_fabric::link::DrivenLink;
use outrigger_fabric::{Error, ErrorKind, Result};

use self::memory::{Fetches, staged_span};
use crate::session::Tally;

/// A call that the host has posted and that is not complete.
#[derive(Clone, Copy)]
struct Posted {
    /// For the input, then the output.
    grants: [Option<Grant>; 2],
    is_uneven: bool,
}

/// A call whose tables have yet to arrive.
struct Partial {
    number: u32,
    command: Command,
    awaits_table: [bool; 2],
}

pub struct Host {
    pub links: Links,
    shard: u16,
    ranks: usize,
    /// By the host's number for the call.
    posted: Box<[Option<Posted>]>,
    partial: Option<Partial>,
    /// A pair of tables for each uneven call. Those end in order, so the pairs are used in turn.
    tables: Vec<Extent>,
    uneven_begun: usize,
    uneven_ended: usize,
    /// Calls whose completions have yet to be sent.
    finished: VecDeque<u32>,
    in_flight: usize,
    fetches: Fetches,
}

impl Host {
    pub fn new(links: Links, shard: u16, config: &Config) -> Self {
        let ranks = config.ranks() as usize;
        Self {
            links,
            shard,
            ranks,
            posted: vec![None; MAX_IN_FLIGHT].into(),
            partial: None,
            tables: vec![Extent::default(); MAX_UNEVEN_OFFLOADS * 2 * ranks],
            uneven_begun: 0,
            uneven_ended: 0,
            finished: VecDeque::with_capacity(MAX_IN_FLIGHT),
            in_flight: 0,
            fetches: Fetches::default(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight == 0
    }

    fn host_link(&mut self) -> &mut dyn DrivenLink {
        self.links.offload_links()[0].as_mut()
    }

    /// Takes one frame from the host, if there is one.
    pub fn listen(&mut self, engine: &mut Engine, tally: &Tally) -> Result<bool> {
        let frame = match self.host_link().peek() {
            Ok(Some(frame)) => frame,
            // A host that leaves between calls has done nothing wrong.
            Err(LinkError::Closed) if self.is_idle() => return Ok(false),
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
            self.partial.take_if(|call| call.awaits_table == [false; 2])
        {
            // SAFETY: mapped spans stay mapped while a call is in flight, staged ones are checked
            // by whoever serves them, and the tables are not used again until this call ends.
            unsafe { engine.submit(number.into(), &command, self) }.map_err(|refusal| {
                Error::new(ErrorKind::Protocol, refusal).during("the host posted a bad call")
            })?;
            if self.shard == 0 {
                tally.count_posted(command.input.len.max(command.output.len));
            }
        }
        Ok(true)
    }

    /// Tells the host of the calls that have ended. Returns whether it did.
    pub fn complete(&mut self, engine: &mut Engine, tally: &Tally) -> Result<bool, LinkError> {
        while let Some(token) = engine.completed() {
            self.finished.push_back(token as u32);
            if self.shard == 0 {
                tally.count_completed();
            }
        }
        let waiting = self.finished.len();
        while let Some(&number) = self.finished.front()
            && self
                .host_link()
                .send_small(&Header::offload(FrameKind::Completion, number, 0), &[])?
        {
            self.finished.pop_front();
            self.in_flight -= 1;
            self.uneven_ended +=
                usize::from(self.posted[number as usize].take().is_some_and(|call| call.is_uneven));
        }
        Ok(self.finished.len() != waiting)
    }

    fn take_descriptor(&mut self, frame: &Incoming) -> Result<(), LinkError> {
        const MALFORMED: LinkError = LinkError::Protocol("a malformed descriptor");
        // SAFETY: the frame has not been released.
        let descriptor: Descriptor = unsafe { frame.read() }.ok_or(MALFORMED)?;
        let (number, call) =
            (frame.header.sequence.get(), frame.header.fingerprint.parse().ok_or(MALFORMED)?);
        let is_uneven = call.collective.is_uneven();
        let awaits_table = descriptor.buffers.map(|buffer| buffer.has_extents != 0);
        let has_room = !is_uneven || self.uneven_begun - self.uneven_ended < MAX_UNEVEN_OFFLOADS;
        let is_free = matches!(self.posted.get(number as usize), Some(None));
        if !is_free
            || !has_room
            || self.partial.is_some()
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
            index: self.shard,
            of: descriptor.workers.get().try_into().map_err(|_| MALFORMED)?,
        };
        (command.in_place, command.tag) = (descriptor.in_place != 0, frame.header.value.get());

        let grants = descriptor.buffers.map(|buffer| buffer.grant.get());
        self.posted[number as usize] = Some(Posted { grants, is_uneven });
        self.partial = Some(Partial { number, command, awaits_table });
        self.uneven_begun += usize::from(is_uneven);
        self.in_flight += 1;
        Ok(())
    }

    fn take_table(&mut self, frame: &Incoming) -> Result<(), LinkError> {
        const UNEXPECTED: LinkError = LinkError::Protocol("a table that no descriptor asked for");
        let call = self.partial.as_mut().ok_or(UNEXPECTED)?;
        let side = call.awaits_table.iter().position(|&awaits| awaits).ok_or(UNEXPECTED)?;
        let payload = frame
            .payload
            .filter(|_| frame.len == self.ranks * size_of::<Extent>())
            .ok_or(UNEXPECTED)?;
        let first = ((self.uneven_begun - 1) % MAX_UNEVEN_OFFLOADS * 2 + side) * self.ranks;
        // No reference is made to the list, since running calls point into its other tables.
        let table = self.tables.as_mut_ptr().wrapping_add(first).cast::<u8>();
        // SAFETY: the link lends that many bytes, which is one table, and no running call has this one.
        unsafe { table.copy_from(payload, frame.len) };
        call.awaits_table[side] = false;
        *[&mut call.command.input_extents, &mut call.command.output_extents][side] =
            Span::private(table, frame.len);
        Ok(())
    }
}
