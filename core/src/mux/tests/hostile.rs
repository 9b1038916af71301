//! A peer that breaks the protocol ends the link, and takes neither the thread nor the memory.

use super::*;
use crate::mux::unexpected::MAX_UNCLAIMED_BYTES;
use crate::mux::{OVERDRAWN, TOO_MANY, TWO_PEERS};

/// The link has failed, and the engine of channel 0 is told so and finds it whatever it does.
#[track_caller]
fn assert_fails(mut end: End, what: &str) {
    let events = end.settle();
    let Some(error @ LinkError::Protocol(found)) = end.mux.failure() else {
        panic!("{what}: not noticed")
    };
    assert!(found.contains(what), "{found}");
    assert!(events.contains(&Event::Ready(0)));
    assert_eq!(end.send(0, 1, LARGE), Err(error));
    assert_eq!((0..=CREDITS).find_map(|_| end.take(0).err()), Some(error));
}

#[test]
fn a_malformed_open_ends_the_link() {
    let (good, ends) = open_frame(1, CREDITS);
    for frame in [
        (good, ends[1..].to_vec()),
        (good, Vec::new()),
        (Header { sequence: Le32::new(2), ..good }, ends.clone()),
        open_frame(1, 0),
        open_frame(1, 257),
        open_frame(1, 1 << 16 | CREDITS),
        // A number that is in use, and a communicator that has a channel.
        (Header { channel: [0; 2], ..good }, ends.clone()),
        (good, open_frame(0, CREDITS).1),
    ] {
        let mut end = End::with_channels(1);
        end.wire.incoming.push_back(frame);
        assert_fails(end, "opened wrongly");
    }
}

#[test]
fn a_closed_channel_cannot_be_opened_again() {
    let mut end = End::with_channels(2);
    end.arrive(header(FrameKind::Close, 1), 0);
    end.wire.incoming.push_back(open_frame(1, CREDITS));
    assert_fails(end, "opened wrongly");
}

#[test]
fn a_channel_that_is_opened_after_the_failure_sends_nothing() {
    let mut end = End::default();
    end.arrive(header(FrameKind::Data, 0), 0);
    end.settle();
    assert_eq!(end.open((0, 0)), Ok(0));
    assert!(matches!(end.send(0, 1, 0), Err(LinkError::Protocol(_))) && end.wire.sent.is_empty());
}

#[test]
fn a_communicator_has_one_peer_on_a_link() {
    let mut end = End::with_channels(1);
    assert_eq!(end.open((0, 7)), Err(TWO_PEERS));
    assert_eq!(end.open((1, 7)), Ok(1));
    end.wire.incoming.push_back(open_frame(1, CREDITS));
    assert_fails(end, "share one link");
}

#[test]
fn a_frame_on_no_channel_ends_the_link() {
    for (kind, channel) in [FrameKind::Data, FrameKind::Credit, FrameKind::Close]
        .into_iter()
        .flat_map(|kind| [1, 2, u16::MAX].map(|channel| (kind, channel)))
    {
        let mut end = End::with_channels(2);
        end.arrive(header(FrameKind::Close, 1), 0);
        end.arrive(header(kind, channel), 0);
        assert_fails(end, "no open channel");
    }
}

#[test]
fn credit_for_a_frame_that_was_never_sent_ends_the_link() {
    for kind in [FrameKind::Credit, FrameKind::Data] {
        let mut end = End::with_channels(2);
        assert_eq!(end.send(1, 1, 0), Ok(true));
        end.arrive(Header { credit: 2, ..header(kind, 1) }, 0);
        assert_fails(end, "never sent");
    }
}

#[test]
fn a_control_frame_out_of_turn_ends_the_link() {
    let (rts, cts) = (header(FrameKind::Rts, 0), header(FrameKind::Cts, 0));
    for (frames, what) in [
        (&[cts][..], "makes no sense"),
        (&[Header { kind: u8::MAX, ..cts }], "makes no sense"),
        (&[rts, rts], "a second request"),
    ] {
        let mut end = End::with_channels(1);
        frames.iter().for_each(|&frame| end.arrive(frame, 0));
        assert_fails(end, what);
    }
}

#[test]
fn a_channel_keeps_no_more_unexpected_frames_than_its_credits() {
    let mut end = End::with_channels(1);
    (0..CREDITS).for_each(|_| end.arrive(header(FrameKind::Data, 0), LARGE));
    end.settle();
    assert_eq!((end.mux.failure(), end.wire.incoming.len()), (None, 0));
    end.arrive(header(FrameKind::Data, 0), 0);
    assert_fails(end, "more than it has credit for");
}

#[test]
fn a_peer_cannot_send_on_while_it_takes_no_credit() {
    let mut end = End::with_channels(1);
    end.arrive(header(FrameKind::Data, 0), 0);
    (end.wire.repeats, end.wire.is_full) = (true, true);
    (0..CREDITS).for_each(|_| assert_eq!(end.take(0), Ok(Some(Vec::new()))));
    (0..=u16::MAX).for_each(|_| assert_eq!(end.take(0), Err(OVERDRAWN)));
}

#[test]
fn channels_that_nobody_here_uses_share_a_limit() {
    const FRAME_BYTES: usize = 2 << 20;
    let mut end = End::with_channels(1);
    end.wire.incoming.push_back(open_frame(1, 256));
    end.settle();
    end.arrive(header(FrameKind::Data, 1), FRAME_BYTES);
    end.wire.repeats = true;
    let before = end.mux.taken();
    end.settle();
    assert_eq!(end.mux.failure(), Some(OVERDRAWN));
    assert_eq!((end.mux.taken() - before) as usize, MAX_UNCLAIMED_BYTES / FRAME_BYTES);
}

#[test]
fn channels_run_out_with_an_error() {
    let mut end = End::default();
    end.wire.incoming.extend((0..=u16::MAX).map(|id| open_frame(id, CREDITS)));
    end.settle();
    assert_eq!(end.mux.failure(), None);
    assert_eq!(end.open((1 << 16, 0)), Err(TOO_MANY));
}

#[test]
fn endless_control_frames_do_not_hold_the_thread() {
    let mut end = End::with_channels(1);
    end.arrive(header(FrameKind::CreditRequest, 0), 0);
    end.wire.repeats = true;
    assert_eq!(end.take(0), Ok(None));
    assert!(end.mux.look(&mut end.wire, Eviction::All) && end.mux.needs_attention());
    assert_eq!((end.mux.events.len(), end.mux.owing.len()), (1, 1));
}
