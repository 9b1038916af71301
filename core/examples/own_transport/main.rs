//! Runs an allreduce on `outrigger-core` alone, over a transport that the embedder supplies.
//!
//! `queue` is the part that an embedder writes for its own hardware, and `job` drives the engines.
//! Neither uses `std`: the `bare-metal` example boots the same two files with no operating system.

extern crate alloc;

mod job;
mod queue;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("{}", job::run()?);
    Ok(())
}

#[test]
fn both_ranks_get_the_sums() {
    job::run().unwrap();
}
