//! Calls: blocking, or as requests that are checked once and posted many times.

use std::ffi::{c_int, c_void};
use std::mem::take;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use outrigger::{Error, Operation, Persistent, Result, Unowned};
use outrigger_fabric::lock;

use crate::arguments::{outrigger_args_t, read_call};
use crate::communicator::{Origin, SharedCommunicator, outrigger_comm_t};
use crate::memory::{Holders, Known};
use crate::pointers::{given, result};
use crate::status::{aborting_on_panic, invalid, outrigger_status_t, shielded, shielded_wait};

/// A call that can be posted again each time that it has ended.
pub struct outrigger_request_t {
    /// Its communicator has it too, to wait for it when it is destroyed.
    shared: Arc<Mutex<Request>>,
    origin: Origin,
}

pub(crate) struct Request {
    /// `None` once the communicator is destroyed.
    attached: Option<Attached>,
    state: State,
    /// Whether the caller has yet to hear how the last post ended.
    is_unclaimed: bool,
}

struct Attached {
    // First, so that the memory and the communicator are free of it when they seem so.
    call: Persistent<Unowned>,
    operation: Operation,
    within: Holders,
    member: Arc<SharedCommunicator>,
}

impl Attached {
    fn new(
        call: Persistent<Unowned>,
        operation: &Operation,
        within: Holders,
        member: &Arc<SharedCommunicator>,
    ) -> Self {
        Self { call, operation: operation.clone(), within, member: Arc::clone(member) }
    }
}

enum State {
    Unposted,
    Posted,
    /// A receive from any rank has its source.
    Ended(Result<Option<usize>>),
}

/// A waker that calls its function as it goes, which it does once it has been woken or replaced.
struct Notification(unsafe extern "C" fn(*mut c_void), usize);

impl Wake for Notification {
    fn wake(self: Arc<Self>) {
        drop(self);
    }
}

impl Drop for Notification {
    fn drop(&mut self) {
        // SAFETY: the caller of `outrigger_request_notify` vouches for both, on any thread.
        unsafe { self.0(std::ptr::with_exposed_provenance_mut(self.1)) }
    }
}

/// Makes a call and blocks until it has ended, doing the work on this thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_run(
    comm: *mut outrigger_comm_t,
    args: *const outrigger_args_t,
) -> outrigger_status_t {
    // SAFETY: the caller's promise is the same.
    unsafe { outrigger_run_polling(comm, args, 0, None, std::ptr::null_mut()) }
}

/// Work of the caller's own that must go on while it waits. It must not throw or `longjmp`.
pub type outrigger_poll_fn = Option<unsafe extern "C" fn(context: *mut c_void)>;

/// The same as `outrigger_run()`, but each time that `microseconds` have passed it calls `poll` with
/// `context`, on this thread and with no lock held. A peer may be late because it waits for this rank
/// in another library, such as MPI, and `poll` can keep that one moving. It may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_run_polling(
    comm: *mut outrigger_comm_t,
    args: *const outrigger_args_t,
    microseconds: u32,
    poll: outrigger_poll_fn,
    context: *mut c_void,
) -> outrigger_status_t {
    shielded(|| {
        // SAFETY: the pointers are null or valid, and the caller is blocked while the call runs.
        let world = &unsafe { outrigger_comm_t::member(comm) }?.world;
        let run = |operation: &Operation, mut data: Unowned, within: &mut Holders| {
            let ran = aborting_on_panic(world, || match poll {
                None => world.run(operation, &mut data),
                Some(poll) => {
                    let interval = Duration::from_micros(microseconds.into());
                    // SAFETY: the caller vouches for its function and the context.
                    world.run_polling(operation, &mut data, interval, || unsafe { poll(context) })
                }
            });
            ran.map_err(|error| match data.is_quarantined() {
                true => quarantine(within[1].as_deref(), &error),
                false => error,
            })
        };
        // SAFETY: as for the communicator.
        unsafe { read_call(args, world, true, run) }
    })
}

/// Starts a call and waits for at most `microseconds`, which may be 0. If the call is still running, it
/// returns `OUTRIGGER_IN_PROGRESS` and a posted `request`. Otherwise it says how the call ended, and
/// `request` is null, unless it has the source of a receive with `OUTRIGGER_FROM_ANY`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_run_for(
    comm: *mut outrigger_comm_t,
    args: *const outrigger_args_t,
    microseconds: u32,
    request: *mut *mut outrigger_request_t,
) -> outrigger_status_t {
    let start = |member: &Arc<SharedCommunicator>,
                 operation: &Operation,
                 data: Unowned,
                 within: &mut Holders| {
        let (world, limit) = (&member.world, Duration::from_micros(microseconds.into()));
        let started = aborting_on_panic(world, || match limit.is_zero() {
            true => world.start(operation, data),
            false => world.run_for(operation, data, limit),
        });
        let has_ended = started.is_done();
        if has_ended && started.source().is_none() {
            return started.wait().map(|_| (true, None)).map_err(|failed| {
                match failed.into_parts() {
                    (error, None) => quarantine(within[1].as_deref(), &error),
                    (error, Some(_)) => error,
                }
            });
        }
        let call = Persistent::started(operation.clone(), started);
        let attached = Some(Attached::new(call, operation, take(within), member));
        let mut made = Request { attached, state: State::Posted, is_unclaimed: !has_ended };
        if has_ended {
            made.collect(None);
        }
        Ok((has_ended, Some(made)))
    };
    // SAFETY: the caller's promise is the same.
    shielded_wait(|| unsafe { make_request(comm, args, request, start) })
}

