//! smol's reactor in place of the progress thread. Run it under `outrigger run -n 4 [--dpu] --`.

use std::error::Error;
use std::os::fd::AsFd;

use outrigger::{Communicator, Operation, ReduceOp};
use smol::future::FutureExt;
use smol::{Async, Timer};

type Outcome = Result<(), Box<dyn Error>>;

fn main() -> Outcome {
    let world = Communicator::builder().progress_thread(false).connect()?;
    smol::block_on(work(&world).or(drive(&world)))?;
    println!("rank {} has the right sums, offloaded: {}", world.rank(), world.is_offloaded());
    Ok(())
}

async fn work(world: &Communicator) -> Outcome {
    let mut values = vec![1u32; 1 << 18];
    for round in 1..=5 {
        values = world.start(&Operation::allreduce(ReduceOp::Sum), values).await?;
        let expected = (world.size() as u32).wrapping_pow(round);
        assert!(values.iter().all(|&sum| sum == expected));
    }
    Ok(())
}

/// Moves the communicator's calls, and so wakes the tasks that await them. It ends only on an error.
async fn drive(world: &Communicator) -> Outcome {
    let descriptor = Async::new(world.as_fd())?;
    loop {
        let deadline = world.progress().map_or_else(Timer::never, Timer::at);
        let expiry = async {
            deadline.await;
            Ok(())
        };
        descriptor.readable().or(expiry).await?;
    }
}
