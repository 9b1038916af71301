//! What a process tells others about itself.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::digest;
use crate::Result;
use crate::link::verbs::{self, Availability};
use crate::link::{Transport, secure_random, shm};
use crate::settings::{
    InterfaceAddress, Settings, host_name, slow_management_interface, with_scopes,
};
use crate::socket::is_foreign;

const MAX_IPS: usize = 16;

/// Names an endpoint. It is random, and so never that of another.
pub type PeerId = u64;

/// How to reach an endpoint, and what links to it can be. The address table sends each [`Node`]
/// once, and so has an index for `N`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EndpointAddress<N = Node> {
    /// The part that the ranks of one machine usually share.
    pub node: N,
    pub port: u16,
    /// The port that leads there from other machines. It differs behind a port mapping.
    pub(crate) outer_port: u16,
    /// Tells that listener from another at the same place. A daemon's sessions all share one.
    pub listener: u64,
    pub endpoint: PeerId,
    /// Becomes the endpoint's key, once it is mixed with the secret.
    pub(crate) seed: u128,
    /// Whether it has no threads, and so answers only while its program makes progress.
    pub(crate) is_threadless: bool,
}

/// An endpoint's machine, and the transports that it can use there.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Node {
    /// Equal for processes that share a running kernel and a network namespace.
    pub machine: u64,
    /// The host name, for messages.
    pub name: String,
    /// The IP addresses that peers should try, best first.
    pub ips: Vec<IpAddr>,
    /// Those of its other interfaces, for a peer that cannot reach any of the first.
    pub(crate) other_ips: Vec<IpAddr>,
    pub(crate) has_rdma: bool,
    pub(crate) lacks_shm: bool,
    pub(crate) most_lanes: u32,
    /// The transport and the size of segment that its settings force, if any.
    pub(crate) transport: Option<Transport>,
    pub(crate) segment_bytes: Option<u32>,
}

impl<N> EndpointAddress<N> {
    pub(crate) fn on<M>(&self, node: M) -> EndpointAddress<M> {
        let Self { port, outer_port, listener, endpoint, seed, is_threadless, .. } = *self;
        EndpointAddress { node, port, outer_port, listener, endpoint, seed, is_threadless }
    }
}

impl EndpointAddress {
    /// A new endpoint in this process. Its list of IP addresses is still empty.
    pub(crate) fn local(port: u16, settings: &Settings) -> Result<Self> {
        let node = Node {
            machine: machine(),
            name: host_name(),
            ips: Vec::new(),
            other_ips: Vec::new(),
            has_rdma: has_rdma(settings),
            lacks_shm: settings.transport.is_none() && shm::probe().is_err(),
            most_lanes: settings.lanes.most_lanes(),
            transport: settings.transport,
            segment_bytes: settings.segment_bytes,
        };
        let (listener, endpoint) = (secure_random()?, secure_random()?);
        let (outer_port, seed) = (settings.port_range.outer(port), secure_random()?);
        Ok(Self { node, port, outer_port, listener, endpoint, seed, is_threadless: false })
    }

    /// Another endpoint behind the same listener, whose links are as `host` wants them.
    pub fn for_session(&self, host: &Self) -> Result<Self> {
        let mut session =
            Self { endpoint: secure_random()?, seed: secure_random()?, ..self.clone() };
        session.node.transport = self.node.transport.or(host.node.transport);
        session.node.segment_bytes = host.node.segment_bytes;
        Ok(session)
    }

    /// Whether both are on one machine, in one network namespace.
    pub(crate) fn is_local_to(&self, other: &Self) -> bool {
        self.node.machine == other.node.machine
    }

    /// Whether it may share memory with its machine's other processes.
    pub(crate) fn may_map(&self) -> bool {
        matches!(self.node.transport, None | Some(Transport::Shm)) && !self.node.lacks_shm
    }

    /// A copy without the seed and the IP addresses, for a peer that is not to connect to it.
    pub fn redacted(&self) -> Self {
        Self { seed: 0, ..self.at(&[]) }
    }

    pub(crate) fn at(&self, ips: &[IpAddr]) -> Self {
        let ips = ips[..ips.len().min(MAX_IPS)].to_vec();
        self.on(Node { ips, other_ips: Vec::new(), ..self.node.clone() })
    }

    /// The same with as many of `all` as are new and there is room for, as its other addresses.
    pub(crate) fn or_at(mut self, all: &[IpAddr]) -> Self {
        let Node { ips, other_ips, .. } = &mut self.node;
        let others = all.iter().filter(|ip| !ip.is_loopback() && !ips.contains(ip));
        *other_ips = others.take(MAX_IPS.saturating_sub(ips.len())).copied().collect();
        self
    }

