//! Broken schedules, made from good ones, show that each check can fail.

use outrigger_core::call::Collective::{self, *};
use outrigger_core::schedule::Algorithm::{self, *};
use outrigger_core::schedule::Chunk::{Input, Output, Scratch};
use outrigger_core::schedule::Operand::{Local, Peer};
use outrigger_core::schedule::{Schedule, Size, Step};

use crate::checker::{Fault, check};
use crate::job::{Hosts, InPlace, Job, pairs};

/// Checks that `mutate` turns a good job of four ranks, in place, into one with `fault`.
#[track_caller]
fn expect(fault: Fault, pair: (Collective, Algorithm), mutate: impl FnOnce(&mut [Schedule])) {
    let mut job = Job::new(pair, 4, Hosts::One, 0, InPlace::All);
    check(&job).unwrap();
    mutate(&mut job.schedules);
    assert_eq!(check(&job).map_err(|finding| finding.fault), Err(fault), "{job}");
}

/// Sets a field of a step.
macro_rules! set {
    ($step:expr, $kind:ident.$field:ident = $value:expr) => {
        match &mut $step {
            Step::$kind { $field, .. } => *$field = $value,
            other => panic!("{other:?} is not a {}", stringify!($kind)),
        }
    };
}

#[test]
fn no_step_can_be_left_out() {
    for pair in pairs() {
        let mut job = Job::new(pair, 7, Hosts::Dealt(3), 4, InPlace::None);
        for rank in 0..job.schedules.len() {
            for index in 0..job.schedules[rank].steps.len() {
                let step = job.schedules[rank].steps.remove(index);
                // Scatter's root packs its own block with the others, but takes it from the input.
                let spare = pair.0 == Scatter && (rank, index) == (4, 0);
                assert!(spare || check(&job).is_err(), "{job}: rank {rank} without {step:?}");
                job.schedules[rank].steps.insert(index, step);
            }
        }
    }
}

#[test]
fn layouts() {
    expect(Fault::Layout, (Allreduce, Ring), |s| s[1].parts = 5);
    expect(Fault::Layout, (Allreduce, Ring), |s| s[1].scratch_chunks = 3);
    expect(Fault::Layout, (Allgather, Bruck), |s| s.iter_mut().for_each(|s| s.packed_blocks = 9));
    expect(Fault::Layout, (Allgatherv, Ring), |s| s.iter_mut().for_each(|s| s.packed_blocks = 4));
}

#[test]
fn pairing() {
    expect(Fault::NoSuchPeer, (Allreduce, Flat), |s| set!(s[1].steps[0], Send.to = 1));
    expect(Fault::NoSuchPeer, (Allreduce, Flat), |s| set!(s[1].steps[0], Send.to = 4));
    expect(Fault::Unreceived, (Broadcast, Flat), |s| s[3].steps.clear());
    expect(Fault::PutTarget, (Gather, Direct), |s| set!(s[1].steps[0], Send.put_into = None));
    expect(Fault::PutTarget, (Gather, Direct), |s| set!(s[1].steps[0], Send.put_into = Some(2)));
    expect(Fault::PutTarget, (Reduce, Flat), |s| set!(s[1].steps[0], Send.put_into = Some(0)));
}

#[test]
fn deadlocks() {
    expect(Fault::Deadlock, (Barrier, Bruck), |s| s.iter_mut().for_each(|s| s.steps.swap(0, 1)));
    // Two sends to one peer before any receive need more than the fewest credits.
    expect(Fault::Deadlock, (Barrier, Bruck), |s| {
        for s in s {
            s.steps = s.steps.iter().flat_map(|step| [step.clone(), step.clone()]).collect();
        }
    });
}

#[test]
fn sizes() {
    let (short, other) = (Size::Blocks(1), Size::Of(Output(2)));
    expect(Fault::WrongSize, (Allgather, Bruck), |s| set!(s[0].steps[3], Send.size = short));
    expect(Fault::WrongSize, (Allreduce, Direct), |s| set!(s[0].steps[0], Send.size = other));
    expect(Fault::WrongSize, (Alltoallv, Direct), |s| set!(s[0].steps[0], Send.size = other));
    expect(Fault::UnknownSize, (Gatherv, Direct), |s| set!(s[1].steps[0], Send.size = other));
    expect(Fault::UnknownSize, (Gather, Direct), |s| set!(s[1].steps[0], Send.size = short));
}

