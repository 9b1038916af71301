//! Moves checked data through one rank's daemon, or through two ranks' and the link between them.

use std::time::{Duration, Instant};

use outrigger::{Builder, Communicator, LaneStats, ReduceOp};
use outrigger_fabric::paths::{RailCheck, lanes_at_fault};
use outrigger_fabric::task::block_on;
use outrigger_fabric::timeouts::TIMED_BURST;
use outrigger_fabric::{ControlConnection, Error, ErrorKind, Result};

/// The elements of the first call, which is not timed.
const LEAST_COUNT: usize = 1 << 14;
/// Of 8 MiB, which is several slices.
const MOST_COUNT: usize = 1 << 21;

/// Tries the link to this rank's daemon.
pub fn check_own(local_rank: u32, time: Duration) -> RailCheck {
    within(time, move || {
        let alone = |address: &[u8]| Ok::<_, Error>(vec![address.to_vec()]);
        let world = builder(local_rank, time).connect_by(0, alone)?;
        let rate = exercise(&world)?;
        let worker = world.stats().to_dpu.into_iter().next().ok_or_else(has_gone)?;
        Ok(RailCheck {
            transport: Some(worker.transport),
            rail: worker.rails.join(" and "),
            source_ports: [ports(&worker.link.lanes), Vec::new()],
            rates: lanes_at_fault(&worker.link).map_or(Ok([rate; 2]), Err),
        })
    })
}

/// Tries the link between this rank's daemon and that of the rank at the other end of `control`.
pub fn check_pair(
    mut control: ControlConnection,
    leads: bool,
    local_rank: u32,
    time: Duration,
) -> RailCheck {
    within(time, move || {
        let exchange = |address: &[u8]| {
            let mut both = vec![address.to_vec(), block_on(control.exchange(&address.to_vec()))?];
            both.rotate_left(usize::from(!leads));
            Ok::<_, Error>(both)
        };
        let world = builder(local_rank, time).connect_by(usize::from(!leads), exchange)?;
        let rate = exercise(&world).inspect_err(|error| world.abort(&error.to_string()))?;
        let peer = world.stats().dpu_peers.into_iter().next().ok_or_else(has_gone)?;
        let ours = (ports(&peer.link.lanes), lanes_at_fault(&peer.link));
        let theirs = block_on(control.exchange(&ours))?;
        Ok(RailCheck {
            transport: Some(peer.transport),
            rail: peer.rails.join(" and "),
            source_ports: [ours.0, theirs.0],
            rates: ours.1.or(theirs.1).map_or(Ok([rate; 2]), Err),
        })
    })
}

/// The library's timeouts end well within `time`, since its errors name the cause.
fn builder(local_rank: u32, time: Duration) -> Builder {
    Communicator::builder()
        .local_rank(local_rank as usize)
        .timeout(time / 3)
        .set("OUTRIGGER_CONNECT_TIMEOUT", (time / 2).as_secs_f64().to_string())
        .set("OUTRIGGER_OFFLOAD_THRESHOLD", "0")
        .set("OUTRIGGER_OFFLOAD_FALLBACK", "0")
}

/// Runs ever larger sums from ordinary memory. Returns the best of their input's bits a second.
fn exercise(world: &Communicator) -> Result<f64> {
    let (rank, size) = (world.rank() as u32, world.size() as u32);
    let (mut count, mut best) = (LEAST_COUNT, 0.0);
    loop {
        let value = |index: usize| ((index + count) as u32).wrapping_mul(0x9e37_79b1) >> 8;
        let input = Vec::from_iter((0..count).map(|index| value(index) + rank));
        let (mut output, began) = (vec![u32::MAX; count], Instant::now());
        world.allreduce((&input, &mut output), ReduceOp::Sum)?;
        let time = began.elapsed();
        let is_wrong = |&index: &usize| output[index] != size * value(index) + size / 2;
        if let wrong @ 1.. = (0..count).filter(is_wrong).count() {
            let cause = format!("{wrong} of {count} sums were wrong");
            return Err(Error::new(ErrorKind::Mismatch, cause));
        }
        best = f64::max(best, 32.0 * count as f64 / time.as_secs_f64());
        let mut is_last = [u8::from(time >= TIMED_BURST && count > LEAST_COUNT)];
        world.allreduce(&mut is_last, ReduceOp::Max)?;
        if is_last == [1] || count >= MOST_COUNT {
            return Ok(best);
        }
        count *= 2;
    }
}

/// Runs `check` on a thread that is left behind if it takes longer than `time`.
fn within(time: Duration, check: impl FnOnce() -> Result<RailCheck> + Send + 'static) -> RailCheck {
    let checked =
        crate::threads::within(time, &format!("no answer in {} s", time.as_secs()), check);
    checked.unwrap_or_else(|error| RailCheck::failed(None, error))
}

fn ports(lanes: &[LaneStats]) -> Vec<Option<u16>> {
    lanes.iter().map(|lane| lane.source_port).collect()
}

fn has_gone() -> Error {
    Error::new(ErrorKind::PeerLost, "the daemon went away during the check")
}
