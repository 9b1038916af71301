//! A worker thread: it gives each of its shards a turn, and sleeps when none has work.

use std::os::fd::AsFd;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::JoinHandle;
use std::time::Duration;

use outrigger_fabric::driver::{Poller, Waiter, sleep};
use outrigger_fabric::{Bell, Context, ErrorKind, Result};

use crate::shard::Shard;

/// How long a worker looks for work before it sleeps, in the middle of a call and between calls.
const BUSY_PATIENCE: Duration = Duration::from_micros(500);
const IDLE_PATIENCE: Duration = Duration::from_micros(100);

pub struct Worker {
    arrivals: Option<Sender<Shard>>,
    bell: Bell,
    thread: Option<JoinHandle<()>>,
}

impl Worker {
    pub fn start(index: u32) -> Result<Self> {
        let (bell, poller) = (Bell::new()?, Poller::new()?);
        poller.add(&bell)?;
        let (sender, arrivals) = mpsc::channel();
        let mut turns =
            Turns { shards: Vec::new(), arrivals, is_stopping: false, bell: bell.clone(), poller };
        let thread =
            std::thread::Builder::new().name(format!("worker-{index}")).spawn(move || turns.run());
        let thread = thread.context(ErrorKind::System, "cannot start a worker thread")?;
        Ok(Self { arrivals: Some(sender), bell, thread: Some(thread) })
    }

    pub fn adopt(&self, shard: Shard) {
        if let Some(arrivals) = &self.arrivals {
            // The thread outlives the sender.
            let _ = arrivals.send(shard);
        }
        self.wake();
    }

    pub fn wake(&self) {
        self.bell.ring();
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.arrivals = None;
        self.wake();
        self.thread.take().map(JoinHandle::join);
    }
}

struct Turns {
    shards: Vec<Shard>,
    arrivals: Receiver<Shard>,
    is_stopping: bool,
    bell: Bell,
    poller: Poller,
}

impl Turns {
    fn run(&mut self) {
        let mut waiter = Waiter::default();
        while !(self.is_stopping && self.shards.is_empty()) {
            let is_busy = self.shards.iter().any(Shard::is_busy);
            if self.round() {
                waiter.reset();
            } else if waiter.should_sleep(if is_busy { BUSY_PATIENCE } else { IDLE_PATIENCE }) {
                self.bell.arm();
                self.shards.iter_mut().for_each(|shard| shard.links().arm());
                if !self.round() {
                    sleep(
                        [self.poller.as_fd()],
                        self.shards.iter_mut().filter_map(Shard::wake_at).min(),
                    );
                }
                self.shards.iter_mut().for_each(|shard| shard.links().disarm());
            }
        }
    }

    /// Returns whether anything moved.
    fn round(&mut self) -> bool {
        let mut moved = self.bell.answer();
        if moved {
            self.welcome();
        }
        self.shards.retain_mut(|shard| {
            moved |= shard.step();
            if shard.is_closed() {
                self.poller.remove(shard.links().poller());
            }
            !shard.is_closed()
        });
        moved
    }

    fn welcome(&mut self) {
        loop {
            match self.arrivals.try_recv() {
                Ok(mut shard) => {
                    if let Err(error) = self.poller.add(shard.links().poller()) {
                        shard.fail(error);
                    }
                    self.shards.push(shard);
                }
                Err(reason) => return self.is_stopping = reason == TryRecvError::Disconnected,
            }
        }
    }
}
