//! What keeps one channel from holding up another, or from filling the peer's memory.

use super::*;

#[test]
fn a_small_frame_is_passed_at_once_and_a_large_one_when_the_owner_says_so() {
    let mut end = End::with_channels(2);
    let data =
        |channel, value| Header { value: Le64::new(value), ..header(FrameKind::Data, channel) };
    for (channel, value, len) in [(1, 1, EAGER_BYTES), (0, 2, 1), (1, 3, LARGE), (0, 4, 1)] {
        end.arrive(data(channel, value), len);
    }
    assert_eq!(end.take(0), Ok(Some(vec![2])));
    assert_eq!((end.take(0), end.mux.is_blocked()), (Ok(None), true));
    end.settle();
    assert_eq!(end.take(0), Ok(Some(vec![4])));
    assert_eq!(end.take(1), Ok(Some(vec![1; EAGER_BYTES])));
    assert_eq!(end.take(1), Ok(Some(vec![3; LARGE])));
}

#[test]
fn a_channel_without_credit_leaves_the_others_theirs() {
    let mut end = End::with_channels(2);
    (0..CREDITS).for_each(|_| assert_eq!(end.send(0, 1, 1), Ok(true)));
    assert_eq!([0, 1].map(|id| end.send(id, 1, 1)), [Ok(false), Ok(true)]);
    end.arrive(Header { credit: 1, ..header(FrameKind::Credit, 0) }, 0);
    assert_eq!([0, 0].map(|id| end.send(id, 1, 1)), [Ok(true), Ok(false)]);
}

#[test]
fn no_frame_is_evicted_for_credit_while_the_engine_is_taking_them() {
    let mut end = End::with_channels(1);
    (0..CREDITS).for_each(|_| assert_eq!(end.send(0, 1, 1), Ok(true)));
    (0..3).for_each(|_| end.arrive(header(FrameKind::Data, 0), LARGE));
    end.arrive(Header { credit: 1, ..header(FrameKind::Credit, 0) }, 0);
    assert!(end.take(0).unwrap().is_some());
    for left in [3, 0] {
        assert_eq!((end.send(0, 1, 1), end.mux.is_blocked()), (Ok(false), true));
        assert!(end.mux.unblock(&mut end.wire));
        assert_eq!(end.wire.incoming.len(), left);
    }
    assert_eq!(end.send(0, 1, 1), Ok(true));
}

#[test]
fn a_third_channel_asks_before_it_sends_a_large_frame() {
    let mut end = End::with_channels(3);
    assert_eq!([0, 1, 2, 2].map(|id| end.send(id, 5, LARGE).unwrap()), [true, true, false, false]);
    assert_eq!([FrameKind::Rts, FrameKind::CreditRequest].map(|it| end.count_sent(it)), [1, 2]);
    assert_eq!(end.send(2, 5, EAGER_BYTES), Ok(true));
    end.arrive(Header { sequence: Le32::new(5), ..header(FrameKind::Cts, 2) }, 0);
    assert_eq!(end.send(2, 5, LARGE), Ok(true));

    // Once another channel's frames have been taken, the next call need not ask.
    end.arrive(Header { credit: 1, ..header(FrameKind::Credit, 0) }, 0);
    end.settle();
    assert_eq!([2, 0].map(|id| end.send(id, 6, LARGE).unwrap()), [true, false]);
}

#[test]
fn a_request_is_cleared_when_its_call_has_begun() {
    let mut end = End::with_channels(1);
    end.arrive(Header { sequence: Le32::new(1), ..header(FrameKind::Rts, 0) }, 0);
    assert!(end.settle().contains(&Event::Requested(0)));
    for (begun, is_due) in [((1 << 32) - 1, false), (1 << 32, false), ((1 << 32) + 1, true)] {
        assert_eq!(end.mux.clear(0, begun), is_due);
        end.settle();
        assert_eq!(end.count_sent(FrameKind::Cts), usize::from(is_due));
    }
}
