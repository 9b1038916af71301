//! Daemons on loopback, and jobs that use them.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::sync::{Barrier, Mutex};
use std::time::Duration;
use std::{env, fs, thread};

use outrigger::{Buffer, Builder, Communicator, ReduceOp, Result};
use outrigger_fabric::session::DaemonStatus;
use outrigger_fabric::settings::{DaemonAddress, Settings};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use tempfile::NamedTempFile;

pub use crate::waiting::eventually;

pub type Variables<'a> = &'a [(&'a str, &'a str)];

/// Keeps a daemon from mapping its host, or its peers.
pub const UNMAPPED: Variables = &[("OUTRIGGER_TRANSPORT", "tcp")];
pub const MAPPED: Variables = &[];

/// `outrigger` with the space-separated `arguments`, and none of the caller's settings.
pub fn outrigger(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_outrigger"));
    command.args(arguments.split_whitespace()).stdin(Stdio::null()).env_clear();
    command.envs(env::vars_os().filter(|(name, _)| name == "LD_LIBRARY_PATH"));
    command
}

/// The one line with which a command failed.
#[track_caller]
pub fn complaint(command: &mut Command) -> String {
    let Output { status, stderr, .. } = command.output().unwrap();
    let stderr = String::from_utf8(stderr).unwrap();
    assert!(matches!(status.code(), Some(1 | 2)), "{status}: {stderr}");
    assert_eq!(stderr.lines().count(), 1, "{stderr}");
    stderr
}

#[track_caller]
pub fn assert_has(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "no {part:?} in {text:?}");
}

/// A child that ends with its owner.
pub struct Process(pub Child);

impl Process {
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    #[track_caller]
    pub fn exit(&mut self) -> ExitStatus {
        eventually("the process exits", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap()
    }

    /// The entries of one of its directories in `/proc`.
    pub fn count(&self, directory: &str) -> usize {
        fs::read_dir(format!("/proc/{}/{directory}", self.0.id())).unwrap().count()
    }

    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{file}", self.0.id())).unwrap()
    }

    pub fn kib(&self, name: &str) -> u64 {
        field(&self.read("status"), name).trim_end_matches(" kB").parse().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A value in a `status` file of `/proc`.
pub fn field<'a>(status: &'a str, name: &str) -> &'a str {
    status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap().trim()
}

pub struct Daemon {
    pub process: Process,
    pub address: SocketAddr,
    pub metrics: Option<SocketAddr>,
    log: NamedTempFile,
}

impl Daemon {
    pub fn start(arguments: &str, variables: Variables) -> Self {
        let port = if arguments.contains("--port") { "" } else { "--port 0" };
        let mut command = outrigger(&format!("dpu-server --listen 127.0.0.1 {port} {arguments}"));
        Self::run(command.envs(variables.iter().copied()))
    }

    pub fn run(command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let child = command.stdout(Stdio::piped()).stderr(log.reopen().unwrap()).spawn();
        let mut process = Process(child.unwrap());
        let lines = BufReader::new(process.0.stdout.take().unwrap()).lines().map(Result::unwrap);
        let is_from_harness = |line: &String| ["", "running 1 test"].contains(&line.as_str());
        let mut lines = lines.skip_while(is_from_harness);
        let mut announced = |prefix| {
            let line = lines.next().unwrap_or_else(|| panic!("{:?}", fs::read_to_string(&log)));
            line.strip_prefix(prefix).unwrap().parse().unwrap()
        };
        let address = announced("listening on ");
        let has_metrics = command.get_args().any(|argument| argument == "--metrics");
        Self { process, address, metrics: has_metrics.then(|| announced("metrics on ")), log }
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    pub fn status(&self) -> DaemonStatus {
        let (host, port) = (self.address.ip().to_string(), self.address.port());
        DaemonStatus::ask(&DaemonAddress { host, port, device: None }, &Settings::default())
            .unwrap()
    }

    /// Returns once none of its threads can run.
    pub fn stop(&self) {
        self.process.signal(Signal::STOP);
        waitpid(Some(Pid::from_child(&self.process.0)), WaitOptions::UNTRACED).unwrap();
    }

    /// Waits until it has no session, and checks that it holds no memory for any.
    #[track_caller]
    pub fn await_empty(&self) {
        eventually("every session has ended", || self.status().sessions.is_empty());
        let status = self.status();
        assert_eq!((status.staging.held_bytes, status.link_memory.held_bytes), (0, 0));
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("the log of {}:\n{}", self.address, self.log());
        }
    }
}

