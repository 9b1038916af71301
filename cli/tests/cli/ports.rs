//! `outrigger ports`.

use std::fs::File;

use crate::support::{Finish, Sandbox};

const VARIABLE: &str = "HCCL_RDMA_QP_PORT_CONFIG_PATH";
const FILE: &str = "qp/MultiQpSrcPort.cfg";
const EXAMPLE: &str = "192.168.100.2,192.168.100.3=61100,61101,61102\n\
                       0.0.0.0,192.168.100.122=65515,65516,65513\n";

#[test]
fn check_finds_the_file_by_directory_name_or_variable() {
    let sandbox = Sandbox::new();
    sandbox.write(FILE, EXAMPLE);
    let valid = "qp/MultiQpSrcPort.cfg: valid, 2 pairs\n";
    assert_eq!(sandbox.outrigger("ports check qp").succeeds(), valid);
    assert_eq!(sandbox.outrigger("ports check").arg(FILE).succeeds(), valid);
    assert_eq!(sandbox.outrigger("ports check").env(VARIABLE, "qp").succeeds(), valid);
    sandbox.outrigger("ports check").fails_with(&[VARIABLE]);
}

#[test]
fn check_locates_faults_and_warns() {
    let sandbox = Sandbox::new();
    sandbox.write(FILE, "# plan\n::1,::2=61100,65536\n");
    sandbox.outrigger("ports check qp").fails_with(&["qp/MultiQpSrcPort.cfg:2:15: `65536`"]);

    sandbox.write(FILE, "::1,::2=1,2,3,4,5,6,7,8,9\n::2,::1=61100,61100\n");
    let outcome = sandbox.outrigger("ports check qp").outcome();
    assert_eq!(outcome.code, Some(0));
    assert!(outcome.stdout.contains(":1: note: port 1 is for TCP only"), "{outcome:?}");
    assert!(outcome.stderr.contains("warning: qp/MultiQpSrcPort.cfg:1:9: 9 ports"), "{outcome:?}");
    assert!(outcome.stderr.contains(":2:15: port 61100 is repeated"), "{outcome:?}");
}

#[test]
fn what_is_not_a_small_regular_file_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.command("mkfifo").arg("pipe").succeeds();
    sandbox.write("nested/MultiQpSrcPort.cfg/file", "");
    File::create(sandbox.path("huge")).unwrap().set_len(1 << 30).unwrap();
    for (path, cause) in [
        ("pipe", "a pipe"),
        ("/dev/zero", "a device"),
        ("nested", "a directory"),
        ("huge", "larger than"),
        (".", "./MultiQpSrcPort.cfg: No such file"),
    ] {
        sandbox.outrigger("ports check").arg(path).fails_with(&[path, cause]);
    }
}

#[test]
fn resolve_goes_down_the_priorities() {
    let sandbox = Sandbox::new();
    sandbox.write(FILE, EXAMPLE);
    sandbox.write("plan", "# from the balancer\n192.168.100.2,192.168.100.122=50000,50001\n");
    let resolve = |dst: &str, qps: &str| {
        let mut command = sandbox.outrigger("ports resolve --json 192.168.100.2");
        command.arg(dst).env(VARIABLE, "qp").env("HCCL_RDMA_QPS_PER_CONNECTION", qps);
        command.succeeds().trim_end().to_owned()
    };
    let from_file = r#"{"source":"port-file","line":1,"qps":3,"ports":[61100,61101,61102]}"#;
    let from_nslb = r#"{"source":"nslb","line":2,"qps":2,"ports":[50000,50001]}"#;
    assert_eq!(resolve("10.0.0.1", ""), r#"{"source":"default","line":null,"qps":1,"ports":[]}"#);
    assert_eq!(
        resolve("10.0.0.1", "4"),
        r#"{"source":"qps-per-connection","line":null,"qps":4,"ports":[]}"#
    );
    assert_eq!(resolve("192.168.100.3", "4"), from_file);

    sandbox.outrigger("admin nslb set plan").succeeds();
    assert_eq!(resolve("192.168.100.122", "4"), from_nslb);
    assert_eq!(resolve("192.168.100.3", "4"), from_file);

    sandbox.outrigger("admin multi-qp set 60000").succeeds();
    assert_eq!(
        resolve("192.168.100.122", "4"),
        r#"{"source":"management","line":null,"qps":1,"ports":[60000]}"#
    );
    sandbox.outrigger("admin multi-qp clear").succeeds();
    assert_eq!(resolve("192.168.100.122", "4"), from_nslb);
}

#[test]
fn resolve_explains_in_words() {
    let sandbox = Sandbox::new();
    sandbox.write(FILE, EXAMPLE);
    let resolve =
        |dst| sandbox.outrigger("ports resolve ::1").arg(dst).env(VARIABLE, FILE).succeeds();
    assert_eq!(
        resolve("::ffff:192.168.100.122"),
        "3 QPs, source ports 65515,65516,65513 (port-file, line 2)\n"
    );
    assert_eq!(resolve("::2"), "1 QP, unpinned (default)\n");
}
