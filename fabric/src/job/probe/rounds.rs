//! Has a job's ranks meet in pairs, in rounds that rank 0 keeps in step and gathers the findings of.
//!
//! ```text
//! a rank                   its partner          rank 0
//!    ─────────── handshake, Findings ─────────────▶  once, from every rank
//!    ◀── Probe, and their work ──▶                   the rest in each round
//!    ─────────── what it found ───────────────────▶
//!    ◀────────── the round is over ────────────────
//! ```

use std::sync::Arc;
use std::time::Instant;

use outrigger_core::Rank;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::connect::{PeerRequest, choose_and_warn, link_geometry};
use crate::endpoint::Member;
use crate::job::{Group, name_ranks};
use crate::link::{LinkContext, LinkSpec, Transport};
use crate::paths::{RailCheck, check_rails};
use crate::session::MAX_LIST_BYTES;
use crate::task::before;
use crate::timeouts::CHECK_VERDICT;
use crate::{ControlConnection, Error, ErrorKind, Result};

/// One rank's part. Two ranks may meet only once.
pub struct Rounds<'a> {
    group: &'a Group,
    /// Rank 0's connections to the others, or another's to rank 0.
    reporters: Vec<(Rank, ControlConnection)>,
}

impl<'a> Rounds<'a> {
    /// Every rank of `group` calls this.
    pub async fn begin(group: &'a Group) -> Result<Self> {
        let mut rounds = Self { group, reporters: Vec::new() };
        let deadline = Instant::now() + group.control.listener.settings().connect_timeout;
        for peer in if group.rank() == 0 { 1..group.size() } else { 0..1 } {
            let mut reporter = rounds.connect(peer, PeerRequest::Findings, deadline).await?;
            reporter.limit_bytes = MAX_LIST_BYTES;
            rounds.reporters.push((peer, reporter));
        }
        Ok(rounds)
    }

    /// A connection to `peer`, which asks for one to this rank in the same round.
    pub async fn meet(&mut self, peer: Rank, deadline: Instant) -> Result<ControlConnection> {
        let mut control = self.connect(peer, PeerRequest::Probe, deadline).await?;
        control.deadline = deadline;
        Ok(control)
    }

    /// Tries each rail that the job's link to `peer` would have. The lower rank leads.
    pub async fn check_rails(
        &self,
        control: &mut ControlConnection,
        peer: Rank,
        local_rank: u32,
    ) -> Vec<RailCheck> {
        match self.link_to(peer, Some(local_rank)) {
            Ok((spec, transport)) => check_rails(control, &spec, transport).await,
            Err(error) => vec![RailCheck::failed(None, error)],
        }
    }

    /// Ends a round. Rank 0 adds what every rank has `found` by `deadline` to `all`. If some rank is
    /// silent or gone, all get an error that blames it.
    pub async fn end<T: Serialize + DeserializeOwned>(
        &mut self,
        found: Vec<T>,
        deadline: Instant,
        all: &mut Vec<T>,
    ) -> Result<()> {
        let group = self.group;
        if let [(0, root)] = &mut self.reporters[..] {
            root.deadline = deadline.max(Instant::now()) + CHECK_VERDICT;
            let verdict = async { root.send(&found).map(|()| root.receive::<Result<()>>())?.await };
            return verdict.await.map_err(|error| lost(group, 0, error))?;
        }
        all.extend(found);
        let (mut missing, mut first_error) = (Vec::new(), None);
        for (peer, reporter) in &mut self.reporters {
            reporter.deadline = deadline;
            match reporter.receive::<Vec<T>>().await {
                Ok(found) => all.extend(found),
                Err(error) => {
                    missing.push(*peer);
                    first_error.get_or_insert_with(|| lost(group, *peer, error));
                }
            }
        }
        let verdict = first_error.map_or(Ok(()), |error| match missing.len() {
            1 => Err(error),
            _ => Err(error
                .during(format!("{} did not report", name_ranks(&missing)))
                .blaming(missing)),
        });
        for (_, reporter) in &mut self.reporters {
            reporter.deadline = Instant::now() + CHECK_VERDICT;
            // A rank that has just gone is missed in the next round.
            let _ = reporter.send(&verdict);
        }
        verdict
    }

    pub(super) fn link_to(
        &self,
        peer: Rank,
        local_rank: Option<u32>,
    ) -> Result<(LinkSpec, Transport)> {
        let [ours, theirs] = self.group.membership.ends(peer);
        let spec = LinkSpec {
            geometry: link_geometry(ours, theirs),
            leads: self.group.rank() < peer,
            settings: Arc::clone(self.group.control.listener.settings()),
            context: LinkContext { local_rank, ..LinkContext::default() },
        };
        choose_and_warn(&spec, theirs, ours).map(|transport| (spec, transport))
    }

    /// The higher rank connects to the lower.
    async fn connect(
        &self,
        peer: Rank,
        request: PeerRequest,
        deadline: Instant,
    ) -> Result<ControlConnection> {
        let (rank, members) = (self.group.rank(), self.group.members());
        if peer < rank {
            let connected = self.group.membership.connect(peer, |_| request, deadline).await;
            return connected.map_err(|error| Member::unreached(members, [rank, peer], error));
        }
        let client = members[peer as usize].address.endpoint;
        let arrival = self.group.control.shared.until(|state| {
            state
                .probes
                .remove(&(client, request))
                .map(Ok)
                .or_else(|| self.group.failure().map(Err))
        });
        let late = || lost(self.group, peer, Error::new(ErrorKind::Timeout, "it did not connect"));
        before(deadline, arrival).await.ok_or_else(late)?
    }
}

fn lost(group: &Group, peer: Rank, error: Error) -> Error {
    let name = Member::name(group.members(), peer);
    error.during(format_args!("waiting for {name}")).blaming([peer])
}
