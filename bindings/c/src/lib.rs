//! The C library. `include/outrigger.h` is generated from these modules, comments included.
//!
//! Every function is unsafe in the same way, which the header states once: a pointer is null or valid.

#![allow(unsafe_code, non_camel_case_types, clippy::missing_safety_doc)]

// In the header's order.
mod version;

mod status;

mod joining;

mod communicator;
mod memory;
mod regrouping;

mod arguments;
mod kinds;
mod log;
mod pointers;
mod request;
