//! What goes wrong, and what each rank is told. Times are printed, but deadlines are generous.

mod cast;
mod closing;
mod deaths;
mod leaving;
mod mismatches;
mod outages;
mod pauses;
mod puppet;
mod regrouping;
mod resources;
mod restart;
mod soak;
mod stalls;

use outrigger::{Error, ErrorKind};

#[track_caller]
fn assert_error(error: &Error, kind: ErrorKind, words: &[&str]) {
    let has_words = words.iter().all(|word| error.to_string().contains(word));
    assert!(error.kind() == kind && has_words, "expected {kind:?} with {words:?}: {error:?}");
}
