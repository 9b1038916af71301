//! Order, sizes, routes and credits.

use outrigger_core::link::{COPIED_BYTES, Geometry, Outgoing, Route, Sent};
use outrigger_core::memory::View;

use super::*;

pub fn every_size_arrives_in_order_by_every_route(make: MakePair) {
    for geometry in [tiny(), usual()] {
        let mut pair = Pair::new(make, geometry);
        let edges = (7..=16).flat_map(|bits| [(1 << bits) - 1, 1 << bits, (1 << bits) + 1]);
        let sizes = (0..=80).chain(edges).filter(|&len| len <= geometry.segment_bytes());
        for (number, len) in sizes.enumerate() {
            let frames = [0, 1, 2, 3].map(|index| frame(4 * number + index, len));
            let sent = [
                pair.send(frames[0], frames[0].private(), Route::Slot),
                pair.send(frames[1], frames[1].shared(), Route::ZeroCopy),
                pair.send(frames[2], frames[2].private(), Route::ZeroCopy),
                pair.send(frames[3], frames[3].shared(), Route::Slot),
            ];
            frames.into_iter().for_each(|frame| pair.receive(frame));
            sent.into_iter().for_each(|sent| pair.finish(sent));
            pair.reverse();
        }
        assert_eq!((pair.a.failure(), pair.b.failure()), (None, None));
        assert_eq!(pair.a.transport(), pair.b.transport());
    }
}

pub fn a_small_payload_is_copied_at_once(make: MakePair) {
    let mut pair = Pair::new(make, usual());
    let most = pair.a.most_copied_bytes();
    let lens = [1, 16, 17, COPIED_BYTES, most, most.min(COPIED_BYTES + 1)];
    for (number, len) in lens.repeat(5).into_iter().enumerate() {
        let (frame, mut stack) = (frame(number, len), vec![0; most]);
        stack[..len].copy_from_slice(frame.payload());
        let (header, payload) = (frame.header(), View::private(stack.as_ptr(), len));
        // SAFETY: the link promises to copy so small a payload.
        let sent = unsafe { pair.a.send(Outgoing::whole(&header, payload)) };
        assert_eq!(sent, Ok(Sent::Copied));
        std::hint::black_box(&mut stack).fill(0);
        pair.receive(frame);
    }
}

pub fn peek_repeats_until_release(make: MakePair) {
    let mut pair = Pair::new(make, usual());
    assert!(pass(&mut pair.b, |b| b.peek()).unwrap().is_none());
    let frames = [frame(0, 5000), frame(1, 8), frame(2, SEGMENT)];
    pair.send(frames[0], frames[0].private(), Route::Slot);
    let first = pair.until(|_, b| b.peek().unwrap());
    for frame in &frames[1..] {
        pair.send(*frame, frame.private(), Route::Slot);
    }
    pair.settle();
    assert!(frames[0].matches(first), "later frames disturbed the one that was being read");
    frames.into_iter().for_each(|frame| pair.receive(frame));
    assert!(pair.b.peek().unwrap().is_none());
}

pub fn every_credit_is_used_while_the_peer_only_polls(make: MakePair) {
    for geometry in [tiny(), usual(), Geometry::new(4096, 64).unwrap()] {
        let mut pair = Pair::new(make, geometry);
        let (credits, full) = (geometry.window(), |n| frame(n, geometry.segment_bytes()));
        for number in 0..credits {
            let sent = pair.send(full(number), full(number).private(), Route::Slot);
            pair.finish(sent);
        }
        // Each release is worth exactly one frame.
        for number in 0..3 {
            let next = full(credits + number);
            pair.settle();
            assert_eq!(next.try_send(&mut pair.a, next.private(), Route::Slot), Ok(Sent::Refused));
            pair.receive(full(number));
            pair.send(next, next.private(), Route::Slot);
        }
        (3..credits + 3).for_each(|number| pair.receive(full(number)));
    }
}

/// Sends `count` frames each way, as fast as credit allows.
pub fn stream(pair: &mut Pair, count: usize, len_of: impl Fn(usize) -> usize) {
    let (mut sent, mut received) = ([0; 2], [0; 2]);
    let nth = |number| frame(number, len_of(number));
    while received != [count; 2] {
        pair.until(|a, b| {
            let before = (sent, received);
            for (end, link) in [a, b].into_iter().enumerate() {
                while sent[end] < count {
                    let next = nth(sent[end]);
                    let route = if sent[end] % 3 == 0 { Route::ZeroCopy } else { Route::Slot };
                    let Some(_) = accepted(next.try_send(link, next.shared(), route)) else {
                        break;
                    };
                    sent[end] += 1;
                }
                while nth(received[end]).take(link).is_some() {
                    received[end] += 1;
                }
            }
            (before != (sent, received)).then_some(())
        });
    }
}

pub fn both_directions_stream_at_once(make: MakePair) {
    stream(&mut Pair::new(make, tiny()), 1000, |number| number * 37 % 257);
    stream(&mut Pair::new(make, usual()), 300, |number| SEGMENT >> (number * 7 % 18));
}

pub fn sixteen_bit_counters_wrap(make: MakePair) {
    stream(&mut Pair::new(make, Geometry::new(256, 64).unwrap()), 66_000, |number| number % 9);
}

pub fn a_loan_ends_at_its_release(make: MakePair) {
    let mut pair = Pair::new(make, usual());
    let shared = frame(0, SEGMENT);
    let sent = pair.send(shared, shared.shared(), Route::ZeroCopy);
    pair.until(|_, b| b.peek().unwrap());
    match sent {
        Sent::ZeroCopy(ticket) => {
            pair.settle();
            assert_eq!(pair.a.is_done(ticket), Ok(false));
            assert!(!pair.a.is_drained());
        }
        _ => pair.finish(sent),
    }
    pair.receive(shared);
    pair.finish(sent);
    pair.until(|a, _| a.is_drained().then_some(()));
}

pub fn stats_count_payload_bytes(make: MakePair) {
    let mut pair = Pair::new(make, usual());
    for frame in [frame(0, 10), frame(1, 0), frame(2, SEGMENT)] {
        pair.carry(frame, frame.shared(), Route::ZeroCopy);
    }
    let totals = |link: &End| {
        let lanes = link.stats().lanes.into_iter();
        lanes.fold((0, 0), |sum, lane| (sum.0 + lane.sent_bytes, sum.1 + lane.received_bytes))
    };
    let bytes = SEGMENT as u64 + 10;
    assert_eq!([totals(&pair.a), totals(&pair.b)], [(bytes, 0), (0, bytes)]);
}
