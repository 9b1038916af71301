//! Looks ahead in a schedule: what becomes of each chunk after a step has used it.

use alloc::vec::Vec;

use crate::schedule::{Chunk, Operand, Schedule, Shape, Step};

/// A value for each chunk, which keeps its memory when it is cleared.
#[derive(Default)]
pub struct ChunkMap<T>([Vec<T>; 3]);

impl<T: Copy + Default> ChunkMap<T> {
    pub fn clear(&mut self) {
        self.0.iter_mut().for_each(Vec::clear);
    }

    pub fn at(&mut self, chunk: Chunk) -> &mut T {
        let (values, index) = match chunk {
            Chunk::Input(index) => (&mut self.0[0], index as usize),
            Chunk::Output(index) => (&mut self.0[1], index as usize),
            Chunk::Scratch(index) => (&mut self.0[2], index as usize),
        };
        if values.len() <= index {
            values.resize(index + 1, T::default());
        }
        &mut values[index]
    }

    /// One more than the highest scratch chunk that was asked for.
    pub fn scratch_chunks(&self) -> u32 {
        self.0[2].len() as u32
    }
}

/// The future of the value in a chunk.
#[derive(Clone, Copy, Debug, Default)]
pub struct Fate {
    /// The last step that reads it, or 0.
    pub last_read: usize,
    pub is_overwritten: bool,
    /// Whether a step overwrites it that cannot know if peers have finished reading it. A placed
    /// receive does know, as its message is the answer to theirs.
    pub is_overwritten_blindly: bool,
}

#[derive(Default)]
pub struct Lifetimes {
    chunks: ChunkMap<Fate>,
    /// For each step, the fate of the chunk that it writes or sends.
    steps: Vec<Fate>,
}

impl Lifetimes {
    pub fn trace(&mut self, schedule: &Schedule, shape: &Shape) {
        self.chunks.clear();
        self.steps.clear();
        self.steps.resize(schedule.steps.len(), Fate::default());
        for (index, step) in schedule.steps.iter().enumerate().rev() {
            match *step {
                Step::Send { from, .. } => {
                    self.steps[index] = self.read(shape.canonical(from), index)
                }
                Step::Receive { into, placed, .. } => {
                    self.write(into, index, !placed || schedule.refuses_placement);
                }
                Step::Copy { from, into, .. } if shape.canonical(from) == into => {}
                Step::Copy { from, into, .. } => {
                    self.write(into, index, true);
                    self.read(shape.canonical(from), index);
                }
                Step::Fold { ref operands, into, .. } => {
                    self.write(into, index, true);
                    for operand in
                        &schedule.operands[operands.start as usize..operands.end as usize]
                    {
                        if let Operand::Local(chunk) = *operand {
                            self.read(shape.canonical(chunk), index);
                        }
                    }
                }
            }
        }
    }

    pub fn of(&self, step: usize) -> Fate {
        self.steps[step]
    }

    /// The scratch chunks that an unpacked schedule uses.
    pub fn scratch_chunks(&self) -> u32 {
        self.chunks.scratch_chunks()
    }

    fn read(&mut self, chunk: Chunk, step: usize) -> Fate {
        let fate = self.chunks.at(chunk);
        fate.last_read = fate.last_read.max(step);
        *fate
    }

    fn write(&mut self, chunk: Chunk, step: usize, is_blind: bool) {
        let fate = self.chunks.at(chunk);
        self.steps[step] = *fate;
        *fate = Fate { last_read: 0, is_overwritten: true, is_overwritten_blindly: is_blind };
    }
}
