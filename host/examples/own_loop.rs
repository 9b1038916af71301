//! The program's own epoll loop does all the work, by a descriptor and a deadline, with no executor
//! and no progress thread. Run it under `outrigger run -n 4 [--dpu] --`.

mod threads;

use std::error::Error;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::time::Instant;

use outrigger::{Communicator, Operation, ReduceOp};
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;

use self::threads::Thread;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    let world = Communicator::builder().progress_thread(false).connect()?;
    // The program's other descriptors would go in the same set.
    let events = epoll::create(CreateFlags::CLOEXEC)?;
    epoll::add(&events, &world, EventData::new_u64(0), EventFlags::IN)?;

    // The first calls connect their links, on threads that then end. After that no other thread runs.
    for _ in 0..2000 {
        let before = threads::others()?;
        let sums = sum(&world, &events, vec![1; 1 << 18])?;
        assert!(sums.iter().all(|&sum| sum as usize == world.size()));
        let were_asleep = threads::others()? == before && before.iter().all(Thread::is_on_call);
        if sum(&world, &events, vec![u32::from(!were_asleep)])? == [0] {
            let (rank, is_offloaded) = (world.rank(), world.is_offloaded());
            let names = Vec::from_iter(before.iter().map(|thread| &thread.name));
            println!(
                "rank {rank} has the right sums, offloaded: {is_offloaded}; asleep: {names:?}"
            );
            return Ok(());
        }
    }
    Err("another thread ran during every call".into())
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
