//! One daemon, many jobs, and nothing left over from any.

use std::process::Stdio;
use std::sync::Mutex;

use rustix::process::Signal;

use crate::heap::watched_daemon;
use crate::support::*;

const WIDE: usize = 24;

/// Less than 32 bytes for each session.
const HEAP_SLACK: isize = 16 << 10;

/// The stack of the thread that gave the last status but one may not have been given back.
const STACK_SLACK: u64 = 3 << 20;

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
        Process(command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap())
    });
    let victim = number / 8 % 2;
    // A rank that is stopped now and then is soon caught with its peer's call in the daemon.
    eventually("the job is in a collective", || {
        for Process(rank) in &mut ranks {
            if let Some(status) = rank.try_wait().unwrap() {
                panic!("{status}: {:?}", rank.stderr.take().map(std::io::read_to_string));
            }
        }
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

/// The mappings of a process and their size, but for the C library's heap, which keeps freed blocks.
fn mappings(process: &Process) -> (usize, u64) {
    let maps = process.read("maps");
    let sizes = maps.lines().filter(|line| !line.ends_with("[heap]")).map(|line| {
        let mut bounds =
            line.split([' ', '-']).map(|bound| u64::from_str_radix(bound, 16).unwrap());
        bounds.next().unwrap().abs_diff(bounds.next().unwrap())
    });
    (maps.matches("memfd").count(), sizes.sum())
}

#[test]
fn two_hundred_jobs_leave_memory_and_descriptors_flat() {
    let jobs = std::env::var("ENDURANCE_JOBS").map_or(200, |jobs| jobs.parse().unwrap());
    // So that all that the C library keeps for later is in one heap.
    let tunables =
        "glibc.malloc.arena_max=1:glibc.malloc.mmap_max=0:glibc.pthread.stack_cache_size=0";
    let (daemon, heap) = watched_daemon("2", &[("GLIBC_TUNABLES", tunables)]);
    let process = &daemon.process;
    let holdings = || (process.count("fd"), process.count("task"));
    let fresh = holdings();
    let measure = || {
        eventually("descriptors and threads are as at the start", || holdings() == fresh);
        (heap.live_bytes(), mappings(process))
    };
    // Tables grow to the most sessions at once, so the first job has more than any four to come.
    sum_all(&join(&[daemon.address; WIDE], MAPPED), 1000);
    serve(&daemon, 0..8);
    let (warm, (_, warm_mapped)) = measure();
    serve(&daemon, 8..jobs);
    let (live, (regions, mapped)) = measure();
    println!("{fresh:?} descriptors and threads. After 8 jobs and after {jobs}:");
    println!("{warm} and {live} bytes of heap in use, {warm_mapped} and {mapped} bytes mapped");
    assert!(live <= warm + HEAP_SLACK && mapped <= warm_mapped + STACK_SLACK && regions == 0);
    assert_eq!(daemon.status().sessions_admitted as usize, WIDE + 3 * jobs - jobs / 4);
    assert!(!daemon.log().contains("panicked"));
}
