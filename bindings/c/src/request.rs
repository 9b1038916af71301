//! Calls: blocking, or as requests that are checked once and posted many times.

use std::ffi::c_int;
use std::sync::Arc;
use std::time::Duration;

use outrigger::{Error, Foreign, Persistent, Result};

use crate::arguments::{Call, outrigger_args_t};
use crate::communicator::{Member, outrigger_comm_t};
use crate::memory::Known;
use crate::pointers::{given, given_mut, result};
use crate::status::outrigger_status_t::{self, OUTRIGGER_IN_PROGRESS, OUTRIGGER_OK};
use crate::status::{aborting_on_panic, invalid, shielded};

/// A call that can be posted again each time that it has ended.
pub struct outrigger_request_t {
    // First, so that the memory and the communicator are free of it when they seem so.
    call: Prepared,
    /// What holds the input and the output.
    within: [Option<Arc<Known>>; 2],
    member: Arc<Member>,
    state: State,
    /// Whether the caller has yet to hear how the last post ended.
    is_unclaimed: bool,
}

enum Prepared {
    InPlace(Persistent<Foreign>),
    Apart(Persistent<(Foreign, Foreign)>),
}

macro_rules! either {
    ($prepared:expr, $call:ident => $use:expr) => {
        match $prepared {
            Prepared::InPlace($call) => $use,
            Prepared::Apart($call) => $use,
        }
    };
}

enum State {
    Unposted,
    Posted,
    Ended(Result<()>),
}

/// Makes a call and blocks until it has ended, doing the work on this thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_run(
    comm: *mut outrigger_comm_t,
    args: *const outrigger_args_t,
) -> outrigger_status_t {
    shielded(|| {
        // SAFETY: the pointers are null or valid, and the caller is blocked while the call runs.
        let world = &unsafe { given(comm, "comm") }?.member.world;
        // SAFETY: as above.
        let Call { operation, input, mut output } = unsafe { Call::read(args, world) }?;
        let outcome = aborting_on_panic(world, || match &input {
            Some(input) => world.run(&operation, (&input.data, &mut output.data)),
            None => world.run(&operation, &mut output.data),
        });
        outcome.map_err(|error| match output.data.is_withheld() {
            true => withhold(output.within.as_deref(), &error),
            false => error,
        })
    })
}

/// Checks a call and makes a request of it. No other rank is involved. `args` and its tables are
/// copied, and its buffers must outlive the request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_request_init(
    comm: *mut outrigger_comm_t,
    args: *const outrigger_args_t,
    request: *mut *mut outrigger_request_t,
) -> outrigger_status_t {
    shielded(|| {
        // SAFETY: the pointers are null or valid.
        let (request, member) = unsafe {
            (result(request, "request", std::ptr::null_mut())?, &given(comm, "comm")?.member)
        };
        let world = &member.world;
        // SAFETY: the buffers outlive the request, which cannot be destroyed while it runs.
        let Call { operation, input, output } = unsafe { Call::read(args, world) }?;
        let (call, input_within) = match input {
            Some(input) => {
                let call = world.persistent(operation, (input.data, output.data))?;
                (Prepared::Apart(call), input.within)
            }
            None => (Prepared::InPlace(world.persistent(operation, output.data)?), None),
        };
        let (within, member) = ([input_within, output.within], Arc::clone(member));
        let (state, is_unclaimed) = (State::Unposted, false);
        let made = outrigger_request_t { call, within, member, state, is_unclaimed };
        *request = Box::into_raw(Box::new(made));
        Ok(())
    })
}

/// Starts the call, which takes its place in the communicator's sequence now. Its buffers are the
/// library's until a test or a wait has returned something other than `OUTRIGGER_IN_PROGRESS`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_request_post(
    request: *mut outrigger_request_t,
) -> outrigger_status_t {
    // SAFETY: the pointer is null or valid.
    shielded(|| unsafe { given_mut(request, "request") }?.post())
}

/// `OUTRIGGER_IN_PROGRESS`, or how the last post ended. It never waits for another rank's call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_request_test(
    request: *mut outrigger_request_t,
) -> outrigger_status_t {
    // SAFETY: the caller's promise is the same.
    unsafe { outrigger_request_wait_for(request, 0) }
}

/// Blocks until the call has ended, doing its work on this thread, and says how it did.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_request_wait(
    request: *mut outrigger_request_t,
) -> outrigger_status_t {
    // SAFETY: the caller's promise is the same.
    unsafe { outrigger_request_wait_for(request, -1) }
}

