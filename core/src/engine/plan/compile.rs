//! Deals a schedule's steps into a plan's queues, and works out which task waits for which.
//!
//! One pass goes over the steps in order. For each chunk it remembers the latest task of each queue
//! that read it and that wrote it. A task that reads a chunk must wait for its last writers, and a
//! task that writes one must wait for its last readers too. For a staged call the pass also maps
//! the host's chunks to scratch, and adds the fetches and stores that this takes.

use super::lifetimes::{ChunkMap, Lifetimes};
use super::staging::Slots;
use super::{Outbound, Peer, Plan, Progress, Queue, Reduce, StagedChunk, Task, Work};
use crate::Rank;
use crate::engine::Config;
use crate::link::Geometry;
use crate::schedule::{Chunk, MAX_SCRATCH_CHUNKS, Operand, Schedule, Shape, Size, Step};

/// The widest element, which a segment must not split.
const ELEMENT_ALIGN: u64 = 8;

/// More slices at once than this would only cool the cache.
const MAX_BANKS: u64 = 4;

/// The latest tasks that used a chunk.
#[derive(Clone, Copy, Default)]
struct Uses {
    any: Progress,
    writes: Progress,
    holds_partial: bool,
}

/// Turns schedules into plans. It keeps its working memory from one to the next.
#[derive(Default)]
pub struct Compiler {
    lifetimes: Lifetimes,
    slots: Slots,
    uses: ChunkMap<Uses>,
}

impl Compiler {
    pub fn compile(
        &mut self,
        schedule: &Schedule,
        shape: &Shape,
        is_staged: bool,
        partial_width: u32,
        (config, geometry): (&Config, Geometry),
        plan: &mut Plan,
    ) {
        self.lifetimes.trace(schedule, shape);
        self.uses.clear();
        // Packed blocks touch, so staging starts where the wide ones end.
        let own_chunks =
            self.lifetimes.chunks.scratch_chunks().max(schedule.packed_blocks * partial_width);
        let slots = config.scratch_chunks() - own_chunks.min(MAX_SCRATCH_CHUNKS);
        let slots = if schedule.packed_blocks > 0 { slots.min(3) } else { slots };
        self.slots.reset(own_chunks..own_chunks + if is_staged { slots } else { 0 });

        plan.sends.clear();
        plan.work.clear();
        plan.fetches.clear();
        plan.stores.clear();
        plan.operands.clear();
        plan.partials.clear();
        plan.partial_width = partial_width.into();
        list_peers(schedule, (config.ranks() == 2).then_some(shape.rank ^ 1), plan);
        let mut pass =
            Pass { compiler: self, schedule, shape, plan, step: 0, fusable: None, work_taken: 0 };
        for (index, step) in schedule.steps.iter().enumerate() {
            pass.step = index;
            pass.lower(step);
        }

        let right = (shape.rank + 1) % config.ranks();
        plan.announces_to = [false, true].map(|uses_puts| {
            let hears_anyway = plan.sends.first().is_some_and(|Task { action, after, .. }| {
                let awaits_cts = uses_puts && action.put_into.is_some();
                action.to == right
                    && !awaits_cts
                    && action.work_before == 0
                    && *after == Progress::default()
            });
            (right != shape.rank && !hears_anyway).then_some(right)
        });
        plan.has_puts = plan.peers.iter().any(|peer| peer.is_written || peer.writes.is_some());
        plan.refuses_puts = schedule.refuses_puts || is_staged;
        plan.is_paced = schedule.is_paced;
        plan.parts = schedule.parts;
        size_slices(schedule, self.uses.scratch_chunks(), geometry, plan);
        let room = config.collective_scratch_bytes(geometry) as u64;
        let banks = room.checked_div(plan.bank_chunks * plan.slice_bytes());
        plan.banks = banks.map_or(0, |banks| banks.min(MAX_BANKS));
    }
}

/// The `only_other` rank is listed even if it only sends, since the two may swap CTSs.
fn list_peers(schedule: &Schedule, only_other: Option<Rank>, plan: &mut Plan) {
    plan.peers.clear();
    plan.peers.extend(only_other.map(|rank| Peer { rank, writes: None, is_written: false }));
    plan.peers.extend(schedule.steps.iter().filter_map(|step| match *step {
        Step::Send { to, put_into, .. } => {
            Some(Peer { rank: to, writes: None, is_written: put_into.is_some() })
        }
        Step::Receive { from, into: Chunk::Output(index), is_put: true, .. } => {
            Some(Peer { rank: from, writes: Some(index), is_written: false })
        }
        _ => None,
    }));
    plan.peers.sort_unstable_by_key(|peer| peer.rank);
    plan.peers.dedup_by(|repeat, kept| {
        if repeat.rank == kept.rank {
            kept.writes = kept.writes.or(repeat.writes);
            kept.is_written |= repeat.is_written;
        }
        repeat.rank == kept.rank
    });
}

