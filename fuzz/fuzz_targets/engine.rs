//! An engine whose peers say anything, and whose host, if it has one, posts anything.

#![no_main]

use outrigger_core::Rank;
use outrigger_core::call::Collective;
use outrigger_core::engine::{
    Channel, Command, Config, Direction, Engine, Extent, Place, Share, Transport,
};
use outrigger_core::link::{
    Access, Geometry, Grant, Incoming, Link, LinkError, Outgoing, Sent, Started, Ticket,
};
use outrigger_core::memory::{Span, View};
use outrigger_core::schedule::{Algorithm, Topology};
use outrigger_core::wire::{Fingerprint, FrameKind, Header, Le32, Le64};
use outrigger_fuzz::{Choices, assert_one_line};

const SEGMENT_BYTES: usize = 256;
const GUARD_BYTES: usize = 2 * SEGMENT_BYTES;
const BUFFER_BYTES: usize = 32 << 10;
const GUARD: u8 = 0xdb;
static SLOT: [u8; SEGMENT_BYTES] = [1; SEGMENT_BYTES];

/// One allocation, cut into buffers with guards between them.
struct Arena {
    base: *mut u8,
    buffers: Vec<View>,
    used: usize,
}

impl Arena {
    fn take(&mut self, len: usize) -> View {
        let view = View::private(self.base.wrapping_add(self.used + GUARD_BYTES), len);
        self.used += GUARD_BYTES + len;
        self.buffers.push(view);
        view
    }

    fn check(&self, view: View) {
        let holds = |buffer: &View| {
            let offset = view.span.offset.wrapping_sub(buffer.span.offset);
            buffer.part(offset, view.span.len).is_some()
        };
        assert!(view.is_empty() || self.buffers.iter().any(holds), "{view:?} is in no buffer");
    }

    fn check_guards(&self) {
        for buffer in &self.buffers {
            for guard in [
                buffer.address.wrapping_sub(GUARD_BYTES),
                buffer.address.wrapping_add(buffer.len()),
            ] {
                // SAFETY: the arena has room for a guard on either side of each buffer.
                let guard = unsafe { std::slice::from_raw_parts(guard, GUARD_BYTES) };
                assert!(guard == [GUARD; GUARD_BYTES], "a write outside a buffer");
            }
        }
    }
}

/// The transport, and whichever link was last asked for.
struct Peers<'a> {
    choices: Choices<'a>,
    arena: Arena,
    /// A peer's output, as a link would map it.
    window: View,
    /// What a peer that agreed would send.
    agreeable: Fingerprint,
    fronts: [Option<Incoming>; 16],
    link: usize,
}

impl Peers<'_> {
    fn frame(&mut self) -> Option<Incoming> {
        let choices = &mut self.choices;
        let kind = FrameKind::from_code(choices.byte() % 6)?;
        let header = Header {
            kind: kind as u8,
            sequence: Le32::new(choices.number() as u32),
            fingerprint: if choices.is_rare() { choices.pod() } else { self.agreeable },
            value: Le64::new(choices.number()),
            ..Header::default()
        };
        let len = choices.number() as usize % (SEGMENT_BYTES + 1);
        Some(Incoming { header, len, payload: (!choices.is_rare()).then_some(SLOT.as_ptr()) })
    }
}

// SAFETY: it gives no addresses.
unsafe impl Transport for Peers<'_> {
    type Link = Self;

    fn link(&mut self, peer: Rank, channel: Channel) -> Option<&mut Self> {
        self.link = 2 * peer as usize + channel as usize;
        Some(self)
    }

    fn address(&mut self, _: Span) -> Option<*mut u8> {
        None
    }

    unsafe fn stage(&mut self, _: Direction, host: Span, scratch: View) -> Started {
        assert!(host.len == scratch.span.len && scratch.len() <= SEGMENT_BYTES);
        self.arena.check(scratch);
        Ok((!self.choices.is_spent()).then_some(Ticket(self.choices.byte().into())))
    }

    fn is_staged(&mut self, _: Direction, _: Ticket) -> Result<bool, LinkError> {
        Ok(true)
    }
}

