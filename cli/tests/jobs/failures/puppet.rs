//! A rank or a daemon in a process of its own, which does as its standard input says.

use std::fs::File;
use std::io::stdin;
use std::time::Duration;

use outrigger::{Buffer, Communicator, Error, Operation, Port, ReduceOp, Request, Result};
use outrigger_dpu_fw::{Options, Server};
use outrigger_fabric::settings::Settings;
use rustix::process::{Resource, Rlimit, setrlimit};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Sets an answer apart from what the test harness prints.
pub const ANSWER: &str = "answer: ";

/// Each is answered by a `Result` of the type in its comment, or of `()`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    /// Be a daemon on this port, or on any if it is 0: its address.
    Serve(u16),
    /// Stop being one, as after SIGTERM.
    Drain(Duration),
    /// Whether its daemon has links for the world: `bool`.
    UsesDaemon,
    /// Join as this rank. Its address comes first, and all the addresses are sent back.
    Join {
        rank: usize,
        has_threads: bool,
        connect_timeout: Option<Duration>,
    },
    SetTimeout(Duration),
    /// An allreduce of this many elements, whose sums are checked.
    Sum(usize),
    /// The same, over and over until it fails.
    SumForever(usize),
    /// That allreduce and a checked message round the ring, so many times.
    Steps {
        count: usize,
        times: u32,
    },
    /// Start an allreduce of a pool buffer.
    Start(usize),
    /// Rank 0 starts to send a pool buffer, and rank 1 to receive it.
    StartTransfer,
    /// Broadcast from rank 0, and check what comes.
    Broadcast {
        bytes: usize,
        times: u8,
    },
    /// Keep this many duplicates of the world, and use each. Then make and drop as many, one at a
    /// time. The descriptors and threads that it has at the end: `[usize; 2]`.
    Split(usize),
    /// Wait for the call that was started.
    Await,
    /// Wait for that to fail: the error, and whether the buffer came back.
    AwaitFailure,
    /// Start a receive from any rank, which no send will meet.
    StartSpareReceive,
    /// Mark the next 4 MiB that the pool hands out.
    MarkPool,
    /// Whether the marks are whole: `bool`.
    CheckMarks,
    /// Rank 0 sends to the rank that is half-way round the ring.
    Transfer,
    /// `String`.
    Dump,
    /// The old ranks: `Vec<usize>`.
    Shrink,
    /// Shrink: the old ranks, and the collectives that each had completed.
    Recover,
    /// The same for a growth. Both lists are empty if nobody was waiting.
    Grow,
    /// Grow, and shrink if that fails: the number of survivors, and the size.
    GrowOrRecover,
    OpenPort(String),
    /// Wait for this many at the port: `usize`.
    AwaitNewcomers(usize),
    /// Its rank, the size, and whether it offloads.
    JoinRunning {
        address: String,
        settings: Vec<(String, String)>,
    },
    Abort,
    Drop,
    /// Drop, and exit with no answer.
    Exit,
    UseUpDescriptors,
    LimitFileSize(u64),
    /// From now on the log panics at every line.
    BreakLog,
}

const MARK: u32 = 0x5afe_5afe;

#[derive(Default)]
struct Puppet {
    world: Option<Communicator>,
    server: Option<Server>,
    port: Option<Port>,
    groups: Vec<Communicator>,
    request: Option<Request<Buffer<u32>>>,
    marked: Vec<Buffer<u32>>,
    hoard: Vec<File>,
}

/// Obeys until the test that started this process is gone.
pub fn obey() -> ! {
    let mut puppet = Puppet::default();
    loop {
        if let Err(error) = puppet.carry_out(hear()) {
            say(Err::<(), _>(error));
        }
    }
}

fn hear<T: DeserializeOwned>() -> T {
    let mut line = String::new();
    if stdin().read_line(&mut line).unwrap() == 0 {
        std::process::exit(0);
    }
    serde_json::from_str(&line).unwrap()
}

fn say(answer: Result<impl Serialize>) {
    println!("\n{ANSWER}{}", serde_json::to_string(&answer).unwrap());
}

fn sum(world: &Communicator, count: usize) -> Result<()> {
    let mut data = Buffer::from_slice(&vec![1u32; count])?;
    world.allreduce(&mut data, ReduceOp::Sum)?;
    assert!(data[..] == vec![world.size() as u32; count], "a wrong result was a success");
    Ok(())
}

fn step(world: &Communicator, count: usize, salt: u32) -> Result<()> {
    let (rank, size) = (world.rank(), world.size());
    let (left, message) = ((rank + size - 1) % size, |from| vec![salt << 8 | from as u32; count]);
    let receive = world.start(&Operation::receive(left, 3), Buffer::<u32>::zeroed(count)?);
    sum(world, count)?;
    world.send(&message(rank), (rank + 1) % size, 3)?;
    assert!(receive.wait()?[..] == message(left), "a wrong result was a success");
    Ok(())
}

fn of_job() -> outrigger::Builder {
    Communicator::builder().set("OUTRIGGER_JOB_ID", "puppets")
}

fn answer(value: impl Serialize) -> Result<()> {
    say(Ok(value));
    Ok(())
}

impl Puppet {
    fn world(&self) -> &Communicator {
        self.world.as_ref().unwrap()
    }

