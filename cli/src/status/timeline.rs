//! The ranks' recent calls in the Trace Event format, which Perfetto opens.
//!
//! Each rank is a process there. Calls on one track must not overlap, so a communicator has as many
//! tracks as it has had calls in flight at once.

use outrigger_fabric::job::inspect::{CallReport, MemberReport};
use serde_json::{Value, json};

use super::job::{Reports, process};

pub fn trace(report: &[MemberReport]) -> Value {
    let (reports, mut events) = (Reports::new(report), Vec::new());
    let name = |kind: &str, pid: usize, tid: usize, name: String| json!({"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": name}});
    let mut last_track = report.len();
    for (rank, member) in report.iter().enumerate() {
        // Viewers take process 0 for the kernel.
        let pid = rank + 1;
        events.push(name("process_name", pid, pid, format!("rank {rank} on {}", member.host)));
        let Some(own) = process(member) else { continue };
        for side in &own.communicators {
            let ended = side.recent.iter().map(|call| (call, false));
            let mut calls = Vec::from_iter(ended.chain(side.current.iter().map(|it| (it, true))));
            let start = |call: &CallReport| own.time_us.saturating_sub(call.age_us);
            calls.sort_by_key(|(call, _)| start(call));
            // Each track's id, and when its last call ended.
            let mut tracks = Vec::<(usize, u64)>::new();
            for (call, is_running) in calls {
                let free = tracks.iter().position(|&(_, end)| end <= start(call));
                let index = free.unwrap_or_else(|| {
                    last_track += 1;
                    let title = format!("communicator {}", reports.name(side.name));
                    events.push(name("thread_name", pid, last_track, title));
                    tracks.push((last_track, 0));
                    tracks.len() - 1
                });
                tracks[index].1 = start(call).saturating_add(call.duration_us);
                let peer = call.peer.and_then(|peer| reports.rank_of(peer));
                events.push(json!({
                    "ph": "X", "name": call.call, "pid": pid, "tid": tracks[index].0,
                    "ts": start(call), "dur": call.duration_us,
                    "args": {"number": call.number, "waited_for": peer, "is_running": is_running},
                }));
            }
        }
    }
    json!({"traceEvents": events})
}
