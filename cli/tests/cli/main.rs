//! Tests that drive the real `outrigger` binary.

mod admin;
mod doctor;
mod doctor_job;
mod dpus;
mod environment;
mod launchers;
mod paths;
mod perf;
mod ports;
mod run;
mod status;
mod support;
mod two_jobs;
mod usage;
#[path = "../support/waiting.rs"]
mod waiting;
