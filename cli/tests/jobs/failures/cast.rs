//! Starts the processes of a job, and gives them orders and signals.

use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, TryRecvError, channel};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use outrigger::{Error, Result, Transport};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::puppet::{self, ANSWER, Order};

const IS_PUPPET: &str = "IS_A_PUPPET_OF_A_TEST";
const AGES: Duration = Duration::from_secs(120);

/// Enough elements to be written straight into a peer's buffer, in several segments.
pub const LARGE: usize = 1 << 19;

#[derive(Clone, Copy, Debug)]
pub struct Kind {
    pub transport: Transport,
    pub is_offloaded: bool,
    pub has_threads: bool,
}

/// Every kind of job. Each puppet runs the test that started it, and gets no further than this.
pub fn kinds() -> [Kind; 4] {
    if env::var_os(IS_PUPPET).is_some() {
        puppet::obey();
    }
    let (shm, tcp) = (Transport::Shm, Transport::Tcp);
    [(shm, false), (tcp, false), (shm, true), (tcp, true)].map(|(transport, is_offloaded)| Kind {
        transport,
        is_offloaded,
        has_threads: true,
    })
}

/// The same, with ranks that have no threads.
pub fn threadless_kinds() -> [Kind; 4] {
    kinds().map(|kind| Kind { has_threads: false, ..kind })
}

pub struct Process {
    child: Child,
    answers: Receiver<String>,
}

impl Process {
    fn start(kind: Kind, daemon: Option<SocketAddr>, prepare: impl Fn(&mut Command)) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command
            .args([
                thread::current().name().unwrap(),
                "--exact",
                "--include-ignored",
                "--nocapture",
            ])
            .envs([(IS_PUPPET, "1"), ("OUTRIGGER_ADDR", "127.0.0.1")])
            .env("OUTRIGGER_TRANSPORT", kind.transport.to_string());
        if let Some(daemon) = daemon {
            command
                .envs([("XCCL_TEAM_DPU_ENABLE", "1"), ("OUTRIGGER_OFFLOAD_THRESHOLD", "0")])
                .env("XCCL_TEAM_DPU_SERVER_HOSTNAME", daemon.to_string());
        }
        prepare(&mut command);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (lines, (sender, answers)) = (BufReader::new(child.stdout.take().unwrap()), channel());
        thread::spawn(move || {
            let answer = |line: String| line.strip_prefix(ANSWER).map(str::to_owned);
            lines
                .lines()
                .map_while(|line| line.ok())
                .filter_map(answer)
                .all(|it| sender.send(it).is_ok())
        });
        Self { child, answers }
    }

    pub fn tell(&self, order: &impl Serialize) {
        let line = serde_json::to_string(order).unwrap() + "\n";
        self.child.stdin.as_ref().unwrap().write_all(line.as_bytes()).unwrap();
    }

    #[track_caller]
    pub fn hear<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_str(&self.answers.recv_timeout(AGES).expect("it hangs or died")).unwrap()
    }

    /// Gives an order that must succeed.
    #[track_caller]
    pub fn ask<T: DeserializeOwned>(&self, order: Order) -> T {
        self.tell(&order);
        self.hear().unwrap()
    }

    /// The answer to an order that must fail.
    #[track_caller]
    pub fn error(&self) -> Error {
        self.hear::<()>().unwrap_err()
    }

    pub fn signal(&self, signal: Signal) {
        let pid = Pid::from_child(&self.child);
        kill_process(pid, signal).unwrap();
        if signal == Signal::STOP {
            waitpid(Some(pid), WaitOptions::UNTRACED).unwrap();
        }
    }

    /// Waits for it to end, and returns the signal that ended it.
    pub fn last_signal(&mut self) -> Option<Signal> {
        while self.answers.recv_timeout(AGES).is_ok() {}
        assert_eq!(self.answers.try_recv(), Err(TryRecvError::Disconnected), "it hangs");
        self.child.wait().unwrap().signal().and_then(Signal::from_named_raw)
    }

    /// Its descriptors, and the KiB of its private and shared memory that are resident.
    pub fn usage(&self) -> (usize, u64) {
        let process = procfs::process::Process::new(self.child.id() as i32).unwrap();
        let status = process.status().unwrap();
        (process.fd().unwrap().count(), status.rssanon.unwrap() + status.rssshmem.unwrap())
    }

    /// The CPU time that it has used.
    pub fn cpu(&self) -> Duration {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.child.id())).unwrap();
        let fields = stat.rsplit_once(')').unwrap().1.split_whitespace();
        let ticks: u32 = fields.skip(11).take(2).map(|ticks| ticks.parse::<u32>().unwrap()).sum();
        Duration::from_secs(ticks.into()) / rustix::param::clock_ticks_per_second() as u32
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

