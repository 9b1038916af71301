//! A link's unsafe methods, made safe: frames borrow the link, and operations pin their memory.

use bytemuck::Pod;

use super::{Bytes, BytesMut, CallBuffers, Pin, Slice};
use crate::Rank;
use crate::engine::{Channel, Direction, Fault, HostPiece, Result, Short, Transport};
use crate::link::{Access, Incoming, Link, LinkError, Outgoing, RemoteKey, Route, Sent, Ticket};
use crate::memory::View;
use crate::wire::Header;

/// The frame at the head of a link, which cannot be released during `'a`.
#[derive(Clone, Copy)]
pub struct Frame<'a> {
    pub header: Header,
    pub len: usize,
    /// `None` if the payload was put into a window.
    pub payload: Option<Bytes<'a>>,
}

impl<'a> Frame<'a> {
    #[inline(always)]
    pub fn peek(link: &'a mut (impl Link + ?Sized)) -> Result<Option<Self>, LinkError> {
        // SAFETY: a release needs the link, which is borrowed.
        Ok(link.peek()?.map(|frame| unsafe { Self::new(frame) }))
    }

    /// # Safety
    ///
    /// `frame` comes from [`Link::peek`], and is not released during `'a`.
    #[inline(always)]
    unsafe fn new(Incoming { header, len, payload }: Incoming) -> Self {
        // SAFETY: the link keeps `len` bytes readable until the release.
        Self { header, len, payload: payload.map(|address| unsafe { Bytes::new(address, len) }) }
    }

    /// A copy of the payload, if it is exactly a `T`.
    #[inline]
    pub fn read<T: Pod>(&self) -> Option<T> {
        self.payload?.read()
    }

    #[inline(always)]
    pub fn incoming(self) -> Incoming {
        Incoming { header: self.header, len: self.len, payload: self.payload.map(Bytes::as_ptr) }
    }
}

/// One channel to one peer, which is blamed for the link's errors. While the link is being
/// connected it has no credit and no frames.
pub struct PeerLink<'a, L: ?Sized> {
    link: Option<&'a mut L>,
    peer: Rank,
    channel: Channel,
}

pub enum Posting {
    /// Nothing, for lack of credit.
    Refused,
    Copied,
    /// The link or the peer goes on reading the payload.
    Started(Operation),
}

impl<'a, L: Link + ?Sized> PeerLink<'a, L> {
    #[inline(always)]
    pub fn new(transport: &'a mut impl Transport<Link = L>, peer: Rank, channel: Channel) -> Self {
        Self { link: transport.link(peer, channel), peer, channel }
    }

    /// Sends a frame whose payload is copied. Returns false if it must wait.
    #[inline(always)]
    pub fn send_small(&mut self, header: &Header, payload: &[u8]) -> Result<bool> {
        let Some(link) = &mut self.link else { return Ok(false) };
        link.send_small(header, payload).map_err(Fault::on(self.peer))
    }

    /// Sends a message of one frame.
    #[inline(always)]
    pub fn send(&mut self, header: &Header, payload: Slice, route: Route) -> Result<Posting> {
        self.send_segment(header, payload, route, payload.view.span.len, false)
    }

    /// Sends one frame of a message. The last two arguments are the fields of [`Outgoing`].
    #[inline(always)]
    pub fn send_segment(
        &mut self,
        header: &Header,
        payload: Slice,
        route: Route,
        message_bytes: u64,
        continues: bool,
    ) -> Result<Posting> {
        let Self { link: Some(ref mut link), peer, channel } = *self else {
            return Ok(Posting::Refused);
        };
        let frame = Outgoing { header, payload: payload.view, route, message_bytes, continues };
        // SAFETY: the payload is borrowed during the call, and pinned if it is read for longer.
        let (ticket, is_zero_copy) = match unsafe { link.send(frame) }.map_err(Fault::on(peer))? {
            Sent::Refused => return Ok(Posting::Refused),
            Sent::Copied => return Ok(Posting::Copied),
            Sent::Reading(ticket) => (ticket, false),
            Sent::ZeroCopy(ticket) => (ticket, true),
        };
        let kind = Kind::Send { peer, channel, is_zero_copy };
        Ok(Posting::Started(Operation { kind, ticket, pin: Some(payload.pins.add()) }))
    }

