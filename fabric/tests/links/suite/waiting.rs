//! Sleeping, waking and changing threads.

use std::os::fd::AsRawFd;
use std::thread;
use std::time::{Duration, Instant};

use outrigger_core::link::{Route, Sent};
use outrigger_fabric::link::shm::SleepOn;
use rustix::event::{PollFd, PollFlags, poll};

use super::*;

pub fn is_readable(link: &End, within: Duration) -> bool {
    let mut descriptors = [link.descriptor(), link.exit_descriptor().unwrap_or(link.descriptor())]
        .map(|descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN));
    let timeout = within.try_into().unwrap();
    rustix::io::retry_on_intr(|| poll(&mut descriptors, Some(&timeout))).unwrap() > 0
}

/// Takes in what has made an end readable, and arms it as a set of that one link would. Returns
/// whether anything had come.
pub fn arm(link: &mut End) -> bool {
    let moved = link.poll_readable();
    if let Some(doorbell) = link.shm_context().and_then(|context| context.doorbell()) {
        doorbell.arm(SleepOn::Descriptors, 0);
    }
    link.arm();
    moved
}

/// Whether the peer has rung since [`arm`]. The packet that was to end the sleep may have been read.
pub fn was_rung(link: &End) -> bool {
    link.shm_context().and_then(|context| context.doorbell()).is_some_and(|it| !it.is_armed())
}

/// Drives one end as a worker that never spins would, until `attempt` gives something.
#[track_caller]
pub fn sleep_until<T>(link: &mut End, mut attempt: impl FnMut(&mut End) -> Option<T>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        let moved = arm(link) | link.poll();
        let result = attempt(link);
        link.flush();
        if result.is_none() && !moved && !was_rung(link) {
            let wake_at = link.wake_at().map_or(deadline, |at| at.min(deadline));
            is_readable(link, wake_at.saturating_duration_since(Instant::now()));
        }
        link.disarm();
        assert!(Instant::now() < deadline, "a wake-up was lost");
        if let Some(result) = result {
            return result;
        }
    }
}

/// Leaves an end armed, with `waiting` still true and nothing to wake it unless it has failed.
#[track_caller]
pub fn fall_asleep(link: &mut End, mut waiting: impl FnMut(&mut End) -> bool) {
    eventually(|| {
        arm(link);
        assert!(pass(link, &mut waiting));
        let quiet = link.failure().is_some() || !is_readable(link, Duration::from_millis(10));
        if !quiet {
            link.disarm();
        }
        quiet.then_some(())
    });
}

/// Drives only the `other` end until the sleeper's descriptor is readable.
#[track_caller]
fn wake(sleeper: &mut End, other: &mut End) {
    drive(other, |_| is_readable(sleeper, Duration::ZERO).then_some(()));
    sleeper.disarm();
}

pub fn a_frame_wakes_a_sleeper(make: MakePair) {
    let mut pair = Pair::new(make, usual());
    let descriptor = pair.b.descriptor().as_raw_fd();
    for frame in [frame(0, 0), frame(1, SEGMENT), frame(2, 8)] {
        fall_asleep(&mut pair.b, |b| b.peek().unwrap().is_none());
        drive(&mut pair.a, |a| accepted(frame.try_send(a, frame.shared(), Route::ZeroCopy)));
        wake(&mut pair.b, &mut pair.a);
        pair.receive(frame);
    }
    // A frame that has arrived and is not yet wanted must not keep its receiver awake.
    pair.send(frame(3, 8), frame(3, 8).private(), Route::Slot);
    pair.until(|_, b| b.peek().unwrap());
    fall_asleep(&mut pair.b, |b| b.peek().unwrap().is_some());
    assert_eq!(pair.b.descriptor().as_raw_fd(), descriptor);
}

pub fn a_credit_wakes_a_sleeper(make: MakePair) {
    let mut pair = Pair::new(make, tiny());
    for number in 0..tiny().window() {
        pair.send(frame(number, 8), frame(number, 8).private(), Route::Slot);
    }
    pair.settle();
    let next = frame(tiny().window(), 8);
    fall_asleep(&mut pair.a, |a| {
        next.try_send(a, next.private(), Route::Slot) == Ok(Sent::Refused)
    });
    drive(&mut pair.b, |b| frame(0, 8).take(b));
    wake(&mut pair.a, &mut pair.b);
    sleep_until(&mut pair.a, |a| accepted(next.try_send(a, next.private(), Route::Slot)));
}

pub fn a_finished_loan_wakes_a_sleeper(make: MakePair) {
    let [mut a, mut b] = make(usual(), Default::default());
    let shared = |number| frame(number, SEGMENT);
    thread::scope(|scope| {
        scope.spawn(|| {
            for number in 0..10 {
                thread::sleep(Duration::from_millis(2));
                sleep_until(&mut b, |b| shared(number).take(b));
            }
            drive(&mut b, |b| frame(10, 0).take(b));
        });
        for frame in (0..10).map(shared) {
            let sent = sleep_until(&mut a, |a| {
                accepted(frame.try_send(a, frame.shared(), Route::ZeroCopy))
            });
            if let Some(ticket) = ticket(sent) {
                sleep_until(&mut a, |a| a.is_done(ticket).unwrap().then_some(()));
            }
        }
        sleep_until(&mut a, |a| {
            accepted(frame(10, 0).try_send(a, frame(10, 0).private(), Route::Slot))
        });
        sleep_until(&mut a, |a| a.is_drained().then_some(()));
    });
}

pub fn a_close_wakes_a_sleeper(make: MakePair) {
    let [a, mut b] = make(usual(), Default::default());
    let descriptor = b.descriptor().as_raw_fd();
    fall_asleep(&mut b, |b| b.peek().unwrap().is_none());
    drop(a);
    assert!(is_readable(&b, TIMEOUT));
    b.disarm();
    let error = sleep_until(&mut b, |b| b.peek().err());
    assert_eq!(b.failure(), Some(error));
    assert_eq!(b.descriptor().as_raw_fd(), descriptor);
}

pub fn no_wake_up_is_lost_between_threads(make: MakePair) {
    let mut ends = make(tiny(), Default::default());
    // Bursts that outrun the credits, so that each end sleeps for credits as well as frames.
    let burst = |round: usize| (0..1 + round % 7).map(move |index| frame(7 * round + index, 24));
    thread::scope(|scope| {
        for (end, link) in ends.iter_mut().enumerate() {
            scope.spawn(move || {
                for round in 0..200 {
                    for frame in burst(round) {
                        sleep_until(link, |link| match round % 2 == end {
                            true => accepted(frame.try_send(link, frame.private(), Route::Slot))
                                .map(drop),
                            false => frame.take(link),
                        });
                    }
                }
                sleep_until(link, |link| link.is_drained().then_some(()));
            });
        }
    });
}

pub fn a_link_outlives_the_thread_that_used_it(make: MakePair) {
    let mut pair = Pair::new(make, usual());
    for number in 0..4 {
        let [early, late] = [frame(2 * number, SEGMENT), frame(2 * number + 1, SEGMENT)];
        // The thread leaves a send and whatever the receiver has posted in flight.
        let sent;
        (pair, sent) = thread::spawn(move || {
            let sent = pair.send(early, early.shared(), Route::ZeroCopy);
            arm(&mut pair.b);
            pass(&mut pair.b, |b| b.peek()).unwrap();
            pair.b.disarm();
            (pair, sent)
        })
        .join()
        .unwrap();
        pair.receive(early);
        pair.finish(sent);
        pair.carry(late, late.private(), Route::Slot);
    }
}
