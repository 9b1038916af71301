//! A channel's frames on their way out, and the memory that it gives the link.

use super::channel::ChannelState;
use super::{
    ChannelId, EAGER_BYTES, Eviction, KEPT_REMOTE_KEYS, KEPT_TICKETS, Mux, Result, control,
};
use crate::link::{Access, Link, LinkError, Outgoing, RemoteKey, Route, Sent, Ticket};
use crate::memory::View;
use crate::queues::decrement;
use crate::wire::FrameKind;

impl Mux {
    /// [`Link::send`] on a channel.
    ///
    /// # Safety
    ///
    /// As for that.
    #[inline(always)]
    #[allow(unsafe_code)]
    pub unsafe fn send(
        &mut self,
        id: ChannelId,
        link: &mut (impl Link + ?Sized),
        frame: Outgoing<'_>,
    ) -> Result<Sent> {
        let is_unasked = frame.payload.len() > EAGER_BYTES
            && frame.header.kind == FrameKind::Data as u8
            && matches!(frame.route, Route::Slot | Route::ZeroCopy | Route::Reply);
        let call = frame.header.sequence.get();
        if !self.may_send_at_once(id, is_unasked, call)
            && !self.may_send(id, link, is_unasked, call)?
        {
            return Ok(Sent::Refused);
        }
        let channel = self.channel(id)?;
        let header = &channel.stamp(id, *frame.header);
        // SAFETY: the caller's promise is the same.
        let sent = match unsafe { link.send(Outgoing { header, ..frame }) } {
            Ok(Sent::Refused) => return Ok(Sent::Refused),
            Ok(sent) => sent,
            Err(LinkError::Withdrawn) => return Err(LinkError::Withdrawn),
            Err(error) => return self.explain(id, link, error).map(|()| Sent::Refused),
        };
        channel.note_sent(header.credit);
        if let Sent::Reading(ticket) | Sent::ZeroCopy(ticket) = sent {
            self.note_ticket(id, link, ticket);
        }
        Ok(sent)
    }

    /// Whether a frame of collective number `call` has credit, and nothing has to go ahead of it. It
    /// `is_unasked` if it is large, and no CTS of the engine's has made room for it.
    #[inline(always)]
    pub(super) fn may_send_at_once(&mut self, id: ChannelId, is_unasked: bool, call: u32) -> bool {
        self.channels.get(id.into()).is_some_and(ChannelState::is_ready_to_send)
            && self.failure.is_none()
            && (!is_unasked || self.is_cleared(id, call) == Ok(true))
    }

    /// Whether such a frame may go now after all.
    #[inline(never)]
    fn may_send(
        &mut self,
        id: ChannelId,
        link: &mut (impl Link + ?Sized),
        is_unasked: bool,
        call: u32,
    ) -> Result<bool> {
        let is_allowed = |mux: &mut Self| {
            Ok(mux.channel(id)?.has_credit() && (!is_unasked || mux.is_cleared(id, call)?))
        };
        let mut may_send = is_allowed(self)?;
        if !may_send {
            // What it waits for comes in frames that no engine would take.
            self.is_blocked |= self.look(link, Eviction::None);
            may_send = is_allowed(self)?;
        }
        self.flush(link);
        if let Some(error) = self.failure {
            return self.explain(id, link, error).map(|()| false);
        }
        let channel = self.channel(id)?;
        match channel.is_closed_by_peer {
            true => Err(LinkError::Closed),
            false => Ok(may_send && channel.owed & control::OPEN == 0),
        }
    }

    /// Why a channel cannot send on a link that has failed, once that is known. A NIC takes a peer
    /// that has left for a lane's failure, and only the peer's `Close` tells the two apart.
    #[cold]
    fn explain(
        &mut self,
        id: ChannelId,
        link: &mut (impl Link + ?Sized),
        error: LinkError,
    ) -> Result<()> {
        self.fail(error);
        let has_frames = matches!(self.sort(link, Eviction::None), Ok(Some(_)));
        match error {
            _ if self.channel(id)?.is_closed_by_peer => Err(LinkError::Closed),
            LinkError::Lane { .. } if has_frames => {
                self.is_blocked = true;
                Ok(())
            }
            _ => Err(error),
        }
    }

    /// Whether a large frame of collective number `call` may go now. If not, the peer is asked.
    #[inline(never)]
    fn is_cleared(&mut self, id: ChannelId, call: u32) -> Result<bool> {
        let channel = self.channel(id)?;
        let (asked, count) = (channel.asked, channel.sent + 1);
        if let Some((asked_for, is_cleared)) = asked
            && (asked_for == call || !is_cleared)
        {
            return Ok(is_cleared);
        }
        if let Some(own) = self.eager.iter_mut().find(|(other, _)| *other == id) {
            own.1 = count;
            return Ok(true);
        }
        let channels = &self.channels;
        self.eager.retain(|&(other, count)| {
            let holder = channels.get(other.into());
            holder.is_some_and(|it| it.credited < count && !it.is_closed_by_peer)
        });
        if self.eager.push((id, count)).is_ok() {
            return Ok(true);
        }
        self.channel(id)?.asked = Some((call, false));
        self.owe(id, control::RTS);
        // Their frames have most likely been taken, and then the next call need not ask.
        for (other, _) in self.eager.clone() {
            self.owe(other, control::CREDIT_REQUEST);
        }
        Ok(false)
    }

    /// Records an operation that the channel has started on the link, in case it must be withdrawn.
    pub fn note_ticket(&mut self, id: ChannelId, link: &mut (impl Link + ?Sized), ticket: Ticket) {
        if self.tickets.len() >= KEPT_TICKETS {
            self.tickets.retain(|&(_, ticket)| link.is_done(ticket) != Ok(true));
        }
        self.tickets.reserve_exact(KEPT_TICKETS.saturating_sub(self.tickets.len()));
        self.tickets.push((id, ticket));
    }

    /// [`Link::expose`] on a channel.
    ///
    /// # Safety
    ///
    /// The window must stay valid until [`Mux::revoke`], or until [`Mux::close`] returns true.
    #[allow(unsafe_code)]
    pub unsafe fn expose(
        &mut self,
        id: ChannelId,
        link: &mut (impl Link + ?Sized),
        window: View,
        access: Access,
    ) -> Result<Option<RemoteKey>> {
        self.channel(id)?;
        // SAFETY: the caller's promise is the same.
        let Some(remote_key) = unsafe { link.expose(window, access) }? else { return Ok(None) };
        if self.remote_keys.capacity() == 0 {
            self.remote_keys.reserve(KEPT_REMOTE_KEYS);
        }
        *self.remote_keys.entry((id, remote_key)).or_default() += 1;
        Ok(Some(remote_key))
    }

    /// [`Link::revoke`] on a channel.
    pub fn revoke(&mut self, id: ChannelId, link: &mut (impl Link + ?Sized), key: &RemoteKey) {
        if decrement(&mut self.remote_keys, (id, *key)) {
            link.revoke(key);
        }
    }
}
