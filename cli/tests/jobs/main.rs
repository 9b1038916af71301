//! Whole jobs through the public API, with a thread for each rank and daemons in the same process.

mod allocation;
#[path = "../../../fabric/tests/support/allocator.rs"]
mod allocator;
mod any_source;
mod arguments;
mod arithmetic;
mod failures;
mod huge;
mod many_ranks;
mod oracle;
mod property;
mod registered;
mod repeats;
mod reproducible;
mod requests;
mod sharing;
mod subgroups;
mod threadless;
mod transfers;
#[path = "../support/waiting.rs"]
mod waiting;
mod world;