    /// The next frame. It holds its credit until it is released.
    #[inline(always)]
    pub fn peek(&mut self) -> Result<Option<Frame<'_>>> {
        let Some(link) = &mut self.link else { return Ok(None) };
        Frame::peek(*link).map_err(Fault::on(self.peer))
    }

    /// Returns the credit of the frame that was peeked. Its payload counts only if this succeeds.
    #[inline(always)]
    pub fn release(&mut self) -> Result<()> {
        let Some(link) = &mut self.link else { return Ok(()) };
        link.release().map_err(Fault::on(self.peer))
    }

    /// Opens `memory` to the peer, if the link can.
    pub fn expose(&mut self, memory: Slice, access: Access) -> Result<Option<Window>> {
        let Self { link: Some(ref mut link), peer, channel } = *self else { return Ok(None) };
        if access == Access::Write {
            memory.bytes_mut()?;
        }
        // SAFETY: the memory allows the access, and is pinned until the key is revoked.
        let remote_key = unsafe { link.expose(memory.view, access) }.map_err(Fault::on(peer))?;
        let Some(remote_key) = remote_key else { return Ok(None) };
        Ok(Some(Window { remote_key, peer, channel, pin: memory.pins.add() }))
    }
}

/// See [`Transport::send_short`].
#[inline(always)]
pub fn send_short(
    transport: &mut impl Transport,
    peer: Rank,
    header: Header,
    payload: Bytes,
) -> bool {
    // SAFETY: the payload is borrowed.
    unsafe { transport.send_short(peer, header, View::private(payload.as_ptr(), payload.len())) }
}

/// Sends a frame without data on the collective channel, as a short one if it can. Returns false if it
/// must wait for credit.
#[inline(always)]
pub fn send_control(
    transport: &mut impl Transport,
    peer: Rank,
    header: Header,
    payload: &[u8],
) -> Result<bool> {
    #[inline(never)]
    fn send(to: &mut impl Transport, peer: Rank, header: Header, payload: &[u8]) -> Result<bool> {
        PeerLink::new(to, peer, Channel::Collective).send_small(&header, payload)
    }
    Ok(send_short(transport, peer, header, payload.into())
        || send(transport, peer, header, payload)?)
}

/// See [`Transport::receive_short`].
#[inline(always)]
pub fn receive_short(
    transport: &mut impl Transport,
    peer: Rank,
    len: usize,
    read: impl FnOnce(&Header, Bytes) -> bool,
) -> Short {
    // SAFETY: the bytes are readable until the closure returns, and cannot leave it.
    transport.receive_short(
        peer,
        len,
        #[inline(always)]
        |header, address| read(&header, unsafe { Bytes::new(address, len) }),
    )
}

/// Peeks at the collective channels to several peers. It can neither release nor send, so all that
/// it returns stays valid together.
pub struct Peeks<'a, T>(&'a mut T);

impl<'a, T: Transport> Peeks<'a, T> {
    #[inline(always)]
    pub fn new(transport: &'a mut T) -> Self {
        Self(transport)
    }

