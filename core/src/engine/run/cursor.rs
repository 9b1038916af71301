//! Where each queue has got to, and which bytes it handles next.
//!
//! A queue's position is a slice, a task and a segment, compared in that order. A task may handle a
//! segment once the queues that it depends on have finished that segment of the tasks that the plan
//! names. A send or a fetch that is still using its memory counts as unfinished.

use super::Run;
use crate::copy::LINE_BYTES;
use crate::engine::check::CheckedCommand;
use crate::engine::plan::{Plan, Queue, Task};
use crate::engine::raw::{INPUT, OUTPUT, OutOfBounds, Scratch, Slice};
use crate::engine::{Config, Share};
use crate::schedule::{Chunk, Size};

/// One segment of one task of one slice. A queue passes them in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    /// Counts the slices that this engine runs.
    slice: u64,
    task: u32,
    pub segment: u32,
}

impl Position {
    pub const END: Self = Self { slice: u64::MAX, task: 0, segment: 0 };
}

/// How far the sends of a paced plan may run ahead of its receives: so many bytes, but at least so
/// many sends.
const LEAD_BYTES: u64 = 128 << 10;
const LEAST_LEAD_SENDS: u64 = 4;

/// Which bytes of every chunk make each of this engine's slices.
#[derive(Clone, Copy, Default)]
pub struct Slicing {
    first_start: u64,
    pub segment_bytes: u64,
    slice_bytes: u64,
    /// The length of a stripe, and from the end of one to the start of this engine's next.
    stripe_bytes: u64,
    gap_bytes: u64,
    /// The length of the longest chunk.
    pub end: u64,
    /// The room in scratch for one slice of a chunk's elements, which is less in a short call.
    pitch: u64,
    pub scratch_bytes: u64,
}

impl Slicing {
    /// For a command that has been cut into the plan's parts.
    #[inline]
    pub fn new(checked: &CheckedCommand, plan: &Plan, config: &Config) -> Self {
        let (Share { index, of }, slice_bytes) = (checked.share, plan.slice_bytes());
        let end = checked.input.chunk_bytes.max(checked.output.chunk_bytes);
        let stripe_bytes = if of == 1 { u64::MAX } else { config.geometry().slice_bytes() as u64 };
        // Chunks in scratch start on cache lines.
        let pitch = slice_bytes.min(end.next_multiple_of(LINE_BYTES as u64));
        let banks = if end <= slice_bytes.min(stripe_bytes) { 1 } else { plan.banks };
        Self {
            first_start: stripe_bytes * u64::from(index),
            gap_bytes: stripe_bytes * u64::from(of - 1),
            scratch_bytes: banks * plan.bank_chunks * pitch,
            segment_bytes: plan.segment_bytes,
            slice_bytes,
            stripe_bytes,
            end,
            pitch,
        }
    }

    /// Changes the segment of a run that has moved no data, and has no scratch and no stripes.
    pub fn set_segment(&mut self, bytes: u64, plan: &Plan) {
        (self.segment_bytes, self.slice_bytes) = (bytes, bytes * u64::from(plan.slice_segments));
    }
}

#[derive(Clone, Copy, Default)]
pub struct Cursor {
    at: Position,
    /// The slice's offset in every chunk, and where its stripe ends.
    start: u64,
    stripe_end: u64,
    /// The part of scratch that belongs to the slice.
    bank: u64,
}

impl Cursor {
    pub const FINISHED: Self = Self { at: Position::END, start: 0, stripe_end: 0, bank: 0 };

    #[inline]
    pub fn new(slicing: &Slicing, tasks: usize) -> Self {
        let (start, stripe_end) = (slicing.first_start, slicing.first_start + slicing.stripe_bytes);
        let at = if tasks == 0 { Position::END } else { Position::default() };
        Self { at, start, stripe_end, bank: 0 }
    }

