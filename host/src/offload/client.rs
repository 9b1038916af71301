//! Posts calls to the DPU's workers, serves what they cannot reach, and takes their completions.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::time::Duration;

use outrigger_core::call::Call;
use outrigger_core::engine::{Command, MAX_IN_FLIGHT, Transport};
use outrigger_core::link::{Geometry, LinkError};
use outrigger_core::memory::{RegionId, Span, View};
use outrigger_core::wire::offload::MAX_UNEVEN_OFFLOADS;
use outrigger_fabric::driver::Links;

use super::Session;
use super::worker::{Job, Worker};
use crate::runtime::CallId;
use crate::{Error, ErrorKind, Result};

/// A call this small is over before a sleep and a wake-up would be.
const QUICK_BYTES: u64 = 64 << 10;
const QUICK_PATIENCE: Duration = Duration::from_micros(100);

pub struct Client {
    session: Session,
    threshold_bytes: u64,
    ranks: u64,
    geometry: Geometry,
    workers: Vec<Worker>,
    /// By the number that the DPU knows a call by.
    jobs: Vec<Option<Job>>,
    free: Vec<u32>,
    /// The collectives that wait for the DPU to have room for another table.
    held_back: VecDeque<u32>,
    uneven_posted: usize,
    ended: Vec<u32>,
    last_bytes: u64,
}

impl Client {
    pub fn new(
        session: Session,
        threshold_bytes: u64,
        ranks: u32,
        geometry: Geometry,
        workers: u32,
    ) -> Self {
        Self {
            session,
            threshold_bytes,
            ranks: ranks.into(),
            geometry,
            workers: (0..workers).map(|_| Worker::new(geometry)).collect(),
            jobs: Vec::new(),
            free: (0..MAX_IN_FLIGHT as u32).rev().collect(),
            held_back: VecDeque::new(),
            uneven_posted: 0,
            ended: Vec::new(),
            last_bytes: 0,
        }
    }

    /// Whether the DPU should run `call`. It goes by what all ranks share, so an uneven call always is.
    #[inline]
    pub fn wants(&self, call: &Call) -> bool {
        self.weight(call) >= self.threshold_bytes
    }

    fn weight(&self, call: &Call) -> u64 {
        let collective = call.collective;
        let blocks = if collective.has_input_blocks() || collective.has_output_blocks() {
            self.ranks
        } else {
            1
        };
        if collective.is_uneven() { u64::MAX } else { call.bytes().saturating_mul(blocks) }
    }

    /// # Safety
    ///
    /// The engine has accepted `command`, and its memory stays valid until `id` is complete. Fewer
    /// than [`MAX_IN_FLIGHT`] calls are running.
    pub unsafe fn submit(&mut self, id: CallId, command: &Command, links: &mut Links) {
        let Some(number) = self.free.pop() else { return };
        let (call, collective) = (command.call, command.call.collective);
        let slice_bytes = (self.geometry.segment_bytes() * self.geometry.slice_segments()) as u64;
        let is_shared =
            collective.is_uneven() || (call.bytes() > slice_bytes && !collective.is_tagged());
        let mut view = |span: Span| match span.region {
            RegionId::PRIVATE => {
                View { span, address: std::ptr::with_exposed_provenance_mut(span.offset as usize) }
            }
            _ => links.address(span).map_or(View::EMPTY, |address| View { span, address }),
        };
        let workers = if is_shared { self.workers.len() } else { 1 };
        let buffers = [command.input, command.output].map(&mut view);
        let tables = [command.input_extents, command.output_extents].map(&mut view);
        self.jobs.resize_with(self.jobs.len().max(number as usize + 1), || None);
        self.jobs[number as usize] =
            Some(Job { id, command: *command, buffers, tables, workers, workers_left: workers });
        self.last_bytes = self.weight(&call);
        if collective.is_tagged() {
            self.workers[0].post(number);
        } else {
            self.held_back.push_back(number);
        }
    }

    /// Moves what it can, and returns whether anything moved.
    #[inline]
    pub fn poll(&mut self, links: &mut Links, complete: impl FnMut(CallId)) -> Result<bool> {
        if self.free.len() == MAX_IN_FLIGHT {
            return Ok(false);
        }
        self.advance(links, complete).map_err(|error| {
            let kind = if matches!(error, LinkError::Protocol(_)) {
                ErrorKind::Protocol
            } else {
                ErrorKind::PeerLost
            };
            Error::new(kind, error)
                .during(format_args!("the link to {} failed", self.session.name()))
                .blaming([self.session.rank()])
        })
    }

    fn advance(
        &mut self,
        links: &mut Links,
        mut complete: impl FnMut(CallId),
    ) -> Result<bool, LinkError> {
        while let Some(job) =
            self.held_back.front().and_then(|&number| self.jobs[number as usize].as_ref())
        {
            if job.command.call.collective.is_uneven() {
                if self.uneven_posted == MAX_UNEVEN_OFFLOADS {
                    break;
                }
                self.uneven_posted += 1;
            }
            let number = self.held_back.pop_front().unwrap_or_default();
            self.workers[..job.workers].iter_mut().for_each(|worker| worker.post(number));
        }
        let mut moved = false;
        for (worker, link) in self.workers.iter_mut().zip(links.offload_links()) {
            moved |= worker.poll(link.as_mut(), &self.jobs, &mut self.ended)?;
        }
        for number in self.ended.drain(..) {
            let ended = self.jobs[number as usize].take_if(|job| {
                job.workers_left -= 1;
                job.workers_left == 0
            });
            if let Some(job) = ended {
                self.uneven_posted -= usize::from(job.command.call.collective.is_uneven());
                self.free.push(number);
                complete(job.id);
            }
        }
        Ok(moved)
    }

    /// Whether some call cannot end without this host's CPU.
    pub fn needs_host(&self) -> bool {
        !self.held_back.is_empty() || self.workers.iter().any(Worker::needs_host)
    }

    /// How long the host should look for work before it sleeps.
    pub fn patience(&self) -> Duration {
        let is_quick =
            self.last_bytes <= QUICK_BYTES || self.workers.iter().any(Worker::is_serving);
        if is_quick { QUICK_PATIENCE } else { Duration::ZERO }
    }

    /// Some call that the DPU has not finished, in words.
    pub fn stall(&self) -> Option<String> {
        let job = self.jobs.iter().flatten().next()?;
        Some(format!("{}, waiting for {}", job.command.call, self.session.name()))
    }

    pub fn session(&self) -> &Session {
        &self.session
    }

    /// Ends the session, so that the daemon lets go of this host's memory.
    pub fn hang_up(&mut self) {
        self.session.hang_up();
    }
}
