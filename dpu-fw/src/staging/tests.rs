//! Sessions that compete for one daemon's memory.

use super::*;

const SIZES: [usize; 4] = [8 << 20, 2 << 20, 256 << 10, 40 << 10];

fn staging() -> Arc<Staging> {
    Staging::new(16 << 20, 1 << 30, 64, None).unwrap()
}

fn priority(clock: u64) -> Priority {
    Priority { clock, nonce: 0 }
}

#[test]
fn a_greedy_session_leaves_every_other_its_floor() {
    let staging = staging();
    let greedy = staging.lease(0).unwrap();
    let hoard = Vec::from_iter((0..).map_while(|at| greedy.reserve(priority(at), &SIZES, 1)));
    assert_eq!(hoard[0].0, 0);
    let others = Vec::from_iter((1..64).map(|session| {
        let lease = staging.lease(session).unwrap();
        assert_eq!(lease.admit(40 << 10, &[1 << 30, 8 << 20], 1), Ok(1));
        lease.reserve(priority(0), &SIZES, 1).unwrap()
    }));
    drop((greedy, hoard, others));
    let (memory, links) = staging.usage();
    assert_eq!((memory.held_bytes, links.held_bytes), (0, 0));
}

#[test]
fn the_floor_goes_to_the_first_that_waits() {
    let lease = Staging::new(128 << 10, 1 << 30, 1, None).unwrap().lease(0).unwrap();
    let running = lease.reserve(priority(1), &SIZES, 1).unwrap();
    assert!([3, 2].iter().all(|&clock| lease.reserve(priority(clock), &SIZES, 1).is_none()));
    drop(running);
    assert!(lease.reserve(priority(3), &SIZES, 1).is_none());
    assert!(lease.reserve(priority(2), &SIZES, 1).is_some());
    assert!(lease.reserve(priority(3), &SIZES, 1).is_some());
}

#[test]
fn a_session_cannot_stop_the_clock_of_another() {
    let staging = staging();
    let [rogue, honest] = [0, 1].map(|session| staging.lease(session).unwrap());
    rogue.reserve(priority(u64::MAX), &SIZES, 1);
    honest.reserve(priority(7), &SIZES, 1);
    assert_eq!([honest.tick(), honest.tick()], [8, 9]);
}

#[test]
fn sharers_get_the_same_grade() {
    let staging = staging();
    let reserve = |session| staging.lease(session).unwrap().reserve(priority(0), &SIZES, 4);
    let blocks = [0, 1, 2, 3].map(|session| reserve(session).unwrap());
    assert_eq!(blocks.each_ref().map(|(grade, _)| *grade), [1; 4]);
    assert_eq!(staging.held_by(2), (2 << 20) + SLOT_BYTES);
}

#[test]
fn a_shortage_names_its_fix() {
    let lease = Staging::new(128 << 10, 1 << 20, 1, None).unwrap().lease(0).unwrap();
    let error = lease.admit(1 << 20, &[0], 1).unwrap_err().to_string();
    assert!(error.ends_with("raise DPU_DATA_BUFFER_SIZE"), "{error}");
    let error = lease.admit(0, &[1 << 20], 1).unwrap_err().to_string();
    assert!(error.ends_with("raise --link-memory"), "{error}");
}

#[test]
fn the_next_job_finds_zeros() {
    let staging = staging();
    let spans = [0, 1].map(|session| {
        let (_, block) = staging.lease(session).unwrap().reserve(priority(0), &SIZES, 1).unwrap();
        // SAFETY: the block is this test's.
        let bytes = unsafe { std::slice::from_raw_parts_mut(block.view.address, block.view.len()) };
        assert!(bytes.iter().all(|&byte| byte == 0));
        bytes.fill(0xa5);
        block.view.span
    });
    assert_eq!(spans[0], spans[1]);
}
