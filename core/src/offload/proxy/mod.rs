//! A DPU's engine, which runs the calls that its host posts.
//!
//! Nothing that a host sends is trusted. A descriptor is copied out of the link before it is
//! checked.

mod sequencer;

use alloc::collections::VecDeque;

use self::sequencer::Sequencer;
use super::raw::{Calls, Host, Posted};
use super::{Bridge, Staging};
use crate::call::Call;
use crate::engine::raw::Frame;
use crate::engine::{Config, Engine, Fault, MAX_IN_FLIGHT, Result, Share};
use crate::link::{Link, LinkError};
use crate::memory::RegionId;
use crate::queues::trim;
use crate::schedule::Algorithm;
use crate::wire::offload::Descriptor;
use crate::wire::{FrameKind, Header};

const MALFORMED: LinkError = LinkError::Protocol("a malformed descriptor");

/// What a [`Proxy`] has its owner count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// A call was accepted, whose longer buffer has this many bytes.
    Posted(u64),
    /// A call has ended. The host has yet to hear of it.
    Completed,
}

/// A call whose tables have yet to arrive.
struct Incomplete {
    id: u32,
    awaits_table: [bool; 2],
}

/// Stands in for a host's rank, on one of its DPU's workers.
pub struct Proxy {
    calls: Calls,
    state: State,
}

/// All of a proxy that the transport of its engine does not borrow.
struct State {
    sequencer: Sequencer,
    worker: u16,
    incomplete: Option<Incomplete>,
    /// The calls whose completions have yet to be sent.
    finished: VecDeque<u32>,
    last_shared: u64,
    /// The closed link that has stopped the engine in a vote.
    interruption: Option<Fault>,
}

impl Proxy {
    /// The proxy on worker number `worker`, which allows no [grade](super::geometries) above
    /// `best_grade`.
    pub fn new(mut config: Config, worker: u16, best_grade: usize) -> Self {
        config.stages = true;
        let (calls, engine) = (Calls::new(config.ranks()), Engine::borrowing(config));
        let state = State {
            sequencer: Sequencer::new(engine, best_grade),
            worker,
            incomplete: None,
            finished: VecDeque::new(),
            last_shared: 0,
            interruption: None,
        };
        Self { calls, state }
    }

    #[inline]
    pub fn engine(&self) -> &Engine {
        &self.state.sequencer.engine
    }

    /// How many calls the host has posted and has not been told are complete.
    #[inline]
    pub fn in_flight(&self) -> usize {
        self.calls.len()
    }

    /// The host's number for the last collective that it has read and that other workers have too.
    pub fn last_shared(&self) -> u64 {
        self.state.last_shared
    }

    /// The host's number for the collective that it is at, if any.
    pub fn current(&self) -> Option<u64> {
        self.state.sequencer.current()
    }

    /// Whether it has touched the data of that collective.
    pub fn has_begun(&self) -> bool {
        self.state.sequencer.has_begun()
    }

    /// See [`Engine::take_choice`].
    #[inline]
    pub fn take_choice(&mut self) -> Option<(Call, Algorithm)> {
        self.state.sequencer.choice.take()
    }

    /// Whether some call has a buffer in `region`.
    pub fn uses(&self, region: RegionId) -> bool {
        self.calls.uses(region)
    }

    /// Does a bounded amount of work and returns whether there was any, as [`Engine::poll`] does.
    ///
    /// If the fault is that another DPU has closed its link, and no collective [has
    /// begun](Proxy::has_begun), it may be polled on. It then still completes what it can.
    ///
    /// # Safety
    ///
    /// `links` and `staging` must be the same at every poll. The links must keep the regions that
    /// the proxy [uses](Proxy::uses), and its peers' windows while its engine may hold any. The
    /// proxy may be dropped only once the links are quiesced.
    #[inline]
    #[allow(unsafe_code)]
    pub unsafe fn poll(
        &mut self,
        links: &mut impl Bridge,
        staging: &mut impl Staging,
        note: impl FnMut(Event),
    ) -> Result<bool> {
        // SAFETY: the caller's promise is the same.
        self.state.poll(&mut unsafe { Host::new(links, staging, &mut self.calls) }, note)
    }
}

/// Names a collective as the user would.
#[cold]
fn renumber(mut fault: Fault, sequencer: &Sequencer) -> Fault {
    if let Fault::Mismatch { number, ours: call, .. } | Fault::Length { number, call, .. } =
        &mut fault
        && !call.collective.is_tagged()
    {
        *number = sequencer.host_number(*number);
    }
    fault
}

