//! One end of a shared-memory link: its state, and how it moves frames.

#![allow(unsafe_code)]

mod driven;
mod room;
mod short;
#[cfg(test)]
mod tests;

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering, fence};

use outrigger_core::copy;
use outrigger_core::link::{
    Access, Incoming, Link, LinkError, Outgoing, RemoteKey, Route, Sent, Started, Ticket,
};
use outrigger_core::memory::{RegionId, Span, View};

use super::arena::{Arena, CELL_BYTES, CELL_PAYLOAD_BYTES};
use super::attach::Attachment;
use super::context::{Context, PeerFile};
use super::exchange::{self, Exchange, Exchanged};
use super::frame::{Body, Frame, INLINE_BYTES, MAX_PAYLOAD_BYTES};
use super::regions::{Exports, Imports};
use super::remote_keys::RemoteKeys;
use super::ring::{FalseCredit, Rings, ZeroCopy};
use super::slots::Slots;
use super::socket::Socket;
use super::stores::{SlotStores, WindowStores};
use crate::link::{LaneStats, LinkSpec, LinkStats};
use crate::memory::ProcessState;

/// Up to this size a copy costs less than waiting for the peer to release a zero-copy frame.
const MAX_COPIED_BYTES: usize = 1024;

/// Stands in for the payload of a withdrawn zero-copy frame, whose region may be gone. Nothing
/// writes it, so it takes no memory. It is atomic only to keep it out of the binary's read-only
/// data.
static ZEROS: [AtomicU8; MAX_PAYLOAD_BYTES] = [const { AtomicU8::new(0) }; MAX_PAYLOAD_BYTES];

type Result<T> = std::result::Result<T, LinkError>;

impl From<FalseCredit> for LinkError {
    fn from(_: FalseCredit) -> Self {
        Self::Protocol("it returned credit for a frame that was never sent")
    }
}

/// What `release` needs of the frame that `peek` returned.
#[derive(Clone, Copy, Debug)]
struct Front {
    len: usize,
    /// The peer's region that holds the payload, if it is zero-copy.
    region: Option<RegionId>,
    /// Its slot, if this end is to keep that.
    exchanged: Option<Exchanged>,
    /// How far into that slot the payload starts.
    skip: u8,
}

#[derive(Debug)]
pub(crate) struct ShmLink {
    rings: Rings,
    front: Option<Front>,
    segment_bytes: usize,
    slots: Slots,
    exchanges: [Exchange; exchange::SIZES.len()],
    reply: Option<room::ReplySlot>,
    remote: PeerFile,
    /// Whether a frame was refused, and no poll has reported credit since.
    awaits_credit: bool,
    slot_stores: SlotStores,
    window_stores: WindowStores,
    failure: Option<LinkError>,
    is_quiesced: bool,
    lane: LaneStats,
    /// All but its one lane.
    counters: LinkStats,
    sleep: driven::Sleep,
    socket: Socket,
    remote_keys: RemoteKeys,
    exports: Exports,
    imports: Imports,
    attachment: Option<Attachment>,
    arena: Arc<Arena>,
    context: Context,
    owner: &'static ProcessState,
}

impl ShmLink {
    pub(super) fn new(
        spec: &LinkSpec,
        arena: Arena,
        remote: PeerFile,
        socket: Socket,
    ) -> crate::Result<Self> {
        let (arena, geometry, context) = (Arc::new(arena), spec.geometry, spec.context.shm.clone());
        Ok(Self {
            // SAFETY: the link holds the arena for as long as the rings.
            rings: unsafe { arena.rings() },
            front: None,
            segment_bytes: geometry.segment_bytes(),
            slots: Slots::new(context.local()?, arena.clone(), geometry.window()),
            exchanges: Default::default(),
            reply: None,
            remote,
            awaits_credit: false,
            slot_stores: SlotStores::default(),
            window_stores: WindowStores::default(),
            failure: None,
            is_quiesced: false,
            lane: LaneStats::default(),
            counters: LinkStats::default(),
            sleep: driven::Sleep::default(),
            socket,
            remote_keys: RemoteKeys::new(arena.clone()),
            exports: Exports::new(arena.clone()),
            imports: Imports::new(arena.clone()),
            attachment: None,
            arena,
            context,
            owner: ProcessState::current(),
        })
    }

    /// Runs one of the link's operations, and keeps the first failure.
    #[inline(always)]
    fn attempt<T>(&mut self, call: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        call(self).map_err(|error| match error {
            LinkError::Withdrawn => error,
            _ => *self.failure.get_or_insert(error),
        })
    }

