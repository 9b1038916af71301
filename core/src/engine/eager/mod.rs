//! The eager path, for a call that is so small that each chunk is one frame.
//!
//! Checking such a call and walking its plan would take longer than moving its bytes. So the first
//! call of each kind runs as usual, and leaves behind a [`CachedPlan`]: a flat list of sends,
//! copies and reductions with every offset worked out. A later call with the same [`CallKey`] has
//! passed the same checks, and only runs that list. It sends the same frames as the plan itself, so
//! ranks need not agree on which path they take.

mod cached;

use alloc::vec::Vec;
use core::ops::Range;

use self::cached::{
    CachedPlan, CallKey, FlatAction, FlatOperand, FlatStep, Local, MAX_STEPS, Pair, SCRATCH,
};
use super::agreement::Agreement;
use super::frames::{Blocked, Pending, peek_data, release, take_control, unexpected};
use super::plan::Plan;
use super::raw::{
    Bytes, CallBuffers, Frame, INPUT, OUTPUT, OutOfBounds, Peeks, PeerLink, Posting, Reduction,
    Scratch, Slice, receive_short, reduce_pair, send_short,
};
use super::run::Run;
use super::{Channel, Command, Fault, Result, Shared, Short, Token, Transport};
use crate::Rank;
use crate::call::Call;
use crate::link::Route;
use crate::wire::{Fingerprint, FrameKind};

/// Beyond this many plans the oldest is written over.
const MAX_PLANS: usize = 16;

/// The cached plans of recent small calls, and the state of the one that is running.
#[derive(Default)]
pub struct Eager {
    keys: heapless::Vec<CallKey, MAX_PLANS>,
    plans: Vec<CachedPlan>,
    oldest: usize,
    current: usize,
    state: EagerRun,
}

#[derive(Default)]
struct EagerRun {
    buffers: CallBuffers<2>,
    announces_to: Option<Rank>,
    done: usize,
    /// The sends that the links are still reading.
    sending: Pending<(), MAX_STEPS>,
    awaited: Rank,
    /// Whether what the next step sends is already in the slot that its peer sent.
    has_replied: bool,
}

impl Eager {
    /// The index of the command's cached plan. A command that has one passes all checks.
    #[inline(always)]
    pub fn find(&self, command: &Command) -> Option<usize> {
        let key = CallKey::of(command);
        self.keys.iter().position(|known| *known == key).filter(|_| command.geometry.is_none())
    }

    /// Begins a call with the plan at `index` and returns its fingerprint, unless a buffer is in no
    /// region.
    #[inline(always)]
    pub fn begin(&mut self, index: usize, buffers: CallBuffers<2>) -> Option<Fingerprint> {
        let (plan, state) = (&self.plans[index], &mut self.state);
        if !buffers.is_mapped(INPUT) || !buffers.is_mapped(OUTPUT) {
            return None;
        }
        (state.buffers, state.announces_to, state.done) = (buffers, plan.announces_to, 0);
        self.current = index;
        Some(plan.fingerprint)
    }

    /// Caches the plan of the run that `command` has just begun, if it is small enough.
    pub fn cache(&mut self, command: &Command, run: &Run, plan: &Plan) {
        let Some(cached) = CachedPlan::of(command, run, plan) else { return };
        self.state.sending.reserve();
        if self.keys.push(CallKey::of(command)).is_ok() {
            self.plans.reserve_exact(1);
            self.plans.push(cached);
        } else {
            (self.keys[self.oldest], self.plans[self.oldest]) = (CallKey::of(command), cached);
            self.oldest = (self.oldest + 1) % MAX_PLANS;
        }
    }

    /// The running call, and the peer that it last found not ready.
    pub fn stall(&self) -> (Call, Option<Rank>) {
        (self.plans[self.current].call, Some(self.state.awaited))
    }

    /// Does all that it can. Returns whether that was anything, and the token if the call is over.
    #[inline(always)]
    pub fn advance(
        &mut self,
        shared: &mut Shared,
        transport: &mut impl Transport,
    ) -> Result<(bool, Option<Token>)> {
        let (plan, state) = (&self.plans[self.current], &mut self.state);
        if !shared.scratch.reserve(plan.scratch_bytes, transport)? {
            return Ok((false, None));
        }
        let mut moved = false;
        if let Some(right) = state.announces_to {
            state.awaited = right;
            let header = shared.agreement.header(FrameKind::Announce, 0);
            if !send_short(transport, right, header, Bytes::EMPTY)
                && !shared.agreement.announce(right, transport)?
            {
                return Ok((false, None));
            }
            (state.announces_to, moved) = (None, true);
        }
        while let Some(step) = plan.steps.get(state.done) {
            if step.follows_send && !state.are_sends_done(&shared.scratch, transport)? {
                return Ok((moved, None));
            }
            match state.run_short(step, plan, shared, transport)? {
                Short::Done => {}
                Short::NotYet => return Ok((moved, None)),
                Short::Unusual => {
                    if let Some(took_control) = state.run(step, plan, shared, transport)? {
                        return Ok((moved | took_control, None));
                    }
                }
            }
            (state.done, moved) = (state.done + 1, true);
        }
        let is_over = state.are_sends_done(&shared.scratch, transport)?;
        Ok((moved, is_over.then(|| state.buffers.finish()).transpose()?))
    }
}

