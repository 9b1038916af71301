//! Runs one rank's calls over a [`Transport`].
//!
//! The engine has one owner, who [submits](Engine::submit) commands, [polls](Engine::poll) it, and
//! takes the tokens of those that have [completed](Engine::completed). Collectives run one after
//! another in the order in which they were submitted. Sends and receives run beside them, on
//! channels of their own.
//!
//! It allocates when it meets a new kind of call, has more calls in flight than before, or fails,
//! and not otherwise. Only the room for more than 1,024 calls is freed again.

// A command comes in through `entry`, and `check` checks it. A send or a receive then goes to
// `tagged`. A collective gets a `plan`, which `run` executes, or which `eager` has cached if the
// call is small. Both check their frames with `agreement`, and all touch memory through `raw`.

mod agreement;
mod check;
mod command;
mod config;
mod eager;
mod entry;
mod fault;
mod frames;
mod plan;
pub(crate) mod raw;
mod run;
mod tagged;
mod transport;

use alloc::collections::VecDeque;

pub use command::{Command, Refusal};
#[doc(hidden)]
pub use command::{Extent, Location, Share};
pub use config::Config;
#[doc(hidden)]
pub use eager::MAX_EAGER_BUFFER_BYTES;
pub use fault::Fault;
pub use transport::{Channel, Transport};
#[doc(hidden)]
pub use transport::{Direction, HostPiece, ScratchUse, Short};

use self::agreement::Agreement;
pub(crate) use self::agreement::HISTORY;
pub(crate) use self::check::CheckedCommand;
use self::eager::Eager;
pub(crate) use self::fault::Result;
use self::plan::PlanCache;
use self::raw::{Addresses, CallBuffers, Scratch};
use self::run::{Run, Slicing};
use self::tagged::Tagged;
use crate::Rank;
use crate::call::Call;
use crate::queues::trim;
use crate::schedule::Algorithm;
use crate::wire::Fingerprint;

/// The most calls that may be unfinished at once. One more is refused.
pub const MAX_IN_FLIGHT: usize = 1 << 20;

/// The submitter's name for a command, which comes back when it is complete.
pub type Token = u64;

/// What the oldest unfinished call is waiting for.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stall {
    pub call: Call,
    /// Its number among the collectives, counted from 1, or the tag of a transfer.
    pub number: u64,
    /// The peer that it last found not ready.
    pub peer: Option<Rank>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Running {
    Nothing,
    Eager,
    Plan,
    /// It was refused, and only has to be announced.
    Refused,
}

/// What a collective uses on either path.
struct Shared {
    agreement: Agreement,
    scratch: Scratch,
    operands: Addresses,
}

/// One rank's side of a communicator.
pub struct Engine {
    config: Config,
    shared: Shared,
    plans: PlanCache,
    run: Run,
    eager: Eager,
    running: Running,
    /// The collectives that have not begun, with their numbers. A missing number was refused.
    waiting: VecDeque<(u64, CheckedCommand, CallBuffers<4>)>,
    tagged: Tagged,
    submitted: u64,
}

impl Engine {
    fn with_scratch(config: Config, [scratch, sends, receives]: [Scratch; 3]) -> Self {
        let agreement = Agreement::new(&config);
        Self {
            shared: Shared { agreement, scratch, operands: Addresses::default() },
            eager: Eager::default(),
            plans: PlanCache::default(),
            run: Run::default(),
            running: Running::Nothing,
            waiting: VecDeque::new(),
            tagged: Tagged::new(&config, [sends, receives]),
            submitted: config.calls_before,
            config,
        }
    }

    /// The peers that have closed while transfers waited for them.
    #[doc(hidden)]
    pub fn closed_peers(&self) -> &[Rank] {
        &self.tagged.closed_peers
    }

    /// What it was set up with.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The scratch memory that a collective would need. No collective may be unfinished.
    pub(crate) fn scratch_needed(&mut self, mut checked: CheckedCommand) -> u64 {
        let plan = self.plans.select(&checked, &self.config);
        checked.cut(plan.parts);
        Slicing::new(&checked, plan, &self.config).scratch_bytes
    }

    /// The cached plan with which `command` could start at once.
    #[inline(always)]
    fn cached_plan(&self, command: &Command) -> Option<usize> {
        let is_next = self.can_start() && !self.has_waiting();
        let has_room = self.tagged.in_flight() + self.tagged.completed.len() < MAX_IN_FLIGHT;
        if is_next && has_room { self.eager.find(command) } else { None }
    }

