//! How soon a thread gets its core when it wakes.
//!
//! From Linux 6.12 a thread may ask for a short time slice. It then goes ahead of a busy thread when it
//! wakes, instead of waiting for the kernel's next tick. Its share of the core stays the same.
//!
//! A refusal by the kernel only costs some speed, so none is reported.

#![allow(unsafe_code)]

use libc::sched_attr;

use crate::timeouts::SHORT_TIME_SLICE;

const SHORT_NANOS: u64 = SHORT_TIME_SLICE.as_nanos() as u64;

/// For a thread of Outrigger's own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    /// In its turn. A host on the same core must not lose it in the middle of posting a call.
    Yielding,
    /// As soon as the running thread sleeps, and ahead of a busy one.
    NextInLine,
    /// At once, since beside a busy thread each step of a call would wait out a time slice.
    Preempting,
}

impl Urgency {
    /// Sets it for the calling thread, unless an operator has given that a policy of their own.
    pub fn apply(self) {
        let (policy, sched_runtime) = match self {
            Self::Yielding => (libc::SCHED_BATCH, 0),
            Self::NextInLine => (libc::SCHED_BATCH, SHORT_NANOS),
            Self::Preempting => (libc::SCHED_OTHER, SHORT_NANOS),
        };
        if let Some(old) = attributes() {
            set_attributes(&sched_attr { sched_policy: policy as u32, sched_runtime, ..old });
        }
    }
}

/// Runs `sleep` on a short time slice. The thread is the application's, so it then gets its own back.
pub fn with_short_time_slice(sleep: impl FnOnce()) {
    // An older kernel reports no time slice.
    let Some(before) = attributes().filter(|it| it.sched_runtime > SHORT_NANOS) else {
        return sleep();
    };
    set_attributes(&sched_attr { sched_runtime: SHORT_NANOS, ..before });
    sleep();
    // They are read again, so that a `renice` or a `chrt` during the sleep is kept.
    if let Some(after) = attributes().filter(|it| it.sched_runtime == SHORT_NANOS) {
        set_attributes(&sched_attr { sched_runtime: before.sched_runtime, ..after });
    }
}

/// The calling thread's, if its policy is an ordinary one.
fn attributes() -> Option<sched_attr> {
    // SAFETY: the struct is plain integers, and the kernel writes no more than its size.
    let (result, attributes) = unsafe {
        let mut attributes: sched_attr = std::mem::zeroed();
        let size = size_of::<sched_attr>();
        (libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0), attributes)
    };
    let policy = attributes.sched_policy as i32;
    (result == 0 && matches!(policy, libc::SCHED_OTHER | libc::SCHED_BATCH)).then_some(attributes)
}

/// For [`attributes`] that have been changed, in which the kernel has put the struct's size.
fn set_attributes(attributes: &sched_attr) {
    // SAFETY: the kernel only reads the struct.
    unsafe { libc::syscall(libc::SYS_sched_setattr, 0, attributes, 0) };
}

#[cfg(test)]
mod tests {
    use super::*;

    fn state() -> (i32, i32, u64) {
        let now = attributes().unwrap();
        (now.sched_policy as i32, now.sched_nice, now.sched_runtime)
    }

    #[test]
    fn a_thread_gets_its_time_slice_back_and_keeps_a_renice() {
        let test = || {
            set_attributes(&sched_attr { sched_runtime: 7_000_000, ..attributes().unwrap() });
            let (policy, nice, own) = state();
            with_short_time_slice(|| {
                // A kernel without time slices reports none throughout.
                assert_eq!(state(), (policy, nice, own.min(SHORT_NANOS)));
                set_attributes(&sched_attr { sched_nice: 19, ..attributes().unwrap() });
            });
            assert_eq!(state(), (policy, 19, own));
        };
        std::thread::spawn(test).join().unwrap();
    }

    #[test]
    fn an_operators_policy_stays() {
        let test = || {
            let sched_policy = libc::SCHED_IDLE as u32;
            set_attributes(&sched_attr { sched_policy, ..attributes().unwrap() });
            Urgency::Preempting.apply();
            with_short_time_slice(|| ());
            // SAFETY: it takes no memory.
            assert_eq!(unsafe { libc::sched_getscheduler(0) }, libc::SCHED_IDLE);
        };
        std::thread::spawn(test).join().unwrap();
    }
}
