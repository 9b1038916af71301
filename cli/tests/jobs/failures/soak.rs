//! Eight ranks under one random fault after another, with every result checked.
//!
//! It kills, replaces and stops the ranks, and stops, restarts and kills their daemons, in an order
//! drawn from `SOAK_SEED`. It also checks every process's descriptors and memory. Two rounds run
//! with the other tests.
//!
//! The long form also cuts the links, in a namespace of its own, and so needs root, iproute2 and
//! nftables. It takes `SOAK_SECONDS`, or 10 minutes, over TCP for an odd seed and shared memory for
//! an even one. CI runs two rounds of that too.

use std::env;
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::cast::{Cast, Kind, Process, kinds};
use super::outages::{cut, mend, new_host};
use super::puppet::Order;
use super::regrouping::{agreed, free_address, join};

const RANKS: usize = 8;
const COUNT: usize = 20_000;
const CALLS: Order = Order::Steps { count: COUNT, times: 5 };
/// Only this daemon and the ranks from this one on are ever ended. The rest live to show what leaks.
const MORTAL_DAEMON: usize = 1;
const FIRST_MORTAL_RANK: usize = 2;

#[derive(Clone, Copy, Debug)]
enum Fault {
    KillRank,
    Stop,
    RestartDaemon,
    StopRankOverRestart,
    KillRankWhileDaemonIsAway,
    KillIdleDaemon,
    CutLinks,
}

struct Soak {
    cast: Cast,
    kind: Kind,
    port: String,
    daemon_of: [usize; RANKS],
    rng: fastrand::Rng,
}

impl Soak {
    fn pause(&mut self, most_ms: u64) {
        sleep(Duration::from_millis(self.rng.u64(..most_ms)));
    }

    fn hear_all(&self) {
        self.cast.ranks.iter().for_each(|rank| rank.hear::<()>().unwrap());
    }

    /// The newcomer has the same daemon, so that each daemon's load stays the same.
    fn replace_rank(&mut self) {
        self.cast.tell_all(&Order::Steps { count: COUNT, times: u32::MAX });
        self.pause(30);
        let rank = self.rng.usize(FIRST_MORTAL_RANK..RANKS);
        drop(self.cast.ranks.remove(rank));
        self.daemon_of[rank..].rotate_left(1);
        self.cast.errors();
        self.cast.tell_all(&Order::Recover);
        assert_eq!(agreed(&self.cast).0.len(), RANKS - 1);
        self.cast.all(&Order::Steps { count: COUNT, times: 1 });
        let newcomer =
            join(self.cast.spare_of(self.kind, self.daemon_of[RANKS - 1]), &self.port, &[]);
        assert_eq!(self.cast.ranks[0].ask::<usize>(Order::AwaitNewcomers(1)), 1);
        self.cast.tell_all(&Order::Grow);
        assert_eq!(agreed(&self.cast).0.len(), RANKS - 1);
        assert_eq!(newcomer.hear::<(usize, usize, bool)>().unwrap(), (RANKS - 1, RANKS, true));
        self.cast.ranks.push(newcomer);
    }

    fn drain_daemon(&mut self) {
        self.cast.tell_all(&CALLS);
        self.pause(30);
        self.cast.daemons[MORTAL_DAEMON].ask::<()>(Order::Drain(Duration::from_secs(60)));
        self.hear_all();
    }

