//! Communicators made from another. Each is an id and a rank map on its parent's endpoint, and fails
//! or ends by itself.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use outrigger_fabric::endpoint::Member;
use outrigger_fabric::job::Reservation;

use crate::joining::{Parent, assemble};
use crate::offload::{Daemons, Sessions};
use crate::{Communicator, Operation, Result, invalid};

/// What each rank gives to a split.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    /// The rank's id for its new communicator, or 0 if it joins none.
    id: u64,
    colour: u64,
    key: i64,
    has_current_daemon: u64,
}

impl Communicator {
    /// A collective that groups the ranks by `colour`, in the order of `key` and then of rank. A rank
    /// with no colour joins no group.
    pub fn split(&self, colour: Option<u64>, key: i64) -> Result<Option<Self>> {
        let reservation = colour.map(|_| Reservation::new(&self.handle.group.control));
        let mut entries = vec![Entry::zeroed(); self.size()];
        entries[self.rank()] = Entry {
            id: reservation.as_ref().map_or(0, |it| it.id),
            colour: colour.unwrap_or(0),
            key,
            has_current_daemon: self.check_daemon().into(),
        };
        self.allgather(bytemuck::cast_slice_mut::<_, u64>(&mut entries))?;

        let Some(reservation) = reservation else { return Ok(None) };
        let is_member =
            |&rank: &usize| entries[rank].id > 0 && Some(entries[rank].colour) == colour;
        let mut ranks = Vec::from_iter((0..self.size()).filter(is_member));
        ranks.sort_by_key(|&rank| entries[rank].key);
        let index = ranks.iter().position(|&rank| rank == self.rank()).unwrap_or_default();
        let parents = self.handle.group.members();
        let member = |&rank: &usize| Member {
            address: Arc::clone(&parents[rank].address),
            id: entries[rank].id,
        };
        let group =
            Arc::new(reservation.into_group(index as u32, ranks.iter().map(member).collect()));
        // If a daemon is away or has been, it starts on the hosts and gathers the sessions itself.
        let are_current = entries.iter().all(|entry| entry.has_current_daemon != 0);
        let daemons = self.daemons.as_ref().map(|Daemons { reconnector, sessions }| {
            let sessions =
                sessions.as_ref().filter(|_| are_current).map(|Sessions { own, infos }| {
                    let infos = ranks.iter().map(|&rank| infos[rank].clone()).collect();
                    Sessions { own: Arc::clone(own), infos }
                });
            Daemons { reconnector: Arc::clone(reconnector), sessions }
        });
        let parent =
            Parent { endpoint: &self.handle.endpoint, group: &group, local_rank: self.local_rank };
        assemble(&parent, Arc::clone(&self.settings), daemons, None).map(Some)
    }

    /// A collective that groups `ranks`, in that order. Every rank passes the same list, and those
    /// that are not in it get `None`.
    pub fn subset(&self, ranks: &[usize]) -> Result<Option<Self>> {
        let mut is_listed = vec![false; self.size()];
        for &rank in ranks {
            let cause = match is_listed.get_mut(rank).map(|listed| std::mem::replace(listed, true))
            {
                Some(false) => continue,
                Some(true) => format!("rank {rank} is listed twice"),
                None => format!("there is no rank {rank} in a communicator of {}", self.size()),
            };
            self.refuse(&Operation::barrier());
            return Err(invalid(cause).during("subset"));
        }
        let digest = ranks
            .iter()
            .fold(0u64, |digest, &rank| (digest ^ (rank as u64 + 1)).wrapping_mul(0x100_0000_01b3));
        let mut extremes = [digest, !digest];
        self.allreduce(&mut extremes, crate::ReduceOp::Max)?;
        if extremes[0] != !extremes[1] {
            return Err(invalid("subset: the ranks passed different lists"));
        }
        let index = ranks.iter().position(|&rank| rank == self.rank());
        self.split(index.map(|_| 0), index.unwrap_or(0) as i64)
    }

    /// Whether this rank's daemon answers, and none has gone since the communicator was made. If it
    /// does not, the next calls run on the hosts.
    pub(crate) fn check_daemon(&self) -> bool {
        let (handle, control) = (&self.handle, &self.handle.endpoint.control);
        let Some(Daemons { reconnector, .. }) = &self.daemons else { return false };
        let has_moved =
            handle.driver(&handle.lock()).offload.as_ref().is_some_and(|it| it.has_moved);
        reconnector.checked_session(control).is_some() && !has_moved
    }
}
