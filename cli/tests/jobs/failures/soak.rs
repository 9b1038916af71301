//! Eight ranks under one random fault after another, with every result checked.

use std::env;
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::cast::{Cast, Kind, kinds};
use super::outages::{cut, mend, new_host};
use super::puppet::Order;
use super::regrouping::{agreed, free_address, join};

const RANKS: usize = 8;
const COUNT: usize = 20_000;
const CALLS: Order = Order::Sums { count: COUNT, times: 10 };

#[derive(Clone, Copy, Debug)]
enum Fault {
    KillRank,
    Stop,
    RestartDaemon,
    KillIdleDaemon,
    CutLinks,
}

struct Soak {
    cast: Cast,
    kind: Kind,
    port: String,
    rng: fastrand::Rng,
}

impl Soak {
    fn pause(&mut self, most_ms: u64) {
        sleep(Duration::from_millis(self.rng.u64(..most_ms)));
    }

    fn hear_all(&self) {
        self.cast.ranks.iter().for_each(|rank| rank.hear::<()>().unwrap());
    }

    fn inject(&mut self, fault: Fault) {
        // Rank 0 has the port, and lives to show what leaks.
        let (rank, daemon) = (self.rng.usize(1..RANKS), self.rng.usize(..2));
        match fault {
            Fault::KillRank => {
                self.cast.tell_all(&Order::SumForever(COUNT));
                self.pause(30);
                drop(self.cast.ranks.remove(rank));
                self.cast.errors();
                self.cast.tell_all(&Order::Recover);
                assert_eq!(agreed(&self.cast).0.len(), RANKS - 1);
                self.cast.all(&Order::Sum(COUNT));
                let newcomer = join(self.cast.spare(self.kind), &self.port, &[]);
                assert_eq!(self.cast.ranks[0].ask::<usize>(Order::AwaitNewcomers(1)), 1);
                self.cast.tell_all(&Order::Grow);
                assert_eq!(agreed(&self.cast).0.len(), RANKS - 1);
                assert_eq!(
                    newcomer.hear::<(usize, usize, bool)>().unwrap(),
                    (RANKS - 1, RANKS, true)
                );
                self.cast.ranks.push(newcomer);
            }
            Fault::Stop => {
                self.cast.tell_all(&CALLS);
                let victim = if self.rng.bool() {
                    &self.cast.ranks[rank]
                } else {
                    &self.cast.daemons[daemon]
                };
                victim.signal(Signal::STOP);
                sleep(Duration::from_millis(self.rng.u64(..300)));
                victim.signal(Signal::CONT);
                self.hear_all();
            }
            Fault::RestartDaemon => {
                self.cast.tell_all(&CALLS);
                self.pause(30);
                self.cast.daemons[daemon].ask::<()>(Order::Drain);
                self.hear_all();
                self.cast.replace_daemon(self.kind, daemon);
            }
            Fault::KillIdleDaemon => self.cast.replace_daemon(self.kind, daemon),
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
            self.cast.all(&Order::Sum(COUNT));
            if self.cast.ranks.iter().all(|rank| rank.ask(Order::UsesDaemon)) {
                break;
            }
            assert!(started.elapsed() < Duration::from_secs(30), "offload does not resume");
        }
    }
}

/// Injects each of `faults` once a round, in a random order, for two rounds and at least `time`.
fn soak(kind: Kind, mut faults: Vec<Fault>, time: Duration) {
    let seed = env::var("SOAK_SEED").map_or(1, |seed| seed.parse().unwrap());
    let (cast, port) = (Cast::joined(kind, RANKS, None), free_address(4));
    cast.ranks[0].ask::<()>(Order::OpenPort(port.clone()));
    cast.all(&CALLS);
    let mut soak = Soak { cast, kind, port, rng: fastrand::Rng::with_seed(seed) };
    let (started, mut first, mut rounds) = (Instant::now(), None, 0);
    while rounds < 2 || started.elapsed() < time {
        soak.rng.shuffle(&mut faults);
        for &fault in &faults {
            println!("seed {seed}, round {rounds}: {fault:?}");
            soak.inject(fault);
        }
        let (descriptors, kib) = soak.cast.ranks[0].usage();
        println!("  rank 0 has {descriptors} descriptors and {kib} KiB");
        // Links open at first use, and a communicator keeps the session that it was made with.
        let (first_descriptors, first_kib) = *first.get_or_insert((descriptors, kib));
        assert!(descriptors <= first_descriptors + 3 * RANKS, "descriptors leak");
        assert!(kib <= first_kib + (16 << 10), "memory leaks");
        rounds += 1;
    }
}

const FAULTS: [Fault; 4] =
    [Fault::KillRank, Fault::Stop, Fault::RestartDaemon, Fault::KillIdleDaemon];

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
    for kind in kinds.into_iter().filter(|kind| kind.is_offloaded) {
        soak(kind, [&FAULTS[..], &[Fault::CutLinks]].concat(), Duration::from_secs(seconds / 2));
    }
}