    /// Whether the peer will publish nothing more.
    #[inline]
    fn has_peer_left(&self) -> bool {
        self.socket.is_peer_gone || self.rings.is_peer_closed()
    }

    #[inline]
    fn check_open(&self) -> Result<()> {
        match self.failure {
            Some(failure) => Err(failure),
            None if self.has_peer_left() => Err(LinkError::Closed),
            None => Ok(()),
        }
    }

    /// Like `check_open`, but what a peer sent before it left can still be taken.
    #[inline]
    fn check_readable(&self) -> Result<()> {
        match self.failure {
            Some(failure) if failure != LinkError::Closed || self.is_quiesced => Err(failure),
            _ => Ok(()),
        }
    }

    /// The cell for a frame of `len` bytes, if there is credit.
    #[inline(always)]
    fn vacant(&mut self, len: usize) -> Result<Option<*mut u8>> {
        self.check_open()?;
        if len > MAX_PAYLOAD_BYTES {
            return Err(LinkError::Protocol("a frame is longer than a segment"));
        }
        let cell = self.rings.vacant()?;
        self.awaits_credit = cell.is_none();
        Ok(cell)
    }

    #[inline(always)]
    fn publish(&mut self, frame: &Outgoing<'_>, body: Body) {
        self.rings.publish(Frame { header: *frame.header, len: frame.payload.len(), body }.emit());
        self.lane.sent_bytes += frame.payload.span.len;
    }

    /// # Safety
    ///
    /// As for [`Link::send`].
    unsafe fn try_send(&mut self, frame: &Outgoing<'_>) -> Result<Sent> {
        let (payload, len) = (frame.payload, frame.payload.len());
        let Some(cell) = self.vacant(len)? else { return Ok(Sent::Refused) };
        let mut sent = Sent::Copied;
        // Any other frame may take the reply's slot.
        let reply = self.reply.take().filter(|_| matches!(frame.route, Route::Reply));
        if let Some(body) = reply.and_then(|reply| self.take_reply(reply, payload)) {
            self.publish(frame, body);
            return Ok(sent);
        }
        let body = match frame.route {
            Route::Written => Body::Put,
            Route::Put { remote_key, offset } if !self.is_private(remote_key) => {
                let target = self.window_part(remote_key, offset, len, Access::Write)?;
                let target = self.exposed_view(remote_key, target)?.address;
                // SAFETY: the target is `len` mapped bytes, and the caller vouches for the source.
                unsafe {
                    match copy::outgrows_cache(frame.message_bytes) {
                        true => copy::past_cache(payload.address, target, len),
                        false => self.window_stores.copy(payload.address, target, len),
                    }
                }
                self.counters.copied_bytes += len as u64;
                Body::Put
            }
            Route::ZeroCopy
                if len > MAX_COPIED_BYTES
                    && self.exports.share(payload.span.region, &self.socket).is_some() =>
            {
                sent = Sent::ZeroCopy(Ticket(self.rings.mark_zero_copy()));
                Body::ZeroCopy { region: payload.span.region, offset: payload.span.offset }
            }
            _ if len <= INLINE_BYTES => {
                self.counters.copied_bytes += len as u64;
                // SAFETY: the caller vouches for the payload.
                unsafe { Body::inline(payload) }
            }
            Route::ZeroCopy | Route::Slot | Route::Reply | Route::Put { .. } => {
                copy::claim(cell);
                let (room, body) = self.room(cell, payload)?;
                // SAFETY: the room holds `len` bytes, and the caller vouches for the source.
                unsafe {
                    match body {
                        Body::Exchanged { .. } => copy::to_shared(payload.address, room, len),
                        _ => self.slot_stores.copy(payload.address, room, len),
                    }
                }
                self.counters.copied_bytes += len as u64;
                body
            }
        };
        self.publish(frame, body);
        if let Body::Slot { .. } = body {
            self.slots.claim_next(len);
        }
        Ok(sent)
    }

    fn is_private(&self, remote_key: &RemoteKey) -> bool {
        let is_private = |(window, _): (Span, _)| window.region == RegionId::PRIVATE;
        self.attachment.is_some() && self.remote_keys.resolve(remote_key).is_ok_and(is_private)
    }

    fn window_part(
        &self,
        key: &RemoteKey,
        offset: u64,
        len: usize,
        wanted: Access,
    ) -> Result<Span> {
        let (window, access) = self.remote_keys.resolve(key)?;
        let part =
            window.part(offset, len as u64).filter(|_| access == Access::Write || wanted == access);
        part.ok_or(LinkError::Protocol("an access is outside what was exposed"))
    }

