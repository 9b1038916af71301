//! The calls that a host has posted, and the only way in which a proxy submits commands.
//!
//! Submitting a command is safe here because every span in it is one of three kinds:
//!
//! - A host's buffer that the link has mapped. Its region counts as [used](Calls::uses), so the
//!   proxy's owner keeps it mapped, and the call cannot be removed while the engine has it.
//! - A host's buffer that is staged. Only its length is used, and whoever serves a piece checks it.
//! - A table of extents or the vote. Those are cells in lists that are never resized or freed
//!   before the proxy is.

use alloc::vec;
use alloc::vec::Vec;
use core::cell::Cell;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

use super::Host;
use super::host::Fetches;
use crate::call::{Call, Collective};
use crate::engine::raw::Frame;
use crate::engine::{
    CheckedCommand, Command, Engine, Extent, Fault, Location, Result, Share, Token,
};
use crate::link::{Geometry, Link, LinkError, RemoteKey};
use crate::memory::{RegionId, Span, View};
use crate::offload::{Bridge, Staging};
use crate::queues::{decrement, trim_map};
use crate::reduce::{DataType, ReduceOp};
use crate::wire::offload::{Descriptor, MAX_UNEVEN_OFFLOADS};

/// The length of what the DPUs reduce among themselves before a collective.
const VOTE_WORDS: usize = 7;

/// The token of every command that is not the host's.
const OWN: Token = Token::MAX;

/// A call that the host has posted and that is not complete.
pub struct Posted {
    pub command: Command,
    /// Its number among the host's collectives.
    pub number: u64,
    /// For the input, then the output.
    pub(super) remote_keys: [Option<RemoteKey>; 2],
    /// Where they lie, if they are mapped.
    pub mapped: Option<[Span; 2]>,
    is_running: bool,
}

/// What a proxy keeps of its host from one poll to the next.
#[derive(Default)]
pub struct Calls {
    ranks: usize,
    /// By the host's id for the call. It is a map so that a high id costs no more than a low one.
    posted: HashMap<u32, Posted>,
    /// How many of their mapped buffers lie in each region.
    regions: HashMap<RegionId, usize>,
    /// A pair of tables for each uneven call. Those end in order, so the pairs are used in turn.
    tables: Vec<Cell<u8>>,
    uneven_begun: usize,
    uneven_ended: usize,
    /// One vote. It is on the heap so that it stays where it is when the proxy moves.
    vote: Vec<Cell<[u64; VOTE_WORDS]>>,
    pub(super) fetches: Fetches,
    /// The staging memory of the first collective.
    pub(super) reserved: Option<View>,
    pub(super) is_reserved_in_use: bool,
}

impl Calls {
    pub fn new(ranks: u32) -> Self {
        Self { ranks: ranks as usize, vote: vec![Cell::default()], ..Self::default() }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.posted.len()
    }

    pub fn uses(&self, region: RegionId) -> bool {
        self.regions.contains_key(&region)
    }

    pub fn get(&self, id: u32) -> Result<&Posted> {
        self.posted.get(&id).ok_or(Fault::OutOfBounds)
    }

    /// The last vote: this DPU's own until its allreduce has ended, and then the result.
    pub fn vote(&self) -> [u64; VOTE_WORDS] {
        self.vote[0].get()
    }
}