#[test]
fn chunks() {
    expect(Fault::UnsetRead, (Gather, Direct), |s| set!(s[1].steps[0], Send.from = Scratch(0)));
    expect(Fault::NoSuchChunk, (Reduce, Ring), |s| set!(s[1].steps[0], Reduce.into = Scratch(2)));
    expect(Fault::NoSuchChunk, (Reduce, Ring), |s| set!(s[1].steps[0], Reduce.into = Output(0)));
    expect(Fault::InputWritten, (ReduceScatter, Ring), |s| {
        set!(s[0].steps[1], Reduce.into = Input(2));
    });
}

#[test]
fn operands() {
    expect(Fault::Operands, (Reduce, Flat), |s| s[0].operands[2] = Peer(1));
    expect(Fault::Operands, (Reduce, Flat), |s| s[0].operands[..3].fill(Local(Input(0))));
    expect(Fault::Operands, (Reduce, Flat), |s| set!(s[0].steps[0], Reduce.operands = 0..0));
    expect(Fault::Last, (Reduce, Ring), |s| set!(s[0].steps[0], Reduce.last = false));
    expect(Fault::Last, (Reduce, Ring), |s| set!(s[1].steps[0], Reduce.last = true));
}

#[test]
fn partial_results() {
    expect(Fault::Partial, (Reduce, Ring), |s| s[0].partials[1] = false);
    expect(Fault::Partial, (Reduce, Ring), |s| s[2].partials[1] = true);
    let mut job = Job::new((Allreduce, Ring), 4, Hosts::One, 0, InPlace::All);
    job.has_wide_partials = true;
    assert_eq!(check(&job).map_err(|finding| finding.fault), Err(Fault::Partial));
}

#[test]
fn puts() {
    expect(Fault::Race, (Alltoall, Pairwise), |s| s[2].refuses_puts = false);
    // Rank 3 reads rank 0's chunk by reference while the owner's result may already be put into it.
    expect(Fault::Race, (Allreduce, Direct), |s| {
        let (size, into) = (Size::Of(Input(1)), Scratch(0));
        s[0].steps.insert(0, Step::Send { to: 3, from: Input(1), size, put_into: None });
        s[3].steps.insert(0, Step::Receive { from: 0, into, size, is_put: false });
    });
    // The block may be put first, and then be overwritten.
    expect(Fault::Race, (Gather, Direct), |s| {
        s[0].steps
            .insert(0, Step::Copy { from: Input(0), into: Output(1), size: Size::Of(Input(0)) });
    });
    expect(Fault::ForwardedPut, (Allgatherv, Ring), |s| {
        set!(s[0].steps[3], Send.put_into = Some(3));
    });
}

#[test]
fn results() {
    // The right number of contributions, but one of them twice.
    expect(Fault::WrongResult, (Reduce, GatherFold), |s| s[0].operands[1] = Local(Scratch(2)));
    expect(Fault::WrongResult, (ReduceScatter, Direct), |s| s[0].operands[0] = Local(Input(1)));
    expect(Fault::WrongResult, (Scatter, Direct), |s| set!(s[0].steps[0], Send.from = Input(2)));
    expect(Fault::ResultsDiffer, (Allreduce, RecursiveDoubling), |s| s[1].operands.swap(0, 1));
    expect(Fault::NotInRankOrder, (Allreduce, Direct), |s| s[2].operands.swap(0, 1));
    expect(Fault::EarlyExit, (Barrier, Bruck), |s| s.iter_mut().for_each(|s| s.steps.truncate(2)));
    expect(Fault::EarlyExit, (Barrier, Bruck), |s| s.iter_mut().for_each(|s| s.steps.swap(1, 2)));
}

#[test]
fn only_the_reproducible_algorithms_keep_rank_order() {
    for pair in pairs().filter(|(collective, _)| collective.reduces()) {
        let mut job = Job::new(pair, 9, Hosts::Filled(2), 0, InPlace::None);
        job.reproducible = true;
        let expected = if pair.1.is_reproducible() { Ok(()) } else { Err(Fault::NotInRankOrder) };
        assert_eq!(check(&job).map_err(|finding| finding.fault), expected, "{job}");
    }
}
