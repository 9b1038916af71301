//! `outrigger admin`.

use std::os::unix::fs::PermissionsExt;
use std::{fs, thread};

use crate::support::{Finish, OUTRIGGER, Sandbox};

/// The policies as version 1 stores them. Every later release must still read these files.
const VERSION_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/etc-version-1");

#[test]
fn version_1_is_read_and_written() {
    let sandbox = Sandbox::new();
    let show = |policy| {
        sandbox
            .outrigger(&format!("admin {policy} show"))
            .env("OUTRIGGER_ETC", VERSION_1)
            .succeeds()
    };
    assert_eq!(show("multi-qp"), "61100,61101,61102,61103\n");
    let plan = show("nslb");
    assert_eq!(plan, "# rack 7\n192.0.2.1,192.0.2.2=50000,50001\n::,2001:db8::2=50002\n");

    sandbox.write("plan", format!("\u{feff}{}", plan.replace('\n', "\r\n")));
    sandbox.outrigger("admin nslb set plan").succeeds();
    sandbox.outrigger("admin multi-qp set 61100,61101,61102,61103").succeeds();
    for name in ["multi-qp.conf", "nslb.conf"] {
        let written = fs::read(sandbox.path("etc").join(name)).unwrap();
        assert_eq!(written, fs::read(format!("{VERSION_1}/{name}")).unwrap(), "{name}");
    }
}

#[test]
fn comments_may_stand_above_the_version() {
    let sandbox = Sandbox::new();
    let stored = |name| fs::read_to_string(format!("{VERSION_1}/{name}")).unwrap();
    let resolve = || sandbox.outrigger("ports resolve 192.0.2.1 192.0.2.2");
    sandbox.write("etc/nslb.conf", format!("# Généré par Ansible\n\n{}", stored("nslb.conf")));
    assert_eq!(resolve().succeeds(), "2 QPs, source ports 50000,50001 (nslb, line 2)\n");
    sandbox.write("etc/multi-qp.conf", format!("# Managed\n{}", stored("multi-qp.conf")));
    assert!(resolve().succeeds().contains("61100,61101,61102,61103"));
    sandbox.write("etc/multi-qp.conf", "# Managed\n# outrigger multi-qp version 2\n60000\n");
    resolve().fails_with(&["multi-qp.conf:2:1: its format is version `2`"]);
    sandbox.write("etc/multi-qp.conf", "60000\n# outrigger multi-qp version 1\n60001\n");
    resolve().fails_with(&["it must begin"]);
}

#[test]
fn a_refused_change_keeps_the_old_policy() {
    let sandbox = Sandbox::new();
    sandbox.write("good", "::1,::2=50000\n");
    sandbox.write("bad", "::1,::2=50000\n::1,::3=0\n");
    sandbox.outrigger("admin nslb set good").succeeds();
    sandbox.outrigger("admin multi-qp set 60000").succeeds();

    sandbox.outrigger("admin nslb set bad").fails_with(&["bad:2:9: `0`"]);
    sandbox.outrigger("admin multi-qp set 60001,x").fails_with(&["`x` is not a port"]);
    sandbox.outrigger("admin multi-qp set").arg("").fails_with(&["a port is missing"]);
    assert_eq!(sandbox.outrigger("admin nslb show").succeeds(), "::1,::2=50000\n");
    assert_eq!(sandbox.outrigger("admin multi-qp show").succeeds(), "60000\n");
    assert_eq!(fs::read_dir(sandbox.path("etc")).unwrap().count(), 2);
}

#[test]
fn a_damaged_or_newer_policy_is_refused_and_can_be_cleared() {
    let sandbox = Sandbox::new();
    for (content, cause) in [
        ("# outrigger multi-qp version 2\n60000\n", ":1:1: its format is version `2`"),
        ("# outrigger nslb version 1\n", ":1:1: it must begin"),
        ("", ":1:1: it must begin"),
        ("#\0 \0o\0", ":1:1: it has a NUL"),
        ("# outrigger multi-qp version 1\n60000,", ":2:7: a port is missing"),
    ] {
        sandbox.write("etc/multi-qp.conf", content);
        sandbox.outrigger("ports resolve ::1 ::2").fails_with(&["etc/multi-qp.conf", cause]);
    }
    assert_eq!(sandbox.outrigger("admin multi-qp clear").succeeds(), "multi-qp is cleared\n");
    assert_eq!(sandbox.outrigger("admin multi-qp clear").succeeds(), "multi-qp is not set\n");
    assert_eq!(sandbox.outrigger("admin multi-qp show").succeeds(), "multi-qp is not set\n");
}

#[test]
fn every_user_can_read_a_policy_whatever_the_umask() {
    let sandbox = Sandbox::new();
    let script = "umask 077; exec \"$0\" admin multi-qp set 60000";
    sandbox.command("sh").args(["-c", script, OUTRIGGER]).succeeds();
    let mode = |name| sandbox.path(name).metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!((mode("etc"), mode("etc/multi-qp.conf")), (0o755, 0o644));
}

#[test]
fn readers_never_see_half_a_plan() {
    let sandbox = Sandbox::new();
    let plan = |port| String::from_iter((1..2000).map(|host| format!("::1,::{host:x}={port}\n")));
    let plans = [50000, 60000].map(|port| {
        sandbox.write(&port.to_string(), plan(port));
        format!("# outrigger nslb version 1\n{}", plan(port))
    });
    let install = |name| sandbox.outrigger("admin nslb set").arg(name).succeeds();
    install("50000");
    thread::scope(|scope| {
        let writers = ["50000", "60000"].map(|name| scope.spawn(move || [name; 5].map(install)));
        while !writers.iter().all(|writer| writer.is_finished()) {
            assert!(plans.contains(&fs::read_to_string(sandbox.path("etc/nslb.conf")).unwrap()));
            thread::yield_now();
        }
    });
}
