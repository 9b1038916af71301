#![allow(unsafe_code)]

use outrigger_core::memory::{RegionId, View};

use super::*;

const SEGMENT: usize = LEAST_SLAB_BYTES;

#[derive(Debug)]
struct Heap(Vec<u8>);

// SAFETY: these tests only compare its addresses.
unsafe impl Pinned for Heap {
    fn view(&self) -> View {
        View::private(self.0.as_ptr(), self.0.len())
    }

    fn is_retired(&self) -> bool {
        false
    }

    fn is_revocable(&self) -> bool {
        false
    }

    fn is_writable(&self) -> bool {
        true
    }
}

#[derive(Debug)]
struct Allocator;

impl Memory for Allocator {
    fn allocate(&self, len: usize, _: Option<u32>) -> Result<Arc<dyn Pinned>> {
        Ok(Arc::new(Heap(vec![0; len])))
    }

    fn lookup(&self, _: RegionId) -> Option<Arc<dyn Pinned>> {
        None
    }
}

/// A pool of four segments, and a clock that only the test moves.
struct Rig {
    pool: Staging,
    now: Instant,
}

impl Rig {
    fn new() -> Self {
        Self { pool: Staging::new(&Allocator, 4 * SEGMENT), now: Instant::now() }
    }

    fn full() -> (Self, [Staged; 4]) {
        let mut rig = Self::new();
        let held = [0, 1, 2, 3].map(|link| rig.take(link, false, SEGMENT).unwrap());
        (rig, held)
    }

    fn take(&mut self, link: usize, holds_some: bool, len: usize) -> Option<Staged> {
        let requester = Requester { link, segment_bytes: SEGMENT, domains: &[], holds_some };
        self.pool.take(requester, len, || self.now).map(|(staged, _)| staged)
    }
}

#[test]
fn payloads_share_slabs_and_never_overlap() {
    let mut rig = Rig::new();
    let lens = [300, 5000, 1024, 20_000, 1025, SEGMENT, 9000];
    let requester = Requester { link: 0, segment_bytes: SEGMENT, domains: &[], holds_some: false };
    let mut address = |len| rig.pool.take(requester, len, Instant::now).unwrap().1.address as usize;
    let mut spans = lens.map(|len| (address(len), len));
    spans.sort();
    assert!(spans.windows(2).all(|pair| pair[0].0 + pair[0].1 <= pair[1].0));
    assert_eq!(rig.pool.bytes, 2 * SEGMENT);
}

#[test]
fn a_link_whose_peer_has_stopped_gets_only_half() {
    let mut rig = Rig::new();
    assert!(rig.take(0, false, SEGMENT).is_some() && rig.take(0, true, SEGMENT).is_some());
    assert!(rig.take(0, true, 300).is_none());
    assert!(rig.take(1, false, SEGMENT).is_some() && rig.take(2, false, SEGMENT).is_some());
}

#[test]
fn links_are_served_in_the_order_that_they_asked() {
    let (mut rig, held) = Rig::full();
    assert!(rig.take(4, false, SEGMENT).is_none() && rig.take(5, false, 300).is_none());
    rig.pool.give_back(&held[0]);
    assert!(rig.take(0, false, SEGMENT).is_none() && rig.take(5, false, 300).is_none());
    assert!(rig.take(4, false, SEGMENT).is_some());
    assert_eq!((rig.pool.first_waiter(), rig.pool.bytes), (Some(5), 4 * SEGMENT));
}

#[test]
fn a_pool_that_stopped_peers_hold_grows_by_one_slab_at_a_time() {
    let (mut rig, _held) = Rig::full();
    assert!(rig.take(4, false, SEGMENT).is_none() && rig.take(5, false, SEGMENT).is_none());
    rig.now += STAGING_WAIT;
    let extra = rig.take(4, false, SEGMENT).unwrap();
    assert!(rig.take(5, false, SEGMENT).is_none());
    rig.pool.give_back(&extra);
    assert!(rig.take(5, false, SEGMENT).is_some());
    assert_eq!(rig.pool.bytes, 5 * SEGMENT);
}

#[test]
fn a_link_that_no_longer_asks_loses_its_place() {
    let (mut rig, held) = Rig::full();
    assert!(rig.take(4, false, SEGMENT).is_none() && rig.take(5, false, SEGMENT).is_none());
    rig.pool.give_back(&held[0]);
    rig.now += 2 * STAGING_WAIT;
    assert!(rig.take(5, false, SEGMENT).is_some());
    assert_eq!(rig.pool.first_waiter(), None);
}
