//! One end of a TCP link with two lanes, whose peer writes anything and whose reads end anywhere.

#![no_main]

use std::collections::VecDeque;

use outrigger_core::lanes::failover::{Action, Cause, Reopen, Role, Sample};
use outrigger_core::link::{Geometry, LinkError, Outgoing, RemoteKey};
use outrigger_core::memory::View;
use outrigger_core::stream::{Inbox, Stream};
use outrigger_core::timing::{Nanos, STALL_CHECK_PERIOD};
use outrigger_core::wire::Header;
use outrigger_fuzz::arena::{Arena, SEGMENT_BYTES};
use outrigger_fuzz::{Choices, assert_one_line};

const LANES: usize = 2;

/// More than is copied when it is sent.
const LONG_BYTES: usize = 2 * SEGMENT_BYTES;

struct End<'a> {
    choices: Choices<'a>,
    arena: Arena,
    stream: Stream,
    unread: [VecDeque<u8>; LANES],
    now: Nanos,
    remote_keys: Vec<RemoteKey>,
    source: View,
}

impl End<'_> {
    /// A record's prefix with likely values, and as much payload as it says.
    fn record(&mut self) -> Vec<u8> {
        let choices = &mut self.choices;
        let (kind, len) = (choices.byte() % 5, choices.number() as u32);
        let remote_key = self.remote_keys.get(choices.number() as usize);
        let key =
            remote_key.map_or(0, |remote_key| bytemuck::pod_read_unaligned(&remote_key.token[..8]));
        let [number, offset, released, arrived] = [(); 4].map(|()| choices.number());
        let words = [number, key, offset, released, arrived, 0, 0, 0, 0, 0];
        let payload = vec![1; LONG_BYTES.min(len as usize)];
        [
            &[kind, offset as u8, key as u8, 0][..],
            &len.to_le_bytes(),
            bytemuck::cast_slice(&words),
            &payload,
        ]
        .concat()
    }

    fn read(&mut self, lane: usize) -> Result<(), LinkError> {
        let wire = &mut self.unread[lane];
        let (most, mut read) = (1 + self.choices.number() as usize % 1024, 0);
        let pieces = self.stream.inbox.pieces(lane)?;
        self.arena.check(pieces[0]);
        for piece in pieces {
            for (at, byte) in wire.drain(..wire.len().min(piece.len()).min(most - read)).enumerate()
            {
                // SAFETY: the inbox has asked for this piece to be written.
                unsafe { piece.address.add(at).write(byte) };
                read += 1;
            }
        }
        self.stream.on_read(lane, read, self.now)
    }

    fn send(&mut self) -> Result<(), LinkError> {
        let payload = self.source.part(0, self.choices.number()).unwrap_or(self.source);
        // SAFETY: the arena outlives the outbox.
        unsafe { self.stream.send(&Outgoing::whole(&Header::default(), payload), self.now) }
            .map(drop)
    }

    /// Moves the clock on, perhaps breaks `lane`, and does what failover then asks.
    fn run_failover(&mut self, lane: usize) -> Result<(), LinkError> {
        self.now += STALL_CHECK_PERIOD;
        if self.choices.byte() % 2 == 0 {
            self.stream.failover.on_fault(lane, Cause::Reset);
        }
        while let Some(action) = self.stream.poll_failover(self.now) {
            match action {
                Action::Close { connection, .. } => self.stream.on_close(connection),
                Action::Reopen { connection, .. } => self.stream.on_open(connection, self.now),
                Action::Check { .. } => self.stream.failover.check(self.now, |_| Sample::default()),
                Action::Fail { .. } => return Err(LinkError::Closed),
                _ => {}
            }
        }
        Ok(())
    }

    fn take_turn(&mut self) -> Result<(), LinkError> {
        let choice = usize::from(self.choices.byte());
        let lane = choice % LANES;
        match choice / LANES % 9 {
            0 => {
                let record = self.record();
                self.unread[lane].extend(record);
            }
            1 => self.unread[lane].extend(self.choices.pod::<[u8; 8]>()),
            2 if self.stream.failover.is_up(lane) => self.read(lane)?,
            3 => self.send()?,
            4 => {
                self.stream.prepare_write(lane);
                let outbox = &mut self.stream.outbox;
                let asked: usize = outbox.pieces(lane).map(|piece| piece.len()).sum();
                outbox.advance(lane, asked.min(self.choices.number() as usize));
            }
            5 => {
                if let Some(frame) = self.stream.inbox.peek() {
                    frame.payload.inspect(|&at| self.arena.check(View::private(at, frame.len)));
                    self.stream.inbox.release();
                }
            }
            6 => {
                let window = self.arena.take(self.choices.number() as usize % (2 * LONG_BYTES));
                // SAFETY: the arena outlives the stream.
                self.remote_keys.extend(unsafe { self.stream.expose(window) });
            }
            7 => self
                .remote_keys
                .pop()
                .iter()
                .for_each(|remote_key| self.stream.inbox.remote_keys.revoke(remote_key)),
            _ => self.run_failover(lane)?,
        }
        Ok(())
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (geometry, mut arena) = (Geometry::new(LONG_BYTES as u32, 1).unwrap(), Arena::default());
    let (slots, source) = (arena.take(Inbox::slot_bytes(geometry)), arena.take(LONG_BYTES));
    let roles = [Role::two_way(0, Reopen::Listen), Role::two_way(1, Reopen::Connect)];
    let mut end = End {
        choices: Choices::new(input),
        arena,
        // SAFETY: the arena keeps the slots and the windows.
        stream: unsafe { Stream::new(geometry, &roles, 0, slots) },
        unread: Default::default(),
        now: 0,
        remote_keys: Vec::new(),
        source,
    };
    while !end.choices.is_spent() && end.take_turn().inspect_err(assert_one_line).is_ok() {}
    end.arena.check_guards();
});
