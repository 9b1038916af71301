//! The daemon as a service: real `dpu_server` processes, with ranks in threads or in processes.

mod access;
#[path = "../../../fabric/tests/support/allocator.rs"]
mod allocator;
mod arm;
mod attach;
mod data;
mod embedded;
mod endurance;
mod heap;
mod leaving;
mod operations;
mod restart;
mod rogue;
mod sharing;
mod starting;
mod stopped;
mod support;
#[path = "../support/waiting.rs"]
mod waiting;
mod withdrawal;