    /// Starts a call whose buffers the run has.
    #[inline(always)]
    fn start_eager(&mut self, plan: usize) {
        self.shared.agreement.begin(self.eager.begin(plan));
        (self.submitted, self.running) = (self.submitted + 1, Running::Eager);
    }

    /// Checks a command that has no cached plan, and starts it or has it wait its turn.
    fn enqueue(&mut self, command: &Command, buffers: CallBuffers<4>) -> Result<(), Refusal> {
        if self.in_flight() >= MAX_IN_FLIGHT {
            return Err(Refusal::TooMany);
        }
        let checked = CheckedCommand::new(command, &buffers, &self.config)?;
        if command.call.collective.is_tagged() {
            self.tagged.post(command, buffers);
            return Ok(());
        }
        let starts_now = self.can_start() && !self.has_waiting();
        self.submitted += 1;
        if starts_now {
            self.start(checked, buffers);
            self.cache_plan(command);
        } else {
            self.waiting.push_back((self.submitted, checked, buffers));
        }
        Ok(())
    }

    /// Does a bounded amount of work and returns whether there was any. If there was none, there
    /// will be none until something happens on a link. After a fault the engine must not be polled
    /// again.
    #[inline]
    pub fn poll(&mut self, transport: &mut impl Transport) -> Result<bool, Fault> {
        let (mut moved, finished) = match self.running {
            Running::Eager => self.advance_eager(false, transport)?,
            Running::Nothing => (false, None),
            _ => self.advance(transport)?,
        };
        if let Some(token) = finished {
            self.tagged.completed.push(token);
            self.shared.scratch.give_back(transport);
            (self.running, moved) = (Running::Nothing, true);
        }
        if !moved || finished.is_some() {
            moved |= self.shared.agreement.catch_up(transport)?;
        }
        if self.has_waiting() && self.can_start() {
            self.start_next();
            moved = true;
        }
        if self.tagged.is_active() {
            moved |= self.tagged.poll(transport)?;
        }
        Ok(moved)
    }

    /// Takes the token of a finished command.
    #[inline]
    pub fn completed(&mut self) -> Option<Token> {
        self.tagged.completed.pop()
    }

    /// Commands whose tokens have not been taken.
    #[inline]
    pub fn in_flight(&self) -> usize {
        let collectives = usize::from(self.is_running()) + self.waiting.len();
        collectives + self.tagged.in_flight() + self.tagged.completed.len()
    }

    #[inline]
    fn can_start(&self) -> bool {
        self.running == Running::Nothing && self.shared.agreement.has_room()
    }

    #[inline]
    fn is_running(&self) -> bool {
        matches!(self.running, Running::Eager | Running::Plan)
    }

    /// Whether some collective has a number and has not been started.
    #[inline]
    fn has_waiting(&self) -> bool {
        self.shared.agreement.sequence != self.submitted
    }

    /// Moves a collective that is not on the eager path. With these arms in [`Engine::poll`], that
    /// would start with an indirect jump.
    #[inline(never)]
    fn advance(&mut self, transport: &mut impl Transport) -> Result<(bool, Option<Token>)> {
        if self.running == Running::Plan {
            return self.run.advance(self.plans.current(), &mut self.shared, transport);
        }
        let (agreement, right) = (&self.shared.agreement, self.shared.agreement.right());
        let is_announced = right == self.config.rank() || agreement.announce(right, transport)?;
        if is_announced {
            self.running = Running::Nothing;
        }
        Ok((is_announced, None))
    }

    #[inline(never)]
    fn start_next(&mut self) {
        let number = self.shared.agreement.sequence + 1;
        if self.waiting.front().is_none_or(|next| next.0 != number) {
            self.shared.agreement.begin(Fingerprint::REFUSED);
            self.running = Running::Refused;
        } else if let Some((_, checked, buffers)) = self.waiting.pop_front() {
            trim(&mut self.waiting);
            self.start(checked, buffers);
        }
    }

    fn start(&mut self, checked: CheckedCommand, buffers: CallBuffers<4>) {
        let plan = self.plans.select(&checked, &self.config);
        self.shared.agreement.begin(Fingerprint::of(&checked.call));
        self.run.begin(checked, buffers, plan, &self.config);
        self.running = Running::Plan;
    }
}

// What Outrigger's own crates need beyond that.
#[doc(hidden)]
impl Engine {
    /// An engine that [borrows](Transport::borrow_scratch) scratch memory while a call needs it.
    pub fn borrowing(config: Config) -> Self {
        let uses = [ScratchUse::Collective, ScratchUse::Sends, ScratchUse::Receives];
        Self::with_scratch(config, uses.map(Scratch::borrowing))
    }

