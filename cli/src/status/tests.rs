//! The analysis, on made-up reports. A rank's endpoint has the rank's own number.

use outrigger_fabric::job::inspect::{
    CallReport, CommunicatorReport, MemberReport, ProcessReport, Reply,
};

use super::job::Job;
use super::local::LocalJob;
use super::{metrics, text, timeline};

fn call(number: u64, peer: Option<u64>, duration_us: u64) -> CallReport {
    let (call, number) = ("barrier".into(), Some(number));
    CallReport { call, number, peer, age_us: duration_us, duration_us }
}

/// A side of communicator `id` that has made `calls`, and has perhaps waited seconds in the last.
fn side(id: u64, members: &[u64], calls: u64, waited_s: Option<u64>) -> CommunicatorReport {
    CommunicatorReport {
        name: (members[0], id),
        size: members.len() as u32,
        members: members.into(),
        calls,
        current: waited_s.map(|waited| call(calls, None, waited * 1_000_000)),
        ..CommunicatorReport::default()
    }
}

fn report(ranks: impl IntoIterator<Item = Vec<CommunicatorReport>>) -> Vec<MemberReport> {
    let member = |(communicators, endpoint)| {
        let process = ProcessReport { communicators, time_us: 1 << 40, ..Default::default() };
        let reply = Reply::Here(Box::new(process));
        MemberReport { endpoint, host: "node".into(), is_threadless: false, reply }
    };
    ranks.into_iter().zip(0..).map(member).collect()
}

fn job(report: &[MemberReport]) -> Job {
    let (command, pids, stopped_pids, processes) = Default::default();
    let id = "1".to_owned().try_into().unwrap();
    Job::new(&LocalJob { id, uid: 0, command, pids, stopped_pids, processes }, report, &[])
}

#[test]
fn a_search_for_jobs_that_never_ends_is_given_up() {
    let stuck = || loop {
        std::thread::park();
    };
    let error = super::by_deadline::<()>(std::time::Instant::now(), stuck).unwrap_err();
    assert_eq!(error.kind(), outrigger::ErrorKind::Timeout);
}

#[test]
fn waits_are_followed_across_communicators() {
    let mut report = report([
        vec![side(1, &[0, 1], 5, Some(9))],
        vec![side(1, &[0, 1], 4, None), side(2, &[1, 2], 3, Some(8))],
        vec![side(2, &[1, 2], 2, None)],
    ]);
    let culprit = job(&report).culprit;
    assert_eq!(culprit.ranks, [2]);
    assert!(culprit.sentence.contains("outside any call, and rank 0 has waited 9.0 s"));
    report[2].reply = Reply::Silent;
    assert!(job(&report).culprit.sentence.starts_with("Rank 2 on node is stopped or cut off"));
    report[2].reply = Reply::NotAsked;
    let culprit = job(&report).culprit;
    assert_eq!(culprit.ranks, [0; 0]);
    assert!(culprit.sentence.ends_with("barrier (no answer in time from: 2)."));
}

#[test]
fn a_deadlock_names_only_its_own_ranks() {
    let report = report([
        vec![side(1, &[0, 1], 1, Some(9))],
        vec![side(1, &[0, 1], 0, None), side(2, &[1, 2], 1, Some(5))],
        vec![side(2, &[1, 2], 0, None), side(3, &[2, 3], 1, Some(5)), side(4, &[2, 3], 0, None)],
        vec![side(3, &[2, 3], 0, None), side(4, &[2, 3], 1, Some(5))],
    ]);
    assert!(job(&report).culprit.sentence.starts_with("Ranks 2, 3 wait for each other"));
}

#[test]
fn nobody_is_blamed_for_a_short_wait_or_for_a_call_that_all_have_made() {
    let short = job(&report([vec![side(1, &[0, 1], 5, Some(0))], vec![side(1, &[0, 1], 4, None)]]));
    assert!(short.culprit.ranks.is_empty() && short.culprit.sentence.starts_with("No call"));
    let made = job(&report([0, 1].map(|_| vec![side(1, &[0, 1], 5, Some(9))])));
    assert!(made.culprit.ranks.is_empty() && made.culprit.sentence.starts_with("Every rank"));
}

#[test]
fn a_straggler_is_charged_for_those_who_waited_through_others() {
    let stragglers = |recent: [Vec<CallReport>; 4], recent_from| {
        let with =
            |recent| CommunicatorReport { recent, recent_from, ..side(1, &[0, 1, 2, 3], 2, None) };
        let all = job(&report(recent.map(|recent| vec![with(recent)]))).stragglers;
        Vec::from_iter(all.iter().map(|it| (it.rank, it.caused_wait_s)))
    };
    // Rank 2 is as quick as rank 3, but nobody waited for it.
    let chain =
        [vec![call(1, Some(1), 3_000_000)], vec![call(1, Some(3), 2_000_000)], vec![], vec![]];
    assert_eq!(stragglers(chain.clone(), 1), [(3, 5.0)]);
    assert_eq!(stragglers(chain, 2), []);
    let offloaded = [3, 3, 1, 3].map(|seconds| vec![call(2, None, seconds * 1_000_000)]);
    assert_eq!(stragglers(offloaded, 1), [(2, 6.0)]);
}

#[test]
fn a_host_name_stays_text() {
    let mut report = report([vec![side(1, &[0], 0, None)]]);
    report[0].host = format!("a\"}} 1\nforged\x1b[2J{}", "x".repeat(70_000));
    report[0].reply = Reply::Silent;
    let job = job(&report);
    let (text, page) = (text::describe(&job), metrics::render(&[job]));
    assert!(!text.contains('\x1b') && text.contains(r"\nforged"));
    assert!(page.contains(r#"host="a\"} 1?forged?[2J"#));
}

#[test]
fn calls_that_overlap_get_tracks_of_their_own() {
    let timed = |age_us, duration_us| CallReport { age_us, ..call(1, None, duration_us) };
    let recent = vec![timed(100, 50), timed(80, 50), timed(40, 10)];
    let side = CommunicatorReport { recent, ..side(1, &[0], 3, None) };
    let trace = timeline::trace(&report([vec![side]]));
    let calls = trace["traceEvents"].as_array().unwrap().iter().filter(|it| it["ph"] == "X");
    assert_eq!(Vec::from_iter(calls.map(|it| it["tid"].as_u64().unwrap())), [2, 3, 2]);
}
