//! One daemon, many jobs, and nothing left over from any.

use std::process::Stdio;
use std::sync::Mutex;

use rustix::process::Signal;

use crate::support::*;

/// Starts a job that would run for hours, and kills one of its ranks in a collective.
fn killed_job(daemon: &Daemon, number: usize, variables: Variables) {
    // Such jobs start one at a time, so that each can tell its own sessions by their numbers.
    static STARTING: Mutex<()> = Mutex::new(());
    let turn = STARTING.lock().unwrap();
    let earlier = daemon.status().sessions_admitted;
    let mut ranks = [0, 1].map(|rank| {
        let mut command = outrigger("perf allreduce --sizes 1M --iters 1000000");
        command
            .envs([("RANK", rank.to_string().as_str()), ("WORLD_SIZE", "2")])
            .envs([("MASTER_ADDR", "127.0.0.1"), ("XCCL_TEAM_DPU_ENABLE", "1")])
            .env("OUTRIGGER_JOB_ID", format!("{} {number}", daemon.address))
            .env("XCCL_TEAM_DPU_SERVER_HOSTNAME", daemon.address.to_string())
            .envs(variables.iter().copied());
        Process(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
    });
    let victim = number / 8 % 2;
    // A rank that is stopped now and then is soon caught with its peer's call in the daemon.
    eventually("the job is in a collective", || {
        ranks[victim].signal(Signal::CONT);
        std::thread::sleep(std::time::Duration::from_millis(5));
        ranks[victim].signal(Signal::STOP);
        let sessions = daemon.status().sessions;
        let mut ours = sessions.iter().filter(|it| it.id > earlier && it.ranks == 2);
        ours.any(|session| session.totals.calls > session.totals.completed_calls)
    });
    ranks[victim].signal(Signal::KILL);
    drop(turn);
    assert_eq!(ranks[1 - victim].exit().code(), Some(1));
}

fn serve(daemon: &Daemon, jobs: std::ops::Range<usize>) {
    let queue = Mutex::new(jobs);
    let next = || queue.lock().unwrap().next();
    each(0..4, |_| {
        while let Some(number) = next() {
            let variables = [MAPPED, UNMAPPED][number / 4 % 2];
            match number % 4 {
                3 => killed_job(daemon, number, variables),
                _ => sum_all(&join(&[daemon.address; 3], variables), 50_000 + number),
            }
        }
    });
    daemon.await_empty();
}

#[test]
fn two_hundred_jobs_leave_memory_and_descriptors_flat() {
    // The C library must keep no freed blocks or stacks, or its caches would be measured too.
    let allocator = [
        ("MALLOC_ARENA_MAX", "1"),
        ("MALLOC_MMAP_THRESHOLD_", "16384"),
        ("GLIBC_TUNABLES", "glibc.pthread.stack_cache_size=0"),
    ];
    let daemon = Daemon::start("2", &allocator);
    let process = &daemon.process;
    let holdings = || (process.count("fd"), process.count("task"));
    let fresh = holdings();
    let measure = || {
        eventually("descriptors and threads are as at the start", || holdings() == fresh);
        assert!(!process.read("maps").contains("memfd"), "{}", process.read("maps"));
        process.kib("RssAnon") + process.kib("RssShmem")
    };
    serve(&daemon, 0..40);
    let warm = measure();
    serve(&daemon, 40..200);
    let after = measure();
    println!("{fresh:?} descriptors and threads; {warm} KiB after 40 jobs, {after} KiB after 200");
    assert!(after < warm + (3 << 10), "{warm} KiB became {after} KiB");
    assert_eq!(daemon.status().sessions_admitted, 150 * 3 + 50 * 2);
    assert!(!daemon.log().contains("panicked"));
}
