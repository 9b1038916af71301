//! Turns the plan of a small call into a flat list of steps.

use heapless::Vec;

use crate::Rank;
use crate::engine::plan::{Outbound, Plan, PlanId, Queue, Reduce, Task, Work};
use crate::engine::raw::{INPUT, OUTPUT};
use crate::engine::run::{Piece, Run, Setup, TaskId};
use crate::engine::{Command, Engine};
use crate::memory::RegionId;
use crate::reduce::{Kernel, ReduceOp};
use crate::schedule::{Chunk, Operand, Size};
use crate::wire::Fingerprint;

const MAX_STEPS: usize = 64;

/// No call with a longer buffer takes the eager path.
pub const MAX_EAGER_BUFFER_BYTES: u64 = 1 << 20;

/// Above this a chunk of shared memory is worth a zero-copy send, which no shortcut makes.
const MAX_COPIED_BYTES: u32 = 4 << 10;

/// Stands for scratch among the indices of a call's input and output.
pub const SCRATCH: usize = 2;

/// All of a command that its checks and its cached plan depend on, in words that compare quickly.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct CallKey {
    call: [u64; 2],
    lengths: [u64; 2],
    flags: [u16; 4],
}

impl CallKey {
    #[inline]
    pub fn of(command: &Command) -> Self {
        let Command { in_place, location, share, .. } = *command;
        Self {
            call: bytemuck::cast(Fingerprint::of(&command.call)),
            lengths: [command.input.len, command.output.len],
            flags: [
                share.index,
                share.of,
                u16::from(in_place) | u16::from(is_private(command)) << 1,
                location as u16,
            ],
        }
    }
}

#[inline]
fn is_private(command: &Command) -> bool {
    command.input.region == RegionId::PRIVATE && command.output.region == RegionId::PRIVATE
}

/// A range of the input, the output or scratch.
#[derive(Clone, Copy)]
pub struct Local {
    pub buffer: u8,
    pub offset: u32,
    pub len: u32,
}

/// A task that needs only [short frames](crate::engine::Transport::send_short).
///
/// It has a tag of its own, which is quicker to test than a niche.
#[repr(u8)]
pub enum Shortcut {
    None,
    /// The length is that of the elements. Wide partial results are longer.
    Send {
        from: Local,
        to: Rank,
        element_bytes: u32,
    },
    Copy {
        from: Local,
        into: Local,
    },
    Receive(Receive),
}

/// Takes a peer's frame, and reduces it with this rank's `own` elements if there are any.
pub struct Receive {
    pub peer: Rank,
    pub into: Local,
    pub own: Option<Local>,
    pub is_own_first: bool,
}

pub struct Step {
    pub task: TaskId,
    pub shortcut: Shortcut,
}

/// A plan for one count, as steps that run one after another. They keep the schedule's order, which
/// cannot deadlock, except that a send goes ahead of local work that it does not need.
pub struct CachedPlan {
    pub plan: PlanId,
    pub setup: Setup,
    pub fingerprint: Fingerprint,
    pub kernel: Kernel,
    /// `None` also if [`TaskId::Open`] makes the announcement.
    pub announces_to: Option<Rank>,
    /// Whether the call takes a frame from that neighbour, and sends it none.
    pub only_listens: bool,
    pub steps: Vec<Step, MAX_STEPS>,
}

impl CachedPlan {
    /// The cached plan of a run that has just begun, if it can have one.
    pub fn of(command: &Command, engine: &Engine) -> Option<Self> {
        let Engine { run, plans, config, .. } = engine;
        let plan = plans.current();
        if command.input.len.max(command.output.len) > MAX_EAGER_BUFFER_BYTES
            || !run.is_single_frames(plan)
        {
            return None;
        }
        let (call, is_private) = (run.checked.call, is_private(command));
        let setup = run.setup(is_private, config);
        let tasks = Tasks { run, plan, is_private, prefers_slots: setup.prefers_slots };
        let announces_to = run.announces_to.filter(|_| !run.uses_puts);
        let takes_from = |rank| plan.work.iter().any(|task| plan.takes_in(&task.action, rank));
        Some(Self {
            plan: plans.current_id(),
            setup,
            fingerprint: Fingerprint::of(&call),
            kernel: Kernel::new(call.dtype, call.op)?,
            announces_to,
            only_listens: announces_to.is_some_and(|it| takes_from(it) && !plan.sends_to(it)),
            steps: tasks.steps()?,
        })
    }
}

struct Tasks<'a> {
    run: &'a Run,
    plan: &'a Plan,
    is_private: bool,
    prefers_slots: bool,
}

