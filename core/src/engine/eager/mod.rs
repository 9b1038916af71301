//! The eager path, for a call that is so small that each chunk is one frame.
//!
//! Checking such a call and walking its plan would take longer than moving its bytes. So the first
//! call of each kind runs as usual, and leaves behind a [`CachedPlan`]: the plan's tasks in one flat
//! list. A later call with the same [`CallKey`] has passed the same checks, and only runs that list.
//!
//! Most tasks in the list have a [`Shortcut`], with every offset worked out. A task that has none, or
//! whose shortcut meets anything unusual, is given to the [`Run`] that would have run it anyway. Either
//! path takes whatever frames the other sends, so ranks need not agree on which they run.

mod cached;

use alloc::vec::Vec;

pub use self::cached::MAX_EAGER_BUFFER_BYTES;
use self::cached::{CachedPlan, CallKey, Local, Receive, SCRATCH, Shortcut};
use super::raw::{CallBuffers, Scratch, Slice, receive_short, reduce_pair, send_short};
use super::run::{Run, TaskId};
use super::{Command, Engine, Result, Shared, Short, Token, Transport};
use crate::Rank;
use crate::call::Call;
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
    /// The steps that are done.
    done: usize,
    /// The neighbour that has not been told of the call.
    announces_to: Option<Rank>,
    /// Whether that may wait while the call is polled briefly. See [`agreement`](super::agreement).
    may_put_off: bool,
    /// Whether the [`Run`] has been set up for the call.
    is_resumed: bool,
}

impl Eager {
    /// The index of the command's cached plan. A command that has one passes all checks.
    #[inline(always)]
    pub fn find(&self, command: &Command) -> Option<usize> {
        let key = CallKey::of(command);
        self.keys.iter().position(|known| *known == key).filter(|_| command.geometry.is_none())
    }

    /// Begins a call with the plan at `index`, and returns its fingerprint.
    #[inline(always)]
    pub fn begin(&mut self, index: usize) -> Fingerprint {
        let plan = &self.plans[index];
        self.may_put_off = plan.only_listens && self.announces_to.is_none();
        (self.current, self.done, self.is_resumed) = (index, 0, false);
        self.announces_to = plan.announces_to;
        plan.fingerprint
    }

    fn insert(&mut self, key: CallKey, plan: CachedPlan) {
        if self.keys.push(key).is_ok() {
            self.plans.reserve_exact(1);
            self.plans.push(plan);
        } else {
            (self.keys[self.oldest], self.plans[self.oldest]) = (key, plan);
            self.oldest = (self.oldest + 1) % MAX_PLANS;
        }
    }

    /// The call that was begun last.
    pub fn call(&self) -> Call {
        self.plans[self.current].setup.checked.call
    }

    /// Runs steps by their shortcuts, until the last is done or one is not.
    #[inline(always)]
    fn run_shortcuts(
        &mut self,
        run: &mut Run,
        shared: &mut Shared,
        transport: &mut impl Transport,
    ) -> Short {
        let plan = &self.plans[self.current];
        while let Some(step) = plan.steps.get(self.done) {
            match step.shortcut.run(plan, run, shared, transport).unwrap_or(Short::Unusual) {
                Short::Done => self.done += 1,
                stopped => return stopped,
            }
        }
        Short::Done
    }
}

impl Engine {
    /// Caches the plan of the run that `command` has just begun, if it is small enough.
    pub(super) fn cache_plan(&mut self, command: &Command) {
        if let Some(plan) = CachedPlan::of(command, self) {
            self.eager.insert(CallKey::of(command), plan);
        }
    }

    /// Does all that it can. Returns whether that was anything, and the token if the call is over. With
    /// `is_brief` the announcement may be put off, since the caller promises a full poll unless the call ends.
    #[inline(always)]
    pub(super) fn advance_eager(
        &mut self,
        is_brief: bool,
        transport: &mut impl Transport,
    ) -> Result<(bool, Option<Token>)> {
        let Self { eager, run, shared, .. } = self;
        let (done, mut has_announced) = (eager.done, false);
        if let Some(right) = eager.announces_to.filter(|_| !(is_brief && eager.may_put_off)) {
            if !shared.agreement.announce(right, transport)? {
                run.awaited = Some(right);
                return Ok((false, None));
            }
            (eager.announces_to, has_announced) = (None, true);
        }
        let outcome = match eager.is_resumed {
            false => eager.run_shortcuts(run, shared, transport),
            true => Short::Unusual,
        };
        let (moved, is_over) = match outcome {
            Short::Unusual => self.run_tasks(transport)?,
            outcome => (false, outcome == Short::Done),
        };
        let token = is_over.then(|| self.run.buffers.finish()).transpose()?;
        Ok((moved || has_announced || self.eager.done != done, token))
    }