impl State {
    #[inline]
    fn poll(
        &mut self,
        host: &mut Host<impl Bridge, impl Staging>,
        note: impl FnMut(Event),
    ) -> Result<bool> {
        let mut moved = self.take_frame(host).map_err(Fault::Host)?;
        let posted = self.incomplete.take_if(|it| it.awaits_table == [false; 2]).map(|it| it.id);
        if self.interruption.is_none() {
            match self.run(posted, host, note) {
                Err(fault @ Fault::Link { error: LinkError::Closed, .. })
                    if !self.sequencer.has_begun() =>
                {
                    self.interruption = Some(fault);
                }
                ran => moved |= ran?,
            }
        }
        let Self { sequencer, finished, .. } = self;
        while let Some(&id) = finished.front() {
            let completion = Header::new(FrameKind::Completion, id, 0);
            if !host.host_link().send_small(&completion, &[]).map_err(Fault::Host)? {
                break;
            }
            finished.pop_front();
            trim(finished);
            host.remove(id);
            moved = true;
        }
        let is_idle = sequencer.queue.is_empty() && finished.is_empty();
        match self.interruption.or(sequencer.engine.deferred_fault().filter(|_| is_idle)) {
            Some(fault) if !moved => Err(fault),
            _ => Ok(moved),
        }
    }

    /// Moves the engine's calls, and a newly `posted` one.
    #[inline]
    fn run(
        &mut self,
        posted: Option<u32>,
        host: &mut Host<impl Bridge, impl Staging>,
        mut note: impl FnMut(Event),
    ) -> Result<bool> {
        let Self { sequencer, finished, last_shared, .. } = self;
        if let Some(id) = posted {
            let &Posted { command, number, .. } = host.calls().get(id)?;
            if command.call.collective.is_tagged() {
                host.submit(id, None, &mut sequencer.engine)?;
            } else {
                host.check(id, &sequencer.engine)?;
                sequencer.queue.push_back(id);
            }
            if command.share.of > 1 {
                *last_shared = number;
            }
            note(Event::Posted(command.input.len.max(command.output.len)));
        }
        let mut moved = sequencer.poll(host)?;
        moved |= sequencer.engine.poll(host).map_err(|fault| renumber(fault, sequencer))?;
        while let Some(transfer) = host.completed(&mut sequencer.engine) {
            let ended = if transfer.is_some() { transfer } else { sequencer.advance(host)? };
            finished.extend(ended.inspect(|_| note(Event::Completed)));
            moved = true;
        }
        Ok(moved)
    }

    /// Takes one frame from the host. Returns whether there was one.
    fn take_frame(
        &mut self,
        host: &mut Host<impl Bridge, impl Staging>,
    ) -> Result<bool, LinkError> {
        let Some(frame) = Frame::peek(host.host_link())? else { return Ok(false) };
        match FrameKind::from_code(frame.header.kind) {
            Some(FrameKind::Descriptor) => {
                let (header, descriptor) = (frame.header, frame.read().ok_or(MALFORMED)?);
                self.take_descriptor(&header, &descriptor, host)?;
            }
            Some(FrameKind::Extents) => self.take_table(host)?,
            Some(FrameKind::Fetched) => host.take_fetched()?,
            _ => return Err(LinkError::Protocol("a frame that a host does not send")),
        }
        host.host_link().release().map(|()| true)
    }

    fn take_descriptor(
        &mut self,
        header: &Header,
        descriptor: &Descriptor,
        host: &mut Host<impl Bridge, impl Staging>,
    ) -> Result<(), LinkError> {
        let (id, call) = (header.sequence.get(), header.fingerprint.parse().ok_or(MALFORMED)?);
        let of = descriptor.workers.get().try_into().map_err(|_| MALFORMED)?;
        let share = Share { index: self.worker, of };
        let awaits_table = descriptor.buffers.map(|buffer| buffer.has_extents != 0);
        if id as usize >= MAX_IN_FLIGHT
            || self.incomplete.is_some()
            || (awaits_table != [false; 2] && !call.collective.is_uneven())
            || !host.add(id, (call, header.value.get()), descriptor, share)?
        {
            return Err(LinkError::Protocol("a descriptor out of turn"));
        }
        self.incomplete = Some(Incomplete { id, awaits_table });
        Ok(())
    }

    fn take_table(&mut self, host: &mut Host<impl Bridge, impl Staging>) -> Result<(), LinkError> {
        const UNEXPECTED: LinkError = LinkError::Protocol("a table that no descriptor asked for");
        let Incomplete { id, awaits_table } = self.incomplete.as_mut().ok_or(UNEXPECTED)?;
        if host.add_tables(*id, awaits_table)? { Ok(()) } else { Err(UNEXPECTED) }
    }
}
