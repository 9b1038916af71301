//! Windows that one end opens to the other.

use outrigger_core::link::{Access, RemoteKey, Route};
use outrigger_core::wire::Le64;

use super::*;

/// Puts a frame at `offset` in a window that starts at `start` in the target, and receives it.
fn put(
    pair: &mut Pair,
    frame: Numbered,
    remote_key: &RemoteKey,
    start: usize,
    offset: usize,
) -> bool {
    let sent = pair.send(frame, frame.shared(), Route::Put { remote_key, offset: offset as u64 });
    let placed = land(pair, frame, start + offset);
    pair.finish(sent);
    placed
}

/// Receives a frame that was put. Returns whether it was placed, and places it if it took a slot.
fn land(pair: &mut Pair, frame: Numbered, at: usize) -> bool {
    let incoming = pair.until(|_, b| b.peek().unwrap());
    assert_eq!((incoming.header, incoming.len), (frame.header(), frame.len));
    let place = &mut bytes(pair.target.view())[at..][..frame.len];
    if incoming.payload.is_some() {
        assert!(frame.matches(incoming));
        place.copy_from_slice(frame.payload());
    }
    assert!(place == frame.payload(), "{frame:?} was announced before it had landed");
    pair.b.release().unwrap();
    incoming.payload.is_none()
}

/// A put that must fail at one end or take a slot, and leave the target as it was.
#[track_caller]
pub fn assert_not_placed(mut pair: Pair, remote_key: &RemoteKey, offset: u64) {
    let frame = frame(0, SEGMENT);
    if frame.try_send(&mut pair.a, frame.shared(), Route::Put { remote_key, offset }).is_ok() {
        pair.until(|a, b| match b.peek() {
            Ok(None) => a.failure().map(drop),
            Ok(Some(incoming)) => {
                assert!(frame.matches(incoming), "it was reported as placed");
                Some(())
            }
            Err(_) => Some(()),
        });
    }
    pair.settle();
    pair.assert_target(0, &[]);
}

pub fn a_put_lands_in_its_window_in_order_with_other_frames(make: MakePair) {
    let mut pair = Pair::new(make, usual());
    let (start, len) = (1001, 2 * SEGMENT);
    let remote_key = &pair.expose(start, len, Access::Write);
    for (number, size) in [0, 1, 17, 4097, SEGMENT].into_iter().enumerate() {
        let [before, placed, after] = [0, 1, 2].map(|index| frame(3 * number + index, size));
        let offset = len - size;
        let source = if number % 2 == 0 { placed.shared() } else { placed.private() };
        pair.send(before, before.private(), Route::Slot);
        pair.send(placed, source, Route::Put { remote_key, offset: offset as u64 });
        pair.send(after, after.shared(), Route::ZeroCopy);
        pair.receive(before);
        let was_placed = land(&mut pair, placed, start + offset);
        assert!(was_placed || size < SEGMENT, "a whole segment of a region took a slot");
        pair.receive(after);
        pair.assert_target(start + offset, placed.payload());
    }
    pair.b.revoke(remote_key);
}

pub fn many_remote_keys_are_open_at_once(make: MakePair) {
    let mut pair = Pair::new(make, usual());
    let remote_keys: Vec<_> =
        (0..1024).map(|n| pair.expose(64 * n, SEGMENT, Access::Write)).collect();
    // SAFETY: the target outlives the links.
    let extra = unsafe { pair.b.expose(pair.target.view(), Access::Write) }.unwrap();
    for (number, index) in [0, 500, 1023].into_iter().enumerate() {
        assert!(put(&mut pair, frame(number, SEGMENT), &remote_keys[index], 64 * index, 0));
    }
    remote_keys.iter().chain(&extra).for_each(|remote_key| pair.b.revoke(remote_key));
    let again = pair.expose(0, SEGMENT, Access::Write);
    assert!(put(&mut pair, frame(3, SEGMENT), &again, 0, 0));
}

