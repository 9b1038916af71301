//! The worker threads. Each gives its shards a turn in order, and sleeps when none has work.

use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};

use itertools::Itertools;
use outrigger_core::mux::CommunicatorId;
use outrigger_fabric::lock;
use outrigger_fabric::progress::Waiter;
use outrigger_fabric::session::{CommunicatorSpec, Report, sum_by_peer};
use outrigger_fabric::timeouts::{BRIEF_POLL, BUSY_POLL, CONTENDED_WORKER_POLL};
use outrigger_fabric::wait::{FutexWait, Poller, Urgency, Wakeup, sleep};
use outrigger_fabric::{Context, Error, ErrorKind, Result};

use crate::pinning::{self, Claim};
use crate::proxy_driver::ProxyDriver;
use crate::shard::Shard;

pub struct Workers {
    all: Vec<WorkerThread>,
    /// For each worker, the sessions that have their first shard on it.
    first_shards: Mutex<Vec<u32>>,
}

struct WorkerThread {
    commands: Sender<Command>,
    wakeup: Wakeup,
    claim: Claim,
    thread: Option<JoinHandle<()>>,
}

enum Command {
    Add(Assigned),
    /// Do this with a session's shard.
    Run(u64, Box<dyn FnOnce(&mut Shard) + Send>),
    Stop,
}

struct Assigned {
    /// Boxed, since a shard is large and lists and channels keep room for many.
    shard: Box<Shard>,
    /// Closing links can block, so a shard that is finished goes back to its session's thread.
    owner: Sender<Box<Shard>>,
}

/// The workers that run one session's shards. Dropping it waits until they have closed them all.
pub struct ShardSet<'a> {
    workers: &'a Workers,
    session: u64,
    /// The worker of each shard.
    pub indices: Vec<u32>,
    returned: Receiver<Box<Shard>>,
}

impl Workers {
    pub fn start(count: u32) -> Result<Self> {
        let all = pinning::claim(count)?
            .into_iter()
            .enumerate()
            .map(WorkerThread::start)
            .try_collect()?;
        Ok(Self { all, first_shards: Mutex::new(vec![0; count as usize]) })
    }

    pub fn count(&self) -> u32 {
        self.all.len() as u32
    }

    pub fn cpus(&self) -> Vec<usize> {
        self.all.iter().map(|worker| worker.claim.cpu).collect()
    }

    /// Hands out a session's shards. The first runs all its small calls, so it goes to the worker
    /// that has the fewest first shards.
    pub fn assign(&self, session: u64, shards: Vec<Shard>) -> ShardSet<'_> {
        let mut first_shards = lock(&self.first_shards);
        let first = first_shards.iter().position_min().unwrap_or(0) as u32;
        first_shards[first as usize] += 1;
        let (owner, returned) = mpsc::channel();
        let indices = (first..).zip(shards).map(|(index, shard)| {
            let (index, owner) = (index % self.count(), owner.clone());
            self.all[index as usize].send(Command::Add(Assigned { shard: Box::new(shard), owner }));
            index
        });
        ShardSet { workers: self, session, indices: indices.collect(), returned }
    }
}

impl ShardSet<'_> {
    /// Gives the first shards a communicator's drivers, and tells the rest that they have none.
    pub fn open(&self, id: CommunicatorId, spec: CommunicatorSpec, drivers: Vec<ProxyDriver>) {
        let mut drivers = drivers.into_iter();
        for worker in self.each() {
            let (spec, driver) = (spec.clone(), drivers.next());
            let open = move |shard: &mut Shard| match driver {
                Some(driver) => shard.open(&spec, driver),
                None => shard.refuse(id),
            };
            worker.send(Command::Run(self.session, Box::new(open)));
        }
    }

    /// A communicator's report, added up over its shards.
    pub fn report(&self, id: CommunicatorId) -> Report {
        let reports = Vec::from_iter(self.ask(move |shard| shard.report(id)).into_iter().flatten());
        let idle_time = reports.iter().filter_map(|report| report.idle_time).min();
        let links = sum_by_peer(reports.into_iter().flat_map(|it| it.links).collect());
        Report { links, idle_time }
    }

    /// Whether no shard has a call, or has yet to read its part of one that another has finished.
    pub fn is_idle(&self) -> bool {
        let shards: Option<Vec<_>> = self.ask(Shard::idle_after).into_iter().collect();
        shards.is_some_and(|all| all.concat().into_iter().unique().map(|(id, _)| id).all_unique())
    }

    /// The answers of the shards that have not closed.
    fn ask<T: Send + 'static>(
        &self,
        question: impl Fn(&mut Shard) -> T + Copy + Send + 'static,
    ) -> Vec<T> {
        let (sender, answers) = mpsc::channel();
        for worker in self.each() {
            let sender = sender.clone();
            let work = move |shard: &mut Shard| drop(sender.send(question(shard)));
            worker.send(Command::Run(self.session, Box::new(work)));
        }
        drop(sender);
        answers.into_iter().collect()
    }

    fn each(&self) -> impl Iterator<Item = &WorkerThread> {
        self.indices.iter().map(|&index| &self.workers.all[index as usize])
    }
}

