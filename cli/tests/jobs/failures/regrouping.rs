//! Ranks are lost while the others shrink or grow, and new processes join.

use std::thread::sleep;
use std::time::{Duration, Instant};

use outrigger::ErrorKind;
use rustix::process::Signal;

use super::assert_error;
use super::cast::{Cast, LARGE, Process, kinds, threadless_kinds};
use super::puppet::Order;

type Survivors = (Vec<usize>, Vec<u64>);

/// The answer to a shrink or a growth, which must be the same on every rank.
#[track_caller]
pub fn agreed(cast: &Cast) -> Survivors {
    let answers = Vec::from_iter(cast.ranks.iter().map(|rank| rank.hear::<Survivors>().unwrap()));
    assert!(answers.iter().all(|it| *it == answers[0]), "{answers:?}");
    answers[0].clone()
}

/// Shrinks once more if the communicator has `size` ranks and some of those are dead.
#[track_caller]
fn settle(cast: &Cast, size: usize) {
    if size > cast.ranks.len() {
        cast.tell_all(&Order::Sum(1));
        cast.errors();
        cast.tell_all(&Order::Recover);
        assert_eq!(agreed(cast).0.len(), cast.ranks.len());
    }
    cast.all(&Order::Sum(1000));
}

/// An address that is free, on a loopback IP address that no other test uses.
pub fn free_address(host: u8) -> String {
    let listener = std::net::TcpListener::bind(format!("127.0.19.{host}:0")).unwrap();
    listener.local_addr().unwrap().to_string()
}

pub fn join(process: Process, address: &str, settings: &[(&str, &str)]) -> Process {
    let settings = settings.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    process.tell(&Order::JoinRunning { address: address.into(), settings });
    process
}

#[test]
fn the_survivors_get_one_communicator_whenever_another_rank_is_killed() {
    let (kinds, mut rng) = (kinds(), fastrand::Rng::with_seed(19));
    // How long a shrink takes depends on the machine, so the kills follow the last one.
    let mut last_shrink = Duration::ZERO;
    for round in 0..12 {
        let mut cast = Cast::joined(kinds[round % 2], 7, None);
        cast.all(&Order::Sum(1));
        drop(cast.ranks.pop());
        cast.tell_all(&Order::Sum(1));
        cast.errors();
        cast.tell_all(&Order::Recover);
        let started = Instant::now();
        sleep(last_shrink.mul_f64(1.2 * rng.f64()));
        // Two times in three it is the coordinator.
        let victim = if round % 3 == 0 { rng.usize(1..6) } else { 0 };
        drop(cast.ranks.remove(victim));
        let (old_ranks, _) = agreed(&cast);
        last_shrink = started.elapsed().min(Duration::from_millis(200));
        println!("  without rank {victim}: {old_ranks:?}");
        assert!((0..6).all(|rank| rank == victim || old_ranks.contains(&rank)));
        settle(&cast, old_ranks.len());
    }
}

#[test]
fn a_coordinator_that_stops_is_replaced_and_is_told_so() {
    let mut cast = Cast::new(kinds()[0], 5);
    cast.all(&Order::Abort);
    // The coordinator waits for the last rank, and so is stopped while the others follow it.
    cast.ranks[..4].iter().for_each(|rank| rank.tell(&Order::Recover));
    sleep(Duration::from_millis(300));
    let coordinator = cast.ranks.remove(0);
    coordinator.signal(Signal::STOP);
    cast.ranks[3].tell(&Order::Recover);
    assert_eq!(agreed(&cast).0, [1, 2, 3, 4]);
    coordinator.signal(Signal::CONT);
    assert_error(&coordinator.error(), ErrorKind::Aborted, &["already formed"]);
    cast.all(&Order::Sum(LARGE));
}

#[test]
fn the_survivors_learn_how_far_each_had_come() {
    let mut cast = Cast::joined(kinds()[0], 3, None);
    (0..2).for_each(|_| cast.all(&Order::Sum(1)));
    // A broadcast can end on its root before the last rank has made the call.
    cast.ranks[..2].iter().for_each(|it| it.tell(&Order::Broadcast { bytes: 1, times: 1 }));
    cast.ranks[..2].iter().for_each(|it| it.hear::<()>().unwrap());
    drop(cast.ranks.remove(1));
    cast.ranks[0].tell(&Order::Sum(1));
    cast.ranks[0].error();
    cast.all(&Order::Abort);
    cast.tell_all(&Order::Recover);
    assert_eq!(agreed(&cast), (vec![0, 2], vec![3, 2]));
}