// SAFETY: a payload is part of `SLOT`, and a window part of the arena.
unsafe impl Link for Peers<'_> {
    unsafe fn send(&mut self, frame: Outgoing<'_>) -> Result<Sent, LinkError> {
        assert!(frame.payload.len() <= SEGMENT_BYTES);
        if [FrameKind::Data as u8, FrameKind::Tagged as u8].contains(&frame.header.kind) {
            self.arena.check(frame.payload);
        }
        let answers = [Sent::Copied, Sent::Reading(Ticket(0)), Sent::Lent(Ticket(0))];
        Ok(if self.choices.is_spent() { Sent::Refused } else { self.choices.pick(&answers) })
    }

    fn is_done(&mut self, _: Ticket) -> Result<bool, LinkError> {
        Ok(!self.choices.is_rare())
    }

    fn peek(&mut self) -> Result<Option<Incoming>, LinkError> {
        self.fronts[self.link] = self.fronts[self.link].or_else(|| self.frame());
        Ok(self.fronts[self.link])
    }

    fn release(&mut self) -> Result<(), LinkError> {
        self.fronts[self.link].take().expect("there is no frame to release");
        Ok(())
    }

    unsafe fn expose(&mut self, window: View, _: Access) -> Result<Option<Grant>, LinkError> {
        self.arena.check(window);
        Ok(Some(Grant { len: Le64::new(window.span.len), token: [0; 48] }))
    }

    fn map(&mut self, _: &Grant) -> Result<Option<View>, LinkError> {
        // It ends at a guard, whatever length the peer gives it.
        let len = self.choices.number().min(self.window.span.len);
        Ok(self.window.part(self.window.span.len - len, len))
    }
}

fn config(choices: &mut Choices) -> Config {
    let (ranks, hosts) = (2 + choices.byte() % 7, 1 + choices.byte() % 4);
    let topology = Topology::new((0..ranks).map(|rank| rank % hosts));
    let geometry = Geometry::new(SEGMENT_BYTES as u32, choices.pick(&[1, 2, 4])).unwrap();
    let mut config = Config::new((choices.byte() % ranks).into(), topology, geometry).unwrap();
    config.tuning.algorithm = Algorithm::from_code(choices.byte() % 16);
    (config.stages, config.place_from_bytes) = (true, choices.number());
    config
}

/// A staged call's lengths are a host's word. Any other call has memory of the length it says.
fn command(peers: &mut Peers, ranks: u32, tables: &mut Vec<Vec<Extent>>) -> Command {
    let Peers { choices, arena, .. } = peers;
    let (call, place) = (choices.call(), choices.pick(&[Place::Here, Place::Staged]));
    let [(input, input_extents), (output, output_extents)] = [(); 2].map(|()| {
        let len = choices.length(&call, ranks);
        let span = match place {
            Place::Here => arena.take(BUFFER_BYTES.min(len as usize)).span,
            _ => Span { len, ..Span::EMPTY },
        };
        let blocks = if call.collective.is_uneven() { ranks } else { 0 };
        let table =
            Vec::from_iter((0..blocks).map(|_| Extent::new(choices.number(), choices.number())));
        let extents = Span::private(table.as_ptr().cast(), size_of_val(&table[..]));
        tables.push(table);
        (span, extents)
    });
    let mut command = Command::new(call, input, output);
    (command.input_extents, command.output_extents) = (input_extents, output_extents);
    (command.place, command.in_place) = (place, choices.is_rare());
    if choices.is_rare() {
        command.share = Share { index: choices.number() as u16, of: choices.number() as u16 };
    }
    command
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut choices = Choices::new(input);
    let config = config(&mut choices);
    let (rank, ranks) = (config.rank(), config.ranks());
    let mut memory = vec![GUARD; 9 * (BUFFER_BYTES + GUARD_BYTES)];
    let mut arena = Arena { base: memory.as_mut_ptr(), buffers: Vec::new(), used: 0 };
    let (scratch, window) = (arena.take(config.scratch_bytes()), arena.take(BUFFER_BYTES));
    let (agreeable, fronts) = Default::default();
    let mut peers = Peers { choices, arena, window, agreeable, fronts, link: 0 };
    let mut tables = Vec::new();
    // SAFETY: the scratch is the engine's alone.
    let mut engine = unsafe { Engine::new(config, scratch) }.unwrap();
    'calls: for token in 0..3 {
        let command = command(&mut peers, ranks, &mut tables);
        let mut theirs = command.call;
        if theirs.collective.is_tagged() {
            (theirs.collective, theirs.root) = (Collective::Receive, rank);
        }
        peers.agreeable = Fingerprint::of(&theirs);
        // SAFETY: the arena and the tables outlive the engine.
        let _ = unsafe { engine.submit(token, &command, &mut peers) };
        for _ in 0..200 {
            match engine.poll(&mut peers) {
                Ok(true) => {}
                Ok(false) => break,
                Err(fault) => {
                    assert_one_line(&fault);
                    break 'calls;
                }
            }
        }
    }
    peers.arena.check_guards();
});
