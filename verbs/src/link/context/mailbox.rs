//! Where completions wait for their link, and the list of links that have any.

use std::collections::VecDeque;
use std::mem;

use outrigger_core::link::LinkError;
use slab::Slab;

use super::Payload;
use crate::link::format::{ControlMessage, Envelope};
use crate::objects::Fault;

/// Far more than the completions of a link's own requests and the control messages that they can cause.
const MOST_EVENTS: usize = 1 << 13;

/// One completion, with what it brought. A frame's length agrees with its envelope, and `number` is
/// the low bits of its number.
#[derive(Debug)]
pub enum Event {
    Sent {
        id: u64,
        outcome: Result<(), Fault>,
    },
    Frame {
        lane: u8,
        number: u32,
        envelope: Envelope,
        payload: Payload,
    },
    Control(ControlMessage),
    ReceiveFailed {
        lane: u8,
        fault: Fault,
    },
    /// No completion: one of the link's devices has failed, or a port of it has gone down.
    DeviceFault,
}

impl Event {
    /// Room for a frame each way for each of `credits`, and the acknowledgements for them.
    pub fn buffer(credits: usize) -> Vec<Self> {
        Vec::with_capacity(4 * credits)
    }
}

#[derive(Debug, Default)]
struct Mailbox {
    id: Option<u32>,
    events: Vec<Event>,
    /// How many of the events are frames, and how many can be.
    frames: usize,
    credits: usize,
    failure: Option<LinkError>,
    is_ready: bool,
    is_listed: bool,
}

/// The mailboxes of a context. A link is known by the index of its own.
#[derive(Debug, Default)]
pub(super) struct Mailboxes {
    all: Slab<Mailbox>,
    /// Each link that has become ready, once. Some may have collected their events since.
    ready: VecDeque<usize>,
}

impl Mailboxes {
    pub(super) fn open(&mut self, credits: usize) -> usize {
        self.ready.reserve(self.all.len() + 1 - self.ready.len());
        self.all.insert(Mailbox { events: Event::buffer(credits), credits, ..Mailbox::default() })
    }

    /// Returns the events that its link never collected.
    pub(super) fn close(&mut self, link: usize) -> Vec<Event> {
        self.ready.retain(|&other| other != link);
        self.all.remove(link).events
    }

    /// Also lists the link, since events that came before it had an id were reported to nobody.
    pub(super) fn set_id(&mut self, link: usize, id: u32) {
        self.all[link].id = Some(id);
        self.wake(link);
    }

    /// Whether there is room for what the peer has sent. If not, the link fails.
    #[inline]
    pub(super) fn admits(&mut self, link: usize, is_frame: bool) -> bool {
        let mailbox = &mut self.all[link];
        mailbox.frames += usize::from(is_frame);
        let has_room = mailbox.frames <= mailbox.credits && mailbox.events.len() < MOST_EVENTS;
        if !has_room {
            self.fail(link, LinkError::Protocol("it sends without credit"));
        }
        has_room
    }

    #[inline]
    pub(super) fn deliver(&mut self, link: usize, event: Event) {
        self.all[link].events.push(event);
        self.wake(link);
    }

    #[cold]
    pub(super) fn fail(&mut self, link: usize, error: LinkError) {
        if self.all[link].failure.is_none() {
            self.all[link].failure = Some(error);
            self.wake(link);
        }
    }

    #[inline]
    pub(super) fn wake(&mut self, link: usize) {
        self.all[link].is_ready = true;
        if !mem::replace(&mut self.all[link].is_listed, true) {
            self.ready.push_back(link);
        }
    }

    /// Swaps the link's events into `empty`. Returns whether it was ready.
    #[inline]
    pub(super) fn collect(
        &mut self,
        link: usize,
        empty: &mut Vec<Event>,
    ) -> Result<bool, LinkError> {
        let mailbox = &mut self.all[link];
        mem::swap(&mut mailbox.events, empty);
        mailbox.frames = 0;
        let was_ready = mem::take(&mut mailbox.is_ready);
        mailbox.failure.map_or(Ok(was_ready), Err)
    }

    #[inline]
    pub(super) fn listed(&self) -> usize {
        self.ready.len()
    }

    /// Takes a link off the list, and returns its id if it is still ready.
    #[inline]
    pub(super) fn next_ready(&mut self) -> Option<u32> {
        let mailbox = &mut self.all[self.ready.pop_front()?];
        mailbox.is_listed = false;
        mailbox.id.filter(|_| mailbox.is_ready)
    }
}
