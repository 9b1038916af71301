//! Runs a call that is so small that each chunk is one frame.
//!
//! Checking such a call and walking its plan would take longer than moving its bytes. So the first
//! of its kind is turned into a script, with every offset worked out, and later ones replay that. A
//! script sends the same frames as its plan, so ranks need not agree on which they use.

mod script;

use alloc::vec::Vec;

use heapless::Deque;

use self::script::{Action, Key, MAX_OPERANDS, MAX_STEPS, Script, Source, Spot};
use super::agreement::{Agreement, Verdict};
use super::layout::locate;
use super::plan::Plan;
use super::run::Run;
use super::{Channel, Command, Fault, Transport};
use crate::Rank;
use crate::call::Call;
use crate::link::{Link, Outgoing, Sent, Ticket};
use crate::memory::View;
use crate::wire::FrameKind;

/// Beyond this many scripts the oldest is written over.
const MAX_SCRIPTS: usize = 16;

/// The scripts of recent small calls, and the state of the one that is running.
pub struct Brief {
    keys: heapless::Vec<Key, MAX_SCRIPTS>,
    scripts: Vec<Script>,
    oldest: usize,
    current: usize,
    state: State,
}

struct State {
    /// The input, the output and scratch.
    buffers: [View; 3],
    must_announce: bool,
    sent: usize,
    worked: usize,
    /// The sends that the links are still reading, oldest first.
    reading: Deque<(usize, Ticket), MAX_STEPS>,
    /// The operands found so far for the next step of work.
    sources: heapless::Vec<*const u8, MAX_OPERANDS>,
    awaited: Option<Rank>,
}

// SAFETY: its pointers lead to the command's memory and the links' slots, not to a thread's own data.
unsafe impl Send for State {}

impl Brief {
    pub fn new(scratch: View) -> Self {
        let state = State {
            buffers: [View::EMPTY, View::EMPTY, scratch],
            must_announce: false,
            sent: 0,
            worked: 0,
            reading: Deque::new(),
            sources: heapless::Vec::new(),
            awaited: None,
        };
        Self {
            keys: heapless::Vec::new(),
            scripts: Vec::with_capacity(MAX_SCRIPTS),
            oldest: 0,
            current: 0,
            state,
        }
    }

    /// Begins `command` if it has a script, which also means that it has passed its checks.
    #[inline]
    pub fn begin(&mut self, command: &Command, transport: &mut impl Transport) -> bool {
        let key = Key::of(command);
        let Some(index) = self.keys.iter().position(|known| *known == key) else { return false };
        let Ok(input) = locate(command.input, transport) else { return false };
        let output = if command.output == command.input {
            Ok(input)
        } else {
            locate(command.output, transport)
        };
        let Ok(output) = output else { return false };
        let state = &mut self.state;
        (state.buffers[0], state.buffers[1]) = (input, output);
        (state.must_announce, state.sent, state.worked) =
            (self.scripts[index].announces_to.is_some(), 0, 0);
        self.current = index;
        true
    }

    /// Keeps a script of the run that `command` has just begun, if it is small enough for one.
    pub fn learn(&mut self, command: &Command, run: &Run, plan: &Plan) {
        let Some(script) = Script::of(run, plan) else { return };
        if self.keys.push(Key::of(command)).is_ok() {
            self.scripts.push(script);
        } else {
            (self.keys[self.oldest], self.scripts[self.oldest]) = (Key::of(command), script);
            self.oldest = (self.oldest + 1) % MAX_SCRIPTS;
        }
    }

    pub fn call(&self) -> Call {
        self.scripts[self.current].call
    }

    pub fn awaited(&self) -> Option<Rank> {
        self.state.awaited
    }

    /// Does all that it can. Returns whether that was anything, and whether the call is over.
    #[inline]
    pub fn advance(
        &mut self,
        agreement: &mut Agreement,
        transport: &mut impl Transport,
    ) -> Result<(bool, bool), Fault> {
        let (script, state) = (&self.scripts[self.current], &mut self.state);
        let mut moved = false;
        loop {
            if state.is_sending(script) {
                moved |= state.send(script, agreement, transport)?;
            }
            if !state.work(script, agreement, transport)? {
                return Ok((moved, state.worked == script.work.len() && !state.is_sending(script)));
            }
            moved = true;
        }
    }
}

impl State {
    #[inline]
    fn is_sending(&self, script: &Script) -> bool {
        self.sent < script.sends.len() || self.must_announce || !self.reading.is_empty()
    }

    #[inline]
    fn address(&self, spot: Spot) -> *mut u8 {
        self.buffers[spot.buffer as usize].address.wrapping_add(spot.offset as usize)
    }

