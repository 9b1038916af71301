//! Decides which calls the DPU runs, and hands them over.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use outrigger_core::call::Call;
use outrigger_core::engine::{Command, Engine, Token};
use outrigger_core::link::{Geometry, LinkError};
use outrigger_core::mux::CommunicatorId;
use outrigger_core::offload::{self, Bridge};
use outrigger_fabric::connect::EndpointAddress;
use outrigger_fabric::endpoint::Links;
use outrigger_fabric::job::Group;
use outrigger_fabric::timeouts::{BRIEF_POLL, DAEMON_STATUS};

use super::Session;
use crate::{Error, ErrorKind, Result};

/// A call this small is over before a sleep and a wake-up would be.
const QUICK_BYTES: u64 = 64 << 10;

/// The daemons of a communicator's ranks.
pub struct Daemons {
    pub session: Arc<Session>,
    /// Every rank's session.
    pub addresses: Vec<Arc<EndpointAddress>>,
    /// How many workers each gives the communicator.
    pub workers: u32,
}

pub struct Client {
    pub session: Arc<Session>,
    id: CommunicatorId,
    rank: u32,
    threshold_bytes: u64,
    ranks: u64,
    pub calls: offload::Client,
    last_bytes: u64,
    /// How many calls it has handed over, and the bytes in the longer buffer of each.
    pub offloaded: (u64, u64),
}

impl Client {
    pub fn new(
        daemons: &Daemons,
        group: &Group,
        geometry: Geometry,
        threshold_bytes: u64,
        links: &mut Links<'_>,
    ) -> Self {
        let (session, workers) = (Arc::clone(&daemons.session), daemons.workers as usize);
        // The daemon learns of the communicator's end by these channels, so they must exist.
        (0..workers).for_each(|worker| _ = links.offload_link(worker));
        let (id, rank, connection) = (group.id(), group.rank(), Arc::clone(&session.connection));
        group.set_daemon_check(Box::new(move || {
            let (name, answer) =
                (connection.name(rank), Arc::clone(&connection).query(id, DAEMON_STATUS));
            Box::pin(async move { answer.await.is_none().then_some(name) })
        }));
        let (calls, ranks) = (offload::Client::new(geometry, workers, links), group.size().into());
        Self { session, id, rank, threshold_bytes, ranks, calls, last_bytes: 0, offloaded: (0, 0) }
    }

    /// The daemon, as messages name it.
    pub fn name(&self) -> String {
        self.session.connection.name(self.rank)
    }

    /// Whether the daemon has reached its neighbours, if it was asked to.
    pub fn is_ready(&self) -> bool {
        self.session.is_ready(self.id)
    }

    /// Whether the DPU should run `call`. It goes by what all ranks share, so an uneven call, whose
    /// size they do not share, always qualifies.
    #[inline]
    pub fn wants(&self, call: &Call) -> bool {
        self.weight(call) >= self.threshold_bytes
    }

    fn weight(&self, call: &Call) -> u64 {
        let collective = call.collective;
        let has_blocks = collective.has_input_blocks() || collective.has_output_blocks();
        let blocks = if has_blocks { self.ranks } else { 1 };
        if collective.is_uneven() { u64::MAX } else { call.bytes().saturating_mul(blocks) }
    }

    /// # Safety
    ///
    /// As for [`offload::Client::submit`].
    pub unsafe fn submit(
        &mut self,
        token: Token,
        command: &Command,
        engine: &Engine,
        links: &mut Links<'_>,
    ) {
        self.last_bytes = self.weight(&command.call);
        let (calls, bytes) = self.offloaded;
        self.offloaded = (calls + 1, bytes.wrapping_add(command.input.len.max(command.output.len)));
        // SAFETY: the caller's promise is the same.
        unsafe { self.calls.submit(token, command, engine, links) };
    }

    /// Moves what it can, and returns whether anything moved.
    #[inline]
    pub fn poll(&mut self, links: &mut Links<'_>, complete: impl FnMut(Token)) -> Result<bool> {
        self.calls.poll(links, complete).map_err(|error| {
            let is_protocol = matches!(error, LinkError::Protocol(_));
            let kind = if is_protocol { ErrorKind::Protocol } else { ErrorKind::PeerLost };
            Error::new(kind, error)
                .during(format_args!("the link to {} failed", self.name()))
                .blaming([self.rank])
        })
    }

    /// How long the host should look for work before it sleeps.
    pub fn spin_time(&self) -> Duration {
        let is_quick = self.last_bytes <= QUICK_BYTES || self.calls.is_serving();
        if is_quick { BRIEF_POLL } else { Duration::ZERO }
    }

    /// Some call that the DPU has not finished, in words.
    pub fn stall(&self) -> Option<String> {
        Some(format!("{}, waiting for {}", self.calls.unfinished()?, self.name()))
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.session.forget(self.id);
    }
}