pub fn a_put_out_of_range_writes_nothing(make: MakePair) {
    for offset in [1, SEGMENT as u64, 1 << 40, u64::MAX - 7] {
        let mut pair = Pair::new(make, usual());
        let remote_key = pair.expose(SEGMENT, SEGMENT, Access::Write);
        assert_not_placed(pair, &remote_key, offset);
    }
}

pub fn a_put_by_a_forged_remote_key_writes_nothing(make: MakePair) {
    type Forgery = fn(RemoteKey) -> (RemoteKey, u64);
    let forgeries: [Forgery; 3] = [
        |remote_key| (RemoteKey { token: [0; 48], ..remote_key }, 0),
        |remote_key| (RemoteKey { token: remote_key.token.map(|byte| !byte), ..remote_key }, 0),
        |remote_key| (RemoteKey { len: Le64::new(u64::MAX), ..remote_key }, TARGET_BYTES as u64),
    ];
    for forge in forgeries {
        let mut pair = Pair::new(make, usual());
        let (remote_key, offset) = forge(pair.expose(SEGMENT, SEGMENT, Access::Write));
        assert_not_placed(pair, &remote_key, offset);
    }
}

pub fn a_put_by_a_revoked_remote_key_writes_nothing(make: MakePair) {
    for is_replaced in [false, true] {
        let mut pair = Pair::new(make, usual());
        let remote_key = pair.expose(0, SEGMENT, Access::Write);
        pair.b.revoke(&remote_key);
        if is_replaced {
            pair.expose(SEGMENT, SEGMENT, Access::Write);
        }
        assert_not_placed(pair, &remote_key, 0);
    }
}

pub fn a_put_by_a_read_remote_key_writes_nothing(make: MakePair) {
    let mut pair = Pair::new(make, usual());
    let remote_key = pair.expose(0, SEGMENT, Access::Read);
    assert_not_placed(pair, &remote_key, 0);
}

pub fn nothing_is_written_once_a_quiesce_holds(make: MakePair) {
    let mut pair = Pair::new(make, usual());
    let remote_key = &pair.expose(0, SEGMENT, Access::Write);
    let (late, route) = (frame(1, SEGMENT), Route::Put { remote_key, offset: 0 });
    assert!(put(&mut pair, frame(0, SEGMENT), remote_key, 0, 0));
    pair.send(late, late.shared(), route);
    // Like a worker, the writer quiesces its own end when it finds the link broken.
    pair.until(|a, b| {
        if a.peek().is_err() {
            a.quiesce();
        }
        b.quiesce().then_some(())
    });
    bytes(pair.target.view()).fill(0);
    pair.until(|a, _| late.try_send(a, late.shared(), route).err());
    pair.settle();
    pair.assert_target(0, &[]);
}

pub fn warm_remote_keys_do_not_allocate(make: MakePair) {
    let mut pair = Pair::new(make, usual());
    warm::assert_settles(|number| {
        let remote_key = pair.expose(0, SEGMENT, Access::Write);
        assert!(put(&mut pair, frame(number, SEGMENT), &remote_key, 0, 0));
        pair.b.revoke(&remote_key);
    });
}

pub fn a_mapped_window_is_written_in_place(make: MakePair) {
    let mut pair = Pair::new(make, usual());
    let (frame, start) = (frame(0, SEGMENT), 333);
    let remote_key = pair.expose(start, SEGMENT, Access::Write);
    let window = pair.a.map(&remote_key).unwrap().expect("a mapping");
    bytes(window).copy_from_slice(frame.payload());
    pair.send(frame, window, Route::Written);
    assert!(land(&mut pair, frame, start));
    pair.assert_target(start, frame.payload());
    assert_eq!(pair.a.stats().copied_bytes, 0);
    pair.b.revoke(&remote_key);
    assert!(pair.a.map(&remote_key).is_err());
}
