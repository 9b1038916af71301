//! Reduction kernels.

mod types;

pub use types::{DataType, ReduceOp};
