//! Which ranks meet, and in which round.

use std::collections::{BTreeMap, BTreeSet};

use outrigger_core::Rank;

/// Up to this many ranks, all pairs take no more rounds than a large job's sample may.
const FEW_RANKS: usize = 8;

/// Pairs that have the lower rank first. No rank is in two.
pub type Round = Vec<[Rank; 2]>;

/// The rounds of ranks that are on these `machines`.
///
/// Unless the job is small or `all_pairs` is set, a rank meets its neighbours on its machine, and the
/// ranks with its place on the next and the last machine. That tries each rank's NIC against two
/// others, in a number of rounds that does not grow with the job.
pub fn rounds(machines: &[u64], all_pairs: bool) -> Vec<Round> {
    let size = machines.len() as Rank;
    let pairs = match all_pairs || machines.len() <= FEW_RANKS {
        true => (0..size).flat_map(|low| (low + 1..size).map(move |high| [low, high])).collect(),
        false => neighbours(machines),
    };
    let (mut rounds, mut busy) = (Vec::<Round>::new(), Vec::<Vec<bool>>::new());
    for pair in pairs {
        let is_free = |busy: &Vec<bool>| pair.iter().all(|&rank| !busy[rank as usize]);
        let round = busy.iter().position(is_free).unwrap_or_else(|| {
            rounds.push(Vec::new());
            busy.push(vec![false; machines.len()]);
            rounds.len() - 1
        });
        pair.iter().for_each(|&rank| busy[round][rank as usize] = true);
        rounds[round].push(pair);
    }
    rounds
}

fn neighbours(machines: &[u64]) -> BTreeSet<[Rank; 2]> {
    let mut by_machine = BTreeMap::<_, Vec<Rank>>::new();
    for (machine, rank) in machines.iter().zip(0..) {
        by_machine.entry(machine).or_default().push(rank);
    }
    let mut hosts = Vec::from_iter(by_machine.into_values());
    hosts.sort();
    let mut pairs = BTreeSet::new();
    for (host, next_host) in hosts.iter().zip(hosts.iter().cycle().skip(1)) {
        for (place, &rank) in host.iter().enumerate() {
            let peers = [host[(place + 1) % host.len()], next_host[place % next_host.len()]];
            let peers = peers.into_iter().filter(|&peer| peer != rank);
            pairs.extend(peers.map(|peer| [rank.min(peer), rank.max(peer)]));
        }
    }
    pairs
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every pair, once no rank is seen to be in two of one round.
    fn pairs_of(rounds: &[Round]) -> Vec<[Rank; 2]> {
        for round in rounds {
            assert_eq!(BTreeSet::from_iter(round.iter().flatten()).len(), 2 * round.len());
        }
        let pairs = rounds.concat();
        assert_eq!(BTreeSet::from_iter(&pairs).len(), pairs.len());
        pairs
    }

    #[test]
    fn every_pair_meets_once_in_a_small_job_or_on_request() {
        for size in 1..40usize {
            let rounds = rounds(&vec![7; size], size > FEW_RANKS);
            assert_eq!(pairs_of(&rounds).len(), size * (size - 1) / 2);
            assert!(rounds.len() < size.next_power_of_two());
        }
    }

    #[test]
    fn each_rank_of_a_large_job_meets_two_other_hosts_in_a_few_rounds() {
        let placements: [fn(u64) -> u64; 3] = [|rank| rank / 8, |rank| rank % 125, |rank| rank];
        for machine_of in placements {
            let machines = Vec::from_iter((0..1000).map(machine_of));
            let rounds = rounds(&machines, false);
            assert!(rounds.len() < FEW_RANKS, "{} rounds", rounds.len());
            let mut met = Vec::from_iter(machines.iter().map(|&own| BTreeSet::from([own])));
            for [low, high] in pairs_of(&rounds).into_iter().map(|it| it.map(|it| it as usize)) {
                met[low].insert(machines[high]);
                met[high].insert(machines[low]);
            }
            assert!(met.iter().all(|hosts| hosts.len() == 3));
        }
    }
}
