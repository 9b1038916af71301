//! The network as one engine sees it during one poll.

use outrigger_core::Rank;
use outrigger_core::engine::{Channel, Direction, Transport};
use outrigger_core::link::{
    Access, Grant, Incoming, Link, LinkError, Outgoing, Sent, Started, Ticket,
};
use outrigger_core::memory::{Span, View};
use outrigger_core::wire::Le64;

use crate::chance::Actor;
use crate::memory::{HOST, SHARED, address_of};
use crate::network::{Network, Staging};
use crate::pipe::{Medium, Pipe};

/// The engine's transport, and also the link that it last asked for.
pub struct Port<'a, 'job> {
    network: &'a mut Network<'job>,
    engine: usize,
    outbound: usize,
    pub may_refuse: bool,
    /// Whether the port refused something that it would now take.
    pub has_refused: bool,
    /// A rank that had stopped before the engine asked for a link to it.
    pub unreachable: Option<Rank>,
}

impl<'a, 'job> Port<'a, 'job> {
    pub fn new(network: &'a mut Network<'job>, engine: usize) -> Self {
        Self {
            network,
            engine,
            outbound: 0,
            may_refuse: true,
            has_refused: false,
            unreachable: None,
        }
    }

    fn refuses(&mut self, odds: u64) -> bool {
        let refuses = self.may_refuse && self.network.agenda.dice.one_in(odds);
        if refuses {
            self.network.agenda.count("refused post");
            self.has_refused = true;
        }
        refuses
    }

    fn open_pipe(&mut self, index: usize) -> Result<&mut Pipe, LinkError> {
        Some(&mut self.network.pipes[index]).filter(|pipe| !pipe.is_closed).ok_or(LinkError::Closed)
    }
}

// SAFETY: in the simulator's regions an offset is an address.
unsafe impl Transport for Port<'_, '_> {
    type Link = Self;

    fn link(&mut self, peer: Rank, channel: Channel) -> Option<&mut Self> {
        assert_ne!(peer, self.network.rank_of(self.engine), "a link to itself");
        if self.network.route(self.engine, peer, channel).is_none() {
            if self.network.has_stopped[peer as usize] {
                self.unreachable = Some(peer);
            } else if !self.refuses(2) {
                self.network.connect(self.engine, peer, channel);
            }
        }
        self.outbound = self.network.route(self.engine, peer, channel)?;
        Some(self)
    }

    fn address(&mut self, span: Span) -> Option<*mut u8> {
        (span.region == SHARED).then(|| address_of(span))
    }

    unsafe fn stage(&mut self, direction: Direction, host: Span, scratch: View) -> Started {
        assert!(host.region == HOST && host.len == scratch.span.len);
        assert!(scratch.len() <= self.network.job.geometry.segment_bytes());
        if self.refuses(16) {
            return Ok(None);
        }
        let (agenda, host) =
            (&mut self.network.agenda, View { span: host, address: address_of(host) });
        let (event, source, target) = match direction {
            Direction::Fetch => ("fetch", host, scratch),
            Direction::Store => ("store", scratch, host),
        };
        agenda.count(event);
        let ticket = agenda.dice.any();
        let mut staging = Staging { ticket, unmoved: Some((source, target.address)) };
        if agenda.dice.one_in(2) {
            staging.move_bytes();
        }
        self.network.stagings[self.engine].push(staging);
        agenda.wake(Actor::Stager(self.engine));
        Ok(Some(Ticket(ticket)))
    }

    fn is_staged(&mut self, _: Direction, ticket: Ticket) -> Result<bool, LinkError> {
        Ok(self.network.stagings[self.engine].iter().all(|staging| staging.ticket != ticket.0))
    }
}

// SAFETY: a slot is kept until its frame is released, and buffers last as long as the world.
unsafe impl Link for Port<'_, '_> {
    unsafe fn send(&mut self, frame: Outgoing<'_>) -> Result<Sent, LinkError> {
        assert!(frame.payload.len() <= self.network.job.geometry.segment_bytes());
        assert_ne!(frame.payload.span.region, HOST, "a daemon sent memory that it cannot address");
        self.open_pipe(self.outbound)?;
        if self.refuses(16) {
            return Ok(Sent::Refused);
        }
        Ok(self.network.pipes[self.outbound].send(frame, &mut self.network.agenda))
    }

    fn is_done(&mut self, ticket: Ticket) -> Result<bool, LinkError> {
        self.network.pipes[self.outbound].is_done(ticket)
    }

    fn peek(&mut self) -> Result<Option<Incoming>, LinkError> {
        self.network.pipes[self.outbound ^ 1].peek()
    }

    fn release(&mut self) -> Result<(), LinkError> {
        self.network.pipes[self.outbound ^ 1].release(&mut self.network.agenda)
    }

    unsafe fn expose(&mut self, window: View, _: Access) -> Result<Option<Grant>, LinkError> {
        assert_ne!(window.span.region, HOST, "a daemon exposed memory that it cannot address");
        let dice = &mut self.network.agenda.dice;
        let mut grant = Grant { len: Le64::new(window.span.len), token: [0; 48] };
        grant.token[..8].copy_from_slice(&dice.any().to_le_bytes());
        let is_full = dice.one_in(16);
        let pipe = self.open_pipe(self.outbound ^ 1)?;
        if is_full || (pipe.medium != Medium::Tcp && window.span.region != SHARED) {
            return Ok(None);
        }
        pipe.grants.push((grant, window));
        Ok(Some(grant))
    }

    fn revoke(&mut self, grant: &Grant) {
        let pipe = &mut self.network.pipes[self.outbound ^ 1];
        pipe.window(grant);
        pipe.grants.retain(|(open, _)| open != grant);
    }

    fn map(&mut self, grant: &Grant) -> Result<Option<View>, LinkError> {
        let pipe = self.open_pipe(self.outbound)?;
        Ok((pipe.medium == Medium::Mapped).then(|| pipe.window(grant)))
    }
}
