//! Replaces a group with another: of its survivors, or of its ranks and some newcomers.
//!
//! Both are one [consensus](super::consensus) on the new address table, so ranks that shrink and
//! ranks that grow at the same moment still end up in one group. Once the table is decided, each
//! member enters the group and waits for nobody. A member that is lost after that is a failure of
//! the new group, like any other.
//!
//! The [runner] gives the consensus its connections and its clock. Newcomers wait at a [port].

pub(super) mod port;
mod runner;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use outrigger_core::mux::CommunicatorId;
use outrigger_core::{MAX_RANKS, Rank};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use self::port::Newcomers;
use self::runner::Runner;
use super::bootstrap::address_table::{AddressTable, malformed};
use super::bootstrap::rank_info::RankInfo;
use super::consensus::{Answer, Ballot, TableId};
use super::control::State;
use super::notification::Events;
use super::table_transfer::EncodedTable;
use super::{Bootstrap, Group, clip, name_ranks};
use crate::settings::Settings;
use crate::task::pause;
use crate::{Error, ErrorKind, Result, lock};

/// What a rank gives its coordinator.
#[derive(Clone, Serialize, Deserialize)]
pub struct Candidate {
    info: Result<RankInfo>,
    completed: u64,
    /// The processes that it brings, if it is growing.
    newcomers: Option<Vec<RankInfo>>,
}

/// A new group. Those of its members that were in the old one come first, in their old order.
#[derive(Debug)]
pub struct Regrouped<T> {
    pub group: Group,
    pub extras: Vec<T>,
    pub old_ranks: Vec<Rank>,
    /// How many collectives each of those had completed.
    pub completed: Vec<u64>,
}

impl Group {
    /// Forms a new group with the other ranks that call this. Returns it, each member's extra, and
    /// each member's rank in this group, which ascend.
    pub fn regroup<T: Serialize + DeserializeOwned>(
        &self,
        bootstrap: Bootstrap<T>,
    ) -> Result<(Self, Vec<T>, Vec<Rank>)> {
        self.replace(bootstrap, 0, None).map(|new| (new.group, new.extras, new.old_ranks))
    }

    /// The same for a rank that has `completed` so many collectives. If every rank passes some
    /// `newcomers`, even none, they are added.
    pub fn replace<T: Serialize + DeserializeOwned>(
        &self,
        bootstrap: Bootstrap<T>,
        completed: u64,
        mut newcomers: Option<Newcomers>,
    ) -> Result<Regrouped<T>> {
        let bootstrap = bootstrap.beside(self);
        let (info, settings) = (bootstrap.info(), &bootstrap.settings);
        let brought = newcomers.as_mut().map(|it| it.check(&info, settings));
        let candidate = Candidate { info, completed, newcomers: brought };
        let (table, voters) = self.agree(settings, candidate)?;
        let entered = bootstrap.enter_decided(&table);
        if let (Ok(new), Some(newcomers)) = (&entered, newcomers) {
            self.control.tasks().run(newcomers.admit(&table, &new.group));
        }
        self.publish(Events { regrouped: true, ..Events::default() });
        entered.inspect(|new| voters.iter().for_each(|voters| new.report_absent(voters)))
    }

    /// Whether this rank has already decided on the group that replaces this one.
    pub fn is_replaced(&self) -> bool {
        self.control.shared.with(|state| state.replaced.contains(&self.id()))
    }

    pub(super) fn announce(&self, ballot: Ballot) {
        self.control.shared.change(|state| {
            if let Some(monitor) = state.monitors.get_mut(&self.id()) {
                monitor.announce(ballot, &mut state.connections);
            }
        });
    }

    /// Records the decision, and keeps its table for as long as another rank may be `waiting` for it.
    pub(super) fn decide(&self, table: TableId, waiting: Duration) {
        let (shared, id) = (Arc::clone(&self.control.shared), self.id());
        shared.with(|state| {
            state.replaced.insert(id);
            state.decided.insert(id, table);
        });
        self.control.tasks().spawn(async move {
            pause(waiting).await;
            shared.with(|state| (state.decided.remove(&id), state.tables.remove(&id)));
        });
    }

    fn agree(
        &self,
        settings: &Settings,
        own: Candidate,
    ) -> Result<(EncodedTable, Option<Vec<Rank>>)> {
        // A rank may have connected again before its first try is seen to have ended.
        let (sender, inbox) = async_channel::bounded(2 * self.size() as usize);
        match &mut *lock(&self.membership.regrouping) {
            Some(_) => {
                let twice = "another thread is shrinking or growing this communicator";
                return Err(Error::new(ErrorKind::InvalidArgument, twice));
            }
            regrouping => *regrouping = Some(sender),
        }
        let runner = (!self.is_replaced()).then(|| Runner::new(self, settings, own));
        let runner = runner.unwrap_or_else(|| Err(left_out()));
        let decided = runner.and_then(|it| self.control.tasks().run(it.run(inbox)));
        *lock(&self.membership.regrouping) = None;
        decided.map_err(|error| error.during("cannot gather the survivors"))
    }
}

