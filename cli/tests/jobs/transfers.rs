//! Tagged sends and receives.

use std::sync::Barrier;
use std::time::Duration;

use outrigger::{Buffer, ErrorKind, Operation, ReduceOp};

use crate::world::World;

fn message(from: usize, tag: u64, count: usize) -> Vec<u32> {
    let mut values = (0..1009)
        .map(|index| (from as u32) << 24 | (tag as u32) << 16 | index)
        .collect::<Vec<_>>()
        .repeat(count / 1009 + 1);
    values.truncate(count);
    values
}

#[test]
fn a_hundred_thousand_receives_are_posted_before_their_sends() {
    // Five threads on a test machine's cores are slow. Core's own tests offload as many.
    for (world, count) in World::of_every_kind(2).into_iter().zip([100_000, 20_000, 5000, 2000]) {
        world.run(|world| {
            let (ours, peer) = (world.rank() as u64, 1 - world.rank());
            let receive = |tag| world.start(&Operation::receive(peer, tag), vec![0u64; 2]);
            let send = |tag| world.start(&Operation::send(peer, tag), vec![ours, tag]);
            let receives = Vec::from_iter((0..count).map(receive));
            // One rank sends in the order of the receives, and the other in the reverse.
            let tags = (0..count).map(|tag| if ours == 0 { tag } else { count - 1 - tag });
            let sends = Vec::from_iter(tags.map(send));
            for (tag, request) in (0..).zip(receives) {
                assert_eq!(request.wait().unwrap(), [peer as u64, tag]);
            }
            sends.into_iter().for_each(|request| drop(request.wait().unwrap()));
        });
    }
}

#[test]
fn transfers_meet_by_tag_in_any_order_beside_collectives() {
    const COUNTS: [usize; 5] = [0, 1, 1000, 70_001, 400_000];
    for world in World::of_every_kind(3) {
        world.run(|world| {
            let (right, left) = ((world.rank() + 1) % 3, (world.rank() + 2) % 3);
            let send = |(tag, count)| {
                world.start(
                    &Operation::send(right, tag),
                    Buffer::from_slice(&message(world.rank(), tag, count)).unwrap(),
                )
            };
            let sends: Vec<_> = (0..5).zip(COUNTS).map(send).collect();
            let mut sum = [1u8];
            world.allreduce(&mut sum, ReduceOp::Sum).unwrap();
            assert_eq!(sum, [3]);
            for (tag, count) in [4, 2, 3, 0, 1].map(|tag| (tag as u64, COUNTS[tag])) {
                let mut data = Buffer::<u32>::zeroed(count).unwrap();
                if tag % 2 == 0 {
                    world.receive(&mut data, left, tag)
                } else {
                    world.receive(&mut data[..], left, tag)
                }
                .unwrap();
                assert!(data[..] == message(left, tag, count), "tag {tag}");
            }
            sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
        });
    }
}

#[test]
fn two_threads_exchange_on_one_communicator_and_one_tag_keeps_its_order() {
    for world in World::of_every_kind(2) {
        world.run(|world| {
            let peer = 1 - world.rank();
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    (0..100u64).for_each(|number| world.send(&[number], peer, 7).unwrap())
                });
                for number in 0..100u64 {
                    let mut got = [0];
                    world.receive(&mut got, peer, 7).unwrap();
                    assert_eq!(got, [number]);
                }
            });
        });
    }
}

#[test]
fn differing_counts_fail_both_sides_even_if_only_one_offloads() {
    for world in World::of_every_kind(2) {
        world.set("OUTRIGGER_OFFLOAD_THRESHOLD", 100).run(|world| {
            let result = if world.rank() == 0 { world.send(&[0u8; 8], 1, 5) } else { world.receive(&mut [0u8; 800], 0, 5) };
            let (error, place) = (result.unwrap_err(), if world.is_offloaded() { " on the DPU" } else { "" });
            let calls = "rank 0 called send(count 8, u8, to rank 1) but rank 1 called receive(count 800, u8, from rank 0)";
            assert_eq!(error.to_string(), format!("ranks disagree on tag 5: {calls}{place}"));
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::Mismatch, &[0, 1][..]));
        });
    }
}

#[test]
fn an_untimed_receive_outlasts_the_timeout_and_its_peer_until_it_is_timed() {
    for world in World::of_every_kind(3) {
        let has_left = Barrier::new(3);
        world.run(|world| {
            let standing = (world.rank() == 0).then(|| {
                let request = world.start(&Operation::receive(2, 9), vec![0u8; 1]);
                request.set_timed(false);
                request
            });
            world.barrier().unwrap();
            if world.rank() == 2 {
                drop(world);
                has_left.wait();
                return;
            }
            has_left.wait();
            let Some(standing) = standing else { return world.send(&[5u8], 0, 1).unwrap() };
            world.set_timeout(Duration::from_millis(1));
            assert!(!standing.wait_for(Duration::from_millis(50)));
            world.set_timeout(Duration::from_secs(60));
            world.receive(&mut [0u8], 1, 1).unwrap();

            standing.set_timed(true);
            let error = outrigger::Error::from(standing.wait().unwrap_err());
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::PeerLost, &[2][..]), "{error}");
        });
    }
}

#[test]
fn draining_waits_for_a_late_peer_but_not_for_one_that_drains_too() {
    for world in World::of_every_kind(3) {
        world.run(|world| {
            let (rank, right) = (world.rank(), (world.rank() + 1) % 3);
            let unmet = world.start(&Operation::send(right, 9), vec![0u8; 1]);
            unmet.set_timed(false);
            let met = match rank {
                0 => world.start(&Operation::send(1, 1), vec![7u8; 1]),
                1 => {
                    std::thread::sleep(Duration::from_secs(1));
                    world.start(&Operation::receive(0, 1), vec![0u8; 1])
                }
                _ => return assert!(world.drain(Duration::from_secs(30)) && unmet.wait().is_err()),
            };
            assert!(world.drain(Duration::from_secs(30)));
            assert_eq!(met.wait().unwrap(), [7]);
            assert!(unmet.wait().is_err());
        });
    }
}

#[test]
fn draining_waits_for_a_peer_that_has_stopped_waiting_for_this_rank() {
    World::new(2).set("OUTRIGGER_HOST_TIMEOUT", 5).run(|world| {
        let receive = world.start(&Operation::receive(1 - world.rank(), 1), vec![0u8; 1]);
        if world.rank() == 0 {
            assert!(world.drain(Duration::from_secs(60)));
            return assert_eq!(receive.wait().unwrap(), [7]);
        }
        // Long enough to be known as stuck, and then for rank 0 to believe it.
        assert!(!receive.wait_for(Duration::from_secs(2)));
        receive.set_timed(false);
        std::thread::sleep(Duration::from_secs(5));
        world.send(&[7u8], 0, 1).unwrap();
        assert!(world.drain(Duration::from_secs(60)));
    });
}