    #[inline]
    fn send(
        &mut self,
        script: &Script,
        agreement: &Agreement,
        transport: &mut impl Transport,
    ) -> Result<bool, Fault> {
        let mut moved = false;
        while let Some(&(index, ticket)) = self.reading.front() {
            let peer = *self.awaited.insert(script.sends[index].to);
            let link = transport.link(peer, Channel::Collective);
            if !link.map_or(Ok(false), |link| link.is_done(ticket)).map_err(Fault::on(peer))? {
                break;
            }
            self.reading.pop_front();
            moved = true;
        }
        if let Some(right) = script.announces_to.filter(|_| self.must_announce) {
            self.awaited = Some(right);
            if !agreement.announce(right, transport)? {
                return Ok(moved);
            }
            (self.must_announce, moved) = (false, true);
        }
        while let Some(send) =
            script.sends.get(self.sent).filter(|send| send.after_work as usize <= self.worked)
        {
            self.awaited = Some(send.to);
            let Some(link) = transport.link(send.to, Channel::Collective) else { break };
            let payload = self.buffers[send.from.buffer as usize]
                .part(send.from.offset.into(), send.len.into());
            let header = agreement.header(FrameKind::Data, send.len.into());
            let frame = Outgoing::whole(&header, payload.ok_or(Fault::OutOfBounds)?);
            // SAFETY: work that writes the payload waits for this send, and so does the call's end.
            match unsafe { link.send(frame) }.map_err(Fault::on(send.to))? {
                Sent::Refused => break,
                Sent::Copied => {}
                Sent::Reading(ticket) | Sent::Lent(ticket) => {
                    self.reading.push_back((self.sent, ticket)).map_err(|_| Fault::OutOfBounds)?;
                }
            }
            (self.sent, moved) = (self.sent + 1, true);
        }
        Ok(moved)
    }

    /// Does the next step of work, if it can.
    #[inline]
    fn work(
        &mut self,
        script: &Script,
        agreement: &mut Agreement,
        transport: &mut impl Transport,
    ) -> Result<bool, Fault> {
        let sends_done = self.reading.front().map_or(self.sent, |&(index, _)| index);
        let Some(work) =
            script.work.get(self.worked).filter(|work| work.after_sends as usize <= sends_done)
        else {
            return Ok(false);
        };
        let operands = &script.operands[work.operands.start as usize..work.operands.end as usize];
        while let Some(&operand) = operands.get(self.sources.len()) {
            let source = match operand {
                Source::Local(spot) => self.address(spot).cast_const(),
                Source::Peer(peer) => {
                    self.awaited = Some(peer);
                    let Some(payload) = take(peer, work.len, agreement, transport)? else {
                        return Ok(false);
                    };
                    payload
                }
            };
            self.sources.push(source).map_err(|_| Fault::OutOfBounds)?;
        }
        let target = self.address(work.into);
        // SAFETY: the script was checked against buffers of these lengths, and each peer lends
        // `work.len` bytes. No send is reading the target.
        unsafe {
            match work.action {
                Action::Copy => target.copy_from(self.sources[0], work.len as usize),
                Action::Fold { count, divisor } => {
                    script.kernel.fold(&self.sources, &[target], count as usize, divisor)
                }
            }
        }
        self.sources.clear();
        for operand in operands {
            if let Source::Peer(peer) = *operand {
                transport
                    .link(peer, Channel::Collective)
                    .map_or(Ok(()), Link::release)
                    .map_err(Fault::on(peer))?;
            }
        }
        self.worked += 1;
        Ok(true)
    }
}

/// The payload of the next data frame from `peer`, which must have `len` bytes.
#[inline]
fn take(
    peer: Rank,
    len: u32,
    agreement: &mut Agreement,
    transport: &mut impl Transport,
) -> Result<Option<*const u8>, Fault> {
    let Some(link) = transport.link(peer, Channel::Collective) else { return Ok(None) };
    while let Some(frame) = link.peek().map_err(Fault::on(peer))? {
        match agreement.judge(peer, &frame.header)? {
            Verdict::Current => {
                let is_due =
                    frame.header.kind == FrameKind::Data as u8 && frame.len == len as usize;
                let payload = frame.payload.filter(|_| is_due);
                return payload.map(Some).ok_or_else(|| {
                    Fault::protocol(peer, "a frame that the schedule has no place for")
                });
            }
            Verdict::Spent => link.release().map_err(Fault::on(peer))?,
            Verdict::Later => break,
        }
    }
    Ok(None)
}
