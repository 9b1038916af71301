//! Boots on QEMU's `virt` board and runs the `own_transport` example with no operating system.
//!
//! `scripts/test bare-metal` builds and runs it.

#![no_std]
#![no_main]

extern crate alloc;

mod board;
#[path = "../../own_transport/job.rs"]
mod job;
#[path = "../../own_transport/queue.rs"]
mod queue;

extern "C" fn main() -> ! {
    match job::run() {
        Ok(outcome) => board::finish(format_args!("{outcome}")),
        Err(error) => board::finish(format_args!("error: {error}")),
    }
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo<'_>) -> ! {
    board::finish(format_args!("error: {info}"))
}
