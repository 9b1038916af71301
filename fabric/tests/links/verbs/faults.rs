//! Devices that fail on demand. `scripts/lab/strict-verbs.c` makes them.

use std::ffi::{CStr, c_char, c_int};
use std::time::{Duration, Instant};

use outrigger_core::link::{Access, LinkError, Route};
use outrigger_fabric::link::verbs::Protection;
use outrigger_fabric::memory::Region;

use super::promises::attempt;
use super::*;
use crate::alone::alone;
use crate::suite::waiting::{fall_asleep, is_readable, sleep_until};
use crate::suite::*;

const ALWAYS: c_int = c_int::MAX;

/// Returns what the fault was set to.
fn inject(device: &CStr, fault: &CStr, value: c_int) -> c_int {
    type Inject = unsafe extern "C" fn(*const c_char, *const c_char, c_int) -> c_int;
    // SAFETY: that is the function's type, and the strings are terminated.
    unsafe {
        let symbol = libc::dlsym(libc::RTLD_DEFAULT, c"strict_inject".as_ptr());
        let inject = std::mem::transmute::<*mut libc::c_void, Option<Inject>>(symbol);
        inject.expect("the strict devices are preloaded")(device.as_ptr(), fault.as_ptr(), value)
    }
}

/// A lane on each device.
fn on(devices: [&CStr; 2]) -> Settings {
    let mut settings = Settings::default();
    settings.lanes = LanePolicy::with_lanes(2);
    settings.rdma.devices = devices.map(|name| (name.to_str().unwrap().to_owned(), 1)).into();
    settings
}

fn rails_on(devices: [&CStr; 2]) -> Pair {
    pair_with(on(devices))
}

fn pair_with(settings: Settings) -> Pair {
    let [a, b] = pair(usual(), settings);
    Pair { a, b, target: Region::shared(TARGET_BYTES).unwrap() }
}

/// Streams frames both ways, and calls `midway` with some in flight. Returns the lanes that both used.
fn stream(pair: &mut Pair, midway: impl FnOnce()) -> [bool; 2] {
    const FRAMES: usize = 24;
    let nth = |number| frame(number, [SEGMENT, 5000, 8][number % 3]);
    let sent_bytes = |end: &End, lane: usize| end.stats().lanes[lane].sent_bytes;
    let before = [&pair.a, &pair.b].map(|end| [0, 1].map(|lane| sent_bytes(end, lane)));
    let (mut counts, mut midway) = ([(0, 0); 2], Some(midway));
    pair.until(|a, b| {
        for (end, (sent, taken)) in [a, b].into_iter().zip(&mut counts) {
            while *taken < FRAMES && nth(*taken).take(end).is_some() {
                *taken += 1;
            }
            while *sent < FRAMES {
                let source =
                    if *sent % 2 == 0 { nth(*sent).shared() } else { nth(*sent).private() };
                let Some(_) = accepted(nth(*sent).try_send(end, source, Route::Slot)) else {
                    break;
                };
                *sent += 1;
            }
        }
        midway.take_if(|_| counts[0].1 > FRAMES / 3).into_iter().for_each(|midway| midway());
        (counts == [(FRAMES, FRAMES); 2]).then_some(())
    });
    [0, 1].map(|lane| {
        sent_bytes(&pair.a, lane) > before[0][lane] && sent_bytes(&pair.b, lane) > before[1][lane]
    })
}

#[track_caller]
fn stream_until_on(pair: &mut Pair, lanes: [bool; 2]) {
    eventually(|| (stream(pair, || {}) == lanes).then_some(()));
    let are_up = [&pair.a, &pair.b].map(|end| [0, 1].map(|it| !end.stats().lanes[it].is_down));
    assert_eq!(are_up, [lanes; 2]);
}

fn second_lane_is_down(a: &mut End, b: &mut End) -> Option<()> {
    [a, b].iter().all(|end| end.stats().lanes[1].is_down).then_some(())
}

#[test]
#[ignore = "needs the strict devices"]
fn a_port_that_goes_down_is_left_and_taken_back() {
    alone(|| {
        for device in [c"rxe1", c"ib0"] {
            let mut pair = rails_on([c"rxe0", device]);
            stream(&mut pair, || _ = inject(device, c"down", 1));
            stream_until_on(&mut pair, [true, false]);
            inject(device, c"moved", 1);
            inject(device, c"down", 0);
            stream_until_on(&mut pair, [true, true]);
        }
    });
}

#[test]
#[ignore = "needs the strict devices"]
fn a_port_that_goes_down_wakes_every_worker_and_needs_no_traffic() {
    alone(|| {
        let mut pair = rails_on([c"rxe0", c"rxe1"]);
        [&mut pair.a, &mut pair.b].into_iter().for_each(|end| fall_asleep(end, |_| true));
        inject(c"rxe1", c"down", 1);
        // The first end takes the event from the device that they share.
        sleep_until(&mut pair.a, |a| a.stats().lanes[1].is_down.then_some(()));
        pair.until(second_lane_is_down);
    });
}

