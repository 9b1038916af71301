//! How much waiting each rank has caused in the recent collectives.
//!
//! The rank that comes last to a collective spends the least time in it, and is charged with the time
//! that the others spent beyond that. Only durations are compared, so hosts' clocks need not agree.

use std::collections::{BTreeMap, BTreeSet};

use outrigger_fabric::job::inspect::{CallReport, CommunicatorReport};
use serde::Serialize;

use super::job::{Reports, seconds};

#[derive(Clone, Serialize)]
pub struct Straggler {
    pub rank: usize,
    /// Summed over the ranks that waited.
    pub caused_wait_s: f64,
    /// The collectives to which it came last.
    pub collectives: u64,
}

type Sides<'a> = BTreeMap<usize, &'a CommunicatorReport>;

/// One collective, on the ranks that timed it.
type Timings<'a> = BTreeMap<usize, &'a CallReport>;

pub fn rank(reports: &Reports<'_>) -> Vec<Straggler> {
    let blameless = |rank| Straggler { rank, caused_wait_s: 0.0, collectives: 0 };
    let mut stragglers = Vec::from_iter((0..reports.members.len()).map(blameless));
    for sides in reports.communicators.values() {
        for timings in comparable(sides).values() {
            let Some(last) = last_to_come(reports, sides, timings) else { continue };
            let own = timings.get(&last).map_or(0, |call| call.duration_us);
            let waits = timings.values().map(|call| seconds(call.duration_us.saturating_sub(own)));
            stragglers[last].caused_wait_s += waits.sum::<f64>();
            stragglers[last].collectives += 1;
        }
    }
    stragglers.retain(|straggler| straggler.caused_wait_s > 0.0);
    stragglers.sort_by(|a, b| b.caused_wait_s.total_cmp(&a.caused_wait_s));
    stragglers
}

/// The collectives that every rank has finished and none has forgotten, by number.
fn comparable<'a>(sides: &Sides<'a>) -> BTreeMap<u64, Timings<'a>> {
    let finished = |side: &&CommunicatorReport| {
        let running = side.current.as_ref().and_then(|call| call.number);
        running.map_or(side.calls, |number| number.saturating_sub(1))
    };
    let first = sides.values().map(|side| side.recent_from).max().unwrap_or(0);
    let numbers = first..=sides.values().map(finished).min().unwrap_or(0);
    let mut collectives = BTreeMap::<_, Timings<'_>>::new();
    for (&rank, side) in sides {
        for call in &side.recent {
            if let Some(number) = call.number.filter(|number| numbers.contains(number)) {
                collectives.entry(number).or_default().insert(rank, call);
            }
        }
    }
    collectives
}

/// In a reduce, say, many ranks are quick without being late. So this follows the longest wait from
/// peer to peer, up to one that hardly waited itself, and goes by duration alone only if that fails.
fn last_to_come(reports: &Reports<'_>, sides: &Sides<'_>, timings: &Timings<'_>) -> Option<usize> {
    let duration = |rank: &usize| timings.get(rank).map_or(0, |call| call.duration_us);
    let mut rank = timings.keys().copied().max_by_key(duration)?;
    let (longest, mut seen) = (duration(&rank), BTreeSet::new());
    while seen.insert(rank)
        && let Some(peer) = timings.get(&rank).and_then(|call| reports.rank_of(call.peer?))
    {
        if duration(&peer) < longest / 2 {
            // Nothing is known of a peer that has not answered.
            return sides.contains_key(&peer).then_some(peer);
        }
        rank = peer;
    }
    let quickest = sides.keys().copied().min_by_key(duration)?;
    let ties = sides.keys().filter(|rank| duration(rank) == duration(&quickest)).count();
    let have_all_answered = sides.len() == sides[&quickest].size as usize;
    (ties == 1 && have_all_answered).then_some(quickest)
}
