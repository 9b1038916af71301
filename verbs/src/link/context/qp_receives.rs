//! A receive queue for each QP, on a device that has no shared ones.
//!
//! A QP is given a fixed number of the pool's buffers for as long as its lane exists. Those that it
//! had when it was destroyed, perhaps with no completions, are posted to the QP that replaces it.

#![allow(unsafe_code)]

use std::io;

use outrigger_core::link::Geometry;
use slab::Slab;

use super::buffers::{BufferId, Buffers};
use crate::Result;
use crate::limits::{LEAST_QP_RECEIVES, RECEIVE_POOL_BYTES};
use crate::objects::ReceiveQueue;

/// A payload stays in its buffer only if this many others are posted.
const KEPT_POSTED: usize = 2;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Holder {
    #[default]
    Nobody,
    Nic,
    /// Its receive has completed, and it has not been given back.
    Link,
}

#[derive(Clone, Copy, Debug, Default)]
struct BufferState {
    queue: Option<usize>,
    holder: Holder,
    /// Counts the times that it was taken back from the NIC, so that a late completion is known.
    generation: u8,
}

#[derive(Debug, Default)]
struct Queue {
    /// Set while its QP is connected. A stopped QP would flush each receive as it was posted.
    open: Option<ReceiveQueue>,
    buffers: Vec<usize>,
    posted: usize,
}

#[derive(Debug)]
pub(super) struct QpReceives {
    pub(super) buffers: Buffers,
    states: Vec<BufferState>,
    free: Vec<usize>,
    queues: Slab<Queue>,
    /// The QPs that refused a receive, and why.
    pub(super) failures: Vec<(u32, io::Error)>,
}

impl QpReceives {
    pub(super) fn new(buffers: Buffers) -> Self {
        Self {
            buffers,
            states: Vec::new(),
            free: Vec::new(),
            queues: Slab::new(),
            failures: Vec::new(),
        }
    }

    /// How many buffers a QP gets, of a link with so many lanes and rails: its share of the frames
    /// that have credit and of their acknowledgements, or the least once the pool is at its limit.
    pub(super) fn share(&self, geometry: Geometry, lanes: usize, rails: usize) -> usize {
        let wanted = (geometry.window() + geometry.window() / 2).div_ceil(lanes);
        let limit = RECEIVE_POOL_BYTES / rails / self.buffers.segment_bytes;
        let assigned = self.buffers.len() - self.free.len();
        wanted.min(limit.saturating_sub(assigned)).max(LEAST_QP_RECEIVES)
    }

    /// Gives `count` buffers to a new queue, and returns its index.
    pub(super) fn add_queue(&mut self, count: usize) -> Result<usize> {
        while count > self.free.len() {
            self.free.extend(self.buffers.grow(count - self.free.len())?);
            self.states.resize(self.buffers.len(), BufferState::default());
        }
        let queue = self.queues.insert(Queue::default());
        let buffers = self.free.split_off(self.free.len() - count);
        buffers.iter().for_each(|&index| self.states[index].queue = Some(queue));
        self.queues[queue].buffers = buffers;
        Ok(queue)
    }

    /// Takes back the buffers of a QP that is gone. One that holds a payload follows on its release.
    pub(super) fn remove_queue(&mut self, queue: usize) {
        self.reclaim(queue);
        for index in self.queues.remove(queue).buffers {
            self.states[index].queue = None;
            self.free.extend((self.states[index].holder == Holder::Nobody).then_some(index));
        }
    }

    /// Fills the queue of a QP that has just been connected.
    pub(super) fn open(&mut self, queue: usize, handle: ReceiveQueue) {
        self.reclaim(queue);
        self.queues[queue].open = Some(handle);
        for index in self.queues[queue].buffers.clone() {
            if self.states[index].holder == Holder::Nobody {
                self.repost(self.buffers.id(index));
            }
        }
    }

    pub(super) fn posted(&self, queue: usize) -> usize {
        self.queues[queue].posted
    }

    /// Posts no more to a QP that is about to be stopped.
    pub(super) fn close(&mut self, queue: usize) {
        self.queues[queue].open = None;
    }

    /// Notes a completion. Returns false if its buffer had already been taken back.
    #[inline]
    pub(super) fn complete(&mut self, id: BufferId, has_failed: bool) -> bool {
        let buffer = &mut self.states[id.index()];
        let is_current = buffer.holder == Holder::Nic && buffer.generation == id.generation;
        let Some(queue) = buffer.queue.filter(|_| is_current) else { return false };
        buffer.holder = Holder::Link;
        self.queues[queue].posted -= 1;
        if has_failed {
            self.close(queue);
        }
        true
    }

    /// Whether the buffer's QP can do without it.
    #[inline]
    pub(super) fn can_spare(&self, id: BufferId) -> bool {
        self.states[id.index()].queue.is_some_and(|it| self.queues[it].posted >= KEPT_POSTED)
    }

    #[inline]
    pub(super) fn repost(&mut self, id: BufferId) {
        let buffer = &mut self.states[id.index()];
        buffer.holder = Holder::Nobody;
        let Some(queue) = buffer.queue else { return self.free.push(id.index()) };
        let queue = &mut self.queues[queue];
        let Some(handle) = &queue.open else { return };
        // SAFETY: the buffer is new or its payload is finished with, and the pool keeps it.
        match unsafe { handle.post(id.request(buffer.generation), self.buffers.piece(id)) } {
            Ok(()) => {
                buffer.holder = Holder::Nic;
                queue.posted += 1;
            }
            Err(error) => {
                self.failures.push((handle.number, error));
                queue.open = None;
            }
        }
    }

    /// Takes back what was posted to a QP that has since been destroyed.
    fn reclaim(&mut self, queue: usize) {
        self.queues[queue].posted = 0;
        for &index in &self.queues[queue].buffers {
            let buffer = &mut self.states[index];
            if buffer.holder == Holder::Nic {
                buffer.holder = Holder::Nobody;
                buffer.generation = buffer.generation.wrapping_add(1);
            }
        }
    }
}
