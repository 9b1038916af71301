//! The program's own epoll loop does all the work, by a descriptor and a deadline, with no executor
//! and no thread at all. Run it under `outrigger run -n 4 [--dpu] --`.

use std::error::Error;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::time::Instant;

use outrigger::{Communicator, Operation, ReduceOp};
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    let world = Communicator::builder().threads(false).connect()?;
    // The program's other descriptors would go in the same set.
    let events = epoll::create(CreateFlags::CLOEXEC)?;
    epoll::add(&events, &world, EventData::new_u64(0), EventFlags::IN)?;

    for count in [1, 1 << 10, 1 << 18] {
        let sums = sum(&world, &events, vec![1; count])?;
        assert!(sums.iter().all(|&sum| sum as usize == world.size()));
    }

    let (rank, is_offloaded) = (world.rank(), world.is_offloaded());
    drop(world);
    assert!(has_run_alone(), "another thread has run");
    println!("rank {rank} has the right sums with no thread, offloaded: {is_offloaded}");
    Ok(())
}

/// A process's CPU time includes that of threads which have ended.
fn has_run_alone() -> bool {
    clock_gettime(ClockId::ProcessCPUTime) <= clock_gettime(ClockId::ThreadCPUTime)
}

fn sum(world: &Communicator, events: &OwnedFd, values: Vec<u32>) -> Result<Vec<u32>> {
    let request = world.start(&Operation::allreduce(ReduceOp::Sum), values);
    loop {
        let deadline = world.progress();
        if request.is_done() {
            return Ok(request.wait()?);
        }
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let timeout = left.map(Timespec::try_from).transpose()?;
        match epoll::wait(events, &mut [MaybeUninit::uninit(); 8], timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
}