#[test]
#[ignore = "needs the strict devices"]
fn a_link_outlasts_an_outage_of_its_only_port() {
    alone(|| {
        let mut pair = rails_on([c"rxe0"; 2]);
        inject(c"rxe0", c"down", 1);
        for end in [&mut pair.a, &mut pair.b] {
            fall_asleep(end, |end| end.stats().lanes.iter().all(|lane| !lane.is_down));
        }
        inject(c"rxe0", c"down", 0);
        assert_eq!(stream(&mut pair, || {}), [true; 2]);
    });
}

#[test]
#[ignore = "needs the strict devices"]
fn a_completion_that_follows_the_stop_of_its_qp_is_not_lost() {
    alone(|| {
        let mut pair = rails_on([c"rxe0", c"rxe1"]);
        inject(c"rxe1", c"held receives", 1);
        let frames = [0, 5, 10].map(|number| frame(number, 5000));
        for frame in frames {
            let sent = pair.send(frame, frame.shared(), Route::Slot);
            pair.finish(sent);
        }
        assert!(pair.a.stats().lanes[1].sent_bytes > 0);
        inject(c"rxe1", c"down", 1);
        frames.into_iter().for_each(|frame| pair.receive(frame));
    });
}

#[test]
#[ignore = "needs the strict devices"]
fn a_rail_that_is_down_at_set_up_is_taken_up_later() {
    alone(|| {
        inject(c"ib0", c"down", 1);
        let mut pair = rails_on([c"rxe0", c"ib0"]);
        stream_until_on(&mut pair, [true, false]);
        inject(c"ib0", c"down", 0);
        stream_until_on(&mut pair, [true, true]);
    });
}

#[test]
#[ignore = "needs the strict devices"]
fn a_rail_with_no_address_at_set_up_is_taken_up_later() {
    alone(|| {
        inject(c"rxe1", c"no gid", 1);
        let mut pair = rails_on([c"rxe0", c"rxe1"]);
        stream_until_on(&mut pair, [true, false]);
        inject(c"rxe1", c"moved", 1);
        inject(c"rxe1", c"no gid", 0);
        stream_until_on(&mut pair, [true, true]);
    });
}

#[test]
#[ignore = "needs the strict devices"]
fn events_and_vendor_errors_are_logged() {
    alone(|| {
        let file = tempfile::NamedTempFile::new().unwrap();
        tracing_subscriber::fmt().with_writer(file.reopen().unwrap()).init();
        let mut settings = on([c"rxe0", c"rxe1"]);
        settings.rdma.timeout = 8;
        let mut pair = pair_with(settings);
        // The strict devices give every failed request the vendor's code 0x81.
        for (fault, value, text) in [
            (c"cut", 1, "vendor_err=129"),
            (c"down", 1, "rxe1:1 has gone down"),
            (c"down", 0, "rxe1:1 is up"),
            (c"fatal", 1, "rxe1 is out of use: the device has failed"),
        ] {
            let is_logged = || std::fs::read_to_string(file.path()).unwrap().contains(text);
            assert!(!is_logged(), "{text}");
            inject(c"rxe1", fault, value);
            eventually(|| {
                stream(&mut pair, || {});
                [&mut pair.a, &mut pair.b].into_iter().for_each(|end| fall_asleep(end, |_| true));
                is_logged().then_some(())
            });
        }
    });
}

#[test]
#[ignore = "needs the strict devices"]
fn a_rail_that_is_silent_at_set_up_is_taken_up_later() {
    alone(|| {
        inject(c"rxe1", c"cut", 1);
        let mut settings = on([c"rxe0", c"rxe1"]);
        settings.rdma.timeout = 15;
        let mut pair = pair_with(settings);
        stream_until_on(&mut pair, [true, false]);
        inject(c"rxe1", c"cut", 0);
        stream_until_on(&mut pair, [true, true]);
    });
}

#[test]
#[ignore = "needs the strict devices"]
fn a_rail_whose_address_is_not_resolved_is_tried_again() {
    alone(|| {
        inject(c"rxe1", c"connections", 2);
        assert_eq!(stream(&mut rails_on([c"rxe0", c"rxe1"]), || {}), [true; 2]);

        inject(c"rxe1", c"connections", ALWAYS);
        for end in attempt([(); 2].map(|()| (on([c"rxe1"; 2]), Protection::default()))) {
            let error = end.err().unwrap().to_string();
            assert!(error.contains("rxe1:1") && error.contains("timed out"), "{error}");
        }
        let mut pair = rails_on([c"rxe0", c"rxe1"]);
        stream_until_on(&mut pair, [true, false]);
        // The first attempt after that gets no QP either.
        inject(c"rxe1", c"qps", 2);
        inject(c"rxe1", c"connections", 0);
        stream_until_on(&mut pair, [true, true]);
        assert_eq!(inject(c"rxe1", c"qps", 0), 0);
    });
}

