use std::fs::File;
use std::iter;

use outrigger_fabric::memory::{Region, allocate};
use outrigger_fabric::{ErrorKind, Result};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::alone::alone;
use crate::pages::logged;
use crate::{MIB, bytes};

fn limit(resource: Resource, to: usize) {
    setrlimit(resource, Rlimit { current: Some(to as u64), maximum: Some(to as u64) }).unwrap();
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, words: &[&str]) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::System);
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{error}");
}

#[test]
fn an_absurd_size_is_an_error() {
    for len in [1 << 46, isize::MAX as usize, usize::MAX - MIB, usize::MAX] {
        let words = ["cannot allocate", "memory available"];
        assert_refused(Region::shared(len), &words);
        assert_refused(Region::local(len), &words);
        assert_refused(allocate(len), &words);
    }
}

#[test]
fn a_file_size_limit_is_an_error_and_smaller_blocks_still_come() {
    alone(|| {
        limit(Resource::Fsize, MIB);
        assert_refused(allocate(2 * MIB), &["1048576", "ulimit -f"]);
        assert_eq!(allocate(100).unwrap().view().len(), 100);
    });
}

#[test]
fn an_address_space_limit_is_an_error() {
    alone(|| {
        limit(Resource::As, 256 * MIB);
        assert_refused(allocate(256 * MIB), &["268435456", "ulimit -v"]);
        assert_refused(Region::local(256 * MIB), &["268435456", "ulimit -v"]);
    });
}

#[test]
fn running_out_of_descriptors_is_an_error() {
    alone(|| {
        limit(Resource::Nofile, 32);
        let _all: Vec<_> = iter::from_fn(|| File::open("/dev/null").ok()).collect();
        assert_refused(allocate(1), &["32", "ulimit -n"]);
    });
}

#[test]
fn past_the_lock_limit_regions_work_unpinned_and_say_so_once() {
    alone(|| {
        let mut held = capabilities(None).unwrap();
        held.effective.remove(CapabilitySet::IPC_LOCK);
        set_capabilities(None, held).unwrap();
        limit(Resource::Memlock, 64 << 10);
        let log = logged(|| {
            assert!(Region::shared(1).unwrap().is_pinned());
            for region in [Region::shared(MIB).unwrap(), Region::local(MIB).unwrap()] {
                assert!(!region.is_pinned());
                bytes(region.view()).fill(1);
            }
        });
        assert_eq!(log.matches("65536 bytes; raise `ulimit -l`").count(), 1, "{log}");
    });
}
