//! What a host opens to its daemon.

use outrigger_core::link::Access;
use outrigger_core::wire::Le64;
use outrigger_fabric::link::LinkContext;

use super::*;
use crate::suite::remote_keys::assert_not_placed;
use crate::suite::*;

/// Each end is like a host's.
fn to_daemons(geometry: Geometry, settings: Settings) -> Ends {
    let mut contexts: [LinkContext; 2] = Default::default();
    contexts.iter_mut().for_each(|context| context.verbs.confine_daemons());
    let mut ends = connect_within(over_verbs, LOOPBACK, geometry, settings, contexts);
    ends.iter_mut().for_each(|end| end.expose_ordinary_memory());
    ends
}

conformance!(to_daemons, [#[ignore = "needs an RDMA device"]], revocation);

#[test]
#[ignore = "needs an RDMA device"]
fn a_key_opens_no_more_of_a_region_than_its_window() {
    let mut pair = Pair::new(to_daemons, usual());
    let mut remote_key = pair.expose(0, SEGMENT, Access::Write);
    remote_key.len = Le64::new(TARGET_BYTES as u64);
    assert_not_placed(pair, &remote_key, 1);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_key_that_another_host_has_is_no_use_to_a_daemon() {
    let mut hosts = Pair::new(pair, usual());
    let remote_key = hosts.expose(0, SEGMENT, Access::Write);
    let [a, b] = to_daemons(usual(), Settings::default());
    assert_not_placed(Pair { a, b, target: hosts.target.clone() }, &remote_key, 0);
}