impl EagerRun {
    /// Runs a step by the transport's shortcuts, if they serve.
    #[inline(always)]
    fn run_short(
        &mut self,
        step: &FlatStep,
        plan: &CachedPlan,
        Shared { agreement, scratch, .. }: &mut Shared,
        transport: &mut impl Transport,
    ) -> Result<Short, OutOfBounds> {
        let local = self.slice(&step.local, scratch)?;
        let (peer, own, is_own_first) = match step.action {
            FlatAction::Send { to } if !self.has_replied => {
                let header = agreement.header(FrameKind::Data, step.element_bytes.into());
                let is_sent = send_short(transport, to, header, local.bytes());
                return Ok(if is_sent { Short::Done } else { Short::Unusual });
            }
            FlatAction::Copy { from: FlatOperand::Local(ref from) } => {
                local.bytes_mut()?.copy_from(self.slice(from, scratch)?.bytes())?;
                return Ok(Short::Done);
            }
            FlatAction::Copy { from: FlatOperand::Peer { rank, .. } } => (rank, None, false),
            FlatAction::Reduce { pair: Some(Pair { ref own, peer, is_own_first }), .. } => {
                (peer, Some(self.slice(own, scratch)?.bytes()), is_own_first)
            }
            _ => return Ok(Short::Unusual),
        };
        let target = local.bytes_mut()?;
        let outcome = receive_short(
            transport,
            peer,
            target.len(),
            #[inline(always)]
            |header, theirs| {
                agreement.accept(FrameKind::Data, peer, header)
                    && match own {
                        None => target.copy_from(theirs).is_ok(),
                        Some(own) => {
                            let sources = if is_own_first { [own, theirs] } else { [theirs, own] };
                            reduce_pair(&plan.kernel, sources, target).is_ok()
                        }
                    }
            },
        );
        self.awaited = peer;
        Ok(outcome)
    }

    /// Runs any step. If that must wait, it returns whether it took a control frame instead.
    #[inline(never)]
    fn run(
        &mut self,
        step: &FlatStep,
        plan: &CachedPlan,
        shared: &mut Shared,
        transport: &mut impl Transport,
    ) -> Result<Option<bool>> {
        let outcome = match step.action {
            FlatAction::Send { to } => self.send(to, step, shared, transport),
            FlatAction::Copy { ref from } => self.copy(from, step, shared, transport),
            FlatAction::Reduce { ref operands, divisor, replies_to, .. } => {
                self.reduce((operands, divisor, replies_to), step, plan, shared, transport)
            }
            FlatAction::SendCts { to } => self.send_cts(to, &shared.agreement, transport),
            FlatAction::DropCts { from } => drop_cts(from, &mut shared.agreement, transport),
        };
        let Err(blocked) = outcome else { return Ok(None) };
        let (peer, is_control) = blocked.peer()?;
        self.awaited = peer;
        let refuse = |_: Frame| Err(unexpected(peer));
        Ok(Some(is_control && take_control(peer, &mut shared.agreement, transport, refuse)?))
    }

    #[inline(always)]
    fn are_sends_done(
        &mut self,
        scratch: &Scratch,
        transport: &mut impl Transport,
    ) -> Result<bool> {
        Ok(self.sending.is_empty() || self.retire_sends(scratch, transport)?)
    }

    /// Returns whether none is left.
    #[inline(never)]
    fn retire_sends(&mut self, scratch: &Scratch, transport: &mut impl Transport) -> Result<bool> {
        while let Some((pin, ())) = self.sending.retire(transport)? {
            pin.remove([self.buffers.pins(), scratch.pins()]);
        }
        let awaited = self.sending.oldest().and_then(|(send, ())| send.peer());
        Ok(awaited.inspect(|&peer| self.awaited = peer).is_none())
    }

