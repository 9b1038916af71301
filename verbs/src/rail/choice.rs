//! Picks one rail from the addresses of its two ends. It reads nothing else, so both ends agree.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::NicAddress;
use crate::inventory::Protocol;

type Pair<'a> = (&'a NicAddress, &'a NicAddress);

/// The best pair of the leader's and the follower's addresses, if any two can be connected. Among
/// NICs that are equally good, the leader's `local_rank` decides.
pub(super) fn best_pair<'a>(
    leader: &'a [NicAddress],
    follower: &'a [NicAddress],
    local_rank: Option<u32>,
) -> Option<Pair<'a>> {
    let pairs = leader.iter().flat_map(|a| follower.iter().map(move |b| (a, b)));
    let mut pairs = Vec::from_iter(pairs.filter(|&pair| can_connect(pair)));
    let on_control = |(a, b): Pair| u8::from(a.is_control_address) + u8::from(b.is_control_address);
    if local_rank.is_none() {
        // One such end is not enough: the other's NIC may be on another network.
        keep_best(&mut pairs, |pair| on_control(pair) == 2);
    }
    keep_best(&mut pairs, |(a, b)| a.rate_mbit_s.min(b.rate_mbit_s));
    keep_best(&mut pairs, |(a, b)| (a.is_of_control_family, b.is_of_control_family));
    keep_best(&mut pairs, |(a, b)| a.pkey.is_full_member() && b.pkey.is_full_member());
    keep_best(&mut pairs, |pair| Reverse(subnet_distance(pair)));
    keep_best(&mut pairs, is_aligned);
    if let Some(local_rank) = local_rank {
        keep_own_nic(&mut pairs, local_rank as usize);
    }
    keep_best(&mut pairs, |pair| (on_control(pair), shared_prefix(pair)));
    pairs.first().copied()
}

fn can_connect((a, b): Pair) -> bool {
    let kind = |end: &NicAddress| {
        (end.protocol, end.address().map(|address| address.is_ipv4()), end.pkey.partition())
    };
    kind(a) == kind(b) && (a.pkey.is_full_member() || b.pkey.is_full_member())
}

fn is_aligned((a, b): Pair) -> bool {
    // A port that is down shifts the positions after it, and leaves the names as they were.
    match a.layout == b.layout {
        true => a.device_and_port() == b.device_and_port(),
        false => a.position == b.position,
    }
}

fn keep_best<'a, K: Ord>(pairs: &mut Vec<Pair<'a>>, merit: impl Fn(Pair<'a>) -> K) {
    let best = pairs.iter().copied().map(&merit).max();
    pairs.retain(|&pair| Some(merit(pair)) == best);
}

fn shared_prefix((a, b): Pair) -> u32 {
    // The rest of an InfiniBand GID is a serial number, which says nothing of the cabling.
    let telling_bits = if a.protocol == Protocol::InfiniBand { 64 } else { 128 };
    (a.gid.to_bits() ^ b.gid.to_bits()).leading_zeros().min(telling_bits)
}

/// How many bits two addresses are from being in one /24 or /64. A GID has no netmask.
fn subnet_distance(pair: Pair) -> u32 {
    let subnet_bits: u32 = if pair.0.gid.to_canonical().is_ipv4() { 120 } else { 64 };
    subnet_bits.saturating_sub(shared_prefix(pair))
}

/// Gives each of a host's ranks one of the NICs that are near it, in turn. Those that share a PCIe
/// link with another come last, and before that those that are furthest from the CPU.
fn keep_own_nic(pairs: &mut Vec<Pair>, local_rank: usize) {
    let nodes = BTreeSet::from_iter(pairs.iter().map(|(a, _)| a.numa_node)).len();
    keep_best(pairs, |(a, _)| a.is_near);
    let ports = BTreeSet::from_iter(pairs.iter().map(|(a, _)| (a.bridges, a.device_and_port())));
    // Where a launcher deals ranks to the nodes in turn, those of one node differ by `nodes`. The
    // turn therefore skips a NIC whenever it would come back to the same ones.
    let Some(period) = (1..=nodes).map(|n| n * ports.len()).find(|n| n % nodes == 0) else {
        return;
    };
    let own = ports.iter().nth((local_rank + local_rank / period) % ports.len()).copied();
    pairs.retain(|(a, _)| Some((a.bridges, a.device_and_port())) == own);
}
