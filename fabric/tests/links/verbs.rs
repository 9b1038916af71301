//! The verbs link: the suite, and what it promises beyond it. The `verbs` stage runs these in
//! Soft-RoCE guests.

mod failover;
mod faults;
mod footprint;
mod no_srq;
mod promises;
mod sharing;
mod windows;

use std::net::{IpAddr, Ipv4Addr};

use outrigger_core::link::Geometry;
use outrigger_fabric::ControlConnection;
use outrigger_fabric::link::{DrivenLink, LinkSpec, verbs};
use outrigger_fabric::settings::{LanePolicy, Settings};

use crate::suite::{self, Ends};

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

fn pair(geometry: Geometry, settings: Settings) -> Ends {
    suite::connect(over_verbs, LOOPBACK, geometry, settings)
}

fn pair_on_two_devices(geometry: Geometry, mut settings: Settings) -> Ends {
    settings.lanes = LanePolicy::with_lanes(3);
    settings.rdma.devices = vec![("rxe0".to_owned(), 1), ("rxe1".to_owned(), 1)];
    pair(geometry, settings)
}

mod one_lane {
    crate::suite::conformance!(super::pair, [#[ignore = "needs an RDMA device"]], basics remote_keys one_sided);
}

mod two_devices {
    crate::suite::conformance!(
        super::pair_on_two_devices,
        [#[ignore = "needs rxe0 and rxe1"]],
        basics remote_keys one_sided
    );
}

async fn over_verbs(
    control: &mut ControlConnection,
    spec: &LinkSpec,
) -> outrigger_fabric::Result<Box<dyn DrivenLink>> {
    outrigger_fabric::paths::establish(control, spec, outrigger_fabric::link::Transport::Verbs)
        .await
}
