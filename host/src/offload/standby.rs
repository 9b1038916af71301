//! The engine on which the hosts run their DPUs' collectives while a daemon is away.
//!
//! Before each collective the ranks vote, by a small allreduce, on whether all have a daemon again.
//! If so they gather the sessions' addresses, and the DPUs take over from that collective. A rank
//! that makes only sends and receives votes too, without waiting for the outcome.

#![allow(unsafe_code)]

use outrigger_core::call::{Call, Collective};
use outrigger_core::engine::{Command, Config, Engine, Location, Refusal};
use outrigger_core::memory::Span;
use outrigger_fabric::endpoint::Links;
use outrigger_fabric::session::SessionInfo;

use crate::{DataType, Error, ErrorKind, ReduceOp, Result};

/// The longest address that is gathered. A vote for more is a vote to stay on the hosts.
const MAX_INFO_BYTES: u64 = 32 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Idle,
    Vote,
    Gather,
    /// It shows that every rank has returned to its DPU. Collectives need not wait for that.
    Barrier,
    Run,
}

pub enum StandbyPoll {
    /// Whether anything moved.
    Pending(bool),
    /// The collective has run on the hosts.
    Completed,
    /// It has not, because every rank has a session: these.
    Resumed(Vec<SessionInfo>),
}

/// What each rank says before a collective. The ranks learn the largest of each field.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Vote {
    /// The length of its session's address.
    info_bytes: u64,
    /// The collective's number and its complement. Both come back unchanged only if all ranks agree.
    numbers: [u64; 2],
    /// 1 if it has taken the collective back from its daemon.
    was_posted: u64,
}

/// The numbers of a rank that has no collective.
const NO_COLLECTIVE: [u64; 2] = [u64::MAX; 2];

pub struct Standby {
    pub engine: Engine,
    stage: Stage,
    /// It is boxed so that it never moves.
    vote: Box<Vote>,
    /// This rank's address, and then every rank's.
    infos: Vec<u8>,
    /// What has stopped it. A rank may leave while others vote, which matters only to a collective.
    fault: Option<Error>,
}

impl Standby {
    pub fn new(config: Config) -> Self {
        let engine = Engine::borrowing(config);
        Self { engine, stage: Stage::Idle, vote: Box::default(), infos: Vec::new(), fault: None }
    }

    pub fn is_idle(&self) -> bool {
        self.stage == Stage::Idle
    }

    /// A vote or a barrier holds none, and may wait for long.
    pub fn may_hold_windows(&self) -> bool {
        matches!(self.stage, Stage::Gather | Stage::Run)
    }

    /// Begins the vote before collective `number`, if any, with this rank's session if it has one. It
    /// must be idle.
    pub fn begin(
        &mut self,
        number: Option<u64>,
        was_posted: bool,
        session: Option<&SessionInfo>,
        links: &mut Links<'_>,
    ) -> Result<()> {
        self.infos = session.map(SessionInfo::encode).transpose()?.unwrap_or_default();
        let info_bytes = if session.is_some() { self.infos.len() as u64 } else { u64::MAX };
        let numbers = number.map_or(NO_COLLECTIVE, |it| [it, !it]);
        *self.vote = Vote { info_bytes, numbers, was_posted: was_posted.into() };
        let call = Call::new(Collective::Allreduce, DataType::U64, 4).with_op(ReduceOp::Max);
        let vote = Span::private((&raw mut *self.vote).cast_const().cast(), size_of::<Vote>());
        // SAFETY: the vote is left alone until the engine is done, and outlives its channels.
        unsafe { self.submit(Stage::Vote, &Command::in_place(call, vote), links) }
    }

    /// Moves `collective`, or the vote before it.
    ///
    /// # Safety
    ///
    /// Its memory must stay valid, and be left alone, until the step is not pending, or the standby
    /// channels are quiesced.
    pub unsafe fn poll(
        &mut self,
        collective: Option<&Command>,
        links: &mut Links<'_>,
    ) -> Result<StandbyPoll> {
        // SAFETY: the caller's promise is the same.
        let step =
            self.fault.take().map_or_else(|| unsafe { self.advance(collective, links) }, Err);
        step.or_else(|fault| {
            (self.stage, self.fault) = (Stage::Vote, Some(fault.clone()));
            if collective.is_some() { Err(fault) } else { Ok(StandbyPoll::Pending(false)) }
        })
    }