#[test]
#[ignore = "needs the strict devices"]
fn a_device_that_fails_costs_only_its_rail() {
    alone(|| {
        let mut pair = rails_on([c"rxe0", c"rxe1"]);
        stream_until_on(&mut pair, [true, true]);
        inject(c"rxe1", c"fatal", 1);
        stream_until_on(&mut pair, [true, false]);
        let (source, sent, copied) =
            (patterned_region(), frame(0, SEGMENT), pair.a.stats().copied_bytes);
        pair.carry(sent, sent.within(&source), Route::Slot);
        assert_eq!(pair.a.stats().copied_bytes, copied);
        fall_asleep(&mut pair.a, |_| true);
        // A new link opens the device again.
        assert_eq!(stream(&mut rails_on([c"rxe0", c"rxe1"]), || {}), [true; 2]);
        assert!(pair.a.quiesce() && pair.b.quiesce());
    });
}

#[test]
#[ignore = "needs the strict devices"]
fn a_device_that_fails_under_the_last_lane_is_named_to_a_sleeper() {
    alone(|| {
        let mut ends = pair(usual(), Settings::default());
        ends.iter_mut().for_each(|end| fall_asleep(end, |_| true));
        inject(c"ib0", c"fatal", 1);
        for end in &mut ends {
            assert!(is_readable(end, Duration::ZERO));
            let error = sleep_until(end, |end| end.failure());
            assert!(error.to_string().contains("the RDMA device has failed"), "{error}");
        }
    });
}

#[test]
#[ignore = "needs the strict devices"]
fn a_device_that_fails_with_acknowledged_frames_ends_the_link() {
    alone(|| {
        let mut pair = rails_on([c"rxe0", c"rxe1"]);
        inject(c"rxe1", c"held receives", 1);
        for frame in [0, 5, 10].map(|number| frame(number, 5000)) {
            let sent = pair.send(frame, frame.shared(), Route::Slot);
            pair.finish(sent);
        }
        inject(c"rxe1", c"fatal", 1);
        let error = pair.until(|a, _| a.failure());
        assert!(matches!(error, LinkError::Lane { lane: 1, cause, .. } if cause.contains("lost")));
    });
}

#[test]
#[ignore = "needs the strict devices"]
fn memory_that_one_rail_refuses_is_copied() {
    alone(|| {
        let mut pair = rails_on([c"rxe0", c"rxe1"]);
        pair.b.expose_ordinary_memory();
        inject(c"rxe1", c"registrations", ALWAYS);
        assert_eq!(stream(&mut pair, || {}), [true; 2]);
        for window in [pair.target.view(), frame(0, SEGMENT).private()] {
            // SAFETY: both outlive the links.
            assert_eq!(unsafe { pair.b.expose(window, Access::Read) }, Ok(None));
        }
        for end in attempt([(); 2].map(|()| (on([c"rxe0", c"rxe1"]), Protection::default()))) {
            assert!(end.err().unwrap().to_string().contains("rxe1"));
        }
    });
}

#[test]
#[ignore = "needs the strict devices"]
fn a_goodbye_does_not_overtake_frames_on_another_lane() {
    for _ in 0..40 {
        let mut pair = rails_on([c"rxe0", c"rxe1"]);
        let frames = [0, 5].map(|number| frame(number, 5000));
        for frame in frames {
            accepted(frame.try_send(&mut pair.a, frame.shared(), Route::Slot)).unwrap();
        }
        let (Pair { a, b, .. }, deadline) = (&mut pair, Instant::now() + TIMEOUT);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                a.flush();
                a.quiesce()
            });
            while b.failure().is_none() {
                b.poll();
                assert!(Instant::now() < deadline, "no goodbye came");
            }
        });
        frames.into_iter().for_each(|frame| frame.take(b).unwrap());
    }
}

#[test]
#[ignore = "needs the strict devices"]
fn completion_queues_take_the_vectors_in_turn() {
    alone(|| {
        let _links = [(); 2].map(|()| pair(usual(), Settings::default()));
        assert_eq!(inject(c"ib0", c"vectors", 0), 0b1111);
    });
}

#[test]
#[ignore = "needs the strict devices"]
fn a_qp_gets_the_service_level() {
    alone(|| {
        let mut settings = Settings::default();
        settings.rdma.service_level = 5;
        let _link = pair(usual(), settings);
        assert_eq!(inject(c"ib0", c"service level", 0), 5);
    });
}
