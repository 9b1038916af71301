//! Prints the cost tables of `docs/algorithms.md`, counted from the schedules.
//!
//!     cargo run -p outrigger-core --example schedule_costs

mod costs;

fn main() {
    print!("{}", costs::tables());
}
