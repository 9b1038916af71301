//! What this process allocates, and a daemon that says how much of its heap is in use.

use std::io::{Read, Write, stdin};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, exit};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicIsize, AtomicU64};
use std::{env, thread};

use crate::allocator::Watched;
use crate::support::{Daemon, Variables};

const IS_DAEMON: &str = "IS_THE_DAEMON_OF_A_TEST";

/// The ids of the threads whose allocations are counted.
pub static WATCHED_THREADS: [AtomicI32; 2] = [const { AtomicI32::new(0) }; 2];
pub static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);
static LIVE_BYTES: AtomicIsize = AtomicIsize::new(0);

#[global_allocator]
static ALLOCATOR: Watched = Watched(|bytes| {
    LIVE_BYTES.fetch_add(bytes, Relaxed);
    let is_this_thread = |id| id != 0 && id == rustix::thread::gettid().as_raw_nonzero().get();
    if bytes > 0 && WATCHED_THREADS.iter().any(|id| is_this_thread(id.load(Relaxed))) {
        ALLOCATIONS.fetch_add(1, Relaxed);
    }
});

pub struct Heap(UnixStream);

impl Heap {
    pub fn live_bytes(&self) -> isize {
        let (mut line, mut answer) = (&self.0, [0; size_of::<isize>()]);
        line.write_all(&[0]).and_then(|()| line.read_exact(&mut answer)).unwrap();
        isize::from_ne_bytes(answer)
    }
}

/// Runs `dpu_server` in a copy of the calling test, which gets no further than this.
pub fn watched_daemon(threads: &str, variables: Variables) -> (Daemon, Heap) {
    if env::var_os(IS_DAEMON).is_some() {
        thread::spawn(answer_until_the_test_ends);
        let arguments = ["dpu_server", "--listen", "127.0.0.1", "--port", "0", threads];
        outrigger_dpu_fw::main(arguments.map(Into::into));
        exit(1);
    }
    let (ours, theirs) = UnixStream::pair().unwrap();
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([thread::current().name().unwrap(), "--exact", "--include-ignored", "--quiet"]);
    command.args(["--nocapture", "--test-threads=1"]);
    command.env_clear().envs(env::vars_os().filter(|(name, _)| name == "LD_LIBRARY_PATH"));
    command.env(IS_DAEMON, "1").envs(variables.iter().copied()).stdin(OwnedFd::from(theirs));
    let (daemon, heap) = (Daemon::run(&mut command), Heap(ours));
    assert!(heap.live_bytes() > 0, "the heap is not being counted");
    (daemon, heap)
}

fn answer_until_the_test_ends() {
    let mut line = UnixStream::from(stdin().as_fd().try_clone_to_owned().unwrap());
    while line.read_exact(&mut [0]).is_ok() {
        line.write_all(&LIVE_BYTES.load(Relaxed).to_ne_bytes()).unwrap();
    }
    exit(0);
}
