//! What an operator meets: arguments, logs, status, metrics, signals and CPUs.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use outrigger::{Communicator, Operation};
use outrigger_fabric::connect::connect_to_daemon;
use outrigger_fabric::settings::Settings;
use rustix::process::{Resource, Rlimit, Signal, setrlimit};
use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};
use serde_json::Value;

use crate::support::*;

#[test]
fn a_bad_argument_or_setting_is_one_line() {
    let taken = Daemon::start("", &[]);
    let size = "DPU_DATA_BUFFER_SIZE";
    for (arguments, variables, cause) in [
        ("0", &[][..], "invalid value '0' for '[THREADS]'"),
        ("--allow 10.0.0.0/33", &[], "expected a subnet"),
        ("--max-sessions 0", &[], "--max-sessions"),
        ("--log-format xml", &[], "text, json"),
        ("--port 0 --link-memory 1", &[], "--link-memory is 1 bytes"),
        ("--port 0", &[(size, "lo\nts")], r"DPU_DATA_BUFFER_SIZE is `lo\nts`"),
        ("--port 0", &[(size, "0")], "must be at least 65536"),
        ("--port 0", &[(size, "999999G")], size),
        ("--port 0", &[("OUTRIGGER_LOG", "loud")], "OUTRIGGER_LOG"),
        ("--port 0", &[("OUTRIGGER_SECRET_FILE", "/no/such")], "/no/such"),
        (&format!("--port {}", taken.address.port()), &[], "cannot listen on"),
        (&format!("--port 0 --metrics {}", taken.address), &[], "cannot serve metrics"),
    ] {
        let mut command = outrigger(&format!("dpu-server --listen 127.0.0.1 {arguments}"));
        assert_has(complaint(command.envs(variables.iter().copied())), cause);
    }
    let help = outrigger("dpu-server --help").output().unwrap();
    assert!(help.status.success());
    assert_has(String::from_utf8(help.stdout).unwrap(), size);
}

#[test]
fn the_log_can_be_json() {
    let daemon = Daemon::start("--log-format json", &[]);
    sum_all(&join(&[daemon.address], &[]), 10);
    daemon.await_empty();
    let parse = |line: &str| serde_json::from_str::<Value>(line).unwrap();
    let last = daemon.log().lines().map(parse).collect::<Vec<_>>().pop().unwrap();
    assert_eq!((&last["message"], &last["span"]["id"]), (&"ended".into(), &1.into()));
}

#[test]
fn status_takes_no_session_and_names_a_daemon_that_is_gone() {
    let mut daemon = Daemon::start("--max-sessions 2", &[]);
    let job = join(&[daemon.address; 2], &[]);
    sum_all(&job, 1000);
    let ask = |option: &str| {
        let mut command = outrigger(&format!("dpus status {option}"));
        command.env("XCCL_TEAM_DPU_SERVER_HOSTNAME", daemon.address.to_string());
        command
    };
    let text = String::from_utf8(ask("").output().unwrap().stdout).unwrap();
    assert_has(&text, "2 of 2 open; 2 admitted, 0 failed and 0 refused");
    assert_has(&text, "rank 1 of 2");
    assert_has(&text, ", 1 communicator, ");
    let json: Value = serde_json::from_slice(&ask("--json").output().unwrap().stdout).unwrap();
    assert_eq!(json["dpus"][0]["port"], daemon.address.port());
    assert_eq!(json["dpus"][0]["totals"]["bytes"], 8000);

    let mut again = ask("--json");
    daemon.process.signal(Signal::KILL);
    daemon.process.exit();
    assert_has(complaint(&mut again), &daemon.address.to_string());
}

pub fn get(address: SocketAddr, path: &str) -> String {
    let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    write!(stream, "GET {path} HTTP/1.1\r\nHost: dpu\r\n\r\n").unwrap();
    stream.read_to_string(&mut response).unwrap();
    response
}

