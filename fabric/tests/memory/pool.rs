use std::sync::Arc;
use std::thread;

use outrigger_fabric::memory::{self, Region, allocate};
use rustix::process::{Pid, WaitOptions, waitpid};

use crate::alone::alone;
use crate::{MIB, bytes};

#[test]
fn blocks_are_zeroed_aligned_and_apart_on_every_thread() {
    thread::scope(|scope| {
        for mark in 1..=4 {
            scope.spawn(move || {
                for _ in 0..20 {
                    let blocks = [0, 1, 63, 64, 65, 5000].map(|len| (len, allocate(len).unwrap()));
                    for (len, block) in &blocks {
                        assert_eq!(block.view().address.addr() % 64, 0);
                        assert_eq!(bytes(block.view()), vec![0; *len]);
                        bytes(block.view()).fill(mark);
                    }
                    for (len, block) in &blocks {
                        assert_eq!(bytes(block.view()), vec![mark; *len]);
                    }
                }
            });
        }
    });
}

#[test]
fn the_table_holds_a_region_until_it_is_retired_or_dropped() {
    let [kept, dropped] = [Region::shared(1).unwrap(), Region::local(0).unwrap()];
    let ids = [kept.id(), dropped.id()];
    assert!(Arc::ptr_eq(&memory::lookup(ids[0]).unwrap(), &kept));
    assert!(kept.file().is_some() && dropped.file().is_none());
    let before = memory::retirements();
    kept.retire();
    drop(dropped);
    assert!(kept.is_retired() && memory::retirements() >= before + 2);
    assert!(ids.iter().all(|&id| memory::lookup(id).is_none()));
}

#[test]
fn a_loop_reuses_its_region_and_free_regions_beyond_the_spare_are_retired() {
    alone(|| {
        let first = allocate(MIB).unwrap().view().span;
        assert_eq!(allocate(MIB).unwrap().view().span, first);

        let blocks = [(); 3].map(|()| allocate(30 * MIB).unwrap());
        let regions = blocks.each_ref().map(|block| block.region().clone());
        drop(blocks);
        assert_eq!(regions.each_ref().map(|region| region.is_retired()), [true, false, false]);

        let large = allocate(65 * MIB).unwrap().region().clone();
        assert!(large.is_retired() && !regions[1].is_retired());
    });
}

#[test]
fn many_small_blocks_share_few_regions() {
    alone(|| {
        let blocks: Vec<_> = (0..10_000).map(|_| allocate(4096).unwrap()).collect();
        let mut ids: Vec<_> = blocks.iter().map(|block| block.region().id()).collect();
        ids.dedup();
        assert!(ids.len() <= 8, "{ids:?}");
    });
}

#[test]
fn a_forked_child_neither_hands_out_nor_frees_its_parents_blocks() {
    alone(|| {
        let inherited = allocate(64).unwrap();
        let region = inherited.region().clone();
        bytes(inherited.view()).fill(1);
        // SAFETY: the only other thread is the test runner's, which waits and holds no lock.
        let child = unsafe { libc::fork() };
        if child == 0 {
            drop(inherited);
            let own = allocate(64).unwrap();
            bytes(own.view()).fill(2);
            let apart = own.region().id() != region.id() && memory::lookup(region.id()).is_none();
            // SAFETY: ends the child without running the parent's test again.
            unsafe { libc::_exit(i32::from(!apart)) };
        }
        let (_, status) = waitpid(Pid::from_raw(child), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(status.exit_status(), Some(0));
        assert_eq!(bytes(region.view())[..128], [[1; 64], [0; 64]].concat());
    });
}
