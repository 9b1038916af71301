//! Chooses the devices and GIDs that join two processes.
//!
//! Each end lists the addresses that it could use, as [`Candidates`]. Both then work out the same
//! [`Rail`]s from the two lists: one, or as many as the devices that an operator listed.

mod choice;

use std::cmp::Reverse;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{IpAddr, Ipv6Addr};

use serde::{Deserialize, Serialize};

use crate::inventory::{DOWN, Gid, Pkey, Port, Protocol};
use crate::{Error, Result};

/// Keeps the list within one set-up message on a host with very many addresses.
const MOST_ADDRESSES: usize = 128;

/// A GID and a partition on a port of a device, which QPs can send from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NicAddress {
    pub(crate) device: String,
    pub(crate) port: u8,
    pub(crate) driver: Option<String>,
    pub(crate) lid: u16,
    pub(crate) gid_index: u8,
    pub(crate) gid: Ipv6Addr,
    /// How to choose its GID, if its port had none that would do when the rail was agreed.
    late_gid: Option<LateGid>,
    pub(crate) protocol: Protocol,
    pub(crate) pkey: Pkey,
    rate_mbit_s: u32,
    numa_node: Option<u32>,
    is_near: bool,
    /// Its port's place among the host's ports of that rate. Hosts are usually cabled alike.
    position: usize,
    /// Equal on hosts that have the same devices in the same slots, whichever of them are down.
    layout: u32,
    /// The most PCIe bridges that its port shares with an earlier one, and how many it has in all.
    bridges: (usize, usize),
    is_control_address: bool,
    is_of_control_family: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum LateGid {
    AtIndex,
    NearestToPeer { is_ipv4: bool },
}

impl NicAddress {
    /// If not, `gid` is the unspecified address of the family that it expects.
    pub(crate) fn has_gid(&self) -> bool {
        !self.gid.to_canonical().is_unspecified()
    }

    pub fn device_and_port(&self) -> (&str, u8) {
        (&self.device, self.port)
    }

    /// The IP address that its packets carry. InfiniBand's have none.
    pub fn address(&self) -> Option<IpAddr> {
        (self.protocol != Protocol::InfiniBand).then(|| self.gid.to_canonical())
    }
}

impl fmt::Display for NicAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address() {
            _ if !self.has_gid() => write!(f, "no address")?,
            Some(address) => write!(f, "{address}")?,
            None => write!(f, "LID {}", self.lid)?,
        }
        write!(f, " ({}:{}, {})", self.device, self.port, self.protocol)
    }
}

/// A device at each end, and the addresses that join them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rail {
    pub local: NicAddress,
    pub remote: NicAddress,
}

impl Rail {
    /// Its two ends in full, for a person who is looking for a fault.
    pub fn describe(&self, mtu_bytes: u32) -> String {
        let [local, remote] = [&self.local, &self.remote].map(|end| {
            let address = end.address().map_or(format!("LID {}", end.lid), |ip| ip.to_string());
            format!("{}:{} GID {} ({address})", end.device, end.port, end.gid_index)
        });
        let NicAddress { protocol, pkey, .. } = self.local;
        let partition = match protocol {
            Protocol::InfiniBand => format!(", partition {:#06x}", pkey.value),
            _ => String::new(),
        };
        format!("{local} to {remote}, {protocol}{partition}, MTU {mtu_bytes}")
    }

    /// This end's address and the peer's, if packets between them have a UDP source port.
    pub fn pinnable_addresses(&self) -> Option<(IpAddr, IpAddr)> {
        let addresses = self.local.address().zip(self.remote.address());
        let have_gids = self.local.has_gid() && self.remote.has_gid();
        addresses.filter(|_| have_gids && self.local.protocol == Protocol::RoceV2)
    }