/// The same, but after `milliseconds` it returns `OUTRIGGER_IN_PROGRESS`. Negative is no limit.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_request_wait_for(
    request: *mut outrigger_request_t,
    milliseconds: i32,
) -> outrigger_status_t {
    let limit = u64::try_from(milliseconds).map_or(Duration::MAX, Duration::from_millis);
    let mut has_ended = false;
    let status = shielded(|| {
        // SAFETY: the pointer is null or valid.
        has_ended = unsafe { given_mut(request, "request") }?.wait_for(limit)?;
        Ok(())
    });
    if status == OUTRIGGER_OK && !has_ended { OUTRIGGER_IN_PROGRESS } else { status }
}

/// The rank that a receive with `OUTRIGGER_FROM_ANY` got its data from, once a test or a wait has
/// returned `OUTRIGGER_OK` for its last post. Otherwise -1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_request_source(request: *const outrigger_request_t) -> c_int {
    // SAFETY: the pointer is null or valid.
    let ended = unsafe { request.as_ref() }.filter(|it| matches!(it.state, State::Ended(Ok(()))));
    ended.and_then(|it| either!(&it.call, call => call.source())).map_or(-1, |rank| rank as c_int)
}

/// Frees a request. One that is running is refused: wait for it, or abort its communicator. Null does
/// nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_request_destroy(
    request: *mut outrigger_request_t,
) -> outrigger_status_t {
    shielded(|| {
        if request.is_null() {
            return Ok(());
        }
        // SAFETY: the pointer is valid.
        if !unsafe { given_mut(request, "request") }?.settle(Duration::ZERO) {
            return Err(invalid("the request is running; wait for it, or abort its communicator"));
        }
        // SAFETY: it came from a box, and the caller does not use it again.
        drop(unsafe { Box::from_raw(request) });
        Ok(())
    })
}

impl outrigger_request_t {
    fn post(&mut self) -> Result<()> {
        if self.is_unclaimed {
            return Err(invalid("the request is posted already; test it or wait for it first"));
        }
        self.within.iter().flatten().try_for_each(|known| known.check("a buffer"))?;
        aborting_on_panic(&self.member.world, || either!(&mut self.call, call => call.start()))?;
        self.state = State::Posted;
        // A refusal must be seen now: a caller who posted more first would be out of step.
        if let State::Ended(Err(error)) = self.collect(|call| either!(call, it => it.is_done())) {
            return Err(error.clone());
        }
        self.is_unclaimed = true;
        Ok(())
    }

    /// Returns whether the call has ended well, and an error if it has ended otherwise.
    fn wait_for(&mut self, limit: Duration) -> Result<bool> {
        self.is_unclaimed = !self.settle(limit);
        match &self.state {
            State::Unposted => Err(invalid("the request has not been posted")),
            State::Posted => Ok(false),
            State::Ended(outcome) => outcome.clone().map(|()| true),
        }
    }

    /// Waits for at most `limit`, and returns whether the call is not running.
    fn settle(&mut self, limit: Duration) -> bool {
        // Driving would make the descriptor readable again, and the caller's own loop spin.
        let only_looks = limit.is_zero() && !self.member.has_progress_thread;
        let state = self.collect(|call| match only_looks {
            true => either!(call, call => call.is_done()),
            false => either!(call, call => call.wait_for(limit)),
        });
        !matches!(state, State::Posted)
    }

    /// Takes the outcome of a posted call, if `has_ended`.
    fn collect(&mut self, has_ended: impl FnOnce(&Prepared) -> bool) -> &State {
        aborting_on_panic(&self.member.world, || {
            if matches!(self.state, State::Posted) && has_ended(&self.call) {
                let (outcome, is_whole) =
                    either!(&mut self.call, call => (call.wait(), call.data().is_some()));
                self.state = State::Ended(outcome.map_err(|error| match is_whole {
                    true => error,
                    false => withhold(self.within[1].as_deref(), &error),
                }));
            }
        });
        &self.state
    }
}

#[cold]
fn withhold(output: Option<&Known>, error: &Error) -> Error {
    output.inspect(|known| known.withhold());
    let cause = format!("{error}; a peer may still write dst, so its allocation can only be freed");
    Error::new(error.kind(), cause).blaming(error.ranks().iter().map(|&rank| rank as u32))
}
