//! Statuses, the calling thread's last error, and the barrier that no panic passes.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use outrigger::{Communicator, Error, ErrorKind, Result};

use self::outrigger_status_t::*;

/// Errors are negative, and later versions may add more. `outrigger_last_error()` names the cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum outrigger_status_t {
    OUTRIGGER_OK = 0,
    /// The request has not ended yet.
    OUTRIGGER_IN_PROGRESS = 1,
    /// The call was refused before it began. The communicator still works if every rank's was.
    OUTRIGGER_ERR_INVALID_ARGUMENT = -1,
    /// A setting or a file is wrong.
    OUTRIGGER_ERR_CONFIG = -2,
    /// A peer or a daemon could not be reached, or refused this process.
    OUTRIGGER_ERR_CONNECT = -3,
    /// Ranks made different calls, or have different settings.
    OUTRIGGER_ERR_MISMATCH = -4,
    /// A rank or a daemon died or left, or the link to it failed.
    OUTRIGGER_ERR_PEER_LOST = -5,
    /// Ranks did not answer in time.
    OUTRIGGER_ERR_TIMEOUT = -6,
    /// A rank aborted the communicator.
    OUTRIGGER_ERR_ABORTED = -7,
    /// A peer sent something that the protocol does not allow.
    OUTRIGGER_ERR_PROTOCOL = -8,
    /// The system ran out of something, or refused a request.
    OUTRIGGER_ERR_SYSTEM = -9,
    /// A fault in the library. The communicator has been aborted.
    OUTRIGGER_ERR_INTERNAL = -10,
}

const NAMES: [(outrigger_status_t, &CStr); 12] = [
    (OUTRIGGER_OK, c"success"),
    (OUTRIGGER_IN_PROGRESS, c"in progress"),
    (OUTRIGGER_ERR_INVALID_ARGUMENT, c"invalid argument"),
    (OUTRIGGER_ERR_CONFIG, c"bad setting"),
    (OUTRIGGER_ERR_CONNECT, c"cannot connect"),
    (OUTRIGGER_ERR_MISMATCH, c"ranks disagree"),
    (OUTRIGGER_ERR_PEER_LOST, c"peer lost"),
    (OUTRIGGER_ERR_TIMEOUT, c"timed out"),
    (OUTRIGGER_ERR_ABORTED, c"aborted"),
    (OUTRIGGER_ERR_PROTOCOL, c"protocol error"),
    (OUTRIGGER_ERR_SYSTEM, c"system error"),
    (OUTRIGGER_ERR_INTERNAL, c"internal error"),
];

#[derive(Default)]
struct LastError {
    message: CString,
    ranks: Vec<usize>,
}

thread_local! {
    // It is gone while a thread exits, when `atexit` handlers may still call the library.
    static LAST_ERROR: RefCell<LastError> = RefCell::default();
}

/// A few words for any status.
#[unsafe(no_mangle)]
pub extern "C" fn outrigger_status_string(status: i32) -> *const c_char {
    let known = NAMES.iter().find(|&&(known, _)| known as i32 == status);
    known.map_or(c"unknown status", |&(_, name)| name).as_ptr()
}

/// One line on the last error that this thread got, or "". It is valid until the thread's next error.
#[unsafe(no_mangle)]
pub extern "C" fn outrigger_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().message.as_ptr()).unwrap_or(c"".as_ptr())
}

/// The `index`th of the ranks that the last error blames, or -1 if it blames no more.
#[unsafe(no_mangle)]
pub extern "C" fn outrigger_last_error_rank(index: usize) -> i32 {
    let rank = LAST_ERROR.try_with(|last| last.borrow().ranks.get(index).copied());
    rank.ok().flatten().and_then(|rank| rank.try_into().ok()).unwrap_or(-1)
}

pub(crate) fn invalid(cause: impl Display) -> Error {
    Error::new(ErrorKind::InvalidArgument, cause)
}

/// Runs the body of a C function, and turns its error or its panic into a status.
#[inline]
pub(crate) fn shielded(body: impl FnOnce() -> Result<()>) -> outrigger_status_t {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => OUTRIGGER_OK,
        Ok(Err(error)) => record(status_of(error.kind()), &error),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
            let error = Error::new(ErrorKind::System, text).during("the library panicked");
            record(OUTRIGGER_ERR_INTERNAL, &error)
        }
    }
}

/// The same for a body that returns whether what it waited for has ended.
#[inline]
pub(crate) fn shielded_wait(body: impl FnOnce() -> Result<bool>) -> outrigger_status_t {
    let mut has_ended = false;
    let status = shielded(|| body().map(|ended| has_ended = ended));
    if status == OUTRIGGER_OK && !has_ended { OUTRIGGER_IN_PROGRESS } else { status }
}

/// Runs `body`, which may leave calls in flight. If it panics, they are stopped before the caller
/// hears of it and frees their memory. A second panic ends the process.
#[inline]
pub(crate) fn aborting_on_panic<T>(world: &Communicator, body: impl FnOnce() -> T) -> T {
    struct Guard<'a>(&'a Communicator);
    impl Drop for Guard<'_> {
        fn drop(&mut self) {
            self.0.abort("the library panicked");
        }
    }
    let guard = Guard(world);
    let result = body();
    std::mem::forget(guard);
    result
}

#[cold]
fn record(status: outrigger_status_t, error: &Error) -> outrigger_status_t {
    // An error displays its control characters as escapes, so it has no NUL.
    let message = CString::new(error.to_string()).unwrap_or_default();
    let _ = LAST_ERROR.try_with(|last| {
        *last.borrow_mut() = LastError { message, ranks: error.ranks().to_vec() };
    });
    status
}

fn status_of(kind: ErrorKind) -> outrigger_status_t {
    match kind {
        ErrorKind::InvalidArgument => OUTRIGGER_ERR_INVALID_ARGUMENT,
        ErrorKind::Config => OUTRIGGER_ERR_CONFIG,
        ErrorKind::Connect => OUTRIGGER_ERR_CONNECT,
        ErrorKind::Mismatch => OUTRIGGER_ERR_MISMATCH,
        ErrorKind::PeerLost => OUTRIGGER_ERR_PEER_LOST,
        ErrorKind::Timeout => OUTRIGGER_ERR_TIMEOUT,
        ErrorKind::Aborted => OUTRIGGER_ERR_ABORTED,
        ErrorKind::Protocol => OUTRIGGER_ERR_PROTOCOL,
        _ => OUTRIGGER_ERR_SYSTEM,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_aborts_the_communicator() {
        let alone = |address: &[u8]| Ok::<_, String>(vec![address.to_vec()]);
        let world = Communicator::builder().set("OUTRIGGER_ADDR", "127.0.0.1").connect_by(0, alone);
        let world = world.unwrap();
        assert_eq!(shielded(|| aborting_on_panic(&world, || world.barrier())), OUTRIGGER_OK);

        let status = shielded(|| aborting_on_panic(&world, || panic!("a\0{}", world.size())));
        assert_eq!(status, OUTRIGGER_ERR_INTERNAL);
        // SAFETY: the message lasts until this thread's next error.
        let message = unsafe { CStr::from_ptr(outrigger_last_error()) };
        assert_eq!(message, c"the library panicked: a\\u{0}1");
        assert_eq!(shielded(|| world.barrier()), OUTRIGGER_ERR_ABORTED);
    }
}
