use core::ops::Range;

use heapless::Vec;

use crate::Rank;
use crate::call::Call;
use crate::engine::plan::{self, Plan, Queue};
use crate::engine::run::Run;
use crate::engine::{Command, Place, Share};
use crate::reduce::Kernel;
use crate::schedule::{Chunk, Operand, Size};
use crate::wire::Fingerprint;

/// The most sends, and the most steps of work, in a script.
pub const MAX_STEPS: usize = 32;
pub const MAX_OPERANDS: usize = 64;

/// Above this a chunk is worth lending, which a script never does.
const MAX_CHUNK_BYTES: u64 = 4 << 10;

/// All of a command that its checks and its script depend on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Key {
    call: [u64; 2],
    lengths: [u64; 2],
    in_place: bool,
    place: Place,
    share: Share,
}

impl Key {
    #[inline]
    pub fn of(command: &Command) -> Self {
        let Command { in_place, place, share, .. } = *command;
        let call = bytemuck::cast(Fingerprint::of(&command.call));
        Self { call, lengths: [command.input.len, command.output.len], in_place, place, share }
    }
}

#[derive(Clone, Copy)]
pub enum Buffer {
    Input,
    Output,
    Scratch,
}

#[derive(Clone, Copy)]
pub struct Spot {
    pub buffer: Buffer,
    pub offset: u32,
}

#[derive(Clone, Copy)]
pub enum Source {
    Local(Spot),
    Peer(Rank),
}

pub struct Send {
    pub to: Rank,
    pub from: Spot,
    pub len: u32,
    pub after_work: u32,
}

#[derive(Clone, Copy)]
pub enum Action {
    /// Of one operand.
    Copy,
    Fold {
        count: u32,
        divisor: u32,
    },
}

pub struct Work {
    pub action: Action,
    pub operands: Range<u8>,
    pub into: Spot,
    pub len: u32,
    pub after_sends: u32,
}

/// A plan for one count.
pub struct Script {
    pub call: Call,
    pub kernel: Kernel,
    pub announces_to: Option<Rank>,
    pub sends: Vec<Send, MAX_STEPS>,
    pub work: Vec<Work, MAX_STEPS>,
    pub operands: Vec<Source, MAX_OPERANDS>,
}

impl Script {
    /// The script of a run that has just begun, if it can have one.
    pub fn of(run: &Run, plan: &Plan) -> Option<Self> {
        if !run.is_single_frames(plan, MAX_CHUNK_BYTES)
            || plan.sends.len().max(plan.work.len()) > MAX_STEPS
        {
            return None;
        }
        let spot = |chunk, size: Size| {
            let buffer = match chunk {
                Chunk::Input(_) => Buffer::Input,
                Chunk::Output(_) => Buffer::Output,
                Chunk::Scratch(_) => Buffer::Scratch,
            };
            let (offset, len) = run.whole(chunk, size, plan)?;
            Some((Spot { buffer, offset: offset.try_into().ok()? }, u32::try_from(len).ok()?))
        };
        let (call, announces_to) = (run.call(), plan.announces_to);
        let kernel = Kernel::new(call.dtype, call.op)?;
        let mut script = Self {
            call,
            kernel,
            announces_to,
            sends: Vec::new(),
            work: Vec::new(),
            operands: Vec::new(),
        };
        for task in &plan.sends {
            let (from, len) = spot(task.action.from, task.size)?;
            let after_work = task.after[Queue::Work as usize];
            script.sends.push(Send { to: task.action.to, from, len, after_work }).ok()?;
        }
        for task in &plan.work {
            let (operands, into, last) = match task.action {
                plan::Work::Receive { from, into, .. } => (&[Operand::Peer(from)][..], into, None),
                plan::Work::Copy { from, into } => (&[Operand::Local(from)][..], into, None),
                plan::Work::Fold(ref fold) => {
                    (&plan.operands[fold.operands.clone()], fold.into, Some(fold.last))
                }
            };
            let first = script.operands.len() as u8;
            for &operand in operands {
                let source = match operand {
                    Operand::Local(chunk) => Source::Local(spot(chunk, task.size)?.0),
                    Operand::Peer(peer) => Source::Peer(peer),
                };
                script.operands.push(source).ok()?;
            }
            let (into, len) = spot(into, task.size)?;
            let count = len / call.dtype.size() as u32;
            let action = last
                .map_or(Action::Copy, |last| Action::Fold { count, divisor: run.divisor(last) });
            let (operands, after_sends) =
                (first..script.operands.len() as u8, task.after[Queue::Send as usize]);
            script.work.push(Work { action, operands, into, len, after_sends }).ok()?;
        }
        Some(script)
    }
}