/// A job. If it offloads, even ranks share one daemon and odd ranks another.
pub struct Cast {
    pub ranks: Vec<Process>,
    pub daemons: Vec<Process>,
    pub addresses: Vec<SocketAddr>,
}

impl Cast {
    /// One that has made one call.
    pub fn new(kind: Kind, ranks: usize) -> Self {
        let cast = Self::joined(kind, ranks, None);
        cast.all(&Order::Sum(LARGE));
        cast
    }

    /// One that has made none, and so has links only round the ring.
    pub fn joined(kind: Kind, ranks: usize, connect_timeout: Option<Duration>) -> Self {
        Self::prepared(kind, ranks, connect_timeout, |_, _| {})
    }

    /// The same, after `prepare` has seen each rank's command, and each daemon's with no rank.
    pub fn prepared(
        kind: Kind,
        ranks: usize,
        connect_timeout: Option<Duration>,
        prepare: impl Fn(Option<usize>, &mut Command),
    ) -> Self {
        println!("{kind:?}");
        let start = |rank, daemon| Process::start(kind, daemon, |command| prepare(rank, command));
        let daemons = (0..2).filter(|_| kind.is_offloaded).map(|_| start(None, None));
        let daemons = Vec::from_iter(daemons);
        let addresses = Vec::from_iter(daemons.iter().map(|daemon| daemon.ask(Order::Serve(0))));
        let ranks = (0..ranks).map(|rank| start(Some(rank), addresses.get(rank % 2).copied()));
        let cast = Self { ranks: ranks.collect(), daemons, addresses };
        for (process, rank) in cast.ranks.iter().zip(0..) {
            process.tell(&Order::Join { rank, has_threads: kind.has_threads, connect_timeout });
        }
        let addresses: Vec<Vec<u8>> = cast.ranks.iter().map(|rank| rank.hear().unwrap()).collect();
        cast.all(&addresses);
        cast
    }

    /// Another process like the ranks, which has joined nothing.
    pub fn spare(&self, kind: Kind) -> Process {
        self.spare_of(kind, 0)
    }

    /// The same, for this daemon.
    pub fn spare_of(&self, kind: Kind, daemon: usize) -> Process {
        Process::start(kind, self.addresses.get(daemon).copied(), |_| {})
    }

    /// Kills a daemon, and starts another on its port.
    pub fn replace_daemon(&mut self, kind: Kind, index: usize) {
        drop(self.daemons.remove(index));
        let daemon = Process::start(kind, None, |_| {});
        daemon.ask::<SocketAddr>(Order::Serve(self.addresses[index].port()));
        self.daemons.insert(index, daemon);
    }

    /// Has a daemon drain while the ranks obey `order`, but for one that is stopped until the daemon
    /// has been gone for `delay`. That one finds the order waiting, so it may post before it hears.
    pub fn drain_while_stopped(&self, rank: usize, daemon: usize, order: &Order, delay: Duration) {
        self.ranks[rank].signal(Signal::STOP);
        self.tell_all(order);
        // For the others to post.
        thread::sleep(Duration::from_millis(200));
        let drain = Order::Drain(Duration::from_millis(500));
        timed("the drain", || self.daemons[daemon].ask::<()>(drain));
        thread::sleep(delay);
        self.ranks[rank].signal(Signal::CONT);
        self.ranks.iter().for_each(|rank| rank.hear::<()>().unwrap());
    }

    pub fn tell_all(&self, order: &impl Serialize) {
        self.ranks.iter().for_each(|rank| rank.tell(order));
    }

    /// Gives every rank an order that must succeed.
    #[track_caller]
    pub fn all(&self, order: &impl Serialize) {
        self.tell_all(order);
        for rank in &self.ranks {
            rank.hear::<()>().unwrap();
        }
    }

    /// Every rank's answer to an order that must fail.
    pub fn errors(&self) -> Vec<Error> {
        let errors = Vec::from_iter(self.ranks.iter().map(Process::error));
        println!("  {}", errors[0]);
        errors
    }
}

/// Prints how long `action` takes. The bound is loose, since it must hold on a busy machine.
pub fn timed<T>(what: &str, action: impl FnOnce() -> T) -> T {
    let started = Instant::now();
    let result = action();
    println!("  {what}: {:.0?}", started.elapsed());
    assert!(started.elapsed() < Duration::from_secs(10), "{what}: it waited for something");
    result
}
