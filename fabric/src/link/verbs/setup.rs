//! Agrees on rails and lanes over the control connection, and connects the QPs.
//!
//! Each end sends every message below, and waits for the other's before it goes on.
//!
//! ```text
//! 1. ◀── the RDMA addresses that it could use ──▶  both work out the same rails
//! 2. ◀── the lanes that it wants on each rail ──▶  both make their QPs
//! 3. ◀── the numbers of its QPs ────────────────▶  both connect them
//! 4. ◀── the lanes that it could connect ───────▶  each QP sends a test packet
//! 5. ◀── "a whole rail was answered" ───────────▶  frames may follow
//! ```

mod glue;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use outrigger_core::timing::{LANE_OPEN_TIMEOUT, TEST_PACKET_POLL_MAX, TEST_PACKET_POLL_MIN};
use outrigger_verbs::link::{Device, LinkPlan, QpSettings, RailPlan, VerbsLink};
use outrigger_verbs::rail::{Candidates, Rail};

use super::inventory::{self, Port};
use super::{candidates, ports};
use crate::link::{DrivenLink, LinkSpec};
use crate::settings::{LaneChoice, RdmaSettings};
use crate::{ControlConnection, Error, ErrorKind, Result, lock, task};
pub use outrigger_verbs::link::Context as Shared;
pub(crate) use outrigger_verbs::link::revoke;

pub(super) fn share() -> Arc<Shared> {
    Shared::new(&glue::ProcessMemory)
}

/// Fails unless this process can open `device`. A container sees devices in sysfs that it cannot.
pub(super) fn try_device(device: &str) -> Result<()> {
    // Opening a NIC takes milliseconds, so success is remembered.
    static OPENED: Mutex<Vec<String>> = Mutex::new(Vec::new());
    if !lock(&OPENED).iter().any(|name| name == device) {
        Device::open(device).map_err(outrigger_verbs::Error::doing("open", device))?;
        lock(&OPENED).push(device.to_owned());
    }
    Ok(())
}

/// Steps 3 to 5.
pub(crate) async fn open(
    control: &mut ControlConnection,
    spec: &LinkSpec,
    rails: Vec<RailPlan>,
) -> Result<Box<dyn DrivenLink>> {
    let (mut link, ours) = VerbsLink::new(&LinkPlan {
        geometry: spec.geometry,
        leads: spec.leads,
        rails,
        split_threshold_bytes: spec.settings.split_threshold_bytes,
        settings: qp_settings(&spec.settings.rdma),
        context: Arc::clone(&spec.context.verbs.shared),
        protection: spec.context.verbs.protection,
    })?;
    let connected = link.connect(&ours, &control.exchange(&ours).await?)?;
    link.send_test_packets(control.exchange(&connected).await?)?;
    let deadline = control.deadline_for_lane(Duration::from_nanos(LANE_OPEN_TIMEOUT));
    let mut pause = TEST_PACKET_POLL_MIN;
    while !link.has_passed_test(Instant::now() >= deadline)? {
        task::pause(Duration::from_nanos(pause)).await;
        pause = TEST_PACKET_POLL_MAX.min(2 * pause);
    }
    control.exchange(&()).await?;
    Ok(Box::new(link))
}

pub(crate) fn qp_settings(rdma: &RdmaSettings) -> QpSettings {
    let &RdmaSettings { traffic_class, service_level, timeout, retry_count, .. } = rdma;
    QpSettings { traffic_class, service_level, timeout, retry_count }
}

/// This machine's ports. If one works, the listed ones that are down or have no address are shown as
/// if they worked too.
fn ports_that_may_return(rdma: &RdmaSettings) -> Vec<Port> {
    let mut ports = ports(rdma);
    if ports.iter().any(|port| port.fault.is_none() && port.has_gid(rdma.gid_index)) {
        for port in &mut ports {
            if matches!(port.fault.as_deref(), None | Some(inventory::DOWN))
                && rdma.devices.contains(&(port.device.clone(), port.number))
                && try_device(&port.device).is_ok()
            {
                port.fault = None;
                port.expect_gid(rdma.gid_index);
            }
        }
    }
    ports
}

/// Step 1, for the rails that are up.
pub(crate) async fn agree_on_rails(
    control: &mut ControlConnection,
    spec: &LinkSpec,
) -> Result<Vec<Rail>> {
    let ours = offer(&ports(&spec.settings.rdma), control, spec)?;
    Ok(ours.rails(&control.exchange(&ours).await?, spec.leads)?)
}

/// Step 1 for a link, which takes a rail up when it returns.
async fn agree_on_all_rails(control: &mut ControlConnection, spec: &LinkSpec) -> Result<Vec<Rail>> {
    let ours = offer(&ports_that_may_return(&spec.settings.rdma), control, spec)?;
    match ours.rails(&control.exchange(&ours).await?, spec.leads) {
        // A port that is down may lack the address that would reach the peer. Both ends see that.
        Err(_) => agree_on_rails(control, spec).await,
        Ok(rails) => Ok(rails),
    }
}

fn offer(on: &[Port], control: &ControlConnection, spec: &LinkSpec) -> Result<Candidates> {
    // An operator who has named these addresses, or given them source ports, has chosen their NICs.
    let ports = |local, peer| spec.settings.lanes.resolve(local, peer).ports;
    let any: IpAddr = if control.local.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let is_chosen = !spec.settings.addresses.is_empty()
        || ports(control.local.ip(), control.peer.ip()) != ports(any, any);
    let local_rank = spec.context.local_rank.filter(|_| !is_chosen);
    candidates(on, &spec.settings.rdma, control.local.ip(), local_rank)
}

/// Steps 1 and 2. Returns the lanes of each rail, and whether a probe should choose among that many.
///
/// Each rail has the ports that are set for its two addresses. Lanes that are only counted, with no
/// ports, are shared out among the rails.
pub(crate) async fn agree_on_lanes(
    control: &mut ControlConnection,
    spec: &LinkSpec,
) -> Result<Vec<(RailPlan, bool)>> {
    let rails = agree_on_all_rails(control, spec).await?;
    let choose = |rail: &Rail| {
        let local = rail.local.address().unwrap_or(control.local.ip());
        spec.settings.lanes.resolve(local, rail.remote.address().unwrap_or(control.peer.ip()))
    };
    let ours: Vec<LaneChoice> = rails.iter().map(choose).collect();
    let theirs = control.exchange(&ours).await?;
    if theirs.len() != ours.len() {
        let message = format!("{} counts other rails", control.peer);
        return Err(Error::new(ErrorKind::Protocol, message));
    }
    let mut plans = Vec::new();
    for (index, rail) in rails.into_iter().enumerate() {
        let mut source_ports = ours[index].agree(&theirs[index]);
        if ours[index].ports.is_empty() && theirs[index].ports.is_empty() {
            let share = (index..source_ports.len()).step_by(ours.len()).count();
            source_ports.truncate(share.max(1));
        }
        plans.push((RailPlan { rail, source_ports }, ours[index].is_auto_with(&theirs[index])));
    }
    Ok(plans)
}