    /// Gives a collective that was refused, here or by the owner, its number. It is a fault unless
    /// every rank refuses it.
    pub fn refuse_collective(&mut self) {
        self.submitted += 1;
    }

    /// Counts a send or a receive that was refused. The next with that peer and tag is a fault
    /// unless the peer has refused as many. With no valid peer it counts for them all.
    pub fn refuse_transfer(&mut self, peer: Option<Rank>, tag: u64) {
        let is_peer = |&peer: &Rank| peer < self.config.ranks() && peer != self.config.rank();
        self.tagged.refuse(peer.filter(is_peer), tag);
    }

    /// Looks for [unexpected sends](Engine::unexpected_sends), and returns whether anything moved.
    /// For as long as they are wanted, call it after each poll, which may have opened a link.
    pub fn probe(&mut self, transport: &mut impl Transport) -> Result<bool> {
        self.tagged.probe(self.config.ranks(), transport)
    }

    /// The ranks of the sends with `tag` that are known to have no receive here, oldest first.
    /// To receive from any rank, wait for one and submit the receive that meets it.
    pub fn unexpected_sends(&self, tag: u64) -> impl Iterator<Item = Rank> {
        self.tagged.unexpected_sends(tag)
    }

    /// The tag of an [unexpected send](Engine::unexpected_sends), once for each and oldest first,
    /// so that an owner with many receives from any rank need not ask about every tag.
    pub fn take_unexpected_tag(&mut self) -> Option<u64> {
        self.tagged.take_unexpected_tag()
    }

    /// Polls a call that [`Engine::submit_cached`] has started, when no other is in flight. Returns
    /// whether anything moved, and whether the call is over. Its token then does not come back.
    /// An owner that stops this before the end must go on with [`Engine::poll`].
    #[inline(always)]
    pub fn poll_cached(&mut self, transport: &mut impl Transport) -> Result<(bool, bool)> {
        let (moved, finished) = self.advance_eager(true, transport)?;
        if finished.is_some() {
            self.shared.scratch.give_back(transport);
            self.running = Running::Nothing;
            self.shared.agreement.catch_up(transport)?;
        }
        Ok((moved, finished.is_some()))
    }

    /// The last call that was started on the eager path.
    pub fn cached_call(&self) -> Call {
        self.eager.call()
    }

    /// An offloaded send that has met its receive, and the [id](Command::receive_id) of that.
    #[inline]
    pub fn take_receive_id(&mut self) -> Option<(Token, u64)> {
        self.tagged.receive_ids.pop_front()
    }

    /// The lost link that has stopped the sends and receives of a DPU. Its collectives go on, since
    /// the peer may have done its part in them before its host took its transfers back.
    #[inline]
    pub(crate) fn deferred_fault(&self) -> Option<Fault> {
        self.tagged.fault
    }

    /// Whether some call may hold a peer's window. Receives never do.
    #[inline]
    pub fn may_hold_windows(&self) -> bool {
        self.is_running() || self.tagged.has_sends()
    }

    #[inline]
    pub fn submitted(&self) -> u64 {
        self.submitted
    }

    #[inline]
    pub fn begun(&self) -> u64 {
        self.shared.agreement.sequence
    }

    pub fn stall(&self) -> Option<Stall> {
        let agreement = &self.shared.agreement;
        let (call, peer) = match self.running {
            Running::Eager => (self.eager.call(), self.run.awaited),
            Running::Plan => (self.run.checked.call, self.run.awaited),
            Running::Refused | Running::Nothing => {
                let Some(&(number, CheckedCommand { call, .. }, _)) = self.waiting.front() else {
                    return self.tagged.stall();
                };
                let is_announcing = self.running == Running::Refused;
                let peer = if is_announcing { agreement.right() } else { agreement.left };
                return Some(Stall { call, number, peer: Some(peer) });
            }
        };
        Some(Stall { call, number: agreement.sequence, peer })
    }

    /// The last collectives that were started, oldest first, with their numbers.
    pub fn recent(&self) -> impl Iterator<Item = (u64, Call)> + '_ {
        self.shared.agreement.recent()
    }

    /// The algorithm chosen for a new kind of call, once, for the owner's log.
    #[inline]
    pub fn take_choice(&mut self) -> Option<(Call, Algorithm)> {
        self.plans.choice.take()
    }
}