    /// Copies between `local` and a window of the peer's, at once. `None` means that the kernel has
    /// refused, after which the link is no longer one-sided.
    ///
    /// # Safety
    ///
    /// As for [`Link::read`] or [`Link::write`].
    unsafe fn transfer(
        &mut self,
        key: &RemoteKey,
        offset: u64,
        local: View,
        access: Access,
    ) -> Started {
        self.check_open()?;
        let (part, len) = (self.window_part(key, offset, local.len(), access)?, local.len());
        let (keys, address) = (&self.remote_keys, part.offset as usize);
        let check = || keys.resolve(key).map(drop);
        let attachment = self.attachment.as_mut().filter(|_| part.region == RegionId::PRIVATE);
        // SAFETY: the caller vouches for `local`, and a view is `len` mapped bytes.
        let is_copied = unsafe {
            match (attachment, access) {
                (Some(it), Access::Read) => {
                    it.read(address, local, self.socket.socket.as_fd(), check)?
                }
                (Some(it), Access::Write) => {
                    it.write(address, local, self.socket.socket.as_fd(), check)?
                }
                (None, _) => {
                    self.socket.check();
                    self.check_open()?;
                    let mapped = self.exposed_view(key, part)?.address;
                    match access {
                        Access::Read => copy::bytes(mapped, local.address, len),
                        Access::Write => copy::bytes(local.address, mapped, len),
                    }
                    true
                }
            }
        };
        // What was read is good only if the window is still open after it.
        fence(Ordering::Acquire);
        self.check_open().and(self.remote_keys.resolve(key))?;
        self.counters.copied_bytes += if is_copied { len as u64 } else { 0 };
        Ok(is_copied.then_some(Ticket(0)))
    }

    /// Retracts the key of a window in ordinary memory that the peer may write.
    fn shut_out(&mut self, remote_key: &RemoteKey) {
        self.remote_keys.retract(remote_key);
        self.attachment.iter_mut().for_each(Attachment::cancel_write);
    }

    /// A part of a window as it is mapped here.
    fn exposed_view(&mut self, remote_key: &RemoteKey, span: Span) -> Result<View> {
        // The peer may have retracted the remote key, and retired its region, since it was resolved.
        self.view(span)
            .flatten()
            .or_else(|error| self.remote_keys.resolve(remote_key).and(Err(error)))
    }

    /// A span of the peer's as it is mapped here. The outer error is the link's, and the inner the span's.
    #[inline]
    fn view(&mut self, span: Span) -> Result<Result<View>> {
        match self.imports.view(span) {
            // The peer sends a region before it first names it.
            Err(_) => self.read_messages().map(|()| self.imports.view(span)),
            found => Ok(found),
        }
    }

    #[inline(always)]
    fn try_peek(&mut self) -> Result<Option<Incoming>> {
        self.check_readable()?;
        // Read first: the peer may send a last frame and leave between the two looks.
        let has_left = self.has_peer_left();
        let Some((metadata, cell)) = self.rings.front()? else {
            return if has_left { Err(LinkError::Closed) } else { Ok(None) };
        };
        let Frame { header, len, body } = Frame::parse(metadata)?;
        let mut exchanged = None;
        let payload = match body {
            Body::Exchanged { offset, is_senders, skip } => {
                let slot = *exchanged.insert(Exchanged { is_ours: !is_senders, offset });
                Some(self.exchanged_slot(slot, len)?.wrapping_add(skip.into()).cast_const())
            }
            Body::Cell(_) => Some(cell.wrapping_add(Frame::payload_offset(len))),
            Body::Slot { offset } => Some(self.their_slot(offset, len)?),
            Body::ZeroCopy { region, offset } => {
                Some(self.zero_copy_source(Span { region, offset, len: len as u64 })?)
            }
            Body::Put => None,
        };
        let region = if let Body::ZeroCopy { region, .. } = body { Some(region) } else { None };
        // Only one region is kept from a sweep, and what an earlier look returned must stay mapped.
        if self.front.is_some_and(|front| front.region != region) {
            return Err(LinkError::Protocol("it changed a frame that was sent"));
        }
        let skip = if let Body::Exchanged { skip, .. } = body { skip } else { 0 };
        self.front = Some(Front { len, region, exchanged, skip });
        Ok(Some(Incoming { header, len, payload }))
    }

    #[inline(never)]
    fn zero_copy_source(&mut self, span: Span) -> Result<*const u8> {
        let view = self.view(span)?;
        // A peer that has withdrawn a payload may also have retired its region.
        match self.rings.zero_copy_state() {
            ZeroCopy::Valid => Ok(view?.address),
            ZeroCopy::Withdrawn => Ok(ZEROS.as_ptr().cast()),
            ZeroCopy::Closed => Err(LinkError::Closed),
        }
    }

