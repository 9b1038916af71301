//! The frames that the two ends of a link exchange about their channels. They need no channel
//! credit.

use bytemuck::{Pod, Zeroable};

use super::channel::Phase;
use super::{ChannelId, CommunicatorId, Event, Mux, Result};
use crate::engine::Channel;
use crate::link::{Geometry, Link, LinkError};
use crate::wire::{FrameKind, Header, Le64};

/// A channel sends what it owes in the order of these bits.
pub const OPEN: u8 = 1;
pub const CREDIT: u8 = 2;
pub const CREDIT_REQUEST: u8 = 4;
pub const RTS: u8 = 8;
pub const CTS: u8 = 16;
pub const CLOSE: u8 = 32;

/// The payload of an `Open`. The header's value is the credits, and its sequence the kind of
/// channel.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Ends {
    sender: Le64,
    receiver: Le64,
}

const MAX_CREDITS: u64 = 4 * Geometry::MAX_SLICE_SEGMENTS as u64;

#[inline(always)]
pub fn is_control(header: &Header) -> bool {
    header.kind >= FrameKind::Open as u8
}

impl Mux {
    /// Sends what it can of the control frames that are owed. Returns whether it sent any.
    pub fn flush(&mut self, link: &mut (impl Link + ?Sized)) -> bool {
        let mut moved = false;
        while let Some(&id) = self.owing.front() {
            match self.send_control(id, link) {
                Ok(true) => moved = true,
                Ok(false) => break,
                Err(error) => _ = self.fail(error),
            }
        }
        moved
    }

    /// Whether every control frame has been handed to the link.
    pub fn is_flushed(&self) -> bool {
        self.owing.is_empty()
    }

    /// Lets the peer send the large frames of the collectives up to number `begun`, if it has
    /// asked. Returns false if it waits for a later one.
    pub fn clear(&mut self, communicator: CommunicatorId, begun: u64) -> bool {
        let Some(&id) = self.by_communicator.get(&(communicator, Channel::Collective)) else {
            return true;
        };
        let Some(channel) = self.channel(id).ok().filter(|it| it.is_requested) else { return true };
        let is_due = (begun as u32).wrapping_sub(channel.requested).cast_signed() >= 0;
        if is_due {
            channel.is_requested = false;
            self.owe(id, CTS);
        }
        is_due
    }

    pub(super) fn owe(&mut self, id: ChannelId, frame: u8) {
        let has_failed = self.failure.is_some();
        let Ok(channel) = self.channel(id) else { return };
        // Nothing follows a `Close`.
        if channel.phase != Phase::Open && frame != CLOSE {
            return;
        }
        let was_owing = channel.owed != 0;
        channel.owed |= frame;
        if !was_owing && !has_failed {
            self.owing.push_back(id);
        }
    }

    /// Sends the first frame that the first owing channel owes. Returns false if there is no room.
    fn send_control(&mut self, id: ChannelId, link: &mut (impl Link + ?Sized)) -> Result<bool> {
        let channel = self.channel(id)?;
        let frame = channel.owed & channel.owed.wrapping_neg();
        let ends = Ends { sender: Le64::new(channel.ours), receiver: Le64::new(channel.theirs) };
        let (kind, sequence, payload) = match frame {
            OPEN => (FrameKind::Open, channel.kind as u32, bytemuck::bytes_of(&ends)),
            CREDIT => (FrameKind::Credit, 0, &[][..]),
            CREDIT_REQUEST => (FrameKind::CreditRequest, 0, &[][..]),
            RTS => (FrameKind::Rts, channel.asked.map_or(0, |(call, _)| call), &[][..]),
            CTS => (FrameKind::Cts, channel.requested, &[][..]),
            _ => (FrameKind::Close, 0, &[][..]),
        };
        let header = channel.stamp(id, Header::new(kind, sequence, channel.credits.into()));
        // The engine's own frames may have returned the credit meanwhile.
        if (frame != CREDIT || header.credit > 0) && !link.send_small(&header, payload)? {
            return Ok(false);
        }
        channel.owed_credit -= u16::from(header.credit);
        channel.owed &= !frame;
        if channel.owed == 0 {
            self.owing.pop_front();
        }
        match frame {
            OPEN => self.report(id),
            CLOSE => self.forget_if_over(id),
            _ => {}
        }
        Ok(true)
    }

    /// Acts on the control frame at the link's head, whose payload is `ends` if it is an `Open`.
    pub(super) fn take_control(
        &mut self,
        header: &Header,
        ends: Option<Ends>,
        link: &mut (impl Link + ?Sized),
    ) -> Result<()> {
        let kind = FrameKind::from_code(header.kind);
        let id = match kind {
            Some(FrameKind::Open) => self.take_open(header, ends)?,
            _ => self.addressee(header)?,
        };
        self.head_credit = header.credit;
        self.remove_head(id, link)?;
        let (channel, call) = (self.channel(id)?, header.sequence.get());
        match kind {
            Some(FrameKind::Open | FrameKind::Credit) => {}
            Some(FrameKind::CreditRequest) => self.owe(id, CREDIT),
            Some(FrameKind::Rts) if channel.is_requested || channel.owed & CTS != 0 => {
                return Err(LinkError::Protocol("a second request to send"));
            }
            Some(FrameKind::Rts) => {
                (channel.requested, channel.is_requested) = (call, true);
                let event = Event::Requested(channel.ours);
                self.events.push((event, id));
            }
            Some(FrameKind::Cts) if channel.asked == Some((call, false)) => {
                channel.asked = Some((call, true));
            }
            Some(FrameKind::Close) => {
                channel.is_closed_by_peer = true;
                if let Some(peer_id) = channel.peer_id.take() {
                    self.by_peer[usize::from(peer_id)] = None;
                }
                self.report(id);
                self.revoke_if_confirmed(id, link);
                self.forget_if_over(id);
            }
            _ => return Err(LinkError::Protocol("a control frame that makes no sense")),
        }
        self.report(id);
        Ok(())
    }

    fn take_open(&mut self, header: &Header, ends: Option<Ends>) -> Result<ChannelId> {
        const MALFORMED: LinkError = LinkError::Protocol("a channel was opened wrongly");
        let Ends { sender, receiver } = ends.ok_or(MALFORMED)?;
        let kinds = [Channel::Collective, Channel::Tagged];
        let kind = *kinds.get(header.sequence.get() as usize).ok_or(MALFORMED)?;
        let (credits, peer_id) = (header.value.get(), u16::from_le_bytes(header.channel));
        let is_taken = matches!(self.by_peer.get(usize::from(peer_id)), Some(Some(_)));
        if !(1..=MAX_CREDITS).contains(&credits) || is_taken {
            return Err(MALFORMED);
        }
        let id = self.find_or_add((receiver.get(), sender.get()), kind, credits as u16)?;
        let channel = self.channel(id)?;
        if channel.peer_id.is_some() || channel.is_closed_by_peer {
            return Err(MALFORMED);
        }
        channel.peer_id = Some(peer_id);
        self.by_peer.resize(self.by_peer.len().max(usize::from(peer_id) + 1), None);
        self.by_peer[usize::from(peer_id)] = Some(id);
        self.events.push((Event::Opened(receiver.get()), id));
        Ok(id)
    }

    #[inline(always)]
    pub(super) fn addressee(&self, header: &Header) -> Result<ChannelId> {
        let known = self.by_peer.get(usize::from(u16::from_le_bytes(header.channel)));
        known.copied().flatten().ok_or(LinkError::Protocol("a frame on no open channel"))
    }
}
