//! One direction of a link: the production lanes over a fake NIC.

use std::collections::VecDeque;

use outrigger_core::lanes::{Assignment, Receipt, Receiver, Sender};
use outrigger_core::link::{
    COPIED_BYTES, Grant, Incoming, LinkError, Outgoing, Route, Sent, Ticket,
};
use outrigger_core::memory::View;
use outrigger_core::wire::{FrameKind, Header};

use crate::chance::{Actor, Agenda};
use crate::memory::{POISON, SHARED};
use crate::scenario::Job;

/// Marks the ticket of a loan, which lasts until its frame is released and not just until it arrives.
const LOAN: u64 = 1 << 63;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    /// Shared buffers are lent, and written by the sender's own CPU.
    Mapped,
    /// The NIC writes shared buffers at any time between the post and the completion.
    Verbs,
    /// Any buffer can be a window, but a payload may use a slot all the same.
    Tcp,
}

#[derive(Clone, Default)]
struct Frame {
    header: Header,
    slot: Vec<u8>,
    /// The payload, while the NIC has yet to read it.
    unread: Option<View>,
    lent: Option<View>,
    /// The window that the NIC has yet to write, and where in it.
    unwritten: Option<(Grant, View)>,
    is_placed: bool,
}

/// What travels back to the sender.
enum Answer {
    Arrived(u64),
    Receipt(Receipt),
}

pub struct Pipe {
    pub medium: Medium,
    /// The windows that the receiver has open to the sender.
    pub grants: Vec<(Grant, View)>,
    pub is_closed: bool,
    /// This pipe, and the engines at its sending and receiving ends.
    actors: [Actor; 3],
    sender: Sender,
    receiver: Receiver<()>,
    /// By slot.
    frames: Vec<Frame>,
    lanes: Vec<VecDeque<u64>>,
    stalled_lane: Option<usize>,
    answers: VecDeque<Answer>,
}

impl Pipe {
    pub fn new(job: &Job, medium: Medium, actors: [Actor; 3]) -> Self {
        let lanes = if medium == Medium::Mapped { 1 } else { job.lanes };
        Self {
            medium,
            grants: Vec::new(),
            is_closed: false,
            actors,
            sender: Sender::new(job.geometry, lanes, 0),
            receiver: Receiver::new(job.geometry),
            frames: vec![Frame::default(); job.geometry.window()],
            lanes: vec![VecDeque::new(); lanes],
            stalled_lane: None,
            answers: VecDeque::new(),
        }
    }

    pub fn window(&self, grant: &Grant) -> View {
        self.grants.iter().find(|(open, _)| open == grant).expect("a revoked grant was used").1
    }

    pub fn send(&mut self, outgoing: Outgoing, agenda: &mut Agenda) -> Sent {
        let Some(Assignment { number, lane }) = self.sender.assign(&outgoing, agenda.now) else {
            return Sent::Refused;
        };
        let (payload, is_mapped) = (outgoing.payload, self.medium == Medium::Mapped);
        let (header, slot) = (*outgoing.header, vec![POISON; payload.len()]);
        let mut frame = Frame { header, slot, unread: Some(payload), ..Frame::default() };
        let mut sent = if is_mapped { Sent::Copied } else { Sent::Reading(Ticket(number)) };
        match outgoing.route {
            Route::Written => {
                assert!(is_mapped, "only a mapped peer can have been written");
                agenda.count("fused write");
                (frame.unread, frame.is_placed) = (None, true);
            }
            Route::Put { grant, offset }
                if self.medium != Medium::Tcp || !agenda.dice.one_in(8) =>
            {
                agenda.count("put");
                let target = self.window(grant).part(offset, payload.span.len);
                frame.unwritten = Some((*grant, target.expect("a put outside its window")));
                frame.is_placed = true;
            }
            Route::Lend if is_mapped && payload.span.region == SHARED && !payload.is_empty() => {
                agenda.count("loan");
                (frame.unread, frame.lent) = (None, Some(payload));
                sent = Sent::Lent(Ticket(LOAN | number));
            }
            _ if payload.len() <= COPIED_BYTES => sent = Sent::Copied,
            _ => {}
        }
        self.frames[self.sender.slot(number)] = frame;
        if sent == Sent::Copied || agenda.dice.one_in(4) {
            self.move_payload(number);
        }
        self.lanes[lane].push_back(number);
        agenda.wake(self.actors[0]);
        sent
    }

    pub fn is_done(&self, Ticket(ticket): Ticket) -> Result<bool, LinkError> {
        let is_done = match ticket.checked_sub(LOAN) {
            Some(number) => number < self.receiver.next_number(),
            None => self.sender.has_arrived(ticket),
        };
        let is_hopeless = !is_done && self.is_closed && self.answers.is_empty();
        if is_hopeless { Err(LinkError::Closed) } else { Ok(is_done) }
    }

