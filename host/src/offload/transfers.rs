//! Sees offloaded sends and receives through, on the DPUs or, if a daemon goes, on the hosts.
//!
//! The hosts' own engines match a send with its receive, in the order in which they were posted. All
//! that follows goes by the receive's id, so it matters neither where earlier transfers ran nor
//! when each rank hears of a restart.
//!
//! ```text
//! receiver                                              sender
//!    posts to its DPU
//!    |-------------- clear-to-send: its id --------------->| posts to its DPU
//!    |<================ the data, by DPU ==================|
//!    |-------------- acknowledgement: arrived? ----------->|
//!    |<-------------- the data, if it has not -------------|
//! ```
//!
//! A daemon may be done with a send before the data has arrived, so the sender keeps its buffer
//! until the acknowledgement. That lets either rank take its side back from the DPU at any time. A
//! receive that was never given to a DPU says so in its id, and only the last step remains.

#![allow(unsafe_code)]

use outrigger_core::call::{Call, Collective};
use outrigger_core::engine::{Command, Config, Engine, Location, Token};
use outrigger_core::memory::Span;
use outrigger_fabric::endpoint::Links;

use super::standby::refused;
use crate::{DataType, Result};

/// What an acknowledgement says.
const ARRIVED: u8 = 1;
const MISSING: u8 = 0;

/// Names a receive among those that its rank has running. It is never 0.
#[derive(Clone, Copy)]
pub struct ReceiveId(pub u64);

impl ReceiveId {
    /// For the call `token`, which the DPU has in this `epoch` of offload, if any.
    pub fn new(token: Token, epoch: Option<u32>) -> Self {
        Self(epoch.map_or(0, |it| u64::from(it) + 1) << 32 | (token + 1))
    }

    pub fn epoch(self) -> Option<u32> {
        ((self.0 >> 32) as u32).checked_sub(1)
    }
}

/// What the two hosts exchange next.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Exchange {
    Acknowledgement,
    Data,
    End,
}

struct Transfer {
    /// Once it has begun, its tag is the receive's id.
    command: Command,
    next: Exchange,
    is_with_dpu: bool,
    is_with_engine: bool,
    /// It is boxed so that it never moves.
    acknowledgement: Box<u8>,
}

pub struct Transfers {
    /// It has the standby channels for sends and receives.
    pub engine: Engine,
    /// By token. Tokens are small, and are used again.
    all: Vec<Transfer>,
    pub running: usize,
    /// Those whose next step is due.
    due: Vec<Token>,
}

impl Transfer {
    fn is_send(&self) -> bool {
        self.command.call.collective == Collective::Send
    }

    /// Takes the next step, and returns its command. There is none once it is complete.
    fn advance(&mut self) -> Option<Command> {
        let (is_send, mut command) = (self.is_send(), self.command);
        let Command { call, tag: receive_id, .. } = command;
        match self.next {
            Exchange::Acknowledgement => {
                let byte = Span::private((&raw mut *self.acknowledgement).cast_const(), 1);
                let (side, input, output) = match is_send {
                    true => (Collective::Receive, Span::EMPTY, byte),
                    false => (Collective::Send, byte, Span::EMPTY),
                };
                let call = Call::new(side, DataType::U8, 1).with_root(call.root);
                command = Command::new(call, input, output);
                (command.tag, self.next) = (receive_id << 1, Exchange::Data);
            }
            Exchange::Data if *self.acknowledgement != ARRIVED => {
                (command.call.offloaded, command.location) = (false, Location::Local);
                (command.tag, command.receive_id, self.next) =
                    (receive_id << 1 | 1, 0, Exchange::End);
            }
            Exchange::Data | Exchange::End => return None,
        }
        self.is_with_engine = true;
        Some(command)
    }
}

impl Transfers {
    pub fn new(config: Config) -> Self {
        Self { engine: Engine::borrowing(config), all: Vec::new(), running: 0, due: Vec::new() }
    }

    /// Takes a call, which then waits for [`Transfers::begin`].
    ///
    /// # Safety
    ///
    /// Its memory must stay valid, and be left alone, until it is complete or the standby channels
    /// are quiesced.
    pub unsafe fn insert(&mut self, token: Token, &command: &Command) {
        self.all.resize_with(self.all.len().max(token as usize + 1), || Transfer {
            command,
            next: Exchange::End,
            is_with_dpu: false,
            is_with_engine: false,
            acknowledgement: Box::default(),
        });
        self.all[token as usize].command = command;
        self.running += 1;
    }

    /// Gives a call its receive's id. Returns its command if that is for the DPU, which has `epoch`.
    pub fn begin(
        &mut self,
        token: Token,
        receive_id: ReceiveId,
        epoch: Option<u32>,
    ) -> Option<Command> {
        let transfer = &mut self.all[token as usize];
        (transfer.command.tag, *transfer.acknowledgement) = (receive_id.0, MISSING);
        transfer.next = receive_id.epoch().map_or(Exchange::Data, |_| Exchange::Acknowledgement);
        transfer.is_with_dpu = epoch.is_some() && epoch == receive_id.epoch();
        // A sender awaits the acknowledgement at once, so that the receiver need not wait to send it.
        if !transfer.is_with_dpu || transfer.is_send() {
            transfer.is_with_engine = true;
            self.due.push(token);
        }
        transfer.is_with_dpu.then_some(transfer.command)
    }

    /// Notes that the DPU has let go of a call, which it `has_completed` or not. A send goes no further
    /// until then, since its daemon may be writing to the receiver's memory.
    pub fn release(&mut self, token: Token, has_completed: bool) {
        let transfer = &mut self.all[token as usize];
        if !std::mem::take(&mut transfer.is_with_dpu) || transfer.is_with_engine {
            return;
        }
        if has_completed && !transfer.is_send() {
            *transfer.acknowledgement = ARRIVED;
        }
        self.due.push(token);
    }

    /// Notes that the DPU has let go of all that it had.
    pub fn take_back(&mut self) {
        (0..self.all.len() as Token).for_each(|token| self.release(token, false));
    }

    /// Moves what it can on the standby `links`, and returns whether anything moved.
    pub fn poll(&mut self, links: &mut Links<'_>, mut complete: impl FnMut(Token)) -> Result<bool> {
        let moved = self.engine.poll(links)? | !self.due.is_empty();
        while let Some(token) = self.engine.completed() {
            let transfer = &mut self.all[token as usize];
            transfer.is_with_engine = false;
            self.due.extend((!transfer.is_with_dpu).then_some(token));
        }
        for token in self.due.drain(..) {
            let transfer = &mut self.all[token as usize];
            transfer.is_with_engine = false;
            if let Some(command) = transfer.advance() {
                // SAFETY: whoever inserted it keeps the data. The acknowledgement is left alone while
                // the engine has it.
                unsafe { self.engine.submit(token, &command, links) }.map_err(refused)?;
            } else {
                self.running -= 1;
                complete(token);
            }
        }
        Ok(moved)
    }
}
