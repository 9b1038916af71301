//! Checks every schedule over symbols, and what selection and the documentation promise about them.

mod checker;
#[path = "../../examples/schedule_costs/costs.rs"]
mod costs;
mod every_schedule;
mod job;
mod mutations;
mod selection;
mod traffic;