    /// A peer that has waited for one cell has prefetched what follows, and must give that up before
    /// a frame can be stored there. Asking for it now takes that transfer out of the next call.
    #[inline(always)]
    fn release_cell(&mut self, len: usize) {
        self.rings.release();
        self.lane.received_bytes += len as u64;
        copy::claim_all(self.rings.next_cell(), CELL_BYTES);
    }

    #[inline]
    fn try_release(&mut self) -> Result<()> {
        self.check_readable()?;
        let Some(front) = self.front.take() else { return Ok(()) };
        // Before the release, which frees a sender that waited for it to close.
        let state = front.region.map_or(ZeroCopy::Valid, |_| self.rings.zero_copy_state());
        if state == ZeroCopy::Closed {
            return Err(LinkError::Closed);
        }
        self.release_cell(front.len);
        if front.len > CELL_PAYLOAD_BYTES
            && let Some(size) = exchange::size_for(front.len)
        {
            self.slots.note_received(size);
            front.exchanged.into_iter().for_each(|slot| self.exchanges[size].keep(slot));
        }
        if state == ZeroCopy::Withdrawn { Err(LinkError::Withdrawn) } else { Ok(()) }
    }
}

// SAFETY: a payload's pointer and length are checked against its cell, the peer's sealed pool or a
// sealed region. The pool's mapping moves only between frames, and a region goes only in a sweep.
unsafe impl Link for ShmLink {
    unsafe fn send(&mut self, frame: Outgoing<'_>) -> Result<Sent> {
        // SAFETY: the caller's promise is passed on.
        self.attempt(|link| unsafe { link.try_send(&frame) })
    }

    fn is_done(&mut self, ticket: Ticket) -> Result<bool> {
        self.attempt(|link| {
            // Read first: the peer may release and leave between the two looks.
            let open = link.check_open();
            let done = link.rings.is_zero_copy_done(ticket.0)?;
            if done { Ok(true) } else { open.map(|()| false) }
        })
    }

    fn withdraw(&mut self, ticket: Ticket) -> bool {
        // A forked child has a copy of the link, which its parent is still using.
        if self.owner.is_current() {
            self.rings.withdraw(ticket.0);
        }
        true
    }

    fn peek(&mut self) -> Result<Option<Incoming>> {
        self.attempt(Self::try_peek)
    }

    fn release(&mut self) -> Result<()> {
        self.attempt(Self::try_release)
    }

    fn reply_slot(&mut self, source: View) -> Option<*mut u8> {
        self.prepare_reply(source)
    }

    unsafe fn expose(&mut self, window: View, access: Access) -> Result<Option<RemoteKey>> {
        self.attempt(|link| {
            link.check_open()?;
            match link.exports.share(window.span.region, &link.socket) {
                Some(exporter) => link.remote_keys.open(window.span, access, exporter.as_ref()),
                None if link.attachment.as_ref().is_some_and(Attachment::is_peer_able) => {
                    link.remote_keys.open(Span::private(window.address, window.len()), access, None)
                }
                None => Ok(None),
            }
        })
    }

    fn revoke(&mut self, remote_key: &RemoteKey) {
        self.remote_keys.revoke(remote_key);
    }

    fn retract(&mut self, remote_key: &RemoteKey) -> bool {
        if !self.owner.is_current() {
            return false;
        }
        if self.remote_keys.is_attached_writable(remote_key) {
            self.shut_out(remote_key);
        }
        self.remote_keys.retract(remote_key)
    }

    fn map(&mut self, remote_key: &RemoteKey) -> Result<Option<View>> {
        // A caller that has read the window maps it again, to learn whether what it read is good.
        fence(Ordering::Acquire);
        self.attempt(|link| {
            link.check_open()?;
            let (window, _) = link.remote_keys.resolve(remote_key)?;
            let is_shared = window.region != RegionId::PRIVATE;
            is_shared.then(|| link.exposed_view(remote_key, window)).transpose()
        })
    }

    fn is_one_sided(&self) -> bool {
        self.attachment.as_ref().is_some_and(Attachment::is_able)
    }

    unsafe fn read(&mut self, remote_key: &RemoteKey, offset: u64, into: View) -> Started {
        // SAFETY: the caller's promise is passed on.
        self.attempt(|link| unsafe { link.transfer(remote_key, offset, into, Access::Read) })
    }

    unsafe fn write(&mut self, remote_key: &RemoteKey, offset: u64, from: View) -> Started {
        // SAFETY: the caller's promise is passed on.
        self.attempt(|link| unsafe { link.transfer(remote_key, offset, from, Access::Write) })
    }
}
