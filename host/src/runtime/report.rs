//! Describes an endpoint's communicators and links, for `outrigger status`.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant, SystemTime};

use futures::channel::oneshot;
use outrigger_core::mux::CommunicatorId;
use outrigger_fabric::endpoint::{Member, PeerStats};
use outrigger_fabric::job::inspect::{
    CallReport, CommunicatorReport, DaemonReport, LinkEnds, LinkReport, ProcessReport, Query,
};
use outrigger_fabric::lock;
use outrigger_fabric::task::{pause, unless};
use outrigger_fabric::timeouts::{DAEMON_REPORT, backoff};

use super::history::Record;
use super::{Driver, Runtime, State};
use crate::offload::DaemonConnection;

/// These bound the time for which a report holds the worker.
const MOST_COMMUNICATORS: usize = 1024;
const MOST_WITH_LINKS: usize = 64;

/// Reports hold this lock for as long as they hold the runtime. Its owner can so make sure that the
/// runtime does not end on a report's thread, which the process would not wait for.
pub type SharedRuntime = Arc<Mutex<Weak<Runtime>>>;

/// A query that waits for the thread that holds the worker.
pub type Pending = (Query, oneshot::Sender<Snapshot>);

pub struct Snapshot {
    report: ProcessReport,
    /// The daemon, and the communicator to ask it about.
    daemon: Option<(Arc<DaemonConnection>, CommunicatorId, Arc<[Member]>)>,
}

pub async fn report(reported: SharedRuntime, query: Query) -> Option<ProcessReport> {
    let Snapshot { mut report, daemon } = snapshot(&reported, query).await?;
    if let Some((daemon, id, members)) = daemon {
        let address = daemon.address.clone();
        let answer = daemon.query(id, DAEMON_REPORT).await;
        report.daemon = Some(DaemonReport { address, is_answering: answer.is_some() });
        let links = answer.into_iter().flat_map(|answer| answer.links);
        report.links.extend(links.filter_map(|PeerStats { rank, transport, link, .. }| {
            let route = LinkEnds::Daemons(members.get(rank)?.address.endpoint);
            Some(LinkReport { endpoint: 0, route, transport, stats: link })
        }));
    }
    Some(report)
}

/// It never waits for the worker's lock: a busy caller may keep that from it, and with no threads this
/// task runs under it. The holder takes the snapshot when it steps aside, or this finds the lock free.
async fn snapshot(reported: &SharedRuntime, query: Query) -> Option<Snapshot> {
    let (sender, mut answer) = oneshot::channel();
    with_runtime(reported, |runtime| {
        let mut pending = lock(&runtime.pending_reports);
        pending.push((query, sender));
        runtime.contenders.fetch_add(1, Ordering::Relaxed);
    })?;
    let started = Instant::now();
    loop {
        with_runtime(reported, |runtime| match runtime.state.try_lock() {
            Ok(mut state) => runtime.take_pending_snapshots(&mut state),
            Err(_) => runtime.wakeup.signal(),
        })?;
        if let Some(snapshot) = unless(&mut answer, pause(backoff(started.elapsed()))).await {
            return snapshot.ok();
        }
    }
}

fn with_runtime(reported: &SharedRuntime, work: impl FnOnce(&Runtime)) -> Option<()> {
    lock(reported).upgrade().map(|runtime| work(&runtime))
}

impl Runtime {
    #[cold]
    pub(super) fn take_pending_snapshots(&self, state: &mut State) {
        let pending = std::mem::take(&mut *lock(&self.pending_reports));
        for (query, sender) in pending {
            self.contenders.fetch_sub(1, Ordering::Relaxed);
            drop(sender.send(state.snapshot(query)));
        }
    }
}

