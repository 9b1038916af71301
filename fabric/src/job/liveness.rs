//! Finds a host that has vanished: one that sends no reset, and whose kernel does not answer.
//!
//! A rank whose calls have stopped moving starts a round of pings, which every rank of the
//! communicator passes to its [neighbours](super::monitor). Nobody replies. The kernel's
//! acknowledgement is the answer, so a process that is only stopped or busy passes.
//!
//! ```text
//! a rank                    its neighbour's kernel
//!    ── Ping ──────────────────▶  the neighbour passes the round on
//!    ── a new connection ──────▶  again and again, while the ping is unacknowledged
//! ```
//!
//! TCP keepalive would do the same without calls. But it would end an idle job during an outage, or
//! any job whose control connection lay on one dead path of many.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outrigger_core::Rank;
use outrigger_core::mux::CommunicatorId;
use serde::{Deserialize, Serialize};

use super::Group;
use super::connections::Message;
use super::control::{Shared, State};
use super::notification::Events;
use crate::connect::PeerId;
use crate::connect::attempts::reach;
use crate::endpoint::Member;
use crate::task::{pause, pause_until};
use crate::timeouts::{host_check, host_silence, ping_interval};
use crate::{Error, ErrorKind};

/// `id` is the receiver's for the communicator.
#[derive(Serialize, Deserialize)]
pub struct Ping {
    id: CommunicatorId,
    round: u64,
}

/// The last round that a rank has passed on, and when.
pub type LastRound = Option<(u64, Instant)>;

/// The peers whose acknowledgement a task is waiting for, each with its rank in the communicators
/// that have pinged it.
pub type Watched = HashMap<PeerId, HashMap<CommunicatorId, Rank>>;

impl Group {
    /// How often a rank whose calls do not move is to call [`Group::ping_hosts`].
    pub fn ping_interval(&self) -> Duration {
        ping_interval(self.membership.identity.settings.host_timeout)
    }

    /// Has the ranks check each other's hosts. One that stays silent fails the communicator.
    pub fn ping_hosts(&self) {
        let (shared, own) = (&self.control.shared, self.control.address());
        let is_on_one_host = self.members().iter().all(|it| it.address.is_local_to(own));
        if is_on_one_host || shared.tasks.is_inherited() {
            return;
        }
        shared.with(|state| {
            let round = match state.monitors.get(&self.id()).and_then(|it| it.last_round) {
                // Many ranks wait at once, and one round does for all.
                Some((_, at)) if at.elapsed() < self.ping_interval() / 2 => return,
                last => last.map_or(0, |(round, _)| round.saturating_add(1)),
            };
            shared.receive_ping(state, Ping { id: self.id(), round });
        });
    }
}

impl Shared {
    pub(super) fn receive_ping(self: &Arc<Self>, state: &mut State, Ping { id, round }: Ping) {
        let Some(monitor) = state.monitors.get_mut(&id) else { return };
        if monitor.last_round.is_some_and(|(last, _)| round <= last) {
            return;
        }
        monitor.last_round = Some((round, Instant::now()));
        for &rank in &monitor.neighbours {
            let member = &monitor.membership.members[rank as usize];
            let (peer, port) = (member.address.endpoint, member.address.outer_port);
            state.connections.send(peer, Message::Ping(Ping { id: member.id, round }));
            if !member.address.is_local_to(&self.identity.address) {
                let waiting = state.watched.entry(peer).or_insert_with(|| {
                    self.tasks.spawn(Arc::clone(self).watch(peer, port));
                    HashMap::new()
                });
                waiting.insert(id, rank);
            }
        }
    }

    async fn watch(self: Arc<Self>, peer: PeerId, port: u16) {
        let timeout = self.identity.settings.host_timeout;
        let (limit, step) = (host_silence(timeout), host_check(timeout));
        let started = Instant::now();
        let unacknowledged = || self.with(|state| state.connections.unacknowledged(peer));
        pause(step).await;
        let has_vanished = loop {
            let Some(mut address) = unacknowledged() else { break false };
            if started.elapsed() >= limit {
                break true;
            }
            // A new connection may take another path, and does not wait for the old one's next
            // retransmission.
            address.set_port(port);
            let next = Instant::now() + step;
            if reach(address, next).await.is_ok() {
                break false;
            }
            pause_until(next).await;
        };
        // The connection stays open. If the host is only cut off, it would take a close for a death.
        self.change(|state| {
            let waiting = state.watched.remove(&peer).filter(|_| has_vanished);
            for (id, rank) in waiting.into_iter().flatten() {
                let Some(monitor) = state.monitors.get(&id) else { continue };
                let name = Member::name(&monitor.membership.members, rank);
                let message = format_args!(
                    "{name} is down or cut off: its host has not answered within \
                     OUTRIGGER_HOST_TIMEOUT ({timeout:?})"
                );
                let failure = Some(Error::new(ErrorKind::PeerLost, message).blaming([rank]));
                monitor.learn(Events { failure, ..Events::default() }, &mut state.connections);
                self.note_change(state, id);
            }
        });
    }
}