/// A rank that offloads every call to `daemon`.
pub fn rank_of(daemon: SocketAddr, variables: Variables) -> Builder {
    let builder = Communicator::builder()
        .offload(true)
        .timeout(Duration::from_secs(120))
        .set("OUTRIGGER_ADDR", "127.0.0.1")
        .set("OUTRIGGER_OFFLOAD_THRESHOLD", "0")
        .set("XCCL_TEAM_DPU_SERVER_HOSTNAME", daemon.to_string());
    variables.iter().fold(builder, |builder, (name, value)| builder.set(name, value))
}

/// Runs `work` on a thread for each item, and returns the results in order.
pub fn each<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> T + Sync,
) -> Vec<T> {
    let work = &work;
    thread::scope(|scope| {
        let threads = Vec::from_iter(items.into_iter().map(|it| scope.spawn(move || work(it))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Joins a rank for each of `daemons`. `meanwhile` runs on each rank once it has its daemon's offer.
pub fn try_join(
    daemons: &[SocketAddr],
    variables: Variables,
    meanwhile: impl Fn(usize) -> Result<(), &'static str> + Sync,
) -> Vec<Result<Communicator>> {
    meet(daemons.len(), |rank| rank_of(daemons[rank], variables), meanwhile)
}

/// Joins `ranks` that are each set up in their own way.
pub fn join_as(ranks: usize, builder: impl Fn(usize) -> Builder + Sync) -> Vec<Communicator> {
    meet(ranks, builder, |_| Ok(())).into_iter().map(Result::unwrap).collect()
}

fn meet(
    ranks: usize,
    builder: impl Fn(usize) -> Builder + Sync,
    meanwhile: impl Fn(usize) -> Result<(), &'static str> + Sync,
) -> Vec<Result<Communicator>> {
    let (addresses, all_in) = (Mutex::new(vec![Vec::new(); ranks]), Barrier::new(ranks));
    each(0..ranks, |rank| {
        builder(rank).connect_by(rank, |address| {
            addresses.lock().unwrap()[rank] = address.to_vec();
            all_in.wait();
            meanwhile(rank).map(|()| addresses.lock().unwrap().clone())
        })
    })
}

pub fn join(daemons: &[SocketAddr], variables: Variables) -> Vec<Communicator> {
    try_join(daemons, variables, |_| Ok(())).into_iter().map(Result::unwrap).collect()
}

/// Checks a sum of `count` elements, whose values depend on the rank, the index and `salt`.
pub fn sum(world: &Communicator, count: usize, salt: u32) -> Result<()> {
    let value = |index: usize, weight: usize| (index as u32 ^ salt).wrapping_mul(weight as u32);
    let mut data = Buffer::<u32>::zeroed(count)?;
    data.iter_mut().enumerate().for_each(|(index, it)| *it = value(index, world.rank() + 1));
    world.allreduce(&mut data, ReduceOp::Sum)?;
    let weights = world.size() * (world.size() + 1) / 2;
    assert_eq!((0..count).find(|&index| data[index] != value(index, weights)), None);
    Ok(())
}

/// Has every rank of a job check a sum.
pub fn sum_all(job: &[Communicator], count: usize) {
    each(job, |world| sum(world, count, 7).unwrap());
}
