use alloc::vec::Vec;

/// Which ranks share a host, and so can map each other's memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    host_of: Vec<u32>,
}

impl Topology {
    /// Groups ranks by a value, given in rank order, that is equal for ranks on one host.
    pub fn new<K: Ord>(hosts: impl IntoIterator<Item = K>) -> Self {
        let mut numbers = alloc::collections::BTreeMap::new();
        let number = |host| {
            let next = numbers.len() as u32;
            *numbers.entry(host).or_insert(next)
        };
        Self { host_of: hosts.into_iter().map(number).collect() }
    }

    /// The number of ranks.
    pub fn ranks(&self) -> u32 {
        self.host_of.len() as u32
    }
}