    #[inline]
    fn next_slice(&mut self, slicing: &Slicing, banks: u64) {
        self.at = Position { slice: self.at.slice + 1, task: 0, segment: 0 };
        self.bank = if self.bank + 1 < banks { self.bank + 1 } else { 0 };
        self.start += slicing.slice_bytes;
        if self.start >= self.stripe_end {
            self.start = self.stripe_end + slicing.gap_bytes;
            self.stripe_end = self.start + slicing.stripe_bytes;
        }
    }
}

/// The bytes that a task handles at one position.
#[derive(Clone, Copy)]
pub struct Piece {
    pub at: Position,
    /// Where it starts in each of the task's chunks.
    pub offset: u64,
    pub len: u64,
    /// What the task moves over all slices.
    pub total: u64,
    /// The length of its share of one chunk, which is less than `len` in a run of blocks.
    block_len: u64,
    bank: u64,
}

impl Piece {
    /// The same elements as partial results, which are `width` times as long.
    #[inline]
    pub fn widened(self, width: u64) -> Self {
        Self { len: self.len * width, block_len: self.block_len * width, ..self }
    }
}

/// A piece that is all that its task handles, in short form.
#[derive(Clone, Copy)]
pub struct Whole {
    len: u32,
    block_len: u32,
}

impl From<Whole> for Piece {
    #[inline(always)]
    fn from(whole: Whole) -> Self {
        let (len, block_len) = (whole.len.into(), whole.block_len.into());
        Self { at: Position::default(), offset: 0, len, total: len, block_len, bank: 0 }
    }
}

impl Run {
    /// The oldest position of `queue` that is unfinished.
    #[inline]
    pub(super) fn done(&self, queue: Queue) -> Position {
        let pending = self.pending[queue as usize].oldest();
        pending.map_or(self.cursors[queue as usize].at, |&(_, at)| at)
    }