    #[inline(always)]
    pub fn frame(&mut self, peer: Rank) -> Result<Option<Frame<'a>>, LinkError> {
        let Some(link) = self.0.link(peer, Channel::Collective) else { return Ok(None) };
        // SAFETY: a release needs the transport, which is borrowed for `'a`.
        Ok(link.peek()?.map(|frame| unsafe { Frame::new(frame) }))
    }

    /// The slot of `peer`'s frame, if it can carry `source` back. See [`Link::reply_slot`].
    #[inline]
    pub fn reply_slot(&mut self, peer: Rank, source: Slice) -> Option<BytesMut<'a>> {
        let address = self.0.link(peer, Channel::Collective)?.reply_slot(source.view)?;
        // SAFETY: the slot is as long as the source, and is writable until the release, which needs
        // the transport.
        Some(unsafe { BytesMut::new(address, source.view.len()) })
    }

    /// The `len` bytes at `offset` in a peer's window, or `None` if the link cannot map it.
    pub fn window(
        &mut self,
        peer: Rank,
        remote_key: &RemoteKey,
        offset: u64,
        len: u64,
    ) -> Result<Option<BytesMut<'a>>> {
        let Some(link) = self.0.link(peer, Channel::Collective) else { return Ok(None) };
        let Some(window) = link.map(remote_key).map_err(Fault::on(peer))? else { return Ok(None) };
        let part = window.part(offset, len);
        let part = part.ok_or_else(|| Fault::protocol(peer, "a window that is too short"))?;
        // SAFETY: the window stays mapped until the peer is sent a frame, which needs the
        // transport.
        Ok(Some(unsafe { BytesMut::new(part.address, part.len()) }))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Send { peer: Rank, channel: Channel, is_zero_copy: bool },
    Stage(Direction),
}

/// A send, a fetch or a store that may still be using its memory.
pub struct Operation {
    kind: Kind,
    ticket: Ticket,
    pin: Option<Pin>,
}

impl Operation {
    /// Starts to move bytes between `scratch` and the host's memory, at `offset` in a buffer of the
    /// staged `call`. `None` means that there is no room now.
    pub fn stage<const N: usize>(
        direction: Direction,
        call: &CallBuffers<N>,
        (is_output, offset): (bool, u64),
        scratch: Slice,
        transport: &mut impl Transport,
    ) -> Result<Option<Self>> {
        scratch.bytes_mut()?;
        let host = HostPiece { token: call.token, is_output, offset };
        // SAFETY: the scratch is writable, and is pinned until the ticket is done.
        let started = unsafe { transport.stage(direction, host, scratch.view) };
        let (ticket, kind) = (started.map_err(Fault::Host)?, Kind::Stage(direction));
        Ok(ticket.map(|ticket| Self { kind, ticket, pin: Some(scratch.pins.add()) }))
    }

    #[inline]
    pub fn peer(&self) -> Option<Rank> {
        if let Kind::Send { peer, .. } = self.kind { Some(peer) } else { None }
    }

    /// Whether it lasts until the peer releases the frame.
    #[inline]
    pub fn is_zero_copy(&self) -> bool {
        matches!(self.kind, Kind::Send { is_zero_copy: true, .. })
    }

    /// Returns the pin, once, when the operation is done.
    #[inline]
    pub fn poll(&mut self, transport: &mut impl Transport) -> Result<Option<Pin>> {
        let is_done = match self.kind {
            Kind::Send { peer, channel, .. } => match transport.link(peer, channel) {
                Some(link) => link.is_done(self.ticket).map_err(Fault::on(peer))?,
                None => false,
            },
            Kind::Stage(direction) => {
                transport.is_staged(direction, self.ticket).map_err(Fault::Host)?
            }
        };
        Ok(self.pin.take_if(|_| is_done))
    }

    /// Of two zero-copy sends from one owner on one link, keeps the later and returns the other's
    /// pin. Frames are released in order, so the later one pins the memory for both.
    pub fn merge(&mut self, other: Self) -> Result<Pin> {
        if !self.is_zero_copy() || self.kind != other.kind || self.pin != other.pin {
            return Err(Fault::OutOfBounds);
        }
        self.ticket.0 = self.ticket.0.max(other.ticket.0);
        other.pin.ok_or(Fault::OutOfBounds)
    }
}

/// Local memory that a peer may reach.
pub struct Window {
    remote_key: RemoteKey,
    peer: Rank,
    channel: Channel,
    pin: Pin,
}

impl Window {
    #[inline]
    pub fn remote_key(&self) -> &RemoteKey {
        &self.remote_key
    }

    /// Closes the window, which the peer has finished with.
    pub fn revoke(self, transport: &mut impl Transport) -> Result<Pin> {
        transport.link(self.peer, self.channel).ok_or(Fault::OutOfBounds)?.revoke(&self.remote_key);
        Ok(self.pin)
    }
}
