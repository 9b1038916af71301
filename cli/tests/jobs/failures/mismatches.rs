//! Ranks make different calls.

use std::sync::Barrier;
use std::time::Duration;

use outrigger::{Buffer, Communicator, ErrorKind, Operation, ReduceOp::*, Result};

use super::assert_error;
use crate::world::World;

type Call = fn(&Communicator) -> Result<()>;

/// Rank 1 of three makes the `odd` call. None may succeed, unless it only sends.
fn assert_all_are_told(world: &World, only_sends: bool, usual: Call, odd: Call, words: &[&str]) {
    let are_told = Barrier::new(world.ranks);
    let errors = world.run(|world| {
        let first = if world.rank() == 1 { odd(&world) } else { usual(&world) };
        let result = if only_sends { first.and_then(|()| world.barrier()) } else { first };
        are_told.wait();
        result
    });
    for error in errors.into_iter().map(Result::unwrap_err) {
        assert_error(&error, ErrorKind::Mismatch, words);
        assert!(error.ranks().len() == 2 && error.ranks().contains(&1), "{error:?}");
    }
}

#[test]
fn any_difference_is_reported_with_both_values_and_both_ranks() {
    let usual: Call = |world| world.allreduce(&mut [1u32; 6], Sum);
    let odd_calls: [(Call, &str); 4] = [
        (|world| world.allgather(&mut [1u32; 6]), "allgather(count 2, u32)"),
        // So large that it takes another algorithm, and more of a daemon's workers.
        (|world| world.allreduce(&mut vec![1u32; 1 << 20], Sum), "(count 1048576, u32, sum)"),
        (|world| world.allreduce(&mut [1i32; 6], Sum), "(count 6, i32, sum)"),
        (|world| world.allreduce(&mut [1u32; 6], Max), "(count 6, u32, max)"),
    ];
    for world in World::of_every_kind(3) {
        for (odd, text) in odd_calls {
            let words = ["rank 1 called", text, "allreduce(count 6, u32, sum)"];
            assert_all_are_told(&world, false, usual, odd, &words);
        }
    }
}

#[test]
fn roots_that_only_send_hear_at_their_next_call() {
    for world in World::of_every_kind(3) {
        let usual: Call = |world| world.broadcast(&mut [0u8], 0);
        let odd: Call = |world| world.broadcast(&mut [0u8], 1);
        assert_all_are_told(&world, true, usual, odd, &["root 0", "root 1"]);
    }
}

#[test]
fn a_difference_that_makes_one_rank_offload_is_reported() {
    for world in &World::of_every_kind(3)[2..] {
        let world = world.clone().set("OUTRIGGER_OFFLOAD_THRESHOLD", 1000);
        let usual: Call = |world| world.allreduce(&mut [0u8; 999], Sum);
        let odd: Call = |world| world.allreduce(&mut [0u8; 1000], Sum);
        assert_all_are_told(&world, false, usual, odd, &["count 999", "1000, u8, sum) on the DPU"]);
    }
}

/// Rank 1 keeps its first call on the host, and its second looks like the others' first.
#[test]
fn a_daemon_does_not_take_a_later_call_for_the_one_that_it_never_got() {
    let world = World::new(3).daemon(1, 4 << 20).set("OUTRIGGER_OFFLOAD_THRESHOLD", 1000);
    let turn = Barrier::new(3);
    world.without_progress_thread().run(|world| {
        let start =
            |count| world.start(&Operation::allreduce(Sum), Buffer::<u8>::zeroed(count).unwrap());
        let mut requests = Vec::new();
        // In this order, no rank has yet seen a call that differs from its own.
        for (rank, counts) in [(2, &[1000][..]), (1, &[999, 1000]), (0, &[1000])] {
            if world.rank() == rank {
                requests.extend(counts.iter().copied().map(start));
                assert!(rank > 0 || !requests[0].wait_for(Duration::from_millis(300)));
            }
            turn.wait();
        }
        for request in requests {
            let words = ["collective 1:", "rank 1 called allreduce(count 999"];
            assert_error(request.wait().unwrap_err().error(), ErrorKind::Mismatch, &words);
        }
        turn.wait();
    });
}

#[test]
fn each_pair_compares_its_uneven_lengths() {
    fn alltoallv(world: &Communicator, from_rank_2: usize) -> Result<()> {
        let data = (&[0u16; 15], &mut vec![0u16; 10 + from_rank_2]);
        world.alltoallv(data, &[5; 3], &[5, 5, from_rank_2])
    }
    for world in World::of_every_kind(3) {
        let words = ["rank 2 sends 5 elements but rank 1 expects 4"];
        assert_all_are_told(&world, true, |it| alltoallv(it, 5), |it| alltoallv(it, 4), &words);
    }
}
