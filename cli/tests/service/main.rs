//! The daemon as a service: real `dpu_server` processes, with ranks in threads or in processes.

mod access;
mod arm;
mod data;
mod embedded;
mod endurance;
mod operations;
mod rogue;
mod starting;
mod support;
