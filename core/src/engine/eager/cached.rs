//! Turns the plan of a small call into a flat list of steps.

use core::ops::Range;

use heapless::Vec;

use crate::Rank;
use crate::call::Call;
use crate::engine::Command;
use crate::engine::plan::{Outbound, Plan, Queue, Task, Work};
use crate::engine::raw::{INPUT, OUTPUT};
use crate::engine::run::Run;
use crate::memory::RegionId;
use crate::reduce::{Kernel, ReduceOp};
use crate::schedule::{self, Chunk, Size};
use crate::wire::Fingerprint;

pub const MAX_STEPS: usize = 64;
const MAX_OPERANDS: usize = 64;

/// Above this a chunk is worth a zero-copy send, which the eager path never makes.
const MAX_CHUNK_BYTES: u64 = 4 << 10;

/// The same for a chunk that is copied on either path: it is private, or is overwritten at once.
const MAX_COPIED_CHUNK_BYTES: u64 = 64 << 10;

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

/// A peer's is the next frame from `rank`, which must have `len` bytes.
///
/// This and [`FlatAction`] have a tag of their own, which is quicker to test than a niche.
#[derive(Clone, Copy)]
#[repr(u8)]
pub enum FlatOperand {
    Local(Local),
    Peer { rank: Rank, len: u32 },
}

#[repr(u8)]
pub enum FlatAction {
    Send {
        to: Rank,
    },
    Copy {
        from: FlatOperand,
    },
    /// The result also goes into the slot that came from the peer which it `replies_to`.
    Reduce {
        operands: Range<u8>,
        pair: Option<Pair>,
        divisor: Option<u32>,
        replies_to: Option<Rank>,
    },
    /// A clear-to-send that asks for the data through slots.
    SendCts {
        to: Rank,
    },
    /// The peer's own, which is not needed.
    DropCts {
        from: Rank,
    },
}

/// The commonest reduction: of this rank's elements with one peer's, and no average.
#[derive(Clone, Copy)]
pub struct Pair {
    pub own: Local,
    pub peer: Rank,
    pub is_own_first: bool,
}

pub struct FlatStep {
    pub action: FlatAction,
    /// What is sent or written.
    pub local: Local,
    /// The length of its elements. It is longer if it holds wide partial results.
    pub element_bytes: u32,
    /// Whether it writes what a link may still be reading.
    pub follows_send: bool,
}

impl FlatStep {
    fn without_data(action: FlatAction) -> Self {
        let local = Local { buffer: OUTPUT as u8, offset: 0, len: 0 };
        Self { action, local, element_bytes: 0, follows_send: false }
    }
}

/// A plan for one count, as steps that run one after another. They keep the schedule's order, which
/// cannot deadlock, except that a send goes ahead of local work that it does not need.
pub struct CachedPlan {
    pub call: Call,
    pub fingerprint: Fingerprint,
    pub kernel: Kernel,
    pub announces_to: Option<Rank>,
    pub steps: Vec<FlatStep, MAX_STEPS>,
    pub operands: Vec<FlatOperand, MAX_OPERANDS>,
    /// For each of `operands`, whether it is a partial result.
    pub partials: Vec<bool, MAX_OPERANDS>,
    pub scratch_bytes: u64,
}

