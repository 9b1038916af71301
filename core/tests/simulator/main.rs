//! The production code of hosts, daemons, shared links and lanes, on a fake network and virtual time,
//! all drawn from one seed.
//!
//! To replay a seed, or to run a range of them:
//!
//!     SIMULATOR_SEEDS=17 cargo test -p outrigger-core --test simulator
//!     SIMULATOR_SEEDS=0..100000 cargo test -p outrigger-core --test simulator

#![allow(unsafe_code)]

mod caller;
mod chance;
mod communicator;
mod end;
mod member;
mod memory;
mod network;
mod nic;
mod operands;
mod paths;
mod pipe;
mod port;
mod scenario;
mod scratch;
mod staging;
mod stream;
mod task;
mod wire;
mod world;

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::catch_unwind;

use outrigger_core::call::{Call, Collective};
use outrigger_core::engine::{Command, Engine, Extent, Location};
use outrigger_core::memory::{RegionId, Span};
use outrigger_core::reduce::DataType;

use self::network::Network;
use self::port::{Port, Routes};
use self::scenario::{FIRST, Scenario};
use self::world::World;

const QUICK_SEEDS: Range<u64> = 0..2000;

/// A few failures say more than one.
const MOST_FAILURES: usize = 10;

/// What the quick seeds must run into, or they would pass without testing it.
const EVENTS: &[&str] = &[
    "abort",
    "announcement left out",
    "broken lane",
    "call checked",
    "channel opened too late",
    "clear to send",
    "close while a NIC reads",
    "close with a zero-copy send",
    "close with unsent bytes",
    "credit",
    "dead lane",
    "death",
    "departure",
    "evicted frame",
    "fetch",
    "finished beside a lost link",
    "finished beside a mismatch",
    "finished beside a stall",
    "finished beside an abort",
    "fused write",
    "head that lay still",
    "lane reopened",
    "late bytes",
    "late frame",
    "length mismatch",
    "long segment",
    "lost link",
    "lower grade",
    "mismatch",
    "no staging",
    "one-sided read",
    "one-sided write",
    "outage",
    "put",
    "refused post",
    "reordering",
    "request to send",
    "resent bytes",
    "resent frame",
    "second vote",
    "short frame",
    "short read",
    "short write",
    "staging let go after a failed bid",
    "stall that passed",
    "stalled lane",
    "store",
    "table",
    "tagged request to send",
    "transfer not admitted",
    "window kept for the peer",
    "window retracted",
    "withdrawn by a host",
    "withdrawn by a peer",
    "zero-copy send",
];

fn chosen_seeds() -> Option<Range<u64>> {
    let text = std::env::var("SIMULATOR_SEEDS").ok()?;
    let number = |text: &str| text.parse().expect("SIMULATOR_SEEDS is a seed, or FIRST..END");
    Some(match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    })
}

#[test]
fn every_seed_ends_with_right_results_or_the_right_fault() {
    let mut events = BTreeMap::<_, u64>::new();
    let mut failed = Vec::new();
    for seed in chosen_seeds().unwrap_or(QUICK_SEEDS) {
        let Ok((_, counts)) = catch_unwind(|| World::new(&Scenario::new(seed)).run()) else {
            eprintln!("seed {seed} failed");
            failed.push(seed);
            if failed.len() == MOST_FAILURES { break } else { continue }
        };
        counts.into_iter().for_each(|(event, count)| *events.entry(event).or_default() += count);
    }
    if let Some(&seed) = failed.first() {
        panic!(
            "{}\nreplay: SIMULATOR_SEEDS={seed} cargo test -p outrigger-core --test simulator",
            Scenario::new(seed)
        );
    }
    println!("{events:#?}");
    if chosen_seeds().is_none() {
        assert_eq!(Vec::from_iter(events.into_keys()), EVENTS);
    }
}

#[test]
fn a_seed_always_runs_the_same_way() {
    for seed in 0..20 {
        let run = || World::new(&Scenario::new(seed)).run();
        assert_eq!(run(), run(), "seed {seed}");
    }
}

/// A daemon cannot check the lengths that a host gives, and its worker serves other hosts too.
#[test]
fn a_poll_returns_however_long_a_host_says_that_a_block_is() {
    let is_pair = |scenario: &Scenario| scenario.job.workers > 0 && scenario.job.ranks() == 2;
    let Scenario { job, communicators, .. } = (0..).map(Scenario::new).find(is_pair).unwrap();
    let mut config = communicators[FIRST].config(&job, 0);
    config.stages = true;
    let output = Span { region: RegionId(2), offset: 0, len: 1 << 62 };
    let table = [Extent::new(0, 0), Extent::new(0, output.len)];
    let call = Call::new(Collective::Gatherv, DataType::U8, 0);
    let mut command = Command::new(call, Span::EMPTY, output);
    command.location = Location::Staged;
    command.output_extents = Span::private(table.as_ptr().cast(), size_of_val(&table));

    let mut network = Network::new(&job, 0);
    let mut routes = Routes { peers: vec![0, 1], ..Routes::default() };
    let mut port = Port::new(&mut network, &mut routes);
    let mut engine = Engine::borrowing(config);
    // SAFETY: the table outlives the engine, and no data comes for the output.
    unsafe { engine.submit(0, &command, &mut port) }.unwrap();
    while engine.poll(&mut port).unwrap() {}
    assert_eq!(engine.stall().unwrap().peer, Some(1));
}
