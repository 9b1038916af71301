//! Sorts the link's frames into channels.
//!
//! A link shows only its oldest frame, the *head*. Usually that belongs to the engine that is
//! asking. If not, it is dealt with to reach what lies behind: a control frame is acted on, a
//! closed channel's frame is dropped, and a small frame is *evicted* to its channel's unexpected
//! queue. A large frame is left for its own engine, which is told. The link then counts as blocked,
//! and its owner evicts the frame if that engine does not take it.

use super::channel::Phase;
use super::{ChannelId, EAGER_BYTES, Mux, OVERDRAWN, Result, control};
use crate::engine::raw::Frame;
use crate::link::{Incoming, Link, LinkError};
use crate::memory::View;

/// The most frames that are dealt with at a stretch, so that no peer can hold this thread.
const BURST: usize = 256;

/// Which frames may be copied out of the link, to reach those behind them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Eviction {
    /// None, since an engine may be reading the first.
    None,
    /// Those that are cheap to copy.
    Small,
    /// Any that no engine is waiting for.
    All,
}

impl Mux {
    /// [`Link::peek`] on a channel. The payload may move at the next call for another channel, or
    /// at the next [`Mux::look`], so peek again after those.
    #[inline(always)]
    pub fn peek(
        &mut self,
        id: ChannelId,
        link: &mut (impl Link + ?Sized),
    ) -> Result<Option<Incoming>> {
        let channel = self.channel(id)?;
        if let Some(peer_id) = channel.peer_id.filter(|_| channel.unexpected.is_empty()) {
            match link.peek() {
                Ok(Some(frame))
                    if frame.header.channel == peer_id.to_le_bytes()
                        && !control::is_control(&frame.header) =>
                {
                    channel.is_awaited = false;
                    self.head_credit = frame.header.credit;
                    return Ok(Some(frame));
                }
                Ok(None) => {
                    channel.is_awaited = true;
                    return self.failure.map_or(Ok(None), Err);
                }
                _ => {}
            }
        }
        self.search(id, link)
    }

    /// A peek for which the link's head will not do.
    #[inline(never)]
    fn search(
        &mut self,
        id: ChannelId,
        link: &mut (impl Link + ?Sized),
    ) -> Result<Option<Incoming>> {
        let channel = self.channel(id)?;
        if let Some(frame) = channel.unexpected.front() {
            channel.is_awaited = false;
            return frame.map(Some);
        }
        channel.is_awaited = true;
        let head = self.sort(link, Eviction::Small);
        let channel = self.channel(id)?;
        match head {
            Ok(Some((owner, frame))) if owner == id => {
                channel.is_awaited = false;
                Ok(Some(frame))
            }
            _ if channel.is_closed_by_peer => Err(LinkError::Closed),
            Ok(Some((owner, _))) => {
                self.report(owner);
                self.is_blocked = true;
                Ok(None)
            }
            other => other.map(|_| None),
        }
    }

    /// [`Link::reply_slot`] on a channel. A frame that was copied out of the link has none.
    #[inline]
    pub fn reply_slot(
        &mut self,
        id: ChannelId,
        link: &mut (impl Link + ?Sized),
        source: View,
    ) -> Option<*mut u8> {
        self.channel(id).ok()?.unexpected.is_empty().then(|| link.reply_slot(source))?
    }

    /// [`Link::release`] on a channel.
    #[inline(always)]
    pub fn release(&mut self, id: ChannelId, link: &mut (impl Link + ?Sized)) -> Result<()> {
        let channel = self.channels.get_mut(id.into()).ok_or(LinkError::Closed)?;
        let is_usual = channel.may_release_at_once();
        channel.owed_credit += 1;
        if !is_usual {
            return self.release_slowly(id, link);
        }
        self.taken += 1;
        let credited = channel.take_credit(core::mem::take(&mut self.head_credit));
        credited.and_then(|()| link.release()).map_err(|error| self.fail(error))
    }

