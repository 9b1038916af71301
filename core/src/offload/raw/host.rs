//! The transport of a proxy's engine: the links to the other DPUs, and the host's memory.
//!
//! A staged piece moves in the cheapest way that the link to the host allows. It is copied from a
//! mapping, or read and written by RDMA or cross-memory attach. Failing those, the host's CPU is asked
//! for it with a `Fetch` frame, and is handed it in a `Store` frame.

use alloc::collections::VecDeque;
use core::task::Poll;

use super::Calls;
use crate::Rank;
use crate::engine::raw::Frame;
use crate::engine::{Channel, Direction, HostPiece, Result, ScratchUse, Transport};
use crate::link::{Access, Link, LinkError, Outgoing, RemoteKey, Route, Sent, Started, Ticket};
use crate::memory::{Span, View};
use crate::offload::{Bridge, Priority, Reach, Staging, Step};
use crate::wire::offload::{Fetch, MaybeRemoteKey};
use crate::wire::{FrameKind, Header, Le64};

/// The most pieces that the host is asked for at once.
const MAX_FETCHES: usize = 64;

/// Marks a ticket that counts answered fetches, and is not the link's. The bare mark is always
/// done.
const COUNTED: u64 = 1 << 63;

/// The pieces that the host has been asked for. It answers in order.
#[derive(Default)]
pub struct Fetches {
    unanswered: VecDeque<(View, Option<RemoteKey>)>,
    answered: u64,
}

/// The host during one poll.
pub struct Host<'a, B, S> {
    pub(super) links: &'a mut B,
    staging: &'a mut S,
    pub(super) calls: &'a mut Calls,
}

impl<'a, B: Bridge, S: Staging> Host<'a, B, S> {
    /// # Safety
    ///
    /// As for [`Proxy::poll`](crate::offload::Proxy::poll). Its methods must all be given the
    /// engine that belongs with `calls`.
    pub unsafe fn new(links: &'a mut B, staging: &'a mut S, calls: &'a mut Calls) -> Self {
        Self { links, staging, calls }
    }

    pub fn host_link(&mut self) -> &mut B::Link {
        self.links.offload_link(0)
    }

    /// Fails if the host has taken back a mapped call's buffers. What was read from them may then
    /// have been written after the call returned, and no peer may take it for a result.
    pub fn check_still_exposed(&mut self, id: u32) -> Result<(), LinkError> {
        let mapped = self.calls.get(id).ok().filter(|call| call.mapped.is_some());
        let remote_keys = mapped.map(|call| call.remote_keys).unwrap_or_default();
        remote_keys.iter().flatten().try_for_each(|key| self.host_link().map(key).map(drop))
    }

    pub fn next_priority(&mut self) -> Priority {
        self.staging.next_priority()
    }

    pub fn wants_second_vote(&mut self) -> bool {
        self.staging.wants_second_vote()
    }

    pub fn try_step(&mut self, step: Step, number: u64) -> bool {
        self.staging.try_step(step, number)
    }

    /// [Reserves](Staging::reserve) staging memory for a collective, and returns its size's index.
    pub fn reserve(&mut self, priority: Priority, sizes: &[usize]) -> Poll<Option<usize>> {
        let block = core::task::ready!(self.staging.reserve(priority, sizes));
        self.calls.reserved = block.map(|(_, block)| block);
        Poll::Ready(block.map(|(index, _)| index))
    }

    /// Gives back the staging memory of a collective, unless the engine is using it.
    pub fn release(&mut self, has_run: bool) {
        if !self.calls.is_reserved_in_use && (self.calls.reserved.take().is_some() || !has_run) {
            self.staging.release(has_run);
        }
    }

    /// Takes the host's next frame for its answer to the oldest fetch.
    pub fn take_fetched(&mut self) -> Result<(), LinkError> {
        const UNASKED: LinkError = LinkError::Protocol("a piece that was not asked for");
        let (scratch, remote_key) = self.calls.fetches.unanswered.pop_front().ok_or(UNASKED)?;
        let frame = Frame::peek(self.host_link())?.filter(|frame| frame.len == scratch.len());
        if let Some(payload) = frame.ok_or(UNASKED)?.payload {
            // SAFETY: the two are equally long, and the scratch is this fetch's until it is
            // counted.
            unsafe { crate::copy::bytes(payload.as_ptr(), scratch.address, payload.len()) };
        }
        if let Some(remote_key) = remote_key {
            self.host_link().revoke(&remote_key);
        }
        self.calls.fetches.answered += 1;
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`Transport::stage`].
    unsafe fn send_fetch(&mut self, piece: HostPiece, scratch: View) -> Started {
        let unanswered = &mut self.calls.fetches.unanswered;
        if unanswered.len() == MAX_FETCHES {
            return Ok(None);
        }
        unanswered.reserve_exact(MAX_FETCHES - unanswered.len());
        // The scratch is exposed only over TCP, where this side checks each write. An RDMA key
        // would open the staging memory of all sessions to the host.
        let remote_key = match self.links.reach(0) {
            // SAFETY: the remote key is revoked before the ticket is done.
            Reach::Served => unsafe { self.host_link().expose(scratch, Access::Write) }?,
            _ => None,
        };
        let fetch = Fetch {
            buffer: piece.is_output.into(),
            len: Le64::new(scratch.span.len),
            reply_to: MaybeRemoteKey::new(remote_key),
        };
        let header = Header::new(FrameKind::Fetch, piece.token as u32, piece.offset);
        if !self.host_link().send_small(&header, bytemuck::bytes_of(&fetch))? {
            remote_key.inspect(|remote_key| self.host_link().revoke(remote_key));
            return Ok(None);
        }
        let Fetches { unanswered, answered } = &mut self.calls.fetches;
        unanswered.push_back((scratch, remote_key));
        Ok(Some(Ticket(COUNTED | (*answered + unanswered.len() as u64))))
    }

