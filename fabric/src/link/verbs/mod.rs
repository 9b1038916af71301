//! Links over RDMA verbs. The link itself is in `outrigger-verbs`.

#[cfg_attr(not(any(feature = "verbs", feature = "verbs-dlopen")), path = "absent.rs")]
pub(crate) mod setup;

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use outrigger_verbs::Error as VerbsError;
use outrigger_verbs::inventory::Port;
use outrigger_verbs::rail::{Candidates, Requirements};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use crate::settings::{RdmaSettings, Settings};
use crate::{Error, ErrorKind, Result};
pub use outrigger_verbs::{Protection, flow, inventory, limits};

pub(crate) use self::setup::revoke;

/// What the verbs links of one worker share: a CQ and a shared receive queue on each device, and
/// send staging. It holds nothing until it has a link. A clone is the same context.
#[derive(Clone, Debug, derive_more::Deref)]
pub struct Context {
    #[deref]
    shared: Arc<setup::Shared>,
    /// That of the links which are made with it.
    pub(crate) protection: Protection,
}

impl Context {
    /// Each session of a daemon has a protection domain of its own.
    pub fn new(protection: Protection) -> Self {
        Self { shared: setup::share(), protection }
    }

    /// Gives the links that are made with this clone the protection domain for daemons.
    pub fn confine_daemons(&mut self) {
        self.protection = Protection::ToDaemons;
    }
}

impl Default for Context {
    fn default() -> Self {
        Self::new(Protection::default())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Availability {
    Usable,
    NoDevice,
    /// The machine has a device, or the settings name one, and this is why it cannot be used.
    Unusable(String),
}

pub fn availability(settings: &Settings) -> Availability {
    if inventory::ports().is_empty() && settings.rdma.devices.is_empty() {
        return Availability::NoDevice;
    }
    if settings.rdma.excludes_all && settings.rdma.devices.is_empty() {
        return Availability::Unusable("OUTRIGGER_DEVICES or UCX_NET_DEVICES allows none".into());
    }
    match candidates(&ports(&settings.rdma), &settings.rdma, Ipv4Addr::UNSPECIFIED.into(), None) {
        Ok(_) => Availability::Usable,
        Err(error) => Availability::Unusable(error.to_string()),
    }
}

/// This machine's ports. Those that this process may not or cannot use have a fault.
pub fn ports(rdma: &RdmaSettings) -> Vec<Port> {
    let obstacle = |port: &Port| {
        if !rdma.devices.is_empty() {
            if !rdma.devices.contains(&(port.device.clone(), port.number)) {
                return Some("is not among the listed devices".to_owned());
            }
        } else if rdma.excludes_all {
            return Some("is left out by OUTRIGGER_DEVICES or UCX_NET_DEVICES".to_owned());
        } else if rdma.filter.as_ref().is_some_and(|it| !it.allows(&port.device, port.number)) {
            return Some("is left out by NCCL_IB_HCA".to_owned());
        }
        setup::try_device(&port.device).err().map(|error| format!("is out of reach ({error})"))
    };
    let with_fault =
        |port: Port| Port { fault: port.fault.clone().or_else(|| obstacle(&port)), ..port };
    inventory::ports().into_iter().map(with_fault).collect()
}

fn candidates(
    ports: &[Port],
    rdma: &RdmaSettings,
    control_ip: IpAddr,
    local_rank: Option<u32>,
) -> Result<Candidates> {
    let &RdmaSettings { ref devices, gid_index, pkey, .. } = rdma;
    let needs = Requirements { devices, gid_index, pkey, control_ip, local_rank };
    Ok(Candidates::new(ports, needs)?)
}

/// How much may be pinned at a time for calls, on a link to a daemon or between hosts.
pub(crate) fn room_for_ordinary_memory() -> usize {
    let is_exempt =
        capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::IPC_LOCK));
    // Most of the limit is left for links, which cannot do without.
    let limit = getrlimit(Resource::Memlock).current.filter(|_| !is_exempt);
    limit.map_or(usize::MAX, |limit| limit as usize / 4)
}

impl From<VerbsError> for Error {
    fn from(error: VerbsError) -> Self {
        let kind = match error {
            VerbsError::Config(_) => ErrorKind::Config,
            VerbsError::Path(_) => ErrorKind::Connect,
            VerbsError::System(_) => ErrorKind::System,
        };
        Self::new(kind, error)
    }
}