impl State {
    fn snapshot(&mut self, query: Query) -> Snapshot {
        let (worker, now) = (&mut self.worker, Instant::now());
        let time_us = micros(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        let mut keys = worker.keys();
        keys.sort_by_cached_key(|&key| {
            let Driver { calls, group, .. } = worker.get(key);
            (calls.running == 0, Reverse(group.size()), group.id())
        });
        keys.truncate(MOST_COMMUNICATORS);
        let drivers = || keys.iter().map(|&key| worker.get(key));
        let with_records = drivers().filter(|it| !it.calls.history.records.is_empty()).count();
        let most_calls = query.most_calls as usize / with_records.max(1);
        let communicators = drivers().map(|it| it.report(query, most_calls, now)).collect();
        let daemon = drivers().filter(|it| it.failure().is_none()).find_map(|it| {
            let (connection, id) = it.offload.as_ref()?.daemon()?;
            Some((connection, id, Arc::clone(it.group.members())))
        });
        let mut links = BTreeMap::new();
        for &key in keys.iter().take(MOST_WITH_LINKS) {
            let (driver, own, _) = worker.enter(key);
            for PeerStats { rank, transport, link, .. } in own.stats() {
                let peer = driver.group.members()[rank].address.endpoint;
                links.insert(LinkEnds::Peer(peer), (transport, link));
            }
            links.extend((0..).map(LinkEnds::Worker).zip(own.offload_stats()));
        }
        let link =
            |(route, (transport, stats))| LinkReport { endpoint: 0, route, transport, stats };
        let (pid, links) = (std::process::id(), links.into_iter().map(link).collect());
        let report = ProcessReport { pid, time_us, communicators, links, ..Default::default() };
        Snapshot { report, daemon }
    }
}

impl Driver {
    fn report(&self, query: Query, most_calls: usize, now: Instant) -> CommunicatorReport {
        let (members, rank, history) =
            (self.group.members(), self.group.rank(), &self.calls.history);
        let endpoints = || members.iter().map(|member| member.address.endpoint);
        let describe = |record: &Record| CallReport {
            call: record.call.to_string(),
            number: record.number,
            peer: record.peer.and_then(|it| Some(members.get(it as usize)?.address.endpoint)),
            age_us: micros(now.saturating_duration_since(record.started)),
            duration_us: micros(record.duration),
        };
        let current = self.calls.oldest(self.stalled_since, now).map(|mut record| {
            let stall = self.engine.stall().filter(|stall| !stall.call.collective.is_tagged());
            let stall = stall.filter(|stall| Some(stall.number) == record.number);
            record.peer = record.peer.or(stall.and_then(|stall| stall.peer));
            describe(&record)
        });
        let lists_members = members[rank as usize].address.endpoint == query.asker
            || (current.is_some() && endpoints().all(|it| it != query.asker));
        let skipped = history.records.len().saturating_sub(most_calls);
        let last_skipped = history.records.range(..skipped).filter_map(|it| it.number).max();
        let (offloaded_calls, offloaded_bytes) =
            self.offload.as_ref().map(|client| client.offloaded).unwrap_or_default();
        CommunicatorReport {
            name: (members[0].address.endpoint, members[0].id),
            rank,
            size: self.group.size(),
            members: if lists_members { endpoints().collect() } else { Vec::new() },
            calls: self.engine.submitted(),
            offloaded_calls,
            offloaded_bytes,
            current,
            recent: history.records.range(skipped..).map(describe).collect(),
            recent_from: last_skipped.unwrap_or(0).max(history.forgotten) + 1,
            failure: self.failure().map(|error| error.to_string()),
        }
    }

    /// Keeps the history up to date when nothing moves, since that is when calls wait.
    pub(super) fn note_waiting(&mut self, now: Instant) {
        self.calls.history.leak(now);
        if self.calls.running > 0 {
            self.calls.time_newest(now);
            if let Some(stall) = self.engine.stall().filter(|it| !it.call.collective.is_tagged())
                && let Some(peer) = stall.peer
            {
                self.calls.history.note_wait(stall.number, peer, now);
            }
        }
    }
}

fn micros(time: Duration) -> u64 {
    time.as_micros() as u64
}
