//! How long a job on this machine takes to get over a killed rank, and to take in a new one.
//!
//!     cargo run --release -p outrigger-benches --bin recovery -- [RANKS [ROUNDS]]
//!
//! The ranks repeat an 8 B allreduce. In each round one is killed, and the time runs from the signal
//! until the last survivor has the result of an allreduce. Then a process that has already started
//! is told to join, and the time runs until the last rank has such a result again. The victim is
//! rank 0, the coordinator, in every other round.

use std::error::Error;
use std::io::{BufRead, BufReader, Write, stdin};
use std::net::TcpListener;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::mpsc::{TryRecvError, channel};
use std::time::Duration;
use std::{env, thread};

use outrigger::{Communicator, ReduceOp};
use rustix::time::{ClockId, clock_gettime};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// How long the job runs undisturbed before each measurement.
const SETTLE: Duration = Duration::from_millis(200);

fn main() -> Result<()> {
    let arguments = Vec::from_iter(env::args().skip(1));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["rank", rank, size, root] => {
            work(Communicator::builder().connect_at(rank.parse()?, size.parse()?, root)?)
        }
        ["newcomer"] => {
            let address = stdin().lines().next().ok_or("no address was given")??;
            work(Communicator::builder().join(&address)?)
        }
        [] => measure(16, 20),
        [ranks] => measure(ranks.parse()?, 20),
        [ranks, rounds] => measure(ranks.parse()?, rounds.parse()?),
        _ => Err("usage: recovery [RANKS [ROUNDS]]".into()),
    }
}

/// The same clock in every process.
fn now_ms() -> f64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as f64 * 1e3 + now.tv_nsec as f64 / 1e6
}

/// Prints the size and the time at each communicator's first result. A line of input is the address
/// of a port to open.
fn work(mut world: Communicator) -> Result<()> {
    let (sender, addresses) = channel();
    thread::spawn(move || {
        stdin().lines().map_while(|it| it.ok()).all(|it| sender.send(it).is_ok())
    });
    let (mut port, mut is_new) = (None, true);
    loop {
        match addresses.try_recv() {
            Ok(address) => port = Some(Communicator::builder().open_port(&address)?),
            Err(TryRecvError::Disconnected) => return Ok(()),
            Err(TryRecvError::Empty) => {}
        }
        let mut sum = [1u64];
        let step = world.allreduce(&mut sum, ReduceOp::Sum).and_then(|()| {
            assert_eq!(sum, [world.size() as u64]);
            if std::mem::take(&mut is_new) {
                println!("{} {}", world.size(), now_ms());
            }
            world.grow(port.as_ref())
        });
        (world, is_new) = match step {
            Ok(None) => continue,
            Ok(Some((grown, _))) => (grown, true),
            Err(_) => (world.shrink()?.0, true),
        };
        port = None;
    }
}

struct Process(Child, BufReader<ChildStdout>);

impl Process {
    fn start(arguments: &[&str]) -> Result<Self> {
        let mut child = Command::new(env::current_exe()?)
            .args(arguments)
            .env("OUTRIGGER_JOB_ID", format!("recovery-{}", std::process::id()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let output = BufReader::new(child.stdout.take().ok_or("no output")?);
        Ok(Self(child, output))
    }

    fn tell(&self, line: &str) -> Result<()> {
        Ok(writeln!(self.0.stdin.as_ref().ok_or("no input")?, "{line}")?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// When the last of the processes had a result from a communicator of just them.
fn last_result(processes: &mut [Process]) -> Result<f64> {
    let (expected, mut last) = (processes.len(), 0.0);
    for Process(_, output) in processes {
        let line = output.lines().next().ok_or("a rank has ended")??;
        match line.split_once(' ') {
            Some((size, time)) if size.parse() == Ok(expected) => {
                last = f64::max(last, time.parse()?)
            }
            _ => return Err(format!("expected {expected} ranks, and a rank said {line:?}").into()),
        }
    }
    Ok(last)
}

fn free_address() -> Result<String> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string())
}

fn measure(ranks: usize, rounds: usize) -> Result<()> {
    if ranks < 2 || rounds == 0 {
        return Err("it takes at least 2 ranks and 1 round".into());
    }
    let (root, size) = (free_address()?, ranks.to_string());
    let start = |rank: usize| Process::start(&["rank", &rank.to_string(), &size, &root]);
    let mut job = (0..ranks).map(start).collect::<Result<Vec<_>>>()?;
    last_result(&mut job)?;
    let (mut kills, mut joins) = (Vec::new(), Vec::new());
    for round in 0..rounds {
        thread::sleep(SETTLE);
        let mut victim = job.remove(if round % 2 == 0 { 0 } else { ranks / 2 });
        let started = now_ms();
        victim.0.kill()?;
        kills.push(last_result(&mut job)? - started);

        let (newcomer, address) = (Process::start(&["newcomer"])?, free_address()?);
        job[0].tell(&address)?;
        thread::sleep(SETTLE);
        let started = now_ms();
        newcomer.tell(&address)?;
        job.push(newcomer);
        joins.push(last_result(&mut job)? - started);
    }
    println!("{ranks} ranks, {rounds} rounds, in ms    least  median    most");
    for (name, mut times) in [("kill to next allreduce", kills), ("join to next allreduce", joins)]
    {
        times.sort_by(f64::total_cmp);
        let [least, median, most] = [0, rounds / 2, rounds - 1].map(|index| times[index]);
        println!("{name:28}{least:8.1}{median:8.1}{most:8.1}");
    }
    // Or the last to be killed would report the others' deaths.
    job.iter_mut().for_each(|process| _ = process.0.kill());
    Ok(())
}
