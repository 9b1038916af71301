//! The work queue: receives, copies and reductions.

use super::cursor::Piece;
use super::{Executor, Run};
use crate::Rank;
use crate::call::Collective;
use crate::engine::agreement::Agreement;
use crate::engine::frames::{Blocked, peek_data, release};
use crate::engine::plan::{Queue, Reduce, Work};
use crate::engine::raw::{Bytes, Peeks, Reduction};
use crate::engine::{Fault, Result, Shared, Transport};
use crate::reduce::Kernel;
use crate::schedule::{Chunk, Operand};

impl<T: Transport> Executor<'_, T> {
    /// Works through about a segment, so that its result leaves while it is in the cache. Returns
    /// whether it did anything.
    #[inline]
    pub(super) fn work(&mut self) -> Result<bool> {
        let plan = self.plan;
        let (mut worked, mut bytes) = (false, 0);
        while bytes < self.run.slicing.segment_bytes
            && let Some((work, piece)) = self.run.ready(Queue::Work, &plan.work, plan)
            && self.work_piece(work, &piece)?
        {
            self.run.step(Queue::Work, &plan.work, plan);
            (worked, bytes) = (true, bytes + piece.len);
        }
        Ok(worked)
    }

    /// Returns false if it must wait.
    #[inline]
    pub(super) fn work_piece(&mut self, work: &Work, piece: &Piece) -> Result<bool> {
        let outcome = match *work {
            Work::Copy { from, into, is_put } => self.copy(from, into, is_put, piece),
            Work::Reduce(ref reduce) => self.reduce(reduce, piece),
        };
        let Err(blocked) = outcome else {
            self.moved = true;
            return Ok(true);
        };
        let (peer, is_control) = blocked.peer()?;
        self.run.awaited = Some(peer);
        if is_control {
            self.take_control(peer)?;
        }
        Ok(false)
    }

    #[inline]
    fn copy(
        &mut self,
        from: Operand,
        into: Chunk,
        is_put: bool,
        piece: &Piece,
    ) -> Result<(), Blocked> {
        let (run, plan, Shared { agreement, scratch, .. }) =
            (&*self.run, self.plan, &mut *self.shared);
        let peeks = &mut Peeks::new(self.transport);
        let source = match from {
            Operand::Local(chunk) => Some(run.slice(chunk, piece, plan, scratch)?.bytes()),
            Operand::Peer(peer) => match run.payload(peer, piece, 1, agreement, peeks)? {
                None if piece.len == 0 || (is_put && run.has_exposed(peer, plan)) => None,
                payload => Some(payload.ok_or_else(|| put_nowhere(peer))?),
            },
        };
        if let Some(source) = source {
            // Scratch is read again at once, and a reduction in place has just read its output.
            let is_cached = matches!(into, Chunk::Scratch(_))
                || (run.checked.in_place && run.checked.call.collective.reduces());
            let target = run.slice(into, piece, plan, scratch)?.bytes_mut()?;
            target.copy_piece(source, if is_cached { 0 } else { piece.total })?;
        }
        self.release(&[from])
    }

    /// Reduces straight from the peers' slots or memory. A peer that is due the result gets it in the
    /// same pass, in its own memory if that is mapped, and otherwise in the slot that it sent.
    #[inline]
    fn reduce(&mut self, reduce: &Reduce, piece: &Piece) -> Result<(), Blocked> {
        let plan = self.plan;
        let fused = if self.run.uses_puts { &plan.sends[reduce.fused.clone()] } else { &[] };
        for send in fused {
            if !self.await_cts(&send.action, piece)? {
                return Err(Blocked::Waiting(send.action.to));
            }
        }
        let operands = &plan.operands[reduce.operands.clone()];
        let partials = &plan.partials[reduce.operands.clone()];
        let (run, Shared { agreement, scratch, operands: room }) = (&*self.run, &mut *self.shared);
        let kernel =
            Kernel::new(run.checked.call.dtype, run.checked.call.op).ok_or(Fault::OutOfBounds)?;
        let divisor = run.divisor(reduce.last);
        let mut reduction = Reduction::new(room, kernel, piece.len as usize, partials, divisor);
        let peeks = &mut Peeks::new(self.transport);

        for (&operand, &is_partial) in operands.iter().zip(partials) {
            let width = plan.width(is_partial);
            reduction.add_source(match operand {
                Operand::Local(chunk) => {
                    run.slice(chunk, &piece.widened(width), plan, scratch)?.bytes()
                }
                Operand::Peer(peer) => run
                    .payload(peer, piece, width, agreement, peeks)?
                    .ok_or_else(|| put_nowhere(peer))?,
            })?;
        }
        let result = piece.widened(plan.width(!reduce.last));
        let result = run.slice(reduce.into, &result, plan, scratch)?;
        reduction.add_target(result.bytes_mut()?)?;
        for send in fused.iter().map(|task| &task.action) {
            if let Some((remote_key, offset)) = run.put_target(send, piece)
                && run.is_mapped(send)
            {
                let window = peeks.window(send.to, remote_key, offset, piece.len)?;
                reduction.add_target(window.ok_or_else(|| put_nowhere(send.to))?)?;
            } else if result.is_private()
                && reduce.last
                && operands.contains(&Operand::Peer(send.to))
                && let Some(slot) = peeks.reply_slot(send.to, result)
            {
                reduction.add_slot(slot, piece.total)?;
                run.peers[send.peer].has_replied.set(true);
            }
        }
        // An allreduce goes on to send its result, and so does whatever keeps it in scratch.
        let is_final = reduce.last
            && matches!(reduce.into, Chunk::Output(_))
            && run.checked.call.collective != Collective::Allreduce;
        reduction.run(piece.total, is_final);
        self.release(operands)
    }

    #[inline(always)]
    fn release(&mut self, operands: &[Operand]) -> Result<(), Blocked> {
        for &operand in operands {
            if let Operand::Peer(peer) = operand {
                release(peer, self.transport)?;
            }
        }
        Ok(())
    }
}

impl Run {
    /// The payload of the frame in which `peer` sends `piece`, or `None` if it was put.
    #[inline(always)]
    fn payload<'a>(
        &self,
        peer: Rank,
        piece: &Piece,
        width: u64,
        agreement: &mut Agreement,
        peeks: &mut Peeks<'a, impl Transport>,
    ) -> Result<Option<Bytes<'a>>, Blocked> {
        let frame = peek_data(peer, agreement, peeks)?;
        let sent = frame.header.value.get();
        if sent != piece.total {
            let receiver = (agreement.rank, piece.total);
            return Err(self.length_fault(agreement, (peer, sent), receiver).into());
        }
        if frame.len as u64 != piece.len * width {
            return Err(Fault::protocol(peer, "a segment of the wrong length").into());
        }
        Ok(frame.payload)
    }
}

#[cold]
fn put_nowhere(peer: Rank) -> Fault {
    Fault::protocol(peer, "data that was put nowhere")
}