    /// # Safety
    ///
    /// As for [`Standby::poll`].
    unsafe fn advance(
        &mut self,
        collective: Option<&Command>,
        links: &mut Links<'_>,
    ) -> Result<StandbyPoll> {
        links.take_failure().map_or(Ok(()), Err)?;
        let moved = self.engine.poll(links)?;
        if self.engine.completed().is_none() {
            return Ok(StandbyPoll::Pending(moved));
        }
        let Vote { info_bytes: longest, numbers: [last, first], was_posted } = *self.vote;
        let is_due = [last, first] != NO_COLLECTIVE;
        match std::mem::replace(&mut self.stage, Stage::Idle) {
            // A daemon has withdrawn it after its last vote, as when its drain timed out.
            Stage::Vote if is_due && !first != last && was_posted != 0 => {
                let cause = format!("a daemon went in the middle of collective {}", !first);
                return Err(Error::new(ErrorKind::PeerLost, cause));
            }
            // This engine counts only its own calls, and so would pair different ones.
            Stage::Vote if is_due && !first != last => {
                let first = !first;
                let cause = format!(
                    "ranks disagree on collective {first}: some have refused it or made a smaller \
                     one, and are at collective {last}"
                );
                return Err(Error::new(ErrorKind::Mismatch, cause));
            }
            Stage::Vote if longest > MAX_INFO_BYTES => {
                let Some(&(mut command)) = collective.filter(|_| is_due) else {
                    return Ok(StandbyPoll::Pending(true));
                };
                (command.call.offloaded, command.location) = (false, Location::Local);
                // SAFETY: the caller's promise is the same.
                unsafe { self.submit(Stage::Run, &command, links) }?;
            }
            Stage::Vote => self.gather(longest as usize, links)?,
            Stage::Gather => {
                let infos = std::mem::take(&mut self.infos);
                let infos = infos.chunks(longest as usize).map(SessionInfo::decode);
                let infos = infos.collect::<Option<_>>().ok_or_else(malformed)?;
                let call = Call::new(Collective::Barrier, DataType::U8, 0);
                let barrier = Command::new(call, Span::EMPTY, Span::EMPTY);
                // SAFETY: it has no memory.
                unsafe { self.submit(Stage::Barrier, &barrier, links) }?;
                return Ok(StandbyPoll::Resumed(infos));
            }
            Stage::Barrier => {}
            Stage::Run | Stage::Idle => return Ok(StandbyPoll::Completed),
        }
        Ok(StandbyPoll::Pending(true))
    }

    fn gather(&mut self, longest: usize, links: &mut Links<'_>) -> Result<()> {
        // Only a faulty peer can have lost this rank's vote.
        if !(1..=longest).contains(&self.infos.len()) {
            return Err(malformed());
        }
        let config = self.engine.config();
        let (offset, bytes) = (config.rank() as usize * longest, config.ranks() as usize * longest);
        let own = std::mem::replace(&mut self.infos, vec![b' '; bytes]);
        self.infos[offset..][..own.len()].copy_from_slice(&own);
        let all = self.infos.as_mut_ptr().cast_const();
        let call = Call::new(Collective::Allgather, DataType::U8, longest as u64);
        let mut command = Command::in_place(call, Span::private(all, bytes));
        command.input = Span::private(all.wrapping_add(offset), longest);
        // SAFETY: the addresses are left alone until the engine is done, and outlive its channels.
        unsafe { self.submit(Stage::Gather, &command, links) }
    }

    /// # Safety
    ///
    /// As for [`Engine::submit`].
    unsafe fn submit(
        &mut self,
        stage: Stage,
        command: &Command,
        links: &mut Links<'_>,
    ) -> Result<()> {
        self.stage = stage;
        // SAFETY: the caller's promise is the same.
        unsafe { self.engine.submit(0, command, links) }.map_err(refused)
    }
}

pub fn refused(refusal: Refusal) -> Error {
    Error::new(ErrorKind::System, refusal).during("the host cannot run its DPU's call")
}

fn malformed() -> Error {
    Error::new(ErrorKind::Protocol, "a rank sent a malformed address for its daemon")
}