impl CachedPlan {
    /// The cached plan of a run that has just begun, if it can have one.
    pub fn of(command: &Command, run: &Run, plan: &Plan) -> Option<Self> {
        let is_copied =
            is_private(command) || !plan.sends.iter().any(|send| send.action.allows_zero_copy);
        let limit = if is_copied { MAX_COPIED_CHUNK_BYTES } else { MAX_CHUNK_BYTES };
        if !run.is_single_frames(plan, limit) || plan.sends.len() + plan.work.len() > MAX_STEPS {
            return None;
        }
        // Puts gain nothing on private memory, but the peer's may be of another kind.
        let mut putting =
            plan.peers.iter().filter(|it| run.uses_puts && (it.is_written || it.writes.is_some()));
        let putting = match (putting.next(), &plan.peers[..]) {
            (None, _) => None,
            (Some(peer), [_]) if is_private(command) => Some(peer),
            _ => return None,
        };
        let call = run.checked.call;
        let mut cached = Self {
            call,
            fingerprint: Fingerprint::of(&call),
            kernel: Kernel::new(call.dtype, call.op)?,
            announces_to: run.announces_to,
            steps: Vec::new(),
            operands: Vec::new(),
            partials: Vec::from_slice(&plan.partials).ok()?,
            scratch_bytes: run.slicing.scratch_bytes,
        };
        if let Some(peer) = putting.filter(|peer| peer.writes.is_some()) {
            cached
                .steps
                .push(FlatStep::without_data(FlatAction::SendCts { to: peer.rank }))
                .ok()?;
        }
        let mut sends = plan.sends.iter().peekable();
        for worked in 0..=plan.work.len() {
            let is_ready = |send: &&Task<Outbound>| {
                send.after[Queue::Work as usize].max(send.action.work_before) as usize <= worked
            };
            while let Some(Task { action, size, .. }) = sends.next_if(is_ready) {
                let local = Local::of(action.from, *size, action.is_partial, run, plan)?;
                let element_bytes = local.len / plan.width(action.is_partial) as u32;
                let action = FlatAction::Send { to: action.to };
                let step = FlatStep { action, local, element_bytes, follows_send: false };
                cached.steps.push(step).ok()?;
            }
            if let Some(peer) = putting.filter(|peer| peer.is_written && worked == 0) {
                let action = FlatAction::DropCts { from: peer.rank };
                cached.steps.push(FlatStep::without_data(action)).ok()?;
            }
            if let Some(task) = plan.work.get(worked) {
                cached.add_work(task, run, plan)?;
            }
        }
        Some(cached)
    }

    fn add_work(&mut self, task: &Task<Work>, run: &Run, plan: &Plan) -> Option<()> {
        let local = |chunk, is_partial| Local::of(chunk, task.size, is_partial, run, plan);
        let element_bytes = u32::try_from(run.single_frame_bytes(task.size)).ok()?;
        let operand = |operand, is_partial| match operand {
            schedule::Operand::Local(chunk) => local(chunk, is_partial).map(FlatOperand::Local),
            schedule::Operand::Peer(rank) => {
                Some(FlatOperand::Peer { rank, len: element_bytes * plan.width(is_partial) as u32 })
            }
        };
        let (action, local) = match task.action {
            Work::Copy { from, into, .. } => {
                (FlatAction::Copy { from: operand(from, false)? }, local(into, false)?)
            }
            Work::Reduce(ref reduce) => {
                let first = self.operands.len();
                for index in reduce.operands.clone() {
                    let operand = operand(plan.operands[index], plan.partials[index])?;
                    self.operands.push(operand).ok()?;
                }
                let pair = match self.operands[first..] {
                    [FlatOperand::Local(own), FlatOperand::Peer { rank: peer, .. }] => {
                        Some(Pair { own, peer, is_own_first: true })
                    }
                    [FlatOperand::Peer { rank: peer, .. }, FlatOperand::Local(own)] => {
                        Some(Pair { own, peer, is_own_first: false })
                    }
                    _ => None,
                };
                let is_fused = |pair: &Pair| {
                    let fused = &plan.sends[reduce.fused.clone()];
                    run.uses_puts
                        && reduce.last
                        && matches!(fused, [only] if only.action.to == pair.peer)
                };
                let replies_to = pair.filter(is_fused).map(|pair| pair.peer);
                let action = FlatAction::Reduce {
                    replies_to,
                    operands: first as u8..self.operands.len() as u8,
                    pair: pair.filter(|_| self.call.op != ReduceOp::Avg && replies_to.is_none()),
                    divisor: run.divisor(reduce.last),
                };
                (action, local(reduce.into, !reduce.last)?)
            }
        };
        let follows_send = task.after[Queue::Send as usize] > 0;
        self.steps.push(FlatStep { action, local, element_bytes, follows_send }).ok()
    }
}

impl Local {
    fn of(chunk: Chunk, size: Size, is_partial: bool, run: &Run, plan: &Plan) -> Option<Self> {
        let buffer = match chunk {
            Chunk::Input(_) => INPUT,
            Chunk::Output(_) => OUTPUT,
            Chunk::Scratch(_) => SCRATCH,
        };
        let (offset, len) = run.single_frame(chunk, size, plan.width(is_partial), plan);
        let (offset, len) = (offset.try_into().ok()?, len.try_into().ok()?);
        Some(Self { buffer: buffer as u8, offset, len })
    }
}
