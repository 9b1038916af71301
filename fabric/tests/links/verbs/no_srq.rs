//! Links on a device that has no shared receive queues. `scripts/lab/rxe-no-srq.c` makes one.

use outrigger_core::link::Route;
use outrigger_fabric::link::LinkContext;
use outrigger_fabric::link::verbs::limits::{
    ENVELOPE_BYTES, LEAST_QP_RECEIVES, RECEIVE_POOL_BYTES,
};

use super::sharing::{carry, fill, join};
use super::*;
use crate::suite::*;

fn buffers(context: &LinkContext, geometry: Geometry) -> usize {
    let usage = context.verbs.usage();
    assert_eq!((usage.completion_queues, usage.receive_queues), (1, 0));
    usage.receive_bytes / (ENVELOPE_BYTES + geometry.segment_bytes())
}

#[test]
#[ignore = "needs an RDMA device with no shared receive queues"]
fn a_burst_longer_than_the_receive_queue_arrives_while_it_is_held() {
    let (geometry, (hub, others)) = (Geometry::new(4096, 64).unwrap(), Default::default());
    let [mut ours, mut theirs] = join([&hub, &others], geometry, 1);
    assert!(buffers(&hub, geometry) < geometry.window());
    fill(&mut theirs, geometry, 500);
    drive(&mut theirs, |theirs| pass(&mut ours, |_| theirs.is_drained().then_some(())));
    (0..geometry.window()).for_each(|number| drive(&mut ours, |it| frame(number, 500).take(it)));
}

#[test]
#[ignore = "needs an RDMA device with no shared receive queues"]
fn the_buffers_of_a_closed_link_go_to_the_next() {
    let (hub, others) = Default::default();
    let counts = [(); 3].map(|()| {
        let mut ends = join([&hub, &others], usual(), 2);
        carry(&mut ends, frame(0, SEGMENT));
        let [mut ours, mut theirs] = ends;
        fill(&mut theirs, usual(), 300);
        drive(&mut theirs, |theirs| pass(&mut ours, |_| theirs.is_drained().then_some(())));
        buffers(&hub, usual())
    });
    assert_eq!(counts, [counts[0]; 3]);
}

#[test]
#[ignore = "needs an RDMA device with no shared receive queues"]
fn past_the_pools_limit_a_qp_gets_the_fewest_buffers() {
    let (geometry, context) = (Geometry::new(4 << 20, 16).unwrap(), LinkContext::default());
    let mut ends = join([&context; 2], geometry, 1);
    let limit = RECEIVE_POOL_BYTES / geometry.segment_bytes();
    assert_eq!(buffers(&context, geometry), limit + LEAST_QP_RECEIVES);
    for _ in 0..2 {
        (0..20).for_each(|number| {
            let ([a, b], sent) = (&mut ends, frame(number, 300));
            let try_send = |a: &mut End| accepted(sent.try_send(a, sent.private(), Route::Slot));
            drive(a, |a| pass(b, |_| try_send(a)));
            drive(b, |b| pass(a, |_| sent.take(b)));
        });
        ends.reverse();
    }
}