/// Reads the arguments of a function that may `make` a request. A bad one counts as a refused call.
///
/// # Safety
///
/// The pointers are null or valid, and the call's buffers outlive the request.
#[inline(always)]
unsafe fn make_request<T>(
    comm: *mut outrigger_comm_t,
    args: *const outrigger_args_t,
    request: *mut *mut outrigger_request_t,
    make: impl FnOnce(
        &Arc<SharedCommunicator>,
        &Operation,
        Unowned,
        &mut Holders,
    ) -> Result<(T, Option<Request>)>,
) -> Result<T> {
    // SAFETY: the caller's promise is the same, and a request cannot be destroyed while it runs.
    unsafe {
        let request = result(request, "request", std::ptr::null_mut());
        let member = outrigger_comm_t::member(comm)?;
        read_call(args, &member.world, false, |operation, data, within| {
            let request = request.inspect_err(|_| member.world.refuse(operation))?;
            let (outcome, made) = make(member, operation, data, within)?;
            if let Some(made) = made {
                *request = outrigger_request_t::boxed(made, member);
            }
            Ok(outcome)
        })
    }
}

/// Checks a call and makes a request of it. No other rank is involved, but a refusal counts as a
/// refused call. `args` and its tables are copied, and its buffers must outlive the request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_request_init(
    comm: *mut outrigger_comm_t,
    args: *const outrigger_args_t,
    request: *mut *mut outrigger_request_t,
) -> outrigger_status_t {
    let check = |member: &Arc<SharedCommunicator>,
                 operation: &Operation,
                 data: Unowned,
                 within: &mut Holders| {
        let call = member.world.persistent(operation.clone(), data)?;
        let attached = Some(Attached::new(call, operation, take(within), member));
        Ok(((), Some(Request { attached, state: State::Unposted, is_unclaimed: false })))
    };
    // SAFETY: the caller's promise is the same.
    shielded(|| unsafe { make_request(comm, args, request, check) })
}

/// Starts the call, which takes its place in the communicator's sequence now. Its buffers are the
/// library's until a test or a wait has returned something other than `OUTRIGGER_IN_PROGRESS`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_request_post(
    request: *mut outrigger_request_t,
) -> outrigger_status_t {
    // SAFETY: the pointer is null or valid.
    shielded(|| unsafe { outrigger_request_t::lock(request) }?.post())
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
    // SAFETY: the caller's promise is the same.
    unsafe { outrigger_request_wait_for_us(request, i64::from(milliseconds) * 1000) }
}

/// The same with a limit in microseconds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_request_wait_for_us(
    request: *mut outrigger_request_t,
    microseconds: i64,
) -> outrigger_status_t {
    let limit = u64::try_from(microseconds).map_or(Duration::MAX, Duration::from_micros);
    // SAFETY: the pointer is null or valid.
    shielded_wait(|| unsafe { outrigger_request_t::lock(request) }?.wait_for(limit))
}

/// Hears that a call has ended. It must not block, call the library, throw or `longjmp`.
pub type outrigger_notify_fn = Option<unsafe extern "C" fn(context: *mut c_void)>;

/// Calls `notify` with `context` exactly once, on any thread: when the posted call has ended, which
/// may be now, or when this is called again. After an error it is never called.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_request_notify(
    request: *mut outrigger_request_t,
    notify: outrigger_notify_fn,
    context: *mut c_void,
) -> outrigger_status_t {
    shielded(|| {
        // SAFETY: the pointer is null or valid.
        let mut request = unsafe { outrigger_request_t::lock(request) }?;
        let notify = notify.ok_or_else(|| invalid("notify is null"))?;
        request.watch(&Arc::new(Notification(notify, context.expose_provenance())).into());
        Ok(())
    })
}

/// With `false`, a send or a receive that is posted may stay so for any time, and its peer's leaving
/// fails nothing. `true` undoes that, as before a wait. A collective is always timed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_request_set_timed(
    request: *mut outrigger_request_t,
    is_timed: bool,
) -> outrigger_status_t {
    shielded(|| {
        // SAFETY: the pointer is null or valid.
        let request = unsafe { outrigger_request_t::lock(request) }?;
        request.attached.iter().for_each(|it| it.call.set_timed(is_timed));
        Ok(())
    })
}