#[test]
fn metrics_are_served_past_slow_clients() {
    let daemon = Daemon::start("--metrics 127.0.0.1:0", &[]);
    let (address, threads) = (daemon.metrics.unwrap(), daemon.process.count("task"));
    let slow = (0..60).map(|_| {
        let mut client = TcpStream::connect(address).unwrap();
        client.write_all(b"GET /met").unwrap();
        client
    });
    let _slow = Vec::from_iter(slow);
    assert_has(get(address, "/"), "404 Not Found");
    assert!(daemon.process.count("task") <= threads + 17);

    let job = join(&[daemon.address; 2], &[]);
    sum_all(&job, 1000);
    let page = get(address, "/metrics");
    assert_has(&page, "HTTP/1.1 200 OK\r\n");
    assert_has(&page, "\noutrigger_dpu_sessions 2\n");
    assert_has(&page, "counter\noutrigger_dpu_call_bytes_total 8000\n");
    assert_has(&page, "rank=\"1\"} 4000\n");
    let id = daemon.status().sessions[0].job.unwrap();
    assert_eq!(page.matches(&format!(",job_id=\"{id}\",")).count(), 6, "{page}");
    let counts = page.lines().filter(|it| it.starts_with("outrigger_dpu_session_communicators{"));
    assert_eq!(counts.filter(|line| line.ends_with("} 1")).count(), 2, "{page}");
}

#[test]
fn sigterm_lets_a_job_finish_and_the_port_is_free_at_once() {
    let mut daemon = Daemon::start("--drain-timeout 3600", &[]);
    let job = join(&[daemon.address; 4], UNMAPPED);
    // A session that is still being set up keeps the daemon from exiting meanwhile.
    let starting =
        connect_to_daemon("127.0.0.1", daemon.address.port(), &Settings::default()).unwrap();
    eventually("it is admitted", || daemon.status().sessions.len() == 5);
    daemon.process.signal(Signal::TERM);
    eventually("it drains", || daemon.status().draining);
    let hurry = [("OUTRIGGER_CONNECT_TIMEOUT", "2")];
    let late = try_join(&[daemon.address], &hurry, |_| Ok(())).remove(0);
    assert_has(late.unwrap_err(), "it is shutting down");
    sum_all(&job, 300_000);
    drop((job, starting));
    assert!(daemon.process.exit().success());

    let successor = Daemon::start(&format!("--port {}", daemon.address.port()), &[]);
    sum_all(&join(&[successor.address; 2], &[]), 1000);
}

/// A job whose first rank cannot take a call back from `daemon`, since the other has no threads and
/// so hears of nothing. That one's daemon comes with it.
fn hold_up(daemon: &Daemon) -> (Vec<Communicator>, Daemon) {
    let other = Daemon::start("", &[]);
    let job = join_as(2, |rank| rank_of([daemon, &other][rank].address, &[]).threads(rank == 0));
    drop(job[0].start(&Operation::barrier(), ()));
    eventually("it has the call", || daemon.status().totals.calls == 1);
    (job, other)
}

#[test]
fn a_drain_is_bounded_and_the_hosts_finish_its_call() {
    let mut daemon = Daemon::start("--drain-timeout 1", &[]);
    let (job, _other) = hold_up(&daemon);
    daemon.process.signal(Signal::TERM);
    assert!(daemon.process.exit().success());
    job[1].barrier().unwrap();
    sum_all(&job, 1000);
}

#[test]
fn a_second_signal_ends_it_at_once() {
    let mut daemon = Daemon::start("--drain-timeout 3600", &[]);
    let _held = hold_up(&daemon);
    daemon.process.signal(Signal::TERM);
    eventually("it drains", || daemon.status().draining);
    daemon.process.signal(Signal::INT);
    assert_eq!(daemon.process.exit().code(), Some(1));
}

/// The `status` file of each of its threads.
fn threads(daemon: &Daemon) -> Vec<String> {
    let tasks = fs::read_dir(format!("/proc/{}/task", daemon.process.0.id())).unwrap();
    tasks.filter_map(|task| fs::read_to_string(task.ok()?.path().join("status")).ok()).collect()
}

