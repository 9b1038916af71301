//! The pool of slots that the links of one worker share.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;

use outrigger_core::link::{Geometry, LinkError, Route, Sent};
use outrigger_core::memory::View;

use crate::alone::alone;
use crate::set::Star;
use crate::suite::*;

/// The memory behind this process's pools, in segments. Only for tests that run [`alone`].
fn pooled_segments() -> usize {
    let files = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    let pools = files.filter(|path| {
        fs::read_link(path).is_ok_and(|name| name.to_string_lossy().contains("outrigger-slots"))
    });
    let blocks = pools.map(|path| fs::metadata(path).unwrap().blocks() as usize);
    // A doorbell's page is left out.
    blocks.map(|blocks| (512 * blocks - rustix::param::page_size()) / SEGMENT).sum()
}

fn send_from_hub(star: &mut Star, id: u32, frame: Numbered) {
    assert_eq!(frame.offer_to(star.hub.get(id), frame.private(), Route::Slot), Ok(Sent::Copied));
}

fn take_at_hub(star: &mut Star, frame: Numbered) {
    assert!(frame.matches(star.hub.get(0).peek().unwrap().unwrap()));
    star.hub.get(0).release().unwrap();
}

#[test]
fn the_pool_follows_the_frames_in_flight() {
    alone(|| {
        let mut star = Star::shm(8);
        for number in 0..200 {
            let (id, frame) = (number % 8, frame(number, SEGMENT));
            send_from_hub(&mut star, id as u32, frame);
            frame.take(&mut star.peers[id]).unwrap();
        }
        assert_eq!(pooled_segments(), 1);
    });
}

#[test]
fn a_stream_of_large_frames_takes_eight_slots_in_turn_at_its_sources_offset_in_a_line() {
    let mut star = Star::shm(1);
    let mut send = |frame: Numbered| {
        send_from_hub(&mut star, 0, frame);
        let address = star.peers[0].peek().unwrap().unwrap().payload.unwrap().addr();
        frame.take(&mut star.peers[0]).unwrap();
        assert_eq!(address % 64, frame.private().address.addr() % 64);
        address / 64
    };
    let lines = Vec::from_iter((0..104).map(|number| send(frame(number, 64 << 10))));
    let (first, lines) = lines.split_at(64);
    assert_eq!(BTreeSet::from_iter(first).len(), 1, "the peer might yet have sent too");
    assert_eq!(BTreeSet::from_iter(lines).len(), 8);
    assert_eq!(lines[8..24], lines[16..32]);
}

#[test]
fn ends_that_both_send_fill_the_slots_that_they_have_read() {
    let mut star = Star::shm(1);
    let mut addresses = Vec::new();
    for number in 0..300 {
        // Bursts of several lengths, so that each end runs out of slots at times.
        let burst =
            || (0..=number % 8).map(|index| frame(8 * number + index, SEGMENT >> (number % 3)));
        burst().for_each(|frame| send_from_hub(&mut star, 0, frame));
        burst().for_each(|frame| frame.take(&mut star.peers[0]).unwrap());

        let reply = frame(number, SEGMENT);
        assert_eq!(
            reply.offer_to(&mut *star.peers[0], reply.private(), Route::Slot),
            Ok(Sent::Copied)
        );
        let incoming = star.hub.get(0).peek().unwrap().unwrap();
        assert!(reply.matches(incoming));
        addresses.push(incoming.payload.unwrap().addr());
        star.hub.get(0).release().unwrap();
    }
    // An ordinary slot would be the same one every time, in the peer's own pool.
    let (first, later) = (addresses[0], &addresses[100..]);
    assert!(later.iter().all(|&address| address != first));
}

#[test]
fn stopped_peers_leave_every_link_its_credits() {
    let mut star = Star::shm(12);
    let burst = |id| (0..usual().window()).map(move |index| frame(10 * id + index, SEGMENT));
    for id in 0..12 {
        burst(id).for_each(|frame| send_from_hub(&mut star, id as u32, frame));
    }
    // One peer goes on, and its frames must not be given the slots that the rest have yet to read.
    burst(0).for_each(|frame| frame.take(&mut star.peers[0]).unwrap());
    for frame in (200..300).map(|number| frame(number, SEGMENT >> (number % 9))) {
        send_from_hub(&mut star, 0, frame);
        frame.take(&mut star.peers[0]).unwrap();
    }
    for id in 1..12 {
        burst(id).for_each(|frame| frame.take(&mut star.peers[id]).unwrap());
    }
}

