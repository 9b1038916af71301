//! Many communicators: alive at once, made and destroyed, and offloaded.

use outrigger::{Buffer, Communicator};
use serde_json::{Value, json};

use crate::together::{allreduce, alltoall, duplicate, floats, microseconds, require, worst};
use crate::{Result, process};

/// What each of `count` communicators adds to the rank that grows most.
pub fn live(world: &Communicator, count: usize) -> Result<Value> {
    const WARM_UPS: usize = 20;
    let (mut small, mut large) = (floats(8)?, floats(256 << 10)?);
    let mut exercise = |group: &Communicator| {
        allreduce(group, &mut small)?;
        allreduce(group, &mut large)?;
        alltoall(group, 1 << 10)
    };
    let held = || -> Result<_> {
        world.barrier()?;
        Ok([process::descriptors()?, process::threads()?, process::memory_kib("Rss:")?])
    };
    // The links and their rings are the process's, whatever its number of communicators.
    for _ in 0..WARM_UPS {
        exercise(world)?;
    }
    let before = held()?;
    let groups = (0..count).map(|_| duplicate(world)).collect::<Result<Vec<_>>>()?;
    for group in &groups {
        exercise(group)?;
    }
    let after = held()?;
    let each = std::array::from_fn(|at| (after[at] - before[at]) / count as f64);
    let [descriptors, threads, kib] = worst(world, each)?;
    Ok(json!({ "descriptors": descriptors, "threads": threads, "kib": kib }))
}

/// The mean time of a split and a drop. `mpi_split.c` must keep to the same method.
pub fn splits(world: &Communicator, count: usize) -> Result<Value> {
    let mut tenths = [0.0; 10];
    let calls = count / tenths.len();
    // Opens the links.
    duplicate(world)?;
    world.barrier()?;
    for tenth in &mut tenths {
        let time = microseconds(|| (0..calls).try_for_each(|_| duplicate(world).map(drop)))?;
        *tenth = time / calls as f64;
    }
    let tenths = worst(world, tenths)?;
    let mean = tenths.iter().sum::<f64>() / tenths.len() as f64;
    Ok(json!({ "first_us": tenths[0], "last_us": tenths[9], "time_us": mean }))
}

/// An allreduce on the first communicator while it is alone, and on the last of `count`, all of
/// which have made that call and are alive.
pub fn offloaded(world: &Communicator, count: usize, bytes: usize) -> Result<Value> {
    let mut data = floats(bytes)?;
    let first_us = time_offloaded(world, &mut data)?;
    let mut groups = Vec::new();
    for _ in 1..count {
        let group = duplicate(world)?;
        allreduce(&group, &mut data)?;
        groups.push(group);
    }
    let last_us = time_offloaded(groups.last().unwrap_or(world), &mut data)?;
    Ok(json!({ "first_us": first_us, "last_us": last_us }))
}

/// The quickest of a second's calls. Other guests of the machine can slow many in a row.
fn time_offloaded(group: &Communicator, data: &mut Buffer<f32>) -> Result<f64> {
    let sent_by_dpu = || {
        let links = group.stats().dpu_peers.into_iter();
        links.flat_map(|peer| peer.link.lanes).map(|lane| lane.sent_bytes).sum::<u64>()
    };
    let before = sent_by_dpu();
    let (mut least_us, mut total_us) = (f64::MAX, 0.0);
    while total_us < 1e6 {
        let [time_us] = worst(group, [allreduce(group, data)?])?;
        (least_us, total_us) = (least_us.min(time_us), total_us + time_us);
    }
    require(sent_by_dpu() > before, "the calls were not offloaded")?;
    Ok(least_us)
}