impl Tasks<'_> {
    fn steps(&self) -> Option<Vec<Step, MAX_STEPS>> {
        // A CTS that no send waits for is taken when it stands in the way of data, or at the end.
        let is_due = |&index: &usize| self.prefers_slots && self.plan.peers[index].is_written;
        let due = (0..self.plan.peers.len()).filter(is_due);
        // Counted first, since a call that has too many is asked about again each time.
        let tasks = self.plan.sends.len() + self.plan.work.len();
        if usize::from(self.run.uses_puts) + due.clone().count() + tasks > MAX_STEPS {
            return None;
        }
        let mut steps = Vec::new();
        let mut push = |task, shortcut: Option<Shortcut>| {
            steps.push(Step { task, shortcut: shortcut.unwrap_or(Shortcut::None) }).ok()
        };
        if self.run.uses_puts {
            push(TaskId::Open, None)?;
        }
        let mut due: Vec<usize, MAX_STEPS> = due.collect();
        let mut sends = self.plan.sends.iter().zip(0..).peekable();
        for worked in 0..=self.plan.work.len() {
            let is_ready = |(send, _): &(&Task<Outbound>, u8)| {
                send.after[Queue::Work as usize].max(send.action.work_before) as usize <= worked
            };
            while let Some((send, index)) = sends.next_if(is_ready) {
                push(TaskId::Send(index, self.run.whole(send.size)?), self.send(send))?;
            }
            let task = self.plan.work.get(worked);
            let is_next = |&index: &usize| {
                task.is_none_or(|task| {
                    self.plan.takes_in(&task.action, self.plan.peers[index].rank)
                })
            };
            while let Some(position) = due.iter().position(is_next) {
                push(TaskId::Cts(due.remove(position) as u8), None)?;
            }
            if let Some(task) = task {
                push(TaskId::Work(worked as u8, self.run.whole(task.size)?), self.work(task))?;
            }
        }
        Some(steps)
    }

    fn send(&self, Task { action, size, .. }: &Task<Outbound>) -> Option<Shortcut> {
        let from = self.local(action.from, *size, action.is_partial)?;
        let is_copied = self.is_private || !action.allows_zero_copy || from.len <= MAX_COPIED_BYTES;
        let may_put = self.run.uses_puts && action.put_into.is_some();
        let takes_new_slot = !may_put || (self.prefers_slots && !action.is_fused);
        let element_bytes = from.len / self.plan.width(action.is_partial) as u32;
        (is_copied && takes_new_slot).then_some(Shortcut::Send {
            from,
            to: action.to,
            element_bytes,
        })
    }

    fn work(&self, Task { action, size, .. }: &Task<Work>) -> Option<Shortcut> {
        let local = |chunk| self.local(chunk, *size, false);
        let (peer, into, own, is_own_first) = match *action {
            Work::Copy { from: Operand::Local(from), into, .. } => {
                return Some(Shortcut::Copy { from: local(from)?, into: local(into)? });
            }
            Work::Copy { from: Operand::Peer(peer), into, .. } => (peer, into, None, false),
            Work::Reduce(ref reduce @ Reduce { into, .. }) => match self.plain_operands(reduce)? {
                [Operand::Local(own), Operand::Peer(peer)] => (peer, into, Some(local(own)?), true),
                [Operand::Peer(peer), Operand::Local(own)] => {
                    (peer, into, Some(local(own)?), false)
                }
                _ => return None,
            },
        };
        // A peer's memory is most likely shared if this rank's is, and its frame then no copy.
        let is_copied = self.is_private || !self.run.uses_puts;
        let receive = Receive { peer, into: local(into)?, own, is_own_first };
        is_copied.then_some(Shortcut::Receive(receive))
    }

    /// The two operands of a reduction that is no average, and whose result stays here.
    fn plain_operands(&self, reduce: &Reduce) -> Option<[Operand; 2]> {
        let is_fused = self.run.uses_puts && !reduce.fused.is_empty();
        let is_plain = self.run.checked.call.op != ReduceOp::Avg && !is_fused;
        self.plan.operands[reduce.operands.clone()].try_into().ok().filter(|_| is_plain)
    }

    fn local(&self, chunk: Chunk, size: Size, is_partial: bool) -> Option<Local> {
        let buffer = match chunk {
            Chunk::Input(_) => INPUT,
            Chunk::Output(_) => OUTPUT,
            Chunk::Scratch(_) => SCRATCH,
        };
        let piece = Piece::from(self.run.whole(size)?).widened(self.plan.width(is_partial));
        let offset = self.run.offset(chunk, &piece, self.plan).try_into().ok()?;
        Some(Local { buffer: buffer as u8, offset, len: piece.len.try_into().ok()? })
    }
}
