//! The checker on every algorithm of every collective.

use outrigger_core::Rank;
use outrigger_core::call::Collective;
use outrigger_core::schedule::Algorithm;

use crate::checker::{Finding, check};
use crate::job::{Hosts, InPlace, Job, pairs};

const HOSTS: [Hosts; 7] = [
    Hosts::Ragged,
    Hosts::Filled(4),
    Hosts::Dealt(3),
    Hosts::Filled(1),
    Hosts::Dealt(2),
    Hosts::One,
    Hosts::Filled(2),
];
const IN_PLACE: [InPlace; 4] = [InPlace::None, InPlace::All, InPlace::Odd, InPlace::Even];

fn verify(pair: (Collective, Algorithm), ranks: u32, hosts: Hosts, root: Rank, in_place: InPlace) {
    let job = Job::new(pair, ranks, hosts, root, in_place);
    if let Err(Finding { fault, rank, step }) = check(&job) {
        let step = step.map(|index| (index, &job.schedules[rank as usize].steps[index]));
        panic!("{job}: {fault:?} on rank {rank}, step {step:?}");
    }
}

#[test]
fn up_to_12_ranks_with_every_root_and_placement() {
    for pair @ (collective, _) in pairs() {
        for ranks in 1..=12 {
            for root in 0..if collective.is_rooted() { ranks } else { 1 } {
                for hosts in HOSTS {
                    IN_PLACE
                        .iter()
                        .for_each(|&in_place| verify(pair, ranks, hosts, root, in_place));
                }
            }
        }
    }
}

#[test]
fn up_to_64_ranks() {
    for pair in pairs() {
        for ranks in 13..=64 {
            // Hosts and roots take turns, and each size also gets one of the mixed cases.
            let mixed = IN_PLACE[2 + ranks as usize / 2 % 2];
            for (turn, in_place) in (ranks..).zip([InPlace::None, InPlace::All, mixed]) {
                verify(
                    pair,
                    ranks,
                    HOSTS[turn as usize % HOSTS.len()],
                    37 % turn % ranks,
                    in_place,
                );
            }
        }
    }
}

#[test]
fn awkward_sizes() {
    for pair in pairs() {
        verify(pair, 127, Hosts::Dealt(5), 126, InPlace::All);
        verify(pair, 129, Hosts::Filled(8), 128, InPlace::None);
        verify(pair, 257, Hosts::Ragged, 100, InPlace::Odd);
    }
}

#[test]
#[ignore = "slow"]
fn a_thousand_ranks() {
    for (turn, pair) in pairs().enumerate() {
        let ranks = [1021, 1023, 1024][turn % 3];
        verify(pair, ranks, Hosts::Filled(8), 515, InPlace::Odd);
    }
}
