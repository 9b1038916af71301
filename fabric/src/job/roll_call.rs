//! Asking the other ranks how far they have come.
//!
//! A rank's switchboard answers, not its application. So a rank that never makes a call answers and
//! is behind, while one that is stopped or cut off is silent. So is one with no threads, while its
//! program is busy.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use outrigger_core::Rank;
use serde::{Deserialize, Serialize};

use super::abridge;
use super::tally::Tally;
use super::watch::Watch;
use crate::connect::Errand;
use crate::task::all;
use crate::{Error, ErrorKind, Result};

/// A rank that has not answered by then counts as silent.
pub const PATIENCE: Duration = Duration::from_millis(1500);
/// A roll call asks no further ranks after this long.
const LONGEST: Duration = Duration::from_secs(5);
/// How many ranks are asked at once.
pub const ASKERS: usize = 32;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Status {
    pub calls: u64,
    pub regrouping: bool,
    pub regrouped: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Answer {
    Here(Status),
    /// It is stopped, or cut off, or has no threads and is busy.
    Silent,
    /// Nothing of it listens at its address.
    Gone,
}

/// Asks `ranks`, for as long as `go_on` holds. Fails only for want of this rank's own resources.
pub async fn census(
    watch: &Watch,
    ranks: &[Rank],
    patience: Duration,
    go_on: impl Fn() -> bool,
) -> Result<BTreeMap<Rank, Answer>> {
    let (queue, answers) = (RefCell::new(ranks.iter()), RefCell::new(Vec::new()));
    let next = || queue.borrow_mut().next().filter(|_| go_on());
    let asker = |_| async {
        while let Some(&rank) = next() {
            let answer = ask(watch, rank, patience).await;
            answers.borrow_mut().push(answer.map(|answer| (rank, answer)));
        }
    };
    all((0..ranks.len().min(ASKERS)).map(asker)).await;
    answers.into_inner().into_iter().collect()
}

async fn ask(watch: &Watch, rank: Rank, patience: Duration) -> Result<Answer> {
    let call = watch.member.call(rank, Errand::Status, Instant::now() + patience);
    match async { call.await?.hear().await }.await {
        Ok(status) => Ok(Answer::Here(status)),
        Err(error) if error.kind() == ErrorKind::System => Err(error),
        Err(error) if error.kind() == ErrorKind::Timeout => Ok(Answer::Silent),
        Err(_) => Ok(Answer::Gone),
    }
}

/// The error for call number `sequence`, or for a transfer, which has `waited` in vain.
pub async fn explain(watch: &Watch, sequence: Option<u64>, waited: Duration) -> Error {
    let (call, all_are_well, sequence) = match sequence {
        Some(sequence) => (format!("call {sequence}"), "has made it", sequence),
        // No rank is behind for a transfer, however few collectives it has made.
        None => ("the transfer".to_owned(), "has answered", 0),
    };
    let (member, size) = (&watch.member, watch.size());
    // Each rank starts in a different place, and the first to finish tells the rest.
    let others: Vec<_> = (1..size).map(|step| (member.rank + step) % size).collect();
    let deadline = Instant::now() + LONGEST;
    let go_on = || Instant::now() < deadline && watch.news().failure.is_none();
    let answers = census(watch, &others, PATIENCE, go_on).await;
    let news = watch.news();
    if let Some(failure) = news.failure {
        return failure;
    }
    let timeout = |why: &str| {
        let waited = waited.as_secs_f64();
        Error::new(ErrorKind::Timeout, format!("{call} timed out after {waited:.1} s: {why}"))
    };
    let answers = match answers {
        Ok(answers) => answers,
        Err(error) => return timeout(&format!("the other ranks could not be asked ({error})")),
    };
    let fault = |(&rank, &answer): (&Rank, &Answer)| {
        let fault = match (answer, news.departed) {
            (Answer::Here(status), _) if status.calls >= sequence => return None,
            (Answer::Here(status), _) => {
                format!("has not made it (last sequence {})", status.calls)
            }
            (Answer::Silent, _) => {
                let calls = Tally::read(&member.contacts[rank as usize]);
                let calls = calls.map_or("unknown".to_owned(), |calls| calls.to_string());
                let causes = match member.is_threadless(rank) {
                    true => "has no threads and is not calling progress, or is stopped or cut off",
                    false => "is stopped or cut off",
                };
                format!("{causes} (last sequence {calls})")
            }
            (Answer::Gone, Some((_, calls))) if calls >= sequence => return None,
            (Answer::Gone, Some((first, calls))) if first == rank => {
                format!("has left (last sequence {calls})")
            }
            (Answer::Gone, _) => "has left or is cut off".to_owned(),
        };
        Some((rank, format!("{} {fault}", member.name(rank))))
    };
    let (ranks, faults): (Vec<_>, Vec<_>) = answers.iter().filter_map(fault).unzip();
    let mut why = match faults.is_empty() {
        true => format!("every rank asked {all_are_well}, so a link is stalled"),
        false => abridge(faults.into_iter(), "; "),
    };
    if answers.len() < others.len() {
        why += &format!(" (there was time to ask {} of {} ranks)", answers.len(), others.len());
    }
    timeout(&why).blaming(ranks)
}