    fn carry_out(&mut self, order: Order) -> Result<()> {
        match order {
            Order::Serve(port) => {
                let options = Options::new(([127, 0, 0, 1], port).into());
                let server = Server::start(&options, Settings::from_env()?)?;
                return answer(self.server.insert(server).address());
            }
            Order::Join { rank, has_threads, connect_timeout } => {
                let exchange = |address: &[u8]| answer(address).map(|()| hear());
                let mut builder = Communicator::builder().threads(has_threads);
                if let Some(timeout) = connect_timeout {
                    builder =
                        builder.set("OUTRIGGER_CONNECT_TIMEOUT", timeout.as_secs().to_string());
                }
                self.world = Some(builder.connect_by(rank, exchange)?);
            }
            Order::Drain(timeout) => self.server.take().unwrap().drain(timeout),
            Order::UsesDaemon => return answer(!self.world().stats().dpu_peers.is_empty()),
            Order::Steps { count, times } => {
                (0..times).try_for_each(|salt| step(self.world(), count, salt))?
            }
            Order::SetTimeout(timeout) => self.world().set_timeout(timeout),
            Order::Sum(count) => sum(self.world(), count)?,
            Order::SumForever(count) => loop {
                sum(self.world(), count)?;
            },
            Order::Start(count) => {
                let operation = Operation::allreduce(ReduceOp::Sum);
                self.request = Some(self.world().start(&operation, Buffer::zeroed(count)?));
            }
            Order::StartTransfer => {
                let operation = [Operation::send(1, 0), Operation::receive(0, 0)];
                let operation = &operation[self.world().rank()];
                self.request = Some(self.world().start(operation, Buffer::zeroed(1 << 10)?));
            }
            Order::Broadcast { bytes, times } => {
                for time in 0..times {
                    let mut data =
                        vec![if self.world().rank() == 0 { time } else { u8::MAX }; bytes];
                    self.world().broadcast(&mut data, 0)?;
                    assert!(data == vec![time; bytes], "a wrong result was a success");
                }
            }
            Order::Split(count) => {
                for index in 0..2 * count {
                    let group = self.world().split(Some(0), 0)?.unwrap();
                    sum(&group, 1)?;
                    self.groups.extend((index < count).then_some(group));
                }
                self.groups.iter().try_for_each(|group| sum(group, 2))?;
                let count = |of| std::fs::read_dir(format!("/proc/self/{of}")).unwrap().count();
                return answer(["fd", "task"].map(count));
            }
            Order::Await => drop(self.request.take().unwrap().wait()?),
            Order::AwaitFailure => {
                let failed = self.request.take().unwrap().wait().map(drop).unwrap_err();
                let (error, mut data): (Error, _) = failed.into_parts();
                data.iter_mut().for_each(|data| data.fill(MARK));
                let is_returned = data.is_some();
                self.marked.extend(data);
                return answer((error, is_returned));
            }
            Order::StartSpareReceive => {
                drop(self.world().start(&Operation::receive_any(u64::MAX), vec![0u8]));
            }
            Order::MarkPool => {
                for _ in 0..64 {
                    self.marked.push(Buffer::from_slice(&[MARK; 1 << 14])?);
                }
            }
            Order::CheckMarks => {
                return answer(self.marked.iter().all(|data| data[..] == vec![MARK; data.len()]));
            }
            Order::Transfer if self.world().rank() == 0 => {
                self.world().send(&[1u8], self.world().size() / 2, 7)?;
            }
            Order::Transfer => self.world().receive(&mut [0u8], 0, 7)?,
            Order::Dump => return answer(self.world().dump()),
            Order::Shrink => {
                let (shrunk, old_ranks) = self.world().shrink()?;
                assert_eq!(shrunk.is_offloaded(), self.world().is_offloaded());
                self.world = Some(shrunk);
                return answer(old_ranks);
            }
            Order::Recover | Order::Grow => {
                let new = match order {
                    Order::Grow => self.world().grow(self.port.as_ref())?,
                    _ => Some(self.world().shrink_with_survivors()?),
                };
                let Some((world, survivors)) = new else { return answer([[0; 0]; 2]) };
                self.world = Some(world);
                return answer((survivors.old_ranks, survivors.completed));
            }
            Order::GrowOrRecover => {
                let grown = self.world().grow(self.port.as_ref()).map(Option::unwrap);
                let (world, survivors) = grown.or_else(|_| self.world().shrink_with_survivors())?;
                return answer((survivors.old_ranks.len(), self.world.insert(world).size()));
            }
            Order::OpenPort(address) => self.port = Some(of_job().open_port(&address)?),
            Order::AwaitNewcomers(count) => {
                return answer(self.port.as_ref().unwrap().wait(count, Duration::from_secs(60)));
            }
            Order::JoinRunning { address, settings } => {
                let builder = settings.iter().fold(of_job(), |it, (name, to)| it.set(name, to));
                let world = self.world.insert(builder.join(&address)?);
                return answer((world.rank(), world.size(), world.is_offloaded()));
            }
            Order::Abort => self.world().abort("the test says so"),
            Order::Drop => (self.request, self.world) = (None, None),
            Order::Exit => {
                (self.request, self.world) = (None, None);
                std::process::exit(0);
            }
            Order::UseUpDescriptors => {
                limit(Resource::Nofile, 200);
                self.hoard.extend(std::iter::from_fn(|| File::open("/dev/null").ok()));
            }
            Order::LimitFileSize(bytes) => limit(Resource::Fsize, bytes),
            Order::BreakLog => {
                limit(Resource::Core, 0);
                // Unlike `panic!`, this prints nothing.
                let writer = || -> File { std::panic::resume_unwind(Box::new(())) };
                tracing_subscriber::fmt().with_writer(writer).init();
            }
        }
        answer(())
    }
}

fn limit(resource: Resource, to: u64) {
    setrlimit(resource, Rlimit { current: Some(to), maximum: Some(to) }).unwrap();
}
