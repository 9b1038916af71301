//! The send queue.

use super::Executor;
use super::cursor::Piece;
use crate::copy::fits_core_cache;
use crate::engine::plan::{Outbound, Queue};
use crate::engine::raw::{PeerLink, Posting};
use crate::engine::{Channel, Result, Transport};
use crate::link::Route;
use crate::wire::FrameKind;

const QUEUE: usize = Queue::Send as usize;

impl<T: Transport> Executor<'_, T> {
    /// Sends until a piece is not ready or a peer has no room.
    #[inline]
    pub(super) fn send(&mut self) -> Result<()> {
        self.retire(Queue::Send)?;
        if !self.is_open() && !self.open()? {
            return Ok(());
        }
        let plan = self.plan;
        while let Some((send, piece)) = self.run.ready(Queue::Send, &plan.sends, plan) {
            let must_wait =
                !self.run.pending[QUEUE].has_room() || self.run.is_too_far_ahead(piece.at, plan);
            if must_wait || !self.send_piece(send, &piece)? {
                break;
            }
            self.run.step(Queue::Send, &plan.sends, plan);
        }
        Ok(())
    }

    /// Returns false if it must wait.
    #[inline]
    pub(super) fn send_piece(&mut self, send: &Outbound, piece: &Piece) -> Result<bool> {
        match self.post(send, piece)? {
            Posting::Refused => return Ok(false),
            Posting::Copied => {}
            // No task waits for a zero-copy send, since the peer may be waiting for that task.
            Posting::Started(operation) if operation.is_zero_copy() => {
                self.note_zero_copy(send.peer, operation)?;
            }
            Posting::Started(operation) => self.run.pending[QUEUE].push(operation, piece.at),
        }
        self.moved = true;
        Ok(true)
    }

    #[inline]
    fn post(&mut self, send: &Outbound, piece: &Piece) -> Result<Posting> {
        self.run.awaited = Some(send.to);
        let may_put = self.run.uses_puts && send.put_into.is_some();
        if may_put && !self.await_cts(send, piece)? {
            return Ok(Posting::Refused);
        }
        let (run, plan) = (&*self.run, self.plan);
        let wide = piece.widened(plan.width(send.is_partial));
        let payload = run.slice(send.from, &wide, plan, &self.shared.scratch)?;
        if payload.is_private() && run.is_out_of_step(piece.at, plan) {
            return Ok(Posting::Refused);
        }
        let mut route = if send.allows_zero_copy { Route::ZeroCopy } else { Route::Slot };
        if may_put {
            // Between mapped ranks that swap data, either way each makes one copy. Reading lines
            // that the other's own cache holds is quicker than writing them.
            let is_better_read = send.allows_zero_copy
                && plan.peers[send.peer].writes.is_some()
                && payload.is_mappable()
                && fits_core_cache(piece.total);
            route = match (run.is_mapped(send), run.put_target(send, piece)) {
                (true, _) if send.is_fused => Route::Written,
                (true, _) if is_better_read => route,
                (false, _) if send.is_fused && run.peers[send.peer].has_replied.get() => {
                    Route::Reply
                }
                (_, Some((remote_key, offset))) => Route::Put { remote_key, offset },
                (_, None) => route,
            };
        }
        let header = self.shared.agreement.header(FrameKind::Data, piece.total);
        let mut link = PeerLink::new(self.transport, send.to, Channel::Collective);
        link.send_segment(&header, payload, route, piece.total, piece.at.segment > 0)
    }
}
