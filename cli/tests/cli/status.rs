//! `outrigger status`, on jobs whose ranks are copies of this test.

use std::io::Read;
use std::os::fd::BorrowedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, fs, process, thread};

use outrigger::{Communicator, ReduceOp};
use rustix::net::{Shutdown, SocketAddrV4, getsockname, shutdown};
use rustix::process::{Pid, Signal, Uid, geteuid, kill_process};
use serde_json::{Value, json};

use crate::support::{Finish, OUTRIGGER, Sandbox, eventually};

/// A running job, which is ended when this is dropped.
struct Job {
    sandbox: Sandbox,
    launcher: Child,
    pids: Vec<i32>,
}

impl Job {
    /// Runs the calling test again as each of `ranks` ranks. There it does `work`, and never returns.
    fn start(ranks: usize, options: &str, threads: bool, work: impl Fn(&Communicator)) -> Self {
        Self::start_with(ranks, options, threads, |_, _| {}, work)
    }

    /// The same, with the launcher's command as `prepare` leaves it.
    fn start_with(
        ranks: usize,
        options: &str,
        threads: bool,
        prepare: impl FnOnce(&Sandbox, &mut Command),
        work: impl Fn(&Communicator),
    ) -> Self {
        if env::var_os("STATUS_TEST_RANK").is_some() {
            let world = Communicator::builder().threads(threads).connect().unwrap();
            world.barrier().unwrap();
            fs::write(format!("pid{}", world.rank()), format!("{}\n", process::id())).unwrap();
            loop {
                work(&world);
            }
        }
        let sandbox = Sandbox::new();
        let mut run = sandbox.outrigger(&format!("run -n {ranks} {options} --"));
        run.arg(env::current_exe().unwrap()).args(["--exact", thread::current().name().unwrap()]);
        run.envs([("STATUS_TEST_RANK", "1"), ("OUTRIGGER_LOG", "info")]);
        run.stdout(Stdio::null()).stderr(fs::File::create(sandbox.path("log")).unwrap());
        prepare(&sandbox, &mut run);
        let mut job = Self { launcher: run.spawn().unwrap(), sandbox, pids: Vec::new() };
        for rank in 0..ranks {
            let path = job.sandbox.path(&format!("pid{rank}"));
            let read = || fs::read_to_string(&path).ok()?.strip_suffix('\n')?.parse::<i32>().ok();
            eventually("the ranks have joined", || read().is_some());
            job.pids.extend(read());
        }
        job
    }

    /// What the command prints of the job, once that satisfies `is_ready`.
    #[track_caller]
    fn text_when(&self, options: &str, is_ready: impl Fn(&str) -> bool) -> String {
        let mut text = String::new();
        eventually("the status is as expected", || {
            let arguments = format!("status {} {options}", self.pids[0]);
            let outcome = self.sandbox.outrigger(&arguments).outcome();
            println!("{}{}", outcome.stdout, outcome.stderr);
            text = outcome.stdout;
            outcome.code == Some(0) && is_ready(&text)
        });
        text
    }

    #[track_caller]
    fn json_when(&self, options: &str, is_ready: impl Fn(&Value) -> bool) -> Value {
        let parse = |text: &str| serde_json::from_str(text).unwrap();
        parse(&self.text_when(options, |text| is_ready(&parse(text))))
    }

    fn id(&self) -> String {
        self.json_when("--json", |_| true)["id"].as_str().unwrap().to_owned()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        _ = kill_process(Pid::from_child(&self.launcher), Signal::TERM);
        _ = self.launcher.wait();
    }
}

fn signal(pid: i32, signal: Signal) {
    kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
}

fn step(world: &Communicator, late_rank: usize, count: usize) {
    if world.rank() == late_rank {
        thread::sleep(Duration::from_millis(20));
    }
    world.allreduce(&mut vec![0f32; count], ReduceOp::Sum).unwrap();
}

fn comes_first(status: &Value, rank: usize) -> bool {
    // A loaded machine makes stragglers of its own, but not in most of many steps.
    let worst = &status["stragglers"][0];
    worst["rank"] == rank && worst["collectives"].as_u64() >= Some(40)
}

