//! `outrigger paths probe` and `OUTRIGGER_LANES=auto`, where there is no fabric.

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::support::{Finish, OUTRIGGER, Sandbox};

/// A probe in which each rank is a host, at a loopback address of its own.
fn probe(sandbox: &Sandbox, ranks: u32, arguments: &str) -> Command {
    let script = format!("OUTRIGGER_ADDR=127.0.0.1$RANK exec \"$0\" paths probe {arguments}");
    let mut command = sandbox.outrigger(&format!("run -n {ranks} -- sh -c"));
    command.args([&script, OUTRIGGER]);
    command
}

#[test]
fn every_direction_is_reported_and_none_is_pinned_without_cause() {
    let sandbox = Sandbox::new();
    let outcome = probe(&sandbox, 3, "--traffic 2M --json --out a/b").outcome();
    assert_eq!(outcome.code, Some(0), "{outcome:?}");
    assert!(outcome.stderr.contains("2 done, 1 pair of hosts to go"), "{outcome:?}");
    let direction = |line| {
        let finding: Value = serde_json::from_str(line).unwrap();
        assert_eq!(finding["conclusion"], "out-of-budget");
        assert!((1..=1 << 20).contains(&finding["sent_bytes"].as_u64().unwrap()), "{finding}");
        ["source", "destination"].map(|end| &finding[end].as_str().unwrap()[9..]).concat()
    };
    let directions: Vec<_> = outcome.stdout.lines().map(direction).collect();
    assert_eq!(directions, ["01", "02", "10", "12", "20", "21"]);
    assert!(sandbox.outrigger("ports check a/b").succeeds().contains("valid, 0 pairs"));
    sandbox.outrigger("admin nslb set a/b/nslb.plan").succeeds();
    let plan = fs::read_to_string(sandbox.path("a/b/nslb.plan")).unwrap();
    assert_eq!(plan.matches("cannot tell within").count(), 6);
}

#[test]
fn what_is_in_the_way_of_the_files_stops_the_probe_and_is_kept() {
    for (name, cause) in [
        ("out/MultiQpSrcPort.cfg", "move it away"),
        ("out/nslb.plan", "move it away"),
        ("out", "--out out"),
    ] {
        let sandbox = Sandbox::new();
        sandbox.write(name, "mine");
        let outcome = probe(&sandbox, 2, "--out out").outcome();
        assert_eq!((outcome.code, &*outcome.stdout), (Some(1), ""));
        assert_eq!(outcome.stderr.matches(cause).count(), 2, "{outcome:?}");
        assert!(!outcome.stderr.contains("probing"));
        assert_eq!(fs::read_to_string(sandbox.path(name)).unwrap(), "mine");
    }
}

#[test]
fn what_cannot_be_probed_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.outrigger("paths probe").fails_with(&["no launcher"]);
    let mut alone = sandbox.outrigger("paths probe");
    alone.envs([("RANK", "0"), ("WORLD_SIZE", "1")]).fails_with(&["one host"]);
    for ports in ["61100", "5-5", "9-1", "0-9", "1-129", "65530-65536", "a-b"] {
        sandbox.outrigger(&format!("paths probe --ports {ports}")).fails_with(&["2 to 128 ports"]);
    }
    sandbox.outrigger("paths probe --traffic 1K").fails_with(&["at least 1M"]);
    sandbox.outrigger("paths probe --seconds 0").fails_with(&["--seconds"]);
}

#[test]
fn auto_sends_no_probe_within_a_host() {
    let sandbox = Sandbox::new();
    let auto = [("OUTRIGGER_LANES", "auto"), ("OUTRIGGER_LOG", "info")];
    let resolved = sandbox.outrigger("ports resolve ::1 ::2 --json").envs(auto).succeeds();
    assert_eq!(resolved, "{\"source\":\"auto\",\"line\":null,\"qps\":8,\"ports\":[]}\n");
    for more in ["--transport shm", "--transport tcp", "--transport tcp --dpu"] {
        let job = format!("perf allreduce -n 2 --sizes 1K --iters 1 --json {more}");
        let outcome = sandbox.outrigger(&job).envs(auto).outcome();
        assert_eq!(outcome.code, Some(0), "{outcome:?}");
        assert!(outcome.stdout.contains("\"lanes\":1,"), "{outcome:?}");
        assert!(!outcome.stderr.contains("probed"), "{outcome:?}");
    }
}
