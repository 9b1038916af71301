//! Parsers for the files and values that users write.
//!
//! Parsers allocate in proportion to their input. Look-ups in a port file allocate nothing.

mod device;
mod dpu_list;
mod host_port;
mod port_file;
mod size;
#[cfg(test)]
mod tests;
mod text;

pub use device::Device;
pub use dpu_list::{Dpu, DpuList, HostError};
pub use host_port::HostPort;
pub use port_file::{PortFile, PortList, PortRule};
pub use size::{SizeError, parse_size};
pub use text::{Diagnostic, Quoted, decode, split_lines};
