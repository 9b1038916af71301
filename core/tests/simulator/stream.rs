//! A TCP link: the production framing and failover, over connections that move any number of bytes
//! at a time.

use outrigger_core::lanes::failover::{Action, Reopen, Role, Sample};
use outrigger_core::link::{Access, Incoming, LinkError, Outgoing, RemoteKey, Sent, Ticket};
use outrigger_core::memory::{RegionId, View};
use outrigger_core::stream::{self, Inbox};
use outrigger_core::timing::Nanos;

use crate::chance::{Actor, Agenda};
use crate::memory::Memory;
use crate::paths::Paths;
use crate::scenario::Job;
use crate::wire::{Medium, Wire};

/// The end that listens when a connection is reopened.
const LISTENER: usize = 1;

#[derive(Clone, Default)]
struct Socket {
    /// What the other end has written and this one has not read.
    unread: Vec<u8>,
    /// When the peer's kernel last acknowledged a write.
    answered_at: Nanos,
    /// The generation in which it is being reopened.
    opening: Option<u64>,
    /// The generation of the last hello that has come.
    hello: Option<u64>,
}

struct End {
    stream: stream::Stream,
    /// By lane.
    sockets: Vec<Socket>,
    open_windows: usize,
    _slots: Memory,
}

pub struct Stream {
    ends: [End; 2],
    paths: Paths,
    is_closed: bool,
    /// This wire, and the nodes at its ends.
    actors: [Actor; 3],
}

/// How much of `asked` bytes a system call takes.
fn part_of(asked: usize, agenda: &mut Agenda) -> usize {
    let most = agenda.dice.pick(&[8, asked, 0, 0, 0, 0]).min(asked);
    if most == 0 { asked } else { 1 + agenda.dice.index(most) }
}

impl End {
    fn new(job: &Job, reopen: Reopen) -> Self {
        let slots = Memory::new(Inbox::slot_bytes(job.link_geometry()) as u64, RegionId::PRIVATE);
        let roles = Vec::from_iter((0..job.lanes).map(|lane| Role::two_way(lane, reopen)));
        Self {
            // SAFETY: the slots are kept beside it, and buffers last as long as the world.
            stream: unsafe { stream::Stream::new(job.link_geometry(), &roles, 0, slots.view()) },
            sockets: vec![Socket::default(); job.lanes],
            open_windows: 0,
            _slots: slots,
        }
    }

    /// Adds some of what waits for `lane` to `wire`. Returns whether that finished a source.
    fn write(&mut self, lane: usize, wire: &mut Vec<u8>, agenda: &mut Agenda) -> bool {
        let before = wire.len();
        self.stream.prepare_write(lane);
        for piece in self.stream.outbox.pieces(lane).filter(|piece| !piece.is_empty()) {
            // SAFETY: it is the link's own, or part of a buffer that lasts as long as the world.
            wire.extend(unsafe { std::slice::from_raw_parts(piece.address, piece.len()) });
        }
        let (asked, taken) = (wire.len() - before, part_of(wire.len() - before, agenda));
        if taken < asked {
            agenda.count("short write");
        }
        wire.truncate(before + taken);
        self.stream.outbox.advance(lane, taken)
    }

    fn read(&mut self, lane: usize, now: Nanos, agenda: &mut Agenda) {
        let unread = &mut self.sockets[lane].unread;
        let (most, mut taken) = (part_of(unread.len(), agenda), 0);
        if most < unread.len() {
            agenda.count("short read");
        }
        for piece in self.stream.inbox.pieces(lane).unwrap() {
            let part = &unread[taken..most.min(taken + piece.len())];
            // SAFETY: the inbox has asked for this piece to be written.
            unsafe { piece.address.copy_from(part.as_ptr(), part.len()) };
            taken += part.len();
        }
        unread.drain(..taken);
        self.stream.on_read(lane, taken, now).unwrap();
    }