    /// Chooses this end's GID, if its port had none at first. It is chosen anew for each QP, since a
    /// port's addresses come one at a time.
    pub fn choose_late_gid(&mut self, ports: impl FnOnce() -> Vec<Port>) {
        let (Self { local, remote }, Some(rule)) = (&*self, self.local.late_gid) else { return };
        let ports = ports();
        let port = ports.iter().filter(|it| it.device == local.device && it.number == local.port);
        let gids = port.flat_map(|port| &port.gids).filter(|gid| match rule {
            LateGid::AtIndex => gid.index == local.gid_index,
            LateGid::NearestToPeer { .. } => gid.is_usable(),
        });
        // Two late ends take their lowest. If each followed the other, they could swap for ever.
        let target = if remote.late_gid.is_some() { 0 } else { remote.gid.to_bits() };
        let distance = |gid: &&Gid| {
            let is_ipv4 = gid.address().is_ipv4();
            (rule != LateGid::NearestToPeer { is_ipv4 }, gid.value.to_bits() ^ target)
        };
        if let Some(gid) = gids.min_by_key(distance) {
            let local = &mut self.local;
            (local.gid, local.gid_index, local.protocol) = (gid.value, gid.index, gid.protocol);
        }
    }
}

/// What one end asks of its rails.
#[derive(Clone, Copy, Debug)]
pub struct Requirements<'a> {
    /// A rail on each of these ports, or with none listed one rail on any.
    pub devices: &'a [(String, u8)],
    pub gid_index: Option<u8>,
    /// A partition key, whose bit for membership is ignored.
    pub pkey: Option<u16>,
    /// This end of the connection over which the link is set up.
    pub control_ip: IpAddr,
    /// Spreads a host's ranks over its NICs. Without it, a NIC that has `control_ip` comes first.
    pub local_rank: Option<u32>,
}

/// For each rail that one end would like, the addresses that could serve it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Candidates {
    /// Those of a listed port that is down are empty.
    rails: Vec<Vec<NicAddress>>,
    local_rank: Option<u32>,
}

impl Candidates {
    pub fn new(ports: &[Port], needs: Requirements<'_>) -> Result<Self> {
        let find = |(device, number): &(String, u8)| {
            let port = ports.iter().find(|port| port.device == *device && port.number == *number);
            port.cloned().ok_or_else(|| {
                let present = if ports.is_empty() { "none".to_owned() } else { list(ports) };
                Error::Config(format!("no RDMA device {device}:{number}; this host has {present}"))
            })
        };
        let listed = needs.devices.iter().map(find).collect::<Result<Vec<_>>>()?;
        let of_rails = if listed.is_empty() { vec![ports] } else { listed.chunks(1).collect() };
        let room = (MOST_ADDRESSES / of_rails.len()).max(1);
        let found = Vec::from_iter(of_rails.iter().map(|ports| addresses(ports, needs, room)));
        let mut faults = found.iter().filter_map(|it| it.as_ref().err());
        match faults.next() {
            Some(fault) if found.iter().all(Result::is_err) => return Err(fault.clone()),
            Some(fault) => {
                static WARNED: std::sync::Once = std::sync::Once::new();
                WARNED.call_once(|| tracing::warn!("a rail is out of use until it works: {fault}"));
            }
            None => {}
        }
        let rails = found.into_iter().map(Result::unwrap_or_default).collect();
        Ok(Self { rails, local_rank: needs.local_rank })
    }

    /// The rails to the maker of `remote`, who gets the same ones if exactly one end `leads`.
    pub fn rails(&self, remote: &Self, leads: bool) -> Result<Vec<Rail>> {
        let count = remote.rails.iter().flatten().count();
        if count == 0 || count.max(remote.rails.len()) > MOST_ADDRESSES {
            return Err(Error::Path("the peer named no RDMA address, or too many".to_owned()));
        }
        let (leader, follower) = if leads { (self, remote) } else { (remote, self) };
        let local_rank = follower.local_rank.and(leader.local_rank);
        let pairs = self.rails.iter().cycle().zip(remote.rails.iter().cycle());
        let pairs = pairs.take(self.rails.len().max(remote.rails.len()));
        let join = |(ours, theirs): (&Vec<_>, &Vec<_>)| {
            let best = match leads {
                true => choice::best_pair(ours, theirs, local_rank),
                false => choice::best_pair(theirs, ours, local_rank).map(|(a, b)| (b, a)),
            };
            let (local, remote) = best.ok_or_else(|| {
                let (ours, theirs) = (list(ours), list(theirs));
                Error::Path(format!(
                    "no RDMA address here [{ours}] can reach the peer's [{theirs}]"
                ))
            })?;
            Ok(Rail { local: local.clone(), remote: remote.clone() })
        };
        let are_up = pairs.filter(|(ours, theirs)| !ours.is_empty() && !theirs.is_empty());
        let rails = are_up.map(join).collect::<Result<Vec<_>>>()?;
        match rails.is_empty() {
            true => Err(Error::Path("every rail is down at one end or the other".to_owned())),
            false => Ok(rails),
        }
    }
}

