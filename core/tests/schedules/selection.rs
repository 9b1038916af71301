//! What `select` chooses.

use outrigger_core::call::Call;
use outrigger_core::call::Collective::{self, *};
use outrigger_core::reduce::{DataType, ReduceOp};
use outrigger_core::schedule::Algorithm::{self, *};
use outrigger_core::schedule::{Topology, Tuning, select};

use crate::checker::check;
use crate::job::{Hosts, InPlace, Job, pairs};

const SIZES: [u64; 9] = [0, 8, 512, 2049, 20 << 10, 1 << 20, 64 << 20, 1 << 40, u64::MAX];

fn call(collective: Collective, bytes: u64) -> Call {
    Call::new(collective, DataType::U8, bytes)
}

/// Runs `visit` on a spread of calls and jobs.
fn for_each_call(mut visit: impl FnMut(&Call, &Topology)) {
    for hosts in [Hosts::One, Hosts::Filled(1), Hosts::Filled(8), Hosts::Ragged] {
        for topology in [1, 2, 4, 5, 9, 32, 33, 1024].map(|ranks| hosts.topology(ranks)) {
            for &collective in Collective::ALL.iter().filter(|collective| !collective.is_tagged()) {
                SIZES.iter().for_each(|&bytes| visit(&call(collective, bytes), &topology));
            }
        }
    }
}

#[test]
fn an_override_is_taken_where_it_is_allowed_and_ignored_elsewhere() {
    for_each_call(|call, topology| {
        for reproducible in [false, true] {
            let allowed = |algorithm: Algorithm| {
                let must_keep_order = reproducible && call.collective.reduces();
                algorithm.applies_to(call.collective)
                    && (!must_keep_order || algorithm.is_reproducible())
            };
            let default = select(call, topology, Tuning::new(None, reproducible));
            assert!(allowed(default), "{default} for {call} on {} ranks", topology.ranks());
            for &forced in Algorithm::ALL {
                let chosen = select(call, topology, Tuning::new(Some(forced), reproducible));
                assert_eq!(chosen, if allowed(forced) { forced } else { default }, "{call}");
            }
        }
    });
}

#[test]
fn an_uneven_collective_never_chooses_by_size() {
    for_each_call(|sized, topology| {
        let choose = |call: &Call| select(call, topology, Tuning::default());
        let empty = call(sized.collective, 0);
        assert!(!sized.collective.is_uneven() || choose(sized) == choose(&empty), "{sized}");
    });
}

#[test]
fn every_algorithm_is_the_default_for_something() {
    let mut unused = pairs().collect::<Vec<_>>();
    for_each_call(|call, topology| {
        for reproducible in [false, true] {
            let chosen = select(call, topology, Tuning::new(None, reproducible));
            unused.retain(|&pair| pair != (call.collective, chosen));
        }
    });
    // These come free with the function that they share, and only an override picks them.
    assert_eq!(unused, [(Barrier, Direct), (Allgatherv, Ring), (Allgatherv, TwoLevelRing)]);
}

#[test]
fn mapped_peers_work_directly_unless_a_call_is_small() {
    for_each_call(|call, topology| {
        let mapped = topology.hosts() == 1 && topology.ranks() <= 32;
        if mapped && call.bytes() > 2048 && call.collective != Barrier {
            let swaps = call.collective == Allreduce && call.bytes() <= 32 << 10;
            let is_flat = topology.ranks() == 2 && (swaps || call.collective == Reduce);
            let expected = if is_flat { Flat } else { Direct };
            assert_eq!(select(call, topology, Tuning::default()), expected, "{call}");
        }
    });
}

#[test]
fn wide_partial_sums_take_a_tree_where_too_many_would_wait_in_scratch() {
    let sum = Call::new(Allreduce, DataType::Bf16, 2 << 20);
    for (ranks, for_average) in [(128, HalvingDoubling), (129, Tree)] {
        let choose = |call| select(&call, &Hosts::Filled(1).topology(ranks), Tuning::default());
        assert_eq!(choose(sum), HalvingDoubling);
        assert_eq!(choose(sum.with_op(ReduceOp::Avg)), for_average);
    }
}

#[test]
fn an_algorithm_that_does_not_apply_builds_a_sound_schedule() {
    check(&Job::new((Gatherv, Bruck), 5, Hosts::One, 2, InPlace::None)).unwrap();
}
