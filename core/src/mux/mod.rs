//! Shares one link among communicators.
//!
//! Each communicator has up to two *channels* on a link, one for collectives and one for sends and
//! receives. To its engine a channel is a link of its own: it is ordered, has its own credit, and
//! can end by itself. An engine reads its frames where they lie in the link. Only a frame that
//! holds up another channel is copied out, to its own channel's queue of *unexpected* frames, so a
//! stalled communicator blocks no other.
//!
//! ```text
//! A                                          B
//! |-- Open: communicator, channel number --->| each end sends one, and then puts its number
//! |<------------------ Open -----------------| in the header of every frame
//! |------------ the engine's frames -------->| each uses one credit
//! |<----------- the engine's frames ---------| and returns the credit of the frames taken
//! |<----------------- Credit ----------------| if half the credit is owed and no frame goes back
//! |------------------ Close ---------------->| each end's last frame, which also confirms
//! |<----------------- Close -----------------| that it has let go of the other's memory
//! ```
//!
//! Credit bounds the unexpected frames of one channel, but a link may have thousands of channels.
//! So only two at a time may send a collective's large frames unasked. Any other first sends a
//! request to send (RTS), and gets its clear-to-send (CTS) once the peer has begun the same call.

mod channel;
mod closing;
mod control;
mod receive;
mod send;
mod short;
#[cfg(test)]
mod tests;
mod unexpected;

use alloc::collections::{BTreeMap, VecDeque};
use alloc::vec::Vec;

use hashbrown::HashMap;
use slab::Slab;

pub use self::receive::Eviction;

use self::channel::ChannelState;
use self::unexpected::Buffers;
use crate::engine::Channel;
use crate::link::{Geometry, LinkError, RemoteKey, Ticket};

type Result<T> = core::result::Result<T, LinkError>;

/// One process's name for a communicator. It is never used twice, and each rank has its own.
pub type CommunicatorId = u64;

/// A communicator as this end names it, and as the peer does.
type Names = (CommunicatorId, CommunicatorId);

/// Names a channel at one end of a link.
pub type ChannelId = u16;

/// A payload up to this size needs no clear-to-send, and is cheap to copy out of the link.
const EAGER_BYTES: usize = 4 << 10;

/// How many channels may have larger frames on their way that the peer has not asked for.
const EAGER_CHANNELS: usize = 2;

/// More than a link can have unfinished: the most credits, and its one-sided transfers.
const KEPT_TICKETS: usize = 256;

/// Twice what one collective opens, so that the table is not grown by a call that is only slower.
const KEPT_REMOTE_KEYS: usize = 160;

/// What a link's owner must act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The peer opened a channel. If the communicator has ended, [close](Mux::close) it.
    Opened(CommunicatorId),
    /// The peer waits to be [cleared](Mux::clear) for a call.
    Requested(CommunicatorId),
    /// The communicator's engine has something new to find.
    Ready(CommunicatorId),
}

/// One end of a link's channels. Every method must be given the same link.
#[derive(Default)]
pub struct Mux {
    channels: Slab<ChannelState>,
    by_communicator: BTreeMap<(CommunicatorId, Channel), ChannelId>,
    /// This end's id for each of the peer's.
    by_peer: Vec<Option<ChannelId>>,
    /// The channels that have control frames to send.
    owing: VecDeque<ChannelId>,
    events: Vec<(Event, ChannelId)>,
    /// The credit that the frame at the link's head returns.
    head_credit: u8,
    taken: u64,
    taken_when_unblocked: u64,
    is_blocked: bool,
    /// Each with its count of frames at the last large one that it sent unasked.
    eager: heapless::Vec<(ChannelId, u64), EAGER_CHANNELS>,
    /// The latest operations that use a caller's memory, among which are all that are unfinished.
    tickets: Vec<(ChannelId, Ticket)>,
    /// The windows that this end has opened, and how often each.
    remote_keys: HashMap<(ChannelId, RemoteKey), usize>,
    buffers: Buffers,
    failure: Option<LinkError>,
}

impl Mux {
    /// The channel of a communicator whose engines have `geometry`. It is opened unless either end
    /// has done so. A communicator can have only one peer on a link.
    pub fn open(&mut self, names: Names, kind: Channel, geometry: Geometry) -> Result<ChannelId> {
        let id = self.find_or_add(names, kind, 2 * geometry.window() as u16)?;
        self.buffers.claim(&mut self.channels[id.into()].unexpected);
        Ok(id)
    }

    pub fn has(&self, communicator: CommunicatorId, kind: Channel) -> bool {
        self.by_communicator.contains_key(&(communicator, kind))
    }

    /// How many channels are open, or waiting for the peer to close them too.
    pub fn channels(&self) -> usize {
        self.by_communicator.len()
    }

    /// Whether the owner has something to do: an event, a control frame to [flush](Mux::flush), or
    /// a blocked channel to [look](Mux::look) after.
    #[inline]
    pub fn needs_attention(&self) -> bool {
        self.is_blocked || !self.events.is_empty() || !self.owing.is_empty()
    }

    /// Whether some channel waits for a frame or a credit that lies behind the link's head.
    pub fn is_blocked(&self) -> bool {
        self.is_blocked
    }

    pub fn taken(&self) -> u64 {
        self.taken
    }

    /// Why the link can do no more, once an operation has found that.
    pub fn failure(&self) -> Option<LinkError> {
        self.failure
    }

    pub fn take_event(&mut self) -> Option<Event> {
        let (event, id) = self.events.pop()?;
        if let (Event::Ready(_), Some(channel)) = (event, self.channels.get_mut(id.into())) {
            channel.is_reported = false;
        }
        Some(event)
    }

    fn find_or_add(&mut self, names: Names, kind: Channel, credits: u16) -> Result<ChannelId> {
        let (ours, theirs) = names;
        if let Some(&id) = self.by_communicator.get(&(ours, kind)) {
            // Their frames would be mixed up.
            return if self.channel(id)?.theirs == theirs { Ok(id) } else { Err(TWO_PEERS) };
        }
        let id = ChannelId::try_from(self.channels.vacant_key()).map_err(|_| TOO_MANY)?;
        let channel = ChannelState { ours, theirs, kind, credits, ..ChannelState::default() };
        self.channels.insert(channel);
        self.by_communicator.insert((ours, kind), id);
        self.owe(id, control::OPEN);
        Ok(id)
    }

    /// An id is only given out, or looked up, while its channel exists.
    #[inline(always)]
    fn channel(&mut self, id: ChannelId) -> Result<&mut ChannelState> {
        self.channels.get_mut(id.into()).ok_or(LinkError::Closed)
    }

    /// Has the owner poll the channel's engine.
    fn report(&mut self, id: ChannelId) {
        if let Ok(channel) = self.channel(id)
            && !core::mem::replace(&mut channel.is_reported, true)
        {
            let event = Event::Ready(channel.ours);
            self.events.push((event, id));
        }
    }

    /// Keeps an error that ends the link, and has every engine find it.
    #[cold]
    fn fail(&mut self, error: LinkError) -> LinkError {
        if error != LinkError::Withdrawn && self.failure.is_none() {
            self.failure = Some(error);
            self.owing.clear();
            (0..self.channels.capacity()).for_each(|id| self.report(id as ChannelId));
        }
        error
    }
}

const OVERDRAWN: LinkError = LinkError::Protocol("it sent more than it has credit for");
const TWO_PEERS: LinkError = LinkError::Protocol("two ranks of a communicator share one link");
const TOO_MANY: LinkError =
    LinkError::Protocol("two processes have more than 32,768 communicators in common");