    fn inject(&mut self, fault: Fault) {
        match fault {
            Fault::KillRank => self.replace_rank(),
            Fault::Stop => {
                self.cast.tell_all(&CALLS);
                let among = if self.rng.bool() { &self.cast.ranks } else { &self.cast.daemons };
                let victim = &among[self.rng.usize(..among.len())];
                victim.signal(Signal::STOP);
                sleep(Duration::from_millis(self.rng.u64(..300)));
                victim.signal(Signal::CONT);
                self.hear_all();
            }
            Fault::RestartDaemon => {
                self.drain_daemon();
                self.cast.replace_daemon(self.kind, MORTAL_DAEMON);
            }
            Fault::StopRankOverRestart => {
                let victim = self.rng.usize(..RANKS);
                self.cast.drain_while_stopped(victim, MORTAL_DAEMON, &CALLS, Duration::ZERO);
                self.cast.replace_daemon(self.kind, MORTAL_DAEMON);
            }
            Fault::KillRankWhileDaemonIsAway => {
                self.drain_daemon();
                self.replace_rank();
                self.cast.replace_daemon(self.kind, MORTAL_DAEMON);
            }
            Fault::KillIdleDaemon => self.cast.replace_daemon(self.kind, MORTAL_DAEMON),
            Fault::CutLinks => {
                self.cast.tell_all(&CALLS);
                cut("iifname lo");
                self.pause(1000);
                mend();
                self.hear_all();
            }
        }
        let started = Instant::now();
        loop {
            self.cast.all(&Order::Steps { count: COUNT, times: 1 });
            if self.cast.ranks.iter().all(|rank| rank.ask(Order::UsesDaemon)) {
                break;
            }
            assert!(started.elapsed() < Duration::from_secs(30), "offload does not resume");
        }
    }
}

/// The most descriptors, and the most KiB, that any of `processes` has.
fn most_used(processes: &[Process]) -> (usize, u64) {
    let usages = processes.iter().map(Process::usage);
    usages.fold((0, 0), |most, it| (most.0.max(it.0), most.1.max(it.1)))
}

fn seed() -> u64 {
    env::var("SOAK_SEED").map_or(1, |seed| seed.parse().unwrap())
}

/// Injects each of `faults` once a round, in a random order, for two rounds and at least `time`.
fn soak(kind: Kind, mut faults: Vec<Fault>, time: Duration) {
    let seed = seed();
    let (cast, port) = (Cast::joined(kind, RANKS, None), free_address(4));
    cast.ranks[0].ask::<()>(Order::OpenPort(port.clone()));
    cast.all(&CALLS);
    let daemon_of = std::array::from_fn(|rank| rank % 2);
    let mut soak = Soak { cast, kind, port, daemon_of, rng: fastrand::Rng::with_seed(seed) };
    let (started, mut first, mut rounds) = (Instant::now(), None, 0);
    while rounds < 2 || started.elapsed() < time {
        soak.rng.shuffle(&mut faults);
        for &fault in &faults {
            println!("seed {seed}, round {rounds}: {fault:?}");
            soak.inject(fault);
        }
        let used = [&soak.cast.ranks, &soak.cast.daemons].map(|all| most_used(all));
        println!("  descriptors and KiB: {:?} in a rank, {:?} in a daemon", used[0], used[1]);
        for ((descriptors, kib), first) in used.into_iter().zip(*first.get_or_insert(used)) {
            // Links open at first use, and a communicator keeps the session that it was made with.
            assert!(descriptors <= first.0 + 3 * RANKS, "descriptors leak");
            assert!(kib <= first.1 + (16 << 10), "memory leaks");
        }
        rounds += 1;
    }
}

const FAULTS: [Fault; 6] = [
    Fault::KillRank,
    Fault::Stop,
    Fault::RestartDaemon,
    Fault::StopRankOverRestart,
    Fault::KillRankWhileDaemonIsAway,
    Fault::KillIdleDaemon,
];

#[test]
fn a_job_outlasts_a_few_random_faults() {
    for kind in kinds().into_iter().filter(|kind| kind.is_offloaded) {
        soak(kind, FAULTS.into(), Duration::ZERO);
    }
}

#[test]
#[ignore = "takes 10 minutes, and needs root, iproute2 and nftables"]
fn a_job_outlasts_ten_minutes_of_random_faults() {
    let (kinds, _host) = (kinds(), new_host());
    let seconds: u64 = env::var("SOAK_SECONDS").map_or(600, |it| it.parse().unwrap());
    let offloaded = Vec::from_iter(kinds.into_iter().filter(|kind| kind.is_offloaded));
    let kind = offloaded[seed() as usize % offloaded.len()];
    soak(kind, [&FAULTS[..], &[Fault::CutLinks]].concat(), Duration::from_secs(seconds));
}
