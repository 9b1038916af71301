//! Takes a host's collectives through the DPU's engine, one at a time.
//!
//! A DPU's staging memory is shared by many communicators. If each DPU simply took some and began,
//! two of them could give their memory to different calls and wait for each other for ever. So the
//! DPUs of a communicator go through these stages together:
//!
//! ```text
//!        +--> Reserve --> Bid --+
//!        |       ^---- none ----+
//! Meet --+--> Confirm ----------+--> Run --> Commit
//!        +----------------------+
//! ```
//!
//! - **Meet** is a small allreduce of a [`Vote`]. It shows that every DPU has the call, that it is
//!   the same one among their hosts' calls, and how much memory it needs.
//! - **Confirm** is a second vote on a small call, if some DPU [wants one](Staging::wants_second_vote).
//!   The call then cannot begin on the first vote of a DPU that has since withdrawn it.
//! - **Reserve** takes as much staging memory as this DPU can spare, which may be none.
//! - **Bid** is another vote. All use the least that any got. If one got none, all let go and retry.
//! - **Run** is the call itself.
//! - **Commit** is a barrier, needed only if some DPU maps its host. Each has by then checked that
//!   its host had not taken the buffers back, so no host is given a result made from reused memory.
//!
//! No memory is held while a rank is awaited, nor while other memory is, so communicators that
//! share DPUs cannot block each other.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::task::Poll;

use bytemuck::{Pod, Zeroable};

use crate::call::Call;
use crate::engine::{Engine, Fault, HISTORY, Result};
use crate::link::Geometry;
use crate::offload::raw::Host;
use crate::offload::{Bridge, Priority, Staging, Step, geometries};
use crate::schedule::Algorithm;

/// A call that needs no more scratch memory than this borrows it from the transport.
const SMALL_BYTES: u64 = 32 << 10;

/// What a collective needs between Meet and Run. Each does the work of those before it.
const NEEDS_NOTHING: u64 = 0;
const NEEDS_CONFIRM: u64 = 1;
const NEEDS_STAGING: u64 = 2;

/// What each DPU says. All hear the greatest of each field.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Vote {
    /// The host's number for the collective and its complement, which give the greatest and the
    /// least.
    numbers: [u64; 2],
    /// The best grade that it can do, or more than any if it has no memory.
    grade: u64,
    needs: u64,
    maps_host: u64,
    clock: u64,
    nonce: u64,
}

