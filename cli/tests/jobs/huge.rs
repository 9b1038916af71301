//! Counts and offsets past 32 bits.

use outrigger::{Buffer, ReduceOp, Transport};

use crate::world::World;

#[test]
#[ignore = "needs 9 GiB of memory"]
fn an_allreduce_of_more_than_4_gib_is_right() {
    // A prime period, so that an offset which wraps at 2^32 lands on other values.
    const PERIOD: usize = 65_521;
    let times = |factor: u8| {
        Vec::from_iter((0..PERIOD).map(|index| ((index % 251) as u8).wrapping_mul(factor)))
    };
    for world in [World::new(2), World::new(2).over(Transport::Tcp).daemon(2, 16 << 20)] {
        world.run(|world| {
            let (own, sum) = (times(world.rank() as u8 + 1), times(3));
            let mut data = Buffer::<u8>::zeroed((1 << 32) + 1_000_003).unwrap();
            data.chunks_mut(PERIOD).for_each(|part| part.copy_from_slice(&own[..part.len()]));
            world.allreduce(&mut data, ReduceOp::Sum).unwrap();
            assert_eq!(data.chunks(PERIOD).position(|part| part != &sum[..part.len()]), None);
        });
    }
}
