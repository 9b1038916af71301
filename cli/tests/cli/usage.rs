//! What every subcommand shares: arguments, help and output.

use std::fs::File;
use std::io;

use crate::support::{Finish, Sandbox};

#[test]
fn a_bad_argument_is_one_line() {
    let sandbox = Sandbox::new();
    for (arguments, parts) in [
        ("prots", &["prots", "ports"][..]),
        ("run -n 0 -- true", &["-n", "1..=16384"]),
        ("run -n two -- true", &["two"]),
        ("run -n 2", &["PROGRAM"]),
        ("run -- true", &["-n"]),
        ("ports resolve 10.0.0.1", &["DST"]),
        ("ports resolve 10.0.0.1 node7", &["node7"]),
        ("dpus resolve --jsno", &["--jsno", "--json"]),
    ] {
        sandbox.outrigger(arguments).fails_with(parts);
    }
    sandbox.outrigger("ports resolve ::1").arg("a\n\nb\x1b[2J").fails_with(&["DST"]);
    sandbox.outrigger("dpus resolve").env("OUTRIGGER_LOG", "loud").fails_with(&["OUTRIGGER_LOG"]);
}

#[test]
fn help_lists_only_what_users_run() {
    let help = Sandbox::new().outrigger("--help").succeeds();
    assert!(["run", "ports", "dpus", "admin"].iter().all(|name| help.contains(name)), "{help}");
    assert!(!help.contains("keep-job") && !help.contains("dpu-server"), "{help}");
}

#[test]
fn a_closed_pipe_ends_the_command_quietly() {
    for arguments in ["ports resolve ::1 ::1", "admin nslb show", "--help"] {
        let (_, writer) = io::pipe().unwrap();
        let outcome = Sandbox::new().outrigger(arguments).stdout(writer).outcome();
        assert!(matches!(outcome.code, Some(0 | 141)) && outcome.stderr.is_empty(), "{outcome:?}");
    }
}

#[test]
fn a_full_disk_is_an_error() {
    let full = || File::create("/dev/full").unwrap();
    let sandbox = Sandbox::new();
    sandbox.outrigger("ports resolve ::1 ::1").stdout(full()).fails_with(&["standard output"]);
    assert_eq!(sandbox.outrigger("ports check absent").stderr(full()).outcome().code, Some(1));
}
