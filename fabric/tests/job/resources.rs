//! What a group holds, and what happens when descriptors run out. Each test has its own process.

use std::fs::{self, File};
use std::net::TcpListener;
use std::thread;
use std::time::{Duration, Instant};

use outrigger_fabric::ErrorKind;
use outrigger_fabric::link::Transport;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::process::alone;
use crate::support::*;

fn limit_descriptors(soft: u64, hard: u64) {
    setrlimit(Resource::Nofile, Rlimit { current: Some(soft), maximum: Some(hard) }).unwrap();
}

#[track_caller]
fn eventually(holds: impl Fn() -> bool) {
    let deadline = Instant::now() + AGES;
    while !holds() {
        assert!(Instant::now() < deadline);
        thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn a_dropped_group_leaves_no_thread_descriptor_or_port() {
    alone(|| {
        let held = || {
            ["task", "fd"].map(|kind| fs::read_dir(format!("/proc/self/{kind}")).unwrap().count())
        };
        let before = held();
        for group in groups(5) {
            let port = address(&group, group.rank()).port;
            drop(group);
            TcpListener::bind(("127.0.0.1", port)).unwrap();
        }
        eventually(|| held() == before);
    });
}

#[test]
fn an_idle_group_never_wakes() {
    alone(|| {
        let groups = groups(4);
        let switches = || {
            let statuses = fs::read_dir("/proc/self/task").unwrap().flatten();
            let statuses = statuses.flat_map(|task| fs::read_to_string(task.path().join("status")));
            let ours = statuses.filter(|status| status.starts_with("Name:\toutrigger-"));
            let counts = |status: String| {
                status.lines().filter(|line| line.contains("ctxt_switches")).collect()
            };
            ours.map(counts).collect::<Vec<String>>()
        };
        eventually(|| {
            let before = switches();
            thread::sleep(Duration::from_secs(1));
            before.len() == groups.len() && switches() == before
        });
    });
}

#[test]
fn a_tcp_link_within_a_machine_keeps_the_connection_that_set_it_up() {
    alone(|| {
        let (port, mut settings) = (Port::new(), settings());
        settings.transport = Some(Transport::Tcp);
        let groups = each(0..2, |rank| meet(&port.launch(rank, 2), settings.clone()).unwrap());
        let ends = [0, 1].map(|rank| Links::of(&groups[rank]));
        let listener = format!(":{:04X}", address(&groups[0], 1).port);
        let connections = || {
            let sockets = fs::read_to_string("/proc/net/tcp").unwrap();
            let sockets = sockets.lines().map(|line| Vec::from_iter(line.split_whitespace()));
            sockets.filter(|it| it[1].ends_with(&listener) && it[3] == "01").count()
        };
        let before = connections();
        ends[0].request(1);
        let _links = ends.each_ref().map(|end| end.next().unwrap());
        // A connection that only set the link up would have closed by now.
        thread::sleep(Duration::from_millis(100));
        eventually(|| connections() > before);
    });
}

#[test]
fn the_root_raises_its_soft_limit_and_names_its_hard_one() {
    alone(|| {
        limit_descriptors(64, 200);
        let port = Port::new();
        for met in each(0..2, |rank| meet(&port.launch(rank, 1024), hasty())) {
            let words = "needs 1280 file descriptors to gather 1024 ranks, and its limit is 200";
            assert_error(&met.unwrap_err(), ErrorKind::System, words);
        }
        assert_eq!(getrlimit(Resource::Nofile).current, Some(200));
    });
}

#[test]
fn a_link_that_lacks_descriptors_fails_with_the_limit_and_the_fix() {
    alone(|| {
        limit_descriptors(300, 300);
        // With none to spare the client fails, and with one the listener does.
        for spare in 0..2 {
            let groups = groups(2);
            let ends = [0, 1].map(|rank| Links::of(&groups[rank]));
            let mut hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
            hoard.truncate(hoard.len() - spare);
            ends[0].request(1);
            let error = ends[0].next().err().unwrap();
            let words = "all 300 file descriptors are in use; raise `ulimit -n`";
            assert_error(&error, ErrorKind::System, words);
        }
    });
}