impl Drop for ShardSet<'_> {
    fn drop(&mut self) {
        self.each().for_each(|worker| worker.wakeup.signal());
        self.returned.iter().for_each(drop);
        lock(&self.workers.first_shards)[self.indices[0] as usize] -= 1;
    }
}

impl WorkerThread {
    fn start((index, claim): (usize, Claim)) -> Result<Self> {
        let (wakeup, poller, cpu) = (Wakeup::new()?, Poller::new()?, claim.cpu);
        poller.add(&wakeup)?;
        let (sender, commands) = mpsc::channel();
        let mut state = WorkerLoop {
            assigned: Vec::new(),
            commands,
            is_stopping: false,
            wakeup: wakeup.clone(),
            poller,
        };
        let thread = thread::Builder::new().name(format!("worker-{index}")).spawn(move || {
            pinning::pin(cpu);
            state.run();
        });
        let thread = Some(thread.context(ErrorKind::System, "cannot start a worker thread")?);
        Ok(Self { commands: sender, wakeup, claim, thread })
    }

    fn send(&self, command: Command) {
        // The thread runs until it is told to stop.
        let _ = self.commands.send(command);
        self.wakeup.signal();
    }
}

impl Drop for WorkerThread {
    fn drop(&mut self) {
        self.send(Command::Stop);
        self.thread.take().map(JoinHandle::join);
    }
}

struct WorkerLoop {
    assigned: Vec<Assigned>,
    commands: Receiver<Command>,
    is_stopping: bool,
    wakeup: Wakeup,
    poller: Poller,
}

impl WorkerLoop {
    fn run(&mut self) {
        let (mut waiter, mut urgency) = (Waiter::default(), None);
        while !self.is_stopping {
            let is_busy = self.shards().any(|shard| shard.is_busy());
            if self.round() {
                waiter.reset();
                continue;
            }
            let spin_time = match (waiter.is_contended(), is_busy) {
                (true, _) => CONTENDED_WORKER_POLL,
                (false, true) => BUSY_POLL,
                (false, false) => BRIEF_POLL,
            };
            let shard = self.shards().max_by_key(|shard| shard.is_busy());
            if shard.is_none_or(|shard| waiter.should_sleep(spin_time, shard.worker.links())) {
                let wanted = match (waiter.is_contended(), is_busy) {
                    (false, _) => Urgency::Yielding,
                    (true, false) => Urgency::NextInLine,
                    (true, true) => Urgency::Preempting,
                };
                if urgency.replace(wanted) != Some(wanted) {
                    wanted.apply();
                }
                self.sleep(&mut waiter);
            }
        }
    }

    /// Sleeps, on futexes or on descriptors, unless there is work after all.
    fn sleep(&mut self, waiter: &mut Waiter) {
        let mut futex_wait = FutexWait::default();
        let is_futex_wait = waiter.should_futex_wait()
            && futex_wait.add(self.wakeup.futex_word())
            && self.shards().all(|shard| shard.worker.arm_for_futex_wait(&mut futex_wait, None));
        if !is_futex_wait {
            self.wakeup.arm();
            self.shards().for_each(|shard| shard.worker.arm());
        }
        let (mut moved, mut until) = (self.round(), None);
        for shard in self.shards() {
            match guard(shard, Shard::poll_all).flatten() {
                Some(wake_at) => until = until.into_iter().chain(wake_at).min(),
                None => moved = true,
            }
        }
        match (moved, is_futex_wait) {
            (true, _) => waiter.reset(),
            (false, true) => _ = futex_wait.wait(until),
            (false, false) => _ = sleep([self.poller.as_fd()], until),
        }
        self.shards().for_each(|shard| shard.worker.disarm());
    }

    fn shards(&mut self) -> impl Iterator<Item = &mut Shard> {
        self.assigned.iter_mut().map(|it| &mut *it.shard)
    }

    fn round(&mut self) -> bool {
        let mut moved = self.wakeup.take_signal();
        if moved {
            self.run_commands();
        }
        let is_finished = |Assigned { shard, .. }: &mut Assigned| {
            moved |= guard(shard, Shard::step).unwrap_or(true);
            shard.is_closed()
        };
        for Assigned { shard, owner } in self.assigned.extract_if(.., is_finished) {
            self.poller.remove(shard.worker.links().poller());
            // Its session waits for it.
            let _ = owner.send(shard);
        }
        moved
    }

    #[cold]
    fn run_commands(&mut self) {
        while let Ok(command) = self.commands.try_recv() {
            match command {
                Command::Add(it) => {
                    if let Err(error) = self.poller.add(it.shard.worker.links().poller()) {
                        it.shard.session.fail(error);
                    }
                    self.assigned.push(it);
                }
                Command::Run(session, work) => {
                    if let Some(shard) = self.shards().find(|shard| shard.session.id == session) {
                        guard(shard, work);
                    }
                }
                Command::Stop => self.is_stopping = true,
            }
        }
    }
}

/// A bug that one job runs into must not take the others' worker with it.
#[inline]
fn guard<T>(shard: &mut Shard, turn: impl FnOnce(&mut Shard) -> T) -> Option<T> {
    if shard.is_closed() {
        return None;
    }
    let outcome = catch_unwind(AssertUnwindSafe(|| turn(shard))).ok();
    if outcome.is_none() {
        shard.abandon(Error::new(ErrorKind::System, "internal error: a worker panicked"));
    }
    outcome
}