    pub fn peek(&self) -> Result<Option<Incoming>, LinkError> {
        let Some(frame) = self.front() else {
            return if self.is_closed { Err(LinkError::Closed) } else { Ok(None) };
        };
        let payload = frame.lent.map_or(frame.slot.as_ptr(), |lent| lent.address.cast_const());
        let (header, len) = (frame.header, frame.slot.len());
        Ok(Some(Incoming { header, len, payload: (!frame.is_placed).then_some(payload) }))
    }

    pub fn release(&mut self, agenda: &mut Agenda) -> Result<(), LinkError> {
        if self.front().expect("there is no frame to release").lent.is_some() && self.is_closed {
            return Err(LinkError::Closed);
        }
        self.frames[self.receiver.slot(self.receiver.next_number())].slot.fill(POISON);
        self.receiver.release();
        self.return_credit(agenda);
        Ok(())
    }

    /// Whether closing it now would lose nothing.
    pub fn is_drained(&self) -> bool {
        self.is_closed || self.sender.all_arrived()
    }

    pub fn close(&mut self, agenda: &mut Agenda) {
        self.is_closed = true;
        self.lanes.iter_mut().for_each(VecDeque::clear);
        self.actors.into_iter().for_each(|actor| agenda.wake(actor));
    }

    /// After a job that went well, only announcements to a rank that has left may remain.
    pub fn check_all_is_returned(&mut self) {
        assert!(self.grants.is_empty(), "a grant of {:?} was not revoked", self.actors[2]);
        while let Some(frame) = self.front() {
            assert_eq!(frame.header.kind, FrameKind::Announce as u8, "a slot was not released");
            self.receiver.release();
        }
    }

    /// Moves one frame forward or one answer back, or has a lane stall or fail over.
    pub fn take_turn(&mut self, agenda: &mut Agenda) {
        let lane = agenda.dice.index(self.lanes.len());
        if agenda.dice.one_in(2) && !self.answers.is_empty() {
            self.answer(agenda);
        } else if self.stalled_lane == Some(lane) {
            if agenda.dice.one_in(4) {
                self.fail_over(lane, agenda);
            }
        } else if let Some(number) = self.lanes[lane].pop_front() {
            self.receiver.claim(number).unwrap();
            self.move_payload(number);
            if self.lanes.len() > 1 && self.stalled_lane.is_none() && agenda.dice.one_in(30) {
                // The frame is cut short, and will be sent again.
                self.lanes[lane].push_front(number);
                self.stalled_lane = Some(lane);
            } else {
                self.arrive(number, agenda);
            }
        }
        if !self.answers.is_empty() || self.lanes.iter().any(|lane| !lane.is_empty()) {
            agenda.wake(self.actors[0]);
        }
    }

    fn front(&self) -> Option<&Frame> {
        self.receiver.peek().map(|()| &self.frames[self.receiver.slot(self.receiver.next_number())])
    }

    fn move_payload(&mut self, number: u64) {
        let frame = &mut self.frames[self.sender.slot(number)];
        let Some(source) = frame.unread.take() else { return };
        let target = frame.unwritten.map_or(frame.slot.as_mut_ptr(), |(_, place)| place.address);
        // SAFETY: the target is as long as the source, and both last as long as the world.
        unsafe { target.copy_from(source.address, source.len()) };
        if let Some((grant, _)) = frame.unwritten.take() {
            self.window(&grant);
        }
    }

    fn arrive(&mut self, number: u64, agenda: &mut Agenda) {
        if self.lanes.iter().flatten().any(|&other| other < number) {
            agenda.count("reordering");
        }
        self.receiver.arrive(number, ());
        self.answers.push_back(Answer::Arrived(number));
        self.return_credit(agenda);
        agenda.wake(self.actors[2]);
    }

    /// On a network, credits come back only when the lanes say that they must.
    fn return_credit(&mut self, agenda: &mut Agenda) {
        if self.medium == Medium::Mapped || self.receiver.owes_credit() {
            self.answers.push_back(Answer::Receipt(self.receiver.receipt()));
            agenda.wake(self.actors[0]);
        }
    }

    fn answer(&mut self, agenda: &mut Agenda) {
        match self.answers.remove(agenda.dice.index(self.answers.len())).unwrap() {
            Answer::Arrived(number) => self.sender.mark_arrived(number, agenda.now),
            Answer::Receipt(receipt) => {
                self.sender.acknowledge(&receipt, agenda.now).unwrap();
            }
        }
        agenda.wake(self.actors[1]);
    }

    fn fail_over(&mut self, lane: usize, agenda: &mut Agenda) {
        let Some(&cut_short) = self.lanes[lane].front() else { return };
        agenda.count("failover");
        self.sender.close_lane(lane);
        self.lanes[lane].clear();
        self.receiver.abandon(cut_short);
        self.sender.acknowledge(&self.receiver.receipt(), agenda.now).unwrap();
        while let Some(heir) = self.sender.reassign(lane, agenda.now) {
            self.lanes[heir.lane].push_back(heir.number);
        }
        self.sender.open_lane(lane);
        self.stalled_lane = None;
        agenda.wake(self.actors[1]);
    }
}
