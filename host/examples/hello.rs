//! A complete program. Run it under `outrigger run -n 4 [--dpu] --`.

use outrigger::{Communicator, ReduceOp};

fn main() -> outrigger::Result<()> {
    let world = Communicator::from_env()?;
    let mut values = [world.rank() as f32, 1.0];
    world.allreduce(&mut values, ReduceOp::Sum)?;
    println!("rank {} of {}: {values:?}", world.rank(), world.size());
    Ok(())
}