/// At most `room` addresses on `ports`, the most promising first, or why there is none.
fn addresses(ports: &[Port], needs: Requirements<'_>, room: usize) -> Result<Vec<NicAddress>> {
    let Requirements { gid_index, pkey, control_ip, .. } = needs;
    let gid_fits = |gid: &&Gid| gid.fits(gid_index);
    let pkey_fits = |it: &&Pkey| pkey.is_none_or(|pkey| pkey & 0x7fff == it.partition());
    let (mut found, layout) = (Vec::new(), layout(ports));
    for (index, port) in ports.iter().enumerate().filter(|(_, port)| port.fault.is_none()) {
        let is_alike = |it: &&Port| it.fault.is_none() && it.rate_mbit_s == port.rate_mbit_s;
        let earlier = Vec::from_iter(ports[..index].iter().filter(is_alike));
        let shared_with =
            |it: &&Port| it.bridges.iter().zip(&port.bridges).take_while(|(a, b)| a == b).count();
        let bridges = (earlier.iter().map(shared_with).max().unwrap_or(0), port.bridges.len());
        for gid in port.gids.iter().filter(gid_fits) {
            found.extend(port.pkeys.iter().filter(pkey_fits).map(|&pkey| NicAddress {
                device: port.device.clone(),
                port: port.number,
                driver: port.driver.clone(),
                lid: port.lid,
                gid_index: gid.index,
                gid: gid.value,
                late_gid: gid.address().is_unspecified().then_some(match gid_index {
                    Some(_) => LateGid::AtIndex,
                    None => LateGid::NearestToPeer { is_ipv4: gid.address().is_ipv4() },
                }),
                protocol: gid.protocol,
                pkey,
                rate_mbit_s: port.rate_mbit_s,
                numa_node: port.numa_node,
                is_near: port.is_near,
                position: earlier.len(),
                layout,
                bridges,
                is_control_address: gid.address() == control_ip,
                is_of_control_family: gid.address().is_ipv4() == control_ip.is_ipv4(),
            }));
        }
    }
    if found.len() > room {
        found.sort_by_key(|it| {
            Reverse((it.is_control_address, it.rate_mbit_s, it.is_of_control_family))
        });
        found.truncate(room);
    }
    if !found.is_empty() {
        return Ok(found);
    }
    let fault = |port: &Port| match (&port.fault, gid_index, pkey) {
        (Some(fault), ..) => format!("{port} {fault}"),
        (.., Some(pkey)) if !port.pkeys.iter().any(|it| pkey_fits(&it)) => {
            format!("{port} is not in partition {pkey:#06x}")
        }
        _ if port.pkeys.is_empty() => format!("{port} is in no partition"),
        (_, Some(index), _) => format!("{port} has no GID at index {index}"),
        _ => format!("{port} has no RoCEv2 GID with a routable address"),
    };
    Err(Error::Config(match ports {
        [] => "this host has no RDMA device".to_owned(),
        _ => format!("no usable RDMA device: {}", list(ports.iter().map(fault))),
    }))
}

fn layout(ports: &[Port]) -> u32 {
    let mut hasher = DefaultHasher::new();
    for port in ports.iter().filter(|port| matches!(port.fault.as_deref(), None | Some(DOWN))) {
        (&port.device, port.number, &port.bridges).hash(&mut hasher);
    }
    hasher.finish() as u32
}

fn list(items: impl IntoIterator<Item: fmt::Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests;