    /// The rest of a release that makes credit due, or whose frame was copied out of the link.
    #[inline(never)]
    fn release_slowly(&mut self, id: ChannelId, link: &mut (impl Link + ?Sized)) -> Result<()> {
        let channel = self.channel(id)?;
        if channel.owed_credit > channel.credits {
            channel.owed_credit = channel.credits;
            return Err(self.fail(OVERDRAWN));
        }
        if 2 * channel.owed_credit >= channel.credits {
            self.owe(id, control::CREDIT);
        }
        if self.buffers.pop(&mut self.channels[id.into()].unexpected) {
            return Ok(());
        }
        self.remove_head(id, link).map_err(|error| self.fail(error))
    }

    /// Takes what no engine would out of the link: control frames, the frames of closed channels,
    /// and those that `eviction` allows. Returns whether a frame is left in it.
    pub fn look(&mut self, link: &mut (impl Link + ?Sized), eviction: Eviction) -> bool {
        self.is_blocked &= eviction != Eviction::All;
        let Ok(Some((owner, _))) = self.sort(link, eviction) else { return self.is_blocked };
        // An engine that does not take the frame at its next poll loses its claim to the head.
        if self.channel(owner).is_ok_and(|channel| core::mem::take(&mut channel.is_awaited)) {
            self.report(owner);
        }
        true
    }

    /// Acts for a channel that [is blocked](Mux::is_blocked), and returns whether it should try again.
    /// While engines are taking the link's frames, those behind come to the head with no copy. So
    /// frames are evicted only if none has been taken since the last time.
    pub fn unblock(&mut self, link: &mut (impl Link + ?Sized)) -> bool {
        let before = self.taken_when_unblocked;
        if self.taken == before {
            self.look(link, Eviction::All);
        } else {
            self.is_blocked = false;
        }
        self.taken_when_unblocked = self.taken;
        self.taken != before
    }

    /// Returns the frame that must stay at the link's head, and whose it is.
    pub(super) fn sort(
        &mut self,
        link: &mut (impl Link + ?Sized),
        eviction: Eviction,
    ) -> Result<Option<(ChannelId, Incoming)>> {
        // The link's own failure comes after its frames, and is found again there.
        if let Some(error @ LinkError::Protocol(_)) = self.failure {
            return Err(error);
        }
        self.try_sort(link, eviction).map_err(|error| self.fail(error))
    }

    fn try_sort(
        &mut self,
        link: &mut (impl Link + ?Sized),
        eviction: Eviction,
    ) -> Result<Option<(ChannelId, Incoming)>> {
        for _ in 0..BURST {
            let Some(frame) = Frame::peek(link)? else { return Ok(None) };
            if control::is_control(&frame.header) {
                let (header, ends) = (frame.header, frame.read());
                self.take_control(&header, ends, link)?;
                continue;
            }
            let id = self.addressee(&frame.header)?;
            self.head_credit = frame.header.credit;
            let channel = self.channels.get_mut(id.into()).ok_or(LinkError::Closed)?;
            let is_open = channel.phase == Phase::Open;
            let may_evict = match eviction {
                Eviction::None => false,
                Eviction::Small => frame.len <= EAGER_BYTES || frame.payload.is_none(),
                Eviction::All => true,
            };
            if is_open && (!may_evict || (channel.is_awaited && channel.unexpected.is_empty())) {
                return Ok(Some((id, frame.incoming())));
            }
            if is_open {
                self.buffers.push(&mut channel.unexpected, frame, channel.credits)?;
                self.report(id);
            }
            if let Err(error) = self.remove_head(id, link) {
                if is_open {
                    self.channel(id)?.unexpected.mark_last_withdrawn();
                }
                if error != LinkError::Withdrawn {
                    return Err(error);
                }
            }
        }
        self.is_blocked = true;
        Ok(None)
    }

    /// Releases the link's head, which belongs to channel `id`, and takes the credit that it
    /// returns.
    pub(super) fn remove_head(
        &mut self,
        id: ChannelId,
        link: &mut (impl Link + ?Sized),
    ) -> Result<()> {
        let credit = core::mem::take(&mut self.head_credit);
        self.taken += 1;
        self.channel(id)?.take_credit(credit)?;
        link.release()
    }
}