#[test]
fn a_killed_rank_is_replaced_by_a_new_process() {
    for kind in kinds().into_iter().chain([threadless_kinds()[0]]) {
        let (mut cast, address) = (Cast::new(kind, 3), free_address(1));
        // The port outlives the communicator, and need not be rank 0's.
        cast.ranks[2].ask::<()>(Order::OpenPort(address.clone()));
        cast.tell_all(&Order::Grow);
        assert_eq!(agreed(&cast), (vec![], vec![]), "nobody is waiting");
        drop(cast.ranks.remove(0));
        settle(&cast, 3);

        let newcomers = [0, 1].map(|_| join(cast.spare(kind), &address, &[]));
        assert_eq!(cast.ranks[1].ask::<usize>(Order::AwaitNewcomers(2)), 2);
        cast.tell_all(&Order::Grow);
        assert_eq!(agreed(&cast), (vec![0, 1], vec![2, 2]));
        let mut places = newcomers.each_ref().map(|it| it.hear::<(usize, usize, bool)>().unwrap());
        places.sort();
        assert_eq!(places, [(2, 4, kind.is_offloaded), (3, 4, kind.is_offloaded)]);
        cast.ranks.extend(newcomers);
        cast.all(&Order::Sum(LARGE));
    }
}

#[test]
fn a_newcomer_that_could_not_have_started_the_job_is_refused_and_harms_nobody() {
    let (kind, address) = (kinds()[0], free_address(2));
    let cast = Cast::new(kind, 2);
    cast.ranks[0].ask::<()>(Order::OpenPort(address.clone()));
    let error = |settings: &[_]| join(cast.spare(kind), &address, settings).error();
    let secret = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&secret, "a secret that the job does not have").unwrap();
    let with_secret = error(&[("OUTRIGGER_SECRET_FILE", secret.path().to_str().unwrap())]);
    assert_error(&with_secret, ErrorKind::Connect, &["OUTRIGGER_SECRET_FILE differs"]);
    assert_error(&error(&[("OUTRIGGER_JOB_ID", "")]), ErrorKind::Config, &["OUTRIGGER_JOB_ID"]);
    let stranger = error(&[("OUTRIGGER_JOB_ID", "another"), ("OUTRIGGER_CONNECT_TIMEOUT", "1")]);
    assert_error(&stranger, ErrorKind::Connect, &["another job"]);

    let odd = join(cast.spare(kind), &address, &[("OUTRIGGER_REPRODUCIBLE", "1")]);
    assert_eq!(cast.ranks[0].ask::<usize>(Order::AwaitNewcomers(1)), 1);
    cast.tell_all(&Order::Grow);
    assert_eq!(agreed(&cast).0, [0, 1]);
    assert_error(&odd.error(), ErrorKind::Mismatch, &["OUTRIGGER_REPRODUCIBLE"]);
    cast.all(&Order::Sum(LARGE));
}

#[test]
fn the_ranks_stay_together_when_one_is_killed_while_they_grow() {
    let (kind, mut rng) = (kinds()[0], fastrand::Rng::with_seed(20));
    for _ in 0..6 {
        let (mut cast, address) = (Cast::joined(kind, 4, None), free_address(3));
        cast.ranks[3].ask::<()>(Order::OpenPort(address.clone()));
        let newcomer = join(cast.spare(kind), &address, &[]);
        assert_eq!(cast.ranks[3].ask::<usize>(Order::AwaitNewcomers(1)), 1);
        cast.tell_all(&Order::GrowOrRecover);
        sleep(Duration::from_micros(rng.u64(..15_000)));
        drop(cast.ranks.remove(0));
        let sizes = Vec::from_iter(cast.ranks.iter().map(|it| it.hear().unwrap()));
        let (survivors, size): (usize, usize) = sizes[0];
        assert_eq!(sizes, [sizes[0]; 3]);
        println!("  {survivors} survivors among {size} ranks");
        if size > survivors {
            assert_eq!(newcomer.hear::<(usize, usize, bool)>().unwrap(), (survivors, size, false));
            cast.ranks.push(newcomer);
        }
        settle(&cast, size);
    }
}
