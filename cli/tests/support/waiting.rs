//! Waits that end, and that do not depend on the machine's speed.

use std::thread;
use std::time::{Duration, Instant};

/// Waits until `condition` holds, for as long as a loaded machine could need.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}