    /// A process may know its own machine's name as loopback, which other machines cannot use. If
    /// this one does, it takes the addresses of a `neighbour` on that machine, if those are better.
    pub(crate) fn borrow_ips(&mut self, neighbour: &Self) {
        let is_confined = |it: &Self| it.node.ips.iter().all(IpAddr::is_loopback);
        if self.is_local_to(neighbour) && is_confined(self) && !is_confined(neighbour) {
            *self = self.at(&neighbour.node.ips).or_at(&neighbour.node.other_ips);
        }
    }

    /// Where `client` should try. Loopback leads here only from the same machine, and from there
    /// nothing else is needed.
    pub(super) fn targets(&self, client: &Self) -> Vec<SocketAddr> {
        let ips = self.node.ips.iter().copied();
        let ips = match ips.clone().find(|ip| ip.is_loopback() && self.is_local_to(client)) {
            Some(loopback) => vec![loopback],
            // It offers the outer address of a port mapping, which seldom works from inside.
            None if self.is_local_to(client) && ips.len() > 0 && ips.clone().all(is_foreign) => {
                vec![Ipv4Addr::LOCALHOST.into()]
            }
            None => ips.filter(|ip| !ip.is_loopback()).collect(),
        };
        let port = if self.is_local_to(client) { self.port } else { self.outer_port };
        let targets =
            ips.into_iter().flat_map(|ip| with_scopes((ip, port).into(), &client.node.ips));
        targets.take(MAX_IPS).collect()
    }
}

pub(super) fn has_rdma(settings: &Settings) -> bool {
    matches!(settings.transport, None | Some(Transport::Verbs))
        && verbs::availability(settings) == Availability::Usable
}

fn machine() -> u64 {
    let boot = fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| host_name().into());
    let network = fs::read_link("/proc/thread-self/ns/net").unwrap_or_default();
    digest([&boot, network.as_os_str().as_encoded_bytes()].concat())
}

/// Orders a machine's addresses for its peers. The one that a host `reached_by` may be the same on
/// every DPU, so it comes late. Those of a slow management interface are left out if there is a faster.
pub(super) fn best_first(
    interfaces: &[InterfaceAddress],
    reached_by: Option<IpAddr>,
) -> Vec<IpAddr> {
    let mut ips = Vec::from_iter(interfaces.iter().map(|found| found.address));
    ips.extend(reached_by.filter(|address| !ips.contains(address)));
    ips.retain(|&ip| slow_management_interface(interfaces, ip).is_none());
    ips.sort_by_key(|&ip| (ip.is_loopback(), Some(ip) == reached_by, ip.is_ipv6()));
    let loopback = ips.iter().copied().find(IpAddr::is_loopback);
    ips.retain(|address| !address.is_loopback());
    ips.truncate(MAX_IPS - 1);
    ips.extend(loopback);
    ips
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ips<const N: usize>(texts: [&str; N]) -> Vec<IpAddr> {
        texts.map(|text| text.parse().unwrap()).into()
    }

    #[test]
    fn a_management_address_is_offered_only_if_there_is_no_faster() {
        let all = [
            ("lo", "127.0.0.1"),
            ("lo", "::1"),
            ("tmfifo_net0", "192.168.100.2"),
            ("docker0", "172.17.0.1"),
            ("oob_net0", "172.16.0.2"),
            ("enp3s0f1s0", "10.1.0.2"),
            ("enp3s0f0s0", "fd00::2"),
            ("enp3s0f0s0", "10.0.0.2"),
        ];
        let all = all.map(|(name, address)| InterfaceAddress {
            interface: name.into(),
            address: address.parse().unwrap(),
            prefix_len: 24,
        });
        let with_ports = [&all[..3], &all[4..]].concat();
        let best = ips(["10.0.0.2", "fd00::2", "10.1.0.2", "127.0.0.1"]);
        assert_eq!(best_first(&with_ports, Some(all[5].address)), best);
        let by_tmfifo = Some(all[2].address);
        let best = ips(["10.1.0.2", "10.0.0.2", "fd00::2", "127.0.0.1"]);
        assert_eq!(best_first(&with_ports, by_tmfifo), best);
        let best = ips(["172.17.0.1", "172.16.0.2", "127.0.0.1"]);
        assert_eq!(best_first(&all[..5], by_tmfifo), best);
        assert_eq!(best_first(&all[..3], by_tmfifo), ips(["192.168.100.2", "127.0.0.1"]));
    }

    #[test]
    fn loopback_is_tried_only_on_the_same_machine() {
        let here = EndpointAddress::local(7, &Settings::default()).unwrap();
        let peer = here.at(&ips(["10.0.0.2", "127.0.0.1"]));
        let elsewhere = here.on(Node { machine: !here.node.machine, ..here.node.clone() });
        assert_eq!(peer.targets(&here), ["127.0.0.1:7".parse().unwrap()]);
        assert_eq!(peer.targets(&elsewhere), ["10.0.0.2:7".parse().unwrap()]);
    }
}