    #[inline(always)]
    fn send(
        &mut self,
        to: Rank,
        step: &FlatStep,
        shared: &Shared,
        transport: &mut impl Transport,
    ) -> Result<(), Blocked> {
        let route = if core::mem::take(&mut self.has_replied) { Route::Reply } else { Route::Slot };
        let payload = self.slice(&step.local, &shared.scratch)?;
        let header = shared.agreement.header(FrameKind::Data, step.element_bytes.into());
        let mut link = PeerLink::new(transport, to, Channel::Collective);
        match link.send(&header, payload, route)? {
            Posting::Refused => return Err(Blocked::Waiting(to)),
            Posting::Copied => {}
            Posting::Started(send) => self.sending.push(send, ()),
        }
        Ok(())
    }

    fn send_cts(
        &self,
        to: Rank,
        agreement: &Agreement,
        transport: &mut impl Transport,
    ) -> Result<(), Blocked> {
        let header = agreement.header(FrameKind::PutCts, self.buffers.len(OUTPUT));
        let is_sent = send_short(transport, to, header, Bytes::EMPTY)
            || PeerLink::new(transport, to, Channel::Collective).send_small(&header, &[])?;
        if is_sent { Ok(()) } else { Err(Blocked::Waiting(to)) }
    }

    fn copy(
        &self,
        from: &FlatOperand,
        step: &FlatStep,
        Shared { agreement, scratch, .. }: &mut Shared,
        transport: &mut impl Transport,
    ) -> Result<(), Blocked> {
        let source = self.read(from, scratch, agreement, &mut Peeks::new(transport))?;
        self.slice(&step.local, scratch)?.bytes_mut()?.copy_from(source)?;
        from.release(transport)
    }

    fn reduce(
        &mut self,
        (operands, divisor, replies_to): (&Range<u8>, Option<u32>, Option<Rank>),
        step: &FlatStep,
        plan: &CachedPlan,
        Shared { agreement, scratch, operands: room }: &mut Shared,
        transport: &mut impl Transport,
    ) -> Result<(), Blocked> {
        let range = operands.start as usize..operands.end as usize;
        let (operands, partials) = (&plan.operands[range.clone()], &plan.partials[range]);
        let (len, peeks) = (step.element_bytes as usize, &mut Peeks::new(transport));
        let mut reduction = Reduction::new(room, plan.kernel, len, partials, divisor);
        for operand in operands {
            reduction.add_source(self.read(operand, scratch, agreement, peeks)?)?;
        }
        let result = self.slice(&step.local, scratch)?;
        reduction.add_target(result.bytes_mut()?)?;
        let slot = replies_to.and_then(|peer| peeks.reply_slot(peer, result));
        slot.map(|slot| reduction.add_slot(slot, 0)).transpose()?;
        reduction.run(0);
        self.has_replied = slot.is_some();
        operands.iter().try_for_each(|operand| operand.release(transport))
    }

    #[inline(always)]
    fn slice<'a>(&'a self, local: &Local, scratch: &'a Scratch) -> Result<Slice<'a>, OutOfBounds> {
        let (offset, len) = (local.offset.into(), local.len.into());
        match usize::from(local.buffer) {
            SCRATCH.. => scratch.slice(offset, len),
            index => self.buffers.slice(index, offset, len),
        }
    }

    #[inline(always)]
    fn read<'a>(
        &'a self,
        operand: &FlatOperand,
        scratch: &'a Scratch,
        agreement: &mut Agreement,
        peeks: &mut Peeks<'a, impl Transport>,
    ) -> Result<Bytes<'a>, Blocked> {
        match *operand {
            FlatOperand::Local(ref local) => Ok(self.slice(local, scratch)?.bytes()),
            FlatOperand::Peer { rank, len } => {
                let frame = peek_data(rank, agreement, peeks)?;
                let payload = frame.payload.filter(|_| frame.len == len as usize);
                Ok(payload.ok_or_else(|| unexpected(rank))?)
            }
        }
    }
}

fn drop_cts(
    peer: Rank,
    agreement: &mut Agreement,
    transport: &mut impl Transport,
) -> Result<(), Blocked> {
    let Some(frame) = Peeks::new(transport).frame(peer).map_err(Fault::on(peer))? else {
        return Err(Blocked::Waiting(peer));
    };
    match agreement.accept(FrameKind::PutCts, peer, &frame.header) {
        true => release(peer, transport),
        false => Err(Blocked::Control(peer)),
    }
}

impl FlatOperand {
    #[inline(always)]
    fn release(&self, transport: &mut impl Transport) -> Result<(), Blocked> {
        if let Self::Peer { rank, .. } = *self { release(rank, transport) } else { Ok(()) }
    }
}
