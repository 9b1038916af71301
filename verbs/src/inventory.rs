//! The machine's RDMA devices and their addresses, read from sysfs without libibverbs.

use std::collections::BTreeSet;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use derive_more::Display;
use outrigger_core::timing::DEVICE_LIST_LIFETIME;
use rustix::process::getpid;
use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

use crate::mutex::lock;

pub const DOWN: &str = "is down";
pub(crate) const EFA: &str = "is an EFA device, which has no reliable connected QPs";

#[derive(Clone, Debug, Default, PartialEq, Eq, Display)]
#[display("{device}:{number}")]
pub struct Port {
    /// The device's name, such as `mlx5_0`.
    pub device: String,
    /// The port's number, from 1.
    pub number: u8,
    /// The kernel driver. A software device has none.
    pub driver: Option<String>,
    /// Why it cannot be used, as the rest of a sentence that starts with its name.
    pub fault: Option<String>,
    /// For a bond, the sum over its members. 0 if it is not known.
    pub rate_mbit_s: u32,
    pub numa_node: Option<u32>,
    /// Whether this process may run on a core of that node.
    pub is_near: bool,
    /// The addresses of the PCIe bridges that lead to it, from the root port down.
    pub bridges: Vec<String>,
    pub firmware: Option<String>,
    /// The local identifier on InfiniBand, and 0 on Ethernet.
    pub lid: u16,
    /// The entries of the GID table that are readable and not empty.
    pub gids: Vec<Gid>,
    /// The partitions that it is a member of. RoCE has only the default one.
    pub pkeys: Vec<Pkey>,
}

impl Port {
    /// Whether it has the GID at `index`, or without one a GID that is usable.
    pub fn has_gid(&self, index: Option<u8>) -> bool {
        self.gids.iter().any(|gid| gid.fits(index))
    }

    /// Gives a RoCE port that [has no such GID](Self::has_gid) the unspecified address of each
    /// family, so that a rail can be agreed on it and connected once it has one.
    pub fn expect_gid(&mut self, index: Option<u8>) {
        if !self.has_gid(index) && self.gids.iter().all(|it| it.protocol != Protocol::InfiniBand) {
            let (index, protocol) = (index.unwrap_or(0), Protocol::RoceV2);
            let values = [Ipv4Addr::UNSPECIFIED.to_ipv6_mapped(), Ipv6Addr::UNSPECIFIED];
            self.gids = values.map(|value| Gid { index, value, protocol, interface: None }).into();
        }
    }
}

/// An entry of a port's table of partition keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pkey {
    pub index: u16,
    pub value: u16,
}

impl Pkey {
    pub const DEFAULT: Self = Self { index: 0, value: 0xffff };

    pub fn partition(self) -> u16 {
        self.value & 0x7fff
    }

    /// Two limited members of a partition cannot reach each other.
    pub fn is_full_member(self) -> bool {
        self.value & 0x8000 != 0
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gid {
    pub index: u8,
    /// An IPv4 address appears in its mapped form.
    pub value: Ipv6Addr,
    pub protocol: Protocol,
    pub interface: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display)]
pub enum Protocol {
    InfiniBand,
    /// Ethernet frames, which no router forwards.
    #[display("RoCEv1")]
    RoceV1,
    #[display("RoCEv2")]
    RoceV2,
}

impl Gid {
    pub fn address(&self) -> IpAddr {
        self.value.to_canonical()
    }

    pub(crate) fn fits(&self, index: Option<u8>) -> bool {
        index.map_or(self.is_usable(), |index| index == self.index)
    }