impl Vote {
    /// A peer is not trusted to have counted this DPU's `own` vote, which guards its memory.
    fn at_least(self, own: Self) -> Self {
        Self {
            grade: self.grade.max(own.grade),
            needs: self.needs.max(own.needs),
            maps_host: self.maps_host.max(own.maps_host),
            ..self
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Idle,
    Meet,
    Confirm,
    Reserve,
    Bid,
    Run,
    Commit,
    /// The hosts have differed on an earlier call, and will say how. Or this call was withdrawn.
    Stopped,
}

pub struct Sequencer {
    pub engine: Engine,
    /// The ids of the host's collectives, in order.
    pub queue: VecDeque<u32>,
    stage: Stage,
    /// The last vote that this DPU cast, and what all heard.
    own: Vote,
    vote: Vote,
    /// The host's number for the collective that it is at.
    number: u64,
    geometries: Vec<Geometry>,
    /// The staging memory for each.
    sizes: Vec<usize>,
    /// The best grade that this DPU allows.
    best: usize,
    /// The host's number for each of the engine's last collectives.
    numbers: [u64; HISTORY as usize],
    /// The algorithm that was chosen for the latest new kind of call.
    pub choice: Option<(Call, Algorithm)>,
}

impl Sequencer {
    pub fn new(engine: Engine, best: usize) -> Self {
        let config = engine.config();
        let geometries = Vec::from_iter(geometries(config.geometry(), config.ranks()));
        let sizes = geometries.iter().map(|&it| config.collective_scratch_bytes(it)).collect();
        Self {
            engine,
            queue: VecDeque::new(),
            stage: Stage::Idle,
            own: Vote::default(),
            vote: Vote::default(),
            number: 0,
            best: best.min(geometries.len() - 1),
            geometries,
            sizes,
            numbers: [0; HISTORY as usize],
            choice: None,
        }
    }

    pub fn host_number(&self, number: u64) -> u64 {
        self.numbers[(number % HISTORY) as usize]
    }

    /// The host's number for the collective that it is at, if any.
    pub fn current(&self) -> Option<u64> {
        (self.stage != Stage::Idle).then_some(self.number)
    }

    pub fn has_begun(&self) -> bool {
        matches!(self.stage, Stage::Run | Stage::Commit)
    }

    /// Starts what waits for no peer. Returns whether there was anything.
    #[inline]
    pub fn poll(&mut self, host: &mut Host<impl Bridge, impl Staging>) -> Result<bool> {
        match (self.stage, self.queue.front()) {
            (Stage::Idle, Some(&id)) => self.meet(id, host).map(|()| true),
            (Stage::Reserve, _) => self.bid(host),
            _ => Ok(false),
        }
    }

    /// Goes on after the engine has finished a collective. Returns the id of a call that is over.
    pub fn advance(&mut self, host: &mut Host<impl Bridge, impl Staging>) -> Result<Option<u32>> {
        self.vote = bytemuck::cast::<_, Vote>(host.calls().vote()).at_least(self.own);
        let (vote, id) = (self.vote, *self.queue.front().ok_or(Fault::OutOfBounds)?);
        let geometry =
            usize::try_from(vote.grade).ok().and_then(|it| self.geometries.get(it)).copied();
        match (self.stage, geometry) {
            (Stage::Meet, _) if vote.numbers[0] != !vote.numbers[1] => self.stage = Stage::Stopped,
            (Stage::Meet, Some(geometry)) if vote.needs == NEEDS_NOTHING => {
                self.run(id, geometry, host)?;
            }
            (Stage::Meet, _) if vote.needs == NEEDS_CONFIRM => self.cast(Stage::Confirm, host)?,
            (Stage::Confirm, Some(geometry)) => self.run(id, geometry, host)?,
            (Stage::Meet | Stage::Confirm, _) => self.stage = Stage::Reserve,
            (Stage::Bid, Some(geometry)) => self.run(id, geometry, host)?,
            (Stage::Bid, None) => {
                host.release(false);
                self.stage = Stage::Reserve;
            }
            (Stage::Run, _) if vote.maps_host != 0 => {
                host.release(true);
                host.check_still_exposed(id).map_err(Fault::Host)?;
                host.submit_barrier(&mut self.engine)?;
                self.enter(Stage::Commit);
            }
            _ => {
                host.release(true);
                self.stage = Stage::Idle;
                return Ok(self.queue.pop_front());
            }
        }
        Ok(None)
    }

    fn meet(&mut self, id: u32, host: &mut Host<impl Bridge, impl Staging>) -> Result<()> {
        let scratch_bytes =
            host.check(id, &self.engine).map(|call| self.engine.scratch_needed(call))?;
        self.choice = self.engine.take_choice().or(self.choice);
        let Priority { clock, nonce } = host.next_priority();
        let needs = match (scratch_bytes > SMALL_BYTES, host.wants_second_vote()) {
            (true, _) => NEEDS_STAGING,
            (false, true) => NEEDS_CONFIRM,
            (false, false) => NEEDS_NOTHING,
        };
        let call = host.calls().get(id)?;
        self.number = call.number;
        self.vote = Vote {
            numbers: [call.number, !call.number],
            grade: self.best as u64,
            needs,
            maps_host: call.mapped.is_some().into(),
            clock,
            nonce,
        };
        self.cast(Stage::Meet, host)
    }

    fn bid(&mut self, host: &mut Host<impl Bridge, impl Staging>) -> Result<bool> {
        let priority = Priority { clock: self.vote.clock, nonce: self.vote.nonce };
        let Poll::Ready(index) = host.reserve(priority, &self.sizes[self.best..]) else {
            return Ok(false);
        };
        self.vote.grade = index.map_or(u64::MAX, |index| (self.best + index) as u64);
        self.cast(Stage::Bid, host).map(|()| true)
    }

    fn cast(&mut self, stage: Stage, host: &mut Host<impl Bridge, impl Staging>) -> Result<()> {
        self.own = self.vote;
        let step = if stage == Stage::Meet { Step::FirstVote } else { Step::SecondVote };
        if !self.may_take(step, host) {
            return Ok(());
        }
        host.submit_vote(bytemuck::cast(self.vote), &mut self.engine).map(|()| self.enter(stage))
    }

    fn run(
        &mut self,
        id: u32,
        geometry: Geometry,
        host: &mut Host<impl Bridge, impl Staging>,
    ) -> Result<()> {
        if !self.may_take(Step::Run, host) {
            return Ok(());
        }
        let geometry = Some(geometry).filter(|&it| it != self.engine.config().geometry());
        host.submit(id, geometry, &mut self.engine).map(|()| self.enter(Stage::Run))
    }

    /// Stops for good if the collective has been withdrawn.
    fn may_take(&mut self, step: Step, host: &mut Host<impl Bridge, impl Staging>) -> bool {
        let is_allowed = host.try_step(step, self.number);
        if !is_allowed {
            host.release(true);
            self.stage = Stage::Stopped;
        }
        is_allowed
    }

    /// Notes that the collective of `stage` has just been submitted.
    fn enter(&mut self, stage: Stage) {
        // Only the choice for the host's call is worth a log line.
        self.engine.take_choice();
        self.numbers[(self.engine.submitted() % HISTORY) as usize] = self.number;
        self.stage = stage;
    }
}