#[test]
fn links_that_keep_slots_for_small_frames_share_none() {
    let mut star = Star::shm(12);
    let credits = usual().window();
    for round in 0..12 {
        let frames = |id| {
            (0..credits).map(move |index| frame(97 * round + 8 * id + index, 4096 >> (index % 4)))
        };
        for id in 0..12 {
            frames(id).for_each(|frame| send_from_hub(&mut star, id as u32, frame));
        }
        for id in 0..12 {
            frames(id).for_each(|frame| frame.take(&mut star.peers[id]).unwrap());
        }
    }
}

#[test]
fn new_slots_are_cut_without_allocating() {
    let mut star = Star::shm(5);
    warm::assert_settles(|number| {
        // All forty fit in the first mapping. A further one is entered in a table of the process.
        send_from_hub(&mut star, (number % 5) as u32, frame(number, SEGMENT / 4));
    });
}

#[test]
fn slots_that_are_used_in_turn_are_cut_without_allocating() {
    let mut star = Star::shm(1);
    warm::assert_settles(|number| {
        let frame = frame(number, 8 << 10);
        send_from_hub(&mut star, 0, frame);
        frame.take(&mut star.peers[0]).unwrap();
    });
}

#[test]
fn a_dropped_link_keeps_its_slots_until_the_peer_has_finished() {
    alone(|| {
        let mut star = Star::shm(3);
        let frames = [0, 1, 2, 3].map(|number| frame(number, SEGMENT));
        for id in [0, 1] {
            send_from_hub(&mut star, id, frames[id as usize]);
            drop(star.hub.remove(id));
        }
        assert_eq!(pooled_segments(), 2);
        frames[0].take(&mut star.peers[0]).unwrap();
        assert!(star.peers[1].quiesce());
        frames[2..].iter().for_each(|&frame| send_from_hub(&mut star, 2, frame));
        assert_eq!(pooled_segments(), 2);
    });
}

#[test]
fn a_reply_is_sent_from_the_slot_that_holds_it_and_is_otherwise_copied() {
    let mut star = Star::shm(1);
    // Slots change hands only when both ends have sent many frames.
    for number in 0..100 {
        let (out, back) = (frame(number, SEGMENT), frame(number + 10, SEGMENT));
        send_from_hub(&mut star, 0, out);
        out.take(&mut star.peers[0]).unwrap();
        back.offer_to(&mut *star.peers[0], back.private(), Route::Slot).unwrap();
        take_at_hub(&mut star, back);
    }
    let [request, reply, other] = [20, 21, 22].map(|number| frame(number, SEGMENT));
    for (sends, copies) in [(&[reply][..], 0), (&[other, reply], 2)] {
        send_from_hub(&mut star, 0, request);
        let (link, source) = (&mut star.peers[0], reply.private());
        assert!(request.matches(link.peek().unwrap().unwrap()));
        // SAFETY: the slot and the source are both a segment long.
        unsafe { link.reply_slot(source).unwrap().copy_from(source.address, SEGMENT) };
        link.release().unwrap();

        let before = link.stats().copied_bytes;
        for frame in sends {
            assert_eq!(
                frame.offer_to(&mut **link, frame.private(), Route::Reply),
                Ok(Sent::Copied)
            );
        }
        assert_eq!(link.stats().copied_bytes - before, (copies * SEGMENT) as u64);
        sends.iter().for_each(|&frame| take_at_hub(&mut star, frame));
    }
}

/// A long segment normally goes by reference, but a link that has shared too many regions copies it.
#[test]
fn the_longest_segment_goes_through_a_slot_whatever_the_geometry() {
    let mut star = Star::shm(1);
    let longest = *Geometry::SEGMENT_BYTES.end() as usize;
    let source = Vec::from_iter((0..=longest).map(|at| (at % 251) as u8));
    let mut send = |len| {
        let payload = View::private(source.as_ptr(), len);
        frame(1, len).offer_to(star.hub.get(0), payload, Route::ZeroCopy)
    };
    assert_eq!(send(longest), Ok(Sent::Copied));
    assert_eq!(send(longest + 1), Err(LinkError::Protocol("a frame is longer than a segment")));
    let incoming = star.peers[0].peek().unwrap().unwrap();
    assert!(*bytes(View::private(incoming.payload.unwrap(), incoming.len)) == source[..longest]);
}