#[test]
fn the_rank_that_is_late_at_each_step_comes_first() {
    let job = Job::start(8, "", true, |world| step(world, 5, 2));
    let status = job.json_when("--json", |status| {
        comes_first(status, 5) && status["ranks"][0]["links"][0]["sent_bytes_per_s"].is_f64()
    });
    assert_eq!(status["ranks"][7]["pid"], job.pids[7]);
    assert_eq!(status["ranks"][0]["links"][0]["to"], "rank 1");
    assert_eq!(status["ranks"][0]["links"][0]["transport"], "shm");

    let id = status["id"].as_str().unwrap();
    let list = job.sandbox.outrigger("status").succeeds();
    let line = list.lines().find(|line| line.starts_with(id)).unwrap();
    assert!(job.pids.iter().all(|pid| line.contains(&pid.to_string())), "{line}");
    let sample = format!("\noutrigger_rank_caused_wait_seconds{{job_id=\"{id}\"");
    job.text_when("--metrics", |page| page.matches(&sample).count() == 8);
    job.json_when("--timeline", |trace| {
        let events = trace["traceEvents"].as_array().unwrap();
        events.iter().any(|event| event["ph"] == "X" && event["args"]["waited_for"] == 5)
    });
}

/// Breaks this process's connections from `port`.
fn cut(port: u16) {
    for entry in fs::read_dir("/proc/self/fd").unwrap() {
        let number = entry.unwrap().file_name().to_str().unwrap().parse().unwrap();
        // SAFETY: a descriptor may close meanwhile, but then it is only asked its address.
        #[allow(unsafe_code)]
        let socket = unsafe { BorrowedFd::borrow_raw(number) };
        let local = getsockname(socket).ok().and_then(|it| SocketAddrV4::try_from(it).ok());
        if local.is_some_and(|local| local.port() == port) {
            shutdown(socket, Shutdown::Both).unwrap();
        }
    }
}

#[test]
fn a_links_source_ports_and_failovers_are_shown() {
    let prepare = |sandbox: &Sandbox, run: &mut Command| {
        sandbox.write("ports", "0.0.0.0,0.0.0.0=61471,61472\n");
        run.env("HCCL_RDMA_QP_PORT_CONFIG_PATH", sandbox.path("ports"));
        run.env("OUTRIGGER_TRANSPORT", "tcp");
    };
    let job = Job::start_with(2, "", true, prepare, |world| {
        if world.rank() == 0 && fs::remove_file("cut").is_ok() {
            cut(61472);
        }
        step(world, 1, 1 << 16);
    });
    let link = |status: &Value, rank: usize| status["ranks"][rank]["links"][0].clone();
    let before = link(&job.json_when("--json", |status| link(status, 0).is_object()), 0);
    assert_eq!(before["lanes"][1]["source_port"], 61472);
    assert_eq!(before["failovers"], 0);

    job.sandbox.write("cut", "");
    let status = job.json_when("--json", |status| link(status, 0)["failovers"] == 1);
    assert_eq!(link(&status, 1)["failovers"], 0);
    let shows_one = |text: &str, words: &str| {
        text.lines().filter(|line| line.contains(words) && line.ends_with(" 1")).count() == 1
    };
    job.text_when("", |text| shows_one(text, "61472"));
    job.text_when("--metrics", |page| shows_one(page, "outrigger_link_failovers_total{"));
}

#[test]
fn a_hang_is_traced_to_a_rank_in_its_own_code_and_then_stopped() {
    let job = Job::start(3, "", true, |world| {
        let pair = world.subset(&[1, 2]).unwrap();
        match world.rank() {
            0 => world.barrier().unwrap(),
            1 => pair.unwrap().barrier().unwrap(),
            _ => loop {
                thread::park();
            },
        }
    });
    let status = job.json_when("--json", |status| status["culprit"]["ranks"] == json!([2]));
    assert_eq!(status["ranks"][0]["communicators"][0]["current"]["waits_for"], json!([1, 2]));
    assert_eq!(status["ranks"][1]["communicators"][1]["current"]["waits_for"], json!([2]));
    job.text_when("", |text| text.contains(&format!("{}) is outside any call", job.pids[2])));

    signal(job.pids[2], Signal::STOP);
    job.text_when("", |text| text.contains(&format!("{}) is stopped, and rank", job.pids[2])));
    job.pids.iter().for_each(|&pid| signal(pid, Signal::STOP));
    eventually("it says that all are stopped", || {
        let outcome = job.sandbox.outrigger(&format!("status {}", job.pids[0])).outcome();
        outcome.code == Some(1) && outcome.stderr.contains("are stopped")
    });
    job.pids.iter().for_each(|&pid| signal(pid, Signal::CONT));
}

