//! What a rank's links take at 16 ranks, and from that at 1,024.
//!
//! The first guest is the rank that is measured. The second plays its 15 peers.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Instant;

use outrigger_core::link::Route;
use outrigger_fabric::ControlConnection;
use outrigger_fabric::link::verbs::limits::{
    ENVELOPE_BYTES, OVERFLOW_CACHE_BYTES, RECEIVE_POOL_BYTES, STAGING_POOL_BYTES,
};
use outrigger_fabric::link::{LinkContext, LinkSpec};
use outrigger_fabric::task::block_on;

use super::failover::is_first_guest;
use super::*;
use crate::suite::waiting::sleep_until;
use crate::suite::*;

const PEERS: usize = 15;
const SEGMENT_BYTES: usize = 256 << 10;
/// More than a send queue holds, so that all of a link's memory has been touched.
const FRAMES: usize = 40;

fn resident_bytes() -> usize {
    // Unlike `status`, this is counted as it is read.
    let rollup = fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let line = rollup.lines().find(|line| line.starts_with("Rss:")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
}

fn pooled_bytes(context: &LinkContext) -> usize {
    let usage = context.verbs.usage();
    usage.receive_bytes + usage.staging_bytes + usage.overflow_bytes
}

/// An alltoall from private memory: a large frame for each credit of every link, then small ones.
fn exchange(links: &mut [End]) {
    let nth = |number| frame(number, if number < 8 { 8 << 10 } else { 8 });
    let mut counts = vec![(0, 0); links.len()];
    while counts.iter().any(|&count| count != (FRAMES, FRAMES)) {
        eventually(|| {
            let before = counts.clone();
            for (link, (sent, taken)) in links.iter_mut().zip(&mut counts) {
                link.poll();
                while *taken < FRAMES && nth(*taken).take(link).is_some() {
                    *taken += 1;
                }
                while *sent < FRAMES
                    && accepted(nth(*sent).try_send(link, nth(*sent).private(), Route::Slot))
                        .is_some()
                {
                    *sent += 1;
                }
                link.flush();
            }
            (counts != before).then_some(())
        });
    }
    for link in links {
        sleep_until(link, |link| link.is_drained().then_some(()));
    }
}

#[test]
#[ignore = "needs both guests"]
fn a_rank_of_1024_fits_in_256_mib() {
    let (leads, meeting) = (is_first_guest(), ("10.77.0.1", 7010));
    let stream = match leads {
        true => TcpListener::bind(meeting).unwrap().accept().unwrap().0,
        false => eventually(|| TcpStream::connect(meeting).ok()),
    };
    let mut control = ControlConnection::new(stream, Instant::now() + 5 * TIMEOUT).unwrap();
    let (geometry, context) =
        (Geometry::new(SEGMENT_BYTES as u32, 4).unwrap(), LinkContext::default());
    let spec = LinkSpec { geometry, leads, settings: Arc::default(), context: context.clone() };
    let (mut links, before) = (Vec::new(), resident_bytes());
    let [(one, first_pools), (all, pools)] = [1, PEERS].map(|count| {
        while links.len() < count {
            links.push(block_on(super::over_verbs(&mut control, &spec)).unwrap());
        }
        exchange(&mut links);
        block_on(control.exchange(&())).unwrap();
        (resident_bytes() - before, pooled_bytes(&context))
    });

    let usage = context.verbs.usage();
    assert_eq!((usage.completion_queues, usage.receive_queues), (1, 1));
    let fixed = one - first_pools;
    let link = (all - pools - fixed) / (PEERS - 1);
    let receive = RECEIVE_POOL_BYTES / SEGMENT_BYTES * (SEGMENT_BYTES + ENVELOPE_BYTES);
    // The CQ has at most 65,536 entries by then, which no device makes larger than 128 bytes.
    let limits = receive + STAGING_POOL_BYTES + OVERFLOW_CACHE_BYTES + (128 << 16);
    let projected = fixed + 1022 * link + limits;
    let [one, first_pools, all, pools, fixed, link] =
        [one, first_pools, all, pools, fixed, link].map(|bytes| bytes >> 10);
    println!("footprint: 2 ranks: {one} KiB, of which pools {first_pools} KiB");
    println!("footprint: 16 ranks: {all} KiB, of which pools {pools} KiB");
    println!("footprint: the first link and the rest: {fixed} KiB; each further link: {link} KiB");
    println!("footprint: 1,024 ranks with every pool at its limit: {} MiB", projected >> 20);
    assert!(projected <= 256 << 20);
}