impl<B: Bridge, S: Staging> Host<'_, B, S> {
    pub fn calls(&self) -> &Calls {
        self.calls
    }

    /// Forgets a call, unless the engine has it.
    pub fn remove(&mut self, id: u32) {
        let Calls { posted, regions, uneven_ended, .. } = &mut *self.calls;
        let Entry::Occupied(entry) = posted.entry(id) else { return };
        if !entry.get().is_running {
            let call = entry.remove();
            call.mapped.iter().flatten().for_each(|span| _ = decrement(regions, span.region));
            *uneven_ended += usize::from(call.command.call.collective.is_uneven());
            trim_map(posted);
        }
    }

    /// Records a call, and maps its buffers if the link can. Returns false if `id` is taken, or if
    /// there is no room for its tables.
    pub fn add(
        &mut self,
        id: u32,
        (call, tag): (Call, u64),
        descriptor: &Descriptor,
        share: Share,
    ) -> Result<bool, LinkError> {
        let is_uneven = call.collective.is_uneven();
        let uneven_calls = self.calls.uneven_begun - self.calls.uneven_ended;
        if self.calls.get(id).is_ok() || (is_uneven && uneven_calls == MAX_UNEVEN_OFFLOADS) {
            return Ok(false);
        }
        let mapped = self.map(descriptor)?;
        // A send has no commit stage, so it is staged even if it is mapped. Each piece is then
        // known to have been read while the host still exposed it, before it leaves.
        let local = mapped.filter(|_| call.collective != Collective::Send);
        let lengths = descriptor.buffers.map(|it| Span { len: it.len.get(), ..Span::EMPTY });
        let [input, output] = local.unwrap_or(lengths);
        let location = if local.is_some() { Location::Local } else { Location::Staged };
        let in_place = descriptor.in_place != 0;
        let command =
            Command { location, share, in_place, tag, ..Command::new(call, input, output) };

        let calls = &mut *self.calls;
        for span in mapped.iter().flatten() {
            *calls.regions.entry(span.region).or_default() += 1;
        }
        calls.uneven_begun += usize::from(is_uneven);
        let remote_keys = descriptor.buffers.map(|buffer| buffer.remote_key.get());
        let number = descriptor.number.get();
        calls.posted.insert(id, Posted { command, number, remote_keys, mapped, is_running: false });
        Ok(true)
    }

    /// Both of a call's buffers in this process, if the link can map them.
    fn map(&mut self, descriptor: &Descriptor) -> Result<Option<[Span; 2]>, LinkError> {
        let mut spans = [Span::EMPTY; 2];
        let buffers = spans.iter_mut().zip(&descriptor.buffers);
        for (span, buffer) in buffers.filter(|(_, buffer)| buffer.len.get() > 0) {
            let Some(remote_key) = buffer.remote_key.get() else { return Ok(None) };
            let Some(view) = self.host_link().map(&remote_key)? else { return Ok(None) };
            *span = view.span;
        }
        Ok(Some(spans))
    }

    /// Copies the host's next frame to the next one or two `awaited` tables of the latest uneven
    /// call, which is `id`. Returns false if the frame is not such tables.
    pub fn add_tables(&mut self, id: u32, awaited: &mut [bool; 2]) -> Result<bool, LinkError> {
        let Calls { ranks, posted, tables, uneven_begun, .. } = &mut *self.calls;
        let len = *ranks * size_of::<Extent>();
        let Some(frame) = Frame::peek(self.links.offload_link(0))? else { return Ok(false) };
        let sides = match *awaited {
            [true, true] if frame.len == 2 * len => 0..2,
            [true, _] if frame.len == len => 0..1,
            [false, true] if frame.len == len => 1..2,
            _ => return Ok(false),
        };
        let (Some(payload), Some(call)) = (frame.payload, posted.get_mut(&id)) else {
            return Ok(false);
        };
        if tables.is_empty() {
            tables.resize(MAX_UNEVEN_OFFLOADS * 2 * len, Cell::new(0));
        }
        let pair = &tables[uneven_begun.wrapping_sub(1) % MAX_UNEVEN_OFFLOADS * 2 * len..];
        let target = pair[sides.start * len..][..frame.len].as_ptr().cast::<u8>();
        // SAFETY: both have the frame's length, and cells may be written through a shared reference.
        unsafe { target.cast_mut().copy_from(payload.as_ptr(), frame.len) };
        let Command { input_extents, output_extents, .. } = &mut call.command;
        let extents = [input_extents, output_extents];
        for side in sides {
            *extents[side] = Span::private(pair[side * len..].as_ptr().cast(), len);
            awaited[side] = false;
        }
        Ok(true)
    }

    pub fn check(&mut self, id: u32, engine: &Engine) -> Result<CheckedCommand> {
        let command = self.calls.get(id)?.command;
        // SAFETY: see the module.
        unsafe { engine.check(&command, self) }.map_err(Fault::Refused)
    }

    /// Gives a call to the engine, to be cut up by `geometry` if not as usual.
    pub fn submit(
        &mut self,
        id: u32,
        geometry: Option<Geometry>,
        engine: &mut Engine,
    ) -> Result<()> {
        let call = self.calls.posted.get_mut(&id).filter(|call| !call.is_running);
        let call = call.ok_or(Fault::OutOfBounds)?;
        call.is_running = true;
        let command = Command { geometry, ..call.command };
        self.start(id.into(), &command, engine)
    }

    /// Starts to find the greatest of each word among the DPUs.
    pub fn submit_vote(&mut self, vote: [u64; VOTE_WORDS], engine: &mut Engine) -> Result<()> {
        let call = Call::new(Collective::Allreduce, DataType::U64, VOTE_WORDS as u64);
        self.calls.vote[0].set(vote);
        let span = Span::private(self.calls.vote[0].as_ptr().cast(), size_of_val(&vote));
        self.start(OWN, &Command::in_place(call.with_op(ReduceOp::Max), span), engine)
    }

    pub fn submit_barrier(&mut self, engine: &mut Engine) -> Result<()> {
        let call = Call::new(Collective::Barrier, DataType::U8, 0);
        self.start(OWN, &Command::new(call, Span::EMPTY, Span::EMPTY), engine)
    }

    fn start(&mut self, token: Token, command: &Command, engine: &mut Engine) -> Result<()> {
        // SAFETY: see the module.
        unsafe { engine.submit(token, command, self) }.map_err(Fault::Refused)
    }

    /// Takes a command that the engine has finished. It has an id if it is a send or a receive.
    pub fn completed(&mut self, engine: &mut Engine) -> Option<Option<u32>> {
        let id = u32::try_from(engine.completed()?).ok();
        let Some(call) = id.and_then(|id| self.calls.posted.get_mut(&id)) else {
            return Some(None);
        };
        call.is_running = false;
        Some(id.filter(|_| call.command.call.collective.is_tagged()))
    }
}