#[test]
fn a_hang_is_traced_to_a_stopped_daemon() {
    let job = Job::start(2, "--dpu", true, |world| step(world, 2, 1 << 18));
    let children = |pid: i32| -> Vec<i32> {
        let list = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
        list.split_whitespace().map(|pid| pid.parse().unwrap()).collect()
    };
    // The launcher's only child starts the daemons and the ranks.
    let members = children(children(job.launcher.id() as i32)[0]);
    let daemon = members.into_iter().find(|pid| !job.pids.contains(pid)).unwrap();
    signal(daemon, Signal::STOP);
    job.text_when("", |text| {
        text.contains("has a daemon at") && text.contains("is stopped or cut")
    });
    signal(daemon, Signal::CONT);
}

#[test]
fn ranks_with_no_threads_answer_from_inside_their_calls() {
    let job = Job::start(2, "", false, |world| {
        _ = world.receive(&mut [0u8], 1 - world.rank(), 7);
    });
    job.text_when("", |text| text.contains("\nRanks 0, 1 wait for each other"));
}

#[test]
fn a_rank_with_two_endpoints_is_one_rank_of_one_job() {
    let job = Job::start(3, "", true, |world| {
        // Going without the progress thread takes another endpoint. Rank 0 has none, as when MPI splits its world.
        let mut cards = vec![0; 3 * outrigger::MAX_CARD_BYTES];
        let mut allgather = |card: &[u8]| {
            cards[world.rank() * outrigger::MAX_CARD_BYTES..][..card.len()].copy_from_slice(card);
            world.allgather(&mut cards)?;
            let cards = cards.chunks(outrigger::MAX_CARD_BYTES).skip(1);
            outrigger::Result::<_>::Ok(cards.map(Vec::from).collect())
        };
        let builder = Communicator::builder().progress_thread(false);
        let pair = match world.rank() {
            0 => allgather(&[]).map(|_| None),
            rank => builder.connect_by(rank - 1, allgather).map(Some),
        };
        if let Some(pair) = pair.as_ref().unwrap().as_ref().filter(|pair| pair.rank() == 0) {
            pair.barrier().unwrap();
        }
        loop {
            thread::park();
        }
    });
    let status = job.json_when("--json", |status| {
        status["ranks"][1]["communicators"][1]["current"]["waited_s"].as_f64() > Some(1.0)
    });
    assert_eq!(status["ranks"][1]["communicators"][1]["name"], "1.1.1");
    assert_eq!(status["culprit"]["ranks"], json!([2]));
    job.sandbox.outrigger(&format!("status {} --timeline", job.pids[1])).succeeds();
    signal(job.pids[2], Signal::STOP);
    job.text_when("", |text| text.contains(&format!("{}) is stopped, and rank 1", job.pids[2])));
    signal(job.pids[2], Signal::CONT);
}

#[test]
fn a_job_that_has_shrunk_keeps_its_id_and_loses_the_rank() {
    let job = Job::start(3, "", true, |world| {
        if world.rank() == 2 {
            eventually("it may go", || Path::new("leave").exists());
            process::exit(0);
        }
        world.barrier().unwrap_err();
        let _survivors = world.shrink().unwrap();
        loop {
            thread::park();
        }
    });
    let id = job.id();
    job.sandbox.write("leave", "");
    let status = job.json_when("--json", |status| {
        status["ranks"].as_array().unwrap().len() == 2 && status["culprit"]["ranks"] == json!([])
    });
    assert_eq!(status["id"], id);
    assert!(status["ranks"][1]["communicators"][0]["failure"].is_string(), "{status}");
}