    /// Goes on with the help of the [`Run`]. Returns whether that moved, and whether the call is over.
    #[inline(never)]
    fn run_tasks(&mut self, transport: &mut impl Transport) -> Result<(bool, bool)> {
        let Self { eager, run, shared, plans, config, .. } = self;
        let cached = &mut eager.plans[eager.current];
        if !core::mem::replace(&mut eager.is_resumed, true) {
            let plan = plans.select_again(&mut cached.plan, &cached.setup.checked, config);
            run.resume(&cached.setup, plan);
        }
        if !shared.scratch.reserve(run.slicing.scratch_bytes, transport)? {
            return Ok((false, false));
        }
        let (plan, mut moved) = (plans.current(), false);
        loop {
            moved |= run.is_sending() && run.retire_sends(plan, shared, transport)?;
            let step = cached.steps.get(eager.done);
            // A shortcut could overwrite what a link is still sending.
            let shortcut = step.map(|step| &step.shortcut).filter(|_| !run.is_sending());
            match shortcut.and_then(|shortcut| shortcut.run(cached, run, shared, transport)) {
                Some(Short::Done) => {}
                Some(Short::NotYet) => return Ok((moved, false)),
                Some(Short::Unusual) | None => {
                    let task = step.map_or(TaskId::Close, |step| step.task);
                    let (has_moved, is_done) = run.run_task(task, plan, shared, transport)?;
                    moved |= has_moved;
                    if !is_done || step.is_none() {
                        return Ok((moved, is_done));
                    }
                }
            }
            eager.done += 1;
        }
    }
}

impl Shortcut {
    /// `None` is as [`Short::Unusual`].
    #[inline(always)]
    fn run(
        &self,
        plan: &CachedPlan,
        Run { buffers, awaited, .. }: &mut Run,
        Shared { agreement, scratch, .. }: &mut Shared,
        transport: &mut impl Transport,
    ) -> Option<Short> {
        match self {
            Self::Receive(Receive { peer, into, own, is_own_first }) => {
                let target = into.slice(buffers, scratch)?.bytes_mut().ok()?;
                let own = match own {
                    Some(own) => Some(own.slice(buffers, scratch)?.bytes()),
                    None => None,
                };
                *awaited = Some(*peer);
                Some(receive_short(
                    transport,
                    *peer,
                    target.len(),
                    #[inline(always)]
                    |header, theirs| {
                        agreement.accept(FrameKind::Data, *peer, header)
                            && match own {
                                None => target.copy_from(theirs).is_ok(),
                                Some(own) => {
                                    let pair =
                                        if *is_own_first { [own, theirs] } else { [theirs, own] };
                                    reduce_pair(&plan.kernel, pair, target).is_ok()
                                }
                            }
                    },
                ))
            }
            Self::Send { from, to, element_bytes } => {
                let header = agreement.header(FrameKind::Data, (*element_bytes).into());
                let payload = from.slice(buffers, scratch)?.bytes();
                send_short(transport, *to, header, payload).then_some(Short::Done)
            }
            Self::Copy { from, into } => {
                let target = into.slice(buffers, scratch)?.bytes_mut().ok()?;
                target.copy_from(from.slice(buffers, scratch)?.bytes()).ok().map(|()| Short::Done)
            }
            Self::None => None,
        }
    }
}

impl Local {
    /// `None` also if it lies in scratch that has not been borrowed yet.
    #[inline(always)]
    fn slice<'a>(&self, buffers: &'a CallBuffers<4>, scratch: &'a Scratch) -> Option<Slice<'a>> {
        let (offset, len) = (self.offset.into(), self.len.into());
        match usize::from(self.buffer) {
            SCRATCH.. => scratch.slice(offset, len).ok(),
            index => buffers.slice(index, offset, len).ok(),
        }
    }
}