#[test]
fn an_idle_daemon_never_wakes() {
    for variables in [MAPPED, UNMAPPED] {
        let daemon = Daemon::start("2 --metrics 127.0.0.1:0", &[]);
        let job = join(&[daemon.address; 2], variables);
        sum_all(&job, 500_000);
        let activity = || {
            let facts = ["State", "voluntary_ctxt_switches", "nonvoluntary_ctxt_switches"];
            let of = |status: &String| facts.map(|fact| field(status, fact).to_owned());
            Vec::from_iter(threads(&daemon).iter().map(of))
        };
        eventually("no thread runs for more than a second", || {
            let before = activity();
            thread::sleep(Duration::from_millis(1100));
            before == activity() && before.iter().all(|[state, ..]| state.starts_with('S'))
        });
    }
}

#[test]
fn workers_are_pinned_within_the_inherited_mask() {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
    let mask = sched_getaffinity(None).unwrap();
    let cpus = Vec::from_iter((0..CpuSet::MAX_CPU).rev().filter(|&cpu| mask.is_set(cpu)).take(2));
    for allowed in [&cpus[..], &cpus[..1]] {
        let mut narrow = CpuSet::new();
        allowed.iter().for_each(|&cpu| narrow.set(cpu));
        sched_setaffinity(None, &narrow).unwrap();
        let daemon = Daemon::start("2", &[]);
        eventually("each allowed CPU has its share of the workers", || {
            let threads = threads(&daemon);
            let workers = threads.iter().filter(|it| field(it, "Name").starts_with("worker"));
            let pins = Vec::from_iter(workers.map(|it| field(it, "Cpus_allowed_list")));
            let on = |cpu: &usize| pins.iter().filter(|&&pin| pin == cpu.to_string()).count();
            allowed.iter().all(|cpu| on(cpu) == 2 / allowed.len())
        });
    }
}

#[test]
fn the_descriptor_limit_is_raised() {
    let mut shell = Command::new("sh");
    let script = "ulimit -S -n 64; exec \"$0\" dpu-server --listen 127.0.0.1 --port 0";
    let daemon = Daemon::run(shell.args(["-c", script, env!("CARGO_BIN_EXE_outrigger")]));
    let limits = daemon.process.read("limits");
    let files = limits.lines().find_map(|line| line.strip_prefix("Max open files")).unwrap();
    let [soft, hard, _] = Vec::from_iter(files.split_whitespace())[..] else { panic!("{files}") };
    assert_eq!(soft, hard);
}

#[allow(unsafe_code)]
fn with_little_locked_memory(mut command: Command) -> Command {
    let limit = || {
        // Only root has this way past the limit, and only root may give it up.
        let _ = remove_capability_from_bounding_set(CapabilitySet::IPC_LOCK);
        Ok(setrlimit(Resource::Memlock, Rlimit { current: Some(4096), maximum: Some(4096) })?)
    };
    // SAFETY: it only makes system calls.
    unsafe { command.pre_exec(limit) };
    command
}

#[test]
fn a_job_without_locked_memory_works_and_is_told_the_limit_and_the_fix() {
    let advice = "locked memory is limited to 4096 bytes; raise `ulimit -l`";
    // Sizes that no reserved huge pages would be used for, since those need no lock.
    let mut server = with_little_locked_memory(outrigger("dpu-server --listen 127.0.0.1 --port 0"));
    let daemon = Daemon::run(server.env("DPU_DATA_BUFFER_SIZE", "1M"));
    assert_has(daemon.log(), advice);
    for options in
        ["--transport shm", "--transport tcp", "--transport shm --dpu", "--transport tcp --dpu"]
    {
        let program = env!("CARGO_BIN_EXE_outrigger");
        let mut job = with_little_locked_memory(outrigger("run -n 2 --"));
        job.arg(program).args("perf allreduce --sizes 2200K --iters 1 --json".split(' '));
        job.args(options.split(' ')).env("OUTRIGGER_LOG", "info");
        let output =
            job.env("XCCL_TEAM_DPU_SERVER_HOSTNAME", daemon.address.to_string()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        assert_eq!(serde_json::from_slice::<Value>(&output.stdout).unwrap()["wrong"], 0);
        assert_has(String::from_utf8(output.stderr).unwrap(), advice);
    }
    assert_eq!(daemon.status().sessions_admitted, 4);
}