/// The rank that a receive with `OUTRIGGER_FROM_ANY` got its data from, once a test or a wait has
/// returned `OUTRIGGER_OK` for its last post. Otherwise -1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_request_source(request: *const outrigger_request_t) -> c_int {
    // SAFETY: the pointer is null or valid.
    match unsafe { outrigger_request_t::lock(request) }.as_deref() {
        Ok(Request { state: State::Ended(Ok(Some(rank))), .. }) => *rank as c_int,
        _ => -1,
    }
}

/// Frees a request. One that is running is refused: wait for it, or abort its communicator. Null does
/// nothing, and so does a forked child.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outrigger_request_destroy(
    request: *mut outrigger_request_t,
) -> outrigger_status_t {
    shielded(|| {
        if request.is_null() {
            return Ok(());
        }
        // SAFETY: the pointer is valid.
        let outrigger_request_t { shared, origin } = unsafe { given(request, "request") }?;
        if origin.is_inherited() {
            return Ok(());
        }
        let mut locked = lock(shared);
        if !locked.settle(Duration::ZERO) {
            return Err(invalid("the request is running; wait for it, or abort its communicator"));
        }
        if let Some(Attached { member, .. }) = &locked.attached {
            lock(&member.requests).remove(&Arc::as_ptr(shared).addr());
        }
        drop(locked);
        // SAFETY: it came from a box, and the caller does not use it again.
        drop(unsafe { Box::from_raw(request) });
        Ok(())
    })
}

impl outrigger_request_t {
    fn boxed(request: Request, member: &SharedCommunicator) -> *mut Self {
        let shared = Arc::new(Mutex::new(request));
        lock(&member.requests).insert(Arc::as_ptr(&shared).addr(), Arc::downgrade(&shared));
        Box::into_raw(Box::new(Self { shared, origin: member.origin }))
    }

    /// # Safety
    ///
    /// `request` is null or valid.
    unsafe fn lock<'a>(request: *const Self) -> Result<MutexGuard<'a, Request>> {
        // SAFETY: the caller's promise is the same.
        let request = unsafe { given(request, "request") }?;
        request.origin.check().map(|()| lock(&request.shared))
    }
}

impl Request {
    fn post(&mut self) -> Result<()> {
        let Some(Attached { call, operation, within, member }) = &mut self.attached else {
            return Err(invalid("the request's communicator was destroyed"));
        };
        match self.is_unclaimed {
            true => Err(invalid("the request is posted already; test it or wait for it first")),
            false => within.iter().flatten().try_for_each(|known| known.check("a buffer")),
        }
        .inspect_err(|_| member.world.refuse(operation))?;
        aborting_on_panic(&member.world, || call.start())?;
        self.state = State::Posted;
        // The caller hears of a refusal from the post itself.
        if let State::Ended(Err(error)) = self.collect(None) {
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
            State::Ended(outcome) => outcome.clone().map(|_| true),
        }
    }

    /// Waits for the call, which the peers need, and lets go of the communicator.
    pub(crate) fn detach(&mut self) {
        self.settle(Duration::MAX);
        self.attached = None;
    }

    /// Waits for at most `limit`, and returns whether the call is not running.
    fn settle(&mut self, limit: Duration) -> bool {
        // Driving would make the descriptor readable again, and the caller's own loop spin.
        let only_looks = limit.is_zero()
            && self.attached.as_ref().is_some_and(|it| !it.member.has_progress_thread);
        !matches!(self.collect((!only_looks).then_some(limit)), State::Posted)
    }

    /// Takes the outcome of a posted call if it has ended, or ends within `limit`.
    fn collect(&mut self, limit: Option<Duration>) -> &State {
        self.end_by(|call| {
            limit.map_or_else(|| call.is_done(), |limit| call.wait_for(limit)).then(|| call.wait())
        })
    }

    /// Keeps `waker` until a posted call has ended.
    fn watch(&mut self, waker: &Waker) {
        self.end_by(|call| match Pin::new(call).poll(&mut Context::from_waker(waker)) {
            Poll::Ready(outcome) => Some(outcome),
            Poll::Pending => None,
        });
    }

    fn end_by(
        &mut self,
        outcome: impl FnOnce(&mut Persistent<Unowned>) -> Option<Result<()>>,
    ) -> &State {
        if let (State::Posted, Some(Attached { call, within, member, .. })) =
            (&self.state, &mut self.attached)
            && let Some(outcome) = aborting_on_panic(&member.world, || outcome(call))
        {
            let outcome = outcome.map(|()| call.source());
            self.state = State::Ended(outcome.map_err(|error| match call.data().is_some() {
                true => error,
                false => quarantine(within[1].as_deref(), &error),
            }));
        }
        &self.state
    }
}

#[cold]
fn quarantine(output: Option<&Known>, error: &Error) -> Error {
    output.inspect(|known| known.quarantine());
    let cause = format!("{error}; a peer may still write dst, so its allocation can only be freed");
    Error::new(error.kind(), cause).blaming(error.ranks().iter().map(|&rank| rank as u32))
}
