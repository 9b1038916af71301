//! Asks every process of a job for its report.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{Stream, StreamExt, stream};
use itertools::Itertools;
use outrigger_core::Rank;

use super::{JobReport, MemberReport, Query, Reply, siblings};
use crate::connect::PeerRequest;
use crate::job::control::Shared;
use crate::job::membership::Membership;
use crate::job::status_query::MAX_QUERIES;
use crate::session::MAX_LIST_BYTES;
use crate::task::{pause, unless};
use crate::timeouts::{JOB_STATUS, RANK_REPORT};
use crate::{ErrorKind, lock};

/// The most recent calls in a job's report. Its ranks share them equally.
const MOST_CALLS: usize = 16 << 10;

/// The job's processes with no reply yet, and each one's place and reply as that comes.
pub fn gather(
    shared: Arc<Shared>,
    time: Duration,
) -> (JobReport, impl Stream<Item = (usize, Reply)>) {
    let primary = shared.inspection.job.get().and_then(|job| job.primary.as_ref());
    let shared = primary.and_then(siblings::if_open).unwrap_or(shared);
    let (members, deadline) = (members(&shared), Instant::now() + time.min(JOB_STATUS));
    let most_calls = (MOST_CALLS / members.len().max(1)) as u32;
    let query = Query { asker: shared.identity.address.endpoint, most_calls };
    let unasked = |(of, rank): &(Arc<Membership>, Rank)| {
        let address = &of.members[*rank as usize].address;
        MemberReport {
            endpoint: address.endpoint,
            host: address.node.name.clone(),
            is_threadless: address.is_threadless,
            reply: Reply::NotAsked,
        }
    };
    let report = members.iter().map(unasked).collect();
    let replies = stream::iter(members.into_iter().enumerate()).map(move |(index, (of, rank))| {
        let shared = Arc::clone(&shared);
        async move {
            let left = deadline.saturating_duration_since(Instant::now());
            // One that had no fair time to answer must not be taken for stopped.
            let late = if left < RANK_REPORT { Reply::NotAsked } else { Reply::Silent };
            let reply = match left.is_zero() {
                true => None,
                false => unless(ask(&shared, &of, rank, query, deadline), pause(left)).await,
            };
            (index, reply.flatten().unwrap_or(late))
        }
    });
    (report, replies.buffer_unordered(MAX_QUERIES))
}

/// Each process once, as a rank of some communicator. One that a shrink has replaced counts only if
/// there is no other, so that the ranks which were left out are no longer the job's.
fn members(shared: &Arc<Shared>) -> Vec<(Arc<Membership>, Rank)> {
    let mut all = shared.with(|state| {
        Vec::from_iter(state.monitors.values().map(|monitor| Arc::clone(&monitor.membership)))
    });
    let works = |it: &Arc<Membership>| lock(&it.events).failure.is_none();
    let is_replaced = |it: &Arc<Membership>| lock(&it.events).regrouped;
    all.sort_by_cached_key(|it| (is_replaced(it), Reverse(it.size()), !works(it), it.id()));
    if all.first().is_some_and(|first| !is_replaced(first)) {
        all.retain(|it| !is_replaced(it));
    }
    let ranks = all.iter().flat_map(|it| (0..it.size()).map(move |rank| (it, rank)));
    let unique = ranks.unique_by(|(it, rank)| it.members[*rank as usize].address.endpoint);
    unique.map(|(it, rank)| (Arc::clone(it), rank)).collect()
}

/// `None` if the rank is silent.
async fn ask(
    shared: &Shared,
    membership: &Membership,
    rank: Rank,
    query: Query,
    deadline: Instant,
) -> Option<Reply> {
    let report = if rank == membership.rank {
        siblings::report(shared, query).await
    } else {
        match membership.connect(rank, |_| PeerRequest::Report(query.most_calls), deadline).await {
            Ok(mut connection) => {
                connection.limit_bytes = MAX_LIST_BYTES;
                match connection.receive().await {
                    Ok(report) => report,
                    // It is serving too many queries.
                    Err(error) if error.kind() == ErrorKind::PeerLost => {
                        return Some(Reply::NotAsked);
                    }
                    Err(_) => return None,
                }
            }
            Err(error) if error.kind() == ErrorKind::PeerLost => None,
            Err(error) => return (error.kind() == ErrorKind::System).then_some(Reply::NotAsked),
        }
    };
    Some(report.map_or(Reply::Gone, |report| Reply::Here(Box::new(report))))
}
