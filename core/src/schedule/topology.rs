use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use crate::Rank;

/// Which ranks share a host, and so can map each other's memory.
///
/// Hosts are numbered from 0 in the order of their lowest ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    host_of: Vec<u32>,
    /// Each host's ranks, ascending.
    residents: Vec<Vec<Rank>>,
    pub(super) fewest_per_host: u32,
}

impl Topology {
    /// Groups ranks by a value, given in rank order, that is equal for ranks on one host.
    pub fn new<K: Ord>(hosts: impl IntoIterator<Item = K>) -> Self {
        let mut numbers = BTreeMap::new();
        let number = |host| {
            let next = numbers.len() as u32;
            *numbers.entry(host).or_insert(next)
        };
        let host_of: Vec<u32> = hosts.into_iter().map(number).collect();
        let mut residents = alloc::vec![Vec::new(); numbers.len()];
        for (rank, &host) in (0..).zip(&host_of) {
            residents[host as usize].push(rank);
        }
        let fewest_per_host = residents.iter().map(|ranks| ranks.len() as u32).min().unwrap_or(0);
        Self { host_of, residents, fewest_per_host }
    }

    /// The number of ranks.
    pub fn ranks(&self) -> u32 {
        self.host_of.len() as u32
    }

    /// The number of hosts.
    pub fn hosts(&self) -> u32 {
        self.residents.len() as u32
    }

    /// The host of `rank`, which must be below [`Self::ranks`].
    pub fn host_of(&self, rank: Rank) -> u32 {
        self.host_of[rank as usize]
    }

    /// The ranks on `host`, ascending. It must be below [`Self::hosts`].
    #[doc(hidden)]
    pub fn residents(&self, host: u32) -> &[Rank] {
        &self.residents[host as usize]
    }
}
