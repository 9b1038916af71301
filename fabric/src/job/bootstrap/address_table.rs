//! Every rank's address, and the compact form in which that travels.
//!
//! What the ranks of a host share is sent once. Their extras have much in common too, such as the
//! address of their daemon, so each is sent as its difference from the one before it on the same
//! host.

use std::collections::HashMap;
use std::fmt::Display;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use outrigger_core::Rank;
use outrigger_core::mux::CommunicatorId;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::connect::{EndpointAddress, Node};
use crate::job::MAX_CARD_BYTES;
use crate::{Error, ErrorKind, Result};

/// A rank's id for the communicator, and the value that it gives every other rank.
pub type Extra = (CommunicatorId, Box<RawValue>);

/// The most that one rank adds. It is above the limit on a rank's own message, because rank 0 may
/// add IP addresses.
pub const MAX_ENTRY_BYTES: usize = MAX_CARD_BYTES + 1024;

/// Every member's address, after their settings have been found to agree.
#[derive(Debug)]
pub struct AddressTable {
    /// In rank order.
    pub members: Vec<(EndpointAddress, Extra)>,
    /// After a shrink, each member's rank before it.
    pub old_ranks: Vec<Rank>,
}

/// The table as it is sent. Each entry has the index of its node.
#[derive(Default, Serialize, Deserialize)]
struct Encoded {
    nodes: Vec<Node>,
    entries: Vec<(EndpointAddress<usize>, CommunicatorId, Delta)>,
    old_ranks: Vec<Rank>,
}

/// An edit that keeps the first `prefix` and last `suffix` bytes, and puts `middle` between them.
#[derive(Serialize, Deserialize)]
struct Delta {
    prefix: usize,
    middle: Vec<u8>,
    suffix: usize,
}

impl Delta {
    fn between(old: &[u8], new: &[u8]) -> Self {
        let is_same = |(old, new): &(&u8, &u8)| old == new;
        let prefix = old.iter().zip(new).take_while(is_same).count();
        let (old, new) = (&old[prefix..], &new[prefix..]);
        let suffix = old.iter().rev().zip(new.iter().rev()).take_while(is_same).count();
        Self { prefix, middle: new[..new.len() - suffix].to_vec(), suffix }
    }

    fn apply(&self, old: &[u8]) -> Option<Vec<u8>> {
        let (start, rest) = old.split_at_checked(self.prefix)?;
        Some([start, &self.middle, &rest[rest.len().checked_sub(self.suffix)?..]].concat())
    }
}

impl AddressTable {
    pub fn encode(&self) -> Vec<u8> {
        let mut table = Encoded { old_ranks: self.old_ranks.clone(), ..Encoded::default() };
        let mut known = HashMap::new();
        for (address, (id, extra)) in &self.members {
            let (node, last_extra) = known.entry(&address.node).or_insert_with(|| {
                table.nodes.push(address.node.clone());
                (table.nodes.len() - 1, &[][..])
            });
            let extra = extra.get().as_bytes();
            let delta = Delta::between(std::mem::replace(last_extra, extra), extra);
            table.entries.push((address.on(*node), *id, delta));
        }
        postcard::to_extend(&table, Vec::new()).expect("a table is plain data")
    }

    /// Reads the address table of a job whose size is one of `sizes`.
    pub fn decode(bytes: &[u8], sizes: RangeInclusive<u32>) -> Result<Self> {
        let Encoded { nodes, entries, old_ranks } =
            postcard::from_bytes(bytes).map_err(malformed)?;
        if !u32::try_from(entries.len()).is_ok_and(|size| sizes.contains(&size)) {
            return Err(malformed(format_args!("it has {} ranks", entries.len())));
        }
        let mut last_extras = vec![Vec::new(); nodes.len()];
        let member = |(address, id, delta): (EndpointAddress<usize>, _, Delta)| {
            let node = nodes.get(address.node).ok_or_else(|| malformed("a rank has no host"))?;
            // A node is copied for each of its ranks, so a long one could exhaust memory.
            let ips = node.ips.len() + node.other_ips.len();
            let node_bytes = node.name.len() + ips * size_of::<IpAddr>();
            let last = &mut last_extras[address.node];
            let extra = delta.apply(last).filter(|it| node_bytes + it.len() <= MAX_ENTRY_BYTES);
            *last = extra.ok_or_else(|| malformed("an entry is too long"))?;
            Ok((address.on(node.clone()), (id, serde_json::from_slice(last).map_err(malformed)?)))
        };
        Ok(Self { members: entries.into_iter().map(member).collect::<Result<_>>()?, old_ranks })
    }
}

pub fn malformed(why: impl Display) -> Error {
    Error::new(ErrorKind::Protocol, format_args!("the address table is malformed ({why})"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::traffic::sample_address_table;
    use super::*;
    use crate::link::Transport;

    #[test]
    fn a_table_comes_back_as_it_was() {
        let mut table = sample_address_table(20, 4, true).unwrap();
        table.members.swap(1, 17);
        table.members[2].0.is_threadless = true;
        table.members[6].0.node.transport = Some(Transport::Tcp);
        table.members[9].1.1 = RawValue::from_string("\"é\"".into()).unwrap();
        table.members[10].1.1 = RawValue::from_string("\"èé\"".into()).unwrap();
        let decoded = AddressTable::decode(&table.encode(), 20..=20).unwrap();
        assert_eq!(format!("{decoded:?}"), format!("{table:?}"));
        assert!(AddressTable::decode(&table.encode(), 1..=19).is_err());
    }

    #[test]
    fn a_short_table_cannot_stand_for_a_huge_one() {
        let mut table = sample_address_table(2, 2, false).unwrap();
        table.members.iter_mut().for_each(|it| it.0.node.name = "x".repeat(MAX_ENTRY_BYTES));
        let error = AddressTable::decode(&table.encode(), 2..=2).unwrap_err();
        assert!(error.to_string().contains("too long"), "{error}");
    }

    proptest! {
        #[test]
        fn a_damaged_table_is_refused_or_has_the_right_size(
            changes: Vec<(prop::sample::Index, u8)>,
        ) {
            let mut bytes = sample_address_table(4, 2, true).unwrap().encode();
            changes.iter().take(3).for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
            match AddressTable::decode(&bytes, 4..=4) {
                Ok(table) => prop_assert_eq!(table.members.len(), 4),
                Err(error) => prop_assert_eq!(error.kind(), ErrorKind::Protocol),
            }
        }
    }
}
