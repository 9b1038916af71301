//! Checks every schedule over symbols, and what selection and the documentation promise about them.

mod checker;
mod every_schedule;
mod job;
mod mutations;
