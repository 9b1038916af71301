//! Posts calls to the DPU's workers, serves what they cannot reach, and takes their completions.

mod worker;

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use self::worker::{PostedCall, WorkerLink};
use super::Bridge;
use super::raw::Workers;
use crate::call::Call;
use crate::engine::raw::CallBuffers;
use crate::engine::{Command, Fault, Result, Token};
use crate::link::{Geometry, LinkError};
use crate::queues::{Table, trim};
use crate::wire::offload::MAX_UNEVEN_OFFLOADS;

/// A host's side of the calls that it has handed to its DPU.
#[derive(Default)]
pub struct Client {
    slice_bytes: u64,
    segment_bytes: u64,
    workers: Vec<WorkerLink>,
    /// By the number that the DPU knows a call by.
    calls: Table<PostedCall>,
    /// The collectives that wait for the DPU to have room for another table.
    held_back: VecDeque<u32>,
    uneven_posted: usize,
}

impl Client {
    /// A client of a DPU whose engines have `geometry`, with a link in `links` to each of
    /// `workers`.
    pub fn new(geometry: Geometry, workers: usize, links: &mut impl Bridge) -> Self {
        let workers =
            (0..workers).map(|at| WorkerLink::new(at, geometry, links.reach(at))).collect();
        let (slice_bytes, segment_bytes) =
            (geometry.slice_bytes() as u64, geometry.segment_bytes() as u64);
        Self { slice_bytes, segment_bytes, workers, ..Self::default() }
    }

    /// Queues a call that the host's engine has accepted, which has the number `sequence` if it is a
    /// collective. Nothing is sent before the next poll.
    ///
    /// # Safety
    ///
    /// The command's memory stays valid until `token` is complete, or until the links are quiesced
    /// and this is polled no more. Fewer than [`MAX_IN_FLIGHT`](crate::engine::MAX_IN_FLIGHT) calls
    /// are running, and the links are the same every time.
    #[allow(unsafe_code)]
    pub unsafe fn submit(
        &mut self,
        token: Token,
        command: &Command,
        sequence: u64,
        links: &mut impl Bridge,
    ) {
        let mut command = *command;
        let lens = [command.input_extents.len, command.output_extents.len];
        // One frame for both tables saves the host a work request.
        if command.has_joined_extents && lens[0] + lens[1] <= self.segment_bytes {
            (command.input_extents.len, command.output_extents.len) = (lens[0] + lens[1], 0);
        }
        // SAFETY: the caller's promise is the same, and joined tables are one range of memory.
        let buffers = unsafe { CallBuffers::new(token, &command, true, links) };
        let Command { call, tag, in_place, .. } = command;
        let collective = call.collective;
        let is_shared =
            collective.is_uneven() || (call.bytes() > self.slice_bytes && !collective.is_tagged());
        let workers = if is_shared { self.workers.len() } else { 1 };
        let (has_extents, workers_left) = (lens.map(|len| len > 0), workers);
        let posted = PostedCall {
            call,
            tag,
            in_place,
            sequence,
            buffers,
            has_extents,
            workers,
            workers_left,
        };
        let number = self.calls.insert(posted);
        if collective.is_tagged() {
            self.workers[0].post(number);
        } else {
            self.held_back.push_back(number);
        }
    }

    /// Moves what it can, and returns whether anything moved.
    #[inline]
    pub fn poll(
        &mut self,
        links: &mut impl Bridge,
        complete: impl FnMut(Token),
    ) -> Result<bool, LinkError> {
        if self.calls.is_empty() {
            return Ok(false);
        }
        self.advance(&mut Workers(links), complete).map_err(|fault| match fault {
            Fault::Link { error, .. } => error,
            _ => LinkError::Protocol("a piece outside its buffer"),
        })
    }

    fn advance(
        &mut self,
        links: &mut Workers<impl Bridge>,
        mut complete: impl FnMut(Token),
    ) -> Result<bool> {
        while let Some(&number) = self.held_back.front() {
            let posted = &self.calls[number];
            if posted.call.collective.is_uneven() {
                if self.uneven_posted == MAX_UNEVEN_OFFLOADS {
                    break;
                }
                self.uneven_posted += 1;
            }
            self.held_back.pop_front();
            self.workers[..posted.workers].iter_mut().for_each(|worker| worker.post(number));
        }
        let (mut moved, mut closed) = (false, Ok(()));
        for worker in &mut self.workers {
            match worker.poll(links, &self.calls) {
                // The other workers may still complete the calls that this one has finished.
                Err(fault @ Fault::Link { error: LinkError::Closed, .. }) => closed = Err(fault),
                polled => moved |= polled?,
            }
        }
        for number in self.workers.iter_mut().flat_map(|worker| worker.ended.drain(..)) {
            self.calls[number].workers_left -= 1;
            if self.calls[number].workers_left == 0 {
                let mut posted = self.calls.remove(number);
                self.uneven_posted -= usize::from(posted.call.collective.is_uneven());
                complete(posted.buffers.finish()?);
            }
        }
        if self.calls.is_empty() {
            trim(&mut self.held_back);
            self.workers.iter_mut().for_each(WorkerLink::trim);
        }
        if moved { Ok(true) } else { closed.map(|()| false) }
    }

    /// Whether some call cannot end without this host's CPU.
    pub fn needs_host(&self) -> bool {
        !self.held_back.is_empty() || self.workers.iter().any(WorkerLink::needs_host)
    }

    /// Whether the last thing that some worker sent was a request for this host's CPU.
    pub fn is_serving(&self) -> bool {
        self.workers.iter().any(|worker| worker.is_serving)
    }

    /// The oldest call that the DPU has not finished.
    pub fn unfinished(&self) -> Option<Call> {
        self.calls.oldest().map(|posted| posted.call)
    }
}
