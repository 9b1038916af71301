//! `outrigger doctor --job`.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::doctor::entry;
use crate::support::{Finish, OUTRIGGER, Outcome, Sandbox};

fn launched(sandbox: &Sandbox, job: &str, options: &str) -> Command {
    let mut command = sandbox.outrigger(&format!("run {job} --"));
    command.args([OUTRIGGER, "doctor", "--job"]).args(options.split_whitespace());
    command
}

/// A process that ends with its test.
struct Started(Child);

impl Drop for Started {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Runs a rank for each of `ports`, at which it finds its daemon, and returns rank 0's outcome.
fn with_daemons(sandbox: &Sandbox, ports: &[u16], meanwhile: impl FnOnce(&[Started])) -> Outcome {
    let root = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let rank = |rank: usize| {
        let mut command = sandbox.outrigger("doctor --job --seconds 5");
        command.envs([("OUTRIGGER_ROOT", &*root), ("OUTRIGGER_JOB_ID", &root)]);
        command.envs([("RANK", rank.to_string()), ("WORLD_SIZE", ports.len().to_string())]);
        command
            .envs([("XCCL_TEAM_DPU_ENABLE", "1"), ("XCCL_TEAM_DPU_SERVER_HOSTNAME", "127.0.0.1")]);
        command.env("XCCL_TEAM_DPU_SERVER_PORT", ports[rank].to_string());
        command
    };
    let others = Vec::from_iter((1..ports.len()).map(|it| Started(rank(it).spawn().unwrap())));
    std::thread::scope(|scope| {
        let first = scope.spawn(|| rank(0).outcome());
        meanwhile(&others);
        first.join().unwrap()
    })
}

fn daemon(sandbox: &Sandbox) -> (Started, u16) {
    let mut command = sandbox.outrigger("dpu-server --listen 127.0.0.1 --port 0");
    let mut daemon = Started(command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap());
    let line = BufReader::new(daemon.0.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
    (daemon, line.rsplit(':').next().unwrap().parse().unwrap())
}

/// Stands for a daemon that is stopped: its kernel accepts, and it says nothing.
fn silent_daemon() -> (TcpListener, u16) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

/// How many pairs have a rate under `topic`. On a busy machine some of them may be called slow.
fn timed(report: &str, topic: &str) -> usize {
    let entries = report.replace("\n ", " ");
    let entries =
        entries.lines().filter(|it| it[6..].starts_with(topic) && !it.starts_with("FAIL"));
    entries.map(|entry| entry.matches(") to ").count()).sum()
}

#[test]
fn each_pair_is_tried_and_one_report_is_printed() {
    let report = launched(&Sandbox::new(), "-n 3", "").succeeds();
    assert_eq!(entry(&report, "job"), "ok job 3 ranks on 1 host, 3 of 3 pairs tried");
    assert!(entry(&report, "rails").contains("over shm within a host"), "{report}");
    assert_eq!((timed(&report, "rails"), report.matches("SIMD").count()), (3, 1), "{report}");
    assert!(launched(&Sandbox::new(), "-n 1", "").succeeds().contains("0 of 0 pairs"));
}

#[test]
fn tcp_lanes_show_their_addresses_and_source_ports() {
    let sandbox = Sandbox::new();
    let [a, b] = [silent_daemon(), silent_daemon()].map(|(_, port)| port);
    sandbox.write("ports.cfg", format!("127.0.0.1,127.0.0.1={a},{b}\n"));
    let mut job = launched(&sandbox, "-n 2", "");
    job.envs([("OUTRIGGER_TRANSPORT", "tcp"), ("HCCL_RDMA_QP_PORT_CONFIG_PATH", "ports.cfg")]);
    let rails = entry(&job.succeeds(), "rails");
    let expected = format!("127.0.0.1 to 127.0.0.1; 2 lanes, source ports {a},{b}");
    assert!(rails.contains("over tcp") && rails.contains(&expected), "{rails}");
}

#[test]
fn a_larger_job_tries_a_sample() {
    let report = launched(&Sandbox::new(), "-n 10", "--verbose").succeeds();
    assert!(entry(&report, "job").ends_with("10 of 45 pairs tried"), "{report}");
    assert_eq!(timed(&report, "rails"), 10, "{report}");
}

#[test]
fn data_goes_through_each_daemon_and_between_them() {
    for transport in ["auto", "tcp"] {
        let sandbox = Sandbox::new();
        let report =
            launched(&sandbox, "-n 3 --dpu", "").env("OUTRIGGER_TRANSPORT", transport).succeeds();
        let counts = ["rails", "host to DPU", "DPU to DPU"].map(|topic| timed(&report, topic));
        assert_eq!(counts, [3; 3], "{report}");
    }
}

#[test]
fn a_lone_ranks_data_passes_through_its_daemon() {
    let sandbox = Sandbox::new();
    let (_daemon, port) = daemon(&sandbox);
    assert_eq!(with_daemons(&sandbox, &[port], |_| ()).code, Some(0));
    let status = sandbox.outrigger(&format!("dpus status 127.0.0.1:{port} --json")).succeeds();
    let status: serde_json::Value = serde_json::from_str(&status).unwrap();
    assert!(status["dpus"][0]["totals"]["bytes"].as_u64() >= Some(3 << 16), "{status}");
}

#[test]
fn a_silent_daemon_is_named_and_the_rest_is_still_tried() {
    let sandbox = Sandbox::new();
    let ((_daemon, live), (_silent, silent)) = (daemon(&sandbox), silent_daemon());
    let Outcome { code, stdout, .. } = with_daemons(&sandbox, &[live, silent, live], |_| ());
    let failed = stdout.split("FAIL  host to DPU").nth(1).and_then(|it| it.lines().nth(1));
    let is_named = |it: &str| it.contains("rank 1 ") && it.contains(&format!(":{silent}"));
    assert!(code == Some(1) && failed.is_some_and(is_named), "{stdout}");
    let counts = ["rails", "host to DPU", "DPU to DPU"].map(|topic| timed(&stdout, topic));
    assert_eq!(counts, [3, 2, 1], "{stdout}");
}

#[test]
fn a_rank_that_dies_or_stops_is_named() {
    let sandbox = Sandbox::new();
    let (_daemon, live) = daemon(&sandbox);
    for signal in [Signal::KILL, Signal::STOP] {
        let (listener, silent) = silent_daemon();
        let outcome = with_daemons(&sandbox, &[live, live, silent], |others| {
            let _mid_check = listener.accept().unwrap();
            kill_process(Pid::from_child(&others[1].0), signal).unwrap();
        });
        let job = entry(&outcome.stdout, "job");
        assert!(job.starts_with("FAIL") && job.contains("waiting for rank 2"), "{outcome:?}");
        assert_eq!((outcome.code, timed(&outcome.stdout, "host to DPU")), (Some(1), 2));
    }
}

#[test]
fn a_rank_that_never_comes_and_another_ranks_problem_are_reported() {
    let sandbox = Sandbox::new();
    let mut alone = sandbox.outrigger("doctor --job");
    alone.envs([("RANK", "0"), ("WORLD_SIZE", "2"), ("OUTRIGGER_CONNECT_TIMEOUT", "0.3")]);
    alone.env("MASTER_ADDR", "127.0.0.1").env("OUTRIGGER_JOB_ID", sandbox.path("job"));
    let outcome = alone.outcome();
    assert!(
        outcome.code == Some(1) && entry(&outcome.stdout, "job").contains("rank 1"),
        "{outcome:?}"
    );

    let script = "[ $RANK = 0 ] || ulimit -n 200; exec \"$0\" doctor --job";
    let report = sandbox.outrigger("run -n 3 -- sh -c").args([script, OUTRIGGER]).succeeds();
    let entry =
        entry(report.split_once("ok    job").unwrap().1.split_once('\n').unwrap().1, "descriptors");
    assert!(
        entry.starts_with("warn descriptors 200 on rank 1 (") && entry.contains("rank 2"),
        "{entry}"
    );
    sandbox.outrigger("doctor --verbose").fails_with(&["--job"]);
}