    /// # Safety
    ///
    /// As for [`Transport::stage`].
    unsafe fn send_store(&mut self, to: HostPiece, key: Option<&RemoteKey>, from: View) -> Started {
        let header = Header::new(FrameKind::Store, to.token as u32, to.offset);
        let route =
            key.map_or(Route::Slot, |remote_key| Route::Put { remote_key, offset: to.offset });
        let frame = Outgoing { route, ..Outgoing::whole(&header, from) };
        // SAFETY: the engine leaves the scratch alone until the ticket is done.
        Ok(match unsafe { self.host_link().send(frame) }? {
            Sent::Refused => None,
            Sent::Copied => Some(Ticket(COUNTED)),
            Sent::Reading(ticket) | Sent::ZeroCopy(ticket) => Some(ticket),
        })
    }
}

// SAFETY: addresses come from the bridge, and scratch from there or from the staging memory.
unsafe impl<B: Bridge, S: Staging> Transport for Host<'_, B, S> {
    type Link = B::Link;

    #[inline]
    fn link(&mut self, peer: Rank, channel: Channel) -> Option<&mut Self::Link> {
        self.links.link(peer, channel)
    }

    fn address(&mut self, span: Span) -> Option<*mut u8> {
        self.links.address(span)
    }

    fn borrow_scratch(&mut self, purpose: ScratchUse, bytes: usize) -> Result<Option<View>> {
        match (purpose, self.calls.reserved) {
            (ScratchUse::Collective, Some(block)) if block.len() >= bytes => {
                Ok((!core::mem::replace(&mut self.calls.is_reserved_in_use, true)).then_some(block))
            }
            (ScratchUse::Collective, _) => self.links.borrow_scratch(purpose, bytes),
            _ if !self.staging.admit(purpose) => Ok(None),
            _ => {
                let block = self.links.borrow_scratch(purpose, bytes);
                if !matches!(block, Ok(Some(_))) {
                    self.staging.dismiss(purpose);
                }
                block
            }
        }
    }

    fn return_scratch(&mut self, purpose: ScratchUse, block: View) {
        if purpose != ScratchUse::Collective {
            self.staging.dismiss(purpose);
        }
        match self.calls.reserved {
            Some(reserved) if reserved.span == block.span => self.calls.is_reserved_in_use = false,
            _ => self.links.return_scratch(purpose, block),
        }
    }

    unsafe fn stage(&mut self, direction: Direction, host: HostPiece, scratch: View) -> Started {
        const OUTSIDE: LinkError = LinkError::Protocol("a piece outside its buffer");
        let (number, side) = (host.token as u32, usize::from(host.is_output));
        let call = self.calls.get(number).map_err(|_| OUTSIDE)?;
        let remote_key = call.remote_keys[side];
        if let (Some(spans), Direction::Fetch) = (call.mapped, direction) {
            let piece = spans[side].part(host.offset, scratch.span.len);
            let source = piece.and_then(|piece| self.links.address(piece)).ok_or(OUTSIDE)?;
            // SAFETY: the piece is mapped, and the engine leaves the scratch to this fetch.
            unsafe { crate::copy::bytes(source, scratch.address, scratch.len()) };
            return self.check_still_exposed(number).map(|()| Some(Ticket(COUNTED)));
        }
        let link = self.host_link();
        // SAFETY: the caller's promise about `scratch` is what each of these needs.
        unsafe {
            if let Some(key) = remote_key.filter(|_| link.is_one_sided()) {
                let started = match direction {
                    Direction::Fetch => link.read(&key, host.offset, scratch)?,
                    Direction::Store => link.write(&key, host.offset, scratch)?,
                };
                // A link may find out only now that it cannot.
                if started.is_some() || link.is_one_sided() {
                    return Ok(started);
                }
            }
            match direction {
                Direction::Fetch => self.send_fetch(host, scratch),
                Direction::Store => self.send_store(host, remote_key.as_ref(), scratch),
            }
        }
    }

    fn is_staged(&mut self, _: Direction, ticket: Ticket) -> Result<bool, LinkError> {
        match ticket.0.checked_sub(COUNTED) {
            Some(fetches) => Ok(self.calls.fetches.answered >= fetches),
            None => self.host_link().is_done(ticket),
        }
    }
}