/// Every rank must cut alike, so only the size of a bank depends on the chunks that this one uses.
fn size_slices(schedule: &Schedule, used_chunks: u32, geometry: Geometry, plan: &mut Plan) {
    let width = plan.partial_width;
    let frame_bytes = geometry.segment_bytes() as u64 / width;
    plan.is_packed = schedule.packed_blocks > 0;
    if plan.is_packed {
        // A frame may have room for just one of the widest partial sums from each rank.
        let align = ELEMENT_ALIGN.min(Config::SEGMENT_BYTES_PER_RANK as u64 / width);
        let blocks = u64::from(schedule.packed_blocks);
        (plan.segment_bytes, plan.slice_segments) = (frame_bytes / blocks / align * align, 1);
        let wide_blocks = if width > 1 { blocks * width } else { 0 };
        plan.bank_chunks = wide_blocks.max(used_chunks.into());
    } else {
        // More chunks than usual share the same memory, in shorter slices.
        let room = frame_bytes * geometry.slice_segments() as u64 * u64::from(MAX_SCRATCH_CHUNKS);
        let slice_bytes = room / u64::from(schedule.scratch_chunks.max(MAX_SCRATCH_CHUNKS));
        plan.segment_bytes = frame_bytes.min(slice_bytes / ELEMENT_ALIGN * ELEMENT_ALIGN);
        plan.slice_segments =
            if schedule.has_short_slices { 1 } else { (slice_bytes / plan.segment_bytes) as u32 };
        plan.bank_chunks = width * u64::from(used_chunks);
    }
}

struct Pass<'a> {
    compiler: &'a mut Compiler,
    schedule: &'a Schedule,
    shape: &'a Shape<'a>,
    plan: &'a mut Plan,
    step: usize,
    /// The result of the last reduction, while only sends of it have followed.
    fusable: Option<Chunk>,
    /// The work up to the last task that took something from a peer.
    work_taken: u32,
}

impl Pass<'_> {
    fn lower(&mut self, step: &Step) {
        let fusable = self.fusable.take();
        match *step {
            Step::Send { to, from: named, size, put_into } => {
                let from = self.source(named);
                let is_fused = put_into.is_some() && fusable == Some(named);
                if let (true, Some(Task { action: Work::Reduce(reduce), .. })) =
                    (is_fused, self.plan.work.last_mut())
                {
                    reduce.fused.end += 1;
                    self.fusable = fusable;
                }
                let allows_zero_copy = !matches!(from, Chunk::Scratch(_))
                    && !self.compiler.lifetimes.steps[self.step].is_overwritten_blindly;
                let peer = self.plan.peer_index(to).unwrap_or_default();
                let action = Outbound {
                    to,
                    peer,
                    from,
                    put_into,
                    is_partial: self.compiler.uses.at(from).holds_partial,
                    allows_zero_copy,
                    is_fused,
                    work_before: self.work_taken,
                };
                let after =
                    self.compiler.order(Queue::Send, self.plan.sends.len(), size, [from], None);
                self.plan.sends.push(Task { action, size, after });
            }
            Step::Receive { from, into, size, is_put } => {
                self.copy(Operand::Peer(from), into, size, is_put);
            }
            Step::Copy { from, into, .. } if self.shape.canonical(from) == into => {}
            Step::Copy { from, into, size } => self.copy(Operand::Local(from), into, size, false),
            Step::Reduce { ref operands, into, size, last } => {
                self.plan.partials.extend(&self.schedule.partials[operands.clone()]);
                self.reduce(&self.schedule.operands[operands.clone()], into, size, last);
            }
        }
    }

    fn copy(&mut self, from: Operand, named: Chunk, size: Size, is_put: bool) {
        let (from, into) = (self.operand(from), self.target(named));
        let after =
            self.compiler.order(Queue::Work, self.plan.work.len(), size, from.chunk(), Some(into));
        self.work(Task { action: Work::Copy { from, into, is_put }, size, after }, named, &[from]);
    }

    fn reduce(&mut self, sources: &[Operand], named: Chunk, size: Size, last: bool) {
        let first = self.plan.operands.len();
        for &operand in sources {
            let operand = self.operand(operand);
            self.plan.operands.push(operand);
        }
        let into = self.target(named);
        let reads = self.plan.operands[first..].iter().filter_map(|operand| operand.chunk());
        let after = self.compiler.order(Queue::Work, self.plan.work.len(), size, reads, Some(into));
        run_of(into, size).for_each(|chunk| self.compiler.uses.at(chunk).holds_partial = !last);
        let (operands, sends) = (first..self.plan.operands.len(), self.plan.sends.len());
        let action = Work::Reduce(Reduce { operands, into, last, fused: sends..sends });
        self.work(Task { action, size, after }, named, sources);
        self.fusable = Some(named);
    }

    fn work(&mut self, task: Task<Work>, written: Chunk, sources: &[Operand]) {
        self.plan.work.push(task);
        if sources.iter().any(|source| matches!(source, Operand::Peer(_))) {
            self.work_taken = self.plan.work.len() as u32;
        }
        let store = self.compiler.slots.written(written, self.compiler.lifetimes.steps[self.step]);
        self.store(store);
    }

    fn operand(&mut self, operand: Operand) -> Operand {
        operand.chunk().map_or(operand, |chunk| Operand::Local(self.source(chunk)))
    }

    /// Where a step finds `chunk`, after a fetch if it needs one.
    fn source(&mut self, chunk: Chunk) -> Chunk {
        let host = self.shape.canonical(chunk);
        let Some(placement) = self.compiler.slots.place(host, self.step) else { return host };
        let scratch = placement.scratch;
        self.store(placement.spill);
        if !placement.was_resident {
            let (size, index) = (Size::Of(host), self.plan.fetches.len());
            let after = self.compiler.order(Queue::Fetch, index, size, [host], Some(scratch));
            self.plan.fetches.push(Task { action: StagedChunk { host, scratch }, size, after });
        }
        scratch
    }

    /// Where a step puts `chunk`.
    fn target(&mut self, chunk: Chunk) -> Chunk {
        let Some(placement) = self.compiler.slots.place(chunk, self.step) else { return chunk };
        self.store(placement.spill);
        placement.scratch
    }

    fn store(&mut self, stage: Option<StagedChunk>) {
        let Some(action) = stage else { return };
        let (size, index) = (Size::Of(action.host), self.plan.stores.len());
        let after =
            self.compiler.order(Queue::Store, index, size, [action.scratch], Some(action.host));
        self.plan.stores.push(Task { action, size, after });
    }
}

