//! What start-up sends in a job too large to try, worked out with the real encoder and tree.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use outrigger_core::Rank;

use super::address_table::AddressTable;
use super::tree::{directions, parent};
use crate::connect::handshake::{self, encode};
use crate::connect::{EndpointAddress, Node};
use crate::job::launch::check_rank;
use crate::link::secure_random;
use crate::session::SessionInfo;
use crate::settings::Settings;
use crate::{ControlConnection, Result};

/// More than a rank sends for its address, and to its parent and neighbours.
const OTHER_BYTES: usize = 64 << 10;

/// The most bytes that any rank sends while a job of `ranks` starts at a rendezvous.
///
/// Hosts have names of 32 characters and one IPv4 address. If the job `is_offloaded`, each has a
/// daemon with two IPv4 addresses, an IPv6 address and loopback. Packet headers are not counted.
pub fn most_bytes_sent(ranks: u32, ranks_per_host: u32, is_offloaded: bool) -> Result<usize> {
    check_rank(0, ranks)?;
    let table = sample_address_table(ranks, ranks_per_host.max(1), is_offloaded)?;
    let (table_bytes, answer_bytes) = (table.encode().len(), handshake::listener_bytes()?);
    let mut sent = vec![OTHER_BYTES; ranks as usize];
    for rank in 1..ranks {
        let directions = ControlConnection::encode(&directions(rank, &table))?;
        sent[0] += answer_bytes + directions.len();
        sent[parent(rank, ranks) as usize] += table_bytes;
    }
    Ok(sent.into_iter().max().unwrap_or(0))
}

pub(crate) fn sample_address_table(
    ranks: u32,
    ranks_per_host: u32,
    is_offloaded: bool,
) -> Result<AddressTable> {
    let local = EndpointAddress::local(50_000, &Settings::default())?;
    let process = |like: &EndpointAddress| -> Result<EndpointAddress> {
        Ok(EndpointAddress { listener: secure_random()?, ..like.for_session(like)? })
    };
    let machine = |kind: &str, index: u32| -> Result<EndpointAddress> {
        let name = format!("{kind}-{index:05}.rack.cluster.example.");
        let ips = vec![Ipv4Addr::from_bits(0x0a64_6400 + index).into()];
        Ok(process(&local)?.on(Node { machine: secure_random()?, name, ips, ..local.node.clone() }))
    };
    let mut members = Vec::new();
    for index in 0..ranks.div_ceil(ranks_per_host) {
        let (host, mut daemon) = (machine("node", index)?, machine("bf-3", index)?);
        daemon.node.ips.push(Ipv6Addr::from_bits(secure_random()?).into());
        daemon.node.ips.push(Ipv4Addr::new(192, 168, 100, 2).into());
        daemon.node.ips.push(Ipv4Addr::LOCALHOST.into());
        for _ in 0..ranks_per_host.min(ranks - members.len() as Rank) {
            // These stand for what `outrigger` sends as its extra.
            let extra = if is_offloaded {
                let session =
                    SessionInfo { address: Arc::new(daemon.for_session(&host)?), workers: 16 };
                encode(&BTreeMap::from([("Daemon", session)]))?
            } else {
                encode(&"HostOnly")?
            };
            members.push((process(&host)?, (1, extra)));
        }
    }
    Ok(AddressTable { members, old_ranks: (0..ranks).collect() })
}

#[cfg(test)]
mod tests {
    use outrigger_core::MAX_RANKS;

    use super::*;

    #[test]
    fn no_rank_of_the_largest_job_sends_more_than_20_mb() {
        for (ranks_per_host, is_offloaded) in [(8, false), (8, true), (1, true)] {
            let bytes = most_bytes_sent(MAX_RANKS, ranks_per_host, is_offloaded).unwrap();
            println!("{ranks_per_host} ranks a host, offloaded: {is_offloaded}: {bytes} bytes");
            assert!(bytes <= 20_000_000);
        }
    }

    #[test]
    fn what_the_ranks_of_a_host_share_is_stated_once() {
        let bytes = |ranks| sample_address_table(ranks, 64, true).unwrap().encode().len();
        // Two random ids and a seed, then the session's id and seed as text.
        assert!(bytes(64) - bytes(1) < 63 * 130);
    }
}
