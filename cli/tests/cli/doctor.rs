//! `outrigger doctor`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use crate::support::{Finish, OUTRIGGER, Sandbox};

/// The report's entry on `topic`, with the lines under it and single spaces.
#[track_caller]
pub fn entry(report: &str, topic: &str) -> String {
    let entries = report.replace("\n ", " ");
    let found = entries.lines().find(|line| line[6..].starts_with(topic));
    let found = found.unwrap_or_else(|| panic!("no {topic} in {report}"));
    Vec::from_iter(found.split_whitespace()).join(" ")
}

#[test]
fn every_topic_is_reported_with_the_settings_in_force() {
    let mut doctor = Sandbox::new().outrigger("doctor");
    doctor.current_dir("/").env("HCCL_RDMA_SL", "3").env("HCCL_RDMA_QPS_PER_CONNECTION", "4");
    let report =
        doctor.env("TORCH_UCC_TLS", "dpu").env("XCCL_TEAM_DPU_SERVER_HOSTNAME", "::1").succeeds();
    for topic in ["version", "SIMD", "memlock", "huge pages", "descriptors", "io_uring", "RDMA"] {
        let entry = entry(&report, topic);
        assert_eq!(entry.starts_with("warn"), entry.contains("fix: "), "{entry}");
    }
    assert!(entry(&report, "addresses").contains("127.0.0.1/8"), "{report}");
    assert!(entry(&report, "offload").contains("[::1]:13337"), "{report}");
    let settings = entry(&report, "settings");
    assert!(settings.contains("HCCL_RDMA_SL=3") && settings.contains("4 unpinned"), "{report}");
}

#[test]
fn low_limits_get_their_fixes() {
    let sandbox = Sandbox::new();
    let script = "ulimit -l 32; ulimit -n 100; exec \"$0\" doctor";
    let report = sandbox.command("sh").args(["-c", script, OUTRIGGER]).succeeds();
    assert!(entry(&report, "memlock").starts_with("warn memlock 32 KiB fix: "), "{report}");
    assert!(entry(&report, "descriptors").starts_with("warn descriptors 100 fix: "), "{report}");
}

#[test]
fn a_weak_secret_gets_a_warning() {
    let (sandbox, file) = (Sandbox::new(), tempfile::NamedTempFile::new().unwrap());
    let report = |secret: &str, mode| {
        fs::write(&file, secret).unwrap();
        fs::set_permissions(&file, Permissions::from_mode(mode)).unwrap();
        sandbox.outrigger("doctor").env("OUTRIGGER_SECRET_FILE", file.path()).outcome().stdout
    };
    let long = "long enough not to be guessed";
    for (secret, mode, words) in [("short", 0o600, "can be guessed"), (long, 0o644, "chmod o-r")] {
        let found = entry(&report(secret, mode), "secret");
        assert!(found.starts_with("warn") && found.contains(words), "{found}");
    }
    assert!(!report(long, 0o600).contains("warn  secret"));
}

#[test]
fn what_would_stop_a_job_fails_and_the_rest_is_still_reported() {
    let sandbox = Sandbox::new();
    for (variables, topic, cause) in [
        (&[("HCCL_RDMA_SL", "19")][..], "settings", "HCCL_RDMA_SL is `19`"),
        (&[("NCCL_SOCKET_IFNAME", "absent")], "interfaces", "selects no interface"),
        (&[("XCCL_TEAM_DPU_ENABLE", "1")], "offload", "no DPU is named"),
        (&[("OUTRIGGER_TRANSPORT", "verbs"), ("OUTRIGGER_DEVICES", "absent0")], "RDMA", "fix: "),
    ] {
        let outcome = sandbox.outrigger("doctor").envs(variables.iter().copied()).outcome();
        let found = entry(&outcome.stdout, topic);
        assert!(found.starts_with("FAIL") && found.contains(cause), "{outcome:?}");
        assert!(outcome.code == Some(1) && outcome.stdout.contains("SIMD"), "{outcome:?}");
    }
}