    /// Whether it is in the middle of a failover, or has bytes to take in.
    fn is_busy(&self) -> bool {
        let is_busy = |(lane, socket): (usize, &Socket)| {
            !socket.unread.is_empty() || self.stream.failover.is_closing(lane)
        };
        self.stream.outbox.pending() != 0 || self.sockets.iter().enumerate().any(is_busy)
    }
}

impl Stream {
    pub fn new(job: &Job, actors: [Actor; 3]) -> Self {
        let ends = [Reopen::Connect, Reopen::Listen].map(|reopen| End::new(job, reopen));
        Self { ends, paths: Paths::new(job.lanes), is_closed: false, actors }
    }

    fn run_failover(&mut self, end: usize, agenda: &mut Agenda) {
        let ([ours, theirs], now) =
            (self.ends.get_disjoint_mut([end, 1 - end]).unwrap(), self.paths.now);
        while ours.stream.failover.deadline().is_some_and(|deadline| now >= deadline) {
            let sent = |end: &End| {
                (0..end.sockets.len()).map(|it| end.stream.outbox.sent_bytes(it)).sum::<u64>()
            };
            let (before, action) = (sent(ours), ours.stream.poll_failover(now));
            if sent(ours) > before {
                agenda.count("resent bytes");
            }
            let Some(action) = action else { break };
            self.paths.judge(action, agenda);
            match action {
                Action::Close { connection, .. } => {
                    ours.sockets[connection].opening = None;
                    ours.stream.on_close(connection);
                    agenda.wake(self.actors[1 + end]);
                }
                Action::Down { connection, .. } => ours.sockets[connection].unread.clear(),
                Action::Reopen { connection, generation, .. } => {
                    ours.sockets[connection].opening = Some(generation);
                    if end == LISTENER {
                        ours.stream.failover.on_listening(connection, 1);
                    }
                }
                Action::Check { .. } => {
                    for (lane, (socket, peer)) in
                        ours.sockets.iter_mut().zip(&mut theirs.sockets).enumerate()
                    {
                        let awaited = if end == LISTENER { socket.hello } else { peer.opening };
                        if socket.opening.is_some()
                            && socket.opening == awaited
                            && self.paths.works(lane)
                        {
                            agenda.count("lane reopened");
                            peer.hello = socket.opening.take();
                            ours.stream.on_open(lane, now);
                        }
                    }
                    ours.stream.failover.check(now, |lane| {
                        let is_busy = !theirs.sockets[lane].unread.is_empty();
                        let is_silent = is_busy && !self.paths.works(lane);
                        Sample {
                            is_busy,
                            is_silent,
                            answered_at: Some(ours.sockets[lane].answered_at),
                        }
                    });
                }
                _ => unreachable!("the stream carries out {action:?} by itself"),
            }
        }
        ours.stream.queue_ack(ours.stream.outbox.pending());
    }

    /// The reads and writes that could move bytes, each with its end and lane.
    fn possible_calls(&self) -> Vec<(usize, usize, Access)> {
        let mut calls = Vec::new();
        for (end, End { stream, sockets, .. }) in self.ends.iter().enumerate() {
            for lane in outrigger_core::lanes::members(stream.failover.working()) {
                let can_read = !sockets[lane].unread.is_empty() && self.paths.works(lane);
                let can_write = stream.outbox.pending() >> lane & 1 == 1;
                calls.extend(can_read.then_some((end, lane, Access::Read)));
                calls.extend(can_write.then_some((end, lane, Access::Write)));
            }
        }
        calls
    }
}

impl Wire for Stream {
    fn medium(&self) -> Medium {
        Medium::Tcp
    }

    fn send(
        &mut self,
        end: usize,
        frame: Outgoing,
        agenda: &mut Agenda,
    ) -> Result<Sent, LinkError> {
        // SAFETY: the engine vouches for the payload.
        let sent = unsafe { self.ends[end].stream.send(&frame, self.paths.now) }.unwrap();
        agenda.wake(self.actors[0]);
        Ok(sent)
    }

