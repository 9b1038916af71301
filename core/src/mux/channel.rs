//! One end of one channel.

use super::unexpected::Queue;
use super::{ChannelId, CommunicatorId, Result};
use crate::engine::Channel;
use crate::link::LinkError;
use crate::wire::Header;

#[derive(Default)]
pub struct ChannelState {
    /// The communicator, as this end and as the peer name it.
    pub ours: CommunicatorId,
    pub theirs: CommunicatorId,
    pub kind: Channel,
    /// The peer's id for the channel, between its `Open` and its `Close`.
    pub peer_id: Option<ChannelId>,
    /// How many frames may be sent and not yet taken by the other engine. It is twice what an
    /// engine needs, so that half of it may be owed.
    pub credits: u16,
    pub sent: u64,
    /// How many of those the peer is known to have taken.
    pub credited: u64,
    /// The frames that the engine has taken since the peer was last told.
    pub owed_credit: u16,
    /// The control frames that are still to be sent, a bit for each kind.
    pub owed: u8,
    /// The call for which this end has sent an RTS, and whether the CTS has come.
    pub asked: Option<(u32, bool)>,
    /// The call for which the peer waits to be cleared, or was last cleared.
    pub requested: u32,
    pub is_requested: bool,
    /// Whether the engine looked for a frame and found none, and so will take the next at once.
    pub is_awaited: bool,
    /// Whether an event for it waits to be taken.
    pub is_reported: bool,
    pub unexpected: Queue,
    pub phase: Phase,
    pub is_closed_by_peer: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Open,
    /// The communicator has ended, and the link may still be using its memory.
    Closing,
    /// The link has finished with that memory. The peer may have to confirm that it has too.
    Closed { is_peer_awaited: bool },
}

impl ChannelState {
    pub fn is_closed_by_both(&self) -> bool {
        matches!(self.phase, Phase::Closed { .. }) && self.is_closed_by_peer
    }

    #[inline]
    pub fn has_credit(&self) -> bool {
        self.sent - self.credited < self.credits.into()
    }

    /// Counts the credit that a frame from the peer returns.
    #[inline(always)]
    pub fn take_credit(&mut self, credit: u8) -> Result<()> {
        self.credited += u64::from(credit);
        if self.credited > self.sent {
            self.credited = self.sent;
            return Err(LinkError::Protocol("it returned credit for a frame that was never sent"));
        }
        Ok(())
    }

    /// Whether a frame has credit, and nothing has to go ahead of it.
    #[inline(always)]
    pub fn is_ready_to_send(&self) -> bool {
        self.owed == 0 && self.has_credit() && !self.is_closed_by_peer
    }

    /// Whether the next frame lies in the link, and its credit need not be sent back by itself.
    #[inline(always)]
    pub fn may_release_at_once(&self) -> bool {
        2 * (self.owed_credit + 1) < self.credits && self.unexpected.is_empty()
    }

    /// Adds the channel's `id` to a header, and as much of the credit that is owed as fits.
    #[inline(always)]
    pub fn stamp(&self, id: ChannelId, header: Header) -> Header {
        let credit = self.owed_credit.min(u8::MAX.into()) as u8;
        Header { credit, channel: id.to_le_bytes(), ..header }
    }

    /// Counts a frame that has gone, with the `credit` that it returns.
    #[inline(always)]
    pub fn note_sent(&mut self, credit: u8) {
        self.sent += 1;
        self.owed_credit -= u16::from(credit);
    }
}