#[test]
fn a_newcomer_has_the_jobs_id_although_the_first_rank_0_is_gone() {
    let job = Job::start(2, "", true, |world| {
        if world.rank() == 0 {
            eventually("it may go", || Path::new("leave").exists());
            process::exit(0);
        }
        world.barrier().unwrap_err();
        let survivor = world.shrink().unwrap().0;
        // The rendezvous has ended, and the launcher keeps its port for the job.
        let address = format!("127.0.0.1:{}", env::var("MASTER_PORT").unwrap());
        let builder = || Communicator::builder().set("OUTRIGGER_JOB_ID", "growing");
        let port = builder().open_port(&address).unwrap();
        let newcomer = thread::spawn(move || builder().threads(false).join(&address).unwrap());
        port.wait(1, Duration::from_secs(60));
        let _grown = (survivor.grow(Some(&port)).unwrap().unwrap(), newcomer.join().unwrap());
        fs::write("grown", "").unwrap();
        loop {
            thread::park();
        }
    });
    let id = job.id();
    job.sandbox.write("leave", "");
    eventually("it has grown", || job.sandbox.path("grown").exists());
    let list = job.sandbox.outrigger("status").succeeds();
    let pid = job.pids[1].to_string();
    let lines = list.lines().filter(|line| line.split_whitespace().last() == Some(&pid));
    assert_eq!(Vec::from_iter(lines.map(|line| &line[..id.len()])), [id], "{list}");
}

#[test]
fn offload_is_shown_and_the_daemon_knows_the_job() {
    let job = Job::start(2, "--dpu", true, |world| step(world, 1, 1 << 18));
    let status = job.json_when("--json", |status| {
        let rank = &status["ranks"][0];
        rank["communicators"][0]["offloaded_calls"].as_u64() > Some(0)
            && rank["links"].to_string().contains("DPU of rank 1")
    });
    let (id, daemon) = (&status["id"], status["ranks"][0]["daemon"]["address"].as_str().unwrap());
    let dpus = job.sandbox.outrigger(&format!("dpus status {daemon} --json")).succeeds();
    assert_eq!(serde_json::from_str::<Value>(&dpus).unwrap()["dpus"][0]["sessions"][0]["job"], *id);
    let log = fs::read_to_string(job.sandbox.path("log")).unwrap();
    assert!(log.contains(&format!("job={}", id.as_str().unwrap())), "{log}");
}

#[test]
fn watching_ends_with_the_job_although_a_forked_child_lives_on() {
    let job = Job::start(1, "", true, |_| {
        // SAFETY: the child only sleeps, until the launcher ends it.
        #[allow(unsafe_code)]
        if unsafe { libc::fork() } != 0 {
            fs::write("forked", "").unwrap();
            while !Path::new("leave").exists() {
                thread::sleep(Duration::from_millis(10));
            }
            // The rank's process goes on, so the launcher leaves the child alone.
            panic!("{}", Command::new("sleep").arg("600").exec());
        }
        loop {
            thread::sleep(Duration::from_secs(1));
        }
    });
    eventually("it has forked", || job.sandbox.path("forked").exists());
    let mut watch = job.sandbox.outrigger(&format!("status {} --watch --json", job.id()));
    let mut watch = watch.stdout(Stdio::piped()).spawn().unwrap();
    watch.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    job.sandbox.write("leave", "");
    eventually("the watch ends", || watch.try_wait().unwrap().is_some());
    assert!(watch.wait().unwrap().success());
}

#[test]
fn another_user_may_not_ask() {
    const NOBODY: u32 = 65534;
    if !geteuid().is_root() {
        return eprintln!("skipped: only root can act as another user");
    }
    let job = Job::start(1, "", true, |_| thread::park());
    let (id, sockets) = (job.id(), fs::read("/proc/net/unix").unwrap());
    let sockets = String::from_utf8_lossy(&sockets);
    let mut names = sockets.lines().filter_map(|line| Some(line.rsplit_once(" @")?.1));
    let name = names.find(|name| name.starts_with(&format!("outrigger-status-{id}-"))).unwrap();
    let greeted_bytes = |user| {
        // Only this thread changes its user.
        let greet = || {
            rustix::thread::set_thread_uid(Uid::from_raw(user)).unwrap();
            let address = SocketAddr::from_abstract_name(name).unwrap();
            UnixStream::connect_addr(&address).unwrap().read(&mut [0]).unwrap()
        };
        thread::scope(|scope| scope.spawn(greet).join().unwrap())
    };
    assert_eq!([0, NOBODY].map(greeted_bytes), [1, 0]);
}

#[test]
fn bad_arguments_are_refused() {
    let sandbox = Sandbox::new();
    sandbox.command(OUTRIGGER).args(["status", "no\nsuch"]).fails_with(&["no job or process"]);
    sandbox.outrigger("status --timeline").fails_with(&["JOB"]);
    sandbox.outrigger("status --json --metrics").fails_with(&["cannot be used with"]);
}
