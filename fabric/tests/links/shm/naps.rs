//! What ends a nap.

use std::thread;
use std::time::Duration;

use outrigger_core::link::Route;
use outrigger_fabric::Bell;
use outrigger_fabric::driver::{Alarm, Nap};
use rustix::io::Errno;

use super::pair;
use crate::suite::waiting::is_readable;
use crate::suite::*;

fn nap_on(alarm: Alarm) -> rustix::io::Result<()> {
    let mut nap = Nap::default();
    assert!(nap.add(alarm));
    let end = nap.take(None);
    assert!(
        matches!(end, Ok(()) | Err(Errno::AGAIN | Errno::TIMEDOUT)),
        "cannot nap here: {end:?}"
    );
    end
}

/// Whether `wake` fell within the nap, and ended it.
fn ends_nap(alarm: Alarm, wake: impl FnOnce() + Send) -> Option<()> {
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(Duration::from_millis(2));
            wake();
        });
        nap_on(alarm).ok()
    })
}

#[test]
fn a_frame_ends_a_nap_with_no_letter() {
    let (mut pair, small) = (Pair::new(pair, usual()), frame(0, 8));
    assert_eq!(nap_on(pair.b.alarm().unwrap()), Err(Errno::TIMEDOUT));
    let send = |link: &mut End| {
        pass(link, |it| small.offer(it, small.private(), Route::Slot)).unwrap();
    };
    eventually(|| {
        let woken = ends_nap(pair.b.alarm().unwrap(), || send(&mut pair.a));
        pair.receive(small);
        woken
    });
    let alarm = pair.b.alarm().unwrap();
    send(&mut pair.a);
    assert_eq!(nap_on(alarm), Err(Errno::AGAIN));
    assert!(!is_readable(&pair.b, Duration::ZERO));
}

#[test]
fn a_bell_ends_a_nap_until_it_is_answered() {
    let bell = Bell::new().unwrap();
    eventually(|| {
        let woken = ends_nap(bell.alarm(), || bell.ring());
        assert_eq!(nap_on(bell.alarm()), Err(Errno::AGAIN));
        assert!(bell.answer());
        woken
    });
    assert_eq!(nap_on(bell.alarm()), Err(Errno::TIMEDOUT));
    assert!(!bell.answer());
}