    /// The next piece of `queue`, if nothing stands in its way.
    #[inline]
    pub(super) fn ready<'p, A>(
        &self,
        queue: Queue,
        tasks: &'p [Task<A>],
        plan: &Plan,
    ) -> Option<(&'p A, Piece)> {
        let Cursor { at, start, stripe_end, bank } = self.cursors[queue as usize];
        let task = tasks.get(at.task as usize).filter(|_| at.slice != Position::END.slice)?;
        // A bank of scratch is free again when every queue has left the slice that last had it.
        let reused = at.slice.checked_sub(plan.banks).filter(|_| plan.banks > 0);
        for other in [Queue::Send, Queue::Work, Queue::Fetch, Queue::Store] {
            let after = task.after[other as usize].checked_sub(1);
            if after.is_some_and(|task| self.done(other) <= Position { task, ..at })
                || reused.is_some_and(|slice| self.done(other).slice <= slice)
            {
                return None;
            }
        }
        let (chunk_bytes, blocks) = self.measure(task.size);
        let segment_bytes = self.slicing.segment_bytes;
        let offset = start + u64::from(at.segment) * segment_bytes;
        let block_len = chunk_bytes.min(stripe_end).saturating_sub(offset).min(segment_bytes);
        let (len, total) = (block_len * blocks, chunk_bytes.saturating_mul(blocks));
        Some((&task.action, Piece { at, offset, len, total, block_len, bank }))
    }

    /// Whether the send at `at` must wait for receives. They come before it in the schedule, so
    /// this cannot deadlock.
    #[inline]
    pub(super) fn is_too_far_ahead(&self, at: Position, plan: &Plan) -> bool {
        if !plan.is_paced {
            return false;
        }
        let send_bytes = self.slicing.end.min(self.slicing.slice_bytes).max(1);
        let lead = (LEAD_BYTES / send_bytes).max(LEAST_LEAD_SENDS);
        u64::from(at.task).checked_sub(lead).is_some_and(|earlier| {
            let task = plan.sends[earlier as usize + 1].action.work_before;
            self.done(Queue::Work) < Position { task, segment: 0, ..at }
        })
    }

    /// Whether a send at `at` that copies its payload must wait for the slice before. Two ranks whose
    /// slices are one segment then swap the same two slots, which stay in their caches.
    #[inline]
    pub(super) fn is_out_of_step(&self, at: Position, plan: &Plan) -> bool {
        self.ranks == 2 && plan.slice_segments == 1 && self.done(Queue::Work).slice < at.slice
    }

    /// Moves `queue` to its next piece. Every task has one in the first slice, even if it is empty,
    /// so that each pair of ranks compares lengths.
    #[inline]
    pub(super) fn step<A>(&mut self, queue: Queue, tasks: &[Task<A>], plan: &Plan) {
        let mut cursor = self.cursors[queue as usize];
        let last_slice = cursor.at.slice;
        cursor.at.segment += 1;
        loop {
            let Cursor { at, start, stripe_end, .. } = cursor;
            let offset = start + u64::from(at.segment) * self.slicing.segment_bytes;
            let has_bytes = || {
                offset < self.slicing.end.min(stripe_end)
                    && offset < self.measure(tasks[at.task as usize].size).0
            };
            if (at.slice, at.segment) == (0, 0) || (at.segment < plan.slice_segments && has_bytes())
            {
                break;
            }
            cursor.at = Position { task: at.task + 1, segment: 0, ..at };
            if cursor.at.task as usize == tasks.len() {
                cursor.next_slice(&self.slicing, plan.banks);
                // After a slice with nothing for this queue, no later one has anything either.
                if cursor.start >= self.slicing.end || at.slice > last_slice {
                    cursor = Cursor::FINISHED;
                    break;
                }
            }
        }
        self.cursors[queue as usize] = cursor;
    }

    #[inline(always)]
    pub(super) fn slice<'a>(
        &'a self,
        chunk: Chunk,
        piece: &Piece,
        plan: &Plan,
        scratch: &'a Scratch,
    ) -> Result<Slice<'a>, OutOfBounds> {
        let offset = self.offset(chunk, piece, plan);
        match chunk {
            Chunk::Input(_) => self.buffers.slice(INPUT, offset, piece.len),
            Chunk::Output(_) => self.buffers.slice(OUTPUT, offset, piece.len),
            Chunk::Scratch(_) => scratch.slice(offset, piece.len),
        }
    }

    /// Where the memory of `piece` in `chunk` lies in its buffer.
    #[inline(always)]
    pub fn offset(&self, chunk: Chunk, piece: &Piece, plan: &Plan) -> u64 {
        match chunk {
            _ if piece.len == 0 => 0,
            Chunk::Input(_) | Chunk::Output(_) => self.extent(chunk).0 + piece.offset,
            Chunk::Scratch(index) => {
                let (pitch, width) = (self.slicing.pitch, plan.partial_width);
                // Packed blocks touch, so that a run of them is one payload.
                let chunk_bytes = if plan.is_packed { piece.block_len } else { pitch * width };
                let within = u64::from(piece.at.segment) * plan.segment_bytes * width;
                piece.bank * plan.bank_chunks * pitch + u64::from(index) * chunk_bytes + within
            }
        }
    }

    /// The only piece of a task of `size`, in a run of single frames.
    pub fn whole(&self, size: Size) -> Option<Whole> {
        let (block_len, blocks) = self.measure(size);
        Some(Whole {
            block_len: block_len.try_into().ok()?,
            len: (block_len * blocks).try_into().ok()?,
        })
    }

    /// The offset and the length of a chunk of the input or the output. A chunk of scratch is as
    /// long as the longest of those.
    #[inline]
    pub(super) fn extent(&self, chunk: Chunk) -> (u64, u64) {
        match chunk {
            Chunk::Input(index) => self.checked.input.chunk(index, &self.buffers),
            Chunk::Output(index) => self.checked.output.chunk(index, &self.buffers),
            Chunk::Scratch(_) => (0, self.slicing.end),
        }
    }

    /// The length of each chunk that `size` covers, and how many it covers.
    #[inline]
    fn measure(&self, size: Size) -> (u64, u64) {
        match size {
            Size::Of(chunk) => (self.extent(chunk).1, 1),
            Size::Blocks(blocks) => (self.slicing.end, blocks.into()),
        }
    }
}
