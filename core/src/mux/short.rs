//! A channel's part in [short frames](crate::engine::Transport::send_short): the usual case of a send,
//! and of a peek with its release.

use super::channel::ChannelState;
use super::{ChannelId, EAGER_BYTES, Mux, control};
use crate::engine::Short;
use crate::wire::Header;

/// A channel whose next frame, if it has one, is at the link's head.
pub struct ShortReceive<'a> {
    channel: &'a mut ChannelState,
    taken: &'a mut u64,
    peer_id: ChannelId,
    credit: u8,
}

impl Mux {
    /// Has `send` give the link a frame of `len` bytes, unless something stands in its way. Returns
    /// whether it went.
    #[inline(always)]
    pub fn send_short(
        &mut self,
        id: ChannelId,
        header: Header,
        len: usize,
        send: impl FnOnce(Header) -> bool,
    ) -> bool {
        if !self.may_send_at_once(id, len > EAGER_BYTES, header.sequence.get()) {
            return false;
        }
        let Some(channel) = self.channels.get_mut(id.into()) else { return false };
        let header = channel.stamp(id, header);
        let is_sent = send(header);
        if is_sent {
            channel.note_sent(header.credit);
        }
        is_sent
    }

    /// `None` if a frame would need more than to be counted.
    #[inline(always)]
    pub fn expect_short(&mut self, id: ChannelId) -> Option<ShortReceive<'_>> {
        let channel = self.channels.get_mut(id.into()).filter(|it| it.may_release_at_once())?;
        let peer_id = channel.peer_id.filter(|_| self.failure.is_none())?;
        Some(ShortReceive { channel, taken: &mut self.taken, peer_id, credit: 0 })
    }
}

impl ShortReceive<'_> {
    /// Whether the frame with `header` is for this channel's engine, and in order.
    #[inline(always)]
    pub fn accepts(&mut self, header: &Header) -> bool {
        self.credit = header.credit;
        header.channel == self.peer_id.to_le_bytes()
            && !control::is_control(header)
            && self.channel.credited + u64::from(header.credit) <= self.channel.sent
    }

    /// Notes what became of the frame.
    #[inline(always)]
    pub fn finish(self, outcome: Short) {
        self.channel.is_awaited = outcome != Short::Done;
        if outcome == Short::Done {
            self.channel.owed_credit += 1;
            self.channel.credited += u64::from(self.credit);
            *self.taken += 1;
        }
    }
}
