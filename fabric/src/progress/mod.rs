//! What a loop that drives links needs: a set of them, and a way to wait.

mod link_set;
mod waiter;

pub use link_set::LinkSet;
pub use waiter::{Ticker, Waiter};
