//! Which network the ranks use when the embedder exchanges their addresses. There is then no
//! rendezvous whose connections would show it.

use std::ffi::OsString;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use outrigger_core::config::HostPort;

use super::address_table::AddressTable;
use crate::Result;
use crate::settings::{Settings, Variables};
use crate::socket;

/// The IP addresses for a rank to publish, or none if it is to publish all of its machine's. They
/// are those on the route to the host in `OUTRIGGER_ROOT` or `MASTER_ADDR`, as `lookup` gives them.
pub fn local_addresses(
    settings: &Settings,
    lookup: impl Fn(&str) -> Option<OsString>,
) -> Result<Vec<IpAddr>> {
    if !settings.addresses.is_empty() {
        return Ok(settings.addresses.clone());
    }
    let root = ["OUTRIGGER_ROOT", "MASTER_ADDR"].iter().find_map(|it| Variables(&lookup).text(it));
    let host = root.and_then(|root| root.parse().ok()).map(|HostPort { host, .. }| host);
    // Any port will do, since nothing is sent.
    let targets = host.and_then(|host| socket::resolve(&host, 1).ok()).unwrap_or_default();
    let route = Vec::from_iter(route(&targets));
    let is_loopback = !targets.is_empty() && targets.iter().all(|at| at.ip().is_loopback());
    match settings.interfaces.as_ref().map(|filter| filter.addresses(&route)) {
        // A job that may never leave this machine does not fail for want of another's network.
        Some(Err(_)) if is_loopback => Ok(route),
        Some(selected) => selected,
        None => Ok(route),
    }
}

/// The address from which this machine reaches `targets`, if other machines can use it.
fn route(targets: &[SocketAddr]) -> Option<IpAddr> {
    let is_usable = |source: &IpAddr| !source.is_loopback();
    let mut sources: Vec<_> = targets.iter().filter_map(source_for).filter(is_usable).collect();
    // A machine may know its own name by a link-local address, which reaches fewer peers.
    let is_link_local = |ip: &IpAddr| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    if !targets.iter().all(|target| is_link_local(&target.ip())) {
        sources.retain(|source| !is_link_local(source));
    }
    sources.sort_by_key(IpAddr::is_ipv6);
    sources.dedup();
    // A machine may know its own name by all of its addresses, which says nothing.
    let is_here = |source: &&IpAddr| targets.iter().any(|target| target.ip() == **source);
    let own = sources.iter().filter(is_here).filter(|it| it.is_ipv4() == sources[0].is_ipv4());
    sources.first().copied().filter(|_| own.count() < 2)
}

/// Connecting a UDP socket asks the routing table, and sends nothing.
fn source_for(target: &SocketAddr) -> Option<IpAddr> {
    let any: IpAddr =
        if target.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(target).ok()?;
    Some(socket.local_addr().ok()?.ip().to_canonical())
}

/// Ranks on the root's own machine often know it as loopback, and so publish every IP address. This
/// puts first the one that is nearest to the network that the other machines chose.
pub fn align(mut table: AddressTable) -> AddressTable {
    let chosen = table.members.iter().find_map(|(address, _)| match address.node.ips[..] {
        [only] if !only.is_loopback() => Some(only),
        _ => None,
    });
    let Some(chosen) = chosen else { return table };
    for (address, _) in &mut table.members {
        // Only a list of all of a machine's addresses ends with loopback.
        if let [others @ .., last] = &mut address.node.ips[..]
            && last.is_loopback()
        {
            others.sort_by_key(|&address| bits(address) ^ bits(chosen));
        }
    }
    table
}

fn bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().to_bits(),
        IpAddr::V6(address) => address.to_bits(),
    }
}