    fn is_done(&self, end: usize, ticket: Ticket) -> Result<bool, LinkError> {
        let is_done = self.ends[end].stream.outbox.is_done(ticket);
        if !is_done && self.is_closed { Err(LinkError::Closed) } else { Ok(is_done) }
    }

    fn withdraw(&mut self, end: usize, ticket: Ticket) -> bool {
        self.ends[end].stream.outbox.withdraw(ticket)
    }

    fn peek(&self, end: usize) -> Result<Option<Incoming>, LinkError> {
        let frame = self.ends[end].stream.inbox.peek();
        if frame.is_none() && self.is_closed { Err(LinkError::Closed) } else { Ok(frame) }
    }

    fn release(&mut self, end: usize, agenda: &mut Agenda) -> Result<(), LinkError> {
        let inbox = &mut self.ends[end].stream.inbox;
        let frame = inbox.peek().expect("there is no frame to release");
        if let Some(slot) = frame.payload {
            // SAFETY: the slot is the simulator's own memory, and holds that many bytes.
            unsafe { slot.cast_mut().write_bytes(crate::memory::POISON, frame.len) };
        }
        inbox.release();
        if inbox.owes_ack() {
            agenda.wake(self.actors[0]);
        }
        Ok(())
    }

    fn expose(
        &mut self,
        end: usize,
        window: View,
        access: Access,
        _: &mut Agenda,
    ) -> Option<RemoteKey> {
        let End { stream, open_windows, .. } = &mut self.ends[end];
        // SAFETY: the engine vouches for the window.
        let remote_key = (access == Access::Write).then(|| unsafe { stream.expose(window) })??;
        *open_windows += 1;
        Some(remote_key)
    }

    fn revoke(&mut self, end: usize, remote_key: &RemoteKey) {
        self.ends[end].stream.inbox.remote_keys.revoke(remote_key);
        self.ends[end].open_windows -= 1;
    }

    fn retract(&mut self, end: usize, remote_key: &RemoteKey) -> bool {
        self.ends[end].stream.inbox.retract(remote_key);
        true
    }

    fn take_turn(&mut self, agenda: &mut Agenda) {
        if self.is_closed {
            return;
        }
        self.paths.take_turn(self.ends.each_mut().map(|end| &mut end.stream.failover), agenda);
        (0..2).for_each(|end| self.run_failover(end, agenda));
        if !self.ends.iter().any(End::is_busy) {
            // A rank that has finished waits for this.
            return self.actors[1..].iter().for_each(|&node| agenda.wake(node));
        }
        agenda.wake(self.actors[0]);
        let (calls, now) = (self.possible_calls(), self.paths.now);
        if calls.is_empty() {
            return;
        }
        let (end, lane, access) = agenda.dice.pick(&calls);
        let [ours, theirs] = self.ends.get_disjoint_mut([end, 1 - end]).unwrap();
        if access == Access::Read {
            if theirs.stream.failover.is_closing(lane) {
                agenda.count("late bytes");
            }
            ours.read(lane, now, agenda);
        } else {
            if self.paths.works(lane) {
                ours.sockets[lane].answered_at = now;
            }
            ours.stream.failover.on_send(now);
            if !ours.write(lane, &mut theirs.sockets[lane].unread, agenda) {
                return;
            }
        }
        agenda.wake(self.actors[1 + end]);
    }

    fn is_drained(&self, end: usize) -> bool {
        let is_busy = self.ends[end].stream.inbox.owes_ack() || self.ends.iter().any(End::is_busy);
        self.is_closed || !is_busy
    }

    fn close(&mut self, agenda: &mut Agenda) {
        self.is_closed = true;
        self.actors.into_iter().for_each(|actor| agenda.wake(actor));
    }

    fn is_closed(&self) -> bool {
        self.is_closed
    }

    fn has_open_windows(&self) -> bool {
        self.ends.iter().any(|end| end.open_windows > 0)
    }
}
