//! Reads and writes that the peer's CPU takes no part in.

use outrigger_core::link::{Access, Route, Started};
use outrigger_fabric::memory::Region;

use super::*;

/// Starts an operation and waits for it, driving only this end.
fn complete(link: &mut End, mut start: impl FnMut(&mut End) -> Started) -> Started {
    let ticket = drive(link, |link| start(link).transpose())?;
    drive(link, |link| link.is_done(ticket).map(|done| done.then_some(Some(ticket))).transpose())
}

pub fn reads_and_writes_need_no_help_from_the_peer(make: MakePair) {
    let local = Region::local(SEGMENT).unwrap();
    let mut pair = Pair::new(make, usual());
    assert!(pair.a.is_one_sided());
    let (start, len) = (77, 2 * SEGMENT);
    let remote_key = &pair.expose(start, len, Access::Write);
    for (number, size) in [1, 300, 4097, SEGMENT].into_iter().enumerate() {
        let (notice, frame, offset) = (frame(0, 8), frame(number, size), len - size);
        // SAFETY: the source is static.
        complete(&mut pair.a, |a| unsafe { a.write(remote_key, offset as u64, frame.shared()) })
            .unwrap();
        pair.carry(notice, notice.private(), Route::Slot);
        pair.assert_target(start + offset, frame.payload());
        let into = local.view().part(0, size as u64).unwrap();
        // SAFETY: the region outlives the links, and is left alone meanwhile.
        complete(&mut pair.a, |a| unsafe { a.read(remote_key, offset as u64, into) }).unwrap();
        assert!(bytes(into) == frame.payload());
    }
    assert!(pass(&mut pair.b, |b| b.peek()).unwrap().is_none());
}

pub fn one_sided_calls_out_of_range_fail(make: MakePair) {
    let local = patterned_region();
    let piece = local.view().part(0, 100).unwrap();
    for (writes, offset) in [(true, 1), (false, 1), (true, u64::MAX), (false, u64::MAX)] {
        let mut pair = Pair::new(make, usual());
        let remote_key = &pair.expose(0, 100, Access::Write);
        let result = complete(&mut pair.a, |a| match writes {
            // SAFETY: the region outlives the links, and is left alone meanwhile.
            true => unsafe { a.write(remote_key, offset, piece) },
            // SAFETY: as above.
            false => unsafe { a.read(remote_key, offset, piece) },
        });
        assert!(result.is_err());
        pair.assert_target(0, &[]);
        assert!(bytes(piece) == frame(0, 100).payload());
    }
}
