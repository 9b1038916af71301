//! Connecting and job control, on loopback.

mod ordinary;
mod support;
