//! Requests as tokio tasks. Run it under `outrigger run -n 4 [--dpu] --`.

use std::error::Error;
use std::time::Duration;

use outrigger::{Buffer, Communicator, Operation, ReduceOp};
use tokio::task::{JoinSet, spawn_blocking};

const SUM: Operation = Operation::allreduce(ReduceOp::Sum);

#[tokio::main(worker_threads = 2)]
async fn main() -> Result<(), Box<dyn Error>> {
    // Joining and leaving block, like the calls that take slices.
    let world = spawn_blocking(Communicator::from_env).await??;
    let (rank, size) = (world.rank(), world.size());

    // The ranks must agree on the order of the starts, so one task makes them. Any may await them.
    let mut layers = JoinSet::new();
    for layer in 1..=8 {
        let request = world.start(&SUM, Buffer::from_slice(&vec![layer as f32; layer << 14])?);
        layers.spawn(async move { request.await.map(|sums| (layer, sums)) });
    }
    while let Some(ended) = layers.join_next().await {
        let (layer, sums) = ended??;
        assert!(sums.iter().all(|&sum| sum == (layer * size) as f32));
    }

    // A timeout on a borrowed request leaves the call running, to be awaited again.
    if rank == size - 1 {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    let mut request = world.start(&SUM, vec![1u64]);
    let ranks = loop {
        match tokio::time::timeout(Duration::from_millis(20), &mut request).await {
            Ok(ended) => break ended?[0],
            Err(_) => println!("rank {rank} is waiting for the others"),
        }
    };
    assert_eq!(ranks, size as u64);

    println!("rank {rank} has the right sums, offloaded: {}", world.is_offloaded());
    Ok(spawn_blocking(move || drop((request, world))).await?)
}
