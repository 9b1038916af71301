//! What is special to TCP links. The conformance suite in `links` covers the rest.

#![allow(unsafe_code)]

#[path = "../support/alone.rs"]
mod alone;
mod auto;
mod closing;
mod dead_paths;
mod failover;
mod ports;
mod rig;
mod rogue;