impl<T> Regrouped<T> {
    /// A table from an earlier ballot may hold a rank that has stopped since. Failing the group now
    /// spares the others the call timeout.
    fn report_absent(&self, voters: &[Rank]) {
        let absent =
            (0..).zip(&self.old_ranks).filter(|(_, old)| voters.binary_search(old).is_err());
        let absent = Vec::from_iter(absent.map(|(rank, _)| rank));
        if !absent.is_empty() {
            let why = format!("{} died or stopped as the communicator formed", name_ranks(&absent));
            self.group.report(Error::new(ErrorKind::PeerLost, why).blaming(absent));
        }
    }
}

impl<T: Serialize + DeserializeOwned> Bootstrap<T> {
    pub(super) fn enter_decided(self, table: &[u8]) -> Result<Regrouped<T>> {
        let (completed, table): (Vec<u64>, _) =
            postcard::take_from_bytes(table).map_err(malformed)?;
        let mut table = AddressTable::decode(table, 1..=MAX_RANKS)?;
        let old_ranks = std::mem::take(&mut table.old_ranks);
        if old_ranks.len() != completed.len() || old_ranks.len() > table.members.len() {
            return Err(malformed("its old ranks do not match its members"));
        }
        let own = self.reservation(None).map(|it| (it.control.address().endpoint, it.id))?;
        let rank = table.members.iter().position(|(at, (id, _))| (at.endpoint, *id) == own);
        let (rank, timeout) = (rank.ok_or_else(left_out)? as Rank, self.settings.connect_timeout);
        let (group, extras) = self.enter_table(rank, table, |reservation, members| {
            Ok(reservation.subscribe(rank, members, timeout))
        })?;
        Ok(Regrouped { group, extras, old_ranks, completed })
    }
}

/// What this rank says to one that is regrouping, or `None` if it has left.
pub(super) fn answer(state: &State, id: CommunicatorId) -> Option<Answer> {
    let is_regrouping = state.membership(id).is_some_and(|it| lock(&it.regrouping).is_some());
    match state.decided.get(&id) {
        Some(&table) => Some(Answer::Decided(table)),
        None if state.replaced.contains(&id) => Some(Answer::Replaced),
        None if is_regrouping => Some(Answer::Regrouping),
        None => state.has(id).then_some(Answer::Busy),
    }
}

/// The table of `old_ranks`, and of the newcomers that they bring.
pub fn compile(
    old_ranks: Vec<Rank>,
    candidates: &BTreeMap<Rank, Candidate>,
    settings: &Settings,
) -> Result<EncodedTable> {
    let members = Vec::from_iter(old_ranks.iter().filter_map(|rank| candidates.get(rank)));
    let infos = || members.iter().map(|it| it.info.clone());
    let newcomers: Option<Vec<_>> = members.iter().map(|it| it.newcomers.as_ref()).collect();
    let newcomers = newcomers.into_iter().flatten().flatten().cloned().map(Ok);
    // A newcomer that does not suit must not fail the members.
    let table = AddressTable::compile(infos().chain(newcomers).collect(), settings)
        .or_else(|_| AddressTable::compile(infos().collect(), settings))
        .map_err(clip)?;
    let completed = Vec::from_iter(members.iter().map(|it| it.completed));
    let head = postcard::to_extend(&completed, Vec::new()).expect("numbers are plain data");
    Ok([head, AddressTable { old_ranks, ..table }.encode()].concat().into())
}

pub fn left_out() -> Error {
    Error::new(ErrorKind::Aborted, "the survivors have already formed a new communicator")
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;
    use std::thread;

    use super::*;

    fn bootstrap() -> Bootstrap<()> {
        let (addresses, connect_timeout) =
            (vec![Ipv4Addr::LOCALHOST.into()], Duration::from_secs(4));
        let settings = Settings { addresses, connect_timeout, ..Settings::default() };
        Bootstrap::new(Ok(Arc::new(settings)), Ok(())).unwrap()
    }

    /// Rank 1 goes, rank 2 never asks, and rank 0 shrinks.
    fn shrink_alone(announced: Option<Ballot>) -> Result<Vec<Rank>> {
        let ranks = [(); 3].map(|()| bootstrap());
        let addresses = &Vec::from_iter(ranks.iter().map(Bootstrap::address));
        let mut groups = thread::scope(|scope| {
            let join =
                |(it, rank): (Bootstrap<()>, _)| scope.spawn(move || it.join(rank, addresses));
            let threads = Vec::from_iter(ranks.into_iter().zip(0..).map(join));
            Vec::from_iter(threads.into_iter().map(|it| it.join().unwrap().unwrap().0))
        });
        announced.into_iter().for_each(|ballot| groups[1].announce(ballot));
        drop(groups.remove(1));
        groups[0].regroup(bootstrap()).map(|(_, _, old_ranks)| old_ranks)
    }

    #[test]
    fn a_rank_that_voted_in_another_ballot_counts_although_it_has_gone() {
        assert_eq!(shrink_alone(None).unwrap(), [0]);
        let error = shrink_alone(Some((1, 1))).unwrap_err().to_string();
        assert!(error.contains("since rank 1 may have voted before dying, and rank 2"), "{error}");
    }
}
