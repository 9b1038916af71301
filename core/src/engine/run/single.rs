//! Runs tasks one at a time, in the order that the [eager path](crate::engine::eager) gives. Each
//! chunk is then a single frame, so no cursor is needed.

use super::cursor::{Slicing, Whole};
use super::{Executor, Run};
use crate::engine::check::CheckedCommand;
use crate::engine::plan::{Plan, Queue};
use crate::engine::{Config, Location, Result, Share, Shared, Transport};

/// What a run works out as it begins. It is the same for every call like it.
#[derive(Clone, Copy)]
pub struct Setup {
    pub checked: CheckedCommand,
    slicing: Slicing,
    uses_puts: bool,
    pub prefers_slots: bool,
}

/// A task of a plan, by its index in its queue.
#[derive(Clone, Copy)]
pub enum TaskId {
    /// The frames that come before any data.
    Open,
    /// Takes the CTS of a peer, by its index in the plan.
    Cts(u8),
    Send(u8, Whole),
    Work(u8, Whole),
    /// Waits until no link or peer uses the call's memory.
    Close,
}

impl Run {
    /// Whether the chunks are here, even, and one frame each.
    pub fn is_single_frames(&self, plan: &Plan) -> bool {
        let CheckedCommand { call, location, share, geometry, .. } = self.checked;
        let is_whole = location == Location::Local && share == Share::ALL && geometry.is_none();
        is_whole && !call.collective.is_uneven() && self.slicing.end <= plan.segment_bytes
    }

    /// Between ranks on one host, a put gains nothing on memory that `is_private`.
    pub fn setup(&self, is_private: bool, config: &Config) -> Setup {
        let Self { checked, slicing, uses_puts, .. } = *self;
        let prefers_slots = uses_puts && is_private && config.topology.hosts() == 1;
        Setup { checked, slicing, uses_puts, prefers_slots }
    }

    /// Takes up a call like the one that `setup` came from. It has the call's buffers already.
    #[inline]
    pub fn resume(&mut self, setup: &Setup, plan: &Plan) {
        (self.checked, self.slicing) = (setup.checked, setup.slicing);
        (self.uses_puts, self.prefers_slots) = (setup.uses_puts, setup.prefers_slots);
        self.negotiates = false;
        self.expect_windows(plan);
        // The eager path makes the announcement of a call that has nothing else to open with.
        self.announces_to = plan.announces_to[1].filter(|_| self.uses_puts);
    }

    /// Whether a link is still reading something that was sent.
    #[inline]
    pub fn is_sending(&self) -> bool {
        !self.pending[Queue::Send as usize].is_empty()
    }

    /// Notes which of those it has finished with, and returns whether there were any.
    pub fn retire_sends(
        &mut self,
        plan: &Plan,
        shared: &mut Shared,
        transport: &mut impl Transport,
    ) -> Result<bool> {
        let mut executor = Executor { run: self, plan, shared, transport, moved: false };
        executor.retire(Queue::Send).map(|()| executor.moved)
    }

    /// Tries a task. Returns whether anything moved, and whether it is done.
    #[inline(always)]
    pub fn run_task(
        &mut self,
        task: TaskId,
        plan: &Plan,
        shared: &mut Shared,
        transport: &mut impl Transport,
    ) -> Result<(bool, bool)> {
        let mut executor = Executor { run: self, plan, shared, transport, moved: false };
        let is_done = executor.run_task(task)?;
        Ok((executor.moved, is_done))
    }
}

impl<T: Transport> Executor<'_, T> {
    #[inline(always)]
    fn run_task(&mut self, task: TaskId) -> Result<bool> {
        match task {
            TaskId::Open => self.open(),
            TaskId::Cts(index) => Ok(self.cts(index.into())?.is_some()),
            TaskId::Send(index, whole) => {
                self.send_piece(&self.plan.sends[usize::from(index)].action, &whole.into())
            }
            TaskId::Work(index, whole) => {
                let task = &self.plan.work[usize::from(index)];
                let must_wait = task.after[Queue::Send as usize] > 0 && self.run.is_sending();
                Ok(!must_wait && self.work_piece(&task.action, &whole.into())?)
            }
            TaskId::Close => {
                Ok(!self.run.is_sending() && (!self.run.has_peer_state || self.close()?))
            }
        }
    }
}
