//! Requests under `futures::executor`, which has no reactor and no timer. Run it under
//! `outrigger run -n 4 [--dpu] --`.

use futures::executor::block_on;
use futures::future::try_join;
use outrigger::{Buffer, Communicator, Operation, ReduceOp};

fn main() -> outrigger::Result<()> {
    let world = Communicator::from_env()?;
    block_on(async {
        exchange_with_neighbours(&world).await?;
        train(&world).await
    })?;
    println!("rank {} has the right sums, offloaded: {}", world.rank(), world.is_offloaded());
    Ok(())
}

/// A send ends only once its receive is posted, so both are started before either is awaited.
async fn exchange_with_neighbours(world: &Communicator) -> outrigger::Result<()> {
    let (rank, size) = (world.rank(), world.size());
    if size > 1 {
        let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
        let send = world.start(&Operation::send(next, 0), vec![rank as u64; 1000]);
        let receive = world.start(&Operation::receive(previous, 0), vec![u64::MAX; 1000]);
        let (_, received) = try_join(send, receive).await?;
        assert_eq!(received, [previous as u64; 1000]);
    }
    Ok(())
}

async fn train(world: &Communicator) -> outrigger::Result<()> {
    let gradients = Buffer::<f32>::zeroed(1 << 18)?;
    let mut sum = world.persistent(Operation::allreduce(ReduceOp::Sum), gradients)?;
    for step in 1..=5 {
        sum.data().expect("the call is not running").fill(step as f32);
        sum.start()?;
        (&mut sum).await?;
        let expected = (step * world.size()) as f32;
        assert!(sum.data().expect("the call has ended").iter().all(|&sum| sum == expected));
    }
    Ok(())
}