impl Compiler {
    /// Records the chunks of task `index` of `queue`, and returns what it must wait for.
    fn order(
        &mut self,
        queue: Queue,
        index: usize,
        size: Size,
        reads: impl IntoIterator<Item = Chunk>,
        write: Option<Chunk>,
    ) -> Progress {
        let (queue, count) = (queue as usize, index as u32 + 1);
        let mut after = Progress::default();
        // The write comes first, so that a task which also reads its target does not wait for
        // itself.
        let accesses = write.map(|chunk| (chunk, true)).into_iter();
        for (first, is_write) in accesses.chain(reads.into_iter().map(|chunk| (chunk, false))) {
            for chunk in run_of(first, size) {
                let uses = self.uses.at(chunk);
                let earlier = if is_write { uses.any } else { uses.writes };
                for other in
                    (0..after.len()).filter(|&other| other != queue || earlier[other] < count)
                {
                    after[other] = after[other].max(earlier[other]);
                }
                uses.any[queue] = count;
                if is_write {
                    uses.writes[queue] = count;
                    uses.holds_partial = false;
                }
            }
        }
        after
    }
}

/// The chunks that a step of `size` covers from `first` on.
fn run_of(first: Chunk, size: Size) -> impl Iterator<Item = Chunk> {
    let blocks = if let Size::Blocks(blocks) = size { blocks } else { 1 };
    (0..blocks).map(move |block| match first {
        Chunk::Scratch(index) => Chunk::Scratch(index + block),
        other => other,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::call::Collective::{self, Allgather, Allreduce};
    use crate::schedule::{Algorithm, Topology};

    /// The segments in a slice of each rank's plan.
    fn slice_segments(collective: Collective, algorithm: Algorithm, hosts: [u8; 4]) -> [u32; 4] {
        let geometry = Geometry::new(64 << 10, 4).unwrap();
        let (mut schedule, mut plan) = (Schedule::default(), Plan::default());
        [0, 1, 2, 3].map(|rank| {
            let config = Config::new(rank, Topology::new(hosts), geometry).unwrap();
            let (root, in_place, has_wide_partials, topology) = (0, false, false, &config.topology);
            let shape = Shape { collective, rank, root, in_place, has_wide_partials, topology };
            schedule.build(algorithm, &shape);
            Compiler::default().compile(
                &schedule,
                &shape,
                false,
                1,
                (&config, geometry),
                &mut plan,
            );
            plan.slice_segments
        })
    }

    #[test]
    fn only_an_allreduce_within_one_host_has_short_slices() {
        assert_eq!(slice_segments(Allreduce, Algorithm::Direct, [0; 4]), [1; 4]);
        assert_eq!(slice_segments(Allreduce, Algorithm::TwoLevelTree, [0, 0, 0, 1]), [4; 4]);
        assert_eq!(slice_segments(Allreduce, Algorithm::Direct, [0, 1, 2, 3]), [4; 4]);
        assert_eq!(slice_segments(Allgather, Algorithm::Direct, [0; 4]), [4; 4]);
    }
}
