//! Memory is freed as soon as the stream says that it may be, so Miri sees any later access.

use alloc::vec;
use alloc::vec::Vec;

use super::*;
use crate::lanes::failover::Reopen;
use crate::link::Route;
use crate::wire::Header;

const LEN: usize = 512;

fn view(bytes: &mut Vec<u8>) -> View {
    View::private(bytes.as_mut_ptr(), bytes.len())
}

/// A stream of one lane, and its slots.
fn end() -> (Stream, Vec<u8>) {
    let geometry = Geometry::new(LEN as u32, 1).unwrap();
    let mut slots = vec![0; Inbox::slot_bytes(geometry)];
    let roles = [Role::two_way(0, Reopen::Listen)];
    // SAFETY: the slots are kept beside it.
    (unsafe { Stream::new(geometry, &roles, 0, view(&mut slots)) }, slots)
}

/// Moves up to `count` bytes, one at a time.
fn carry(from: &mut Stream, to: &mut Stream, count: usize) {
    for _ in 0..count {
        from.prepare_write(0);
        let Some(source) = from.outbox.pieces(0).find(|it| !it.is_empty()) else { return };
        let target = to.inbox.pieces(0).unwrap().into_iter().find(|it| !it.is_empty()).unwrap();
        // SAFETY: neither stream has changed since it gave its piece.
        unsafe { target.address.write(source.address.read()) };
        from.outbox.advance(0, 1);
        to.on_read(0, 1, 0).unwrap();
    }
}

#[test]
fn a_put_whose_source_and_window_are_taken_back_halfway_arrives_whole_in_a_slot() {
    let ((mut a, _a_slots), (mut b, _b_slots)) = (end(), end());
    let expected = Vec::from_iter((0..LEN).map(|at| (at % 251) as u8));
    let (mut source, mut window, header) = (expected.clone(), vec![0; LEN], Header::default());
    // SAFETY: the window is kept until it is retracted.
    let remote_key = &unsafe { b.expose(view(&mut window)) }.unwrap();
    let mut frame = Outgoing::whole(&header, view(&mut source));
    frame.route = Route::Put { remote_key, offset: 0 };
    // SAFETY: the source is kept until it is withdrawn.
    let Ok(Sent::Reading(ticket)) = (unsafe { a.send(&frame, 0) }) else { panic!("not borrowed") };

    carry(&mut a, &mut b, LEN / 2);
    assert!(!a.outbox.is_done(ticket) && a.outbox.withdraw(ticket) && a.outbox.is_done(ticket));
    b.inbox.retract(remote_key);
    assert_eq!((&window[..100], window[LEN - 1]), (&expected[..100], 0));
    drop((source, window));

    carry(&mut a, &mut b, LEN);
    let frame = b.inbox.peek().unwrap();
    // SAFETY: the frame is not released.
    assert_eq!(unsafe { core::slice::from_raw_parts(frame.payload.unwrap(), frame.len) }, expected);
}

#[test]
fn no_copy_passes_the_end_of_either_range() {
    let (mut long, mut short) = (vec![1; 8], vec![2; 4]);
    let (long_range, short_range) = (Writable(view(&mut long)), Writable(view(&mut short)));
    assert!(long_range.part(5, 4).is_none());
    assert_eq!(long_range.part(6, 2).unwrap().fill(&[3; 9]), 2);
    short_range.copy_to(long_range);
    long_range.part(2, 6).unwrap().copy_to(short_range);
    let mut two = [0; 2];
    Readable(*short_range).copy_to(&mut two);
    assert_eq!((long, short, two), (vec![2, 2, 2, 2, 1, 1, 3, 3], vec![2, 2, 1, 1], [2, 2]));
}