    /// Whether it is chosen without being asked for by index.
    pub fn is_usable(&self) -> bool {
        match (self.protocol, self.address()) {
            (Protocol::InfiniBand, _) => true,
            (Protocol::RoceV1, _) => false,
            (Protocol::RoceV2, IpAddr::V4(address)) => !address.is_link_local(),
            (Protocol::RoceV2, IpAddr::V6(address)) => !address.is_unicast_link_local(),
        }
    }
}

/// Every port of every device, in order of name. Whatever cannot be read is left out.
/// The list is reused for a while.
pub fn ports() -> Vec<Port> {
    const LIFETIME: Duration = Duration::from_nanos(DEVICE_LIST_LIFETIME);
    static LATEST: Mutex<Option<(Instant, Vec<Port>)>> = Mutex::new(None);
    // The lock is never held for long, since a fork would leave it locked in the child.
    let fresh = lock(&LATEST).clone().filter(|(read_at, _)| read_at.elapsed() < LIFETIME);
    if let Some((_, ports)) = fresh {
        return ports;
    }
    let cores = sched_getaffinity(Some(getpid())).unwrap_or_default();
    let ports = ports_under(Path::new("/sys"), &cores);
    *lock(&LATEST) = Some((Instant::now(), ports.clone()));
    ports
}

pub fn numa_node_of(device: &str) -> Option<u32> {
    read_numa_node(&Path::new("/sys/class/infiniband").join(device))
}

/// The NUMA node for memory that any of `ports` may use: that of the fastest, or of those among them
/// that are near, if they share one. Ports that are down count while none is up.
pub fn common_numa_node(ports: &[Port]) -> Option<u32> {
    let merit = |port: &Port| match port.fault.as_deref() {
        None if port.gids.iter().any(Gid::is_usable) => {
            Some((Some(port.rate_mbit_s), port.is_near))
        }
        None | Some(DOWN) => Some((None, port.is_near)),
        Some(_) => None,
    };
    let best = ports.iter().filter_map(merit).max()?;
    let mut nodes = ports.iter().filter(|it| merit(it) == Some(best)).map(|it| it.numa_node);
    nodes.next()?.filter(|&first| nodes.all(|node| node == Some(first)))
}

fn ports_under(sys: &Path, cores: &CpuSet) -> Vec<Port> {
    let (class, mut ports) = (sys.join("class/infiniband"), Vec::new());
    for device in names_in(&class) {
        let numbers = names_in(&class.join(&device).join("ports")).flat_map(|name| name.parse());
        ports.extend(numbers.filter_map(|number| read_port(sys, cores, &device, number)));
    }
    ports.sort_by(|a, b| (&a.device, a.number).cmp(&(&b.device, b.number)));
    ports
}

fn read_port(sys: &Path, cores: &CpuSet, name: &str, number: u8) -> Option<Port> {
    let device = sys.join("class/infiniband").join(name);
    let port = device.join(format!("ports/{number}"));
    let infiniband = read(&port.join("link_layer"))? == "InfiniBand";
    let driver = fs::read_link(device.join("device/driver")).ok();
    let driver = driver.and_then(|path| Some(path.file_name()?.to_str()?.to_owned()));
    let is_iwarp = read(&device.join("node_type")).is_some_and(|it| it.ends_with(": RNIC"));
    let fault = match driver.as_deref() {
        Some("efa") => Some(EFA),
        _ if is_iwarp => Some("is an iWARP device, whose QPs connect only through librdmacm"),
        _ => (!read(&port.join("state"))?.ends_with(": ACTIVE")).then_some(DOWN),
    };
    let gids = Vec::from_iter((0..=u8::MAX).filter_map(|index| read_gid(&port, index, infiniband)));
    let numa_node = read_numa_node(&device);
    let has_core = |node| {
        let entries = names_in(&sys.join(format!("devices/system/node/node{node}")));
        let mut of_node = entries.filter_map(|name| name.strip_prefix("cpu")?.parse().ok());
        of_node.any(|core| core < CpuSet::MAX_CPU && cores.is_set(core))
    };
    Some(Port {
        device: name.to_owned(),
        number,
        driver,
        fault: fault.map(str::to_owned),
        rate_mbit_s: read_rate(sys, &port, &gids),
        numa_node,
        is_near: numa_node.is_none_or(has_core),
        bridges: read_bridges(&device),
        firmware: read(&device.join("fw_ver")).filter(|version| !version.is_empty()),
        lid: read_hex(&port.join("lid")).filter(|_| infiniband).unwrap_or(0),
        gids,
        pkeys: if infiniband { read_pkeys(&port) } else { vec![Pkey::DEFAULT] },
    })
}

fn read_numa_node(device: &Path) -> Option<u32> {
    // A sub-function has no node of its own. The PCI function above it has.
    let files = ["device/numa_node", "device/../numa_node"];
    files.into_iter().find_map(|file| read(&device.join(file))?.parse().ok())
}

/// The kernel keeps each PCI function in the directory of its bridge.
fn read_bridges(device: &Path) -> Vec<String> {
    let path = fs::canonicalize(device.join("device")).unwrap_or_default();
    let is_function = |name: &&str| name.split([':', '.']).count() == 4 && name.contains(':');
    let functions = path.iter().filter_map(|name| name.to_str()).filter(is_function);
    let mut bridges = Vec::from_iter(functions.map(str::to_owned));
    bridges.pop();
    bridges
}

/// A bonded port may show the rate of one member. Its interface shows that of all.
fn read_rate(sys: &Path, port: &Path, gids: &[Gid]) -> u32 {
    let gbit_s = read(&port.join("rate")).and_then(|it| it.split(' ').next()?.parse::<f32>().ok());
    let interfaces = BTreeSet::from_iter(gids.iter().filter_map(|gid| gid.interface.as_ref()));
    let speed = |name| read(&sys.join(format!("class/net/{name}/speed")))?.parse().ok();
    interfaces.into_iter().filter_map(speed).fold((gbit_s.unwrap_or(0.0) * 1e3) as u32, u32::max)
}

fn read_pkeys(port: &Path) -> Vec<Pkey> {
    let entry =
        |index| Some(Pkey { index, value: read_hex(&port.join(format!("pkeys/{index}")))? });
    (0..u16::MAX).map_while(entry).filter(|pkey| pkey.partition() != 0).collect()
}

fn read_gid(port: &Path, index: u8, infiniband: bool) -> Option<Gid> {
    let entry = |table: &str| read(&port.join(format!("{table}/{index}")));
    let value: Ipv6Addr = entry("gids")?.parse().ok()?;
    // An unused entry is all zeros, or only the default subnet prefix.
    if matches!(value.segments(), [0 | 0xfe80, 0, 0, 0, 0, 0, 0, 0]) {
        return None;
    }
    let protocol = match infiniband {
        true => Protocol::InfiniBand,
        false if entry("gid_attrs/types")? == "RoCE v2" => Protocol::RoceV2,
        false => Protocol::RoceV1,
    };
    Some(Gid { index, value, protocol, interface: entry("gid_attrs/ndevs") })
}

fn read(file: &Path) -> Option<String> {
    Some(fs::read_to_string(file).ok()?.trim().to_owned())
}

fn read_hex(file: &Path) -> Option<u16> {
    u16::from_str_radix(read(file)?.strip_prefix("0x")?, 16).ok()
}

fn names_in(directory: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten();
    entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok())
}

#[cfg(test)]
mod tests;
