//! Communicators made from another.

use outrigger::{ErrorKind, ReduceOp};

use crate::world::World;

#[test]
fn rows_and_columns_work_at_once_from_different_threads() {
    for world in World::of_every_kind(4) {
        world.run(|world| {
            let rank = world.rank();
            let row = world.split(Some(rank as u64 / 2), 0).unwrap().unwrap();
            let column = world.split(Some(rank as u64 % 2), -(rank as i64)).unwrap().unwrap();
            assert_eq!((row.rank(), column.rank()), (rank % 2, 1 - rank / 2));
            assert_eq!(row.is_offloaded(), world.is_offloaded());
            let groups = [(&row, [rank & 2, rank | 1]), (&column, [rank | 2, rank & 1])];
            std::thread::scope(|scope| {
                for (group, members) in groups {
                    scope.spawn(move || {
                        for _ in 0..20 {
                            let mut gathered = [0u64; 2];
                            group.allgather((&[rank as u64], &mut gathered)).unwrap();
                            assert_eq!(gathered, members.map(|member| member as u64));
                        }
                    });
                }
            });
        });
    }
}

#[test]
fn a_subset_has_the_listed_ranks_in_order_and_outlives_its_parent() {
    let places = World::new(4).run(|world| {
        let (mut sum, subset) = ([world.rank() as u8], world.subset(&[3, 1]).unwrap());
        drop(world);
        subset.map(|subset| {
            subset.allreduce(&mut sum, ReduceOp::Sum).unwrap();
            (subset.rank(), sum[0])
        })
    });
    assert_eq!(places, [None, Some((1, 4)), None, Some((0, 4))]);
}

#[test]
fn ranks_that_pass_different_lists_are_all_told() {
    World::new(3).run(|world| {
        let error = world.subset(&[0, 1 + world.rank() % 2]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
    });
}
