//! Follows the waits from the longest one to whoever holds the job up.

use std::collections::BTreeSet;

use outrigger_fabric::timeouts::LONG_WAIT;
use serde::Serialize;

use super::job::{Rank, State};
use super::text::{abridge, name_call};

#[derive(Serialize)]
pub struct Culprit {
    pub ranks: Vec<usize>,
    pub sentence: String,
}

pub fn find(ranks: &[Rank]) -> Culprit {
    let mut culprit = follow_waits(ranks);
    let unheard = |it: &&Rank| matches!(it.state, State::NotAsked | State::Slow);
    let unheard = ranks.iter().filter(unheard).map(|it| it.rank);
    let unheard = abridge(unheard.filter(|rank| !culprit.ranks.contains(rank)));
    if !unheard.is_empty() {
        culprit.sentence.pop();
        culprit.sentence += &format!(" (no answer in time from: {unheard}).");
    }
    culprit
}

fn follow_waits(ranks: &[Rank]) -> Culprit {
    let waits = ranks.iter().flat_map(|rank| rank.waits().map(move |wait| (rank, wait)));
    let longest = waits.max_by(|(_, (_, a)), (_, (_, b))| a.waited_s.total_cmp(&b.waited_s));
    let Some((waiter, (communicator, wait))) =
        longest.filter(|(_, (_, wait))| wait.waited_s >= LONG_WAIT.as_secs_f64())
    else {
        return without_long_wait(ranks);
    };
    let (call, name, waited) = (name_call(wait), &communicator.name, wait.waited_s);
    let effect =
        format!("rank {} has waited {waited:.1} s on communicator {name} in {call}", waiter.rank);
    let awaited = awaited_by(ranks, [waiter.rank]);
    let among = |test: fn(&Rank) -> bool| {
        Vec::from_iter(awaited.iter().map(|&rank| &ranks[rank]).filter(|rank| test(rank)))
    };
    // A host does not see which peer its daemon waits for, so any daemon that is silent counts.
    let daemons = Vec::from_iter(ranks.iter().filter(|rank| has_silent_daemon(rank)));
    let idle = among(|rank| rank.state == State::Answering && rank.waits().next().is_none());
    if let Some(culprit) = [among(is_lost), daemons, idle].iter().find_map(|it| blame(it)) {
        return Culprit { sentence: format!("{}, and {effect}.", culprit.sentence), ..culprit };
    }
    // Whoever merely waits behind a cycle is awaited by none of its ranks.
    let mut cycle = awaited;
    loop {
        let next = awaited_by(ranks, cycle.iter().copied());
        if next == cycle {
            break;
        }
        cycle = next;
    }
    if wait.is_made_by_all {
        let why = "Every rank has made the call, so its data is still moving or a link is stalled";
        return Culprit { ranks: Vec::new(), sentence: format!("{why}: {effect}.") };
    }
    let sentence = match cycle.is_empty() {
        true => format!("No rank is known to be at fault, but {effect}."),
        false => format!("Ranks {} wait for each other, and {effect}.", abridge(cycle.iter())),
    };
    Culprit { ranks: cycle.into_iter().collect(), sentence }
}

/// Every rank that one of `waiters` waits for, directly or through others.
fn awaited_by(ranks: &[Rank], waiters: impl IntoIterator<Item = usize>) -> BTreeSet<usize> {
    let (mut awaited, mut next) = (BTreeSet::new(), Vec::from_iter(waiters));
    while let Some(rank) = next.pop() {
        let peers = ranks[rank].waits().flat_map(|(_, wait)| &wait.waits_for);
        next.extend(peers.filter(|&&peer| awaited.insert(peer)));
    }
    awaited
}

fn without_long_wait(ranks: &[Rank]) -> Culprit {
    let faulty = ranks.iter().filter(|rank| is_lost(rank) || has_silent_daemon(rank));
    let culprit = blame(&Vec::from_iter(faulty));
    let working = |rank: &Rank| rank.communicators.iter().any(|it| it.failure.is_none());
    let failures = ranks.iter().filter(|rank| !working(rank)).flat_map(|it| &it.communicators);
    let sentence = match (failures.filter_map(|it| it.failure.as_ref()).next(), &culprit) {
        (Some(failure), _) => format!("The job has failed: {failure}."),
        (None, Some(culprit)) => format!("{}.", culprit.sentence),
        (None, None) => format!("No call has waited for as long as {LONG_WAIT:?}."),
    };
    Culprit { ranks: culprit.map(|it| it.ranks).unwrap_or_default(), sentence }
}

fn is_lost(rank: &Rank) -> bool {
    !matches!(rank.state, State::Answering | State::NotAsked)
}

fn has_silent_daemon(rank: &Rank) -> bool {
    rank.daemon.as_ref().is_some_and(|daemon| !daemon.is_answering)
}

/// Says what is wrong with the first of `ranks`.
fn blame(ranks: &[&Rank]) -> Option<Culprit> {
    let (Rank { rank, host, pid, state, daemon, .. }, others) = ranks.split_first()?;
    let pid = pid.map(|pid| format!(" (process {pid})")).unwrap_or_default();
    let fault = match daemon.as_ref().filter(|daemon| !daemon.is_answering) {
        Some(daemon) => format!("has a daemon at {} that is stopped or cut off", daemon.address),
        None if *state == State::Answering => "is outside any call".to_owned(),
        None => state.to_string(),
    };
    let others = match others {
        [] => String::new(),
        _ => format!(" (also at fault: {})", abridge(others.iter().map(|it| it.rank))),
    };
    let sentence = format!("Rank {rank} on {host}{pid} {fault}{others}");
    Some(Culprit { ranks: ranks.iter().map(|it| it.rank).collect(), sentence })
}
