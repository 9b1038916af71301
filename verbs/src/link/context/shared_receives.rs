//! A shared receive queue, and how many buffers it has.
//!
//! A QP takes a buffer at a message's first packet. If its path then dies it keeps the buffer, and
//! when it is destroyed a provider may drop the completion. Nothing tells those two cases
//! apart, so a buffer that later ones have long overtaken is replaced, and never used again unless
//! its completion comes.

#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;

use super::buffers::{BufferId, Buffers};
use crate::limits::{MOST_RECEIVES, RECEIVE_POOL_BYTES};
use crate::objects::SharedReceiveQueue;
use crate::{Error, Protection, Result};

/// The buffers of a new pool, beside one for each QP, are at most this many.
const FIRST_BUFFERS: usize = 24;
/// The same in a daemon, which has a pool for each worker of each session, most of them idle, and on a
/// host's links to daemons, which bring little but completions.
const FIRST_OFFLOAD_BUFFERS: usize = 3;
/// The worker waits while a pool grows, so it grows by little at a time.
const GROWTH: usize = 8;

#[derive(Debug)]
pub(super) struct SharedReceives {
    // Before the memory, so that it is destroyed first.
    pub(super) queue: Arc<SharedReceiveQueue>,
    pub(super) buffers: Buffers,
    pub(super) depth: usize,
    /// The QPs on the queue, and the credits that their links have given.
    qps: usize,
    credits: usize,
    /// Why a buffer could not be posted.
    pub(super) failure: Option<io::Error>,
    /// Each buffer's position in the order of posting, while the NIC has it.
    positions: Vec<Option<u64>>,
    /// The most buffers, not counting replacements.
    limit: usize,
    may_grow: bool,
    posted: u64,
    /// NICs take receives in order, so every buffer posted before this many has left the queue.
    taken: u64,
    overtaken: usize,
    counted_at: u64,
}

impl SharedReceives {
    /// A pool with no buffers yet, for links that have `rails` such pools each.
    pub(super) fn new(buffers: Buffers, depth: usize, rails: usize) -> Result<Self> {
        let (domain, segment_bytes) = (&buffers.domain, buffers.segment_bytes);
        let queue = SharedReceiveQueue::new(&domain.handle, depth)
            .map_err(Error::doing("create a shared receive queue on", domain.device_name()))?;
        Ok(Self {
            queue,
            buffers,
            depth,
            qps: 0,
            credits: 0,
            failure: None,
            positions: Vec::new(),
            // Regions may waste an eighth, so as to end with a huge page.
            limit: (RECEIVE_POOL_BYTES / 8 * 7 / rails / segment_bytes)
                .clamp(GROWTH, MOST_RECEIVES),
            may_grow: true,
            posted: 0,
            taken: 0,
            overtaken: 0,
            counted_at: 0,
        })
    }

    /// Counts a new QP. Makes sure of the buffers to start with, and of one more for each QP, since
    /// each can be left holding one. Only a pool that has none at all fails.
    pub(super) fn add_qp(&mut self, credits: usize, link_credits: usize) -> Result<()> {
        self.qps += 1;
        self.credits += credits;
        let joins_hosts = self.buffers.domain.protection == Protection::ToHosts;
        let first = if joins_hosts { FIRST_BUFFERS } else { FIRST_OFFLOAD_BUFFERS };
        let wanted = (link_credits + link_credits / 2).min(first) + self.qps;
        if self.positions.is_empty() {
            return self.grow(wanted.min(self.most_buffers()));
        }
        self.try_to_grow(wanted.saturating_sub(self.usable()));
        Ok(())
    }

    pub(super) fn remove_qp(&mut self, credits: usize) {
        self.qps -= 1;
        self.credits -= credits;
    }

    #[inline]
    pub(super) fn complete(&mut self, id: BufferId) {
        self.taken =
            self.taken.max(self.positions[id.index()].take().map_or(0, |position| position + 1));
    }

    /// Whether the queue can do without a buffer that has left it.
    #[inline]
    pub(super) fn can_spare(&self) -> bool {
        self.available() >= (self.usable() / 4).max(2)
    }

    #[inline]
    pub(super) fn repost(&mut self, id: BufferId) {
        // SAFETY: the buffer is new or its payload is finished with, and the pool keeps it.
        match unsafe { self.queue.post(id.request(0), self.buffers.piece(id)) } {
            Ok(()) => {
                self.positions[id.index()] = Some(self.posted);
                self.posted += 1;
            }
            Err(error) => self.failure = Some(error),
        }
    }

    /// Grows, after a batch of completions that took `arrivals` buffers, if half were in use.
    #[inline]
    pub(super) fn adapt(&mut self, arrivals: usize) {
        let lap = self.buffers.len() as u64;
        if self.taken >= self.counted_at + lap {
            let is_overtaken = |position: &u64| position + 4 * lap < self.taken;
            let overtaken = self.positions.iter().flatten().copied().filter(is_overtaken).count();
            let newly = overtaken.saturating_sub(self.overtaken);
            (self.overtaken, self.counted_at) = (overtaken, self.taken);
            self.try_to_grow(newly);
        }
        if self.available().saturating_sub(arrivals) < self.usable() / 2 {
            self.try_to_grow(GROWTH);
        }
    }

    /// The buffers that are not known to have left the queue.
    #[inline]
    fn available(&self) -> usize {
        (self.posted - self.taken) as usize
    }

    #[inline]
    fn usable(&self) -> usize {
        self.buffers.len() - self.overtaken
    }

    fn most_buffers(&self) -> usize {
        let useful = self.credits + self.credits / 2 + self.qps;
        (useful.min(self.limit) + self.overtaken).min(self.depth)
    }

    fn try_to_grow(&mut self, count: usize) {
        let count = count.min(self.most_buffers().saturating_sub(self.buffers.len()));
        if count > 0
            && self.may_grow
            && let Err(error) = self.grow(count)
        {
            tracing::warn!("peers may have to wait for receive buffers: {error}");
            self.may_grow = false;
        }
    }

    #[cold]
    fn grow(&mut self, count: usize) -> Result<()> {
        for index in self.buffers.grow(count)? {
            self.positions.push(None);
            self.repost(self.buffers.id(index));
        }
        Ok(())
    }
}
