//! Reaches the host's memory: by mapping it, by RDMA, or by asking the host for each piece.

use alloc::collections::VecDeque;

use super::Host;
use crate::Rank;
use crate::engine::{Channel, Direction, Transport};
use crate::link::{
    Access, Grant, Incoming, Link, LinkError, Outgoing, Route, Sent, Started, Ticket,
};
use crate::memory::{RegionId, Span, View};
use crate::offload::{Bridge, Reach};
use crate::wire::offload::{Descriptor, Fetch, MaybeGrant};
use crate::wire::{FrameKind, Header, Le64};

/// The most pieces that the host is asked for at once.
const MAX_FETCHES: usize = 64;

/// Marks a ticket that counts answered fetches, and is not the link's. The bare mark is always done.
const COUNTED: u64 = 1 << 63;

/// The pieces that the host has been asked for. It answers in order.
pub struct Fetches {
    unanswered: VecDeque<(View, Option<Grant>)>,
    answered: u64,
}

impl Default for Fetches {
    fn default() -> Self {
        Self { unanswered: VecDeque::with_capacity(MAX_FETCHES), answered: 0 }
    }
}

/// Names one buffer of a call to the engine, which hands pieces of it back to [`Transport::stage`].
pub fn staged_span(number: u32, side: usize, len: u64) -> Span {
    Span { region: RegionId(u64::from(number) << 1 | side as u64), offset: 0, len }
}

impl<B: Bridge> Host<'_, B> {
    /// Both of a call's buffers in this process, if the link can map them.
    pub(super) fn map(&mut self, descriptor: &Descriptor) -> Result<Option<[Span; 2]>, LinkError> {
        let mut spans = [Span::EMPTY; 2];
        for (span, buffer) in
            spans.iter_mut().zip(&descriptor.buffers).filter(|(_, buffer)| buffer.len.get() > 0)
        {
            let Some(grant) = buffer.grant.get() else { return Ok(None) };
            let Some(view) = self.host_link().map(&grant)? else { return Ok(None) };
            *span = view.span;
        }
        Ok(Some(spans))
    }

    pub(super) fn take_fetched(&mut self, frame: &Incoming) -> Result<(), LinkError> {
        let asked = self
            .calls
            .fetches
            .unanswered
            .pop_front()
            .filter(|(scratch, _)| scratch.len() == frame.len);
        let (scratch, grant) =
            asked.ok_or(LinkError::Protocol("a piece that was not asked for"))?;
        if let Some(payload) = frame.payload {
            // SAFETY: the link lends that many bytes, and the engine leaves the scratch to this fetch.
            unsafe { scratch.address.copy_from(payload, frame.len) };
        }
        if let Some(grant) = grant {
            self.host_link().revoke(&grant);
        }
        self.calls.fetches.answered += 1;
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`Transport::stage`].
    unsafe fn ask(&mut self, number: u32, side: usize, offset: u64, scratch: View) -> Started {
        if self.calls.fetches.unanswered.len() == MAX_FETCHES {
            return Ok(None);
        }
        // Only on TCP does this side check each write. An RDMA key would open all sessions' staging.
        let grant = match self.links.reach(0) {
            // SAFETY: the grant is revoked before the ticket is done.
            Reach::Served => unsafe { self.host_link().expose(scratch, Access::Write) }?,
            _ => None,
        };
        let fetch = Fetch {
            buffer: side as u8,
            len: Le64::new(scratch.span.len),
            reply_to: MaybeGrant::new(grant),
        };
        if !self.host_link().send_small(
            &Header::offload(FrameKind::Fetch, number, offset),
            bytemuck::bytes_of(&fetch),
        )? {
            grant.inspect(|grant| self.host_link().revoke(grant));
            return Ok(None);
        }
        self.calls.fetches.unanswered.push_back((scratch, grant));
        Ok(Some(Ticket(
            COUNTED | (self.calls.fetches.answered + self.calls.fetches.unanswered.len() as u64),
        )))
    }

    /// # Safety
    ///
    /// As for [`Transport::stage`].
    unsafe fn hand_back(
        &mut self,
        number: u32,
        grant: Option<&Grant>,
        offset: u64,
        scratch: View,
    ) -> Started {
        let header = Header::offload(FrameKind::Store, number, offset);
        let route = grant.map_or(Route::Slot, |grant| Route::Put { grant, offset });
        // SAFETY: the engine leaves the scratch alone until the ticket is done.
        Ok(
            match unsafe {
                self.host_link().send(Outgoing { route, ..Outgoing::whole(&header, scratch) })
            }? {
                Sent::Refused => None,
                Sent::Copied => Some(Ticket(COUNTED)),
                Sent::Reading(ticket) | Sent::Lent(ticket) => Some(ticket),
            },
        )
    }
}

// SAFETY: addresses come from the bridge.
unsafe impl<B: Bridge> Transport for Host<'_, B> {
    type Link = B::Link;

    #[inline]
    fn link(&mut self, peer: Rank, channel: Channel) -> Option<&mut Self::Link> {
        self.links.link(peer, channel)
    }

    fn address(&mut self, span: Span) -> Option<*mut u8> {
        self.links.address(span)
    }

    unsafe fn stage(&mut self, direction: Direction, host: Span, scratch: View) -> Started {
        let (number, side) = ((host.region.0 >> 1) as u32, (host.region.0 & 1) as usize);
        let grant = self
            .calls
            .posted
            .get(number as usize)
            .copied()
            .flatten()
            .and_then(|call| call.grants[side]);
        let link = self.host_link();
        // SAFETY: the caller's promise about `scratch` is what each of these needs.
        unsafe {
            match (direction, grant.filter(|_| link.is_one_sided())) {
                (Direction::Fetch, Some(grant)) => link.read(&grant, host.offset, scratch),
                (Direction::Store, Some(grant)) => link.write(&grant, host.offset, scratch),
                (Direction::Fetch, None) => self.ask(number, side, host.offset, scratch),
                (Direction::Store, None) => {
                    self.hand_back(number, grant.as_ref(), host.offset, scratch)
                }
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
